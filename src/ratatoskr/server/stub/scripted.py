"""Scripts as replies, with the sessions, cancels and resumes that their profiles describe.

Each `[[turn]]` or `[[reply]]` of a script is a `ScriptEntry`. When a request takes one that has steps, they are
expanded into a queue of actions, which a `ScriptRun` works through. The run remembers what it has written and
outlives its connection, so that `ScriptedReplies` can find it again when a later request cancels or resumes it.
"""

import asyncio
import math
import re
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from itertools import chain, count
from typing import TypeAlias

from msgspec import Struct
from msgspec.structs import replace

from ratatoskr.core import jsontext
from ratatoskr.core.jsontext import Json, JsonObject, as_object
from ratatoskr.core.pointer import candidates_in, put
from ratatoskr.core.records import Headers, header_value
from ratatoskr.core.safetext import safe_line
from ratatoskr.core.wire.beats import Beat, Cut, Hold, Linger, Pause, ReplyHead, Write, error_body, whole
from ratatoskr.core.wire.body import SSE_TYPE, is_ndjson_type
from ratatoskr.core.wire.received import ReceivedRequest
from ratatoskr.dialects import facts
from ratatoskr.dialects.base import Frame, ReplyWriter
from ratatoskr.dialects.elements import ParsedRequest
from ratatoskr.dialects.facts import End, Error, Fact
from ratatoskr.dialects.profiles.schema import HEADER_PREFIX, Choices, HistoryRoute, Route
from ratatoskr.server.stub.replies import Reply, WaitingReply
from ratatoskr.server.stub.script import Answer, Script, Step

_WORD = re.compile(r"\s*\S+|\s+")

_REMEMBERED_RUNS = 256
_DEFAULT_CHOICE = "scripted"
_FOLLOW_UPS = ("cancel", "resume")  # the channels that act on a turn which was played before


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


class ScriptEntry(WaitingReply):
    """One answer of a script."""

    kind = "script"

    def __init__(self, shared: "ScriptedReplies", script: Script, key: str, answer: Answer) -> None:
        self.shared, self.script, self.answer = shared, script, answer
        self.source = self.label = f"{script.name}, {key}"
        self.is_side = answer.channel not in ("", "turn", "resume")
        route = (
            script.profile.routes()[answer.channel]
            if script.profile and not answer.route
            else Route(route=answer.route)
        )
        self.route = f"{route.method} {route.path}"
        self._method, self._pattern = route.method, route.pattern()

    def is_on_route(self, request: ReceivedRequest) -> bool:
        return request.method == self._method and bool(self._pattern.fullmatch(request.path))

    def session(self, request: ReceivedRequest) -> str:
        match = self._pattern.fullmatch(request.path)
        return match.groupdict().get("session", "") if match else ""

    def difference(self, request: ReceivedRequest) -> str | None:
        if not self.answer.when:
            return None
        if re.search(self.answer.when, prompt := _prompt(self._parse(request), request), re.IGNORECASE):
            return None
        return f'{self.source} waits for "{self.answer.when}", and the prompt is "{safe_line(prompt, 60)}"'

    def take(self, request: ReceivedRequest) -> Reply:
        answer = self.answer
        self.used = not answer.repeat
        if answer.steps is not None:
            return self._run_steps(request)
        if answer.json is not None:
            body, content_type = jsontext.dumps(answer.json).encode(), "application/json"
        elif answer.body is None and answer.status >= 400:
            body, content_type = error_body("scripted", f"{self.source} answers {answer.status}"), "application/json"
        else:
            body, content_type = (answer.body or "").encode(), "text/plain; charset=utf-8"
        head = ReplyHead(answer.status, headers_of(answer, content_type), length=len(body))
        return Reply(self.source, [head, Write(body)])

    def _run_steps(self, request: ReceivedRequest) -> Reply:
        script, shared, steps, session = self.script, self.shared, self.answer.steps or [], self.session(request)
        is_turn, body = self.answer.channel == "turn", as_object(request.json)
        is_spoken = any(step.is_spoken for step in steps)
        speak = script.dialect and script.dialect.speaker
        writer = speak(body) if speak and (is_turn or is_spoken) else None
        event_ids = shared.event_ids[session] if is_turn and script.profile and script.profile.resume else None
        parsed = self._parse(request)
        script.watch(parsed)
        run = ScriptRun(
            self.answer,
            _prompt(parsed, request),
            writer=writer,
            event_ids=event_ids,
            call_ids=shared.call_ids,
            watch=script.watch,
        )
        shared.played.append(_Played(self, session, run))
        streams = body.get("stream", not script.dialect or script.dialect.streams_by_default)
        beats = run.as_document() if is_spoken and not streams else run.as_stream()
        return Reply(self.source, beats, run.wake)

    def _parse(self, request: ReceivedRequest) -> ParsedRequest:
        dialect = self.script.dialect
        return (dialect and dialect.read_request(request.path, as_object(request.json))) or ParsedRequest()


def _prompt(parsed: ParsedRequest, request: ReceivedRequest) -> str:
    """The last user message, or else the whole body."""
    prompts = [message.text for message in parsed.messages if message.role == "user"]
    return prompts[-1] if prompts else request.body.decode("utf-8", "replace")


