"""Searches and filters a recording's entries. Both work on a few at a time, so that the screen stays responsive."""

import re
import time
from array import array
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from fnmatch import fnmatchcase

from ratatoskr.core.records import Note
from ratatoskr.timeline.describe import describe_record
from ratatoskr.timeline.stream import Stream
from ratatoskr.timeline.timeline import Kind, Timeline
from ratatoskr.timeline.turn import text_of

WINDOW = 2048
_NOT_BODY = re.compile(b"[^\\x00-\\x%02x]" % Kind.DOCUMENT)
_LINES = (Kind.COMMENT, Kind.STRAY)
_SOURCE = re.compile(r"(stream|turn):(\d{1,9}|\*)")
_FIELD = re.compile(r"(?:event|stream|turn):")
_UNNAMED = "message"


def matches_on_wire(timeline: Timeline, query: str, start: int, stop: int) -> list[int]:
    """Find the entries in the range whose bytes hold `query`, ignoring ASCII case."""
    needle = query.encode("utf-8", "replace").lower()
    others = [match.start() for match in _NOT_BODY.finditer(bytes(timeline.kinds[start:stop]))]
    found = [start + at for at in others if needle in _record_bytes(timeline, start + at).lower()]
    by_stream: dict[int, list[int]] = {}
    for after, before in zip([-1, *others], [*others, stop - start], strict=True):
        numbers = timeline.stream_numbers[start + after + 1 : start + before]
        if numbers and numbers.count(numbers[0]) == len(numbers):
            by_stream.setdefault(numbers[0], []).extend(range(start + after + 1, start + before))
        else:
            for position, number in enumerate(numbers, start + after + 1):
                by_stream.setdefault(number, []).append(position)
    has_lines = any(timeline.kinds.find(kind, start, stop) >= 0 for kind in _LINES)
    for number, positions in by_stream.items():
        # A comment or a stray line may lie within an event, and a pass needs spans that do not overlap.
        lines = [at for at in positions if timeline.kinds[at] in _LINES] if has_lines else []
        blocks = [at for at in positions if timeline.kinds[at] not in _LINES] if lines else positions
        for spans in filter(None, (blocks, lines)):
            found += _matches_in_body(timeline, timeline.streams[number], spans, needle)
    return sorted(found)


def _matches_in_body(timeline: Timeline, stream: Stream, positions: Sequence[int], needle: bytes) -> Iterator[int]:
    starts, ends = timeline.starts, timeline.ends
    if stream.lost_bytes:  # offsets skip over what was lost
        yield from (at for at in positions if needle in stream.body(starts[at], ends[at]).lower())
        return
    base = starts[positions[0]]
    body = stream.body(base, ends[positions[-1]]).lower()
    at = body.find(needle)
    while at >= 0:
        position = positions[bisect_right(positions, base + at, key=ends.__getitem__)]
        if starts[position] <= base + at and base + at + len(needle) <= ends[position]:
            yield position
            at = ends[position] - base - 1
        at = body.find(needle, at + 1)


def _record_bytes(timeline: Timeline, position: int) -> bytes:
    entry, stream = timeline.entry(position), timeline.stream_at(position)
    headers = "".join(f"\n{name}: {value}" for name, value in getattr(entry.record, "headers", ()))
    words = f"{entry.kind.name} {describe_record(entry.record) if entry.record else ''}{headers}"
    return words.encode("utf-8", "replace") + (stream.request_body() if stream and entry.kind == Kind.REQUEST else b"")


def matches_in_text(timeline: Timeline, query: str, start: int, stop: int) -> Iterator[int]:
    """Find the events that complete `query` in assembled text, where it may span deltas or have been escaped."""
    pattern = re.compile(re.escape(query), re.IGNORECASE)
    streams = (timeline.streams.get(number) for number in set(timeline.stream_numbers[start:stop]))
    for number in {stream.turn for stream in streams if stream and stream.turn is not None}:
        for part in timeline.turns[number].parts_at(stop - 1):
            text = text_of(part)
            first, last = text.length_at(start - 1), text.length_at(stop - 1)
            base = max(first - len(query) + 1, 0)
            words = text.slice(base, last) if last > first else ""
            # The regex keeps offsets true where a change of case changes the length, but is far slower.
            for match in pattern.finditer(words) if query.casefold() in words.casefold() else ():
                yield text.position_of(base + match.end() - 1)


