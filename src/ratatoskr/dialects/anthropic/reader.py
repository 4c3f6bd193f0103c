"""Read the events and whole messages of Anthropic's Messages API as facts."""

from collections.abc import Iterable, Iterator
from functools import partial

from msgspec import Struct

from ratatoskr.core.jsontext import Json, JsonObject, as_count, as_object, as_text
from ratatoskr.dialects import facts
from ratatoskr.dialects.elements import ParsedRequest
from ratatoskr.dialects.facts import End, Fact, Finding, Text, Thinking, ToolArguments
from ratatoskr.dialects.fields import arguments_text, citation_in, failure_in, objects, text_facts, usage_in
from ratatoskr.dialects.finishes import finish_meaning
from ratatoskr.dialects.grammar import (
    IdTracker,
    ToolIds,
    check_name,
    check_tool_name,
    finding,
    left_open,
    no_call,
    quoted,
    require,
    unknown_event,
)
from ratatoskr.dialects.reader import LastRead, ReplyReader

# What each event must hold to be told from another API's event of the same name.
MARKS = {
    "message_start": "message",
    "message_delta": "usage",
    "content_block_start": "content_block",
    "content_block_delta": "delta",
    "content_block_stop": "index",
}
# What the SDK's accumulator reads without looking.
REQUIRED = {
    "message_start": "message{} message.content[] message.usage{}",
    "content_block_start": "content_block{} content_block.type",
    "message_delta": "delta{} usage{} usage.output_tokens#",
}
REQUIRED_IN_BLOCK = {"text": "text", "thinking": "thinking"}
_ERRORS = ("overloaded_error", "api_error", "rate_limit_error", "invalid_request_error", "authentication_error")
BLOCK_OF_DELTA = {
    "text_delta": "text",
    "citations_delta": "text",
    "thinking_delta": "thinking",
    "signature_delta": "thinking",
    "input_json_delta": "tool_use",
    "compaction_delta": "compaction",
}


def detects(name: str, value: JsonObject) -> bool:
    kind = as_text(value.get("type")) or name
    if kind == "message":
        return "stop_reason" in value and isinstance(value.get("content"), list)
    if kind == "error":
        return as_object(value.get("error")).get("type") in _ERRORS and "sequence_number" not in value
    if kind == "message_start":
        return not as_object(value.get("message")).keys().isdisjoint(("usage", "stop_reason", "model"))
    if kind == "message_delta" and "stop_reason" in as_object(value.get("delta")):
        return True
    return kind in MARKS and MARKS[kind] in value


class _Block(Struct):
    kind: str  # any kind of tool use is "tool_use"
    key: str
    id: str = ""
    given_input: Json = None  # stands unless deltas follow
    is_open: bool = True


