"""A turn's request: what was sent, where each part of it came from, and what differs from the turn before.

An agent sends its whole history again in every turn, so bodies are not kept in memory. A `TurnRequest` keeps a digest
of each element, and reads its body again from the file when a caller needs the content.
"""

from functools import lru_cache
from typing import Literal, Self

from msgspec import Struct

from ratatoskr.core import jsontext
from ratatoskr.core.jsontext import Json
from ratatoskr.core.records import Request
from ratatoskr.core.resent import ResentJson
from ratatoskr.core.wire.headers import Headers
from ratatoskr.dialects.base import Dialect
from ratatoskr.dialects.demands import PARAMETERS, Demands, demands_of
from ratatoskr.dialects.elements import Element, ElementKind, HistoryHolder, Message, ParsedRequest, Section
from ratatoskr.dialects.generic import DIALECT as GENERIC
from ratatoskr.timeline.alignment import State
from ratatoskr.timeline.chooser import DialectChooser
from ratatoskr.timeline.digests import Digest, DigestedRequest, Digester
from ratatoskr.timeline.stamped import Stamped
from ratatoskr.timeline.stream import Stream

_REQUESTS_CACHED = 3
_MOST_UNSHARED = 32  # elements at the end of a list


class Origin(Struct, frozen=True, gc=False):
    """Where an element came from: the entry that began to stream it, or else the request that first held it."""

    turn: int
    position: int
    streamed: bool = False


class Change(Struct, gc=False):
    """An element of a request that differs from the turn before, or an earlier element that the request lacks."""

    state: State | Literal["dropped"]
    index: int  # among the request's elements; for a dropped one, that of the element before which it belongs
    was: Digest | None  # the earlier version, or what a doubled one repeats
    origin: Origin  # of `was`, or of the element itself if it is new


class _Elements(Struct):
    digests: list[Digest] = []
    origins: list[Origin] = []

    def cut(self, start: int, stop: int | None = None) -> "_Elements":
        return _Elements(self.digests[start:stop], self.origins[start:stop])


class ElementList:
    """The digests of some elements, each with its origin.

    A list never changes. One that starts like another shares that one's storage, which only grows. So the histories of
    all the turns of a conversation take about as much memory as the last of them. The last few elements are not shared,
    because the next request may replace them: many agents end each request with a reminder, and drop the old one.
    """

    __slots__ = ("_last", "_shared", "_shared_length")

    def __init__(self, digests: list[Digest], origins: list[Origin]) -> None:
        self._shared, self._shared_length = _NOTHING, 0
        self._last = _Elements(digests, origins)

    def __len__(self) -> int:
        return self._shared_length + len(self._last.digests)

    def digests(self, start: int = 0) -> list[Digest]:
        digests = self._shared.digests[start : self._shared_length]
        digests += self._last.digests[max(start - self._shared_length, 0) :]
        return digests

    def digest(self, index: int) -> Digest:
        shared = self._shared_length
        return self._shared.digests[index] if index < shared else self._last.digests[index - shared]

    def origin(self, index: int) -> Origin:
        shared = self._shared_length
        return self._shared.origins[index] if index < shared else self._last.origins[index - shared]

    def spliced(self, keep: int, digests: list[Digest], origins: list[Origin]) -> Self:
        """Return a list of the first `keep` of these elements, followed by the given ones."""
        if keep == len(self) and not digests:
            return self
        length = min(keep, self._shared_length)
        kept = self._last.cut(0, keep - length)
        result = type(self)(kept.digests + digests, kept.origins + origins)
        result._shared, result._shared_length = self._shared, length
        if (surplus := len(result._last.digests) - _MOST_UNSHARED) > 0:
            result._share(surplus)
        return result

    def _share(self, count: int) -> None:
        """Move some of the last elements to the shared storage, or to a copy if another list has put others there."""
        length, moved = self._shared_length, self._last.cut(0, count)
        present = self._shared.cut(length, length + count)
        if not length or present != moved.cut(0, len(present.digests)):
            self._shared = self._shared.cut(0, length)
        missing = moved.cut(len(self._shared.digests) - length)
        self._shared.digests += missing.digests
        self._shared.origins += missing.origins
        self._shared_length, self._last = length + count, self._last.cut(count)


_NOTHING = _Elements()
NO_ELEMENTS = ElementList([], [])