class Search:
    """A search for the nearest hit past `origin` in `direction`. It wraps round, and `advance` does it in slices."""

    def __init__(self, timeline: Timeline, query: str, origin: int, direction: int) -> None:
        self.query = query
        self.running = True
        self.hit: int | None = None
        self._timeline = timeline
        self._direction = direction
        size, split = len(timeline), max(origin + 1 if direction > 0 else origin, 0)
        before, after = range(split), range(split, size)
        self._ranges = [after, before] if direction > 0 else [before, after]
        self._size = size  # what is indexed later is searched last
        self._scanned = 0

    @property
    def progress(self) -> float:
        return self._scanned / max(len(self._timeline), 1)

    def advance(self, seconds: float | None, *, complete: bool = True) -> int | None:
        """Search for some seconds, and return the hit if found. Until the timeline is `complete`, wait for more."""
        deadline = None if seconds is None else time.perf_counter() + seconds
        while self.running and (deadline is None or time.perf_counter() < deadline):
            if not self._ranges:
                if self._size == len(self._timeline):
                    self.running = not complete
                    break
                self._ranges, self._size = [range(self._size, len(self._timeline))], len(self._timeline)
            left = self._ranges.pop(0)
            forward = self._direction > 0
            window, rest = (left[:WINDOW], left[WINDOW:]) if forward else (left[-WINDOW:], left[:-WINDOW])
            if rest:
                self._ranges.insert(0, rest)
            self._scanned += len(window)
            where = (self._timeline, self.query, window.start, window.stop)
            if window and (hits := [*matches_on_wire(*where), *matches_in_text(*where)]):
                self.running, self.hit = False, min(hits) if forward else max(hits)
        return self.hit


def is_side_entry(timeline: Timeline, position: int) -> bool:
    """Whether an entry is a side channel's, or a line of the server's log."""
    if stream := timeline.stream_at(position):
        return stream.is_side_channel
    note = timeline.notes.at(position) if timeline.kinds[position] == Kind.NOTE else None
    return timeline.kinds[position] == Kind.LOG or (isinstance(note, Note) and bool(note.channel))


class Filter:
    """The entries that match every word of a query.

    `-word` excludes, `a|b` takes either, `event:NAME` takes a glob, and `turn:2` or `stream:2` picks a source.
    """

    def __init__(self, timeline: Timeline, query: str, *, with_side_channels: bool = True) -> None:
        self.query = query.strip()
        self.positions = array("I")
        self.hidden = 0  # matches that were left out because they are side entries
        self.scanned = 0
        self._timeline = timeline
        self._with_side_channels = with_side_channels or any(word.startswith("stream:") for word in query.split())

    @property
    def behind(self) -> bool:
        return self.scanned < len(self._timeline)

    def advance(self, seconds: float | None) -> None:
        deadline = None if seconds is None else time.perf_counter() + seconds
        while self.behind and (deadline is None or time.perf_counter() < deadline):
            window = range(self.scanned, min(self.scanned + WINDOW, len(self._timeline)))
            kept = set(window)
            for word in re.sub(r"\s*\|\s*", "|", self.query).split():
                if word.startswith("-") and len(word) > 1:
                    kept -= self._matching_any(word[1:], window)
                else:
                    kept &= self._matching_any(word, window)
            shown = [at for at in sorted(kept) if self._with_side_channels or not is_side_entry(self._timeline, at)]
            self.positions.extend(shown)
            self.hidden, self.scanned = self.hidden + len(kept) - len(shown), window.stop

    def _matching_any(self, word: str, window: range) -> set[int]:
        """In `event:a|b`, both are names of events."""
        field = found[0] if (found := _FIELD.match(word)) else ""
        terms = [term if _FIELD.match(term) else field + term for term in word.split("|") if term] or [word]
        return {position for term in terms for position in self._matching(term, window)}

    def _matching(self, term: str, window: range) -> Iterable[int]:
        timeline = self._timeline
        if term.startswith("event:"):
            return self._named(term.removeprefix("event:").lower(), window)
        if not (source := _SOURCE.fullmatch(term)):
            return matches_on_wire(timeline, term, window.start, window.stop)
        streams = ((at, stream) for at in window if (stream := timeline.stream_at(at)))
        numbers = ((at, stream.turn if source[1] == "turn" else stream.number) for at, stream in streams)
        return (at for at, number in numbers if number is not None and (source[2] == "*" or number == int(source[2])))

    def _named(self, pattern: str, window: range) -> Iterable[int]:
        """Parsing is slow, so only events whose bytes hold the start of the name are parsed."""
        timeline, start = self._timeline, re.split(r"[*?\[]", pattern)[0]
        likely = window if _UNNAMED.startswith(start) else matches_on_wire(timeline, start, window.start, window.stop)
        items = ((at, timeline.entry(at).item) for at in likely if timeline.kinds[at] == Kind.EVENT)
        return (at for at, item in items if item and fnmatchcase((item.name or _UNNAMED).lower(), pattern))
