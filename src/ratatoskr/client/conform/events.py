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
from ratatoskr.dialects.profiles.selecting import Selected, Selection
from ratatoskr.dialects.profiles.table_reader import Rulebook, event_name, finds, is_among
from ratatoskr.dialects.profiles.table_rules import DONE_MARKER, UNNAMED, EventRule, PhaseRule, Table, UsageRule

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


def event_rows(
    table: Table, replies: list[SentEvents], endings: Collection[int] = (), cancels: Collection[int] = ()
) -> Iterator[Judgement]:
    """A row for each kind of rule, and for the events that have none. The arguments are as for `infer_events`."""
    settings, *rules = infer_events(replies, endings, cancels)
    guesses = {guess.key.removeprefix("events."): guess.fields for guess in reversed(rules)}
    sent = [event for reply in replies for event in reply]
    are_nameless = all(event_name(table, *event) == UNNAMED for event in sent)
    if are_nameless and (name_at := settings.fields.get("name_at")) and not Rulebook(table).plan(UNNAMED).selections:
        seen = f"no event has an `event:` line, and {name_at} names them: {quote(sent[0][1])}"
        yield Judgement("event names", "mismatch", seen, changes={"events.name_at": name_at})
        table = replace(table, name_at=name_at)
    judge = _RuleJudge(table, sent)
    rows = {key: row for key in _SHOWN if (row := judge.row(key, guesses.get(key)))}
    if table.done and 0 in endings and "done" not in rows and "error" not in rows and "done" not in guesses:
        rows["done"] = Judgement(
            "event done",
            "mismatch",
            "no event ends the reply: the server just closes it",
            changes={"events.done": None},
        )
    yield from rows.values()
    explained = {guesses[key]["event"] for key, row in rows.items() if row.changes and key in guesses}
    if strangers := {name: value for name, value in judge.events if judge.is_unknown(name) and name not in explained}:
        details = [f"{name}: {quote(value)}" for name, value in strangers.items()][:10]
        panes = {
            pane: names for pane, names in settings.fields.get("panes", {}).items() if strangers.keys() >= {*names}
        }
        ignored = [name for name in strangers if not any(name in names for names in panes.values())]
        changes: JsonObject = {"events.ignore": [*table.ignore, *ignored]} if ignored else {}
        changes |= {"events.panes": table.panes | panes} if panes else {}
        yield Judgement("other events", "mismatch", "the profile has no rule for these", details, changes)
    if never := [key for key in _SHOWN if table.of(key) and key not in rows]:
        yield Judgement("events", "unproved", f"no event matched {', '.join(never)}; another --say may bring them")


class _RuleJudge:
    def __init__(self, table: Table, sent: SentEvents) -> None:
        self._table, self._book = table, Rulebook(table)
        self.events = [(_name_of(table, line, value), value) for line, value in sent]

    def is_unknown(self, name: str) -> bool:
        plan = self._book.plan(name)
        return not (plan.selections or plan.panes or plan.is_ignored or name == DONE_MARKER)

    def row(self, key: str, guess: JsonObject | None) -> Judgement | None:
        """None if nothing came for these rules."""
        hits = [
            (name, one.rule, item)
            for name, value in self.events
            for one, item in self._hits(name, value)
            if one.key == key
        ]
        if missed := next((event for event in self.events if self._misses(key, *event)), None):
            rule = next(rule for rule in self._table.of(key) if is_among(missed[0], rule.event))
            row = self._mismatch(key, missed, guess if guess and guess["event"] == missed[0] else {})
            row.details.append(
                f"events.{key}.{rule.needs} ({', '.join(rule.fields()[rule.needs])}) finds nothing in it"
            )
            return row
        example = next((event for event in self.events if guess and event[0] == guess["event"]), None)
        if not hits:
            return self._mismatch(key, example, guess) if guess and example and self._is_news(key, example[0]) else None
        name, rule, _ = hits[0]
        changes = _phase_order(rule, [item for *_, item in hits]) if isinstance(rule, PhaseRule) else {}
        if guess and guess["event"] == name and len(self._table.of(key)) == 1:
            lost = [field for field in _FIELDS_OF_NOTE if field in guess and not _ever_finds(rule, field, hits)]
            changes |= {field: guess[field] for field in lost if field in rule.fields() or field == "arguments"}
        if changes:
            seen = f"saw {name}: {quote(hits[0][2].at(''))}"
            return Judgement(
                f"event {key}", "mismatch", seen, changes={f"events.{key}.{at}": new for at, new in changes.items()}
            )
        counts = Counter(name for name, *_ in hits)
        return Judgement(
            f"event {key}", "ok", "; ".join(f"{name}, {units.counted(n, 'time')}" for name, n in counts.items())
        )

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

    def _is_news(self, key: str, name: str) -> bool:
        is_ours = any(is_among(name, rule.event) for rule in self._table.of(key))
        is_open = not self._table.of(key) and not self._book.plan(name).is_ignored
        return self.is_unknown(name) or (key in _PLAIN_TO_SEE and (is_ours or is_open))

    def _mismatch(self, key: str, example: tuple[str, Json], guess: JsonObject) -> Judgement:
        """With the changes that make the guess of the rule, keeping each of its fields that works."""
        name, value = example
        row = Judgement(f"event {key}", "mismatch", f"saw {name}: {quote(value)}")
        rule = getattr(self._table, key)
        if isinstance(rule, list):
            row.changes = (
                {f"events.{key}": guess} if rule and guess else {f"events.{key}.{f}": v for f, v in guess.items()}
            )
            return row
        items = [item for sent, value in self.events if sent == name for item in Selection(key, rule)(value)]
        working = {
            field for field, pointers in rule.fields().items() if any(item.pick(pointers) is not None for item in items)
        }
        working -= {rule.needs} if not any(finds(rule, item) for item in items) else set()
        working |= {"event"} if is_among(name, rule.event) else set()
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


def _ever_finds(rule: EventRule, field: str, hits: list[tuple[str, Any, Selected]]) -> bool:
    return any(item.pick(rule.fields().get(field, [])) is not None for *_, item in hits)


def _phase_order(rule: PhaseRule, items: list[Selected]) -> JsonObject:
    listed = [name for group in rule.order for name in candidates_in(group)]
    seen = [phase for item in items if (phase := item.text(rule.name))]
    if not listed or set(seen) <= set(listed):
        return {}
    # A few turns cannot show which orders are wrong, so the suggestion allows any.
    return {"order": [list(dict.fromkeys([*(listed if set(seen) & set(listed) else []), *seen]))]}


def quote(value: Json) -> str:
    return safe_line(jsontext.display(value), _QUOTED)
