"""Import HAR files, as browsers, proxies and Polly.JS write them."""

import base64
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from itertools import accumulate, count, pairwise
from urllib.parse import urlencode

from ratatoskr.core import jsontext
from ratatoskr.core.jsontext import Json, JsonObject, as_count, as_list, as_object, as_text
from ratatoskr.core.records import (
    SOCKET,
    STDIO,
    TURN,
    WEBSOCKET,
    Chunk,
    Close,
    Headers,
    Record,
    Request,
    Response,
    header_value,
)
from ratatoskr.core.wire.body import SSE_TYPE, media_type, parse_body
from ratatoskr.core.wire.items import EVENT
from ratatoskr.recording.importers.bodies import (
    as_one_chunk,
    compression_of,
    decoded,
    from_base64,
    to_bytes,
    to_headers,
    to_status,
    to_text,
)
from ratatoskr.recording.importers.conversion import Blocks, Conversion
from ratatoskr.recording.importers.foreign import ForeignFile
from ratatoskr.recording.importers.sockets import SocketRecords

PAGE = "page"  # the role of a browser's own requests, which would otherwise bury the turns

_ASSET_TYPE = re.compile(r"^(?:image|font|video)/|css|script|html|wasm|font|manifest")
_REACT_ROWS = "text/x-component"  # a page's Server Components, whose lines look like the AI SDK's
_SAVE_AGAIN = "export the HAR with content once the stream has ended (in mitmproxy, set store_streamed_bodies)"
_CALLS = ("", "xhr", "fetch", "eventsource", "other")
_BEFORE_THE_HEAD = ("blocked", "dns", "connect", "send", "wait")  # `ssl` is counted in `connect`
_FIREFOX_BODY_LIMIT = 1_000_000  # a little under it; below this a size that differs is just another way to count
_LATEST = 2**50
_MICROSECOND = timedelta(microseconds=1)


def read(file: ForeignFile) -> Iterator[Record] | None:
    log = as_object(as_object(file.document).get("log"))
    if not isinstance(entries := log.get("entries"), list):
        return None
    creator = as_text(as_object(log.get("creator")).get("name"))
    return har_records(list(map(as_object, entries)), file.conversion, creator)


def har_records(entries: list[JsonObject], conversion: Conversion, creator: str = "") -> Iterator[Record]:
    """Return the records of HAR entries. Importers of formats that resemble HAR build entries and call this."""
    for entry in entries:
        for side, key in (("request", "postData"), ("response", "content")):
            _restore_body(as_object(entry.get(side)), key, creator, conversion)
    moments = [None if entry.get("_untimed") else _moment(entry.get("startedDateTime")) for entry in entries]
    first = min(filter(None, moments), default=None)
    conversion.started = first.isoformat(timespec="milliseconds") if first else None
    if not entries:
        conversion.warn("the HAR file holds no request")
    spare = count(len(entries))  # stream numbers for the turns on sockets
    return (
        record
        for stream, (entry, moment) in enumerate(zip(entries, moments, strict=True))
        for record in _Entry(entry, stream, moment, first, conversion).records(spare)
    )


