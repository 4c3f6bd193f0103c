"""`redact`: a copy that is fit to share."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from ratatoskr.cli.console import ProgressLine, warn
from ratatoskr.cli.options import DialectName, File, Force, ProfileName
from ratatoskr.core.errors import RatatoskrError
from ratatoskr.core.safetext import safe_line
from ratatoskr.share.export.formats import format_of


def redact_command(
    file: File,
    output: Annotated[Path, typer.Option("-o", "--output", metavar="OUT", help="Where to write the copy.")],
    patterns: Annotated[
        list[str] | None,
        typer.Option("--pattern", metavar="REGEX", help="Also replace what this matches. Repeatable."),
    ] = None,
    panes: Annotated[
        list[str] | None,
        typer.Option(
            "--drop",
            metavar="PANE",
            help="Leave out the program's `output`, or a side channel such as `log` or `persona`. Repeatable.",
        ),
    ] = None,
    prose: Annotated[bool, typer.Option("--prose", help="Replace all prose, and keep only the structure.")] = False,
    force: Force = False,
    dialect: DialectName = None,
    profile: ProfileName = None,
) -> None:
    """Make a copy without keys, passwords and e-mail addresses.

    The copy has the same lengths, chunks and times as the original, so it still shows the same bug.

    \b
    Examples:
      ratatoskr redact last -o bug.sse.zst
      ratatoskr redact last -o bug.sse.zst --pattern 'ACME-\\d+' --drop persona --drop log
      ratatoskr redact session.har -o bug.sse.zst --prose
    """
    from ratatoskr.cli.loading import open_exact_reader
    from ratatoskr.share.export.recording import readable_records
    from ratatoskr.share.redact.copy import Redaction
    from ratatoskr.timeline.chooser import chooser_for

    quoted = shlex.quote(str(output))
    if (by_suffix := format_of(output)) and by_suffix.name != "recording":
        raise RatatoskrError(f"`redact` writes a recording: pass -o OUT.sse.zst, then `export OUT.sse.zst -o {quoted}`")
    if output == Path("-"):
        raise RatatoskrError("a recording needs a file: pass -o OUT.sse.zst")
    with open_exact_reader(file) as reader, ProgressLine() as progress:
        redaction = Redaction(patterns or [], panes or [], prose, progress.bar)
        chooser = chooser_for(reader.header, dialect, profile)
        redaction.run(reader.header, readable_records(reader, redaction.warnings.append), chooser, output, force=force)
    for line in [*redaction.report, f"wrote {output}; read it before you send it: ratatoskr replay {quoted}"]:
        print(safe_line(line))
    for warning in redaction.warnings:
        warn(warning)
