"""A run in the words of OpenTelemetry's GenAI semantic conventions."""

from collections.abc import Iterator
from urllib.parse import urlsplit

from msgspec import Struct
from msgspec.structs import replace

from ratatoskr.analysis.timing.ledger import Ledger, Spend
from ratatoskr.analysis.timing.overview import rows_of
from ratatoskr.core import jsontext
from ratatoskr.core.jsontext import JsonObject
from ratatoskr.core.pointer import lookup
from ratatoskr.core.records import Note
from ratatoskr.dialects import vendors
from ratatoskr.dialects.elements import Message, ParsedRequest
from ratatoskr.dialects.hosts import host_of
from ratatoskr.dialects.vendors import vendor_at
from ratatoskr.timeline.timeline import Timeline
from ratatoskr.timeline.turn import Passage, ToolCall, Turn


class GenAiSpan(Struct):
    """One span. Times are microseconds in the recording, and an attribute that is None is left out."""

    name: str
    start: int | None
    end: int | None
    attributes: JsonObject
    error: str = ""
    is_request: bool = False
    key: str = ""  # names it within the run
    parent: str = ""


def spans_of(timeline: Timeline, turns: list[Turn], *, content: bool) -> Iterator[GenAiSpan]:
    """The tree of the run, each span before those under it. The only turn or thread has nothing around it."""
    if len(turns) == 1:
        yield from _turn_spans(timeline, turns[0], "", content)
        return
    ledger, last = Ledger(timeline), timeline.last
    top = "run" if sum(thread.caller is None for thread in timeline.threads) > 1 else ""
    if top:
        yield _around("run", ledger.of_run(last), {}, top, "")
    for row in rows_of(timeline, last):
        node = row.node
        if isinstance(node, Turn):
            caller = node.caller
            is_own = caller in (None, node.thread.caller)
            above = f"thread {node.thread.number}" if is_own or not caller else _key_of(timeline, caller)
            yield from _turn_spans(timeline, node, above, content)
            continue
        name = node.caller.name.at(last) if node.caller else None
        attributes: JsonObject = {"ratatoskr.thread": node.number}
        if node.turns[0][1].dialect_at(last).span is None:
            attributes |= {"gen_ai.operation.name": "invoke_agent", "gen_ai.agent.name": name}
        title = f"invoke_agent {name or ''}".strip() if len(attributes) > 1 else "session"
        above = _key_of(timeline, node.caller) if node.caller else top
        yield _around(title, ledger.of_thread(node, last), attributes, f"thread {node.number}", above)


def _around(name: str, spend: Spend, attributes: JsonObject, key: str, parent: str) -> GenAiSpan:
    """Tokens are left to the turns, since receivers add up those of all spans."""
    start = None if spend.started is None else round(spend.started * 1e6)
    end = None if start is None else start + round((spend.duration or 0) * 1e6)
    return GenAiSpan(name, start, end, attributes, key=key, parent=parent)


def _key_of(timeline: Timeline, call: ToolCall) -> str:
    """A call with no result has no span, so its turn stands in."""
    has_span = timeline.duration(call, timeline.last) is not None
    return f"turn {call.turn}" + f" call {timeline.turns[call.turn].parts.index(call)}" * has_span


def _turn_spans(timeline: Timeline, turn: Turn, parent: str, content: bool) -> Iterator[GenAiSpan]:
    """A span for the turn, then one for each phase and each tool whose result was seen."""
    whole = replace(_turn(timeline, turn, content), is_request=True, key=f"turn {turn.number}", parent=parent)
    calls = [(call, took) for call in turn.calls() if (took := timeline.duration(call, timeline.last)) is not None]
    tools = [_tool(call, timeline.last, timeline.clock_at(call.result[0][0]), took, content) for call, took in calls]
    if turn.dialect_at(timeline.last).span and tools:  # the request is itself the call
        whole.attributes, whole.error = tools[0].attributes | whole.attributes, whole.error or tools[0].error
        calls = []
    yield whole
    starts = [timeline.time(position) for position, _ in turn.phases]
    for index, ((_, phase), start, end) in enumerate(zip(turn.phases, starts, [*starts[1:], whole.end], strict=False)):
        attributes = {"ratatoskr.phase": phase}
        yield GenAiSpan(f"phase {phase}", start, end, attributes, key=f"{whole.key} phase {index}", parent=whole.key)
    for (call, _), span in zip(calls, tools, strict=False):
        yield replace(span, key=_key_of(timeline, call), parent=whole.key)


def _turn(timeline: Timeline, turn: Turn, content: bool) -> GenAiSpan:
    view, first, last = turn.view(timeline.last), turn.first_stream, turn.streams[-1]
    ask = turn.request.parse() or ParsedRequest()
    dialect = turn.dialect_at(timeline.last)
    operation = "chat" if dialect.is_generic and ask.messages else dialect.operation
    vendor = vendor_at(host_of(first.request.url))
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
        "gen_ai.provider.name": vendor.name if vendor else dialect.provider or dialect.name,
        "gen_ai.conversation.id": (sessions[-1] or None) if sessions else None,
        "gen_ai.request.model": model,
        "gen_ai.request.stream": bool(turn.events or ask.stream) or None,
        **{f"gen_ai.request.{name}": value for name, value in vendors.sampling_settings(ask.parameters).items()},
        "gen_ai.response.model": view.model,
        "gen_ai.response.finish_reasons": [view.finish_reason] if view.finish_reason else None,
        "gen_ai.response.time_to_first_chunk": ((first.first_byte_t or 0) - (start or 0)) / 1e6 if streamed else None,
        "gen_ai.usage.input_tokens": view.tokens.input,
        "gen_ai.usage.cache_read.input_tokens": view.tokens.cached,
        "gen_ai.usage.cache_creation.input_tokens": view.tokens.cache_write,
        "gen_ai.usage.output_tokens": view.tokens.output,
        "gen_ai.usage.reasoning.output_tokens": view.tokens.reasoning,
    }
    name = f"{operation} {model}" if model and operation != "invoke_agent" else operation
    if dialect.span:
        name, attributes = dialect.span(
            ask, [*first.request.headers, *(last.response.headers if last.response else ())]
        )
    elif content:
        attributes |= _content(ask, turn, timeline.last)
    attributes |= {
        **_server(first.request.url),
        "ratatoskr.dialect": view.dialect,
        "ratatoskr.status": view.status,
        "ratatoskr.turn": turn.number,
        "ratatoskr.events": view.events,
    }
    if view.status in ("error", "cut"):
        code = lookup(view.error.raw, "/error/code") if view.error and dialect.span else None
        attributes["error.type"] = str(code or (last.response.status if last.response and last.failed else view.status))
    # A server's error may quote the prompt.
    return GenAiSpan(name, start, end, attributes, view.error.message if view.error and content else "")


def _tool(call: ToolCall, position: int, end: int, took: int, content: bool) -> GenAiSpan:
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
    return GenAiSpan(f"execute_tool {view.name}", end - took, end, attributes, error)


def _server(url: str) -> JsonObject:
    try:
        parts = urlsplit(url)
        port = parts.port or (443 if parts.scheme == "https" else 80)
    except ValueError:
        return {}
    return {"server.address": parts.hostname, "server.port": port} if parts.hostname else {}


def _content(ask: ParsedRequest, turn: Turn, position: int) -> JsonObject:
    parts = [_part(part, position) for part in turn.standing() if getattr(part, "kind", "") not in ("choice", "aside")]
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