class _Unscripted(ScriptEntry):
    """Answers a route of the profile that the script leaves to the stub."""

    def __init__(self, shared: "ScriptedReplies", script: Script, role: str, route: Route) -> None:
        super().__init__(shared, script, f"{role} (not scripted)", Answer(channel=role, repeat=True))
        self._route = route

    def difference(self, request: ReceivedRequest) -> str | None:
        if self.answer.channel != "resume":
            return None
        last_id = request.header("last-event-id")
        return f"no event with the id {safe_line(last_id, 40)} was sent" if last_id else "there is no turn to resume"

    def take(self, request: ReceivedRequest) -> Reply:
        role = self.answer.channel
        if role == "cancel":
            return Reply(self.source, whole(409, error_body("not_running", "no turn is running")))
        if isinstance(self._route, Choices):
            choice = _document_with(self._route.id, _DEFAULT_CHOICE)
            self.answer = replace(self.answer, json=_document_with(self._route.items, [choice]))
        elif isinstance(self._route, HistoryRoute):
            self.answer = replace(self.answer, json={})
        elif role == "session":
            self.answer = _with_kept_value(self.answer, self._route, f"s{next(self.shared.session_ids)}")
        else:
            return Reply(self.source, whole(404, error_body("not_scripted", f"the script has no {role}")))
        return super().take(request)


def _document_with(candidates: str | list[str], value: Json) -> Json:
    """A JSON document that holds `value` at the first of these pointers."""
    if not (pointer := next(iter(candidates_in(candidates)), "")):
        return value
    document: JsonObject = {}
    put(document, pointer, value)
    return document


def _with_kept_value(answer: Answer, route: Route, value: str) -> Answer:
    """The answer with `value` at each pointer and header from which the route keeps something."""
    document: JsonObject = {}
    headers = {}
    for pointer in (pointer for candidates in route.keep.values() for pointer in candidates_in(candidates)[:1]):
        if pointer.startswith(HEADER_PREFIX):
            headers[pointer.removeprefix(HEADER_PREFIX).strip()] = value
        else:
            put(document, pointer, value)
    return replace(answer, json=document, headers=headers)


class _Played(Struct):
    entry: ScriptEntry
    session: str
    run: ScriptRun

    def is_turn_of(self, session: str) -> bool:
        """A route that names no session fits every session."""
        is_elsewhere = bool(session and self.session) and session != self.session
        return self.entry.answer.channel == "turn" and not is_elsewhere


class ScriptedReplies:
    """The ids and played turns that the scripts of one stub share, so that a turn can be cancelled or resumed."""

    def __init__(self) -> None:
        self.event_ids: dict[str, Iterator[int]] = defaultdict(lambda: count(1))  # by session
        self.session_ids = count(1)
        self.call_ids = count(1)
        self.played: deque[_Played] = deque(maxlen=_REMEMBERED_RUNS)
        self.fallbacks: list[ScriptEntry] = []
        self._scripted: list[ScriptEntry] = []

    @property
    def has_holds(self) -> bool:
        return any(step.hold for entry in self._scripted for step in entry.answer.steps or ())

    def add(self, script: Script) -> list[ScriptEntry]:
        entries = [ScriptEntry(self, script, key, answer) for key, answer in script.answers.items()]
        self._scripted += entries
        routes = script.profile.routes() if script.profile else {}
        self.fallbacks += [_Unscripted(self, script, role, route) for role, route in routes.items() if role != "turn"]
        scripted = {entry.route for entry in self._scripted if entry.answer.channel not in _FOLLOW_UPS}
        self.fallbacks = [
            entry for entry in self.fallbacks if entry.route not in scripted or entry.answer.channel in _FOLLOW_UPS
        ]
        return entries

    def follow_up(self, request: ReceivedRequest) -> Reply | None:
        """A cancel or a resume of something that was played, unless the script has its own reply to that."""
        for entry in [*self._scripted, *self.fallbacks]:
            role = entry.answer.channel
            if role not in _FOLLOW_UPS or entry.used or not entry.is_on_route(request):
                continue
            if not isinstance(entry, _Unscripted):
                return None
            session = entry.session(request)
            turns = [played for played in reversed(self.played) if played.is_turn_of(session)]
            if role == "cancel":
                return _cancel(turns)
            if turns and not request.header("last-event-id") and not turns[0].entry.is_on_route(request):
                return _resumed(turns[0], 0)
            return _resume(turns, request)
        return _resume([played for played in reversed(self.played) if played.entry.is_on_route(request)], request)


def _cancel(turns: list[_Played]) -> Reply | None:
    for played in turns:
        if played.run.is_running:
            played.run.cancel()
            return Reply(f"cancels {played.entry.source}", whole(200, b'{"cancelled": true}'))
    return None


def _resume(candidates: list[_Played], request: ReceivedRequest) -> Reply | None:
    last_id = request.header("last-event-id")
    if not last_id:
        return None
    for played in candidates:
        for index, (event_id, _) in enumerate(played.run.sent):
            if event_id == last_id:
                return _resumed(played, index + 1)
    return None


def _resumed(played: _Played, start: int) -> Reply:
    run, entry = played.run, played.entry
    if not run.has_more(start):
        return Reply(f"{entry.source} has no more", whole(204, b""))
    return Reply(f"resumes {entry.source}", run.as_stream(start), run.wake)
