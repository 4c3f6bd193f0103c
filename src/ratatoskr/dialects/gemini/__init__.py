"""Google's generateContent: read its requests, carry a conversation on, and write replies. `reader` reads replies."""

import re
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from ratatoskr.core.jsontext import Json, JsonObject, as_object, as_text
from ratatoskr.core.pointer import child_pointer
from ratatoskr.dialects.base import Dialect, Frame, History
from ratatoskr.dialects.elements import Element, ElementKind, ParsedRequest, Role, section
from ratatoskr.dialects.facts import Error
from ratatoskr.dialects.fields import numbered, objects, stage_of, whole, without
from ratatoskr.dialects.gemini.reader import GeminiReader, base64_of, detects, unwrapped
from ratatoskr.dialects.requests import (
    NOT_RUN,
    path_ends,
    path_names_an_api,
    result_element,
    role_of,
    signature_in,
    system_text,
    text_element,
    tool_element,
    user_text,
)
from ratatoskr.dialects.writing import PartWriter, WrittenPart

_EMPTY_PARTS: tuple[JsonObject, ...] = ({}, {"text": ""})
_CAPITAL = re.compile("[A-Z]")
# The parts that hold a call of one of Google's own tools, or its result, and the field that has its value.
_VENDOR_PARTS: dict[str, tuple[ElementKind, str]] = {
    "executableCode": ("call", "code"),
    "toolCall": ("call", "args"),
    "codeExecutionResult": ("result", "output"),
    "toolResponse": ("result", "response"),
}


def read_request(path: str, body: JsonObject) -> ParsedRequest | None:
    root = "/request" if "contents" in as_object(body.get("request")) else ""  # Code Assist's envelope
    body = without(body, "request") | body["request"] if root else body
    is_streaming, is_unary = path_ends(path, ":streamGenerateContent"), path_ends(path, ":generateContent")
    has_own_shape = not path_names_an_api(path) and any("parts" in content for _, content in _listed(body, "contents"))
    if not (is_streaming or is_unary or has_own_shape):
        return None
    readers = {"tools": _tools, _key(body, "systemInstruction"): _instruction, "contents": _content}
    parameters = without(body, *readers)
    if "/models/" in path:
        parameters = {"model": path.rpartition("/models/")[2].partition(":")[0]} | parameters
    sections = [section(f"{root}/{key}", body.get(key), read) for key, read in readers.items()]
    return ParsedRequest(sections, parameters, is_streaming if is_streaming or is_unary else None)


def _key(value: JsonObject, camel_case: str) -> str:
    """The API takes every field in snake case too."""
    return camel_case if value.get(camel_case) else _CAPITAL.sub(r"_\g<0>", camel_case).lower()


def _field(value: JsonObject, camel_case: str) -> JsonObject:
    return as_object(value.get(_key(value, camel_case)))


def _listed(holder: JsonObject, key: str) -> list[tuple[str, JsonObject]]:
    """The API takes one object where it documents a list."""
    return [(f"/{key}", holder[key])] if isinstance(holder.get(key), dict) else numbered(holder.get(key), f"/{key}")


def _tools(value: Json) -> Iterator[Element]:
    entry = as_object(value)
    key = _key(entry, "functionDeclarations")
    for pointer, declared in _listed(entry, key):
        yield from (replace(element, pointer=pointer) for element in tool_element(declared))
    for name, settings in without(entry, key, "functionDeclarations").items():
        yield Element(child_pointer("", name), "tool", "system", settings, name=name)


def _instruction(value: Json) -> Iterator[Element]:
    return _parts(value, "system") if isinstance(value, dict) else system_text(value)


def _content(value: Json) -> Iterator[Element]:
    return _parts(value, role_of(value.get("role"))) if isinstance(value, dict) else user_text(value)


def _parts(content: JsonObject, role: Role) -> Iterator[Element]:
    parts = _listed(content, "parts")
    for pointer, part in parts:
        signature = signature_in(pointer, part, "thoughtSignature", "thought_signature")
        if not (signature and without(part, "thoughtSignature", "thought_signature") in _EMPTY_PARTS):
            yield _part(pointer, role, part)
        yield from (replace(element, value=base64_of(element.value)) for element in signature)
    if not parts:
        yield text_element("/parts", role, "")


