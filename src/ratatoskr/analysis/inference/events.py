"""Infer a profile's `[events]` table from replies."""

import re
from collections import Counter
from collections.abc import Collection, Iterator

from ratatoskr.analysis.inference.calls import call_guesses
from ratatoskr.analysis.inference.evidence import Guess, SeenEvent, SentEvents, Spot, by_place, grouped, spots_in
from ratatoskr.analysis.inference.likeness import (
    field_meaning,
    is_identifier,
    is_made_up,
    is_prose,
    last_key,
    means,
    nodes,
    words,
)
from ratatoskr.analysis.inference.texts import text_guesses
from ratatoskr.core.jsontext import Json, JsonObject, as_object
from ratatoskr.core.pointer import candidates_in, lookup, pick_text
from ratatoskr.dialects.profiles.selecting import PRESENT
from ratatoskr.dialects.profiles.table_rules import DONE_MARKER, UNNAMED

_MOST_ENDINGS = 20


def infer_events(
    replies: list[SentEvents], endings: Collection[int], cancels: Collection[int] = (), echoes: Collection[str] = ()
) -> list[Guess]:
    """The first guess is `[events]` itself. `endings` numbers the replies that the server itself ended, and `cancels`
    those that a client cancelled.
    """
    name_at = name_pointer([event for reply in replies for event in reply])
    sent = [(reply, line, value) for reply, events in enumerate(replies) for line, value in events]
    events = [SeenEvent(reply, n, name_of(line, value, name_at), value) for n, (reply, line, value) in enumerate(sent)]
    spots = [spot for event in events if event.name != DONE_MARKER for spot in spots_in(event)]
    guesses = [*text_guesses(spots, echoes), *call_guesses(events, spots)]
    guesses += _errors(spots)
    guesses += _endings(events, spots, endings, cancels, _names_in(guesses))
    guesses += [*_phases(spots, _names_in(guesses)), *_usage(spots)]
    for guess in guesses:
        _only_where_present(guess, spots, events)
    others = [name for name in dict.fromkeys(event.name for event in events) if name not in _names_in(guesses)]
    panes = {
        pane: names
        for pane in ("affect", "persona")
        if (names := [n for n in others if pane in words(n) or (pane == "affect" and means(n, pane))])
    }
    ignore = [name for name in others if name != DONE_MARKER and not any(name in names for names in panes.values())]
    is_unnamed = all(event.name in (UNNAMED, DONE_MARKER) for event in events)
    table = {"name_at": name_at or ([] if is_unnamed else None), "ignore": ignore or None, "panes": panes or None}
    doubt = "no meaning was found for the events under ignore" if ignore else ""
    return [Guess("events", {key: value for key, value in table.items() if value is not None}, doubt=doubt), *guesses]


def name_of(line: str, value: Json, name_at: str | None) -> str:
    if line and line != UNNAMED:
        return line
    return DONE_MARKER if value == DONE_MARKER else (name_at and pick_text(value, name_at)) or UNNAMED


def name_pointer(events: SentEvents) -> str | None:
    """For events with no `event:` line, the field that names them: the one whose value best tells their keys."""
    values = [value for line, value in events if line in ("", UNNAMED) and isinstance(value, dict)]
    shapes = [frozenset(value) for value in values]
    found = []
    for pointer in (pointer for pointer, _ in nodes(values[0] if values else {}) if 0 < pointer.count("/") < 3):
        names = [lookup(value, pointer) for value in values]
        if all(is_identifier(name) and not is_made_up(name) for name in names) and not means(pointer, "id"):
            is_named = not words(last_key(pointer)).isdisjoint({"type", "kind", "event"})
            kinds, pairs = len(set(names)), len(set(zip(names, shapes, strict=True)))
            tells_keys = len(set(shapes)) > 1 and kinds > 1 and pairs <= kinds + 1
            if tells_keys or (is_named and (kinds > 1 or pointer.count("/") == 1)):
                found.append((is_named, -pointer.count("/"), -kinds, pointer))
    return max(found)[-1] if found else None


def _names_in(guesses: list[Guess]) -> set[str]:
    return {name for guess in guesses for name in candidates_in(guess.fields["event"])}


def _errors(spots: list[Spot]) -> Iterator[Guess]:
    """An event that is named as an error, or else has a field that is."""
    strings = [spot for spot in spots if spot.value and isinstance(spot.value, str) and not means(spot.setting, "tool")]
    failing = [
        spot for spot in strings if means(f"{spot.event.name} {spot.pointer}", "error") and spot.pointer.count("/") < 4
    ]
    for same in grouped(failing, lambda spot: spot.event.name):
        best = max(same, key=lambda spot: (is_prose(spot.value), means(spot.key, "message")))
        rule = {"event": best.event.name, "message": best.pointer}
        is_named = means(best.event.name, "error")
        yield Guess("events.error", rule if is_named else rule | {"when": {best.pointer: PRESENT}}, best.value[:60])


