"""Infer a profile's `[events]` table from replies."""

import re
from collections import Counter
from collections.abc import Collection, Iterator

from ratatoskr.analysis.inference.calls import call_guesses
from ratatoskr.analysis.inference.evidence import (
    Guess,
    Occurrence,
    SeenEvent,
    SentEvents,
    by_place,
    field_meaning,
    grouped,
    is_identifier,
    is_prose,
    last_key,
    looks_generated,
    means,
    nodes,
    occurrences_in,
    words,
)
from ratatoskr.analysis.inference.texts import text_guesses
from ratatoskr.core.jsontext import Json, JsonObject, as_object
from ratatoskr.core.pointer import candidates_in, child_pointer, lookup, pick_text
from ratatoskr.dialects.channels import (
    AFFECT,
    PERSONA,
)
from ratatoskr.dialects.profiles.table_rules import DONE_MARKER, PRESENT, UNNAMED

_MOST_ENDINGS = 20
_MOST_DESCRIBED = 10


def infer_events(
    replies: list[SentEvents], endings: Collection[int], cancels: Collection[int] = (), echoes: Collection[str] = ()
) -> list[Guess]:
    """Guess the rules that read these replies. The first guess is the `[events]` table itself.

    `endings` holds the numbers of the replies that the server ended, and `cancels` those that a client cancelled.
    """
    name_at = name_pointer([event for reply in replies for event in reply])
    sent = [(reply, line, value) for reply, events in enumerate(replies) for line, value in events]
    events = [SeenEvent(reply, n, name_of(line, value, name_at), value) for n, (reply, line, value) in enumerate(sent)]
    occurrences = [occurrence for event in events if event.name != DONE_MARKER for occurrence in occurrences_in(event)]
    guesses = [*text_guesses(occurrences, echoes), *call_guesses(events, occurrences)]
    guesses += _errors(occurrences)
    guesses += _unnamed_errors(events, set(endings) - set(cancels), taken=_names_in(guesses))
    guesses += _endings(events, occurrences, endings=endings, cancels=cancels, taken=_names_in(guesses))
    guesses += [*_phases(occurrences, _names_in(guesses)), *_usage(occurrences)]
    for guess in guesses:
        _only_where_present(guess, occurrences, events)
    return [_events_table(events, _names_in(guesses), name_at), *guesses]


def _events_table(events: list[SeenEvent], explained: set[str], name_at: str | None) -> Guess:
    """Say where events have their names, and what to do with those that no rule explains."""
    names = dict.fromkeys(event.name for event in events)
    others = [name for name in names if name not in explained and name != DONE_MARKER]
    panes = {pane: found for pane in (AFFECT, PERSONA) if (found := _names_for_pane(pane, others))}
    in_panes = {name for found in panes.values() for name in found}
    guess = Guess("events", {})
    if name_at:
        guess.fields["name_at"] = name_at
    elif names.keys() <= {UNNAMED, DONE_MARKER}:
        guess.fields["name_at"] = []
    if ignore := [name for name in others if name not in in_panes]:
        guess.fields["ignore"] = ignore
        guess.caveat = "no meaning was found for the events under ignore"
        guess.advice = _advice_on_ignored(ignore, events)
    if panes:
        guess.fields["panes"] = panes
    return guess


def _advice_on_ignored(names: list[str], events: list[SeenEvent]) -> list[str]:
    """List the fields of each event, and show how to write a rule. Values are left out, as they may be private."""
    lines = []
    for name in names[:_MOST_DESCRIBED]:
        example = next(event.value for event in events if event.name == name)
        pointers = [child_pointer("", key) for key in as_object(example)]
        lines.append(f"{name} has {', '.join(pointers) or 'no fields'}")
    return [
        *lines,
        "To read one, take it out of ignore and add a rule just below that line, such as:",
        'tool_start = { event = "NAME", id = "/id", name = "/tool", arguments = "/args" }',
    ]


def _names_for_pane(pane: str, names: list[str]) -> list[str]:
    # The words for a persona, such as "agent", are too common in the names of events to go by.
    return [name for name in names if (means(name, pane) if pane == AFFECT else pane in words(name))]


def name_of(line: str, value: Json, name_at: str | None) -> str:
    if line and line != UNNAMED:
        return line
    if value == DONE_MARKER:
        return DONE_MARKER
    return (name_at and pick_text(value, name_at)) or UNNAMED


def name_pointer(events: SentEvents) -> str | None:
    """For events with no `event:` line, find the field that names them. Its value best predicts an event's keys."""
    values = [value for line, value in events if line in ("", UNNAMED) and isinstance(value, dict)]
    if not values:
        return None
    ranked = [(rank, pointer) for pointer, _ in nodes(values[0]) if (rank := _rank_as_name(pointer, values))]
    return max(ranked)[1] if ranked else None


