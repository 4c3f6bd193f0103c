"""Facts to message events."""

from ratatoskr.core.jsontext import JsonObject
from ratatoskr.dialects.base import Frame
from ratatoskr.dialects.facts import Error
from ratatoskr.dialects.speaking import PartSpeaker, SpokenPart, typed

_SIGNATURE = "bm90IHNpZ25lZA=="  # "not signed": clients only pass it back


class MessagesSpeaker(PartSpeaker):
    finish_words = {"stop": "end_turn", "length": "max_tokens", "calls": "tool_use", "filtered": "refusal"}

    def opening(self) -> list[Frame]:
        return [typed("message_start", message=self.reply() | {"stop_reason": None})]

    def start(self, part: SpokenPart) -> list[Frame]:
        return [typed("content_block_start", index=part.index, content_block=_block(part))]

    def delta(self, part: SpokenPart, text: str) -> list[Frame]:
        kinds = {"thinking": ("thinking_delta", "thinking"), "call": ("input_json_delta", "partial_json")}
        return [_delta(part, *kinds.get(part.kind, ("text_delta", "text")), text)]

    def stop(self, part: SpokenPart) -> list[Frame]:
        signed = [_delta(part, "signature_delta", "signature", _SIGNATURE)] if part.kind == "thinking" else []
        return [*signed, typed("content_block_stop", index=part.index)]

    def closing(self) -> list[Frame]:
        return [typed("message_delta", delta=self._stop_fields(), usage=self._usage()), typed("message_stop")]

    def failure(self, error: Error) -> Frame:
        return typed("error", error={"type": "api_error", "message": error.message})

    def reply(self) -> JsonObject:
        identity = {"id": f"msg_{self.serial}", "type": "message", "role": "assistant", "model": self.model}
        return {
            **identity,
            "content": [_block(part) for part in self.parts],
            **self._stop_fields(),
            "usage": self._usage(),
        }

    def _stop_fields(self) -> JsonObject:
        """This API has no refusal text: the words are said as text, and the reason marks them."""
        return {"stop_reason": "refusal" if self.joined("refusal") else self.finish_reason, "stop_sequence": None}

    def _usage(self) -> JsonObject:
        return dict(zip(("input_tokens", "output_tokens"), self.token_counts, strict=True))


def _delta(part: SpokenPart, kind: str, field: str, text: str) -> Frame:
    return typed("content_block_delta", index=part.index, delta={"type": kind, field: text})


def _block(part: SpokenPart) -> JsonObject:
    if part.kind == "call":
        return {"type": "tool_use", "id": part.id, "name": part.name, "input": part.arguments}
    if part.kind == "thinking":
        return {"type": "thinking", "thinking": part.text, "signature": _SIGNATURE if part.pieces else ""}
    return {"type": "text", "text": part.text}
