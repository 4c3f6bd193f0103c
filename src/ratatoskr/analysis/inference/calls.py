"""Find tool calls and their results. Each likely way to read them is tried, and the one that reads most is kept."""

import re
from collections import defaultdict
from collections.abc import Iterator

import msgspec

from ratatoskr.analysis.inference.evidence import Guess, SeenEvent, Spot, by_place, grouped, telling_apart
from ratatoskr.analysis.inference.likeness import is_identifier, is_made_up, means, words
from ratatoskr.core import jsontext
from ratatoskr.core.jsontext import Json, JsonObject, as_object
from ratatoskr.core.pointer import child_pointer
from ratatoskr.core.safetext import safe_line
from ratatoskr.dialects import facts
from ratatoskr.dialects.profiles.selecting import PRESENT
from ratatoskr.dialects.profiles.table_reader import Rulebook, TableReader
from ratatoskr.dialects.profiles.table_rules import Table

_MOST_TRIED = 5
_NAME_WORDS = {"name", "tool", "function", "fn", "call"}
_SUCCESS_FLAGS = {"ok", "succes", "succeeded"}


class SeenCall(msgspec.Struct):
    id: str = ""
    name: str = ""
    arguments: str = ""
    number: int = 0  # of the event that began it


def call_guesses(events: list[SeenEvent], spots: list[Spot]) -> list[Guess]:
    objects = [spot for spot in spots if isinstance(spot.value, dict)]
    answered = _answered(objects)
    starts = [start for place in by_place(objects) for start in _starts_at(place, answered)][:_MOST_TRIED]
    pieces = [rule for place in by_place(spots) if (rule := _pieces_at(place))][:_MOST_TRIED]
    ways = [{"tool_start": start} for start in starts]
    ways += [way for start in starts for rule in pieces for way in _joined(start, rule)]
    tried = [(way, _read(way, events)) for way in ways]
    if not tried:
        return []
    way, calls = max(tried, key=lambda pair: _worth(*pair))
    if not calls:
        return []
    seen = safe_line(f"{calls[0].name} {calls[0].arguments}", 60)
    doubt = "" if all(_is_object(call.arguments) for call in calls) else "not every call has a JSON object of arguments"
    guesses = [Guess(f"events.{key}", rule, seen, doubt) for key, rule in way.items()]
    return [*guesses, *_results(objects, calls, way["tool_start"])]


def _starts_at(place: list[Spot], answered: set[Spot]) -> Iterator[JsonObject]:
    """A rule for objects that name a tool, unless they only offer it or report its result."""
    named = [(spot, key) for spot in place if (key := _name_key(spot, answered))]
    if not named:
        return
    (first, key), calls = named[0], [spot for spot, _ in named]
    name = child_pointer(first.pointer, key)
    rule: JsonObject = {"event": first.event.name, "name": name} | _links(first)
    if found := next((_arguments_key(spot) for spot in calls if _arguments_key(spot)), None):
        rule["arguments"] = child_pointer(first.pointer, found)
        id_key = rule.get("id", "").rpartition("/")[2]
        versions = {(str(spot.value.get(id_key)), str(spot.value.get(found))) for spot in calls}
        if id_key in first.value and len(versions) > len(dict(versions)):
            rule["partial"] = True
    ours = set(calls)
    others = [spot for spot in place if spot not in ours]
    rivals = [spot for spot in others if spot.value.get(key)]
    yield rule | (telling_apart(calls, rivals) if rivals else {"when": {name: PRESENT}} if others else {})


