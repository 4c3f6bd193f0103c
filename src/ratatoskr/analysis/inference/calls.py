"""Find tool calls and their results. Each likely way to read them is tried, and the one that reads most is kept."""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterator

import msgspec

from ratatoskr.analysis.inference.evidence import (
    Guess,
    Occurrence,
    SeenEvent,
    by_place,
    conditions_to_tell_apart,
    grouped,
    is_identifier,
    looks_generated,
    means,
    words,
)
from ratatoskr.core import jsontext
from ratatoskr.core.jsontext import Json, JsonObject, as_object
from ratatoskr.core.pointer import child_pointer
from ratatoskr.core.safetext import safe_line
from ratatoskr.dialects import facts
from ratatoskr.dialects.profiles.table_reader import RuleIndex, TableReader
from ratatoskr.dialects.profiles.table_rules import PRESENT, Table

_MOST_TRIED = 5
_NAME_WORDS = {"name", "tool", "function", "fn", "call"}
_SUCCESS_FLAGS = {"ok", "succes", "succeeded"}


class SeenCall(msgspec.Struct):
    id: str = ""
    name: str = ""
    arguments: str = ""
    number: int = 0  # of the event that began it


def call_guesses(events: list[SeenEvent], occurrences: list[Occurrence]) -> list[Guess]:
    objects = [occurrence for occurrence in occurrences if isinstance(occurrence.value, dict)]
    answered = _answered(objects)
    starts = [start for place in by_place(objects) for start in _start_rules(place, answered)][:_MOST_TRIED]
    pieces = [rule for place in by_place(occurrences) if (rule := _arguments_rule(place))][:_MOST_TRIED]
    ways = [{"tool_start": start} for start in starts]
    ways += [way for start in starts for rule in pieces for way in _ways_to_join(start, rule)]
    tried = [(way, _read_calls(way, events)) for way in ways]
    if not tried:
        return []
    way, calls = max(tried, key=lambda pair: _rank(*pair))
    if not calls:
        return []
    seen = safe_line(f"{calls[0].name} {calls[0].arguments}", 60)
    caveat = (
        "" if all(_is_object(call.arguments) for call in calls) else "not every call has a JSON object of arguments"
    )
    guesses = [Guess(f"events.{key}", rule, seen, caveat) for key, rule in way.items()]
    return [*guesses, *_result_guesses(objects, calls, way["tool_start"])]


def _start_rules(place: list[Occurrence], answered: set[Occurrence]) -> Iterator[JsonObject]:
    """Make a rule for objects that name a tool, unless they only offer it or report its result."""
    named = [(occurrence, key) for occurrence in place if (key := _name_key(occurrence, answered))]
    if not named:
        return
    (first, key), calls = named[0], [occurrence for occurrence, _ in named]
    name = child_pointer(first.pointer, key)
    rule: JsonObject = {"event": first.event.name, "name": name} | _links(first)
    if found := next((_arguments_key(occurrence) for occurrence in calls if _arguments_key(occurrence)), None):
        rule["arguments"] = child_pointer(first.pointer, found)
        id_key = rule.get("id", "").rpartition("/")[2]
        versions = {(str(occurrence.value.get(id_key)), str(occurrence.value.get(found))) for occurrence in calls}
        if id_key in first.value and len(versions) > len(dict(versions)):
            rule["partial"] = True
    ours = set(calls)
    others = [occurrence for occurrence in place if occurrence not in ours]
    lookalikes = [occurrence for occurrence in others if occurrence.value.get(key)]
    if lookalikes:
        rule |= conditions_to_tell_apart(calls, lookalikes)
    elif others:
        rule["when"] = {name: PRESENT}
    yield rule


def _name_key(occurrence: Occurrence, answered: set[Occurrence]) -> str | None:
    """If this object looks like a call, return the key that holds the tool's name."""
    if _is_definition(occurrence.value) or _is_result(occurrence):
        return None
    labels: list[str] = [key for key, value in occurrence.value.items() if _is_label(key, value)]
    named = [key for key in labels if means(key, "name") and words(key) <= _NAME_WORDS]
    if means(occurrence.nearby_names, "tool") or any(means(key, "tool") for key in named):
        if named:
            return max(named, key=lambda key: means(key, "tool"))
        return labels[0] if len(labels) == 1 and _holds_arguments_directly(occurrence) else None
    # No name speaks of a tool. It is still a call if it has arguments and a later event answers it.
    if labels and occurrence in answered and _arguments_key(occurrence):
        return (named or labels)[0]
    return None


def _is_definition(fields: JsonObject) -> bool:
    return "description" in fields or "properties" in as_object(fields.get("parameters"))


