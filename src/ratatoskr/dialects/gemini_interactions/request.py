"""Read a request to create an interaction."""

from collections.abc import Iterator

from msgspec.structs import replace

from ratatoskr.core.jsontext import Json, JsonObject, as_object, as_text
from ratatoskr.dialects.elements import Element, ParsedRequest, Role, section
from ratatoskr.dialects.fields import numbered, without
from ratatoskr.dialects.gemini.reader import base64_of
from ratatoskr.dialects.gemini_interactions.reader import tool_name
from ratatoskr.dialects.requests import (
    content_elements,
    path_ends,
    result_element,
    role_of,
    signature_in,
    stream_flag,
    system_text,
    tool_element,
)

_ROLES: dict[str, Role] = {"user_input": "user", "system_input": "system", "model_output": "assistant"}


def read_request(path: str, body: JsonObject) -> ParsedRequest | None:
    previous = as_text(body.get("previous_interaction_id"))
    if not (previous or (path_ends(path, "/interactions") and "input" in body and body.keys() & {"model", "agent"})):
        return None
    readers = {"tools": tool_element, "system_instruction": system_text, "input": _input}
    sections = [section(f"/{key}", body.get(key), read) for key, read in readers.items()]
    return ParsedRequest(
        sections, without(body, *readers), stream_flag(body), "kept" if previous else "resent", previous
    )


def _input(value: Json) -> Iterator[Element]:
    """A step, a piece of content, or in the earlier form a turn with a role."""
    step = as_object(value)
    role = role_of(step["role"]) if "role" in step else _ROLES.get(as_text(step.get("type")))
    if role is None:
        yield from _part("", "user", step or value)
    elif isinstance(step.get("content"), list):
        for pointer, part in numbered(step["content"], "/content"):
            yield from _part(pointer, role, part)
    else:
        yield from content_elements("/content", role, step.get("content") or "")


def _part(pointer: str, role: Role, value: Json) -> Iterator[Element]:
    part = as_object(value)
    kind, failed = as_text(part.get("type")), part.get("is_error") is True
    if kind == "thought":
        for at, summary in numbered(part.get("summary"), f"{pointer}/summary"):
            yield Element(at, "thinking", "assistant", as_text(summary.get("text")))
    elif kind.endswith("_call"):
        call_id, vendor = as_text(part.get("id")), kind != "function_call"
        yield Element(pointer, "call", "assistant", part.get("arguments"), call_id, tool_name(part), vendor=vendor)
    elif kind == "function_result":
        yield result_element(pointer, part.get("call_id"), part.get("result"), name=part.get("name"), failed=failed)
    elif kind.endswith("_result"):
        yield Element(
            pointer, "result", "assistant", part.get("result"), as_text(part.get("call_id")), failed=failed, vendor=True
        )
    else:
        yield from content_elements(pointer, role, value)
    yield from (
        replace(element, value=base64_of(element.value)) for element in signature_in(pointer, part, "signature")
    )
