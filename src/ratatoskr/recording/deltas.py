"""Join the deltas of a stream into the texts that they spell, without knowing its dialect.

The recorder needs this to see a key that a model writes five characters at a time. It cannot wait for a dialect, and
it must work for servers that have none. So strings count as deltas of one text when they have the same key, in events
of the same type and index. A wrong guess only joins strings that spell nothing.

Nothing is parsed. Lines are cut at their quotes, and neighbouring lines with as many quotes form a table, in which the
deltas of a text are one column. Where each delta lies in the body is worked out only if a secret is found in it.
"""

import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterator
from functools import cached_property, lru_cache, partial
from itertools import accumulate, groupby
from operator import methodcaller
from typing import TypeAlias

from ratatoskr.core.credentials import names
from ratatoskr.core.credentials.documents import Secrecy, secrecy_of

Span: TypeAlias = tuple[int, int]  # an offset in a body, and a size

_NEVER_A_DELTA = re.compile(r"(?:^|_)(?:id|type|role|model|object|fingerprint|tier|at|reason|version|obfuscation)$")
_PLAIN_DATA = re.compile(rb'data: ?+(?!\{\s*["\n]|\[[{"]|"|\[DONE\])([^\n]+)')
_NUMBER = re.compile(rb"\d+")
_MOST_TEXTS = 128  # at once, in one stream
_MOST_COLUMNS = 32  # that are joined, of one event
_MOST_WITH_ONE_KEY = 2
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

    def spans(self, start: int, end: int) -> list[Span]:
        """Where `data[start:end]` lies in the body."""
        start, end = start + self._forgotten, end + self._forgotten
        numbers = range(bisect_right(self._starts, start) - 1, bisect_right(self._starts, end - 1))
        return [span for n in numbers for span in self._parts[n].spans(start - self._starts[n], end - self._starts[n])]

    def keep_last(self, size: int) -> None:
        if (excess := len(self.data) - size) > 0:
            del self.data[:excess]
            self._forgotten += excess
            first = bisect_right(self._starts, self._forgotten) - 1
            del self._parts[:first], self._starts[:first]


class Batch:
    """Whole lines of a body, and what `DeltaJoiner.read` found in them."""

    def __init__(self, data: bytes, offset: int) -> None:
        self.offset = offset
        self.grown: dict[JoinedText, None] = {}
        self.structured: list[Span] = []  # lines whose keys may show a credential, or that were not joined in full
        self.blanked = data.replace(b"\r", b"\n")
        if b"\\" in data:
            self.blanked = self.blanked.replace(b"\\\\", _BACKSLASH).replace(b'\\"', _QUOTE)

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


class DeltaJoiner:
    """Joins the deltas of one stream. `texts` holds those that grew most recently."""

    def __init__(self) -> None:
        self.texts: dict[tuple[object, ...], JoinedText] = {}

    def read(self, data: bytes, offset: int) -> Batch:
        """Add the deltas in some lines, which start at `offset` in the body."""
        batch, quote = Batch(data, offset), 0
        lines = [line for line in batch.blanked.split(b"\n") if b'"' in line]
        for width, alike in groupby(lines, methodcaller("count", b'"')):
            rows = list(alike)
            if not self._read_table(batch, rows, width, quote):
                for number, row in enumerate(rows):
                    self._read_table(batch, [row], width, quote + number * width)
            quote += width * len(rows)
        if plain := list(_PLAIN_DATA.finditer(batch.blanked)):
            starts = [offset + match.start(1) for match in plain]
            self._add(batch, (), _Deltas([match[1] for match in plain], offset, starts.copy), is_escaped=False)
        return batch

    def _read_table(self, batch: Batch, rows: list[bytes], width: int, first_quote: int) -> bool:
        """Read lines that each have `width` quotes. Returns False, and reads none, unless they are of one kind."""
        if width % 2 and len(rows) > 1:
            return False
        cells = b"\n".join(rows).split(b'"')  # strings are at odd places, and what lies between them at even ones
        step = width + width % 2  # the last string of a line that was cut short has no closing quote
        kind: list[object] = []
        columns: list[tuple[str, int]] = []
        key, is_structured = b"", False
        for place in range(1, step, 2):
            after = cells[place + 1] if place < width else b""
            if not after.lstrip().startswith(b":"):
                if not _is_never_a_delta(key):
                    columns.append((_name(key), place))
                telling = cells[place::step] if _names_the_event(key, place) else []
            else:
                key, keys = cells[place], cells[place::step]
                if keys.count(key) < len(keys):
                    return False
                is_structured |= _may_hold_credentials(key)
                telling = cells[place + 1 :: step] if key.endswith((b"index", b"Index")) else []
                telling = [b"".join(_NUMBER.findall(cell)[:1]) for cell in set(telling)]
            if len(set(telling)) > 1:
                return False
            kind += telling[:1]
        last_quote = first_quote + width * len(rows)
        seen: Counter[str] = Counter()
        for number, (name, place) in enumerate(columns):
            seen[name] += 1
            values = cells[place::step]
            if number >= _MOST_COLUMNS or seen[name] > _MOST_WITH_ONE_KEY:
                is_structured = True
            elif any(values):
                locate = partial(batch.after_quotes, range(first_quote + place - 1, last_quote, width))
                self._add(batch, (name, seen[name], *kind), _Deltas(values, batch.offset, locate), is_escaped=True)
                is_structured = is_structured or _names_a_credential(name, values)
        if is_structured:
            batch.structured += batch.lines_with(range(first_quote, last_quote, width))
        return True

    def _add(self, batch: Batch, identity: tuple[object, ...], deltas: _Deltas, *, is_escaped: bool) -> None:
        text = self.texts.pop(identity) if identity in self.texts else JoinedText(is_escaped=is_escaped)
        self.texts[identity] = text
        text.add(deltas)
        batch.grown[text] = None
        if len(self.texts) > _MOST_TEXTS:
            del self.texts[next(iter(self.texts))]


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
