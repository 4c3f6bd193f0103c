"""One item of a response's output: what its deltas said, set against the snapshots that repeat it."""

from collections.abc import Iterator
from typing import Literal, TypeAlias

from ratatoskr.core.jsontext import Json, JsonObject, as_object, as_text
from ratatoskr.dialects import facts
from ratatoskr.dialects.base import arguments_text, citation_in
from ratatoskr.dialects.facts import Fact, ToolArguments
from ratatoskr.dialects.fields import first_text, objects, without
from ratatoskr.dialects.grammar import Identity, Tally, mismatch

Field: TypeAlias = Literal["text", "refusal", "thinking", "arguments"]

CLIENT_CALLS = ("function_call", "custom_tool_call", "computer_call", "local_shell_call", "apply_patch_call")
SIGNED = ("reasoning", "compaction")  # items that go back by their id, or as `encrypted_content`
_OTHER_CALLS = ("mcp_list_tools", "mcp_approval_request", "program")
_RESULTS = ("output", "outputs", "result", "results", "tools")
_BOOKKEEPING = ("type", "id", "call_id", "status", "name", "execution", "caller", "created_by", "error", *_RESULTS)
_PASSAGES = {"text": facts.Text, "refusal": facts.Refusal, "thinking": facts.Thinking}


class Output:
    def __init__(self, kind: str, key: str, *, is_whole: bool = True) -> None:
        self.kind = kind
        self.key = key
        self.id = Identity("item")
        self.call_id = ""
        self.is_call = is_call(kind)
        self.is_whole = is_whole  # its start was seen, so its deltas should add up to its snapshots
        self.is_vendors = self.is_done = self.has_open_part = False
        self.citations = 0
        self.tallies: dict[Field, Tally] = {}
        self.part: tuple[Field, int | None, int | None] | None = None  # with its content and summary index
        self._has_mismatch = False

    def announce(self, item: JsonObject) -> facts.ToolStart:
        environment = as_text(as_object(item.get("environment")).get("type"))
        runs_locally = self.kind == "shell_call" and not environment.startswith("container")
        self.is_vendors = not (self.kind in CLIENT_CALLS or runs_locally or item.get("execution") == "client")
        self.call_id = first_text(item, "call_id") or (as_text(item.get("id")) if self.is_vendors else "")
        name = as_text(item.get("name")) or self.kind.removesuffix("_call")
        freeform = self.kind in ("custom_tool_call", "code_interpreter_call", "program")
        return facts.ToolStart(self.key, self.call_id, name, self.is_vendors, freeform)

    def handles(self, item: JsonObject) -> Iterator[Fact]:
        """The ways in which a later request can send this item back without its content."""
        item_id, encrypted = as_text(item.get("id")), as_text(item.get("encrypted_content"))
        if item_id:
            yield facts.Handle("item", item_id)
        if self.kind in SIGNED and (item_id or encrypted):
            yield facts.Signature(encrypted, item_id)

    def enter(self, field: Field, content_index: int | None = None, summary_index: int | None = None) -> Tally:
        """Make a part the current one."""
        tally = self.tallies.get(field) or self.tallies.setdefault(field, Tally(ignores_spacing=field == "arguments"))
        if self.part != (field, content_index, summary_index):
            self.part = (field, content_index, summary_index)
            tally.begin_part()
        return tally

    def say(self, field: Field, text: str) -> list[Fact]:
        """More of the current part."""
        if not text:
            return []
        self.tallies[field].add(text)
        return [ToolArguments(self.key, text) if field == "arguments" else _PASSAGES[field](text)]  # type: ignore[list-item]

    def settle_part(self, field: Field, text: str, where: str) -> list[Fact]:
        """From a snapshot of the current part: its text if no deltas came, or a finding if they differ."""
        tally = self.tallies[field]
        if not tally.part_length:
            return self.say(field, text)
        return [] if tally.part_matches(text) else self._mismatch(where, text, tally.part_length)

    def settle(self, item: JsonObject, where: str) -> Iterator[Fact]:
        """As `settle_part`, for a snapshot of the whole item, with any citations that were not streamed."""
        yield from self.handles(item)
        for field, readings in self._readings(item).items():
            tally = self.tallies.get(field)
            if tally is None or not tally.length:
                self.enter(field)
                yield from self.say(field, readings[0])
            elif not any(map(tally.matches, readings)) and (readings[0] or field != "thinking"):
                yield from self._mismatch(where, readings[0], tally.length)
        annotations = [
            annotation for part in objects(item.get("content")) for annotation in objects(part.get("annotations"))
        ]
        yield from map(citation_in, annotations[self.citations :])
        self.citations = max(self.citations, len(annotations))

    def _readings(self, item: JsonObject) -> dict[Field, list[str]]:
        """What the deltas may have added up to, the fullest reading first."""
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
