"""Join the deltas of a stream into the texts that they spell, without knowing its dialect.

The recorder needs this to see a key that a model writes five characters at a time. It cannot wait for a dialect, and
it must work for servers that have none. So strings count as deltas of one text when they have the same key, in events
of the same type and index. A wrong guess only joins strings that spell nothing.

Nothing is parsed. A line is cut at its quotes, and its strings are sorted into keys, deltas and the rest. That gives a
`_Layout`. Most lines of a stream have the layout of the line before, and begin and end with the same bytes as it:

    data: {"id":"c1","choices":[{"index":0,"delta":{"content":"      oak      "}}]}
    the prefix                                                       middle   the suffix

So many lines are read at once: only their middles are cut, and the deltas of a text are one column of the result.
Where each delta lies in the body is worked out only if a secret is found in it.
"""

import re
from bisect import bisect_right
from collections.abc import Callable, Iterator
from functools import cached_property, lru_cache, partial
from itertools import accumulate, repeat
from typing import NamedTuple, TypeAlias

from ratatoskr.core.credentials import names
from ratatoskr.core.credentials.documents import Secrecy, secrecy_of

Span: TypeAlias = tuple[int, int]  # an offset in a body, and a size

_NEVER_A_DELTA = re.compile(r"(?:^|_)(?:id|type|role|model|object|fingerprint|tier|at|reason|version|obfuscation)$")
_PLAIN_DATA = re.compile(rb'data: ?+(?!\{\s*["\n]|\[[{"]|"|\[DONE\])([^\n]+)')
_NUMBER = re.compile(rb"\d+")
_MOST_TEXTS = 128  # at once, in one stream
_MOST_COLUMNS = 32  # that are joined, of one event
_MOST_WITH_ONE_KEY = 2
_LAYOUTS_KEPT = 8
_LINES_OF_A_SHORT_REPLY = 64
_MOST_LINES_AT_ONCE = 4096
_QUOTE_MARK = ord('"')  # bytes are searched for a number several times faster than for bytes
# These stand in for two escapes while lines are cut at their quotes. JSON cannot hold them.
_BACKSLASH, _QUOTE = b"\x01\x01", b"\x02\x02"


class _Deltas:
    """Some deltas of one text, from one batch of lines. `locate` works out where each starts in the body."""

    def __init__(self, values: list[bytes], batch_offset: int, locate: Callable[[], list[int]]) -> None:
        self.values, self.batch_offset, self._locate = values, batch_offset, locate

    @cached_property
    def _places(self) -> tuple[list[int], list[int]]:
        return list(accumulate(map(len, self.values), initial=0)), self._locate()

    def spans(self, start: int, end: int) -> Iterator[Span]:
        """Where a stretch of the joined values lies in the body."""
        in_text, in_body = self._places
        for number in range(max(bisect_right(in_text, start) - 1, 0), len(self.values)):
            if in_text[number] >= end:
                return
            low, high = max(start, in_text[number]), min(end, in_text[number + 1])
            if low < high:
                yield in_body[number] + low - in_text[number], high - low


class JoinedText:
    """The end of one text. `data` is as the server wrote it, with any escapes."""

    def __init__(self, *, is_escaped: bool) -> None:
        self.is_escaped = is_escaped
        self.is_json: bool | None = None  # as a tool call's arguments are
        self.data = bytearray()
        self._parts: list[_Deltas] = []
        self._starts: list[int] = []  # of each part, counted from the start of the whole text
        self._forgotten = 0

    @property
    def offset(self) -> int:
        """No byte of `data` lies before this offset in the body."""
        return self._parts[0].batch_offset

    def add(self, deltas: _Deltas) -> None:
        self._parts.append(deltas)
        self._starts.append(self._forgotten + len(self.data))
        self.data += b"".join(deltas.values).replace(_BACKSLASH, b"\\\\").replace(_QUOTE, b'\\"')
        if self.is_json is None:
            self.is_json = self.data.startswith(b"{")

    def put_before(self, earlier: bytes) -> None:
        """Take `earlier` as what came before this text, in another stream."""
        self.data[:0] = earlier
        self._forgotten -= len(earlier)

    def spans(self, start: int, end: int) -> list[Span]:
        """Where `data[start:end]` lies in the body."""
        start, end = max(start + self._forgotten, 0), end + self._forgotten
        numbers = range(bisect_right(self._starts, start) - 1, bisect_right(self._starts, end - 1))
        return [span for n in numbers for span in self._parts[n].spans(start - self._starts[n], end - self._starts[n])]

    def keep_last(self, size: int) -> None:
        if (excess := len(self.data) - size) > 0:
            del self.data[:excess]
            self._forgotten += excess
            first = max(bisect_right(self._starts, self._forgotten) - 1, 0)
            del self._parts[:first], self._starts[:first]


