"""Read AG-UI, the agent-user interaction protocol."""

import re
from collections.abc import Iterable, Iterator

from ratatoskr.core.jsontext import Json, JsonObject, as_list, as_object, as_text
from ratatoskr.dialects import facts
from ratatoskr.dialects.base import Dialect
from ratatoskr.dialects.elements import ParsedRequest, section
from ratatoskr.dialects.facts import Fact, Finding, Phase, Text, Thinking
from ratatoskr.dialects.fields import (
    arguments_text,
    error_message,
    failure_in,
    first_text,
    objects,
    text_facts,
    token_count,
    without,
)
from ratatoskr.dialects.grammar import (
    AgentCalls,
    CurrentMessage,
    IdTracker,
    OpenParts,
    TextChecksum,
    finding,
    left_open,
    mismatch,
    quoted,
    require,
    unknown_event,
)
from ratatoskr.dialects.reader import EventRun, LastRead, ReplyReader
from ratatoskr.dialects.requests import chat_message, tool_element

# The stem of each kind of message's events. THINKING is the older name for REASONING.
_MESSAGES = {"TEXT_MESSAGE": "text", "REASONING_MESSAGE": "reasoning", "THINKING_TEXT_MESSAGE": "reasoning"}
_STAGES = ("START", "CONTENT", "CHUNK", "END")
_CALL_STAGES = ("START", "ARGS", "CHUNK", "END", "RESULT")
_NOT_ASSEMBLED = (
    *("STATE_SNAPSHOT", "STATE_DELTA", "ACTIVITY_SNAPSHOT", "ACTIVITY_DELTA", "RAW", "CUSTOM"),
    *("REASONING_START", "REASONING_END", "REASONING_ENCRYPTED_VALUE", "THINKING_START", "THINKING_END"),
    *("SUBAGENT_FINISHED", "SUBAGENT_ERROR"),  # a run may well outlive a subagent's error
)
# What other events must hold to be told from anyone else's of the same name.
_MARKS = {
    "RUN_STARTED": ("threadId", "thread_id"),
    "RUN_FINISHED": ("threadId", "thread_id"),
    "RUN_ERROR": ("message",),
    "STEP_STARTED": ("stepName",),
    "STATE_SNAPSHOT": ("snapshot",),
    "MESSAGES_SNAPSHOT": ("messages",),
}
# Clients validate every event, and end the run at the first that fails.
_REQUIRED = {
    **dict.fromkeys(("RUN_STARTED", "RUN_FINISHED"), "threadId runId"),
    **dict.fromkeys(("TEXT_MESSAGE_START", "TEXT_MESSAGE_END", "REASONING_MESSAGE_START"), "messageId"),
    **dict.fromkeys(("TEXT_MESSAGE_CONTENT", "REASONING_MESSAGE_CONTENT"), "messageId delta"),
    **dict.fromkeys(("STEP_STARTED", "STEP_FINISHED"), "stepName"),
    "TOOL_CALL_ARGS": "toolCallId delta",
    "TOOL_CALL_END": "toolCallId",
    "TOOL_CALL_RESULT": "messageId toolCallId",
    "STATE_DELTA": "delta[]",
    "MESSAGES_SNAPSHOT": "messages[]",
    "ACTIVITY_SNAPSHOT": "messageId activityType",
    "ACTIVITY_DELTA": "messageId activityType patch[]",
    "CUSTOM": "name",
}
_OPTIONAL = ("timestamp#", "parentMessageId", "parentRunId", "role")  # which may be left out, but not null


def detects(name: str, value: JsonObject) -> bool:
    kind = as_text(value.get("type"))
    stem, _, stage = kind.rpartition("_")
    if stem in _MESSAGES:
        return stage in _STAGES
    return any(key in value for key in (("toolCallId",) if stem == "TOOL_CALL" else _MARKS.get(kind, ())))


