"""`diff`: compare two runs."""

from typing import Annotated

import typer

from ratatoskr.cli.loading import loaded
from ratatoskr.cli.options import AsJson, DialectName, ProfileName
from ratatoskr.core import jsontext
from ratatoskr.core.errors import RatatoskrError


def diff_command(
    a: Annotated[str, typer.Argument(metavar="A", help="A recording, `last`, `-`, or another tool's file.")],
    b: Annotated[str, typer.Argument(metavar="B", help="The run to compare it with.")],
    shape: Annotated[
        bool, typer.Option("--shape", help="Compare only event types, fields, field types and order.")
    ] = False,
    ignore: Annotated[
        list[str] | None,
        typer.Option(
            "--ignore", metavar="POINTER", help="Pass over this part of each request; * is any key. Repeatable."
        ),
    ] = None,
    as_json: AsJson = False,
    dialect: DialectName = None,
    profile: ProfileName = None,
) -> None:
    """Compare two runs, thread by thread, and exit 1 if they differ.

    Ids and times are passed over. Timing is shown, but is not a difference. Across dialects, meaning is compared.

    \b
    Examples:
      ratatoskr diff good.sse.zst last
      ratatoskr diff v0.19.sse.zst v0.20.sse.zst --shape
    """
    from ratatoskr.analysis.diff.report import compare, comparison_text
    from ratatoskr.core.printing import terminal

    if a == b == "-":
        raise RatatoskrError("only one of A and B can be stdin")
    with loaded(a, dialect, profile) as one, loaded(b, dialect, profile) as other:
        comparison = compare(one, other, shape=shape, ignore=ignore or [])
    if as_json:
        print(jsontext.dumps(comparison, indent=2))
    else:
        out = terminal()
        out.write(comparison_text(comparison, out))
    if not comparison.same:
        raise typer.Exit(1)
