"""OpenAI's Responses API, over HTTP or a WebSocket.

This module reads requests, carries a conversation on, and writes replies. `reader` reads replies.
"""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import count

from msgspec import Struct, field
from msgspec.structs import replace

from ratatoskr.core.jsontext import Json, JsonObject, as_list, as_object, as_text
from ratatoskr.dialects.base import Dialect, Frame, History
from ratatoskr.dialects.elements import Element, ParsedRequest, Role, section
from ratatoskr.dialects.facts import Error, Fact
from ratatoskr.dialects.fields import each_object, first_text, numbered, objects, whole, without
from ratatoskr.dialects.openai_responses.events import (
    ACKNOWLEDGEMENTS,
    SIGNED,
    OutputItem,
    arguments_in,
    detects,
    is_call,
    is_hosted_output,
    result_in,
)
from ratatoskr.dialects.openai_responses.reader import ResponsesReader
from ratatoskr.dialects.requests import (
    NOT_RUN,
    content_elements,
    path_ends,
    path_names_an_api,
    result_element,
    role_of,
    stream_flag,
    system_text,
    tool_element,
    user_message,
    user_text,
)
from ratatoskr.dialects.sockets import TurnAssignment, TurnFinder
from ratatoskr.dialects.writing import PartWriter, WrittenPart, typed

_OWN_KEYS = ("instructions", "previous_response_id", "max_output_tokens")

LAST_EVENTS = ("error", *(f"response.{end}" for end in ("completed", "incomplete", "failed", "cancelled", "done")))
# These items are in the history, but the user did not say them.
_ROLES_OF_NOTICES: dict[str, Role] = {
    "current_time_reminder": "assistant",
    "reasoning_deadline": "assistant",
    "configuration_update": "system",
}
_PREVIOUS = "previous_response_id"

# For each kind of part: the stem of its delta and done events, and the key of its text in the latter.
_STREAMS = {
    "text": ("response.output_text", "text"),
    "refusal": ("response.refusal", "refusal"),
    "thinking": ("response.reasoning_summary_text", "text"),
    "call": ("response.function_call_arguments", "arguments"),
}
_ID_PREFIXES = {"thinking": "rs", "call": "fc"}


def read_request(path: str, body: JsonObject) -> ParsedRequest | None:
    given = body.get("input")
    has_items = isinstance(given, str) or any(True for _ in each_object(given))
    has_own_shape = is_socket_request(body) or ("model" in body and has_items and _is_conversation(body))
    if not path_ends(path, "/responses") and (path_names_an_api(path) or not has_own_shape):
        return None
    readers = (("tools", tool_element), ("instructions", system_text), ("input", _item))
    sections = [section(f"/{key}", body.get(key), read) for key, read in readers]
    previous = as_text(body.get("previous_response_id"))
    session = as_text(body.get("conversation")) or as_text(as_object(body.get("conversation")).get("id"))
    parameters = without(body, "input", "instructions", "tools")
    return ParsedRequest(
        sections,
        parameters,
        stream_flag(body),
        history="kept" if previous or session else "resent",
        previous=previous,
        session=session,
    )


def _item(value: Json) -> Iterator[Element]:
    item = as_object(value)
    kind, item_id = as_text(item.get("type")), as_text(item.get("id"))
    if not item:
        yield from user_text(value)
    elif kind == "additional_tools":
        for pointer, tool in numbered(item.get("tools"), "/tools"):
            yield from (replace(element, pointer=pointer, is_stored=True) for element in tool_element(tool))
    elif item.get("role"):
        for element in content_elements("/content", role_of(item["role"]), item.get("content") or ""):
            element.is_stored = element.kind == "system"
            yield element
    elif kind in SIGNED:
        yield from _reasoning(item)
    elif kind.endswith("_output") and is_hosted_output(item):
        yield Element("", "result", "assistant", result_in(item, "").result, as_text(item.get("call_id")), vendor=True)
    elif kind.endswith("_output"):
        yield result_element("", first_text(item, "call_id", "id"), item.get("output", item.get("tools")))
    elif is_call(kind):
        yield from _call(kind, item)
    elif kind == "item_reference" or item.keys() == {"id"}:
        yield Element("", "reference", "assistant", item_id, item_id)
    else:
        yield Element("", "other", _ROLES_OF_NOTICES.get(kind, "user"), item, name=kind)