class AgUiReader(ReplyReader):
    varying = re.compile("/timestamp")

    def __init__(self, request: ParsedRequest | None = None) -> None:
        super().__init__(request)
        self._run = IdTracker("run")
        self._parts = OpenParts()
        self._calls = AgentCalls()
        self._checksums: dict[str, TextChecksum] = {}  # by message id
        self._voices: dict[str, str] = {}  # of the messages that are not the agent's
        self._results: dict[str, str] = {}  # by message id, the call that it answers
        self._into = CurrentMessage()
        self._client_tools: set[str] | None = None
        self._message_ids = _earlier_ids(request)
        self._sent_ids = {as_text(message.get("id")) for message in _messages_in(request)}
        self._chunked_message = ""
        self._chunked_calls: dict[str, str] = {}  # by sub-agent; chunks start and end their own calls
        self._snapshot: list[JsonObject] = []
        self._has_begun = self._is_running = False
        self._ended_by = self._finished_run = ""

    def event(self, name: str, value: JsonObject) -> Iterable[Fact]:
        kind = as_text(value.get("type"))
        if kind == "RUN_ERROR" or (not kind.isupper() and failure_in(name, value)):
            self._is_running, self._ended_by = False, "RUN_ERROR"
            yield from _usage(value.get("usage"))
            yield facts.Error(error_message(value), value)
            return
        if self._client_tools is None:  # a resume comes after the request has been let go
            self._client_tools = {tool.name for tool in (self.request.tools if self.request else ())}
        yield from self._check_order(kind)
        yield from _check_fields(kind, value)
        if self._chunked_calls and kind not in ("TOOL_CALL_CHUNK", *_NOT_ASSEMBLED):
            for agent in list(self._chunked_calls) if kind == "RUN_FINISHED" else [_agent_of(value)]:
                yield from self._end_chunked_call(agent)
        yield from self._read_by_kind(kind, value)

    def _read_by_kind(self, kind: str, value: JsonObject) -> Iterator[Fact]:
        stem, _, stage = kind.rpartition("_")
        if stem in _MESSAGES and stage in _STAGES:
            yield from self._message(kind, _MESSAGES[stem], stage, value)
        elif stem == "TOOL_CALL" and stage in _CALL_STAGES:
            yield from self._call(kind, stage, value)
        elif kind == "RUN_STARTED":
            yield from self._start_run(value)
        elif kind == "RUN_FINISHED":
            yield from self._reply_in_snapshot()
            yield from self._finish(value)
        elif kind in ("STEP_STARTED", "STEP_FINISHED"):
            yield from self._step(kind, value)
        elif kind == "SUBAGENT_STARTED":
            yield Phase(f"subagent {as_text(value.get('name'))}".strip())
        elif kind == "MESSAGES_SNAPSHOT":
            self._snapshot = objects(value.get("messages"))
            yield from self._compare(self._snapshot)
        elif kind not in _NOT_ASSEMBLED:
            yield unknown_event(kind)

    def starts_run(self, last: LastRead) -> bool:
        return last.is_one_delta

    def take_run(self, last: LastRead, run: EventRun) -> bool:
        if isinstance(run.delta, Text):
            message_id = first_text(last.value, "messageId", "message_id")
            is_chunk = last.value["type"].endswith("CHUNK")
            self._checksums[self._chunked_message if is_chunk else message_id].add("".join(run.texts))
        return True

    def _start_run(self, value: JsonObject) -> Iterator[Fact]:
        if self._finished_run and value.get("runId") == self._finished_run:
            yield Finding("content-after-finish", f"run {quoted(self._finished_run)} starts again after its finish")
        self._run = IdTracker("run")
        self._run.check(value.get("runId"))
        asked, given = self.request.session if self.request else "", as_text(value.get("threadId"))
        if asked and given and asked != given:
            yield Finding("id-changed", f"the request's thread is {quoted(asked)}, but the run's is {quoted(given)}")
        if "run_id" in value and "runId" not in value:
            yield Finding("unexpected-shape", "fields are in snake_case, where clients expect camelCase (runId)")

    def _step(self, kind: str, value: JsonObject) -> Iterator[Fact]:
        step = first_text(value, "stepName", "step_name")
        own = f"{step} of {owner}" if (owner := _agent_of(value)) else step
        if kind == "STEP_STARTED":
            yield from self._parts.start("step", own)
            yield Phase(step)
        else:
            yield from self._parts.end("step", own, kind)

    def _check_order(self, kind: str) -> Iterator[Fact]:
        if kind == "RUN_STARTED":
            if self._is_running:
                yield Finding("doubled-start", "RUN_STARTED came while a run was going on")
            self._has_begun, self._is_running, self._ended_by = True, True, ""
        elif self._ended_by and kind.isupper():
            yield Finding("content-after-finish", f"{quoted(kind)} came after {self._ended_by}")
        elif not self._has_begun and kind.isupper():
            self._has_begun = True
            yield Finding("delta-before-start", f"{quoted(kind)} came before RUN_STARTED")

    def _message(self, event: str, kind: str, stage: str, value: JsonObject) -> Iterator[Fact]:
        message_id = first_text(value, "messageId", "message_id")
        if value.get("role") in ("user", "system", "developer"):
            self._voices[message_id] = value["role"]
        if stage == "START":
            if message_id and message_id in self._message_ids and kind == "text":
                yield Finding("doubled-start", f"the id {quoted(message_id)} is an earlier message's")
            yield from self._parts.start(kind, message_id)
            return
        if stage == "END":
            yield from self._parts.end(kind, message_id, event)
            return
        if stage == "CHUNK":
            message_id = self._chunked_message = message_id or self._chunked_message
        else:
            yield from self._parts.add(kind, message_id, event)
        if text := as_text(value.get("delta")):
            if kind == "text":
                self._calls.go_on()
                (self._checksums.get(message_id) or self._checksums.setdefault(message_id, TextChecksum())).add(text)
            yield from self._into.to(f"{kind} {message_id}", self._voices.get(message_id, ""))
            yield Text(text) if kind == "text" else Thinking(text)

    def _call(self, event: str, stage: str, value: JsonObject) -> Iterator[Fact]:
        call_id = first_text(value, "toolCallId", "tool_call_id")
        name, text = first_text(value, "toolCallName", "tool_call_name"), as_text(value.get("delta"))
        if stage == "START":
            doubled = self._parts.start("call", call_id)
            is_same_call = doubled and self._calls.by_id.get(call_id) and self._calls.by_id[call_id].name == name
            yield from doubled if is_same_call else self._calls.start(call_id, name)
        elif stage == "ARGS":
            yield from self._parts.add("call", call_id, event)
            yield from self._calls.extend(call_id, text)
        elif stage == "END":
            yield from self._parts.end("call", call_id, event)
            yield from self._calls.end(call_id)
        elif stage == "RESULT":
            if not isinstance(value.get("content"), str | list):
                yield from require(event, value, "content")
            message_id = as_text(value.get("messageId"))
            if message_id and self._results.setdefault(message_id, call_id) != call_id:
                yield Finding("doubled-start", f"two results have the id {quoted(message_id)}, so clients keep one")
            yield from self._calls.answer(call_id, value.get("content"))
        else:
            agent = _agent_of(value)
            if agent not in self._chunked_calls or call_id not in ("", self._chunked_calls[agent]):
                yield from self._end_chunked_call(agent)
                yield from () if call_id in self._calls.by_id else self._calls.start(call_id, name)
                self._chunked_calls[agent] = call_id
            yield from self._calls.extend(self._chunked_calls[agent], text)

    def _end_chunked_call(self, agent: str) -> list[Fact]:
        return self._calls.end(self._chunked_calls.pop(agent)) if agent in self._chunked_calls else []

    def _reply_in_snapshot(self) -> Iterator[Fact]:
        """If nothing was streamed, the reply is what the last snapshot has after the user's last message."""
        messages, self._snapshot = self._snapshot, []
        if self._checksums or self._calls.by_id:
            return
        last = max((at for at, message in enumerate(messages) if message.get("role") == "user"), default=-1)
        for message in messages[last + 1 :]:
            if as_text(message.get("id")) in self._sent_ids:
                continue
            if message.get("role") == "tool":
                yield from self._calls.answer(as_text(message.get("toolCallId")), message.get("content"))
            elif message.get("role") == "assistant":
                yield from text_facts(Text, message.get("content"))
                for call in objects(message.get("toolCalls")):
                    call_id, function = as_text(call.get("id")), as_object(call.get("function"))
                    yield from self._calls.start(call_id, as_text(function.get("name")))
                    yield from self._calls.extend(call_id, arguments_text(function.get("arguments")))
                    yield from self._calls.end(call_id)

    def _compare(self, messages: list[JsonObject]) -> Iterator[Fact]:
        for message in messages:
            message_id, content = as_text(message.get("id")), message.get("content")
            call_id = as_text(message.get("toolCallId"))
            if (call := self._calls.by_id.get(call_id)) and call_id and not call.is_answered:
                yield from self._calls.answer(call_id, content, failed=bool(message.get("error")))
            checksum = None if self._parts.is_open("text", message_id) else self._checksums.get(message_id)
            if checksum and isinstance(content, str) and not checksum.matches(content):
                yield mismatch(f"message {quoted(message_id)} in MESSAGES_SNAPSHOT", content, checksum.length)

    def _finish(self, value: JsonObject) -> Iterator[Fact]:
        outcome = as_object(value.get("outcome")) or {"type": value.get("outcome")}
        reason = as_text(outcome.get("type"))
        is_success = reason in ("", "success") and not self._ended_by
        self._is_running, self._ended_by = False, "RUN_FINISHED"
        yield from self._run.check(value.get("runId"))
        self._finished_run = self._run.value if is_success else ""  # an interrupted run may be taken up again
        yield from left_open(self._parts.end_all(), "RUN_FINISHED", legal=reason == "cancelled")
        pending = (self._calls.by_id.get(as_text(call_id)) for call_id in as_list(outcome.get("pendingToolCallIds")))
        expected = {call.name for call in pending if call} | (self._client_tools or set())
        for call in self._calls.take_unanswered():
            if is_success and call.name not in expected:
                # With no request to look at, it may be a tool of the client's, unless the agent talked on past it.
                evidence = f"the run finished with no result for {quoted(call.name)}"
                yield finding(
                    "tool-without-result", evidence, legal=self.request is None and not self._calls.was_passed(call)
                )
        yield from _usage(value.get("usage"))
        yield from text_facts(facts.Finish, reason)
        yield facts.End(cancelled=reason == "cancelled")


