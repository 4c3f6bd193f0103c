"""Every dialect's reader starts from `ReplyReader`, which parses events and names what is wrong with their JSON."""

import json
import re
from collections.abc import Callable, Iterable
from typing import Any

from msgspec import Struct, convert
from msgspec.structs import asdict, replace

from ratatoskr.core import jsontext
from ratatoskr.core.errors import crash_site
from ratatoskr.core.jsontext import Json, JsonObject
from ratatoskr.core.safetext import safe_line
from ratatoskr.core.wire.items import Item
from ratatoskr.dialects.elements import ParsedRequest
from ratatoskr.dialects.facts import Delta, End, Error, Fact, Finding, Usage

_FRAMED_AGAIN = re.compile(r"\s*(data|event):")
_SURROGATE = re.compile("[\ud800-\udfff]")
_QUOTED = 60

DONE = b"[DONE]"

UNREADABLE = "the dialect's reader failed on this"

LARGEST_PING = 1024
_PING_NAME = re.compile(r"(?i)ping|keep.?alive|heartbeat")
_PING_DATA = re.compile(
    rb"(?i)\A(?:\{\}|\W{0,2}(?:ping|keep.?alive|heartbeat)\W?)?\Z"
    rb'|"(?:type|event|method)":\s*"(?:ping|keep.?alive|heartbeat)"'
    rb'|"delta":\s*\{\s*(?:"content":\s*(?:""|null)\s*)?\}(?!.*"finish_reason":\s*")'
)


def diagnose(item: Item) -> Finding:
    text = item.text.strip(" \t\r\n")
    quoted = safe_line(text, _QUOTED)
    if _FRAMED_AGAIN.match(text):
        return Finding("double-data-prefix", f"the data itself starts with a field name: {quoted}")
    if text.startswith(":"):
        return Finding("comment-as-data", f"the data is a comment: {quoted}")
    try:
        jsontext.loads(text)
    except jsontext.TooDeep as error:
        return Finding("json-too-deep", str(error))
    except json.JSONDecodeError as error:
        return _diagnose_syntax(text, error)
    except ValueError as error:
        return Finding("invalid-json", f"{error}: {quoted}")
    return Finding("unexpected-shape", f"the data is not a JSON object: {quoted}")


