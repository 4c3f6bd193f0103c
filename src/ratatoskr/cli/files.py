"""`cat`, `ls`, `pack`, `find` and `mcp`: the commands for stored recordings."""

import codecs
import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from ratatoskr.cli.console import ProgressLine, say, warn, working
from ratatoskr.cli.options import AsJson, File
from ratatoskr.core import jsontext, units
from ratatoskr.core.errors import RatatoskrError, cannot, missing_extra
from ratatoskr.core.safetext import safe
from ratatoskr.recording import store

_LISTED = 20
_SHOWN, _MOST_WARNINGS = 20, 3


def cat_command(
    file: File,
    stream: Annotated[
        int | None, typer.Option("--stream", metavar="N", min=0, help="Print only this response, counted from 0.")
    ] = None,
    request: Annotated[
        bool, typer.Option("--request", help="Print the request's body instead, with credentials masked.")
    ] = False,
) -> None:
    """Print the exact response bodies, as `zstd -dc` does.

    It also reads files that are damaged or still being recorded. On a terminal, control characters are made visible.

    \b
    Examples:
      ratatoskr cat last > reply.sse
      ratatoskr cat agent.sse.zst --stream 2 --request | jq .messages
    """
    from ratatoskr.cli.loading import open_exact_reader
    from ratatoskr.share.library.bodies import bodies_in

    losses: list[str] = []
    with open_exact_reader(file) as reader:
        if reader.header.log:
            losses.append(f"it is {reader.header.log}, so this is rebuilt and is not what was sent")
        bodies = bodies_in(reader, stream, request, losses)
        if sys.stdout.isatty():
            text = ""
            for text in codecs.iterdecode(bodies, "utf-8", "replace"):
                sys.stdout.write(safe(text))
            if text and not text.endswith("\n"):
                sys.stdout.write("\n")
        else:
            sys.stdout.buffer.writelines(bodies)
        sys.stdout.flush()
        for loss in dict.fromkeys(losses):
            warn(f"{reader.name}: {loss}")


def ls_command(
    everything: Annotated[
        bool, typer.Option("--all", "-a", help=f"List them all, not just the last {_LISTED}.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """List your recordings, with the newest last.

    \b
    Examples:
      ratatoskr ls
      ratatoskr ls --all --json | jq -r '.recordings[] | select(.status == "cut") | .path'
    """
    from ratatoskr.share.library.listing import listed, table

    paths = store.known_with_status()
    shown = paths if everything else paths[-_LISTED:]
    with ProgressLine() as progress:
        rows = listed(shown, progress.bar)
    if as_json:
        print(jsontext.dumps({"recordings": rows}, indent=2))
    elif rows:
        print("\n".join(table(rows)), flush=True)
    if not paths:
        say(f"No recordings in {store.directory()} yet: {store.HOW_TO_RECORD}")
    elif len(shown) < len(paths):
        say(f"The last {len(shown)} of {len(paths):,}; --all lists the rest.")
    elif not as_json:
        say(f"{units.counted(len(paths), 'recording')}; names without a folder are in {store.directory()}")


def pack_command(
    files: Annotated[list[str], typer.Argument(metavar="FILE", help="Recordings, or `last`.")],
) -> None:
    """Repack recordings, to make them smaller and faster to open.

    This happens by itself when a recording ends. You need it only if the recorder was killed.

    \b
    Examples:
      ratatoskr pack last
    """
    from ratatoskr.recording.importers.sources import path_of
    from ratatoskr.recording.packing import pack

    failed = False
    for file in files:
        try:
            path = path_of(file)
            with ProgressLine() as progress:
                before, after = pack(path, lambda fraction: progress.bar("packing", fraction))
            say(f"{path}: {units.size(before)} → {units.size(after)}")
        except RatatoskrError as error:
            if len(files) == 1:
                raise
            say(f"ratatoskr: {error}")
            failed = True
    if failed:
        raise typer.Exit(2)


def find_command(
    words: Annotated[
        list[str] | None, typer.Argument(metavar="TEXT", help="The text to find. Capitals do not matter.")
    ] = None,
    code: Annotated[
        str | None, typer.Option("--code", metavar="CODE", help="Find only turns with this finding.")
    ] = None,
    model: Annotated[
        str | None, typer.Option("--model", metavar="NAME", help="Find only turns whose model's name contains this.")
    ] = None,
    host: Annotated[
        str | None, typer.Option("--host", metavar="HOST", help="Find only turns whose host and port contain this.")
    ] = None,
    since: Annotated[
        str | None,
        typer.Option("--since", metavar="WHEN", help="Search from this date (2026-01-31), time or age (3h, 2d)."),
    ] = None,
    until: Annotated[
        str | None, typer.Option("--until", metavar="WHEN", help="Search up to and including this date, time or age.")
    ] = None,
    everything: Annotated[
        bool, typer.Option("--all", "-a", help=f"List all matches, not just the last {_SHOWN}.")
    ] = False,
    as_json: AsJson = False,
    places: Annotated[
        list[str] | None,
        typer.Option("--in", metavar="PATH", help="Search only this file or folder, such as an agent's logs."),
    ] = None,
) -> None:
    """Search all recordings: prompts, replies, calls and findings.

    \b
    Examples:
      ratatoskr find 'low tide'
      ratatoskr find --code stall --host api.openai.com --since 2d
      ratatoskr find 'rm -rf' --in ~/.claude/projects
    """
    from ratatoskr.core.printing import terminal
    from ratatoskr.share.library.search import Filters, find, match_lines

    filters = Filters(" ".join(words or []), code=code, model=model, host=host, since=since, until=until)
    files = _files_in(places) if places else store.known_with_status()
    with working("searching"), ProgressLine() as progress:
        result = find(files, filters, None if everything or as_json else _SHOWN, progress.bar)
    if code and not result.total:
        from ratatoskr.analysis.check.catalogue import require_known

        require_known(code, "--code")
    for row in result.unreadable[:_MOST_WARNINGS]:
        warn(f"not searched: {row.error}")
    if as_json:
        print(jsontext.dumps({"matches": result.matches}, indent=2))
        return
    out = terminal()
    out.write(match_lines(result.matches, filters.text, out))
    rest = f"; these are the last {_SHOWN}, and --all lists the rest" if len(result.matches) < result.total else ""
    searched = units.counted(len(files) - len(result.unreadable), "recording")
    say(f"{units.counted(result.total, 'match', 'matches')} in {searched}{rest}")


def _files_in(places: list[str]) -> list[tuple[Path, os.stat_result]]:
    """Return these files and those in these folders, from oldest to newest."""
    from ratatoskr.share.library.folders import with_folders_opened

    files = []
    for name in with_folders_opened(places):
        with cannot(f"read {name}"):
            files.append((Path(name).absolute(), os.stat(name)))
    return sorted(files, key=lambda file: file[1].st_mtime_ns)


def mcp_command(
    folders: Annotated[
        list[Path] | None,
        typer.Argument(
            metavar="FOLDER", exists=True, file_okay=False, help="Also offer the recordings in these folders."
        ),
    ] = None,
) -> None:
    """Let a coding agent read your recordings through MCP.

    \b
    Examples:
      claude mcp add ratatoskr -- ratatoskr mcp tests/snapshots
    """
    try:
        from ratatoskr.cli.mcp_server import build_server
    except ModuleNotFoundError as error:
        raise missing_extra("`mcp`", "mcp", error) from None

    build_server(folders or []).run()
