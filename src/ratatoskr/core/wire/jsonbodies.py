"""Bodies that are not SSE: one JSON value a line, a streamed JSON array, or a single document."""

import re

from ratatoskr.core.limits import MAX_EVENT_BYTES
from ratatoskr.core.wire.items import DOCUMENT, EVENT, OVERSIZE, STRAY, UNTERMINATED, Item
from ratatoskr.core.wire.sse import BOM

_BLANK = b" \t\r\n\x1e"  # 0x1e starts each value of a JSON text sequence (RFC 7464)
CODED_LINE = re.compile(rb'[0-9a-k]:["{\[]')  # as in 0:"text", a one-character code before a JSON value


class _Collector:
    """The bytes of one item, let go once they pass the limit."""

    def __init__(self, offset: int, limit: int) -> None:
        self.start = self.end = offset
        self._limit = limit
        self._data = bytearray()

    def add(self, data: bytes) -> None:
        self.end += len(data)
        if self.end - self.start > self._limit:
            self._data.clear()
        else:
            self._data += data

    def take(self, kind: int) -> Item:
        data = bytes(self._data)
        item = Item(kind, self.start, self.end, data.removeprefix(BOM) if self.start == 0 else data)
        if self.end - self.start > self._limit:
            item.kind = OVERSIZE
        self.start = self.end
        self._data.clear()
        return item


class DocumentParser:
    def __init__(self, offset: int = 0, limit: int = MAX_EVENT_BYTES) -> None:
        self._body = _Collector(offset, limit)

    def feed(self, data: bytes) -> list[Item]:
        self._body.add(data)
        return []

    def close(self) -> list[Item]:
        return [self._body.take(DOCUMENT)] if self._body.end > self._body.start else []


class MessageParser(DocumentParser):
    """Reads a socket's messages, whose boundaries are not in their bytes. Close it at the end of each message."""

    def close(self) -> list[Item]:
        return [self._body.take(EVENT)] if self._body.end > self._body.start else []


class NdjsonParser:
    """Only LF ends a line: U+2028 and a lone CR are data."""

    def __init__(self, offset: int = 0, limit: int = MAX_EVENT_BYTES) -> None:
        self._line = _Collector(offset, limit)

    def feed(self, data: bytes) -> list[Item]:
        items = []
        *lines, rest = data.split(b"\n")
        for line in lines:
            self._line.add(line + b"\n")
            items += self._take_line()
        self._line.add(rest)
        return items

    def close(self) -> list[Item]:
        items = self._take_line()
        # NDJSON readers accept a last line with no newline, so it counts when it is whole.
        if items and items[0].kind == EVENT and not _is_balanced(items[0].data):
            items[0].kind = UNTERMINATED
        return items

    def _take_line(self) -> list[Item]:
        item = self._line.take(EVENT)
        item.data = item.data.strip(_BLANK)
        return [item] if item.data or item.kind == OVERSIZE else []


class _Brackets:
    """Finds where a JSON object or array ends, across any chunking."""

    _OUTSIDE_STRING = re.compile(rb'[{}\[\]"]')
    _INSIDE_STRING = re.compile(rb'["\\]')

    def __init__(self) -> None:
        self.depth = 0
        self._in_string = False
        self._escaped = False

    def end_in(self, data: bytes, at: int) -> int | None:
        while at < len(data):
            if self._escaped:
                self._escaped = False
                at += 1
                continue
            match = (self._INSIDE_STRING if self._in_string else self._OUTSIDE_STRING).search(data, at)
            if match is None:
                break
            at, mark = match.end(), match[0]
            if mark == b"\\":
                self._escaped = True
            elif mark == b'"':
                self._in_string = not self._in_string
            else:
                self.depth += 1 if mark in b"{[" else -1
                if self.depth == 0:
                    return at
        return None


def _is_balanced(data: bytes) -> bool:
    if CODED_LINE.match(data):
        data = b"[%b]" % data[2:]
    return data[:1] in (b"{", b"[") and _Brackets().end_in(data, 0) is not None


class JsonArrayParser:
    """Each object of an array is an event."""

    def __init__(self, offset: int = 0, limit: int = MAX_EVENT_BYTES) -> None:
        self._piece = _Collector(offset, limit)
        self._brackets = _Brackets()

    def feed(self, data: bytes) -> list[Item]:
        items = []
        at = 0
        while at < len(data):
            if self._brackets.depth == 0:
                opening = data.find(b"{", at)
                self._piece.add(data[at : opening if opening >= 0 else None])
                if opening < 0:
                    break
                items += self._take_separator()
                at = opening
            end = self._brackets.end_in(data, at)
            self._piece.add(data[at:end])
            if end is None:
                break
            items.append(self._piece.take(EVENT))
            at = end
        return items

    def close(self) -> list[Item]:
        return [self._piece.take(UNTERMINATED)] if self._brackets.depth else self._take_separator()

    def _take_separator(self) -> list[Item]:
        item = self._piece.take(STRAY)
        return [item] if item.data.strip(_BLANK + b"[],") or item.kind == OVERSIZE else []
