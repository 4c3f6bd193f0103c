"""Read Vercel's AI SDK: the UI message stream of version 5 and later, and the older data stream."""

from collections.abc import Callable, Iterable, Iterator

from msgspec.structs import replace

from ratatoskr.core import jsontext
from ratatoskr.core.jsontext import Json, JsonObject, as_object, as_text, loads_or
from ratatoskr.core.pointer import leaves, lookup
from ratatoskr.core.wire.items import Item
from ratatoskr.core.wire.jsonbodies import CODED_LINE
from ratatoskr.dialects import facts
from ratatoskr.dialects.base import Dialect
from ratatoskr.dialects.elements import Element, ParsedRequest, section
from ratatoskr.dialects.facts import End, Fact, Finding, Text, Thinking
from ratatoskr.dialects.fields import (
    arguments_text,
    citation_in,
    failure_in,
    first_text,
    numbered,
    objects,
    text_facts,
    usage_in,
    without,
)
from ratatoskr.dialects.grammar import (
    AgentCalls,
    CurrentMessage,
    OpenParts,
    finding,
    left_open,
    quoted,
    require,
    unknown_event,
)
from ratatoskr.dialects.reader import EventRun, LastRead, ReplyReader, diagnose, diagnose_tolerated
from ratatoskr.dialects.requests import path_names_an_api, result_element, role_of, text_element

_TEXTS: dict[str, Callable[[str], Fact]] = {"0": facts.Text, "g": facts.Thinking}
_START, _DELTA, _WHOLE_CALL, _RESULT = "b", "c", "9", "a"
_ERROR, _FINISH, _START_STEP, _SOURCE = "3", "d", "f", "h"
_CODES_NOT_ASSEMBLED = "28eijk"  # data, annotations, a step's end, redacted reasoning, its signature, and a file

_NOT_ASSEMBLED = ("file", "reasoning-file", "custom", "tool-approval-response", "done")
# What an event must hold to be told from anyone else's of the same name. A bare `start` waits for the next one.
_MARKS = {
    **dict.fromkeys(("text-start", "text-delta", "text-end", "reasoning-start", "reasoning-delta"), "id"),
    **dict.fromkeys(("start-step", "finish-step"), "type"),
    **dict.fromkeys(("source-url", "source-document"), "sourceId"),
    "message-metadata": "messageMetadata",
    "finish": "finishReason",
    "error": "errorText",
}
# The client validates every event, and stops at the first that fails.
_REQUIRED = {
    **dict.fromkeys(("text-start", "text-delta", "text-end", "reasoning-start", "reasoning-delta"), "id"),
    **dict.fromkeys(("tool-input-start", "tool-input-available"), "toolCallId toolName"),
    "tool-input-delta": "toolCallId inputTextDelta",
    "tool-output-available": "toolCallId",
    "tool-output-error": "toolCallId errorText",
    "tool-approval-request": "toolCallId approvalId",
    "source-url": "sourceId url",
    "source-document": "sourceId mediaType title",
    "file": "url mediaType",
    "error": "errorText",
}

_REASONS = ("stop", "length", "tool-calls", "content-filter", "unknown")


