"""The Context pane shows what the model was given in the turn at the cursor, and where each part came from."""

from collections.abc import Iterator
from functools import partial

from ratatoskr.analysis.check.findings import versions_of
from ratatoskr.core import units
from ratatoskr.core.records import Frame
from ratatoskr.dialects.elements import Element
from ratatoskr.timeline.context import (
    context_rows,
    describe_cache,
    describe_context,
    describe_origin,
    digest_in_row,
    earlier_version,
    is_held_elsewhere,
    label_of,
    preview,
    source_of_row,
    text_of_element,
)
from ratatoskr.timeline.request import Change
from ratatoskr.timeline.sources import describe_source
from ratatoskr.timeline.turn import Turn
from ratatoskr.timeline.versions import Stretch, compare, paired_lines, shortened
from ratatoskr.ui.dashboard.layout.document import Document, LineBlock
from ratatoskr.ui.dashboard.layout.lines import Fragment, Line, fitted, paragraph, with_details
from ratatoskr.ui.dashboard.layout.versions import form_for, versions_block, versions_heading
from ratatoskr.ui.dashboard.panes.pane import Hint, Pane, clipped, empty
from ratatoskr.ui.dashboard.state import ViewState

_STATE_SIGNS = {
    "kept": (" ", "muted"),
    "new": ("+", "good"),
    "changed": ("~", "warning"),
    "moved": ("↕", "warning"),
    "doubled": ("2", "warning"),
    "dropped": ("−", "error"),
}


