"""Read the parts of a request that several dialects share, and build the messages of the next one."""

import re
from collections.abc import Iterator
from functools import lru_cache

from ratatoskr.core.jsontext import Json, JsonObject, as_object, as_text
from ratatoskr.dialects.elements import Element, Role, messages_of, tool_of
from ratatoskr.dialects.facts import Tool
from ratatoskr.dialects.fields import first_text, numbered, objects, without

# These say what a request is, so its body's shape is not asked. The last few are no conversation at all.
_TELLING_PATH = re.compile(
    r"(/completions|/responses|/v1/messages|[gG]enerateContent|/count_tokens|/input_tokens|:countTokens|/embeddings)/?$"
)
_MEDIA = {
    **dict.fromkeys(("image", "image_url", "input_image"), "image"),
    **dict.fromkeys(("audio", "audio_url", "input_audio"), "audio"),
    **dict.fromkeys(("file", "input_file"), "file"),
    **dict.fromkeys(("video", "video_url"), "video"),
    "document": "document",
}
CACHE_MARKER = "cache_control"
THINKING_FIELDS = ("reasoning_content", "reasoning", "reasoning_text", "thinking")  # of a chat message or delta
USUAL_ROLES = ("system", "user", "assistant", "model", "tool")  # which every chat template knows

# Vendors refuse a conversation in which a call has no result, and no tool is ever run here.
NOT_RUN = "This tool was not run."


@lru_cache(16)  # several dialects ask about each request
def path_names_an_api(path: str) -> bool:
    return bool(_TELLING_PATH.search(path))


def path_ends(path: str, *ends: str) -> bool:
    return path.rstrip("/").endswith(ends)


def stream_flag(body: JsonObject, default: bool | None = None) -> bool | None:
    stream = body.get("stream")
    return stream if isinstance(stream, bool) else default


def role_of(role: Json) -> Role:
    if role in ("system", "developer"):
        return "system"
    return "assistant" if role in ("assistant", "model") else "user"


def written_role(message: Json) -> tuple[str, str]:
    """Return a message's role as the client spelled it, and the pointer of that within the message."""
    return as_text(as_object(message).get("role")), "/role"


def text_element(pointer: str, role: Role, text: Json) -> Element:
    return Element(pointer, "system" if role == "system" else "text", role, as_text(text))


def user_text(value: Json) -> Iterator[Element]:
    return content_elements("", "user", value)


def system_text(value: Json) -> Iterator[Element]:
    return content_elements("", "system", value)


def content_elements(pointer: str, role: Role, content: Json) -> Iterator[Element]:
    """Read a string, a typed part, or a list of either."""
    if isinstance(content, list):
        for index, part in enumerate(content):
            yield from content_elements(f"{pointer}/{index}", role, None if isinstance(part, list) else part)
    elif isinstance(content, dict):
        yield from with_cache_marker(list(_part_elements(pointer, role, content)), content)
    elif isinstance(content, str):
        yield text_element(pointer, role, content)


def _part_elements(pointer: str, role: Role, part: JsonObject) -> Iterator[Element]:
    kind = as_text(part.get("type"))
    if "thinking" in kind or "reasoning" in kind:
        inner = "".join(as_text(piece.get("text")) for piece in objects(part.get("thinking") or part.get("summary")))
        if text := first_text(part, "thinking", "reasoning", "text", "summary") or inner:
            yield Element(pointer, "thinking", role, text)
        yield from signature_in(pointer, part, "signature", "data")
    elif kind.endswith("tool_use"):
        call_id, name = as_text(part.get("id")), as_text(part.get("name"))
        yield Element(pointer, "call", role, part.get("input"), call_id, name, vendor=kind != "tool_use")
    elif kind == "tool_result":
        failed = part.get("is_error") is True or part.get("status") == "failed"
        result = result_element(pointer, part.get("tool_use_id"), part.get("content"), failed=failed)
        result.is_pending = part.get("status") == "running"
        yield result
    elif kind.endswith("_tool_result"):
        yield Element(pointer, "result", role, part.get("content"), as_text(part.get("tool_use_id")), vendor=True)
    elif kind == "compaction":
        yield Element(pointer, "call", role, part.get("content"), name=kind, vendor=True)
    elif "text" in part or "refusal" in part:
        yield text_element(pointer, role, first_text(part, "text", "refusal"))
    else:
        value = without(part, CACHE_MARKER)
        yield Element(pointer, "media" if kind in _MEDIA else "other", role, value, name=_MEDIA.get(kind, kind))


