"""Facts to GenerateContentResponse objects, as `alt=sse` sends them."""

from ratatoskr.core.jsontext import Json, JsonObject
from ratatoskr.dialects.base import Frame
from ratatoskr.dialects.facts import Error
from ratatoskr.dialects.speaking import PartSpeaker, SpokenPart


class GeminiSpeaker(PartSpeaker):
    finish_words = {"stop": "STOP", "length": "MAX_TOKENS", "calls": "STOP", "filtered": "SAFETY"}

    def delta(self, part: SpokenPart, text: str) -> list[Frame]:
        return [] if part.kind == "call" else [Frame(self._response([_written_part(part, text)]))]

    def stop(self, part: SpokenPart) -> list[Frame]:
        """A call is sent whole, once it is complete."""
        return [Frame(self._response([_written_part(part, part.text)]))] if part.kind == "call" else []

    def closing(self) -> list[Frame]:
        return [Frame(self._last([{"text": ""}]))]

    def failure(self, error: Error) -> Frame:
        return Frame({"error": {"code": 500, "message": error.message, "status": "INTERNAL"}})

    def reply(self) -> JsonObject:
        return self._last([_written_part(part, part.text) for part in self.parts])

    def _response(self, parts: list[JsonObject], **fields: Json) -> JsonObject:
        candidate = {"content": {"role": "model", "parts": parts}, "index": 0, **fields}
        return {"candidates": [candidate], "modelVersion": self.model, "responseId": self.serial}

    def _last(self, parts: list[JsonObject]) -> JsonObject:
        read, written = self.token_counts
        usage = {"promptTokenCount": read, "candidatesTokenCount": written, "totalTokenCount": read + written}
        return self._response(parts, finishReason=self.finish_reason) | ({"usageMetadata": usage} if self.usage else {})


def _written_part(part: SpokenPart, text: str) -> JsonObject:
    if part.kind == "call":
        return {"functionCall": {"id": part.id, "name": part.name, "args": part.arguments}}
    return {"text": text, "thought": True} if part.kind == "thinking" else {"text": text}
