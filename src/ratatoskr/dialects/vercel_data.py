"""The data stream of Vercel's AI SDK before version 5: lines of a one-character code, a colon and JSON."""

from collections.abc import Callable, Iterator

from msgspec.structs import replace

from ratatoskr.core import jsontext
from ratatoskr.core.jsontext import Json, JsonObject, as_object, as_text
from ratatoskr.core.wire.items import Item
from ratatoskr.dialects import facts
from ratatoskr.dialects.agent_parts import AgentCalls
from ratatoskr.dialects.base import arguments_text, citation_in, said, usage_in
from ratatoskr.dialects.facts import Fact, Finding
from ratatoskr.dialects.grammar import left_open, quoted, unknown_event
from ratatoskr.dialects.malformed import diagnose, diagnose_tolerated

_TEXTS: dict[str, Callable[[str], Fact]] = {"0": facts.Text, "g": facts.Thinking}
_START, _DELTA, _WHOLE_CALL, _RESULT = "b", "c", "9", "a"
_ERROR, _FINISH, _START_STEP, _SOURCE = "3", "d", "f", "h"
_CODES_NOT_ASSEMBLED = "28eijk"  # data, annotations, a step's end, redacted reasoning, its signature, and a file


class DataStream:
    """This reads the stream before version 5, whose lines are a one-character code, a colon and JSON."""

    def __init__(self) -> None:
        self._calls = AgentCalls()
        self._has_finished = self._has_steps = False

    def read(self, item: Item) -> list[Fact]:
        code, data = chr(item.data[0]), item.data[2:]
        try:
            return list(self._part(code, jsontext.loads_strict(data)))
        except ValueError:
            payload, value = replace(item, data=data), jsontext.loads_or(data)
        if value is None:
            return [diagnose(payload)]
        return [*diagnose_tolerated(payload, value), *self._part(code, value)]

    def ending(self, clean: bool) -> list[Fact]:
        """A clean close ends a stream written by hand. The SDK's own has steps, and needs a finish part."""
        return [facts.End()] if clean and not self._has_steps else []

    def _part(self, code: str, value: Json) -> Iterator[Fact]:
        fields = as_object(value)
        if code in _TEXTS:
            if not isinstance(value, str):
                yield Finding("unexpected-shape", f"part {code} is not a string: {quoted(value)}")
            if self._has_finished:  # merged streams each finish, and the next then starts a step
                yield Finding("content-after-finish", "text came after the finish part")
            yield from said(_TEXTS[code], value)
        elif code in (_START, _DELTA, _WHOLE_CALL, _RESULT):
            yield from self._call(code, fields)
        elif code == _ERROR:
            yield facts.Error(jsontext.display(value), value)
        elif code == _SOURCE:
            yield citation_in(fields)
        elif code == _START_STEP:
            self._has_steps, self._has_finished = True, False
        elif code == _FINISH:
            yield from self._finish(fields)
        elif code not in _CODES_NOT_ASSEMBLED:
            yield unknown_event(code)

    def _call(self, code: str, part: JsonObject) -> Iterator[Fact]:
        call_id, name = as_text(part.get("toolCallId")), as_text(part.get("toolName"))
        call = self._calls.by_id.get(call_id)
        if code == _RESULT:
            yield from self._calls.answer(call_id, part.get("result"))
        elif code == _DELTA:
            if call is None:
                yield Finding("delta-before-start", f"arguments came for {quoted(call_id)}, which never started")
            yield from self._calls.extend(call_id, as_text(part.get("argsTextDelta")))
        elif code == _START or call is None or call.has_ended:
            yield from self._calls.start(call_id, name)
        if code == _WHOLE_CALL:
            if not self._calls.by_id[call_id].arguments:
                yield from self._calls.extend(call_id, arguments_text(part.get("args")))
            yield from self._calls.end(call_id)

    def _finish(self, part: JsonObject) -> Iterator[Fact]:
        self._has_finished, reason = True, as_text(part.get("finishReason"))
        unended = (f"call {quoted(call.name)}" for call in self._calls.take_unanswered() if not call.has_ended)
        yield from left_open(unended, "the finish part", legal=reason not in ("stop", "tool-calls"))
        yield from usage_in(part.get("usage"), "promptTokens", "completionTokens")
        yield from said(facts.Finish, reason)
        yield facts.End()
