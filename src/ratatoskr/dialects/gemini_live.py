"""Read Google's Live API. A turn lasts until the model is done or calls a tool.

A turn's request is what the client had said on the socket before it. What is spoken is read from its transcript.

Parts of a turn may come after its end: the rest of a transcript, the cancellation of its calls and, on Vertex AI, the
`turnComplete` and usage of a turn that called a tool. So a turn stays open until the next one has output.
"""

import re
from collections.abc import Iterable

from msgspec import Struct
from msgspec.structs import replace

from ratatoskr.core.jsontext import Json, JsonObject, as_list, as_object, as_text
from ratatoskr.dialects import facts
from ratatoskr.dialects.base import Dialect
from ratatoskr.dialects.elements import ParsedRequest
from ratatoskr.dialects.facts import Fact
from ratatoskr.dialects.fields import citation_in, objects, text_facts, token_count, whole_call
from ratatoskr.dialects.gemini import read_request as read_generate_request
from ratatoskr.dialects.grammar import ToolIds
from ratatoskr.dialects.reader import ReplyReader
from ratatoskr.dialects.sockets import TurnAssignment, TurnFinder, audio_in_words, size_of_base64, spoken_by_user

_OWN_TYPE = "live"
_RATE = re.compile(r"rate=([1-9]\d{0,6})")
_SENTENCE_ENDS = tuple(".!?…。！？؟।")
_PARTS_OF_A_TURN = ("toolCall", "toolCallCancellation", "usageMetadata")  # besides `serverContent`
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


def _transcript(content: JsonObject, side: str) -> str:
    return as_text(as_object(content.get(f"{side}Transcription")).get("text"))


class _Reply(Struct):
    """The latest turn that the server has begun to answer."""

    turn: int
    has_ended: bool = False
    owes_completion: bool = False  # it ended with a call, and its `turnComplete` has not come
    is_interrupted: bool = False
    is_mid_sentence: bool = False  # judging by its transcript


class LiveTurns(TurnFinder):
    has_terminal_events = True

    def __init__(self) -> None:
        super().__init__()
        self._setup: JsonObject = {}
        self._contents: list[Json] = []  # since the last turn began
        self._audio = 0.0
        self._heard = ""  # the transcript of that audio
        self._unanswered = 0  # calls
        self._asked: int | None = None  # the turn that waits for its first event
        self._asked_with_results = self._is_spoken = False  # of the latest request
        self._reply: _Reply | None = None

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
        is_answered = bool(results) and self._unanswered <= 0 and (self._reply is None or self._reply.has_ended)
        if self._asked is None and (
            content.get("turnComplete") or heard.get("text") or "activityEnd" in heard or is_answered
        ):
            self._asked, self._asked_with_results = next(self.numbers), is_answered
            return TurnAssignment(self._asked, self._request())
        return None

    def received(self, value: Json) -> TurnAssignment | None:
        message, reply = as_object(value), self._reply
        content = as_object(message.get("serverContent"))
        if content and content.keys() <= {"inputTranscription", "interimInputTranscription"}:
            return self._hear(_transcript(content, "input"))
        if reply and (not reply.has_ended or self._is_late(reply, message)):
            is_of_a_turn = content or not message.keys().isdisjoint(_PARTS_OF_A_TURN) or value is None
            return self._add(reply, message) if is_of_a_turn else None
        if not (_has_output(message) or (self._asked is not None and content.get("turnComplete"))):
            return None
        request = self._request() if self._asked is None else None  # unasked, the server heard the speaker stop
        self._reply, self._asked = _Reply(next(self.numbers) if self._asked is None else self._asked), None
        return replace(self._add(self._reply, message), request=request, closes=reply.turn if reply else None)

    def _hear(self, words: str) -> TurnAssignment | None:
        """Words of the user's belong to the spoken turn that is being answered, or else to the next request."""
        reply = self._reply
        if self._is_spoken and self._asked is not None:
            return TurnAssignment(self._asked)
        if self._is_spoken and reply and not (reply.has_ended or reply.is_interrupted):
            return TurnAssignment(reply.turn)
        self._heard += words
        return None

    def _is_late(self, reply: _Reply, message: JsonObject) -> bool:
        """Tell whether a message belongs to a reply that has ended."""
        content = as_object(message.get("serverContent"))
        if message.get("toolCall") or content.get("modelTurn"):
            return False
        if _transcript(content, "output"):
            if self._asked is not None or self._heard:
                return False
            return reply.is_mid_sentence or not self._audio  # else it starts the answer to what was said since
        if content.get("turnComplete"):
            return self._asked is None or (reply.owes_completion and (self._asked_with_results or reply.is_interrupted))
        return True

    def _add(self, reply: _Reply, message: JsonObject) -> TurnAssignment:
        content = as_object(message.get("serverContent"))
        if words := _transcript(content, "output").strip():
            reply.is_mid_sentence = not words.endswith(_SENTENCE_ENDS)
        cancelled = as_list(as_object(message.get("toolCallCancellation")).get("ids"))
        self._unanswered -= len(cancelled)
        reply.is_interrupted |= bool(content.get("interrupted") or cancelled)
        if reply.is_interrupted or as_object(content.get("outputTranscription")).get("finished"):
            reply.is_mid_sentence = False
        if calls := as_object(message.get("toolCall")):
            reply.has_ended = reply.owes_completion = True
            self._unanswered = len(objects(calls.get("functionCalls")))
        if content.get("turnComplete"):
            reply.has_ended, reply.owes_completion = True, False
        return TurnAssignment(reply.turn, lingers=reply.has_ended)

    def _request(self) -> JsonObject:
        self._is_spoken = bool(self._audio or self._heard) and not self._contents
        if self._audio or self._heard:
            words = self._heard.strip() or f"[{audio_in_words(self._audio)}]"
            self._contents.append({"role": "user", "parts": [{"text": words}]})
        contents, self._contents, self._audio, self._heard = self._contents, [], 0, ""
        return self._setup | {"type": _OWN_TYPE, "contents": contents}