class ContextPane(Pane):
    title = "Context"

    def __init__(self, state: ViewState) -> None:
        super().__init__(state)
        self._turn: Turn | None = None
        self._rows: list[Change] = []
        self._row = 0
        self._opened: set[int] = set()

    def available(self) -> bool:
        return any(turn.request.is_parsed for turn in reversed(self.timeline.turns))

    def subject(self) -> object:
        return self._turn, self._row

    def show_subject(self, document: Document, height: int) -> None:
        if self._row in self._opened:  # leave what is open as much room as it can use
            self.viewport.top, self.viewport.held = (self._row, 0, 0, 0), False
        elif self._rows:
            self.viewport.reveal(document, (self._row, 0, 0, 0), height)

    def move(self, count: int) -> None:
        """Go to another part. An open part that is taller than the pane is scrolled through first."""
        if self._row in self._opened and self._goes_on_out_of_sight(count):
            self.viewport.scroll(count)
            return
        self._row = min(max(self._row + count, 0), max(len(self._rows) - 1, 0))

    def _goes_on_out_of_sight(self, direction: int) -> bool:
        if not self.viewport.rows or self.viewport.thumb is None:
            return False
        (top, _), (bottom, _) = self.viewport.rows[0], self.viewport.rows[-1]
        if direction > 0:
            return bottom[0] == self._row and self.viewport.thumb[1] < 1
        return top[0] == self._row and top > (self._row, 0, 0, 0)

    def activate(self) -> None:
        self._opened ^= {self._row}
        self._subject = None  # so that `show_subject` brings the part into view

    def hints(self) -> Iterator[Hint]:
        if self._rows:
            yield from [("open", "close" if self._row in self._opened else "open"), ("system-prompt", "system prompt")]

    def copy(self) -> str:
        return self._text(self._turn, self._rows[self._row]) if self._turn and self._rows else ""

    def other_end(self) -> int | None:
        return self._rows[self._row].origin.position if self._turn and self._rows else None

    def source(self) -> Frame | None:
        if self._turn is None or not self._rows:
            return None
        return source_of_row(self.timeline, self._turn.request, self._rows[self._row]) or self._turn.site

    def point_at(self, pointer: str) -> None:
        """Pick and open the part at or around a pointer into the request."""
        if (turn := self._load_turn()) is None:
            return
        changed_first = sorted(range(len(self._rows)), key=lambda row: self._rows[row].state == "kept")
        for row in changed_first:
            own = f"{turn.request.pointer(self._rows[row])}/"
            if self._rows[row].index >= 0 and (own.startswith(f"{pointer}/") or pointer.startswith(own)):
                self._row, self._opened = row, {row}
                return

    def heading(self, width: int) -> list[Line]:
        turn = self._load_turn()
        title = [Fragment(f"turn {turn.number}", "heading")] if turn else []
        return with_details(title, describe_context(turn), width) if turn else []

    def document(self, width: int) -> Document:
        if (turn := self._load_turn()) is None:
            return empty(self._why_there_is_none(), width)
        return Document(len(self._rows), lambda row: self._blocks(turn, row, width))

    def _why_there_is_none(self) -> str:
        if (turn := self.player.turn) is None:
            return "No request has been sent so far."
        return f"Turn {turn.number} is not a request to a model that a dialect can read. The Request pane shows it."

    def _load_turn(self) -> Turn | None:
        """Return the turn at the cursor if its request was parsed, and list its rows if it is a new one.

        A body that was sent in parts is parsed at its last part, but a finding points at the request's head. So this
        does not ask whether the cursor has passed the whole body.
        """
        turn = self.player.turn
        if turn is None or not turn.request.is_parsed:
            self._turn, self._rows = None, []
        elif turn is not self._turn:
            self._turn, self._rows, self._opened = turn, context_rows(turn.request), set()
            self._row = next((row for row, change in enumerate(self._rows) if change.state != "kept"), 0)
        return self._turn

    def _blocks(self, turn: Turn, row: int, width: int) -> Iterator[LineBlock]:
        change = self._rows[row]
        is_first_at_its_index = row == 0 or self._rows[row - 1].index < change.index
        if change.index == turn.request.shared_prefix and is_first_at_its_index:
            yield paragraph(describe_cache(turn, self.player.position), width, "name", Fragment("─ ", "name"))
        fill = "cursor" if row == self._row else ""
        yield [Line(self._cells(turn, change, width), fill, action=partial(self._click, row))]
        if row in self._opened:
            yield paragraph(
                " · ".join(filter(None, (change.state, turn.request.pointer(change)))), width, "muted", Fragment("  ")
            )
            if source := source_of_row(self.timeline, turn.request, change):
                yield paragraph(clipped(describe_source(source)), width, "name", Fragment("  "))
            text = self._text(turn, change)
            if change.state == "changed" and (was := earlier_version(self.timeline, turn, change)):
                lines = self.state.cached(("changed part", turn, row), partial(_differences, was, text))
                yield versions_heading("was", "sent", form_for(width), width)
                yield versions_block(lines, form_for(width), width)
                yield [Line(), Line([Fragment("all of it, as sent", "heading")])]
            yield self.state.text_block(text, width)
            yield [Line()]

    def _cells(self, turn: Turn, change: Change, width: int) -> list[Fragment]:
        digest = digest_in_row(turn.request, change)
        sign, role = _STATE_SIGNS[change.state]
        origin = describe_origin(self.timeline, change.origin)
        origin_width = 15 if width < 56 else 19
        room = width - origin_width - 12  # for the name and the preview
        name_width = min(max(room, 8), 24)
        return [
            Fragment(f"{sign} ", f"bold {role}"),
            Fragment(fitted(label_of(digest), name_width), "" if change.state == "kept" else role),
            Fragment(f"{fitted(units.size(digest.size), 9, right=True)} {fitted(origin, origin_width)}", "muted"),
            Fragment(fitted(" ".join(preview(digest).split()), max(room - name_width, 0)), "muted"),
        ]

    def _text(self, turn: Turn, change: Change) -> str:
        def read() -> str:
            element = (
                earlier_version(self.timeline, turn, change)
                if is_held_elsewhere(change)
                else turn.request.element(change.index)
            )
            return text_of_element(element) if element else ""

        return self.state.cached(("part", turn, change.index, change.was), read)

    def _click(self, row: int) -> None:
        if row == self._row:
            self.activate()
        self._row = row


def _differences(was: Element, text: str) -> list[list[Stretch]]:
    versions = versions_of(text_of_element(was), text)
    return list(paired_lines(shortened(compare(versions.before, versions.after))))
