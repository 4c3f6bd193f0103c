"""Choose the reply to a request, or say what was expected and how the request differed."""

import difflib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import lru_cache
from heapq import merge
from urllib.parse import unquote

from msgspec import Struct

from ratatoskr import jsontext
from ratatoskr.credentials.names import is_secret_name
from ratatoskr.jsondiff import ABSENT, common_prefix_length, first_change
from ratatoskr.jsontext import Json
from ratatoskr.safetext import safe_line
from ratatoskr.stub.fingerprints import MaskedStrings, content_of
from ratatoskr.stub.replies import Reply, WaitingReply
from ratatoskr.timeline.sameness import agrees
from ratatoskr.units import counted
from ratatoskr.wire.received import ReceivedRequest

_MOST_ROUTES_SHOWN = 3
_SHOWN_OF_A_VALUE = 60
_REMEMBERED_ROUTES = 256


class Miss(Struct):
    status: int
    message: str


class RouteReplies:
    """The replies for one method and path, in order, and indexed by their fingerprints."""

    def __init__(self, entries: list[WaitingReply]) -> None:
        self.entries = entries
        self.is_side = bool(entries) and all(entry.is_side for entry in entries)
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
    """All of a stub's replies, indexed so that finding one does not compare the request with each."""

    def __init__(self, entries: Sequence[WaitingReply]) -> None:
        self._entries = entries
        self._patterned = [at for at, entry in enumerate(entries) if not entry.exact_routes]
        self._exact: dict[tuple[str, str], list[int]] = defaultdict(list)
        for at, entry in enumerate(entries):
            for route in entry.exact_routes:
                self._exact[route].append(at)
        self.on_route = lru_cache(_REMEMBERED_ROUTES)(self._on_route)

    def choose(self, request: ReceivedRequest, *, loop: bool) -> Reply | Miss:
        """Take the first unused reply that the request fits, or say why there is none."""
        asked, route = f"{request.method} {request.path}", self.on_route(request.method, request.path)
        if not route.entries:
            return Miss(404, f"no reply for {asked}; {_expected(self._entries, asked)}")
        for entry in route.candidates(request):
            if not entry.used and entry.fits(request):
                return entry.take(request)
        fitting = [entry for entry in route.candidates(request) if entry.used and entry.fits(request)]
        if fitting and loop:
            for entry in fitting:
                entry.used = False
            return fitting[0].take(request)
        unused = next((entry for entry in route.entries if not entry.used), None)
        if fitting and not (unused and unused.kind == "recording"):
            replies = counted(len(fitting), "reply", "replies")
            return Miss(410, f"{fitting[0].kind} exhausted: {asked} has had its {replies}; --loop starts again")
        return Miss(404, f"no reply for this {asked}: {(unused or route.entries[0]).difference(request)}")

    def _on_route(self, method: str, path: str) -> RouteReplies:
        request = ReceivedRequest(method, path)
        patterned = [at for at in self._patterned if self._entries[at].is_on_route(request)]
        return RouteReplies(
            [self._entries[at] for at in merge(self._exact.get((method, unquote(path)), []), patterned)]
        )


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
    if change is None:
        return None
    pointer, recorded, got = change
    are_texts = isinstance(recorded, str) and isinstance(got, str)
    if are_texts and (same := common_prefix_length(recorded, got) - _SHOWN_OF_A_VALUE // 3) > 0:
        recorded, got = f"…{recorded[same:]}", f"…{got[same:]}"
    shown = "a credential" if got is not ABSENT and is_secret_name(pointer.rpartition("/")[2]) else _shown(got)
    return f"{what} has {shown}{f' at {pointer}' if pointer else ''}, where the recording has {_shown(recorded)}"


def _shown(value: Json) -> str:
    return "nothing" if value is ABSENT else safe_line(jsontext.dumps(value), _SHOWN_OF_A_VALUE)
