"""A recording's requests and replies as plain JSON, and each request as a route with placeholders."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise
from urllib.parse import parse_qsl, quote, unquote, urlsplit

from msgspec import Struct

from ratatoskr.analysis.inference.evidence import SentEvents
from ratatoskr.core import jsontext
from ratatoskr.core.credentials.detector import MASK
from ratatoskr.core.jsontext import Json, JsonObject, as_text
from ratatoskr.core.pointer import leaves
from ratatoskr.core.records import Headers, header_value
from ratatoskr.core.wire.forms import form_fields
from ratatoskr.core.wire.headers import SENT_BY_ANY_CLIENT
from ratatoskr.dialects.profiles.templates import PLACEHOLDER
from ratatoskr.dialects.vendors import SDK_HEADERS
from ratatoskr.timeline.stream import Stream
from ratatoskr.timeline.timeline import Kind, Timeline

# More than this says nothing new about a server.
_MOST_STREAMS = 200
_MOST_BYTES = 8 * 1024 * 1024
_MOST_EVENTS = 10_000
_EVENTS_AT_EACH_END = 1000
_USUAL_HEADERS = SENT_BY_ANY_CLIENT.plus(*SDK_HEADERS)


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
    """Read the exchanges that were not refused, in order, until there is enough to learn from."""
    positions = _body_positions(timeline)
    found, budget = [], _MOST_BYTES
    for stream in [stream for stream in timeline.streams.values() if not stream.failed][:_MOST_STREAMS]:
        read = positions[stream.number]
        del read[_EVENTS_AT_EACH_END:-_EVENTS_AT_EACH_END]
        has_events = bool(read) and timeline.kinds[read[0]] != Kind.DOCUMENT
        if has_events or "json" in stream.content_type or not stream.content_type:
            budget -= stream.request_size + sum(timeline.ends[at] - timeline.starts[at] for at in read)
        else:
            read = []  # a page, a script or a picture
        found.append(_exchange(timeline, stream, read))
        if budget < 0 or sum(len(exchange.events) for exchange in found) > _MOST_EVENTS:
            break
    return found


def _body_positions(timeline: Timeline) -> defaultdict[int, list[int]]:
    """List the positions of each stream's events and documents, without those that a resume repeated."""
    repeats = {position for turn in timeline.turns for position in turn.repeated_events}
    positions = defaultdict(list)
    for position, kind in enumerate(timeline.kinds):
        if kind in (Kind.EVENT, Kind.DOCUMENT, Kind.UNTERMINATED) and position not in repeats:
            positions[timeline.stream_numbers[position]].append(position)
    return positions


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
    return SeenExchange(
        stream=stream,
        host=url.netloc,
        path=url.path,
        query=dict(parse_qsl(url.query)),
        body=body,
        is_form=is_form,
        events=events,
        document=document,
    )


def own_headers(exchange: SeenExchange) -> dict[str, str]:
    return {name: value for name, value in exchange.headers if name not in _USUAL_HEADERS}


def values_sent(exchange: SeenExchange) -> Iterator[tuple[str, str]]:
    """Yield a name and a value for each string or whole number in a request. In a path, the step before is the name."""
    steps = [unquote(step) for step in exchange.path.split("/")]
    yield from pairwise(steps)
    yield from (*exchange.query.items(), *own_headers(exchange).items())
    for pointer, value in leaves(exchange.body):
        if value != "" and type(value) in (str, int):
            yield pointer, str(value)


def mask_in(exchange: SeenExchange) -> str | None:
    """Find the mask that stands in the recording for the request's credential."""
    found = [
        (name.lower() == "cookie", mask[0]) for name, value in values_sent(exchange) if (mask := MASK.search(value))
    ]
    return min(found, key=lambda pair: pair[0])[1] if found else None


def route_of(exchange: SeenExchange, names: dict[str, str]) -> JsonObject:
    """Turn a recorded request into a route. `names` maps each value that came from elsewhere to its placeholder."""
    mask = mask_in(exchange)

    def text(value: str) -> str:
        if value in names:
            return f"{{{names[value]}}}"
        escaped = PLACEHOLDER.sub(r"{\g<0>}", value)
        return escaped.replace(mask, "{key}") if mask else escaped

    def content(value: Json, key: str = "") -> Json:
        if isinstance(value, dict):
            return {key: content(inner, key) for key, inner in value.items() if inner is not None}
        if isinstance(value, list):
            return [content(inner) for inner in value if inner is not None]
        if type(value) is int and str(value) in names and key.lower().endswith("id"):
            return text(str(value))
        return text(value) if as_text(value) else value

    def step(value: str) -> str:
        return text(value) if value in names or value == mask else quote(value, safe=":@,")

    path = "/".join(step(unquote(one)) for one in exchange.path.split("/")) or "/"
    query = "&".join(f"{quote(name)}={step(value)}" for name, value in exchange.query.items())
    route: JsonObject = {"route": f"{exchange.method} {path}?{query}" if query else f"{exchange.method} {path}"}
    if exchange.body is not None:
        route["form" if exchange.is_form else "body"] = content(exchange.body)
    headers = {name: filled for name, value in own_headers(exchange).items() if not MASK.search(filled := text(value))}
    return route | {"headers": headers}