def _is_result(occurrence: Occurrence) -> bool:
    has_result = any(means(key, "result") and value for key, value in occurrence.value.items())
    return (has_result or "result" in words(occurrence.nearby_names)) and not _arguments_key(occurrence)


def _is_label(key: str, value: Json) -> bool:
    """Whether this field could hold a tool's name."""
    if means(key, "id") or means(key, "kind"):
        return False
    return is_identifier(value) and not looks_generated(value)


def _holds_arguments_directly(occurrence: Occurrence) -> bool:
    """Whether this is a whole event whose inner object is the arguments, and not a call that wraps them."""
    inner = as_object(occurrence.value.get(_arguments_key(occurrence) or ""))
    return bool(inner) and not occurrence.pointer and not any(means(key, "arguments") for key in inner)


def _answered(objects: list[Occurrence]) -> set[Occurrence]:
    """Find the events with an id that one later event of another name repeats, and no other does."""
    whole_events = [occurrence for occurrence in objects if not occurrence.pointer]
    lasts = {reply[-1] for reply in grouped(whole_events, lambda occurrence: occurrence.event.reply)}
    holders = defaultdict[Hashable, list[Occurrence]](list)
    for occurrence in whole_events:
        for key, value in _scalars(occurrence).items():
            if _is_generated_id(value):
                holders[value].append(occurrence)
            # An id such as "c1" or 1 is unique only in its reply. On the last event, it is the id of the reply itself.
            if _is_id(key, value, occurrence) and means(key, "id") and occurrence not in lasts:
                holders[occurrence.event.reply, value].append(occurrence)
    pairs = [same for same in holders.values() if len(same) == 2]
    return {first for first, second in pairs if first.event.name != second.event.name}


def _is_generated_id(value: Json) -> bool:
    return looks_generated(value) and not re.match(r"\d{4}-\d\d-", value)


def _scalars(occurrence: Occurrence) -> JsonObject:
    return {key: value for key, value in occurrence.value.items() if type(value) in (str, int)}


def _arguments_key(occurrence: Occurrence) -> str | None:
    fields = occurrence.value
    named = (key for key in fields if means(key, "arguments") and isinstance(fields[key], dict | str | list))
    objects = [key for key in fields if isinstance(fields[key], dict)]
    return next(named, objects[0] if len(objects) == 1 and not occurrence.pointer else None)


def _links(holder: Occurrence) -> JsonObject:
    """Find the id and the index that tie a call's events together, in its object or in one around it."""
    links: JsonObject = {}
    occurrence: Occurrence | None = holder
    for _ in range(2):
        if occurrence is None or not isinstance(occurrence.value, dict):
            break
        fields = occurrence.value
        ids = [key for key, value in fields.items() if isinstance(value, str | int) and _is_id(key, value, occurrence)]
        if ids and "id" not in links and (occurrence is holder or occurrence.pointer):
            links["id"] = child_pointer(occurrence.pointer, max(ids, key=lambda key: (means(key, "tool"), -len(key))))
        for key in (key for key, value in fields.items() if "index" in words(key) and type(value) is int):
            links.setdefault("index", child_pointer(occurrence.pointer, key))
        occurrence = occurrence.parent
    return links


def _is_id(key: str, value: Json, occurrence: Occurrence) -> bool:
    """The id of a run or a reply is on other events too, and would make all calls one."""
    if words(key) & {"run", "reply", "turn", "message", "event", "parent", "user"} or means(key, "session"):
        return False
    is_named = means(key, "id") and not means(key, "choice")
    return is_named or (_is_generated_id(value) and not means(key, "name"))


def _arguments_rule(place: list[Occurrence]) -> JsonObject | None:
    """Make a rule for strings that add up to the start of a JSON object."""
    pieces = [occurrence for occurrence in place if isinstance(occurrence.value, str)]
    first = next((occurrence for occurrence in pieces if occurrence.value), None)
    if not first or not first.parent or not first.value.lstrip().startswith("{"):
        return None
    if not (means(first.nearby_names, "arguments") or means(first.nearby_names, "tool")) or means(first.key, "result"):
        return None
    return {"event": first.event.name, "text": first.pointer} | _links(pieces[0].parent or first.parent)


def _ways_to_join(start: JsonObject, pieces: JsonObject) -> Iterator[dict[str, JsonObject]]:
    """Give each way in which pieces of arguments may name their call: by index, by id, or not at all."""
    start = {key: value for key, value in start.items() if key not in ("arguments", "partial")}
    for link in ("index", "id", ""):
        if not link or (link in start and link in pieces):
            kept = {key: value for key, value in pieces.items() if key in ("event", "text", link)}
            yield {"tool_start": start, "tool_arguments": kept}


