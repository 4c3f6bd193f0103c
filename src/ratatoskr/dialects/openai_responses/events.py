"""Say what each event of the Responses API must hold, and keep what the events of one output item add up to."""

from collections.abc import Iterator
from typing import Literal, TypeAlias

from ratatoskr.core.jsontext import Json, JsonObject, as_object, as_text
from ratatoskr.dialects import facts
from ratatoskr.dialects.facts import Fact, Finding, ToolArguments
from ratatoskr.dialects.fields import arguments_text, citation_in, first_text, objects, without
from ratatoskr.dialects.grammar import IdTracker, TextChecksum, finding, mismatch

Field: TypeAlias = Literal["text", "refusal", "thinking", "arguments"]

CLIENT_CALLS = ("function_call", "custom_tool_call", "computer_call", "local_shell_call", "apply_patch_call")
SIGNED = ("reasoning", "compaction")  # items that go back by their id, or as `encrypted_content`
_OTHER_CALLS = ("mcp_list_tools", "mcp_approval_request", "program")
_RESULTS = ("output", "outputs", "result", "results", "tools")
_BOOKKEEPING = ("type", "id", "call_id", "status", "name", "execution", "caller", "created_by", "error", *_RESULTS)
_FEES = {
    "file_search_call": "storage_searches",
    "image_generation_call": "image_generation",
    "code_interpreter_call": "code_containers",
}
_PASSAGES = {"text": facts.Text, "refusal": facts.Refusal, "thinking": facts.Thinking}

# For each `response.NAME.delta` and `.done`: the item it belongs to, what it adds to, and the key of its snapshot.
STREAMED: dict[str, tuple[str, Field, str]] = {
    "output_text": ("message", "text", "text"),
    "refusal": ("message", "refusal", "refusal"),
    "reasoning": ("reasoning", "thinking", "text"),
    "reasoning_text": ("reasoning", "thinking", "text"),
    "reasoning_summary_text": ("reasoning", "thinking", "text"),
    "function_call_arguments": ("function_call", "arguments", "arguments"),
    "custom_tool_call_input": ("custom_tool_call", "arguments", "input"),
    "mcp_call_arguments": ("mcp_call", "arguments", "arguments"),
    "code_interpreter_call_code": ("code_interpreter_call", "arguments", "code"),
}
# What the SDK's accumulator reads without looking: in an event, and in an item as it is added.
REQUIRED = {
    "response.created": "response{} response.id",
    "response.completed": "response{} response.id",
    "response.output_item.added": "output_index#",
    "response.output_item.done": "output_index# item{} item.type",
    "response.content_part.added": "output_index# part{} part.type",
    "response.output_text.delta": "output_index# content_index# delta",
    "response.output_text.done": "output_index# content_index#",
    "response.function_call_arguments.delta": "output_index# delta",
}
REQUIRED_IN_ITEM = {"message": "id content[]", "reasoning": "id", "function_call": "arguments"}
PARTS = ("content_part", "reasoning_part", "reasoning_summary_part")
STREAM_OF_PART = {"summary_text": "reasoning_summary_text", "text": "output_text"}
ACKNOWLEDGEMENTS = ("response.steer.", "response.inject.")  # they are numbered among a response's events
OPENINGS = ("created", "queued", "in_progress")
ENDINGS = ("completed", "incomplete", "failed", "cancelled", "done")
PROGRESS = ("_call", "_call_command", "_call_output_content", "_diff", "mcp_list_tools", "compaction", "audio")


class OutputItem:
    def __init__(self, kind: str, key: str, *, is_whole: bool = True) -> None:
        self.kind = kind
        self.key = key
        self.id = IdTracker("item")
        self.call_id = ""
        self.is_call = is_call(kind)
        self.is_whole = is_whole  # its start was seen, so its deltas should add up to its snapshots
        self.is_vendors = self.is_done = self.has_open_part = False
        self.citations = 0
        self.checksums: dict[Field, TextChecksum] = {}
        self.part: tuple[Field, int | None, int | None] | None = None  # with its content and summary index
        self._has_mismatch = False

    def announce(self, item: JsonObject) -> facts.ToolStart:
        environment = as_text(as_object(item.get("environment")).get("type"))
        runs_locally = self.kind == "shell_call" and not environment.startswith("container")
        self.is_vendors = not (self.kind in CLIENT_CALLS or runs_locally or item.get("execution") == "client")
        self.call_id = first_text(item, "call_id") or (as_text(item.get("id")) if self.is_vendors else "")
        name = as_text(item.get("name")) or self.kind.removesuffix("_call")
        freeform = self.kind in ("custom_tool_call", "code_interpreter_call", "program")
        is_async = item.get("async") is True
        return facts.ToolStart(self.key, self.call_id, name, self.is_vendors, freeform=freeform, is_async=is_async)

    def handles(self, item: JsonObject) -> Iterator[Fact]:
        """Return the ways in which a later request can send this item back without its content."""
        item_id, encrypted = as_text(item.get("id")), as_text(item.get("encrypted_content"))
        if item_id:
            yield facts.Handle("item", item_id)
        if self.kind in SIGNED and (item_id or encrypted):
            yield facts.Signature(encrypted, item_id)

    def enter(self, field: Field, content_index: int | None = None, summary_index: int | None = None) -> TextChecksum:
        """Make a part the current one."""
        checksum = self.checksums.get(field) or self.checksums.setdefault(
            field, TextChecksum(ignores_spacing=field == "arguments")
        )
        if self.part != (field, content_index, summary_index):
            self.part = (field, content_index, summary_index)
            checksum.begin_part()
        return checksum

    def say(self, field: Field, text: str) -> list[Fact]:
        """Add to the current part."""
        if not text:
            return []
        self.checksums[field].add(text)
        return [ToolArguments(self.key, text) if field == "arguments" else _PASSAGES[field](text)]  # type: ignore[list-item]

    def settle_part(self, field: Field, text: str, where: str) -> list[Fact]:
        """Check a snapshot of the current part. Return its text if no deltas came, or a finding if they differ."""
        checksum = self.checksums[field]
        if not checksum.part_length:
            return self.say(field, text)
        return [] if checksum.part_matches(text) else self._mismatch(where, text, checksum.part_length)

    def settle(self, item: JsonObject, where: str) -> Iterator[Fact]:
        """Do as `settle_part` does for a snapshot of the whole item, with any citations that were not streamed."""
        yield from self.handles(item)
        for field, readings in self._readings(item).items():
            checksum = self.checksums.get(field)
            if checksum is None or not checksum.length:
                self.enter(field)
                yield from self.say(field, readings[0])
            elif not any(map(checksum.matches, readings)) and (readings[0] or field != "thinking"):
                yield from self._mismatch(where, readings[0], checksum.length)
        annotations = [
            annotation for part in objects(item.get("content")) for annotation in objects(part.get("annotations"))
        ]
        yield from map(citation_in, annotations[self.citations :])
        self.citations = max(self.citations, len(annotations))

    def _readings(self, item: JsonObject) -> dict[Field, list[str]]:
        """Return what the deltas may have added up to, the fullest reading first."""
        if self.kind == "message":
            return {
                "text": [_joined(item.get("content"), "text")],
                "refusal": [_joined(item.get("content"), "refusal")],
            }
        if self.kind == "reasoning":
            raw, summary = _joined(item.get("content"), "text"), _joined(item.get("summary"), "text")
            return {"thinking": [raw if raw == summary else raw + summary, summary + raw, raw, summary]}
        return {"arguments": [arguments_in(item)]} if self.is_call else {}

    def _mismatch(self, where: str, snapshot: str, streamed: int) -> list[Fact]:
        if self._has_mismatch or not self.is_whole:
            return []
        self._has_mismatch = True
        return [mismatch(where, snapshot, streamed, legal=self.is_vendors or self.kind == "reasoning")]


