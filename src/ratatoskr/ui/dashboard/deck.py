"""A row of tabs and the pane that is chosen among them."""

from collections.abc import Callable
from functools import partial

from ratatoskr.core.crash import crash_site
from ratatoskr.core.errors import RatatoskrError
from ratatoskr.ui.dashboard.layout.lines import Fragment, Line, paragraph, width_of
from ratatoskr.ui.dashboard.painting import Buttons, Canvas, ScreenRow, marked
from ratatoskr.ui.dashboard.panes.pane import Pane
from ratatoskr.ui.dashboard.scene import Scene

_WHEEL_LINES = 3
_SPACE = Fragment(" ")
_MARGINS = 3  # a space on each side, and the scrollbar


class Deck(Canvas):
    def __init__(self, scene: Scene, choose: Callable[[Pane], None], id: str) -> None:
        super().__init__(scene, id)
        self.panes: list[Pane] = []
        self.pane: Pane | None = None
        self.is_current = False  # whether keys act on it
        self.has_failed = False
        self._choose = choose
        self._tabs = Buttons()
        self._lines: list[Line] = []

    def draw(self, width: int, height: int) -> list[ScreenRow]:
        if self.pane is None:
            return []
        scene, inner = self.scene, max(width - _MARGINS, 1)
        try:
            self._lines = self.pane.lines(inner, height - 1)
            thumb = self.pane.viewport.thumb
        except Exception as error:  # one pane's fault must not take the rest, or the capture, with it
            self.has_failed |= not isinstance(error, RatatoskrError)
            why = str(error) if isinstance(error, RatatoskrError) else f"This pane failed: {crash_site(error)}."
            self._lines, thumb = paragraph(why, inner, "error"), None
        is_paused = scene.player.mode == "paused"
        spans = {text: (start, end) for _, text, start, end in scene.added_by(scene.position)} if is_paused else {}
        query = scene.pattern
        lines = self._lines + [Line()] * (height - 1 - len(self._lines))
        return [
            ScreenRow(self._tab_row(width).fragments),
            *(
                ScreenRow(marked(line, spans, query), line.fill, _SPACE, _scrollbar(y, len(lines), thumb))
                for y, line in enumerate(lines)
            ),
        ]

    def _tab_row(self, width: int) -> Buttons:
        """As many tabs as fit around the chosen one."""
        assert self.pane
        chosen = "bold accent" if self.is_current else "bold"
        tabs = [
            [_digit(pane), Fragment(pane.title, chosen if pane is self.pane else "muted"), *pane.badge(), _SPACE]
            for pane in self.panes
        ]
        first, last = 0, len(tabs)
        index = self.panes.index(self.pane)
        while last - first > 1 and sum(map(width_of, tabs[first:last])) + 4 > width:
            first, last = (first, last - 1) if last - 1 - index > index - first else (first + 1, last)
        choosers = [partial(self._choose, pane) for pane in self.panes]
        row, rule = Buttons(), "accent" if self.is_current else "faint"
        line = "━" if self.is_current else "─"
        row.add(
            Fragment("‹" if first else line, "muted" if first else rule), action=choosers[first - 1] if first else None
        )
        for at in range(first, last):
            row.add(*tabs[at], action=choosers[at])
        if last < len(tabs):
            row.add(Fragment("› ", "muted"), action=choosers[last])
        row.add(Fragment(line * (width - row.width - 1), rule))
        self._tabs = row
        return row

    def clicked(self, x: int, y: int) -> None:
        if self.pane is None:
            return
        self._choose(self.pane)
        if y == 0:
            self._tabs.click(x)
        elif x == self.size.width - 1:
            self.start_drag(self._drag_to, x, y)
        elif y <= len(self._lines):
            self.pane.click(self._lines[y - 1], x - 1)

    def on_mouse_scroll_down(self) -> None:
        self._wheel(_WHEEL_LINES)

    def on_mouse_scroll_up(self) -> None:
        self._wheel(-_WHEEL_LINES)

    def _wheel(self, count: int) -> None:
        if self.pane:
            self.pane.viewport.scroll(count)
            self.redraw()

    def _drag_to(self, x: int, y: int) -> None:
        if self.pane:
            self.pane.viewport.scroll_to((y - 1) / max(self.size.height - 2, 1))


def _digit(pane: Pane) -> Fragment:
    return Fragment("⁰¹²³⁴⁵⁶⁷⁸⁹"[pane.digit], "faint")


def _scrollbar(y: int, rows: int, thumb: tuple[float, float] | None) -> Fragment:
    if thumb is None:
        return _SPACE
    size = max(round((thumb[1] - thumb[0]) * rows), 1)
    top = rows - size if thumb[1] >= 1 else min(int(thumb[0] * rows), rows - size)
    return Fragment("┃", "muted") if top <= y < top + size else Fragment("│", "faint")
