"""Make a dialect of a profile's table: detect its events, read its requests, and write replies as its server would."""

from collections.abc import Iterator
from functools import partial
from itertools import groupby
from typing import Any
from urllib.parse import parse_qsl, unquote

from ratatoskr.core import jsontext
from ratatoskr.core.jsontext import Json, JsonObject, as_object, as_text
from ratatoskr.core.pointer import candidates_in, leaves, lookup, pick, put
from ratatoskr.dialects import facts
from ratatoskr.dialects.base import Dialect, Frame, History
from ratatoskr.dialects.elements import Element, ParsedRequest, section
from ratatoskr.dialects.facts import Fact, Text, Thinking, ToolArguments, ToolStart
from ratatoskr.dialects.fields import joined
from ratatoskr.dialects.profiles.schema import TurnRoute
from ratatoskr.dialects.profiles.table_reader import RuleIndex, TableReader, event_name, is_among
from ratatoskr.dialects.profiles.table_rules import DONE_MARKER, PRESENT, UNNAMED, Selection, Table
from ratatoskr.dialects.requests import role_of, stream_flag, text_element, user_message, user_text
from ratatoskr.dialects.tokens import tokens_beside_cache, tokens_in

_CANCEL_REASON = "user_cancel"


def table_dialect(name: str, table: Table, turn: TurnRoute | None) -> Dialect:
    marks = [Selection("detect", rule) for rule in table.of("detect")]
    return Dialect(
        name,
        partial(_is_marked, table, marks) if marks else partial(_looks_like, table),
        partial(TableReader, RuleIndex(table)),
        _RequestReader(turn) if turn else lambda path, body: None,
        (lambda request: TableWriter(table)) if turn else None,
        History(user_message),
        has_json_arguments=False,
        takes_forms=bool(turn and turn.form),
        tokens=tokens_beside_cache if table.input_excludes_cache else tokens_in,
    )


def _is_marked(table: Table, marks: list[Selection[Any]], name: str, value: JsonObject) -> bool:
    name = event_name(table, name, value)
    return any(is_among(name, mark.rule.event) and mark(value) for mark in marks)


def _looks_like(table: Table, name: str, value: JsonObject) -> bool:
    """Tell whether an event is a known phase, or has a rule's name and main field. Errors and ends prove nothing."""
    if not name and (events := pick(value, table.folded_at, list)):
        return any(_looks_like(table, "", as_object(event)) for event in events[:8])
    for phase in table.of("phase"):
        if event_name(table, name, value) in candidates_in(phase.event):
            return any(pick(value, phase.name, str) in candidates_in(group) for group in phase.order)
    return any(
        name in candidates_in(rule.event) and pick(value, getattr(rule, rule.needs), str) is not None
        for key in ("thinking", "text", "tool_start", "tool_arguments")
        for rule in table.of(key)
    )


class _RequestReader:
    """Finds the prompt and the session in a request, where the profile's own turn would put them."""

    def __init__(self, turn: TurnRoute) -> None:
        self._turn = turn
        self._template = turn.form or turn.body or dict(parse_qsl(turn.target.partition("?")[2]))

    def __call__(self, path: str, body: JsonObject) -> ParsedRequest | None:
        if not (matched := self._turn.serves(path)):
            return None
        for pointer, text in leaves(self._template):
            found, rest = lookup(body, pointer), _without(body, pointer)
            if text == "{messages}" and isinstance(found, list):
                return ParsedRequest([section(pointer, found, _message)], rest, stream_flag(body))
            if "{prompt}" in as_text(text) and isinstance(found, str | list):
                before, _, after = text.partition("{prompt}")
                prompt = found.removeprefix(before).removesuffix(after) if isinstance(found, str) else found
                session = self._session(path, matched.groupdict(), body)
                return ParsedRequest(
                    [section(pointer, prompt, user_text)], rest, stream_flag(body), "kept", session=session
                )
        return None

    def _session(self, path: str, in_path: dict[str, str], body: JsonObject) -> str:
        """Return the session's id or, where the profile has no {session}, all else that it fills in."""
        texts = {at: text for at, text in leaves(self._template) if "{" in as_text(text) and "{prompt}" not in text}
        ids = [lookup(body, at) for at, text in texts.items() if text == "{session}"]
        if ids or "{session}" in self._turn.path:
            return unquote(in_path.get("session", "")) or next((jsontext.display(one) for one in ids if one), "")
        return " ".join([path, *(jsontext.display(lookup(body, at)) for at in texts)])


def _without(body: JsonObject, pointer: str) -> JsonObject:
    """Return the parameters: all but the field that holds the prompt."""
    return {key: value for key, value in body.items() if not f"{pointer}/".startswith(f"/{key}/")}


def _message(value: Json) -> list[Element]:
    message = as_object(value)
    return [text_element("/content", role_of(message.get("role")), jsontext.display(message.get("content", "")))]


