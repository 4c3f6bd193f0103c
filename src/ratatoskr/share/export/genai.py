"""Describes a run as spans, following OpenTelemetry's GenAI semantic conventions. otlp.py encodes and sends them."""

from collections.abc import Iterator
from itertools import groupby
from operator import attrgetter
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
from ratatoskr.dialects.elements import Element, ParsedRequest
from ratatoskr.dialects.hosts import host_of
from ratatoskr.dialects.tokens import Tokens
from ratatoskr.dialects.vendors import vendor_at
from ratatoskr.timeline.timeline import Timeline
from ratatoskr.timeline.tree import turn_above
from ratatoskr.timeline.turn import Passage, ToolCall, Turn, TurnView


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
    """Yield the run's tree of spans, parents first. A lone turn or thread has no span around it."""
    if len(turns) == 1:
        yield from _turn_spans(timeline, turns[0], "", content)
        return
    ledger, last = Ledger(timeline), timeline.last
    rows = list(rows_of(timeline, last))
    top = "run" if sum(row.depth == 0 for row in rows) > 1 else ""
    if top:
        yield _enclosing_span("run", ledger.of_run(last), {}, top, "")
    for row in rows:
        node = row.node
        if isinstance(node, Turn):
            above = _key_of_cause(timeline, node.caller, turn_above(node)) or f"thread {node.thread.number}"
            yield from _turn_spans(timeline, node, above, content)
            continue
        name = node.caller.name.at(last) if node.caller else None
        attributes: JsonObject = {"ratatoskr.thread": node.number}
        if node.is_conversation and node.turns[0][1].dialect_at(last).span is None:
            attributes |= {"gen_ai.operation.name": "invoke_agent", "gen_ai.agent.name": name}
        title = f"invoke_agent {name or ''}".strip() if len(attributes) > 1 else "session"
        title = title if node.is_conversation else "other requests"
        above = _key_of_cause(timeline, node.caller, node.above) or top
        yield _enclosing_span(title, ledger.of_thread(node, last), attributes, f"thread {node.number}", above)


def _enclosing_span(name: str, spend: Spend, attributes: JsonObject, key: str, parent: str) -> GenAiSpan:
    """Make the span of a thread or of the run. It has no tokens, since receivers add up those of all spans."""
    start = None if spend.started is None else round(spend.started * 1e6)
    end = None if start is None else start + round((spend.duration or 0) * 1e6)
    return GenAiSpan(name, start, end, attributes, key=key, parent=parent)


def _key_of_cause(timeline: Timeline, call: ToolCall | None, above: Turn | None) -> str:
    if above is None:
        return ""
    return _key_of(timeline, call) if call else f"turn {above.number}"


def _key_of(timeline: Timeline, call: ToolCall) -> str:
    """A call with no result has no span, so its turn stands in."""
    if timeline.duration(call, timeline.last) is None:
        return f"turn {call.turn}"
    return f"turn {call.turn} call {timeline.turns[call.turn].parts.index(call)}"


def _turn_spans(timeline: Timeline, turn: Turn, parent: str, content: bool) -> Iterator[GenAiSpan]:
    """Yield a span for the turn, then one for each phase and for each tool whose result was seen."""
    whole = replace(_request_span(timeline, turn, content), key=f"turn {turn.number}", parent=parent)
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


def _request_span(timeline: Timeline, turn: Turn, content: bool) -> GenAiSpan:
    view, dialect = turn.view(timeline.last), turn.dialect_at(timeline.last)
    request, last = turn.request, turn.streams[-1]
    parsed = request.parse() or ParsedRequest()
    if view.plain_http:
        name, attributes = request.method, _http_attributes(turn)
    elif dialect.span:  # a protocol such as MCP has conventions of its own
        response_headers = last.response.headers if last.response else []
        name, attributes = dialect.span(parsed, [*request.headers, *response_headers])
    else:
        name, attributes = _model_call(timeline, turn, parsed)
        is_paid_for = turn.is_paid_for(timeline.last)  # receivers add up the tokens of all spans
        attributes |= _reply_attributes(turn, view if is_paid_for else replace(view, tokens=Tokens()))
        if content:
            attributes |= _content(parsed, turn, timeline.last)
    attributes |= {
        **_server(request.url),
        "ratatoskr.dialect": view.dialect,
        "ratatoskr.status": view.status,
        "ratatoskr.turn": turn.number,
        "ratatoskr.events": view.events,
    }
    if view.status in ("error", "cut"):
        attributes["error.type"] = _error_type(turn, view, has_error_codes=dialect.span is not None)
    error = view.error.message if view.error and content else ""  # a server's error may quote the prompt
    return GenAiSpan(name, request.record.t, _end_of(timeline, turn), attributes, error, is_request=True)


def _http_attributes(turn: Turn) -> JsonObject:
    """The URL is left out, as it may hold a tool's arguments."""
    response = turn.streams[-1].response
    return {"http.request.method": turn.request.method, "http.response.status_code": response and response.status}


