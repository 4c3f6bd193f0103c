"""Every value in a server's events, with where it stood and what stood around it."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import TypeAlias, TypeVar

from msgspec import Struct

from ratatoskr.analysis.inference.likeness import is_identifier, is_made_up, last_key, means
from ratatoskr.core.jsontext import Json, JsonObject
from ratatoskr.core.pointer import child_pointer
from ratatoskr.dialects.profiles.table_rules import UNNAMED

SentEvents: TypeAlias = list[tuple[str, Json]]  # each one's `event:` line and data

_DEEPEST = 9
_MOST_ITEMS = 200
_T = TypeVar("_T")


class SeenEvent(Struct, eq=False):
    reply: int
    number: int  # among the events of all replies
    name: str
    value: Json


class Spot(Struct, eq=False):
    """A value in an event. Its pointer has a `*` for each list on the way."""

    event: SeenEvent
    pointer: str
    value: Json
    marks: JsonObject  # the flags and kinds in the objects around it, by pointer
    parent: "Spot | None"

    @property
    def key(self) -> str:
        return last_key(self.pointer)

    @property
    def setting(self) -> str:
        """The names that say what it is: its event's, its pointer's and its marks'."""
        marks = (last_key(at) if mark is True else mark for at, mark in self.marks.items())
        name = "" if self.event.name == UNNAMED else self.event.name
        return " ".join([name, self.pointer, *(mark for mark in marks if isinstance(mark, str))])


class Guess(Struct):
    """A table of a profile under its dotted key, with what speaks for it and what may be wrong."""

    key: str
    fields: JsonObject
    seen: str = ""
    doubt: str = ""


def spots_in(event: SeenEvent) -> Iterator[Spot]:
    def walk(pointer: str, value: Json, marks: JsonObject, parent: Spot | None) -> Iterator[Spot]:
        if isinstance(value, dict):
            marks = marks | {child_pointer(pointer, key): one for key, one in value.items() if _is_mark(key, one)}
        yield (spot := Spot(event, pointer, value, marks, parent))
        if pointer.count("/") < _DEEPEST and isinstance(value, dict):
            for key, inner in value.items():
                yield from walk(child_pointer(pointer, key), inner, marks, spot)
        elif pointer.count("/") < _DEEPEST and isinstance(value, list):
            for inner in value[-_MOST_ITEMS:]:
                yield from walk(f"{pointer}/*", inner, marks, spot)

    return walk("", event.value, {}, None)


def by_place(spots: Iterable[Spot]) -> list[list[Spot]]:
    """The spots of each pointer in each kind of event."""
    return grouped(spots, lambda spot: (spot.event.name, spot.pointer))


def grouped(items: Iterable[_T], key: Callable[[_T], Hashable]) -> list[list[_T]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())


def telling_apart(wanted: Sequence[Spot], others: Sequence[Spot]) -> JsonObject:
    """The `when` or `unless` that admits the wanted spots, and as few of the others as marks allow."""
    if not others:
        return {}
    for at, mark in reversed(wanted[0].marks.items()):
        if all(spot.marks.get(at) == mark for spot in wanted) and all(spot.marks.get(at) != mark for spot in others):
            return {"when": {at: mark}}
    ours = {pair for spot in wanted for pair in spot.marks.items()}
    unless: dict[str, list[Json]] = {}
    for spot in others:
        for at, mark in [pair for pair in spot.marks.items() if pair not in ours][-1:]:
            unless[at] = list(dict.fromkeys([*unless.get(at, []), mark]))
    return {"unless": {at: marks if len(marks) > 1 else marks[0] for at, marks in unless.items()}} if unless else {}


def _is_mark(key: str, value: Json) -> bool:
    return isinstance(value, bool) or (means(key, "kind") and is_identifier(value) and not is_made_up(value))
