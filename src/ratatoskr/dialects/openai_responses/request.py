"""Read a Responses request, and carry a conversation on."""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from ratatoskr.core.jsontext import Json, JsonObject, as_object, as_text
from ratatoskr.dialects.elements import Element, ParsedRequest, section
from ratatoskr.dialects.fields import first_text, numbered, objects, without
from ratatoskr.dialects.openai_responses.output import SIGNED, Output, arguments_in, is_call, result_in
from ratatoskr.dialects.openai_responses.socket import is_socket_request
from ratatoskr.dialects.replies import NOT_RUN, user_message, whole
from ratatoskr.dialects.requests import (
    content_elements,
    path_ends,
    path_tells,
    result_element,
    role_of,
    stream_flag,
    system_text,
    tool_element,
    user_text,
)

_OWN_KEYS = ("instructions", "previous_response_id", "max_output_tokens")


def read_request(path: str, body: JsonObject) -> ParsedRequest | None:
    given = body.get("input")
    items = [user_message(given)] if isinstance(given, str) else objects(given)
    has_own_shape = is_socket_request(body) or ("model" in body and bool(items) and _is_conversation(body))
    if not path_ends(path, "/responses") and (path_tells(path) or not has_own_shape):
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
    elif kind.endswith("_output") and item.get("execution") == "server":
        yield Element("", "result", "assistant", result_in(item, "").result, as_text(item.get("call_id")), vendor=True)
    elif kind.endswith("_output"):
        yield result_element("", first_text(item, "call_id", "id"), item.get("output", item.get("tools")))
    elif is_call(kind):
        yield from _call(kind, item)
    elif kind == "item_reference" or item.keys() == {"id"}:
        yield Element("", "reference", "assistant", item_id, item_id)
    else:
        yield Element("", "other", "user", item, name=kind)


def _reasoning(item: JsonObject) -> Iterator[Element]:
    yield Element("", "signature", "assistant", as_text(item.get("encrypted_content")), as_text(item.get("id")))
    for pointer, part in numbered(item.get("content"), "/content") or numbered(item.get("summary"), "/summary"):
        if text := first_text(part, "text"):
            yield Element(pointer, "thinking", "assistant", text)


def _call(kind: str, item: JsonObject) -> Iterator[Element]:
    """Read as the item that streamed is, so that the two compare."""
    start = Output(kind, "").announce(item)
    yield Element("", "call", "assistant", arguments_in(item), start.id, start.name, vendor=start.vendor)
    if start.vendor and "call_id" not in item and kind != "mcp_approval_request":
        result = result_in(item, start.id)
        yield Element("", "result", "assistant", result.result, start.id, start.name, result.failed, vendor=True)


def _is_conversation(body: JsonObject) -> bool:
    """Embeddings, speech and moderation take a `model` and an `input` too."""
    if "voice" in body:
        return False
    return any("role" in item or "call_id" in item for item in objects(body["input"])) or any(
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
