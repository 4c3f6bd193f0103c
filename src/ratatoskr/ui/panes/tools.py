"""Tool calls as they stream in, and the tools on offer."""

from collections.abc import Iterator

from ratatoskr import units
from ratatoskr.dialects.facts import Tool
from ratatoskr.timeline.turn import ToolCall
from ratatoskr.ui.layout.document import Document, LazyBlock, LineBlock
from ratatoskr.ui.layout.lines import Fragment, Line, label, paragraph, with_details
from ratatoskr.ui.panes.channels import ChannelPane
from ratatoskr.ui.panes.pane import BLANK, Pane, clipped, empty, fold, pointing_at
from ratatoskr.ui.panes.request import ask_of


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


class InventoryPane(ChannelPane):
    """The tools on offer: the server's own list, else MCP's `tools/list`, else those in the request."""

    def available(self) -> bool:
        return super().available() or bool(self.timeline.inventory) or self.timeline.offers_tools

    def document(self, width: int) -> Document:
        if super().available():
            return super().document(width)
        turn = self.player.turn
        ask = ask_of(self.scene, turn) if turn else None
        tools = (ask and ask.tools) or self.timeline.inventory.at(self.player.position)
        if not tools:
            return empty("No tools are on offer at this point.", width)
        return Document(len(tools), lambda index: self._tool(tools[index], width))

    def _tool(self, tool: Tool, width: int) -> Iterator[LineBlock]:
        key = ("schema", tool.name)
        is_open = key in self.scene.refolded
        yield fold(is_open, lambda: self.scene.toggle(key), label(tool.name, "bold name", 200))
        if tool.description:
            yield LazyBlock(1, lambda _: paragraph(clipped(tool.description.strip()), width, "", Fragment("  ")))
        if is_open:
            yield self.value_block(tool.schema, width)
