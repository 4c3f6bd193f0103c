"""Read Amazon Bedrock's Converse API, and InvokeModel for the models that do not speak another dialect through it."""

import re
from collections.abc import Iterable, Iterator

from msgspec import Struct
from msgspec.structs import replace

from ratatoskr.core.jsontext import Json, JsonObject, as_count, as_object, as_text
from ratatoskr.core.pointer import lookup, pick
from ratatoskr.dialects import facts
from ratatoskr.dialects.base import Dialect
from ratatoskr.dialects.elements import Element, ParsedRequest, Role, Section, section
from ratatoskr.dialects.facts import End, Fact, Finding, Text, Thinking
from ratatoskr.dialects.fields import (
    arguments_text,
    each_object,
    failure_in,
    numbered,
    objects,
    text_facts,
    usage_in,
    without,
)
from ratatoskr.dialects.finishes import finish_meaning
from ratatoskr.dialects.grammar import ToolIds, check_tool_name, left_open, no_call, quoted, unknown_event
from ratatoskr.dialects.reader import LastRead, ReplyReader
from ratatoskr.dialects.requests import role_of, signature_in, text_element, user_text
from ratatoskr.dialects.tokens import tokens_beside_cache
from ratatoskr.dialects.vendors import model_asked_for

# What each event holds.
_MARKS = {
    "messageStart": "role",
    "contentBlockStart": "start",
    "contentBlockDelta": "delta",
    "contentBlockStop": "contentBlockIndex",
    "messageStop": "stopReason",
    "metadata": "usage",
}
_EXCEPTION = re.compile(
    r"(internalServer|modelStreamError|modelTimeout|validation|throttling|serviceUnavailable)Exception"
)
_METRICS = "amazon-bedrock-invocationMetrics"
# Where Llama, Titan and Mistral put a completion's parts.
_TEXT = ["/generation", "/outputText", "/results/0/outputText", "/outputs/0/text"]
_REASON = ["/stop_reason", "/completionReason", "/results/0/completionReason", "/outputs/0/stop_reason"]
_READ = [f"/{_METRICS}/inputTokenCount", "/prompt_token_count", "/inputTextTokenCount"]
_WRITTEN = [f"/{_METRICS}/outputTokenCount", "/generation_token_count", "/results/0/tokenCount"]

_PATH = re.compile(r"/model/.+/(?:(converse)(-stream)?|invoke(-with-response-stream)?)/?$")
_MEDIA = ("image", "document", "video", "audio")


def _unwrapped(name: str, value: JsonObject) -> tuple[str, JsonObject]:
    """The SDKs, and Nova through InvokeModel, put an event under its name."""
    key = next((key for key in value if key in _MARKS or _EXCEPTION.fullmatch(key)), "") if len(value) <= 2 else ""
    is_wrapped = key and not name and (key != "metadata" or value.keys() <= {key, _METRICS})
    return (key, as_object(value[key])) if is_wrapped else (name, value)


def _is_completion(value: JsonObject) -> bool:
    is_marked = "generation_token_count" in value or "inputTextTokenCount" in value
    if not is_marked and "stop_reason" not in as_object(lookup(value, "/outputs/0")):
        return False
    return pick(value, _TEXT, str) is not None


def detects(name: str, value: JsonObject) -> bool:
    name, value = _unwrapped(name, value)
    if name == "metadata":
        return "inputTokens" in as_object(value.get("usage"))
    is_reply = "stopReason" in value and "message" in as_object(value.get("output"))
    return is_reply or _MARKS.get(name) in value or bool(_EXCEPTION.fullmatch(name)) or _is_completion(value)


class _ConverseBlock(Struct):
    key: str
    is_call: bool = False
    is_open: bool = True
    result: JsonObject | None = None  # of one of Bedrock's own tools, as far as it has come


