"""Read and write Ollama's own API, /api/chat and /api/generate, which streams NDJSON."""

import re
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime
from functools import partial
from zlib import crc32

from ratatoskr.core import jsontext
from ratatoskr.core.jsontext import Json, JsonObject, as_object, as_text
from ratatoskr.core.safetext import safe_line
from ratatoskr.core.wire.items import Item
from ratatoskr.dialects import facts
from ratatoskr.dialects.base import Dialect, Frame, History
from ratatoskr.dialects.elements import Element, ParsedRequest, section
from ratatoskr.dialects.facts import Error, Fact, Finding, Text, Thinking
from ratatoskr.dialects.fields import failure_in, objects, text_facts, usage_in, whole, whole_call, without
from ratatoskr.dialects.grammar import ToolIds, quoted, unknown_event
from ratatoskr.dialects.reader import LastRead, ReplyReader
from ratatoskr.dialects.requests import (
    NOT_RUN,
    chat_message,
    path_ends,
    path_names_an_api,
    stream_flag,
    system_text,
    tool_element,
    user_message,
    user_text,
)
from ratatoskr.dialects.writing import PartWriter, WrittenPart

_ESCAPE = re.compile(r"\\.")


def detects(name: str, value: JsonObject) -> bool:
    has_reply = isinstance(value.get("message"), dict) or isinstance(value.get("response"), str)
    is_marked = "model" in value or "created_at" in value or "role" in as_object(value.get("message"))
    return has_reply and is_marked and isinstance(value.get("done"), bool)


class OllamaReader(ReplyReader):
    varying = re.compile("/created_at")

    def __init__(self, request: ParsedRequest | None = None) -> None:
        super().__init__(request)
        self._tool_ids = ToolIds()
        self._call_count = 0
        self._has_begun = self._is_done = self._is_line_split = False

    def event(self, name: str, value: JsonObject) -> Iterable[Fact]:
        if error := failure_in(name, value):
            yield error
            return
        if value.keys().isdisjoint(("message", "response", "done")):
            yield unknown_event(value.get("type"))
            return
        message = _message_in(value)
        content = list(self._content(message))
        if not self._has_begun:
            self._has_begun = True
            yield from text_facts(facts.Model, value.get("model"))
            if content and not message.get("role"):
                yield Finding("missing-role", "the message has no role")
        if content and self._is_done:
            yield Finding("content-after-finish", 'more of the reply came after "done": true')
        yield from content
        if value.get("done") is True:
            self._is_done = True
            counts = {key: count for key, count in value.items() if key.endswith(("_count", "_duration"))}
            yield from usage_in(counts, "prompt_eval_count", "eval_count")
            yield from text_facts(partial(facts.Handle, "reply"), _context_id(value))
            yield from text_facts(facts.Finish, value.get("done_reason"))
            yield facts.End()

    def not_an_object(self, item: Item, findings: list[Fact]) -> Iterable[Fact]:
        """In NDJSON, a raw newline in a string makes two broken lines of one."""
        text = item.text.rstrip()
        if text.startswith('{"'):
            self._is_line_split = _ESCAPE.sub("", text).count('"') % 2 == 1
        if not self._is_line_split:
            return super().not_an_object(item, findings)
        self._is_line_split = text.startswith('{"') or not text.endswith("}")
        return [Finding("raw-newline", f"a line ends inside a JSON string: {safe_line(text[-60:])}")]

    def starts_run(self, last: LastRead) -> bool:
        return last.is_one_delta

    def _content(self, message: JsonObject) -> Iterator[Fact]:
        yield from text_facts(Thinking, message.get("thinking"))
        yield from text_facts(Text, message.get("content"))
        for call in objects(message.get("tool_calls")):
            function, call_id = as_object(call.get("function")), as_text(call.get("id"))
            name, arguments = as_text(function.get("name")), function.get("arguments")
            if not isinstance(arguments, dict | None):
                yield Finding("unexpected-shape", f"a call's arguments are not an object: {quoted(arguments)}")
            self._call_count += 1
            yield from self._tool_ids.check(call_id, name, optional=True)
            yield from whole_call(f"#{self._call_count}", call_id, name, arguments)


def _message_in(value: JsonObject) -> JsonObject:
    """Return a line's message. In /api/generate its fields are at the top level."""
    if isinstance(value.get("message"), dict):
        return as_object(value["message"])
    return {**value, "role": "assistant", "content": value.get("response")}


