"""Read Gemini's Interactions API, in its present form of steps and its earlier one of contents."""

import re
from collections.abc import Iterable, Iterator
from functools import partial

from msgspec import Struct
from msgspec.structs import replace

from ratatoskr.core.jsontext import Json, JsonObject, as_count, as_object, as_text
from ratatoskr.dialects import facts
from ratatoskr.dialects.base import Dialect
from ratatoskr.dialects.elements import Element, ParsedRequest, Role, section
from ratatoskr.dialects.facts import End, Fact, Finding, Text, Thinking
from ratatoskr.dialects.fields import (
    arguments_text,
    citation_in,
    error_in,
    error_message,
    failure_in,
    first_text,
    numbered,
    objects,
    text_facts,
    token_count,
    without,
)
from ratatoskr.dialects.gemini.reader import base64_of
from ratatoskr.dialects.grammar import IdTracker, ToolIds, finding, left_open, no_call, quoted, unknown_event
from ratatoskr.dialects.reader import LastRead, ReplyReader
from ratatoskr.dialects.requests import (
    content_elements,
    path_ends,
    result_element,
    role_of,
    signature_in,
    stream_flag,
    system_text,
    tool_element,
)

_EVENT = re.compile(r"(?:step|content)\.(?:start|delta|stop)|interaction\.(?:start|created|status_update|completed?)")
_UNDER_WAY = ("in_progress", "queued", "")
_INPUT = ("user_input", "system_input", "function_result")  # a stored interaction repeats them

_ROLES: dict[str, Role] = {"user_input": "user", "system_input": "system", "model_output": "assistant"}


def detects(name: str, value: JsonObject) -> bool:
    kind = as_text(value.get("event_type"))
    if kind == "error":
        return isinstance(value.get("error"), dict) and value.keys() <= {"event_type", "event_id", "error"}
    if _EVENT.fullmatch(kind):
        return not value.keys().isdisjoint(("index", "interaction", "interaction_id"))
    return value.get("object") == "interaction" or "total_input_tokens" in as_object(value.get("usage"))


class _Step(Struct):
    key: str
    fields: JsonObject  # with what deltas have added
    is_open: bool = True
    has_start: bool = False  # of its call
    has_arguments: bool = False

    @property
    def kind(self) -> str:
        return as_text(self.fields.get("type"))


