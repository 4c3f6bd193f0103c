"""OpenAI's Chat Completions and legacy Completions, which many other servers copy.

This module reads requests, carries a conversation on, and writes replies. `reader` reads replies.
"""

from collections import defaultdict
from collections.abc import Sequence

from ratatoskr.core import jsontext
from ratatoskr.core.jsontext import Json, JsonObject, as_list, as_object, as_text
from ratatoskr.dialects.base import Dialect, Frame, History
from ratatoskr.dialects.elements import ParsedRequest, section
from ratatoskr.dialects.facts import Error, Fact, Refusal, Text, Thinking, ToolArguments, ToolEnd, ToolStart
from ratatoskr.dialects.fields import joined, objects, stage_of, whole, without
from ratatoskr.dialects.openai_chat.reader import ChatReader, detects
from ratatoskr.dialects.requests import (
    NOT_RUN,
    chat_message,
    path_ends,
    path_names_an_api,
    stream_flag,
    tool_element,
    user_message,
    user_text,
)
from ratatoskr.dialects.writing import PartWriter, WrittenPart

_FIELDS = {"text": "content", "thinking": "reasoning_content", "refusal": "refusal"}


def read_request(path: str, body: JsonObject) -> ParsedRequest | None:
    has_messages = any("role" in as_object(message) for message in as_list(body.get("messages")))
    if not path_ends(path, "/completions") and (path_names_an_api(path) or not has_messages):
        return None
    tools = "functions" if "functions" in body and not body.get("tools") else "tools"
    conversation = ("prompt", user_text) if "prompt" in body and not has_messages else ("messages", chat_message)
    sections = [section(f"/{key}", body.get(key), read) for key, read in ((tools, tool_element), conversation)]
    return ParsedRequest(sections, without(body, "messages", "prompt", "tools", "functions"), stream_flag(body))


def reply_messages(events: Sequence[JsonObject]) -> list[Json]:
    reader = ChatReader()
    choices = [choice for event in events for choice in objects(event.get("choices")) if not choice.get("index")]
    deltas = [as_object(choice.get("delta") or choice.get("message")) for choice in choices]
    read = [fact for event in events for fact in reader.event("", event)]
    text, calls = joined(read, Text, Refusal), _finished_calls(read, deltas)
    if not (text or calls):
        return []
    message: JsonObject = {"role": "assistant", "content": text or None}
    if details := _reasoning_details(deltas):
        message["reasoning_details"] = details
    if calls:
        message["tool_calls"] = calls
        if any(delta.get("reasoning_content") for delta in deltas):  # DeepSeek wants it back beside calls
            message["reasoning_content"] = joined(read, Thinking)
    return [message, *({"role": "tool", "tool_call_id": call["id"], "content": NOT_RUN} for call in calls)]


def _finished_calls(read: list[Fact], deltas: list[JsonObject]) -> list[JsonObject]:
    starts = {fact.key: fact for fact in read if isinstance(fact, ToolStart)}
    pieces: dict[str, list[str]] = defaultdict(list)
    for fact in read:
        if isinstance(fact, ToolArguments):
            pieces[fact.key].append(fact.text)
    extras = _extra_content(deltas)
    calls: list[JsonObject] = []
    for start in (starts[fact.key] for fact in read if isinstance(fact, ToolEnd)):
        if fields := _call_fields(start, whole("".join(pieces[start.key]))):
            calls.append({"id": start.id or f"call_{len(calls)}"} | fields | extras.get(start.id, {}))
    return calls


def _call_fields(start: ToolStart, arguments: str) -> JsonObject:
    """Return a call as a request holds it, or nothing for one that the server would refuse."""
    if start.freeform:
        return {"type": "custom", "custom": {"name": start.name, "input": arguments}}
    if start.vendor or not isinstance(jsontext.loads_or(arguments or "{}"), dict):
        return {}
    return {"type": "function", "function": {"name": start.name, "arguments": arguments or "{}"}}