def read_request(path: str, body: JsonObject) -> ParsedRequest | None:
    has_own_shape = any(key in body for key in ("options", "keep_alive", "think")) and not path_names_an_api(path)
    if "model" not in body or not (path_ends(path, "/api/chat", "/api/generate") or has_own_shape):
        return None
    if not (objects(body.get("messages")) or as_text(body.get("prompt"))):  # it loads a model, or is no conversation
        return None
    readers = {
        "tools": tool_element,
        "system": system_text,
        "messages": chat_message,
        "prompt": user_text,
        "images": _image,
    }
    sections = [section(f"/{key}", body.get(key) or None, read) for key, read in readers.items()]
    previous = _context_id(body)
    parameters, stream = without(body, *readers, "context"), stream_flag(body, default=True)
    return ParsedRequest(sections, parameters, stream, "kept" if previous else "resent", previous)


def _image(value: Json) -> list[Element]:
    return [Element("", "media", "user", value, name="image")]


def _context_id(holder: JsonObject) -> str:
    """/api/generate hands out the conversation as tokens, and takes them back in place of messages."""
    return f"context {crc32(jsontext.dumps(holder['context']).encode()):08x}" if holder.get("context") else ""


def reply_messages(events: Sequence[JsonObject]) -> list[Json]:
    pieces = [_message_in(event) for event in events]
    text, thinking = (whole("".join(as_text(piece.get(key)) for piece in pieces)) for key in ("content", "thinking"))
    calls = [call for piece in pieces for call in objects(piece.get("tool_calls"))]
    if not (text or calls):
        return []
    optional = {key: value for key, value in (("thinking", thinking), ("tool_calls", calls)) if value}
    results = [
        {"role": "tool", "tool_name": as_object(call.get("function")).get("name"), "content": NOT_RUN} for call in calls
    ]
    return [{"role": "assistant", "content": text, **optional}, *results]


class OllamaWriter(PartWriter):
    """A request with a `prompt` is answered as /api/generate would, and any other as /api/chat."""

    content_type = "application/x-ndjson"
    finish_words = {"stop": "stop", "length": "length", "calls": "stop", "filtered": "stop"}

    def delta(self, part: WrittenPart, text: str) -> list[Frame]:
        if part.kind == "call":  # sent whole, once it is complete
            return []
        return [Frame(self._line(thinking=text) if part.kind == "thinking" else self._line(text))]

    def stop(self, part: WrittenPart) -> list[Frame]:
        return [Frame(self._line(calls=[part]))] if part.kind == "call" else []

    def closing(self) -> list[Frame]:
        return [Frame(self._line() | self._totals())]

    def failure(self, error: Error) -> Frame:
        return Frame({"error": error.message})

    def reply(self) -> JsonObject:
        return self._line(self.joined("text", "refusal"), self.joined("thinking"), self.calls()) | self._totals()

    def _line(self, text: str = "", thinking: str = "", calls: Sequence[WrittenPart] = ()) -> JsonObject:
        optional: JsonObject = {"thinking": thinking} if thinking else {}
        if calls:
            optional["tool_calls"] = [self._call(call) for call in calls]
        if "prompt" in self.request:
            fields = {"response": text, **optional}
        else:
            fields = {"message": {"role": "assistant", "content": text, **optional}}
        now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        return {"model": self.model, "created_at": now, **fields, "done": False}

    def _call(self, part: WrittenPart) -> JsonObject:
        function = {"index": self.calls().index(part), "name": part.name, "arguments": part.arguments}
        return {"id": part.id, "function": function}

    def _totals(self) -> JsonObject:
        counts = dict(zip(("prompt_eval_count", "eval_count"), self.token_counts, strict=True)) if self.usage else {}
        return {"done": True, "done_reason": self.finish_reason, **counts}


DIALECT = Dialect(
    "ollama",
    detects,
    OllamaReader,
    read_request,
    OllamaWriter,
    History(user_message, reply_messages),
    rank=2,
    own_line=re.compile(rb'\{"error": ?"(?:[^"\\]|\\.)*+"\}\Z'),
    provider="ollama",
    operation="chat",
    leaves_think_tag=lambda parameters: not parameters.get("think"),  # from a model that cannot stop thinking
)
