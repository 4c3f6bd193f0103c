"""Compare two turns' event types, fields, field types and order, whatever their values."""

from collections.abc import Iterator

from ratatoskr.analysis.diff.turns import ComparedTurn, Difference
from ratatoskr.core.jsontext import Json, as_object, as_text
from ratatoskr.core.pointer import child_pointer
from ratatoskr.dialects.base import Dialect
from ratatoskr.dialects.normalise import TOOL_DATA
from ratatoskr.dialects.vendors import TYPED_MEMBERS

_TYPE_NAMES = {dict: "object", list: "array", str: "string", bool: "boolean", int: "number", float: "number"}
_TYPE_KEYS = ("type", "object", "kind", "method")


class _EventType:
    def __init__(self, position: int) -> None:
        self.first = self.last = position
        self.fields: dict[str, dict[str, int]] = {}  # for each pointer, where each JSON type was first seen

    def add(self, value: Json, position: int, pointer: str = "") -> None:
        self.fields.setdefault(pointer, {}).setdefault(_TYPE_NAMES.get(type(value), "null"), position)
        if isinstance(value, list):
            for inner in value:
                self.add(inner, position, f"{pointer}/*")
        elif isinstance(value, dict) and pointer.rpartition("/")[2] not in TOOL_DATA:
            for key, inner in value.items():
                self.add(inner, position, child_pointer(pointer, key))


def shape_differences(a: ComparedTurn, b: ComparedTurn) -> list[Difference]:
    """How two turns differ in event types, fields and order. How often a type comes does not count."""
    one, other = _shape(a), _shape(b)
    found: list[Difference] = []
    for name in {**one, **other}:
        if name in one and name in other:
            found += _fields(name, a, one[name], b, other[name])
        elif name in one:
            found.append(Difference("event type", name, "present", None, a.event(one[name].first), None))
        else:
            found.append(Difference("event type", name, None, "present", None, b.event(other[name].first)))
    return [*found, *_order(a, one, b, other)]


def _shape(side: ComparedTurn) -> dict[str, _EventType]:
    types: dict[str, _EventType] = {}
    for position, name, value in side.payloads():
        label = _type_of(side.turn.dialect_at(side.timeline.last), name, value)
        found = types.get(label) or types.setdefault(label, _EventType(position))
        found.last = position
        found.add(value, position)
        if name:
            found.fields.setdefault("`event:` line", {"present": position})
    return types


def _type_of(dialect: Dialect, name: str, value: Json) -> str:
    if value == "[DONE]":
        return "[DONE]"
    members = [as_object(value), *(as_object(as_object(value).get(key)) for key in TYPED_MEMBERS)]
    own, *inner = (next(filter(None, (as_text(member.get(key)) for key in _TYPE_KEYS)), "") for member in members)
    label = name or own or "message"
    details = list(filter(None, [own if own != label else "", *inner, dialect.event_stage(members[0])]))
    return f"{label} ({', '.join(details)})" if details else label


def _fields(name: str, a: ComparedTurn, one: _EventType, b: ComparedTurn, other: _EventType) -> Iterator[Difference]:
    differing: set[str] = set()
    for pointer in {**one.fields, **other.fields}:
        left, right = one.fields.get(pointer, {}), other.fields.get(pointer, {})
        parent = pointer.rpartition("/")[0]
        # An empty list does not say what its items would be.
        is_unknown = pointer.endswith("/*") and not (left and right)
        if left.keys() == right.keys():
            continue
        is_implied = parent in differing and not (left and right)
        differing.add(pointer)
        if not is_implied and not is_unknown:
            yield Difference(
                "field",
                f"{name} {pointer}".rstrip(),
                " or ".join(sorted(left)) or None,
                " or ".join(sorted(right)) or None,
                a.event(min((at for kind, at in left.items() if kind not in right), default=one.first)),
                b.event(min((at for kind, at in right.items() if kind not in left), default=other.first)),
            )


def _order(
    a: ComparedTurn, one: dict[str, _EventType], b: ComparedTurn, other: dict[str, _EventType]
) -> Iterator[Difference]:
    """The first two shared types that the runs begin, or else end, in opposite orders."""
    shared = [name for name in one if name in other]
    for end in ("first", "last"):
        left, right = (sorted((getattr(types[name], end), name) for name in shared) for types in (one, other))
        for (at_a, name_a), (at_b, name_b) in zip(left, right, strict=True):
            if name_a != name_b:
                orders = f"{name_a}, then {name_b}", f"{name_b}, then {name_a}"
                yield Difference("order", "", *orders, a.event(at_a), b.event(at_b))
                return
