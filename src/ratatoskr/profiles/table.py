"""A dialect that is taught by a profile's table instead of by code."""

import re
from collections.abc import Iterable, Iterator
from functools import partial

from ratatoskr import jsontext
from ratatoskr.dialects import facts
from ratatoskr.dialects.base import DONE, Dialect, History, LastRead, ReplyReader, error_message
from ratatoskr.dialects.elements import Ask, Element, section
from ratatoskr.dialects.facts import End, Error, Fact, Finding, Text, Thinking
from ratatoskr.dialects.pointers import each, leaves, lookup, pick, pick_text
from ratatoskr.dialects.replies import user_message
from ratatoskr.dialects.requests import role_of, stream_flag, text_element, user_text
from ratatoskr.jsontext import Json, JsonObject, as_object, as_text
from ratatoskr.profiles.table_rules import (
    DONE_MARKER,
    UNNAMED,
    EndRule,
    ErrorRule,
    EventRule,
    PhaseRule,
    Table,
    TextRule,
    ToolArgumentsRule,
    ToolResultRule,
    ToolStartRule,
    UsageRule,
)
from ratatoskr.profiles.table_speaker import TableSpeaker
from ratatoskr.safetext import safe_line
from ratatoskr.wire.items import Item


def table_dialect(name: str, table: Table, path: re.Pattern[str], body: Json) -> Dialect:
    """`path` matches the URL path of a turn's request, and `body` is the template of its body, or else its query."""
    rules: dict[str, list[tuple[str, EventRule]]] = {}
    for key, rule in table.rules().items():
        for event in each(rule.event):
            rules.setdefault(event, []).append((key, rule))
    return Dialect(
        name,
        partial(_detects, table),
        partial(TableReader, table, rules),
        partial(_read_request, path, body),
        lambda request: TableSpeaker(table),
        History(user_message),
        has_json_arguments=False,
    )


def event_name(table: Table, name: str, value: Json) -> str:
    """The name that the rules go by: the `event:` line, or else the one inside the JSON."""
    return name if name and name != UNNAMED else pick(value, table.name_at, str) or UNNAMED


