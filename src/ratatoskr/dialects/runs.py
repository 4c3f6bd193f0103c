"""Read a run of like events in bulk, in any dialect.

Nearly all of a long reply is events that repeat the one before, byte for byte, but for their text and a counter or a
time. So one event is read in the usual way, and its bytes, framing and all, become a template with a hole at each of
those values. Bytes that fill each hole with one JSON value of the same type, and no line end, are the same event but
for those values. They need no parsing, and the reader has promised what they mean.
"""

import re
from bisect import bisect_left
from itertools import accumulate, chain, repeat, takewhile
from operator import add, itemgetter
from typing import TypeAlias

from msgspec import MsgspecError
from msgspec.json import Decoder, encode

from ratatoskr.core.jsontext import STRING_CONTENT, Json
from ratatoskr.core.pointer import leaves, lookup
from ratatoskr.dialects.facts import Delta
from ratatoskr.dialects.reader import EventRun, LastRead, ReplyReader

# Where it starts and ends, its name, and the type of what fills it. A name is a JSON Pointer, or one of these.
_Hole: TypeAlias = tuple[int, int, str, type]
_TEXT, _EVENT_ID, _SPACES = "text", "id", "spaces"

_KEY_OR_SCALAR = re.compile(rf'("{STRING_CONTENT}"|[-\w.+]+)(\s*:)?'.encode())
_ID_LINE = re.compile(rb"(?:\A|[\r\n])id: ?([^\r\n]*)")
_PADDING = re.compile(rb"}( +)}\Z")  # some servers hide the length of the text like this
_DECODERS: dict[type, Decoder[Json]] = {str: Decoder(list[str]), int: Decoder(list[int]), float: Decoder(list[float])}


class Template:
    """An event's bytes, cut at its holes into a head, the pieces between, and a tail."""

    def __init__(self, frame: bytes, holes: list[_Hole], delta: Delta | None, is_crlf: bool) -> None:
        edges = [0, *chain.from_iterable(hole[:2] for hole in holes), len(frame)]
        self._head, *self._between, self._tail = map(frame.__getitem__, map(slice, edges[::2], edges[1::2]))
        self._height = frame.count(b"\n")
        self._rows = range(self._head.count(b"\n"), self._height - self._tail.count(b"\n") + 1)  # the lines with holes
        self._middle = slice(len(self._head.rpartition(b"\n")[2]), -self._tail.index(b"\n") or None)
        self._holes = holes
        self._delta = delta
        self._is_crlf = is_crlf  # an event ends at its last CR

    def fill(self, data: bytes, offset: int) -> EventRun | None:
        """Return the events that `data`, at `offset` in the body, begins with, for as long as they fit."""
        if not data.startswith(self._head):
            return None
        middles = self._middles(data)
        sizes = map(add, map(len, middles), repeat(len(self._head) + len(self._tail)))
        edges = list(accumulate(sizes, initial=offset))
        expected = self._head + (self._tail + self._head).join(middles) + self._tail
        if not data.startswith(expected):
            del middles[bisect_left(edges[1:], True, key=lambda end: not data.startswith(expected[: end - offset])) :]
        values = {hole[2]: _values(hole, cells) for hole, cells in zip(self._holes, self._cells(middles), strict=True)}
        texts = values.get(_TEXT, [])
        count = min(len(middles) if all(texts) else texts.index(""), *map(len, values.values()))
        if not count:
            return None
        values = {name: column[:count] for name, column in values.items() if name != _SPACES}
        del edges[count + 1 :]
        ends = [edge - 1 for edge in edges[1:]] if self._is_crlf else edges[1:]
        texts, ids = values.pop(_TEXT, []), values.pop(_EVENT_ID, [])
        return EventRun(self._delta, edges[:-1], ends, edges[-1], texts, ids, values)

    def _middles(self, data: bytes) -> list[bytes]:
        """Return what would lie between each event's head and tail, if all of them fitted."""
        lines = data.split(b"\n")
        rows = [lines[row : -1 : self._height] for row in self._rows]
        spans = rows[0] if len(rows) == 1 else map(b"\n".join, zip(*rows, strict=False))
        return list(map(itemgetter(self._middle), spans))

    def _cells(self, middles: list[bytes]) -> list[list[bytes]]:
        """Return what fills each hole. An event that lacks a piece between two holes leaves the first hole empty."""
        columns: list[list[bytes]] = []
        for piece in reversed(self._between):
            parts = list(chain.from_iterable(map(bytes.rpartition, middles, repeat(piece))))
            middles = parts[::3]
            columns.append(parts[2::3])
        return [middles, *reversed(columns)]


