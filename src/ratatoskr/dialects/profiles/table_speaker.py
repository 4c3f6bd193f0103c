"""Say facts as the server that a profile's table describes, using each field's first candidate."""

from collections.abc import Iterator
from itertools import groupby

from ratatoskr.core import jsontext
from ratatoskr.core.jsontext import Json, JsonObject
from ratatoskr.core.pointer import candidates_in, put
from ratatoskr.dialects import facts
from ratatoskr.dialects.base import Frame
from ratatoskr.dialects.facts import Fact, Text, Thinking, ToolArguments, ToolStart
from ratatoskr.dialects.profiles.selecting import PRESENT
from ratatoskr.dialects.profiles.table_rules import DONE_MARKER, UNNAMED, Table
from ratatoskr.dialects.replies import joined

_CANCEL_REASON = "user_cancel"


class TableSpeaker:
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
        again = TableSpeaker(self._table)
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
        """The calls whose arguments are complete now that `fact` has come."""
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
    """Each run of text or of thinking as one fact."""
    for kind, group in groupby(sent, type):
        run = list(group)
        yield from [kind(joined(run, Text, Thinking))] if kind in (Text, Thinking) else run
