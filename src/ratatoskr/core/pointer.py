"""JSON Pointers (RFC 6901): make them, read a value at one, and change a value at one.

A step of `*` is our own addition, and each function that takes it says what it means there. A profile may give a list
of pointers where it could give one. Those are its candidates, and the first that finds something wins.
"""

from collections.abc import Iterable, Iterator
from typing import Literal, TypeAlias

from msgspec import Struct

from ratatoskr.core.errors import RatatoskrError
from ratatoskr.core.jsontext import Json, JsonObject

Candidates: TypeAlias = str | list[str]


def child_pointer(pointer: str, key: str | int) -> str:
    """The JSON Pointer of a key or index inside the value at `pointer`."""
    return f"{pointer}/{str(key).replace('~', '~0').replace('/', '~1')}"


def steps_of(pointer: str) -> list[str]:
    """The keys and indexes in a pointer, unescaped. The steps of `/a~1b/0` are `a/b` and `0`."""
    steps = pointer.split("/")[1:]
    return [step.replace("~1", "/").replace("~0", "~") for step in steps] if "~" in pointer else steps


def candidates_in(candidates: Candidates) -> list[str]:
    return [candidates] if isinstance(candidates, str) else candidates


def lookup(value: Json, pointer: str) -> Json:
    """What is at `pointer`, or None."""
    for step in steps_of(pointer):
        if isinstance(value, dict):
            value = value.get(step)
        elif isinstance(value, list) and step.isdecimal() and int(step) < len(value):
            value = value[int(step)]
        else:
            return None
    return value


def pick(value: Json, candidates: Candidates, kind: type | tuple[type, ...] = object) -> Json:
    """The first candidate that is present, not null and of this kind, or None. A `*` tries each item in turn."""
    for pointer in candidates_in(candidates):
        if (found := lookup(value, pointer)) is not None and isinstance(found, kind):
            return found
        holder, star, rest = f"{pointer}/".partition("/*/")
        items = lookup(value, holder) if star else None
        for item in items.values() if isinstance(items, dict) else items if isinstance(items, list) else ():
            if (found := pick(item, f"/{rest}"[:-1], kind)) is not None:
                return found
    return None


def pick_text(value: Json, candidates: Candidates) -> str:
    """A name or an id, which a server may also send as a number."""
    found = pick(value, candidates, (str, int))
    return "" if found is None else str(found)


def put(target: JsonObject, pointer: str, value: Json) -> None:
    """Set `pointer`, making the objects and lists on the way to it. A `*` is the first item of a list."""
    steps = ["0" if step == "*" else step for step in steps_of(pointer)]
    node: Json = target
    for depth, step in enumerate(steps, 1):
        is_last = depth == len(steps)
        fresh = value if is_last else [] if steps[depth].isdecimal() else {}
        key = int(step) if isinstance(node, list) and step.isdecimal() else step
        if isinstance(node, dict):
            node.setdefault(key, None)
        elif isinstance(key, int):
            node += [None] * (key + 1 - len(node))
        else:
            return
        if is_last or not isinstance(node[key], dict | list):
            node[key] = fresh
        node = node[key]


def leaves(value: Json, pointer: str = "") -> Iterator[tuple[str, Json]]:
    """Every value that is neither an object nor a list, with its pointer."""
    if not isinstance(value, dict | list):
        yield pointer, value
        return
    for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
        yield from leaves(inner, child_pointer(pointer, key))


def without_matches(value: Json, steps: list[str]) -> Json:
    """A copy without what `steps` lead to, or `value` itself if they lead nowhere.

    A `*` matches every key or index. A list keeps its length, with None in place of an item.
    """
    if not isinstance(value, dict | list):
        return value
    copy: Json = value
    step, rest = steps[0], steps[1:]
    for key in value if isinstance(value, dict) else range(len(value)):
        if step not in ("*", str(key)):
            continue
        inner = without_matches(value[key], rest) if rest else None
        if rest and inner is value[key]:
            continue
        if copy is value:
            copy = value.copy()
        if rest or isinstance(value, list):
            copy[key] = inner
        else:
            del copy[key]
    return copy


class JsonEdit(Struct, frozen=True):
    """One change. `set` may add the last key of its pointer. `insert` goes before an item, or with `-` at the end."""

    action: Literal["set", "insert", "drop"]
    pointer: str
    value: Json = None


def edited(value: Json, edits: Iterable[JsonEdit]) -> Json:
    """A copy with each edit made in turn. What is not changed is shared with the original."""
    for edit in edits:
        if not edit.pointer.startswith("/"):
            raise RatatoskrError(f"{edit.pointer!r} is not a JSON Pointer, such as /messages/0/content")
        value = _edited(value, edit, steps_of(edit.pointer), depth=0)
    return value


def _edited(holder: Json, edit: JsonEdit, steps: list[str], depth: int) -> Json:
    is_last = depth == len(steps) - 1
    key = _key_in(holder, steps[depth], may_be_new=is_last and edit.action != "drop")
    if key is None:
        reached = "/".join(edit.pointer.split("/")[: depth + 1]) or "it"
        raise RatatoskrError(f"{edit.pointer} is not in the request: {reached} has {_contents(holder)[:300]}")
    copy = holder.copy()
    if not is_last:
        copy[key] = _edited(holder[key], edit, steps, depth + 1)
    elif edit.action == "drop":
        del copy[key]
    elif isinstance(key, int) and (edit.action == "insert" or key == len(copy)):
        copy.insert(key, edit.value)
    else:
        copy[key] = edit.value
    return copy


def _key_in(holder: Json, step: str, *, may_be_new: bool) -> str | int | None:
    """The key or index that a step names, or None if `holder` has no such place."""
    if isinstance(holder, dict):
        return step if step in holder or may_be_new else None
    if not isinstance(holder, list):
        return None
    if step == "-":
        index = len(holder)
    elif step.isdecimal() and len(step) < 10:
        index = int(step)
    else:
        return None
    last = len(holder) if may_be_new else len(holder) - 1
    return index if index <= last else None


def _contents(holder: Json) -> str:
    if isinstance(holder, list):
        return f"items 0 to {len(holder) - 1}" if holder else "no items"
    if isinstance(holder, dict):
        return ", ".join(holder) or "no keys"
    return "no keys or items"