class MessagesReader(ReplyReader):
    def __init__(self, request: ParsedRequest | None = None) -> None:
        super().__init__(request)
        self._id = IdTracker("message")
        self._blocks: dict[int, _Block] = {}
        self._block_count = 0
        self._tool_ids = ToolIds()
        self._client_call = ""
        self._open_calls: dict[str, str] = {}  # by id, the keys of the calls that this reply has not answered
        self._unanswered: dict[str, str] = {}  # the names of the vendor's own calls, by id
        self._usage: JsonObject = {}
        self._reason = ""
        self._has_begun = self._has_start = self._has_stopped = self._has_failed = False

    def event(self, name: str, value: JsonObject) -> Iterable[Fact]:
        if error := failure_in(name, value):
            self._has_failed = True
            yield error
            return
        kind = as_text(value.get("type"))
        yield from check_name(name, kind, optional=kind not in MARKS and kind != "message_stop")
        kind = kind or name
        if kind in MARKS and kind != "message_start" and not self._has_begun:
            self._has_begun = True
            yield Finding("delta-before-start", f"{kind} came before any message_start")
        yield from require(kind, value, REQUIRED.get(kind, ""))
        match kind:
            case "message_start":
                yield from self._start_message(as_object(value.get("message")))
            case "content_block_start" | "content_block_delta" | "content_block_stop":
                yield from self._block_event(kind, value)
            case "message_delta":
                yield from self._count(value.get("usage"))
                yield from self._finish(as_object(value.get("delta")))
            case "message_stop":
                yield from self._stop_message()
            case "ping":
                pass
            case _:
                yield unknown_event(kind)

    def document(self, value: JsonObject) -> Iterable[Fact]:
        if error := failure_in("", value):
            return [error]
        if "content" not in value:
            return []
        return [*require("the message", value, "content[] usage{}"), *self._start_message(value), End()]

    def starts_run(self, last: LastRead) -> bool:
        return last.is_one_delta and last.value.get("type") == "content_block_delta"

    def _start_message(self, message: JsonObject) -> Iterator[Fact]:
        if self._has_start:
            yield Finding("doubled-start", f"a second message_start came, for {quoted(message.get('id'))}")
            if message.get("id") != self._id.value or self._has_stopped:  # a new message counts its blocks anew
                self._blocks, self._reason, self._has_stopped = {}, "", False
        self._has_begun = self._has_start = True
        yield from self._id.check(message.get("id"))
        if not message.get("role"):
            yield Finding("missing-role", "the message has no role")
        yield from text_facts(facts.Model, message.get("model"))
        yield from text_facts(partial(facts.Handle, "reply"), message.get("id"))
        for index, content in enumerate(objects(message.get("content"))):
            yield from self._start_block(index, content)
            yield from self._stop_block(self._blocks[index])
        yield from self._count(message.get("usage"))
        yield from self._finish(message)

    def _block_event(self, kind: str, value: JsonObject) -> Iterator[Fact]:
        index = as_count(value.get("index"))
        if index is None:
            yield Finding("tool-index-missing" if self._is_tool(value) else "unexpected-shape", f"{kind} has no index")
            index = len(self._blocks) if kind == "content_block_start" else next(reversed(self._blocks), 0)
        block = self._blocks.get(index)
        if self._has_stopped or (self._reason and kind != "content_block_stop"):
            end = "message_stop" if self._has_stopped else "the stop_reason"
            yield Finding("content-after-finish", f"{kind} came after {end}")
        if kind == "content_block_start":
            yield from self._checked_start(index, block, as_object(value.get("content_block")))
        elif kind == "content_block_delta":
            yield from self._delta(index, block, as_object(value.get("delta")))
        elif block is None:
            yield Finding("delta-before-start", f"content_block_stop came for block {index}, which never started")
        elif not block.is_open:
            yield Finding("content-after-finish", f"block {index} was stopped twice")
        elif value.get("incomplete") is True:  # it is withdrawn, and a fallback block may take its index
            yield facts.Withdraw()
            self._unanswered.pop(block.id, None)
            self._client_call = "" if block.kind == "tool_use" else self._client_call
            del self._blocks[index]
        else:
            yield from self._stop_block(block)

    @staticmethod
    def _is_tool(value: JsonObject) -> bool:
        return "input" in as_object(value.get("content_block")) or "partial_json" in as_object(value.get("delta"))

    def _checked_start(self, index: int, earlier: _Block | None, content: JsonObject) -> Iterator[Fact]:
        kind = _kind_of(content)
        if earlier and (earlier.kind, earlier.id) == (kind, as_text(content.get("id"))) and earlier.is_open:
            yield Finding("doubled-start", f"block {index} was started twice")
            return
        if earlier and kind != "fallback":
            code: facts.Code = "tool-index-reused" if kind == "tool_use" else "doubled-start"
            yield Finding(code, f"a {quoted(kind)} block has index {index}, as an earlier {quoted(earlier.kind)} did")
        elif self._has_start and index > len(self._blocks) and index - 1 not in self._blocks:
            code = "tool-index-skipped" if kind == "tool_use" else "unexpected-shape"
            yield Finding(code, f"a block has index {index} where {len(self._blocks)} was expected")
        yield from require(f"a {kind} block's start", content, REQUIRED_IN_BLOCK.get(kind, ""))
        yield facts.Mark()
        yield from self._start_block(index, content)

    def _start_block(self, index: int, content: JsonObject) -> Iterator[Fact]:
        block = self._add_block(index, _kind_of(content))
        if block.kind == "text":
            yield from text_facts(Text, content.get("text"))
            yield from map(citation_in, objects(content.get("citations")))
        elif block.kind == "thinking":
            yield from text_facts(Thinking, content.get("thinking"))
            yield from text_facts(facts.Signature, content.get("signature"))
        elif block.kind == "redacted_thinking":
            yield from text_facts(facts.Signature, content.get("data"))
        elif block.kind == "tool_use":
            block.id, block.given_input = as_text(content.get("id")), content.get("input")
            name, vendor = as_text(content.get("name")), content.get("type") != "tool_use"
            if vendor:
                self._unanswered[block.id] = name
            else:
                self._client_call = name
            self._open_calls[block.id] = block.key
            yield from self._tool_ids.check(block.id, name)
            yield from check_tool_name(name, block.id)
            yield facts.ToolStart(block.key, block.id, name, vendor)
        elif block.kind.endswith("tool_result"):
            call_id, result = as_text(content.get("tool_use_id")), content.get("content")
            self._unanswered.pop(call_id, None)
            self._open_calls.pop(call_id, None)
            failed = content.get("is_error") is True or as_text(as_object(result).get("type")).endswith("_error")
            yield facts.ToolResult(call_id, result, failed)
        elif block.kind == "compaction":  # the vendor's summary of the conversation so far, which is not the answer
            block.given_input = content.get("content")
            yield facts.ToolStart(block.key, name="compaction", vendor=True, freeform=True)
        elif block.kind == "fallback":
            yield from self._fall_back(content)

    def _fall_back(self, content: JsonObject) -> Iterator[Fact]:
        """Another model takes over. The first one's text stands, but its thinking and its open calls do not."""
        yield facts.WithdrawThinking()
        yield from map(facts.Withdraw, self._open_calls.values())
        self._open_calls, self._unanswered, self._client_call = {}, {}, ""
        yield from text_facts(facts.Model, as_object(content.get("to")).get("model"))

    def _add_block(self, index: int, kind: str) -> _Block:
        self._block_count += 1
        block = self._blocks[index] = _Block(kind, f"#{self._block_count}")
        return block

    def _delta(self, index: int, block: _Block | None, delta: JsonObject) -> Iterator[Fact]:
        kind = as_text(delta.get("type"))
        wanted = BLOCK_OF_DELTA.get(kind)
        if wanted is None:
            yield unknown_event(kind) if kind else Finding("unexpected-shape", "a delta has no type")
            return
        if block is None:
            yield Finding("delta-before-start", f"{kind} came for block {index}, which never started")
            block = self._add_block(index, wanted)
        elif block.kind != wanted:
            yield Finding("delta-wrong-type", f"{kind} came for block {index}, which is {quoted(block.kind)}")
        elif not block.is_open:
            yield Finding("content-after-finish", f"{kind} came after block {index} was stopped")
        if kind in ("text_delta", "thinking_delta") and not isinstance(delta.get(wanted), str):
            yield Finding("unexpected-shape", f"{kind} has no `{wanted}` string")
        if kind == "input_json_delta":
            yield from require(kind, delta, "partial_json")
        if kind == "citations_delta":
            yield citation_in(as_object(delta.get("citation")))
        elif kind == "text_delta":
            yield from text_facts(Text, delta.get("text"))
        elif kind == "thinking_delta":
            yield from text_facts(Thinking, delta.get("thinking"))
        elif kind == "signature_delta":
            yield from text_facts(facts.Signature, delta.get("signature"))
        elif text := as_text(delta.get("partial_json") or delta.get("content")):
            block.given_input = None
            yield ToolArguments(block.key, text)

    def _stop_block(self, block: _Block) -> Iterator[Fact]:
        block.is_open = False
        if block.kind in ("tool_use", "compaction"):
            if block.given_input:
                yield ToolArguments(block.key, arguments_text(block.given_input))
            yield facts.ToolEnd(block.key)

    def _count(self, usage: Json) -> list[Fact]:
        """Return the usage so far. A later event may leave out an unchanged count, or give 0 for the input."""
        given = {key: count for key, count in as_object(usage).items() if count is not None}
        given |= {key: count for key, count in self._usage.items() if "input" in key and given.get(key) == 0}
        self._usage = self._usage | given
        return usage_in(self._usage) if given else []

    def _finish(self, delta: JsonObject) -> Iterator[Fact]:
        reason = as_text(delta.get("stop_reason"))
        if not reason:
            return
        self._reason = reason
        if reason == "refusal" and (explanation := as_text(as_object(delta.get("stop_details")).get("explanation"))):
            yield facts.Refusal(explanation)
        if reason == "end_turn" and self._client_call:
            evidence = f'the reply calls {quoted(self._client_call)}, but its stop_reason is "end_turn"'
            yield Finding("tool-finishes-as-stop", evidence)
        if reason == "tool_use" and all(block.kind != "tool_use" for block in self._blocks.values()):
            yield no_call(reason)
        if reason == "end_turn":
            for name in self._unanswered.values():
                yield Finding("tool-without-result", f"the turn ended with no result for the server's {quoted(name)}")
        yield facts.Finish(reason)

    def _stop_message(self) -> Iterator[Fact]:
        if not (self._has_stopped or self._has_failed):
            still_open = (f"block {index}" for index, block in self._blocks.items() if block.is_open)
            yield from left_open(still_open, "message_stop", legal=finish_meaning(self._reason).is_short)
            if not self._reason:
                yield finding("missing-finish-reason", "message_stop came with no stop_reason before it")
        self._has_stopped = True
        yield End()


def _kind_of(content: JsonObject) -> str:
    kind = as_text(content.get("type"))
    return "tool_use" if kind.endswith("tool_use") else kind
