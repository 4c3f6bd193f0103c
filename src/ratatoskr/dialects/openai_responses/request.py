"""Read a Responses request, and carry a conversation on."""

from collections.abc import Sequence

from ratatoskr.dialects.facts import Ask, Message
from ratatoskr.dialects.fields import first_text, objects, without
from ratatoskr.dialects.replies import NOT_RUN, user_message, whole
from ratatoskr.dialects.requests import (
    call_stand_in,
    content_text,
    path_ends,
    path_tells,
    read_tools,
    result_message,
    stream_flag,
)
from ratatoskr.jsontext import Json, JsonObject, as_object, as_text

_OWN_KEYS = ("instructions", "previous_response_id", "max_output_tokens")


def read_request(path: str, body: JsonObject) -> Ask | None:
    given = body.get("input")
    items = [user_message(given)] if isinstance(given, str) else objects(given)
    has_own_shape = "model" in body and bool(items) and _is_conversation(body)
    if not path_ends(path, "/responses") and (path_tells(path) or not has_own_shape):
        return None
    messages: list[Message] = []
    system = [content_text(body.get("instructions"))]
    for item in items:
        kind, role = as_text(item.get("type")), item.get("role")
        if role in ("system", "developer"):
            system.append(content_text(item.get("content")))
        elif role:
            messages.append(Message("assistant" if role == "assistant" else "user", content_text(item.get("content"))))
        elif kind.endswith("_output"):
            messages.append(result_message(first_text(item, "call_id", "id"), item.get("output", item.get("tools"))))
        elif kind.endswith("_call"):
            messages.append(Message("assistant", call_stand_in(item.get("name") or kind.removesuffix("_call"))))
    parameters = without(body, "input", "instructions", "tools")
    return Ask(
        messages, "\n\n".join(filter(None, system)), read_tools(body.get("tools")), parameters, stream_flag(body)
    )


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
