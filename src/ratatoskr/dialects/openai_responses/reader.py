"""Response events and whole responses to facts."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import partial

from ratatoskr.core.jsontext import Json, JsonObject, as_count, as_object, as_text
from ratatoskr.dialects import facts
from ratatoskr.dialects.elements import ParsedRequest
from ratatoskr.dialects.facts import End, Fact, Finding
from ratatoskr.dialects.fields import citation_in, error_message, failure_in, first_text, objects, text_facts, usage_in
from ratatoskr.dialects.grammar import (
    IdTracker,
    TextChecksum,
    ToolIds,
    check_name,
    check_tool_name,
    finding,
    left_open,
    quoted,
    require,
    unknown_event,
)
from ratatoskr.dialects.openai_responses.events import (
    ACKNOWLEDGEMENTS,
    ENDINGS,
    OPENINGS,
    PARTS,
    PROGRESS,
    REQUIRED,
    REQUIRED_IN_ITEM,
    STREAM_OF_PART,
    STREAMED,
    OutputItem,
    SequenceNumbers,
    fee_for,
    result_in,
)
from ratatoskr.dialects.reader import EventRun, LastRead, ReplyReader


class ResponsesReader(ReplyReader):
    parses_every_event = True
    varying = re.compile("/(sequence_number|obfuscation)")

    def __init__(self, request: ParsedRequest | None = None) -> None:
        super().__init__(request)
        self._id = IdTracker("response")
        self._outputs: list[OutputItem] = []
        self._by_place: dict[int | str, OutputItem] = {}  # by output_index and by id, since servers leave either out
        self._tool_ids = ToolIds()
        self._awaiting: OutputItem | None = None  # a vendor's call whose result is an item of its own
        self._numbers = SequenceNumbers()
        self._fees: Counter[str] = Counter()
        self._has_begun = self._was_created = self._is_resumed = self._has_ended = self._has_phases = False
        self._last_checksum: TextChecksum | None = None  # what the last event added to, if it was a delta

    def event(self, name: str, value: JsonObject) -> Iterable[Fact]:
        self._last_checksum = None
        kind = as_text(value.get("type")) or name
        number = as_count(value.get("sequence_number"))
        if kind.startswith(ACKNOWLEDGEMENTS):  # even if steering fails, the response goes on
            return [*self._numbers.check(number, ""), facts.Phase(kind.removeprefix("response.").replace(".", " "))]
        if error := failure_in(name, value):
            return [error]
        if self._numbers.is_replayed(number):
            return []
        subject, _, stage = kind.removeprefix("response.").rpartition(".")
        # The SDKs go by the type, so a missing name breaks only clients that dispatch on names.
        read: list[Fact] = [*check_name(name, kind, optional=True), *self._numbers.check(number, stage)]
        if not kind.startswith("response."):
            if kind not in ("keepalive", "ping"):
                read += [unknown_event(kind)] if kind else require("an event", value, "type")
            return read
        read += self._check_order(kind, value)
        read += require(kind, value, "type " + REQUIRED.get(kind, ""))
        read += self._read_by_kind(kind, subject, stage, value)
        return read

    def _read_by_kind(self, kind: str, subject: str, stage: str, value: JsonObject) -> Iterable[Fact]:
        """Read an event whose `kind` is `response.SUBJECT.STAGE`. Those of the response itself have no subject."""
        match subject, stage:
            case _, "delta" | "done" if subject in STREAMED:
                return self._stream(kind, subject, value)
            case _, "added" | "done" if subject in PARTS:
                return self._part(kind, stage, value)
            case "", _ if stage in OPENINGS:
                return self._describe(as_object(value.get("response")))
            case "", _ if stage in ENDINGS:
                return self._end(as_object(value.get("response")), stage, streamed=True)
            case "output_item", "added":
                return self._add_item(value)
            case "output_item", "done":
                return self._finish_item(value)
            case "output_text.annotation", _:
                if output := self._find(value, "message"):
                    output.citations += 1
                return [citation_in(as_object(value.get("annotation")))]
            case "audio.transcript", "delta":
                return text_facts(facts.Text, value.get("delta"))
        return [] if subject.removesuffix(".transcript").endswith(PROGRESS) else [unknown_event(kind)]

    def document(self, value: JsonObject) -> Iterable[Fact]:
        if "output" not in value:
            return [error] if (error := failure_in("", value)) else []
        if value.get("status") in OPENINGS:  # a background response, still at work
            return [*self._describe(value), facts.Phase(value["status"])]
        return self._end(value, "completed", streamed=False)

    def resumed(self) -> None:
        self._numbers.is_resuming = True

    def starts_run(self, last: LastRead) -> bool:
        return last.is_one_delta and self._last_checksum is not None

    def take_run(self, last: LastRead, run: EventRun) -> bool:
        assert self._last_checksum
        if "sequence_number" in last.value and not self._numbers.take_next(run.values.get("/sequence_number", [])):
            return False
        self._last_checksum.add("".join(run.texts))
        return True

    def _check_order(self, kind: str, value: JsonObject) -> Iterator[Fact]:
        if self._has_ended and kind != "response.done":
            yield Finding("content-after-finish", f"{quoted(kind)} came after the response had ended")
        if kind == "response.created":
            if self._was_created:
                yield Finding("doubled-start", "response.created came twice")
            self._was_created = True
        elif not self._has_begun:
            # A GET with `starting_after` takes a background response up in the middle.
            self._is_resumed = self.request is None and bool(as_count(value.get("sequence_number")))
            yield finding("delta-before-start", f"{quoted(kind)} came before response.created", legal=self._is_resumed)
        self._has_begun = True

    def _describe(self, response: JsonObject) -> Iterator[Fact]:
        yield from self._id.check(response.get("id"))
        yield from text_facts(facts.Model, response.get("model"))
        yield from text_facts(partial(facts.Handle, "reply"), response.get("id"))

    def _find(self, value: JsonObject, kind: str) -> OutputItem | None:
        item = as_object(value.get("item"))
        index, item_id = as_count(value.get("output_index")), first_text(value, "item_id") or _id_of(item)
        if item_id in self._by_place:
            return self._by_place[item_id]
        if index is not None:
            return self._by_place.get(index)
        unfinished = (output for output in reversed(self._outputs) if output.kind == kind and not output.is_done)
        return None if item_id and item else next(unfinished, None)

    def _open(self, value: JsonObject, item: JsonObject, *, is_whole: bool = True) -> tuple[OutputItem, list[Fact]]:
        output = OutputItem(as_text(item.get("type")), f"#{len(self._outputs)}", is_whole=is_whole)
        self._outputs.append(output)
        output.id.check(item.get("id"))
        for place in (as_count(value.get("output_index")), _id_of(item) or None):
            if place is not None:
                self._by_place[place] = output
        if output.kind == "message" and (phase := as_text(item.get("phase"))):
            self._has_phases = True
            return output, [facts.Into(output.key, "commentary" if phase == "commentary" else "")]
        if not output.is_call:
            return output, [facts.Into("")] if output.kind == "message" and self._has_phases else []
        start = output.announce(item)
        is_optional = start.vendor or not is_whole
        return output, [*self._tool_ids.check(start.id, start.name, optional=is_optional), start]

    def _add_item(self, value: JsonObject) -> Iterator[Fact]:
        item, index = as_object(value.get("item")), as_count(value.get("output_index"))
        earlier = self._by_place.get(_id_of(item) if index is None else index)
        if earlier and not earlier.is_done and _id_of(item) in (earlier.id.value, earlier.call_id):
            yield Finding("doubled-start", f"item {quoted(_id_of(item))} was added twice")
            return
        output, opened = self._open(value, item)
        if earlier:
            code: facts.Code = "tool-index-reused" if output.is_call else "doubled-start"
            yield Finding(code, f"a {quoted(output.kind)} item takes the place of an earlier {quoted(earlier.kind)}")
        if output.kind == "message" and not item.get("role"):
            yield Finding("missing-role", "the message item has no role")
        yield from require(f"a {output.kind} item", item, REQUIRED_IN_ITEM.get(output.kind, ""))
        yield from output.handles(item)
        yield from opened

    def _owner(self, kind: str, item_kind: str, value: JsonObject) -> tuple[OutputItem, list[Fact]]:
        """Return the item that an event adds to, and what is wrong with its doing so."""
        output = self._find(value, item_kind)
        if output is None:
            output, read = self._open(value, {"type": item_kind, "id": value.get("item_id")}, is_whole=False)
            output.has_open_part = True
            evidence = f"{kind} came for an item that was never added"
            return output, [finding("delta-before-start", evidence, legal=self._is_resumed), *read]
        if output.kind != item_kind:
            output.is_whole = False
            return output, [Finding("delta-wrong-type", f"{kind} came for a {quoted(output.kind)} item")]
        if output.is_done and not self._has_ended:
            return output, [finding("content-after-finish", f"{kind} came after its item was done")]
        item_id = value.get("item_id")
        return output, [] if item_id == output.call_id else list(output.id.check(item_id))

    def _part(self, kind: str, stage: str, value: JsonObject) -> Iterator[Fact]:
        part = as_object(value.get("part"))
        stream = as_text(part.get("type")) or ("reasoning" if "reasoning" in kind else "output_text")
        item_kind, field, key = STREAMED.get(STREAM_OF_PART.get(stream, stream), ("", "text", ""))
        if item_kind not in ("message", "reasoning"):
            return
        if (found := self._find(value, item_kind)) and found.kind == "reasoning":  # some give it output_text parts
            item_kind, field = "reasoning", "thinking"
        output, read = self._owner(kind, item_kind, value)
        yield from read
        if stage == "added" and part.get("type") == "output_text":
            yield from require(kind, value, "part.text")
        current = output.part
        checksum = output.enter(field, as_count(value.get("content_index")), as_count(value.get("summary_index")))
        if stage == "done":
            yield from output.settle_part(field, text, kind) if (text := as_text(part.get(key))) else ()
        elif output.has_open_part and output.part == current:
            yield Finding("doubled-start", f"{kind} came twice for the same part")
        else:
            checksum.begin_part()
        output.has_open_part = stage == "added"

    def _stream(self, kind: str, subject: str, value: JsonObject) -> Iterator[Fact]:
        item_kind, field, key = STREAMED[subject]
        output, read = self._owner(kind, item_kind, value)
        yield from read
        indexes = as_count(value.get("content_index")), as_count(value.get("summary_index"))
        is_delta = kind.endswith(".delta")
        if is_delta and output.kind == item_kind == "message" and not (output.has_open_part or output.is_done):
            output.has_open_part = True
            yield Finding("delta-before-start", f"{kind} came with no content part open")
        if not is_delta and output.part and output.part[0] == field and indexes == (None, None):
            indexes = output.part[1:]
        checksum = output.enter(field, *indexes)
        if is_delta:
            self._last_checksum = checksum
            yield from output.say(field, as_text(value.get("delta")))
        elif isinstance(value.get(key), str):
            yield from output.settle_part(field, value[key], kind)
            if output.kind == item_kind == "function_call":
                yield facts.ToolEnd(output.key)

    def _finish_item(self, value: JsonObject) -> Iterator[Fact]:
        item = as_object(value.get("item"))
        output = self._find(value, as_text(item.get("type")))
        if output is None:
            yield finding("delta-before-start", "response.output_item.done came for an item never added", legal=True)
            output, opened = self._open(value, item)
            yield from opened
        elif output.is_done:
            yield Finding("content-after-finish", f"item {quoted(_id_of(item))} was done twice")
        else:
            yield from require("the item", item, "id") if output.id.value and output.is_whole else ()
            yield from require("the call", item, "call_id") if output.call_id and not output.is_vendors else ()
            yield from output.id.check(item.get("id"))
        yield from self._settle(output, item, "response.output_item.done")

    def _settle(self, output: OutputItem, item: JsonObject, where: str) -> Iterator[Fact]:
        was_done, output.is_done = output.is_done, True
        if output.is_call and not was_done:
            yield from _announce_again(output, item)
        yield from output.settle(item, where)
        if was_done:
            return
        if output.is_call:
            yield facts.ToolEnd(output.key)
        if fee := fee_for(item):
            self._fees[fee] += 1
        if output.is_vendors and "call_id" in item:
            self._awaiting = output
        elif output.is_vendors and output.kind != "mcp_approval_request":
            yield result_in(item, output.key)
        elif output.kind.endswith("_output"):
            yield result_in(item, as_text(item.get("call_id")) or (self._awaiting or output).key)

    def _end(self, response: JsonObject, stage: str, *, streamed: bool) -> Iterator[Fact]:
        status = as_text(response.get("status"))
        status = status if status in ENDINGS else stage
        has_failed = "failed" in (stage, status) or bool(response.get("error"))
        yield from self._describe(response)
        if not (has_failed or self._has_ended):
            unfinished = (f"{quoted(output.kind)} item" for output in self._outputs if not output.is_done)
            yield from left_open(unfinished, f"response.{stage}", legal=status != "completed")
        if not self._has_ended:
            yield from self._compare(response, f"response.{stage}", streamed, is_final=status == "completed")
        self._has_ended = True
        if response.get("usage"):
            yield from require("the usage", response["usage"], "input_tokens# output_tokens#")
        yield from usage_in(response.get("usage"))
        if (tier := as_text(response.get("service_tier"))) or self._fees:
            yield facts.Billing(tier, dict(self._fees))
        yield facts.Finish(as_text(as_object(response.get("incomplete_details")).get("reason")) or status)
        if has_failed:
            error = response.get("error")
            yield facts.Error(error_message(error) if error else "the response failed, and gave no reason", error)
        yield End(cancelled=status == "cancelled")

    def _compare(self, response: JsonObject, where: str, streamed: bool, *, is_final: bool) -> Iterator[Fact]:
        """Pair the final output with what was streamed: by id, or else in order, as some servers change ids."""
        items = objects(response.get("output"))
        named = [self._by_place.get(_id_of(item)) for item in items]
        paired, has_streamed = set(named), bool(self._outputs)
        rest = [output for output in self._outputs if output not in paired]
        for item, output in zip(items, named, strict=True):
            if output is None or output.kind != item.get("type"):
                output = _take_first(rest, item.get("type"))
            if output and output.id.value and not item.get("id"):
                yield from require(f"an item in {where}", item, "id", legal=not output.is_call)
            if output is None and self._is_resumed and has_streamed:  # it came before the point of resumption
                continue
            if output is None:
                output, opened = self._open({}, item)
                if streamed:
                    yield from self._check_never_streamed(output, where, is_final=is_final)
                yield from opened
            yield from self._settle(output, item, where)
        if is_final and (lost := next(filter(_matters, rest), None)):
            evidence = f"the output in {where} lacks the {quoted(lost.kind)} item that was streamed"
            yield finding("snapshot-mismatch", evidence, legal=response.get("output") is None)

    def _check_never_streamed(self, output: OutputItem, where: str, *, is_final: bool) -> Iterator[Fact]:
        if _matters(output) and not self._is_resumed:
            evidence = f"{where} holds a {quoted(output.kind)} item that was never streamed"
            yield finding("snapshot-mismatch", evidence, legal=not is_final)


def _announce_again(output: OutputItem, item: JsonObject) -> Iterator[Fact]:
    """Give a call's id and name as its finished item has them."""
    known, start = output.call_id, output.announce(item)
    if output.kind == "function_call":
        yield from check_tool_name(as_text(item.get("name")), start.id)
    if known and start.id and known != start.id and not start.vendor:
        yield Finding("id-changed", f"a call's call_id was {quoted(known)} and is now {quoted(start.id)}")
    yield start


def _take_first(outputs: list[OutputItem], kind: Json) -> OutputItem | None:
    """Remove the first output of this kind from the list, and return it."""
    for index, output in enumerate(outputs):
        if output.kind == kind:
            return outputs.pop(index)
    return None


def _id_of(item: JsonObject) -> str:
    return first_text(item, "id", "call_id")


def _matters(output: OutputItem) -> bool:
    """Tell whether a client would miss this item."""
    return output.kind == "message" or (output.is_call and not output.is_vendors)
