"""A recording's requests and replies as JSON, whatever any dialect makes of them."""

from collections import defaultdict
from urllib.parse import parse_qsl, urlsplit

from msgspec import Struct

from ratatoskr.analysis.inference.evidence import SentEvents
from ratatoskr.core import jsontext
from ratatoskr.core.jsontext import Json
from ratatoskr.core.records import Headers, header_value
from ratatoskr.core.wire.forms import form_fields
from ratatoskr.timeline.entries import Kind
from ratatoskr.timeline.stream import Stream
from ratatoskr.timeline.timeline import Timeline

# More than this says nothing new about a server.
_MOST_STREAMS = 200
_MOST_BYTES = 8 * 1024 * 1024
_MOST_EVENTS = 10_000
_EVENTS_AT_EACH_END = 1000


class SeenExchange(Struct, eq=False):
    stream: Stream
    host: str
    path: str
    query: dict[str, str]
    body: Json
    is_form: bool
    events: SentEvents
    document: Json  # a reply that did not stream

    @property
    def method(self) -> str:
        return self.stream.request.method

    @property
    def headers(self) -> Headers:
        return self.stream.request.headers

    @property
    def is_resume(self) -> bool:
        return self.stream.request.continues is not None or bool(header_value(self.headers, "last-event-id"))

    @property
    def has_ended(self) -> bool:
        """Whether the server closed it, as far as is known."""
        return bool(self.stream.close and self.stream.close.how in ("complete", "unknown", "client-closed"))

    def was_open_at(self, position: int) -> bool:
        return self.stream.position < position and self.stream.close_at(position) is None


def exchanges_in(timeline: Timeline) -> list[SeenExchange]:
    """Those that were not refused, in order."""
    positions, repeats = defaultdict(list), {position for turn in timeline.turns for position in turn.repeated_events}
    for position, kind in enumerate(timeline.kinds):
        if kind in (Kind.EVENT, Kind.DOCUMENT, Kind.UNTERMINATED) and position not in repeats:
            positions[timeline.stream_numbers[position]].append(position)
    found, budget = [], _MOST_BYTES
    for stream in [stream for stream in timeline.streams.values() if not stream.failed][:_MOST_STREAMS]:
        read = positions[stream.number]
        del read[_EVENTS_AT_EACH_END:-_EVENTS_AT_EACH_END]
        if (
            "json" in stream.content_type
            or (read and timeline.kinds[read[0]] != Kind.DOCUMENT)
            or not stream.content_type
        ):
            budget -= stream.request_size + sum(timeline.ends[at] - timeline.starts[at] for at in read)
        else:
            read = []  # a page, a script or a picture
        found.append(_exchange(timeline, stream, read))
        if budget < 0 or sum(len(one.events) for one in found) > _MOST_EVENTS:
            break
    return found


def _exchange(timeline: Timeline, stream: Stream, positions: list[int]) -> SeenExchange:
    items = [item for position in positions if (item := timeline.entry(position).item) and item.data.strip()]
    events = [(item.name, jsontext.loads_or(item.data, item.text)) for item in items if item.kind != Kind.DOCUMENT]
    # A number or a word in a stream of plain text is text, though it would parse.
    events = [
        (name, value if isinstance(value, dict | list | str) else jsontext.dumps(value)) for name, value in events
    ]
    document = next((jsontext.loads_or(item.data) for item in items if item.kind == Kind.DOCUMENT), None)
    raw, is_form = stream.request_body(), "form" in header_value(stream.request.headers, "content-type")
    body = jsontext.loads_or(raw)
    is_form = is_form and body is None
    try:
        url = urlsplit(stream.request.url)
    except ValueError:
        url = urlsplit("")
    body = form_fields(raw) if is_form else body
    return SeenExchange(stream, url.netloc, url.path, dict(parse_qsl(url.query)), body, is_form, events, document)
