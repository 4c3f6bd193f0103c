"""`run`: record all of a command's model traffic."""

from pathlib import Path
from typing import Annotated, TypeAlias

import typer

from ratatoskr.cli.console import command_line, say
from ratatoskr.cli.options import Force, Output
from ratatoskr.core.wire.faults import FAULT_HELP, parse_faults

Command: TypeAlias = Annotated[list[str], typer.Argument(metavar="-- COMMAND", help="The application to run.")]
Hosts: TypeAlias = Annotated[
    list[str] | None, typer.Option("--host", metavar="HOST[:PORT]", help="Record this host too. Repeatable.")
]
Cacert: TypeAlias = Annotated[
    Path | None, typer.Option("--cacert", metavar="FILE", help="Trust these CAs too, in PEM form.")
]
KeepUrls: TypeAlias = Annotated[
    bool, typer.Option("--keep-urls", help="Leave base-URL variables as they are, and set only proxy variables.")
]
Faults: TypeAlias = Annotated[list[str] | None, typer.Option("--fault", metavar="FAULT", help=FAULT_HELP)]


def run_command(
    command: Command,
    host: Hosts = None,
    cacert: Cacert = None,
    output: Output = None,
    force: Force = False,
    keep_urls: KeepUrls = False,
    fault: Faults = None,
) -> None:
    """Record all of an application's model traffic; exit as it does.

    It records model vendors' hosts, those in base-URL variables and those given by --host. Others are passed on unread.
    To watch, run `ratatoskr replay last --follow` in another terminal.

    \b
    Examples:
      ratatoskr run -- python agent.py
      ratatoskr run --host llm.example.com -o bug.sse.zst -- codex exec "fix the test"
    """
    from ratatoskr.recording import store
    from ratatoskr.server.proxy.child import Child
    from ratatoskr.server.proxy.run import ForwardProxy, summary
    from ratatoskr.server.proxy.scope import Scope

    child, scope = Child(command), Scope(host or (), cacert, redirects=not keep_urls)
    label, line = f"run-{Path(command[0]).name}", command_line()
    with ForwardProxy(scope, output, force=force, faults=parse_faults(fault), command=line, label=label) as proxy:
        store.remember_as_last(proxy.path)
        status = proxy.run(child)
    for said in summary(proxy):
        say(said)
    raise typer.Exit(status)
