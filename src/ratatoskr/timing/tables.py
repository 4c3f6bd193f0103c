"""Timing figures as tables for a person, and as CSV."""

import csv
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import TextIO

from msgspec.structs import astuple

from ratatoskr import units
from ratatoskr.printing import Terminal, columns
from ratatoskr.safetext import safe_line
from ratatoskr.timing.markers import LABELS, NOT_MEASURED, formatted, rows
from ratatoskr.timing.stats import GAP, RATE, Percentiles, TimedTurn, failures, percentiles, pooled, summary, time_spent

_BARS = "▁▂▃▄▅▆▇█"
_BINS = 12
_TURNS_IN_FULL = 3


def stats_text(samples: list[TimedTurn], out: Terminal, *, every_turn: bool) -> Iterator[str]:
    is_short = len(samples) <= _TURNS_IN_FULL
    for sample in samples if every_turn or is_short else []:
        title = [sample.file, f"turn {sample.turn}", sample.dialect, sample.model, sample.status]
        yield out.paint(safe_line(" · ".join(filter(None, title))), bold=True)
        yield from (f"  {line}" for line in columns(rows(sample.markers), "<>"))
        yield ""
    pools = pooled(samples)
    if len(samples) == 1:
        pools = {GAP: pools[GAP]} if pools[GAP] else {}
    if any(pools.values()):
        yield from spread_table(pools, out)
        yield ""
    remarks = [tally(samples)]
    if samples and not any(value is not None for sample in samples for value in sample.values().values()):
        remarks.append("no times were recorded: make the recording with `ratatoskr record` or `ratatoskr proxy`")
    elif not (every_turn or is_short):
        remarks.append("--turns shows each one")
    yield "; ".join(remarks)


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
    """A value from the JSON, as a person reads it."""
    return formatted(name, value if value is None or name == RATE else value * 1e6)


def change(before: float | None, after: float | None) -> str:
    return f"{after / before - 1:+z.0%}" if before and after is not None else ""


def histogram(values: Sequence[float]) -> str:
    """Equal bins from the least value to the greatest. A bin with anything in it is never blank."""
    low, width = min(values), max(values) - min(values)
    counts = Counter(min(int((value - low) / width * _BINS), _BINS - 1) if width else 0 for value in values)
    tallest = max(counts.values())
    return "".join(_BARS[(counts[at] * len(_BARS) - 1) // tallest] if counts[at] else "·" for at in range(_BINS))


def write_summary_csv(samples: list[TimedTurn], file: TextIO) -> None:
    counts = (len(samples), failures(samples))
    lines = [(name, *astuple(found), *counts) for name, found in summary(samples).items()]
    _write_csv([("marker", *Percentiles.__struct_fields__, "samples", "failures"), *lines], file)


def write_turns_csv(samples: list[TimedTurn], file: TextIO) -> None:
    """A row for each turn. A phase or tool that comes twice in a turn gets its total."""
    totals: list[dict[str, float]] = [{} for _ in samples]
    for sample, total in zip(samples, totals, strict=True):
        for name, seconds in time_spent(sample.markers):
            total[name] = round(total.get(name, 0) + seconds, 6)
    spans = dict.fromkeys(name for total in totals for name in total)
    names = ["file", "turn", "dialect", "model", "status", *LABELS, "output_tokens", *spans]
    lines = [map((sample.as_json() | total).get, names) for sample, total in zip(samples, totals, strict=True)]
    _write_csv([names, *lines], file)


def _write_csv(lines: Iterable[Iterable[object]], file: TextIO) -> None:
    csv.writer(file, lineterminator="\n").writerows(map(_cell, line) for line in lines)


def _cell(value: object) -> object:
    """A value for CSV. Text from a server that starts like a formula is quoted, or a spreadsheet would run it."""
    if not isinstance(value, str):
        return value
    return f"'{safe_line(value)}" if value.lstrip().startswith(("=", "+", "-", "@")) else safe_line(value)
