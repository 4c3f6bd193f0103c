"""Choose the reply to a request, or say what was expected and how the request differed.

`Matcher` narrows the replies to those on the request's route. An index of that route then lists the ones that fit:
`OrderIndex` for `--match path` and `--match body`, and `ContentIndex` for `--match content` and for socket messages.
Which of those is played, and what happens when all are used, is decided in `Matcher.choose` alone.
"""

import difflib
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property, lru_cache
from heapq import merge
from itertools import islice
from urllib.parse import unquote

from msgspec.structs import replace

from ratatoskr.core import jsontext
from ratatoskr.core.credentials.detector import MASK, without_known
from ratatoskr.core.credentials.names import is_distinctive, is_secret_name
from ratatoskr.core.credentials.requests import in_body, in_header, in_url
from ratatoskr.core.jsondiff import ABSENT, JsonChange, common_prefix_length, excerpt
from ratatoskr.core.jsontext import Json
from ratatoskr.core.safetext import safe_line
from ratatoskr.core.units import counted
from ratatoskr.core.wire.codings import plain_body
from ratatoskr.core.wire.received import ReceivedRequest
from ratatoskr.recording.masking import Masker
from ratatoskr.server.stub.replies import Miss, Reply, RequestContext, WaitingReply
from ratatoskr.timeline.comparison import REPLAY, MaskedStrings, RequestComparer, comparable, flattened, query_values

_MOST_COMPARED = 32  # recorded requests that are compared in full with one request
_MOST_ROUTES_SHOWN = 3
_SHOWN_OF_A_VALUE = 60
_REMEMBERED_ROUTES = 256


class OrderIndex:
    """Finds the replies of one route in their own order. Under `--match body` their fingerprints narrow the search."""

    def __init__(self, entries: list[WaitingReply]) -> None:
        self._entries = entries
        self._unindexed: list[int] = []
        self._index: dict[int, dict[MaskedStrings, dict[int, list[int]]]] = {}
        for at, entry in enumerate(entries):
            if entry.fingerprint:
                outline, masked, strings, _ = entry.fingerprint
                self._index.setdefault(outline, {}).setdefault(masked, {}).setdefault(strings, []).append(at)
            else:
                self._unindexed.append(at)

    def fitting(self, request: ReceivedRequest, context: RequestContext) -> list[WaitingReply]:
        """The first unused reply that fits, or else all the used ones that do."""
        for entry in self._candidates(request):
            if entry.used or _is_for_another_host(entry, context):
                continue
            if entry.fits(request):
                return [entry]
        return [entry for entry in self._candidates(request) if entry.used and entry.fits(request)]

    def may_repeat(self, entry: WaitingReply) -> bool:
        return entry.is_reusable

    def expects_another_request(self) -> bool:
        """Whether a recorded reply is still waiting. If so, how the request differs from that one says most."""
        unused = self._first_unused()
        return unused is not None and unused.kind == "recording"

    def why_none_fits(self, request: ReceivedRequest) -> str | None:
        return (self._first_unused() or self._entries[0]).difference(request)

    def _first_unused(self) -> WaitingReply | None:
        return next((entry for entry in self._entries if not entry.used), None)

    def _candidates(self, request: ReceivedRequest) -> Iterable[WaitingReply]:
        """In order, the replies that have the request's fingerprint or have none."""
        if not self._index:
            return self._entries
        flat = flattened(request.query, body_of(request))
        indexed = self._index.get(flat.outline, {})
        found = [by_strings.get(flat.hash_of_strings(masked), []) for masked, by_strings in indexed.items()]
        return (self._entries[at] for at in merge(self._unindexed, *found))


def _is_for_another_host(entry: WaitingReply, context: RequestContext) -> bool:
    return bool(context.host and entry.host) and entry.host != context.host


