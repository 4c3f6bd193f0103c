"""Scripts as replies, with the sessions, cancels and resumes that their profiles describe."""

import re
from collections import defaultdict, deque
from collections.abc import Iterator
from itertools import count

from msgspec import Struct
from msgspec.structs import replace

from ratatoskr.core import jsontext
from ratatoskr.core.jsontext import Json, JsonObject, as_object
from ratatoskr.core.pointer import candidates_in, put
from ratatoskr.core.safetext import safe_line
from ratatoskr.core.wire.beats import ReplyHead, Write, error_body, whole
from ratatoskr.core.wire.received import ReceivedRequest
from ratatoskr.dialects.elements import ParsedRequest
from ratatoskr.dialects.profiles.schema import HEADER_PREFIX, Choices, HistoryRoute, Route
from ratatoskr.server.stub.performance import Performance, headers_of
from ratatoskr.server.stub.replies import Reply, WaitingReply
from ratatoskr.server.stub.script import Answer, Script

_REMEMBERED_PERFORMANCES = 256
_DEFAULT_CHOICE = "scripted"


class ScriptEntry(WaitingReply):
    kind = "script"

    def __init__(self, stage: "Stage", script: Script, key: str, answer: Answer) -> None:
        self.stage, self.script, self.answer = stage, script, answer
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
        if re.search(self.answer.when, prompt := _prompt(self._ask(request), request), re.IGNORECASE):
            return None
        return f'{self.source} waits for "{self.answer.when}", and the prompt is "{safe_line(prompt, 60)}"'

    def take(self, request: ReceivedRequest) -> Reply:
        answer = self.answer
        self.used = not answer.repeat
        if answer.steps is not None:
            return self._perform(request)
        if answer.json is not None:
            body, content_type = jsontext.dumps(answer.json).encode(), "application/json"
        elif answer.body is None and answer.status >= 400:
            body, content_type = error_body("scripted", f"{self.source} answers {answer.status}"), "application/json"
        else:
            body, content_type = (answer.body or "").encode(), "text/plain; charset=utf-8"
        head = ReplyHead(answer.status, headers_of(answer, content_type), length=len(body))
        return Reply(self.source, [head, Write(body)])

    def _perform(self, request: ReceivedRequest) -> Reply:
        script, stage, steps, session = self.script, self.stage, self.answer.steps or [], self.session(request)
        is_turn, body = self.answer.channel == "turn", as_object(request.json)
        is_spoken = any(step.is_spoken for step in steps)
        speak = script.dialect and script.dialect.speaker
        speaker = speak(body) if speak and (is_turn or is_spoken) else None
        event_ids = stage.event_ids[session] if is_turn and script.profile and script.profile.resume else None
        script.watch(ask := self._ask(request))
        performance = Performance(self.answer, _prompt(ask, request), speaker, event_ids, stage.call_ids, script.watch)
        stage.played.append(_Played(self, session, performance))
        streams = body.get("stream", not script.dialect or script.dialect.streams_by_default)
        beats = performance.folded() if is_spoken and not streams else performance.streamed()
        return Reply(self.source, beats, performance.wake)

    def _ask(self, request: ReceivedRequest) -> ParsedRequest:
        dialect = self.script.dialect
        return (dialect and dialect.read_request(request.path, as_object(request.json))) or ParsedRequest()


def _prompt(ask: ParsedRequest, request: ReceivedRequest) -> str:
    """The last user message, or else the whole body."""
    prompts = [message.text for message in ask.messages if message.role == "user"]
    return prompts[-1] if prompts else request.body.decode("utf-8", "replace")


