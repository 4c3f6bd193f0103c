"""Read the UI messages that the AI SDK's client posts."""

from collections.abc import Iterator

from ratatoskr.core.jsontext import Json, JsonObject, as_object, as_text
from ratatoskr.dialects.elements import Element, ParsedRequest, section
from ratatoskr.dialects.fields import numbered, objects, without
from ratatoskr.dialects.requests import (
    path_tells,
    result_element,
    role_of,
    text_element,
)


def read_request(path: str, body: JsonObject) -> ParsedRequest | None:
    sent = objects(body.get("messages") or [body.get("message")])
    if path_tells(path) or not sent or not any("type" in part for part in objects(sent[-1].get("parts"))):
        return None
    key = "messages" if body.get("messages") else "message"  # a server that stores the chat gets only the last
    sections, parameters = [section(f"/{key}", body[key], _ui_message)], without(body, "messages", "message")
    return ParsedRequest(
        sections, parameters, True, "resent" if key == "messages" else "kept", session=as_text(body.get("id"))
    )


def _ui_message(value: Json) -> Iterator[Element]:
    """A tool's part holds both its call and its result."""
    role = role_of(as_object(value).get("role"))
    for pointer, part in numbered(as_object(value).get("parts"), "/parts"):
        kind, state = as_text(part.get("type")), part.get("state")
        if "toolCallId" in part:
            call_id, name = as_text(part["toolCallId"]), as_text(part.get("toolName")) or kind.removeprefix("tool-")
            yield Element(pointer, "call", role, part.get("input"), call_id, name)
            if state in ("output-available", "output-error"):
                key = "errorText" if state == "output-error" else "output"
                yield result_element(f"{pointer}/{key}", call_id, part.get(key), failed=state == "output-error")
        elif kind == "text":
            yield text_element(pointer, role, part.get("text"))
        elif kind == "reasoning":
            yield Element(pointer, "thinking", role, as_text(part.get("text")))
        elif kind == "file":
            yield Element(pointer, "media", role, part, name="file")
