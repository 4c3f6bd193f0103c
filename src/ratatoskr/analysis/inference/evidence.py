"""What inference goes by: the words that APIs tend to use, and every value in a server's events with its place."""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import lru_cache
from typing import TypeAlias, TypeVar

from msgspec import Struct

from ratatoskr.core.jsontext import Json, JsonObject
from ratatoskr.core.names import words_of
from ratatoskr.core.pointer import child_pointer
from ratatoskr.dialects.channels import (
    CHANNEL_WORDS,
)
from ratatoskr.dialects.profiles.table_rules import UNNAMED

_VOCABULARY = {
    # routes, and the values that fill them
    "choice": "persona model agent assistant character bot cast app",
    "session": "session conversation conv thread chat sid",
    "turn": "turn message completion run stream send reply say ask respond response generate chat",
    "prompt": "content message text input prompt query question utterance",
    "cancel": "cancel stop abort interrupt halt",
    "resume": "resume event stream replay reconnect feed",
    "history": "history transcript message log entrie turn",
    **CHANNEL_WORDS,
    # events
    "cancelled": "cancel cancelled canceled abort aborted stopped interrupted halted",
    "error": "error err failed failure fault exception",
    "tool": "tool call function fn action invoke invocation lookup",
    "thinking": "think thinking thought reasoning analysis",
    "phase": "phase stage status state step progress",
    "done": "done end ended finish finished complete completed final stop last",
    "text": "text delta token chunk content message msg piece fragment answer reply response word output",
    # text that is no part of the answer
    "aside": (
        "user human system instruction prompt query input argument arg citation annotation source search metadata "
        "logprob refusal code log debug warning suggestion notification finish"
    ),
    # fields
    "id": "id uuid slug key ref",
    "kind": "type kind event role channel speaker author sender subtype op",
    "label": "name title label display",
    "tag": (
        "id uuid ref name title type kind role model statu reason url uri signature encrypted description version "
        "at time"
    ),
    "name": "name tool function fn",
    "arguments": "argument arg input param parameter",
    "result": "result output content value response observation returned return",
    "message": "message detail error reason description explanation",
    "reason": "reason why cause outcome",
    "usage": "usage token count cost metric",
    "input_tokens": "input prompt in read",
    "output_tokens": "output completion out written candidate eval generated",
}
_DEEPEST_NODE = 4
_IDENTIFIER = re.compile(r"[A-Za-z_][\w.:/-]{0,63}")
_GENERATED = re.compile(r"(?=.*\d)[\w.:+/=-]{8,}")
SentEvents: TypeAlias = list[tuple[str, Json]]  # each one's `event:` line and data

_DEEPEST = 9
_MOST_ITEMS = 200
_T = TypeVar("_T")


@lru_cache(4096)
def words(name: str) -> frozenset[str]:
    """Split a name into singular, lower-case words: `toolCalls` and `/tool-calls` both give tool and call."""
    return frozenset(word.removesuffix("s") for word in words_of(name))


def means(name: str, meaning: str) -> bool:
    """Whether `name` has one of the words that APIs use for `meaning`."""
    return not words(name).isdisjoint(words(_VOCABULARY.get(meaning, meaning)))


def last_key(pointer: str) -> str:
    return pointer.rstrip("/*").rpartition("/")[2]


def is_identifier(value: Json) -> bool:
    return isinstance(value, str) and bool(_IDENTIFIER.fullmatch(value))


def looks_generated(value: Json) -> bool:
    """Whether it looks like an id or a time, and not like a word."""
    return isinstance(value, str) and value.isascii() and bool(_GENERATED.fullmatch(value))


def is_prose(text: str) -> bool:
    return (" " in text or not text.isascii()) and not text.startswith('{"')


def nodes(value: Json, pointer: str = "") -> Iterator[tuple[str, Json]]:
    """Yield everything in a JSON value with its pointer, objects and lists too. Only a list's first item is entered."""
    yield pointer, value
    if pointer.count("/") >= _DEEPEST_NODE:
        return
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from nodes(inner, child_pointer(pointer, key))
    elif isinstance(value, list) and value:
        yield from nodes(value[0], child_pointer(pointer, 0))


