"""The request of the turn at the cursor, what changed since the turn that it continues, and the response head."""

import difflib
from collections.abc import Callable, Iterator
from functools import partial

from ratatoskr.core import jsontext, units
from ratatoskr.dialects.elements import ParsedRequest
from ratatoskr.timeline.describe import describe_close, describe_response
from ratatoskr.timeline.entries import Kind
from ratatoskr.timeline.stream import Stream
from ratatoskr.timeline.turn import Turn
from ratatoskr.ui.dashboard.layout.document import START, Document, LazyBlock, LineBlock
from ratatoskr.ui.dashboard.layout.lines import Fragment, Line, label, paragraph, with_details
from ratatoskr.ui.dashboard.panes.pane import BLANK, Pane, clipped, empty, fold, pairs
from ratatoskr.ui.dashboard.scene import Scene

_LONGEST_DIFF = 2000  # lines on either side; difflib is quadratic


def ask_of(scene: Scene, turn: Turn) -> ParsedRequest | None:
    """The turn's request as its dialect reads it, or None if it had not all come at the cursor."""
    if not turn.request_at(scene.position):
        return None
    return scene.remembered(("ask", turn), turn.request.parse, turn.request.size)


def changes(before: ParsedRequest, after: ParsedRequest) -> list[tuple[str, str]]:
    """Each difference in parameters, tools and system prompt, as a sign and a line."""
    found = []
    for key in {**before.parameters, **after.parameters}:
        old, new = (jsontext.dumps(ask.parameters[key]) if key in ask.parameters else None for ask in (before, after))
        if old and new and old != new:
            found.append(("~", f"{key}: {old} → {new}"))
        elif old != new:
            found.append(("+" if new else "-", f"{key}: {new or old}"))
    old_tools, new_tools = ({tool.name: tool for tool in ask.tools} for ask in (before, after))
    for name in {**old_tools, **new_tools}:
        if old_tools.get(name) != new_tools.get(name):
            found.append(("+" if name not in old_tools else "~" if name in new_tools else "-", f"tool {name}"))
    if before.system != after.system:
        old_lines, new_lines = before.system.splitlines()[:_LONGEST_DIFF], after.system.splitlines()[:_LONGEST_DIFF]
        lines = list(difflib.unified_diff(old_lines, new_lines, n=0, lineterm=""))[2:]
        found += [(line[0], f"system: {line[1:]}") for line in lines if line[0] != "@"] or [("~", "system prompt")]
    return found


def _change_lines(sign: str, text: str, width: int) -> list[Line]:
    role = {"+": "good", "-": "error", "~": "warning"}[sign]
    return paragraph(clipped(text), width, role, Fragment(f"{sign} ", "muted"))


class RequestPane(Pane):
    title = "Request"

    def subject(self) -> object:
        return self._stream()

    def show_subject(self, document: Document, height: int) -> None:
        self.viewport.reset()
        if self.player.search_here and self.timeline.kinds[self.player.position] == Kind.REQUEST:
            self.show_match(document, document.forward(START), height)

    def copy(self) -> str:
        stream = self._stream()
        return stream.request_body().decode("utf-8", "replace") if stream else ""

    def document(self, width: int) -> Document:
        stream = self._stream()
        if stream is None:
            return empty("No request so far.", width)
        return Document.of(*self._blocks(stream, width))

    def _stream(self) -> Stream | None:
        """The stream to show: the current turn's latest, or a side channel's if the cursor is paused on it."""
        stream, turn = self.timeline.stream_at(self.player.position), self.player.turn
        if stream and (not stream.is_side_channel or self.player.mode == "paused" or turn is None):
            return stream
        return turn.streams_at(self.player.position)[-1] if turn else None

    def _blocks(self, stream: Stream, width: int) -> Iterator[LineBlock]:
        request, position = stream.request, self.player.position
        if request.method:
            yield paragraph(clipped(request.url), width, "bold", label(f"{request.method} ", "heading", 20))
            yield pairs(request.headers, width)
        else:
            yield paragraph("The request was not recorded in this file.", width, "muted")
        if response := stream.response_at(position):
            yield BLANK
            yield paragraph(describe_response(response), width, "bold error" if stream.failed else "bold good")
            yield pairs(response.headers, width)
        if close := stream.close_at(position):
            yield paragraph(f"{describe_close(close)} · {units.size(stream.size)}", width, "muted")
        turn = None if stream.turn is None else self.timeline.turns[stream.turn]
        ask = ask_of(self.scene, turn) if turn and stream is turn.first_stream else None
        if turn and ask:
            yield from self._ask(turn, ask, width)
        if size := stream.request_size:

            def body() -> LineBlock:
                data = self.scene.remembered(("request", stream, size), stream.request_body, size)
                return self.bytes_block((stream, size), data, width)

            yield from self._folding("Body", units.size(size), body, is_open=size < 64 * 1024)

    def _ask(self, turn: Turn, ask: ParsedRequest, width: int) -> Iterator[LineBlock]:
        previous = turn.repeats or turn.continues
        if previous and (before := ask_of(self.scene, previous)):
            found = self.scene.remembered(("changes", turn), lambda: changes(before, ask))
            count = f"{len(before.messages)} → {units.counted(len(ask.messages), 'message')}"
            yield BLANK
            title = [Fragment(f"Since turn {previous.number}", "heading")]
            yield with_details(title, [count] if found else [count, "all else the same"], width)
            yield LazyBlock(len(found), lambda index: _change_lines(*found[index], width))
        if ask.parameters:
            rows = [(key, jsontext.display(value)) for key, value in ask.parameters.items()]
            yield from self._folding("Parameters", "", lambda: pairs(rows, width))
        if ask.system:
            size = units.counted(len(ask.system), "character")
            yield from self._folding("System prompt", size, lambda: self.scene.text_block(ask.system, width))
        if ask.tools:
            names = ", ".join(tool.name for tool in ask.tools)
            yield from self._folding("Tools", str(len(ask.tools)), lambda: self.scene.text_block(names, width))

    def _folding(
        self, title: str, detail: str, content: Callable[[], LineBlock], is_open: bool = True
    ) -> Iterator[LineBlock]:
        key = ("request", title)
        is_open ^= key in self.scene.refolded
        yield BLANK
        yield fold(is_open, partial(self.scene.toggle, key), Fragment(title, "heading"), label(f"  {detail}", "muted"))
        yield from [content()] if is_open else []

    def activate(self) -> None:
        self.scene.toggle(("request", "Body"))