class TableReader(ReplyReader):
    def __init__(self, table: Table, rules: dict[str, list[tuple[str, EventRule]]], ask: Ask | None) -> None:
        super().__init__(ask)
        self._table = table
        self._rules = rules
        self._plain_text = {  # the events whose data may be the text itself
            name
            for name, named in rules.items()
            if any(isinstance(rule, TextRule) and "" in each(rule.text) for _, rule in named)
        }
        self._reported: set[tuple[str, str]] = set()
        self._phase: tuple[int, str] | None = None
        self._calls = 0
        self._last_call = ""
        self._waiting: dict[str, str] = {}  # the name of each call that has no result, by its key

    def facts_in(self, item: Item) -> Iterable[Fact]:
        """In a home-made API an event's data may also be plain text, a JSON string, or nothing."""
        name = item.name or UNNAMED
        rules = self._rules.get(name, ())
        if item.data.strip() == DONE:
            return [End()] if DONE_MARKER in self._rules or any(key == "done" for key, _ in rules) else []
        if name != UNNAMED and name in self._table.ignore:
            return ()
        if name in self._plain_text:
            value = jsontext.loads_or(item.data)
            if not isinstance(value, dict):
                return self._facts(name, value if isinstance(value, str) else item.text)
        is_bare_ending = item.name and rules and not item.data.lstrip().startswith(b"{")
        if is_bare_ending and all(isinstance(rule, EndRule | ErrorRule | UsageRule) for _, rule in rules):
            return self._facts(name, item.text)
        return super().facts_in(item)

    def event(self, name: str, value: JsonObject) -> Iterable[Fact]:
        return self._facts(event_name(self._table, name, value), value)

    def document(self, value: JsonObject) -> Iterator[Fact]:
        if events := pick(value, self._table.folded_at, list):
            for event in events:
                yield from self.event("", as_object(event))
        elif event_name(self._table, "", value) in self._rules:
            yield from self.event("", value)
        elif self._table.text and (text := pick(value, self._table.text.text, str)):
            yield Text(text)

    def ending(self, clean: bool) -> Iterable[Fact]:
        return [End()] if clean and self._table.done is None else []

    def starts_run(self, last: LastRead) -> bool:
        """If only rules for text apply, and the text is not what picks them."""
        rules = [rule for _, rule in self._rules.get(event_name(self._table, last.item.name, last.value), ())]
        if not last.is_one_delta or not all(isinstance(rule, TextRule) for rule in rules):
            return False
        picking = [*each(self._table.name_at), *(pointer for rule in rules for pointer in rule.when)]
        picked = [leaf for pointer in picking for _, leaf in leaves(lookup(last.value, pointer))]
        return not any(leaf is last.facts[0].text for leaf in picked)  # type: ignore[union-attr]

    def may_vary(self, pointer: str) -> bool:
        """If no pointer of the table starts with the same key."""
        return f"/{pointer.split('/')[1]}" not in repr(self._table)

    def _facts(self, name: str, value: Json) -> Iterator[Fact]:
        rules = self._rules.get(name)
        if rules is None:
            if name == "error":
                yield Error(error_message(value), value)
            elif name not in self._table.ignore:
                yield from self._once("unknown-event", name, f"the profile has no event named {safe_line(name, 40)}")
            return
        found = [fact for key, rule in rules if rule.admits(value) for fact in self._apply(key, rule, value)]
        yield from found
        if not found and name != UNNAMED and not any(rule.when for _, rule in rules):
            key, rule = rules[0]
            if field := _main_field(rule):
                wanted = ", ".join(each(getattr(rule, field)))
                seen = safe_line(jsontext.display(value), 60)
                yield from self._once(
                    "unexpected-shape", name, f"events.{key}.{field} ({wanted}) finds nothing in {seen}"
                )

    def _once(self, code: facts.Code, subject: str, evidence: str) -> Iterator[Fact]:
        if (code, subject) not in self._reported:
            self._reported.add((code, subject))
            yield Finding(code, evidence)

    def _apply(self, key: str, rule: EventRule, value: Json) -> Iterator[Fact]:
        match rule:
            case ToolArgumentsRule():
                if (text := pick(value, rule.text, str)) is not None:
                    yield facts.ToolArguments(pick_text(value, rule.id) or self._last_call, text)
            case TextRule():
                if (text := pick(value, rule.text, str)) is not None:
                    yield Text(text) if key == "text" else Thinking(text)
            case ToolStartRule():
                yield from self._tool_start(rule, value)
            case ToolResultRule():
                yield from self._tool_result(rule, value)
            case PhaseRule():
                if phase := pick_text(value, rule.name):
                    yield facts.Phase(phase)
                    yield from self._check_order(rule, phase)
            case UsageRule():
                counts = pick(value, rule.input_tokens, int), pick(value, rule.output_tokens, int)
                if counts != (None, None):
                    yield facts.Usage(*counts, as_object(value).get("usage", value))
            case ErrorRule():
                message = pick(value, rule.message)
                # Where events share a name, only the message tells an error from the rest.
                if message or rule.when or all(len(self._rules[event]) == 1 for event in each(rule.event)):
                    yield Error(error_message(message or value), value)
            case EndRule():
                if reason := pick_text(value, rule.reason):
                    yield facts.Finish(reason)
                yield End(cancelled=key == "cancelled")

    def _tool_start(self, rule: ToolStartRule, value: Json) -> Iterator[Fact]:
        name, call_id = pick_text(value, rule.name), pick_text(value, rule.id)
        if not name and not call_id:
            return
        self._calls += 1
        key = self._last_call = call_id or f"call {self._calls}"
        self._waiting[key] = name
        yield facts.ToolStart(key, call_id, name)
        if (arguments := pick(value, rule.arguments)) is not None:
            yield facts.ToolArguments(key, jsontext.display(arguments))
        if self._table.tool_arguments is None:
            yield facts.ToolEnd(key)

    def _tool_result(self, rule: ToolResultRule, value: Json) -> Iterator[Fact]:
        name, key = pick_text(value, rule.name), pick_text(value, rule.id)
        result, error = pick(value, rule.result), pick(value, rule.error)
        if result is None and not error:
            if each(rule.event) == [UNNAMED]:
                return
            result = value  # a wrong guess at the field loses a label, not the data
        key = key or next((call for call, called in self._waiting.items() if name in ("", called)), "")
        self._waiting.pop(key, None)
        yield facts.ToolResult(key, error if result is None else result, bool(error), name)

    def _check_order(self, rule: PhaseRule, phase: str) -> Iterator[Fact]:
        rank = next((rank for rank, group in enumerate(rule.order) if phase in each(group)), None)
        if rank is None:
            if rule.order:
                yield from self._once("unknown-event", phase, f"the profile has no phase named {safe_line(phase, 40)}")
            return
        if self._phase and rank < self._phase[0]:
            yield Finding("phase-out-of-order", f"{phase} comes after {self._phase[1]}")
        self._phase = rank, phase


def _main_field(rule: EventRule) -> str | None:
    """The field without which an event says nothing."""
    return "text" if isinstance(rule, TextRule) else "name" if isinstance(rule, ToolStartRule | PhaseRule) else None


def _detects(table: Table, name: str, value: JsonObject) -> bool:
    """Whether an event is a known phase, or has a rule's name and main field. Errors and ends prove nothing."""
    if not name and (events := pick(value, table.folded_at, list)):
        return any(_detects(table, "", as_object(event)) for event in events[:8])
    phase = table.phase
    if phase and event_name(table, name, value) in each(phase.event):
        return any(pick(value, phase.name, str) in each(group) for group in phase.order)
    return any(
        name in each(rule.event) and (field := _main_field(rule)) and pick(value, getattr(rule, field), str) is not None
        for rule in table.rules().values()
    )


def _read_request(path: re.Pattern[str], template: Json, asked_path: str, body: JsonObject) -> Ask | None:
    if not path.search(asked_path):
        return None
    for pointer, text in leaves(template):
        found, rest = lookup(body, pointer), {key: value for key, value in body.items() if f"/{key}" != pointer}
        if text == "{messages}" and isinstance(found, list):
            return Ask([section(pointer, found, _message)], rest, stream_flag(body))
        if "{prompt}" in as_text(text) and isinstance(found, str):
            before, _, after = text.partition("{prompt}")
            prompt = section(pointer, found.removeprefix(before).removesuffix(after), user_text)
            return Ask([prompt], rest, stream_flag(body), "kept", session=_session(template, asked_path, body))
    return None


def _session(template: Json, path: str, body: JsonObject) -> str:
    """A session's id is in the path, or in a field that the profile fills with something other than the prompt."""
    filled = (at for at, text in leaves(template) if "{" in as_text(text) and "{prompt}" not in text)
    return " ".join([path, *(jsontext.display(lookup(body, pointer)) for pointer in filled)])


def _message(value: Json) -> list[Element]:
    message = as_object(value)
    return [text_element("/content", role_of(message.get("role")), jsontext.display(message.get("content", "")))]