def unseen_endings(guesses: list[Guess]) -> Iterator[Guess]:
    """For what no reply showed, rules after the pattern of what did: RunDone suggests RunError and RunCancelled."""
    rules = {guess.key: guess.fields for guess in guesses}
    done = rules.get("events.done", {})
    last_word = re.search(r"[A-Z]?[a-z]+$|[A-Z]+$", "" if "when" in done else done.get("event", ""))
    if rules["events"].get("name_at") == [] and "events.error" not in rules:
        rule = {"event": UNNAMED, "message": "/error", "when": {"/error": PRESENT}}
        yield Guess("events.error", rule, doubt="no reply failed, so this is only where most servers say so")
    elif last_word:
        stem, word = last_word.string[: last_word.start()], last_word[0]
        spell = str.upper if word.isupper() else str.title if word.istitle() else str.lower
        for key, names in (("error", ("error", "failed")), ("cancelled", ("cancelled",))):
            if f"events.{key}" not in rules:
                events = list(dict.fromkeys([*(stem + spell(name) for name in names), key]))
                yield Guess(
                    f"events.{key}", {"event": events}, doubt="no reply ended like this, so the names are guesses"
                )


def _endings(
    events: list[SeenEvent], spots: list[Spot], endings: Collection[int], cancels: Collection[int], taken: set[str]
) -> Iterator[Guess]:
    """What only the last event of a reply has: its name, or else a flag or a field."""
    replies = grouped(events, lambda event: event.reply)
    lasts = {reply[-1] for reply in replies}
    failed = {event.reply for event in events if means(event.name, "error") or as_object(event.value).get("error")}
    earlier = {event.name for event in events if event not in lasts}
    rules: list[tuple[str, JsonObject]] = []
    for last in [reply[-1] for reply in replies if reply[0].reply in endings and reply[0].reply not in failed][
        :_MOST_ENDINGS
    ]:
        if last.name not in earlier and last.name != UNNAMED and (last.name not in taken or means(last.name, "done")):
            is_cancel = means(last.name, "cancelled") or last.reply in cancels
            reason = field_meaning("reason", [last.value], str)
            rules.append(
                ("cancelled" if is_cancel else "done", {"event": last.name} | ({"reason": reason} if reason else {}))
            )
        elif last.reply not in cancels and (when := _last_mark(last, spots, lasts)):
            rules.append(("done", {"event": last.name, "when": when}))
    done = [rule["event"] for key, rule in rules if key == "done"]
    for same in grouped(rules, lambda pair: (pair[0], pair[1]["event"])):
        key, rule = same[0]
        is_sure = len(same) > 1 or means(f"{rule['event']} {' '.join(rule.get('when', ''))}", key)
        if key == "done" or rule["event"] not in done:  # else the cancel came too late
            yield Guess(f"events.{key}", rule, "it came last", "" if is_sure else "it may have come last by chance")


def _last_mark(last: SeenEvent, spots: list[Spot], lasts: set[SeenEvent]) -> JsonObject | None:
    ours = [spot for spot in spots if spot.event is last and (spot.value is True or is_identifier(spot.value))]
    ours = [spot for spot in ours if means(spot.key, "done") or means(str(spot.value), "done")]
    for spot in sorted(ours, key=lambda spot: spot.value is not True):
        before = [other.value for other in spots if other.pointer == spot.pointer and other.event not in lasts]
        if means(spot.key, "done") and not any(before):
            return {spot.pointer: True if spot.value is True else PRESENT}
        if spot.value is not True and means(spot.value, "done") and spot.value not in before:
            return {spot.pointer: spot.value}
    return None


def _phases(spots: list[Spot], taken: set[str]) -> Iterator[Guess]:
    labels = [
        place
        for place in by_place(spot for spot in spots if spot.event.name not in taken and spot.pointer.count("/") == 1)
        if all(is_identifier(spot.value) and not is_made_up(spot.value) for spot in place)
        if means(place[0].event.name, "phase")
        and place[0].value != place[0].event.name
        and not means(place[0].key, "id")
    ]
    if best := max(
        labels, key=lambda place: (len({spot.value for spot in place}), means(place[0].key, "phase")), default=None
    ):
        names = ", ".join(dict.fromkeys(spot.value for spot in best))
        yield Guess("events.phase", {"event": best[0].event.name, "name": best[0].pointer}, names)


def _usage(spots: list[Spot]) -> Iterator[Guess]:
    """The last object that has a count of each kind."""
    counts = [spot for spot in spots if type(spot.value) is int and means(spot.setting, "usage")]
    for siblings in reversed(grouped(counts, lambda spot: spot.parent)):
        rule = {"event": siblings[0].event.name}
        left = [spot for spot in siblings if not words(spot.key) & {"duration", "cache", "cached", "time"}]
        for field in ("input_tokens", "output_tokens"):
            if found := [spot for spot in left if means(spot.key, field)]:
                rule[field] = min(found, key=lambda spot: len(spot.key)).pointer
                left = [spot for spot in left if spot not in found]
        if len(rule) == 3:
            yield Guess("events.usage", rule)
            return


def _only_where_present(guess: Guess, spots: list[Spot], events: list[SeenEvent]) -> None:
    """A rule with no condition claims that every event of its name has its field. Add one if that is not so."""
    pointer, name = guess.fields.get("text") or guess.fields.get("name"), guess.fields["event"]
    if not pointer or "*" in pointer or name == UNNAMED or guess.fields.keys() & {"when", "unless"}:
        return
    having = sum(spot.pointer == pointer and spot.event.name == name and spot.value is not None for spot in spots)
    if having < Counter(event.name for event in events)[name]:
        guess.fields["when"] = {pointer: PRESENT}