def _read_calls(way: dict[str, JsonObject], events: list[SeenEvent]) -> list[SeenCall]:
    book, calls = RuleIndex(msgspec.convert(way, Table)), defaultdict[tuple[int, str], SeenCall](SeenCall)
    for reply in grouped(events, lambda event: event.reply):
        reader = TableReader(book, None)
        read = [(event, fact) for event in reply for fact in reader.named_event(event.name, event.value)]
        for event, fact in [*read, *((reply[-1], fact) for fact in reader.ending(True))]:
            if isinstance(fact, facts.ToolStart):
                calls[event.reply, fact.key] = SeenCall(fact.id, fact.name, "", event.number)
            elif isinstance(fact, facts.ToolArguments):
                calls[event.reply, fact.key].arguments += fact.text
    return list(calls.values())


def _rank(way: dict[str, JsonObject], calls: list[SeenCall]) -> tuple[int, ...]:
    """Rank one way of reading calls. The most calls with whole arguments wins, and the simpler way breaks a tie."""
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


def _result_guesses(objects: list[Occurrence], calls: list[SeenCall], start: JsonObject) -> Iterator[Guess]:
    """Take the first object after a call that brings something new for its result. Those with a call's id go first."""
    later = [occurrence for occurrence in objects if occurrence.event.number > calls[0].number]
    known = {"id": {call.id for call in calls} - {""}, "name": {call.name for call in calls} - {""}}
    arguments = [jsontext.loads_or(text) for text in {call.arguments for call in calls}]
    for occurrence in sorted(later, key=lambda occurrence: "id" not in _keys_naming_a_call(occurrence, known)):
        links = _keys_naming_a_call(occurrence, known)
        if (links or _is_named_as_result(occurrence)) and (key := _result_key(occurrence, arguments, links)):
            rule = _result_rule(occurrence, links | {"result": key})
            if pointer := _required_pointer(occurrence, objects, links | {"result": key}, start["event"]):
                rule["when"] = {pointer: PRESENT}
            caveat = "" if means(key, "result") else "it is the largest new field of the event that follows a call"
            yield Guess("events.tool_result", rule, safe_line(jsontext.display(occurrence.value[key]), 60), caveat)
            return


def _keys_naming_a_call(occurrence: Occurrence, known: dict[str, set[str]]) -> dict[str, str]:
    """Map `id` and `name` to the keys of this object that hold a known call's id and name, where it has them."""
    return {field: key for field in known for key, value in _scalars(occurrence).items() if str(value) in known[field]}


def _is_named_as_result(occurrence: Occurrence) -> bool:
    says_result = not words(occurrence.event.name).isdisjoint({"result", "output", "end"})
    return says_result and not occurrence.pointer and means(occurrence.nearby_names, "tool")


def _result_rule(occurrence: Occurrence, keys: dict[str, str]) -> JsonObject:
    rule: JsonObject = {"event": occurrence.event.name}
    rule |= {field: child_pointer(occurrence.pointer, key) for field, key in keys.items()}
    for flag, value in occurrence.value.items():
        if words(flag) & _SUCCESS_FLAGS and isinstance(value, bool):
            rule["failed"] = {child_pointer(occurrence.pointer, flag): False}
        elif "error" in words(flag):
            rule["error"] = child_pointer(occurrence.pointer, flag)
    return rule


def _required_pointer(
    occurrence: Occurrence, objects: list[Occurrence], keys: dict[str, str], call_event: str
) -> str | None:
    """Find a field that tells a result from the other objects at its place, if the rule needs one."""
    place = [
        other for other in objects if (other.event.name, other.pointer) == (occurrence.event.name, occurrence.pointer)
    ]
    first_key = next(iter(keys.values()))
    if not all(other.value.get(first_key) for other in place):
        return child_pointer(occurrence.pointer, first_key)
    if occurrence.event.name == call_event and not occurrence.pointer:
        return child_pointer(occurrence.pointer, keys["result"])
    return None


def _result_key(occurrence: Occurrence, arguments: list[Json], links: dict[str, str]) -> str | None:
    new = {
        key: value
        for key, value in occurrence.value.items()
        if key not in links.values() and value not in arguments and _may_be_result(key, value)
    }
    named = [key for key in new if means(key, "result")]
    if not named and (
        occurrence.pointer or means(occurrence.nearby_names, "arguments") or "delta" in words(occurrence.nearby_names)
    ):
        return None
    candidates = named or [key for key in new if not isinstance(new[key], int | float)]
    return max(candidates, key=lambda key: len(jsontext.display(new[key])), default=None)


def _may_be_result(key: str, value: Json) -> bool:
    if value in (None, "") or isinstance(value, bool) or looks_generated(value):
        return False
    return "index" not in words(key) and not any(means(key, meaning) for meaning in ("tag", "arguments", "kind"))
