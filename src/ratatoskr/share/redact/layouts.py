"""Read a stream's events as columns. Most differ only in their values, and one regular expression reads them all."""

import re
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import chain, repeat
from operator import methodcaller

from msgspec import Struct

from ratatoskr.core import jsontext
from ratatoskr.core.credentials.documents import may_show_a_credential
from ratatoskr.core.credentials.found import JSON_ESCAPE, decoded
from ratatoskr.share.redact.draft import Extract
from ratatoskr.share.redact.fields import Field, fields
from ratatoskr.share.redact.spelling import Bytes, Spelled, unescaped

_TELLS_APART = re.compile(r"(?:^|_)(?:index|type)$|^(?:item_id|tool_?[cC]all_?[iI]d|message_?[iI]d)$")
_ID_LINE = rb"(?:id: ?([!-~]*+)\r?\n)"
_EVENT = re.compile(rb"[\r\n]*+(?:%b?(?:event: ?([\w./-]*+)\r?\n)?%b?data: ?)?(\{.*\})[\r\n]*" % (_ID_LINE, _ID_LINE))
_STRING, _NUMBER = f'"({jsontext.STRING_CONTENT})"'.encode(), rb"(-?\d[\d.eE+-]*+|true|false|null)"
_VALUE = re.compile(rb"%b(\s*:)?|%b" % (_STRING, _NUMBER))
_ID = Field("bare", (), Bytes(b"", bytearray(), 0, 0), 0, in_payload=False, in_list=False)
_SIGHTINGS = 8  # before a layout is worth compiling
_LONGEST_EVENT, _MOST_VALUES, _MOST_LAYOUTS, _MOST_SIGHTED = 16 * 1024, 100, 256, 4096


class Layout(Struct, eq=False):
    """`pattern` has a group for each of `fields`. `fixed` is the rest that is text: the event's name and keys."""

    pattern: re.Pattern[bytes]
    name: str
    fields: list[Field]
    fixed: str
    has_structures: bool


class Cell(Struct, gc=False):
    """One value in an event that a layout matched."""

    text: str
    match: re.Match[bytes]
    group: int
    extract: Extract

    def put(self, at: int, new: str) -> None:
        unescaped(self.extract.text(*self.match.span(self.group))).put(at, new)


class Column(Struct):
    """The values at one place in events of one `kind`, and the events' positions."""

    kind: tuple[str, ...]
    field: Field
    positions: Sequence[int]
    values: Sequence[Spelled]


class Constant:
    """A value that is the same in all of these events."""

    def __init__(self, text: str, matches: Sequence[re.Match[bytes]], group: int, extract: Extract) -> None:
        self.text = text
        self._matches, self._group, self._extract = matches, group, extract

    def put(self, at: int, new: str) -> None:
        for match in self._matches:
            Cell(self.text, match, self._group, self._extract).put(at, new)


class Layouts:
    """The layouts of one recording, learnt as its events come."""

    def __init__(self) -> None:
        self._recent: deque[Layout] = deque(maxlen=4)  # to be tried first
        self._known: dict[bytes, Layout | None] = {}
        self._sightings: Counter[bytes] = Counter()

    def match(self, body: bytes, spans: Iterable[tuple[int, int, int]]) -> dict[Layout, dict[int, re.Match[bytes]]]:
        """The events that have a layout, by it and by position. `spans` gives each one's position, start and end."""
        matched: defaultdict[Layout, dict[int, re.Match[bytes]]] = defaultdict(dict)
        recent = self._recent
        for position, start, end in spans:
            for layout in recent:
                if match := layout.pattern.fullmatch(body, start, end):
                    break
            else:
                if not (new := self._of(body[start:end])) or not (match := new.pattern.fullmatch(body, start, end)):
                    continue
                recent.appendleft(layout := new)
            matched[layout][position] = match
            if layout is not recent[0]:
                recent.remove(layout)
                recent.appendleft(layout)
        return matched

    def _of(self, event: bytes) -> Layout | None:
        """The layout of an event that is one JSON object on one line, if such events are common."""
        if len(event) > _LONGEST_EVENT or not (parts := _EVENT.fullmatch(event)):
            return None
        # NUL cannot be in JSON, so it marks a value, and what it is followed by says which kind.
        skeleton = _VALUE.sub(lambda value: value[0] if value[2] else b"\0n" if value[3] else b"\0s", parts[4])
        skeleton = re.sub(rb"(?m)^(id: ?).*?(?=\r?\n)", b"\\1\0i", event[: parts.start(4)].lstrip()) + skeleton
        if skeleton not in self._known and len(self._known) < _MOST_LAYOUTS:
            if len(self._sightings) > _MOST_SIGHTED:
                self._sightings.clear()
            self._sightings[skeleton] += 1
            if self._sightings[skeleton] >= _SIGHTINGS:
                self._known[skeleton] = _layout(skeleton, parts)
        return self._known.get(skeleton)


