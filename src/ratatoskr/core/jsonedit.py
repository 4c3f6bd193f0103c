"""Change a JSON value at pointers."""

from collections.abc import Iterable
from typing import Literal

from msgspec import Struct

from ratatoskr.core.errors import RatatoskrError
from ratatoskr.core.jsontext import Json


class JsonEdit(Struct, frozen=True):
    """`set` may add the last key of its pointer. `insert` goes before an item of a list, or with `-` at its end."""

    action: Literal["set", "insert", "drop"]
    pointer: str
    value: Json = None


def edited(value: Json, edits: Iterable[JsonEdit]) -> Json:
    """A copy with each edit made in turn. What is not changed is shared."""
    for edit in edits:
        if not edit.pointer.startswith("/"):
            raise RatatoskrError(f"{edit.pointer!r} is not a JSON Pointer, such as /messages/0/content")
        value = _edited(value, edit.pointer.split("/")[1:], edit, "")
    return value


def _edited(holder: Json, steps: list[str], edit: JsonEdit, passed: str) -> Json:
    step, is_last = steps[0].replace("~1", "/").replace("~0", "~"), len(steps) == 1
    may_be_new = is_last and edit.action != "drop"
    key: str | int = step
    if isinstance(holder, list):
        key = len(holder) if step == "-" else int(step) if step.isdecimal() and len(step) < 10 else -1
        is_there, held = 0 <= key < len(holder) + may_be_new, f"items 0 to {len(holder) - 1}" if holder else "no items"
    elif isinstance(holder, dict):
        is_there, held = step in holder or may_be_new, ", ".join(holder) or "no keys"
    else:
        is_there, held = False, "no keys or items"
    if not is_there:
        raise RatatoskrError(f"{edit.pointer} is not in the request: {passed or 'it'} has {held[:300]}")
    copy = holder.copy()
    if not is_last:
        copy[key] = _edited(holder[key], steps[1:], edit, f"{passed}/{steps[0]}")
    elif edit.action == "drop":
        del copy[key]
    elif isinstance(copy, list) and isinstance(key, int):
        copy[key : key + (edit.action == "set")] = [edit.value]
    else:
        copy[key] = edit.value
    return copy
