"""Timing figures as tables for a person, and as CSV."""

import csv
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import TextIO

from msgspec.structs import astuple

from ratatoskr.analysis.timing.markers import LABELS, NOT_MEASURED, formatted, rows
from ratatoskr.analysis.timing.overview import FIGURES, figures
from ratatoskr.analysis.timing.stats import (
    GAP,
    RATE,
    Group,
    Percentiles,
    TimedTurn,
    by_model,
    by_thread,
    covered,
    failures,
    named_spans,
    percentiles,
    pooled,
    summary,
)
from ratatoskr.core import units
from ratatoskr.core.printing import Terminal, columns
from ratatoskr.core.safetext import safe_line

_BARS = "▁▂▃▄▅▆▇█"
_BINS = 12
_TURNS_IN_FULL = 3
_GROUPS_SHOWN = 20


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