def kind_of(name: str, values: Sequence[Field]) -> tuple[str, ...]:
    """What tells events of one kind from the rest: their name, and their types and indexes."""
    return name, *(field.spelled.text for field in values if _tells_apart(field.name))


def columns_of(
    layout: Layout, rows: dict[int, re.Match[bytes]], extract: Extract, deltas: set[str]
) -> Iterator[Column]:
    """`rows` are by position. A value that never changes, and is none of the `deltas`, gives a column of one value."""
    telling = [group for group, field in enumerate(layout.fields, 1) if _tells_apart(field.name)]
    for alike in _by_kind(rows, telling):
        positions, matches = list(alike), list(alike.values())
        kind = (layout.name, *(_text(matches[0][group]) for group in telling))
        table = list(chain.from_iterable(map(re.Match.groups, matches)))
        for group, field in enumerate(layout.fields, 1):
            raw = table[group - 1 :: len(layout.fields)]
            if len(raw) >= _SIGHTINGS and raw.count(raw[0]) == len(raw) and _text(raw[0]) not in deltas:
                yield Column(kind, field, (), [Constant(_text(raw[0]), matches, group, extract)])
            else:
                texts = map({each: _text(each) for each in set(raw)}.__getitem__, raw)
                yield Column(kind, field, positions, list(map(Cell, texts, matches, repeat(group), repeat(extract))))


def _by_kind(rows: dict[int, re.Match[bytes]], telling: list[int]) -> Iterable[dict[int, re.Match[bytes]]]:
    keys = list(map(methodcaller("group", *telling), rows.values())) if telling else []
    if len(set(keys)) < 2:
        return [rows]
    kinds: defaultdict[object, dict[int, re.Match[bytes]]] = defaultdict(dict)
    for key, (position, match) in zip(keys, rows.items(), strict=True):
        kinds[key][position] = match
    return kinds.values()


@lru_cache(4096)
def _tells_apart(name: str) -> bool:
    return bool(_TELLS_APART.search(name))


def _text(raw: bytes) -> str:
    text = raw.decode("utf-8", "surrogateescape")
    return decoded(text, JSON_ESCAPE) if "\\" in text else text


def _layout(skeleton: bytes, parts: re.Match[bytes]) -> Layout | None:
    data = parts[4]
    found = list(fields(Bytes(data, bytearray(), 0, len(data))))
    keys = [field.spelled.text for field in found if field.kind == "key"]
    values = [_ID] * skeleton.count(b"\0i") + [field for field in found if field.kind != "key"]
    is_plain = jsontext.loads_or(data) is not None and all(
        re.fullmatch(r"[\w./:+-]{1,128}", key, re.ASCII) for key in keys
    )
    if not is_plain or not 0 < len(values) == skeleton.count(b"\0") <= _MOST_VALUES:
        return None
    pattern = re.escape(skeleton).replace(b"\0s", _STRING).replace(b"\0n", _NUMBER).replace(b"\0i", rb"([!-~]*+)")
    name = (parts[2] or b"").decode()
    has_structures = any(may_show_a_credential(field.path, in_list=field.in_list) for field in values)
    return Layout(re.compile(rb"[\r\n]*+%b[\r\n]*" % pattern), name, values, "\n".join([name, *keys]), has_structures)
