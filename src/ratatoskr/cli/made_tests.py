"""`make-test`, and the two ways in which `rerun` serves a test: `--test` and `--update`."""

import os
import shlex
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

import typer

from ratatoskr.cli.console import command_line, say, warn
from ratatoskr.cli.loading import loaded
from ratatoskr.core import units
from ratatoskr.core.credentials.detector import keys_in_command
from ratatoskr.core.credentials.stand_ins import with_dotenv
from ratatoskr.core.errors import RatatoskrError
from ratatoskr.dialects.hosts import is_base_url_variable
from ratatoskr.recording import store
from ratatoskr.recording.importers.sources import path_of
from ratatoskr.recording.packing import save
from ratatoskr.server.proxy.scope import Scope
from ratatoskr.server.rerun import testfile
from ratatoskr.server.rerun.proving import (
    NO_TERMINAL,
    Proof,
    Prover,
    Trials,
    exit_status_of,
    how_it_failed,
    output_differences,
    why_it_fails,
)
from ratatoskr.server.rerun.replaying import LivePolicy
from ratatoskr.server.rerun.running import Rerunner, rerun_summary
from ratatoskr.server.rerun.testfile import Settings
from ratatoskr.server.rerun.updating import what_moved, why_not_to_update
from ratatoskr.timeline.comparison.comparer import Rules
from ratatoskr.timeline.opening import open_exact_reader, open_reader, open_timeline
from ratatoskr.timeline.outcome import outputs
from ratatoskr.timeline.timeline import Timeline


def make_test(file: str, test: Path, command: Sequence[str], settings: Settings, *, force: bool) -> None:
    """The command that a recording holds is never used."""
    recording = testfile.recording_of(test)
    for path in (test, recording):
        store.check_free(path, force=force)
    with loaded(file) as source:
        if command:
            _write_a_proven_test(source, test, command_for_a_test(command), settings)
        else:
            testfile.write_test(test, testfile.source_with_requests(test, source), source)
    say(f"wrote {test} and {recording}; the recording holds your prompts, so see `redact` before you share it")


def command_for_a_test(command: Sequence[str]) -> list[str]:
    words = list(command)
    for key in keys_in_command(command):  # a rerun needs none
        words = [word.replace(key, "masked") for word in words]
    return words


def _write_a_proven_test(source: Timeline, test: Path, command: list[str], settings: Settings) -> None:
    scope = Scope(probes=settings.probe)
    rerunner = Rerunner(source, command, scope, ignore=settings.ignored_pointers, allowed=settings.allow, say=say)
    say("ratatoskr: running the command offline a few times, to learn what varies and to prove the test")
    with Trials(rerunner) as trials:
        proof = Prover(trials, source, settings, say).prove()
        testfile.write_test(test, testfile.source_with_command(test, command, proof.settings), proof.recording)
        _warn_of_what_it_expects(source, proof)
    found = proof.settings
    if noise := [*found.request_noise, *found.varying_lines, *found.optional_lines]:
        say(f"ratatoskr: the test passes, and lists {units.counted(len(noise), 'place')} where runs may differ")
    else:
        say("ratatoskr: the test passes")


def _warn_of_what_it_expects(source: Timeline, proof: Proof) -> None:
    if failed := [turn for turn in source.turns if turn.counts_as_a_turn(source.last) and turn.has_failed(source.last)]:
        warn(f"turn {failed[0].number} failed in this recording, and will fail in the test too")
    if status := exit_status_of(proof.recording):
        warn(f"the command exits with {status}, as it did in the recording, and the test expects that")
    if differences := _changes_in_output(source, proof.recording, proof.settings):
        warn("the command's output differs from the recording's; the test expects what it prints now")
        _say_indented(differences)


def _changes_in_output(old: Timeline, new: Timeline, settings: Settings) -> list[str]:
    """There are none to tell if the old output was not recorded, or stdout and stderr were recorded as one."""
    if old.program.start is None or any(output.to == "both" for _, output in outputs(old, old.last)):
        return []
    return list(output_differences(old, new, settings, settings.streams))


def replaceable(file: str) -> Path:
    """Refuse a file that `--update` could not replace, before anything is sent."""
    if not (file.endswith(store.SUFFIX) and (path := path_of(file)).is_file()):
        raise RatatoskrError(
            f"--update replaces a {store.SUFFIX} file, and {file} is not one; to write a new file, use --live -o NEW"
        )
    store.check_free(path, force=True)
    return path


