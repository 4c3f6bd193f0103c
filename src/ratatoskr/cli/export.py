"""The `export` command. The formats are listed in share/export/formats.py."""

import sys
from collections.abc import Iterable
from contextlib import nullcontext
from enum import StrEnum
from importlib import import_module
from pathlib import Path
from typing import Annotated

import typer

from ratatoskr.cli.console import say, stdout_is_a_file, warn, working
from ratatoskr.cli.options import DialectName, Force, ProfileName
from ratatoskr.core.errors import RatatoskrError
from ratatoskr.share.export.formats import FORMATS, ExportFormat, format_of

Format = StrEnum("Format", [row.name for row in FORMATS])  # type: ignore[misc]
_WITH_CONTENT = [row.name for row in FORMATS if row.takes_content]
_WITH_ENDPOINT = [row.name for row in FORMATS if row.takes_endpoint]
_WITH_MANY_FILES = [row.name for row in FORMATS if row.takes_many_files]


def export_command(
    files: Annotated[
        list[str],
        typer.Argument(
            metavar="FILE",
            help="A recording, `last`, `-` or another tool's file. "
            f"For {' or '.join(_WITH_MANY_FILES)}, you can give many files, and folders.",
        ),
    ],
    chosen: Annotated[
        Format | None, typer.Option("--format", help="What to write. [default: by the suffix of OUT]")
    ] = None,
    turn: Annotated[
        int | None, typer.Option("--turn", metavar="N", min=0, help="Include only this turn, counted from 0.")
    ] = None,
    output: Annotated[
        Path | None, typer.Option("-o", "--output", metavar="OUT", help="Where to write. [default: stdout]")
    ] = None,
    force: Force = False,
    endpoint: Annotated[
        str | None,
        typer.Option("--endpoint", metavar="URL", help="Send OpenTelemetry spans to this OTLP/HTTP receiver."),
    ] = None,
    content: Annotated[
        bool, typer.Option("--content", help=f"Include messages and tool arguments in {' or '.join(_WITH_CONTENT)}.")
    ] = False,
    exact: Annotated[bool, typer.Option("--exact", help="Keep the credentials that a model's stream holds.")] = False,
    dialect: DialectName = None,
    profile: ProfileName = None,
) -> None:
    """Export a recording as a web page, or for another tool.

    Credentials are masked. To remove e-mail addresses or prose as well, run `redact` first.

    \b
    Examples:
      ratatoskr export last -o report.html
      ratatoskr export last --format curl --turn 2
      ratatoskr export session.har --turn 0 -o snapshot.sse.zst
      ratatoskr export last --format otlp --endpoint http://127.0.0.1:4318
      ratatoskr export runs/ -o turns.parquet
    """
    from ratatoskr.cli.loading import loaded, open_exact_reader, open_reader
    from ratatoskr.recording import store
    from ratatoskr.share.export.selection import ExportJob

    output = None if output == Path("-") else output
    target = _choose_format(chosen, output, endpoint)
    _check_options(target, files, endpoint=endpoint, content=content)
    if output:
        store.check_free(output, force=force)
    module = import_module(f"ratatoskr.share.export.{target.module}")
    if target.refuses_terminal and output is None and sys.stdout.isatty():
        raise RatatoskrError(f"{target.name.capitalize()} is not text: pass -o OUT{target.suffixes[0]}")
    if target.takes_many_files:
        from ratatoskr.share.library.folders import with_folders_opened

        files = with_folders_opened(files)
    job = ExportJob(
        files=files,
        turn=turn,
        output=output,
        force=force,
        content=content,
        endpoint=endpoint,
        writes_traffic=target.writes_traffic,
        open_timeline=lambda file: loaded(file, dialect, profile, exact=exact),
        open_reader=open_exact_reader if exact else open_reader,
        say=say,
        warn=warn,
    )
    # A terminal or a pager shows the output as it comes, and a progress line would land in it.
    is_silent = output or endpoint or stdout_is_a_file()
    with working("exporting") if is_silent else nullcontext():
        module.export(job)
    if job.files_left_out:
        raise typer.Exit(2)


def _choose_format(name: str | None, output: Path | None, endpoint: str | None) -> ExportFormat:
    if name:
        return next(row for row in FORMATS if row.name == name)
    if endpoint:
        return next(row for row in FORMATS if row.takes_endpoint)
    if output and (by_suffix := format_of(output)):
        return by_suffix
    raise RatatoskrError(f"it is not clear which format to write; pass --format with one of {', '.join(Format)}")


def _check_options(target: ExportFormat, files: list[str], *, endpoint: str | None, content: bool) -> None:
    if (endpoint and not target.takes_endpoint) or (content and not target.takes_content):
        both = " or ".join(_WITH_ENDPOINT)
        content_only = " or ".join(name for name in _WITH_CONTENT if name not in _WITH_ENDPOINT)
        raise RatatoskrError(f"--endpoint and --content go with --format {both}, and --content with {content_only} too")
    if len(files) > 1 and not target.takes_many_files:
        names = " or ".join(_WITH_MANY_FILES)
        raise RatatoskrError(f"only --format {names} takes several files; to name the file to write, pass -o OUT")


def write_text(pieces: Iterable[str], output: Path | None, force: bool) -> None:
    from ratatoskr.share.export.selection import write_output

    write_output(pieces, output, say, force=force)