class TurnRequest(Struct, eq=False):
    """Every turn has one, as `turn.request`. The fields from `is_parsed` on are empty until a dialect has parsed it.

    Its elements are numbered in the order in which they were sent: first the `preamble`, then the `history` without
    the `inherited` part. `digests`, `element`, `origin` and `Change.index` all use those numbers.
    """

    _cache: "RequestCache"
    turn: int
    stream: Stream

    excerpt: str = ""  # the start of the body of a plain HTTP request

    is_parsed: bool = False
    position: int = -1  # at which it was parsed
    dialect: Dialect = GENERIC  # that parsed it, which may differ from the reply's
    model: str | None = None
    rpc_method: str = ""  # such as "tools/call"
    wants_stream: bool | None = None  # None if the request does not say
    prompt: str | None = None  # the last thing that a person said
    new_messages: list[Message] = []  # what it adds to the conversation
    new_elements: dict[int, Element] = {}  # some of `changes` by index, so that showing them need not read the body
    parameter_hashes: dict[str, int] = {}

    preamble: ElementList = NO_ELEMENTS  # the tools and system text with which it starts
    tools_from: "TurnRequest | None" = None  # the earlier request that has the tools, which a log lists only once
    history: ElementList = NO_ELEMENTS  # all else that the model was given
    held_by: HistoryHolder = "resent"
    inherited: int = 0  # how many elements of `history` the server kept from earlier turns, so that they were not sent

    previous: "TurnRequest | None" = None  # the request of the turn that this one continues
    changes: list[Change] = []  # in the order of the request, without the elements that are unchanged
    changed_parameters: list[str] = []  # those that were added, removed or altered
    # The first element that is not spelled as it was in the previous request, where a prompt cache must stop matching.
    # It is None if the request only adds to the end.
    diverges_at: int | None = None
    unchanged_history: int = 0  # how many elements start the previous request's history too, whatever the preamble

    # The request as HTTP.

    @property
    def record(self) -> Request:
        """The recorded request, without its body."""
        return self.stream.request

    @property
    def method(self) -> str:
        return self.stream.request.method

    @property
    def url(self) -> str:
        return self.stream.request.url

    @property
    def headers(self) -> Headers:
        return self.stream.request.headers

    @property
    def size(self) -> int:
        """The size of the body, in bytes."""
        return self.stream.request_size

    def body(self) -> bytes:
        return self.stream.request_body()

    # What is known without reading the body.

    @property
    def digests(self) -> list[Digest]:
        """One digest for each element. Callers share the list, so do not change it."""
        return self._cache.digests(self) if self.is_parsed else []

    @property
    def tools(self) -> dict[str, Digest]:
        """The tools on offer, by name."""
        if self.tools_from:
            return self.tools_from.tools
        return {digest.name: digest for digest in self.preamble.digests() if digest.kind == "tool"}

    @property
    def element_count(self) -> int:
        return len(self.preamble) + len(self.history) - self.inherited

    def digest(self, index: int) -> Digest:
        count = len(self.preamble)
        return self.preamble.digest(index) if index < count else self.history.digest(index - count + self.inherited)

    def has(self, kind: ElementKind) -> bool:
        return any(digest.kind == kind for digest in self.digests)

    def origin(self, index: int) -> Origin:
        count = len(self.preamble)
        return self.preamble.origin(index) if index < count else self.history.origin(index - count + self.inherited)

    def states(self) -> dict[int, State]:
        """The state of each element that is new or differs, by index."""
        return {change.index: change.state for change in self.changes if change.state != "dropped"}

    def dropped(self) -> list[Change]:
        return [change for change in self.changes if change.state == "dropped"]

    @property
    def shared_prefix(self) -> int | None:
        """How many elements start both this request and the previous one, which is the most that a cache can reuse."""
        if self.diverges_at is not None:
            return self.diverges_at
        previous = self.previous
        if previous is None or not previous.is_parsed or self.held_by == "none":
            return None
        if self.held_by == "kept":
            return None if self.dialect.is_log else len(previous.preamble)
        return len(previous.preamble) + len(previous.history)

    # The content. All of these may read the body again.

    def parse(self) -> ParsedRequest | None:
        """Parse the body afresh, with no cache and no digests. Return None if no dialect can read it."""
        return self._cache.parse(self.stream)

    @property
    def parsed(self) -> ParsedRequest:
        """What the dialect read from the body. It is empty if no dialect could."""
        return self._digested.parsed

    @property
    def json(self) -> Json:
        """The body as JSON, or None if it is not JSON."""
        return self._cache.json(self) if self.is_parsed else jsontext.loads_or(self.body())

    @property
    def elements(self) -> list[Element]:
        return self._digested.elements

    def element(self, index: int) -> Element:
        """Return one element, without building the others."""
        return self.new_elements.get(index) or self._digested.element(index)

    def message_of(self, index: int) -> tuple[Section, int]:
        """Return the section that holds an element, and the place of the element's message in that section."""
        return self._digested.message_of(index)

    def same_message(self, index: int) -> range:
        """Return the indexes of all the elements in the same message as this one."""
        return self._digested.same_message(index)

    @property
    def demands(self) -> Demands:
        """What the parameters demand of the reply, such as a schema or a limit on its length."""
        return self._cache.demands(self)

    def tool_definition(self, tool: Digest) -> Element:
        """Return one of `tools` in full. Its pointer may be that of another request: use `tool_pointer` for that."""
        return self._cache.tool_definition(self.tools_from or self, tool)

    def tool_pointer(self, tool: Digest) -> str:
        if self.tools_from:
            return self.tools_from.tool_pointer(tool)
        return self.element(self.preamble.digests().index(tool)).pointer

    def pointer_at(self, index: int) -> str:
        """Return the JSON Pointer of an element. Past the last element, it is where the next message would go."""
        if index < self.element_count:
            return self.element(index).pointer
        history = self.parsed.history_section
        return history.pointer_of(len(history.values)) if history else ""

    def pointer(self, change: Change) -> str:
        """Return the JSON Pointer of a changed element, or of the place where a dropped one belongs."""
        was = change.was
        if change.index < 0:  # an earlier request of a log holds it
            return ""
        if change.state != "dropped" or was is None or was.kind not in ("tool", "system"):
            return self.pointer_at(change.index)
        if change.index > len(self.preamble):
            return self.pointer_at(change.index)
        # Tools and system text may have fields of their own, so only a neighbour of the same kind shows the place.
        digests = self.digests
        for index in (change.index, change.index - 1):
            if 0 <= index < len(digests) and digests[index].kind == was.kind:
                return self.element(index).pointer
        earlier = self.as_sent_before(change)
        return earlier.pointer if earlier else ""

    def as_sent_before(self, change: Change) -> Element | None:
        """Return a changed or dropped element as the previous request had it, or else the one that first held it."""
        if change.was is None:
            return None
        request = self.previous
        if request is None or change.was not in request.digests:
            request = self._ancestor(change.origin.turn)
        if request and change.was in request.digests:
            return request.element(request.digests.index(change.was))
        return None

    def _ancestor(self, turn: int) -> "TurnRequest | None":
        request: TurnRequest | None = self
        while request and request.turn != turn:
            request = request.previous
        return request

    @property
    def _digested(self) -> DigestedRequest:
        return self._cache.digested(self) if self.is_parsed else DigestedRequest(ParsedRequest(), [])