def settings_for(test: Path | None, updated: Path | None) -> tuple[Path | None, Settings]:
    """Return the test that a rerun is for, if any, and its settings. A test's recording is updated with its test."""
    owner = testfile.owner_of(updated) if updated and not test else None
    if owner:
        say(f"ratatoskr: this is the recording of {owner}")
        return owner, testfile.read_settings(owner)
    settings = testfile.read_settings(test) if test else Settings()
    own = with_dotenv(os.environ) if updated else {}
    for name, url in settings.base_urls.items():  # only a test that the user has named may say where their keys go
        # A tool's live request may change something, so it goes to the server that the user has set now.
        if is_base_url_variable(name) or name not in own:
            os.environ[name] = url
    return test, settings


def run_test(rerunner: Rerunner, test: Path, settings: Settings) -> int:
    """Return the exit status for `rerun --test`."""
    with Trials(rerunner) as trials:
        trial = trials.run(rerunner.timeline, settings)
        failure = why_it_fails(trial, rerunner.timeline, settings)
        trials.keep = bool(failure)
    if not failure:
        say("ratatoskr: the command did what its recording holds")
        return 0
    for line in failure:
        say(line)
    if trial.outcome.status and not trial.outcome.replayer.misses:
        say("ratatoskr: if the test passes on another machine, the command may need a variable or a file from there")
    say("ratatoskr: if the change is intended, accept it with one of these, on a machine that has your keys:")
    say(f"  pytest --record-snapshots {shlex.quote(str(test))}")
    say(f"  cd {shlex.quote(str(Path.cwd()))} && {shlex.join(['ratatoskr', 'rerun', '--update', *command_line()[2:]])}")
    return 1


def update(rerunner: Rerunner, live: LivePolicy, recording: Path, test: Path | None, settings: Settings) -> int:
    """Return the exit status for `rerun --update`. The live run is a recording of its own, so it is never lost."""
    old = rerunner.timeline
    outcome = rerunner.run(None, live, **(NO_TERMINAL if test else {}))
    for line in rerun_summary(outcome, strict=False):
        say(line)
    with open_timeline(outcome.proxy.path) as new, open_timeline(recording) as shown:
        if why := why_not_to_update(outcome, new):
            for line in how_it_failed(new) if test else ():
                say(line)
            say(f"ratatoskr: {recording} is left as it was, because {why}")
            return 1
        printed = _changes_in_output(shown, new, settings) if test else []
        has_same_requests = not (outcome.replayer.went_live or outcome.replayer.unused)
        if has_same_requests and not printed and not exit_status_of(old):
            say(f"ratatoskr: {recording} is up to date")
            return 0
        say("ratatoskr: what the update changes:")
        _say_indented([*what_moved(shown, new, Rules(ignore=rerunner.ignore, noise=rerunner.noise)), *printed])
        if not _is_accepted(recording):
            say(f"ratatoskr: {recording} is left as it was")
            return 1
        if test:
            _update_test(rerunner, new, recording, test, settings)
        else:
            # A file that was made to be shared must stay free of credentials.
            with (open_exact_reader if store.was_made_here(old.reader) else open_reader)(outcome.proxy.path) as reader:
                save(recording, reader.header, reader.records(), force=True)
    say(f"ratatoskr: updated {recording}")
    return 0


def _is_accepted(recording: Path) -> bool:
    is_on_a_terminal = sys.stdin.isatty() and sys.stderr.isatty()
    return not is_on_a_terminal or typer.confirm(f"Replace {recording}?", err=True)


def _update_test(rerunner: Rerunner, new: Timeline, recording: Path, test: Path, settings: Settings) -> None:
    with Trials(rerunner) as trials:
        try:
            proof = Prover(trials, new, settings, say).prove()
        except RatatoskrError as error:
            raise RatatoskrError(f"{recording} is left as it was, because {error}") from None
        if proof.settings != testfile.read_settings(test):
            testfile.rewrite_settings(test, proof.settings)
            say(f"ratatoskr: updated the SETTINGS of {test}")
        testfile.save_recording(recording, proof.recording)


def _say_indented(lines: Iterable[str]) -> None:
    for line in lines:
        say(f"  {line}")
