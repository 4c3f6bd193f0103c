"""`proxy`: record another program's traffic."""

import shlex
import signal
import sys
import threading
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue
from typing import TYPE_CHECKING, Annotated

import typer

from ratatoskr import units
from ratatoskr.cli.console import say, warn
from ratatoskr.cli.options import AllowHost, Bind, Force, Output, ProfileName, Raw
from ratatoskr.errors import RatatoskrError
from ratatoskr.net import loopback
from ratatoskr.recording import store
from ratatoskr.recording.records import Header, Note
from ratatoskr.wire.faults import FAULT_HELP, parse_faults

if TYPE_CHECKING:
    from ratatoskr.proxy.child import Child
    from ratatoskr.proxy.exchange import ExchangeOutcome
    from ratatoskr.proxy.server import ProxyServer

_USUAL_PORT = 8484
_OPEN_FILES = 8192
_SLOW_TO_PACK_BYTES = 20_000_000


def proxy_command(
    upstream: Annotated[str, typer.Argument(metavar="UPSTREAM", help="The server's URL, with any path prefix.")],
    command: Annotated[
        list[str] | None,
        typer.Argument(metavar="-- COMMAND", help="Run this, with {url} and $RATATOSKR_URL naming the proxy."),
    ] = None,
    port: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            min=0,
            max=65535,
            help=f"The port to listen on; 0 picks one. [default: {_USUAL_PORT}, or 0 with COMMAND]",
        ),
    ] = None,
    headless: Annotated[bool, typer.Option("--headless", help="Log a line per exchange; show no dashboard.")] = False,
    output: Output = None,
    force: Force = False,
    env: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME[=VALUE]", help="Set NAME for COMMAND, to the proxy's URL or to VALUE. Repeatable."),
    ] = None,
    cacert: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Verify the upstream against these CAs, in PEM form.")
    ] = None,
    fault: Annotated[list[str] | None, typer.Option(metavar="FAULT", help=FAULT_HELP)] = None,
    bind: Bind = loopback.HOST,
    allow_host: AllowHost = None,
    profile: ProfileName = None,
    raw: Raw = False,
) -> None:
    """Record your own app's traffic through a reverse proxy.

    Make the proxy's URL your client's base URL. Every byte is relayed as it comes, and recorded first.

    \b
    Examples:
      ratatoskr proxy https://api.anthropic.com
      ratatoskr proxy https://api.openai.com/v1 --env OPENAI_BASE_URL -- python app.py
      ratatoskr proxy http://127.0.0.1:11434 --headless --fault cut@3,request=0
    """
    from ratatoskr.proxy.child import Child
    from ratatoskr.proxy.server import ProxyServer
    from ratatoskr.proxy.upstream import Upstream
    from ratatoskr.timeline.reading import reading_for

    if env and not command:
        raise RatatoskrError("--env sets a variable for a command: end the line with -- COMMAND")
    child = Child(command, env or []) if command else None
    reading_for(Header(origin="proxy"), None, profile)  # a bad profile must fail before anything is recorded
    has_dashboard = not (child or headless) and sys.stdin.isatty() and sys.stdout.isatty()
    log = _Log(every_exchange=headless or not (child or has_dashboard))
    _allow_many_sockets()
    # Before the port opens, so that whoever sees it open can stop us cleanly.
    _on_stop_signals(child.pass_on if child else _leave if has_dashboard else lambda number: log.stop())
    with ProxyServer(
        Upstream(upstream, cacert),
        output,
        force=force,
        bind=bind,
        port=(0 if child else _USUAL_PORT) if port is None else port,
        allowed_hosts=allow_host or (),
        faults=parse_faults(fault),
        command=["ratatoskr", *sys.argv[1:]],
        report=log.count if has_dashboard else log.take,
    ) as proxy:
        store.remember_as_last(proxy.path)
        say(f"ratatoskr: {proxy.route}")
        status = 0
        if has_dashboard:
            status = _watch(proxy, raw=raw, profile=profile)
        elif child:
            status = _run(child, proxy, log)
        else:
            say(f"ratatoskr: recording to {proxy.path}; Ctrl-C stops")
            log.print_until_stopped()
        _on_stop_signals(lambda number: None)  # wrappers such as `timeout` deliver one signal twice
        with suppress(OSError):
            if (size := proxy.path.stat().st_size) > _SLOW_TO_PACK_BYTES:
                say(f"ratatoskr: packing {units.size(size)}")
    log.stop()
    log.print_until_stopped()
    _summarise(proxy, log.endings, had_child=child is not None)
    raise typer.Exit(status)


