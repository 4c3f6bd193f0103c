"""Pair the turns of two runs and set them side by side, for a person or as JSON."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from difflib import SequenceMatcher
from itertools import zip_longest
from typing import TypeAlias, TypeVar

from msgspec import Struct

from ratatoskr.analysis.baseline import departures
from ratatoskr.analysis.diff.handed_out import HandedOut
from ratatoskr.analysis.diff.shape import shape_differences
from ratatoskr.analysis.diff.turns import ComparedTurn, Difference, content_differences
from ratatoskr.analysis.timing.overview import gist
from ratatoskr.analysis.timing.stats import change, figure, label, sample_of
from ratatoskr.core import units
from ratatoskr.core.credentials.detector import without_keys
from ratatoskr.core.printing import Terminal, columns
from ratatoskr.core.safetext import safe_line
from ratatoskr.dialects.normalise import path_without_ids, without_volatile_text
from ratatoskr.timeline.alignment import pair_by_key
from ratatoskr.timeline.chooser import url_path
from ratatoskr.timeline.comparison.comparer import Comparer, Rules
from ratatoskr.timeline.comparison.runs import recorded_run
from ratatoskr.timeline.timeline import Timeline
from ratatoskr.timeline.turn import Thread, Turn

_TIMED = ("first_token", "longest_gap", "close", "tokens_per_second")
_SAME_TURNS_SHOWN = 20
_UNPAIRED = "turn"  # the kind of difference of a turn that only one run has

Pair: TypeAlias = tuple[Turn | None, Turn | None]
_T = TypeVar("_T")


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


class DepartureView(Struct):
    kind: str
    turn_b: int
    evidence: str


class Comparison(Struct):
    a: str
    b: str
    same: bool
    first: FirstDifference | None
    turns: list[TurnComparison]
    departures: list[DepartureView] = []  # of B from A, as `check B --against A` finds them


def compare(a: Timeline, b: Timeline, *, shape: bool = False, ignore: Sequence[str] = ()) -> Comparison:
    turns, pairs = [], paired_turns(a, b)
    handed_out = HandedOut([(ComparedTurn(a, one), ComparedTurn(b, other)) for one, other in pairs if one and other])
    runs = recorded_run(a.exchanges), recorded_run(b.exchanges)
    comparer = Comparer(*runs, Rules(ignore=ignore), handed_out.are_counterparts)
    for one, other in pairs:
        if one and other:
            sides = ComparedTurn(a, one), ComparedTurn(b, other)
            differences = shape_differences(*sides) if shape else content_differences(*sides, comparer)
            turns.append(TurnComparison(one.number, differences, {} if shape else _times(*sides), other.number))
        elif one:
            only_in_a = Difference(_UNPAIRED, without_keys(gist(one, a.last)), "present", None)
            turns.append(TurnComparison(one.number, [only_in_a], {}))
        elif other:
            only_in_b = Difference(_UNPAIRED, without_keys(gist(other, b.last)), None, "present")
            turns.append(TurnComparison(other.number, [only_in_b], {}, other.number))
    first = _first_difference(turns)
    found = departures(b, [a], called="A", ignore=ignore) if first and not shape else []
    views = [DepartureView(one.kind, one.turn.number, without_keys(one.evidence)) for one in found if one.is_sure]
    return Comparison(a.reader.name, b.reader.name, first is None, first, turns, views)


def _times(a: ComparedTurn, b: ComparedTurn) -> dict[str, tuple[float | None, float | None]]:
    """Each timing figure of both turns. A replayed turn's times are not a server's, so then there are none."""
    if a.turn.first_stream.was_replayed or b.turn.first_stream.was_replayed:
        return {}
    one, other = (sample_of(side.timeline, side.turn, "").values() for side in (a, b))
    return {name: (one[name], other[name]) for name in one}


def _first_difference(turns: list[TurnComparison]) -> FirstDifference | None:
    for turn in turns:
        if turn.differences:
            found = min(turn.differences, key=_lateness)
            return FirstDifference(turn.turn, found.kind, found.event_a, found.event_b)
    return None


def _lateness(difference: Difference) -> tuple[bool, int]:
    """Orders a turn's differences by their events. One in the request comes first, and another with no event last."""
    events = [event for event in (difference.event_a, difference.event_b) if event is not None]
    return difference.kind != "request" and not events, sum(events) * 2 // max(len(events), 1)


