"""Facts to response events."""

from itertools import count

from ratatoskr.core.jsontext import Json, JsonObject
from ratatoskr.dialects.base import Frame
from ratatoskr.dialects.facts import Error, Fact
from ratatoskr.dialects.speaking import PartSpeaker, SpokenPart, typed

# For each kind of part: the stem of its delta and done events, and the key of its text in the latter.
_STREAMS = {
    "text": ("response.output_text", "text"),
    "refusal": ("response.refusal", "refusal"),
    "thinking": ("response.reasoning_summary_text", "text"),
    "call": ("response.function_call_arguments", "arguments"),
}
_ID_PREFIXES = {"thinking": "rs", "call": "fc"}


class ResponsesSpeaker(PartSpeaker):
    finish_words = {
        "stop": "completed",
        "length": "max_output_tokens",
        "calls": "completed",
        "filtered": "content_filter",
    }

    def __init__(self, request: JsonObject) -> None:
        super().__init__(request)
        self._numbers = count()

    def say(self, fact: Fact) -> list[Frame]:
        frames = super().say(fact)
        for frame in frames:
            frame.data["sequence_number"] = next(self._numbers)
        return frames

    def opening(self) -> list[Frame]:
        return [
            typed(f"response.{kind}", response=self._response("in_progress")) for kind in ("created", "in_progress")
        ]

    def start(self, part: SpokenPart) -> list[Frame]:
        added = typed("response.output_item.added", output_index=part.index, item=self._item(part))
        return [added, *self._part_event(part, "added")]

    def delta(self, part: SpokenPart, text: str) -> list[Frame]:
        return [self._stream_event(part, "delta", delta=text)]

    def stop(self, part: SpokenPart) -> list[Frame]:
        fields = {_STREAMS[part.kind][1]: part.text} | ({"name": part.name} if part.kind == "call" else {})
        done = typed("response.output_item.done", output_index=part.index, item=self._item(part))
        return [self._stream_event(part, "done", **fields), *self._part_event(part, "done"), done]

    def closing(self) -> list[Frame]:
        response = self.reply()
        return [typed(f"response.{response['status']}", response=response)]

    def failure(self, error: Error) -> Frame:
        failed = self._response("failed") | {"error": {"code": "server_error", "message": error.message}}
        return typed("response.failed", response=failed)

    def document(self) -> Json:
        said = super().document()
        return said.get("response", said)

    def reply(self) -> JsonObject:
        is_complete = self.finish_reason == "completed"
        response = self._response("completed" if is_complete else "incomplete")
        if not is_complete:
            response["incomplete_details"] = {"reason": self.finish_reason}
        if self.usage:
            read, written = self.token_counts
            response["usage"] = {
                "input_tokens": read,
                "input_tokens_details": {"cached_tokens": 0},
                "output_tokens": written,
                "output_tokens_details": {"reasoning_tokens": 0},
                "total_tokens": read + written,
            }
        return response

    def _response(self, status: str) -> JsonObject:
        return {
            "id": f"resp_{self.serial}",
            "object": "response",
            "created_at": self.created,
            "status": status,
            "error": None,
            "incomplete_details": None,
            "model": self.model,
            "output": [self._item(part) for part in self.parts],
            "parallel_tool_calls": True,
            "tool_choice": self.request.get("tool_choice", "auto"),
            "tools": self.request.get("tools", []),
            "usage": None,
        }

    def _item_id(self, part: SpokenPart) -> str:
        return f"{_ID_PREFIXES.get(part.kind, 'msg')}_{self.serial}{part.index}"

    def _item(self, part: SpokenPart) -> JsonObject:
        item = {"id": self._item_id(part), "status": "in_progress" if part.is_open else "completed"}
        if part.kind == "call":
            return {**item, "type": "function_call", "call_id": part.id, "name": part.name, "arguments": part.text}
        content = [_content(part)] if part.pieces else []
        if part.kind == "thinking":
            return {**item, "type": "reasoning", "summary": content}
        return {**item, "type": "message", "role": "assistant", "content": content}

    def _place(self, part: SpokenPart) -> JsonObject:
        inner = {} if part.kind == "call" else {"summary_index" if part.kind == "thinking" else "content_index": 0}
        return {"item_id": self._item_id(part), "output_index": part.index, **inner}

    def _part_event(self, part: SpokenPart, stage: str) -> list[Frame]:
        stem = "reasoning_summary_part" if part.kind == "thinking" else "content_part"
        return (
            [] if part.kind == "call" else [typed(f"response.{stem}.{stage}", **self._place(part), part=_content(part))]
        )

    def _stream_event(self, part: SpokenPart, stage: str, **fields: Json) -> Frame:
        logprobs: JsonObject = {"logprobs": []} if part.kind == "text" else {}
        return typed(f"{_STREAMS[part.kind][0]}.{stage}", **self._place(part), **fields, **logprobs)


def _content(part: SpokenPart) -> JsonObject:
    if part.kind == "text":
        return {"type": "output_text", "text": part.text, "annotations": []}
    if part.kind == "refusal":
        return {"type": "refusal", "refusal": part.text}
    return {"type": "summary_text", "text": part.text}
