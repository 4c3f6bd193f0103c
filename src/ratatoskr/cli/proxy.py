"""`run` and `proxy`: record another program's traffic."""

import sys
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypeAlias

import typer

from ratatoskr.cli.console import ProgressLine, command_line, say
from ratatoskr.cli.options import AllowHost, Bind, CaCert, Force, Output, ProfileName, Raw
from ratatoskr.core.errors import RatatoskrError
from ratatoskr.core.wire.faults import FAULT_HELP, parse_faults
from ratatoskr.server.net import loopback

if TYPE_CHECKING:
    from ratatoskr.server.proxy.server import ProxyServer

_USUAL_PORT = 8484

Command: TypeAlias = Annotated[list[str], typer.Argument(metavar="-- COMMAND", help="The application to run.")]
Hosts: TypeAlias = Annotated[
    list[str] | None,
    typer.Option("--host", metavar="HOST[:PORT]", help="Treat this host as a model's API. Repeatable."),
]
KeepUrls: TypeAlias = Annotated[
    bool, typer.Option("--keep-urls", help="Leave base-URL variables as they are, and set only proxy variables.")
]
NoProbe: TypeAlias = Annotated[
    bool,
    typer.Option(
        "--no-probe", help="Do not load the probe into Python or Node. Turns then do not know which line sent them."
    ),
]
Faults: TypeAlias = Annotated[list[str] | None, typer.Option("--fault", metavar="FAULT", help=FAULT_HELP)]


def run_command(
    command: Command,
    host: Hosts = None,
    opened: Annotated[
        list[str] | None,
        typer.Option(
            "--open",
            metavar="HOST[:PORT]",
            help="Record HTTPS to this host even from clients such as curl. Repeatable.",
        ),
    ] = None,
    passed: Annotated[
        list[str] | None, typer.Option("--pass", metavar="HOST[:PORT]", help="Do not record this host. Repeatable.")
    ] = None,
    cacert: CaCert = None,
    output: Output = None,
    force: Force = False,
    keep_urls: KeepUrls = False,
    no_probe: NoProbe = False,
    fault: Faults = None,
) -> None:
    """Run a program, and record its traffic and its output.

    You do not have to change the program, and its keys are masked in the recording. If recording a connection would
    break it, as with HTTP/2 or a pinned certificate, it is let through unrecorded and listed at the end.
    To watch the run as it happens, type `ratatoskr replay last --follow` in another terminal.

    \b
    Examples:
      ratatoskr run -- python agent.py
      ratatoskr run --host llm.example.com -o bug.sse.zst -- codex exec "fix the test"
    """
    from ratatoskr.recording import store
    from ratatoskr.server.proxy.child import Child
    from ratatoskr.server.proxy.scope import Scope
    from ratatoskr.server.proxy.worker import continue_in_worker

    child = Child(command)
    scope = Scope(
        host or (), cacert, redirects=not keep_urls, probes=not no_probe, opened=opened or (), passed=passed or ()
    )
    label, line = f"run-{Path(command[0]).name}", command_line()
    faults, worker = parse_faults(fault), continue_in_worker()
    # Whatever is loaded before the fork has to be copied for the worker, and this is most of the program.
    from ratatoskr.server.proxy.run import ForwardProxy, summary

    with ForwardProxy(
        scope,
        output,
        force=force,
        faults=faults,
        command=line,
        label=label,
        worker=worker,
        keeps_index=True,
    ) as proxy:
        store.remember_as_last(proxy.path)
        status = proxy.run(child)
        proxy.progress = ProgressLine().bar  # its delay counts from here, and the summary's first line erases it
    for said in summary(proxy):
        say(said)
    proxy.serve_survivors(status)
    raise typer.Exit(status)


def proxy_command(
    upstream: Annotated[str, typer.Argument(metavar="UPSTREAM", help="The server's URL, with any path prefix.")],
    command: Annotated[
        list[str] | None,
        typer.Argument(metavar="-- COMMAND", help="A client to run. {url} and $RATATOSKR_URL become the proxy's URL."),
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
    headless: Annotated[
        bool, typer.Option("--headless", help="Print a line for each request, and show no dashboard.")
    ] = False,
    stdio: Annotated[
        bool, typer.Option("--stdio", help="Record COMMAND, which is an MCP server on stdio. Give no UPSTREAM.")
    ] = False,
    output: Output = None,
    force: Force = False,
    env: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME[=VALUE]", help="Set NAME for COMMAND, to the proxy's URL or to VALUE. Repeatable."),
    ] = None,
    cacert: CaCert = None,
    fault: Faults = None,
    bind: Bind = loopback.HOST,
    allow_host: AllowHost = None,
    profile: ProfileName = None,
    raw: Raw = False,
) -> None:
    """Record the traffic to one server, through a reverse proxy.

    Set your client's base URL to the URL that this prints. To record everything that a program sends, with no change
    to its settings, use `run` instead.

    \b
    Examples:
      ratatoskr proxy https://api.anthropic.com
      ratatoskr proxy https://api.openai.com/v1 --env OPENAI_BASE_URL -- python app.py
      ratatoskr proxy http://127.0.0.1:11434 --headless --fault cut@3,request=0
      ratatoskr proxy --stdio -- npx some-mcp-server
    """
    from ratatoskr.dialects.profiles.loading import load_profile
    from ratatoskr.server.net.upstream import Upstream
    from ratatoskr.server.proxy.child import Child, outer_url
    from ratatoskr.server.proxy.running import run_proxy, run_stdio
    from ratatoskr.server.proxy.server import ProxyServer

    line = command_line()
    if stdio:
        if any([env, cacert, fault, allow_host, port is not None]):
            raise RatatoskrError("--stdio takes only -o, --force and -- COMMAND; leave out the other options")
        raise typer.Exit(run_stdio([upstream, *(command or ())], output, say, force=force, line=line))
    if env and not command:
        raise RatatoskrError("--env sets a variable for a command: end the line with -- COMMAND")
    child = Child(command, env or []) if command else None
    if port is None:
        port = 0 if child else _USUAL_PORT
    open_proxy = partial(
        ProxyServer,
        Upstream(outer_url(upstream), cacert),
        output,
        force=force,
        bind=bind,
        port=port,
        allowed_hosts=allow_host or (),
        faults=parse_faults(fault),
        command=line,
        profile=load_profile(profile) if profile else None,
    )
    watch = None
    if not child and not headless and _is_interactive():
        watch = partial(_watch_in_dashboard, raw=raw, profile=profile)
    raise typer.Exit(run_proxy(open_proxy, say, child=child, watch=watch, headless=headless))


def _is_interactive() -> bool:
    return sys.stdin.isatty() and sys.stdout.isatty()


def _watch_in_dashboard(proxy: "ProxyServer", *, raw: bool, profile: str | None) -> int:
    from ratatoskr.cli.dashboard import run_dashboard
    from ratatoskr.timeline.opening import open_reader

    with open_reader(proxy.path) as reader:
        return run_dashboard(reader, controls=proxy, follow=True, raw=raw, profile=profile)
