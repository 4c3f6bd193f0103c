"""A turn in the words of OpenTelemetry's GenAI semantic conventions."""

from collections.abc import Iterator
from urllib.parse import urlsplit

from msgspec import Struct

from ratatoskr import jsontext
from ratatoskr.dialects import vendors
from ratatoskr.dialects.elements import Ask, Message
from ratatoskr.jsontext import JsonObject
from ratatoskr.recording.records import Note
from ratatoskr.timeline.timeline import Timeline
from ratatoskr.timeline.turn import Passage, ToolCall, Turn


class GenAiSpan(Struct):
    """One span. Times are microseconds in the recording, and an attribute that is None is left out."""

    name: str
    start: int | None
    end: int | None
    attributes: JsonObject
    error: str = ""


def spans_of(timeline: Timeline, turn: Turn, *, content: bool) -> Iterator[GenAiSpan]:
    """A span for the turn, then one for each phase and each tool whose result was seen."""
    whole = _turn(timeline, turn, content)
    yield whole
    starts = [timeline.time(position) for position, _ in turn.phases]
    for (_, phase), start, end in zip(turn.phases, starts, [*starts[1:], whole.end], strict=False):
        yield GenAiSpan(f"phase {phase}", start, end, {"ratatoskr.phase": phase})
    for call in turn.calls():
        if (took := timeline.duration(call, timeline.last)) is not None:
            end = timeline.clock_at(call.result[0][0])
            yield _tool(call, timeline.last, end - took, end, content)


def _turn(timeline: Timeline, turn: Turn, content: bool) -> GenAiSpan:
    view, first, last = turn.view(timeline.last), turn.streams[0], turn.streams[-1]
    ask = timeline.ask(first) or Ask()
    dialect = turn.dialect_at(timeline.last)
    operation = "chat" if dialect.is_generic and ask.messages else dialect.operation  # an HTTP error shows no dialect
    model = vendors.model_asked_for(first.request.url, ask.parameters)
    start = first.request.t
    end = None if start is None else timeline.clock_at(last.close_position or max([turn.position, *turn.events[-1:]]))
    streamed = bool(turn.events) and start is not None and first.first_byte_t is not None
    sessions = [
        note.text for _, note in timeline.notes.upto(turn.events[0] if turn.events else turn.position)
        if isinstance(note, Note) and note.kind == "session"
    ]  # fmt: skip
    attributes: JsonObject = {
        "gen_ai.operation.name": operation,
        "gen_ai.provider.name": dialect.provider or dialect.name,
        "gen_ai.conversation.id": sessions[-1] if sessions else None,
        "gen_ai.request.model": model,
        "gen_ai.request.stream": bool(turn.events or ask.stream) or None,
        **{f"gen_ai.request.{name}": value for name, value in vendors.sampling_settings(ask.parameters).items()},
        "gen_ai.response.model": view.model,
        "gen_ai.response.finish_reasons": [view.finish_reason] if view.finish_reason else None,
        "gen_ai.response.time_to_first_chunk": ((first.first_byte_t or 0) - (start or 0)) / 1e6 if streamed else None,
        "gen_ai.usage.input_tokens": view.usage and dialect.input_tokens(view.usage),
        "gen_ai.usage.output_tokens": view.usage and view.usage.output_tokens,
        **_server(first.request.url),
        "ratatoskr.dialect": view.dialect,
        "ratatoskr.status": view.status,
        "ratatoskr.turn": turn.number,
        "ratatoskr.events": view.events,
    }
    if view.status in ("error", "cut"):
        attributes["error.type"] = str(last.response.status) if last.response and last.failed else view.status
    if content:
        attributes |= _content(ask, turn, timeline.last)
    name = f"{operation} {model}" if model and operation != "invoke_agent" else operation
    # A server's error may quote the prompt.
    return GenAiSpan(name, start, end, attributes, view.error.message if view.error and content else "")


def _tool(call: ToolCall, position: int, start: int, end: int, content: bool) -> GenAiSpan:
    view = call.view(position)
    attributes: JsonObject = {
        "gen_ai.operation.name": "execute_tool",
        "gen_ai.tool.name": view.name,
        "gen_ai.tool.call.id": view.id,
        "gen_ai.tool.call.arguments": view.arguments_raw if content else None,
        "gen_ai.tool.call.result": jsontext.display(view.result) if content and not view.failed else None,
    }
    if view.failed:
        attributes["error.type"] = "tool_error"
    error = jsontext.display(view.result) if content and view.failed else ""
    return GenAiSpan(f"execute_tool {view.name}", start, end, attributes, error)


def _server(url: str) -> JsonObject:
    try:
        parts = urlsplit(url)
        port = parts.port or (443 if parts.scheme == "https" else 80)
    except ValueError:
        return {}
    return {"server.address": parts.hostname, "server.port": port} if parts.hostname else {}


def _content(ask: Ask, turn: Turn, position: int) -> JsonObject:
    parts = [_part(part, position) for part in turn.parts if not (isinstance(part, Passage) and part.choice)]
    others = [[_part(passage, position)] for passage in turn.passages("choice")]
    values = {
        "gen_ai.system_instructions": [{"type": "text", "content": ask.system}] if ask.system else [],
        "gen_ai.input.messages": [_message(message) for message in ask.messages],
        "gen_ai.output.messages": [{"role": "assistant", "parts": each} for each in [parts, *others] if each],
    }
    return {key: jsontext.dumps(value, compact=True) for key, value in values.items() if value}


def _message(message: Message) -> JsonObject:
    part: JsonObject = {"type": "text", "content": message.text}
    if result := message.result:
        part = {"type": "tool_call_response", "id": result.key or None, "response": result.result}
    return {"role": message.role, "parts": [part]}


def _part(part: Passage | ToolCall, position: int) -> JsonObject:
    if isinstance(part, Passage):
        return {"type": "reasoning" if part.kind == "thinking" else "text", "content": part.text.at(position)}
    view = part.view(position)
    return {"type": "tool_call", "id": view.id, "name": view.name, "arguments": view.arguments}
