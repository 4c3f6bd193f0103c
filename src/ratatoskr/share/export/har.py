"""Writes HAR 1.2. Fields that begin with an underscore are our own, as the format allows."""

from base64 import b64encode
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from urllib.parse import parse_qsl

from ratatoskr.core import jsontext
from ratatoskr.core.jsontext import JsonObject
from ratatoskr.core.records import Close, Headers, Request, Response, header_value
from ratatoskr.core.version import __version__
from ratatoskr.share.export.exchanges import readable, request_of, response_of
from ratatoskr.share.export.selection import ExportJob, Warn, chosen_streams, wall_clock
from ratatoskr.timeline.describe import describe_close
from ratatoskr.timeline.events import SocketMessage, messages_by_socket
from ratatoskr.timeline.stream import Stream
from ratatoskr.timeline.timeline import Timeline
from ratatoskr.timeline.turn import Turn

_NO_DATE = datetime.fromtimestamp(0, UTC)


def export(job: ExportJob) -> None:
    with job.opened() as (timeline, turns):
        job.write(har(timeline, turns, job.warn))


def har(timeline: Timeline, turns: list[Turn], warn: Warn) -> Iterator[str]:
    # A turn on a socket is written as its whole socket.
    chosen = chosen_streams(timeline, turns)
    numbers = (stream.number if stream.socket is None else stream.socket for stream in chosen)
    streams = [timeline.streams[number] for number in dict.fromkeys(numbers) if number in timeline.streams]
    messages = messages_by_socket(timeline)
    indexes = {stream.number: index for index, stream in enumerate(streams)}
    log = {"version": "1.2", "creator": {"name": "Ratatoskr", "version": __version__}, "entries": []}
    opening, closing = jsontext.dumps({"log": log}, indent=2).split("[]")
    yield f"{opening}["
    for index, stream in enumerate(streams):
        entry = _entry(timeline, stream, warn)
        if (earlier := stream.request.continues) is not None and earlier in indexes:
            entry["_continues"] = indexes[earlier]
        if stream.socket is not None:
            entry["response"]["content"] = {"size": 0, "mimeType": ""}
            entry["_webSocketMessages"] = [_message(timeline, message) for message in messages[stream.number]]
        if index:
            yield ","
        yield f"\n{jsontext.dumps(entry, indent=2)}".replace("\n", "\n      ")
    if streams:
        yield "\n    "
    yield f"]{closing}\n"


def _entry(timeline: Timeline, stream: Stream, warn: Warn) -> JsonObject:
    request, response = request_of(timeline, stream, warn), response_of(stream) or Response(None, stream.number, 0)
    start, close = request.t, stream.close
    chunks = [(len(piece.data), piece.t) for chunk in stream.chunks() for piece in chunk.pieces()]
    ended = close.t if close else None
    if ended is None and chunks:
        _, ended = chunks[-1]
    wait = _milliseconds(start, ended if response.t is None else response.t)
    total = max(_milliseconds(start, ended), wait)
    entry: JsonObject = {
        "startedDateTime": _moment(timeline, start).isoformat(timespec="milliseconds"),
        "time": total,
        "request": _request(request, response.version),
        "response": _response(response, stream),
        "cache": {},
        "timings": {"send": 0, "wait": wait, "receive": round(total - wait, 3)},
    }
    if start is None:
        entry |= {"_untimed": True, "comment": "The source has no times; HAR requires them, so they are zero."}
    elif all(t is not None for _, t in chunks):
        entry["response"]["content"]["_chunks"] = [{"size": n, "time": _milliseconds(start, t)} for n, t in chunks]
    if stream.is_side_channel:
        entry["_role"] = request.role
    _note_ending(entry, close)
    return entry


def _note_ending(entry: JsonObject, close: Close | None) -> None:
    """HAR has no field for a reply that did not complete, so we add our own and a comment."""
    if close is None:
        entry["_close"], entry["response"]["comment"] = "cut", "still open"
    elif close.how != "complete":
        entry["_close"] = "cut" if close.how == "died" else close.how
        entry["response"]["comment"] = describe_close(close)


def _moment(timeline: Timeline, t: int | None) -> datetime:
    """HAR requires dates, so a recording that has none is placed at the start of 1970."""
    return wall_clock(timeline.reader.header, t) or (_NO_DATE + timedelta(microseconds=t or 0))


def _message(timeline: Timeline, passed: SocketMessage) -> JsonObject:
    """Describe a WebSocket message as Chrome does."""
    when = _moment(timeline, passed.t)
    data = b64encode(passed.data).decode() if passed.binary else passed.data.decode("utf-8", "replace")
    kind = "send" if passed.by_client else "receive"
    return {"type": kind, "time": when.timestamp(), "opcode": 2 if passed.binary else 1, "data": data}


def _request(request: Request, version: str) -> JsonObject:
    url = request.url.partition("#")[0]
    described: JsonObject = {
        "method": request.method,
        "url": url,
        "httpVersion": version,
        "cookies": [],
        "headers": _pairs(request.headers),
        "queryString": _pairs(parse_qsl(url.partition("?")[2], keep_blank_values=True)),
        "headersSize": -1,
        "bodySize": len(request.body),
    }
    if request.body:
        media = header_value(request.headers, "content-type")
        described["postData"] = {"mimeType": media, **_text(request.body, "_encoding")}
    return described


def _response(response: Response, stream: Stream) -> JsonObject:
    body, headers = stream.body(), response.headers
    return {
        "status": response.status,
        "statusText": response.reason,
        "httpVersion": response.version,
        "cookies": [],
        "headers": _pairs(headers),
        "content": {"size": len(body), "mimeType": header_value(headers, "content-type"), **_text(body, "encoding")},
        "redirectURL": header_value(headers, "location"),
        "headersSize": -1,
        "bodySize": len(body),
    }


def _text(body: bytes, encoding_key: str) -> JsonObject:
    text = readable(body)
    return {"text": text} if isinstance(text, str) else {"text": b64encode(body).decode(), encoding_key: "base64"}


def _pairs(pairs: Headers) -> list[JsonObject]:
    return [{"name": name, "value": value} for name, value in pairs]


def _milliseconds(start: int | None, end: int | None) -> float:
    return 0 if start is None or end is None else max(end - start, 0) / 1000
