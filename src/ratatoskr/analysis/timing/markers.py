"""When each thing happened in a turn. docs/timing.md defines the markers."""

from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from operator import sub
from weakref import WeakKeyDictionary

from msgspec import Struct

from ratatoskr.core import units
from ratatoskr.core.safetext import safe_line
from ratatoskr.timeline.timeline import NO_TIME, Timeline
from ratatoskr.timeline.turn import Passage, ToolCall, Turn, text_of

NOT_MEASURED = "not measured"
LABELS = {
    "headers": "response headers",
    "first_byte": "first byte",
    "first_event": "first event",
    "first_token": "first token (TTFT)",
    "first_answer": "first answer token",
    "mean_gap": "mean gap (ITL)",
    "longest_gap": "longest stall",
    "last_token": "last token",
    "close": "close",
    "time_per_token": "per token (TPOT)",
    "tokens_per_second": "tokens a second",
}

Span = tuple[str, int, int | None]  # a name, its start, and its end once it has one
_PAGE = 256  # gaps with one stored sum and maximum
_POSITIONS_AT_ONCE = 65_536
_TURNS_KEPT = 4
_NO_GAP = -1


class Markers(Struct, frozen=True):
    """Microseconds from the turn's request. None is a marker that was not observed."""

    headers: int | None = None
    first_byte: int | None = None
    first_event: int | None = None
    first_token: int | None = None
    first_answer: int | None = None
    last_token: int | None = None
    close: int | None = None
    mean_gap: float | None = None
    longest_gap: int | None = None
    time_per_token: float | None = None
    tokens_per_second: float | None = None
    output_tokens: int | None = None
    phases: list[Span] = []
    tools: list[Span] = []


def markers(timeline: Timeline, turn: Turn, position: int) -> Markers:
    """Measure the turn's markers as they were known at `position`."""
    tokens = turn.tokens_at(position).output
    origin = timeline.time(turn.position)
    if origin is None or position < turn.position:
        return Markers(output_tokens=tokens)

    def since(at: int | None) -> int | None:
        t = None if at is None or at > position else timeline.time(at)
        return None if t is None else t - origin

    def spans(stretches: Iterable[Span]) -> list[Span]:
        return [(name, start, since(end)) for name, at, end in stretches if (start := since(at)) is not None]

    streams = turn.streams_at(position)
    if turn.dialect_at(position).is_log:  # which says when a reply ended, but not when its tokens came
        tools = spans(_tool_positions(turn, position))
        return Markers(close=since(streams[-1].close_position), output_tokens=tokens, tools=tools)
    first_byte = streams[0].first_byte_t
    if first_byte is not None and first_byte > timeline.clock_at(position):
        first_byte = None
    gaps = token_gaps(timeline, turn, position)
    count, total, longest = gaps.summary(position)
    first_token, last_token = gaps.first_and_last(position)
    per_token = _time_per_token(turn, position, last_token=last_token, total_gaps=total)
    return Markers(
        headers=since(streams[0].response_position),
        first_byte=None if first_byte is None else first_byte - origin,
        first_event=since(turn.events[0] if turn.events else None),
        first_token=since(first_token),
        first_answer=since(_first_answer(turn, position)),
        last_token=since(last_token),
        close=since(streams[-1].close_position),
        mean_gap=total / count if count else None,
        longest_gap=longest if count else None,
        time_per_token=per_token,
        tokens_per_second=1e6 / per_token if per_token else None,
        output_tokens=tokens,
        phases=spans(_phase_positions(turn, position)),
        tools=spans(_tool_positions(turn, position)),
    )


def _time_per_token(turn: Turn, position: int, *, last_token: int | None, total_gaps: int) -> float | None:
    usage = turn.usage.at(position)
    if not usage or last_token is None or total_gaps <= 0:
        return None
    if turn.usage.position_at(position) < last_token:  # this usage counts only part of the reply
        return None
    tokens = usage.output_tokens or 0
    counts = turn.own_tokens_at(position)
    if counts.output and counts.reasoning and not _streamed_thinking(turn, position):
        tokens = counts.output - counts.reasoning  # the gaps do not hold the time of reasoning that was never sent
    return total_gaps / (tokens - 1) if tokens > 1 else None


def _streamed_thinking(turn: Turn, position: int) -> bool:
    return any(isinstance(part, Passage) and part.kind == "thinking" for part in turn.parts_at(position))


def _first_answer(turn: Turn, position: int) -> int | None:
    for part in turn.parts_at(position):
        if isinstance(part, Passage) and part.kind not in ("thinking", "aside"):
            return part.position
    return None


def _phase_positions(turn: Turn, position: int) -> list[Span]:
    """A phase lasts until the next one begins, and the last phase until the turn ends."""
    phases = turn.phases.upto(position)
    turn_end = turn.terminal if turn.is_over(position) else turn.streams_at(position)[-1].close_position
    ends = [*(at for at, _ in phases[1:]), turn_end]
    return [(name, at, end) for (at, name), end in zip(phases, ends, strict=False)]


