"""The messages of one Live turn to facts. What is spoken is read from its transcript."""

from collections.abc import Iterable

from ratatoskr.core.jsontext import JsonObject, as_count, as_object, as_text
from ratatoskr.dialects import facts
from ratatoskr.dialects.base import ReplyReader, citation_in, said, whole_call
from ratatoskr.dialects.elements import ParsedRequest
from ratatoskr.dialects.facts import Fact
from ratatoskr.dialects.fields import objects
from ratatoskr.dialects.gemini_live.turns import audio_seconds
from ratatoskr.dialects.grammar import ToolIds
from ratatoskr.dialects.sockets import audio_in_words


def detects(name: str, value: JsonObject) -> bool:
    return "serverContent" in value or "setupComplete" in value or "functionCalls" in as_object(value.get("toolCall"))


class LiveReader(ReplyReader):
    def __init__(self, ask: ParsedRequest | None = None) -> None:
        super().__init__(ask)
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
            yield from said(facts.Thinking if part.get("thought") else facts.Text, part.get("text"))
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
            yield from said(facts.Finish, content.get("turnCompleteReason"))
            yield facts.End(cancelled=self._is_interrupted)
