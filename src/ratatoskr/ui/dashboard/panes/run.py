"""The Run pane draws a waterfall of the run's threads and turns, with what each used."""

from bisect import bisect_left
from functools import partial
from itertools import islice
from operator import attrgetter

from ratatoskr.analysis.timing.overview import (
    FIGURES,
    Activity,
    activities,
    figures,
    gist,
    name_of,
    spend_in_words,
    spend_of,
)
from ratatoskr.core import units
from ratatoskr.timeline.places import end_of_turn
from ratatoskr.timeline.threads import Branch, branches, root_of
from ratatoskr.timeline.turn import Thread, Turn
from ratatoskr.ui.dashboard.layout.document import Anchor, Document, LazyBlock
from ratatoskr.ui.dashboard.layout.figures import columns
from ratatoskr.ui.dashboard.layout.lines import Fragment, Line, fitted, with_details
from ratatoskr.ui.dashboard.palette import SEVERITY_SIGNS
from ratatoskr.ui.dashboard.panes.pane import Pane, empty
from ratatoskr.ui.dashboard.state import ViewState

_ACTIVITY_CELLS: dict[Activity, Fragment] = {
    "waiting": Fragment("░", "muted"),
    "thinking": Fragment("▒", "keyword"),
    "text": Fragment("█", "good"),
    "tool": Fragment("━", "name"),
}
# Each figure's width, and the narrowest pane that shows it.
_COLUMNS = {"time": (8, 90), "in": (7, 0), "cached": (7, 52), "out": (7, 60), "cost": (9, 34)}
_ROOM_FOR_GISTS = 110
_DEEPEST_INDENT = 6
_PLOT_FROM_ROWS = 14


