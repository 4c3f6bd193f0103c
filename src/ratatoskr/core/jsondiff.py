"""Where two JSON values differ."""

from collections.abc import Callable, Iterator, Sequence
from itertools import zip_longest
from typing import NamedTuple, TypeAlias

from ratatoskr.core.jsontext import Json
from ratatoskr.core.pointer import child_pointer

ABSENT: Json = object()  # stands for a key or an item that one side lacks

IgnoreRule: TypeAlias = Callable[[str, Json, Json], bool]


class JsonChange(NamedTuple):
    """A JSON Pointer, and what each value holds there. One of the two may be `ABSENT`."""

    pointer: str
    before: Json
    after: Json


def changes(before: Json, after: Json, *ignore: IgnoreRule, pointer: str = "") -> Iterator[JsonChange]:
    """Each innermost place where the values differ, lazily and in document order.

    Key order does not count, 1 equals 1.0, and `true` does not equal 1. Each rule in `ignore` is called with a pointer
    and both values there; if one returns true, that place and all below it is passed over.
    """
    if before is after or any(rule(pointer, before, after) for rule in ignore):
        return
    if isinstance(before, dict) and isinstance(after, dict):
        for key in before | after:
            pair = before.get(key, ABSENT), after.get(key, ABSENT)
            yield from changes(*pair, *ignore, pointer=child_pointer(pointer, key))
    elif isinstance(before, list) and isinstance(after, list):
        for index, pair in enumerate(zip_longest(before, after, fillvalue=ABSENT)):
            yield from changes(*pair, *ignore, pointer=f"{pointer}/{index}")
    elif before != after or isinstance(before, bool) != isinstance(after, bool):
        yield JsonChange(pointer, before, after)


def common_prefix_length(a: Sequence[object], b: Sequence[object]) -> int:
    """How many characters or items start both. Whole slices are compared, which is far quicker than one at a time."""
    agreed = 0
    trial = limit = min(len(a), len(b))
    while agreed < limit:
        if a[agreed:trial] == b[agreed:trial]:
            agreed = trial
        else:
            limit = trial - 1
        trial = (agreed + limit + 1) // 2
    return agreed


def around_difference(before: str | None, after: str | None, room: int = 160) -> tuple[str | None, str | None]:
    """The same stretch of two texts, from a little before the place where they part."""
    start = max(common_prefix_length(before, after) - room // 4, 0) if before and after and before != after else 0
    return before and excerpt(before, start, start + room), after and excerpt(after, start, start + room)


def excerpt(text: str, start: int, end: int | None = None) -> str:
    """A stretch of the text, with an ellipsis on each side where it was cut."""
    opening = "…" if start else ""
    closing = "…" if end is not None and len(text) > end else ""
    return f"{opening}{text[start:end]}{closing}"
