"""The Run pane draws a waterfall of the run's threads and turns, with what each used."""

from collections.abc import Iterator
from functools import partial

from ratatoskr.analysis.timing.glance import Activity, Glance, Mark, Node, Order
from ratatoskr.analysis.timing.overview import FIGURES, figures, gist, name_of, spend_in_words, spend_of
from ratatoskr.core import units
from ratatoskr.timeline.places import end_of_turn
from ratatoskr.timeline.timeline import Kind
from ratatoskr.timeline.tree import Branch
from ratatoskr.timeline.turn import Thread, Turn
from ratatoskr.ui.dashboard.layout.document import Document, LazyBlock
from ratatoskr.ui.dashboard.layout.figures import columns
from ratatoskr.ui.dashboard.layout.lines import (
    Fragment,
    Line,
    first_lines,
    fitted,
    paragraph,
    width_of,
    with_details,
)
from ratatoskr.ui.dashboard.palette import SEVERITY_SIGNS
from ratatoskr.ui.dashboard.panes.pane import Hint, Pane, empty
from ratatoskr.ui.dashboard.state import ViewState

_ACTIVITY_CELLS: dict[Activity, Fragment] = {
    "waiting": Fragment("░", "muted"),
    "thinking": Fragment("▒", "keyword"),
    "text": Fragment("█", "good"),
    "tool": Fragment("━", "name"),
}
_MARK_SIGNS: dict[Mark, str] = {"dearest": "$", "slowest": "◔"}
_NEXT_ORDER: dict[Order, Order] = {"start": "cost", "cost": "time", "time": "start"}
# Each figure's width, and the narrowest pane that shows it.
_COLUMNS = {"time": (9, 56), "in": (8, 70), "cached": (7, 110), "out": (7, 110), "cost": (9, 0)}
_BRIEF_BELOW = 56
_ROOM_FOR_GISTS = 70
_DEEPEST_INDENT = 6
_PLOT_FROM_ROWS = 24
_LINES_OF_WHY = 2
_MOST_TURNS_TIMED = 2000  # in a longer run, to total the time after each turn would hold up the keys
_CHANGES_THE_RUN = (Kind.REQUEST, Kind.REQUEST_END, Kind.RESPONSE, Kind.CLOSE, Kind.SENT, Kind.EXIT)


