"""Keep a proxy running from the main thread: until its command ends, its dashboard closes or a signal stops it."""

import os
import shlex
import sys
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from ratatoskr.core import units
from ratatoskr.core.credentials.detector import keys_in_command, keys_in_environment
from ratatoskr.core.records import Note
from ratatoskr.recording import store
from ratatoskr.server.net.foreground import LogLines, ignore_stop_signals, on_stop_signals
from ratatoskr.server.proxy.child import Child
from ratatoskr.server.proxy.journal import ExchangeOutcome, open_journal
from ratatoskr.server.proxy.server import ProxyServer, allow_many_sockets

_SLOW_TO_PACK_BYTES = 20_000_000
_ENDINGS = {"error": "failed", "cut": "cut off", "client-closed": "closed early"}


def run_proxy(
    open_proxy: Callable[..., ProxyServer],
    say: Callable[[str], None],
    *,
    child: Child | None,
    watch: Callable[[ProxyServer], int] | None,
    headless: bool,
) -> int:
    """Run a reverse proxy to its end, and return the exit status.

    `open_proxy` is called with `report=`. If there is a `watch`, it shows a dashboard in place of the log.
    """
    log, endings = LogLines(say), Counter[str]()

    def report(news: ExchangeOutcome | Note) -> None:
        if isinstance(news, ExchangeOutcome):
            endings["error" if (news.status or 0) >= 400 else news.close.how] += 1
        if not watch and (line := _log_line(news, every_exchange=headless or not child)):
            log.put(line)

    def on_signal(number: int) -> None:
        if child:
            child.pass_on(number)
        elif watch:
            sys.exit(128 + number)
        else:
            log.stop()

    allow_many_sockets()
    # Before the port opens, so that whoever sees it open can stop us cleanly.
    on_stop_signals(on_signal)
    with open_proxy(report=report) as proxy:
        store.remember_as_last(proxy.path)
        say(f"ratatoskr: {proxy.route}")
        status = watch(proxy) if watch else _print_log_until_stopped(proxy, child, log, say)
        ignore_stop_signals()
        with suppress(OSError):
            if (size := proxy.path.stat().st_size) > _SLOW_TO_PACK_BYTES:
                say(f"ratatoskr: packing {units.size(size)}")
    log.print_the_rest()
    _sum_up(proxy, endings, say, has_child=child is not None)
    return status


def _sum_up(proxy: ProxyServer, endings: Counter[str], say: Callable[[str], None], *, has_child: bool) -> None:
    if proxy.loss:
        say(f"ratatoskr: warning: {proxy.loss}")
    if endings:
        remarks = ", ".join(f"{endings[how]:,} {word}" for how, word in _ENDINGS.items() if endings[how])
        say(f"ratatoskr: recorded {units.counted(endings.total(), 'request')}{remarks and f' ({remarks})'}")
        say(f"  ratatoskr replay {shlex.quote(str(proxy.path))}")
    else:
        hint = "; give the command {url}, or name its base URL's variable with --env" if has_child else ""
        say(f"ratatoskr: warning: no request came to {proxy.url}{hint}")


def run_stdio(
    command: Sequence[str], output: Path | None, say: Callable[[str], None], *, force: bool, line: Sequence[str]
) -> int:
    """Stand in for a server on stdio, and return its exit status. `line` is our own command line."""
    from ratatoskr.server.proxy import stdio

    def report(news: ExchangeOutcome | Note) -> None:
        with suppress(OSError):
            if said := _log_line(news, every_exchange=False):
                say(said)

    child, url = Child(command), stdio.url_of(command)
    on_stop_signals(child.pass_on)
    if output is None and (run := stdio.run_above()):
        return stdio.join(run, child, url, [*keys_in_command(command), *keys_in_environment()])
    journal = open_journal(output, force=force, command=line, label=url, report=report)
    with journal.writer:
        store.remember_as_last(journal.writer.path)
        say(f"ratatoskr: recording to {journal.writer.path}")
        return stdio.StdioRelay(journal, url).run(list(map(os.dup, (0, 1, 2))), stdio.started(child), child.wait)


def _log_line(news: ExchangeOutcome | Note, *, every_exchange: bool) -> str | None:
    if isinstance(news, ExchangeOutcome):
        return news.description if every_exchange or news.close.how == "error" else None
    if news.level == "info" and not (every_exchange and news.kind == "fault"):
        return None
    where = "" if news.stream is None else f"stream {news.stream}: "
    return f"ratatoskr: {'' if news.level == 'info' else 'warning: '}{where}{news.text}"


def _print_log_until_stopped(proxy: ProxyServer, child: Child | None, log: LogLines, say: Callable[[str], None]) -> int:
    if child:
        child.start(proxy.url)
        threading.Thread(target=_stop_after, args=[child, log], daemon=True).start()
    else:
        say(f"ratatoskr: recording to {proxy.path}; Ctrl-C stops")
    log.print_until_stopped()
    return child.wait() if child else 0


def _stop_after(child: Child, log: LogLines) -> None:
    child.wait()
    log.stop()
