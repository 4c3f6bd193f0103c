"""Read a generateContent request, and carry a conversation on."""

from collections.abc import Iterator, Sequence

from ratatoskr.dialects.facts import Ask, Message, Tool
from ratatoskr.dialects.fields import objects, without
from ratatoskr.dialects.gemini.reader import unwrapped
from ratatoskr.dialects.replies import NOT_RUN, whole
from ratatoskr.dialects.requests import call_stand_in, lines, path_ends, path_tells, read_tools, result_message
from ratatoskr.jsontext import Json, JsonObject, as_object, as_text


def read_request(path: str, body: JsonObject) -> Ask | None:
    if "contents" in as_object(body.get("request")):  # Code Assist's envelope
        body = without(body, "request") | body["request"]
    contents = _listed(body.get("contents"))
    is_streaming, is_unary = path_ends(path, ":streamGenerateContent"), path_ends(path, ":generateContent")
    if not (is_streaming or is_unary) and (path_tells(path) or not any("parts" in each for each in contents)):
        return None
    parameters = without(body, "contents", "systemInstruction", "system_instruction", "tools")
    if "/models/" in path:
        parameters = {"model": path.rpartition("/models/")[2].partition(":")[0]} | parameters
    system = _either(body, "systemInstruction", "system_instruction")
    return Ask(
        [message for content in contents for message in _read_content(content)],
        as_text(system) or lines(*map(_part_text, _listed(as_object(system).get("parts")))),
        [tool for entry in _listed(body.get("tools")) for tool in _read_tools(entry)],
        parameters,
        is_streaming if is_streaming or is_unary else None,
    )


def _either(value: JsonObject, camel_case: str, snake_case: str) -> Json:
    """The API takes both spellings of every field."""
    return value.get(camel_case) or value.get(snake_case)


def _listed(value: Json) -> list[JsonObject]:
    """The API takes one object where it documents a list."""
    return [value] if isinstance(value, dict) else objects(value)


def _read_tools(entry: JsonObject) -> list[Tool]:
    built_in = without(entry, "functionDeclarations", "function_declarations")
    declared = _listed(_either(entry, "functionDeclarations", "function_declarations"))
    return read_tools(declared) + [Tool(name) for name in built_in]


def _read_content(content: JsonObject) -> Iterator[Message]:
    parts = _listed(content.get("parts"))
    results = [
        result for part in parts if (result := as_object(_either(part, "functionResponse", "function_response")))
    ]
    for result in results:
        response = result.get("response")
        failed = as_object(response).keys() == {"error"}
        yield result_message(result.get("id"), response, name=result.get("name"), failed=failed)
    text = lines(*map(_part_text, parts))
    if text or not results:
        yield Message("assistant" if content.get("role") == "model" else "user", text)


def _part_text(part: JsonObject) -> str:
    if call := as_object(_either(part, "functionCall", "function_call")):
        return call_stand_in(call.get("name"))
    if media := as_object(_either(part, "inlineData", "inline_data") or _either(part, "fileData", "file_data")):
        kind = as_text(_either(media, "mimeType", "mime_type")).partition("/")[0]
        return f"[{kind if kind in ('image', 'audio', 'video') else 'file'}]"
    return "" if part.get("thought") else as_text(part.get("text"))


def user_message(text: str) -> Json:
    return {"role": "user", "parts": [{"text": text}]}


def reply_messages(events: Sequence[JsonObject]) -> list[Json]:
    """Plain text is joined and thought summaries are left out. A part with a signature goes back just as it came."""
    parts: list[JsonObject] = []
    candidates = (each for event in events for each in objects(unwrapped(event).get("candidates"))[:1])
    for content in (as_object(candidate.get("content")) for candidate in candidates if not candidate.get("index")):
        for part in objects(content.get("parts")):
            if part.keys() == {"text"} and parts and parts[-1].keys() == {"text"}:
                parts[-1] = {"text": as_text(parts[-1]["text"]) + as_text(part["text"])}
            elif "thoughtSignature" in part or not (part.get("thought") or part in ({}, {"text": ""})):
                parts.append(part)
    parts = [{"text": whole(as_text(part["text"]))} if part.keys() == {"text"} else part for part in parts]
    if not any(
        without(part, "thoughtSignature") not in ({}, {"text": ""}) and not part.get("thought") for part in parts
    ):
        return []
    calls = [call for part in parts if (call := as_object(part.get("functionCall"))).get("name")]
    results = [
        {
            "functionResponse": {key: call[key] for key in ("id", "name") if key in call}
            | {"response": {"error": NOT_RUN}}
        }
        for call in calls
    ]
    return [{"role": role, "parts": said} for role, said in (("model", parts), ("user", results)) if said]
