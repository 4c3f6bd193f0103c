"""Run a test that `make-test` wrote, and prove a new one before it is written.

Theory of operation

A test passes if an offline rerun sends the recorded requests, prints the same and exits with the same status.
To prove one, `Prover` runs the unchanged command four times or more, always offline:

1. Two runs *learn*. In those, any word may stand for another. What differs between the two is noise.
2. One run allows only that noise. It fails if the command has really changed since the recording.
3. That run becomes the test's recording. Its output went to pipes, as it will under pytest, and it shows what the
   command prints today, which matters when a fix changed no request. What it says of this machine is left out.
4. The last run is the test itself, against that copy. If it shows more noise, that is added and it is run again.
"""

import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from copy import deepcopy
from pathlib import Path
from subprocess import DEVNULL
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from ratatoskr.core.errors import RatatoskrError, cannot
from ratatoskr.core.pointer import leaves, lookup
from ratatoskr.core.worddiff import Edit
from ratatoskr.recording.packing import save
from ratatoskr.recording.store import SUFFIX
from ratatoskr.server.rerun.portable import portable_records, tool_urls, used_base_urls
from ratatoskr.server.rerun.printed import (
    Durations,
    Excuse,
    LineComparer,
    OutputNoise,
    fits,
    learn_output_noise,
    lines_of,
    works_in_parallel,
)
from ratatoskr.server.rerun.running import Rerunner, RerunOutcome, rerun_summary
from ratatoskr.server.rerun.testfile import Settings
from ratatoskr.timeline.comparison.comparer import Comparer, Rules
from ratatoskr.timeline.comparison.mismatch import Mismatch
from ratatoskr.timeline.comparison.noise import noise_between, noise_line
from ratatoskr.timeline.comparison.runs import recorded_run
from ratatoskr.timeline.opening import open_timeline
from ratatoskr.timeline.outcome import last_words, outcome_of
from ratatoskr.timeline.timeline import Timeline

# A test's command gets no input and no terminal, whoever runs it. Its output is read from the new recording.
NO_TERMINAL: dict[str, Any] = {"stdin": DEVNULL, "stdout": DEVNULL, "stderr": DEVNULL}

_MOST_LEARNING_RUNS = _MOST_LAST_RUNS = 4


class Trial(Struct):
    """One offline run of a test's command. `run` is its own recording."""

    outcome: RerunOutcome
    run: Timeline

    @property
    def followed_the_recording(self) -> bool:
        return not (self.outcome.failures(strict=True) or self.outcome.proxy.loss)

    @property
    def possible_noise(self) -> list[str]:
        """The words of requests that were unlike the recorded ones, for no reason but that they may be noise."""
        return [allowed.noise for allowed in self.outcome.replayer.comparer.allowed if allowed.noise]

    def report(self) -> list[str]:
        """Say how the requests went and, unless a refused request explains it, how the program failed."""
        summary = rerun_summary(self.outcome, suggests_options=False)
        return [*summary, *([] if self.outcome.replayer.misses else how_it_failed(self.run))]


class Trials(ExitStack):
    """Runs a test's command. The recordings are deleted on leaving, unless `keep` is set."""

    def __init__(self, rerunner: Rerunner) -> None:
        super().__init__()
        self.keep = False
        self._rerunner, self._count = rerunner, 0
        with cannot("write to the temporary folder"):  # where tests run, there may be no home to write to
            self._folder = Path(tempfile.mkdtemp(prefix="ratatoskr-test-"))
        self.callback(self._clean_up)

    def run(self, recording: Timeline, settings: Settings, *, is_learning: bool = False) -> Trial:
        rerunner = replace(self._rerunner, timeline=recording, noise=settings.request_noise, is_learning=is_learning)
        outcome = rerunner.run(self._next_path(), None, **NO_TERMINAL)
        run = self.enter_context(open_timeline(outcome.proxy.path))
        if (ending := outcome_of(run, run.last)) and ending.ending.stopped_by in ("SIGINT", "SIGPIPE"):
            raise KeyboardInterrupt
        return Trial(outcome, run)

    def portable_copy(self, run: Timeline, base_urls: dict[str, str], source: Timeline) -> Timeline:
        header = replace(run.reader.header, command=["ratatoskr", "make-test"])
        earlier = [source, self._rerunner.timeline]  # in an update, the live run and the old recording
        save(path := self._next_path(), header, portable_records(run, base_urls, earlier))
        return self.enter_context(open_timeline(path))

    def _clean_up(self) -> None:
        if not self.keep:
            shutil.rmtree(self._folder, ignore_errors=True)

    def _next_path(self) -> Path:
        self._count += 1
        return self._folder / f"{self._count}{SUFFIX}"


def exit_status_of(run: Timeline) -> int | None:
    """It is None if a signal ended the program, or the recording does not say."""
    ending = run.program.exit.at(run.last)
    return ending.status if ending else None


def how_it_failed(run: Timeline) -> Iterator[str]:
    if ending := outcome_of(run, run.last):
        yield f"ratatoskr: the command {ending.words}"
        yield from (f"  | {line}" for line in last_words(run, ending.position).splitlines())


def output_differences(recorded: Timeline, run: Timeline, noise: OutputNoise, streams: Sequence[str]) -> Iterator[str]:
    comparer = LineComparer(noise, _excuse(recorded, run))
    for stream in streams:
        if diff := comparer.differences(lines_of(recorded, stream), lines_of(run, stream)):
            yield f"{stream} differs (- recorded, + now):"
            yield from (f"  {line}" for line in diff)


def _excuse(recorded: Timeline, run: Timeline) -> Excuse:
    comparer = Comparer(recorded_run(recorded.exchanges), recorded_run(run.exchanges), Rules(noise=[]))
    return lambda old, new: comparer.compare(old, new, where="output").is_same


