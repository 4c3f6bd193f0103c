"""Plays the steps of one scripted answer.

The steps are expanded into a queue of actions, which a `ScriptRun` works through. The run remembers what it has
written and outlives its connection, so that a later request can cancel or resume it.
"""

import asyncio
import math
import re
from collections import deque
from collections.abc import Callable, Iterator
from itertools import chain
from typing import TypeAlias

from msgspec import Struct

from ratatoskr.core import jsontext
from ratatoskr.core.records import Headers, header_value
from ratatoskr.core.wire.beats import Beat, Cut, Hold, Linger, Pause, ReplyHead, Write
from ratatoskr.core.wire.body import SSE_TYPE, is_ndjson_type
from ratatoskr.dialects import facts
from ratatoskr.dialects.base import Frame, ReplyWriter
from ratatoskr.dialects.facts import End, Error, Fact
from ratatoskr.server.stub.script import Answer, Step

_WORD = re.compile(r"\s*\S+|\s+")


class _Event(Struct):
    """An event that the script spells out, and that needs no dialect."""

    frame: Frame
    id: str | None


class _Close(Struct):
    """Ends the response cleanly. A client that resumes gets the steps after it."""


_Action: TypeAlias = Fact | _Event | _Close | Write | Pause | Linger | Hold | Cut


class ScriptRun:
    """One playing of an answer's steps. `writer` puts facts into a dialect's events, and `watch` is told of each."""

    def __init__(
        self,
        answer: Answer,
        prompt: str,
        *,
        writer: ReplyWriter | None,
        event_ids: Iterator[int] | None,
        call_ids: Iterator[int],
        watch: Callable[[Fact], None],
    ) -> None:
        self.wake = asyncio.Event()
        self.sent: list[tuple[str | None, bytes]] = []  # each write, with its event's id
        self._answer = answer
        self._writer = writer
        self._event_ids = event_ids
        self._watch = watch
        self._error: Error | None = None
        self._actions = deque(_actions(answer, prompt, call_ids))
        self._headers = headers_of(answer, writer.content_type if writer else SSE_TYPE)

    @property
    def is_running(self) -> bool:
        return bool(self._actions) and not self.wake.is_set()

    def has_more(self, start: int) -> bool:
        return start < len(self.sent) or bool(self._actions)

    def cancel(self) -> None:
        self._actions = deque([End(cancelled=True)] if self._writer else [])
        self.wake.set()

    def as_stream(self, start: int = 0) -> Iterator[Beat]:
        """The reply as a stream, from write number `start`: what was sent before is sent again, then the rest."""
        yield ReplyHead(self._answer.status, self._headers)
        while self.has_more(start):
            if start < len(self.sent):
                yield Write(self.sent[start][1])
                start += 1
            elif isinstance(self._actions[0], _Close):
                self._actions.popleft()
                return
            else:
                yield from self._next_action()

    def as_document(self) -> Iterator[Beat]:
        """The reply as one JSON document, sent after all the steps' pauses."""
        assert self._writer
        while self._actions:
            yield from self._next_action()
        status, document = self._answer.status, self._writer.document()
        if self._error:
            status, document = 500 if status < 400 else status, {"error": self._error.message} | document
        body = jsontext.dumps(document, compact=True).encode()
        yield ReplyHead(status, headers_of(self._answer, "application/json"), length=len(body))
        yield Write(body)

    def _next_action(self) -> Iterator[Beat]:
        action = self._actions[0]
        if isinstance(action, Pause | Linger | Hold):
            yield action
            if self._actions and self._actions[0] is action:  # a client that leaves now finds it again when it resumes
                self._actions.popleft()
            return
        self._actions.popleft()
        if isinstance(action, Cut):
            yield action
        elif isinstance(action, Write):
            self.sent.append((None, action.data))
        elif isinstance(action, _Event):
            self._send(action.frame, action.id)
        elif not isinstance(action, _Close):
            assert self._writer
            self._watch(action)
            self._error = action if isinstance(action, Error) else self._error
            for frame in self._writer.say(action):
                self._send(frame, None)

    def _send(self, frame: Frame, event_id: str | None) -> None:
        data = frame.data if isinstance(frame.data, str) else jsontext.dumps(frame.data, compact=True)
        if is_ndjson_type(header_value(self._headers, "content-type")):
            self.sent.append((None, f"{data}\n".encode()))
            return
        if event_id is None and self._event_ids:
            event_id = str(next(self._event_ids))
        self.sent.append((event_id, sse_event(data, frame.name, event_id)))


def sse_event(data: str, name: str = "", event_id: str | None = None) -> bytes:
    fields = [("id", event_id), ("event", name or None), *(("data", line) for line in re.split(r"\r\n?|\n", data))]
    return "".join(f"{field}: {value}\n" for field, value in fields if value is not None).encode() + b"\n"


def headers_of(answer: Answer, content_type: str) -> Headers:
    headers = list(answer.headers.items())
    return headers if header_value(headers, "content-type") else [("Content-Type", content_type), *headers]


def _actions(answer: Answer, prompt: str, call_ids: Iterator[int]) -> Iterator[_Action]:
    steps, call = answer.steps or [], ""
    for step in steps:
        if step.tool is not None:
            call = step.id or f"call_{next(call_ids)}"
        for action in chain(_facts_of(step, prompt, step.id or call), _wire_actions_of(step)):
            if answer.pace and isinstance(action, facts.Text | facts.Thinking | _Event):
                yield Pause(answer.pace)
            yield action
    if any(step.is_spoken for step in steps) and not any(step.error is not None or step.cancelled for step in steps):
        yield End()


def _facts_of(step: Step, prompt: str, call: str) -> Iterator[Fact]:
    """What a step says, for the dialect to put into events. A plain text is said a word at a time."""
    for kind, said in ((facts.Text, step.text), (facts.Thinking, step.thinking)):
        if isinstance(said, str):
            yield from map(kind, _WORD.findall(said.replace("{prompt}", prompt)))
        elif said:
            yield from map(kind, said)
    if step.phase is not None:
        yield facts.Phase(step.phase)
    if step.tool is not None:
        yield facts.ToolStart(call, call, step.tool)
        yield facts.ToolArguments(call, jsontext.display({} if step.arguments is None else step.arguments))
        yield facts.ToolEnd(call)
    if step.result is not None:
        yield facts.ToolResult(call, step.result, bool(step.failed))
    if step.usage:
        yield facts.Usage(step.usage.input, step.usage.output)
    if step.finish is not None:
        yield facts.Finish(step.finish)
    if step.error is not None:
        yield Error(step.error)
    if step.cancelled:
        yield End(cancelled=True)


def _wire_actions_of(step: Step) -> Iterator[_Action]:
    """What a step does to the bytes or the connection, in any dialect."""
    if step.data is not None:
        yield _Event(Frame(step.data, step.event or ""), step.id)
    if step.raw is not None:
        yield Write(step.raw.encode())
    if step.wait is not None:
        yield Linger(step.wait) if step.wait == math.inf else Pause(step.wait)
    if step.hold:
        yield Hold()
    if step.cut:
        yield Cut()
    if step.close:
        yield _Close()