class Batch:
    """Whole lines of a body, and what `DeltaJoiner.read` found in them."""

    def __init__(self, data: bytes, offset: int) -> None:
        self.data, self.offset = data.replace(b"\r", b"\n"), offset
        self.grown: dict[JoinedText, None] = {}
        self.begun: list[JoinedText] = []  # those of them that are new
        self.structured: list[Span] = []  # lines whose keys may show a credential, or that were not joined in full
        self.sample = b""  # every string and line of the batch, without the prefixes and suffixes that repeat

    def forget_texts(self) -> None:
        """The texts refer to the batch, and such a cycle would keep its bytes until a collection."""
        self.grown, self.begun = {}, []

    @cached_property
    def blanked(self) -> bytes:
        return _blanked(self.data)

    @cached_property
    def _after_quotes(self) -> list[int]:
        return [self.offset + quote.end() for quote in re.finditer(b'"', self.blanked)]

    def after_quotes(self, numbers: range) -> list[int]:
        """The offset in the body that follows each of these quotes."""
        return self._after_quotes[numbers.start : numbers.stop : numbers.step]

    def lines_with(self, quotes: range) -> Iterator[Span]:
        for offset in self.after_quotes(quotes):
            start = self.blanked.rfind(b"\n", 0, offset - self.offset) + 1
            end = self.blanked.find(b"\n", start)
            yield self.offset + start, (len(self.blanked) if end < 0 else end) - start


class _Column(NamedTuple):
    """The place of a delta in a line. Deltas with the same `identity` make one text."""

    name: str
    place: int
    identity: tuple[object, ...]


class _Layout:
    """What lines of one kind have in common, as one of them shows it. `earlier` lines show what else may vary."""

    def __init__(self, line: bytes, earlier: list["_Layout"]) -> None:
        # Strings are at odd places, and what lies between them is at even ones.
        self._cells = cells = _blanked(line).split(b'"')
        self.width = len(cells) - 1  # in quotes
        self.columns: list[_Column] = []
        self.is_structured = False
        self._fixed: dict[int, bytes] = {}  # the cells that make a line one of this kind
        self._sort_strings()
        self._varying = {column.place for column in self.columns}
        for other in earlier:
            if (other.width, other._fixed) == (self.width, self._fixed):
                self._varying |= other._varying | {at for at, cell in enumerate(cells) if cell != other._cells[at]}
        self.first, last = min(self._varying, default=self.width), max(self._varying, default=self.width)
        self._prefix = line[: sum(map(len, cells[: self.first])) + self.first]
        self._suffix = line[sum(map(len, cells[: last + 1])) + last :]
        self.own_cells = [*cells[self.first : last + 1], b"\n"]
        self._checked = [(at - self.first, cell) for at, cell in self._fixed.items() if self.first <= at <= last]
        self._checked.append((len(self.own_cells) - 1, b"\n"))

    def _sort_strings(self) -> None:
        cells, key = self._cells, b""
        kind: list[bytes] = []
        deltas: list[tuple[str, int]] = []
        for place in range(1, len(cells), 2):
            after = cells[place + 1] if place < self.width else b""  # a line may be cut short inside a string
            if after.lstrip().startswith(b":"):
                key = self._fixed[place] = cells[place]
                self.is_structured |= _may_hold_credentials(key)
                if key.endswith((b"index", b"Index")):
                    self._fixed[place + 1] = after
                    kind += _NUMBER.findall(after)[:1] or [b""]
                continue
            if not _is_never_a_delta(key):
                deltas.append((_name(key), place))
            if _names_the_event(key, place):
                self._fixed[place] = cells[place]
                kind.append(cells[place])
        seen: dict[str, int] = {}
        for number, (name, place) in enumerate(deltas):
            seen[name] = seen.get(name, 0) + 1
            if number >= _MOST_COLUMNS or seen[name] > _MOST_WITH_ONE_KEY:
                self.is_structured = True
            else:
                self.columns.append(_Column(name, place, (name, seen[name], *kind)))

    def cut(self, lines: list[bytes]) -> tuple[bytes, list[bytes]] | None:
        """If all these lines have this layout, return their middles, and the cells of one middle after another."""
        prefix, suffix, count, step = self._prefix, self._suffix, len(lines), len(self.own_cells)
        if not (lines[-1].startswith(prefix) and lines[-1].endswith(suffix)):
            return None
        middles = b"\n".join(
            [*map(bytes.removesuffix, map(bytes.removeprefix, lines, repeat(prefix)), repeat(suffix)), b""]
        )
        if sum(map(len, lines)) != len(middles) + count * (len(prefix) + len(suffix) - 1):
            return None
        blanked = _blanked(middles)
        cells = blanked.replace(b"\n", b'"\n"').split(b'"')
        cells.pop()
        if len(cells) != count * step or blanked.find(b"\\\n") >= 0:
            return None
        for place, cell in self._checked:
            if cells[place::step].count(cell) != count:
                return None
        return middles, cells


Layouts: TypeAlias = list[_Layout]  # the one that fitted last is first


