"""What the recorded program printed and raised, and how it ended."""

import shlex
from bisect import bisect_right
from functools import partial

from ratatoskr.core.credentials.detector import without_keys
from ratatoskr.core.records import Exit, Frame, Raised
from ratatoskr.recording.store import program_in
from ratatoskr.timeline.describe import describe_exception, describe_output, describe_record
from ratatoskr.timeline.outcome import Outcome, last_words, outcome_of, output_at
from ratatoskr.timeline.program import own_frame
from ratatoskr.timeline.sources import describe_source
from ratatoskr.timeline.timeline import Kind
from ratatoskr.ui.dashboard.layout.document import Document, LazyBlock, LineBlock
from ratatoskr.ui.dashboard.layout.lines import Fragment, Line, label, paragraph
from ratatoskr.ui.dashboard.panes.pane import BLANK, Pane, clipped, empty, severity_sign
from ratatoskr.ui.dashboard.state import ViewState


def outcome_at_cursor(state: ViewState) -> Outcome | None:
    exits = state.timeline.program.exit
    if not exits.count_at(state.position):
        return None
    position = exits.position_at(state.position)
    return state.cached(("outcome", position), partial(outcome_of, state.timeline, position))


def outcome_lines(state: ViewState, width: int) -> list[Line]:
    """Lay out how the program ended, if it had failed by the cursor. The Output pane has the whole traceback."""
    if (outcome := outcome_at_cursor(state)) is None:
        return []
    role, at = "warning" if outcome.status == "stopped" else "error", outcome.position
    lines = [*BLANK, *paragraph(outcome.sentence, width, f"bold {role}", severity_sign(role), target=at)]
    if outcome.exception and (frame := own_frame(outcome.exception.frames)):
        line = without_keys(state.timeline.program.sources.with_text(frame).text).strip()
        detail = f"{describe_source(frame)}  {line}".rstrip()
    else:
        detail = state.cached(("last words", at), partial(last_words, state.timeline, at))
    return [*lines, *paragraph(clipped(detail), width, "muted", Fragment("  "), target=at)] if detail else lines


def _time(t: int | None) -> Fragment:
    return Fragment("" if t is None else f"{t / 1e6:7.3f} ", "muted")


class OutputPane(Pane):
    title = "Output"
    tail = True

    def available(self) -> bool:
        program = self.timeline.program
        return bool(program.output or program.exceptions or program.exit)

    def heading(self, width: int) -> list[Line]:
        command = program_in(self.timeline.reader.header)
        return [Line([label(f"$ {shlex.join(command)}", "bold", width)])] if command else []

    def source(self) -> Frame | None:
        raised = self.timeline.program.exceptions.at(self.player.position)
        return own_frame(raised.frames) if raised else super().source()

    def document(self, width: int) -> Document:
        program = self.timeline.program
        key = "program", len(program.output), len(program.exceptions), len(program.exit)
        positions = self.state.cached(key, self._positions)
        if not (count := bisect_right(positions, self.player.position)):
            return empty("The program has printed nothing so far.", width)
        return Document(count, lambda index: [self._entry(positions[index], width)])

    def _positions(self) -> list[int]:
        program = self.timeline.program
        return sorted([*program.output, *(at for at, _ in program.exceptions), *(at for at, _ in program.exit)])

    def _entry(self, position: int, width: int) -> LineBlock:
        if self.timeline.kinds[position] == Kind.OUTPUT:
            return self._block(position, width)
        record = self.timeline.entry(position).record
        if isinstance(record, Raised):
            frame = own_frame(record.frames)
            words = f"{'caught' if record.caught else 'raised'} {clipped(describe_exception(record))}"
            words += f" at {describe_source(frame)}" if frame else ""
            return paragraph(
                words, width, "bold warning" if record.caught else "bold error", _time(record.t), target=position
            )
        assert isinstance(record, Exit)
        role = "good" if record.status == 0 else "bold error"
        return paragraph(describe_record(record), width, role, _time(record.t), target=position)

    def _block(self, position: int, width: int) -> LazyBlock:
        output = output_at(self.timeline, position)
        lines = self.state.cached(
            ("output", position), lambda: describe_output(output).removesuffix("\n").split("\n"), len(output.text)
        )
        time = _time(output.t)
        role = "warning" if output.to == "stderr" else ""
        return LazyBlock(len(lines), lambda index: paragraph(clipped(lines[index]), width, role, time, target=position))
