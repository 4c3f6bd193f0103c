"""Markers across many turns, as JSON, tables and CSV. Everything here is in seconds, as it is in the JSON."""

import csv
import statistics
from array import array
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from itertools import islice
from typing import TextIO, TypeVar

from msgspec import Struct
from msgspec.structs import asdict, astuple, replace

from ratatoskr.analysis.timing.ledger import Ledger, Spend
from ratatoskr.analysis.timing.markers import LABELS, NOT_MEASURED, Markers, Span, formatted, markers, rows, token_gaps
from ratatoskr.analysis.timing.overview import FIGURES, figures
from ratatoskr.core import units
from ratatoskr.core.jsontext import JsonObject
from ratatoskr.core.printing import Terminal, columns
from ratatoskr.core.safetext import safe_line
from ratatoskr.timeline.timeline import Timeline
from ratatoskr.timeline.turn import Status, Turn

_Key = TypeVar("_Key", bound=Hashable)

FAILED = ("error", "cut")
RATE = "tokens_per_second"
GAP = "gap"  # every gap of every turn, pooled
# These are the only markers that count for a turn that was cancelled or is still running.
_START_MARKERS = ("headers", "first_byte", "first_event", "first_token", "first_answer")
_BARS = "▁▂▃▄▅▆▇█"
_BINS = 12
_TURNS_IN_FULL = 3
_GROUPS_SHOWN = 20


class TimedTurn(Struct):
    """One turn. `gaps` is in microseconds, like its markers."""

    file: str
    turn: int
    dialect: str
    model: str | None
    status: Status
    markers: Markers
    gaps: Sequence[int]
    thread: int | None = None
    spend: Spend = Spend()

    def values(self) -> dict[str, float | None]:
        return {name: _in_seconds(name, getattr(self.markers, name)) for name in LABELS}

    @property
    def has_times(self) -> bool:
        return any(value is not None for value in self.values().values())

    @property
    def tool_time(self) -> float | None:
        return covered(self.markers.tools)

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
            "thread": self.thread,
            "tool_time": self.tool_time,
            "tokens": self.spend.tokens,
            "cost": self.spend.cost,
        }


class Percentiles(Struct, frozen=True):
    count: int
    min: float | None = None
    p50: float | None = None
    p95: float | None = None
    p99: float | None = None
    max: float | None = None


class Group(Struct):
    """The turns of one thread or one model."""

    spend: Spend
    first_token: Percentiles
    tokens_per_second: Percentiles
    tool_time: float | None

    def as_json(self) -> JsonObject:
        return asdict(self.spend) | {name: getattr(self, name) for name in self.__struct_fields__[1:]}


def sample_of(timeline: Timeline, turn: Turn, file: str, ledger: Ledger | None = None) -> TimedTurn:
    """Time one turn. With no `ledger`, its tokens and cost are left out."""
    end = timeline.last
    return TimedTurn(
        file=file,
        turn=turn.number,
        dialect=turn.dialect_at(end).name,
        model=turn.model_at(end),
        status=turn.status_at(end),
        markers=markers(timeline, turn, end),
        gaps=array("q", [] if turn.dialect_at(end).is_log else token_gaps(timeline, turn, end).samples()),
        thread=turn.thread.number if turn.lineage else None,
        spend=ledger.of_turn(turn, end) if ledger else Spend(),
    )


def samples_of(timeline: Timeline, file: str) -> list[TimedTurn]:
    """Time each turn that is a reply. Lookups, such as a list of models, would skew the figures."""
    ledger = Ledger(timeline)
    return [
        sample_of(timeline, turn, file, ledger)
        for turn in timeline.turns
        if turn.counts_as_a_turn(timeline.last)
        if turn.events or turn.parts or turn.request.is_parsed or turn.request.method in ("POST", "")
    ]


def covered(spans: Iterable[Span]) -> float | None:
    """Count the seconds in which at least one finished span ran, so that spans in parallel count once."""
    finished = sorted((start, end) for _, start, end in spans if end is not None)
    total, reached = 0, finished[0][0] if finished else 0
    for start, end in finished:
        total, reached = total + max(end - max(start, reached), 0), max(reached, end)
    return total / 1e6 if finished else None


def grouped(samples: Iterable[TimedTurn], key: Callable[[TimedTurn], _Key]) -> dict[_Key, Group]:
    members: dict[_Key, list[TimedTurn]] = {}
    for sample in samples:
        members.setdefault(key(sample), []).append(sample)
    return {name: _group(group) for name, group in members.items()}


