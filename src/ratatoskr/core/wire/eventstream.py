"""AWS's binary event stream: frames of two lengths, headers and a payload, with a CRC-32 of the lengths and of all."""

import binascii
import json
import re
from collections.abc import Iterator
from zlib import crc32

from ratatoskr.core.limits import MAX_EVENT_BYTES
from ratatoskr.core.wire.items import EVENT, OVERSIZE, STRAY, UNTERMINATED, Item

EVENT_STREAM_TYPE = "application/vnd.amazon.eventstream"
PRELUDE_BYTES = 12
_CHECKSUM_BYTES = 4
_SIZE_OF_TYPE = {0: 0, 1: 0, 2: 1, 3: 2, 4: 4, 5: 8, 8: 8, 9: 16}  # of a header's value; any other says its own
_WRAPPED = re.compile(rb'"bytes": ?"([A-Za-z0-9+/]*+=?=?)')  # a `chunk` event's content, in base64


def frame_size(data: bytes | bytearray, at: int = 0) -> int | None:
    """The size of the frame that starts at `at`, or None unless a sound prelude is there."""
    size, headers, checksum = (int.from_bytes(data[at + field : at + field + 4]) for field in (0, 4, 8))
    is_sound = len(data) >= at + PRELUDE_BYTES and checksum == crc32(data[at : at + 8])
    return size if is_sound and size >= PRELUDE_BYTES + headers + _CHECKSUM_BYTES else None


class EventStreamParser:
    """An event's name is its type, or its exception's. A `chunk` gives the model's own event, unnamed.

    A frame with a wrong checksum is a stray. So is all that follows a wrong prelude, as no frame can be found in it.
    """

    def __init__(self, offset: int = 0, limit: int = MAX_EVENT_BYTES) -> None:
        self._start = offset  # of the frame that is being read
        self._limit = limit
        self._held = bytearray()
        self._dropped = 0  # bytes of that frame that were let go

    def feed(self, data: bytes) -> list[Item]:
        self._held += data
        items = []
        while (size := frame_size(self._held)) and size <= len(self._held) + self._dropped:
            items.append(self._take(size, EVENT))
        if len(self._held) + self._dropped > max(self._limit, PRELUDE_BYTES):
            self._dropped += len(self._held) - PRELUDE_BYTES
            del self._held[PRELUDE_BYTES:]
        return items

    def close(self) -> list[Item]:
        is_frame = len(self._held) < PRELUDE_BYTES or frame_size(self._held)
        return [self._take(len(self._held) + self._dropped, UNTERMINATED if is_frame else STRAY)] if self._held else []

    def _take(self, size: int, kind: int) -> Item:
        frame, item = bytes(self._held[: size - self._dropped]), Item(kind, self._start, self._start + size)
        del self._held[: size - self._dropped]
        self._start, self._dropped = item.end, 0
        if size > max(self._limit, PRELUDE_BYTES):
            item.kind = OVERSIZE
        elif kind == STRAY or (kind == EVENT and _checksum_error(frame)):
            item.kind, item.data = STRAY, frame
        else:
            item.name, item.data = _content(frame if kind == UNTERMINATED else frame[:-_CHECKSUM_BYTES])
        return item


def _checksum_error(frame: bytes | bytearray) -> int:
    return crc32(frame[:-_CHECKSUM_BYTES]) ^ int.from_bytes(frame[-_CHECKSUM_BYTES:])


def _payload_start(data: bytes, at: int = 0) -> int:
    return at + PRELUDE_BYTES + int.from_bytes(data[at + 4 : at + 8])


def _content(frame: bytes) -> tuple[str, bytes]:
    start = _payload_start(frame)
    headers, payload = dict(_headers(frame[PRELUDE_BYTES:start])), frame[start:]
    if headers.get(":message-type") == "error":
        error = {"error": headers.get(":error-code"), "message": headers.get(":error-message")}
        return "error", json.dumps(error).encode()
    name = headers.get(":exception-type") or headers.get(":event-type", "")
    if name == "chunk" and (wrapped := _WRAPPED.search(payload)):
        return "", _decoded(wrapped[1])
    return name, payload


def _headers(data: bytes) -> Iterator[tuple[str, str]]:
    at = 0
    while at < len(data) and (end := at + 1 + data[at]) < len(data):
        name, start, size = data[at + 1 : end], end + 1, _SIZE_OF_TYPE.get(data[end])
        if size is None:
            start, size = start + 2, int.from_bytes(data[start : start + 2])
        at = start + size
        yield name.decode("utf-8", "replace"), data[start:at].decode("utf-8", "replace")


def _decoded(text: bytes) -> bytes:
    """As much as is there of base64 that may be cut short."""
    digits = text.rstrip(b"=")
    return binascii.a2b_base64(digits[: len(digits) - (len(digits) % 4 == 1)] + b"==")


def _frames(data: bytes) -> Iterator[tuple[int, int, list[tuple[int, int, bool]]]]:
    """Each frame's start and end, and the spans of its content, with whether each is base64."""
    at = 0
    while at < len(data):
        size = frame_size(data, at)
        start = min(_payload_start(data, at), len(data)) if size else at
        end = min(at + size - _CHECKSUM_BYTES, len(data)) if size else len(data)
        wrapped = [(*found.span(1), True) for found in _WRAPPED.finditer(data, start, end)]
        following = at + size if size else len(data) + 1
        yield at, following, wrapped or [(start if start < end else min(at + PRELUDE_BYTES, end), end, False)]
        at = following


def frames_as_text(data: bytes) -> bytes:
    """Frames as text of the same length that can be searched and written over: their content, and spaces."""
    text = bytearray(b" " * len(data))
    for start, end, is_wrapped in (span for _, _, spans in _frames(data) for span in spans):
        content = _decoded(data[start:end]) if is_wrapped else data[start:end]
        text[start : start + len(content)] = content
    return bytes(text)


def text_into_frames(data: bytes, text: bytes | bytearray) -> bytes:
    """The frames with the content that `text`, from `frames_as_text`, now has. A wrong checksum stays wrong."""
    frames = bytearray(data)
    for first, last, spans in _frames(data):
        for start, end, is_wrapped in spans:
            content = text[start : start + len(_decoded(data[start:end]))] if is_wrapped else text[start:end]
            written = binascii.b2a_base64(content, newline=False)[: end - start] if is_wrapped else content
            frames[start : start + len(written)] = written
        if last <= len(data):
            checksum = crc32(frames[first : last - _CHECKSUM_BYTES]) ^ _checksum_error(data[first:last])
            frames[last - _CHECKSUM_BYTES : last] = checksum.to_bytes(_CHECKSUM_BYTES)
    return bytes(frames)
