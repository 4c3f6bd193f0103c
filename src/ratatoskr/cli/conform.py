"""`conform`: try a server against its profile."""

import shlex
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

import typer

from ratatoskr.cli import sending as talking
from ratatoskr.cli.console import say, warn
from ratatoskr.cli.options import Force, Output, ProfileName
from ratatoskr.core.errors import RatatoskrError


def conform_command(
    url: Annotated[str, typer.Argument(metavar="URL", help="The server.")],
    profile: ProfileName = None,
    fix: Annotated[
        Path | None, typer.Option("--fix", metavar="OUT.toml", help="Write the profile with the suggested changes.")
    ] = None,
    prompt: Annotated[
        str | None,
        typer.Option(
            "--say",
            metavar="TEXT",
            parser=talking.typed_text,
            help="The prompt. One that calls a tool proves more. [default: that of --against, or the profile's]",
        ),
    ] = None,
    against: Annotated[
        str | None, typer.Option(metavar="FILE", help="Also compare the events and their fields with this recording.")
    ] = None,
    model: talking.Model = None,
    headers: talking.HeaderLines = None,
    cacert: talking.CaCert = None,
    seconds: Annotated[
        float, typer.Option("--timeout", metavar="SECONDS", min=0.001, help="Give up on a turn after this long.")
    ] = 60,
    output: Output = None,
    force: Force = False,
) -> None:
    """Try a server against its profile.

    It tries a turn, a cancel, a resume and each side channel, and names the profile's lines to change.

    It sends the prompt up to three times, and records it all. Exits 1 on a mismatch.

    \b
    Examples:
      ratatoskr conform http://127.0.0.1:8000 --profile worldtree --fix mine.toml
      ratatoskr conform http://127.0.0.1:8000 --profile mine.toml --fix mine.toml --force
      ratatoskr conform http://127.0.0.1:8000 --profile mine.toml --against good.sse.zst
    """
    from ratatoskr.cli.export import write_text
    from ratatoskr.cli.loading import loaded
    from ratatoskr.client.conform.judging import conform
    from ratatoskr.client.conform.results import changed, table
    from ratatoskr.client.guessing import find_server
    from ratatoskr.core.printing import terminal
    from ratatoskr.dialects.profiles.loading import parse_profile
    from ratatoskr.recording import store

    if fix:
        store.check_free(fix, force=force)
    server = find_server(url, profile, say, headers, cacert)
    with (
        loaded(against, None, profile) if against else nullcontext() as earlier,
        talking.capturing(output, force) as capture,
    ):
        rows = conform(capture, server, model, prompt, seconds, earlier)
    if capture.signals:
        raise typer.Exit(capture.signal_code)
    out = terminal()
    out.write(table(server.profile, rows, out))
    say(f"recorded to {capture.writer.path}")
    if fix:
        source = changed(server.profile.source, rows)
        write_text([source], fix, force)
        if not any(row.changes for row in rows):
            say("no line was changed, as there was nothing to suggest")
        try:
            parse_profile(source, fix.name, str(fix))
        except RatatoskrError as error:
            warn(f"it needs one more change by hand: {error}")
    if any(row.changes for row in rows):
        again = (
            f"run this again with --profile {shlex.quote(str(fix))}" if fix else "--fix OUT.toml makes them in a copy"
        )
        say(f"the suggested lines are guesses, so read them; {again}")
    raise typer.Exit(1 if any(row.verdict == "mismatch" for row in rows) else 0)
