"""Compare the events that a server sent with a profile's `[events]` table."""

import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import groupby
from typing import TypeAlias

from ratatoskr import jsontext, units
from ratatoskr.conform.results import Judgement
from ratatoskr.dialects.pointers import each, lookup, pick, pick_text
from ratatoskr.inference.likeness import field_meaning, means, nodes, words
from ratatoskr.jsontext import Json
from ratatoskr.profiles.table_reader import event_name
from ratatoskr.profiles.table_rules import DONE_MARKER, UNNAMED, EventRule, PhaseRule, Table, UsageRule
from ratatoskr.safetext import safe_line

Events: TypeAlias = list[tuple[str, Json]]  # each one's `event:` line and data

# The rules in the order in which their names are tried, and whether the event says nothing without each field.
_FIELDS: dict[str, dict[str, bool]] = {
    "cancelled": {"reason": False},
    "error": {"message": False},
    "tool_result": {"result": True, "id": False, "name": False},
    "tool_start": {"name": True, "id": False, "arguments": False},
    "thinking": {"text": True},
    "phase": {"name": True},
    "done": {"reason": False},
    "text": {"text": True},
}
_SHOWN = ("text", "thinking", "tool_start", "tool_result", "phase", "done", "cancelled", "error")
_KINDS: dict[str, type | tuple[type, ...]] = {"result": object, "arguments": object, "id": (str, int)}
_QUOTED = 100


def event_rows(table: Table, events: Events, endings: dict[str, tuple[str, Json]]) -> Iterator[Judgement]:
    """A row for each rule of the table, and for the events that it has no rule for.

    `endings` has the last event of the plain turn under "done", and of the cancelled one under "cancelled".
    """
    name_at = _name_pointer(table, events)
    if name_at:
        seen = f"no event has an `event:` line, and {name_at} names them: {quote(events[0][1])}"
        yield Judgement("event names", "mismatch", seen, changes={"events.name_at": name_at})

    def name_of(line: str, value: Json) -> str:
        if value == DONE_MARKER:
            return DONE_MARKER if line in ("", UNNAMED) else line
        return pick_text(value, name_at) if name_at else event_name(table, line, value)

    by_name: defaultdict[str, list[Json]] = defaultdict(list)
    for line, value in events:
        by_name[name_of(line, value)].append(value)
    rules = dict(reversed(table.rules()))
    known = {name for rule in rules.values() for name in each(rule.event)} | {*table.ignore}
    unknown = [name for name in by_name if name not in known]
    unseen = [key for key in _FIELDS if key not in rules or by_name.keys().isdisjoint(each(rules[key].event))]
    guesses = _guesses(unknown, unseen, by_name, {key: name_of(*event) for key, event in endings.items()})
    taken = {name_at, *each(table.name_at)}
    for key in _SHOWN:
        if key in guesses:
            yield _rule_row(key, rules.get(key), guesses[key], by_name[guesses[key]], taken)
        elif key not in unseen:
            name = next(name for name in each(rules[key].event) if name in by_name)
            yield _rule_row(key, rules[key], name, by_name[name], taken)
    yield from _usage_rows(next(iter(table.of("usage")), None), by_name)
    if strangers := [name for name in unknown if name not in guesses.values() and name != DONE_MARKER]:
        details = [f"{name}: {quote(by_name[name][0])}" for name in strangers[:10]]
        changes = {"events.ignore": [*table.ignore, *strangers]}
        yield Judgement("other events", "mismatch", "the profile has no rule for these", details, changes)
    if never := [each(rules[key].event)[0] for key in unseen if key in rules and key not in guesses]:
        yield Judgement("events", "unproved", f"never sent: {', '.join(never)}; another --say may bring them")


def _name_pointer(table: Table, events: Events) -> str | None:
    """If no event has a name that the table finds, the pointer of a field that looks like one."""
    values = [value for _, value in events if isinstance(value, dict)]
    if not values or any(event_name(table, line, value) != UNNAMED for line, value in events):
        return None
    if any(UNNAMED in each(rule.event) for rule in table.of("text")):
        return None
    for pointer, _ in nodes(values[0]):
        names = [lookup(value, pointer) for value in values]
        are_names = all(isinstance(name, str) and re.fullmatch(r"[\w.:-]{1,40}", name) for name in names)
        if are_names and len(set(names)) > 1 and "id" not in words(pointer):
            return pointer
    return None


