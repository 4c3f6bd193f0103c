"""Markers across many turns. Everything here is in seconds, as it is in the JSON."""

import statistics
from array import array
from collections.abc import Iterable, Sequence

from msgspec import Struct

from ratatoskr.jsontext import JsonObject
from ratatoskr.timeline.timeline import Timeline
from ratatoskr.timeline.turn import Status, Turn
from ratatoskr.timing.gaps import token_gaps
from ratatoskr.timing.markers import LABELS, Markers, Span, markers

FAILED = ("error", "cut")
RATE = "tokens_per_second"
GAP = "gap"  # every gap of every turn, pooled
# A turn that was cancelled, or is still running, has only begun like any other.
_OF_A_START = ("headers", "first_byte", "first_event", "first_token", "first_answer")


class TimedTurn(Struct):
    """One turn. `gaps` is in microseconds, like its markers."""

    file: str
    turn: int
    dialect: str
    model: str | None
    status: Status
    markers: Markers
    gaps: Sequence[int]

    def values(self) -> dict[str, float | None]:
        return {name: _in_seconds(name, getattr(self.markers, name)) for name in LABELS}

    def as_json(self) -> JsonObject:
        def spans(found: list[Span]) -> list[JsonObject]:
            return [{"name": name, "start": start / 1e6, "end": _in_seconds("", end)} for name, start, end in found]

        return {
            "file": self.file,
            "turn": self.turn,
            "dialect": self.dialect,
            "model": self.model,
            "status": self.status,
            **self.values(),
            "output_tokens": self.markers.output_tokens,
            "phases": spans(self.markers.phases),
            "tools": spans(self.markers.tools),
        }


class Percentiles(Struct, frozen=True):
    count: int
    min: float | None = None
    p50: float | None = None
    p95: float | None = None
    p99: float | None = None
    max: float | None = None


def sample_of(timeline: Timeline, turn: Turn, file: str) -> TimedTurn:
    end = timeline.last
    gaps = array("q", token_gaps(timeline, turn, end).samples())
    dialect = turn.dialect_at(end).name
    return TimedTurn(
        file, turn.number, dialect, turn.model.at(end), turn.status_at(end), markers(timeline, turn, end), gaps
    )


def samples_of(timeline: Timeline, file: str) -> list[TimedTurn]:
    """A sample for each turn that is a reply. Lookups, such as a list of models, would skew the figures."""
    return [
        sample_of(timeline, turn, file)
        for turn in timeline.turns
        if turn.events or turn.parts or turn.asked or turn.streams[0].request.method in ("POST", "")
    ]


def failures(samples: Iterable[TimedTurn]) -> int:
    return sum(sample.status in FAILED for sample in samples)


def pooled(samples: Iterable[TimedTurn]) -> dict[str, list[float]]:
    """The observed values of each marker, phase and tool. Failed turns are counted, and not timed."""
    pools: dict[str, list[float]] = {GAP if name == "mean_gap" else name: [] for name in LABELS}
    for sample in samples:
        if sample.status in FAILED:
            continue
        for name, value in sample.values().items():
            if value is not None and name in pools and (sample.status == "done" or name in _OF_A_START):
                pools[name].append(value)
        pools[GAP] += [gap / 1e6 for gap in sample.gaps]
        if sample.status == "done":
            for name, seconds in time_spent(sample.markers):
                pools.setdefault(name, []).append(seconds)
    return pools


def time_spent(found: Markers) -> list[tuple[str, float]]:
    """Each finished phase and tool run, as `phase:NAME` or `tool:NAME`."""
    spans = [("phase", span) for span in found.phases] + [("tool", span) for span in found.tools]
    return [(f"{kind}:{name}", (end - start) / 1e6) for kind, (name, start, end) in spans if end is not None]


def percentiles(values: Sequence[float]) -> Percentiles:
    """The count, range and percentiles of `values`, interpolated as NumPy and spreadsheets do."""
    if not values:
        return Percentiles(0)
    cuts = statistics.quantiles(values, n=100, method="inclusive") if len(values) > 1 else [values[0]] * 99
    return Percentiles(
        len(values), *(round(value, 6) for value in (min(values), cuts[49], cuts[94], cuts[98], max(values)))
    )


def summary(samples: Iterable[TimedTurn]) -> dict[str, Percentiles]:
    return {name: percentiles(values) for name, values in pooled(samples).items()}


def as_json(samples: list[TimedTurn]) -> JsonObject:
    turns = [sample.as_json() for sample in samples]
    return {"samples": len(samples), "failures": failures(samples), "summary": summary(samples), "turns": turns}


def _in_seconds(name: str, value: float | None) -> float | None:
    return None if value is None else round(value if name == RATE else value / 1e6, 6)
