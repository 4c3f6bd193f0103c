"""A `Dialect` says how to detect, read and write one API, and has the traits that other packages ask about."""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import Protocol

from msgspec import Struct

from ratatoskr.core import jsontext
from ratatoskr.core.jsontext import Json, JsonObject
from ratatoskr.core.records import Headers
from ratatoskr.core.wire.items import EVENT, Item
from ratatoskr.dialects.elements import ParsedRequest
from ratatoskr.dialects.facts import Fact, Text, Usage
from ratatoskr.dialects.fields import joined
from ratatoskr.dialects.reader import ReplyReader
from ratatoskr.dialects.sockets import TurnFinder
from ratatoskr.dialects.tokens import Tokens, tokens_in


class Frame(Struct):
    """An event to send. `data` is JSON, or a string that is sent as it is."""

    data: Json
    name: str = ""


class ReplyWriter(Protocol):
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
    speaker: Callable[[JsonObject], ReplyWriter] | None = None  # makes the writer of a reply, given the request's body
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
    is_log: bool = False  # its turns were rebuilt from an agent's log, so no server held a history or streamed a reply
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
    # A request's headers once its body has been edited, where they repeat parts of it. It takes the old and new body.
    headers_for_edit: Callable[[Headers, JsonObject, JsonObject], Headers] = lambda headers, old, new: headers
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
