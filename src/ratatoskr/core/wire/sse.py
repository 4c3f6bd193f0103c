"""Server-sent events, as the WHATWG HTML standard parses them, keeping all that it discards."""

from collections.abc import Iterable
from itertools import accumulate, repeat
from operator import add
from typing import Any

from ratatoskr.core.limits import MAX_EVENT_BYTES
from ratatoskr.core.wire.items import COMMENT, EVENT, FIELDS, OVERSIZE, STRAY, UNTERMINATED, Item

BOM = b"\xef\xbb\xbf"
_FIELD_NAMES = (b"data", b"event", b"id", b"retry")
_KEPT_OF_OVERSIZE_LINE = 16  # enough to tell which field it was
_MAX_RETRY_DIGITS = 18
_BULK_BYTES = 1024


class SseParser:
    def __init__(self, offset: int = 0, limit: int = MAX_EVENT_BYTES) -> None:
        self._limit = limit
        self._line_start = offset
        self._partial = bytearray()
        self._dropped = 0  # bytes of the partial line that were let go
        self._after_cr = False
        self._start = -1  # of the block's first field
        self._data: bytes | bytearray | None = None
        self._name = ""
        self._id: str | None = None
        self._retry: int | None = None

    def feed(self, data: bytes) -> list[Item]:
        if not _BULK_BYTES < len(data) <= self._limit or b"\r" in data:
            return self._feed_lines(data)
        # Two LFs in a row end whatever was open, so what lies between the first and the last pair is whole blocks.
        start, end = data.find(b"\n\n", 1) + 2, data.rfind(b"\n\n") + 2
        if not 2 < start < end:
            return self._feed_lines(data)
        items = self._feed_lines(data[:start])
        blocks = data[start:end]
        if events := _uniform_events(blocks, self._line_start):
            self._line_start += end - start
            return items + events + self._feed_lines(data[end:])
        return items + self._feed_lines(data[start:])

    def _feed_lines(self, data: bytes) -> list[Item]:
        if not data:
            return []
        if self._after_cr and data[0] == 0x0A:
            data = data[1:]
            self._line_start += 1
        self._after_cr = data.endswith(b"\r")
        lines = data.splitlines(keepends=True)  # for bytes: CR, LF and CRLF, and nothing else
        rest = lines.pop() if lines and lines[-1][-1] not in b"\r\n" else b""
        items = self._read_lines(lines) if lines else []
        if rest:
            self._partial += rest
            if self._dropped or len(self._partial) > self._limit + len(BOM):
                self._dropped += max(len(self._partial) - _KEPT_OF_OVERSIZE_LINE, 0)
                del self._partial[_KEPT_OF_OVERSIZE_LINE:]
        return items

    def close(self) -> list[Item]:
        end = self._line_start + len(self._partial) + self._dropped
        line_start, line = self._line_start, bytes(self._partial)
        if line_start == 0 and line.startswith(BOM):
            line_start, line = len(BOM), line[len(BOM) :]
        if self._start < 0 and not line:
            return []
        start = self._start if self._start >= 0 else line_start
        if end - start > self._limit:
            return [Item(OVERSIZE, start, end)]
        field, _, value = line.partition(b":")
        if self._start < 0 and not any(name.startswith(field) for name in _FIELD_NAMES):
            return [Item(STRAY, start, end, line)]
        if self._start < 0 and not field:
            return [Item(COMMENT, start, end, value)]
        if field in _FIELD_NAMES:
            self._set_field(field, value.removeprefix(b" "))
        return [Item(UNTERMINATED, start, end, bytes(self._data or b""), self._name, self._id, self._retry)]

    def _read_lines(self, lines: list[bytes]) -> list[Item]:
        if self._partial:
            lines[0] = bytes(self._partial) + lines[0]
            self._partial.clear()
        at, dropped, limit = self._line_start, self._dropped, self._limit
        if at == 0 and lines[0].startswith(BOM):
            at, lines[0] = len(BOM), lines[0][len(BOM) :]
        items: list[Item] = []
        for line in lines:
            size = len(line)
            if size <= 2 and line[0] in b"\r\n":
                if self._start >= 0:
                    items.append(self._dispatch(at + 1))
            elif self._start < 0 and line.startswith(b"data: "):  # by far the commonest line
                self._start = at
                self._data = line[6:].rstrip(b"\r\n")
            else:
                content = line.rstrip(b"\r\n")
                end = at + len(content) + dropped + 1
                field, _, value = content.partition(b":")
                if field in _FIELD_NAMES:
                    if self._start < 0:
                        self._start = at
                    if end - self._start <= limit:
                        self._set_field(field, value.removeprefix(b" "))
                elif end - at > limit:
                    items.append(Item(OVERSIZE, at, end))
                else:
                    items.append(Item(STRAY, at, end, content) if field else Item(COMMENT, at, end, value))
            at += size + dropped
            dropped = 0
        self._line_start, self._dropped = at, 0
        return items

    def _set_field(self, field: bytes, value: bytes) -> None:
        if field == b"data":
            if self._data is None:
                self._data = value
                return
            if not isinstance(self._data, bytearray):
                self._data = bytearray(self._data)
            self._data += b"\n" + value
        elif field == b"event":
            self._name = value.decode("utf-8", "replace")
        elif field == b"id":
            if 0 not in value:
                self._id = value.decode("utf-8", "replace")
        elif value.isdigit():
            digits = value.lstrip(b"0") or b"0"
            self._retry = int(digits) if len(digits) <= _MAX_RETRY_DIGITS else 10**_MAX_RETRY_DIGITS

    def _dispatch(self, end: int) -> Item:
        data = self._data
        if end - self._start > self._limit:
            item = Item(OVERSIZE, self._start, end)
        elif data is None:
            item = Item(FIELDS, self._start, end, b"", self._name, self._id, self._retry)
        else:
            data = bytes(data) if isinstance(data, bytearray) else data
            item = Item(EVENT, self._start, end, data, self._name, self._id, self._retry)
        self._start = -1
        self._name = ""
        self._data = self._id = self._retry = None
        return item


def _uniform_events(blocks: bytes, offset: int) -> list[Item] | None:
    """Nearly all of a long stream is events with the same fields in the same order, which need no loop in Python."""
    lines = blocks.split(b"\n")[:-1]
    height = lines.index(b"") + 1
    if len(lines) % height or any(lines[height - 1 :: height]):
        return None
    values: dict[bytes, Iterable[Any]] = {}
    sizes: Iterable[int] = repeat(height)
    for row in range(height - 1):
        column, prefix = lines[row::height], lines[row][: lines[row].find(b":") + 2]
        is_known = prefix in (b"data: ", b"event: ", b"id: ") and prefix not in values
        if not is_known or not all(map(bytes.startswith, column, repeat(prefix))):
            return None
        sizes = map(add, sizes, map(len, column))
        if prefix == b"data: ":
            values[prefix] = map(bytes.removeprefix, column, repeat(prefix))
        elif 0 in (joined := b"\n".join(column)):
            return None
        else:
            values[prefix] = joined[len(prefix) :].decode("utf-8", "replace").split("\n" + prefix.decode())
    if b"data: " not in values:
        return None
    edges = list(accumulate(sizes, initial=offset))
    names, ids = values.get(b"event: ", repeat("")), values.get(b"id: ", repeat(None))
    return list(map(Item, repeat(EVENT), edges, edges[1:], values[b"data: "], names, ids))