class InteractionReader(ReplyReader):
    varying = re.compile("/event_id")

    def __init__(self, request: ParsedRequest | None = None) -> None:
        super().__init__(request)
        self._id = IdTracker("interaction")
        self._steps: dict[int | None, _Step] = {}
        self._step_count = 0
        self._tool_ids = ToolIds()
        self._has_start = self._has_call = self._has_ended = False

    def event(self, name: str, value: JsonObject) -> Iterable[Fact]:
        kind = as_text(value.get("event_type")) or name
        subject, _, stage = kind.partition(".")
        if error := failure_in(kind, value):
            yield error
        elif subject in ("step", "content") and stage in ("start", "delta", "stop"):
            if self._has_ended:
                yield Finding("content-after-finish", f"{kind} came after the interaction had ended")
            yield from self._step_event(kind, stage, value)
        elif subject != "interaction":
            yield unknown_event(kind)
        elif stage in ("created", "start"):
            yield from [Finding("doubled-start", f"{kind} came twice")] if self._has_start else ()
            self._has_start = True
            yield from self._describe(as_object(value.get("interaction")))
        elif stage in ("completed", "complete"):
            yield from self._end({"status": "completed"} | as_object(value.get("interaction")))
        elif stage == "cancelled" or value.get("status") in ("cancelled", "failed"):
            yield from self._end({"status": "cancelled"} | value)
        else:
            yield from text_facts(facts.Phase, value.get("status"))

    def document(self, value: JsonObject) -> Iterable[Fact]:
        if error := error_in(value):
            return [error]
        if value.get("status") in _UNDER_WAY:
            return [*self._describe(value), facts.Phase(value["status"])]
        return self._end(value) if "status" in value else []

    def starts_run(self, last: LastRead) -> bool:
        return last.is_one_delta

    def _describe(self, interaction: JsonObject) -> Iterator[Fact]:
        yield from self._id.check(interaction.get("id"))
        yield from text_facts(facts.Model, first_text(interaction, "model", "agent"))
        yield from text_facts(partial(facts.Handle, "reply"), interaction.get("id"))

    def _step_event(self, event: str, stage: str, value: JsonObject) -> Iterator[Fact]:
        index, delta = as_count(value.get("index")), as_object(value.get("delta"))
        step = self._steps.get(index)
        if stage == "start":
            yield from [Finding("doubled-start", f"step {index} was started twice")] if step else ()
            yield from self._open(index, as_object(value.get("step") or value.get("content")))
            return
        if step is None:  # a stream that is taken up with `last_event_id` has no start
            evidence = f"{event} came for step {index}, which never started"
            yield finding("delta-before-start", evidence, legal=not self._has_start and self.request is None)
            yield from self._open(index, {})
            step = self._steps[index]
        elif not step.is_open:
            yield Finding("content-after-finish", f"{event} came after step {index} was stopped")
        yield from self._add(step, delta) if stage == "delta" else self._close(step)

    def _open(self, index: int | None, fields: JsonObject) -> Iterator[Fact]:
        self._step_count += 1
        step = self._steps[index] = _Step(f"#{self._step_count}", {"type": fields.get("type")})
        if step.kind not in _INPUT:
            yield from self._add(step, fields)

    def _add(self, step: _Step, given: JsonObject) -> Iterator[Fact]:
        """A step's start and its deltas hold the same fields."""
        kind = as_text(given.get("type"))
        yield from _passages(given, is_thought=kind.startswith("thought") or step.kind == "thought")
        if kind.endswith(("_call", "_result")):
            step.fields |= {key: field for key, field in given.items() if field not in (None, "", [], {})}
        if step.kind.endswith("_call") and not step.has_start and (step.fields.get("id") or step.fields.get("name")):
            yield from self._start_call(step)
        if kind == "arguments_delta" and not step.has_start:
            yield Finding("delta-wrong-type", f"arguments came for a {quoted(step.kind)} step")
        elif kind == "arguments_delta" and (text := as_text(given.get("arguments"))):
            step.has_arguments = True
            yield facts.ToolArguments(step.key, text)
        if error := error_in(given):
            yield error

    def _start_call(self, step: _Step) -> Iterator[Fact]:
        call_id, name = as_text(step.fields.get("id")), tool_name(step.fields)
        step.has_start, vendor = True, step.kind != "function_call"
        self._has_call |= not vendor
        yield from self._tool_ids.check(call_id, name, optional=vendor)
        yield facts.ToolStart(step.key, call_id, name, vendor)

    def _close(self, step: _Step) -> Iterator[Fact]:
        was_open, step.is_open, fields = step.is_open, False, step.fields
        if was_open and step.has_start:
            if not step.has_arguments and fields.get("arguments"):
                yield facts.ToolArguments(step.key, arguments_text(fields["arguments"]))
            yield facts.ToolEnd(step.key)
        elif was_open and step.kind.endswith("_result") and step.kind not in _INPUT:
            yield facts.ToolResult(as_text(fields.get("call_id")), fields.get("result"), fields.get("is_error") is True)

    def _end(self, interaction: JsonObject) -> Iterator[Fact]:
        status = as_text(interaction.get("status"))
        yield from self._describe(interaction)
        if not self._steps:
            for index, fields in enumerate(objects(interaction.get("steps") or interaction.get("outputs"))):
                yield from self._open(index, fields)
                yield from self._close(self._steps[index])
        unfinished = (f"step {index}" for index, step in self._steps.items() if step.is_open)
        yield from left_open(unfinished, "the end", legal=status not in ("completed", "requires_action"))
        if status == "requires_action" and not self._has_call:
            yield no_call(status)
        self._has_ended = True
        yield from _usage(interaction.get("usage"))
        yield from text_facts(facts.Finish, status)
        if status == "failed":
            errors = interaction.get("errors")
            yield facts.Error(error_message(errors) if errors else "the interaction failed, and gave no reason", errors)
        yield End(cancelled=status == "cancelled")