class TableWriter:
    def __init__(self, table: Table) -> None:
        self.content_type = table.content_type
        self._table = table
        self._sent: list[Fact] = []
        self._calls: dict[str, ToolStart] = {}
        self._unsent: dict[str, str] = {}  # the arguments so far of calls that are sent whole
        self._usage: JsonObject = {}
        self._reason = ""
        self._failed = False

    def say(self, fact: Fact) -> list[Frame]:
        opening = [] if self._sent else self._frame("detect")  # by which a reader knows this server
        self._sent.append(fact)
        is_more_of_a_call = isinstance(fact, ToolStart | ToolArguments)
        return [*opening, *([] if is_more_of_a_call else self._whole_calls(fact)), *self._frames(fact)]

    def document(self) -> Json:
        again = TableWriter(self._table)
        frames = [frame for fact in _merged(self._sent) for frame in again.say(fact)]
        reply: JsonObject = {}
        for rule in self._table.of("text")[:1]:
            put(reply, candidates_in(rule.text)[0], joined(self._sent, Text))
        for pointer in candidates_in(self._table.folded_at)[:1]:
            put(reply, pointer, [frame.data for frame in frames if isinstance(frame.data, dict)])
        return reply

    def _frames(self, fact: Fact) -> list[Frame]:
        table = self._table
        match fact:
            case Text(text):
                return self._frame("text", text=text)
            case Thinking(text):
                return self._frame("thinking", text=text)
            case facts.Phase(name):
                return self._frame("phase", name=name)
            case ToolStart(key):
                self._calls[key] = fact
                if table.tool_arguments:
                    return self._frame("tool_start", id=self._id(key), name=fact.name)
                self._unsent.setdefault(key, "")
            case ToolArguments(key, text):
                if table.tool_arguments:
                    return self._frame("tool_arguments", id=self._id(key), text=text)
                self._unsent[key] = self._unsent.get(key, "") + text
            case facts.ToolResult():
                return self._result_frame(fact)
            case facts.Usage():
                self._usage = {"input_tokens": fact.input_tokens, "output_tokens": fact.output_tokens}
            case facts.Finish(reason):
                self._reason = reason
            case facts.Error(message):
                self._failed = True
                return self._frame("error", message=message)
            case facts.End(cancelled) if not self._failed:
                return self._end(cancelled)
        return []

    def _result_frame(self, fact: facts.ToolResult) -> list[Frame]:
        has_error_field = any(rule.error for rule in self._table.of("tool_result"))
        outcome = {"error" if fact.failed and has_error_field else "result": fact.result}
        name = fact.name or self._calls.get(fact.key, ToolStart(fact.key)).name
        return self._frame("tool_result", id=self._id(fact.key), name=name or None, **outcome)

    def _whole_calls(self, fact: Fact) -> list[Frame]:
        """Return the calls whose arguments are complete now that `fact` has come."""
        frames = []
        for key in [key for key in self._unsent if not isinstance(fact, facts.ToolEnd) or key == fact.key]:
            text, name = self._unsent.pop(key), self._calls.get(key, ToolStart(key)).name
            arguments = jsontext.loads_or(text or "{}", text)
            frames += self._frame("tool_start", id=self._id(key), name=name, arguments=arguments)
        return frames

    def _end(self, cancelled: bool) -> list[Frame]:
        if cancelled:
            return self._frame("cancelled", reason=self._reason or _CANCEL_REASON)
        usage = self._frame("usage", **self._usage) if self._usage else []
        done = self._frame("done", reason=self._reason or None)
        if usage and done and usage[0].name == done[0].name and isinstance(done[0].data, dict):
            return [Frame(done[0].data | usage[0].data, done[0].name)]
        return usage + done

    def _id(self, key: str) -> str:
        return self._calls.get(key, ToolStart(key)).id or key

    def _frame(self, key: str, **fields: Json) -> list[Frame]:
        if not self._table.of(key):
            return []
        rule = self._table.of(key)[0]
        name = candidates_in(rule.event)[0].replace("*", "")
        if getattr(rule, "whole", False):
            fields["text"] = joined(self._sent, Text if key == "text" else Thinking)
        if name == DONE_MARKER:
            return [Frame(DONE_MARKER)]
        name = "" if name == UNNAMED else name
        values = {pointer: name for pointer in candidates_in(self._table.name_at)[:1] if name}
        values |= {at: _meeting(wanted) for at, wanted in rule.when.items()}
        holder: JsonObject = {}  # so that the data may be a list
        for field, value in fields.items():
            for pointer in candidates_in(getattr(rule, field))[:1]:
                if not pointer:
                    return [Frame(jsontext.dumps(value), name)]
                if value is not None:
                    values[pointer] = value
        for pointer, value in values.items():
            put(holder, f"/data{pointer}", value)
        return [Frame(holder.get("data", {}), name)]


def _meeting(wanted: Json) -> Json:
    """Make up a value that meets a rule's condition."""
    if isinstance(wanted, list) and wanted:
        return wanted[0]
    return "scripted" if wanted == PRESENT else wanted


def _merged(sent: list[Fact]) -> Iterator[Fact]:
    """Return each run of text or of thinking as one fact."""
    for kind, group in groupby(sent, type):
        run = list(group)
        yield from [kind(joined(run, Text, Thinking))] if kind in (Text, Thinking) else run
