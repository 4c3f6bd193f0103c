"""What the model was turn in the turn at the cursor, part by part, and where each part came from."""

from functools import partial
from operator import itemgetter

from ratatoskr.core import units
from ratatoskr.core.jsondiff import around_difference
from ratatoskr.timeline.context import (
    describe_cache,
    describe_context,
    earlier_version,
    label_of,
    preview,
    text_of_element,
)
from ratatoskr.timeline.request import Change
from ratatoskr.timeline.turn import Turn
from ratatoskr.ui.dashboard.layout.document import Document, LineBlock
from ratatoskr.ui.dashboard.layout.figures import side_by_side
from ratatoskr.ui.dashboard.layout.lines import Fragment, Line, fitted, paragraph, with_details
from ratatoskr.ui.dashboard.panes.pane import Pane, empty
from ratatoskr.ui.dashboard.scene import Scene

_LOOKS = {
    "kept": (" ", "muted"),
    "new": ("+", "good"),
    "changed": ("~", "warning"),
    "moved": ("↕", "warning"),
    "doubled": ("2", "warning"),
    "dropped": ("−", "error"),
}


class ContextPane(Pane):
    title = "Context"

    def __init__(self, scene: Scene) -> None:
        super().__init__(scene)
        self._turn: Turn | None = None
        self._rows: list[Change | int] = []  # a kept element is only its index
        self._row = 0
        self._opened: set[int] = set()

    def available(self) -> bool:
        return any(turn.request.is_parsed for turn in self.timeline.turns[-64:])

    def subject(self) -> object:
        return self._turn, self._row

    def show_subject(self, document: Document, height: int) -> None:
        if self._rows:
            self.viewport.reveal(document, (self._row, 0, 0, 0), height)

    def move(self, count: int) -> None:
        self._row = min(max(self._row + count, 0), max(len(self._rows) - 1, 0))

    def activate(self) -> None:
        self._opened ^= {self._row}

    def copy(self) -> str:
        return self._text(self._turn, self._change(self._turn, self._row)) if self._turn and self._rows else ""

    def other_end(self) -> int | None:
        return self._change(self._turn, self._row).origin.position if self._turn and self._rows else None

    def point_at(self, pointer: str) -> None:
        """Pick and open the part at or around a pointer into the request."""
        if turn := self._look():
            rows = (row for row in range(len(self._rows)) if not isinstance(self._rows[row], int))
            for row in (*rows, *range(len(self._rows))):
                own = f"{turn.request.pointer(self._change(turn, row))}/"
                if own.startswith(f"{pointer}/") or pointer.startswith(own):
                    self._row, self._opened = row, {row}
                    return

    def heading(self, width: int) -> list[Line]:
        turn = self._look()
        title = [Fragment(f"turn {turn.number}", "heading")] if turn else []
        return with_details(title, describe_context(turn), width) if turn else []

    def document(self, width: int) -> Document:
        if (turn := self._look()) is None:
            return empty("No request that a dialect can read is at the cursor.", width)
        return Document(len(self._rows), lambda row: self._blocks(turn, row, width))

    def _look(self) -> Turn | None:
        turn = self.player.turn
        if turn is None or not turn.request_at(self.player.position):
            self._turn, self._rows = None, []
        elif self._turn is None or self._turn is not turn:
            self._turn = turn
            changed = turn.request.states()
            rows: list[tuple[int, Change | int]] = [(change.index, change) for change in turn.request.changes]
            rows += [(index, index) for index in range(len(turn.request.digests)) if index not in changed]
            self._rows = [row for _, row in sorted(rows, key=itemgetter(0))]
            self._row = next((at for at, row in enumerate(self._rows) if not isinstance(row, int)), 0)
            self._opened = set()
        return self._turn

    def _change(self, turn: Turn, row: int) -> Change:
        found = self._rows[row]
        return Change("kept", found, None, turn.request.origin(found)) if isinstance(found, int) else found

    def _blocks(self, turn: Turn, row: int, width: int) -> list[LineBlock]:
        change = self._change(turn, row)
        each = change.was if change.state == "dropped" and change.was else turn.request.digests[change.index]
        sign, role = _LOOKS[change.state]
        source = f"{'reply' if change.origin.streamed else 'turn'} {change.origin.turn}"
        name = max(width - 22, 8) if width < 56 else 24
        fragments = [
            Fragment(f"{sign} ", f"bold {role}"),
            Fragment(fitted(label_of(each), name), "" if change.state == "kept" else role),
            Fragment(f"{fitted(units.size(each.size), 9, right=True)} {fitted(source, 10)}", "muted"),
            Fragment(fitted(" ".join(preview(each).split()), max(width - name - 22, 0)), "muted"),
        ]
        blocks: list[LineBlock] = [[Line(fragments, "cursor" * (row == self._row), action=partial(self._click, row))]]
        if change.index == turn.request.shared_prefix and (not row or self._change(turn, row - 1).index < change.index):
            blocks.insert(
                0, paragraph(describe_cache(turn, self.player.position), width, "name", Fragment("─ ", "name"))
            )
        if row in self._opened:
            blocks.append(paragraph(f"{change.state} · {turn.request.pointer(change)}", width, "muted", Fragment("  ")))
            text = self._text(turn, change)
            if change.state == "changed" and (was := earlier_version(self.timeline, turn, change)):
                blocks.append(side_by_side(*around_difference(text_of_element(was), text), width))
            blocks += [self.scene.text_block(text, width), [Line()]]
        return blocks

    def _text(self, turn: Turn, change: Change) -> str:
        def read() -> str:
            element = (
                earlier_version(self.timeline, turn, change)
                if change.state == "dropped"
                else turn.request.element(change.index)
            )
            return text_of_element(element) if element else ""

        return self.scene.remembered(("part", turn, change.index, change.was), read)

    def _click(self, row: int) -> None:
        if row == self._row:
            self.activate()
        self._row = row
