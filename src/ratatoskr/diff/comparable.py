"""The events of a turn that are worth comparing, and where two JSON values differ."""

from collections.abc import Iterator
from itertools import zip_longest

from ratatoskr import jsontext
from ratatoskr.dialects.pings import is_ping
from ratatoskr.dialects.pointers import child
from ratatoskr.jsontext import Json
from ratatoskr.timeline.timeline import Timeline
from ratatoskr.timeline.turn import Turn

MISSING: Json = object()


def changes(a: Json, b: Json, pointer: str = "") -> Iterator[tuple[str, Json, Json]]:
    """Each JSON Pointer at which two values differ, with what each has there."""
    if isinstance(a, dict) and isinstance(b, dict):
        for key in {**a, **b}:
            yield from changes(a.get(key, MISSING), b.get(key, MISSING), child(pointer, key))
    elif isinstance(a, list) and isinstance(b, list):
        for index, pair in enumerate(zip_longest(a, b, fillvalue=MISSING)):
            yield from changes(*pair, f"{pointer}/{index}")
    elif a != b or isinstance(a, bool) != isinstance(b, bool):
        yield pointer, a, b


def payloads(timeline: Timeline, turn: Turn) -> Iterator[tuple[int, str, Json]]:
    """The position, name and data of each event, or of the one body. Pings and repeats depend on timing alone."""
    repeats = set(turn.repeats)
    for position in turn.events if turn.document is None else [turn.document]:
        item = None if position in repeats else timeline.entry(position).item
        if item and not is_ping(item):
            yield position, "" if item.name == "message" else item.name, jsontext.loads_or(item.data, item.text)
