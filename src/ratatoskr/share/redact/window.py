"""Scrub a run of one turn's events, reading the deltas of each message as the one text that they make."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise

from ratatoskr.share.redact.draft import Extract
from ratatoskr.share.redact.fields import Field, fields, has_json
from ratatoskr.share.redact.layouts import Column, Layouts, columns_of, kind_of
from ratatoskr.share.redact.scrubbing import Scrubber
from ratatoskr.share.redact.spelling import Copies, Joined, Spelled, Twins
from ratatoskr.timeline.entries import Kind
from ratatoskr.timeline.timeline import Timeline

_SSE_FIELD = re.compile(rb"(?<![^\r\n])(data|event|id|retry): ?([^\r\n]*)")
_EVENT_ID = re.compile(rb"\nid: ?([^\r\n]+)")
_SSE_BLOCKS = (Kind.EVENT, Kind.FIELDS, Kind.UNTERMINATED)
_TELLING_LENGTH = 8  # shorter deltas can begin alike by chance
_RARELY_A_DELTA = ("role", "type", "id", "name")  # though a delta may happen to equal one

Deltas = list[tuple[int, str]]  # of one text, each with the position of its event


class Window:
    """Some of a turn's items, and the `texts` that the dialect assembled from them."""

    def __init__(self, scrubber: Scrubber, layouts: Layouts, texts: list[Deltas]) -> None:
        self._scrubber = scrubber
        self._layouts = layouts
        self._texts = texts
        self._columns: list[Column] = []  # of the events that a layout matched
        self._others: dict[int, tuple[str, Spelled, list[Field] | None]] = {}  # each one's name, data and fields
        self._by_id: dict[tuple[str, str], Twins] = {}
        self._claimed: set[int] = set()  # the ids of the strings that are deltas of an assembled text

    def scrub(self, timeline: Timeline, extracts: dict[Extract, list[int]]) -> None:
        """`extracts` has the bytes of each stream, with the positions of the items in them."""
        ids = [each for extract in extracts for each in _EVENT_ID.findall(b"\n" + extract.original)]
        for extract, positions in extracts.items():
            self._read(timeline, extract, positions, has_repeats=len(set(ids)) < len(ids))
        scrubber, columns = self._scrubber, [*self._columns, *self._other_columns()]
        strings = [column for column in columns if column.field.kind == "string" and column.positions]
        assembled = self._assembled(strings)
        # Later writes win, so the surest reading of the bytes goes last.
        for parts in self._lookalikes(strings):
            if not self._claimed.issuperset(map(id, parts)) and len({part.text for part in parts}) > 1:
                scrubber.text(_as_one(parts), prose=False)
        for column in self._columns:
            self._scrub_column(column)
        for _, data, found in self._others.values():
            if found is None:
                scrubber.text(data)
            else:
                scrubber.json(data, (field for field in found if id(field.spelled) not in self._claimed))
        for parts in filter(None, assembled):
            scrubber.text(_as_one(parts, varied=scrubber.prose), depth=1)

    def _read(self, timeline: Timeline, extract: Extract, positions: Sequence[int], *, has_repeats: bool) -> None:
        starts, ends = ([column[position] for position in positions] for column in (timeline.starts, timeline.ends))
        spans = list(zip(positions, *extract.indexes(starts, ends), strict=True))
        matched = {} if has_repeats or self._has_wide_pattern(extract) else self._layouts.match(extract.original, spans)
        deltas, read = {delta for text in self._texts for _, delta in text}, set[int]()
        for layout, rows in matched.items():
            if not self._scrubber.holds_a_secret(layout.fixed):
                self._columns += columns_of(layout, rows, extract, deltas)
                read.update(rows)
                for match in rows.values() if layout.has_structures else ():
                    self._scrubber.structures(extract.text(*match.span()))
        for position, start, end in spans if len(read) < len(spans) else ():
            if position not in read:
                is_block = extract.stream.framing == "sse" and timeline.kinds[position] in _SSE_BLOCKS
                self._read_other(position, extract, start, end, is_block)

    def _has_wide_pattern(self, extract: Extract) -> bool:
        """Whether a --pattern takes in JSON's own marks here, and so cannot be tried on values alone."""
        patterns = self._scrubber.secrets.patterns
        text = extract.original.decode("utf-8", "replace") if patterns else ""
        return any(match[0].count('"') > 1 for pattern in patterns for match in pattern.finditer(text))

    def _read_other(self, position: int, extract: Extract, start: int, end: int, is_block: bool) -> None:
        """Any item, however malformed. The lines around an event's data are scrubbed here."""
        lines: list[Spelled] = [] if is_block else [extract.text(start, end)]
        others: dict[bytes, str] = {}
        for match in _SSE_FIELD.finditer(extract.original[start:end]) if is_block else ():
            value = extract.text(start + match.start(2), start + match.end(2))
            if match[1] == b"data":
                lines.append(value)
            else:
                others[match[1]] = value.text
                self._scrubber.text(value, prose=False)
        data = lines[0] if len(lines) == 1 else Joined(lines, "\n")
        if event_id := others.get(b"id"):
            if twins := self._by_id.get((event_id, data.text)):
                twins.add(data)
                return
            data = self._by_id[event_id, data.text] = Twins(data)
        self._others[position] = others.get(b"event", ""), data, list(fields(data)) if has_json(data.text) else None

    def _other_columns(self) -> Iterator[Column]:
        for position, (name, data, found) in self._others.items():
            if found is None:
                yield Column((name,), Field("string", (), data, 0, False, False), (position,), (data,))
                continue
            values = [field for field in found if field.kind != "key"]
            kind = kind_of(name, values)
            yield from (Column(kind, field, (position,), (field.spelled,)) for field in values)

    def _assembled(self, strings: list[Column]) -> list[list[Spelled]]:
        """For each text, the strings that the dialect took its deltas from."""
        by_position: defaultdict[int, list[Spelled]] = defaultdict(list)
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
    def _lookalikes(strings: list[Column]) -> Iterator[Sequence[Spelled]]:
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
        by_text: defaultdict[str, list[Spelled]] = defaultdict(list)
        for value in column.values:
            if id(value) not in self._claimed:
                by_text[value.text].append(value)
        for text in self._scrubber.suspects(list(by_text), column.field):
            self._scrubber.field(column.field, Copies(by_text[text]), prose=bool(column.field.path))


def _as_one(parts: Iterable[Spelled], *, varied: bool = False) -> Spelled:
    """Most servers send what is new. A faulty one sends all so far each time, and the copy must do the same."""
    deltas = [part for part in parts if part.text]
    texts = [delta.text for delta in deltas]
    extending = sum(map(str.startswith, texts[1:], texts))
    if 2 * extending < len(deltas) or all(len(text) < _TELLING_LENGTH for text in texts):
        return Joined(deltas)
    chains = [Twins(deltas[0], varied=varied)]
    for before, delta in pairwise(deltas):
        if delta.text.startswith(before.text):
            chains[-1].add(delta)
        else:
            chains.append(Twins(delta, varied=varied))
    return Joined(chains)


def _is_split_delta(string: str, delta: str) -> bool:
    """A dialect moves half of a surrogate pair to the delta that has the other half."""
    if string.isascii():
        return False
    rejoined, held = "\udc00" <= string[0] <= "\udfff", "\ud800" <= string[-1] <= "\udbff"
    return (rejoined or held) and string[rejoined : len(string) - held] == delta[rejoined:]
