"""Lists the panes and arranges them in groups of tabs, to suit the size of the screen."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain

from textual.app import ComposeResult
from textual.containers import Horizontal, Vertical

from ratatoskr.analysis.check.findings import Finding
from ratatoskr.core.errors import RatatoskrError, crash_site
from ratatoskr.core.safetext import safe_line
from ratatoskr.dialects.channels import (
    ADMIN,
    BIFROST,
    NAMED_CHANNELS,
    PERSONA,
    TITLES,
    TOOLS,
)
from ratatoskr.timeline.timeline import LOG_CHANNEL
from ratatoskr.timeline.turn import Turn
from ratatoskr.ui.dashboard.layout.lines import Fragment, Line, paragraph, width_of
from ratatoskr.ui.dashboard.painting import Buttons, Canvas, ScreenRow, marked
from ratatoskr.ui.dashboard.panes.channels import CHANNELS_WITHOUT_A_PANE, ChannelPane, PersonaPane
from ratatoskr.ui.dashboard.panes.context import ContextPane
from ratatoskr.ui.dashboard.panes.findings import FindingsPane
from ratatoskr.ui.dashboard.panes.output import OutputPane
from ratatoskr.ui.dashboard.panes.pane import Hint, OpenedPane, Pane
from ratatoskr.ui.dashboard.panes.path import PathPane
from ratatoskr.ui.dashboard.panes.prompt import PromptPane, request_with_the_prompt
from ratatoskr.ui.dashboard.panes.request import RequestPane
from ratatoskr.ui.dashboard.panes.run import RunPane
from ratatoskr.ui.dashboard.panes.timing import TimingPane
from ratatoskr.ui.dashboard.panes.tools import InventoryPane, ToolsPane
from ratatoskr.ui.dashboard.panes.transcript import TranscriptPane
from ratatoskr.ui.dashboard.panes.wire import EventPane, WirePane
from ratatoskr.ui.dashboard.state import ViewState

_PLACED_CHANNELS = {*NAMED_CHANNELS, LOG_CHANNEL, *CHANNELS_WITHOUT_A_PANE}
_MOST_OTHER_CHANNELS = 12
_WHEEL_LINES = 3
_SPACE = Fragment(" ")
_MARGINS = 3  # a space on each side, and the scrollbar
_ROWS = (("top",), ("left", "right"), ("low-left", "low-right"))
_SIDE_BY_SIDE_COLUMNS = 70
_SEVERAL_COLUMNS = 132
_SEVERAL_ROWS = 30
_THIRD_ROW_ROWS = 40


class Panes:
    """Holds every pane, each with the group that it goes in on a large screen. The first nine get a digit key."""

    def __init__(self, state: ViewState) -> None:
        self._state = state
        self._others: dict[str, Pane] = {}
        self.transcript: TranscriptPane = TranscriptPane(state)
        self.context = ContextPane(state)
        self.run = RunPane(state)
        self.opened: list[OpenedPane] = []  # the latest is last
        self._placed: list[tuple[str, Pane]] = [
            ("main", self.transcript),
            ("top", self.run),
            ("top", WirePane(state)),
            ("left", EventPane(state)),
            ("left", self.context),
            ("left", ToolsPane(state)),
            ("top", RequestPane(state)),
            ("right", TimingPane(state)),
            ("right", FindingsPane(state)),
            ("low-left", PersonaPane(state, PERSONA, TITLES[PERSONA])),
            ("low-right", ChannelPane(state, ADMIN, TITLES[ADMIN])),
            ("low-left", ChannelPane(state, BIFROST, TITLES[BIFROST])),
            ("left", InventoryPane(state, TOOLS, TITLES[TOOLS])),
            ("low-right", ChannelPane(state, LOG_CHANNEL, "Log")),
            ("top", OutputPane(state)),
        ]
        for digit, (_, pane) in enumerate(self._placed[:9], 1):
            pane.digit = digit

    def __iter__(self) -> Iterator[tuple[str, Pane]]:
        """Yield the panes that have something to show, each with the name of its group."""
        for channel in self._state.timeline.channels:
            is_new = channel not in _PLACED_CHANNELS and channel not in self._others
            if is_new and len(self._others) < _MOST_OTHER_CHANNELS:
                self._others[channel] = ChannelPane(self._state, channel, safe_line(channel.capitalize(), 16))
        yield from ((group, pane) for group, pane in self._placed if pane.available())
        yield from (("low-right", pane) for pane in self._others.values())
        yield from (("main", pane) for pane in self.opened)


class TabGroup(Canvas):
    """A row of tabs, and below it the pane that is chosen among them."""

    def __init__(self, state: ViewState, choose: Callable[[Pane], None], id: str) -> None:
        super().__init__(state, id)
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
        state, inner = self.state, max(width - _MARGINS, 1)
        try:
            self._lines = self.pane.lines(inner, height - 1)
            thumb = self.pane.viewport.thumb
        except Exception as error:  # one pane's fault must not take the rest, or the capture, with it
            self.has_failed |= not isinstance(error, RatatoskrError)
            why = str(error) if isinstance(error, RatatoskrError) else f"This pane failed: {crash_site(error)}."
            self._lines, thumb = paragraph(why, inner, "error"), None
        is_paused = state.player.mode == "paused"
        spans = {text: (start, end) for _, text, start, end in state.added_by(state.position)} if is_paused else {}
        query = state.pattern
        lines = self._lines + [Line()] * (height - 1 - len(self._lines))
        return [
            ScreenRow(self._tab_row(width).fragments),
            *(
                ScreenRow(marked(line, spans, query), line.fill, _SPACE, _scrollbar(y, len(lines), thumb))
                for y, line in enumerate(lines)
            ),
        ]

    def _tab_row(self, width: int) -> Buttons:
        """Draw as many tabs as fit around the chosen one."""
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


class PaneGrid(Horizontal):
    """Decides which pane is in which group for the size of the screen, and which one the keys act on."""

    def __init__(self, state: ViewState) -> None:
        super().__init__()
        self.panes: Panes = Panes(state)
        self.current: Pane = self.panes.transcript
        self._state = state
        self.groups = {name: TabGroup(state, self.choose, name) for row in (("main",), *_ROWS) for name in row}
        self._rows = [Horizontal(*(self.groups[name] for name in row), id=f"row-{row[0]}") for row in _ROWS]
        self._side = Vertical(*self._rows, id="side")
        self._chosen: list[Pane] = [self.current]  # the latest is last; each group keeps what was picked in it
        self._before_opening: tuple[Pane, bool] = self.current, False  # the pane and the zoom to go back to

    def compose(self) -> ComposeResult:
        yield self.groups["main"]
        yield self._side

    def choose(self, pane: Pane) -> None:
        self.current = pane
        self._chosen = [*(other for other in self._chosen if other is not pane), pane]

    def choose_titled(self, title: str) -> None:
        self.choose(next((pane for _, pane in self.panes if pane.title == title), self.current))

    def open(self, pane: OpenedPane) -> None:
        """Fill the screen with a pane. It takes the place of an open one of its kind."""
        if not self.panes.opened:
            self._before_opening = self.current, self._state.zoomed
        for other in [other for other in self.panes.opened if type(other) is type(pane)]:
            self._close(other)
        self.panes.opened.append(pane)
        self._state.zoomed = True
        self.choose(pane)

    def go_back(self) -> None:
        """Close the latest opened pane or, after a look at another pane, return to it."""
        opened = self.panes.opened
        if self.current is opened[-1]:
            self._close(opened[-1])
        if opened:
            self.choose(opened[-1])
            if isinstance(opened[-1], PathPane) and (finding := self._state.player.picked):
                self._state.player.pick(finding)  # the cursor may have gone to its origin
        else:
            pane, self._state.zoomed = self._before_opening
            self.choose(pane)

    def _close(self, pane: OpenedPane) -> None:
        pane.close()
        self.panes.opened.remove(pane)
        self._chosen = [other for other in self._chosen if other is not pane]

    def on_unmount(self) -> None:
        for pane in self.panes.opened:
            pane.close()

    def show_path(self, finding: Finding) -> None:
        self._state.player.pick(finding)
        if finding.blame:  # so that Context, if someone looks, is at the part at fault
            self.panes.context.point_at(finding.blame.pointer)
        self.open(PathPane(self._state))

    def show_prompt(self, turn: Turn | None) -> None:
        if turn and (request := request_with_the_prompt(turn)):
            self.open(PromptPane(self._state, turn, request))
        else:
            self._state.player.message = "the request at the cursor has no system prompt"

    def hints(self) -> list[Hint]:
        back = [("leave", "back")] if self.panes.opened else []
        return [*back, *self.current.hints()]

    def choose_next(self, direction: int) -> None:
        """Choose the next or previous pane, in the order in which they stand on screen."""
        order = [pane for group in self.groups.values() for pane in group.panes]
        self.choose(order[(order.index(self.current) + direction) % len(order)])

    def choose_numbered(self, digit: int) -> bool:
        """Where several panes share a digit, each press takes the next. Return False if no pane has it."""
        panes = [pane for group in self.groups.values() for pane in group.panes if pane.digit == digit]
        if panes:
            self.choose(panes[(panes.index(self.current) + 1) % len(panes)] if self.current in panes else panes[0])
        return bool(panes)

    def page(self, direction: int) -> None:
        group = next(group for group in self.groups.values() if self.current in group.panes)
        self.current.move(direction * max(group.size.height - 3, 1))

    def redraw(self) -> None:
        placed = [(self._group_for(home), pane) for home, pane in self.panes]
        for name, group in self.groups.items():
            group.panes = [pane for home, pane in placed if home == name]
            picked = [pane for pane in self._chosen if pane in group.panes]
            urgent = (pane for pane in group.panes if name not in ("main", "top") and pane.is_urgent())
            relevant = chain(urgent, (pane for pane in group.panes if pane.is_relevant()))
            group.pane = picked[-1] if picked else next(relevant, None)
            group.is_current = group.pane is self.current and not self._state.typing
            group.display = bool(group.panes)
        for row, names in zip(self._rows, _ROWS, strict=True):
            row.display = any(self.groups[name].panes for name in names)
        self._side.display = any(row.display for row in self._rows)
        self.set_class(self.app.size.width >= _SEVERAL_COLUMNS, "-wide")
        for group in self.groups.values():
            group.redraw()

    def _group_for(self, home: str) -> str:
        width, height = self.app.size
        if self._state.zoomed or width < _SIDE_BY_SIDE_COLUMNS or home == "main":
            return "main"
        if height < _SEVERAL_ROWS or home == "top":
            return "top"
        if width < _SEVERAL_COLUMNS:
            return "left"
        return home if height >= _THIRD_ROW_ROWS else home.removeprefix("low-")
