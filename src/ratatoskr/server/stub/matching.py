"""Choose the reply to a request, or say what was expected and how the request differed."""

import difflib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import lru_cache
from heapq import merge
from urllib.parse import unquote

from msgspec import Struct
from msgspec.structs import replace

from ratatoskr.core import jsontext
from ratatoskr.core.credentials.detector import without_known
from ratatoskr.core.credentials.names import is_distinctive, is_secret_name
from ratatoskr.core.credentials.requests import in_body, in_header, in_url
from ratatoskr.core.jsondiff import ABSENT, JsonChange, common_prefix_length, first_change
from ratatoskr.core.jsontext import Json
from ratatoskr.core.safetext import safe_line
from ratatoskr.core.units import counted
from ratatoskr.core.wire.received import ReceivedRequest
from ratatoskr.recording.masking import Masker
from ratatoskr.server.stub.content import ContentIndex, body_of
from ratatoskr.server.stub.fingerprints import MaskedStrings, content_of
from ratatoskr.server.stub.replies import Asker, Reply, WaitingReply
from ratatoskr.timeline.sameness import Sameness, agrees

_MOST_ROUTES_SHOWN = 3
_SHOWN_OF_A_VALUE = 60
_REMEMBERED_ROUTES = 256


class Miss(Struct):
    status: int
    message: str
    nearest: WaitingReply | None = None


class RouteReplies:
    """The replies for one method and path, in order, and indexed by their fingerprints."""

    def __init__(self, entries: list[WaitingReply]) -> None:
        self.entries = entries
        self.is_side = bool(entries) and all(entry.is_side for entry in entries)
        self.content: ContentIndex | None = None
        self._unindexed: list[int] = []
        self._index: dict[int, dict[MaskedStrings, dict[int, list[int]]]] = {}
        for at, entry in enumerate(entries):
            if entry.fingerprint:
                outline, masked, digest, _ = entry.fingerprint
                self._index.setdefault(outline, {}).setdefault(masked, {}).setdefault(digest, []).append(at)
            else:
                self._unindexed.append(at)

    def candidates(self, request: ReceivedRequest) -> Iterable[WaitingReply]:
        """In order, the replies that have the request's fingerprint or have none."""
        if not self._index:
            return self.entries
        content = content_of(request.query, request.body)
        indexed = self._index.get(content.outline, {})
        found = [digests.get(content.digest(masked), []) for masked, digests in indexed.items()]
        return (self.entries[at] for at in merge(self._unindexed, *found))


class WaitingReplies:
    """All of a stub's replies, indexed so that finding one does not compare the request with each.

    A message on a socket is always looked up by its content first, as concurrent turns take sockets in any order.
    """

    def __init__(self, entries: Sequence[WaitingReply], match: str = "path", ignore: Iterable[str] = ()) -> None:
        self.sameness = Sameness(ignore, same_server=True)
        self._match = match
        self._entries = entries
        self._patterned = [at for at, entry in enumerate(entries) if not entry.exact_routes]
        self._exact: dict[tuple[str, str], list[int]] = defaultdict(list)
        for at, entry in enumerate(entries):
            for route in entry.exact_routes:
                self._exact[route].append(at)
        self.on_route = lru_cache(_REMEMBERED_ROUTES)(self._on_route)

    def choose(self, request: ReceivedRequest, *, loop: bool, asker: Asker | None = None) -> Reply | Miss:
        """Take the first unused reply that the request fits, or say why there is none."""
        asked, route = f"{request.method} {request.path}".strip(), self.on_route(request.method, request.path)
        asker = asker or Asker()
        if not route.entries:
            return Miss(404, f"no reply for {asked}; {_expected(self._entries, asked)}")
        if self._match == "content" or asker.socket:
            return self._by_content(request, route, asker, asked, loop)
        candidates = route.candidates(request)
        for entry in (each for each in candidates if asker.host in ("", each.host) or not each.host):
            if not entry.used and entry.fits(request):
                return _taken(entry, request)
        fitting = [entry for entry in route.candidates(request) if entry.used and entry.fits(request)]
        if fitting and fitting[-1].is_reusable and not loop:
            return fitting[-1].take(request)
        if fitting and loop:
            for entry in fitting:
                entry.used = False
            return _taken(fitting[0], request)
        unused = next((entry for entry in route.entries if not entry.used), None)
        if fitting and not (unused and unused.kind == "recording"):
            return _exhausted(fitting, asked)
        return Miss(404, f"no reply for this {asked}: {(unused or route.entries[0]).difference(request)}")

    def content_on(self, request: ReceivedRequest) -> ContentIndex:
        route = self.on_route(request.method, request.path)
        route.content = route.content or ContentIndex(route.entries, self.sameness)
        return route.content

    def _by_content(
        self, request: ReceivedRequest, route: RouteReplies, asker: Asker, asked: str, loop: bool
    ) -> Reply | Miss:
        content = self.content_on(request)
        fitting = content.matching(request, asker)
        if not fitting or fitting[0].used:  # scripts, saved bodies and side channels wait for no request in particular
            fitting += [entry for entry in route.entries if entry not in content and entry.fits(request)]
        if not fitting and self._match == "path":
            fitting = [entry for entry in route.entries if entry.socket is asker.socket]
        if loop and all(entry.used for entry in fitting):
            for entry in fitting:
                entry.used = False
        if found := next((entry for entry in fitting if not entry.used), None):
            return _taken(found, request)
        if fitting:
            return fitting[-1].take(request) if fitting[-1].is_side else _exhausted(fitting, asked)
        nearest = content.nearest(request)
        if nearest and (difference := content.difference(nearest, request)):
            why = f"the nearest is {nearest.label}, but {describe_change(*difference)}"
            return Miss(404, f"no reply for this {asked}: {why}", nearest)
        return Miss(404, f"no reply for this {asked}: {route.entries[0].difference(request)}")

    def _on_route(self, method: str, path: str) -> RouteReplies:
        request = ReceivedRequest(method, path)
        patterned = [at for at in self._patterned if self._entries[at].is_on_route(request)]
        return RouteReplies(
            [self._entries[at] for at in merge(self._exact.get((method, unquote(path)), []), patterned)]
        )


