"""A document of any length, of which only what is on screen is ever laid out."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeAlias

from msgspec import Struct

from ratatoskr.ui.dashboard.layout.lines import Line

Anchor: TypeAlias = tuple[int, int, int, int]  # group, block, piece, line
START: Anchor = (0, 0, 0, 0)


class LazyBlock(Struct):
    """`count` pieces of a few lines each. `lines` lays out the piece with that index."""

    count: int
    lines: Callable[[int], Sequence[Line]]


LineBlock: TypeAlias = LazyBlock | list[Line]


def _lazy(block: LineBlock) -> LazyBlock:
    return block if isinstance(block, LazyBlock) else LazyBlock(1, lambda piece: block)


class Document:
    """`groups` groups of blocks, such as turns. `blocks` makes the blocks of a group, when it is first looked at."""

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
        """The lines at and after `anchor`."""
        for group in range(anchor[0], self._groups):
            blocks = self.blocks(group)
            for block in range(anchor[1] if group == anchor[0] else 0, len(blocks)):
                for piece in range(anchor[2] if (group, block) == anchor[:2] else 0, blocks[block].count):
                    for index, line in enumerate(self._lines(group, block, piece)):
                        if (at := (group, block, piece, index)) >= anchor:
                            yield at, line

    def backward(self, anchor: Anchor | None = None) -> Iterator[tuple[Anchor, Line]]:
        """The lines before `anchor`, or before the end, nearest first."""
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
        """Roughly how far down an anchor is, from 0 to 1. An exact figure would mean laying everything out."""
        group, block, piece, line = anchor
        counts = [each.count for each in self.blocks(group)]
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
