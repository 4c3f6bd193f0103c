"""What the recorded program printed, and how it ended."""

from bisect import bisect_right
from functools import partial

from ratatoskr.timeline.describe import describe_output
from ratatoskr.timeline.outcome import Outcome, last_words, outcome_of, output_at
from ratatoskr.ui.dashboard.layout.document import Document, LazyBlock
from ratatoskr.ui.dashboard.layout.lines import Fragment, Line, paragraph
from ratatoskr.ui.dashboard.panes.pane import BLANK, Pane, clipped, empty, severity_sign
from ratatoskr.ui.dashboard.state import ViewState


def outcome_at_cursor(state: ViewState) -> Outcome | None:
    exits = state.timeline.program.exit
    if not exits.count_at(state.position):
        return None
    position = exits.position_at(state.position)
    return state.cached(("outcome", position), partial(outcome_of, state.timeline, position))


def outcome_lines(state: ViewState, width: int) -> list[Line]:
    """Lay out how the program ended, with its traceback, if it had failed by the cursor."""
    if (outcome := outcome_at_cursor(state)) is None:
        return []
    role, at = "warning" if outcome.status == "stopped" else "error", outcome.position
    lines = [*BLANK, *paragraph(outcome.sentence, width, f"bold {role}", severity_sign(role), target=at)]
    if detail := state.cached(("last words", at), partial(last_words, state.timeline, at)):
        lines += paragraph(clipped(detail), width, "muted", Fragment("  "), target=at)
    return lines


class OutputPane(Pane):
    title = "Output"
    tail = True

    def available(self) -> bool:
        return bool(self.timeline.program.output)

    def document(self, width: int) -> Document:
        positions = self.timeline.program.output
        if not (count := bisect_right(positions, self.player.position)):
            return empty("The program has printed nothing so far.", width)
        return Document(count, lambda index: [self._block(positions[index], width)])

    def _block(self, position: int, width: int) -> LazyBlock:
        output = output_at(self.timeline, position)
        lines = self.state.cached(
            ("output", position), lambda: describe_output(output).removesuffix("\n").split("\n"), len(output.text)
        )
        time = Fragment("" if output.t is None else f"{output.t / 1e6:7.3f} ", "muted")
        role = "warning" if output.to == "stderr" else ""
        return LazyBlock(len(lines), lambda index: paragraph(clipped(lines[index]), width, role, time, target=position))
