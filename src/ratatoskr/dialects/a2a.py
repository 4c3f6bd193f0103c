"""Read Agent2Agent, versions 0.1 to 1.0, over JSON-RPC or plain HTTP."""

from collections.abc import Iterable, Iterator

from ratatoskr.core.jsontext import Json, JsonObject, as_object, as_text
from ratatoskr.core.pointer import lookup
from ratatoskr.dialects import facts, jsonrpc
from ratatoskr.dialects.base import Dialect
from ratatoskr.dialects.elements import Element, ParsedRequest, section
from ratatoskr.dialects.facts import End, Fact, Finding, Handle, Text
from ratatoskr.dialects.fields import failure_in, first_text, numbered, objects, without
from ratatoskr.dialects.grammar import (
    CurrentMessage,
    IdTracker,
    TextChecksum,
    finding,
    left_open,
    mismatch,
    quoted,
    require,
    unknown_event,
)
from ratatoskr.dialects.reader import EventRun, LastRead, ReplyReader
from ratatoskr.dialects.requests import path_ends

# 1.0 wraps each payload in a field named for it, where 0.3 gives it a `kind`.
_WRAPPERS = {"task": "task", "message": "message", "statusUpdate": "status-update", "artifactUpdate": "artifact-update"}
_HELD_BY = {"artifact-update": "artifact", "message": "parts"}
_STREAMING = ("SendStreamingMessage", "SubscribeToTask", "message/stream", "tasks/resubscribe", "tasks/sendSubscribe")
_UNARY = ("SendMessage", "GetTask", "CancelTask", "message/send", "tasks/send", "tasks/get", "tasks/cancel")
_FAILED = ("failed", "rejected")
_CANCELLED = ("canceled", "cancelled")
_INTERRUPTED = ("input-required", "auth-required")
_TERMINAL = ("completed", *_CANCELLED, *_FAILED)
_STATES = ("submitted", "working", "unknown", "unspecified", *_INTERRUPTED, *_TERMINAL)
# Versions 0.2 and 0.3, whose payloads have a `kind`, are validated by their clients.
_REQUIRED = {
    "task": "id contextId",
    "status-update": "taskId contextId",
    "artifact-update": "taskId contextId artifact.artifactId",
}


def _payload(value: JsonObject) -> tuple[str, JsonObject]:
    """Return what an event holds, and its kind; no kind if it is not A2A's."""
    result = as_object(value.get("result", value))
    kind = as_text(result.get("kind"))
    if len(result) == 1 and (wrapper := next(iter(result))) in _WRAPPERS:
        kind, result = _WRAPPERS[wrapper], as_object(result[wrapper])
    is_marked = "result" in value or "taskId" in result or "contextId" in result
    if "state" in as_object(result.get("status")) and is_marked:
        return _kind_with_status(kind, result), result
    if "parts" in as_object(result.get("artifact")) and is_marked:
        return "artifact-update", result
    return ("message" if kind == "message" and "parts" in result and "messageId" in result else ""), result


def _kind_with_status(claimed: str, payload: JsonObject) -> str:
    if claimed in _HELD_BY and _HELD_BY[claimed] not in payload:
        return "status-update"  # whatever it claims, that is all it holds
    return claimed or ("status-update" if "final" in payload else "task")


def detects(name: str, value: JsonObject) -> bool:
    return ("result" not in value or jsonrpc.is_rpc(value)) and bool(_payload(value)[0])


