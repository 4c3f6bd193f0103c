"""A profile's `[events]` table says which event carries each fact, and where in its JSON.

This module has the table's rules, and applies one to JSON. A `*` in a pointer loops over a list or an object, and like
pointers loop together.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, Generic, TypeVar

from msgspec import Struct

from ratatoskr.core.jsontext import Json
from ratatoskr.core.pointer import Candidates, candidates_in, lookup

UNNAMED = "message"  # what SSE calls an event with no `event:` line
DONE_MARKER = "[DONE]"

PRESENT = "*"  # in a condition, anything but null, false or an empty value
_STAR = re.compile(r"/\*(?=/|$)")


class Selector(Struct, kw_only=True, forbid_unknown_fields=True, frozen=True):
    """Picks values out of JSON. A condition is a table of pointers and the values wanted there."""

    needs: ClassVar[str] = ""  # the field without which it says nothing

    when: dict[str, Any] = {}
    unless: dict[str, Any] = {}
    after: dict[str, Any] = {}  # only the items of a list that follow the last to meet this

    def fields(self) -> dict[str, list[str]]:
        """Return the pointers of each field that has any."""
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
        """Return the rules under one key."""
        rules = getattr(self, key)
        return rules if isinstance(rules, list) else [rules]

    def rules(self) -> list[tuple[str, EventRule]]:
        """Return each rule that gives facts, after its key."""
        keys = self.__struct_fields__[self.__struct_fields__.index("detect") + 1 :]
        return [(key, rule) for key in keys for rule in self.of(key)]


def selectors_in(settings: Struct) -> Iterator[tuple[str, Selector]]:
    """Return each selector among the fields of a table, after its key as a message gives it: `text`, or `text[1]`."""
    for key in settings.__struct_fields__:
        value = getattr(settings, key)
        if isinstance(value, Selector):
            yield key, value
        elif isinstance(value, list):
            yield from ((f"{key}[{index}]", one) for index, one in enumerate(value) if isinstance(one, Selector))


_S = TypeVar("_S", bound=Selector)


class Selected(Struct, gc=False):
    """A document, with each `*` of one loop standing on an item."""

    scopes: tuple[tuple[str, Json], ...]  # each loop's pointer and its item, the innermost first; then the document
    place: tuple[int, ...] = ()  # the index of each item, the outermost first

    def at(self, pointer: str) -> Json:
        return lookup(*self._scoped(pointer))

    def pick(self, candidates: Candidates, kind: type | tuple[type, ...] = object) -> Json:
        """Return the first candidate that is present, not null and of this kind, or None."""
        for pointer in candidates_in(candidates):
            if (found := self.at(pointer)) is not None and isinstance(found, kind):
                return found
        return None

    def text(self, candidates: Candidates) -> str:
        """Return a name or an id, which a server may also send as a number."""
        found = self.pick(candidates, (str, int))
        return "" if found is None else str(found)

    def has(self, pointer: str) -> bool:
        """Tell whether the key is there, even if it is null."""
        parent, _, key = pointer.rpartition("/")
        return self.at(pointer) is not None or (isinstance(holder := self.at(parent), dict) and key in holder)

    def meets(self, pointer: str, wanted: Json) -> bool:
        """A `*` that does not stand on an item asks whether any item does."""
        if "*" not in pointer:
            return _is(self.at(pointer), wanted)
        node, rest = self._scoped(pointer)
        return any(_is(inner.at(rest), wanted) for inner in items_in(node, loop_of(rest)))

    def meets_all(self, condition: Mapping[str, Json]) -> bool:
        return all(self.meets(pointer, wanted) for pointer, wanted in condition.items())

    def _scoped(self, pointer: str) -> tuple[Json, str]:
        for loop, node in self.scopes[:-1]:
            if f"{pointer}/".startswith(f"{loop}/"):
                return node, pointer[len(loop) :]
        return self.scopes[-1][1], pointer


class Selection(Generic[_S]):
    """A selector, ready to be applied again and again."""

    def __init__(self, key: str, rule: _S) -> None:
        self.key, self.rule = key, rule
        loops = dict.fromkeys(loop_of(pointer) for pointers in rule.fields().values() for pointer in pointers)
        self.loops = [loop for loop in loops if loop and not any(other.startswith(f"{loop}/") for other in loops)]
        self.is_conditional = bool(self.loops or rule.when or rule.unless or rule.after)

    def __call__(self, value: Json) -> list[Selected]:
        whole = Selected((("", value),))
        if not self.is_conditional:
            return [whole]
        rule = self.rule
        found = [item for loop in self.loops for item in items_in(value, loop, keep_empty=True)] or [whole]
        if rule.after:
            marks = items_in(value, loop_of(next(iter(rule.after))))
            if last := max((mark.place for mark in marks if mark.meets_all(rule.after)), default=None):
                found = [item for item in found if item.place[: len(last)] > last]
        return [
            item
            for item in found
            if item.meets_all(rule.when) and not any(item.meets(*pair) for pair in rule.unless.items())
        ]


def loop_of(pointer: str) -> str:
    """Return the pointer up to its last `*`."""
    return pointer[: max((star.end() for star in _STAR.finditer(pointer)), default=0)] if "*" in pointer else ""


def items_in(value: Json, loop: str, *, keep_empty: bool = False) -> list[Selected]:
    """With `keep_empty`, an item with nothing for an inner `*` is kept, since another candidate may find text in it."""
    found = [Selected((("", value),))]
    for star in _STAR.finditer(loop):
        found = [
            inner
            for outer in found
            for inner in list(_entered(outer, loop[: star.start()])) or ([outer] if keep_empty else [])
        ]
    return found


def _entered(outer: Selected, pointer: str) -> Iterator[Selected]:
    holder = outer.at(pointer)
    items = holder.values() if isinstance(holder, dict) else holder if isinstance(holder, list) else ()
    for index, item in enumerate(items):
        yield Selected(((f"{pointer}/*", item), *outer.scopes), (*outer.place, index))


def _is(found: Json, wanted: Json) -> bool:
    if isinstance(wanted, list) and found in wanted:
        return True
    return bool(found == wanted or (wanted == PRESENT and (found or type(found) is int)))