def signature_in(pointer: str, holder: JsonObject, *keys: str) -> list[Element]:
    found = [key for key in keys if holder.get(key) and isinstance(holder[key], str)]
    return [Element(f"{pointer}/{key}", "signature", "assistant", holder[key]) for key in found[:1]]


def with_cache_marker(elements: list[Element], holder: JsonObject) -> list[Element]:
    """Return the elements that were read from `holder`, with its cache marker, if it has one, on the last."""
    if elements and holder.get(CACHE_MARKER):
        elements[-1].ends_cache = True
    return elements


def content_text(content: Json) -> str:
    """Return a string, or a list of typed parts with a stand-in for each that is not text."""
    return "".join(message.text for message in messages_of(list(user_text(content))))


def result_element(pointer: str, call_id: Json, content: Json, *, name: Json = "", failed: bool = False) -> Element:
    """A result that is only text parts is given as that text."""
    parts = objects(content)
    if parts and len(parts) == len(content):
        is_text = all(part.get("type") in ("text", "input_text") for part in parts)
        content = content_text(parts) if is_text else [without(part, CACHE_MARKER) for part in parts]
    element = Element(pointer, "result", "tool", content, as_text(call_id), as_text(name), failed)
    return with_cache_marker([element], parts[-1] if parts else {})[0]


def tool_element(value: Json) -> list[Element]:
    """Read a tool as any API declares it. A vendor's own tool often has only a type."""
    tool = as_object(value)
    definition = without(as_object(tool.get("function") or tool.get("custom")) or tool, CACHE_MARKER)
    name = first_text(definition, "name", "server_label", "type")
    return with_cache_marker(
        [Element("", "tool", "system", definition, name=name)] if isinstance(value, dict) else [], tool
    )


def read_tools(tools: Json) -> list[Tool]:
    return [tool_of(element) for tool in objects(tools) for element in tool_element(tool)]


def chat_message(value: Json) -> list[Element]:
    """Read OpenAI's shape of message, or a near copy of it."""
    message = as_object(value)
    role, content = message.get("role"), message.get("content")
    if role in ("tool", "function"):
        call_id, name = first_text(message, "tool_call_id", "toolCallId"), first_text(message, "tool_name", "name")
        error = message.get("error")
        elements = [result_element("", call_id, content or error or content, name=name, failed=bool(error))]
    elif role == "assistant":
        elements = list(_assistant_elements(message)) or [text_element("/content", "assistant", "")]
    elif role == "reasoning":
        elements = [Element("/content", "thinking", "assistant", as_text(content))]
    elif role == "activity" or not message:
        elements = []
    else:
        elements = list(content_elements("/content", role_of(role), content or ""))
        elements += (
            [Element("/images", "media", "user", message["images"], name="image")] if message.get("images") else []
        )
    return with_cache_marker(elements, message)


def _assistant_elements(message: JsonObject) -> Iterator[Element]:
    # Gateways take the same thinking under several of these names at once.
    names = [key for key in THINKING_FIELDS if key in message and first_text(message, key)]
    if names:
        yield Element(f"/{names[0]}", "thinking", "assistant", message[names[0]])
    for pointer, detail in numbered(message.get("reasoning_details"), "/reasoning_details"):
        if not names and (text := first_text(detail, "text", "summary")):
            yield Element(pointer, "thinking", "assistant", text)
        yield from signature_in(pointer, detail, "signature", "data")
    yield from content_elements("/content", "assistant", message.get("content") or None)
    yield from content_elements("/refusal", "assistant", message.get("refusal") or None)
    key = "toolCalls" if "toolCalls" in message else "tool_calls"
    legacy = [("/function_call", message["function_call"])] if as_object(message.get("function_call")) else []
    for pointer, call in numbered(message.get(key), f"/{key}") or legacy:
        function = as_object(call.get("function") or call.get("custom")) or call
        arguments, name = function.get("arguments", function.get("input")), as_text(function.get("name"))
        yield from with_cache_marker(
            [Element(pointer, "call", "assistant", arguments, as_text(call.get("id")), name)], call
        )
        if extra := as_object(call.get("extra_content")):
            yield from signature_in(
                f"{pointer}/extra_content/google", as_object(extra.get("google")), "thought_signature"
            )


def user_message(text: str) -> Json:
    return {"role": "user", "content": text}
