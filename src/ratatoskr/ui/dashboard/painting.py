"""Turns lines into Textual strips, and has the widget that shows them and reports clicks."""

import re
from collections.abc import Callable, Iterable, Sequence

from msgspec import Struct
from rich.segment import Segment
from textual import events
from textual.geometry import Region
from textual.strip import Strip
from textual.widget import Widget

from ratatoskr.timeline.stamped import GrowingText
from ratatoskr.ui.dashboard import palette
from ratatoskr.ui.dashboard.layout.lines import DECORATION, Fragment, Line, width_of, with_role
from ratatoskr.ui.dashboard.state import ViewState


def marked(line: Line, spans: dict[GrowingText, tuple[int, int]], query: re.Pattern[str] | None) -> Sequence[Fragment]:
    """Return a line's fragments, with the characters in `spans` and the matches of `query` highlighted."""
    fragments = line.fragments
    if query:
        for match in query.finditer(line.text):
            fragments = with_role(fragments, match.start(), match.end(), "found")
    if line.source and (span := spans.get(line.source)):
        at = 0
        for fragment in line.fragments:
            start, end = max(span[0] - fragment.offset, 0), min(span[1] - fragment.offset, len(fragment.text))
            if fragment.offset != DECORATION and start < end:
                fragments = with_role(fragments, at + start, at + end, "mark")
            at += len(fragment.text)
    return fragments


class _Strip(Strip):
    """A strip that does not cache itself. Textual's does, and collecting those cycles pauses the screen for 30 ms."""

    __slots__ = ()

    def divide(self, cuts: Iterable[int]) -> Sequence[Strip]:
        cuts = list(cuts)
        return [self] if cuts == [self.cell_length] else super().divide(cuts)


class ScreenRow(Struct):
    """What one row shows: `fragments` on `fill`, between `before` and `after`, which are a cell each or absent."""

    fragments: Sequence[Fragment]
    fill: str = ""
    before: Fragment | None = None
    after: Fragment | None = None

    def strip(self, width: int, dark: bool) -> Strip:
        before, after = (
            [Segment(fragment.text, palette.style(fragment.role, dark))] if fragment else []
            for fragment in (self.before, self.after)
        )
        segments = [
            Segment(fragment.text, palette.style(f"{self.fill} {fragment.role}", dark))
            for fragment in self.fragments
            if fragment.text
        ]
        room = width - len(before) - len(after)
        if room < 0:
            return Strip.blank(width, palette.style("", dark))
        return _Strip(
            [*before, *Segment.adjust_line_length(segments, room, palette.style(self.fill, dark)), *after], width
        )


class Buttons:
    """A row of fragments, some of which do something when clicked."""

    def __init__(self) -> None:
        self.fragments: list[Fragment] = []
        self.width = 0
        self._actions: list[tuple[int, int, Callable[[], object]]] = []

    def add(self, *fragments: Fragment, action: Callable[[], object] | None = None) -> None:
        start = self.width
        self.fragments += fragments
        self.width += width_of(fragments)
        if action:
            self._actions.append((start, self.width, action))

    def pad_to(self, width: int) -> None:
        self.add(Fragment(" " * (width - self.width)))

    def click(self, column: int) -> None:
        for start, end, action in self._actions:
            if start <= column < end:
                action()


class Canvas(Widget):
    """A widget whose subclass gives its rows in `draw`. Only the rows that changed are sent to the terminal."""

    ALLOW_SELECT = False

    def __init__(self, state: ViewState, id: str) -> None:
        super().__init__(id=id)
        self.state, self.player, self.timeline = state, state.player, state.timeline
        self._rows: list[ScreenRow] = []
        self._strips: list[Strip] = []
        self._drawn_for = (0, True)  # width and darkness
        self._dragging: Callable[[int, int], None] | None = None

    def draw(self, width: int, height: int) -> list[ScreenRow]:
        raise NotImplementedError

    def clicked(self, x: int, y: int) -> None:
        """The left button went down here."""

    def start_drag(self, follow: Callable[[int, int], None], x: int, y: int) -> None:
        """Call `follow` with the pointer's place, now and whenever it moves, until the button comes up."""
        self._dragging = follow
        self.capture_mouse()
        follow(x, y)

    def redraw(self) -> None:
        width, height = self.size
        if not (self.display and width and height):
            return
        dark, rows = self.app.current_theme.dark, self.draw(width, height)
        rows += [ScreenRow(())] * (height - len(rows))
        if (width, dark) != self._drawn_for or len(rows) != len(self._rows):
            changed, self._strips = list(range(len(rows))), [Strip([])] * len(rows)
        else:
            changed = [y for y, row in enumerate(rows) if row != self._rows[y]]
        self._rows, self._drawn_for = rows, (width, dark)
        for y in changed:
            self._strips[y] = rows[y].strip(width, dark)
        if changed:
            self.refresh(*(Region(0, y, width, 1) for y in changed))

    def render_lines(self, crop: Region) -> list[Strip]:
        """Skip Textual's pass for borders, padding and opacity. A canvas has none, and it doubles a paint's cost."""
        strips = self._strips[crop.y : crop.bottom]
        strips += [Strip([])] * (crop.height - len(strips))
        if crop.x or crop.width != self._drawn_for[0] or crop.bottom > len(self._strips):
            blank = palette.style("", self._drawn_for[1])
            strips = [strip.crop_extend(crop.x, crop.right, blank) for strip in strips]
        if self.app.no_color:
            for line_filter in self.get_line_filters():
                strips = [strip.apply_filter(line_filter, self.background_colors[1]) for strip in strips]
        return strips

    def on_mouse_move(self, event: events.MouseMove) -> None:
        if self._dragging:
            self._dragging(event.x, event.y)
            self.state.repaint()

    def on_mouse_up(self) -> None:
        self._dragging = None
        self.release_mouse()

    def on_resize(self) -> None:
        self.redraw()

    def on_mouse_down(self, event: events.MouseDown) -> None:
        if event.button == 1 and (offset := event.get_content_offset(self)):
            self.clicked(*offset)
            self.state.repaint()
