"""Read a reply by the rules of a profile's table. Text, calls and counts that a server repeats are taken once."""

from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import Any

from msgspec import Struct

from ratatoskr.core import jsontext
from ratatoskr.core.jsontext import Json, JsonObject, as_count, as_object
from ratatoskr.core.pointer import Candidates, candidates_in, leaves, lookup, pick
from ratatoskr.core.safetext import safe_line
from ratatoskr.core.wire.items import Item
from ratatoskr.dialects import facts
from ratatoskr.dialects.elements import ParsedRequest
from ratatoskr.dialects.facts import (
    End,
    Error,
    Fact,
    Finding,
    Text,
    Thinking,
    ToolArguments,
    ToolEnd,
    ToolResult,
    ToolStart,
    Usage,
)
from ratatoskr.dialects.fields import error_message, token_count
from ratatoskr.dialects.profiles import table_rules as rules
from ratatoskr.dialects.profiles.table_rules import DONE_MARKER, UNNAMED, Selected, Selection, Table
from ratatoskr.dialects.reader import DONE, EventRun, LastRead, ReplyReader

_CLOSING = ("usage", "finish", "error", "cancelled", "done")


class _MessageText(Struct):
    """One message's text: the last whole that came, and the deltas since."""

    whole: str = ""
    deltas: list[str] = []
    wholes: set[int] = set()


class TextSoFar:
    """One kind of text in a turn, as messages that may have ids."""

    def __init__(self) -> None:
        self._by_id: dict[str, _MessageText] = {}
        self._latest, self._latest_id = _MessageText(), ""

    def add(self, message_id: str, delta: str) -> None:
        if message_id != self._latest_id:
            self._latest = self._by_id.setdefault(message_id, _MessageText()) if message_id else _MessageText()
            self._latest_id = message_id
        self._latest.deltas.append(delta)

    def extend(self, deltas: list[str]) -> None:
        self._latest.deltas += deltas

    def new_in(self, message_id: str, whole: str) -> str | None:
        """Return what `whole` adds, or None if it contradicts the deltas."""
        message = self._message(message_id)
        if not whole or (message_id and hash(whole) in message.wholes):
            return ""
        message.wholes.add(hash(whole))
        before, streamed = message.whole, "".join(message.deltas)
        message.whole, message.deltas = whole, []
        for known in (before + streamed, streamed):
            if whole.startswith(known):
                return whole[len(known) :]
        if streamed.startswith(whole):  # the first of several parts
            message.deltas = [streamed[len(whole) :]]
        return "" if whole.strip() in streamed else None

    def _message(self, message_id: str) -> _MessageText:
        if message_id:
            follows_its_deltas = not self._latest_id and self._latest.deltas
            self._latest = self._by_id.setdefault(message_id, self._latest if follows_its_deltas else _MessageText())
            self._latest_id = "" if follows_its_deltas else message_id
        return self._latest


class CallsSoFar:
    """A turn's tool calls. With `in_pieces`, arguments may follow a call's start."""

    def __init__(self, *, in_pieces: bool) -> None:
        self._in_pieces = in_pieces
        self._names: dict[str, str] = {}
        self._waiting: dict[str, None] = {}
        self._by_index: dict[str, str] = {}
        self._has_arguments: set[str] = set()
        self._drafts: dict[str, str] = {}
        self._results: set[tuple[str, int]] = set()
        self._last = ""

    def start(self, call_id: str, name: str, index: str, arguments: Json, *, is_partial: bool) -> Iterator[Fact]:
        key = call_id or f"call {len(self._names) + 1}"
        is_new = key not in self._names
        if is_new:
            self._last, self._waiting[key] = key, None
        if is_new or (name and not self._names[key]):
            self._names[key] = name
            yield ToolStart(key, call_id, name)
        if index:
            self._by_index[index] = key
        if arguments is not None and key not in self._has_arguments:
            if is_partial:
                self._drafts[key] = jsontext.display(arguments)
            else:
                yield self._arguments(key, jsontext.display(arguments))
        is_whole = not self._in_pieces or isinstance(arguments, dict | list)
        if is_whole and not is_partial:
            yield ToolEnd(key)

    def piece(self, call_id: str, index: str, text: str) -> Fact:
        return self._arguments(call_id or self._by_index.get(index) or self._last, text)

    def result(self, result: ToolResult) -> Iterator[Fact]:
        if result.key:
            identity = result.key, hash(jsontext.display(result.result))
            if identity in self._results and result.key not in self._waiting:
                return
            self._results.add(identity)
        yield from self.settle()
        result.key = result.key or next((key for key in self._waiting if result.name in ("", self._names[key])), "")
        self._waiting.pop(result.key, None)
        yield result

    def settle(self) -> Iterator[Fact]:
        """Take the latest version of each call's arguments for the last."""
        for key, text in list(self._drafts.items()):
            yield from (self._arguments(key, text), ToolEnd(key))

    def _arguments(self, key: str, text: str) -> Fact:
        if text:
            self._has_arguments.add(key)
            self._drafts.pop(key, None)
        return ToolArguments(key, text)