class ConverseReader(ReplyReader):
    def __init__(self, request: ParsedRequest | None = None) -> None:
        super().__init__(request)
        self._blocks: dict[int | None, _ConverseBlock] = {}
        self._block_count = 0
        self._tool_ids = ToolIds()
        self._client_call = self._reason = ""
        self._has_begun = self._has_start = self._has_call = False

    def event(self, name: str, value: JsonObject) -> Iterable[Fact]:
        name, value = _unwrapped(name, value)
        if error := failure_in(name, value):
            yield error
        elif _is_completion(value):
            yield from _completion(value)
        elif name not in _MARKS:
            yield unknown_event(name)
        elif name == "messageStart":
            yield from self._start(value)
        elif name == "metadata":
            yield from _totals(value)
            yield from [End()] if self._reason else ()
        else:
            if not self._has_begun:
                self._has_begun = True
                yield Finding("delta-before-start", f"{name} came before messageStart")
            if self._reason:
                yield Finding("content-after-finish", f"{name} came after messageStop")
            yield from self._stop(value) if name == "messageStop" else self._block_event(name, value)

    def document(self, value: JsonObject) -> Iterable[Fact]:
        message = as_object(lookup(value, "/output/message"))
        if not message:
            yield from self.event("", value)
            return
        for index, content in enumerate(objects(message.get("content"))):
            yield from self._open(index, content)
            yield from self._delta(self._blocks[index], content)
            yield from self._close(self._blocks[index])
        yield from [*self._stop(value), *_totals(value), End()]

    def ending(self, clean: bool) -> Iterable[Fact]:
        return [End()] if clean and self._reason else []

    def starts_run(self, last: LastRead) -> bool:
        return last.is_one_delta

    def _start(self, value: JsonObject) -> Iterator[Fact]:
        if self._has_start:
            yield Finding("doubled-start", "messageStart came twice")
            self._blocks, self._reason = {}, ""
        self._has_begun = self._has_start = True
        if not value.get("role"):
            yield Finding("missing-role", "messageStart has no role")

    def _block_event(self, name: str, value: JsonObject) -> Iterator[Fact]:
        """Only a tool's block has a start event."""
        index = as_count(value.get("contentBlockIndex"))
        block, delta = self._blocks.get(index), as_object(value.get("delta"))
        if name == "contentBlockStart":
            if block and block.is_call:
                yield Finding("tool-index-reused", f"a second block starts with index {index}")
            yield from self._open(index, as_object(value.get("start")))
        elif name == "contentBlockStop":
            yield from self._close(block) if block and block.is_open else ()
        else:
            if block is None:
                yield from self._open(index, {})
                block = self._blocks[index]
            if "toolUse" in delta and not block.is_call:
                block.is_call = True
                yield Finding("delta-before-start", f"a tool's input came for block {index}, which started no call")
            yield from self._delta(block, delta)

    def _open(self, index: int | None, start: JsonObject) -> Iterator[Fact]:
        self._block_count += 1
        block = self._blocks[index] = _ConverseBlock(f"#{self._block_count}")
        if call := as_object(start.get("toolUse")):
            call_id, name = as_text(call.get("toolUseId")), as_text(call.get("name"))
            vendor = call.get("type") == "server_tool_use"
            block.is_call = self._has_call = True
            self._client_call = self._client_call if vendor else name
            yield from [*self._tool_ids.check(call_id, name), *check_tool_name(name, call_id)]
            yield facts.ToolStart(block.key, call_id, name, vendor)
        elif result := as_object(start.get("toolResult")):
            block.result = result | {"content": objects(result.get("content"))}

    def _delta(self, block: _ConverseBlock, delta: JsonObject) -> Iterator[Fact]:
        """A block that came whole is read as its only delta."""
        reasoning, cited = as_object(delta.get("reasoningContent")), as_object(delta.get("citationsContent"))
        thought = as_object(reasoning.get("reasoningText")) or reasoning
        yield from text_facts(Thinking, thought.get("text"))
        yield from text_facts(facts.Signature, thought.get("signature") or thought.get("redactedContent"))
        for holder in (delta, *objects(cited.get("content"))):
            yield from text_facts(Text, holder.get("text"))
        for source in objects(cited.get("citations") or [delta.get("citation")]):
            yield facts.Citation(
                as_text(pick(source, ["/location/web/url", "/source"])), as_text(source.get("title")), source
            )
        if arguments := lookup(delta, "/toolUse/input"):
            yield facts.ToolArguments(block.key, arguments_text(arguments))
        if block.result:
            block.result["content"] += objects(delta.get("toolResult"))

    def _close(self, block: _ConverseBlock) -> Iterator[Fact]:
        block.is_open = False
        if block.is_call:
            yield facts.ToolEnd(block.key)
        if result := block.result:
            yield facts.ToolResult(as_text(result.get("toolUseId")), result_of(result), result.get("status") == "error")

    def _stop(self, value: JsonObject) -> Iterator[Fact]:
        self._reason = reason = as_text(value.get("stopReason"))
        if not reason:
            self._reason = "unknown"
            yield Finding("missing-finish-reason", "messageStop has no stopReason")
            return
        calls = (f"block {index}" for index, block in self._blocks.items() if block.is_open and block.is_call)
        yield from left_open(calls, "messageStop", legal=finish_meaning(reason).is_short)
        if reason == "end_turn" and self._client_call:
            evidence = f'the reply calls {quoted(self._client_call)}, but its stopReason is "end_turn"'
            yield Finding("tool-finishes-as-stop", evidence)
        if reason == "tool_use" and not self._has_call:
            yield no_call(reason)
        yield facts.Finish(reason)


def result_of(result: JsonObject) -> Json:
    """A result that is only text, or one JSON value, is given as that."""
    parts = objects(result.get("content"))
    if all("text" in part for part in parts):
        return "\n".join(as_text(part["text"]) for part in parts)
    return parts[0]["json"] if len(parts) == 1 and "json" in parts[0] else parts


def _totals(value: JsonObject) -> list[Fact]:
    routed = text_facts(facts.Model, lookup(value, "/trace/promptRouter/invokedModelId"))
    tier = text_facts(facts.Billing, lookup(value, "/serviceTier/type"))
    return [*routed, *tier, *usage_in(value.get("usage"), "inputTokens", "outputTokens")]


def _completion(value: JsonObject) -> Iterator[Fact]:
    yield from text_facts(Text, pick(value, _TEXT, str))
    if reason := as_text(pick(value, _REASON, str)):
        counts = {"input_tokens": pick(value, _READ), "output_tokens": pick(value, _WRITTEN)}
        yield from [*usage_in(counts), facts.Finish(reason), End()]


def read_request(path: str, body: JsonObject) -> ParsedRequest | None:
    """Through InvokeModel, Nova takes what Converse does, and Claude and others take their own API's requests."""
    if not (route := _PATH.search(path)) or "anthropic_version" in body:
        return None
    blocks = objects(next(each_object(body.get("messages")), {}).get("content"))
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
    """A cache point is an entry of its own. It is noted on the entry before it, since each is read alone."""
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


DIALECT = Dialect(
    "bedrock",
    detects,
    ConverseReader,
    read_request,
    most_cache_markers=4,
    provider="aws.bedrock",
    operation="chat",
    streams_by_default=False,
    sends_in_lumps=True,
    tokens=tokens_beside_cache,
)
