"""Facts to chat chunks."""

from ratatoskr.core.jsontext import JsonObject, as_object
from ratatoskr.dialects.base import Frame
from ratatoskr.dialects.facts import Error
from ratatoskr.dialects.speaking import PartSpeaker, SpokenPart

_FIELDS = {"text": "content", "thinking": "reasoning_content", "refusal": "refusal"}


class ChatSpeaker(PartSpeaker):
    finish_words = {"stop": "stop", "length": "length", "calls": "tool_calls", "filtered": "content_filter"}

    def opening(self) -> list[Frame]:
        return [self._chunk({"role": "assistant", "content": ""})]

    def start(self, part: SpokenPart) -> list[Frame]:
        return [self._fragment(part, _call(part))] if part.kind == "call" else []

    def delta(self, part: SpokenPart, text: str) -> list[Frame]:
        if part.kind == "call":
            return [self._fragment(part, {"function": {"arguments": text}})]
        return [self._chunk({_FIELDS[part.kind]: text})]

    def closing(self) -> list[Frame]:
        frames = [self._chunk({}, self.finish_reason)]
        if as_object(self.request.get("stream_options")).get("include_usage"):
            frames.append(Frame(self._envelope("chat.completion.chunk", []) | self._usage()))
        elif self.usage:  # not in a chunk of its own: a client that did not ask may not expect empty choices
            frames[0].data |= self._usage()
        return [*frames, Frame("[DONE]")]

    def failure(self, error: Error) -> Frame:
        return Frame({"error": {"message": error.message, "type": "server_error", "param": None, "code": None}})

    def reply(self) -> JsonObject:
        message: JsonObject = {"role": "assistant", "content": self.joined("text") or (None if self.parts else "")}
        message["refusal"] = self.joined("refusal") or None
        if thinking := self.joined("thinking"):
            message["reasoning_content"] = thinking
        if calls := self.calls():
            message["tool_calls"] = [_call(call) for call in calls]
        choice = {"index": 0, "message": message, "logprobs": None, "finish_reason": self.finish_reason}
        return self._envelope("chat.completion", [choice]) | (self._usage() if self.usage else {})

    def _fragment(self, part: SpokenPart, fields: JsonObject) -> Frame:
        index = sum(call.index < part.index for call in self.calls())
        return self._chunk({"tool_calls": [{"index": index, **fields}]})

    def _chunk(self, delta: JsonObject, finish_reason: str | None = None) -> Frame:
        choice = {"index": 0, "delta": delta, "logprobs": None, "finish_reason": finish_reason}
        return Frame(self._envelope("chat.completion.chunk", [choice]))

    def _envelope(self, kind: str, choices: list[JsonObject]) -> JsonObject:
        identity = {"id": f"chatcmpl-{self.serial}", "object": kind, "created": self.created}
        return {**identity, "model": self.model, "choices": choices}

    def _usage(self) -> JsonObject:
        read, written = self.token_counts
        return {"usage": {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}}


def _call(part: SpokenPart) -> JsonObject:
    return {"id": part.id, "type": "function", "function": {"name": part.name, "arguments": part.text}}