def why_it_fails(trial: Trial, recorded: Timeline, settings: Settings) -> list[str]:
    """Return lines for a person, or none if the test passes. What only follows from a failure is left out."""
    if not trial.followed_the_recording:
        return trial.report()
    if exit_status_of(trial.run) != (expected := exit_status_of(recorded) or 0):
        return [
            f"ratatoskr: the command exits with {trial.outcome.status}, and in the recording with {expected}",
            *how_it_failed(trial.run),
        ]
    differences = list(output_differences(recorded, trial.run, settings, settings.streams))
    return (
        ["ratatoskr: the requests are the same, but the output is not", *(f"  {line}" for line in differences)]
        if differences
        else []
    )


class Proof(Struct):
    """A recording and settings with which the test has passed."""

    recording: Timeline
    settings: Settings


class Prover:
    """`prove` returns a `Proof`. If the test would not pass, it says why and raises `RatatoskrError`."""

    def __init__(self, trials: Trials, source: Timeline, settings: Settings, say: Callable[[str], None]) -> None:
        self._trials, self._source, self._settings, self._say = trials, source, deepcopy(settings), say

    def prove(self) -> Proof:
        learners = self._learn_request_noise()
        run, settings = self._run_as_recorded(is_learning=False).run, self._settings
        self._add_request_noise(measured_durations(run))
        self._forget_stale_lines(run)
        for trial in learners:
            self._learn_output(run, trial.run)
        if any(len(lines_of(run, stream)) > 1 for stream in settings.streams):
            settings.any_order |= any(map(works_in_parallel, [self._source, run, *(trial.run for trial in learners)]))
        settings.base_urls = used_base_urls(run) | tool_urls(run)
        return self._pass_the_test(run)

    def _learn_request_noise(self) -> list[Trial]:
        """A word that is unlike the recording, but the same in two runs, gets more chances to show that it varies."""
        self._add_request_noise(measured_durations(self._source))
        learners = [self._run_as_recorded(is_learning=True)]
        while len(learners) < _MOST_LEARNING_RUNS:
            learners.append(self._run_as_recorded(is_learning=True))
            self._add_request_noise(noise_between([trial.outcome.replayer.comparer.allowed for trial in learners]))
            if set(learners[-1].possible_noise).issubset(self._settings.request_noise):
                break
        return learners

    def _run_as_recorded(self, *, is_learning: bool) -> Trial:
        trial = self._trials.run(self._source, self._settings, is_learning=is_learning)
        if not trial.followed_the_recording:
            why = "the command does not do what the recording holds; if that is intended, use `rerun --update` first"
            raise self._refusal(trial.report(), why)
        ending = outcome_of(trial.run, trial.run.last)
        if ending and (ending.status != "failed" or trial.outcome.status != exit_status_of(self._source)):
            why = "the command fails, though all of its requests were answered"
            if exit_status_of(self._source):
                why = "the command failed when it was recorded too; make the test from a run that succeeds"
            raise self._refusal(how_it_failed(trial.run), why)
        return trial

    def _pass_the_test(self, run: Timeline) -> Proof:
        """`run` is one of the unchanged command, so whatever differs from it is noise."""
        settings = self._settings
        recording = self._trials.portable_copy(run, settings.base_urls, self._source)
        for _ in range(_MOST_LAST_RUNS):
            trial = self._trials.run(recording, settings)
            if not (failure := why_it_fails(trial, recording, settings)):
                return Proof(recording, settings)
            if trial.followed_the_recording and exit_status_of(trial.run) == exit_status_of(run):
                self._learn_output(run, trial.run)
                continue
            if run.program.start:  # the command may need a base URL that it never calls
                recording = self._trials.portable_copy(run, run.program.start.variables, self._source)
            self._add_request_noise(self._trials.run(recording, settings, is_learning=True).possible_noise)
        raise self._refusal(failure, "the command does something new in every run; --ignore can leave that out")

    def _add_request_noise(self, lines: Iterable[str]) -> None:
        self._settings.request_noise = list(dict.fromkeys([*self._settings.request_noise, *lines]))

    def _learn_output(self, run: Timeline, other: Timeline) -> None:
        learn_output_noise(self._settings, (run, other), self._settings.streams, _excuse(run, other))

    def _forget_stale_lines(self, run: Timeline) -> None:
        """In an update, drop what was learnt about lines that the command no longer prints."""
        settings = self._settings
        lines = {line for stream in settings.streams for line in lines_of(run, stream)}
        settings.exact_lines = [line for line in settings.exact_lines if line in lines]
        settings.varying_lines = [old for old in settings.varying_lines if any(fits(old, line) for line in lines)]

    def _refusal(self, lines: Iterable[str], why: str) -> RatatoskrError:
        self._trials.keep = True
        for line in lines:
            self._say(line)
        return RatatoskrError(f"the test would not pass: {why}")


def measured_durations(run: Timeline) -> Iterator[str]:
    """Name as noise each time in a tool's result that the program could have measured, such as "Wall time: 0.1 s".

    Such a time is often the same in several runs, so comparing them does not show that it varies.
    """
    durations = Durations(run)
    for turn in run.turns:
        if not (turn.request.is_parsed and turn.continues and turn.continues.calls()):
            continue
        body = turn.request.json
        results = [element.pointer for element in turn.request.parsed.elements if element.kind == "result"]
        for pointer in results[-len(turn.continues.calls()) :]:
            for where, text in leaves(lookup(body, pointer), pointer):
                for found in durations.measured_in(text) if isinstance(text, str) else ():
                    yield noise_line(Mismatch(where, text, text, 0, 0), Edit(*found.span(1), *found.span(1)), "number")
