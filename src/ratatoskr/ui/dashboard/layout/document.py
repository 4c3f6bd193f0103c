"""A document can be of any length, because its viewport lays out only the lines that are on screen."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import TypeAlias

from msgspec import Struct

from ratatoskr.ui.dashboard.layout.lines import Line

Anchor: TypeAlias = tuple[int, int, int, int]  # group, block, piece, line
START: Anchor = (0, 0, 0, 0)


class LazyBlock(Struct):
    """A block of `count` pieces, each of a few lines. `lines` lays out the piece with a given index."""

    count: int
    lines: Callable[[int], Sequence[Line]]


LineBlock: TypeAlias = LazyBlock | list[Line]


def _lazy(block: LineBlock) -> LazyBlock:
    return block if isinstance(block, LazyBlock) else LazyBlock(1, lambda piece: block)


class Document:
    """Holds a number of groups, such as turns. `blocks` makes a group's blocks when it is first looked at."""

    def __init__(self, groups: int, blocks: Callable[[int], Iterable[LineBlock]]) -> None:
        self._groups = groups
        self._make_blocks = blocks
        self._made: dict[int, list[LazyBlock]] = {}
        self._laid_out: dict[tuple[int, int, int], Sequence[Line]] = {}

    @classmethod
    def of(cls, *blocks: LineBlock) -> "Document":
        return cls(1, lambda group: blocks)

    def blocks(self, group: int) -> list[LazyBlock]:
        if group not in self._made:
            self._made[group] = [_lazy(block) for block in self._make_blocks(group)]
        return self._made[group]

    def forward(self, anchor: Anchor) -> Iterator[tuple[Anchor, Line]]:
        """Yield the lines at and after `anchor`."""
        for group in range(anchor[0], self._groups):
            blocks = self.blocks(group)
            for block in range(anchor[1] if group == anchor[0] else 0, len(blocks)):
                for piece in range(anchor[2] if (group, block) == anchor[:2] else 0, blocks[block].count):
                    for index, line in enumerate(self._lines(group, block, piece)):
                        if (at := (group, block, piece, index)) >= anchor:
                            yield at, line

    def backward(self, anchor: Anchor | None = None) -> Iterator[tuple[Anchor, Line]]:
        """Yield the lines before `anchor`, or before the end, nearest first."""
        anchor = anchor or (self._groups, 0, 0, 0)
        for group in range(min(anchor[0], self._groups - 1), -1, -1):
            blocks = self.blocks(group)
            for block in reversed(range(len(blocks))[: anchor[1] + 1 if group == anchor[0] else None]):
                pieces = range(blocks[block].count)[: anchor[2] + 1 if (group, block) == anchor[:2] else None]
                for piece in reversed(pieces):
                    for index, line in reversed(list(enumerate(self._lines(group, block, piece)))):
                        if (at := (group, block, piece, index)) < anchor:
                            yield at, line

    def fraction(self, anchor: Anchor) -> float:
        """Estimate how far down an anchor is, from 0 to 1. An exact figure would mean laying everything out."""
        group, block, piece, line = anchor
        counts = [lazy.count for lazy in self.blocks(group)]
        within = sum(counts[:block]) + piece + line / len(self._lines(group, block, piece))
        return (group + within / sum(counts)) / self._groups

    def anchor_at(self, fraction: float) -> Anchor:
        group, within = divmod(min(max(fraction, 0.0), 0.999999) * self._groups, 1)
        blocks = self.blocks(int(group)) if self._groups else ()
        within *= sum(block.count for block in blocks)
        for index, block in enumerate(blocks):
            if within < block.count:
                piece = (int(group), index, int(within))
                return (*piece, int(within % 1 * len(self._lines(*piece))))
            within -= block.count
        return int(group), 0, 0, 0

    def _lines(self, group: int, block: int, piece: int) -> Sequence[Line]:
        if (key := (group, block, piece)) not in self._laid_out:
            self._laid_out[key] = self.blocks(group)[block].lines(piece)
        return self._laid_out[key]


class Viewport:
    """Shows a screenful of a document. `top` is the first line shown, or None to stay at the end as it grows."""

    def __init__(self, *, tail: bool = False) -> None:
        self.top: Anchor | None = None if tail else START
        self.held = False  # keep `top` even if that leaves the bottom blank
        self.rows: list[tuple[Anchor, Line]] = []
        self.thumb: tuple[float, float] | None = None  # the part shown, as fractions, unless that is all of it
        self.tail = tail
        self._document = Document.of()
        self._height = 0

    def show(self, document: Document, height: int) -> list[Line]:
        self._document, self._height = document, height
        rows = [] if self.top is None else list(islice(document.forward(self.top), height + 1))
        below = rows.pop()[0] if len(rows) > height else None
        if len(rows) < height and not (self.held and rows):
            rows = list(islice(document.backward(), height))[::-1]
        self.rows = rows
        is_cut = bool(rows) and (below is not None or next(document.backward(rows[0][0]), None) is not None)
        self.thumb = (document.fraction(rows[0][0]), document.fraction(below) if below else 1.0) if is_cut else None
        return [line for _, line in rows]

    def reset(self) -> None:
        self.top, self.held = None if self.tail else START, False

    def hold(self) -> None:
        self.top, self.held = self.rows[0][0] if self.rows else self.top, True

    def scroll(self, count: int) -> None:
        if not self.rows:
            return
        top = self.rows[0][0]
        passed = (
            islice(self._document.forward(top), count + 1)
            if count > 0
            else islice(self._document.backward(top), -count)
        )
        self._move_to([top, *(anchor for anchor, _ in passed)][-1])

    def scroll_to(self, fraction: float) -> None:
        self._move_to(self._document.anchor_at(fraction))

    def reveal(self, document: Document, anchor: Anchor, height: int, context: int = 2) -> None:
        """Scroll as little as it takes to show `anchor` with some lines around it."""
        context = min(context, (height - 1) // 2)
        above = [anchor, *(at for at, _ in islice(document.backward(anchor), max(height - 1 - context, 0)))]
        highest, lowest = above[-1], above[min(context, len(above) - 1)]
        self.top, self.held = min(max(self.top or highest, highest), lowest), False

    def _move_to(self, top: Anchor) -> None:
        at_end = len(list(islice(self._document.forward(top), self._height + 1))) <= self._height
        self.top, self.held = None if at_end and self.tail else top, False
        self.show(self._document, self._height)
