"""What a turn was doing when."""

from collections.abc import Iterator
from typing import Literal, TypeAlias

from ratatoskr.timeline.timeline import Timeline
from ratatoskr.timeline.turn import Passage, Turn

Activity: TypeAlias = Literal["waiting", "thinking", "text", "tool"]


def activities(timeline: Timeline, turn: Turn, position: int, now: int) -> Iterator[tuple[Activity, int, int]]:
    """Yield what a turn was doing when, in microseconds. A later stretch may cover an earlier one.

    Writing a call counts as text.
    """
    start, closed = turn.times_at(position)
    if start is None:
        return
    end = now if closed is None else closed
    yield "waiting", start, end
    parts = turn.parts_at(position)
    for part in parts:
        is_thinking = isinstance(part, Passage) and part.kind == "thinking"
        yield "thinking" if is_thinking else "text", timeline.clock_at(part.position), end
        if not isinstance(part, Passage) and (took := timeline.duration(part, position)) is not None:
            answered = timeline.clock_at(part.result[0][0])
            yield "tool", answered - took if part.answered_in is None else end, answered
