"""A profile's `[events]` table: which event carries each fact, and where in its JSON."""

from collections.abc import Iterator
from typing import Any, ClassVar

from msgspec import Struct

from ratatoskr.core.pointer import Candidates, candidates_in

UNNAMED = "message"  # what SSE calls an event with no `event:` line
DONE_MARKER = "[DONE]"


class Selector(Struct, kw_only=True, forbid_unknown_fields=True, frozen=True):
    """Picks values out of JSON. A condition is a table of pointers and the values wanted there."""

    needs: ClassVar[str] = ""  # the field without which it says nothing

    when: dict[str, Any] = {}
    unless: dict[str, Any] = {}
    after: dict[str, Any] = {}  # only the items of a list that follow the last to meet this

    def fields(self) -> dict[str, list[str]]:
        """The pointers of each field that has any."""
        values = {name: getattr(self, name) for name in self.__struct_fields__ if name not in ("event", "order")}
        return {
            name: candidates_in(value)
            for name, value in values.items()
            if isinstance(value, str | list) and value != []
        }

    def conditions(self) -> dict[str, dict[str, Any]]:
        return {name: value for name in self.__struct_fields__ if isinstance(value := getattr(self, name), dict)}


class EventRule(Selector, kw_only=True, frozen=True):
    event: Candidates


class TextEventRule(EventRule, kw_only=True, frozen=True):
    needs = "text"
    text: Candidates
    id: Candidates = []
    whole: bool = False  # the field holds all of its message so far, so only what is new counts


class ToolStartRule(EventRule, kw_only=True, frozen=True):
    needs = "name"
    name: Candidates
    id: Candidates = []
    index: Candidates = []
    arguments: Candidates = []
    partial: bool = False  # a later event may have a fuller version of the arguments


class ToolArgumentsRule(EventRule, kw_only=True, frozen=True):
    needs = "text"
    text: Candidates
    id: Candidates = []
    index: Candidates = []


class ToolResultRule(EventRule, kw_only=True, frozen=True):
    needs = "result"
    result: Candidates
    id: Candidates = []
    name: Candidates = []
    error: Candidates = []
    failed: dict[str, Any] = {}


class NameRule(EventRule, kw_only=True, frozen=True):
    needs = "name"
    name: Candidates


class PhaseRule(NameRule, kw_only=True, frozen=True):
    order: list[str | list[str]] = []  # those in an inner list may alternate freely


class SessionRule(EventRule, kw_only=True, frozen=True):
    needs = "id"
    id: Candidates


class UsageRule(EventRule, kw_only=True, frozen=True):
    input_tokens: Candidates = []
    output_tokens: Candidates = []
    id: Candidates = []  # of a call to the model; the counts of different calls add up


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
    input_excludes_cache: bool = False
    panes: dict[str, Candidates] = {}  # the events that each side pane shows
    detect: EventRule | list[EventRule] = []
    session: SessionRule | list[SessionRule] = []
    model: NameRule | list[NameRule] = []
    phase: PhaseRule | list[PhaseRule] = []
    prompt: TextEventRule | list[TextEventRule] = []  # the user's words, in a log that holds both sides
    thinking: TextEventRule | list[TextEventRule] = []
    text: TextEventRule | list[TextEventRule] = []
    tool_start: ToolStartRule | list[ToolStartRule] = []
    tool_arguments: ToolArgumentsRule | list[ToolArgumentsRule] = []
    tool_result: ToolResultRule | list[ToolResultRule] = []
    usage: UsageRule | list[UsageRule] = []
    finish: EndRule | list[EndRule] = []
    error: ErrorRule | list[ErrorRule] = []
    cancelled: EndRule | list[EndRule] = []
    done: EndRule | list[EndRule] = []

    def of(self, key: str) -> list[Any]:
        """The rules under one key."""
        rules = getattr(self, key)
        return rules if isinstance(rules, list) else [rules]

    def rules(self) -> list[tuple[str, EventRule]]:
        """Each rule that gives facts, after its key."""
        keys = self.__struct_fields__[self.__struct_fields__.index("detect") + 1 :]
        return [(key, rule) for key in keys for rule in self.of(key)]


def selectors_in(settings: Struct) -> Iterator[tuple[str, Selector]]:
    """Each selector among the fields of a table, after its key as a message gives it: `text`, or `text[1]`."""
    for key in settings.__struct_fields__:
        value = getattr(settings, key)
        if isinstance(value, Selector):
            yield key, value
        elif isinstance(value, list):
            yield from ((f"{key}[{index}]", one) for index, one in enumerate(value) if isinstance(one, Selector))