def _rank_as_name(pointer: str, values: list[JsonObject]) -> tuple[bool, int, int] | None:
    """Return None if this field cannot name the events. A higher rank is likelier."""
    depth = pointer.count("/")
    if depth not in (1, 2) or means(pointer, "id"):
        return None
    names = [lookup(value, pointer) for value in values]
    if not all(is_identifier(name) and not looks_generated(name) for name in names):
        return None
    shapes = [frozenset(value) for value in values]
    kinds, pairs = len(set(names)), len(set(zip(names, shapes, strict=True)))
    predicts_keys = len(set(shapes)) > 1 and kinds > 1 and pairs <= kinds + 1
    is_named = not words(last_key(pointer)).isdisjoint({"type", "kind", "event"})
    if predicts_keys or (is_named and (kinds > 1 or depth == 1)):
        return is_named, -depth, -kinds
    return None


def _names_in(guesses: list[Guess]) -> set[str]:
    return {name for guess in guesses for name in candidates_in(guess.fields["event"])}


def _errors(occurrences: list[Occurrence]) -> Iterator[Guess]:
    """Make a rule for each event that is named as an error, or else has a field that is."""
    strings = [
        occurrence
        for occurrence in occurrences
        if occurrence.value and isinstance(occurrence.value, str) and not means(occurrence.nearby_names, "tool")
    ]
    failing = [
        occurrence
        for occurrence in strings
        if means(f"{occurrence.event.name} {occurrence.pointer}", "error") and occurrence.pointer.count("/") < 4
    ]
    for same in grouped(failing, lambda occurrence: occurrence.event.name):
        best = max(same, key=lambda occurrence: (is_prose(occurrence.value), means(occurrence.key, "message")))
        rule = {"event": best.event.name, "message": best.pointer}
        is_named = means(best.event.name, "error")
        yield Guess("events.error", rule if is_named else rule | {"when": {best.pointer: PRESENT}}, best.value[:60])


def _unnamed_errors(events: list[SeenEvent], endings: set[int], taken: set[str]) -> list[Guess]:
    """Take an ending for an error if it explains itself in a sentence, and other replies end with no explanation."""
    replies = grouped(events, lambda event: event.reply)
    earlier_names = {UNNAMED, *(event.name for reply in replies for event in reply[:-1])}
    lasts = [reply[-1] for reply in replies if reply[-1].reply in endings and reply[-1].name not in earlier_names]
    plain_names = {last.name for last in lasts if not _explanation_in(last)} - taken
    if not plain_names:
        return []
    guesses = []
    for last, *_ in grouped(lasts, lambda event: event.name):
        has_meaning = last.name in taken | plain_names or means(last.name, "done") or means(last.name, "cancelled")
        if not has_meaning and (pointer := _explanation_in(last)):
            rule = {"event": last.name, "message": pointer}
            caveat = "it ended a reply with an explanation. If that is no failure, make it a rule for done"
            guesses.append(Guess("events.error", rule, lookup(last.value, pointer)[:60], caveat))
    return guesses


def _explanation_in(event: SeenEvent) -> str | None:
    """Return the pointer of a sentence that is named as a message or a reason."""
    for pointer, value in nodes(event.value):
        is_named = means(last_key(pointer), "message") or means(last_key(pointer), "reason")
        if is_named and isinstance(value, str) and is_prose(value):
            return pointer
    return None


def unseen_endings(guesses: list[Guess]) -> Iterator[Guess]:
    """Guess the endings that no reply showed from those that did. RunDone suggests RunError and RunCancelled."""
    rules = {guess.key: guess.fields for guess in guesses}
    done = rules.get("events.done", {})
    last_word = re.search(r"[A-Z]?[a-z]+$|[A-Z]+$", "" if "when" in done else done.get("event", ""))
    if rules["events"].get("name_at") == [] and "events.error" not in rules:
        rule = {"event": UNNAMED, "message": "/error", "when": {"/error": PRESENT}}
        yield Guess("events.error", rule, caveat="no reply failed, so this is only where most servers say so")
    elif last_word:
        stem, word = last_word.string[: last_word.start()], last_word[0]
        spell = str.upper if word.isupper() else str.title if word.istitle() else str.lower
        for key, names in (("error", ("error", "failed")), ("cancelled", ("cancelled",))):
            if f"events.{key}" not in rules:
                events = list(dict.fromkeys([*(stem + spell(name) for name in names), key]))
                yield Guess(
                    f"events.{key}", {"event": events}, caveat="no reply ended like this, so the names are guesses"
                )


