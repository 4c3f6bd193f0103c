"""Places in a recording as people write them: `120`, `3.5s`, `turn:2`."""

import re

from ratatoskr.core.errors import RatatoskrError
from ratatoskr.timeline.timeline import Timeline
from ratatoskr.timeline.turn import Turn

_PLACE = re.compile(
    r"(?P<event>\d{1,15})|(?P<time>\d{1,9}(?:\.\d*)?|\.\d+)\s*(?P<unit>s|ms)|turn\s*:?\s*(?P<turn>\d{1,15})|start|end"
)


class NotReached(RatatoskrError):
    """The place is past what has been indexed, and may yet come."""


def parse_place(place: str) -> re.Match[str]:
    if match := _PLACE.fullmatch(place.strip().lower()):
        return match
    raise RatatoskrError(f"{place!r} is not a place: give an event (120), a time (3.5s) or a turn (turn:2)")


def resolve(timeline: Timeline, place: str, *, complete: bool = True) -> int:
    """The position just after an event, at a time, or at the end of a turn.

    While the timeline is not `complete`, a place that could still move is not reached.
    """
    match = parse_place(place)
    if match["event"]:
        if int(match["event"]) >= len(timeline.events):
            raise NotReached(f"there is no event {match['event']}: {_range_of(len(timeline.events), 'events')}")
        return timeline.events[int(match["event"])]
    if match["turn"]:
        number = int(match["turn"])
        if number >= len(timeline.turns) or not (complete or timeline.turns[number].streams[-1].close):
            raise NotReached(f"there is no turn {number}: {_range_of(len(timeline.turns), 'turns')}")
        return end_of_turn(timeline, timeline.turns[number])
    if match["time"]:
        t = round(float(match["time"]) * (1e6 if match["unit"] == "s" else 1e3))
        if not complete and timeline.clock_at(timeline.last) <= t:
            raise NotReached(f"{place} has not been reached")
        if not timeline.has_times:
            raise RatatoskrError("times were not recorded in this file: give an event (120) or a turn (turn:2)")
        return timeline.position_at_time(t)
    if match[0] == "end" and not complete:
        raise NotReached("the end has not been reached")
    return timeline.last if match[0] == "end" else min(0, timeline.last)


def end_of_turn(timeline: Timeline, turn: Turn) -> int:
    closed = turn.streams[-1].close_position
    return timeline.last if closed is None else closed


def _range_of(count: int, what: str) -> str:
    return f"{what} run from 0 to {count - 1}" if count else f"the recording has no {what}"
