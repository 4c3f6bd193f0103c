"""The report of an `eval` run, made from its recording."""

from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from ratatoskr.analysis.check.checker import Checker
from ratatoskr.analysis.timing.markers import Markers
from ratatoskr.analysis.timing.stats import FAILED, Percentiles, TimedTurn, sample_of, summary
from ratatoskr.client.conversation import TurnOutcome
from ratatoskr.client.evaluation.prompts import Prompt
from ratatoskr.client.evaluation.wer import word_errors
from ratatoskr.core.errors import RatatoskrError
from ratatoskr.core.records import Note, header_value
from ratatoskr.core.textfile import read_text
from ratatoskr.core.version import __version__
from ratatoskr.core.wire.headers import STUB_HEADER
from ratatoskr.timeline.describe import describe_close
from ratatoskr.timeline.timeline import Timeline
from ratatoskr.timeline.turn import Turn

_UNSENT = TimedTurn(file="", turn=-1, dialect="", model=None, status="error", markers=Markers(), gaps=[])


class PromptAttempt(Struct, frozen=True):
    """One sending of a prompt. `problem` is what the recording cannot say: why it was not sent, or was given up."""

    prompt: Prompt
    repeat: int
    outcome: TurnOutcome
    problem: str


class EvalSettings(Struct):
    set: str
    digest: str
    url: str
    profile: str
    repeat: int
    concurrency: int


class PromptResult(Struct):
    prompt: str
    repeat: int
    turn: int | None
    status: str
    error: str | None
    findings: list[str]
    answer: str
    word_errors: int | None
    reference_words: int | None
    markers: dict[str, float | None]


class EvalReport(Struct, kw_only=True):
    version: Literal[1]
    tool: str
    started: str | None
    recording: str
    settings: EvalSettings
    source: str  # live, stub, or unknown when nothing answered
    model: str | None
    complete: bool
    samples: int
    failures: int
    word_error_rate: float | None
    summary: dict[str, Percentiles]
    runs: list[PromptResult]


def build_report(
    timeline: Timeline,
    attempts: list[PromptAttempt],
    settings: EvalSettings,
    *,
    planned: int,
    mask: Callable[[str], str],
) -> tuple[EvalReport, list[TimedTurn]]:
    codes = _codes_by_turn(timeline)
    samples, runs = [], []
    for attempt in attempts:
        turn = attempt.outcome.turn_in(timeline)
        sample = sample_of(timeline, turn, "") if turn else _UNSENT
        if attempt.problem and sample.status != "error":
            sample = replace(sample, status="cut")
        run = _result_of(timeline, attempt, turn, sample=sample, codes=codes[turn.number] if turn else [])
        samples.append(sample)
        runs.append(replace(run, answer=mask(run.answer), error=run.error and mask(run.error)))
    asked_for = [note.text for _, note in timeline.notes if isinstance(note, Note) and note.kind == "choice"]
    report = EvalReport(
        version=1,
        tool=__version__,
        started=timeline.reader.header.started,
        recording=timeline.reader.name,
        settings=settings,
        source=_source_of(timeline),
        model=", ".join(dict.fromkeys([sample.model for sample in samples if sample.model] or asked_for)) or None,
        complete=len(attempts) == planned,
        samples=len(runs),
        failures=sum(run.status in FAILED for run in runs),
        word_error_rate=word_error_rate(runs),
        summary=summary(samples),
        runs=runs,
    )
    return report, samples


def _codes_by_turn(timeline: Timeline) -> defaultdict[int | None, list[str]]:
    codes: defaultdict[int | None, list[str]] = defaultdict(list)
    for finding in Checker(timeline).reports(timeline.last):
        if finding.severity != "note" and finding.code not in codes[finding.turn]:
            codes[finding.turn].append(finding.code)
    return codes


def _source_of(timeline: Timeline) -> str:
    responses = [stream.response for stream in timeline.streams.values() if stream.response]
    if any(header_value(response.headers, STUB_HEADER) for response in responses):
        return "stub"
    return "live" if responses else "unknown"


def word_error_rate(runs: list[PromptResult]) -> float | None:
    """Divide all the errors by all the reference words, in the runs that finished."""
    words = sum(run.reference_words or 0 for run in runs)
    return round(sum(run.word_errors or 0 for run in runs) / words, 6) if words else None


def load_baseline(path: Path) -> EvalReport:
    try:
        return msgspec.json.decode(read_text(path), type=EvalReport)
    except (msgspec.MsgspecError, ValueError, RecursionError) as error:
        raise RatatoskrError(f"{path} is not a report that `eval` wrote: {error}") from None


def _result_of(
    timeline: Timeline, attempt: PromptAttempt, turn: Turn | None, *, sample: TimedTurn, codes: list[str]
) -> PromptResult:
    view = turn.view(timeline.last) if turn else None
    answer, reference = view.text if view else "", attempt.prompt.reference
    errors, words = word_errors(reference, answer) if reference and sample.status == "done" else (None, None)
    error = view.error.message if view and view.error else attempt.problem
    if not error and sample.status == "cut" and turn and (close := turn.streams[-1].close):
        error = "no terminal event" if close.how == "complete" else describe_close(close)
    return PromptResult(
        prompt=attempt.prompt.name,
        repeat=attempt.repeat,
        turn=turn.number if turn else None,
        status=sample.status,
        error=error or None,
        findings=codes,
        answer=answer,
        word_errors=errors,
        reference_words=words,
        markers=sample.values(),
    )
