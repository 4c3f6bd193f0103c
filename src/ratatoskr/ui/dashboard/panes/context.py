"""What the model was given in the turn at the cursor, part by part, and where each part came from."""

from functools import partial
from operator import itemgetter

from ratatoskr.core import units
from ratatoskr.core.jsondiff import around_difference
from ratatoskr.timeline.context import Change
from ratatoskr.timeline.describe import describe_cache, describe_context
from ratatoskr.timeline.given import Given, label_of, preview, text_of_element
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
        self._given: Given | None = None
        self._rows: list[Change | int] = []  # a kept element is only its index
        self._row = 0
        self._opened: set[int] = set()

    def available(self) -> bool:
        return any(turn.context for turn in self.timeline.turns[-64:])

    def subject(self) -> object:
        return self._given, self._row

    def show_subject(self, document: Document, height: int) -> None:
        if self._rows:
            self.viewport.reveal(document, (self._row, 0, 0, 0), height)

    def move(self, count: int) -> None:
        self._row = min(max(self._row + count, 0), max(len(self._rows) - 1, 0))

    def activate(self) -> None:
        self._opened ^= {self._row}

    def copy(self) -> str:
        return self._text(self._given, self._change(self._given, self._row)) if self._given and self._rows else ""

    def other_end(self) -> int | None:
        return self._change(self._given, self._row).origin.position if self._given and self._rows else None

    def point_at(self, pointer: str) -> None:
        """Pick and open the part at or around a pointer into the request."""
        if given := self._look():
            rows = (row for row in range(len(self._rows)) if not isinstance(self._rows[row], int))
            for row in (*rows, *range(len(self._rows))):
                own = f"{given.pointer(self._change(given, row))}/"
                if own.startswith(f"{pointer}/") or pointer.startswith(own):
                    self._row, self._opened = row, {row}
                    return

    def heading(self, width: int) -> list[Line]:
        given = self._look()
        title = [Fragment(f"turn {given.turn.number}", "heading")] if given else []
        return with_details(title, describe_context(given), width) if given else []

    def document(self, width: int) -> Document:
        if (given := self._look()) is None:
            return empty("No request that a dialect can read is at the cursor.", width)
        return Document(len(self._rows), lambda row: self._blocks(given, row, width))

    def _look(self) -> Given | None:
        turn = self.player.turn
        if turn is None or not turn.asked.at(self.player.position):
            self._given, self._rows = None, []
        elif self._given is None or self._given.turn is not turn:
            self._given = given = Given(self.timeline, turn)
            changed = given.context.states()
            rows: list[tuple[int, Change | int]] = [(change.index, change) for change in given.context.changes]
            rows += [(index, index) for index in range(len(given.digests)) if index not in changed]
            self._rows = [row for _, row in sorted(rows, key=itemgetter(0))]
            self._row = next((at for at, row in enumerate(self._rows) if not isinstance(row, int)), 0)
            self._opened = set()
        return self._given

    def _change(self, given: Given, row: int) -> Change:
        found = self._rows[row]
        return Change("kept", found, None, given.context.origin(found)) if isinstance(found, int) else found

    def _blocks(self, given: Given, row: int, width: int) -> list[LineBlock]:
        change = self._change(given, row)
        each = change.was if change.state == "dropped" and change.was else given.digests[change.index]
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
        if change.index == given.shared_prefix and (not row or self._change(given, row - 1).index < change.index):
            blocks.insert(
                0, paragraph(describe_cache(given, self.player.position), width, "name", Fragment("─ ", "name"))
            )
        if row in self._opened:
            blocks.append(paragraph(f"{change.state} · {given.pointer(change)}", width, "muted", Fragment("  ")))
            text = self._text(given, change)
            if change.state == "changed" and (was := given.earlier(change)):
                blocks.append(side_by_side(*around_difference(text_of_element(was), text), width))
            blocks += [self.scene.text_block(text, width), [Line()]]
        return blocks

    def _text(self, given: Given, change: Change) -> str:
        def read() -> str:
            element = given.earlier(change) if change.state == "dropped" else given.element(change.index)
            return text_of_element(element) if element else ""

        return self.scene.remembered(("part", given.turn, change.index, change.was), read)

    def _click(self, row: int) -> None:
        if row == self._row:
            self.activate()
        self._row = row