def _check_fields(kind: str, value: JsonObject) -> list[Finding]:
    if any("_" in key for key in value):  # snake case has a finding of its own
        return []
    optional = [field for field in _OPTIONAL if field.rstrip("#") in value]
    return require(kind, value, " ".join([_REQUIRED.get(kind, ""), *optional]))


def _agent_of(event: JsonObject) -> str:
    return as_text(event.get("subagentRunId"))


def _messages_in(request: ParsedRequest | None) -> list[JsonObject]:
    return objects(request.sections[-1].values) if request and request.sections else []


def _earlier_ids(request: ParsedRequest | None) -> set[str]:
    """Return the ids of the messages up to the user's last. A run that is taken up again may add to a later one."""
    messages = _messages_in(request)
    last = max((at for at, message in enumerate(messages) if message.get("role") == "user"), default=-1)
    return {as_text(message.get("id")) for message in messages[: last + 1]}


def _usage(usage: Json) -> list[Fact]:
    """Return the run's usage, summed over the models that it lists."""
    entries = objects(usage) or objects([usage])
    totals = []
    for key in ("inputTokens", "outputTokens"):
        counts = [count for entry in entries if (count := token_count(entry.get(key))) is not None]
        totals.append(sum(counts) if counts else None)
    return [] if totals == [None, None] else [facts.Usage(totals[0], totals[1], usage)]


def read_request(path: str, body: JsonObject) -> ParsedRequest | None:
    if not (isinstance(body.get("messages"), list) and "threadId" in body and "runId" in body):
        return None
    sections = [
        section("/tools", body.get("tools"), tool_element),
        section("/messages", body["messages"], chat_message),
    ]
    return ParsedRequest(sections, without(body, "messages", "tools"), stream=True, session=as_text(body["threadId"]))


def _is_bare_frame(value: JsonObject) -> bool:
    return as_text(value.get("type")).startswith(("RUN_", "STEP_", "TEXT_MESSAGE_")) and not value.get("result")


DIALECT = Dialect("ag-ui", detects, AgUiReader, read_request, is_bare_frame=_is_bare_frame)