def _passages(given: JsonObject, *, is_thought: bool) -> Iterator[Fact]:
    for part in (given, *objects(given.get("summary") or given.get("content")), as_object(given.get("content"))):
        yield from text_facts(Thinking if is_thought else Text, part.get("text"))
        yield from map(citation_in, objects(part.get("annotations")))
    yield from text_facts(facts.Signature, base64_of(given.get("signature")))


def tool_name(call: JsonObject) -> str:
    return as_text(call.get("name")) or as_text(call.get("type")).removesuffix("_call")


def _usage(usage: Json) -> list[Fact]:
    """Thinking is counted as output, as other vendors count it."""
    read, answer, thought = (
        token_count(as_object(usage).get(f"total_{kind}_tokens")) for kind in ("input", "output", "thought")
    )
    written = None if answer is None and thought is None else (answer or 0) + (thought or 0)
    if read is None and written is None:
        return []
    groundings = objects(usage.get("grounding_tool_count"))
    uses = {as_text(tool.get("type")): count for tool in groundings if (count := token_count(tool.get("count")))}
    return [facts.Usage(read, written, usage), *([facts.Billing(tool_uses=uses)] if uses else [])]


def read_request(path: str, body: JsonObject) -> ParsedRequest | None:
    previous = as_text(body.get("previous_interaction_id"))
    if not (previous or (path_ends(path, "/interactions") and "input" in body and body.keys() & {"model", "agent"})):
        return None
    readers = {"tools": tool_element, "system_instruction": system_text, "input": _input}
    sections = [section(f"/{key}", body.get(key), read) for key, read in readers.items()]
    return ParsedRequest(
        sections, without(body, *readers), stream_flag(body), "kept" if previous else "resent", previous
    )


def _input(value: Json) -> Iterator[Element]:
    """Read a step, a piece of content, or in the earlier form a turn with a role."""
    step = as_object(value)
    role = role_of(step["role"]) if "role" in step else _ROLES.get(as_text(step.get("type")))
    if role is None:
        yield from _part("", "user", step or value)
    elif isinstance(step.get("content"), list):
        for pointer, part in numbered(step["content"], "/content"):
            yield from _part(pointer, role, part)
    else:
        yield from content_elements("/content", role, step.get("content") or "")


def _part(pointer: str, role: Role, value: Json) -> Iterator[Element]:
    part = as_object(value)
    kind, failed = as_text(part.get("type")), part.get("is_error") is True
    if kind == "thought":
        for at, summary in numbered(part.get("summary"), f"{pointer}/summary"):
            yield Element(at, "thinking", "assistant", as_text(summary.get("text")))
    elif kind.endswith("_call"):
        call_id, vendor = as_text(part.get("id")), kind != "function_call"
        yield Element(pointer, "call", "assistant", part.get("arguments"), call_id, tool_name(part), vendor=vendor)
    elif kind == "function_result":
        yield result_element(pointer, part.get("call_id"), part.get("result"), name=part.get("name"), failed=failed)
    elif kind.endswith("_result"):
        yield Element(
            pointer, "result", "assistant", part.get("result"), as_text(part.get("call_id")), failed=failed, vendor=True
        )
    else:
        yield from content_elements(pointer, role, value)
    yield from (
        replace(element, value=base64_of(element.value)) for element in signature_in(pointer, part, "signature")
    )


DIALECT = Dialect(
    "gemini-interactions",
    detects,
    InteractionReader,
    read_request,
    provider="gcp.gen_ai",
    operation="generate_content",
    streams_by_default=False,
    sends_in_lumps=True,
)
