"""Two runs set side by side, for a person or as JSON."""

from collections.abc import Iterator, Sequence

from msgspec import Struct

from ratatoskr.analysis.diff.pairing import paired_turns
from ratatoskr.analysis.diff.shape import shape_differences
from ratatoskr.analysis.diff.turns import ComparedTurn, Difference, content_differences
from ratatoskr.analysis.timing.stats import sample_of
from ratatoskr.analysis.timing.tables import change, figure, label
from ratatoskr.core import units
from ratatoskr.core.credentials.detector import without_keys
from ratatoskr.core.printing import Terminal, columns
from ratatoskr.core.safetext import safe_line
from ratatoskr.timeline.sameness import Sameness
from ratatoskr.timeline.timeline import Timeline

_TIMED = ("first_token", "longest_gap", "close", "tokens_per_second")
_SAME_TURNS_SHOWN = 20


class TurnComparison(Struct):
    turn: int  # in A, or else in B
    differences: list[Difference]
    timing: dict[str, tuple[float | None, float | None]]
    turn_b: int | None = None


class FirstDifference(Struct):
    turn: int
    kind: str
    event_a: int | None
    event_b: int | None


class Comparison(Struct):
    a: str
    b: str
    same: bool
    first: FirstDifference | None
    turns: list[TurnComparison]


def compare(a: Timeline, b: Timeline, *, shape: bool = False, ignore: Sequence[str] = ()) -> Comparison:
    turns, sameness = [], Sameness(ignore)
    for one, other in paired_turns(a, b):
        if one is None or other is None:
            lone = Difference("turn", "", "present" if one else None, "present" if other else None)
            turns += [
                TurnComparison(each.number, [lone], {}, other.number if other else None)
                for each in (one, other)
                if each
            ]
            continue
        sides = ComparedTurn(a, one), ComparedTurn(b, other)
        differences = shape_differences(*sides) if shape else content_differences(*sides, sameness)
        timing = {}
        if not (shape or one.first_stream.was_replayed or other.first_stream.was_replayed):
            times = sample_of(a, one, "").values(), sample_of(b, other, "").values()
            timing = {name: (times[0][name], times[1][name]) for name in times[0]}
        turns.append(TurnComparison(one.number, differences, timing, other.number))
    earliest = ((turn.turn, min(turn.differences, key=_lateness)) for turn in turns if turn.differences)
    first = next((FirstDifference(turn, found.kind, found.event_a, found.event_b) for turn, found in earliest), None)
    return Comparison(a.reader.name, b.reader.name, first is None, first, turns)


def _lateness(difference: Difference) -> tuple[bool, int]:
    """Orders a turn's differences by their events. One in the request comes first, and another with no event last."""
    events = [event for event in (difference.event_a, difference.event_b) if event is not None]
    return difference.kind != "request" and not events, sum(events) * 2 // max(len(events), 1)


def comparison_text(comparison: Comparison, out: Terminal) -> Iterator[str]:
    yield out.paint(f"--- A: {safe_line(comparison.a)}", "red")
    yield out.paint(f"+++ B: {safe_line(comparison.b)}", "green")
    turns = comparison.turns
    if first := comparison.first:
        differing = sum(bool(turn.differences) for turn in turns)
        place = ", ".join(filter(None, [f"turn {first.turn}", _events(first.event_a, first.event_b)]))
        yield f"{differing:,} of {units.counted(len(turns), 'turn')} changed; the runs part at {place} ({first.kind})"
    else:
        yield f"no difference in {units.counted(len(turns), 'turn')}"
    for turn in sorted(turns, key=lambda each: not each.differences):
        if turn.differences or len(turns) <= _SAME_TURNS_SHOWN:
            in_b = f" (turn {turn.turn_b} of B)" if turn.turn_b not in (None, turn.turn) else ""
            yield ""
            yield out.paint(f"turn {turn.turn}{in_b}: {'differs' if turn.differences else 'same'}", bold=True)
            for difference in turn.differences:
                yield from difference_lines(difference, out)
            yield from _timing(turn, out)


def difference_lines(difference: Difference, out: Terminal) -> Iterator[str]:
    heading = safe_line(f"{difference.kind}: {difference.where}".removesuffix(": "), out.width - 2)
    events = _events(difference.event_a, difference.event_b)
    yield f"  {heading}{out.paint(f', at {events}', dim=True) if events else ''}"
    for sign, colour, value in (("-", "red", difference.a), ("+", "green", difference.b)):
        shown = "(none)" if value is None else without_keys(value)
        yield out.paint(f"    {sign} {safe_line(shown, out.width - 6)}", colour)


def _events(a: int | None, b: int | None) -> str:
    if a == b:
        return "" if a is None else f"event {a}"
    return " and ".join(f"event {n} of {run}" for n, run in ((a, "A"), (b, "B")) if n is not None)


def _timing(turn: TurnComparison, out: Terminal) -> Iterator[str]:
    table = []
    for name in _TIMED:
        a, b = turn.timing.get(name, (None, None))
        if (a, b) != (None, None):
            table.append([label(name), figure(name, a), "→", figure(name, b), change(a, b)])
    if table:
        yield from (out.paint(f"  {line}", dim=True) for line in columns(table, "<><>>"))
