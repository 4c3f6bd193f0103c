"""`cat`, `ls` and `pack`: the recordings themselves."""

import codecs
import sys
from typing import Annotated

import typer

from ratatoskr.cli.console import ProgressLine, say, warn
from ratatoskr.cli.options import AsJson, File
from ratatoskr.core import jsontext, units
from ratatoskr.core.errors import RatatoskrError
from ratatoskr.core.safetext import safe
from ratatoskr.recording import store
from ratatoskr.recording.importers.sources import path_of
from ratatoskr.recording.packing import pack

_LISTED = 20


def cat_command(
    file: File,
    stream: Annotated[
        int | None, typer.Option("--stream", metavar="N", min=0, help="Only this stream, counted from 0.")
    ] = None,
    request: Annotated[bool, typer.Option("--request", help="The request body instead, credentials masked.")] = False,
) -> None:
    """Print the exact response bodies, as `zstd -dc` does.

    It also reads files that are damaged or still being recorded. On a terminal, control characters are made visible.

    \b
    Examples:
      ratatoskr cat last > reply.sse
      ratatoskr cat agent.sse.zst --stream 2 --request | jq .messages
    """
    from ratatoskr.cli.loading import open_reader
    from ratatoskr.share.library.bodies import bodies_in

    losses: list[str] = []
    with open_reader(file) as reader:
        bodies = bodies_in(reader, stream, request, losses)
        if sys.stdout.isatty():
            text = ""
            for text in codecs.iterdecode(bodies, "utf-8", "replace"):
                sys.stdout.write(safe(text))
            sys.stdout.write("" if text.endswith("\n") or not text else "\n")
        else:
            sys.stdout.buffer.writelines(bodies)
        sys.stdout.flush()
        for loss in dict.fromkeys(losses):
            warn(f"{reader.name}: {loss}")


def ls_command(
    everything: Annotated[bool, typer.Option("--all", "-a", help=f"All of them, not just the last {_LISTED}.")] = False,
    as_json: AsJson = False,
) -> None:
    """List past recordings, wherever -o put them, the newest last.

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

    A clean close does this by itself. Use it on a file whose recorder was killed.

    \b
    Examples:
      ratatoskr pack last
    """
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
