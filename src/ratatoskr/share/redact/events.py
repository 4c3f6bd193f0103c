"""Scrub a window of one turn's events, reading the deltas of each message as the one text that they make.

Most events of a long reply differ only in their values. For speed, such events share a `Layout`: one regular expression
that reads them all, as columns of values. Any other event, however malformed, is read on its own.
"""

import re
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import chain, pairwise, repeat
from operator import methodcaller

from msgspec import Struct

from ratatoskr.core import jsontext
from ratatoskr.core.credentials.documents import may_show_a_credential
from ratatoskr.core.credentials.found import JSON_ESCAPE, decoded
from ratatoskr.share.redact.draft import BodySlice
from ratatoskr.share.redact.scrubbing import Scrubber
from ratatoskr.share.redact.views import (
    Copies,
    EditableText,
    Field,
    Joined,
    Repeats,
    Utf8Text,
    fields,
    has_json,
    unescaped,
)
from ratatoskr.timeline.timeline import Kind, Timeline

_TELLS_APART = re.compile(r"(?:^|_)(?:index|type)$|^(?:item_id|tool_?[cC]all_?[iI]d|message_?[iI]d)$")
_ID_LINE = rb"(?:id: ?([!-~]*+)\r?\n)"
_EVENT = re.compile(rb"[\r\n]*+(?:%b?(?:event: ?([\w./-]*+)\r?\n)?%b?data: ?)?(\{.*\})[\r\n]*" % (_ID_LINE, _ID_LINE))
_STRING, _NUMBER = f'"({jsontext.STRING_CONTENT})"'.encode(), rb"(-?\d[\d.eE+-]*+|true|false|null)"
_VALUE = re.compile(rb"%b(\s*:)?|%b" % (_STRING, _NUMBER))
_ID = Field("bare", (), Utf8Text(b"", bytearray(), 0, 0), 0, in_payload=False, in_list=False)
_SIGHTINGS = 8  # before a layout is worth compiling
_LONGEST_EVENT, _MOST_VALUES, _MOST_LAYOUTS, _MOST_SIGHTED = 16 * 1024, 100, 256, 4096

_SSE_FIELD = re.compile(rb"(?<![^\r\n])(data|event|id|retry): ?([^\r\n]*)")
_EVENT_ID = re.compile(rb"\nid: ?([^\r\n]+)")
_SSE_BLOCKS = (Kind.EVENT, Kind.FIELDS, Kind.UNTERMINATED)
_TELLING_LENGTH = 8  # shorter deltas can begin alike by chance
_RARELY_A_DELTA = ("role", "type", "id", "name")  # though a delta may happen to equal one

Deltas = list[tuple[int, str]]  # of one text, each with the position of its event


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
    body_slice: BodySlice

    def put(self, at: int, new: str) -> None:
        unescaped(self.body_slice.text(*self.match.span(self.group))).put(at, new)


class Column(Struct):
    """The values at one place in events of one `kind`, and the events' positions."""

    kind: tuple[str, ...]
    field: Field
    positions: Sequence[int]
    values: Sequence[EditableText]


class Constant:
    """A value that is the same in all of these events."""

    def __init__(self, text: str, matches: Sequence[re.Match[bytes]], group: int, body_slice: BodySlice) -> None:
        self.text = text
        self._matches, self._group, self._body_slice = matches, group, body_slice

    def put(self, at: int, new: str) -> None:
        for match in self._matches:
            Cell(self.text, match, self._group, self._body_slice).put(at, new)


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
    return name, *(field.view.text for field in values if _tells_apart(field.name))