def _name_key(spot: Spot, answered: set[Spot]) -> str | None:
    fields: JsonObject = spot.value
    if "description" in fields or "properties" in as_object(fields.get("parameters")):
        return None
    has_result = "result" in words(spot.setting) or any(means(key, "result") and fields[key] for key in fields)
    if has_result and not _arguments_key(spot):
        return None
    labels = [key for key, value in fields.items() if is_identifier(value) and not means(key, "id")]
    labels = [key for key in labels if not means(key, "kind") and not is_made_up(fields[key])]
    named = [key for key in labels if means(key, "name") and words(key) <= _NAME_WORDS]
    if means(spot.setting, "tool") or any(means(key, "tool") for key in named):
        if named:
            return max(named, key=lambda key: means(key, "tool"))
        inner = as_object(fields.get(_arguments_key(spot) or ""))
        is_the_call = inner and not spot.pointer and not any(means(key, "arguments") for key in inner)
        return labels[0] if len(labels) == 1 and is_the_call else None
    if spot.pointer or not _arguments_key(spot) or not (labels and spot in answered):
        return None
    return (named or labels)[0]


def _answered(objects: list[Spot]) -> set[Spot]:
    """The events with an id that one later event of another name repeats, and no other does."""
    ids = [
        (value, spot) for spot in objects if not spot.pointer for value in spot.value.values() if _is_made_up_id(value)
    ]
    pairs = [same for same in grouped(ids, lambda pair: pair[0]) if len(same) == 2]
    return {first for (_, first), (_, second) in pairs if first.event.name != second.event.name}


def _is_made_up_id(value: Json) -> bool:
    return is_made_up(value) and not re.match(r"\d{4}-\d\d-", value)


def _scalars(spot: Spot) -> JsonObject:
    return {key: value for key, value in spot.value.items() if type(value) in (str, int)}


def _arguments_key(spot: Spot) -> str | None:
    fields = spot.value
    named = (key for key in fields if means(key, "arguments") and isinstance(fields[key], dict | str | list))
    objects = [key for key in fields if isinstance(fields[key], dict)]
    return next(named, objects[0] if len(objects) == 1 and not spot.pointer else None)


def _links(holder: Spot) -> JsonObject:
    """The id and the index that tie a call's events together, in its object or in one around it."""
    links: JsonObject = {}
    spot: Spot | None = holder
    for _ in range(2):
        if spot is None or not isinstance(spot.value, dict):
            break
        fields = spot.value
        ids = [key for key, value in fields.items() if isinstance(value, str | int) and _is_id(key, value, spot)]
        if ids and "id" not in links and (spot is holder or spot.pointer):
            links["id"] = child_pointer(spot.pointer, max(ids, key=lambda key: (means(key, "tool"), -len(key))))
        for key in (key for key, value in fields.items() if "index" in words(key) and type(value) is int):
            links.setdefault("index", child_pointer(spot.pointer, key))
        spot = spot.parent
    return links


def _is_id(key: str, value: Json, spot: Spot) -> bool:
    """The id of a run or a reply is on other events too, and would make all calls one."""
    if words(key) & {"run", "reply", "turn", "message", "event", "parent", "user"} or means(key, "session"):
        return False
    is_named = means(key, "id") and not means(key, "choice")
    return is_named or (_is_made_up_id(value) and not means(key, "name"))


def _pieces_at(place: list[Spot]) -> JsonObject | None:
    """A rule for strings that add up to the start of a JSON object."""
    pieces = [spot for spot in place if isinstance(spot.value, str)]
    first = next((spot for spot in pieces if spot.value), None)
    if not first or not first.parent or not first.value.lstrip().startswith("{"):
        return None
    if not (means(first.setting, "arguments") or means(first.setting, "tool")) or means(first.key, "result"):
        return None
    return {"event": first.event.name, "text": first.pointer} | _links(pieces[0].parent or first.parent)


def _joined(start: JsonObject, pieces: JsonObject) -> Iterator[dict[str, JsonObject]]:
    """The ways in which pieces may name their call."""
    start = {key: value for key, value in start.items() if key not in ("arguments", "partial")}
    for link in ("index", "id", ""):
        if not link or (link in start and link in pieces):
            kept = {key: value for key, value in pieces.items() if key in ("event", "text", link)}
            yield {"tool_start": start, "tool_arguments": kept}