class DataStream:
    """This reads the stream before version 5, whose lines are a one-character code, a colon and JSON."""

    def __init__(self) -> None:
        self._calls = AgentCalls()
        self._has_finished = self._has_steps = False

    def read(self, item: Item) -> list[Fact]:
        code, data = chr(item.data[0]), item.data[2:]
        try:
            return list(self._part(code, jsontext.loads_strict(data)))
        except ValueError:
            payload, value = replace(item, data=data), jsontext.loads_or(data)
        if value is None:
            return [diagnose(payload)]
        return [*diagnose_tolerated(payload, value), *self._part(code, value)]

    def ending(self, clean: bool) -> list[Fact]:
        """A clean close ends a stream written by hand. The SDK's own has steps, and needs a finish part."""
        return [facts.End()] if clean and not self._has_steps else []

    def _part(self, code: str, value: Json) -> Iterator[Fact]:
        fields = as_object(value)
        if code in _TEXTS:
            if not isinstance(value, str):
                yield Finding("unexpected-shape", f"part {code} is not a string: {quoted(value)}")
            if self._has_finished:  # merged streams each finish, and the next then starts a step
                yield Finding("content-after-finish", "text came after the finish part")
            yield from text_facts(_TEXTS[code], value)
        elif code in (_START, _DELTA, _WHOLE_CALL, _RESULT):
            yield from self._call(code, fields)
        elif code == _ERROR:
            yield facts.Error(jsontext.display(value), value)
        elif code == _SOURCE:
            yield citation_in(fields)
        elif code == _START_STEP:
            self._has_steps, self._has_finished = True, False
        elif code == _FINISH:
            yield from self._finish(fields)
        elif code not in _CODES_NOT_ASSEMBLED:
            yield unknown_event(code)

    def _call(self, code: str, part: JsonObject) -> Iterator[Fact]:
        call_id, name = as_text(part.get("toolCallId")), as_text(part.get("toolName"))
        call = self._calls.by_id.get(call_id)
        if code == _RESULT:
            yield from self._calls.answer(call_id, part.get("result"))
        elif code == _DELTA:
            if call is None:
                yield Finding("delta-before-start", f"arguments came for {quoted(call_id)}, which never started")
            yield from self._calls.extend(call_id, as_text(part.get("argsTextDelta")))
        elif code == _START or call is None or call.has_ended:
            yield from self._calls.start(call_id, name)
        if code == _WHOLE_CALL:
            if not self._calls.by_id[call_id].arguments:
                yield from self._calls.extend(call_id, arguments_text(part.get("args")))
            yield from self._calls.end(call_id)

    def _finish(self, part: JsonObject) -> Iterator[Fact]:
        self._has_finished, reason = True, as_text(part.get("finishReason"))
        unended = (f"call {quoted(call.name)}" for call in self._calls.take_unanswered() if not call.has_ended)
        yield from left_open(unended, "the finish part", legal=reason not in ("stop", "tool-calls"))
        yield from usage_in(part.get("usage"), "promptTokens", "completionTokens")
        yield from text_facts(facts.Finish, reason)
        yield facts.End()


def read_request(path: str, body: JsonObject) -> ParsedRequest | None:
    if path_names_an_api(path):
        return None
    sent = objects(body.get("messages") or [body.get("message")])
    if not sent or not any("type" in part for part in objects(sent[-1].get("parts"))):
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


def detects(name: str, value: JsonObject) -> bool:
    kind = as_text(value.get("type"))
    return "toolCallId" in value if kind.startswith(("tool-input-", "tool-output-")) else _MARKS.get(kind) in value


