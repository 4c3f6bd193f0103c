"""Scripts as replies, with the sessions, cancels and resumes that their profiles describe.

Each `[[turn]]` or `[[reply]]` of a script is a `ScriptEntry`. When a request takes one that has steps, a
`ScriptRun` plays them. `ScriptedReplies` finds that run again when a later request cancels or resumes it.
"""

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
from ratatoskr.server.stub.replies import Reply, WaitingReply
from ratatoskr.server.stub.script import Answer, Script
from ratatoskr.server.stub.script_run import ScriptRun, headers_of

_REMEMBERED_RUNS = 256
_DEFAULT_CHOICE = "scripted"
_FOLLOW_UPS = ("cancel", "resume")  # the channels that act on a turn which was played before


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
