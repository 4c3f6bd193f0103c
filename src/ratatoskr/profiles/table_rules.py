"""A profile's `[events]` table: which event carries each fact, and where in its JSON."""

from typing import Any

from msgspec import Struct

from ratatoskr.dialects.pointers import Candidates, lookup
from ratatoskr.jsontext import Json

UNNAMED = "message"  # what SSE calls an event with no `event:` line
DONE_MARKER = "[DONE]"


class EventRule(Struct, kw_only=True, forbid_unknown_fields=True, frozen=True):
    event: Candidates
    when: dict[str, Any] = {}

    def admits(self, value: Json) -> bool:
        return all(lookup(value, pointer) == wanted for pointer, wanted in self.when.items())


class TextRule(EventRule, kw_only=True, frozen=True):
    text: Candidates


class ToolStartRule(EventRule, kw_only=True, frozen=True):
    name: Candidates
    id: Candidates = []
    arguments: Candidates = []


class ToolArgumentsRule(TextRule, kw_only=True, frozen=True):
    id: Candidates = []


class ToolResultRule(EventRule, kw_only=True, frozen=True):
    result: Candidates
    id: Candidates = []
    name: Candidates = []
    error: Candidates = []


class PhaseRule(EventRule, kw_only=True, frozen=True):
    name: Candidates
    order: list[str | list[str]] = []  # those in an inner list may alternate freely


class UsageRule(EventRule, kw_only=True, frozen=True):
    input_tokens: Candidates = []
    output_tokens: Candidates = []


class ErrorRule(EventRule, kw_only=True, frozen=True):
    message: Candidates = []


class EndRule(EventRule, kw_only=True, frozen=True):
    reason: Candidates = []


class Table(Struct, kw_only=True, forbid_unknown_fields=True, frozen=True):
    """An event that several rules name gives its facts in the order of these fields."""

    content_type: str = "text/event-stream"
    name_at: Candidates = "/type"
    folded_at: Candidates = "/events"
    ignore: list[str] = []
    phase: PhaseRule | None = None
    thinking: TextRule | None = None
    text: TextRule | None = None
    tool_start: ToolStartRule | None = None
    tool_arguments: ToolArgumentsRule | None = None
    tool_result: ToolResultRule | None = None
    usage: UsageRule | None = None
    error: ErrorRule | None = None
    cancelled: EndRule | None = None
    done: EndRule | None = None

    def rules(self) -> dict[str, EventRule]:
        """The rules that are set, by their key under `[events]`."""
        return {key: rule for key in self.__struct_fields__ if isinstance(rule := getattr(self, key), EventRule)}
