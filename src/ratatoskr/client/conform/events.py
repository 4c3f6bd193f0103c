"""Apply a profile's `[events]` rules to what a server sent. Inference suggests what a rule should have been."""

from collections import Counter
from collections.abc import Collection, Iterator
from typing import Any

from msgspec.structs import replace

from ratatoskr.analysis.inference.events import infer_events
from ratatoskr.analysis.inference.evidence import SentEvents
from ratatoskr.client.conform.results import Judgement
from ratatoskr.core import jsontext, units
from ratatoskr.core.jsontext import Json, JsonObject
from ratatoskr.core.pointer import candidates_in
from ratatoskr.core.safetext import safe_line
from ratatoskr.dialects.profiles.table_reader import RuleIndex, event_name, finds, is_among
from ratatoskr.dialects.profiles.table_rules import (
    DONE_MARKER,
    UNNAMED,
    EventRule,
    PhaseRule,
    Selected,
    Selection,
    Table,
    UsageRule,
)

_SHOWN = (
    "text",
    "thinking",
    "tool_start",
    "tool_arguments",
    "tool_result",
    "phase",
    "done",
    "cancelled",
    "error",
    "usage",
)
# Inference is trusted over a rule that names the same event only where it has more than a name to go by.
_PLAIN_TO_SEE = ("text", "tool_start", "tool_result", "usage")
_FIELDS_OF_NOTE = ("id", "arguments", "input_tokens", "output_tokens")
_QUOTED = 100
_MOST_UNKNOWN = 10


def event_rows(
    table: Table, replies: list[SentEvents], endings: Collection[int] = (), cancels: Collection[int] = ()
) -> Iterator[Judgement]:
    """Yield a row for each kind of rule, and for the events that have none. The arguments are as for `infer_events`."""
    settings, *rules = infer_events(replies, endings, cancels)
    guesses = {guess.key.removeprefix("events."): guess.fields for guess in reversed(rules)}
    sent = [event for reply in replies for event in reply]
    are_nameless = all(event_name(table, *event) == UNNAMED for event in sent)
    if are_nameless and (name_at := settings.fields.get("name_at")) and not RuleIndex(table).plan(UNNAMED).selections:
        seen = f"no event has an `event:` line, and {name_at} names them: {quote(sent[0][1])}"
        yield Judgement("event names", "mismatch", seen, changes={"events.name_at": name_at})
        table = replace(table, name_at=name_at)
    judge = _RuleJudge(table, sent)
    rows = {key: row for key in _SHOWN if (row := judge.row(key, guesses.get(key)))}
    has_no_end = "done" not in guesses and rows.keys().isdisjoint({"done", "error"})
    if table.done and 0 in endings and has_no_end:
        seen = "no event ends the reply: the server just closes it"
        rows["done"] = Judgement("event done", "mismatch", seen, changes={"events.done": None})
    yield from rows.values()
    explained = {guesses[key]["event"] for key, row in rows.items() if row.changes and key in guesses}
    if unknown := {name: value for name, value in judge.events if judge.is_unknown(name) and name not in explained}:
        yield _unknown_events_row(table, unknown, settings.fields.get("panes", {}))
    if never := [key for key in _SHOWN if table.of(key) and key not in rows]:
        yield Judgement("events", "unproved", f"no event matched {', '.join(never)}; another --say may bring them")


def _unknown_events_row(table: Table, unknown: JsonObject, guessed_panes: dict[str, list[str]]) -> Judgement:
    """Suggest a pane for each event with no rule, or else that it be ignored. `unknown` has an example of each."""
    details = [f"{name}: {quote(value)}" for name, value in unknown.items()]
    row = Judgement("other events", "mismatch", "the profile has no rule for these", details[:_MOST_UNKNOWN])
    panes = {pane: names for pane, names in guessed_panes.items() if unknown.keys() >= {*names}}
    if ignored := [name for name in unknown if not any(name in names for names in panes.values())]:
        row.changes["events.ignore"] = [*table.ignore, *ignored]
    if panes:
        row.changes["events.panes"] = table.panes | panes
    return row


