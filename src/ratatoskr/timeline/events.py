"""What passed on the wire as an application sees it: the events of a stream, and the messages of a socket."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

from msgspec import Struct

from ratatoskr.core.records import Sent
from ratatoskr.core.wire.items import EVENT, FIELDS, Item
from ratatoskr.timeline.indexer import Indexer
from ratatoskr.timeline.stream import Stream
from ratatoskr.timeline.timeline import Kind, Timeline


class Event(Struct, frozen=True):
    """`t` is seconds from the start, `event` the wire name, and `id` the last event ID."""

    n: int
    t: float | None
    stream: int
    event: str
    id: str
    data: str


class _EventMaker:
    """Turns items into events. It must be shown the items in order, because it remembers the last event ID."""

    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        self._last_ids: dict[tuple[int | None, int], str] = {}

    def events_in(self, stream: Stream, items: list[Item], first_position: int) -> Iterator[Event]:
        timeline, last_ids = self._timeline, self._last_ids
        # The last event ID outlives a reconnect, so it belongs to the turn.
        source = (None, stream.number) if stream.turn is None else (stream.turn, 0)
        for position, item in enumerate(items, first_position):
            if item.id is not None and item.kind in (EVENT, FIELDS):
                last_ids[source] = item.id
            if (n := timeline.event_number(position)) is not None:
                t = timeline.time(position)
                seconds = None if t is None else t / 1e6
                yield Event(n, seconds, stream.number, item.name or "message", last_ids.get(source, ""), item.text)


def watch_events(indexer: Indexer, take: Callable[[Event], object]) -> None:
    """Hand each event to `take` as it is indexed."""
    maker = _EventMaker(indexer.timeline)

    def on_items(stream: Stream, items: list[Item], first_position: int) -> None:
        for event in maker.events_in(stream, items, first_position):
            take(event)

    indexer.on_items = on_items


def read_events(timeline: Timeline) -> Iterator[Event]:
    """Read the events of a file that is already indexed, one at a time."""
    maker = _EventMaker(timeline)
    for position, kind in enumerate(timeline.kinds):
        if kind in (EVENT, FIELDS):
            stream, item = timeline.stream_at(position), timeline.entry(position).item
            assert stream and item
            yield from maker.events_in(stream, [item], position)


class SocketMessage(NamedTuple):
    t: int | None
    by_client: bool
    binary: bool
    data: bytes


def messages_by_socket(timeline: Timeline) -> dict[int, list[SocketMessage]]:
    """Return the messages of each socket, in both directions and in order, from all of its streams."""
    found: dict[int, list[SocketMessage]] = defaultdict(list)
    sockets = {number: stream.socket for number, stream in timeline.streams.items() if stream.socket is not None}
    is_split = False
    for position, number in enumerate(timeline.stream_numbers if sockets else ()):
        if number not in sockets:
            continue
        messages, stream = found[sockets[number]], timeline.streams[number]
        if timeline.kinds[position] == Kind.EVENT:
            start, end = timeline.starts[position], timeline.ends[position]
            binary = next(stream.chunks(start, end)).binary
            messages.append(
                SocketMessage(timeline.time(position), by_client=False, binary=binary, data=stream.body(start, end))
            )
        elif timeline.kinds[position] == Kind.SENT and isinstance(sent := timeline.entry(position).record, Sent):
            before = messages.pop().data if is_split and messages else b""
            messages.append(SocketMessage(sent.t, by_client=True, binary=sent.binary, data=before + sent.data))
            is_split = sent.more
    return found
