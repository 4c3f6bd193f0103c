"""What every dialect provides, and the reading that they all share."""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

from msgspec import Struct, convert
from msgspec.structs import asdict, replace

from ratatoskr.core import jsontext
from ratatoskr.core.crash import crash_site
from ratatoskr.core.jsontext import Json, JsonObject, as_count, as_object, as_text
from ratatoskr.core.records import Headers
from ratatoskr.core.wire.items import EVENT, Item
from ratatoskr.dialects.elements import ParsedRequest
from ratatoskr.dialects.facts import (
    Citation,
    Delta,
    End,
    Error,
    Fact,
    Finding,
    Text,
    ToolArguments,
    ToolEnd,
    ToolStart,
    Usage,
)
from ratatoskr.dialects.fields import first_text
from ratatoskr.dialects.malformed import diagnose, diagnose_tolerated
from ratatoskr.dialects.replies import joined
from ratatoskr.dialects.sockets import TurnFinder
from ratatoskr.dialects.tokens import Tokens, tokens_in

DONE = b"[DONE]"
UNREADABLE = "the dialect's reader failed on this"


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

    def __init__(self, ask: ParsedRequest | None = None) -> None:
        self.ask = ask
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


class Frame(Struct):
    """An event to send. `data` is JSON, or a string that is sent as it is."""

    data: Json
    name: str = ""


class Speaker(Protocol):
    """Turns the facts of one reply into what a server of this dialect would send."""

    content_type: str  # of the stream, which also decides between SSE and NDJSON

    def say(self, fact: Fact) -> list[Frame]:
        """Return the events for one fact, with any that must open or close around it. `End` closes the reply."""

    def document(self) -> Json:
        """Return all that was said, as the reply to a request that did not ask for a stream."""


class History(Struct, frozen=True):
    """How a client carries a conversation on, in the API's own message shapes."""

    user_message: Callable[[str], Json]
    # From a reply's events, or its one document. Without it, a reply is one assistant message that holds its text.
    reply_messages: Callable[[Sequence[JsonObject]], list[Json]] | None = None


class Dialect(Struct, frozen=True):
    name: str
    # Whether an event, or a reply that did not stream, can only be this dialect's. It takes the event's name too.
    detects: Callable[[str, JsonObject], bool]
    reader: Callable[[ParsedRequest | None], ReplyReader]
    # What a request asks, from its URL path and JSON body; None if it is not this dialect's.
    read_request: Callable[[str, JsonObject], ParsedRequest | None] = lambda path, body: None
    speaker: Callable[[JsonObject], Speaker] | None = None  # takes the request's body
    history: History | None = None
    rank: int = 0  # lower is tried first, so a dialect whose requests resemble another's comes after it
    own_event: str = ""  # detects an event of this name whose data is a URL
    own_line: re.Pattern[bytes] | None = None  # detects a line of NDJSON that is not JSON

    # For a protocol on a socket: what finds its turns, if this early message shows that the socket is this dialect's.
    socket_turns: Callable[[JsonObject], TurnFinder | None] = lambda value: None
    # A request that holds, and no longer just names, any of these requests and replies. The latest comes first.
    unchained: Callable[[JsonObject, Iterable[tuple[JsonObject, Sequence[JsonObject]]]], JsonObject] | None = None

    # Traits: what the rest of the program asks, instead of comparing names.
    provider: str = ""  # OpenTelemetry's `gen_ai.provider.name`, for a model API
    operation: str = "invoke_agent"  # and its `gen_ai.operation.name`
    is_generic: bool = False  # nothing is assembled, and there is no terminal event
    shows_events: bool = False  # a reply with nothing assembled is normal, so its events are shown instead
    streams_by_default: bool = True  # when the request does not say
    may_not_stream: bool = False  # the server may answer with one document, whatever the request accepts
    takes_forms: bool = False  # a request may be a form, whose fields `read_request` is given
    sends_in_lumps: bool = False  # thinking is summarised and arguments are held back, so pauses in them are normal
    has_json_arguments: bool = True  # the arguments of a client's tool are JSON, unless the call is `freeform`
    finish_reasons: tuple[str, ...] = ()  # the commonest first, where clients branch on a closed set
    # Whether a field of a reply, with this value, is one whose loss the server takes in silence but the model feels.
    wants_back: Callable[[str, Json], bool] | None = None
    is_bare_frame: Callable[[JsonObject], bool] | None = None  # whether an agent's event only starts or ends something
    as_post: Callable[[JsonObject], JsonObject] | None = None  # a turn's message on a socket, as a request's body
    most_cache_markers: int | None = None  # where it is set, nothing is cached without a marker
    # Whether the server leaves `</think>` in the answer to a request with these parameters.
    leaves_think_tag: Callable[[JsonObject], bool] = lambda parameters: False
    # A word such as "finish" for an event, where all events have the same type.
    event_stage: Callable[[JsonObject], str] = lambda value: "finish" if value.get("done") is True else ""
    tokens: Callable[[Usage], Tokens] = tokens_in
    # For a protocol with semantic conventions of its own: a span's name and attributes, from a request.
    span: Callable[[ParsedRequest, Headers], tuple[str, JsonObject]] | None = None

    def reply_messages(self, items: Sequence[Item]) -> list[Json]:
        """Return what a reply adds to the history."""
        if self.history and self.history.reply_messages:
            values = (jsontext.loads_or(item.data) for item in items)
            return self.history.reply_messages([value for value in values if isinstance(value, dict)])
        reader, read = self.reader(None), list[Fact]()
        for item in items:
            read += reader.read(item) if item.kind == EVENT else reader.read_document(jsontext.loads_or(item.data))
        return [{"role": "assistant", "content": text}] if (text := joined(read, Text)) else []


