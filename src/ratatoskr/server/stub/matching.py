"""Choose the reply to a request, or say what was expected and how the request differed.

`Matcher` narrows the replies to those on the request's route. An index of that route then lists the ones that fit:
`OrderIndex` for `--match path` and `--match body`, and `ContentIndex` for `--match content` and for socket messages.
Which of those is played, and what happens when all are used, is decided in `Matcher.choose` alone.

Both indexes try the next reply in order first. Only if that does not fit do they look further, with a `Shortlist`.
"""

import difflib
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, lru_cache
from heapq import merge
from itertools import chain, islice
from urllib.parse import unquote

from msgspec.structs import replace

from ratatoskr.core.credentials.detector import keys_in_environment, without_known
from ratatoskr.core.credentials.names import is_distinctive
from ratatoskr.core.credentials.requests import in_body, in_header, in_url
from ratatoskr.core.errors import RatatoskrError
from ratatoskr.core.units import counted
from ratatoskr.core.wire.codings import plain_body
from ratatoskr.core.wire.received import ReceivedRequest
from ratatoskr.recording.masking import Masker
from ratatoskr.server.stub.replies import Miss, Reply, RequestContext, WaitingReply
from ratatoskr.server.stub.shortlist import Shortlist
from ratatoskr.timeline.comparison.comparer import Asked, Comparison, Difference
from ratatoskr.timeline.comparison.report import describe_differences

_MOST_MISFITS = 64  # recorded requests that are compared with one request in vain
_MOST_RIVALS = 8  # that are compared to find the closest
_MOST_ROUTES_SHOWN = 3
_REMEMBERED_ROUTES = 256
_STEP_THAT_MAY_VARY = re.compile(r"[^/]*\d[^/]*|[^/]{16,}")


def _those_that_fit(entries: Iterable[WaitingReply], fits: Callable[[WaitingReply], bool]) -> Iterator[WaitingReply]:
    misfits = 0
    for entry in entries:
        if fits(entry):
            yield entry
        elif (misfits := misfits + 1) == _MOST_MISFITS:
            return


class OrderIndex:
    """Finds the replies of one route in their own order."""

    def __init__(self, entries: list[WaitingReply], *, compares_bodies: bool) -> None:
        self._entries = entries
        self._positions = {entry: at for at, entry in enumerate(entries)}
        self._others = [entry for entry in entries if not (compares_bodies and entry.has_a_request)]
        self._shortlist = Shortlist([entry for entry in entries if compares_bodies and entry.has_a_request])

    def fitting(self, request: ReceivedRequest, context: RequestContext) -> list[WaitingReply]:
        """The first unused reply that fits, or else all the used ones that do."""

        def is_waiting(entry: WaitingReply) -> bool:
            return not entry.used and not (context.host and entry.host and entry.host != context.host)

        def fits(entry: WaitingReply) -> bool:
            return entry.fits(request)

        first = next(filter(is_waiting, self._entries), None)
        if first and fits(first):
            return [first]
        asked = asked_in(request)
        likely = filter(is_waiting, self._shortlist.likeliest(asked, used=False))
        found = [*islice(_those_that_fit(likely, fits), 1), *islice(filter(fits, filter(is_waiting, self._others)), 1)]
        if not found:
            found += _those_that_fit(self._shortlist.likeliest(asked, used=True), fits)
            found += [entry for entry in self._others if entry.used and fits(entry)]
        return sorted(found, key=self._positions.__getitem__)

    def note_taken(self, entry: WaitingReply) -> None:
        """It keeps no count."""

    def may_repeat(self, entry: WaitingReply) -> bool:
        return entry.is_reusable

    def expects_another_request(self) -> bool:
        """Whether a recorded reply is still waiting. If so, how the request differs from that one says most."""
        unused = self._first_unused()
        return unused is not None and unused.kind == "recording"

    def miss(self, request: ReceivedRequest, context: RequestContext) -> Miss:
        return Miss(404, str((self._first_unused() or self._entries[0]).difference(request)))

    def _first_unused(self) -> WaitingReply | None:
        return next((entry for entry in self._entries if not entry.used), None)


