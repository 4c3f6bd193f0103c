"""Apply a selector to JSON. A `*` in a pointer loops over a list or an object, and like pointers loop together."""

import re
from collections.abc import Iterator, Mapping
from typing import Generic, TypeVar

from msgspec import Struct

from ratatoskr.core.jsontext import Json
from ratatoskr.core.pointer import Candidates, candidates_in, lookup
from ratatoskr.dialects.profiles.table_rules import Selector

PRESENT = "*"  # in a condition, anything but null, false or an empty value
_STAR = re.compile(r"/\*(?=/|$)")
_S = TypeVar("_S", bound=Selector)


class Selected(Struct, gc=False):
    """A document, with each `*` of one loop standing on an item."""

    scopes: tuple[tuple[str, Json], ...]  # each loop's pointer and its item, the innermost first; then the document
    place: tuple[int, ...] = ()  # the index of each item, the outermost first

    def at(self, pointer: str) -> Json:
        return lookup(*self._scoped(pointer))

    def pick(self, candidates: Candidates, kind: type | tuple[type, ...] = object) -> Json:
        """The first candidate that is present, not null and of this kind, or None."""
        for pointer in candidates_in(candidates):
            if (found := self.at(pointer)) is not None and isinstance(found, kind):
                return found
        return None

    def text(self, candidates: Candidates) -> str:
        """A name or an id, which a server may also send as a number."""
        found = self.pick(candidates, (str, int))
        return "" if found is None else str(found)

    def has(self, pointer: str) -> bool:
        """Whether the key is there, even if it is null."""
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
    """The pointer up to its last `*`."""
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
