"""`shake`: find the legal framing that breaks a client."""

from typing import Annotated

import typer

from ratatoskr.cli.console import ProgressLine, warn
from ratatoskr.core.safetext import safe_line
from ratatoskr.core.units import size


def shake_command(
    file: Annotated[str, typer.Argument(metavar="FILE", help="A recording, saved body, HAR, cassette or TOML script.")],
    command: Annotated[
        list[str], typer.Argument(metavar="-- COMMAND", help="The client. {url} and $RATATOSKR_URL name the server.")
    ],
    env: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME[=VALUE]", help="Set NAME for COMMAND, to the server's URL or to VALUE. Repeatable."),
    ] = None,
    timeout: Annotated[float, typer.Option(min=0.01, metavar="SECONDS", help="Stop a run that takes longer.")] = 30,
    status_only: Annotated[bool, typer.Option("--status-only", help="Compare the exit status, not stdout.")] = False,
) -> None:
    """Find the legal framing that breaks a client.

    Runs COMMAND against FILE as it was sent, then under each framing that means the same, and compares its stdout and
    exit status. Exits 1 if one differs, with the `serve` line that shows it.

    \b
    Examples:
      ratatoskr shake last -- python client.py {url}
      ratatoskr shake chat.sse.zst --env OPENAI_BASE_URL={url}/v1 -- node app.js
    """
    from ratatoskr.server.proxy.child import Child
    from ratatoskr.server.shake.report import report
    from ratatoskr.server.shake.shaking import Shaker

    verdicts = []
    with ProgressLine(after=0) as progress:
        child = Child(command, env or [])
        shaker = Shaker(file, child, timeout=timeout, status_only=status_only, progress=progress.update)
        for warning in shaker.warnings():
            warn(warning)
        _row(progress, "plain", f"exit {shaker.plain.status}, {size(len(shaker.plain.stdout))} of output")
        for verdict in shaker.verdicts():
            verdicts.append(verdict)
            if verdict.skipped:
                _row(progress, "-", f"{verdict.framing.name} (left out: {verdict.skipped})")
            else:
                _row(progress, "FAILS" if verdict.failure else "ok", verdict.framing.name)
    print(*map(safe_line, report(shaker, verdicts)), sep="\n")
    if any(verdict.failure for verdict in verdicts):
        raise typer.Exit(1)


def _row(progress: ProgressLine, result: str, what: str) -> None:
    with progress:  # which erases its line
        pass
    print(f"{result:5}  {what}", flush=True)