class UiMessageReader(ReplyReader):
    def __init__(self, request: ParsedRequest | None = None) -> None:
        super().__init__(request)
        self._parts = OpenParts()
        self._calls = AgentCalls()
        self._has_started = self._has_finished = self._has_failed = self._is_done = False
        self._older: DataStream | None = None
        self._parts_before_step = 0
        self._keys: dict[tuple[str, str], str] = {}  # an id is used again once its part has ended
        self._starts = 0
        self._into = CurrentMessage()

    def facts_in(self, item: Item) -> Iterable[Fact]:
        if not CODED_LINE.match(item.data):
            return super().facts_in(item)
        self._older = self._older or DataStream()
        return self._rejoin_pairs(self._older.read(item))

    def event(self, name: str, value: JsonObject) -> Iterable[Fact]:
        kind = as_text(value.get("type"))
        stem, _, stage = kind.partition("-")
        if self._has_finished or self._is_done:
            yield from self._check_after_finish(kind, stem)
        yield from require(kind, value, _REQUIRED.get(kind, ""))
        yield from _usage(value)
        if stem in ("text", "reasoning") and stage in ("start", "delta", "end"):
            yield from self._passage(kind, stem, stage, value)
        elif stem == "tool" and kind not in _NOT_ASSEMBLED:
            yield from self._tool(kind, value)
        elif kind in ("source-url", "source-document"):
            yield citation_in(value)
        elif kind == "start":
            yield from self._start(value)
        elif kind in ("start-step", "finish-step", "reset-step"):
            yield from self._step(kind)
        elif kind == "finish":
            yield from self._finish(as_text(value.get("finishReason")))
        elif kind == "abort":
            self._has_finished = True
            yield End(cancelled=True)
        elif stem != "data":
            yield from self._error_or_unknown(name, kind, value)

    def _check_after_finish(self, kind: str, stem: str) -> Iterator[Fact]:
        if stem in ("text", "reasoning", "tool") or (self._is_done and kind == "start"):
            end = "[DONE]" if self._is_done else "finish"
            yield Finding("content-after-finish", f"{quoted(kind)} came after {end}")

    def _start(self, value: JsonObject) -> Iterator[Fact]:
        if self._has_started and not self._has_finished:  # merged streams each send one, and the client allows it
            yield finding("doubled-start", "start came twice", legal=value.get("messageId") is None)
        self._has_started, self._has_finished = True, False

    def _error_or_unknown(self, name: str, kind: str, value: JsonObject) -> Iterator[Fact]:
        if error := failure_in(name, value):
            self._has_failed = True
            yield error
        elif kind not in (*_NOT_ASSEMBLED, "message-metadata"):
            yield unknown_event(kind)

    def done_marker(self) -> Iterable[Fact]:
        if not (self._has_finished or self._is_done):  # a stream that is written by hand need not send `finish`
            yield from self._end_parts("[DONE]")
        self._is_done = True
        yield End()

    def ending(self, clean: bool) -> Iterable[Fact]:
        if self._older:
            yield from self._older.ending(clean)
        elif clean and self._has_finished and not self._is_done:
            yield finding("no-done-marker", "the stream closed after finish, with no [DONE]", legal=True)

    def starts_run(self, last: LastRead) -> bool:
        return last.is_one_delta and as_text(last.value.get("type")).endswith("-delta")

    def take_run(self, last: LastRead, run: EventRun) -> bool:
        if isinstance(run.delta, facts.ToolArguments):
            self._calls.by_id[as_text(last.value.get("toolCallId"))].arguments += run.texts
        return True

    def _step(self, event: str) -> Iterator[Fact]:
        """Merged streams nest their steps, so `finish-step` ends no part."""
        if event == "start-step":
            self._parts_before_step = len(self._parts)
            self._calls.go_on()
            yield facts.Mark()
        elif event == "reset-step":
            self._parts.forget(self._parts_before_step)
            self._calls.forget_step()
            yield facts.Withdraw()

    def _passage(self, event: str, kind: str, stage: str, value: JsonObject) -> Iterator[Fact]:
        part_id = as_text(value.get("id"))
        if stage == "start":
            yield from self._parts.start(kind, part_id)
            self._starts += 1
            self._keys[kind, part_id] = f"#{self._starts}"
        elif stage == "end":
            yield from self._parts.end(kind, part_id, event)
        else:
            yield from self._parts.add(kind, part_id, event)
            if not isinstance(value.get("delta"), str):
                yield Finding("unexpected-shape", f"{event} has no `delta` string, so the client rejects it")
            if text := first_text(value, "delta", "text", "textDelta"):
                yield from self._into.to(self._keys.get((kind, part_id), ""))
                yield Text(text) if kind == "text" else Thinking(text)

    def _tool(self, event: str, value: JsonObject) -> Iterator[Fact]:
        call_id, name = as_text(value.get("toolCallId")), as_text(value.get("toolName"))
        vendor, call = value.get("providerExecuted") is True, self._calls.by_id.get(call_id)
        match event:
            case "tool-input-start":
                doubled = self._parts.start("call", call_id)
                is_same_call = doubled and call and call.name == name
                freeform = value.get("inputEncoding") == "text"
                yield from (
                    doubled if is_same_call else self._calls.start(call_id, name, vendor=vendor, freeform=freeform)
                )
            case "tool-input-delta":
                yield from self._parts.add("call", call_id, event)
                yield from self._calls.extend(call_id, as_text(value.get("inputTextDelta")))
            case "tool-input-available" | "tool-input-error":
                yield from self._whole_input(event, call_id, name, vendor, value)
            case "tool-output-available":
                yield from self._calls.answer(call_id, value.get("output"))
            case "tool-output-error" | "tool-output-denied":
                yield from self._calls.answer(call_id, value.get("errorText", "denied"), failed=True)
            case "tool-approval-request":
                if call:
                    call.is_answered = True  # not in this reply
                yield facts.Phase("awaiting approval")
            case _:
                yield unknown_event(event)

    def _whole_input(self, event: str, call_id: str, name: str, vendor: bool, value: JsonObject) -> Iterator[Fact]:
        call = self._calls.by_id.get(call_id)
        if call is None or (call.has_ended and event == "tool-input-available"):
            yield from self._calls.start(call_id, name, vendor=vendor, freeform=value.get("inputEncoding") == "text")
            call = self._calls.by_id[call_id]
        elif name and not call.name:
            call.name = name
            yield facts.ToolStart(call.key, call_id, name)
        if self._parts.is_open("call", call_id):
            self._parts.end("call", call_id, event)
        if not call.arguments:
            yield from self._calls.extend(call_id, arguments_text(value.get("input")))
        elif event == "tool-input-available":
            yield from _compare_input(loads_or("".join(call.arguments)), value.get("input"))
        yield from self._calls.end(call_id)
        if event == "tool-input-error":
            yield from self._calls.answer(call_id, value.get("errorText"), failed=True)

    def _end_parts(self, end: str) -> list[Finding]:
        return left_open(self._parts.end_all(), end, legal=self._has_failed)

    def _finish(self, reason: str) -> Iterator[Fact]:
        self._has_finished = True
        yield from self._end_parts("finish")
        for call in self._calls.take_unanswered():
            # The client runs a tool that the last step leaves open, and answers in its next request.
            was_passed = self._calls.was_passed(call)
            if not self._has_failed and (was_passed or reason in ("", "stop")):
                evidence = f"the message finished with no output for {quoted(call.name)}"
                yield finding("tool-without-result", evidence, legal=not (was_passed or reason))
        yield from text_facts(facts.Finish, reason)
        yield End()


