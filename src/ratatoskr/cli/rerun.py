"""`rerun`, `bisect` and `make-test`: run an application against its recording."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypeAlias

import typer

from ratatoskr.cli.console import command_line, say
from ratatoskr.cli.file_arguments import is_same_file
from ratatoskr.cli.loading import loaded
from ratatoskr.cli.options import AsJson, CaCert, File, Force, IgnoredPointers, Output
from ratatoskr.cli.proxy import Command, Faults, Hosts, KeepUrls, NoProbe
from ratatoskr.core import jsontext
from ratatoskr.core.errors import RatatoskrError
from ratatoskr.core.wire.faults import parse_faults
from ratatoskr.recording import store

if TYPE_CHECKING:
    from ratatoskr.server.rerun.replaying import LivePolicy
    from ratatoskr.server.rerun.running import Rerunner
    from ratatoskr.timeline.timeline import Timeline

_USUAL_BUDGET = 100

_Budget: TypeAlias = Annotated[
    int | None, typer.Option("--budget", metavar="K", min=0, help="The most requests to send to real servers.")
]
Allowed: TypeAlias = Annotated[
    list[str] | None,
    typer.Option("--allow", metavar="HOST[:PORT]", help="Let the command reach this server for real. Repeatable."),
]


def rerun_command(
    file: File,
    command: Command,
    live: Annotated[
        bool, typer.Option("--live", help="Send each request that has changed to its real server.")
    ] = False,
    live_from: Annotated[
        int | None,
        typer.Option("--live-from", metavar="N", help="Like --live, but also ask the model again from turn N on."),
    ] = None,
    update: Annotated[
        bool, typer.Option("--update", help="Accept a change: run as with --live, show what differs, and replace FILE.")
    ] = False,
    test: Annotated[
        Path | None,
        typer.Option("--test", metavar="FILE", help="Use the settings in this test file, which make-test wrote."),
    ] = None,
    budget: _Budget = None,
    ignore: IgnoredPointers = None,
    allow: Allowed = None,
    strict: Annotated[
        bool | None,
        typer.Option(
            "--strict/--no-strict", help="Exit 1 if a recorded request is never sent. Offline, that is the default."
        ),
    ] = None,
    speed: Annotated[
        float, typer.Option("--speed", metavar="X", help="The pace of replies: 1 is as recorded, and 0 has no delay.")
    ] = 0,
    host: Hosts = None,
    cacert: CaCert = None,
    output: Output = None,
    force: Force = False,
    keep_urls: KeepUrls = False,
    no_probe: NoProbe = False,
    fault: Faults = None,
) -> None:
    """Run a program against its recording, with no network or key.

    Each request gets the reply that was recorded for it. The current time, newly generated ids and the program's
    folders may differ from the recording. The exit code is 1 if a request differs in any other way, or if a recorded
    one is never sent. Otherwise it is COMMAND's own.

    \b
    Examples:
      ratatoskr rerun last -- python agent.py
      ratatoskr rerun bug.sse.zst --live-from 4 -- python agent.py
      ratatoskr rerun good.sse.zst --update -- python agent.py
    """
    from ratatoskr.cli import made_tests
    from ratatoskr.server.proxy.scope import Scope
    from ratatoskr.server.rerun.running import Rerunner

    is_live = live or update or live_from is not None
    if output and (update or test):
        raise RatatoskrError("-o cannot be given with --update or --test, which choose their own file; leave it out")
    if test and is_live and not update:
        raise RatatoskrError("a test runs offline; to send its changed requests, add --update")
    recording = made_tests.replaceable(file) if update else None
    test, settings = made_tests.settings_for(test, recording)
    settings.ignore += [place for place in ignore or () if place not in settings.ignore]
    settings.allow += [server for server in allow or () if server not in settings.allow]
    scope = Scope(host or (), cacert, redirects=not keep_urls, probes=settings.probe and not no_probe)
    # The replies are played and not printed, so nothing in them is hidden. Only --live-from needs the threads.
    with loaded(file, exact=True, read_requests=live_from is not None) as timeline:
        rerunner = Rerunner(
            timeline,
            command,
            scope,
            ignore=settings.ignored_pointers,
            noise=settings.request_noise if test else None,
            speed=speed,
            faults=parse_faults(fault),
            line=command_line(),
            allowed=settings.allow,
            say=say,
        )
        policy = _announced_policy(timeline, live_from, budget) if is_live else None
        if recording and policy:
            raise typer.Exit(made_tests.update(rerunner, policy, recording, test, settings))
        if test:
            raise typer.Exit(made_tests.run_test(rerunner, test, settings))
        if strict is None:
            strict = not is_live
        raise typer.Exit(_run_and_report(rerunner, policy, file=file, output=output, force=force, strict=strict))


def _announced_policy(timeline: "Timeline", live_from: int | None, budget: int | None) -> "LivePolicy":
    """Decide which requests may go to real servers, and tell the user before any does."""
    from ratatoskr.server.rerun.replaying import LivePolicy, with_dependent_turns

    withheld = frozenset() if live_from is None else with_dependent_turns(timeline.turn_numbered(live_from), timeline)
    policy = LivePolicy(max(_USUAL_BUDGET, len(timeline.turns)) if budget is None else budget, withheld)
    known = f"{len(withheld):,} recorded and " if withheld else ""
    say(f"ratatoskr: {known}any changed requests go to real servers, up to a --budget of {policy.budget:,}")
    return policy


def _run_and_report(
    rerunner: "Rerunner", policy: "LivePolicy | None", *, file: str, output: Path | None, force: bool, strict: bool
) -> int:
    """Run the command once, print the summary, and return the exit code."""
    from ratatoskr.server.proxy.worker import continue_in_worker
    from ratatoskr.server.rerun.running import rerun_summary

    if output and is_same_file(file, output):
        store.check_free(output, force=force)
        outcome = rerunner.run_to_replace(output, policy, strict=strict)
    else:
        rerunner.worker = continue_in_worker()
        outcome = rerunner.run(output, policy, force=force)
    store.remember_as_last(outcome.proxy.path)
    for line in rerun_summary(outcome, strict=strict):
        say(line)
    status = outcome.exit_status(strict=strict)
    outcome.proxy.serve_survivors(status)
    return status


def bisect_command(
    file: File,
    command: Command,
    times: Annotated[
        int, typer.Option("--times", metavar="K", min=1, help="Try each point K times; one success is enough.")
    ] = 1,
    budget: _Budget = None,
    as_json: AsJson = False,
    ignore: IgnoredPointers = None,
    host: Hosts = None,
    cacert: CaCert = None,
    keep_urls: KeepUrls = False,
    no_probe: NoProbe = False,
) -> None:
    """Find the model's reply that led a run astray.

    It runs COMMAND several times. Each time, it replays the first turns and sends the rest to the real servers.
    COMMAND must exit with 0 only if it succeeds. The exit code is 1 if no reply is to blame.

    \b
    Examples:
      ratatoskr bisect failed.sse.zst --times 3 -- pytest test_agent.py
    """
    from ratatoskr.server.proxy.scope import Scope
    from ratatoskr.server.rerun.bisecting import Bisection
    from ratatoskr.server.rerun.running import Rerunner

    scope = Scope(host or (), cacert, redirects=not keep_urls, probes=not no_probe)
    with loaded(file, exact=True, read_requests=False) as timeline:
        culprit = Bisection(Rerunner(timeline, command, scope, ignore or ()), times, budget, say).run()
    print(jsontext.dumps({"turn": culprit.turn}) if as_json else culprit.why)
    raise typer.Exit(int(culprit.turn is None))


def make_test_command(
    file: File,
    output: Annotated[Path, typer.Option("-o", "--output", metavar="FILE", help="The test file to write.")],
    command: Annotated[
        list[str] | None, typer.Argument(metavar="-- COMMAND", help="The application, for the test to rerun.")
    ] = None,
    ignore: Annotated[
        list[str] | None,
        typer.Option(
            "--ignore",
            metavar="POINTER",
            help="Do not compare this: a part of each request, such as /metadata, or stdout or stderr. Repeatable.",
        ),
    ] = None,
    allow: Allowed = None,
    no_probe: NoProbe = False,
    force: Force = False,
) -> None:
    """Turn a recording into a pytest test that needs no network.

    With COMMAND, the test reruns it and compares its requests, output and exit status. It is written only if it passes.
    Without COMMAND, the test sends the recorded requests itself, and you then put your own code in their place.

    \b
    Examples:
      ratatoskr make-test last -o tests/test_trip.py -- python agent.py
    """
    from ratatoskr.cli.made_tests import make_test
    from ratatoskr.server.rerun.testfile import Settings

    if not command and (ignore or allow or no_probe):
        raise RatatoskrError(
            "--ignore, --allow and --no-probe are for a test with -- COMMAND; "
            "end the line with your command, or leave them out"
        )
    settings = Settings(ignore=ignore or [], allow=allow or [], probe=not no_probe)
    make_test(file, output, command or (), settings, force=force)