def _part(pointer: str, role: Role, part: JsonObject) -> Element:
    if call := _field(part, "functionCall"):
        return Element(pointer, "call", role, call.get("args"), as_text(call.get("id")), as_text(call.get("name")))
    if result := _field(part, "functionResponse"):
        response = result.get("response")
        failed = as_object(response).keys() == {"error"}
        element = result_element(pointer, result.get("id"), response, name=result.get("name"), failed=failed)
        element.is_pending = True in (result.get("willContinue"), result.get("will_continue"))
        return element
    if media := _field(part, "inlineData") or _field(part, "fileData"):
        kind = as_text(media.get(_key(media, "mimeType"))).partition("/")[0]
        return Element(pointer, "media", role, media, name=kind if kind in ("image", "audio", "video") else "file")
    for key, (kind, field) in _VENDOR_PARTS.items():
        if held := _field(part, key):
            name = as_text(held.get(_key(held, "toolType"))).lower() or "code_execution"
            return Element(pointer, kind, role, held.get(field, ""), as_text(held.get("id")), name, vendor=True)
    if part.get("thought"):
        return Element(pointer, "thinking", role, as_text(part.get("text")))
    return text_element(pointer, role, part["text"]) if "text" in part else Element(pointer, "other", role, part)


def user_message(text: str) -> Json:
    return {"role": "user", "parts": [{"text": text}]}


def reply_messages(events: Sequence[JsonObject]) -> list[Json]:
    """Plain text is joined and thought summaries are left out. A part with a signature goes back just as it came."""
    parts = _parts_to_send_back(events)
    if all(part.get("thought") or without(part, "thoughtSignature") in _EMPTY_PARTS for part in parts):
        return []
    calls = [call for part in parts if (call := as_object(part.get("functionCall"))).get("name")]
    results = [_not_run(call) for call in calls]
    return [{"role": role, "parts": sent} for role, sent in (("model", parts), ("user", results)) if sent]


def _not_run(call: JsonObject) -> JsonObject:
    identity = {key: call[key] for key in ("id", "name") if key in call}
    return {"functionResponse": identity | {"response": {"error": NOT_RUN}}}


def _parts_to_send_back(events: Sequence[JsonObject]) -> list[JsonObject]:
    parts: list[JsonObject] = []
    candidates = (candidate for event in events for candidate in objects(unwrapped(event).get("candidates"))[:1])
    for content in (as_object(candidate.get("content")) for candidate in candidates if not candidate.get("index")):
        for part in objects(content.get("parts")):
            if part.keys() == {"text"} and parts and parts[-1].keys() == {"text"}:
                parts[-1] = {"text": as_text(parts[-1]["text"]) + as_text(part["text"])}
            elif "thoughtSignature" in part or not (part.get("thought") or part in _EMPTY_PARTS):
                parts.append(part)
    return [{"text": whole(as_text(part["text"]))} if part.keys() == {"text"} else part for part in parts]


class GeminiWriter(PartWriter):
    finish_words = {"stop": "STOP", "length": "MAX_TOKENS", "calls": "STOP", "filtered": "SAFETY"}

    def delta(self, part: WrittenPart, text: str) -> list[Frame]:
        return [] if part.kind == "call" else [Frame(self._response([_written_part(part, text)]))]

    def stop(self, part: WrittenPart) -> list[Frame]:
        """A call is sent whole, once it is complete."""
        return [Frame(self._response([_written_part(part, part.text)]))] if part.kind == "call" else []

    def closing(self) -> list[Frame]:
        return [Frame(self._last([{"text": ""}]))]

    def failure(self, error: Error) -> Frame:
        return Frame({"error": {"code": 500, "message": error.message, "status": "INTERNAL"}})

    def reply(self) -> JsonObject:
        return self._last([_written_part(part, part.text) for part in self.parts])

    def _response(self, parts: list[JsonObject], **fields: Json) -> JsonObject:
        candidate = {"content": {"role": "model", "parts": parts}, "index": 0, **fields}
        return {"candidates": [candidate], "modelVersion": self.model, "responseId": self.serial}

    def _last(self, parts: list[JsonObject]) -> JsonObject:
        read, written = self.token_counts
        usage = {"promptTokenCount": read, "candidatesTokenCount": written, "totalTokenCount": read + written}
        return self._response(parts, finishReason=self.finish_reason) | ({"usageMetadata": usage} if self.usage else {})


def _written_part(part: WrittenPart, text: str) -> JsonObject:
    if part.kind == "call":
        return {"functionCall": {"id": part.id, "name": part.name, "args": part.arguments}}
    return {"text": text, "thought": True} if part.kind == "thinking" else {"text": text}


DIALECT = Dialect(
    "gemini",
    detects,
    GeminiReader,
    read_request,
    GeminiWriter,
    History(user_message, reply_messages),
    provider="gcp.gen_ai",
    operation="generate_content",
    sends_in_lumps=True,
    event_stage=lambda value: stage_of(value.get("candidates"), "finishReason"),
)