def _guesses(
    unknown: list[str], unseen: list[str], by_name: dict[str, list[Json]], endings: dict[str, str]
) -> dict[str, str]:
    """Match `unseen` rules to `unknown` event names: by the words in a name first, and then by its data."""
    guesses: dict[str, str] = {}
    left = sorted(unknown, key=lambda name: -len(by_name[name]))

    def guess(key: str, names: list[str]) -> None:
        if key in unseen and key not in guesses and (names := [name for name in names if name in left]):
            guesses[key] = names[0]
            left.remove(names[0])

    guess("done", [name for name in left if name == endings.get("done") and not means(name, "error")])
    guess("tool_result", [name for name in left if means(name, "tool_start") and means(name, "done")])
    for key in _FIELDS:
        guess(key, [name for name in left if means(name, key) and key != "done"])
    guess("cancelled", [name for name in left if name == endings.get("cancelled") and len(by_name[name]) == 1])
    guess("tool_start", [name for name in left if all(field_meaning(f, by_name[name]) for f in ("name", "arguments"))])
    guess(
        "text", [name for name in left if len(set(map(repr, by_name[name]))) > 1 and _most_varied(by_name[name], set())]
    )
    return guesses


def _rule_row(key: str, rule: EventRule | None, name: str, values: list[Json], taken: set[str | None]) -> Judgement:
    changes: dict[str, Json] = {} if rule and name in each(rule.event) else {"event": name}
    details, taken = [], set(taken)
    for field, is_needed in _FIELDS[key].items():
        kind = _KINDS.get(field, str)
        wanted = each(getattr(rule, field)) if rule else []
        if any(pick(value, wanted, kind) is not None for value in values):
            continue
        pointer = field_meaning(field, [_without(value, taken) for value in values], kind)
        if is_needed and (pointer is None or field == "text"):
            pointer = _most_varied(values, taken)
        if pointer is not None:
            changes[field] = pointer
            taken.add(pointer)
        elif is_needed:
            details.append(f"events.{key}.{field} ({', '.join(wanted)}) finds nothing in it")
    if isinstance(rule, PhaseRule) and rule.order:
        changes |= _phase_order(rule, [pick_text(value, changes.get("name", rule.name)) for value in values])
    if not changes and not details:
        return Judgement(f"event {key}", "ok", f"{name}, {units.counted(len(values), 'time')}")
    dotted = {f"events.{key}.{field}": value for field, value in changes.items()}
    return Judgement(f"event {key}", "mismatch", f"saw {name}: {quote(values[0])}", details, dotted)


def _phase_order(rule: PhaseRule, phases: list[str]) -> dict[str, Json]:
    listed = [name for group in rule.order for name in each(group)]
    seen = [phase for phase, _ in groupby(phases) if phase]
    if set(seen) <= set(listed):
        return {}
    # A few turns cannot show which orders are wrong, so the suggestion allows any.
    return {"order": [list(dict.fromkeys([*(listed if set(seen) & set(listed) else []), *seen]))]}


def _usage_rows(rule: UsageRule | None, by_name: dict[str, list[Json]]) -> Iterator[Judgement]:
    if rule and any(
        pick(value, rule.output_tokens, int) is not None for name in each(rule.event) for value in by_name.get(name, ())
    ):
        yield Judgement("event usage", "ok", f"in {', '.join(each(rule.event))}")
        return
    for name, values in by_name.items():
        found = {field: field_meaning(field, values[-1:], int) for field in ("input_tokens", "output_tokens")}
        if all(found.values()):
            changes = {f"events.usage.{field}": value for field, value in {"event": name, **found}.items()}
            if rule and name in each(rule.event):
                del changes["events.usage.event"]
            yield Judgement("event usage", "mismatch", f"saw {name}: {quote(values[-1])}", changes=changes)
            return


def _most_varied(values: list[Json], taken: set[str | None]) -> str | None:
    """The string that differs most from event to event, which in a delta is its text."""
    texts: defaultdict[str, set[str]] = defaultdict(set)
    for value in values:
        for pointer, node in nodes(value):
            if isinstance(node, str) and pointer not in taken and words(pointer).isdisjoint({"id", "at", "time", "t"}):
                texts[pointer].add(node)
    return max(texts, key=lambda pointer: (means(pointer, "text"), len(texts[pointer])), default=None)


def _without(value: Json, pointers: set[str | None]) -> Json:
    return (
        {key: inner for key, inner in value.items() if f"/{key}" not in pointers} if isinstance(value, dict) else value
    )


def quote(value: Json) -> str:
    return safe_line(jsontext.display(value), _QUOTED)
