"""The base class of every pane, and the small layouts that panes share."""

from collections.abc import Callable, Iterable
from itertools import islice
from typing import TypeAlias

import msgspec

from ratatoskr.core import jsontext
from ratatoskr.core.jsontext import Json
from ratatoskr.core.records import Frame
from ratatoskr.timeline.turn import Turn
from ratatoskr.ui.dashboard.layout.document import START, Anchor, Document, LineBlock, Viewport
from ratatoskr.ui.dashboard.layout.lines import Fragment, Line, fitted, label, paragraph
from ratatoskr.ui.dashboard.palette import SEVERITY_SIGNS
from ratatoskr.ui.dashboard.state import ViewState

BLANK = [Line()]
LONGEST_VALUE = 4000  # characters of a value that is laid out whole
LINES_SEARCHED = 1000
Hint: TypeAlias = tuple[str, str]  # the name of a key, and a word or two for what it does


class Pane:
    """One tab of the dashboard. A subclass gives a `title` and a `document`, and overrides what else it needs."""

    digit = 0  # the key that picks it; side channels share 0
    title = ""
    tail = False  # whether it stays at its end as it grows
    copy_width = 10_000  # so that no line is wrapped. A pane that draws to fill its width needs less

    def __init__(self, state: ViewState) -> None:
        self.state = state
        self.player = state.player
        self.timeline = state.timeline
        self.viewport = Viewport(tail=self.tail)
        self._subject: object = None
        self._search: object = None

    def document(self, width: int) -> Document:
        """Return all that the pane shows at the cursor. Each paint asks anew."""
        raise NotImplementedError

    def available(self) -> bool:
        """Whether the recording holds anything for this pane. If not, it has no tab."""
        return True

    def is_relevant(self) -> bool:
        """Whether its group of tabs may bring it to the front just now. A tab that someone picked comes first."""
        return True

    def is_urgent(self) -> bool:
        """Whether it should come before the others that are relevant."""
        return False

    def badge(self) -> list[Fragment]:
        """Return what follows the title in its tab."""
        return []

    def hints(self) -> Iterable[Hint]:
        """Return the keys that are worth knowing in this pane, the most useful first."""
        return ()

    def heading(self, width: int) -> list[Line]:
        """Return the lines that do not scroll."""
        return []

    def subject(self) -> object:
        """Return any value that stands for what the pane shows. When it changes, `show_subject` is called."""
        return None

    def show_subject(self, document: Document, height: int) -> None:
        self.viewport.reset()

    def show_match(self, document: Document, rows: Iterable[tuple[Anchor, Line]], height: int) -> None:
        """When a search has just led here, scroll to the first of `rows` that holds what it found."""
        if (pattern := self.state.pattern) and self.player.search_here:
            for anchor, line in islice(rows, LINES_SEARCHED):
                if pattern.search(line.text):
                    self.viewport.show(document, height)
                    if all(anchor != shown for shown, _ in self.viewport.rows):
                        self.viewport.top = None
                        self.viewport.reveal(document, anchor, height, context=height // 2)
                    return

    def copy(self) -> str:
        """Return the text that the copy key copies."""
        rows = self.document(self.copy_width).forward(START)
        return "\n".join(line.text.rstrip() for _, line in rows)

    def move(self, count: int) -> None:
        """Answer the up and down keys, by `count` lines."""
        self.viewport.scroll(count)

    def activate(self) -> None:
        """Answer the enter key. By default it opens or closes the first thing on screen that folds."""
        for _, line in self.viewport.rows:
            if line.action:
                line.action()
                return

    def other_end(self) -> int | None:
        """Find the entry that the pane's subject came from or went to, such as a call's result."""
        turn, position = self.player.turn, self.player.position
        if turn is None:
            return None
        parent = turn.continues if turn.lineage else None
        answered = [call for call in (parent.calls() if parent else []) if call.answered_in == turn.number]
        calls = [call for call in turn.calls() if call.result and call.position <= position < call.result[0][0]]
        if calls:
            return calls[-1].result[0][0]
        return answered[0].position if answered else None

    def source(self) -> Frame | None:
        """Find the line of code for the edit key: that of a finding at the cursor or in its turn, or the call site."""
        turn = self.player.turn
        reports = [*self.player.reports_about(self.player.position), *(self.player.faults_of(turn) if turn else [])]
        return next(filter(None, map(self.state.source_of, reports)), turn.site if turn else None)

    def turn_to_resend(self) -> Turn | None:
        return self.player.turn

    def click(self, line: Line, column: int) -> None:
        offset = line.offset_at(column)
        target = line.source.position_of(offset) if line.source and offset is not None else line.target
        if line.action:
            self.viewport.hold()
            line.action()
        elif target is not None:
            self.viewport.hold()  # what was clicked stays under the pointer
            self.player.seek(target)
            self._subject = self.subject()

    def lines(self, width: int, height: int) -> list[Line]:
        heading = self.heading(width)[: max(height - 1, 0)]
        document, height = self.document(width), height - len(heading)
        subject, search = self.subject(), self.player.search_here or self._search
        if subject != self._subject or search is not self._search:
            self._subject, self._search = subject, search
            self.show_subject(document, height)
        return [*heading, *self.viewport.show(document, height)]

    def value_block(self, value: Json, width: int, role: str = "") -> LineBlock:
        """Lay out a string as text in `role`, and anything else as indented JSON."""
        if isinstance(value, str):
            return self.state.text_block(value, width, role=role)
        # The value is kept with its text, so that no other can take its id.
        text, _ = self.state.cached(("json", id(value)), lambda: (jsontext.dumps(value, indent=2), value))
        return self.state.text_block(text, width, "code", "json")

    def bytes_block(self, key: object, data: bytes, width: int) -> LineBlock:
        """Lay out a body. JSON is indented, with its numbers and escapes spelled as they came."""
        text, is_json = self.state.cached(("pretty", key), lambda: _pretty(data), len(data))
        return self.state.text_block(text, width, "code", "json") if is_json else self.state.text_block(text, width)


class OpenedPane(Pane):
    """A pane that fills the screen from when something opens it until the viewer goes back."""

    def close(self) -> None:
        """Stop whatever the pane has started."""


def _pretty(data: bytes) -> tuple[str, bool]:
    try:
        jsontext.loads_strict(data)  # indenting costs depth times size, so depth is checked first
        return msgspec.json.format(data, indent=2).decode(), True
    except ValueError:
        return data.decode("utf-8", "replace"), False


def empty(why: str, width: int) -> Document:
    return Document.of(paragraph(why, width, "muted"))


def titled(title: str, detail: str = "") -> list[Line]:
    return [Line([label(title, "heading"), Fragment("  "), Fragment(detail, "muted")])]


def fold(is_open: bool, toggle: Callable[[], None], *title: Fragment) -> list[Line]:
    """Make the line that opens and closes what is below it."""
    return [Line([Fragment("▾ " if is_open else "▸ ", "accent"), *title], action=toggle)]


def severity_sign(severity: str) -> Fragment:
    return Fragment(f"{SEVERITY_SIGNS[severity]} ", severity)


def clipped(text: str) -> str:
    return text if len(text) <= LONGEST_VALUE else f"{text[:LONGEST_VALUE]}…"


def pairs(rows: Iterable[tuple[str, str]], width: int) -> list[Line]:
    """Lay out names and values in two columns."""
    rows = list(rows)
    column = min(max((len(name) for name, _ in rows), default=0), width // 2)
    lines = []
    for name, value in rows:
        if len(name) > column:
            lines += paragraph(clipped(name), width, "muted")
        first = Fragment(fitted(name if len(name) <= column else "", column + 2), "muted")
        lines += paragraph(clipped(value), width, "muted" if value.startswith("not ") else "", first)
    return lines


def pointing_at(position: int, lines: list[Line]) -> list[Line]:
    """Make a click on any of `lines` go to `position`."""
    for line in lines:
        line.target = position
    return lines
