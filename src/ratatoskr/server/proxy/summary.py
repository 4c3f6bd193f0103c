"""What `run` says when its command has ended."""

import shlex
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from ratatoskr.core import units
from ratatoskr.dialects.clients import EXAMPLE_VARIABLE
from ratatoskr.server.proxy.run import ForwardProxy

_MOST_ROWS, _MOST_FINDINGS, _MOST_HOSTS = 24, 8, 8


def summary(proxy: ForwardProxy) -> Iterator[str]:
    """Lines for a person, which are not yet sanitised. The proxy must be closed."""
    for warning in filter(None, [*islice(proxy.warnings, _MOST_FINDINGS), proxy.loss]):
        yield f"ratatoskr: warning: {warning}"
    hosts = [str(address).removesuffix(":443") for address in proxy.routes.passed]
    if hosts:
        more = f" and {len(hosts) - _MOST_HOSTS:,} more" * (len(hosts) > _MOST_HOSTS)
        yield f"ratatoskr: passed on unread: {', '.join(hosts[:_MOST_HOSTS])}{more}"
    if proxy.journal.has_streams:
        yield from _recorded(proxy.path)
    elif proxy.warnings:
        yield "ratatoskr: warning: nothing was recorded"
    elif hosts:
        yield "ratatoskr: warning: nothing was recorded, as none of these is known as a model's host"
        yield f"  to record one, add --host {hosts[0]}"
    else:
        yield "ratatoskr: warning: nothing was recorded: no request came to the proxy"
        yield "  These ignore proxy variables: Node before 22, aiohttp without trust_env, Java, and Go on localhost."
        yield f"  Give the client its URL in a variable such as {EXAMPLE_VARIABLE}, which run points at the proxy."


def _recorded(path: Path) -> Iterator[str]:
    from ratatoskr.analysis.check.checker import Checker
    from ratatoskr.analysis.timing.ledger import Ledger
    from ratatoskr.analysis.timing.overview import overview, rows_of, spend_in_words
    from ratatoskr.core.printing import Terminal, terminal
    from ratatoskr.timeline.opening import open_timeline

    with open_timeline(path, hide_echoes=True) as timeline:
        last, ledger = timeline.last, Ledger(timeline)
        yield f"ratatoskr: recorded {' · '.join(spend_in_words(ledger.of_run(last)))}"
        if 0 < len(rows := list(islice(rows_of(timeline, last), _MOST_ROWS + 1))) <= _MOST_ROWS:
            yield from (f"  {line}" for line in overview(ledger, rows, last, Terminal(terminal().width - 2)))
        reports = [report for report in Checker(timeline).reports(last) if report.severity != "note"]
        reports.sort(key=lambda report: report.severity != "error")
        for report in reports[:_MOST_FINDINGS]:
            where = "" if report.turn is None else f" in turn {report.turn}"
            yield f"{report.severity}[{report.code}]{where}: {report.title}: {report.evidence}"
    name = shlex.quote(str(path))
    if reports:
        yield f"ratatoskr: {units.counted(len(reports), 'finding')}; for causes and advice:"
        yield f"  ratatoskr check {name}"
    else:
        yield "ratatoskr: no error or warning was found"
    yield f"  ratatoskr replay {name}"