class DeltaJoiner:
    """Joins the deltas of one stream. `texts` holds those that grew most recently.

    Learning the layouts takes longer than reading a short reply, so the streams of a run may start with `shared` ones.
    A long stream goes on to learn its own, which are quicker because its id does not vary in them.
    """

    def __init__(self, shared: Layouts | None = None) -> None:
        self.texts: dict[tuple[object, ...], JoinedText] = {}
        self._layouts = [] if shared is None else shared
        self._lines_left_to_share = 0 if shared is None else _LINES_OF_A_SHORT_REPLY
        self._stride = 1  # how many lines to try at once; it grows while they fit

    def read(self, data: bytes, offset: int) -> Batch:
        """Add the deltas in some lines, which start at `offset` in the body."""
        batch, at, quote = Batch(data, offset), 0, 0
        lines = list(filter(None, batch.data.split(b"\n")))
        quoted = [line for line in lines if _QUOTE_MARK in line]
        sample = [line for line in lines if _QUOTE_MARK not in line] if len(quoted) < len(lines) else []
        while some := quoted[at : at + self._stride]:
            if len(some) == 1:
                cells = self._cells_of(some[0])
            elif found := self._layouts[0].cut(some):
                sample.append(found[0])
                cells = found[1]
            else:
                self._stride = max(len(some) // 4, 1)
                continue
            sample.append(some[0])
            layout = self._layouts[0]
            if layout.width:  # else every quote in these lines is escaped, so they hold no string
                self._take(batch, layout, cells, range(quote, quote + layout.width * len(some), layout.width))
            at, quote = at + len(some), quote + layout.width * len(some)
            self._stride = min(self._stride * 4, _MOST_LINES_AT_ONCE)
            if 0 < self._lines_left_to_share <= len(some):
                self._layouts, self._stride = [], 1
            self._lines_left_to_share -= len(some)
        batch.sample = b"\n".join([*sample, b""])
        if _PLAIN_DATA.search(batch.sample) and (plain := list(_PLAIN_DATA.finditer(batch.blanked))):
            starts = [offset + match.start(1) for match in plain]
            self._add(batch, (), _Deltas([match[1] for match in plain], offset, starts.copy), is_escaped=False)
        return batch

    def _cells_of(self, line: bytes) -> list[bytes]:
        """Cut one line, and put its layout first."""
        for index, layout in enumerate(self._layouts):
            if found := layout.cut([line]):
                if index:
                    self._layouts.insert(0, self._layouts.pop(index))
                return found[1]
        self._layouts[:] = [_Layout(line, self._layouts), *self._layouts[: _LAYOUTS_KEPT - 1]]
        return self._layouts[0].own_cells

    def _take(self, batch: Batch, layout: _Layout, cells: list[bytes], first_quotes: range) -> None:
        """Add the deltas of lines of one layout. `first_quotes` numbers the first quote of each within the batch."""
        is_structured = layout.is_structured
        for name, place, identity in layout.columns:
            values = cells[place - layout.first :: len(layout.own_cells)]
            if any(values):
                opening_quotes = range(first_quotes.start + place - 1, first_quotes.stop, layout.width)
                deltas = _Deltas(values, batch.offset, partial(batch.after_quotes, opening_quotes))
                self._add(batch, identity, deltas, is_escaped=True)
                is_structured = is_structured or _names_a_credential(name, values)
        if is_structured:
            batch.structured += batch.lines_with(first_quotes)

    def _add(self, batch: Batch, identity: tuple[object, ...], deltas: _Deltas, *, is_escaped: bool) -> None:
        if (text := self.texts.pop(identity, None)) is None:
            batch.begun.append(text := JoinedText(is_escaped=is_escaped))
        self.texts[identity] = text
        text.add(deltas)
        batch.grown[text] = None
        if len(self.texts) > _MOST_TEXTS:
            del self.texts[next(iter(self.texts))]


def _blanked(data: bytes) -> bytes:
    return data.replace(b"\\\\", _BACKSLASH).replace(b'\\"', _QUOTE)


@lru_cache(4096)
def _name(key: bytes) -> str:
    return names.snake_case(key.decode("latin-1"))


@lru_cache(4096)
def _is_never_a_delta(key: bytes) -> bool:
    return bool(_NEVER_A_DELTA.search(_name(key)))


def _names_the_event(key: bytes, place: int) -> bool:
    """Whether a string tells which text an event adds to: it is the event's leading type, or the id of a call."""
    return (key == b"type" and place == 3) or key == b"toolCallId"


@lru_cache(4096)
def _may_hold_credentials(key: bytes) -> bool:
    return key == b"value" or secrecy_of(_name(key)) is not Secrecy.NONE


def _names_a_credential(name: str, values: list[bytes]) -> bool:
    if not names.is_secret_name(name):
        return False
    return any(names.is_secret_field(name, value.decode("latin-1")) for value in values)
