"""`profile`, `conform` and `eval`: describe a backend, test it against that description, and measure it."""

import shlex
import sys
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

import typer

from ratatoskr.cli.console import capturing, say, say_where, warn
from ratatoskr.cli.file_arguments import FileCommand
from ratatoskr.cli.options import AsJson, CaCert, Force, HeaderLines, Model, Output, ProfileName, typed_text
from ratatoskr.core.errors import RatatoskrError
from ratatoskr.core.safetext import safe

profile_command = typer.Typer(
    no_args_is_help=True,
    help="""List, print or write profiles, which describe a server's API.

    \b
    Examples:
      ratatoskr profile list
      ratatoskr profile show worldtree > mine.toml
      ratatoskr profile new --from last -o mine.toml
      ratatoskr live http://127.0.0.1:8000 --profile mine.toml
    """,
)


@profile_command.command("list")
def list_profiles() -> None:
    """List the built-in profiles."""
    from ratatoskr.core.printing import columns
    from ratatoskr.dialects.profiles.registry import profile_names, valid_profiles

    rows = [
        [profile.name, f"${profile.key_env}" if profile.key_env else "", profile.description]
        for profile in valid_profiles(profile_names())
    ]
    print(*columns([["NAME", "KEY FROM", "SERVER"], *rows], "<<<"), sep="\n")


@profile_command.command("show")
def show_profile(
    name: Annotated[str, typer.Argument(metavar="NAME|PATH", help="A built-in profile, or a TOML file to check.")],
) -> None:
    """Check a profile and print its TOML."""
    from ratatoskr.dialects.profiles.loading import load_profile

    sys.stdout.write(safe(load_profile(name).source))


@profile_command.command("new", cls=FileCommand)
def new_profile(
    file: Annotated[str, typer.Option("--from", metavar="FILE", help="A recording of the backend, or last, or -.")],
    output: Annotated[
        Path | None, typer.Option("-o", "--output", metavar="OUT.toml", help="Write it here. [default: stdout]")
    ] = None,
    force: Force = False,
) -> None:
    """Write a profile from a recording of a backend.

    One saved reply is enough for a profile that can read replies. For one that can also chat, record two turns
    through `proxy`, one of them with a tool call.

    \b
    Examples:
      ratatoskr proxy http://127.0.0.1:8000 -- python client.py {url}
      ratatoskr profile new --from last -o mine.toml
    """
    from ratatoskr.analysis.inference.drafting import UNSURE, draft_profile
    from ratatoskr.cli.export import write_text
    from ratatoskr.cli.loading import loaded
    from ratatoskr.core import units
    from ratatoskr.core.safetext import safe_line
    from ratatoskr.dialects.profiles.loading import key_variables, parse_profile

    with loaded(file) as timeline:
        source = draft_profile(timeline, output.stem if output else "backend")
        say(f"read {units.counted(len(timeline.turns), 'turn')} in {timeline.reader.name}")
    write_text([source], output, force)
    profile = parse_profile(source, "new.toml", str(output or "the new profile"))
    unsure = units.counted(source.count(UNSURE), "guess", "guesses")
    say(f"it can {'read and talk' if profile.turn else 'read, but not talk'}; {unsure} marked unsure")
    if table := profile.events:
        say(f"it has rules for: {', '.join(dict.fromkeys(key for key, _ in table.rules())) or 'nothing'}")
        if table.ignore:
            ignored = safe_line(", ".join(table.ignore), 100)
            say(f"it ignores these events: {ignored}; the comment above [events] shows how to add a rule for one")
    for variable in key_variables(profile):
        say(f"it takes a key from ${variable}")
    if output and profile.turn:
        say(f"try it with: ratatoskr conform URL --profile {shlex.quote(str(output))}")


