"""Read OpenAI's Realtime API, in its current events and those of its beta. A response is a turn.

A turn's request is what the client had said on the socket before it. What is spoken is read from its transcript.
"""

from collections import deque
from collections.abc import Iterable, Iterator

from msgspec import Struct
from msgspec.structs import replace

from ratatoskr.core.jsontext import Json, JsonObject, as_list, as_object, as_text
from ratatoskr.core.pointer import pick
from ratatoskr.dialects import facts
from ratatoskr.dialects.base import Dialect
from ratatoskr.dialects.elements import ParsedRequest
from ratatoskr.dialects.facts import Fact, Finding
from ratatoskr.dialects.fields import error_message, first_text, objects, text_facts, usage_in, without
from ratatoskr.dialects.grammar import ToolIds, left_open, quoted, unknown_event
from ratatoskr.dialects.openai_responses import read_request as read_responses_request
from ratatoskr.dialects.openai_responses.events import Field, OutputItem, result_in
from ratatoskr.dialects.reader import ReplyReader
from ratatoskr.dialects.sockets import TurnAssignment, TurnFinder, audio_in_words, size_of_base64, spoken_by_user

_OPENINGS = ("session.created", "session.update", "conversation.item.create", "input_audio_buffer.append")
_OWN_TYPE = "realtime"
_TRANSCRIBED = "conversation.item.input_audio_transcription.completed"
_NOT_TRANSCRIBED = "conversation.item.input_audio_transcription.failed"
_MOST_UNTRANSCRIBED = 16

# For each `response.NAME.delta` and `.done`, with no `output_` before it: what it adds to, and the key of its snapshot.
_STREAMED: dict[str, tuple[Field, str]] = {
    "text": ("text", "text"),
    "audio_transcript": ("text", "transcript"),
    "function_call_arguments": ("arguments", "arguments"),
    "mcp_call_arguments": ("arguments", "arguments"),
}
_SILENT = ("content_part", "mcp_call", "audio")
_HARMLESS_ERRORS = ("response_cancel_not_active",)  # a client cancels on every interruption, and may be too late


def socket_turns(value: JsonObject) -> TurnFinder | None:
    kind = value.get("type")
    is_own = kind in _OPENINGS or (kind == "response.create" and value.keys() <= {"type", "event_id", "response"})
    return RealtimeTurns() if is_own or (kind == "error" and "event_id" in value) else None


def read_request(path: str, body: JsonObject) -> ParsedRequest | None:
    """A turn's request is the session's settings, with the new items as `input`: the shape of a Responses request."""
    request = read_responses_request("/responses", body) if body.get("type") == _OWN_TYPE and "input" in body else None
    return request and replace(
        request, history="resent" if body.get("conversation") == "none" else "kept", session="", stream=True
    )


def audio_seconds(size: int, settings: JsonObject, side: str) -> float:
    """Return the length of `input` or `output` audio. It is 16-bit PCM at 24 kHz, or else G.711."""
    name = as_text(pick(settings, [f"/audio/{side}/format/type", f"/{side}_audio_format"]))
    return size / (8000 if "g711" in name or name.endswith(("pcmu", "pcma")) else 48_000)


class _Speech(Struct, eq=False):
    """Something that the user said, of which a transcript may yet come."""

    part: JsonObject  # it stands for the audio in the request
    item_id: str | None = None  # the server names it when it confirms the commit
    turn: int | None = None  # that answers it