def _reasoning(item: JsonObject) -> Iterator[Element]:
    yield Element("", "signature", "assistant", as_text(item.get("encrypted_content")), as_text(item.get("id")))
    for pointer, part in numbered(item.get("content"), "/content") or numbered(item.get("summary"), "/summary"):
        if text := first_text(part, "text"):
            yield Element(pointer, "thinking", "assistant", text)


def _call(kind: str, item: JsonObject) -> Iterator[Element]:
    """Read as the item that streamed is, so that the two compare."""
    start = OutputItem(kind, "").announce(item)
    call = Element("", "call", "assistant", arguments_in(item), start.id, start.name, vendor=start.vendor)
    # The output of a hosted shell looks like that of the client's own, so it is read as the client's late result.
    call.is_pending = start.is_async or (start.vendor and kind == "shell_call")
    yield call
    if start.vendor and "call_id" not in item and kind != "mcp_approval_request":
        result = result_in(item, start.id)
        yield Element("", "result", "assistant", result.result, start.id, start.name, result.failed, vendor=True)


def _is_conversation(body: JsonObject) -> bool:
    """Embeddings, speech and moderation take a `model` and an `input` too."""
    if "voice" in body:
        return False
    return any("role" in item or "call_id" in item for item in each_object(body["input"])) or any(
        key in body for key in _OWN_KEYS
    )


def reply_messages(events: Sequence[JsonObject]) -> list[Json]:
    items: list[JsonObject] = []
    unfinished: list[str] = []  # the text of a message that is not done yet
    for event in events:
        kind = event.get("type")
        if kind == "response.output_text.delta":
            unfinished.append(as_text(event.get("delta")))
        elif kind == "response.output_item.done":
            items.append(as_object(event.get("item")))
            unfinished = [] if items[-1].get("type") == "message" else unfinished
        elif not items and (output := objects(as_object(event.get("response", event)).get("output"))):
            items, unfinished = output, []
    items = [item for item in items if item.get("type") == "message" or item.get("status") != "incomplete"]
    while items and items[-1].get("type") == "reasoning":  # refused unless the item that it led to follows
        items.pop()
    if text := whole("".join(unfinished)):
        items.append({"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": text}]})
    results = [
        {"type": f"{item['type']}_output", "call_id": item.get("call_id"), "output": NOT_RUN}
        for item in items
        if item.get("type") in ("function_call", "custom_tool_call")
    ]
    return [*items, *results]


def is_socket_request(value: JsonObject) -> bool:
    """Realtime has a message of this type too, which holds neither of these."""
    return value.get("type") == "response.create" and ("model" in value or "input" in value)


def socket_turns(value: JsonObject) -> TurnFinder | None:
    return ResponsesTurns() if is_socket_request(value) else None


class _Lane(Struct):
    """The requests of one lane are answered in order."""

    waiting: deque[tuple[int, JsonObject]] = field(
        default_factory=deque
    )  # each turn that has not ended, and its request
    response_id: str = ""  # of the latest response to begin
    is_running: bool = False  # that response has not ended
    settings: JsonObject = {}  # of its request, which a successor inherits