class _RuleJudge:
    def __init__(self, table: Table, sent: SentEvents) -> None:
        self._table, self._book = table, RuleIndex(table)
        self.events = [(_name_of(table, line, value), value) for line, value in sent]

    def is_unknown(self, name: str) -> bool:
        plan = self._book.plan(name)
        return not (plan.selections or plan.panes or plan.is_ignored or name == DONE_MARKER)

    def row(self, key: str, guess: JsonObject | None) -> Judgement | None:
        """Judge the rules of one kind against `guess`, the inferred rule. Return None if no event bears on them."""
        if missed := next((event for event in self.events if self._misses(key, *event)), None):
            return self._missed_row(key, missed, guess)
        hits = [
            (name, selection.rule, item)
            for name, value in self.events
            for selection, item in self._hits(name, value)
            if selection.key == key
        ]
        if hits:
            return self._matched_row(key, hits, guess)
        if guess:
            example = next((event for event in self.events if event[0] == guess["event"]), None)
            if example and self._trusts_guess(key, example[0]):
                return self._mismatch(key, example, guess)
        return None

    def _missed_row(self, key: str, missed: tuple[str, Json], guess: JsonObject | None) -> Judgement:
        name, _ = missed
        rule = next(rule for rule in self._table.of(key) if is_among(name, rule.event))
        row = self._mismatch(key, missed, guess if guess and guess["event"] == name else {})
        row.details.append(f"events.{key}.{rule.needs} ({', '.join(rule.fields()[rule.needs])}) finds nothing in it")
        return row

    def _matched_row(self, key: str, hits: list[tuple[str, Any, Selected]], guess: JsonObject | None) -> Judgement:
        """The rule matched events. It is still a mismatch if it loses a field, or lists other phases."""
        name, rule, first = hits[0]
        changes = _phase_order(rule, [item for *_, item in hits]) if isinstance(rule, PhaseRule) else {}
        if guess and guess["event"] == name and len(self._table.of(key)) == 1:
            changes |= _lost_fields(rule, guess, hits)
        if changes:
            changes = {f"events.{key}.{field}": new for field, new in changes.items()}
            return Judgement(f"event {key}", "mismatch", f"saw {name}: {quote(first.at(''))}", changes=changes)
        counts = Counter(name for name, *_ in hits)
        seen = "; ".join(f"{name}, {units.counted(count, 'time')}" for name, count in counts.items())
        return Judgement(f"event {key}", "ok", seen)

    def _hits(self, name: str, value: Json) -> Iterator[tuple[Selection[Any], Selected]]:
        plan = self._book.plan(name)
        value = jsontext.display(value) if plan.is_plain_text and not isinstance(value, dict) else value
        for one in plan.selections:
            yield from ((one, item) for item in one(value) if _says_something(one.rule, item, len(plan.selections)))

    def _misses(self, key: str, name: str, value: Json) -> bool:
        """Whether a rule claims all events of this name, and no rule makes anything of this one."""
        selections = self._book.plan(name).selections
        claims = any(one.key == key and one.rule.needs for one in selections)
        is_claimed = claims and name != UNNAMED and not any(one.is_conditional for one in selections)
        return is_claimed and not any(self._hits(name, value))

    def _trusts_guess(self, key: str, name: str) -> bool:
        """Whether to believe inference that events of this name are of this kind, though no rule matched them."""
        is_ours = any(is_among(name, rule.event) for rule in self._table.of(key))
        is_open = not self._table.of(key) and not self._book.plan(name).is_ignored
        return self.is_unknown(name) or (key in _PLAIN_TO_SEE and (is_ours or is_open))

    def _mismatch(self, key: str, example: tuple[str, Json], guess: JsonObject) -> Judgement:
        """Make a row whose changes turn the rule into the guess. Each field of the rule that works is kept."""
        name, value = example
        row = Judgement(f"event {key}", "mismatch", f"saw {name}: {quote(value)}")
        rule = getattr(self._table, key)
        if isinstance(rule, list):
            row.changes = (
                {f"events.{key}": guess} if rule and guess else {f"events.{key}.{f}": v for f, v in guess.items()}
            )
            return row
        items = [item for sent, value in self.events if sent == name for item in Selection(key, rule)(value)]
        working = _working_fields(rule, name, items)
        changes = {field: new for field, new in guess.items() if field not in working and new != getattr(rule, field)}
        if isinstance(rule, PhaseRule) and guess:
            changes |= _phase_order(replace(rule, name=changes.get("name", rule.name)), items)
        row.changes = {f"events.{key}.{field}": new for field, new in changes.items()}
        return row


def _name_of(table: Table, line: str, value: Json) -> str:
    return DONE_MARKER if value == DONE_MARKER and line in ("", UNNAMED) else event_name(table, line, value)


def _says_something(rule: EventRule, item: Selected, rules_for_it: int) -> bool:
    if isinstance(rule, UsageRule):
        return item.pick([*candidates_in(rule.input_tokens), *candidates_in(rule.output_tokens)], int) is not None
    message = getattr(rule, "message", None)
    return finds(rule, item) and (message is None or bool(item.pick(message) or rule.when or rules_for_it == 1))


def _working_fields(rule: EventRule, name: str, items: list[Selected]) -> set[str]:
    """List the fields of a rule that do find something in the events of this name."""
    fields = rule.fields().items()
    working = {field for field, pointers in fields if any(item.pick(pointers) is not None for item in items)}
    if not any(finds(rule, item) for item in items):
        working.discard(rule.needs)
    if is_among(name, rule.event):
        working.add("event")
    return working


def _lost_fields(rule: EventRule, guess: JsonObject, hits: list[tuple[str, Any, Selected]]) -> JsonObject:
    """Return the fields of note that inference finds in the events, and the rule never does."""
    lost, pointers = {}, rule.fields()
    for field in _FIELDS_OF_NOTE:
        is_possible = field in guess and (field in pointers or field == "arguments")
        if is_possible and all(item.pick(pointers.get(field, [])) is None for *_, item in hits):
            lost[field] = guess[field]
    return lost


def _phase_order(rule: PhaseRule, items: list[Selected]) -> JsonObject:
    listed = [name for group in rule.order for name in candidates_in(group)]
    seen = [phase for item in items if (phase := item.text(rule.name))]
    if not listed or set(seen) <= set(listed):
        return {}
    # A few turns cannot show which orders are wrong, so the suggestion allows any.
    return {"order": [list(dict.fromkeys([*(listed if set(seen) & set(listed) else []), *seen]))]}


def quote(value: Json) -> str:
    return safe_line(jsontext.display(value), _QUOTED)