class _Unscripted(ScriptEntry):
    """Answers a route of the profile that the script leaves to the stub."""

    def __init__(self, stage: "Stage", script: Script, role: str, route: Route) -> None:
        super().__init__(stage, script, f"{role} (not scripted)", Answer(channel=role, repeat=True))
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
            choice = _placed(self._route.id, _DEFAULT_CHOICE)
            self.answer = replace(self.answer, json=_placed(self._route.items, [choice]))
        elif isinstance(self._route, HistoryRoute):
            self.answer = replace(self.answer, json={})
        elif role == "session":
            self.answer = _keeping(self.answer, self._route, f"s{next(self.stage.session_ids)}")
        else:
            return Reply(self.source, whole(404, error_body("not_scripted", f"the script has no {role}")))
        return super().take(request)


def _placed(candidates: str | list[str], value: Json) -> Json:
    """A JSON document that holds `value` at the first of these pointers."""
    if not (pointer := next(iter(candidates_in(candidates)), "")):
        return value
    document: JsonObject = {}
    put(document, pointer, value)
    return document


def _keeping(answer: Answer, route: Route, value: str) -> Answer:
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
    performance: Performance


class Stage:
    """The ids and played turns that the scripts of one stub share, so that a turn can be cancelled or resumed."""

    def __init__(self) -> None:
        self.event_ids: dict[str, Iterator[int]] = defaultdict(lambda: count(1))  # by session
        self.session_ids = count(1)
        self.call_ids = count(1)
        self.played: deque[_Played] = deque(maxlen=_REMEMBERED_PERFORMANCES)
        self.fallbacks: list[ScriptEntry] = []
        self._scripted: list[ScriptEntry] = []

    @property
    def has_holds(self) -> bool:
        return any(step.hold for entry in self._scripted for step in entry.answer.steps or ())

    def add(self, script: Script) -> list[ScriptEntry]:
        entries = [ScriptEntry(self, script, key, answer) for key, answer in script.answers.items()]
        self._scripted += entries
        for role, route in script.profile.routes().items() if script.profile else ():
            if role != "turn":
                self.fallbacks.append(_Unscripted(self, script, role, route))
        scripted = {entry.route for entry in self._scripted if entry.answer.channel not in ("cancel", "resume")}
        self.fallbacks = [
            entry
            for entry in self.fallbacks
            if entry.route not in scripted or entry.answer.channel in ("cancel", "resume")
        ]
        return entries

    def follow_up(self, request: ReceivedRequest) -> Reply | None:
        """A cancel or a resume of something that was played, unless the script has its own reply to that."""
        for entry in [*self._scripted, *self.fallbacks]:
            role = entry.answer.channel
            if role not in ("cancel", "resume") or entry.used or not entry.is_on_route(request):
                continue
            if not isinstance(entry, _Unscripted):
                return None
            session = entry.session(request)
            turns = [
                played
                for played in reversed(self.played)
                if played.entry.answer.channel == "turn"
                and (played.session == session or not played.session or not session)
            ]
            if role == "cancel":
                return _cancel(turns)
            if turns and not request.header("last-event-id") and not turns[0].entry.is_on_route(request):
                return _resumed(turns[0], 0)
            return _resume(turns, request)
        return _resume([played for played in reversed(self.played) if played.entry.is_on_route(request)], request)


def _cancel(turns: list[_Played]) -> Reply | None:
    for played in turns:
        if played.performance.is_running:
            played.performance.cancel()
            return Reply(f"cancels {played.entry.source}", whole(200, b'{"cancelled": true}'))
    return None


def _resume(candidates: list[_Played], request: ReceivedRequest) -> Reply | None:
    last_id = request.header("last-event-id")
    for played in candidates if last_id else ():
        for index, (event_id, _) in enumerate(played.performance.sent):
            if event_id == last_id:
                return _resumed(played, index + 1)
    return None


def _resumed(played: _Played, start: int) -> Reply:
    performance, entry = played.performance, played.entry
    if not performance.has_more(start):
        return Reply(f"{entry.source} has no more", whole(204, b""))
    return Reply(f"resumes {entry.source}", performance.streamed(start), performance.wake)
