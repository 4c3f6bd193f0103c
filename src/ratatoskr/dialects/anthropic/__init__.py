"""Anthropic's Messages API: read its requests, carry a conversation on, and write replies. `reader` reads replies."""

from collections.abc import Iterable, Iterator, Sequence

from msgspec.structs import replace

from ratatoskr.core import jsontext
from ratatoskr.core.jsontext import Json, JsonObject, as_count, as_list, as_object, as_text
from ratatoskr.dialects.anthropic.reader import MessagesReader, detects
from ratatoskr.dialects.base import Dialect, Frame, History
from ratatoskr.dialects.elements import Element, ParsedRequest, section
from ratatoskr.dialects.facts import Error
from ratatoskr.dialects.fields import objects, whole, without
from ratatoskr.dialects.requests import (
    NOT_RUN,
    content_elements,
    path_ends,
    path_names_an_api,
    role_of,
    stream_flag,
    system_text,
    tool_element,
    user_message,
)
from ratatoskr.dialects.tokens import tokens_beside_cache
from ratatoskr.dialects.writing import PartWriter, WrittenPart, typed

_SIGNATURE = "bm90IHNpZ25lZA=="  # "not signed": clients only pass it back
_VOID_AFTER_A_FALLBACK = ("thinking", "redacted_thinking", "connector_text", "tool_use")


def read_request(path: str, body: JsonObject) -> ParsedRequest | None:
    if not isinstance(body.get("messages"), list):
        return None
    if not path_ends(path, "/messages") and (path_names_an_api(path) or not _has_own_shape(body)):
        return None
    thread = as_object(body.get("thread"))
    sections = [
        section("/tools", body.get("tools"), _tool_of_thread if thread else tool_element),
        section("/system", body.get("system"), _system_of_thread if thread else system_text),
        section("/messages", body["messages"], _message),
    ]
    by_path = True if path_ends(path, "/invoke-with-response-stream") else None  # on Bedrock
    previous = as_text(thread.get("previous_message_id"))
    return ParsedRequest(
        sections,
        without(body, "messages", "system", "tools"),
        stream_flag(body, by_path),
        history="kept" if previous else "resent",
        previous=previous,
    )


def _tool_of_thread(value: Json) -> list[Element]:
    """A message thread keeps its tools and its system text, so only its first request has them."""
    return [replace(element, is_stored=True) for element in tool_element(value)]


def _system_of_thread(value: Json) -> list[Element]:
    return [replace(element, is_stored=True) for element in system_text(value)]


def _has_own_shape(body: JsonObject) -> bool:
    if "anthropic_version" in body or ("system" in body and "max_tokens" in body):
        return True
    blocks = (block for message in objects(body["messages"])[-2:] for block in objects(message.get("content")))
    return any("input_schema" in tool for tool in objects(body.get("tools"))) or any(
        block.get("type") in ("tool_use", "tool_result") for block in blocks
    )


def _message(value: Json) -> Iterator[Element]:
    message = as_object(value)
    return content_elements(
        "/content", role_of(message.get("role")), (message.get("content") or "") if message else None
    )


def unchained(request: JsonObject, earlier: Iterable[tuple[JsonObject, Sequence[JsonObject]]]) -> JsonObject:
    """Write out the replies that a message thread's request continues, with the first request's tools and system."""
    for asked, events in earlier:
        previous = as_object(request.get("thread")).get("previous_message_id")
        if not previous:
            break
        if any(as_object(event.get("message", event)).get("id") == previous for event in events):
            reply = {"role": "assistant", "content": _blocks(events)}
            messages = [*as_list(asked.get("messages")), reply, *as_list(request.get("messages"))]
            inherited = {key: asked[key] for key in ("system", "tools", "thread") if key in asked}
            request = request | inherited | {"messages": messages}
    return request


def reply_messages(events: Sequence[JsonObject]) -> list[Json]:
    blocks = [block for block in _blocks(events) if block.get("type") != "text" or as_text(block.get("text")).strip()]
    handover = max((at for at, block in enumerate(blocks) if block.get("type") == "fallback"), default=0)
    blocks[:handover] = [block for block in blocks[:handover] if block.get("type") not in _VOID_AFTER_A_FALLBACK]
    answered = [block.get("tool_use_id") for block in blocks]
    # The API refuses one of its own calls that has no result.
    blocks = [
        block for block in blocks if not as_text(block.get("type")).endswith("_tool_use") or block.get("id") in answered
    ]
    while blocks and blocks[-1].get("type") in ("thinking", "redacted_thinking"):  # nor may a message end in thought
        blocks.pop()
    results = [
        {"type": "tool_result", "tool_use_id": block.get("id"), "content": NOT_RUN, "is_error": True}
        for block in blocks
        if block.get("type") == "tool_use"
    ]
    sides = (("assistant", blocks), ("user", results))
    return [{"role": role, "content": content} for role, content in sides if content]