class ContentIndex:
    """Finds the replies of one route by what their requests say, in whatever order the new requests come."""

    def __init__(self, entries: list[WaitingReply], hosts: set[str], *, falls_back_to_order: bool) -> None:
        self._entries, self._hosts, self._falls_back_to_order = entries, hosts, falls_back_to_order
        self._recorded = [entry for entry in entries if entry.has_a_request]
        self._others = [entry for entry in entries if not entry.has_a_request]  # scripts, saved bodies, side channels
        self._shortlist = Shortlist(self._recorded)
        self._comparisons: dict[WaitingReply, Comparison] = {}  # with the latest request

    def fitting(self, request: ReceivedRequest, context: RequestContext) -> list[WaitingReply]:
        """The best unused reply that fits, or else all the used ones that do."""
        asked, self._comparisons = asked_in(request), {}

        def fits(entry: WaitingReply) -> bool:
            if entry not in self._comparisons:
                self._comparisons[entry] = entry.compare(asked, stop_early=True)
            return self._comparisons[entry].is_same and entry.resumes_after == request.header("last-event-id")

        if best := next(_those_that_fit(self._candidates(asked, context), fits), None):
            if self._comparisons[best].looseness:  # what was passed over may be all that tells two requests apart
                rivals = filter(fits, islice(self._candidates(asked, context), _MOST_RIVALS))
                best = min([best, *rivals], key=lambda entry: self._comparisons[entry].looseness)
            return [best]
        found = list(_those_that_fit(self._likeliest(asked, context, used=True), fits))
        found += [entry for entry in self._others if entry.fits(request)]
        if not found and self._falls_back_to_order:
            return [entry for entry in self._entries if entry.socket is context.socket]
        return found

    def note_taken(self, entry: WaitingReply) -> None:
        comparison = self._comparisons.get(entry)
        if entry.comparer and comparison and comparison.is_same:
            entry.comparer.accept(comparison)

    def may_repeat(self, entry: WaitingReply) -> bool:
        return entry.is_side

    def expects_another_request(self) -> bool:
        """Requests may come in any order, so none is the next."""
        return False

    def miss(self, request: ReceivedRequest, context: RequestContext) -> Miss:
        """Say how the request differs from the recorded one that is most like it."""
        asked = masked(request)
        unused = islice(self._candidates(asked, context), _MOST_RIVALS)
        candidates = dict.fromkeys([*unused, *islice(self._likeliest(asked, context, used=True), 2)])
        if not candidates:
            first = self._entries[0]
            return Miss(404, first.difference(request) or f"{first.label} was sent to {first.host}")
        compared = {entry: entry.compare(asked).differences for entry in candidates}
        nearest = min(compared, key=lambda entry: _changed_characters(compared[entry]))
        if differences := compared[nearest]:
            why = describe_differences(differences)
        else:
            why = nearest.difference(request) or "it differs in or around a credential"
        return Miss(404, f"the nearest is {nearest.label}, but {why}", nearest, differences=differences)

    def _candidates(self, asked: Asked, context: RequestContext) -> Iterator[WaitingReply]:
        """The unused replies: first the next in order on this socket or route, and then the likeliest."""
        waiting = (entry for entry in self._recorded if not entry.used and entry.socket is context.socket)
        next_in_order = islice((entry for entry in waiting if self._is_for_this_host(entry, context)), 1)
        return chain(next_in_order, self._likeliest(asked, context, used=False))

    def _likeliest(self, asked: Asked, context: RequestContext, *, used: bool) -> Iterator[WaitingReply]:
        likely = self._shortlist.likeliest(asked, used=used)
        return (entry for entry in likely if self._is_for_this_host(entry, context))

    def _is_for_this_host(self, entry: WaitingReply, context: RequestContext) -> bool:
        """A model's base URL may point at a host that the recording does not know. A tool's URL may not change."""
        if not (context.host and entry.host) or entry.host == context.host:
            return True
        return not entry.is_a_tools and context.host not in self._hosts


def _changed_characters(differences: list[Difference]) -> int:
    segments = (segment for difference in differences for segment in difference.segments)
    return sum(len(segment.text) for segment in segments if segment.kind != "same")


class RouteReplies:
    """The replies for one method and path, in order. Each index is built when it is first needed."""

    def __init__(self, entries: list[WaitingReply], hosts: set[str], match: str) -> None:
        self.entries, self._hosts, self._match = entries, hosts, match
        self.is_side = bool(entries) and all(entry.is_side for entry in entries)

    @cached_property
    def by_order(self) -> OrderIndex:
        return OrderIndex(self.entries, compares_bodies=self._match == "body")

    @cached_property
    def by_content(self) -> ContentIndex:
        return ContentIndex(self.entries, self._hosts, falls_back_to_order=self._match == "path")

    def index_for(self, context: RequestContext) -> OrderIndex | ContentIndex:
        """A message on a socket is always looked up by content, since concurrent turns take sockets in any order."""
        return self.by_content if self._match == "content" or context.socket else self.by_order