def _usage(value: JsonObject) -> list[Fact]:
    metadata = as_object(value.get("messageMetadata"))
    usage = metadata.get("totalUsage") or metadata.get("usage") or value.get("usage")
    return usage_in(usage, "inputTokens", "outputTokens")


def _compare_input(streamed: Json, given: Json) -> list[Finding]:
    """The tool's schema may add defaults, drop unknown keys or convert types, so only a changed value counts."""
    if not isinstance(streamed, dict) or not streamed:
        return []
    pairs = [(pointer, value, lookup(given, pointer)) for pointer, value in leaves(streamed) if value is not None]
    is_lost = all(whole is None for _, _, whole in pairs)
    for pointer, value, whole in pairs:
        if is_lost or (type(whole) is type(value) and whole != value):
            evidence = f"the input has {quoted(whole)} at {quoted(pointer)}, where its deltas said {quoted(value)}"
            return [Finding("snapshot-mismatch", evidence)]
    return []


def _is_bare_frame(value: JsonObject) -> bool:
    return value.get("type", "finish") in ("start", "start-step", "text-start", "text-end", "finish-step", "finish")


DIALECT = Dialect(
    "vercel-ai",
    detects,
    UiMessageReader,
    read_request,
    is_bare_frame=_is_bare_frame,
    own_line=CODED_LINE,
    finish_reasons=_REASONS,
)
