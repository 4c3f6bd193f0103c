"""Read Google's Live API. A turn lasts until the model is done or calls a tool.

A turn's request is what the client had said on the socket before it. What is spoken is read from its transcript.
"""

import re
from collections.abc import Iterable

from msgspec.structs import replace

from ratatoskr.core.jsontext import Json, JsonObject, as_count, as_object, as_text
from ratatoskr.dialects import facts
from ratatoskr.dialects.base import Dialect
from ratatoskr.dialects.elements import ParsedRequest
from ratatoskr.dialects.facts import Fact
from ratatoskr.dialects.fields import citation_in, objects, text_facts, whole_call
from ratatoskr.dialects.gemini import read_request as read_generate_request
from ratatoskr.dialects.grammar import ToolIds
from ratatoskr.dialects.reader import ReplyReader
from ratatoskr.dialects.sockets import TurnAssignment, TurnFinder, audio_in_words, size_of_base64

_OWN_TYPE = "live"
_RATE = re.compile(r"rate=([1-9]\d{0,6})")
_UNDERSCORED = re.compile("_(.)")


def socket_turns(value: JsonObject) -> TurnFinder | None:
    return LiveTurns() if "model" in as_object(value.get("setup")) else None


def read_request(path: str, body: JsonObject) -> ParsedRequest | None:
    """A turn's request is the setup, with what is new as `contents`: the shape of a generateContent request."""
    is_own = body.get("type") == _OWN_TYPE and "contents" in body
    request = read_generate_request(":streamGenerateContent", body) if is_own else None
    return request and replace(request, history="kept")


def audio_seconds(blob: JsonObject, usual_rate: int) -> float:
    """Return the length of 16-bit PCM, or 0 for any other medium."""
    kind = as_text(_camel_case(blob).get("mimeType"))
    rate = int(given[1]) if (given := _RATE.search(kind)) else usual_rate
    return size_of_base64(as_text(blob.get("data"))) / 2 / rate if kind.startswith("audio/") else 0


def _camel_case(value: Json) -> JsonObject:
    """Google's own client sends either spelling."""
    return {_UNDERSCORED.sub(lambda found: found[1].upper(), key): inner for key, inner in as_object(value).items()}


class LiveTurns(TurnFinder):
    has_terminal_events = True

    def __init__(self) -> None:
        super().__init__()
        self._setup: JsonObject = {}
        self._contents: list[Json] = []  # since the last turn began
        self._audio = 0.0
        self._unanswered = 0  # calls
        self._asked: int | None = None  # the turn that waits for its first event
        self._running: int | None = None

    def sent(self, value: Json) -> TurnAssignment | None:
        message = _camel_case(value)
        self._setup = as_object(message.get("setup")) or self._setup
        content, heard = _camel_case(message.get("clientContent")), _camel_case(message.get("realtimeInput"))
        self._contents += objects(content.get("turns"))
        self._audio += sum(audio_seconds(blob, 16_000) for blob in objects([heard.get("audio")]))
        self._audio += sum(audio_seconds(blob, 16_000) for blob in objects(heard.get("mediaChunks")))
        if heard.get("text"):
            self._contents.append({"role": "user", "parts": [{"text": heard["text"]}]})
        if results := objects(_camel_case(message.get("toolResponse")).get("functionResponses")):
            self._contents.append({"role": "user", "parts": [{"functionResponse": result} for result in results]})
            self._unanswered -= len(results)
        is_answered = bool(results) and self._unanswered <= 0 and self._running is None
        if self._asked is None and (
            content.get("turnComplete") or heard.get("text") or "activityEnd" in heard or is_answered
        ):
            self._asked = next(self.numbers)
            return TurnAssignment(self._asked, self._request())
        return None

    def received(self, value: Json) -> TurnAssignment | None:
        message, request = as_object(value), None
        content, calls = as_object(message.get("serverContent")), as_object(message.get("toolCall"))
        is_said = bool(calls or content.get("modelTurn") or content.get("outputTranscription"))
        if self._running is None:
            request = self._start_turn(has_output=is_said, is_complete=bool(content.get("turnComplete")))
        is_of_a_turn = content or calls or "usageMetadata" in message or value is None
        if (turn := self._running) is None or not is_of_a_turn:
            return None
        if calls or content.get("turnComplete"):
            self._running, self._unanswered = None, len(objects(calls.get("functionCalls")))
        return TurnAssignment(turn, request, ends=self._running is None)

    def _start_turn(self, *, has_output: bool, is_complete: bool) -> JsonObject | None:
        """Start a turn if the server's message shows one. Return its request if the client had not asked for it."""
        if self._asked is not None and (has_output or is_complete):
            self._running, self._asked = self._asked, None
        elif has_output:  # the server heard the speaker stop
            self._running = next(self.numbers)
            return self._request()
        return None

    def _request(self) -> JsonObject:
        if self._audio:
            self._contents.append({"role": "user", "parts": [{"text": f"[{audio_in_words(self._audio)}]"}]})
        contents, self._contents, self._audio = self._contents, [], 0
        return self._setup | {"type": _OWN_TYPE, "contents": contents}


def detects(name: str, value: JsonObject) -> bool:
    return "serverContent" in value or "setupComplete" in value or "functionCalls" in as_object(value.get("toolCall"))


class LiveReader(ReplyReader):
    def __init__(self, request: ParsedRequest | None = None) -> None:
        super().__init__(request)
        self._tool_ids = ToolIds()
        self._audio = 0.0
        self._has_text = self._is_interrupted = False

    def event(self, name: str, value: JsonObject) -> Iterable[Fact]:
        content, calls = (
            as_object(value.get("serverContent")),
            objects(as_object(value.get("toolCall")).get("functionCalls")),
        )
        for part in (
            *objects(as_object(content.get("modelTurn")).get("parts")),
            as_object(content.get("outputTranscription")),
        ):
            self._audio += audio_seconds(as_object(part.get("inlineData")), 24_000)
            self._has_text |= bool(part.get("text")) and not part.get("thought")
            yield from text_facts(facts.Thinking if part.get("thought") else facts.Text, part.get("text"))
        for chunk in objects(as_object(content.get("groundingMetadata")).get("groundingChunks")):
            yield from map(citation_in, objects(list(chunk.values())))
        for number, call in enumerate(calls):
            call_id, tool = as_text(call.get("id")), as_text(call.get("name"))
            yield from self._tool_ids.check(call_id, tool, optional=True)
            yield from whole_call(f"#{number}", call_id, tool, call.get("args"))
        if usage := as_object(value.get("usageMetadata")):
            counts = [as_count(usage.get(f"{kind}TokenCount")) for kind in ("response", "candidates", "thoughts")]
            written = sum(filter(None, counts)) if any(count is not None for count in counts) else None
            yield facts.Usage(as_count(usage.get("promptTokenCount")), written, usage)
        self._is_interrupted |= bool(content.get("interrupted"))
        if calls or content.get("turnComplete"):
            if self._audio:
                words = audio_in_words(self._audio)
                yield facts.Phase(words) if self._has_text else facts.Text(f"[{words}]")
            yield from text_facts(facts.Finish, content.get("turnCompleteReason"))
            yield facts.End(cancelled=self._is_interrupted)


DIALECT = Dialect(
    "gemini-live",
    detects,
    LiveReader,
    read_request,
    rank=-2,
    provider="gcp.gen_ai",
    operation="generate_content",
    sends_in_lumps=True,
    socket_turns=socket_turns,
)