def _tool_positions(turn: Turn, position: int) -> Iterator[Span]:
    for call in turn.parts_at(position):
        if isinstance(call, ToolCall):
            answered = call.result[0][0] if call.result else None
            yield call.name.at(position) or "", call.run_start(position), answered


def rows(markers: Markers) -> list[tuple[str, str]]:
    """Return a label and a value for each marker, ready to show."""
    lines = [(label, formatted(name, getattr(markers, name))) for name, label in LABELS.items()]
    for kind, spans in (("phase", markers.phases), ("tool", markers.tools)):
        for name, start, end in spans:
            lines.append((f"{kind} {safe_line(name, 40)}", formatted(kind, None if end is None else end - start)))
    return lines


def formatted(name: str, value: float | None) -> str:
    if value is None:
        return NOT_MEASURED
    return f"{value:,.1f}" if name == "tokens_per_second" else units.duration(value)


class TokenGaps:
    """The gaps between a turn's tokens. Sums are kept for each page of them, so asking at any position is cheap.

    `positions` are the events that carried tokens, and `_gaps[i]` is the wait before `positions[i]`.

    There is no gap before the first token, across a tool's run, or where a time is missing.
    """

    def __init__(self, turn: Turn) -> None:
        self.positions = array("I")
        self._turn = turn
        self._gaps = array("q")
        self._pages = [(0, 0, 0)]  # the summary of all that comes before each page
        self._done = turn.position - 1

    def first_and_last(self, position: int) -> tuple[int | None, int | None]:
        count = bisect_right(self.positions, position)
        return (self.positions[0], self.positions[count - 1]) if count else (None, None)

    def samples(self) -> list[int]:
        return [gap for gap in self._gaps if gap != _NO_GAP]

    def summary(self, position: int) -> tuple[int, int, int]:
        """Return how many gaps there were by `position`, their sum and the longest."""
        count = bisect_right(self.positions, position)
        return self._summed(count // _PAGE, count)

    def extend(self, timeline: Timeline, position: int) -> None:
        closes = [stream.close_position for stream in self._turn.streams]
        if None not in closes:
            position = min(position, max(filter(None, closes), default=0))
        while self._done < position:
            upto = min(position, self._done + _POSITIONS_AT_ONCE)
            self._add(timeline, self._tokens(upto))
            self._done = upto
        while len(self._pages) * _PAGE <= len(self._gaps):
            self._pages.append(self._summed(len(self._pages) - 1, len(self._pages) * _PAGE))

    def _summed(self, page: int, end: int) -> tuple[int, int, int]:
        count, total, longest = self._pages[page]
        rest = self._gaps[page * _PAGE : end]
        missing = rest.count(_NO_GAP)
        return count + len(rest) - missing, total + sum(rest) + missing, max(longest, max(rest, default=0))

    def _tokens(self, upto: int) -> list[int]:
        found: list[int] = []
        for part in self._turn.parts:
            positions = text_of(part).positions
            found += positions[bisect_right(positions, self._done) : bisect_right(positions, upto)]
            if self._done < part.position <= upto:
                found.append(part.position)
        return list(dict.fromkeys(sorted(found)))

    def _add(self, timeline: Timeline, tokens: list[int]) -> None:
        if not tokens:
            return
        previous = self.positions[-1] if self.positions else tokens[0]
        times = list(map(timeline.times.__getitem__, [previous, *tokens]))
        gaps = list(map(sub, times[1:], times))
        if NO_TIME in times or min(gaps) < 0:
            gaps = [
                _NO_GAP if gap < 0 or NO_TIME in (start, start + gap) else gap
                for start, gap in zip(times, gaps, strict=False)
            ]
        if not self.positions:
            gaps[0] = _NO_GAP
        for call in self._turn.calls():
            if call.result and previous < call.result[0][0] <= tokens[-1]:
                gaps[bisect_left(tokens, call.result[0][0])] = _NO_GAP
        self.positions.extend(tokens)
        self._gaps.extend(gaps)


_recent_gaps: WeakKeyDictionary[Timeline, dict[int, TokenGaps]] = WeakKeyDictionary()


def token_gaps(timeline: Timeline, turn: Turn, position: int) -> TokenGaps:
    """Return the turn's gaps, worked out up to `position` at least."""
    kept = _recent_gaps.setdefault(timeline, {})
    gaps = kept[turn.number] = kept.pop(turn.number) if turn.number in kept else TokenGaps(turn)
    if len(kept) > _TURNS_KEPT:
        del kept[next(iter(kept))]
    gaps.extend(timeline, min(position, timeline.last))
    return gaps
