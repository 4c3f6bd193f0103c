"""When each thing happened in a turn. docs/timing.md defines the markers."""

from collections.abc import Iterable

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
    """The turn's markers as they were known at `position`."""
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

    streams, parts = turn.streams_at(position), turn.parts_at(position)
    first, closed = streams[0], streams[-1].close_position
    has_begun = first.first_byte_t is not None and first.first_byte_t <= timeline.clock_at(position)
    answer = next(
        (part for part in parts if isinstance(part, Passage) and part.kind not in ("thinking", "aside")), None
    )
    gaps = token_gaps(timeline, turn, position)
    count, total, longest = gaps.summary(position)
    first_token, last_token = gaps.first_and_last(position)
    # Usage that came before the last token counts only part of the reply.
    is_final = usage and last_token is not None and turn.usage.position_at(position) >= last_token
    per_token = total / (tokens - 1) if tokens and tokens > 1 and is_final and total > 0 else None
    phases = turn.phases.upto(position)
    ends = [*(at for at, _ in phases[1:]), turn.terminal if turn.is_over(position) else closed]
    calls = [part for part in parts if isinstance(part, ToolCall)]
    runs = [(c.name.at(position) or "", c.run_start(position), c.result[0][0] if c.result else None) for c in calls]
    return Markers(
        headers=since(first.response_position),
        first_byte=first.first_byte_t - origin if has_begun and first.first_byte_t is not None else None,
        first_event=since(turn.events[0] if turn.events else None),
        first_token=since(first_token),
        first_answer=since(answer.position if answer else None),
        last_token=since(last_token),
        close=since(closed),
        mean_gap=total / count if count else None,
        longest_gap=longest if count else None,
        time_per_token=per_token,
        tokens_per_second=1e6 / per_token if per_token else None,
        output_tokens=tokens,
        phases=spans((name, at, end) for (at, name), end in zip(phases, ends, strict=False)),
        tools=spans(runs),
    )


def rows(markers: Markers) -> list[tuple[str, str]]:
    """A label and a value for each marker, ready to show."""
    lines = [(label, formatted(name, getattr(markers, name))) for name, label in LABELS.items()]
    for kind, spans in (("phase", markers.phases), ("tool", markers.tools)):
        for name, start, end in spans:
            lines.append((f"{kind} {safe_line(name, 40)}", formatted(kind, None if end is None else end - start)))
    return lines


def formatted(name: str, value: float | None) -> str:
    if value is None:
        return NOT_MEASURED
    return f"{value:,.1f}" if name == "tokens_per_second" else units.duration(value)
