"""Which pane is in which deck, for the size of the screen, and which one the keys act on."""

from itertools import chain

from textual.app import ComposeResult
from textual.containers import Horizontal, Vertical

from ratatoskr.ui.dashboard.deck import Deck
from ratatoskr.ui.dashboard.panes.pane import Pane
from ratatoskr.ui.dashboard.panes.registry import Panes
from ratatoskr.ui.dashboard.scene import Scene

_ROWS = (("top",), ("left", "right"), ("low-left", "low-right"))
_SIDE_BY_SIDE_COLUMNS = 70
_SEVERAL_COLUMNS = 132
_SEVERAL_ROWS = 30
_THIRD_ROW_ROWS = 40


class Arrangement(Horizontal):
    def __init__(self, scene: Scene) -> None:
        super().__init__()
        self.panes: Panes = Panes(scene)
        self.current: Pane = self.panes.transcript
        self._scene = scene
        self.decks = {name: Deck(scene, self.choose, name) for row in (("main",), *_ROWS) for name in row}
        self._rows = [Horizontal(*(self.decks[name] for name in row), id=f"row-{row[0]}") for row in _ROWS]
        self._side = Vertical(*self._rows, id="side")
        self._chosen: list[Pane] = [self.current]  # the latest last, so each deck keeps what was picked in it

    def compose(self) -> ComposeResult:
        yield self.decks["main"]
        yield self._side

    def choose(self, pane: Pane) -> None:
        self.current = pane
        self._chosen = [*(each for each in self._chosen if each is not pane), pane]

    def choose_titled(self, title: str) -> None:
        self.choose(next((pane for _, pane in self.panes if pane.title == title), self.current))

    def show_part(self, pointer: str) -> None:
        self.panes.context.point_at(pointer)
        self.choose(self.panes.context)

    def choose_next(self, direction: int) -> None:
        """Choose the next or previous pane, in the order in which they stand on screen."""
        order = [pane for deck in self.decks.values() for pane in deck.panes]
        self.choose(order[(order.index(self.current) + direction) % len(order)])

    def choose_numbered(self, digit: int) -> bool:
        """Where several panes share a digit, each press takes the next. False if none has it."""
        panes = [pane for deck in self.decks.values() for pane in deck.panes if pane.digit == digit]
        if panes:
            self.choose(panes[(panes.index(self.current) + 1) % len(panes)] if self.current in panes else panes[0])
        return bool(panes)

    def page(self, direction: int) -> None:
        deck = next(deck for deck in self.decks.values() if self.current in deck.panes)
        self.current.move(direction * max(deck.size.height - 3, 1))

    def redraw(self) -> None:
        placed = [(self._deck_for(home), pane) for home, pane in self.panes]
        for name, deck in self.decks.items():
            deck.panes = [pane for home, pane in placed if home == name]
            picked = [pane for pane in self._chosen if pane in deck.panes]
            urgent = (pane for pane in deck.panes if name not in ("main", "top") and pane.is_urgent())
            suited = chain(urgent, (pane for pane in deck.panes if pane.suits_the_moment()))
            deck.pane = picked[-1] if picked else next(suited, None)
            deck.is_current = deck.pane is self.current and not self._scene.typing
            deck.display = bool(deck.panes)
        for row, names in zip(self._rows, _ROWS, strict=True):
            row.display = any(self.decks[name].panes for name in names)
        self._side.display = any(row.display for row in self._rows)
        self.set_class(self.app.size.width >= _SEVERAL_COLUMNS, "-wide")
        for deck in self.decks.values():
            deck.redraw()

    def _deck_for(self, home: str) -> str:
        width, height = self.app.size
        if self._scene.zoomed or width < _SIDE_BY_SIDE_COLUMNS or home == "main":
            return "main"
        if height < _SEVERAL_ROWS or home == "top":
            return "top"
        if width < _SEVERAL_COLUMNS:
            return "left"
        return home if height >= _THIRD_ROW_ROWS else home.removeprefix("low-")