class ResponsesTurns(TurnFinder):
    """A turn begins with `response.create`, or with the successor that the server starts for a steered response."""

    has_terminal_events = True

    def __init__(self) -> None:
        super().__init__()
        self._lanes: dict[str, _Lane] = defaultdict(_Lane)
        self._steering: dict[str, list[list[Json]]] = {}  # by response, the inputs that wait for its successor

    def sent(self, value: Json) -> TurnAssignment | None:
        message = as_object(value)
        previous = as_text(message.get(_PREVIOUS))
        if message.get("type") == "response.steer":
            self._steering.setdefault(previous, []).append(_input(message))
        if message.get("type") != "response.create":
            return None
        self._steering.pop(previous, None)  # the server adds it to this request, and starts no successor
        turn = next(self.numbers)
        self._lanes[as_text(message.get("stream_id"))].waiting.append((turn, message))
        return TurnAssignment(turn, value)

    def received(self, value: Json) -> TurnAssignment | None:
        event = as_object(value)
        kind, lane = as_text(event.get("type")), self._lanes[as_text(event.get("stream_id"))]
        if kind == "response.created":
            return self._begin(lane, as_object(event.get("response")))
        if kind == "response.steer.failed":
            self._forget_steering(as_object(event.get("steer")))
        if kind == "error" and not lane.waiting:
            return TurnAssignment(next(self.numbers), ends=True)
        if not lane.waiting or not _is_of_a_response(event, lane):
            return None
        if kind in LAST_EVENTS:
            lane.is_running = False
            return TurnAssignment(lane.waiting.popleft()[0], ends=True)
        return TurnAssignment(lane.waiting[0][0])

    def _begin(self, lane: _Lane, response: JsonObject) -> TurnAssignment:
        previous, successor = as_text(response.get(_PREVIOUS)), None
        if not lane.waiting:
            previous = previous or lane.response_id
        if inputs := self._steering.pop(previous, None):
            successor = lane.settings | {_PREVIOUS: previous, "input": [item for given in inputs for item in given]}
        if successor or not lane.waiting:
            lane.waiting.appendleft((next(self.numbers), successor or {}))
        turn, request = lane.waiting[0]
        lane.response_id, lane.settings, lane.is_running = as_text(response.get("id")), without(request, "input"), True
        return TurnAssignment(turn, successor)

    def _forget_steering(self, steer: JsonObject) -> None:
        inputs = self._steering.get(as_text(steer.get(_PREVIOUS)), [])
        if _input(steer) in inputs:
            inputs.remove(_input(steer))


def _is_of_a_response(event: JsonObject, lane: _Lane) -> bool:
    kind = as_text(event.get("type"))
    if kind.startswith(ACKNOWLEDGEMENTS):
        return lane.is_running
    return not kind or (kind.startswith(("response.", "error")) and not kind.startswith("response.content_part_buffer"))


def unchained(request: JsonObject, earlier: Iterable[tuple[JsonObject, Sequence[JsonObject]]]) -> JsonObject:
    for asked, events in earlier:
        responses = [
            as_object(event.get("response", event)) for event in events if "response" in event or "id" in event
        ]
        if responses and request.get(_PREVIOUS) and responses[-1].get("id") == request[_PREVIOUS]:
            streamed = [event.get("item") for event in events if event.get("type") == "response.output_item.done"]
            output = streamed or objects(responses[-1].get("output"))
            before = {_PREVIOUS: asked[_PREVIOUS]} if asked.get(_PREVIOUS) else {}
            request = without(request, _PREVIOUS) | before | {"input": [*_input(asked), *output, *_input(request)]}
    return request


def _input(request: JsonObject) -> list[Json]:
    given = request.get("input")
    return [user_message(given)] if isinstance(given, str) else as_list(given)


