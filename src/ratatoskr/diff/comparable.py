"""What is left of a request or an event without the things that differ on every run."""

import re
from collections.abc import Iterator
from itertools import zip_longest

from ratatoskr import jsontext
from ratatoskr.dialects.pointers import child
from ratatoskr.jsontext import Json
from ratatoskr.timeline.pings import is_ping
from ratatoskr.timeline.timeline import Timeline
from ratatoskr.timeline.turn import Turn

MISSING: Json = object()
# What lies under these is the tool's own, where an `order_id` is data like any other.
TOOL_DATA = ("arguments", "args", "input", "parameters", "input_schema", "inputSchema")

_FLEETING_KEY = re.compile(
    r"(?!model)(?:\w+_)?(?:ids?|uuid|at|ts|timestamp|duration|ms|signature|fingerprint)"
    r"|(?!model)\w*[a-z](?:Ids?|ID|At|Time|Timestamp|Ms|Signature)"
    r"|created|time|timings|obfuscation|encrypted_content|sequence_number|progressToken"
)
_UUID = r"[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}|\b[0-9a-f]{24,}\b"
_FLEETING_TEXT = re.compile(
    rf"{_UUID}|\b(?:req|msg|resp|call|toolu|chatcmpl)[_-][A-Za-z0-9]{{8,}}|\d{{4}}-\d\d-\d\dT\d\d:\d\d:\d\d[\d.:+Z-]*"
)
_ID_IN_PATH = re.compile(r"(/(?:session|conversation|thread|run|response|task|turn|chat)s/)[^/:]+")


def steady(value: Json) -> Json:
    """`value` without its ids and timestamps."""
    if isinstance(value, list):
        return list(map(steady, value))
    if not isinstance(value, dict):
        return value
    kept = {key: inner for key, inner in value.items() if not _FLEETING_KEY.fullmatch(key)}
    return {
        key: inner if key in TOOL_DATA and isinstance(inner, dict) else steady(inner) for key, inner in kept.items()
    }


def steady_text(text: str) -> str:
    return _FLEETING_TEXT.sub("{id}", text)


def steady_path(path: str) -> str:
    return _ID_IN_PATH.sub(r"\1{id}", steady_text(path))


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