def _taken(entry: WaitingReply, request: ReceivedRequest) -> Reply:
    return replace(entry.take(request), entry=entry)


def masked(message: str, request: ReceivedRequest) -> str:
    """A message about a request, without its credentials, even those that it quotes in part."""
    body = body_of(request).decode("utf-8", "replace")
    found = [*in_url(f"{request.path}?{request.query}"), *in_body(body)]
    found += [each for header in request.headers for each in in_header(*header)]
    masker = Masker()
    masker.headers(request.headers)
    return without_known(masker.text(message), {each.value for each in found if is_distinctive(each.value)})


def _exhausted(fitting: Sequence[WaitingReply], asked: str) -> Miss:
    replies = counted(len(fitting), "reply", "replies")
    return Miss(410, f"{fitting[0].kind} exhausted: {asked} has had its {replies}; --loop starts again", fitting[-1])


def _expected(entries: Sequence[WaitingReply], asked: str) -> str:
    routes = list(dict.fromkeys(entry.route for entry in entries if not entry.used))
    if not routes:
        return "no more requests were expected"
    nearest = difflib.get_close_matches(asked[:200], routes, _MOST_ROUTES_SHOWN, cutoff=0)
    more = f" (the nearest of {len(routes)} routes)" if len(routes) > len(nearest) else ""
    return f"expected {' or '.join(nearest)}{more}"


def body_difference(recorded: bytes, got: bytes) -> str | None:
    """JSON is compared as values, so key order and spacing do not count."""
    values = [jsontext.loads_or(body, ABSENT) for body in (recorded, got)]
    if ABSENT in values:
        values = [body.decode("utf-8", "backslashreplace") if body else ABSENT for body in (recorded, got)]
    return value_difference("the body", *values)


def value_difference(what: str, recorded: Json, got: Json) -> str | None:
    change = first_change(recorded, got, lambda _, a, b: isinstance(a, str) and isinstance(b, str) and agrees(a, b))
    return None if change is None else describe_change(what, change)


def describe_change(what: str, change: JsonChange) -> str:
    pointer, recorded, got = change
    are_texts = isinstance(recorded, str) and isinstance(got, str)
    if are_texts and (same := common_prefix_length(recorded, got) - _SHOWN_OF_A_VALUE // 3) > 0:
        recorded, got = f"…{recorded[same:]}", f"…{got[same:]}"
    shown = "a credential" if got is not ABSENT and is_secret_name(pointer.rpartition("/")[2]) else _shown(got)
    return f"{what} has {shown}{f' at {pointer}' if pointer else ''}, where the recording has {_shown(recorded)}"


def _shown(value: Json) -> str:
    return "nothing" if value is ABSENT else safe_line(jsontext.dumps(value), _SHOWN_OF_A_VALUE)
