"""`check`: name what is wrong with a recording."""

from typing import Annotated

import typer

from ratatoskr.cli.loading import loaded
from ratatoskr.cli.options import AsJson, DialectName, File, ProfileName
from ratatoskr.core import jsontext


def check_command(
    file: File,
    as_json: AsJson = False,
    strict: Annotated[bool, typer.Option("--strict", help="Exit 1 on a warning too.")] = False,
    ignore: Annotated[
        list[str] | None, typer.Option("--ignore", metavar="CODE", help="Leave this code out. Repeatable.")
    ] = None,
    dialect: DialectName = None,
    profile: ProfileName = None,
) -> None:
    """Name what is wrong with a run, and exit 1 on an error.

    \b
    Examples:
      ratatoskr check last
      curl -siN URL -d @request.json | ratatoskr check -
      ratatoskr check chat.sse.zst --strict --ignore stall --json
    """
    from ratatoskr.analysis.check.checker import Checker
    from ratatoskr.analysis.check.diagnostics import diagnostics
    from ratatoskr.analysis.check.verdict import verdict_as_json
    from ratatoskr.core.printing import terminal

    ignored = known_codes(ignore or [], "--ignore")
    with loaded(file, dialect, profile) as timeline:
        found = Checker(timeline).reports(timeline.last)
        reports = [report for report in found if report.code not in ignored]
        if as_json:
            print(jsontext.dumps(verdict_as_json(timeline, reports), indent=2))
        else:
            out = terminal()
            out.write(diagnostics(timeline, reports, out, ignored=len(found) - len(reports)))
    if any(report.severity == "error" or (strict and report.severity == "warning") for report in reports):
        raise typer.Exit(1)


def known_codes(given: list[str], flag: str) -> set[str]:
    from ratatoskr.analysis.check.catalogue import require_known

    return {require_known(code.strip(), flag) for several in given for code in several.split(",")}
