"""When things happened in the turn at the cursor: arrivals, a waterfall of phases and tools, and the markers."""

from bisect import bisect_left, bisect_right
from itertools import pairwise

from msgspec.structs import replace

from ratatoskr.analysis.timing.markers import markers, rows
from ratatoskr.core import units
from ratatoskr.timeline.turn import Turn
from ratatoskr.ui.dashboard.layout.document import Document, LazyBlock
from ratatoskr.ui.dashboard.layout.figures import columns, span_bar
from ratatoskr.ui.dashboard.layout.lines import Fragment, Line, fitted
from ratatoskr.ui.dashboard.panes.pane import BLANK, Pane, empty, pairs, titled

_PLOT_ROWS = 3
_DURATION_COLUMN = 9


class TimingPane(Pane):
    title = "Timing"
    copy_width = 120

    def is_relevant(self) -> bool:
        turn = self.player.turn
        return self.timeline.has_times and not (turn and self.player.faults_of(turn))

    def subject(self) -> object:
        return self.player.turn

    def document(self, width: int) -> Document:
        turn, position = self.player.turn, self.player.position
        if turn is None:
            return empty("No turns yet.", width)
        start = self.timeline.time(turn.position)
        if start is None:
            return empty("Timing was not recorded in this file.", width)
        close = turn.streams_at(position)[-1].close_at(position)
        length = max((close.t if close and close.t is not None else self.player.now) - start, 1)
        found = self.state.cached(("markers", turn, position), lambda: markers(self.timeline, turn, position))
        spans = [(*span, "accent") for span in found.phases] + [(*span, "name") for span in found.tools]
        name_width = min(max((len(span[0]) for span in spans), default=0), width // 3)

        def bar(index: int) -> list[Line]:
            name, begun, ended, role = spans[index]
            stop = ended if ended is not None else begun if close else length
            room = max(width - name_width - _DURATION_COLUMN - 1, 1)
            took = units.duration(stop - begun)
            if ended is None:
                took = "no end" if close else f"{took}…"
            drawn = Fragment(span_bar(begun / length, stop / length, room), role)
            figure = Fragment(fitted(took, _DURATION_COLUMN, right=True), "muted")
            return [Line([Fragment(fitted(name, name_width + 1)), drawn, figure])]

        return Document.of(
            LazyBlock(len(spans), bar),
            *([BLANK] if spans else []),
            self._arrivals(turn, start, length, width),
            pairs(rows(replace(found, phases=[], tools=[])), width),
        )

    def _arrivals(self, turn: Turn, start: int, length: int, width: int) -> list[Line]:
        """Draw a bar chart of how many events came when, over the `length` microseconds from `start`."""
        events, count = turn.events, turn.event_count(self.player.position)
        if not count or self.timeline.time(events[0]) is None:
            return []
        clock = self.timeline.clock.__getitem__
        edges = [bisect_left(events, start + length * x / width, 0, count, key=clock) for x in range(width)]
        edges.append(bisect_right(events, start + length, 0, count, key=clock))
        counts = [after - before for before, after in pairwise(edges)]
        total = units.duration(length)
        axis = Fragment("─" * (width - len(total) - 3), "faint")
        return [
            *titled("Arrivals", f"up to {max(counts):,} in {units.duration(length / width)}"),
            *(Line([Fragment(row, "good")]) for row in columns(counts, _PLOT_ROWS)),
            Line([Fragment("0 ", "muted"), axis, Fragment(f" {total}", "muted")]),
            Line(),
        ]