class A2aReader(ReplyReader):
    def __init__(self, request: ParsedRequest | None = None) -> None:
        super().__init__(request)
        self._task = IdTracker("task")
        self._context = IdTracker("context")
        self._context.value = (
            as_text(lookup(request.sections[0].values, "/0/contextId")) if request and request.sections else ""
        )
        self._into = CurrentMessage()
        self._revisions = 0
        self._artifacts: dict[str, TextChecksum] = {}
        self._is_last_chunk_due: dict[str, bool] = {}  # False once it has come
        self._sessions: set[str] = set()  # a later message may give the context's id, or only the task's
        self._last_message: JsonObject = {}
        self._state = ""
        self._has_result = self._has_ended = False

    def event(self, name: str, value: JsonObject) -> Iterable[Fact]:
        if jsonrpc.is_rpc(value) and jsonrpc.is_response(value):
            yield from jsonrpc.check_response(value, self.request)
        if error := failure_in(name, value):
            self._has_result = True
            yield error
            return
        kind, payload = _payload(value)
        if not kind:
            yield unknown_event(payload.get("kind"))
            return
        self._has_result = True
        if self._has_ended and kind != "task":
            yield Finding("content-after-finish", f"{quoted(kind)} came after the task was {quoted(self._state)}")
        yield from self._check_ids(kind, payload)
        if kind == "message":
            yield from self._message(payload)
        elif kind == "artifact-update":
            yield from self._artifact_update(payload)
        else:
            for artifact in objects(payload.get("artifacts")):
                yield from self._artifact_snapshot(artifact)
            yield from self._status(as_object(payload["status"]), is_final=payload.get("final") is True)

    def ending(self, clean: bool) -> Iterable[Fact]:
        if not self._has_result:
            yield jsonrpc.no_response(self.request)
        elif clean and (self._state in _INTERRUPTED or not (self._state or self._artifacts)):
            yield End()  # it waits for the client, or was a plain message with no task

    def starts_run(self, last: LastRead) -> bool:
        kind, update = _payload(last.value)
        is_appended = update.get("append") is True and update.get("lastChunk") is not True
        return last.is_one_delta and kind == "artifact-update" and is_appended and "lastChunk" not in update["artifact"]

    def take_run(self, last: LastRead, run: EventRun) -> bool:
        self._artifacts[_id_of(_payload(last.value)[1]["artifact"])].add("".join(run.texts))
        return True

    def _check_ids(self, kind: str, payload: JsonObject) -> Iterator[Fact]:
        yield from self._task.check(payload.get("id" if kind == "task" else "taskId"))
        yield from self._context.check(payload.get("contextId"))
        yield from require(kind, payload, _REQUIRED.get(kind, "")) if "kind" in payload else ()
        for session in (payload.get("contextId"), self._task.value):
            if session and isinstance(session, str) and session not in self._sessions:
                self._sessions.add(session)
                yield Handle("session", session)
        if payload.get("contextId") == "" != self._context.value:
            yield Finding("id-changed", f"the context id was {quoted(self._context.value)} and is now empty")

    def _say(self, key: str, text: str) -> list[Fact]:
        return [*self._into.to(key), Text(text)] if text else []

    def _message(self, message: JsonObject) -> Iterator[Fact]:
        self._last_message = message
        if not message.get("role"):
            yield Finding("missing-role", "the message has no role")
        if message.get("role") not in ("user", "ROLE_USER"):
            yield from self._say("", _text_of(message))
            yield from _files_in(message)

    def _artifact_update(self, update: JsonObject) -> Iterator[Fact]:
        artifact = as_object(update["artifact"])
        artifact_id, flags = _id_of(artifact), {**artifact, **update}  # 0.1 has the flags on the artifact
        text = _text_of(artifact)
        if flags.get("append") is not True:
            checksum = self._artifacts.get(artifact_id)
            if checksum and checksum.matches(text[: checksum.length]):  # it replaces the artifact with more of the same
                text = text[checksum.length :]
            elif checksum:
                yield from self._replace(artifact_id, text)
            self._is_last_chunk_due.pop(artifact_id, None)
        elif artifact_id not in self._artifacts:
            yield Finding("delta-before-start", f"a chunk is appended to {quoted(artifact_id)}, which was never sent")
        elif self._is_last_chunk_due.get(artifact_id) is False:
            yield Finding("content-after-finish", f"a chunk is appended to {quoted(artifact_id)} after its lastChunk")
        if flags.get("append") is True or flags.get("lastChunk") is True:
            was_due = self._is_last_chunk_due.get(artifact_id, True)
            self._is_last_chunk_due[artifact_id] = was_due and flags.get("lastChunk") is not True
        self._artifacts.setdefault(artifact_id, TextChecksum()).add(text)
        yield from self._say(artifact_id, text)
        yield from _files_in(artifact)

    def _replace(self, artifact_id: str, text: str) -> Iterator[Fact]:
        self._revisions += 1
        lost = self._artifacts.pop(artifact_id).length
        evidence = f"{quoted(text)} replaces the {lost:,} characters that the artifact {quoted(artifact_id)} had"
        yield finding("artifact-replaced", evidence, legal=self._revisions == 1)
        yield facts.Withdraw(artifact_id)

    def _artifact_snapshot(self, artifact: JsonObject) -> Iterator[Fact]:
        """Return the text that a task's copy of an artifact adds to its chunks, as after a resubscription."""
        artifact_id, text = _id_of(artifact), _text_of(artifact)
        if artifact_id not in self._artifacts:
            yield from _files_in(artifact)
        checksum = self._artifacts.setdefault(artifact_id, TextChecksum())
        if checksum.matches(text[: checksum.length]):
            yield from self._say(artifact_id, text[checksum.length :])
            checksum.add(text[checksum.length :])
        else:
            yield mismatch(f"the task's artifact {quoted(artifact_id)}", text, checksum.length)

    def _status(self, status: JsonObject, *, is_final: bool) -> Iterator[Fact]:
        word, message = as_text(status.get("state")), as_object(status.get("message"))
        self._state = state = word.removeprefix("TASK_STATE_").lower().replace("_", "-")
        if state not in _STATES:
            yield Finding(
                "unexpected-shape", f"a task has no state {quoted(status.get('state'))}, so clients reject it"
            )
        is_repeat = message == self._last_message and "messageId" in message
        yield from self._message(message) if message and not is_repeat else ()
        if not (is_final or state in (*_TERMINAL, *_INTERRUPTED)):
            yield facts.Phase(state)
            return
        yield from [Handle("item", self._task.value)] if self._task.value else []
        yield facts.Finish(word)
        if state in _FAILED:
            yield facts.Error(_text_of(message) or f"the task's state is {word}", status)
        if state == "completed" and not self._has_ended:  # lastChunk is optional, though some clients wait for it
            unfinished = (f"artifact {quoted(name)}" for name, is_due in self._is_last_chunk_due.items() if is_due)
            yield from left_open(unfinished, word, legal=True)
        if is_final or state in _TERMINAL:
            self._has_ended = True
            yield End(cancelled=state in _CANCELLED)