class RunPane(Pane):
    title = "Run"

    def __init__(self, state: ViewState) -> None:
        super().__init__(state)
        self._roots: list[Thread] = []
        self._threads_seen = 0
        self._picked: tuple[int, Thread] | None = None  # a thread's row, and the position at which it was picked
        self._height = 0
        self._has_other_requests = False
        self._totals = [""] * len(FIGURES)

    def available(self) -> bool:
        return len(self.timeline.turns) > 1

    def is_relevant(self) -> bool:
        return len(self.timeline.threads) > 1 and not (self.state.controls and self.state.controls.can_send)

    def subject(self) -> object:
        return self._current(), len(self.timeline.turns)

    def lines(self, width: int, height: int) -> list[Line]:
        self._height = height
        return super().lines(width, height)

    def show_subject(self, document: Document, height: int) -> None:
        if anchor := self._anchor():
            self.viewport.reveal(document, anchor, height)

    def move(self, count: int) -> None:
        """Go to another row. The cursor goes to the end of a turn."""
        document, anchor = self.document(0), self._anchor()
        if anchor:
            if count > 0:
                passed = islice(document.forward(anchor), count + 1)  # it starts with the current row
            else:
                passed = islice(document.backward(anchor), -count)
            anchors = [at for at, _ in passed]
            group, _, row, _ = anchors[-1] if anchors else anchor
            self._go_to(self._rows(self._roots[group])[row].node)

    def activate(self) -> None:
        if isinstance(node := self._current(), Thread):
            self.state.narrow_to(node)
        else:
            self.state.show_pane("Context")

    def heading(self, width: int) -> list[Line]:
        spend = self.player.ledger.of_run(self.timeline.last)
        self._has_other_requests = spend.other_requests > 0
        self._totals, (first, *others) = figures(spend), spend_in_words(spend)
        lines = with_details([Fragment(first, "bold")], others, width)
        names = [fitted(name, size, right=True) for name, size in self._columns(width)]
        room = self._bar_width(width)
        key = [part for name, cell in _ACTIVITY_CELLS.items() for part in (cell, Fragment(f" {name} ", "muted"))]
        lines += [Line(key)] if self.timeline.has_times else []
        lines += self._context_plot(width) if self._height >= _PLOT_FROM_ROWS else []
        return [*lines, Line([Fragment(" " * (self._name_width() + room + 2) + "".join(names), "muted")])]

    def document(self, width: int) -> Document:
        threads = self.timeline.threads
        self._roots += [thread for thread in threads[self._threads_seen :] if thread.above is None]
        self._threads_seen = len(threads)
        if not self._roots:
            return empty("No turns yet.", width)

        def tree(group: int) -> list[LazyBlock]:
            rows = self._rows(self._roots[group])
            return [LazyBlock(len(rows), lambda index: [self._line(rows[index], width) if width else Line()])]

        return Document(len(self._roots), tree)

    def _rows(self, root: Thread) -> list[Branch]:
        timeline = self.timeline
        key = ("run", root, len(timeline.turns), bool(timeline.turns[-1].lineage))
        return self.state.cached(key, lambda: list(branches(root, timeline.last)), 64 * len(root.turns))

    def _current(self) -> Thread | Turn | None:
        return self._picked[1] if self._picked and self._picked[0] == self.player.position else self.player.turn

    def _anchor(self) -> Anchor | None:
        node = self._current()
        turn = node.turns[0][1] if isinstance(node, Thread) else node
        if turn is None or not turn.lineage:
            return None
        root = root_of(turn)
        row = next((index for index, branch in enumerate(self._rows(root)) if branch.node is node), 0)
        return bisect_left(self._roots, root.number, key=attrgetter("number")), 0, row, 0

    def _go_to(self, node: Thread | Turn) -> None:
        self.player.seek(end_of_turn(self.timeline, node.turns[-1][1] if isinstance(node, Thread) else node))
        self._picked = (self.player.position, node) if isinstance(node, Thread) else None

    def _click(self, node: Thread | Turn) -> None:
        self._go_to(node)
        if isinstance(node, Thread):
            self.state.narrow_to(node)

    def _name_width(self) -> int:
        is_nested = len(self._roots) < len(self.timeline.threads) or self._has_other_requests
        return len(f"turn {len(self.timeline.turns)}") + (6 if is_nested else 4)

    def _columns(self, width: int) -> list[tuple[str, int]]:
        """Choose the figures that the run has, as far as there is room."""
        given = [name for name, cell in zip(FIGURES, self._totals, strict=True) if cell]
        return [(name, size) for name, (size, narrowest) in _COLUMNS.items() if width >= narrowest and name in given]

    def _bar_width(self, width: int) -> int:
        room = width - self._name_width() - 2 - sum(size for _, size in self._columns(width))
        return max(room // 2 if width >= _ROOM_FOR_GISTS else room, 1)

    def _line(self, row: Branch, width: int) -> Line:
        node, last = row.node, self.timeline.last
        is_thread, room = isinstance(node, Thread), self._bar_width(width)
        name = " " * min(row.depth, _DEEPEST_INDENT) + name_of(node)
        role = "heading" if node is self.state.thread else "bold" if is_thread else ""
        fragments = [self._sign(node), Fragment(fitted(name, self._name_width() + 1), role)]
        words = gist(node, last)
        is_plain_http = isinstance(node, Turn) and node.is_plain_http(last)
        if isinstance(node, Turn) and self.timeline.has_times and (width >= _ROOM_FOR_GISTS or not is_plain_http):
            fragments += self._bar(node, room)
        else:
            fragments, words = [*fragments, Fragment(fitted(words, room), "muted")], ""
        cells = dict(zip(FIGURES, figures(spend_of(self.player.ledger, node, last)), strict=True))
        fragments += [Fragment(fitted(cells[name], size, right=True), role) for name, size in self._columns(width)]
        if width >= _ROOM_FOR_GISTS:
            fragments.append(Fragment(f"  {fitted(words, room - 2)}", "muted"))
        if isinstance(node, Turn) and node.position > self.player.position:
            fragments[1:] = [Fragment(fragment.text, "future") for fragment in fragments[1:]]
        return Line(fragments, "cursor" if node is self._current() else "", action=partial(self._click, node))

    def _sign(self, node: Thread | Turn) -> Fragment:
        faults = self.player.faults_of(node, self.timeline.last) if isinstance(node, Turn) else []
        severity = "error" if any(fault.severity == "error" for fault in faults) else "warning"
        return Fragment(SEVERITY_SIGNS[severity], severity) if faults else Fragment(" ")

    def _bar(self, turn: Turn, room: int) -> list[Fragment]:
        timeline, cells = self.timeline, [Fragment(" ")] * room
        origin = timeline.turns[0].request.record.t or 0
        now = max(timeline.clock_at(timeline.last), self.player.now)
        scale = room / max(now - origin, 1)
        for activity, start, end in activities(timeline, turn, timeline.last, now):
            first = min(max(int((start - origin) * scale), 0), room - 1)
            stop = min(int((end - origin) * scale) + 1, room)
            if activity == "tool" and not turn.is_plain_http(
                timeline.last
            ):  # leave the reply its last cell, even if the tool then gets none
                first = min(first + 1, room - 1)
                stop = max(stop, first)
            else:
                stop = max(stop, first + 1)
            cells[first:stop] = [_ACTIVITY_CELLS[activity]] * (stop - first)
        return cells

    def _context_plot(self, width: int) -> list[Line]:
        """Plot the size of the context in each turn of the thread at the cursor, or in a sample of many turns."""
        current = self.player.turn
        if current is None or not current.lineage or not current.thread.is_conversation:
            return []
        if len(turns := current.thread.turns) < 2:
            return []
        count = min(len(turns), width)
        shown = [turns[round(at * (len(turns) - 1) / max(count - 1, 1))][1] for at in range(count)]
        sizes, growth = self._context_sizes(shown)
        lines = [Line([Fragment(f"thread {current.thread.number}'s context: {growth}", "muted")])]
        bar_width = min(width // count, 3)
        roles = ["accent" if turn is current else "name" for turn in shown]
        for row in columns(sizes, 2):
            lines.append(Line([Fragment(cell * bar_width, role) for cell, role in zip(row, roles, strict=True)]))
        return lines

    def _context_sizes(self, turns: list[Turn]) -> tuple[list[int], str]:
        """Return each turn's input tokens, or its bytes if no turn has a count, and their growth in words."""
        tokens = [self.player.ledger.of_turn(turn, self.timeline.last).tokens.input or 0 for turn in turns]
        if any(tokens):
            return tokens, f"{units.amount(tokens[0])} → {units.amount(max(tokens))} tokens"
        sizes = [turn.request.size for turn in turns]
        return sizes, f"{units.size(sizes[0])} → {units.size(max(sizes))}"
