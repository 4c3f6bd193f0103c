"""Find text in a recording, a window of positions at a time, so that the screen stays alive."""

import re
import time
from bisect import bisect_right
from collections.abc import Iterator, Sequence

from ratatoskr.timeline.describe import describe_record
from ratatoskr.timeline.entries import Kind
from ratatoskr.timeline.stream import Stream
from ratatoskr.timeline.timeline import Timeline
from ratatoskr.timeline.turn import text_of

WINDOW = 2048
_NOT_BODY = re.compile(b"[^\\x00-\\x%02x]" % Kind.DOCUMENT)
_LINES = (Kind.COMMENT, Kind.STRAY)


def matches_on_wire(timeline: Timeline, query: str, start: int, stop: int) -> list[int]:
    """The entries in the range whose bytes hold `query`, ignoring ASCII case."""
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
    """The events that complete `query` in assembled text, where it may span deltas or be escaped on the wire."""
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
        size, split = len(timeline), max(origin + (direction > 0), 0)
        before, after = range(split), range(split, size)
        self._ranges = [after, before] if direction > 0 else [before, after]
        self._size = size  # what is indexed later is searched last
        self._scanned = 0

    @property
    def progress(self) -> float:
        return self._scanned / max(len(self._timeline), 1)

    def advance(self, seconds: float | None, *, complete: bool = True) -> int | None:
        """The hit, if it is in this slice. While the timeline is not `complete`, the search waits for more."""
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
            self._ranges[:0] = [rest] if rest else []
            self._scanned += len(window)
            where = (self._timeline, self.query, window.start, window.stop)
            if window and (hits := [*matches_on_wire(*where), *matches_in_text(*where)]):
                self.running, self.hit = False, min(hits) if forward else max(hits)
        return self.hit