class _Log:
    """Prints on the main thread, so that a blocked stderr cannot hold up a stream."""

    def __init__(self, *, every_exchange: bool) -> None:
        self.endings: Counter[str] = Counter()
        self._every_exchange = every_exchange
        self._lines: SimpleQueue[str | None] = SimpleQueue()

    def count(self, news: "ExchangeOutcome | Note") -> None:
        if not isinstance(news, Note):
            failed = news.close.how == "error" or (news.status or 0) >= 400
            self.endings["error" if failed else news.close.how] += 1

    def take(self, news: "ExchangeOutcome | Note") -> None:
        self.count(news)
        if not isinstance(news, Note):
            if self._every_exchange or news.close.how == "error":
                self._lines.put(news.describe())
        elif news.level != "info" or (self._every_exchange and news.kind == "fault"):
            where = "" if news.stream is None else f"stream {news.stream}: "
            self._lines.put(f"ratatoskr: {'' if news.level == 'info' else 'warning: '}{where}{news.text}")

    def stop(self) -> None:
        self._lines.put(None)

    def print_until_stopped(self) -> None:
        for line in iter(self._lines.get, None):
            with suppress(OSError):  # a closed log is no reason to stop relaying
                say(line)


def _watch(proxy: "ProxyServer", *, raw: bool, profile: str | None) -> int:
    from ratatoskr.cli.replay import run_dashboard
    from ratatoskr.recording.reader import RecordingReader

    with RecordingReader.open(proxy.path) as reader:
        return run_dashboard(reader, controls=proxy, follow=True, raw=raw, profile=profile)


def _run(child: "Child", proxy: "ProxyServer", log: _Log) -> int:
    statuses = []

    def wait() -> None:
        statuses.append(child.wait())
        log.stop()

    child.start(proxy.url)
    threading.Thread(target=wait, daemon=True).start()
    log.print_until_stopped()
    return statuses[0]


def _summarise(proxy: "ProxyServer", endings: Counter[str], *, had_child: bool) -> None:
    if proxy.loss:
        warn(proxy.loss)
    if not endings:
        hint = "; give the command {url}, or name its base URL's variable with --env" if had_child else ""
        warn(f"no request came to {proxy.url}{hint}")
        return
    words = {"error": "failed", "cut": "cut off", "client-closed": "closed early"}
    remarks = ", ".join(f"{endings[how]:,} {word}" for how, word in words.items() if endings[how])
    say(f"ratatoskr: recorded {units.counted(endings.total(), 'request')}{remarks and f' ({remarks})'}")
    say(f"  ratatoskr replay {shlex.quote(str(proxy.path))}")


def _on_stop_signals(action: Callable[[int], None]) -> None:
    for name in ("SIGINT", "SIGTERM", "SIGHUP"):
        number = getattr(signal, name, None)
        if number and (name != "SIGHUP" or signal.getsignal(number) != signal.SIG_IGN):  # as under nohup
            signal.signal(number, lambda got, frame: action(got))


def _leave(number: int) -> None:
    """For a signal that the dashboard does not handle, or that comes before it is up."""
    sys.exit(128 + number)


def _allow_many_sockets() -> None:
    """A stream takes two, and macOS starts a process with 256."""
    with suppress(ImportError, ValueError, OSError):
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 <= soft < _OPEN_FILES:
            resource.setrlimit(resource.RLIMIT_NOFILE, (_OPEN_FILES if hard < 0 else min(hard, _OPEN_FILES), hard))