def _extra_content(deltas: list[JsonObject]) -> dict[str, JsonObject]:
    """Return the field that holds Gemini's thought signature, for detail call's id."""
    return {
        as_text(fragment.get("id")): {"extra_content": fragment["extra_content"]}
        for delta in deltas
        for fragment in objects(delta.get("tool_calls"))
        if "extra_content" in fragment
    }


def _reasoning_details(deltas: list[JsonObject]) -> list[JsonObject]:
    """Return OpenRouter's blocks, which carry signatures, with each one's fragments joined."""
    details: list[JsonObject] = []
    for fragment in (detail for delta in deltas for detail in objects(delta.get("reasoning_details"))):
        last = details[-1] if details else {}
        if not details or "data" in fragment or any(last.get(key) != fragment.get(key) for key in ("type", "index")):
            details.append(dict(fragment))
            continue
        for key, value in fragment.items():
            if value:
                last[key] = as_text(last.get(key)) + as_text(value) if key in ("text", "summary") else value
    return details


class ChatWriter(PartWriter):
    finish_words = {"stop": "stop", "length": "length", "calls": "tool_calls", "filtered": "content_filter"}

    def opening(self) -> list[Frame]:
        return [self._chunk({"role": "assistant", "content": ""})]

    def start(self, part: WrittenPart) -> list[Frame]:
        return [self._fragment(part, _call(part))] if part.kind == "call" else []

    def delta(self, part: WrittenPart, text: str) -> list[Frame]:
        if part.kind == "call":
            return [self._fragment(part, {"function": {"arguments": text}})]
        return [self._chunk({_FIELDS[part.kind]: text})]

    def closing(self) -> list[Frame]:
        frames = [self._chunk({}, self.finish_reason)]
        if as_object(self.request.get("stream_options")).get("include_usage"):
            frames.append(Frame(self._envelope("chat.completion.chunk", []) | self._usage()))
        elif self.usage:  # not in a chunk of its own: a client that did not ask may not expect empty choices
            frames[0].data |= self._usage()
        return [*frames, Frame("[DONE]")]

    def failure(self, error: Error) -> Frame:
        return Frame({"error": {"message": error.message, "type": "server_error", "param": None, "code": None}})

    def reply(self) -> JsonObject:
        message: JsonObject = {"role": "assistant", "content": self.joined("text") or (None if self.parts else "")}
        message["refusal"] = self.joined("refusal") or None
        if thinking := self.joined("thinking"):
            message["reasoning_content"] = thinking
        if calls := self.calls():
            message["tool_calls"] = [_call(call) for call in calls]
        choice = {"index": 0, "message": message, "logprobs": None, "finish_reason": self.finish_reason}
        return self._envelope("chat.completion", [choice]) | (self._usage() if self.usage else {})

    def _fragment(self, part: WrittenPart, fields: JsonObject) -> Frame:
        index = sum(call.index < part.index for call in self.calls())
        return self._chunk({"tool_calls": [{"index": index, **fields}]})

    def _chunk(self, delta: JsonObject, finish_reason: str | None = None) -> Frame:
        choice = {"index": 0, "delta": delta, "logprobs": None, "finish_reason": finish_reason}
        return Frame(self._envelope("chat.completion.chunk", [choice]))

    def _envelope(self, kind: str, choices: list[JsonObject]) -> JsonObject:
        identity = {"id": f"chatcmpl-{self.serial}", "object": kind, "created": self.created}
        return {**identity, "model": self.model, "choices": choices}

    def _usage(self) -> JsonObject:
        read, written = self.token_counts
        return {"usage": {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}}


def _call(part: WrittenPart) -> JsonObject:
    return {"id": part.id, "type": "function", "function": {"name": part.name, "arguments": part.text}}


DIALECT = Dialect(
    "openai-chat",
    detects,
    ChatReader,
    read_request,
    ChatWriter,
    History(user_message, reply_messages),
    rank=4,  # it takes any request that has `messages`
    provider="openai",
    operation="chat",
    streams_by_default=False,
    finish_reasons=("stop", "length", "tool_calls", "content_filter", "function_call", "model_length"),
    event_stage=lambda value: stage_of(value.get("choices"), "finish_reason"),
)