def _group(samples: list[TimedTurn]) -> Group:
    pools = pooled(samples)
    waits = [sample.tool_time for sample in samples if sample.tool_time is not None]
    spend = sum((sample.spend for sample in samples), Spend())
    if len({sample.file for sample in samples}) > 1:  # each has its own clock
        spend = replace(spend, started=None, duration=None)
    tool_time = round(sum(waits), 6) if waits else None
    return Group(spend, percentiles(pools["first_token"]), percentiles(pools[RATE]), tool_time)


def by_thread(samples: Iterable[TimedTurn]) -> dict[tuple[str, int | None], Group]:
    return grouped(samples, lambda sample: (sample.file, sample.thread))


def by_model(samples: Iterable[TimedTurn]) -> dict[str | None, Group]:
    return grouped(samples, lambda sample: sample.model)


def failures(samples: Iterable[TimedTurn]) -> int:
    return sum(sample.status in FAILED for sample in samples)


def pooled(samples: Iterable[TimedTurn]) -> dict[str, list[float]]:
    """Collect the observed values of each marker, phase and tool. Failed turns are counted, and not timed."""
    pools: dict[str, list[float]] = {GAP if name == "mean_gap" else name: [] for name in LABELS}
    for sample in samples:
        if sample.status in FAILED:
            continue
        for name, value in sample.values().items():
            if value is not None and name in pools and (sample.status == "done" or name in _START_MARKERS):
                pools[name].append(value)
        pools[GAP] += [gap / 1e6 for gap in sample.gaps]
        if sample.status == "done":
            for name, spans in named_spans(sample.markers).items():
                pools.setdefault(name, []).extend(covered([span]) or 0 for span in spans)
    return pools


def named_spans(found: Markers) -> dict[str, list[Span]]:
    """Group the finished phases and tool runs by `phase:NAME` or `tool:NAME`."""
    named: dict[str, list[Span]] = {}
    for kind, spans in (("phase", found.phases), ("tool", found.tools)):
        for span in spans:
            if span[2] is not None:
                named.setdefault(f"{kind}:{span[0]}", []).append(span)
    return named


def percentiles(values: Sequence[float]) -> Percentiles:
    """Give the count, range and percentiles of `values`, interpolated as NumPy and spreadsheets do."""
    if not values:
        return Percentiles(0)
    cuts = statistics.quantiles(values, n=100, method="inclusive") if len(values) > 1 else [values[0]] * 99
    return Percentiles(
        len(values), *(round(value, 6) for value in (min(values), cuts[49], cuts[94], cuts[98], max(values)))
    )


def summary(samples: Iterable[TimedTurn]) -> dict[str, Percentiles]:
    return {name: percentiles(values) for name, values in pooled(samples).items()}


def as_json(samples: list[TimedTurn]) -> JsonObject:
    return {
        "samples": len(samples),
        "failures": failures(samples),
        "summary": summary(samples),
        "turns": [sample.as_json() for sample in samples],
        "threads": [{"file": file, "thread": n, **group.as_json()} for (file, n), group in by_thread(samples).items()],
        "models": [{"model": model, **group.as_json()} for model, group in by_model(samples).items()],
    }


def _in_seconds(name: str, value: float | None) -> float | None:
    return None if value is None else round(value if name == RATE else value / 1e6, 6)


def stats_text(samples: list[TimedTurn], out: Terminal, *, every_turn: bool) -> Iterator[str]:
    shows_turns = every_turn or len(samples) <= _TURNS_IN_FULL
    if shows_turns:
        for sample in samples:
            yield from _turn_text(sample, out)
    pools = pooled(samples)
    if len(samples) == 1:
        pools = {GAP: pools[GAP]}
    if any(pools.values()):
        yield from spread_table(pools, out)
        yield ""
    if len(samples) > 1:
        yield from _group_tables(samples, out, in_full=every_turn)
    remarks = [tally(samples)]
    if samples and not any(sample.has_times for sample in samples):
        remarks.append("no times were recorded: make the recording with `ratatoskr record` or `ratatoskr proxy`")
    elif not shows_turns:
        remarks.append("--turns shows each one")
    yield "; ".join(remarks)


def _turn_text(sample: TimedTurn, out: Terminal) -> Iterator[str]:
    title = [sample.file, f"turn {sample.turn}", sample.dialect, sample.model, sample.status]
    yield out.paint(safe_line(" · ".join(filter(None, title))), bold=True)
    yield from (f"  {line}" for line in columns(rows(sample.markers), "<>"))
    yield ""


