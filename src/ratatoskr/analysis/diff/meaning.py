"""Compare two requests in different dialects, as on the two sides of a gateway: what was lost in translation."""

from collections.abc import Iterator
from difflib import SequenceMatcher
from itertools import zip_longest

from ratatoskr.core import jsontext
from ratatoskr.core.jsondiff import ABSENT, JsonChange, changes
from ratatoskr.core.jsontext import Json, JsonObject
from ratatoskr.dialects.demands import Demands, demands_of
from ratatoskr.dialects.elements import Element, ParsedRequest
from ratatoskr.dialects.vendors import sampling_settings
from ratatoskr.timeline.digests import hash_of
from ratatoskr.timeline.sameness import Sameness

_DEMANDS = ("stops", "choices", "json", "tool_choice")


def meaning_changes(a: ParsedRequest, b: ParsedRequest, sameness: Sameness) -> Iterator[JsonChange]:
    """Each change's `pointer` says where it is in words, with the pointer into A, or else into B."""
    for pointer, before, after in changes(_settings(a), _settings(b)):
        if not sameness.ignores(pointer):
            yield JsonChange(pointer[1:], before, after)
    left, right = _parts(a), _parts(b)
    keys, other_keys = ([hash_of(value) for _, value in side] for side in (left, right))
    for tag, start, stop, other_start, other_stop in SequenceMatcher(
        None, keys, other_keys, autojunk=False
    ).get_opcodes():
        olds, news = left[start:stop], right[other_start:other_stop]
        for kind in dict.fromkeys(value["is"] for _, value in [*olds, *news] if tag != "equal"):
            alike = ([each for each in side if each[1]["is"] == kind] for side in (olds, news))
            for old, new in zip_longest(*alike):
                if not sameness.ignores(where := (old or new)[0]):
                    yield from _part_changes(f"{kind} {where}", old and old[1], new and new[1], sameness)


def _part_changes(
    where: str, old: JsonObject | None, new: JsonObject | None, sameness: Sameness
) -> Iterator[JsonChange]:
    if old is None or new is None:
        yield JsonChange(where, old["value"] if old else ABSENT, new["value"] if new else ABSENT)
        return
    for change in changes(old, new):
        if not sameness.passes_over(change):
            yield JsonChange(f"{where} {change.pointer.removeprefix('/value').lstrip('/')}".rstrip(), *change[1:])


def _settings(ask: ParsedRequest) -> JsonObject:
    demands: Demands = demands_of(ask.parameters)
    found: JsonObject = {name: each.value for name in _DEMANDS if (each := getattr(demands, name))}
    found |= {"parallel calls": False} if demands.one_call else {}
    found |= {"cache markers": count} if (count := sum(each.ends_cache for each in ask.elements)) else {}
    tools = {each.name: {"description": each.description, "schema": each.schema} for each in ask.tools}
    return {**sampling_settings(ask.parameters), **found, "tools": tools}


def _parts(ask: ParsedRequest) -> list[tuple[str, JsonObject]]:
    """APIs differ in how they split text, so neighbouring texts are joined, and their spacing does not count."""
    parts: list[tuple[str, JsonObject]] = []
    for each in ask.elements:
        kind, value = each.role if each.kind == "text" else each.kind, _meant(each)
        if each.kind in ("text", "system", "thinking") and parts and parts[-1][1]["is"] == kind:
            parts[-1][1]["value"] = f"{parts[-1][1]['value']} {value}".strip()
        elif each.kind != "tool" and (value != "" or each.kind == "result"):
            parts.append((each.pointer, {"is": kind, "value": value, **({"failed": True} if each.failed else {})}))
    return parts


def _meant(element: Element) -> Json:
    value = element.value
    if element.kind == "call":
        return {
            "name": element.name,
            "arguments": jsontext.loads_or(value or "{}", value) if isinstance(value, str) else value or {},
        }
    if element.kind == "media":
        return element.name
    if element.kind == "result":
        value = jsontext.loads_or(value, value) if isinstance(value, str) else value
        while isinstance(value, dict) and len(value) == 1:  # an API that wants an object gets a wrapper
            (value,) = value.values()
    return " ".join(value.split()) if isinstance(value, str) else value