class UsageSoFar:
    """The sum over a turn's calls to the model, each of which may report its counts more than once."""

    def __init__(self) -> None:
        self._by_id: dict[str, Json] = {}
        self._total: Json = {}

    def add(self, call_id: str, usage: Usage) -> Usage:
        counts = {"input": usage.input_tokens, "output": usage.output_tokens, "raw": usage.raw}
        self._by_id[call_id], self._total = _raised(self._by_id.get(call_id), self._total, counts)
        return Usage(self._total.get("input"), self._total.get("output"), self._total.get("raw"))


def _raised(own: Json, total: Json, counts: Json) -> tuple[Json, Json]:
    """One call's highest counts and the total of all calls, now that the call has reported `counts`."""
    if not isinstance(counts, dict):
        before = as_count(own) or 0
        return max(before, counts), (as_count(total) or 0) + max(counts - before, 0)
    own, total = dict(as_object(own)), dict(as_object(total))
    for key, inner in counts.items():
        if type(inner) in (int, dict):
            own[key], total[key] = _raised(own.get(key), total.get(key), inner)
    return own, total


def event_name(table: Table, name: str, value: Json) -> str:
    """Return the name that the rules go by: the `event:` line, or else the one inside the JSON."""
    return name if name and name != UNNAMED else pick(value, table.name_at, str) or UNNAMED


def is_among(name: str, events: Candidates) -> bool:
    """A `*` in an event's name stands for any text."""
    return any(name == event or ("*" in event and fnmatchcase(name, event)) for event in candidates_in(events))


class EventPlan(Struct):
    """What a table says about the events of one name."""

    selections: list[Selection[Any]]
    panes: list[str]
    is_ignored: bool
    is_plain_text: bool  # its data may be the text itself
    has_loops: bool


class RuleIndex:
    """A table, with its rules looked up by event name."""

    def __init__(self, table: Table) -> None:
        self.table = table
        self.plan = lru_cache(256)(self._plan)
        self._selections = [Selection(key, rule) for key, rule in table.rules()]
        self.repeated = {key for key in ("text", "thinking") if any(rule.whole for rule in table.of(key))}

    def _plan(self, name: str) -> EventPlan:
        found = [selection for selection in self._selections if is_among(name, selection.rule.event)]
        return EventPlan(
            found,
            [pane for pane, events in self.table.panes.items() if is_among(name, events)],
            is_among(name, self.table.ignore),
            any(selection.rule.needs == "text" and "" in selection.rule.fields()["text"] for selection in found),
            any(selection.loops for selection in found),
        )