class ContentIndex:
    """Finds the replies of one route by what their requests say, in whatever order the new requests come.

    It keeps hashes, and reads a recorded body again only to tell close ones apart.
    """

    def __init__(self, entries: list[WaitingReply], comparer: RequestComparer, *, falls_back_to_order: bool) -> None:
        self._entries, self._comparer, self._falls_back_to_order = entries, comparer, falls_back_to_order
        self._body_hashes: dict[WaitingReply, int] = {}
        self._by_parts: dict[int, list[WaitingReply]] = defaultdict(list)
        self._masked: dict[int, list[WaitingReply]] = defaultdict(list)  # by how many parts they have
        for entry in entries:
            if (body := entry.recorded_body()) is not None:
                parts = comparer.part_hashes(body)
                self._body_hashes[entry] = hash(body)
                self._by_parts[hash(parts)].append(entry)
                if b"[masked" in body and MASK.search(body.decode("latin-1")):
                    self._masked[len(parts)].append(entry)

    def fitting(self, request: ReceivedRequest, context: RequestContext) -> list[WaitingReply]:
        """All the replies that fit, the best first."""
        found = self._with_same_content(request, context)
        if not found or found[0].used:  # scripts, saved bodies and side channels wait for no request in particular
            found += [entry for entry in self._entries if entry not in self._body_hashes and entry.fits(request)]
        if not found and self._falls_back_to_order:
            return [entry for entry in self._entries if entry.socket is context.socket]
        return found

    def may_repeat(self, entry: WaitingReply) -> bool:
        return entry.is_side

    def expects_another_request(self) -> bool:
        """Requests may come in any order, so none is the next."""
        return False

    def why_none_fits(self, request: ReceivedRequest) -> str | None:
        nearest = self._nearest(request)
        if nearest and (difference := self._difference(nearest, request)):
            return f"the nearest is {nearest.label}, but {describe_change(*difference)}"
        return self._entries[0].difference(request)

    def was_recorded_otherwise(self, entry: WaitingReply, body: bytes) -> bool:
        """Whether the reply's request is in the index, and was not these very bytes."""
        return self._body_hashes.get(entry, hash(body)) != hash(body)

    def changes(self, entry: WaitingReply, got: Json) -> Iterator[JsonChange]:
        """Where a body is not equal to the recorded one, whether or not that is allowed."""
        return self._comparer.changes(comparable(entry.recorded_body() or b""), got)

    def _with_same_content(self, request: ReceivedRequest, context: RequestContext) -> list[WaitingReply]:
        body = body_of(request)
        parts = self._comparer.part_hashes(body)
        found = [entry for entry in self._by_parts.get(hash(parts), ()) if not self._head_difference(entry, request)]
        if all(entry.used for entry in found):  # no hash can find a request with a mask, so those are compared
            masked = sorted(self._masked.get(len(parts), ()), key=lambda entry: entry.used)
            found += islice((entry for entry in masked if not self._difference(entry, request)), 1)
        return self._best_first(found, body, context)

    def _best_first(self, found: list[WaitingReply], body: bytes, context: RequestContext) -> list[WaitingReply]:
        def drawbacks(entry: WaitingReply) -> tuple[bool, ...]:
            is_elsewhere = bool(context.host) and entry.host != context.host
            is_on_another_socket = entry.socket is not context.socket
            return entry.used, is_elsewhere, is_on_another_socket, self.was_recorded_otherwise(entry, body)

        found.sort(key=drawbacks)
        tied = [entry for entry in found[:_MOST_COMPARED] if drawbacks(entry) == drawbacks(found[0])]
        if len(tied) > 1 and self.was_recorded_otherwise(found[0], body):
            # They may differ only in a date, and the date may be just what they ask about.
            got = comparable(body)
            best = min(tied, key=lambda entry: len(list(self.changes(entry, got))))
            found.remove(best)
            found.insert(0, best)
        return found

    def _nearest(self, request: ReceivedRequest) -> WaitingReply | None:
        """Of the next unused replies and the last used ones, the one whose request has the fewest other parts."""
        parts = Counter(self._comparer.part_hashes(body_of(request)))

        def distance(entry: WaitingReply) -> int:
            own = Counter(self._comparer.part_hashes(entry.recorded_body() or b""))
            return (own - parts).total() + (parts - own).total()

        unused = [entry for entry in self._body_hashes if not entry.used]
        used = [entry for entry in self._body_hashes if entry.used]
        return min(unused[:_MOST_COMPARED] + used[-_MOST_COMPARED:], key=distance, default=None)

    def _difference(self, entry: WaitingReply, request: ReceivedRequest) -> tuple[str, JsonChange] | None:
        """The name of the part of the request that holds the first difference, and that difference."""
        recorded, got = comparable(entry.recorded_body() or b""), comparable(body_of(request))
        change = self._comparer.first_difference(recorded, got)
        return ("the body", change) if change else self._head_difference(entry, request)

    def _head_difference(self, entry: WaitingReply, request: ReceivedRequest) -> tuple[str, JsonChange] | None:
        if (last_id := request.header("last-event-id")) != entry.resumes_after:
            return "Last-Event-ID", JsonChange("", entry.resumes_after or ABSENT, last_id or ABSENT)
        if entry.query == request.query:
            return None
        change = self._comparer.first_difference(query_values(entry.query), query_values(request.query))
        return ("the query", change) if change else None


class RouteReplies:
    """The replies for one method and path, in order. Each index is built when it is first needed."""

    def __init__(self, entries: list[WaitingReply], comparer: RequestComparer, match: str) -> None:
        self.entries, self._comparer, self._match = entries, comparer, match
        self.is_side = bool(entries) and all(entry.is_side for entry in entries)

    @cached_property
    def by_order(self) -> OrderIndex:
        return OrderIndex(self.entries)

    @cached_property
    def by_content(self) -> ContentIndex:
        return ContentIndex(self.entries, self._comparer, falls_back_to_order=self._match == "path")

    def index_for(self, context: RequestContext) -> OrderIndex | ContentIndex:
        """A message on a socket is always looked up by content, since concurrent turns take sockets in any order."""
        return self.by_content if self._match == "content" or context.socket else self.by_order


