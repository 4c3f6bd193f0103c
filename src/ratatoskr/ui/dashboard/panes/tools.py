"""The Tools pane shows tool calls as they stream in, and the Inventory pane lists the tools on offer."""

from collections.abc import Iterator
from operator import itemgetter

from msgspec import to_builtins
from rich.cells import cell_len

from ratatoskr.analysis.timing.overview import gist
from ratatoskr.core import jsontext, units
from ratatoskr.core.jsontext import Json, JsonObject
from ratatoskr.timeline.places import end_of_turn
from ratatoskr.timeline.timeline import Kind
from ratatoskr.timeline.tree import turn_above
from ratatoskr.timeline.turn import ToolCall, Turn
from ratatoskr.ui.dashboard.layout.document import Document, LazyBlock, LineBlock
from ratatoskr.ui.dashboard.layout.figures import tree
from ratatoskr.ui.dashboard.layout.lines import Fragment, Line, fitted, label, with_details
from ratatoskr.ui.dashboard.panes.channels import ChannelPane
from ratatoskr.ui.dashboard.panes.pane import BLANK, Pane, empty, fold, pointing_at
from ratatoskr.ui.dashboard.panes.request import parsed_request

_WIDEST, _NARROWEST, _LONGEST_CELL = 28, 12, 300
_MOST_COLUMNS = 8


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
        return Document(count, lambda index: self._call(calls[index][1], width, is_first=index == 0))

    def _call(self, call: ToolCall, width: int, *, is_first: bool) -> Iterator[LineBlock]:
        if not is_first:
            yield BLANK
        position = self.player.position
        result, took = call.result.at(position), self.timeline.duration(call, position)
        if result:
            status = Fragment("failed" if result.failed else "done", "error" if result.failed else "good")
        elif call.ended is not None and call.ended <= position:
            status = Fragment("no result yet", "muted")
        else:
            is_streaming = self.timeline.turns[call.turn].status_at(position) == "streaming"
            status = Fragment("arguments arriving", "accent") if is_streaming else Fragment("unfinished", "warning")
        vendor = call.vendor and "run by the vendor"
        details = [took is not None and units.duration(took), f"turn {call.turn}", vendor, call.id.at(position)]
        title = [label(call.name.at(position) or "tool", "bold name", 200), Fragment("  "), status]
        yield pointing_at(call.position, with_details(title, details, width, [Fragment("◆ ", "name")]))
        yield self.state.text_block(call.arguments, width, "code", "json")
        caused = sorted([*call.requests.upto(position), *call.started.upto(position)], key=itemgetter(0))
        yield LazyBlock(len(caused), lambda index: self._caused(caused[index][1], width))
        if result:
            at = call.result.position_at(position)
            yield [Line([Fragment("↳ error" if result.failed else "↳ result", status.role)], target=at)]
            yield self.value_block(result.result, width, "error" if result.failed else "")

    def _caused(self, turn: Turn, width: int) -> list[Line]:
        """Lay out a request that the tool made, or the first turn of a sub-agent that it started."""
        position = self.player.position
        words = gist(turn if turn_above(turn) or turn.is_plain_http(position) else turn.thread, position)
        start, end = turn.times_at(position)
        took = units.duration(end - start) if start is not None and end is not None else ""
        role = "error" if turn.has_failed(position) else ""
        details = [turn.is_plain_http(position) and took, f"turn {turn.number}"]
        lines = with_details([label(words, role)], details, width, [Fragment("→ ", "name")])
        return pointing_at(end_of_turn(self.timeline, turn), lines)


class ToolTable:
    """The name comes first, and the column with the longest text last, with the room that is left."""

    def __init__(self, tools: list[JsonObject], width: int) -> None:
        self.tools = tools
        self.rows = [{key: _cell(value) for key, value in tool.items()} for tool in tools]
        sizes: dict[str, int] = {}
        for row in self.rows:
            sizes |= {key: max(sizes.get(key, cell_len(key)), cell_len(text)) for key, text in row.items() if text}
        first, *others = sorted(sizes, key=lambda key: key != "name")[:_MOST_COLUMNS] or ["name"]
        last = "description" if "description" in others else max(others, key=sizes.__getitem__, default=None)
        self.columns = {first: min(sizes.get(first, 4), max(width // 2, 1)) if others else width}
        room = width - self.columns[first] - 2
        for key in others:
            if key != last and (size := min(sizes[key], _WIDEST)) + 2 + min(sizes[last or key], 2 * _NARROWEST) <= room:
                self.columns[key], room = size, room - size - 2
        if last and room > 0:
            self.columns[last] = room

    def cells(self, row: dict[str, str], first_role: str, role: str) -> list[Fragment]:
        roles = [first_role, *[role] * len(self.columns)]
        cells = (fitted(row.get(key, ""), size) + "  " for key, size in self.columns.items())
        return list(map(Fragment, cells, roles))


class InventoryPane(ChannelPane):
    """Shows the server's own list of tools, or else the tools in the request, or else MCP's `tools/list`."""

    def available(self) -> bool:
        return super().available() or bool(self.timeline.inventory) or self.timeline.offers_tools

    def heading(self, width: int) -> list[Line]:
        table = self._table(width)
        names = table and table.cells({key: key for key in table.columns}, "muted", "muted")
        return [*super().heading(width), *([Line([Fragment("  "), *names])] if names else [])]

    def document(self, width: int) -> Document:
        if table := self._table(width):
            return Document(len(table.rows), lambda index: self._tool(table, index, width))
        return super().document(width) if super().available() else empty("No tools are on offer at this point.", width)

    def _table(self, width: int) -> ToolTable | None:
        if super().available():
            replies = self.recent(self.channel, Kind.DOCUMENT)
            source: Json = self.value_at(replies[-1]) if replies else None
        else:
            parsed = parsed_request(self.state, turn) if (turn := self.player.turn) else None
            offered = parsed and self.state.cached(("offered", turn), lambda: parsed.tools)
            source = offered or self.timeline.inventory.at(self.player.position)

        def make() -> tuple[ToolTable | None, Json]:  # the source is kept, so that no other can take its id
            tools = _listed_in(to_builtins(source))
            return ToolTable(tools, width - 2) if tools else None, source

        return self.state.cached(("inventory", id(source), width), make)[0]

    def _tool(self, table: ToolTable, index: int, width: int) -> Iterator[LineBlock]:
        key = ("tool", index, *list(table.rows[index].values())[:1])
        is_open = key in self.state.toggled
        yield fold(is_open, lambda: self.state.toggle(key), *table.cells(table.rows[index], "bold name", ""))
        if is_open:
            yield tree(table.tools[index], width)


def _listed_in(value: Json) -> list[JsonObject]:
    """Find the tools in a reply: its longest list, or else an object that has an object for each name."""
    members = jsontext.as_object(value)
    if lists := [item for item in (value, *members.values()) if isinstance(item, list)]:
        return [item if isinstance(item, dict) else {"name": item} for item in max(lists, key=len)]
    is_by_name = all(isinstance(item, dict) for item in members.values())
    return [{"name": name, **item} for name, item in members.items()] if is_by_name else []


def _cell(value: Json) -> str:
    """A JSON Schema is shown as its properties, with a `?` after item that is optional."""
    if isinstance(value, dict) and ("properties" in value or value.get("type") == "object"):
        required = jsontext.as_list(value.get("required"))
        value = [name if name in required else f"{name}?" for name in jsontext.as_object(value.get("properties"))]
    text = ", ".join(map(jsontext.display, value)) if isinstance(value, list) else jsontext.display(value)
    return "" if value is None else " ".join(text[:_LONGEST_CELL].split())
