"""When each thing happened in a turn. docs/timing.md defines the markers."""

from collections.abc import Iterable, Iterator

from msgspec import Struct

from ratatoskr.analysis.timing.gaps import token_gaps
from ratatoskr.core import units
from ratatoskr.core.safetext import safe_line
from ratatoskr.timeline.timeline import Timeline
from ratatoskr.timeline.turn import Passage, ToolCall, Turn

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
    usage = turn.usage.at(position)
    tokens = usage.output_tokens if usage else None
    origin = timeline.time(turn.position)
    if origin is None or position < turn.position:
        return Markers(output_tokens=tokens)

    def since(at: int | None) -> int | None:
        t = None if at is None or at > position else timeline.time(at)
        return None if t is None else t - origin

    def spans(stretches: Iterable[Span]) -> list[Span]:
        return [(name, start, since(end)) for name, at, end in stretches if (start := since(at)) is not None]

    streams = turn.streams_at(position)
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
    return total_gaps / (tokens - 1) if tokens > 1 else None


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