def conform_command(
    url: Annotated[str, typer.Argument(metavar="URL", help="The server.")],
    profile: ProfileName = None,
    fix: Annotated[
        Path | None, typer.Option("--fix", metavar="OUT.toml", help="Write the profile with the suggested changes.")
    ] = None,
    prompt: Annotated[
        str | None,
        typer.Option(
            "--say",
            metavar="TEXT",
            parser=typed_text,
            help="The prompt. One that leads to a tool call checks more. "
            "[default: that of --against, or the profile's]",
        ),
    ] = None,
    against: Annotated[
        str | None, typer.Option(metavar="FILE", help="Also compare the events and their fields with this recording.")
    ] = None,
    model: Model = None,
    headers: HeaderLines = None,
    cacert: CaCert = None,
    seconds: Annotated[
        float, typer.Option("--timeout", metavar="SECONDS", min=0.001, help="Give up on a turn after this long.")
    ] = 60,
    output: Output = None,
    force: Force = False,
) -> None:
    """Check that a server behaves as its profile says.

    A profile is a TOML file that describes a server's API. This tries a turn, a cancel, a resume and each of the
    profile's other routes, and says which of its lines to change.

    It sends the prompt up to three times, and records it all. The exit code is 1 if the server differs.

    \b
    Examples:
      ratatoskr conform http://127.0.0.1:8000 --profile worldtree --fix mine.toml
      ratatoskr conform http://127.0.0.1:8000 --profile mine.toml --fix mine.toml --force
      ratatoskr conform http://127.0.0.1:8000 --profile mine.toml --against good.sse.zst
    """
    from ratatoskr.cli.export import write_text
    from ratatoskr.cli.loading import loaded
    from ratatoskr.client.conform.judging import conform
    from ratatoskr.client.conform.results import changed, table
    from ratatoskr.client.guessing import find_server
    from ratatoskr.core.printing import terminal
    from ratatoskr.dialects.profiles.loading import parse_profile
    from ratatoskr.recording import store

    if fix:
        store.check_free(fix, force=force)
    server = find_server(url, profile, say, header_lines=headers, cacert=cacert)
    with (
        loaded(against, None, profile) if against else nullcontext() as earlier,
        capturing(output, force) as capture,
    ):
        rows = conform(capture, server, choice=model, prompt=prompt, seconds=seconds, against=earlier)
    if capture.signals:
        raise typer.Exit(capture.signal_code)
    out = terminal()
    out.write(table(server.profile, rows, out))
    say(f"recorded to {capture.writer.path}")
    if fix:
        source = changed(server.profile.source, rows)
        write_text([source], fix, force)
        if not any(row.changes for row in rows):
            say("no line was changed, as there was nothing to suggest")
        try:
            parse_profile(source, fix.name, str(fix))
        except RatatoskrError as error:
            warn(f"the new profile needs one more change by hand: {error}")
    if any(row.changes for row in rows):
        again = (
            f"run this again with --profile {shlex.quote(str(fix))}" if fix else "--fix OUT.toml makes them in a copy"
        )
        say(f"the suggested lines are guesses, so read them; {again}")
    raise typer.Exit(1 if any(row.verdict == "mismatch" for row in rows) else 0)


def eval_command(
    prompt_set: Annotated[str, typer.Argument(metavar="SET", help="A TOML file of prompts, or `basic`.")],
    url: Annotated[str, typer.Argument(metavar="URL", help="The server.")],
    repeat: Annotated[int, typer.Option("--repeat", metavar="N", min=1, help="Run the set this many times.")] = 1,
    concurrency: Annotated[
        int, typer.Option("--concurrency", metavar="N", min=1, max=1000, help="Send this many prompts at a time.")
    ] = 1,
    baseline_path: Annotated[
        Path | None, typer.Option("--baseline", metavar="FILE", help="An earlier report to compare with.")
    ] = None,
    report_path: Annotated[
        Path | None,
        typer.Option("--report", metavar="FILE", help="Where to write the report. [default: beside the recording]"),
    ] = None,
    seconds: Annotated[
        float,
        typer.Option(
            "--timeout", metavar="SECONDS", min=0.001, help="Count a prompt as failed if it takes longer than this."
        ),
    ] = 120,
    profile: ProfileName = None,
    model: Model = None,
    headers: HeaderLines = None,
    cacert: CaCert = None,
    as_json: AsJson = False,
    output: Output = None,
    force: Force = False,
) -> None:
    """Run a set of prompts, and report timing, failures and errors.

    This measures a server, and does not judge it. A failed request is in the report, but the exit code is still 0.

    \b
    Examples:
      ratatoskr eval basic http://127.0.0.1:8080 --repeat 5 --report before.json
      ratatoskr eval prompts.toml http://127.0.0.1:8080 --concurrency 4 --baseline before.json
    """
    from ratatoskr.client.evaluation.report import report_json, report_text
    from ratatoskr.client.evaluation.running import Evaluation
    from ratatoskr.client.guessing import find_server
    from ratatoskr.core.printing import terminal
    from ratatoskr.timeline.opening import warn_of_losses

    with capturing(output, force) as capture:
        evaluation = Evaluation(capture, prompt_set, baseline=baseline_path, report_path=report_path)
        server = find_server(url, profile, say, header_lines=headers, cacert=cacert)
        report, samples = evaluation.run(server, model=model, repeat=repeat, concurrency=concurrency, seconds=seconds)
        warn_of_losses(capture.indexer.timeline, warn)
    out, baseline = terminal(), evaluation.baseline
    out.write([report_json(report, baseline)] if as_json else report_text(report, samples, baseline, out))
    say(f"report written to {evaluation.report_path}")
    say_where(capture.writer.path, capture.writer.loss)
    if capture.signals:
        raise typer.Exit(capture.signal_code)