class RealtimeTurns(TurnFinder):
    has_terminal_events = True

    def __init__(self) -> None:
        super().__init__()
        self._session: JsonObject = {}
        self._items: list[Json] = []  # since the last response
        self._audio = 0  # bytes that are not committed
        self._asked: deque[tuple[int, str]] = deque()  # with its event's id, each turn whose response is yet to come
        self._running: dict[str, int] = {}  # by response id
        self._speeches: deque[_Speech] = deque(maxlen=_MOST_UNTRANSCRIBED)
        self._transcribes = False
        self._lingering: int | None = None  # a turn that has ended, and waits for the transcript of its question

    def sent(self, value: Json) -> TurnAssignment | None:
        event = as_object(value)
        match event.get("type"):
            case "session.update":
                self._session |= as_object(event.get("session"))
                self._note_transcription(as_object(event.get("session")))
            case "conversation.item.create":
                self._items.append(self._without_audio(as_object(event.get("item"))))
            case "input_audio_buffer.append":
                self._audio += size_of_base64(as_text(event.get("audio")))
            case "input_audio_buffer.clear":
                self._audio = 0
            case "input_audio_buffer.commit" if self._audio:
                self._commit()
            case "response.create":
                self._asked.append((turn := next(self.numbers), as_text(event.get("event_id"))))
                return TurnAssignment(turn, self._request(turn, as_object(event.get("response"))))
        return None

    def received(self, value: Json) -> TurnAssignment | None:
        event = as_object(value)
        kind = as_text(event.get("type"))
        name = as_text(pick(event, ["/response_id", "/response/id"]))
        if kind in ("session.created", "session.updated"):
            self._note_transcription(as_object(event.get("session")))
            if model := pick(event, "/session/model"):
                self._session.setdefault("model", model)
        elif kind == "input_audio_buffer.committed":
            unnamed = next((speech for speech in self._speeches if speech.item_id is None), None)
            (unnamed or self._commit()).item_id = as_text(event.get("item_id"))
        elif kind in (_TRANSCRIBED, _NOT_TRANSCRIBED):
            return self._transcribed(event)
        elif kind == "error":
            return self._failed(as_object(event.get("error")))
        elif kind == "response.created" and name not in self._running:
            return self._begin(name)
        if value is None and self._running:
            name = next(reversed(self._running))
        if name not in self._running:
            return None
        return self._end(self._running.pop(name)) if kind == "response.done" else TurnAssignment(self._running[name])

    def _begin(self, name: str) -> TurnAssignment:
        earlier, self._lingering = self._lingering, None
        if self._asked:
            self._running[name] = self._asked.popleft()[0]
            return TurnAssignment(self._running[name], closes=earlier)
        turn = self._running[name] = next(self.numbers)  # the server heard the speaker stop
        return TurnAssignment(turn, self._request(turn, {}), closes=earlier)

    def _end(self, turn: int) -> TurnAssignment:
        if self._lingering is None and self._awaits_transcript(turn):
            self._lingering = turn
            return TurnAssignment(turn, lingers=True)
        return TurnAssignment(turn, ends=True)

    def _note_transcription(self, session: JsonObject) -> None:
        self._transcribes |= bool(pick(session, ["/audio/input/transcription", "/input_audio_transcription"]))

    def _awaits_transcript(self, turn: int) -> bool:
        return self._transcribes and any(speech.turn == turn for speech in self._speeches)

    def _transcribed(self, event: JsonObject) -> TurnAssignment | None:
        """A transcript goes into the request if that is yet to be made, and is else an event of its turn."""
        speech = next((speech for speech in self._speeches if speech.item_id == event.get("item_id")), None)
        if speech is None:
            return None
        self._speeches.remove(speech)
        if speech.turn is None:
            speech.part["text"] = as_text(event.get("transcript")).strip() or speech.part["text"]
        elif speech.turn == self._lingering:
            self._lingering = speech.turn if self._awaits_transcript(speech.turn) else None
            return TurnAssignment(speech.turn, ends=self._lingering is None)
        elif speech.turn in self._running.values() or speech.turn in dict(self._asked):
            return TurnAssignment(speech.turn)
        return None

    def _failed(self, error: JsonObject) -> TurnAssignment:
        """An error ends no response. Unless it refuses the request for one, it is a turn by itself."""
        is_about_items = as_text(error.get("param")).startswith(("session", "item"))
        for asked in self._asked:
            if asked[1] == as_text(error.get("event_id")) and not is_about_items:
                self._asked.remove(asked)
                return TurnAssignment(asked[0], ends=True)
        return TurnAssignment(next(self.numbers), self._session | {"type": _OWN_TYPE, "input": []}, ends=True)

    def _request(self, turn: int, own: JsonObject) -> JsonObject:
        items: list[Json] = []
        if own.get("conversation") != "none":
            items, self._items = self._items, []
            for speech in self._speeches:
                speech.turn = turn if speech.turn is None else speech.turn
        items += [self._without_audio(as_object(item)) for item in as_list(own.get("input"))]
        return self._session | own | {"type": _OWN_TYPE, "input": items}

    def _commit(self) -> _Speech:
        speech, self._audio = _Speech(self._spoken(self._audio)), 0
        self._speeches.append(speech)
        self._items.append({"type": "message", "role": "user", "content": [speech.part]})
        return speech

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


def detects(name: str, value: JsonObject) -> bool:
    kind = as_text(value.get("type"))
    if "event_id" not in value or "sequence_number" in value:
        return False
    if kind == "error":
        return isinstance(value.get("error"), dict)
    is_response = as_object(value.get("response")).get("object") == "realtime.response"
    return is_response or (kind.startswith("response.") and "response_id" in value)