class _Entry:
    def __init__(
        self, entry: JsonObject, stream: int, moment: datetime | None, first: datetime | None, conversion: Conversion
    ) -> None:
        self._entry, self._stream, self._moment, self._conversion = entry, stream, moment, conversion
        self._start = (moment - first) // _MICROSECOND if moment and first else None
        self._request, self._response = as_object(entry.get("request")), as_object(entry.get("response"))
        self._content = as_object(self._response.get("content"))
        self._headers = _headers(self._response, self._content)
        self._messages = [as_object(message) for message in as_list(entry.get("_webSocketMessages"))]
        usual = SOCKET if self._messages else PAGE if self._is_for_the_page() else TURN
        self._role = to_text(entry.get("_role")) or usual
        self._side = self._role != TURN
        self._is_whole = True

    def records(self, spare: Iterator[int]) -> Iterator[Record]:
        request, response, stream = self._request, self._response, self._stream
        posted = as_object(request.get("postData"))
        method, url = to_text(request.get("method")).upper(), to_text(request.get("url"))
        earlier = as_count(self._entry.get("_continues"))
        continues = earlier if earlier is not None and 0 <= earlier < stream else None
        headers, body = _headers(request, posted), _posted_body(posted)
        yield Request(self._after(0), stream, method, url, headers, body, role=self._role, continues=continues)
        if status := to_status(response.get("status")):
            reason, version = to_text(response.get("statusText")), _version(response.get("httpVersion"))
            yield Response(self._head_time(), stream, status, reason, self._headers, version)
            yield from self._chunks()
        if self._messages:
            yield from self._socket(STDIO if method == STDIO else WEBSOCKET, url, spare)
            return
        end = self._after(self._entry.get("time")) if self._entry.get("time") else None
        failure = to_text(response.get("_error") or response.get("_failureText"))
        if how := to_text(self._entry.get("_close")):
            yield Close(end, stream, how)
        elif failure or not status:
            how = "client-closed" if "ABORTED" in failure else "cut" if status else "error"
            yield Close(end, stream, how, failure or "the HAR file holds no response")
        else:
            yield Close(end, stream, "complete" if self._is_whole else "unknown")

    def _socket(self, method: str, url: str, spare: Iterator[int]) -> Iterator[Record]:
        """Read Chrome's list of messages, which does not say how the socket ended. Opcode 2 is binary, in base64."""
        socket, t = SocketRecords(self._stream, method, url, spare.__next__), None
        for message in self._messages:
            t = self._after((_amount(message.get("time")) - self._moment.timestamp()) * 1000 if self._moment else -1)
            binary, data = message.get("opcode") == 2, message.get("data")
            if message.get("type") in ("send", "receive") and message.get("opcode", 1) in (1, 2):
                take = socket.sent if message["type"] == "send" else socket.received
                yield from take(t, (from_base64(data) if binary else None) or to_bytes(data), binary=binary)
        yield from socket.close(t, "unknown", is_orderly=True)
        yield Close(t, self._stream, "unknown")

    def _is_for_the_page(self) -> bool:
        method, kind = to_text(self._request.get("method")).upper(), to_text(self._entry.get("_resourceType")).lower()
        content_type = media_type(header_value(self._headers, "content-type"))
        if content_type == _REACT_ROWS:
            return True
        if content_type == SSE_TYPE or method not in ("GET", "OPTIONS"):
            return kind == "ping"
        return method == "OPTIONS" or kind not in _CALLS or bool(_ASSET_TYPE.search(content_type))

    def _after(self, milliseconds: Json) -> int | None:
        if self._start is None or not isinstance(milliseconds, int | float) or not 0 <= milliseconds < _LATEST:
            return None
        t = self._start + round(milliseconds * 1000)
        return t if t < _LATEST else None

    def _head_time(self) -> int | None:
        """Return when the response head came, if that was measured. Polly counts the whole reply as waiting."""
        timings = {name: _amount(value) for name, value in as_object(self._entry.get("timings")).items()}
        is_measured = timings.get("receive") and timings.get("wait")
        return self._after(sum(timings.get(name, 0) for name in _BEFORE_THE_HEAD)) if is_measured else None

    def _chunks(self) -> Iterator[Chunk]:
        """Return the response's body, cut into timed chunks where the file says when each part came."""
        messages = [as_object(message) for message in as_list(self._entry.get("_eventSourceMessages"))]
        saved = self._saved_body()
        if not saved and any("data" in message for message in messages):
            self._warn("has no body, so it is rebuilt from the browser's list of events, without comments or line ends")
            return self._timed(_rebuilt_events(messages), messages)
        self._check_is_whole(saved, has_messages=bool(messages))
        pieces = [as_object(piece) for piece in as_list(self._content.get("_chunks"))]  # in our own exports
        sizes = [int(_amount(piece.get("size"))) for piece in pieces]
        if saved and sum(sizes) == len(saved):
            return (
                Chunk(self._after(piece.get("time")), self._stream, saved[end - size : end], side=self._side)
                for piece, size, end in zip(pieces, sizes, accumulate(sizes), strict=True)
            )
        if messages and len(events := _split_into_events(saved)) == len(messages):
            return self._timed(events, messages)
        body = decoded(Blocks([saved]), self._headers, self._conversion, self._stream)
        return as_one_chunk(body, self._stream, side=self._side)

    def _check_is_whole(self, saved: bytes, *, has_messages: bool) -> None:
        size = _amount(self._content.get("size"))
        is_stream = media_type(header_value(self._headers, "content-type")) == SSE_TYPE
        names_a_file = "_file" in self._content
        had_a_body = size or has_messages or names_a_file or (is_stream and "text" not in self._content)
        if had_a_body and not saved:
            self._is_whole = False
            advice = "put the file that it names beside the HAR" if names_a_file else _SAVE_AGAIN
            self._warn(f"was saved without its response body; {advice}")
        elif _FIREFOX_BODY_LIMIT <= len(saved) < size and not compression_of(saved):
            self._is_whole = False
            self._warn(f"holds only {len(saved):,} of its {size:,.0f} bytes; browsers cut long bodies when they save")

    def _timed(self, events: list[bytes], messages: list[JsonObject]) -> Iterator[Chunk]:
        """Return a chunk for each event, at the time in Chrome's message for it, which is in seconds since 1970."""
        for event, message in zip(events, messages, strict=True):
            seconds = _amount(message.get("time")) - self._moment.timestamp() if self._moment else -1
            yield Chunk(self._after(seconds * 1000), self._stream, event, side=self._side)

    def _saved_body(self) -> bytes:
        text = to_text(self._content.get("text"))
        is_base64, is_hex = self._content.get("encoding") == "base64", self._content.get("_isBinary")
        # Polly keeps a compressed body as a JSON list of chunks: base64 since version 6, and hex before.
        may_be_listed = is_base64 or is_hex or header_value(self._headers, "content-encoding")
        listed = as_list(jsontext.loads_or(text)) if may_be_listed and text.startswith('["') else []
        if is_base64:
            parts = [from_base64(part) for part in listed or [text]]
            if None not in parts:
                return b"".join(filter(None, parts))
            self._warn("says that its body is base64, but it is not, so it is read as it stands")
        elif listed or is_hex:
            with suppress(ValueError, TypeError):
                return bytes.fromhex("".join(listed) or text)
        return to_bytes(text)

    def _warn(self, text: str) -> None:
        if not self._side:
            self._conversion.warn(f"entry {self._stream} {text}", self._stream)


