"""`serve` and `shake`: play recordings and scripts to a real client."""

from typing import Annotated

import typer

from ratatoskr.cli.console import ProgressLine, say, warn
from ratatoskr.cli.options import AllowHost, Bind, IgnoredPointers, Port
from ratatoskr.cli.proxy import Faults
from ratatoskr.core.safetext import safe_line
from ratatoskr.core.units import size
from ratatoskr.server.net.loopback import HOST


def serve_command(
    files: Annotated[
        list[str], typer.Argument(metavar="FILE", help="Recordings, saved bodies, HARs, cassettes or TOML scripts.")
    ],
    port: Port = 0,
    speed: Annotated[
        float, typer.Option("--speed", metavar="X", help="The pace of replies: 2 is twice as fast, and 0 has no delay.")
    ] = 1.0,
    faults: Faults = None,
    match: Annotated[
        str,
        typer.Option(
            "--match",
            metavar="path|body|content",
            help="With body, the query and body must be as recorded too. With content, the clock may differ.",
        ),
    ] = "path",
    ignore: IgnoredPointers = None,
    strict: Annotated[
        bool, typer.Option("--strict", help="Exit 1 if a request had no reply, or a reply was not used.")
    ] = False,
    loop: Annotated[bool, typer.Option("--loop", help="Start a route's replies again when they run out.")] = False,
    bind: Bind = HOST,
    allow_host: AllowHost = None,
) -> None:
    """Start a fake server that answers from recordings or scripts.

    Set your client's base URL to the URL that this prints. It logs each request to stderr, until you press Ctrl-C.
    If a script holds a reply back, Enter releases it.

    \b
    Examples:
      ratatoskr serve last --port 8080 --loop
      ratatoskr serve chat.sse.zst --fault cut@3,request=0
      ratatoskr serve weather.toml --speed 0
    """
    from ratatoskr.server.net.foreground import LogLines, on_each_typed_line, on_stop_signals
    from ratatoskr.server.stub.server import StubServer

    log = LogLines(say)
    stub = StubServer(
        files,
        port=port,
        bind=bind,
        allow_hosts=allow_host or (),
        speed=speed,
        faults=faults or (),
        match=match,
        ignore=ignore or (),
        loop=loop,
        log=log.put,
        keep_requests=False,
    )
    for warning in stub.warnings:
        warn(warning)
    on_stop_signals(lambda number: log.stop())
    with stub:
        print(stub.url, flush=True)
        say(f"serving {stub.summary}; Ctrl-C stops")
        if len(stub.hosts) > 1:
            for host in stub.hosts:
                say(f"  only {host}: {stub.url}/~{host}")
        if stub.has_holds:
            on_each_typed_line(stub.holds.release)
        log.print_until_stopped()
    log.print_the_rest()
    if strict and (stub.problems or stub.unused):
        for unused in stub.unused:
            say(unused)
        raise typer.Exit(1)


def shake_command(
    file: Annotated[str, typer.Argument(metavar="FILE", help="A recording, saved body, HAR, cassette or TOML script.")],
    command: Annotated[
        list[str],
        typer.Argument(
            metavar="-- COMMAND", help="The client to run. {url} and $RATATOSKR_URL become the server's URL."
        ),
    ],
    env: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME[=VALUE]", help="Set NAME for COMMAND, to the server's URL or to VALUE. Repeatable."),
    ] = None,
    timeout: Annotated[float, typer.Option(min=0.01, metavar="SECONDS", help="Stop a run that takes longer.")] = 30,
    status_only: Annotated[
        bool, typer.Option("--status-only", help="Compare only the exit status, and not stdout.")
    ] = False,
) -> None:
    """Test whether a client copes with every valid form of a stream.

    It runs COMMAND against the replies in FILE. Then it sends the same replies in other valid ways, such as with CRLF
    or one byte at a time. If the command's output or exit status changes, the exit code is 1, and you get a `serve`
    command that shows the bug.

    \b
    Examples:
      ratatoskr shake last -- python client.py {url}
      ratatoskr shake chat.sse.zst --env OPENAI_BASE_URL={url}/v1 -- node app.js
    """
    from ratatoskr.server.proxy.child import Child
    from ratatoskr.server.shake import Shaker, report

    verdicts = []
    with ProgressLine(after=0) as progress:
        child = Child(command, env or [])
        shaker = Shaker(file, child, timeout=timeout, status_only=status_only, progress=progress.update)
        for warning in shaker.warnings():
            warn(warning)
        _print_row(progress, "plain", f"exit {shaker.plain.status}, {size(len(shaker.plain.stdout))} of output")
        for verdict in shaker.verdicts():
            verdicts.append(verdict)
            if verdict.skipped:
                _print_row(progress, "-", f"{verdict.framing.name} (left out: {verdict.skipped})")
            else:
                _print_row(progress, "FAILS" if verdict.failure else "ok", verdict.framing.name)
    print(*map(safe_line, report(shaker, verdicts)), sep="\n")
    if any(verdict.failure for verdict in verdicts):
        raise typer.Exit(1)


def _print_row(progress: ProgressLine, result: str, what: str) -> None:
    progress.clear()
    print(f"{result:5}  {what}", flush=True)
