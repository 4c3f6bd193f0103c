"""`shake`: find the legal framing that breaks a client."""

import shlex
from collections.abc import Iterator
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ratatoskr.cli.console import ProgressLine, warn
from ratatoskr.errors import RatatoskrError
from ratatoskr.safetext import safe_line
from ratatoskr.units import counted, size

if TYPE_CHECKING:
    from ratatoskr.shake.shaking import ClientResult, Shaker, Verdict

_SHOWN_BEFORE, _SHOWN = 30, 80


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
    from ratatoskr.proxy.child import Child
    from ratatoskr.recording import store
    from ratatoskr.shake.shaking import Shaker, Varies

    if file == "-" or (Path(file).exists() and not Path(file).is_file()):
        raise RatatoskrError(f"shake reads FILE afresh for each run, so it must be a file, and {file} is not")
    file = str(store.last()) if file == "last" else file
    invocation = Child(command, env or []).invocation
    progress = ProgressLine(after=0)
    try:
        with progress:
            shaker = Shaker(file, invocation, timeout=timeout, status_only=status_only, progress=progress.update)
        for problem in shaker.problems[:1]:
            warn(problem)
        if shaker.plain.status:
            warn(f"the command fails with the plain replies too: {shaker.plain.complaint or 'nothing on stderr'}")
        elif not shaker.plain.stdout and not status_only:
            warn("the command prints nothing, so only its exit status can show a difference")
        _row("plain", f"exit {shaker.plain.status}, {size(len(shaker.plain.stdout))} of output")
        verdicts = []
        for verdict in shaker.verdicts():
            with progress:  # which erases its line
                verdicts.append(verdict)
            if verdict.skipped:
                _row("-", f"{verdict.framing.name} (left out: {verdict.skipped})")
            else:
                _row("FAILS" if verdict.failure else "ok", verdict.framing.name)
    except Varies as varies:
        with progress:
            first, second = varies.runs
        one, other = _contrasted(first, second)
        hint = "; --status-only ignores the output" if first.status == second.status else ""
        raise RatatoskrError(f"{varies}: the same replies gave {one}, then {other}{hint}") from None
    print(*map(safe_line, _report(shaker, verdicts, file)), sep="\n")
    if any(verdict.failure for verdict in verdicts):
        raise typer.Exit(1)


def _row(result: str, what: str) -> None:
    print(f"{result:5}  {what}", flush=True)


def _report(shaker: "Shaker", verdicts: list["Verdict"], file: str) -> Iterator[str]:
    from ratatoskr.shake.framings import around

    reported = []
    for verdict in verdicts:
        if verdict.failure is None or verdict.faults in reported:
            continue
        reported.append(verdict.faults)
        yield from ("", f"With {verdict.framing.name}:")
        for number, at in verdict.splits[:1]:
            before, after = around(shaker.bodies[number].under(verdict.framing.base), at)
            more = f" (the first of {len(verdict.splits):,})" if len(verdict.splits) > 1 else ""
            yield f"  split   {before} ┃ {after}{more}"
        plain, shaken = _contrasted(shaker.plain, verdict.failure)
        yield from (f"  plain   {plain}", f"  shaken  {shaken}")
        if verdict.failure.complaint not in ("", shaker.plain.complaint):
            yield f"  stderr  {verdict.failure.complaint}"
        faults = [word for fault in verdict.faults for word in ("--fault", fault)]
        yield f"  {shlex.join(['ratatoskr', 'serve', file, '--speed', '0', *faults])}"
    tried = counted(sum(not verdict.skipped for verdict in verdicts), "framing")
    failed = sum(verdict.failure is not None for verdict in verdicts)
    yield from ("", f"{failed} of {tried} changed the result." if failed else f"The same result under {tried}.")


def _contrasted(first: "ClientResult", second: "ClientResult") -> tuple[str, str]:
    """Each run's status, and its output from just before where the two differ."""
    texts = [run.stdout.decode(errors="replace") for run in (first, second)]
    start = max(sum(takewhile(bool, map(str.__eq__, *texts))) - _SHOWN_BEFORE, 0)

    def described(run: "ClientResult", text: str) -> str:
        status = "no end before --timeout" if run.status is None else f"exit {run.status}"
        shown = f'"{"…" if start else ""}{safe_line(text[start:], _SHOWN)}"' if text else "no output"
        return status if first.stdout == second.stdout else f"{status}, {shown}"

    return described(first, texts[0]), described(second, texts[1])
