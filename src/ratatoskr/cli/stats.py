"""`stats`: latency markers for each turn, and their percentiles."""

import sys
from typing import Annotated

import typer

from ratatoskr.cli.loading import loaded
from ratatoskr.cli.options import AsJson, DialectName, ProfileName
from ratatoskr.core import jsontext
from ratatoskr.core.errors import RatatoskrError


def stats_command(
    files: Annotated[list[str], typer.Argument(metavar="FILE", help="Recordings, or `last`.")],
    as_json: AsJson = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV, a row for each marker.")] = False,
    turns: Annotated[bool, typer.Option("--turns", help="Show every turn; with --csv, a row for each.")] = False,
    dialect: DialectName = None,
    profile: ProfileName = None,
) -> None:
    """Time turns (TTFT, ITL), and total them by thread and model.

    \b
    Examples:
      ratatoskr stats last
      ratatoskr stats runs/*.sse.zst --json | jq .summary.first_token.p95
      ratatoskr stats day.sse.zst --csv --turns > turns.csv
    """
    from ratatoskr.analysis.timing import stats, tables
    from ratatoskr.core.printing import terminal

    if as_json and as_csv:
        raise RatatoskrError("give --json or --csv, not both")
    samples = []
    for file in files:
        with loaded(file, dialect, profile) as timeline:
            samples += stats.samples_of(timeline, timeline.reader.name)
    if as_json:
        print(jsontext.dumps(stats.as_json(samples), indent=2))
    elif as_csv:
        (tables.write_turns_csv if turns else tables.write_summary_csv)(samples, sys.stdout)
    else:
        out = terminal()
        out.write(tables.stats_text(samples, out, every_turn=turns))