def template_of(frame: bytes, last: LastRead, earlier: Json, reader: ReplyReader) -> Template | None:
    """Make a template of the event that `reader` read `last`, whose bytes are `frame`, if it can start a run.

    A value gets a hole if the reader lets it vary and it differs from that in an `earlier` event.
    """
    item, start = last.item, frame.rfind(last.item.data)
    ids = list(_ID_LINE.finditer(frame)) if item.id else []
    if start < 0 or len(ids) > 1 or not reader.starts_run(last):
        return None
    delta = last.facts[0] if last.facts and isinstance(last.facts[0], Delta) else None
    holes = _holes_in(_scalars(frame, start, last), delta, earlier, reader)
    # The text must be one of the event's own strings, which the reader passed on untouched.
    text_holes = [hole for hole in holes if hole[2] == _TEXT]
    if not holes or (delta and not (delta.text and len(text_holes) == 1)):
        return None
    holes += [(*line.span(1), _EVENT_ID, str) for line in ids]
    if padding := _PADDING.search(frame, start, start + len(item.data)):
        holes.append((*padding.span(1), _SPACES, str))
    return Template(frame, sorted(holes), delta, is_crlf=len(frame) > item.end - item.start)


def _holes_in(
    scalars: list[tuple[str, Json, tuple[int, int]]], delta: Delta | None, earlier: Json, reader: ReplyReader
) -> list[_Hole]:
    holes: list[_Hole] = []
    for pointer, value, span in scalars:
        if delta and value is delta.text:
            holes.append((*span, _TEXT, str))
        elif type(value) in _DECODERS and reader.may_vary(pointer) and lookup(earlier, pointer) != value:
            holes.append((*span, pointer, type(value)))
    return holes


def _scalars(frame: bytes, start: int, last: LastRead) -> list[tuple[str, Json, tuple[int, int]]]:
    """Return the pointer, value and span of each scalar in the JSON at `start`. None at all if a key is repeated."""
    tokens = list(_KEY_OR_SCALAR.finditer(frame, start, start + len(last.item.data)))
    if len(tokens) != len(_KEY_OR_SCALAR.findall(encode(last.value))):
        return []
    spans = (token.span() for token in tokens if not token[2])
    return [(pointer, value, span) for (pointer, value), span in zip(leaves(last.value), spans, strict=True)]


def _values(hole: _Hole, cells: list[bytes]) -> list[Json]:
    """Return the value in each cell, up to the first that does not fit the hole."""
    return _decoded(hole, cells) or [
        decoded[0] for decoded in takewhile(bool, (_decoded(hole, [cell]) for cell in cells))
    ]


def _decoded(hole: _Hole, cells: list[bytes]) -> list[Json]:
    """Return the value in each cell, or nothing. No JSON string holds a line end, so no value can span two cells."""
    _, _, name, kind = hole
    if name == _SPACES:
        return [] if b"".join(cells).strip(b" ") else cells
    joined = b",\n".join(cells)
    if b"\r" in joined or joined.count(b"\n") != len(cells) - 1:
        return []
    try:
        values = joined.decode().split(",\n") if name == _EVENT_ID else _DECODERS[kind].decode(b"[%b]" % joined)
    except (MsgspecError, ValueError):
        return []
    return values if len(values) == len(cells) else []
