"""`export`: a recording in another format."""

import sys
from collections.abc import Iterable
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from ratatoskr.cli.console import say, warn
from ratatoskr.cli.options import DialectName, Force, ProfileName
from ratatoskr.core import units
from ratatoskr.core.errors import RatatoskrError


class Format(StrEnum):
    recording = "recording"
    markdown = "markdown"
    html = "html"
    har = "har"
    vcr = "vcr"
    curl = "curl"
    otlp = "otlp"
    parquet = "parquet"


BY_SUFFIX = {
    ".zst": Format.recording,
    ".md": Format.markdown,
    ".html": Format.html,
    ".har": Format.har,
    ".yaml": Format.vcr,
    ".yml": Format.vcr,
    ".sh": Format.curl,
    ".parquet": Format.parquet,
}


def export_command(
    files: Annotated[
        list[str],
        typer.Argument(
            metavar="FILE", help="A recording, `last`, `-` or another tool's file. parquet takes many, and folders."
        ),
    ],
    chosen: Annotated[
        Format | None, typer.Option("--format", help="What to write. [default: by the suffix of OUT]")
    ] = None,
    turn: Annotated[int | None, typer.Option("--turn", metavar="N", min=0, help="Only this turn.")] = None,
    output: Annotated[
        Path | None, typer.Option("-o", "--output", metavar="OUT", help="Where to write. [default: stdout]")
    ] = None,
    force: Force = False,
    endpoint: Annotated[
        str | None, typer.Option("--endpoint", metavar="URL", help="otlp: send the spans to this OTLP/HTTP receiver.")
    ] = None,
    content: Annotated[
        bool, typer.Option("--content", help="otlp, parquet: include messages and tool arguments.")
    ] = False,
    dialect: DialectName = None,
    profile: ProfileName = None,
) -> None:
    """Write a recording in another format. Run `redact` first if it is to leave your hands.

    \b
    Examples:
      ratatoskr export last -o report.html
      ratatoskr export last --format curl --turn 2
      ratatoskr export session.har --turn 0 -o snapshot.sse.zst
      ratatoskr export last --format otlp --endpoint http://127.0.0.1:4318
      ratatoskr export runs/ -o turns.parquet
    """
    from ratatoskr.cli.loading import loaded, open_reader
    from ratatoskr.recording import store
    from ratatoskr.share.export.selection import chosen_turns
    from ratatoskr.share.export.writing import formatter, save_copy

    output = None if output == Path("-") else output
    chosen = chosen or (Format.otlp if endpoint else BY_SUFFIX.get(output.suffix.lower()) if output else None)
    if chosen is None:
        raise RatatoskrError(f"pass --format with one of {', '.join(Format)}")
    if (endpoint and chosen != Format.otlp) or (content and chosen not in (Format.otlp, Format.parquet)):
        raise RatatoskrError("--endpoint and --content go with --format otlp, and --content with parquet too")
    file, *others = files
    if others and chosen != Format.parquet:
        raise RatatoskrError("only --format parquet takes several files; to name the file to write, pass -o OUT")
    if output:
        for each in files:
            refuse_to_replace_source(each, output)
        store.check_free(output, force=force)
    if chosen == Format.parquet:
        _export_table(files, turn, output, force, content, dialect, profile)
        return
    if chosen == Format.recording:
        if output is None:
            raise RatatoskrError("a recording needs a file: pass -o OUT.sse.zst")
        with open_reader(file) as reader:
            save_copy(reader, turn, output, warn, force=force)
        _report(output)
        return
    with loaded(file, dialect, profile) as timeline:
        turns = chosen_turns(timeline, turn)
        if chosen != Format.otlp:
            write_text(formatter(chosen)(timeline, turns, warn), output, force)
            return
        from ratatoskr.share.export import otlp

        if output or not endpoint:
            write_text(otlp.json_lines(otlp.spans(timeline, turns, warn, content=content)), output, force)
        if endpoint:
            spans = otlp.spans(timeline, turns, (lambda said_already: None) if output else warn, content=content)
            say(f"sent {units.counted(otlp.send(spans, endpoint, warn), 'span')}")


def refuse_to_replace_source(file: str, output: Path) -> None:
    from ratatoskr.recording.importers.sources import path_of

    source = path_of(file)
    if output.exists() and source.exists() and output.samefile(source):
        raise RatatoskrError(f"{output} is the file being read; choose another name")


def _export_table(
    files: list[str],
    turn: int | None,
    output: Path | None,
    force: bool,
    content: bool,
    dialect: str | None,
    profile: str | None,
) -> None:
    """A file that cannot be read does not cost the others their rows, but the exit code is 2."""
    from ratatoskr.cli.loading import loaded
    from ratatoskr.share.export.parquet import TurnTable
    from ratatoskr.share.export.selection import chosen_turns
    from ratatoskr.share.library.folders import with_folders_opened

    if output is None and sys.stdout.isatty():
        raise RatatoskrError("Parquet is not text: pass -o OUT.parquet")
    table, sources, failed = TurnTable(content=content), with_folders_opened(files), 0
    for source in sources:
        try:
            with loaded(source, dialect, profile) as timeline:
                table.add(timeline, chosen_turns(timeline, turn))
        except RatatoskrError as error:
            if (failed := failed + 1) == len(sources):
                raise
            warn(f"left out: {error}")
    _write([table.as_parquet()], output, force)
    if failed:
        raise typer.Exit(2)


def write_text(pieces: Iterable[str], output: Path | None, force: bool) -> None:
    _write((piece.encode() for piece in pieces), output, force)


def _write(pieces: Iterable[bytes], output: Path | None, force: bool) -> None:
    from ratatoskr.share.export.writing import save_bytes

    if output is None:
        sys.stdout.buffer.writelines(pieces)
    else:
        save_bytes(pieces, output, force=force)
        _report(output)


def _report(output: Path) -> None:
    say(f"wrote {output} ({units.size(output.stat().st_size)})")