class RealtimeReader(ReplyReader):
    def __init__(self, request: ParsedRequest | None = None) -> None:
        super().__init__(request)
        self._outputs: dict[str, OutputItem] = {}
        self._tool_ids = ToolIds()
        self._audio = 0

    def event(self, name: str, value: JsonObject) -> Iterable[Fact]:
        kind = as_text(value.get("type"))
        subject, _, stage = kind.removeprefix("response.").removeprefix("output_").rpartition(".")
        if kind == "error":
            if (code := as_object(value.get("error")).get("code")) in _HARMLESS_ERRORS:
                return [facts.Finish(code), facts.End(cancelled=True)]
            return [facts.Error(error_message(value), value)]
        if kind == "response.done":
            response = as_object(value.get("response"))
            return self._end(response | {"usage": response.get("usage") or value.get("usage")})  # xAI's is beside it
        if kind == _TRANSCRIBED:
            return spoken_by_user(f"{words} " if (words := as_text(value.get("transcript")).strip()) else "")
        if subject == "item":
            return self._item(as_object(value.get("item")), is_done=stage == "done")
        if subject in _STREAMED:
            return self._stream(kind, value, *_STREAMED[subject])
        if subject == "audio":
            self._audio += size_of_base64(as_text(value.get("delta")))
        is_known = kind == "response.created" or subject in _SILENT or not kind.startswith("response.")
        return [] if is_known else [unknown_event(kind)]

    def _item(self, item: JsonObject, *, is_done: bool) -> Iterator[Fact]:
        key = as_text(item.get("id"))
        if (output := self._outputs.get(key)) is None:
            output = self._outputs[key] = OutputItem(as_text(item.get("type")), key)
            if output.is_call:
                start = output.announce(item)
                yield from self._tool_ids.check(start.id, start.name, optional=start.vendor)
                yield start
        if is_done and not output.is_done:
            output.is_done = True
            parts = [{"text": first_text(part, "text", "transcript")} for part in objects(item.get("content"))]
            # An interrupted item is cut to what was heard, and xAI leaves a message's content out.
            if item.get("status") != "incomplete" and (output.is_call or any(part["text"] for part in parts)):
                yield from output.settle(item | {"content": parts}, "the finished item")
            if output.is_call:
                yield facts.ToolEnd(key)
            if output.is_vendors:
                yield result_in(item, key)

    def _stream(self, kind: str, value: JsonObject, field: Field, key: str) -> Iterator[Fact]:
        item_id = as_text(value.get("item_id"))
        if item_id not in self._outputs:
            yield Finding("delta-before-start", f"{quoted(kind)} came for an item that was never added")
            self._outputs[item_id] = OutputItem(
                "message" if field == "text" else "function_call", item_id, is_whole=False
            )
        output = self._outputs[item_id]
        checksum = output.enter(field)
        if kind.endswith(".delta"):
            yield from output.say(field, as_text(value.get("delta")))
        elif field == "arguments":
            yield from [] if checksum.length else output.say(field, as_text(value.get(key)))
            yield facts.ToolEnd(item_id)

    def _end(self, response: JsonObject) -> Iterator[Fact]:
        status, details = as_text(response.get("status")), as_object(response.get("status_details"))
        unfinished = [f"{quoted(output.kind)} item" for output in self._outputs.values() if not output.is_done]
        yield from left_open(unfinished, "response.done", legal=status != "completed")
        for item in objects(response.get("output")):
            yield from self._item(item, is_done=True)
        if self._audio:
            words = audio_in_words(audio_seconds(self._audio, response, "output"))
            has_text = any(
                checksum.length for output in self._outputs.values() if (checksum := output.checksums.get("text"))
            )
            yield facts.Phase(words) if has_text else facts.Text(f"[{words}]")
        yield from usage_in(response.get("usage"))
        yield from text_facts(facts.Finish, details.get("reason") if status == "incomplete" else status)
        if status == "failed":
            yield facts.Error(error_message(details.get("error") or "the response failed, and gave no reason"), details)
        yield facts.End(cancelled=status == "cancelled")


DIALECT = Dialect(
    "openai-realtime",
    detects,
    RealtimeReader,
    read_request,
    rank=-2,
    provider="openai",
    operation="chat",
    sends_in_lumps=True,
    socket_turns=socket_turns,
)
