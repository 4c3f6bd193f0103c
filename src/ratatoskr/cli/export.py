"""`export`: a recording in another format."""

import sys
from collections.abc import Iterable
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from ratatoskr import units
from ratatoskr.cli.console import say, warn
from ratatoskr.cli.options import DialectName, File, Force, ProfileName
from ratatoskr.errors import RatatoskrError


class Format(StrEnum):
    recording = "recording"
    markdown = "markdown"
    html = "html"
    har = "har"
    vcr = "vcr"
    curl = "curl"
    otlp = "otlp"


BY_SUFFIX = {
    ".zst": Format.recording,
    ".md": Format.markdown,
    ".html": Format.html,
    ".har": Format.har,
    ".yaml": Format.vcr,
    ".yml": Format.vcr,
    ".sh": Format.curl,
}


def export_command(
    file: File,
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
        bool, typer.Option("--content", help="otlp: include messages, tool arguments and results.")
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
    """
    from ratatoskr.cli.loading import loaded
    from ratatoskr.export.selection import chosen_turns
    from ratatoskr.recording import store

    output = None if output == Path("-") else output
    chosen = chosen or (Format.otlp if endpoint else BY_SUFFIX.get(output.suffix.lower()) if output else None)
    if chosen is None:
        raise RatatoskrError(f"pass --format with one of {', '.join(Format)}")
    if chosen != Format.otlp and (endpoint or content):
        raise RatatoskrError("--endpoint and --content go with --format otlp")
    if output:
        refuse_to_replace_source(file, output)
        store.check_free(output, force=force)
    if chosen == Format.recording:
        return _export_recording(file, turn, output, force)
    with loaded(file, dialect, profile) as timeline:
        turns = chosen_turns(timeline, turn)
        match chosen:
            case Format.markdown:
                from ratatoskr.export.markdown import markdown as write
            case Format.html:
                from ratatoskr.export.html import html as write
            case Format.har:
                from ratatoskr.export.har import har as write
            case Format.vcr:
                from ratatoskr.export.cassette import cassette as write
            case Format.curl:
                from ratatoskr.export.curl import curl as write
            case Format.otlp:
                from ratatoskr.export import otlp

                spans = otlp.spans(timeline, turns, warn, content=content)
                if output or not endpoint:
                    write_text(otlp.json_lines(spans), output, force)
                if endpoint:
                    otlp.send(spans, endpoint)
                    say(f"sent {units.counted(len(spans), 'span')}")
                return None
        return write_text(write(timeline, turns, warn), output, force)


def refuse_to_replace_source(file: str, output: Path) -> None:
    from ratatoskr.importers.sources import path_of

    source = path_of(file)
    if output.exists() and source.exists() and output.samefile(source):
        raise RatatoskrError(f"{output} is the file being read; choose another name")


def _export_recording(file: str, turn: int | None, output: Path | None, force: bool) -> None:
    from ratatoskr.cli.loading import open_reader
    from ratatoskr.export.selection import one_turn, readable_records
    from ratatoskr.recording.packing import save

    if output is None:
        raise RatatoskrError("a recording needs a file: pass -o OUT.sse.zst")
    with open_reader(file) as reader:
        header, records = reader.header, readable_records(reader, warn)
        if turn is not None:
            header, records = one_turn(header, list(records), turn, reader.name)
        save(output, header, records, force=force)
    _report(output)


def write_text(pieces: Iterable[str], output: Path | None, force: bool) -> None:
    from ratatoskr.recording import store
    from ratatoskr.recording.packing import sibling, write_all

    if output is None:
        sys.stdout.buffer.writelines(piece.encode() for piece in pieces)
        return
    with sibling(output.resolve()) as (temporary, file):
        for piece in pieces:
            write_all(file, piece.encode())
        store.check_free(output, force=force)
        temporary.replace(output.resolve())
    _report(output)


def _report(output: Path) -> None:
    say(f"wrote {output} ({units.size(output.stat().st_size)})")
