"""Values that only grow, each stamped with the position that added it, so any past state is a lookup."""

from array import array
from bisect import bisect_left, bisect_right
from itertools import accumulate, pairwise
from operator import itemgetter
from typing import Generic, TypeVar

T = TypeVar("T")

_position = itemgetter(0)
_PIECES_PER_PAGE = 1024
_CHARACTERS_PER_PAGE = 64 * 1024


class Stamped(list[tuple[int, T]], Generic[T]):
    """Pairs of position and value, in order."""

    __slots__ = ()

    def set(self, position: int, value: T) -> None:
        """Add `value` unless it is the latest already."""
        if not self or self[-1][1] != value:
            self.append((position, value))

    def count_at(self, position: int) -> int:
        return bisect_right(self, position, key=_position)

    def at(self, position: int) -> T | None:
        """Return the latest value that had been added by `position`."""
        if not self:
            return None
        if self[-1][0] <= position:
            return self[-1][1]
        count = self.count_at(position)
        return self[count - 1][1] if count else None

    def position_at(self, position: int) -> int:
        """The position that added the value `at` this one. There must be such a value."""
        return self[self.count_at(position) - 1][0]

    def upto(self, position: int) -> list[tuple[int, T]]:
        return self[: self.count_at(position)]


class GrowingText:
    """Text that arrives in deltas. `positions[i]` added the characters up to `ends[i]`."""

    __slots__ = ("_loose", "_page_ends", "_pages", "ends", "length", "positions")

    def __init__(self) -> None:
        self.positions = array("I")
        self.ends = array("q")
        self.length = 0
        self._pages: list[str] = []
        self._page_ends: list[int] = []
        self._loose: list[str] = []

    def add(self, position: int, text: str) -> None:
        self.length += len(text)
        self.positions.append(position)
        self.ends.append(self.length)
        self._loose.append(text)
        self._compact_if_full()

    def extend(self, positions: "array[int]", texts: list[str]) -> None:
        ends = list(accumulate(map(len, texts), initial=self.length))
        self.length = ends[-1]
        self.positions.extend(positions)
        self.ends.fromlist(ends[1:])
        self._loose += texts
        self._compact_if_full()

    def _compact_if_full(self) -> None:
        paged = self._page_ends[-1] if self._page_ends else 0
        if len(self._loose) >= _PIECES_PER_PAGE or self.length - paged >= _CHARACTERS_PER_PAGE:
            self.compact()

    def compact(self) -> None:
        if self._loose:
            self._pages.append("".join(self._loose))
            self._page_ends.append(self.length)
            self._loose = []

    def length_at(self, position: int) -> int:
        count = bisect_right(self.positions, position)
        return self.ends[count - 1] if count else 0

    def at(self, position: int) -> str:
        if self.positions and self.positions[-1] <= position:
            return "".join(self._pages + self._loose)
        return self.slice(0, self.length_at(position))

    def slice(self, start: int, end: int) -> str:
        if self._pages and end <= self._page_ends[0]:
            return self._pages[0][start:end]
        first, last = bisect_right(self._page_ends, start), bisect_left(self._page_ends, end)
        base = self._page_ends[first - 1] if first else 0
        pages = self._pages[first : last + 1]
        if last >= len(self._pages):
            pages.append("".join(self._loose))
        bases = accumulate(map(len, pages), initial=base)
        return "".join(page[max(start - at, 0) : max(end - at, 0)] for page, at in zip(pages, bases, strict=False))

    def deltas(self) -> list[tuple[int, str]]:
        """Each delta, with the position that added it."""
        whole, spans = self.slice(0, self.length), pairwise([0, *self.ends])
        return [(at, whole[start:end]) for at, (start, end) in zip(self.positions, spans, strict=True)]

    def position_of(self, offset: int) -> int:
        """The position that added the character at `offset`."""
        return self.positions[min(bisect_right(self.ends, offset), len(self.ends) - 1)]

    def span_of(self, position: int) -> tuple[int, int]:
        """The characters that `position` added; empty if it added none."""
        return self.length_at(position - 1), self.length_at(position)
