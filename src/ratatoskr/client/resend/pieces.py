"""The pieces that can be taken out of a request, from the coarsest to the finest. A piece is a list of pointers."""

from collections.abc import Callable, Iterator
from typing import TypeAlias

from ratatoskr.core.jsontext import Json, as_object
from ratatoskr.core.pointer import JsonEdit, child_pointer, edited, leaves, lookup
from ratatoskr.dialects.demands import demands_of
from ratatoskr.dialects.elements import Element, ParsedRequest

Piece: TypeAlias = list[str]

_ALWAYS_KEPT = ("model", "stream")


def exchanges(ask: ParsedRequest, body: Json) -> list[Piece]:
    """A person's message with all that follows it, so that roles still alternate. The last one stays."""
    return _grouped(ask, lambda before, roles: roles == {"user"})[:-1]


def messages(ask: ParsedRequest, body: Json) -> list[Piece]:
    """A reply stays with its results, and its own items with each other."""
    return _grouped(ask, lambda before, roles: "tool" not in roles and not (before == roles == {"assistant"}))


def parts(ask: ParsedRequest, body: Json) -> list[Piece]:
    """System text and the parts of messages. A call goes with its result."""
    pieces: dict[str, Piece] = {}
    for elements in ask.by_message():
        for each in elements:
            if each.kind != "tool":
                is_paired = each.kind in ("call", "result")
                pointer = _removable(each, ask) if len(elements) == 1 else each.pointer
                pieces.setdefault(f"{each.id or each.name}" if is_paired else pointer, []).append(pointer)
    return list(pieces.values())


def tools(ask: ParsedRequest, body: Json) -> list[Piece]:
    return [[each.pointer] for each in ask.elements if each.kind == "tool"]


def parameters(ask: ParsedRequest, body: Json) -> list[Piece]:
    """The output limit stays, or a request that no longer fails could run up a bill."""
    limit = demands_of(ask.parameters).limit
    kept = (*_ALWAYS_KEPT, limit.pointer.split("/")[1] if limit else "")
    return [[child_pointer("", name)] for name in ask.parameters if name in body and name not in kept]


def tool_fields(ask: ParsedRequest, body: Json) -> list[Piece]:
    """The descriptions and properties of the tools that are left."""
    return [[pointer] for (tool,) in tools(ask, body) for pointer in _fields(lookup(body, tool), tool)]


def texts(ask: ParsedRequest, body: Json) -> list[str]:
    """The pointers of the texts that can be cut."""
    found = (each for each in ask.elements if each.kind in ("text", "system", "result") and isinstance(each.value, str))
    return [at for each in found for at, text in leaves(lookup(body, each.pointer), each.pointer) if text == each.value]


def without(body: Json, pieces: list[Piece]) -> Json:
    """A list that loses its last item goes too, as servers refuse empty ones."""
    pointers = {pointer for piece in pieces for pointer in piece}
    for pointer in sorted(pointers, key=lambda each: [step.zfill(12) for step in each.split("/")], reverse=True):
        while lookup(body, pointer) is not None or pointer.rpartition("/")[2] in as_object(
            lookup(body, pointer.rpartition("/")[0])
        ):
            body, pointer = edited(body, [JsonEdit("drop", pointer)]), pointer.rpartition("/")[0]
            if not pointer or lookup(body, pointer) not in ([], {}) or pointer.endswith("/properties"):
                break
    return body


def _grouped(ask: ParsedRequest, starts_a_group: Callable[[set[str], set[str]], bool]) -> list[Piece]:
    groups: list[Piece] = []
    before: set[str] = set()
    for section in ask.sections:
        for index in range(len(section.values) if section.is_list else 0):
            roles: set[str] = {each.role for each in section.elements_of(index)}
            if roles != {"system"}:
                groups += [[]] * (not groups or starts_a_group(before, roles))
                groups[-1] = [*groups[-1], section.pointer_of(index)]
                before = roles
    return groups


def _removable(element: Element, ask: ParsedRequest) -> str:
    """The pointer of the message that an element fills."""
    section = next(each for each in ask.sections if f"{element.pointer}/".startswith(f"{each.pointer}/"))
    steps = element.pointer.removeprefix(section.pointer).split("/")
    return section.pointer + (f"/{steps[1]}" if section.is_list else "")


def _fields(value: Json, pointer: str) -> Iterator[str]:
    for key, inner in as_object(value).items():
        if key in ("description", "required") or pointer.endswith("/properties"):
            yield child_pointer(pointer, key)
        else:
            yield from _fields(inner, child_pointer(pointer, key))