def _has_output(message: JsonObject) -> bool:
    content = as_object(message.get("serverContent"))
    return bool(message.get("toolCall") or content.get("modelTurn") or _transcript(content, "output"))


def detects(name: str, value: JsonObject) -> bool:
    return "serverContent" in value or "setupComplete" in value or "functionCalls" in as_object(value.get("toolCall"))


class LiveReader(ReplyReader):
    def __init__(self, request: ParsedRequest | None = None) -> None:
        super().__init__(request)
        self._tool_ids = ToolIds()
        self._audio = 0.0
        self._has_text = self._is_interrupted = self._has_heard = False
        self._call_keys: dict[str, str] = {}  # by id

    def event(self, name: str, value: JsonObject) -> Iterable[Fact]:
        content, calls = (
            as_object(value.get("serverContent")),
            objects(as_object(value.get("toolCall")).get("functionCalls")),
        )
        yield from self._hear(_transcript(content, "input"))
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
            self._call_keys[call_id] = f"#{number}"
        for call_id in map(as_text, as_list(as_object(value.get("toolCallCancellation")).get("ids"))):
            yield from text_facts(facts.Withdraw, self._call_keys.get(call_id))
        if usage := as_object(value.get("usageMetadata")):
            counts = [token_count(usage.get(f"{kind}TokenCount")) for kind in ("response", "candidates", "thoughts")]
            written = sum(filter(None, counts)) if any(count is not None for count in counts) else None
            yield facts.Usage(token_count(usage.get("promptTokenCount")), written, usage)
        self._is_interrupted |= bool(content.get("interrupted"))
        if calls or content.get("turnComplete"):
            if self._audio:
                words, self._audio = audio_in_words(self._audio), 0
                yield facts.Phase(words) if self._has_text or self._is_transcribed else facts.Text(f"[{words}]")
            yield from text_facts(facts.Finish, content.get("turnCompleteReason"))
            yield facts.End(cancelled=self._is_interrupted)

    @property
    def _is_transcribed(self) -> bool:
        """Whether a transcript of the model's speech was asked for, and so may yet come."""
        return self.request is not None and "outputAudioTranscription" in _camel_case(self.request.parameters)

    def _hear(self, words: str) -> list[Fact]:
        """The start of the user's words may have come in time for the request."""
        if words and not self._has_heard:
            self._has_heard = True
            messages = self.request.messages if self.request else []
            if messages and not messages[-1].text.startswith("[audio"):
                words = messages[-1].text + words
        return spoken_by_user(words)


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