def _diagnose_syntax(text: str, error: json.JSONDecodeError) -> Finding:
    before, after = text[: error.pos], text[error.pos :]
    around = safe_line(before[-_QUOTED // 2 :] + after[: _QUOTED // 2])
    if error.msg == "Extra data" and text.startswith("{") and after.startswith(("{", "[DONE]", "data:")):
        if "\n" in before[len(before.rstrip()) :] or after.startswith("data:"):
            return Finding("missing-blank-line", f"clients read two events as one: {around}")
        return Finding("two-objects-in-event", f"a second value starts at character {error.pos}: {around}")
    if error.msg.startswith("Invalid control character") and after.startswith("\n"):
        return Finding("raw-newline", f"a JSON string holds an unescaped newline: {around}")
    return Finding("invalid-json", f"{error.msg.removesuffix(' at')} at character {error.pos}: {around}")


def diagnose_encoding(item: Item) -> list[Finding]:
    try:
        item.data.decode()
    except UnicodeDecodeError as error:
        bad = item.data[error.start : error.end].hex(" ")
        return [Finding("invalid-utf8", f"byte {error.start} of the data ({bad}) is not UTF-8")]
    return []


def diagnose_tolerated(item: Item, value: Json) -> list[Finding]:
    """Say why a strict JSON parser refused data that the tolerant one read as `value`."""
    if findings := diagnose_encoding(item):
        return findings
    if half := _SURROGATE.search(json.dumps(value, ensure_ascii=False)):
        return [Finding("split-surrogate", f"\\u{ord(half[0]):04x} is half of a surrogate pair")]
    cause = "a byte-order mark" if item.text.lstrip().startswith("\ufeff") else "NaN, Infinity or a number out of range"
    return [Finding("nonstandard-json", f"{cause}: {safe_line(item.text, _QUOTED)}")]


class LastRead(Struct, gc=False):
    """An event of standard JSON that was just read, its facts, and the JSON of the one `before` it."""

    item: Item
    value: JsonObject
    before: Json
    facts: list[Fact] = []

    @property
    def is_one_delta(self) -> bool:
        return len(self.facts) == 1 and isinstance(self.facts[0], Delta)


class EventRun(Struct):
    """Events that differ from the last one read only in these columns, which have an entry for each or are empty."""

    delta: Delta | None  # that event's, which each of them gives with its own text
    starts: list[int]  # as an `Item` has them
    ends: list[int]
    stop: int  # the offset of what follows
    texts: list[str]
    ids: list[str]
    values: dict[str, list[Json]]  # by JSON Pointer
    # Facts that `take_run` works out from `values`.
    usage: list[Usage] = []
    phases: list[str] = []

    def versions(self, first: JsonObject, pointer: str) -> list[JsonObject]:
        """Return each event's version of the object at `pointer`, which was `first`. Only its own members may vary."""
        versions = [first.copy() for _ in self.starts]
        for member, column in self.values.items():
            if (key := member.removeprefix(f"{pointer}/")) != member:
                for version, value in zip(versions, column, strict=True):
                    version[key] = value
        return versions


class ReplyReader:
    """Reads the reply of one turn, across any resumes.

    A dialect overrides `event`, and `document` and `ending` where it has something to say. If one of them raises,
    `read`, `read_document` and `close` give a finding instead.
    """

    parses_every_event = False  # the API's SDK does, so even an empty one must be JSON
    varying: re.Pattern[str] | None = None  # the pointers that `may_vary`

    def __init__(self, request: ParsedRequest | None = None) -> None:
        self.request = request
        self.last: LastRead | None = None
        self._before: Json = None
        self._half_pair: Delta | None = None
        self._is_ours = type(self).__module__.startswith("ratatoskr.")  # else the types in its facts are checked

    def event(self, name: str, value: JsonObject) -> Iterable[Fact]:
        """Return the facts of one event. `name` is its `event:` field, or empty."""
        return ()

    def document(self, value: JsonObject) -> Iterable[Fact]:
        """Return the facts of a reply that did not stream."""
        return self.event("", value)

    def done_marker(self) -> Iterable[Fact]:
        """Return the facts of `data: [DONE]`, which gateways add to any dialect."""
        return ()

    def ending(self, clean: bool) -> Iterable[Fact]:
        """Return the facts of a stream's close. A resume may still follow."""
        return ()

    def resumed(self) -> None:
        """Another stream carries the reply on."""

    def not_an_object(self, item: Item, findings: list[Fact]) -> Iterable[Fact]:
        """Return the facts of an event whose data is not a JSON object."""
        return [Error(item.text, item.text)] if item.name == "error" else findings

    def facts_in(self, item: Item) -> Iterable[Fact]:
        """Parse an event, and hand it to the method for its kind."""
        if item.data == DONE:
            return self.done_marker()
        try:
            value = jsontext.loads_strict(item.data)
        except ValueError:
            return self._read_odd(item)
        if type(value) is not dict:
            return self.not_an_object(item, [diagnose(item)])
        self.last, self._before = LastRead(item, value, self._before), value
        facts = self.event(item.name, value)
        return self._rejoin_pairs(facts) if self._half_pair else facts

    def documents_in(self, body: Json) -> list[JsonObject]:
        """Return the objects in a reply that did not stream."""
        return [body] if isinstance(body, dict) else []

    def starts_run(self, last: LastRead) -> bool:
        """Promise `runs.py` that this event, sent again with other text, would give the same facts with that text."""
        return False

    def may_vary(self, pointer: str) -> bool:
        """Tell whether the value at `pointer` may differ within a run, because it is not read or `take_run` reads
        it.
        """
        return bool(self.varying and self.varying.fullmatch(pointer))

    def take_run(self, last: LastRead, run: EventRun) -> bool:
        """Keep what reading these events one by one would have kept; or keep nothing and return False."""
        return True

    def read(self, item: Item) -> list[Fact]:
        facts = self._guarded(self.facts_in, item)
        if self.last:
            self.last.facts = facts
        return facts

    def read_document(self, body: Json) -> list[Fact]:
        return [fact for value in self.documents_in(body) for fact in self._guarded(self.document, value)]

    def close(self, clean: bool) -> list[Fact]:
        held, self._half_pair = self._half_pair, None
        return [*([held] if held else []), *self._guarded(self.ending, clean)]

    def _guarded(self, read: Callable[[Any], Iterable[Fact]], given: object) -> list[Fact]:
        self.last = None
        facts: list[Fact] = []
        try:
            facts.extend(read(given) if self._is_ours else (convert(asdict(fact), type(fact)) for fact in read(given)))
        except Exception as error:
            facts.append(Finding("unexpected-shape", f"{UNREADABLE}: {crash_site(error)}"))
        return facts

    def _read_odd(self, item: Item) -> Iterable[Fact]:
        data = item.data.strip(b" \t\r\n")  # only what JSON takes for white space
        if data == DONE:
            return self.done_marker()
        if not data and item.name != "error":  # a keep-alive, or MCP's resumption primer
            return [Finding("empty-event", "`data:` is followed by nothing")] if self.parses_every_event else ()
        value = jsontext.loads_or(data)
        if not isinstance(value, dict):
            return self.not_an_object(item, [diagnose(item)])
        return self._rejoin_pairs([*diagnose_tolerated(item, value), *self.event(item.name, value)])

    def _rejoin_pairs(self, facts: Iterable[Fact]) -> list[Fact]:
        """Hold a delta's last character back while it is half of a surrogate pair."""
        rejoined: list[Fact] = []
        for fact in facts:
            if isinstance(fact, Delta) and fact.text:
                held, self._half_pair = self._half_pair, None
                if held and replace(held, text="") == replace(fact, text="") and "\udc00" <= fact.text[0] <= "\udfff":
                    pair = (held.text + fact.text[0]).encode("utf-16", "surrogatepass").decode("utf-16")
                    fact = replace(fact, text=pair + fact.text[1:])
                elif held:
                    rejoined.append(held)
                if "\ud800" <= fact.text[-1] <= "\udbff":
                    self._half_pair, fact = replace(fact, text=fact.text[-1]), replace(fact, text=fact.text[:-1])
            elif isinstance(fact, End) and self._half_pair:
                rejoined.append(self._half_pair)
                self._half_pair = None
            rejoined.append(fact)
        return rejoined


def is_ping(item: Item) -> bool:
    if len(item.data) > LARGEST_PING:
        return False
    is_unnamed = item.name in ("", "message")
    return bool(_PING_NAME.fullmatch(item.name) or (is_unnamed and _PING_DATA.search(item.data)))
