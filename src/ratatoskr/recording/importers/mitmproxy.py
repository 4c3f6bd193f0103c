"""Import mitmproxy's flow files, which are tnetstrings one after another, by rewriting them as HAR entries."""

import re
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime

from ratatoskr.core.jsontext import Json, JsonObject, as_list, as_object
from ratatoskr.core.limits import MAX_JSON_DEPTH
from ratatoskr.core.records import Record
from ratatoskr.recording.importers.bodies import to_text
from ratatoskr.recording.importers.conversion import Conversion, Unreadable, read_whole
from ratatoskr.recording.importers.foreign import ForeignFile
from ratatoskr.recording.importers.har import base64_text, har_message, har_records

_LENGTH = re.compile(rb"(\d{1,12}):")


def read(file: ForeignFile) -> Iterator[Record]:
    return har_records(_entries_in(read_whole(file.blocks), file.conversion), file.conversion)


def _entries_in(data: bytes, conversion: Conversion) -> list[JsonObject]:
    flows: list[JsonObject] = []
    try:
        flows.extend(map(as_object, _values(data, 0, len(data.rstrip()), 0)))
    except ValueError as error:
        if not flows:
            raise Unreadable(f"looks like mitmproxy flows, but {error}") from None
        conversion.warn(f"only the first {len(flows):,} of its flows were read: {error}")
    return [_entry(flow) for flow in flows if "method" in as_object(flow.get("request"))]


def _values(data: bytes, at: int, stop: int, depth: int) -> Iterator[Json]:
    """Each value is a length, a colon, that many bytes, and a character that gives their type."""
    while at < stop:
        length = _LENGTH.match(data, at, stop)
        if not length or (end := length.end() + int(length[1])) >= stop or depth > MAX_JSON_DEPTH:
            raise ValueError(f"it is cut short or damaged at byte {at:,}")
        start, kind, at = length.end(), data[end : end + 1], end + 1
        if kind in b"]}":
            items = list(_values(data, start, end, depth + 1))
            yield items if kind == b"]" else dict(zip(map(to_text, items[::2]), items[1::2], strict=False))
        elif kind in b",;":
            yield data[start:end]
        elif kind == b"~":
            yield None
        elif kind == b"!":
            yield data[start:end] == b"true"
        else:
            yield float(data[start:end])


def _entry(flow: JsonObject) -> JsonObject:
    request, response = as_object(flow["request"]), as_object(flow.get("response"))
    scheme, host, path = (to_text(request.get(key)) for key in ("scheme", "host", "path"))
    port = to_text(request.get("port")).removesuffix(".0")
    address = (f"[{host}]" if ":" in host else host) + ("" if port in ("80", "443") else f":{port}")
    start, head, end = request.get("timestamp_start"), response.get("timestamp_start"), response.get("timestamp_end")
    entry: JsonObject = {
        "request": {"method": request["method"], "url": f"{scheme}://{address}{path}"} | _message(request, "postData"),
        "response": _message(response, "content")
        | {"status": response.get("status_code"), "statusText": response.get("reason")}
        | {"_error": as_object(flow.get("error")).get("msg")},
        "_webSocketMessages": list(map(_socket_message, as_list(as_object(flow.get("websocket")).get("messages")))),
    }
    with suppress(TypeError, ValueError, OverflowError, OSError):  # a flow that failed has no later times
        entry["startedDateTime"] = datetime.fromtimestamp(start, UTC).isoformat()  # type: ignore[arg-type]
        entry["timings"] = {"wait": (head - start) * 1000, "receive": (end - head) * 1000}  # type: ignore[operator]
        entry["time"] = sum(entry["timings"].values())
    return entry


def _message(message: JsonObject, key: str) -> JsonObject:
    """A body that mitmproxy streamed is not stored, unless it ran with `store_streamed_bodies`."""
    pairs = [(pair[0], pair[-1]) for pair in map(as_list, as_list(message.get("headers"))) if pair]
    return har_message(pairs, key, message.get("content")) | {"httpVersion": message.get("http_version")}


def _socket_message(saved: Json) -> JsonObject:
    opcode, is_sent, content, time = [*as_list(saved), None, None, None, None][:4]
    data = base64_text(content) if opcode == 2 else to_text(content)
    return {"type": "send" if is_sent else "receive", "opcode": opcode, "data": data, "time": time}
