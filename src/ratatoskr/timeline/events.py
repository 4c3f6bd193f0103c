"""Events as a conforming client would be handed them."""

from collections.abc import Callable

from msgspec import Struct

from ratatoskr.core.wire.items import EVENT, FIELDS, Item
from ratatoskr.timeline.indexer import Indexer
from ratatoskr.timeline.stream import Stream


class Event(Struct, frozen=True):
    """`t` is seconds from the start, `event` the wire name, and `id` the last event ID."""

    n: int
    t: float | None
    stream: int
    event: str
    id: str
    data: str


def watch_events(indexer: Indexer, take: Callable[[Event], object]) -> None:
    """Hand each event to `take` as it is indexed."""
    timeline = indexer.timeline
    last_ids: dict[tuple[int | None, int], str] = {}

    def on_items(stream: Stream, items: list[Item], first: int) -> None:
        # The last event ID outlives a reconnect, so it belongs to the turn.
        source = (None, stream.number) if stream.turn is None else (stream.turn, 0)
        for position, item in enumerate(items, first):
            if item.id is not None and item.kind in (EVENT, FIELDS):
                last_ids[source] = item.id
            if (n := timeline.event_number(position)) is not None:
                t = timeline.time(position)
                seconds = None if t is None else t / 1e6
                take(Event(n, seconds, stream.number, item.name or "message", last_ids.get(source, ""), item.text))

    indexer.on_items = on_items