def _model_call(timeline: Timeline, turn: Turn, parsed: ParsedRequest) -> tuple[str, JsonObject]:
    """Return the span's name, and the attributes that say what was asked of which model."""
    dialect, url = turn.dialect_at(timeline.last), turn.request.url
    operation = "chat" if dialect.is_generic and parsed.messages else dialect.operation
    vendor = vendor_at(host_of(url))
    model = vendors.model_asked_for(url, parsed.parameters)
    settings = vendors.sampling_settings(parsed.parameters)
    name = f"{operation} {model}" if model and operation != "invoke_agent" else operation
    return name, {
        "gen_ai.operation.name": operation,
        "gen_ai.provider.name": vendor.name if vendor else dialect.provider or dialect.name,
        "gen_ai.conversation.id": _session_id(timeline, turn),
        "gen_ai.request.model": model,
        "gen_ai.request.stream": True if turn.events or parsed.stream else None,
        **{f"gen_ai.request.{setting}": value for setting, value in settings.items()},
    }


def _reply_attributes(turn: Turn, view: TurnView) -> JsonObject:
    return {
        "gen_ai.response.model": view.model,
        "gen_ai.response.finish_reasons": [view.finish_reason] if view.finish_reason else None,
        "gen_ai.response.time_to_first_chunk": _seconds_to_first_chunk(turn),
        "gen_ai.usage.input_tokens": view.tokens.input,
        "gen_ai.usage.cache_read.input_tokens": view.tokens.cached,
        "gen_ai.usage.cache_write.input_tokens": view.tokens.cache_write,
        "gen_ai.usage.output_tokens": view.tokens.output,
        "gen_ai.usage.reasoning.output_tokens": view.tokens.reasoning,
    }


def _session_id(timeline: Timeline, turn: Turn) -> str | None:
    """Find the session that was current when the reply began."""
    for _, note in reversed(timeline.notes.upto(turn.events[0] if turn.events else turn.position)):
        if isinstance(note, Note) and note.kind == "session":
            return note.text or None
    return None


def _seconds_to_first_chunk(turn: Turn) -> float | None:
    start, first_byte = turn.request.record.t, turn.first_stream.first_byte_t
    if not turn.events or start is None or first_byte is None:
        return None
    return (first_byte - start) / 1e6


def _end_of(timeline: Timeline, turn: Turn) -> int | None:
    """A turn ends when it closes or, if it never did, with its last event."""
    if turn.request.record.t is None:
        return None
    return timeline.clock_at(turn.streams[-1].close_position or max([turn.position, *turn.events[-1:]]))


def _error_type(turn: Turn, view: TurnView, *, has_error_codes: bool) -> str:
    """Prefer the protocol's error code, then a failing HTTP status, then the turn's own status."""
    if has_error_codes and view.error and (code := lookup(view.error.raw, "/error/code")):
        return str(code)
    last = turn.streams[-1]
    return str(last.response.status) if last.response and last.failed else view.status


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
        port = parts.port or (443 if parts.scheme in ("https", "wss") else 80)
    except ValueError:
        return {}
    return {"server.address": parts.hostname, "server.port": port} if parts.hostname else {}


def _content(parsed: ParsedRequest, turn: Turn, position: int) -> JsonObject:
    parts = [_part(part, position) for part in turn.standing() if getattr(part, "kind", "") not in ("choice", "aside")]
    others = [[_part(passage, position)] for passage in turn.passages("choice")]
    values = {
        "gen_ai.system_instructions": [{"type": "text", "content": parsed.system}] if parsed.system else [],
        "gen_ai.input.messages": list(_input_messages(parsed)),
        "gen_ai.output.messages": [{"role": "assistant", "parts": choice} for choice in [parts, *others] if choice],
    }
    return {key: jsontext.dumps(value, compact=True) for key, value in values.items() if value}


def _input_messages(parsed: ParsedRequest) -> Iterator[JsonObject]:
    for elements in parsed.by_message():
        said = [element for element in elements if element.role != "system" and element.kind != "signature"]
        for role, run in groupby(said, attrgetter("role")):
            yield {"role": role, "parts": [_input_part(element) for element in run]}


def _input_part(element: Element) -> JsonObject:
    match element.kind:
        case "call":
            value = element.value
            arguments = jsontext.loads_or(value, value) if isinstance(value, str) else value
            return {"type": "tool_call", "id": element.id or None, "name": element.name, "arguments": arguments}
        case "result":
            return {"type": "tool_call_response", "id": element.id or None, "response": element.value}
        case "thinking":
            return {"type": "reasoning", "content": element.value}
        case "text":
            return {"type": "text", "content": element.value}
    return {"type": "text", "content": f"[{element.name or element.kind}]"}  # such as an image, which is left out


def _part(part: Passage | ToolCall, position: int) -> JsonObject:
    if isinstance(part, Passage):
        return {"type": "reasoning" if part.kind == "thinking" else "text", "content": part.text.at(position)}
    view = part.view(position)
    return {"type": "tool_call", "id": view.id, "name": view.name, "arguments": view.arguments}
