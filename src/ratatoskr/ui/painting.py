"""Lines to Textual strips, and a widget that shows them and knows what was clicked."""

import re
from collections.abc import Callable, Sequence

from rich.cells import cell_len
from rich.segment import Segment
from textual import events
from textual.geometry import Region
from textual.strip import Strip
from textual.widget import Widget

from ratatoskr.timeline.stamped import GrowingText
from ratatoskr.ui import palette
from ratatoskr.ui.layout.lines import DECORATION, Line, Run, with_role


def marked(line: Line, spans: dict[GrowingText, tuple[int, int]], query: re.Pattern[str] | None) -> Sequence[Run]:
    """A line's runs, with the cursor's words and any search hits picked out."""
    runs = line.runs
    if query:
        for match in query.finditer("".join(run.text for run in runs)):
            runs = with_role(runs, match.start(), match.end(), "found")
    if line.source and (span := spans.get(line.source)):
        at = 0
        for run in line.runs:
            start, end = max(span[0] - run.offset, 0), min(span[1] - run.offset, len(run.text))
            if run.offset != DECORATION and start < end:
                runs = with_role(runs, at + start, at + end, "mark")
            at += len(run.text)
    return runs


def strip_of(runs: Sequence[Run], width: int, fill: str, dark: bool) -> Strip:
    segments = [Segment(run.text, palette.style(f"{fill} {run.role}", dark)) for run in runs if run.text]
    return Strip(segments).adjust_cell_length(width, palette.style(fill, dark))


class Buttons:
    """A row of runs, some of which do something when clicked."""

    def __init__(self) -> None:
        self.runs: list[Run] = []
        self.width = 0
        self._actions: list[tuple[int, int, Callable[[], object]]] = []

    def add(self, *runs: Run, action: Callable[[], object] | None = None) -> None:
        start = self.width
        self.runs += runs
        self.width += sum(cell_len(run.text) for run in runs)
        if action:
            self._actions.append((start, self.width, action))

    def pad_to(self, width: int) -> None:
        self.add(Run(" " * (width - self.width)))

    def click(self, column: int) -> None:
        for start, end, action in self._actions:
            if start <= column < end:
                action()


class Canvas(Widget):
    """Draws itself in `draw`. Only the rows that changed are sent to the terminal."""

    ALLOW_SELECT = False

    def __init__(self, repaint: Callable[[], None], id: str | None = None) -> None:
        super().__init__(id=id)
        self.repaint = repaint
        self._strips: list[Strip] = []

    def draw(self, width: int, height: int, dark: bool) -> list[Strip]:
        raise NotImplementedError

    def clicked(self, x: int, y: int) -> None:
        """The left button went down here."""

    def redraw(self) -> None:
        width, height = self.size
        if not (self.display and width and height):
            return
        old, self._strips = self._strips, self.draw(width, height, self.app.current_theme.dark)
        changed = [y for y in range(height) if old[y : y + 1] != self._strips[y : y + 1]]
        if changed:
            self.refresh(Region(0, changed[0], width, changed[-1] - changed[0] + 1))

    def render_line(self, y: int) -> Strip:
        blank = palette.style("", self.app.current_theme.dark)
        if y >= len(self._strips):
            return Strip.blank(self.size.width, blank)
        return self._strips[y].adjust_cell_length(self.size.width, blank)

    def on_resize(self) -> None:
        self.redraw()

    def on_mouse_down(self, event: events.MouseDown) -> None:
        if event.button == 1 and (offset := event.get_content_offset(self)):
            self.clicked(*offset)
            self.repaint()
