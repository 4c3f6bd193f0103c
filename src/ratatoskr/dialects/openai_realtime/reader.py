"""The events of one Realtime response to facts. What is spoken is read from its transcript."""

from collections.abc import Iterable, Iterator

from ratatoskr.core.jsontext import JsonObject, as_object, as_text
from ratatoskr.dialects import facts
from ratatoskr.dialects.base import ReplyReader, error_message, said, usage_in
from ratatoskr.dialects.elements import ParsedRequest
from ratatoskr.dialects.facts import Fact, Finding
from ratatoskr.dialects.fields import first_text, objects
from ratatoskr.dialects.grammar import ToolIds, left_open, quoted, unknown_event
from ratatoskr.dialects.openai_realtime.turns import audio_seconds
from ratatoskr.dialects.openai_responses.output import Field, Output, result_in
from ratatoskr.dialects.sockets import audio_in_words, size_of_base64

# For output `response.NAME.delta` and `.done`, with no `output_` before it: what it adds to, and the key of its snapshot.
_STREAMED: dict[str, tuple[Field, str]] = {
    "text": ("text", "text"),
    "audio_transcript": ("text", "transcript"),
    "function_call_arguments": ("arguments", "arguments"),
    "mcp_call_arguments": ("arguments", "arguments"),
}
_SILENT = ("content_part", "mcp_call", "audio")
_HARMLESS_ERRORS = ("response_cancel_not_active",)  # a client cancels on every interruption, and may be too late


def detects(name: str, value: JsonObject) -> bool:
    kind = as_text(value.get("type"))
    if "event_id" not in value or "sequence_number" in value:
        return False
    if kind == "error":
        return isinstance(value.get("error"), dict)
    is_response = as_object(value.get("response")).get("object") == "realtime.response"
    return is_response or (kind.startswith("response.") and "response_id" in value)


class RealtimeReader(ReplyReader):
    def __init__(self, ask: ParsedRequest | None = None) -> None:
        super().__init__(ask)
        self._outputs: dict[str, Output] = {}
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
            return self._end(as_object(value.get("response")))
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
            output = self._outputs[key] = Output(as_text(item.get("type")), key)
            if output.is_call:
                start = output.announce(item)
                yield from self._tool_ids.check(start.id, start.name, optional=start.vendor)
                yield start
        if is_done and not output.is_done:
            output.is_done = True
            if item.get("status") != "incomplete":  # an interrupted one is cut to what was heard
                parts = [{"text": first_text(part, "text", "transcript")} for part in objects(item.get("content"))]
                yield from output.settle(item | {"content": parts}, "the finished item")
            if output.is_call:
                yield facts.ToolEnd(key)
            if output.is_vendors:
                yield result_in(item, key)

    def _stream(self, kind: str, value: JsonObject, field: Field, key: str) -> Iterator[Fact]:
        item_id = as_text(value.get("item_id"))
        if item_id not in self._outputs:
            yield Finding("delta-before-start", f"{quoted(kind)} came for an item that was never added")
            self._outputs[item_id] = Output("message" if field == "text" else "function_call", item_id, is_whole=False)
        output = self._outputs[item_id]
        tally = output.enter(field)
        if kind.endswith(".delta"):
            yield from output.say(field, as_text(value.get("delta")))
        elif field == "arguments":
            yield from [] if tally.length else output.say(field, as_text(value.get(key)))
            yield facts.ToolEnd(item_id)

    def _end(self, response: JsonObject) -> Iterator[Fact]:
        status, details = as_text(response.get("status")), as_object(response.get("status_details"))
        unfinished = [f"{quoted(output.kind)} item" for output in self._outputs.values() if not output.is_done]
        yield from left_open(unfinished, "response.done", legal=status != "completed")
        for item in objects(response.get("output")):
            yield from self._item(item, is_done=True)
        if self._audio:
            words = audio_in_words(audio_seconds(self._audio, response, "output"))
            has_text = any(tally.length for output in self._outputs.values() if (tally := output.tallies.get("text")))
            yield facts.Phase(words) if has_text else facts.Text(f"[{words}]")
        yield from usage_in(response.get("usage"))
        yield from said(facts.Finish, details.get("reason") if status == "incomplete" else status)
        if status == "failed":
            yield facts.Error(error_message(details.get("error") or "the response failed, and gave no reason"), details)
        yield facts.End(cancelled=status == "cancelled")