class TableReader(ReplyReader):
    def __init__(self, book: RuleIndex, request: ParsedRequest | None) -> None:
        super().__init__(request)
        self._book, self._table = book, book.table
        self._reported: set[tuple[str, str]] = set()
        self._phase: tuple[int, str] | None = None
        self._texts = {key: TextSoFar() for key in book.repeated}
        self._calls = CallsSoFar(in_pieces=bool(book.table.tool_arguments))
        self._usage = UsageSoFar()
        self._named: dict[str, str] = {}  # the model and the session, which every event may repeat

    def facts_in(self, item: Item) -> Iterable[Fact]:
        """In a home-made API an event's data may also be a list, plain text, a JSON string, or nothing."""
        name = item.name or UNNAMED
        plan = self._book.plan(name)
        if item.data.strip() == DONE:
            return self._done_marker(name)
        is_unread = name in self._table.ignore or (plan.is_ignored and not plan.selections)
        if name != UNNAMED and is_unread and not plan.panes:
            return ()
        if not item.data.lstrip().startswith(b"{"):
            return self._other_data(item, name, plan)
        if plan.is_plain_text and not isinstance(jsontext.loads_or(item.data), dict):
            return self.named_event(name, item.text)
        return super().facts_in(item)

    def _done_marker(self, name: str) -> list[Fact]:
        is_end = any(is_among(event, rule.event) for rule in self._table.of("done") for event in (DONE_MARKER, name))
        return [*self._calls.settle(), End()] if is_end else []

    def _other_data(self, item: Item, name: str, plan: EventPlan) -> Iterable[Fact]:
        """Read an event whose data is no JSON object."""
        value = jsontext.loads_or(item.data)
        if plan.is_plain_text:
            return self.named_event(name, value if isinstance(value, str) else item.text)
        if isinstance(value, list):
            return self.named_event(event_name(self._table, name, value), value)
        needs_no_data = (plan.selections or plan.panes) and all(
            selection.key in _CLOSING for selection in plan.selections
        )
        return self.named_event(name, item.text) if item.name and needs_no_data else super().facts_in(item)

    def event(self, name: str, value: JsonObject) -> Iterable[Fact]:
        return self.named_event(event_name(self._table, name, value), value)

    def document(self, value: JsonObject) -> Iterator[Fact]:
        if events := pick(value, self._table.folded_at, list):
            for event in events:
                yield from self.event("", as_object(event))
        elif self._book.plan(event_name(self._table, "", value)).selections:
            yield from self.event("", value)
        else:
            for rule in self._table.of("text"):
                yield from (
                    fact for selection in Selection("text", rule)(value) for fact in self._text("text", rule, selection)
                )

    def ending(self, clean: bool) -> Iterable[Fact]:
        if not clean:
            return []
        return [*self._calls.settle(), *([] if self._table.done else [End()])]

    def starts_run(self, last: LastRead) -> bool:
        """If only rules for deltas apply, and the text is not what picks them."""
        found = self._book.plan(event_name(self._table, last.item.name, last.value))
        are_deltas = all(
            selection.rule.needs == "text" and not getattr(selection.rule, "whole", 0) for selection in found.selections
        )
        if not last.is_one_delta or not are_deltas or found.has_loops:
            return False
        conditions = (
            pointer for selection in found.selections for pointer in selection.rule.when | selection.rule.unless
        )
        picking = [pointer.partition("/*")[0] for pointer in (*candidates_in(self._table.name_at), *conditions)]
        picked = [leaf for pointer in picking for _, leaf in leaves(lookup(last.value, pointer))]
        return not any(leaf is last.facts[0].text for leaf in picked)  # type: ignore[union-attr]

    def may_vary(self, pointer: str) -> bool:
        """If no pointer of the table starts with the same key."""
        return f"/{pointer.split('/')[1]}" not in (table := repr(self._table)) and "'/*" not in table

    def take_run(self, last: LastRead, run: EventRun) -> bool:
        if texts := self._texts.get(type(run.delta).__name__.lower()):
            texts.extend(run.texts)
        return True

    def named_event(self, name: str, value: Json) -> Iterator[Fact]:
        plan = self._book.plan(name)
        yield from map(facts.Aside, plan.panes)
        if name == "error" and not plan.selections:
            yield Error(error_message(value), value)
        elif not (plan.selections or plan.panes or plan.is_ignored):
            yield from self._once("unknown-event", name, f"the profile has no event named {safe_line(name, 40)}")
        selected = [(selection, item) for selection in plan.selections for item in selection(value)]
        if plan.has_loops:  # the items of a list are read in their own order
            selected.sort(key=lambda pair: (True, ()) if pair[0].key in _CLOSING else (False, pair[1].place))
        is_read = False
        for selection, item in selected:
            for fact in self._apply(selection.key, selection.rule, item, value):
                is_read = True
                yield fact
        if not is_read and name != UNNAMED:
            yield from self._check_shape(plan, selected, value)

    def _check_shape(
        self, plan: EventPlan, selected: list[tuple[Selection[Any], Selected]], value: Json
    ) -> Iterator[Fact]:
        """Report an event that gave no fact because it lacks the field that its rules need."""
        if any(selection.is_conditional for selection in plan.selections):
            return
        needy = [(selection, item) for selection, item in selected if selection.rule.needs]
        if needy and not any(finds(selection.rule, item) for selection, item in needy):
            yield from self._finds_nothing(needy[0][0].key, needy[0][0].rule, value)

    def _finds_nothing(self, key: str, rule: rules.EventRule, value: Json) -> Iterator[Fact]:
        wanted, seen = ", ".join(rule.fields()[rule.needs]), safe_line(jsontext.display(value), 60)
        return self._once("unexpected-shape", key, f"events.{key}.{rule.needs} ({wanted}) finds nothing in {seen}")

    def _once(self, code: facts.Code, subject: str, evidence: str) -> Iterator[Fact]:
        if (code, subject) not in self._reported:
            self._reported.add((code, subject))
            yield Finding(code, evidence)

    def _apply(self, key: str, rule: rules.EventRule, item: Selected, value: Json) -> Iterator[Fact]:
        match rule:
            case rules.TextEventRule():
                yield from self._text(key, rule, item)
            case rules.ToolArgumentsRule() if (text := item.pick(rule.text, str)) is not None:
                yield self._calls.piece(item.text(rule.id), item.text(rule.index), text)
            case rules.ToolStartRule() if item.text(rule.name) or item.text(rule.id):
                call = item.text(rule.id), item.text(rule.name), item.text(rule.index), item.pick(rule.arguments)
                yield from self._calls.start(*call, is_partial=rule.partial)
            case rules.ToolResultRule():
                yield from self._tool_result(rule, item, value)
            case rules.PhaseRule() if phase := item.text(rule.name):
                yield facts.Phase(phase)
                yield from self._check_order(rule, phase)
            case rules.NameRule() | rules.SessionRule() if name := item.text(rule.fields()[rule.needs]):
                yield from self._name(key, name)
            case rules.UsageRule():
                yield from self._counts(rule, item, value)
            case rules.ErrorRule():
                yield from self._error(rule, item, value)
            case rules.EndRule():
                yield from self._end(key, item.text(rule.reason))

    def _name(self, key: str, name: str) -> Iterator[Fact]:
        if self._named.get(key) != name:
            self._named[key] = name
            yield facts.Model(name) if key == "model" else facts.Handle("session", name)

    def _error(self, rule: rules.ErrorRule, item: Selected, value: Json) -> Iterator[Fact]:
        message = item.pick(rule.message)
        # Where events share a name, only the message tells an error from the rest.
        has_own_name = all(len(self._book.plan(name).selections) == 1 for name in candidates_in(rule.event))
        if message or rule.when or has_own_name:
            yield from (*self._calls.settle(), Error(error_message(message or value), value))

    def _end(self, key: str, reason: str) -> Iterator[Fact]:
        yield from self._calls.settle()
        if reason:
            yield facts.Finish(reason)
        if key != "finish":
            yield End(cancelled=key == "cancelled")

    def _text(self, key: str, rule: rules.TextEventRule, item: Selected) -> Iterator[Fact]:
        if (text := item.pick(rule.text, str)) is None:
            return
        if key == "prompt":
            yield from (facts.Into("", "user"), Text(text), facts.Into(""))
            return
        if rule.whole:
            whole, text = text, self._texts[key].new_in(item.text(rule.id), text)
            if text is None:
                yield Finding("snapshot-mismatch", f"the whole {key} differs from its deltas: {safe_line(whole, 60)}")
            if not text:
                return
        elif text and key in self._texts:
            self._texts[key].add(item.text(rule.id), text)
        yield Text(text) if key == "text" else Thinking(text)

    def _tool_result(self, rule: rules.ToolResultRule, item: Selected, value: Json) -> Iterator[Fact]:
        result, error = item.pick(rule.result), item.pick(rule.error)
        if result is None and not error:
            if candidates_in(rule.event) == [UNNAMED] or any("*" in pointer for pointer in candidates_in(rule.result)):
                return
            if not finds(rule, item):
                yield from self._finds_nothing("tool_result", rule, value)
            result = value  # a wrong guess at the field loses a label, not the data
        failed = bool(error or (rule.failed and item.meets_all(rule.failed)))
        found = facts.ToolResult(item.text(rule.id), error if result is None else result, failed, item.text(rule.name))
        yield from self._calls.result(found)

    def _counts(self, rule: rules.UsageRule, item: Selected, value: Json) -> Iterator[Fact]:
        counts = _tokens_at(item, rule.input_tokens), _tokens_at(item, rule.output_tokens)
        if counts == (None, None):
            return
        pointer = next(
            at
            for at in (*candidates_in(rule.output_tokens), *candidates_in(rule.input_tokens))
            if item.at(at) is not None
        )
        usage = facts.Usage(*counts, item.at(pointer.rpartition("/")[0]))
        if rule.id == []:
            yield facts.Usage(*counts, as_object(value).get("usage", value))
        else:
            yield self._usage.add(item.text(rule.id) or jsontext.dumps(value), usage)

    def _check_order(self, rule: rules.PhaseRule, phase: str) -> Iterator[Fact]:
        rank = next((rank for rank, group in enumerate(rule.order) if phase in candidates_in(group)), None)
        if rank is None:
            if rule.order:
                yield from self._once("unknown-event", phase, f"the profile has no phase named {safe_line(phase, 40)}")
            return
        if self._phase and rank < self._phase[0]:
            yield Finding("phase-out-of-order", f"{phase} comes after {self._phase[1]}")
        self._phase = rank, phase


def finds(rule: rules.Selector, item: Selected) -> bool:
    """Tell whether the field that the rule needs is there."""
    if isinstance(rule, rules.ToolResultRule):
        return any(map(item.has, candidates_in(rule.result))) or bool(item.pick(rule.error))
    kind = str if rule.needs == "text" else (str, int)
    return not rule.needs or item.pick(rule.fields()[rule.needs], kind) is not None


def _tokens_at(item: Selected, candidates: Candidates) -> int | None:
    counts = (token_count(item.at(pointer)) for pointer in candidates_in(candidates))
    return next((count for count in counts if count is not None), None)