class ResponsesWriter(PartWriter):
    finish_words = {
        "stop": "completed",
        "length": "max_output_tokens",
        "calls": "completed",
        "filtered": "content_filter",
    }

    def __init__(self, request: JsonObject) -> None:
        super().__init__(request)
        self._numbers = count()

    def say(self, fact: Fact) -> list[Frame]:
        frames = super().say(fact)
        for frame in frames:
            frame.data["sequence_number"] = next(self._numbers)
        return frames

    def opening(self) -> list[Frame]:
        return [
            typed(f"response.{kind}", response=self._response("in_progress")) for kind in ("created", "in_progress")
        ]

    def start(self, part: WrittenPart) -> list[Frame]:
        added = typed("response.output_item.added", output_index=part.index, item=self._item(part))
        return [added, *self._part_event(part, "added")]

    def delta(self, part: WrittenPart, text: str) -> list[Frame]:
        return [self._stream_event(part, "delta", delta=text)]

    def stop(self, part: WrittenPart) -> list[Frame]:
        fields = {_STREAMS[part.kind][1]: part.text} | ({"name": part.name} if part.kind == "call" else {})
        done = typed("response.output_item.done", output_index=part.index, item=self._item(part))
        return [self._stream_event(part, "done", **fields), *self._part_event(part, "done"), done]

    def closing(self) -> list[Frame]:
        response = self.reply()
        return [typed(f"response.{response['status']}", response=response)]

    def failure(self, error: Error) -> Frame:
        failed = self._response("failed") | {"error": {"code": "server_error", "message": error.message}}
        return typed("response.failed", response=failed)

    def document(self) -> Json:
        said = super().document()
        return said.get("response", said)

    def reply(self) -> JsonObject:
        is_complete = self.finish_reason == "completed"
        response = self._response("completed" if is_complete else "incomplete")
        if not is_complete:
            response["incomplete_details"] = {"reason": self.finish_reason}
        if self.usage:
            read, written = self.token_counts
            response["usage"] = {
                "input_tokens": read,
                "input_tokens_details": {"cached_tokens": 0},
                "output_tokens": written,
                "output_tokens_details": {"reasoning_tokens": 0},
                "total_tokens": read + written,
            }
        return response

    def _response(self, status: str) -> JsonObject:
        return {
            "id": f"resp_{self.serial}",
            "object": "response",
            "created_at": self.created,
            "status": status,
            "error": None,
            "incomplete_details": None,
            "model": self.model,
            "output": [self._item(part) for part in self.parts],
            "parallel_tool_calls": True,
            "tool_choice": self.request.get("tool_choice", "auto"),
            "tools": self.request.get("tools", []),
            "usage": None,
        }

    def _item_id(self, part: WrittenPart) -> str:
        return f"{_ID_PREFIXES.get(part.kind, 'msg')}_{self.serial}{part.index}"

    def _item(self, part: WrittenPart) -> JsonObject:
        item = {"id": self._item_id(part), "status": "in_progress" if part.is_open else "completed"}
        if part.kind == "call":
            return {**item, "type": "function_call", "call_id": part.id, "name": part.name, "arguments": part.text}
        content = [_content(part)] if part.pieces else []
        if part.kind == "thinking":
            return {**item, "type": "reasoning", "summary": content}
        return {**item, "type": "message", "role": "assistant", "content": content}

    def _place(self, part: WrittenPart) -> JsonObject:
        inner = {} if part.kind == "call" else {"summary_index" if part.kind == "thinking" else "content_index": 0}
        return {"item_id": self._item_id(part), "output_index": part.index, **inner}

    def _part_event(self, part: WrittenPart, stage: str) -> list[Frame]:
        stem = "reasoning_summary_part" if part.kind == "thinking" else "content_part"
        return (
            [] if part.kind == "call" else [typed(f"response.{stem}.{stage}", **self._place(part), part=_content(part))]
        )

    def _stream_event(self, part: WrittenPart, stage: str, **fields: Json) -> Frame:
        logprobs: JsonObject = {"logprobs": []} if part.kind == "text" else {}
        return typed(f"{_STREAMS[part.kind][0]}.{stage}", **self._place(part), **fields, **logprobs)


def _content(part: WrittenPart) -> JsonObject:
    if part.kind == "text":
        return {"type": "output_text", "text": part.text, "annotations": []}
    if part.kind == "refusal":
        return {"type": "refusal", "refusal": part.text}
    return {"type": "summary_text", "text": part.text}


DIALECT = Dialect(
    "openai-responses",
    detects,
    ResponsesReader,
    read_request,
    ResponsesWriter,
    History(user_message, reply_messages),
    rank=1,
    as_post=lambda message: without(message, "type", "generate") | {"stream": True},
    wants_back=lambda key, value: key == "namespace" or (key, value) == ("phase", "commentary"),
    provider="openai",
    operation="chat",
    streams_by_default=False,
    sends_in_lumps=True,
    socket_turns=socket_turns,
    unchained=unchained,
)