def columns_of(
    layout: Layout, rows: dict[int, re.Match[bytes]], body_slice: BodySlice, deltas: set[str]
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
                yield Column(kind, field, (), [Constant(_text(raw[0]), matches, group, body_slice)])
            else:
                texts = map({value: _text(value) for value in set(raw)}.__getitem__, raw)
                yield Column(kind, field, positions, list(map(Cell, texts, matches, repeat(group), repeat(body_slice))))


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
    found = list(fields(Utf8Text(data, bytearray(), 0, len(data))))
    keys = [field.view.text for field in found if field.kind == "key"]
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


class EventWindow:
    """Some of a turn's items, and the `texts` that the dialect assembled from them."""

    def __init__(self, scrubber: Scrubber, layouts: Layouts, texts: list[Deltas]) -> None:
        self._scrubber = scrubber
        self._layouts = layouts
        self._texts = texts
        self._columns: list[Column] = []  # of the events that a layout matched
        self._others: dict[int, tuple[str, EditableText, list[Field] | None]] = {}  # each one's name, data and fields
        self._by_id: dict[tuple[str, str], Repeats] = {}
        self._claimed: set[int] = set()  # the ids of the strings that are deltas of an assembled text

    def scrub(self, timeline: Timeline, slices: dict[BodySlice, list[int]]) -> None:
        """`slices` has the bytes of each stream, with the positions of the items in them."""
        ids = [event_id for body_slice in slices for event_id in _EVENT_ID.findall(b"\n" + body_slice.original)]
        for body_slice, positions in slices.items():
            self._read(timeline, body_slice, positions, has_repeats=len(set(ids)) < len(ids))
        scrubber, columns = self._scrubber, [*self._columns, *self._other_columns()]
        strings = [column for column in columns if column.field.kind == "string" and column.positions]
        assembled = self._assembled(strings)
        # Later writes win, so the surest reading of the bytes goes last.
        for parts in self._at_the_same_place(strings):
            if not self._claimed.issuperset(map(id, parts)) and len({part.text for part in parts}) > 1:
                scrubber.text(text := _as_one_text(parts), prose=False)
                scrubber.ending(text)
            elif not self._claimed.issuperset(map(id, parts)):
                scrubber.ending(parts[-1])
        for column in self._columns:
            self._scrub_column(column)
        for _, data, found in self._others.values():
            if found is None:
                scrubber.text(data)
            else:
                scrubber.json(data, (field for field in found if id(field.view) not in self._claimed))
        for parts in filter(None, assembled):
            scrubber.text(text := _as_one_text(parts, varied=scrubber.prose), depth=1)
            scrubber.ending(text)

    def _read(self, timeline: Timeline, body_slice: BodySlice, positions: Sequence[int], *, has_repeats: bool) -> None:
        starts, ends = ([column[position] for position in positions] for column in (timeline.starts, timeline.ends))
        spans = list(zip(positions, *body_slice.indexes(starts, ends), strict=True))
        matched = (
            {} if has_repeats or self._has_wide_pattern(body_slice) else self._layouts.match(body_slice.original, spans)
        )
        deltas, read = {delta for text in self._texts for _, delta in text}, set[int]()
        for layout, rows in matched.items():
            if not self._scrubber.holds_a_secret(layout.fixed):
                self._columns += columns_of(layout, rows, body_slice, deltas)
                read.update(rows)
                for match in rows.values() if layout.has_structures else ():
                    self._scrubber.structures(body_slice.text(*match.span()))
        for position, start, end in spans if len(read) < len(spans) else ():
            if position not in read:
                is_block = body_slice.stream.framing == "sse" and timeline.kinds[position] in _SSE_BLOCKS
                self._read_other(position, body_slice, start, end, is_block)

    def _has_wide_pattern(self, body_slice: BodySlice) -> bool:
        """Whether a --pattern takes in JSON's own marks here, and so cannot be tried on values alone."""
        patterns = self._scrubber.secrets.patterns
        text = body_slice.original.decode("utf-8", "replace") if patterns else ""
        return any(match[0].count('"') > 1 for pattern in patterns for match in pattern.finditer(text))

    def _read_other(self, position: int, body_slice: BodySlice, start: int, end: int, is_block: bool) -> None:
        """Any item, however malformed. The lines around an event's data are scrubbed here."""
        lines: list[EditableText] = [] if is_block else [body_slice.text(start, end)]
        others: dict[bytes, str] = {}
        for match in _SSE_FIELD.finditer(body_slice.original[start:end]) if is_block else ():
            value = body_slice.text(start + match.start(2), start + match.end(2))
            if match[1] == b"data":
                lines.append(value)
            else:
                others[match[1]] = value.text
                self._scrubber.text(value, prose=False)
        data = lines[0] if len(lines) == 1 else Joined(lines, "\n")
        if event_id := others.get(b"id"):
            if repeats := self._by_id.get((event_id, data.text)):
                repeats.add(data)
                return
            data = self._by_id[event_id, data.text] = Repeats(data)
        self._others[position] = others.get(b"event", ""), data, list(fields(data)) if has_json(data.text) else None

    def _other_columns(self) -> Iterator[Column]:
        for position, (name, data, found) in self._others.items():
            if found is None:
                yield Column(
                    (name,), Field("string", (), data, 0, in_payload=False, in_list=False), (position,), (data,)
                )
                continue
            values = [field for field in found if field.kind != "key"]
            kind = kind_of(name, values)
            yield from (Column(kind, field, (position,), (field.view,)) for field in values)

    def _assembled(self, strings: list[Column]) -> list[list[EditableText]]:
        """For each text, the strings that the dialect took its deltas from."""
        by_position: defaultdict[int, list[EditableText]] = defaultdict(list)
        for column in sorted(strings, key=lambda column: column.field.name in _RARELY_A_DELTA):
            for position, value in zip(column.positions, column.values, strict=True) if column.field.path else ():
                by_position[position].append(value)
        claimed, assembled = self._claimed, []
        for deltas in self._texts:
            parts = []
            for position, delta in deltas:
                for value in by_position[position]:
                    if (value.text == delta or _is_split_delta(value.text, delta)) and id(value) not in claimed:
                        parts.append(value)
                        claimed.add(id(value))
                        break
            assembled.append(parts)
        return assembled

    @staticmethod
    def _at_the_same_place(strings: list[Column]) -> Iterator[Sequence[EditableText]]:
        """Strings at the same place in events of the same kind, for what no dialect assembles."""
        threads: defaultdict[object, list[Column]] = defaultdict(list)
        for column in strings:
            threads[column.kind, column.field.path].append(column)
        for columns in threads.values():
            values = [value for column in columns for value in column.values]
            positions = [position for column in columns for position in column.positions]
            yield [values[at] for at in sorted(range(len(values)), key=positions.__getitem__)]

    def _scrub_column(self, column: Column) -> None:
        if self._claimed.issuperset(map(id, column.values)):
            return
        by_text: defaultdict[str, list[EditableText]] = defaultdict(list)
        for value in column.values:
            if id(value) not in self._claimed:
                by_text[value.text].append(value)
        for text in self._scrubber.needing_a_search(list(by_text), column.field):
            self._scrubber.field(column.field, Copies(by_text[text]), prose=bool(column.field.path))


def _as_one_text(parts: Iterable[EditableText], *, varied: bool = False) -> EditableText:
    """Most servers send what is new. A faulty one sends all so far each time, and the copy must do the same."""
    deltas = [part for part in parts if part.text]
    texts = [delta.text for delta in deltas]
    extending = sum(map(str.startswith, texts[1:], texts))
    if 2 * extending < len(deltas) or all(len(text) < _TELLING_LENGTH for text in texts):
        return Joined(deltas)
    chains = [Repeats(deltas[0], varied=varied)]
    for before, delta in pairwise(deltas):
        if delta.text.startswith(before.text):
            chains[-1].add(delta)
        else:
            chains.append(Repeats(delta, varied=varied))
    return Joined(chains)


def _is_split_delta(string: str, delta: str) -> bool:
    """A dialect moves half of a surrogate pair to the delta that has the other half."""
    if string.isascii():
        return False
    rejoined, held = "\udc00" <= string[0] <= "\udfff", "\ud800" <= string[-1] <= "\udbff"
    if not (rejoined or held):
        return False
    start = 1 if rejoined else 0
    end = len(string) - 1 if held else len(string)
    return string[start:end] == delta[start:]
