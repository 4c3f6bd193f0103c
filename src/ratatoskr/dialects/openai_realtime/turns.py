"""Find the responses on a Realtime socket, and add up what the client had said before each."""

from collections import deque

from msgspec.structs import replace

from ratatoskr.core.jsontext import Json, JsonObject, as_list, as_object, as_text
from ratatoskr.core.pointer import pick
from ratatoskr.dialects.elements import ParsedRequest
from ratatoskr.dialects.fields import without
from ratatoskr.dialects.openai_responses.request import read_request as read_responses_request
from ratatoskr.dialects.sockets import Belonging, TurnFinder, audio_in_words, size_of_base64

_OPENINGS = ("session.created", "session.update", "conversation.item.create", "input_audio_buffer.append")
_OWN_TYPE = "realtime"


def socket_turns(value: JsonObject) -> TurnFinder | None:
    kind = value.get("type")
    is_own = kind in _OPENINGS or (kind == "response.create" and value.keys() <= {"type", "event_id", "response"})
    return RealtimeTurns() if is_own or (kind == "error" and "event_id" in value) else None


def read_request(path: str, body: JsonObject) -> ParsedRequest | None:
    """A turn's request is the session's settings, with the new items as `input`: the shape of a Responses request."""
    ask = read_responses_request("/responses", body) if body.get("type") == _OWN_TYPE and "input" in body else None
    return ask and replace(
        ask, history="resent" if body.get("conversation") == "none" else "kept", session="", stream=True
    )


def audio_seconds(size: int, settings: JsonObject, side: str) -> float:
    """The length of `input` or `output` audio. It is 16-bit PCM at 24 kHz, or else G.711."""
    name = as_text(pick(settings, [f"/audio/{side}/format/type", f"/{side}_audio_format"]))
    return size / (8000 if "g711" in name or name.endswith(("pcmu", "pcma")) else 48_000)


class RealtimeTurns(TurnFinder):
    has_terminal_events = True

    def __init__(self) -> None:
        super().__init__()
        self._session: JsonObject = {}
        self._items: list[Json] = []  # since the last response
        self._audio = 0  # bytes that are not committed
        self._asked: deque[tuple[int, str]] = deque()  # with its event's id, each turn whose response is yet to come
        self._running: dict[str, int] = {}  # by response id

    def sent(self, value: Json) -> Belonging | None:
        event = as_object(value)
        match event.get("type"):
            case "session.update":
                self._session |= as_object(event.get("session"))
            case "conversation.item.create":
                self._items.append(self._without_audio(as_object(event.get("item"))))
            case "input_audio_buffer.append":
                self._audio += size_of_base64(as_text(event.get("audio")))
            case "input_audio_buffer.clear":
                self._audio = 0
            case "input_audio_buffer.commit":
                self._commit()
            case "response.create":
                self._asked.append((turn := next(self.numbers), as_text(event.get("event_id"))))
                return Belonging(turn, self._request(as_object(event.get("response"))))
        return None

    def received(self, value: Json) -> Belonging | None:
        event = as_object(value)
        kind = as_text(event.get("type"))
        name = as_text(pick(event, ["/response_id", "/response/id"]))
        if kind == "session.created" and (model := pick(event, "/session/model")):
            self._session.setdefault("model", model)
        elif kind == "input_audio_buffer.committed":
            self._commit()
        elif kind == "error":
            return self._failed(as_object(event.get("error")))
        elif kind == "response.created" and name not in self._running:
            if self._asked:
                self._running[name] = self._asked.popleft()[0]
            else:  # the server heard the speaker stop
                self._running[name] = next(self.numbers)
                return Belonging(self._running[name], self._request({}))
        if value is None and self._running:
            name = next(reversed(self._running))
        if name not in self._running:
            return None
        return (
            Belonging(self._running.pop(name), ends=True) if kind == "response.done" else Belonging(self._running[name])
        )

    def _failed(self, error: JsonObject) -> Belonging:
        """An error ends no response. Unless it refuses the request for one, it is a turn by itself."""
        is_about_items = as_text(error.get("param")).startswith(("session", "item"))
        for asked in self._asked:
            if asked[1] == as_text(error.get("event_id")) and not is_about_items:
                self._asked.remove(asked)
                return Belonging(asked[0], ends=True)
        return Belonging(next(self.numbers), self._session | {"type": _OWN_TYPE, "input": []}, ends=True)

    def _request(self, own: JsonObject) -> JsonObject:
        items: list[Json] = []
        if own.get("conversation") != "none":
            items, self._items = self._items, []
        items += [self._without_audio(as_object(item)) for item in as_list(own.get("input"))]
        return self._session | own | {"type": _OWN_TYPE, "input": items}

    def _commit(self) -> None:
        if self._audio:
            self._items.append({"type": "message", "role": "user", "content": [self._spoken(self._audio)]})
        self._audio = 0

    def _without_audio(self, item: JsonObject) -> JsonObject:
        parts = [
            without(part, "audio") | self._spoken(size_of_base64(audio))
            if (audio := as_text(as_object(part).get("audio")))
            else part
            for part in as_list(item.get("content"))
        ]
        return item | {"content": parts} if parts else item

    def _spoken(self, size: int) -> JsonObject:
        return {"type": "input_audio", "text": f"[{audio_in_words(audio_seconds(size, self._session, 'input'))}]"}
