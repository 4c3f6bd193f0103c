"""Which lines of a document are on screen."""

from itertools import islice

from ratatoskr.ui.dashboard.layout.document import START, Anchor, Document
from ratatoskr.ui.dashboard.layout.lines import Line


class Viewport:
    """`top` is the first line shown, or None to stay at the end as the document grows."""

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