def _id_of(artifact: JsonObject) -> str:
    return first_text(artifact, "artifactId", "name") or quoted(artifact.get("index", 0))


def _text_of(holder: JsonObject) -> str:
    return "".join(as_text(part.get("text")) for part in objects(holder.get("parts")))


def _files_in(holder: JsonObject) -> Iterator[Fact]:
    for part in objects(holder.get("parts")):
        file = as_object(part.get("file")) or part
        if url := first_text(file, "url", "uri"):
            yield facts.Citation(url, first_text(file, "filename", "name"), part)


def read_request(path: str, body: JsonObject) -> ParsedRequest | None:
    if jsonrpc.is_rpc(body) and body.get("method") in (*_STREAMING, *_UNARY):
        message, stream = as_object(body.get("params")).get("message"), body["method"] in _STREAMING
        root, parameters = "/params", jsonrpc.parameters_of(body, "message")
    elif path_ends(path, "/message:send", "/message:stream"):
        message, stream = body.get("message"), path_ends(path, ":stream")
        root, parameters = "", without(body, "message")
    else:
        return None
    session = first_text(as_object(message), "contextId", "taskId")
    return ParsedRequest(
        [section(f"{root}/message", message, _sent_parts)], parameters, stream, "kept", session=session
    )


def _sent_parts(message: Json) -> Iterator[Element]:
    for pointer, part in numbered(as_object(message).get("parts"), "/parts"):
        if "text" in part:
            yield Element(pointer, "text", "user", as_text(part["text"]))
        else:
            yield Element(pointer, "media", "user", part, name="data" if "data" in part else "file")


def _is_bare_frame(value: JsonObject) -> bool:
    kind, payload = _payload(value)
    is_silent = not (payload.get("artifacts") or payload.get("history") or lookup(payload, "/status/message"))
    return kind in ("task", "status-update") and is_silent


DIALECT = Dialect("a2a", detects, A2aReader, read_request, is_bare_frame=_is_bare_frame, shows_events=True)
