"""Gather facts into parts, and open and close each at the right moment. Every dialect that writes replies does this."""

import time
from abc import ABC, abstractmethod
from collections.abc import Mapping
from hashlib import blake2s
from typing import Literal, TypeAlias

from msgspec import Struct

from ratatoskr.core import jsontext
from ratatoskr.core.jsontext import Json, JsonObject, as_object, as_text
from ratatoskr.dialects import facts
from ratatoskr.dialects.base import Frame
from ratatoskr.dialects.facts import Error, Fact, ToolArguments, ToolEnd, ToolStart, Usage

PartKind: TypeAlias = Literal["text", "thinking", "refusal", "call"]
Outcome: TypeAlias = Literal["stop", "length", "calls", "filtered"]

# Every vendor's words for how a reply ended, so that facts read in one dialect can be said in another.
_OUTCOMES: dict[str, Outcome] = {
    **dict.fromkeys(("stop", "end_turn", "stop_sequence", "completed", "eos"), "stop"),
    **dict.fromkeys(("length", "max_tokens", "max_output_tokens"), "length"),
    **dict.fromkeys(("tool_calls", "tool_use", "tool-calls", "function_call"), "calls"),
    **dict.fromkeys(("content_filter", "content-filter", "refusal", "safety"), "filtered"),
}


def typed(kind: str, **fields: Json) -> Frame:
    """Return an event that is named for its type."""
    return Frame({"type": kind, **fields}, kind)


class WrittenPart(Struct):
    kind: PartKind
    index: int = -1  # among the parts, once it has started
    id: str = ""
    name: str = ""
    pieces: list[str] = []
    is_open: bool = False

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    @property
    def arguments(self) -> JsonObject:
        return as_object(jsontext.loads_or(self.text))


class PartWriter(ABC):
    """A vendor's own tools and their results, citations and further choices are not said."""

    content_type = "text/event-stream"
    finish_words: Mapping[Outcome, str]

    def __init__(self, request: JsonObject) -> None:
        self.request = request
        self.model = as_text(request.get("model")) or "ratatoskr"
        # The same request gets the same ids, and each turn of a conversation gets its own.
        self.serial = blake2s(jsontext.dumps(request).encode(), digest_size=8).hexdigest()
        self.created = int(time.time())
        self.parts: list[WrittenPart] = []
        self.usage: Usage | None = None
        self._reason = ""
        self._error: Error | None = None
        self._calls: dict[str, WrittenPart | None] = {}  # None for a call that is not said
        self._passage: WrittenPart | None = None
        self._has_begun = self._has_ended = False

    def opening(self) -> list[Frame]:
        return []

    def start(self, part: WrittenPart) -> list[Frame]:
        return []

    @abstractmethod
    def delta(self, part: WrittenPart, text: str) -> list[Frame]: ...

    def stop(self, part: WrittenPart) -> list[Frame]:
        return []

    @abstractmethod
    def closing(self) -> list[Frame]: ...

    @abstractmethod
    def failure(self, error: Error) -> Frame: ...

    @abstractmethod
    def reply(self) -> JsonObject: ...

    def document(self) -> Json:
        return self.failure(self._error).data if self._error else self.reply()

    @property
    def finish_reason(self) -> str:
        """In this dialect's word, where it has one for what was given."""
        if self._reason in self.finish_words.values():
            return self._reason
        outcome = _OUTCOMES.get(self._reason.lower() or "stop")
        if outcome == "stop" and self.calls():
            outcome = "calls"
        return self.finish_words[outcome] if outcome else self._reason

    @property
    def token_counts(self) -> tuple[int, int]:
        return (self.usage.input_tokens or 0, self.usage.output_tokens or 0) if self.usage else (0, 0)

    def calls(self) -> list[WrittenPart]:
        return [part for part in self.parts if part.kind == "call"]

    def joined(self, *kinds: PartKind) -> str:
        return "".join(part.text for part in self.parts if part.kind in kinds)

    def say(self, fact: Fact) -> list[Frame]:
        if self._has_ended:
            return []
        match fact:
            case facts.Text(text):
                return self._extend("text", text)
            case facts.Thinking(text):
                return self._extend("thinking", text)
            case facts.Refusal(text):
                return self._extend("refusal", text)
            case ToolStart() | ToolArguments() | ToolEnd():
                return self._extend_call(fact)
            case facts.Model(name) if not self._has_begun:
                self.model = name
            case Usage():
                self.usage = fact
            case facts.Finish(reason):
                self._reason = reason
            case Error():
                self._error, self._has_ended = fact, True
                return [*self._begin(), self.failure(fact)]
            case facts.End():
                self._has_ended = True
                frames = self._begin()
                for part in [*filter(None, self._calls.values()), *self.parts]:
                    frames += self._start(part) + self._stop(part)
                return frames + self.closing()
        return []

    def _begin(self) -> list[Frame]:
        had_begun, self._has_begun = self._has_begun, True
        return [] if had_begun else self.opening()

    def _extend(self, kind: PartKind, text: str) -> list[Frame]:
        if not text:
            return []
        part = self._passage if self._passage and self._passage.kind == kind else WrittenPart(kind)
        frames = self._start(part)
        self._passage = part
        return frames + self._add(part, text)

    def _extend_call(self, fact: ToolStart | ToolArguments | ToolEnd) -> list[Frame]:
        is_vendors = isinstance(fact, ToolStart) and fact.vendor
        call = self._calls.setdefault(fact.key, None if is_vendors else WrittenPart("call"))
        if call is None:
            return []
        if not isinstance(fact, ToolStart):
            return self._start(call) + (self._stop(call) if isinstance(fact, ToolEnd) else self._add(call, fact.text))
        if call.index < 0:
            call.id, call.name = fact.id or call.id, fact.name
        return self._start(call) if call.name else []

    def _start(self, part: WrittenPart) -> list[Frame]:
        if part.index >= 0:
            return []
        frames = self._begin() + (self._stop(self._passage) if self._passage else [])
        self._passage = None
        part.index, part.is_open = len(self.parts), True
        if part.kind == "call":
            part.id = part.id or f"call_{self.serial}{part.index}"
        self.parts.append(part)
        return frames + self.start(part)

    def _add(self, part: WrittenPart, text: str) -> list[Frame]:
        if not (text and part.is_open):
            return []
        part.pieces.append(text)
        return self.delta(part, text)

    def _stop(self, part: WrittenPart) -> list[Frame]:
        if not part.is_open:
            return []
        frames = self._add(part, "{}") if part.kind == "call" and not part.pieces else []
        part.is_open = False
        return frames + self.stop(part)