class Matcher:
    """Hands out replies. `match` is `path`, `body` or `content`. With `loop`, used replies start again."""

    def __init__(
        self, entries: Sequence[WaitingReply], match: str = "path", ignore: Iterable[str] = (), *, loop: bool = False
    ) -> None:
        self.comparer = RequestComparer(REPLAY, ignore)
        self._entries, self._match, self._loops = entries, match, loop
        self._patterned = [at for at, entry in enumerate(entries) if not entry.exact_routes]
        self._exact: dict[tuple[str, str], list[int]] = defaultdict(list)
        for at, entry in enumerate(entries):
            for route in entry.exact_routes:
                self._exact[route].append(at)
        self.on_route = lru_cache(_REMEMBERED_ROUTES)(self._on_route)

    def choose(self, request: ReceivedRequest, context: RequestContext) -> Reply | Miss:
        """Take the best unused reply that the request fits, or say why there is none."""
        name = f"{request.method} {request.path}".strip()
        route = self.on_route(request.method, request.path)
        if not route.entries:
            return Miss(404, f"no reply for {name}; {_expected_routes(self._entries, name)}")
        index = route.index_for(context)
        fitting = index.fitting(request, context)
        if self._loops and all(entry.used for entry in fitting):
            for entry in fitting:
                entry.used = False
        if unused := next((entry for entry in fitting if not entry.used), None):
            return _take(unused, request, context)
        if fitting and index.may_repeat(fitting[-1]):
            return _take(fitting[-1], request, context)
        if fitting and not index.expects_another_request():
            return _exhausted(fitting, name)
        return Miss(404, f"no reply for this {name}: {index.why_none_fits(request)}")

    def _on_route(self, method: str, path: str) -> RouteReplies:
        request = ReceivedRequest(method, path)
        patterned = [at for at in self._patterned if self._entries[at].is_on_route(request)]
        places = merge(self._exact.get((method, unquote(path)), []), patterned)
        return RouteReplies([self._entries[at] for at in places], self.comparer, self._match)


def _take(entry: WaitingReply, request: ReceivedRequest, context: RequestContext) -> Reply:
    if context.socket and entry.socket:  # the connection's next message most likely follows this one
        context.socket = entry.socket
    return replace(entry.take(request), entry=entry)


def _exhausted(fitting: Sequence[WaitingReply], name: str) -> Miss:
    replies = counted(len(fitting), "reply", "replies")
    return Miss(410, f"{fitting[0].kind} exhausted: {name} has had its {replies}; --loop starts again", fitting[-1])


def _expected_routes(entries: Sequence[WaitingReply], name: str) -> str:
    routes = list(dict.fromkeys(entry.route for entry in entries if not entry.used))
    if not routes:
        return "no more requests were expected"
    nearest = difflib.get_close_matches(name[:200], routes, _MOST_ROUTES_SHOWN, cutoff=0)
    more = f" (the nearest of {len(routes)} routes)" if len(routes) > len(nearest) else ""
    return f"expected {' or '.join(nearest)}{more}"


def body_of(request: ReceivedRequest) -> bytes:
    """The request's body with any compression undone."""
    return plain_body(request.headers, request.body)[0]


def without_credentials(message: str, request: ReceivedRequest) -> str:
    """A message about a request, with the request's credentials masked, even those that it quotes in part."""
    body = body_of(request).decode("utf-8", "replace")
    found = [*in_url(f"{request.path}?{request.query}"), *in_body(body)]
    found += [secret for header in request.headers for secret in in_header(*header)]
    masker = Masker()
    masker.headers(request.headers)
    return without_known(masker.text(message), {secret.value for secret in found if is_distinctive(secret.value)})


def describe_change(what: str, change: JsonChange) -> str:
    """For example: the body has "elm" at /q, where the recording has "oak"."""
    pointer, recorded, got = change
    are_texts = isinstance(recorded, str) and isinstance(got, str)
    if are_texts and (same := common_prefix_length(recorded, got) - _SHOWN_OF_A_VALUE // 3) > 0:
        recorded, got = excerpt(recorded, same), excerpt(got, same)
    shown = "a credential" if got is not ABSENT and is_secret_name(pointer.rpartition("/")[2]) else _shown(got)
    place = f" at {pointer}" if pointer else ""
    return f"{what} has {shown}{place}, where the recording has {_shown(recorded)}"


def _shown(value: Json) -> str:
    return "nothing" if value is ABSENT else safe_line(jsontext.dumps(value), _SHOWN_OF_A_VALUE)