def comparison_text(comparison: Comparison, out: Terminal) -> Iterator[str]:
    yield out.paint(f"--- A: {safe_line(comparison.a)}", "red")
    yield out.paint(f"+++ B: {safe_line(comparison.b)}", "green")
    for departure in comparison.departures:
        yield out.paint(safe_line(f"in turn {departure.turn_b} of B: {departure.evidence}"), bold=True)
    turns = comparison.turns
    if first := comparison.first:
        differing = [turn for turn in turns if turn.differences]
        changed = f"{len(differing):,} of {units.counted(len(turns), 'turn')} changed"
        if run := _only_run_with(differing[0]):
            yield f"{changed}; the first difference is turn {first.turn} of {run}, which the other run lacks"
        else:
            place = ", ".join(filter(None, [f"turn {first.turn}", _events(first.event_a, first.event_b)]))
            yield f"{changed}; the first difference is at {place} ({first.kind})"
    else:
        yield f"no difference in {units.counted(len(turns), 'turn')}"
    for turn in sorted(turns, key=lambda turn: not turn.differences):
        if turn.differences or len(turns) <= _SAME_TURNS_SHOWN:
            yield ""
            yield from _turn_lines(turn, out)


def _only_run_with(turn: TurnComparison) -> str | None:
    """Return "A" or "B" if the other run has no such turn."""
    if turn.differences and turn.differences[0].kind == _UNPAIRED:
        return "A" if turn.turn_b is None else "B"
    return None


def _turn_lines(turn: TurnComparison, out: Terminal) -> Iterator[str]:
    if run := _only_run_with(turn):
        sign, colour = ("-", "red") if run == "A" else ("+", "green")
        yield out.paint(f"turn {turn.turn} of {run}: only in {run}", bold=True)
        yield out.paint(f"  {sign} {safe_line(turn.differences[0].where, out.width - 4)}", colour)
        return
    in_b = f" (turn {turn.turn_b} of B)" if turn.turn_b != turn.turn else ""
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


def paired_turns(a: Timeline, b: Timeline) -> list[Pair]:
    """Pair the turns of two runs by thread and content, whatever order they came in.

    The pairs are in the order of A. A turn that only B has stands where its number puts it.
    """
    threads = [list(a.threads), list(b.threads)]
    pairs: list[tuple[Turn, Turn]] = []
    # Threads are paired by ever weaker evidence, and at last by their order alone.
    for key in (lambda thread: (_task(thread), _agent(thread)), _task, _agent, lambda thread: True):
        for one, other in _take_pairs(threads, key):
            pairs += _aligned(one, other)
    taken = {turn for pair in pairs for turn in pair}
    rest = [[turn for turn in side.turns if turn not in taken] for side in (a, b)]
    pairs += _take_pairs(rest, _question)
    every: list[Pair] = [*pairs, *zip_longest(rest[0], rest[1])]
    return sorted(every, key=lambda pair: next(turn.number for turn in pair if turn))


def _take_pairs(sides: list[list[_T]], key: Callable[[_T], Hashable]) -> list[tuple[_T, _T]]:
    """Pair the items with equal keys, in order, and take them out of `sides`."""
    left, right = ([(key(item), item) for item in side] for side in sides)
    pairs = list(pair_by_key(left, right))
    taken = {item for pair in pairs for item in pair}
    sides[:] = [[item for item in side if item not in taken] for side in sides]
    return pairs


def _aligned(one: Thread, other: Thread) -> Iterator[tuple[Turn, Turn]]:
    """Pair the turns of two threads, so that a retry in only one of them does not shift all that follows it."""
    left, right = ([turn for _, turn in thread.turns] for thread in (one, other))
    if len(left) == len(right):
        yield from zip(left, right, strict=True)
        return
    keys, other_keys = ([(_question(turn), bool(turn.error)) for turn in side] for side in (left, right))
    for _, start, stop, other_start, other_stop in SequenceMatcher(None, keys, other_keys).get_opcodes():
        yield from zip(left[start:stop], right[other_start:other_stop], strict=False)


def _question(turn: Turn) -> Hashable:
    """What a turn asked, in a form that is the same in another run."""
    request = turn.request
    if not request.is_parsed:
        return path_without_ids(url_path(request.url))
    latest = request.new_messages[-1].text if request.new_messages else ""
    return request.rpc_method, without_volatile_text(request.prompt or ""), without_volatile_text(latest)


def _task(thread: Thread) -> Hashable:
    return _question(thread.turns[0][1])


def _agent(thread: Thread) -> Hashable:
    """An agent is known by the names of its tools and the start of its system prompt."""
    request = thread.turns[0][1].request
    if not request.is_parsed or not len(request.preamble):
        return path_without_ids(url_path(request.url))
    return frozenset(part.name or without_volatile_text(part.start)[:24] for part in request.preamble.digests())
