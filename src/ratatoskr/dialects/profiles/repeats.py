"""What a table's reader remembers, so that text, calls and counts that a server repeats are taken once."""

from collections.abc import Iterator

from msgspec import Struct

from ratatoskr.core import jsontext
from ratatoskr.core.jsontext import Json, as_count, as_object
from ratatoskr.dialects.facts import Fact, ToolArguments, ToolEnd, ToolResult, ToolStart, Usage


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
        """What `whole` adds, or None if it contradicts the deltas."""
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