def field_meaning(meaning: str, values: Iterable[Json], kind: type | tuple[type, ...] = object) -> str | None:
    """Find the shallowest pointer whose last step has this meaning. An id is never taken for anything else."""
    pointers = [
        pointer
        for value in values
        for pointer, node in nodes(value)
        if node is not None and isinstance(node, kind) and means(last := pointer.rpartition("/")[2], meaning)
        if meaning == "id" or "id" not in words(last)
    ]
    return min(pointers, key=lambda pointer: pointer.count("/"), default=None)


class SeenEvent(Struct, eq=False):
    reply: int
    number: int  # among the events of all replies
    name: str
    value: Json


class Occurrence(Struct, eq=False):
    """A value in an event. Its pointer has a `*` for each list on the way."""

    event: SeenEvent
    pointer: str
    value: Json
    marks: JsonObject  # the flags and kinds in the objects around it, by pointer
    parent: "Occurrence | None"

    @property
    def key(self) -> str:
        return last_key(self.pointer)

    @property
    def nearby_names(self) -> str:
        """The event's name, the pointer and the marks, as one string to search for meaningful words."""
        marks = (last_key(at) if mark is True else mark for at, mark in self.marks.items())
        name = "" if self.event.name == UNNAMED else self.event.name
        return " ".join([name, self.pointer, *(mark for mark in marks if isinstance(mark, str))])


class Guess(Struct):
    """A table of a profile under its dotted key, with what speaks for it and what may be wrong."""

    key: str
    fields: JsonObject
    seen: str = ""
    caveat: str = ""
    advice: list[str] = []  # lines that help the user to correct it


def occurrences_in(event: SeenEvent) -> Iterator[Occurrence]:
    def walk(pointer: str, value: Json, marks: JsonObject, parent: Occurrence | None) -> Iterator[Occurrence]:
        if isinstance(value, dict):
            marks = marks | {child_pointer(pointer, key): one for key, one in value.items() if _is_mark(key, one)}
        yield (occurrence := Occurrence(event, pointer, value, marks, parent))
        if pointer.count("/") < _DEEPEST and isinstance(value, dict):
            for key, inner in value.items():
                yield from walk(child_pointer(pointer, key), inner, marks, occurrence)
        elif pointer.count("/") < _DEEPEST and isinstance(value, list):
            for inner in value[-_MOST_ITEMS:]:
                yield from walk(f"{pointer}/*", inner, marks, occurrence)

    return walk("", event.value, {}, None)


def by_place(occurrences: Iterable[Occurrence]) -> list[list[Occurrence]]:
    """Group the values that have the same pointer in events of the same name."""
    return grouped(occurrences, lambda occurrence: (occurrence.event.name, occurrence.pointer))


def grouped(items: Iterable[_T], key: Callable[[_T], Hashable]) -> list[list[_T]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())


def conditions_to_tell_apart(wanted: Sequence[Occurrence], others: Sequence[Occurrence]) -> JsonObject:
    """Make the `when` or `unless` that admits the wanted occurrences, and as few of the others as marks allow."""
    if not others:
        return {}
    for at, mark in reversed(wanted[0].marks.items()):
        if all(occurrence.marks.get(at) == mark for occurrence in wanted) and all(
            occurrence.marks.get(at) != mark for occurrence in others
        ):
            return {"when": {at: mark}}
    ours = {pair for occurrence in wanted for pair in occurrence.marks.items()}
    unless: dict[str, list[Json]] = {}
    for occurrence in others:
        for at, mark in [pair for pair in occurrence.marks.items() if pair not in ours][-1:]:
            unless[at] = list(dict.fromkeys([*unless.get(at, []), mark]))
    return {"unless": {at: marks if len(marks) > 1 else marks[0] for at, marks in unless.items()}} if unless else {}


def _is_mark(key: str, value: Json) -> bool:
    return isinstance(value, bool) or (means(key, "kind") and is_identifier(value) and not looks_generated(value))
