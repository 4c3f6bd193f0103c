"""An `eval` report for a person, and against a baseline."""

from collections import Counter
from collections.abc import Iterator

from msgspec.structs import asdict

from ratatoskr.analysis.timing.markers import NOT_MEASURED
from ratatoskr.analysis.timing.stats import FAILED, Percentiles, TimedTurn, percentiles, pooled
from ratatoskr.analysis.timing.tables import change, figure, label, spread_table, tally
from ratatoskr.client.evaluation.report import EvalReport, PromptResult, word_error_rate
from ratatoskr.core.jsontext import JsonObject, dumps
from ratatoskr.core.printing import Terminal
from ratatoskr.core.safetext import safe_line

_SOURCES = {"live": "live server", "stub": "the stub (not a real model)"}
_MOST_FAILURES = 10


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
