"""The Request pane shows a turn's request, what changed since the turn before, and the response head."""

import difflib
from collections.abc import Callable, Iterator
from functools import partial

from ratatoskr.core import jsontext, units
from ratatoskr.dialects.elements import ParsedRequest
from ratatoskr.timeline.describe import describe_close, describe_response
from ratatoskr.timeline.stream import Stream
from ratatoskr.timeline.timeline import Kind
from ratatoskr.timeline.turn import Turn
from ratatoskr.ui.dashboard.layout.document import START, Document, LazyBlock, LineBlock
from ratatoskr.ui.dashboard.layout.lines import Fragment, Line, label, paragraph, with_details
from ratatoskr.ui.dashboard.panes.pane import BLANK, Pane, clipped, empty, fold, pairs
from ratatoskr.ui.dashboard.state import ViewState

_LONGEST_DIFF = 2000  # lines on either side; difflib is quadratic


def parsed_request(state: ViewState, turn: Turn) -> ParsedRequest | None:
    """Return the turn's request as its dialect reads it, even with the cursor between its head and its body's end."""
    return state.cached(("parsed", turn), turn.request.parse, turn.request.size) if turn.request.is_parsed else None


def _changes(before: ParsedRequest, after: ParsedRequest) -> list[tuple[str, str]]:
    """List the differences in parameters, tools and system prompt, each as a sign and a line."""
    return [*_parameter_changes(before, after), *_tool_changes(before, after), *_system_changes(before, after)]


def _parameter_changes(before: ParsedRequest, after: ParsedRequest) -> Iterator[tuple[str, str]]:
    old = {key: jsontext.dumps(value) for key, value in before.parameters.items()}
    new = {key: jsontext.dumps(value) for key, value in after.parameters.items()}
    for key in old | new:
        if key not in old:
            yield "+", f"{key}: {new[key]}"
        elif key not in new:
            yield "-", f"{key}: {old[key]}"
        elif old[key] != new[key]:
            yield "~", f"{key}: {old[key]} → {new[key]}"


def _tool_changes(before: ParsedRequest, after: ParsedRequest) -> Iterator[tuple[str, str]]:
    old = {tool.name: tool for tool in before.tools}
    new = {tool.name: tool for tool in after.tools}
    for name in old | new:
        if name not in old:
            yield "+", f"tool {name}"
        elif name not in new:
            yield "-", f"tool {name}"
        elif old[name] != new[name]:
            yield "~", f"tool {name}"


def _system_changes(before: ParsedRequest, after: ParsedRequest) -> list[tuple[str, str]]:
    if before.system == after.system:
        return []
    old_lines, new_lines = before.system.splitlines()[:_LONGEST_DIFF], after.system.splitlines()[:_LONGEST_DIFF]
    lines = list(difflib.unified_diff(old_lines, new_lines, n=0, lineterm=""))[2:]
    return [(line[0], f"system: {line[1:]}") for line in lines if line[0] != "@"] or [("~", "system prompt")]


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
        """Choose the stream to show: the current turn's latest, or a side channel's if the cursor is paused on it."""
        stream, turn = self.timeline.stream_at(self.player.position), self.player.turn
        if stream and (not stream.is_side_channel or self.player.mode == "paused" or turn is None):
            return stream
        return turn.streams_at(self.player.position)[-1] if turn else None

    def _blocks(self, stream: Stream, width: int) -> Iterator[LineBlock]:
        request, position = stream.request, self.player.position
        if log := self.timeline.reader.header.log:
            yield paragraph(f"This is rebuilt from {log}, which does not have the request itself.", width, "muted")
        elif request.method:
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
        parsed = parsed_request(self.state, turn) if turn and stream is turn.first_stream else None
        if turn and parsed:
            yield from self._parsed_blocks(turn, parsed, width)
        if size := stream.request_size:

            def body() -> LineBlock:
                data = self.state.cached(("request", stream, size), stream.request_body, size)
                return self.bytes_block((stream, size), data, width)

            yield from self._folding("Body", units.size(size), body, is_open=size < 64 * 1024)

    def _parsed_blocks(self, turn: Turn, parsed: ParsedRequest, width: int) -> Iterator[LineBlock]:
        previous = turn.repeats or turn.continues
        holds_only_news = turn.request.dialect.is_log and turn.request.held_by == "kept"
        if previous and not holds_only_news and (before := parsed_request(self.state, previous)):
            found = self.state.cached(("changes", turn), lambda: _changes(before, parsed))
            count = f"{len(before.messages)} → {units.counted(len(parsed.messages), 'message')}"
            yield BLANK
            title = [Fragment(f"Since turn {previous.number}", "heading")]
            yield with_details(title, [count] if found else [count, "all else the same"], width)
            yield LazyBlock(len(found), lambda index: _change_lines(*found[index], width))
        if parsed.parameters:
            rows = [(key, jsontext.display(value)) for key, value in parsed.parameters.items()]
            yield from self._folding("Parameters", "", lambda: pairs(rows, width))
        if parsed.system:
            size = units.counted(len(parsed.system), "character")
            yield from self._folding("System prompt", size, lambda: self.state.text_block(parsed.system, width))
        if parsed.tools:
            names = ", ".join(tool.name for tool in parsed.tools)
            yield from self._folding("Tools", str(len(parsed.tools)), lambda: self.state.text_block(names, width))

    def _folding(
        self, title: str, detail: str, content: Callable[[], LineBlock], is_open: bool = True
    ) -> Iterator[LineBlock]:
        key = ("request", title)
        is_open ^= key in self.state.toggled
        yield BLANK
        yield fold(is_open, partial(self.state.toggle, key), Fragment(title, "heading"), label(f"  {detail}", "muted"))
        if is_open:
            yield content()

    def activate(self) -> None:
        self.state.toggle(("request", "Body"))