def error_in(value: Json) -> Error | None:
    """Return the error that an object reports under `error`, as nearly every API does."""
    error = as_object(value).get("error")
    return Error(error_message(value), value) if error else None


def failure_in(name: str, value: JsonObject) -> Error | None:
    """Return the error that an event reports, by its name, by its type or under `error`."""
    if name.endswith("Exception"):  # AWS's
        return Error(f"{name}: {error_message(value)}", value)
    if "error" in (name, value.get("type"), value.get("object")):
        return Error(error_message(value), value)
    return error_in(value)


def text_facts(kind: Callable[[str], Fact], text: Json) -> list[Fact]:
    """Return a fact made of this string, unless it is empty or no string."""
    return [kind(text)] if text and isinstance(text, str) else []


def usage_in(usage: Json, input_key: str = "input_tokens", output_key: str = "output_tokens") -> list[Fact]:
    counts = as_count(as_object(usage).get(input_key)), as_count(as_object(usage).get(output_key))
    return [] if counts == (None, None) else [Usage(*counts, usage)]


def citation_in(source: JsonObject) -> Citation:
    """Return a source under any of the names that vendors give to its address and title."""
    url = first_text(source, "url", "uri", "retrievedUrl", "source")
    return Citation(
        url, first_text(source, "title", "document_title", "filename", "file_id", "fileSearchStore"), source
    )


def whole_call(key: str, call_id: str, name: str, arguments: Json, *, vendor: bool = False) -> list[Fact]:
    """Return a call that arrives in one piece."""
    return [ToolStart(key, call_id, name, vendor), ToolArguments(key, arguments_text(arguments)), ToolEnd(key)]


def arguments_text(arguments: Json) -> str:
    return "" if arguments is None else jsontext.display(arguments)


def error_message(value: Json) -> str:
    """Return the most telling words of an error body of any shape."""
    if isinstance(value, list) and len(value) == 1:
        return error_message(value[0])
    if isinstance(value, list) and value and all("msg" in as_object(item) for item in value):
        return "; ".join(map(error_message, value))
    if isinstance(place := as_object(value).get("loc"), list) and "msg" in value:  # as Pydantic names a bad field
        return f"{'.'.join(map(jsontext.display, place))}: {jsontext.display(value['msg'])}"
    for key in ("error", "message", "detail", "errorText", "Message", "msg", "error_description"):
        inner = as_object(value).get(key)
        if inner is True:
            continue
        if inner:
            beside = as_text(as_object(value).get("message")) if key == "error" and isinstance(inner, str) else ""
            return f"{inner}: {beside}" if beside else error_message(inner)
    return jsontext.display(value)
