"""JSON Pointers (RFC 6901), singly or as a list of candidates."""

from collections.abc import Iterator
from typing import TypeAlias

from ratatoskr.core.jsontext import Json, JsonObject, child_pointer

Candidates: TypeAlias = str | list[str]


def each(candidates: Candidates) -> list[str]:
    return [candidates] if isinstance(candidates, str) else candidates


def lookup(value: Json, pointer: str) -> Json:
    """What is at `pointer`, or None."""
    for step in _steps(pointer):
        if isinstance(value, dict):
            value = value.get(step)
        elif isinstance(value, list) and step.isdecimal() and int(step) < len(value):
            value = value[int(step)]
        else:
            return None
    return value


def pick(value: Json, candidates: Candidates, kind: type | tuple[type, ...] = object) -> Json:
    """The first candidate that is present, not null and of this kind, or None. A `*` tries each item in turn."""
    for pointer in each(candidates):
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
    steps = ["0" if step == "*" else step for step in _steps(pointer)]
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


def _steps(pointer: str) -> list[str]:
    steps = pointer.split("/")[1:]
    return [step.replace("~1", "/").replace("~0", "~") for step in steps] if "~" in pointer else steps