def is_call(kind: str) -> bool:
    return kind.endswith("_call") or kind in _OTHER_CALLS


def is_hosted_output(item: JsonObject) -> bool:
    """Tell whether an output is of a tool that the server runs. A shell's does not say where it ran."""
    if execution := item.get("execution"):
        return bool(execution == "server")
    call = as_text(item.get("type")).removesuffix("_output")
    return is_call(call) and call not in (*CLIENT_CALLS, "shell_call")


def fee_for(item: JsonObject) -> str:
    """Name the fee for a call to one of the server's tools, if it has one. To open a page is free."""
    if item.get("type") == "web_search_call":
        return "web_searches" if as_object(item.get("action")).get("type", "search") == "search" else ""
    return _FEES.get(as_text(item.get("type")), "")


def result_in(item: JsonObject, key: str) -> facts.ToolResult:
    result = next((item[name] for name in ("error", *_RESULTS) if item.get(name) is not None), item.get("status"))
    if item.get("type") == "image_generation_call" and item.get("result"):
        result = "[image]"
    return facts.ToolResult(key, result, bool(item.get("error")) or item.get("status") == "failed")


def _joined(parts: Json, key: str) -> str:
    if isinstance(parts, str):
        return parts if key == "text" else ""
    return "".join(as_text(part.get(key)) for part in objects(parts))


def arguments_in(item: JsonObject) -> str:
    for key in ("arguments", "input", "code", "action", "operation"):
        if isinstance(item.get(key), dict) or (key != "action" and isinstance(item.get(key), str)):
            return arguments_text(item[key])
    rest = {key: value for key, value in without(item, *_BOOKKEEPING).items() if value is not None}
    return arguments_text(rest) if rest and item.get("type") != "function_call" else ""


def detects(name: str, value: JsonObject) -> bool:
    kind = as_text(value.get("type")) or name
    if kind.startswith("response."):
        response = as_object(value.get("response"))
        has_place = not value.keys().isdisjoint(("output_index", "item_id", "sequence_number", "item"))
        return has_place or "output" in response or response.keys() >= {"id", "status"} or "output_text" in kind
    if kind in ("error", "keepalive"):
        return "sequence_number" in value
    return value.get("object") == "response" and isinstance(value.get("output"), list)


class SequenceNumbers:
    """This follows the `sequence_number` of a response's events."""

    def __init__(self) -> None:
        self._last: int | None = None
        self._run = 0  # of numbers that counted up by one
        self.is_resuming = False

    def is_replayed(self, number: int | None) -> bool:
        """A resume may send again what had reached the client, but was never read."""
        self.is_resuming &= number is not None and self._last is not None and number <= self._last
        return self.is_resuming

    def take_next(self, numbers: list[Json]) -> bool:
        """Take numbers that count up from the last; or take none and return False."""
        due = (self._last or 0) + 1
        if not numbers or type(numbers[0]) is not int or numbers != list(range(due, due + len(numbers))):
            return False
        self._last, self._run = numbers[-1], self._run + len(numbers)
        return True

    def check(self, number: int | None, stage: str) -> list[Finding]:
        if number is None:
            return []
        previous, self._last = self._last, number
        if previous is None or number == previous + 1:
            self._run += 1
            return []
        was_counting, self._run = self._run > 1, 1
        evidence = f"sequence_number {previous} is followed by {number}"
        if not was_counting:
            return []
        if number <= previous:
            return [finding("repeated-event", evidence, legal=number == 0 and stage != "created")]
        return [finding("id-gap", evidence, legal=stage != "delta")]
