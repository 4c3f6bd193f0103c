"""One playing of a script's steps. It outlives its connection, so that it can be resumed or cancelled."""

import asyncio
import math
import re
from collections import deque
from collections.abc import Callable, Iterator
from typing import TypeAlias

from msgspec import Struct

from ratatoskr.core import jsontext
from ratatoskr.core.records import Headers, header_value
from ratatoskr.core.wire.beats import Beat, Cut, Hold, Linger, Pause, ReplyHead, Write
from ratatoskr.core.wire.body import SSE_TYPE, is_ndjson_type
from ratatoskr.dialects import facts
from ratatoskr.dialects.base import Frame, Speaker
from ratatoskr.dialects.facts import End, Error, Fact
from ratatoskr.server.stub.script import Answer, Step

_WORD = re.compile(r"\s*\S+|\s+")


class _Event(Struct):
    frame: Frame
    id: str | None


class _Close(Struct):
    pass


_Cue: TypeAlias = Fact | _Event | _Close | Write | Pause | Linger | Hold | Cut


class Performance:
    def __init__(
        self,
        answer: Answer,
        prompt: str,
        speaker: Speaker | None,
        event_ids: Iterator[int] | None,
        call_ids: Iterator[int],
        watch: Callable[[Fact], None],
    ) -> None:
        self.wake = asyncio.Event()
        self.sent: list[tuple[str | None, bytes]] = []  # each write, with its event's id
        self._answer = answer
        self._speaker = speaker
        self._event_ids = event_ids
        self._watch = watch
        self._error: Error | None = None
        self._cues = deque(_cues(answer, prompt, call_ids))
        self._headers = headers_of(answer, speaker.content_type if speaker else SSE_TYPE)

    @property
    def is_running(self) -> bool:
        return bool(self._cues) and not self.wake.is_set()

    def has_more(self, start: int) -> bool:
        return start < len(self.sent) or bool(self._cues)

    def cancel(self) -> None:
        self._cues = deque([End(cancelled=True)] if self._speaker else [])
        self.wake.set()

    def streamed(self, start: int = 0) -> Iterator[Beat]:
        """The reply as a stream, from write number `start`: what was sent before is sent again, then the rest."""
        yield ReplyHead(self._answer.status, self._headers)
        while self.has_more(start):
            if start < len(self.sent):
                yield Write(self.sent[start][1])
                start += 1
            elif isinstance(self._cues[0], _Close):
                self._cues.popleft()
                return
            else:
                yield from self._next_cue()

    def folded(self) -> Iterator[Beat]:
        """The reply as one JSON document, sent after all the steps' pauses."""
        assert self._speaker
        while self._cues:
            yield from self._next_cue()
        status, document = self._answer.status, self._speaker.document()
        if self._error:
            status, document = 500 if status < 400 else status, {"error": self._error.message} | document
        body = jsontext.dumps(document, compact=True).encode()
        yield ReplyHead(status, headers_of(self._answer, "application/json"), length=len(body))
        yield Write(body)

    def _next_cue(self) -> Iterator[Beat]:
        cue = self._cues[0]
        if isinstance(cue, Pause | Linger | Hold):
            yield cue
            if self._cues and self._cues[0] is cue:  # a client that leaves now finds it again when it resumes
                self._cues.popleft()
            return
        self._cues.popleft()
        if isinstance(cue, Cut):
            yield cue
        elif isinstance(cue, Write):
            self.sent.append((None, cue.data))
        elif isinstance(cue, _Event):
            self._send(cue.frame, cue.id)
        elif not isinstance(cue, _Close):
            assert self._speaker
            self._watch(cue)
            self._error = cue if isinstance(cue, Error) else self._error
            for frame in self._speaker.say(cue):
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


def _cues(answer: Answer, prompt: str, call_ids: Iterator[int]) -> Iterator[_Cue]:
    steps, call = answer.steps or [], ""
    for step in steps:
        if step.tool is not None:
            call = step.id or f"call_{next(call_ids)}"
        for cue in _step_cues(step, prompt, step.id or call):
            if answer.pace and isinstance(cue, facts.Text | facts.Thinking | _Event):
                yield Pause(answer.pace)
            yield cue
    if any(step.is_spoken for step in steps) and not any(step.error is not None or step.cancelled for step in steps):
        yield End()


def _step_cues(step: Step, prompt: str, call: str) -> Iterator[_Cue]:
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
