"""Read a run of like deltas in bulk, in any dialect.

Nearly all of a long reply is events that repeat the one before, byte for byte, but for their text and a counter or a
time. So one delta is read in the usual way, and its bytes become a template with a hole at each of those values.
An event that fills every hole with one JSON value of the same type is the same JSON but for them, and need not be read.
"""

import re
from collections.abc import Callable
from contextlib import suppress
from itertools import repeat, takewhile

from msgspec import MsgspecError
from msgspec.json import Decoder, encode

from ratatoskr.dialects.base import DeltaRun, ReplyReader
from ratatoskr.dialects.facts import Delta, Fact
from ratatoskr.dialects.pointers import leaves
from ratatoskr.jsontext import Json
from ratatoskr.wire.items import EVENT, Item

_KEY_OR_SCALAR = re.compile(rb'("[^"\\]*(?:\\.[^"\\]*)*"|[-\w.+]+)(\s*:)?')
_DECODERS: dict[type, Callable[[bytes], Json]] = {kind: Decoder(kind).decode for kind in (str, int, float)}
_LARGEST_DELTA = 4096
_WINDOW = 256  # events tried at once, which bounds the work that a mismatch wastes
# Making a template costs as much as reading a few events. Runs earn the credit for it, and so, slowly, do other events.
_COST, _EARNED_IN_A_RUN, _MOST_CREDIT = 32, 8, 256


class RunReader:
    """Reads a reply through `reader`: `run` where it gives one, and otherwise `read`."""

    def __init__(self, reader: ReplyReader) -> None:
        self.reader = reader
        self._template: _Template | None = None
        self._credit = 2 * _COST

    def read(self, item: Item) -> list[Fact]:
        reader = self.reader
        facts = reader.read(item)
        self._template = None
        self._credit += 1
        if self._credit > 0 and facts and isinstance(delta := facts[0], Delta) and reader.starts_run(facts):
            self._credit = min(self._credit, _MOST_CREDIT) - _COST
            self._template = _template_of(item, delta, reader)
        return facts

    def run(self, items: list[Item], start: int) -> DeltaRun | None:
        """Take the events from `start` on that are like the delta last read, if there are any."""
        if self._template is None or self.reader.latest is None:
            return None
        run = self._template.fill(items[start : start + _WINDOW])
        if not run.texts or not self.reader.take_run(run):
            return None
        self._credit += _EARNED_IN_A_RUN * len(run.texts)
        return run


class _Template:
    """`pieces` are the bytes around the holes. `holes` has each one's pointer and type, and `text` is one pointer."""

    def __init__(
        self, delta: Delta, name: str, pieces: list[bytes], holes: dict[str, type], text: str, is_padded: bool
    ) -> None:
        self._delta, self._name, self._holes, self._text, self._is_padded = delta, name, holes, text, is_padded
        self._head, *self._between, self._tail = pieces

    def fill(self, items: list[Item]) -> DeltaRun:
        """The longest run that `items` begin with."""
        name = self._name
        datas = [item.data if item.name == name and item.kind == EVENT else b"" for item in items]
        rests = self._middles(list(map(_unpadded, datas)) if self._is_padded else datas)
        columns = []
        for piece in self._between:  # where it is missing, the rest is empty, which is no JSON value
            parts = list(map(bytes.partition, rests, repeat(piece)))
            columns.append([part[0] for part in parts])
            rests = [part[2] for part in parts]
        values = dict(zip(self._holes, map(_decoded, [*columns, rests], self._holes.values()), strict=True))
        texts = values.pop(self._text)
        count = min([len(texts) if all(texts) else texts.index(""), *map(len, values.values())])
        return DeltaRun(self._delta, texts[:count], {pointer: column[:count] for pointer, column in values.items()})

    def _middles(self, datas: list[bytes]) -> list[bytes]:
        """What lies between the head and the tail, for as long as each has both. If all do, one split finds it."""
        head, tail = self._head, self._tail
        middles = b"\0".join([tail, *datas, head]).split(tail + b"\0" + head)
        if len(middles) == len(datas) + 2 and 0 not in b"".join(middles):
            return middles[1:-1]
        alike = takewhile(lambda data: data.startswith(head) and data.endswith(tail), datas)
        return [data[len(head) : len(data) - len(tail)] for data in alike]


def _template_of(item: Item, delta: Delta, reader: ReplyReader) -> _Template | None:
    """None unless the delta's text is one of the event's own strings, passed on untouched."""
    if len(item.data) > _LARGEST_DELTA or not delta.text:
        return None
    data = _unpadded(item.data) if reader.is_padded else item.data
    values, tokens = list(leaves(reader.latest)), list(_KEY_OR_SCALAR.finditer(data))
    texts = [pointer for pointer, value in values if value is delta.text]
    has_repeated_key = len(tokens) != len(_KEY_OR_SCALAR.findall(encode(reader.latest)))
    if len(texts) != 1 or has_repeated_key:
        return None
    spans = [token.span() for token in tokens if not token[2]]
    pieces, holes, at = [], {}, 0
    for (pointer, value), (start, end) in zip(values, spans, strict=True):
        if pointer == texts[0] or (type(value) in _DECODERS and reader.may_vary(pointer)):
            pieces.append(data[at:start])
            holes[pointer], at = type(value), end
    return _Template(delta, item.name, [*pieces, data[at:]], holes, texts[0], reader.is_padded)


def _decoded(column: list[bytes], kind: type) -> list[Json]:
    """The values up to the first that is not one JSON value of this kind."""
    values: list[Json] = []
    with suppress(MsgspecError, ValueError):
        values.extend(map(_DECODERS[kind], column))
    return values


def _unpadded(data: bytes) -> bytes:
    return data[:-1].rstrip(b" ") + data[-1:]