class RunPane(Pane):
    title = "Run"
    copy_width = 120

    def __init__(self, state: ViewState) -> None:
        super().__init__(state)
        self._order: Order = "start"
        self._folds_all: bool | None = None  # None leaves it to the size of the run
        self._toggled: set[Thread] = set()
        self._picked: tuple[int, Thread] | None = None  # a thread's row, and the position at which it was picked
        self._height = 0
        self._glance = Glance(self.timeline, self.player.ledger, [])
        self._seen = (0, 0)  # how many entries and findings the glance was checked against
        self._rows: list[Branch] = []
        self._row_of: dict[Node, int] = {}
        self._name_width = 0
        self._totals = [""] * len(FIGURES)

    def available(self) -> bool:
        return len(self.timeline.turns) > 1

    def is_relevant(self) -> bool:
        has_a_tree = len(self.timeline.threads) > 1 or self.timeline.program.start is not None
        return has_a_tree and not (self.state.controls and self.state.controls.can_send)

    def subject(self) -> object:
        return self._current(), len(self._rows), self._order

    def lines(self, width: int, height: int) -> list[Line]:
        self._height = height
        self._catch_up()
        return super().lines(width, height)

    def show_subject(self, document: Document, height: int) -> None:
        if (node := self._current()) is not None:
            self.viewport.reveal(document, (0, 0, self._row_of[node], 0), height)

    # Keys.

    def move(self, count: int) -> None:
        """Go to another row. The cursor goes to the end of a turn."""
        self._catch_up()
        if self._rows:
            node = self._current()
            row = 0 if node is None else self._row_of[node] + count
            self._go_to(self._rows[min(max(row, 0), len(self._rows) - 1)].node)

    def activate(self) -> None:
        node = self._current()
        if isinstance(node, Thread):
            self._go_to(node)
            self._toggled ^= {node}
            self._list_rows()
        elif node:
            self.state.show_pane("Context" if node.request.is_parsed else "Request")

    def fold_all(self) -> None:
        """Fold every thread, or open them all if any is folded."""
        self._catch_up()
        self._folds_all = not self._has_a_folded_thread()
        self._rearrange()

    def _has_a_folded_thread(self) -> bool:
        return any(isinstance(row.node, Thread) and self._is_folded(row.node) for row in self._rows)

    def sort(self) -> None:
        """Go on to the next order. A sorted list starts at its first row, with its threads folded to compare them."""
        self._catch_up()
        self._order = _NEXT_ORDER[self._order]
        self._folds_all = None if self._order == "start" else True
        self._rearrange()
        if self._order != "start" and self._rows:
            self._go_to(self._rows[0].node)

    def _rearrange(self) -> None:
        self._toggled.clear()
        self._list_rows()
        self.state.show_pane(self.title)

    def hints(self) -> Iterator[Hint]:
        node = self._current()
        if isinstance(node, Thread):
            yield "open", "unfold" if self._is_folded(node) else "fold"
        yield "sort", f"sort by {_NEXT_ORDER[self._order]}"
        if len(self.timeline.threads) > 1:
            yield "fold", "unfold all" if self._has_a_folded_thread() else "fold all"

    def _go_to(self, node: Node) -> None:
        self.player.seek(end_of_turn(self.timeline, node.turns[-1][1] if isinstance(node, Thread) else node))
        self._picked = (self.player.position, node) if isinstance(node, Thread) else None

    def _click(self, node: Node) -> None:
        self._go_to(node)
        if isinstance(node, Thread):
            self.activate()

    # The rows.

    def _catch_up(self) -> None:
        """Sum the run up again if a turn has begun or ended, or a finding has come. A mere delta changes nothing."""
        timeline, player = self.timeline, self.player
        if player.loading and len(timeline) < 1.5 * self._seen[0]:  # or loading a long run would take quadratic time
            return
        (entries, findings), self._seen = self._seen, (len(timeline), -1 if player.loading else len(player.answer()))
        if findings != self._seen[1] or any(timeline.kinds.find(kind, entries) >= 0 for kind in _CHANGES_THE_RUN):
            covering = [] if player.loading else player.checker.reports_of_each_turn()
            self._glance = Glance(timeline, player.ledger, covering)
            self._list_rows()

    def _list_rows(self) -> None:
        self._rows = self._glance.rows(self._order, self._is_folded)
        self._row_of = {row.node: index for index, row in enumerate(self._rows)}
        self._name_width = max(map(len, map(self._name, self._rows)), default=0) + 1

    def _is_folded(self, thread: Thread) -> bool:
        if self._folds_all is None:
            is_folded = self._glance.starts_folded(thread)
        else:
            is_folded = self._folds_all and not self._glance.holds_every_row(thread, self._order)
        return is_folded != (thread in self._toggled)

    def _current(self) -> Node | None:
        """Return the row at the cursor, or the folded thread that hides it."""
        node = self._picked[1] if self._picked and self._picked[0] == self.player.position else self.player.turn
        if node is None:
            return None
        candidates: list[Node] = [node, *self._glance.threads_above(node)]
        return next((shown for shown in candidates if shown in self._row_of), None)

    def _name(self, row: Branch) -> str:
        node, indent = row.node, " " * min(row.depth, _DEEPEST_INDENT)
        if isinstance(node, Thread):
            return f"{indent}{'▸' if self._is_folded(node) else '▾'}{name_of(node)}"
        return indent + name_of(node)

    # Drawing.

    def heading(self, width: int) -> list[Line]:
        """A narrow pane is a short one too, so there the figures give way to the rows."""
        spend, is_brief = self.player.ledger.of_run(self.timeline.last), width < _BRIEF_BELOW
        self._totals, (first, *others) = figures(spend), spend_in_words(spend)
        time, *_, cost = self._totals
        lines = with_details([Fragment(first, "bold")], [time, cost] if is_brief else others, width)
        if not self.player.loading:
            lines += _flowed(self._marks(is_brief), width)
            if why := self._glance.why_no_cost():
                lines += first_lines(paragraph(why, width - 1, "warning"), _LINES_OF_WHY)
            if self.timeline.has_times:
                lines += _flowed(self._legend(is_brief), width)
        if self._height >= _PLOT_FROM_ROWS:
            lines += self._context_plot(width)
        order = "" if self._order == "start" else f" by {self._order}"
        names = "".join(fitted(name, size, right=True) for name, size in self._columns(width))
        start = Fragment(fitted(order, self._left_width() + self._bar_width(width)), "accent")
        return [*lines, Line([start, Fragment(names, "muted")])]

    def _marks(self, is_brief: bool) -> list[list[Fragment]]:
        words = self._glance.describe_marks()
        if is_brief:
            words = {mark: f"{mark} turn {turn.number}" for mark, turn in self._glance.outstanding.items()}
        return [[Fragment(f"{_MARK_SIGNS[mark]} {words[mark]}", "accent")] for mark in words]

    def _legend(self, is_brief: bool) -> list[list[Fragment]]:
        cells = _ACTIVITY_CELLS
        signs = {"model": [cells["thinking"], cells["text"]], "waiting": [cells["waiting"]], "tools": [cells["tool"]]}
        if is_brief or len(self.timeline.turns) > _MOST_TURNS_TIMED:
            return [[*signs[name], Fragment(f" {name}", "muted")] for name in signs]
        totals = self._glance.time_split._asdict().items()
        return [
            [*signs.get(name, []), Fragment(f" {name} {units.duration(time)}", "muted")]
            for name, time in totals
            if time
        ]

    def document(self, width: int) -> Document:
        rows, current = self._rows, self._current()
        if not rows:
            return empty("No turns yet.", width)
        return Document.of(LazyBlock(len(rows), lambda index: [self._line(rows[index], width, current)]))

    def _columns(self, width: int) -> list[tuple[str, int]]:
        """Choose the figures that the run has, as far as there is room. The narrowest pane has one."""
        given = [name for name, cell in zip(FIGURES, self._totals, strict=True) if cell]
        names = [name for name in given if width >= _COLUMNS[name][1]] or given[:1]
        if self._order == "time" and "time" in given and "time" not in names:
            names = ["time"]
        return [(name, _COLUMNS[name][0]) for name in names]

    def _left_width(self) -> int:
        """A row starts with a finding's sign, its name, and its marks."""
        return 1 + self._name_width + len(_MARK_SIGNS)

    def _room(self, width: int) -> int:
        return max(width - self._left_width() - sum(size for _, size in self._columns(width)), 1)

    def _bar_width(self, width: int) -> int:
        if not self.timeline.has_times or width < _ROOM_FOR_GISTS:
            return self._room(width)
        return max(self._room(width) // 2, 1)

    def _line(self, row: Branch, width: int, current: Node | None) -> Line:
        node = row.node
        role = "heading" if node is self.state.thread else "bold" if isinstance(node, Thread) else ""
        sign, marks = self._signs(node)
        fragments = [Fragment(fitted(self._name(row), self._name_width), role), marks, *self._body(node, width, role)]
        if isinstance(node, Turn) and node.position > self.player.position:
            fragments = [Fragment(fragment.text, f"{fragment.role} dim") for fragment in fragments]
        return Line([sign, *fragments], "cursor" if node is current else "", action=partial(self._click, node))

    def _is_an_open_thread(self, node: Node) -> bool:
        """Such a row has no signs and no bar, because the rows beneath it have them."""
        return isinstance(node, Thread) and not self._is_folded(node)

    def _signs(self, node: Node) -> tuple[Fragment, Fragment]:
        """Return the sign of the row's worst finding, and its marks as the dearest or the slowest."""
        if self._is_an_open_thread(node) or self.player.loading:
            return Fragment(" "), Fragment(" " * len(_MARK_SIGNS))
        severity = self._glance.severity_of(node)
        marks = "".join(_MARK_SIGNS[mark] for mark in self._glance.marks_of(node))
        sign = Fragment(SEVERITY_SIGNS[severity], severity) if severity else Fragment(" ")
        return sign, Fragment(marks.ljust(len(_MARK_SIGNS)), "bold accent")

    def _body(self, node: Node, width: int, role: str) -> list[Fragment]:
        """Lay out the bar, the figures and the gist. A gist that has no column of its own takes an unused bar's."""
        last = self.timeline.last
        room, words = self._bar_width(width), gist(node, last)
        if width < _BRIEF_BELOW and isinstance(node, Turn) and node.is_plain_http(last):  # its call's row has its time
            return [Fragment(fitted(words, width - self._left_width()), "muted")]
        gist_width = self._room(width) - room - 2
        if self.timeline.has_times and not self._is_an_open_thread(node):
            bar = self._bar(node, room)
        else:
            bar = [Fragment(fitted("" if gist_width > 0 else words, room), "muted")]
        cells = dict(zip(FIGURES, figures(spend_of(self.player.ledger, node, last)), strict=True))
        numbers = [Fragment(fitted(cells[name], size, right=True), role) for name, size in self._columns(width)]
        return [*bar, *numbers, Fragment(f"  {fitted(words, gist_width)}" if gist_width > 0 else "", "muted")]

    def _bar(self, node: Node, room: int) -> list[Fragment]:
        now = self._glance.end or max(self.timeline.clock_at(self.timeline.last), self.player.now)
        if isinstance(node, Turn):
            return self._cells(node, room, now)
        return self.state.cached(("bar", node, room, now), partial(self._cells, node, room, now))

    def _cells(self, node: Node, room: int, now: int) -> list[Fragment]:
        """Tools are drawn first, so that a reply that is shorter than a cell still shows."""
        cells, origin = [Fragment(" ")] * room, self._glance.start
        scale = room / max(now - origin, 1)
        for activity, start, end in sorted(self._glance.spans_of(node, now), key=lambda span: span.activity != "tool"):
            first = min(max(int((start - origin) * scale), 0), room - 1)
            stop = min(max(round((end - origin) * scale), first + 1), room)
            if isinstance(node, Thread) and (end - start) * scale < 0.5 and cells[first].role:
                continue  # in a thread's bar, that would hide where most of the time went
            cells[first:stop] = [_ACTIVITY_CELLS[activity]] * (stop - first)
        return cells

    def _context_plot(self, width: int) -> list[Line]:
        """Plot the size of the context in each turn of the thread at the cursor, or in a sample of many turns."""
        current = self.player.turn
        if current is None or not current.lineage or not self._glance.is_worth_a_context_plot(current.thread):
            return []
        turns = current.thread.turns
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


def _flowed(items: list[list[Fragment]], width: int) -> list[Line]:
    """Put as many items on each line as fit."""
    lines: list[Line] = []
    for item in items:
        if lines and width_of(longer := [*lines[-1].fragments, Fragment("  "), *item]) <= width:
            lines[-1].fragments = longer
        else:
            lines.append(Line(item))
    return lines
