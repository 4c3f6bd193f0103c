"""Read a Converse request, or the prompt of an InvokeModel one."""

import re
from collections.abc import Iterator

from msgspec.structs import replace

from ratatoskr.core.jsontext import Json, JsonObject, as_object, as_text
from ratatoskr.core.pointer import lookup
from ratatoskr.dialects.bedrock.reader import result_of
from ratatoskr.dialects.elements import Element, ParsedRequest, Role, Section, section
from ratatoskr.dialects.fields import numbered, objects, without
from ratatoskr.dialects.requests import role_of, signature_in, text_element, user_text
from ratatoskr.dialects.vendors import model_asked_for

_PATH = re.compile(r"/model/.+/(?:(converse)(-stream)?|invoke(-with-response-stream)?)/?$")
_MEDIA = ("image", "document", "video", "audio")


def read_request(path: str, body: JsonObject) -> ParsedRequest | None:
    """Through InvokeModel, Nova takes what Converse does, and Claude and others take their own API's requests."""
    if not (route := _PATH.search(path)) or "anthropic_version" in body:
        return None
    blocks = [block for message in objects(body.get("messages"))[:1] for block in objects(message.get("content"))]
    prompt = next((key for key in ("prompt", "inputText") if isinstance(body.get(key), str)), "")
    if route[1] or (blocks and "type" not in blocks[0]):
        config = as_object(body.get("toolConfig"))
        sections = [
            _with_cache_points("/toolConfig/tools", config.get("tools"), section("", None, _tool)),
            _with_cache_points("/system", body.get("system"), section("", None, _system)),
            section("/messages", body.get("messages"), _message),
        ]
        choice = {"toolConfig": rest} if (rest := without(config, "tools")) else {}
        parameters = without(body, "toolConfig", "system", "messages") | choice
    elif prompt and "embed" not in path:
        sections, parameters = [section(f"/{prompt}", body[prompt], user_text)], without(body, prompt)
    else:
        return None
    return ParsedRequest(sections, {"model": model_asked_for(path, {})} | parameters, bool(route[2] or route[3]))


def _with_cache_points(pointer: str, given: Json, reader: Section) -> Section:
    """A cache point is an entry of its own. It is noted on the entry before it, since part is read alone."""
    values = section(pointer, given, reader.read).values
    marked = [
        value | {"endsCache": True} if isinstance(value, dict) and "cachePoint" in as_object(following) else value
        for value, following in zip(values, [*values[1:], None], strict=False)
    ]
    return replace(reader, pointer=pointer, values=marked, is_list=isinstance(given, list))


def _tool(value: Json) -> Iterator[Element]:
    entry = as_object(value)
    if spec := as_object(entry.get("toolSpec") or entry.get("systemTool")):
        definition = spec | {"inputSchema": schema} if (schema := lookup(spec, "/inputSchema/json")) else spec
        yield Element("", "tool", "system", definition, name=as_text(spec.get("name")), ends_cache="endsCache" in entry)


def _system(value: Json) -> Iterator[Element]:
    entry = as_object(value)
    return (replace(element, ends_cache="endsCache" in entry) for element in _block("", "system", entry))


def _message(value: Json) -> list[Element]:
    message, elements = as_object(value), list[Element]()
    role = role_of(message.get("role"))
    for pointer, block in numbered(message.get("content"), "/content"):
        if "cachePoint" in block and elements:
            elements[-1].ends_cache = True
        elements += _block(pointer, role, block)
    return elements or ([text_element("/content", role, "")] if message else [])


def _block(pointer: str, role: Role, block: JsonObject) -> Iterator[Element]:
    kind = next(iter(block), "cachePoint")
    held = as_object(block.get(kind))
    call_id = as_text(held.get("toolUseId"))
    if "text" in block:
        yield text_element(pointer, role, block["text"])
    elif kind == "toolUse":
        vendor = held.get("type") == "server_tool_use"
        yield Element(pointer, "call", role, held.get("input"), call_id, as_text(held.get("name")), vendor=vendor)
    elif kind == "toolResult":
        vendor, failed = role == "assistant", held.get("status") == "error"
        yield Element(
            pointer, "result", role if vendor else "tool", result_of(held), call_id, failed=failed, vendor=vendor
        )
    elif kind == "reasoningContent":
        thought = as_object(held.get("reasoningText"))
        if text := as_text(thought.get("text")):
            yield Element(pointer, "thinking", role, text)
        yield from signature_in(f"{pointer}/{kind}/reasoningText", thought, "signature")
        yield from signature_in(f"{pointer}/{kind}", held, "redactedContent")
    elif kind == "citationsContent":
        yield text_element(pointer, role, "".join(as_text(part.get("text")) for part in objects(held.get("content"))))
    elif kind == "guardContent" and "text" in held:
        yield text_element(pointer, role, lookup(held, "/text/text"))
    elif kind != "cachePoint":
        yield Element(pointer, "media" if kind in _MEDIA else "other", role, held, name=kind)