def _endings(
    events: list[SeenEvent],
    occurrences: list[Occurrence],
    *,
    endings: Collection[int],
    cancels: Collection[int],
    taken: set[str],
) -> Iterator[Guess]:
    """Guess the rules for `done` and `cancelled` from what only the last event of a reply has."""
    lasts = [reply[-1] for reply in grouped(events, lambda event: event.reply)]
    last_set = set(lasts)
    failed = {event.reply for event in events if means(event.name, "error") or as_object(event.value).get("error")}
    earlier_names = {UNNAMED, *(event.name for event in events if event not in last_set)}
    ended_well = [last for last in lasts if last.reply in endings and last.reply not in failed]
    rules: list[tuple[str, JsonObject]] = []
    for last in ended_well[:_MOST_ENDINGS]:
        is_free = last.name not in taken or means(last.name, "done")
        if is_free and last.name not in earlier_names:
            rules.append(_ending_by_name(last, was_cancelled=last.reply in cancels))
        elif last.reply not in cancels and (when := _last_mark(last, occurrences, last_set)):
            rules.append(("done", {"event": last.name, "when": when}))
    return _ending_guesses(rules)


def _ending_by_name(last: SeenEvent, *, was_cancelled: bool) -> tuple[str, JsonObject]:
    rule = {"event": last.name}
    if reason := field_meaning("reason", [last.value], str):
        rule["reason"] = reason
    return "cancelled" if was_cancelled or means(last.name, "cancelled") else "done", rule


def _ending_guesses(rules: list[tuple[str, JsonObject]]) -> Iterator[Guess]:
    done = [rule["event"] for key, rule in rules if key == "done"]
    for same in grouped(rules, lambda pair: (pair[0], pair[1]["event"])):
        key, rule = same[0]
        is_sure = len(same) > 1 or means(f"{rule['event']} {' '.join(rule.get('when', ''))}", key)
        if key == "done" or rule["event"] not in done:  # else the cancel came too late
            yield Guess(f"events.{key}", rule, "it came last", "" if is_sure else "it may have come last by chance")


def _last_mark(last: SeenEvent, occurrences: list[Occurrence], lasts: set[SeenEvent]) -> JsonObject | None:
    ours = [
        occurrence
        for occurrence in occurrences
        if occurrence.event is last and (occurrence.value is True or is_identifier(occurrence.value))
    ]
    ours = [occurrence for occurrence in ours if means(occurrence.key, "done") or means(str(occurrence.value), "done")]
    for occurrence in sorted(ours, key=lambda occurrence: occurrence.value is not True):
        before = [
            other.value for other in occurrences if other.pointer == occurrence.pointer and other.event not in lasts
        ]
        if means(occurrence.key, "done") and not any(before):
            return {occurrence.pointer: True if occurrence.value is True else PRESENT}
        if occurrence.value is not True and means(occurrence.value, "done") and occurrence.value not in before:
            return {occurrence.pointer: occurrence.value}
    return None


def _phases(occurrences: list[Occurrence], taken: set[str]) -> Iterator[Guess]:
    top_level = (
        occurrence
        for occurrence in occurrences
        if occurrence.event.name not in taken and occurrence.pointer.count("/") == 1
    )
    places = [place for place in by_place(top_level) if _may_name_phases(place)]
    if places:
        best = max(
            places, key=lambda place: (len({occurrence.value for occurrence in place}), means(place[0].key, "phase"))
        )
        names = ", ".join(dict.fromkeys(occurrence.value for occurrence in best))
        yield Guess("events.phase", {"event": best[0].event.name, "name": best[0].pointer}, names)


def _may_name_phases(place: list[Occurrence]) -> bool:
    first = place[0]
    if not means(first.event.name, "phase") or means(first.key, "id") or first.value == first.event.name:
        return False
    return all(is_identifier(occurrence.value) and not looks_generated(occurrence.value) for occurrence in place)


def _usage(occurrences: list[Occurrence]) -> Iterator[Guess]:
    """Make a rule for the last object that counts both input and output tokens."""
    counts = [
        occurrence
        for occurrence in occurrences
        if type(occurrence.value) is int and means(occurrence.nearby_names, "usage")
    ]
    for siblings in reversed(grouped(counts, lambda occurrence: occurrence.parent)):
        rule = {"event": siblings[0].event.name}
        left = [
            occurrence for occurrence in siblings if not words(occurrence.key) & {"duration", "cache", "cached", "time"}
        ]
        for field in ("input_tokens", "output_tokens"):
            if found := [occurrence for occurrence in left if means(occurrence.key, field)]:
                rule[field] = min(found, key=lambda occurrence: len(occurrence.key)).pointer
                left = [occurrence for occurrence in left if occurrence not in found]
        if len(rule) == 3:
            yield Guess("events.usage", rule)
            return


def _only_where_present(guess: Guess, occurrences: list[Occurrence], events: list[SeenEvent]) -> None:
    """A rule with no condition claims that every event of its name has its field. Add one if that is not so."""
    pointer, name = guess.fields.get("text") or guess.fields.get("name"), guess.fields["event"]
    if not pointer or "*" in pointer or name == UNNAMED or guess.fields.keys() & {"when", "unless"}:
        return
    having = sum(
        occurrence.pointer == pointer and occurrence.event.name == name and occurrence.value is not None
        for occurrence in occurrences
    )
    if having < Counter(event.name for event in events)[name]:
        guess.fields["when"] = {pointer: PRESENT}
