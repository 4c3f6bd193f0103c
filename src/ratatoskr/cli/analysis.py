"""`check`, `diff` and `stats`: what is wrong with a run, how it differs from another, and how long it took."""

import sys
from contextlib import ExitStack
from typing import Annotated

import typer

from ratatoskr.cli.console import working
from ratatoskr.cli.file_arguments import is_same_file
from ratatoskr.cli.loading import loaded
from ratatoskr.cli.options import AsJson, DialectName, ProfileName
from ratatoskr.core import jsontext
from ratatoskr.core.errors import RatatoskrError


def check_command(
    file: Annotated[
        str | None,
        typer.Argument(
            metavar="FILE", help="A recording, `last` for the newest, `-` for stdin, or another tool's file."
        ),
    ] = None,
    against: Annotated[
        list[str] | None,
        typer.Option("--against", metavar="GOOD", help="Compare with this run, which worked. Repeatable."),
    ] = None,
    as_json: AsJson = False,
    strict: Annotated[bool, typer.Option("--strict", help="Exit 1 on a warning too.")] = False,
    ignore: Annotated[
        list[str] | None,
        typer.Option("--ignore", metavar="CODE", help="Leave out the findings with this code. Repeatable."),
    ] = None,
    explain: Annotated[
        str | None,
        typer.Option("--explain", metavar="CODE", help="Say what this code means and how to fix it. Needs no FILE."),
    ] = None,
    dialect: DialectName = None,
    profile: ProfileName = None,
) -> None:
    """Find what went wrong in a run, and the line of code at fault.

    The likeliest cause comes first. Each finding has a code, such as history-lost, which --explain describes.
    The exit code is 1 if an error is found.

    \b
    Examples:
      ratatoskr check last
      ratatoskr check last --against good.sse.zst
      curl -siN URL -d @request.json | ratatoskr check -
      ratatoskr check chat.sse.zst --strict --ignore stall --json
      ratatoskr check --explain history-lost
    """
    if explain is not None:
        _print_explanation(explain, as_json=as_json)
        return
    if file is None:
        raise RatatoskrError("give a FILE to check, as in `ratatoskr check last`, or --explain CODE")

    from ratatoskr.analysis.check.answer import as_one_answer
    from ratatoskr.analysis.check.checker import Checker
    from ratatoskr.analysis.check.diagnostics import diagnostics
    from ratatoskr.analysis.check.verdict import verdict_as_json
    from ratatoskr.core.printing import terminal

    ignored = known_codes(ignore or [], "--ignore")
    _refuse_to_compare_with_itself(file, against or [])
    with loaded(file, dialect, profile) as timeline, ExitStack() as opened:
        good = [opened.enter_context(loaded(other, dialect, profile)) for other in against or ()]
        with working("checking"):
            found = Checker(timeline, against=good).reports(timeline.last)
            reports = as_one_answer(timeline, found, keep=lambda report: report.code not in ignored)
        if as_json:
            print(jsontext.dumps(verdict_as_json(timeline, reports), indent=2))
        else:
            out = terminal()
            out.write(diagnostics(timeline, reports, out, ignored=sum(one.code in ignored for one in found)))
    if any(report.severity == "error" or (strict and report.severity == "warning") for report in reports):
        raise typer.Exit(1)


def _print_explanation(code: str, *, as_json: bool) -> None:
    import msgspec

    from ratatoskr.analysis.check.catalogue import kind_of, require_known
    from ratatoskr.analysis.check.explain import explanation_of, explanation_text
    from ratatoskr.core.printing import terminal

    explanation = explanation_of(kind_of(require_known(code, "--explain")))
    if as_json:
        print(jsontext.dumps(msgspec.to_builtins(explanation), indent=2))
    else:
        out = terminal()
        out.write(explanation_text(explanation, out))


def _refuse_to_compare_with_itself(file: str, against: list[str]) -> None:
    if [file, *against].count("-") > 1:
        raise RatatoskrError("only one of FILE and GOOD can be stdin; save the other to a file first")
    for other in against:
        if is_same_file(file, other):
            raise RatatoskrError(f"--against: {other} is the run being checked; give another run, which worked")


def known_codes(given: list[str], flag: str) -> set[str]:
    from ratatoskr.analysis.check.catalogue import require_known

    return {require_known(code.strip(), flag) for several in given for code in several.split(",")}


def diff_command(
    a: Annotated[str, typer.Argument(metavar="A", help="A recording, `last`, `-`, or another tool's file.")],
    b: Annotated[str, typer.Argument(metavar="B", help="The run to compare it with.")],
    shape: Annotated[
        bool, typer.Option("--shape", help="Compare only event types, fields, field types and order.")
    ] = False,
    ignore: Annotated[
        list[str] | None,
        typer.Option(
            "--ignore",
            metavar="POINTER",
            help="Let this part of each request differ, as in /messages/*/name. Repeatable.",
        ),
    ] = None,
    as_json: AsJson = False,
    dialect: DialectName = None,
    profile: ProfileName = None,
) -> None:
    """List the differences between two runs.

    The exit code is 1 if they differ. The current time and newly generated ids do not count, and nor does speed. If
    the runs use different APIs, their meaning is compared.

    \b
    Examples:
      ratatoskr diff good.sse.zst last
      ratatoskr diff v0.19.sse.zst v0.20.sse.zst --shape
    """
    from ratatoskr.analysis.diff.report import compare, comparison_text
    from ratatoskr.core.printing import terminal

    if a == b == "-":
        raise RatatoskrError("only one of A and B can be stdin; save the other to a file first")
    with loaded(a, dialect, profile) as one, loaded(b, dialect, profile) as other, working("comparing"):
        comparison = compare(one, other, shape=shape, ignore=ignore or [])
    if as_json:
        print(jsontext.dumps(comparison, indent=2))
    else:
        out = terminal()
        out.write(comparison_text(comparison, out))
    if not comparison.same:
        raise typer.Exit(1)


def stats_command(
    files: Annotated[list[str], typer.Argument(metavar="FILE", help="Recordings, or `last`.")],
    as_json: AsJson = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV, with a row for each measurement.")] = False,
    turns: Annotated[
        bool, typer.Option("--turns", help="List every turn. With --csv, print a row for each turn.")
    ] = False,
    dialect: DialectName = None,
    profile: ProfileName = None,
) -> None:
    """Show the latency, tokens and cost of one or more runs.

    \b
    Examples:
      ratatoskr stats last
      ratatoskr stats runs/*.sse.zst --json | jq .summary.first_token.p95
      ratatoskr stats day.sse.zst --csv --turns > turns.csv
    """
    from ratatoskr.analysis.timing import stats
    from ratatoskr.core.printing import terminal

    if as_json and as_csv:
        raise RatatoskrError("give --json or --csv, not both")
    samples = []
    for file in files:
        with loaded(file, dialect, profile) as timeline, working("measuring"):
            samples += stats.samples_of(timeline, timeline.reader.name)
    if as_json:
        print(jsontext.dumps(stats.as_json(samples), indent=2))
    elif as_csv:
        write_csv = stats.write_turns_csv if turns else stats.write_summary_csv
        write_csv(samples, sys.stdout)
    else:
        out = terminal()
        out.write(stats.stats_text(samples, out, every_turn=turns))