def _blocks(events: Sequence[JsonObject]) -> list[JsonObject]:
    """Return the content as the API sent it, less what a cut left unusable."""
    blocks: list[JsonObject] = []
    unfinished: dict[int | None, tuple[JsonObject, list[JsonObject]]] = {}
    for event in events:
        kind, index = event.get("type"), as_count(event.get("index"))
        if kind in ("message", "message_start"):
            blocks += objects(as_object(event.get("message", event)).get("content"))
        elif kind == "content_block_start":
            unfinished[index] = (as_object(event.get("content_block")), [])
        elif kind == "content_block_delta":
            unfinished.setdefault(index, ({"type": "text"}, []))[1].append(as_object(event.get("delta")))
        elif kind == "content_block_stop" and index in unfinished:
            block = _folded(*unfinished.pop(index))
            blocks += [block] if block and not event.get("incomplete") else []
    return blocks + [_folded(start, deltas) for start, deltas in unfinished.values() if start.get("type") == "text"]


def _folded(start: JsonObject, deltas: list[JsonObject]) -> JsonObject:
    """Return a block with its deltas applied; empty if they leave a call's input broken."""
    block = dict(start)
    for key in ("text", "thinking", "signature", "content", "encrypted_content"):
        if pieces := [as_text(delta[key]) for delta in deltas if key in delta]:
            block[key] = whole(as_text(start.get(key)) + "".join(pieces))
    if citations := [delta["citation"] for delta in deltas if "citation" in delta]:
        block["citations"] = as_list(start.get("citations")) + citations
    if as_text(start.get("type")).endswith("tool_use"):
        streamed = whole("".join(as_text(delta.get("partial_json")) for delta in deltas))
        block["input"] = jsontext.loads_or(streamed) if streamed else start.get("input", {})
        return block if isinstance(block["input"], dict) else {}
    return block


class MessagesWriter(PartWriter):
    finish_words = {"stop": "end_turn", "length": "max_tokens", "calls": "tool_use", "filtered": "refusal"}

    def opening(self) -> list[Frame]:
        return [typed("message_start", message=self.reply() | {"stop_reason": None})]

    def start(self, part: WrittenPart) -> list[Frame]:
        return [typed("content_block_start", index=part.index, content_block=_block(part))]

    def delta(self, part: WrittenPart, text: str) -> list[Frame]:
        kinds = {"thinking": ("thinking_delta", "thinking"), "call": ("input_json_delta", "partial_json")}
        return [_delta(part, *kinds.get(part.kind, ("text_delta", "text")), text)]

    def stop(self, part: WrittenPart) -> list[Frame]:
        signed = [_delta(part, "signature_delta", "signature", _SIGNATURE)] if part.kind == "thinking" else []
        return [*signed, typed("content_block_stop", index=part.index)]

    def closing(self) -> list[Frame]:
        return [typed("message_delta", delta=self._stop_fields(), usage=self._usage()), typed("message_stop")]

    def failure(self, error: Error) -> Frame:
        return typed("error", error={"type": "api_error", "message": error.message})

    def reply(self) -> JsonObject:
        identity = {"id": f"msg_{self.serial}", "type": "message", "role": "assistant", "model": self.model}
        return {
            **identity,
            "content": [_block(part) for part in self.parts],
            **self._stop_fields(),
            "usage": self._usage(),
        }

    def _stop_fields(self) -> JsonObject:
        """This API has no refusal text: the words are said as text, and the reason marks them."""
        return {"stop_reason": "refusal" if self.joined("refusal") else self.finish_reason, "stop_sequence": None}

    def _usage(self) -> JsonObject:
        return dict(zip(("input_tokens", "output_tokens"), self.token_counts, strict=True))


def _delta(part: WrittenPart, kind: str, field: str, text: str) -> Frame:
    return typed("content_block_delta", index=part.index, delta={"type": kind, field: text})


def _block(part: WrittenPart) -> JsonObject:
    if part.kind == "call":
        return {"type": "tool_use", "id": part.id, "name": part.name, "input": part.arguments}
    if part.kind == "thinking":
        return {"type": "thinking", "thinking": part.text, "signature": _SIGNATURE if part.pieces else ""}
    return {"type": "text", "text": part.text}


DIALECT = Dialect(
    "anthropic",
    detects,
    MessagesReader,
    read_request,
    MessagesWriter,
    History(user_message, reply_messages),
    rank=3,
    unchained=unchained,
    most_cache_markers=4,
    provider="anthropic",
    operation="chat",
    streams_by_default=False,
    sends_in_lumps=True,
    finish_reasons=(
        *("end_turn", "tool_use", "max_tokens", "stop_sequence", "pause_turn", "compaction", "server_timeout"),
        "model_context_window_exceeded",
    ),
    tokens=tokens_beside_cache,
)
