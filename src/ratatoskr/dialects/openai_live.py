"""Read OpenAI's Live API, in which the user and the model may speak at the same time.

The API marks no turns, so they are taken from the transcripts: a turn is all that the model says until it has heard
more from the user. Audio belongs to no turn, as it flows even in silence. Each response of the Responses backend, to
which the model delegates work, is a turn in a thread of its own.
"""

from collections.abc import Iterable

from msgspec.structs import replace

from ratatoskr.core.jsontext import Json, JsonObject, as_list, as_object, as_text
from ratatoskr.core.pointer import lookup
from ratatoskr.dialects import facts
from ratatoskr.dialects.base import Dialect
from ratatoskr.dialects.elements import ParsedRequest
from ratatoskr.dialects.facts import Fact
from ratatoskr.dialects.fields import error_message, text_facts, without
from ratatoskr.dialects.openai_responses import LAST_EVENTS
from ratatoskr.dialects.openai_responses import read_request as read_responses_request
from ratatoskr.dialects.openai_responses.reader import ResponsesReader
from ratatoskr.dialects.reader import ReplyReader
from ratatoskr.dialects.requests import user_message
from ratatoskr.dialects.sockets import TurnAssignment, TurnFinder

_VOICE, _BACKEND = "live.voice", "live.backend"  # the types of a turn's request
_SAID, _DELEGATED = "session.output_transcript.delta", "response.event"
_ADDED_CONTEXT = ("session.instructions.append", "session.commentary.append", "session.thinking.append")


def socket_turns(value: JsonObject) -> TurnFinder | None:
    is_own = value.get("type") in ("session.start", "session.started") and "session" in value
    return OpenAiLiveTurns() if is_own else None


def read_request(path: str, body: JsonObject) -> ParsedRequest | None:
    """A turn's request is the settings, with what is new as `input`: the shape of a Responses request."""
    if body.get("type") not in (_VOICE, _BACKEND) or not (request := read_responses_request("/responses", body)):
        return None
    return replace(request, history="kept", session=f"{as_text(body.get('id'))} {body['type']}", stream=True)


class OpenAiLiveTurns(TurnFinder):
    def __init__(self) -> None:
        super().__init__()
        self._session: JsonObject = {}
        self._context: list[Json] = []  # what the model was given since its turn began
        self._heard = ""
        self._speaking: int | None = None
        self._backend_items: list[Json] = []
        self._delegations: dict[str, int] = {}  # by id, the turn of the response that is running

    def sent(self, value: Json) -> TurnAssignment | None:
        event = as_object(value)
        if event.get("type") == "session.start":
            self._session = as_object(event.get("session"))
        elif event.get("type") in _ADDED_CONTEXT:
            self._context.append({"type": event["type"].removeprefix("session."), "content": event.get("content")})
        elif event.get("type") == "response.item.create":
            self._backend_items.append(event.get("item"))
        return None

    def received(self, value: Json) -> TurnAssignment | None:
        event = as_object(value)
        kind = event.get("type")
        if kind in ("session.started", "session.updated"):
            self._session = self._session | as_object(event.get("session"))
        elif kind == "session.input_transcript.delta":
            self._heard += as_text(event.get("delta"))
        elif kind == _SAID:
            return self._said()
        elif kind == _DELEGATED:
            return self._delegated(as_text(event.get("delegation_id")), as_object(event.get("event")))
        elif kind == "error":  # it ends nothing, so it is a turn by itself
            return TurnAssignment(next(self.numbers), ends=True)
        elif kind == "session.closed" and self._speaking is not None:
            turn, self._speaking = self._speaking, None
            return TurnAssignment(turn, ends=True)
        return None

    def _said(self) -> TurnAssignment:
        earlier, heard = self._speaking, self._heard.strip()
        if earlier is not None and not heard:
            return TurnAssignment(earlier)
        history = as_list(self._session.get("input")) if earlier is None else []
        items = [*history, *self._context, *([user_message(heard)] if heard else [])]
        self._speaking, self._context, self._heard = next(self.numbers), [], ""
        request = without(self._session, "delegation") | {"type": _VOICE, "input": items}
        return TurnAssignment(self._speaking, request, closes=earlier)

    def _delegated(self, delegation: str, event: JsonObject) -> TurnAssignment | None:
        if delegation not in self._delegations:
            if event.get("type") != "response.created":
                return None
            turn = self._delegations[delegation] = next(self.numbers)
            settings = as_object(lookup(self._session, "/delegation/responses"))
            items, self._backend_items = self._backend_items, []
            return TurnAssignment(turn, settings | {"type": _BACKEND, "id": self._session.get("id"), "input": items})
        if event.get("type") in LAST_EVENTS:
            return TurnAssignment(self._delegations.pop(delegation), ends=True)
        return TurnAssignment(self._delegations[delegation])


def detects(name: str, value: JsonObject) -> bool:
    return value.get("type") == _SAID or (value.get("type") == _DELEGATED and "event_id" in value)


class OpenAiLiveReader(ReplyReader):
    def __init__(self, request: ParsedRequest | None = None) -> None:
        super().__init__(request)
        self._backend: ResponsesReader | None = None

    def event(self, name: str, value: JsonObject) -> Iterable[Fact]:
        kind = value.get("type")
        if kind == _SAID:
            return text_facts(facts.Text, value.get("delta"))
        if kind == _DELEGATED:
            self._backend = self._backend or ResponsesReader(self.request)
            read = self._backend.event("", as_object(value.get("event")))
            is_snapshot = "response" in as_object(value.get("event"))  # the server empties the output in these
            return [fact for fact in read if not (is_snapshot and _is_a_mismatch(fact))]
        if kind == "session.closed":
            return _closed(as_text(value.get("reason")))
        return [facts.Error(error_message(value), value)] if kind == "error" else []

    def ending(self, clean: bool) -> Iterable[Fact]:
        """Speech has no terminal event."""
        return [facts.End()] if clean and self._backend is None else []


def _is_a_mismatch(fact: Fact) -> bool:
    return isinstance(fact, facts.Finding) and fact.code == "snapshot-mismatch"


def _closed(reason: str) -> list[Fact]:
    if reason == "connection_lost":
        return [facts.Error("the session ended because a connection was lost")]
    return [facts.Finish("content_filter"), facts.End()] if reason == "content" else [facts.End()]


DIALECT = Dialect(
    "openai-live",
    detects,
    OpenAiLiveReader,
    read_request,
    rank=-2,
    provider="openai",
    operation="chat",
    sends_in_lumps=True,
    socket_turns=socket_turns,
)
