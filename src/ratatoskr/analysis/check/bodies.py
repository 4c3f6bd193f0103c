"""Search a reply's own bytes, where no dialect has assembled its text."""

from bisect import bisect_right

from ratatoskr.timeline.stream import Stream
from ratatoskr.timeline.timeline import Timeline
from ratatoskr.timeline.turn import Turn

_SEARCHED_BYTES = 256 * 1024


def start_of_body(turn: Turn, stream: Stream, close: int) -> bytes:
    """As much of a closed stream's body as is searched. Empty if it held no event."""
    has_events = turn.event_count(stream.position) < turn.event_count(close)
    return stream.body(0, min(stream.size, _SEARCHED_BYTES)) if has_events else b""


def event_at(timeline: Timeline, turn: Turn, stream: Stream, close: int, offset: int) -> int:
    """The position of the event that holds this offset of the body, or else of the nearest one."""
    first, last = turn.event_count(stream.position), turn.event_count(close) - 1
    return turn.events[bisect_right(turn.events, offset, first, last, key=timeline.ends.__getitem__)]