def _group_tables(samples: list[TimedTurn], out: Terminal, *, in_full: bool) -> Iterator[str]:
    is_one_file = len({sample.file for sample in samples}) == 1
    threads = {
        f"{thread}" if is_one_file else f"{file} {thread}": group
        for (file, thread), group in by_thread(samples).items()
    }
    if 1 < len(threads) < len(samples):
        yield from _group_table("thread", threads, out, in_full=in_full)
    models = {model or "(none)": group for model, group in by_model(samples).items()}
    yield from _group_table("model", models, out, in_full=in_full)


def _group_table(title: str, groups: dict[str, Group], out: Terminal, *, in_full: bool) -> Iterator[str]:
    table = [[title, "turns", "TTFT p50", "in tools", *FIGURES[1:-1], "est. cost"]]
    for name, group in islice(groups.items(), None if in_full else _GROUPS_SHOWN):
        times = ["" if seconds is None else figure("", seconds) for seconds in (group.first_token.p50, group.tool_time)]
        table.append([safe_line(name, 48), f"{group.spend.turns:,}", *times, *figures(group.spend)[1:]])
    yield from out.table(table, "<>>>>>>>")
    if not in_full and len(groups) > _GROUPS_SHOWN:
        yield f"and {len(groups) - _GROUPS_SHOWN:,} more"
    yield ""


def tally(samples: list[TimedTurn], noun: str = "turn") -> str:
    statuses = Counter(sample.status for sample in samples)
    counts = [units.counted(len(samples), noun), f"{failures(samples):,} failed"]
    return ", ".join(counts + [f"{statuses[name]:,} {name}" for name in ("cancelled", "streaming") if statuses[name]])


def spread_table(pools: dict[str, list[float]], out: Terminal) -> Iterator[str]:
    table = [["", "n", "p50", "p95", "p99", "min", "histogram", "max"]]
    for name, values in pools.items():
        if not values:
            table.append([label(name), NOT_MEASURED])
            continue
        low, p50, p95, p99, high = (figure(name, value) for value in astuple(percentiles(values))[1:])
        table.append([label(name), f"{len(values):,}", p50, p95, p99, low, histogram(values), high])
    yield from out.table(table, "<>>>>><<")


def label(name: str) -> str:
    return "gap (ITL)" if name == GAP else LABELS.get(name) or safe_line(name.replace(":", " ", 1), 32)


def figure(name: str, value: float | None) -> str:
    """Format a value from the JSON for a person."""
    return formatted(name, value if value is None or name == RATE else value * 1e6)


def change(before: float | None, after: float | None) -> str:
    return f"{after / before - 1:+z.0%}" if before and after is not None else ""


def histogram(values: Sequence[float]) -> str:
    """Draw equal bins from the least value to the greatest. A bin with anything in it is never blank."""
    low, width = min(values), max(values) - min(values)
    counts = Counter(min(int((value - low) / width * _BINS), _BINS - 1) if width else 0 for value in values)
    tallest = max(counts.values())
    return "".join(_BARS[(counts[at] * len(_BARS) - 1) // tallest] if counts[at] else "·" for at in range(_BINS))


def write_summary_csv(samples: list[TimedTurn], file: TextIO) -> None:
    counts = (len(samples), failures(samples))
    lines = [(name, *astuple(found), *counts) for name, found in summary(samples).items()]
    _write_csv([("marker", *Percentiles.__struct_fields__, "samples", "failures"), *lines], file)


def write_turns_csv(samples: list[TimedTurn], file: TextIO) -> None:
    """Write a row for each turn. A phase or tool that comes twice in a turn gets the time in which either ran."""
    totals = [{name: covered(spans) for name, spans in named_spans(sample.markers).items()} for sample in samples]
    spans = dict.fromkeys(name for total in totals for name in total)
    identity = ["file", "turn", "dialect", "model", "status"]
    names = [*identity, *LABELS, "output_tokens", *spans, "thread", "tool_time", "cost"]
    lines = [map((sample.as_json() | total).get, names) for sample, total in zip(samples, totals, strict=True)]
    _write_csv([names, *lines], file)


def _write_csv(lines: Iterable[Iterable[object]], file: TextIO) -> None:
    csv.writer(file, lineterminator="\n").writerows(map(_cell, line) for line in lines)


def _cell(value: object) -> object:
    """Make a CSV cell. Text from a server that starts like a formula is quoted, or a spreadsheet would run it."""
    if not isinstance(value, str):
        return value
    return f"'{safe_line(value)}" if value.lstrip().startswith(("=", "+", "-", "@")) else safe_line(value)
