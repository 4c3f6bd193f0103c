"""Scrub response bodies a window at a time, so that memory does not grow with the recording."""

from array import array
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby, pairwise

from msgspec import Struct

from ratatoskr.core.limits import MIB
from ratatoskr.share.redact.draft import Draft, Extract, Place
from ratatoskr.share.redact.scrubbing import Leftover, Scrubber
from ratatoskr.share.redact.window import Deltas, Layouts, Window
from ratatoskr.timeline.entries import Kind
from ratatoskr.timeline.stamped import GrowingText
from ratatoskr.timeline.timeline import Timeline
from ratatoskr.timeline.turn import Passage, Turn

_WINDOW_ITEMS, _WINDOW_BYTES = 16_384, 4 * MIB
_OVERLAP = 8  # each window starts with this fraction of the one before, as a secret may lie across their border


class _Visit(Struct):
    """A window that has been scrubbed once."""

    group: Turn | str
    positions: Sequence[int]
    leftover: Place
    replaced: Sequence[str]
    must_return: bool


class ResponseScrub:
    """First overwrites what each window shows to be secret. Then returns to those that hold what another showed."""

    def __init__(self, timeline: Timeline, scrubber: Scrubber, draft: Draft) -> None:
        self.oversize = 0  # events that were blanked whole
        self._timeline = timeline
        self._scrubber = scrubber
        self._draft = draft
        self._layouts = Layouts()
        self._visits: list[_Visit] = []

    def first_pass(self, progress: Callable[[float], None]) -> None:
        for group, all_positions in self._groups().items():
            for positions in self._windows(all_positions):
                left = self._scrub(group, positions)
                place = self._draft.append("\0".join(left.texts).encode("utf-8", "surrogatepass"))
                self._visits.append(_Visit(group, positions, place, tuple(left.replaced), left.must_return))
                progress(positions[-1] / len(self._timeline))
        for stream in self._timeline.streams.values():  # those with no item hold only white space and brackets
            self._draft.add(stream)

    def second_pass(self, progress: Callable[[float], None]) -> None:
        secrets = self._scrubber.secrets
        starts = {value for value, after in pairwise(sorted(secrets.known)) if after.startswith(value)}
        for done, visit in enumerate(self._visits if secrets.known else ()):
            leftover = self._draft.read(visit.leftover).decode("utf-8", "surrogatepass")
            if visit.must_return or not starts.isdisjoint(visit.replaced) or any(secrets.recognise(leftover)):
                self._scrub(visit.group, visit.positions)
            progress(done / len(self._visits))

    def _groups(self) -> dict[Turn | str, "array[int]"]:
        """The positions of the items of each turn and side channel."""
        timeline = self._timeline
        groups: defaultdict[Turn | str, array[int]] = defaultdict(lambda: array("I"))
        of_stream = {
            number: groups[stream.request.role if stream.turn is None else timeline.turns[stream.turn]]
            for number, stream in timeline.streams.items()
        }
        oversize = int(Kind.OVERSIZE)
        for position, (kind, number) in enumerate(zip(timeline.kinds, timeline.stream_numbers, strict=True)):
            if kind < oversize:
                of_stream[number].append(position)
            elif kind == oversize:
                self._draft.blank(timeline.streams[number], timeline.starts[position], timeline.ends[position])
                self.oversize += 1
        return groups

    def _windows(self, positions: "array[int]") -> Iterator[Sequence[int]]:
        starts, ends = self._timeline.starts, self._timeline.ends
        first = size = 0
        for at, position in enumerate(positions):
            # A window is read in one piece, so it may not reach across an event that is too large.
            is_apart = at and starts[position] - ends[positions[at - 1]] > _WINDOW_BYTES
            if at - first >= _WINDOW_ITEMS or size > _WINDOW_BYTES or is_apart:
                yield positions[first:at]
                first = at if is_apart else at - (at - first + _OVERLAP - 2) // _OVERLAP
                size = 0
            size += ends[position] - starts[position]
        if positions:
            yield positions[first:]

    def _scrub(self, group: Turn | str, positions: Sequence[int]) -> Leftover:
        timeline, by_stream = self._timeline, defaultdict[int, list[int]](list)
        for number, run in groupby(positions, timeline.stream_numbers.__getitem__):
            by_stream[number] += run
        extracts = {
            Extract(self._draft, timeline.streams[number], timeline.starts[own[0]], timeline.ends[own[-1]]): own
            for number, own in by_stream.items()
        }
        left = self._scrubber.leftover = Leftover()
        texts = _assembled(group, positions[0], positions[-1]) if isinstance(group, Turn) else []
        Window(self._scrubber, self._layouts, texts).scrub(timeline, extracts)
        for extract in extracts:
            extract.save()
        return left


def _assembled(turn: Turn, first: int, last: int) -> list[Deltas]:
    """The deltas between two positions, of each choice's text and thinking and each call's arguments."""
    texts: defaultdict[object, Deltas] = defaultdict(list)
    for part in turn.parts:
        if isinstance(part, Passage):
            texts[part.kind, part.choice] += _deltas(part.text, first, last)
        else:
            texts[part] += _deltas(part.arguments, first, last)
    return list(texts.values())


def _deltas(text: GrowingText, first: int, last: int) -> Deltas:
    low, high = bisect_left(text.positions, first), bisect_right(text.positions, last)
    if low == high:
        return []
    base = text.ends[low - 1] if low else 0
    whole, ends = text.slice(base, text.ends[high - 1]), [end - base for end in text.ends[low:high]]
    return list(zip(text.positions[low:high], map(whole.__getitem__, map(slice, [0, *ends], ends)), strict=True))