def _headers(message: JsonObject, content: JsonObject) -> Headers:
    headers = to_headers(
        (pair.get("name"), pair.get("value")) for pair in map(as_object, as_list(message.get("headers")))
    )
    if not header_value(headers, "content-type") and "/" in (mime_type := to_text(content.get("mimeType"))):
        headers += to_headers([("content-type", mime_type)])
    return headers


def _posted_body(posted: JsonObject) -> bytes:
    if "base64" in (posted.get("encoding"), posted.get("_encoding")) and (body := from_base64(posted.get("text"))):
        return body
    fields = [
        (to_bytes(pair.get("name")), to_bytes(pair.get("value")))
        for pair in map(as_object, as_list(posted.get("params")))
    ]
    return to_bytes(posted.get("text")) or urlencode(fields).encode()


def _split_into_events(body: bytes) -> list[bytes]:
    """Cut an SSE body after each event. Whatever follows the last event stays with it."""
    ends = [item.end for item in parse_body(body, SSE_TYPE) if item.kind == EVENT]
    if not ends:
        return []
    cuts = [end + 1 if body.startswith(b"\r\n", end - 1) else end for end in ends[:-1]]
    return [body[start:end] for start, end in pairwise([0, *cuts, len(body)])]


def _rebuilt_events(messages: list[JsonObject]) -> list[bytes]:
    events, last_id = [], b""
    for message in messages:
        name, event_id = to_bytes(message.get("eventName")), to_bytes(message.get("eventId"))
        lines = [b"id: " + event_id] if event_id != last_id else []
        lines += [b"event: " + name] if name not in (b"", b"message") else []
        lines += [b"data: " + line for line in to_bytes(message.get("data")).split(b"\n")]
        events.append(b"\n".join(lines) + b"\n\n")
        last_id = event_id
    return events


def _version(value: Json) -> str:
    version = to_text(value).upper()
    version = {"H2": "HTTP/2", "H3": "HTTP/3", "HTTP/2.0": "HTTP/2"}.get(version, version)
    return version if version.startswith("HTTP/") else "HTTP/1.1"


def _amount(value: Json) -> float:
    """Return a size or time, or 0 if it is not one. HAR writes -1 for what does not apply."""
    return value if isinstance(value, int | float) and 0 < value < _LATEST else 0


def _moment(value: Json) -> datetime | None:
    try:
        moment = datetime.fromisoformat(to_text(value))
    except ValueError:
        return None
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)


def _restore_body(message: JsonObject, key: str, creator: str, conversion: Conversion) -> None:
    """Undo what some writers of HAR files do to a body, so that `message[key]` holds the bytes that were sent."""
    content, data = as_object(message.get(key)), None
    if (name := as_text(content.get("_file"))) and not content.get("text"):  # Playwright's
        data = conversion.attachment(name)
    elif creator.startswith("mitmproxy") and "encoding" not in content and _is_taken_for_latin_1(message):
        with suppress(UnicodeEncodeError):
            data = as_text(content.get("text")).encode("latin-1")
    if data:
        content |= {"text": base64_text(data), "encoding": "base64"}


def _is_taken_for_latin_1(message: JsonObject) -> bool:
    """mitmproxy decodes a body so unless its type is JSON or names a charset."""
    headers = map(as_object, as_list(message.get("headers")))
    types = [to_text(pair.get("value")) for pair in headers if to_text(pair.get("name")).lower() == "content-type"]
    return not any("json" in value or "charset" in value for value in types)


def har_message(headers: Iterable[tuple[Json, Json]], key: str, body: Json) -> JsonObject:
    """Return a request's or a response's headers, and under `key` its body, which a recorder may have parsed."""
    listed = [{"name": name, "value": value} for name, values in headers for value in as_list(values) or [values]]
    data = jsontext.dumps(body, compact=True) if isinstance(body, dict | list) else body
    return {"headers": listed, key: {} if body is None else {"text": base64_text(data), "encoding": "base64"}}


def base64_text(data: Json) -> str:
    return base64.b64encode(to_bytes(data)).decode()