def _read(way: dict[str, JsonObject], events: list[SeenEvent]) -> list[SeenCall]:
    book, calls = Rulebook(msgspec.convert(way, Table)), defaultdict[tuple[int, str], SeenCall](SeenCall)
    for reply in grouped(events, lambda event: event.reply):
        reader = TableReader(book, None)
        read = [(event, fact) for event in reply for fact in reader.named_event(event.name, event.value)]
        for event, fact in [*read, *((reply[-1], fact) for fact in reader.ending(True))]:
            if isinstance(fact, facts.ToolStart):
                calls[event.reply, fact.key] = SeenCall(fact.id, fact.name, "", event.number)
            elif isinstance(fact, facts.ToolArguments):
                calls[event.reply, fact.key].arguments += fact.text
    return list(calls.values())


def _worth(way: dict[str, JsonObject], calls: list[SeenCall]) -> tuple[int, ...]:
    good = {(call.name, call.arguments) for call in calls if call.name and _is_object(call.arguments)}
    broken = sum(not call.name or not _is_object(call.arguments or "{}") for call in calls)
    filled = sum(arguments != "{}" for _, arguments in good)
    return (
        filled,
        any(call.arguments not in ("", "{}") for call in calls),
        -broken,
        -min((call.number for call in calls), default=0),
        "partial" not in way["tool_start"],
        -len(way),
    )


def _is_object(text: str) -> bool:
    return isinstance(jsontext.loads_or(text), dict)


def _results(objects: list[Spot], calls: list[SeenCall], start: JsonObject) -> Iterator[Guess]:
    """The first later object that brings something new, and has a call's id if any does."""
    later, ids = [spot for spot in objects if spot.event.number > calls[0].number], {call.id for call in calls} - {""}
    known = {"id": ids, "name": {call.name for call in calls} - {""}}
    arguments = [jsontext.loads_or(text) for text in {call.arguments for call in calls}]
    for spot in sorted(later, key=lambda spot: not any(str(value) in ids for value in _scalars(spot).values())):
        fields = spot.value
        links = {field: key for field in known for key, value in _scalars(spot).items() if str(value) in known[field]}
        is_called_one = (
            means(spot.setting, "tool") and words(spot.event.name) & {"result", "output", "end"} and not spot.pointer
        )
        if not (links or is_called_one) or not (key := _result_key(spot, arguments, links)):
            continue
        pointers = links | {"result": key}
        rule = {"event": spot.event.name} | {field: child_pointer(spot.pointer, key) for field, key in pointers.items()}
        for flag, value in fields.items():
            if words(flag) & _SUCCESS_FLAGS and isinstance(value, bool):
                rule["failed"] = {child_pointer(spot.pointer, flag): False}  # type: ignore[assignment]
            elif "error" in words(flag):
                rule["error"] = child_pointer(spot.pointer, flag)
        place = [other for other in objects if (other.event.name, other.pointer) == (spot.event.name, spot.pointer)]
        link = next(iter(links.values()), key)
        when = (
            {"when": {child_pointer(spot.pointer, link): PRESENT}} if not all(o.value.get(link) for o in place) else {}
        )
        if spot.event.name == start["event"] and not when and not spot.pointer:
            when = {"when": {rule["result"]: PRESENT}}
        doubt = "" if means(key, "result") else "it is the largest new field of the event that follows a call"
        yield Guess("events.tool_result", rule | when, safe_line(jsontext.display(fields[key]), 60), doubt)
        return


def _result_key(spot: Spot, arguments: list[Json], links: dict[str, str]) -> str | None:
    new = {
        key: value
        for key, value in spot.value.items()
        if value not in (None, "") and value not in arguments and not isinstance(value, bool) and not is_made_up(value)
        if key not in links.values() and not any(means(key, meaning) for meaning in ("tag", "arguments", "kind"))
        if "index" not in words(key)
    }
    named = [key for key in new if means(key, "result")]
    if not named and (spot.pointer or means(spot.setting, "arguments") or "delta" in words(spot.setting)):
        return None
    sized = [key for key in named or new if named or not isinstance(new[key], int | float)]
    return max(sized, key=lambda key: len(jsontext.display(new[key])), default=None)
