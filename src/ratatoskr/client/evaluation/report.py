"""The report of an `eval` run: how it is made from the recording, printed, and compared with a baseline."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct
from msgspec.structs import asdict, replace

from ratatoskr.analysis.check.checker import Checker
from ratatoskr.analysis.timing.markers import NOT_MEASURED, Markers
from ratatoskr.analysis.timing.stats import (
    FAILED,
    Percentiles,
    TimedTurn,
    change,
    figure,
    label,
    percentiles,
    pooled,
    sample_of,
    spread_table,
    summary,
    tally,
)
from ratatoskr.client.conversation import TurnOutcome
from ratatoskr.client.evaluation.prompts import Prompt, word_errors
from ratatoskr.core.errors import RatatoskrError
from ratatoskr.core.jsontext import JsonObject, dumps
from ratatoskr.core.printing import Terminal
from ratatoskr.core.records import Note, header_value
from ratatoskr.core.safetext import safe_line
from ratatoskr.core.textfile import read_text
from ratatoskr.core.version import __version__
from ratatoskr.core.wire.headers import STUB_HEADER
from ratatoskr.timeline.describe import describe_close
from ratatoskr.timeline.timeline import Timeline
from ratatoskr.timeline.turn import Turn

_UNSENT = TimedTurn(file="", turn=-1, dialect="", model=None, status="error", markers=Markers(), gaps=[])
_SOURCES = {"live": "live server", "stub": "the stub (not a real model)"}
_MOST_FAILURES = 10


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
        raise RatatoskrError(
            f"{path} is not a report that `eval` wrote: {error}; give the JSON file that `eval --report` writes"
        ) from None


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


def report_text(
    report: EvalReport, samples: list[TimedTurn], baseline: EvalReport | None, out: Terminal
) -> Iterator[str]:
    yield from _origin(report, out)
    yield ""
    pools = pooled(samples)
    if any(pools.values()):
        yield from spread_table(pools, out)
        yield ""
    yield from out.table(_prompt_rows(report.runs), "<>>>>>")
    failed = Counter(" ".join((run.error or run.status).split()) for run in report.runs if run.status in FAILED)
    found = Counter(code for run in report.runs if run.status not in FAILED for code in run.findings)
    if failed or found:
        yield ""
    for error, count in failed.most_common(_MOST_FAILURES):
        yield out.paint(safe_line(f"{count:,} failed: {error}", 2 * out.width), "red")
    for code, count in found.most_common():
        yield out.paint(f"{count:,} with {code}; `ratatoskr check` explains it", "yellow")
    yield ""
    remarks = [tally(samples, "sample"), f"word error rate {_rate(report.word_error_rate)}"]
    if not report.complete:
        remarks.append("stopped early")
    yield "; ".join(remarks)
    if baseline:
        yield from _baseline_text(report, baseline, out)


def report_json(report: EvalReport, baseline: EvalReport | None) -> str:
    return dumps(asdict(report) | {"baseline": baseline and _comparison_json(report, baseline)}, indent=2)


def _comparison_json(report: EvalReport, baseline: EvalReport) -> JsonObject:
    """Give each figure that both reports have, as [baseline, now]."""
    shared = {name: (baseline.summary[name], now) for name, now in report.summary.items() if name in baseline.summary}
    cuts = ("p50", "p95", "p99")
    return {
        "recording": baseline.recording,
        "unlike": _differing_conditions(report, baseline),
        "samples": [baseline.samples, report.samples],
        "failures": [baseline.failures, report.failures],
        "word_error_rate": [baseline.word_error_rate, report.word_error_rate],
        "summary": {name: {p: [getattr(one, p) for one in both] for p in cuts} for name, both in shared.items()},
    }


def _baseline_text(report: EvalReport, baseline: EvalReport, out: Terminal) -> Iterator[str]:
    yield ""
    yield from _origin(baseline, out, "baseline: ")
    if unlike := _differing_conditions(report, baseline):
        yield out.paint(f"the two runs differ in: {', '.join(unlike)}", "yellow")
    yield ""
    table = [["", "p50 then", "now", "", "p95 then", "now", ""]]
    for name, now in report.summary.items():
        then = baseline.summary.get(name, Percentiles(0))
        if then.count or now.count:
            pairs = (then.p50, now.p50), (then.p95, now.p95)
            cells = [(figure(name, old), figure(name, new), change(old, new)) for old, new in pairs]
            table.append([label(name), *cells[0], *cells[1]])
    failures = [f"{side.failures:,} of {side.samples:,}" for side in (baseline, report)]
    table.append(["failures", *failures, "", "", "", ""])
    table.append(["word error rate", _rate(baseline.word_error_rate), _rate(report.word_error_rate), "", "", "", ""])
    yield from out.table(table, "<>>>>>>")


def _differing_conditions(report: EvalReport, baseline: EvalReport) -> list[str]:
    def conditions(side: EvalReport) -> dict[str, object]:
        settings = side.settings
        return {
            "source": side.source,
            "profile": settings.profile,
            "model": side.model,
            "prompts": settings.digest,
            "concurrency": settings.concurrency,
        }

    return [name for name, value in conditions(report).items() if value != conditions(baseline)[name]]


def _origin(report: EvalReport, out: Terminal, lead: str = "") -> Iterator[str]:
    settings = report.settings
    yield out.paint(safe_line(f"{lead}{_SOURCES.get(report.source, 'no reply')} at {settings.url}"), bold=True)
    facts = [
        f"profile {settings.profile}",
        f"model {report.model or 'unknown'}",
        f"{settings.set} × {settings.repeat}",
        f"{settings.concurrency} at a time",
    ]
    yield safe_line(" · ".join(facts))


def _prompt_rows(runs: list[PromptResult]) -> list[list[str]]:
    by_prompt: dict[str, list[PromptResult]] = {}
    for run in runs:
        by_prompt.setdefault(run.prompt, []).append(run)
    table = [["prompt", "n", "failed", "TTFT p50", "close p50", "word error rate"]]
    for name, own in by_prompt.items():
        done = [run for run in own if run.status == "done"]
        medians = [
            figure(marker, percentiles([value for run in done if (value := run.markers[marker]) is not None]).p50)
            for marker in ("first_token", "close")
        ]
        rate, failed = word_error_rate(own), sum(run.status in FAILED for run in own)
        table.append(
            [safe_line(name, 24), f"{len(own):,}", f"{failed:,}", *medians, "" if rate is None else _rate(rate)]
        )
    return table


def _rate(rate: float | None) -> str:
    return NOT_MEASURED if rate is None else f"{rate:.1%}"