class Matcher:
    """Hands out replies. `match` is `path`, `body` or `content`. With `loop`, used replies start again."""

    def __init__(self, entries: Sequence[WaitingReply], match: str = "path", *, loop: bool = False) -> None:
        self._entries, self._match, self._loops = entries, match, loop
        self._hosts = {entry.host for entry in entries}
        self._patterned = [at for at, entry in enumerate(entries) if not entry.exact_routes]
        self._exact: dict[tuple[str, str], list[int]] = defaultdict(list)
        for at, entry in enumerate(entries):
            for route in entry.exact_routes:
                self._exact[route].append(at)
        self.on_route = lru_cache(_REMEMBERED_ROUTES)(self._on_route)

    def choose(self, request: ReceivedRequest, context: RequestContext) -> Reply | Miss:
        """Take the best unused reply that the request fits, or say why there is none."""
        try:
            found = self._choose(request, context)
            if isinstance(found, Miss) and self._loops:  # it may be the client's next run, with ids of its own
                for comparer in {entry.comparer for entry in self._entries if entry.comparer}:
                    comparer.start_again()
                found = self._choose(request, context)
        except RatatoskrError as error:  # the recording was overwritten
            return Miss(404, str(error))
        return found

    def _choose(self, request: ReceivedRequest, context: RequestContext) -> Reply | Miss:
        name = f"{request.method} {request.path}".strip()
        route = self.on_route(request.method, request.path)
        if self._match == "content" and all(entry.has_a_request and entry.exact_routes for entry in route.entries[:1]):
            route = self._alike_routes.get(_outline(request.method, unquote(request.path)), route)
        if not route.entries:
            return Miss(404, f"no reply for {name}; {_expected_routes(self._entries, name)}")
        index = route.index_for(context)
        fitting = index.fitting(request, context)
        if self._loops and all(entry.used for entry in fitting):
            for entry in fitting:
                entry.used = False
        chosen = next((entry for entry in fitting if not entry.used), None)
        if chosen is None and fitting and index.may_repeat(fitting[-1]):
            chosen = fitting[-1]
        if chosen:
            index.note_taken(chosen)
            return _take(chosen, request, context)
        if fitting and not index.expects_another_request():
            return _exhausted(fitting, name)
        miss = index.miss(request, context)
        return replace(miss, message=f"no reply for this {name}: {miss.message}")

    def _on_route(self, method: str, path: str) -> RouteReplies:
        request = ReceivedRequest(method, path)
        patterned = [at for at in self._patterned if self._entries[at].is_on_route(request)]
        places = merge(self._exact.get((method, unquote(path)), []), patterned)
        return RouteReplies([self._entries[at] for at in places], self._hosts, self._match)

    @cached_property
    def _alike_routes(self) -> dict[tuple[str, str], RouteReplies]:
        """A path may hold the date or a fresh id. So those that have such a step in the same place are one route."""
        grouped: dict[tuple[str, str], list[WaitingReply]] = defaultdict(list)
        for entry in self._entries:
            for outline in {_outline(*route) for route in entry.exact_routes if entry.has_a_request}:
                grouped[outline].append(entry)
        return {
            outline: RouteReplies(entries, self._hosts, self._match)
            for outline, entries in grouped.items()
            if outline not in self._exact
        }


def _outline(method: str, path: str) -> tuple[str, str]:
    """For example, /v1/orders/* for /v1/orders/1041. The version of an API is not a step that varies."""
    steps = (step if re.fullmatch(r"v\d\w*", step) else _STEP_THAT_MAY_VARY.sub("*", step) for step in path.split("/"))
    return method, "/".join(steps)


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


def asked_in(request: ReceivedRequest) -> Asked:
    return Asked(request.path, request.query, body_of(request))


def masked(request: ReceivedRequest) -> Asked:
    """The request as it would be recorded. A word diff could cut a credential into pieces that no mask would find."""
    masker = Masker(keys_in_environment())
    masker.headers(request.headers)
    path, _, query = masker.url(f"{request.path}?{request.query}").partition("?")
    return Asked(path, query, masker.body(body_of(request)))