class RequestCache:
    """Reads the requests of one recording again from the file, and keeps what is likely to be wanted next."""

    def __init__(self, choosers: Stamped[DialectChooser]) -> None:
        self.bodies = ResentJson()
        self.digester = Digester()
        self.digests = lru_cache(_REQUESTS_CACHED)(self._list_digests)
        self.digested = lru_cache(_REQUESTS_CACHED)(self._digest)
        self.json = lru_cache(1)(self._load_json)
        self._choosers = choosers
        # Most requests of a run have the same parameters and tools, so these are read from the first body only.
        self._demands: dict[frozenset[tuple[str, int]], Demands] = {frozenset(): Demands()}
        self._tools: dict[Digest, Element] = {}

    def parse(self, stream: Stream) -> ParsedRequest | None:
        chooser = self._choosers.at(stream.position)
        assert chooser
        found = chooser.parse_request(stream.request.url, stream.request_body(), self.bodies)
        return found[1] if found else None

    def demands(self, request: TurnRequest) -> Demands:
        key = frozenset(item for item in request.parameter_hashes.items() if item[0] in PARAMETERS)
        if key not in self._demands:
            self._demands[key] = demands_of(request.parsed.parameters)
        return self._demands[key]

    def tool_definition(self, request: TurnRequest, tool: Digest) -> Element:
        if tool not in self._tools:
            for index, digest in enumerate(request.preamble.digests()):
                if digest.kind == "tool":
                    self._tools[digest] = request.element(index)
        return self._tools[tool]

    def _digest(self, request: TurnRequest) -> DigestedRequest:
        return self.digester.digest(self.parse(request.stream) or ParsedRequest())

    @staticmethod
    def _list_digests(request: TurnRequest) -> list[Digest]:
        return request.preamble.digests() + request.history.digests(request.inherited)

    @staticmethod
    def _load_json(request: TurnRequest) -> Json:
        return jsontext.loads_or(request.body())
