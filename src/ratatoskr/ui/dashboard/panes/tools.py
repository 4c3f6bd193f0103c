"""Tool calls as they stream in."""

from collections.abc import Iterator

from ratatoskr.core import units
from ratatoskr.timeline.turn import ToolCall
from ratatoskr.ui.dashboard.layout.document import Document, LineBlock
from ratatoskr.ui.dashboard.layout.lines import Fragment, Line, label, with_details
from ratatoskr.ui.dashboard.panes.pane import BLANK, Pane, empty, pointing_at


class ToolsPane(Pane):
    title = "Tools"
    tail = True

    def available(self) -> bool:
        return bool(self.timeline.calls)

    def badge(self) -> list[Fragment]:
        count = self.timeline.calls.count_at(self.player.position)
        return [Fragment(f" {count}", "name")] if count else []

    def subject(self) -> object:
        return self.timeline.calls.count_at(self.player.position)

    def copy(self) -> str:
        call = self.timeline.calls.at(self.player.position)
        return call.arguments.at(self.player.position) if call else ""

    def document(self, width: int) -> Document:
        calls = self.timeline.calls
        count = calls.count_at(self.player.position)
        if not count:
            return empty("No tool has been called so far.", width)
        return Document(count, lambda index: [*[BLANK] * bool(index), *self._call(calls[index][1], width)])

    def _call(self, call: ToolCall, width: int) -> Iterator[LineBlock]:
        position = self.player.position
        result, took = call.result.at(position), self.timeline.duration(call, position)
        if result:
            state = Fragment("failed" if result.failed else "done", "error" if result.failed else "good")
        elif call.ended is not None and call.ended <= position:
            state = Fragment("no result yet", "muted")
        else:
            is_streaming = self.timeline.turns[call.turn].status_at(position) == "streaming"
            state = Fragment("arguments arriving", "accent") if is_streaming else Fragment("unfinished", "warning")
        vendor = call.vendor and "run by the vendor"
        details = [took is not None and units.duration(took), f"turn {call.turn}", vendor, call.id.at(position)]
        title = [label(call.name.at(position) or "tool", "bold name", 200), Fragment("  "), state]
        yield pointing_at(call.position, with_details(title, details, width, [Fragment("◆ ", "name")]))
        yield self.scene.text_block(call.arguments, width, "code", "json")
        if result:
            at = call.result.position_at(position)
            yield [Line([Fragment("↳ error" if result.failed else "↳ result", state.role)], target=at)]
            yield self.value_block(result.result, width, "error" if result.failed else "")
