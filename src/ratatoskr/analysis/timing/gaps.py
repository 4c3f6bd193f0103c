"""The gaps between a turn's tokens, worked out once so that asking at any position is cheap."""

from array import array
from bisect import bisect_left, bisect_right
from operator import sub
from weakref import WeakKeyDictionary

from ratatoskr.timeline.timeline import NO_TIME, Timeline
from ratatoskr.timeline.turn import Turn, text_of

_PAGE = 256  # gaps with one stored sum and maximum
_POSITIONS_AT_ONCE = 65_536
_TURNS_KEPT = 4
_NO_GAP = -1


class TokenGaps:
    """The gaps between a turn's tokens. Sums are kept for each page of them, so asking at any position is cheap.

    `positions` are the events that carried tokens, and `_gaps[i]` is the wait before `positions[i]`.

    There is no gap before the first token, across a tool's run, or where a time is missing.
    """

    def __init__(self, turn: Turn) -> None:
        self.positions = array("I")
        self._turn = turn
        self._gaps = array("q")
        self._pages = [(0, 0, 0)]  # the summary of all that comes before each page
        self._done = turn.position - 1

    def first_and_last(self, position: int) -> tuple[int | None, int | None]:
        count = bisect_right(self.positions, position)
        return (self.positions[0], self.positions[count - 1]) if count else (None, None)

    def samples(self) -> list[int]:
        return [gap for gap in self._gaps if gap != _NO_GAP]

    def summary(self, position: int) -> tuple[int, int, int]:
        """Return how many gaps there were by `position`, their sum and the longest."""
        count = bisect_right(self.positions, position)
        return self._summed(count // _PAGE, count)

    def extend(self, timeline: Timeline, position: int) -> None:
        closes = [stream.close_position for stream in self._turn.streams]
        if None not in closes:
            position = min(position, max(filter(None, closes), default=0))
        while self._done < position:
            upto = min(position, self._done + _POSITIONS_AT_ONCE)
            self._add(timeline, self._tokens(upto))
            self._done = upto
        while len(self._pages) * _PAGE <= len(self._gaps):
            self._pages.append(self._summed(len(self._pages) - 1, len(self._pages) * _PAGE))

    def _summed(self, page: int, end: int) -> tuple[int, int, int]:
        count, total, longest = self._pages[page]
        rest = self._gaps[page * _PAGE : end]
        missing = rest.count(_NO_GAP)
        return count + len(rest) - missing, total + sum(rest) + missing, max(longest, max(rest, default=0))

    def _tokens(self, upto: int) -> list[int]:
        found: list[int] = []
        for part in self._turn.parts:
            positions = text_of(part).positions
            found += positions[bisect_right(positions, self._done) : bisect_right(positions, upto)]
            if self._done < part.position <= upto:
                found.append(part.position)
        return list(dict.fromkeys(sorted(found)))

    def _add(self, timeline: Timeline, tokens: list[int]) -> None:
        if not tokens:
            return
        previous = self.positions[-1] if self.positions else tokens[0]
        times = list(map(timeline.times.__getitem__, [previous, *tokens]))
        gaps = list(map(sub, times[1:], times))
        if NO_TIME in times or min(gaps) < 0:
            gaps = [
                _NO_GAP if gap < 0 or NO_TIME in (start, start + gap) else gap
                for start, gap in zip(times, gaps, strict=False)
            ]
        if not self.positions:
            gaps[0] = _NO_GAP
        for call in self._turn.calls():
            if call.result and previous < call.result[0][0] <= tokens[-1]:
                gaps[bisect_left(tokens, call.result[0][0])] = _NO_GAP
        self.positions.extend(tokens)
        self._gaps.extend(gaps)


_recent_gaps: WeakKeyDictionary[Timeline, dict[int, TokenGaps]] = WeakKeyDictionary()


def token_gaps(timeline: Timeline, turn: Turn, position: int) -> TokenGaps:
    """Return the turn's gaps, worked out up to `position` at least."""
    kept = _recent_gaps.setdefault(timeline, {})
    gaps = kept[turn.number] = kept.pop(turn.number) if turn.number in kept else TokenGaps(turn)
    if len(kept) > _TURNS_KEPT:
        del kept[next(iter(kept))]
    gaps.extend(timeline, min(position, timeline.last))
    return gaps
