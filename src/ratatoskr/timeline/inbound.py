"""Find the request that a server was answering when it sent one of its own.

Theory of operation

The recorder marks each request to a server that the command started, such as a gateway or the service under test.
While such an *inbound* request is open, whatever that server sends is *outbound*, and may be caused by it.

A gateway's inbound and outbound requests both ask a model, and they hold the same conversation. Digests are the same
in every dialect, so the pair is found even if the gateway translates, retries or falls back to another vendor.

A service makes requests of its own design. If it is answering only one inbound request, that is the cause. Otherwise
the cause is the one that shares a trace id or a user's name with the outbound request, or else the most text. If
several are left, the caller is given all of them, and nothing is guessed.

A HAR file has no such marks. There `UnmarkedRequests` goes by time and content alone.
"""

from collections import deque
from collections.abc import Hashable
from itertools import islice

from msgspec import Struct

from ratatoskr.core.records import Request, header_value
from ratatoskr.dialects.hosts import host_of
from ratatoskr.dialects.identity import trace_named
from ratatoskr.dialects.vendors import is_a_retry, vendor_at
from ratatoskr.timeline.chooser import server_of
from ratatoskr.timeline.digests import DISTINCTIVE, DigestedRequest
from ratatoskr.timeline.running_calls import best_of
from ratatoskr.timeline.turn import Identity, Turn
from ratatoskr.timeline.values import Values, size_of

_MOST_OPEN = 256
_MOST_UNMARKED = 16


class _Inbound(Struct, eq=False):
    turn: Turn
    values: Values  # what the server may pass on
    conversation: frozenset[Hashable]  # if it asks a model: the meanings and ids in its history
    preamble: frozenset[Hashable]  # and its tools' names and system text
    may_have_caused_more: bool = False  # it was one of several that fitted an outbound request

    @property
    def record(self) -> Request:
        return self.turn.request.record


class InboundRequests:
    """The open requests to the program's own servers."""

    def __init__(self) -> None:
        self._open: deque[_Inbound] = deque(maxlen=_MOST_OPEN)
        self._clients: set[int | None] = set()  # the processes that have sent such requests
        self._forwarded_models: set[tuple[str, str | None]] = set()  # with the gateway's host and port

    def add(self, turn: Turn, values: Values, request: DigestedRequest | None, position: int) -> None:
        """A request to one of the program's servers was placed. `request` is given if it asks a model."""
        conversation, preamble = _contents(request) if request else (frozenset(), frozenset())
        self._open.append(_Inbound(turn, values, conversation, preamble))
        self._clients.add(turn.request.record.process)
        if _model_at_gateway(turn) in self._forwarded_models:  # it is not paid for, even if a cache answers it
            turn.passed_on = position

    def any_open(self, position: int) -> bool:
        self._open = deque((one for one in self._open if one.turn.status_at(position) == "streaming"), _MOST_OPEN)
        return bool(self._open)

    def forwarded_by(self, turn: Turn, request: DigestedRequest, identity: Identity, position: int) -> list[Turn]:
        """Return the inbound requests that this request to a model may pass on, the likeliest first."""
        record, (conversation, preamble) = turn.request.record, _contents(request)

        def fits(inbound: _Inbound) -> bool:
            if not inbound.conversation or identity.names_another_user_than(inbound.turn.identity):
                return False
            if inbound.conversation & conversation:
                return self._may_be_worker(record, inbound) or _is_server(record, inbound)
            return _is_server(record, inbound) and bool(inbound.preamble & preamble)  # it has changed every message

        def rank(inbound: _Inbound) -> tuple[bool, int, int, int, bool]:
            shared, different = inbound.conversation & conversation, inbound.conversation ^ conversation
            tries = inbound.turn.tries(position)
            is_waiting = all(sent.has_failed(position) for sent in tries)
            return (
                _shares_a_trace(record, inbound),
                len(shared) - len(different),
                len(inbound.preamble & preamble) - len(inbound.preamble ^ preamble),
                len(set(identity.user) & set(inbound.turn.identity.user)),
                is_waiting and (bool(tries) or not is_a_retry(record.headers)),
            )

        best = best_of([inbound for inbound in self._at_other_servers(record) if fits(inbound)], rank)
        if best:
            self._forwarded_models.add(_model_at_gateway(best[0].turn))
        return [inbound.turn for inbound in best]

    def served_by(self, turn: Turn, values: Values, identity: Identity, request: DigestedRequest | None) -> list[Turn]:
        """Return the inbound request that caused a request, or several that may have, or none."""
        record, names = turn.request.record, Values([identity.user, identity.conversation])
        others = [inbound for inbound in self._at_other_servers(record) if not _is_a_stub(inbound)]

        def rank(inbound: _Inbound) -> tuple[bool, int, int]:
            named, quoted = names.found_in(inbound.values), inbound.values.found_in(values)
            return _shares_a_trace(record, inbound), size_of(named), size_of(quoted)

        def is_proved(inbound: _Inbound) -> bool:
            has_trace, named, quoted = rank(inbound)
            return has_trace or named + quoted >= DISTINCTIVE

        fitting = [inbound for inbound in others if _is_server(record, inbound)]
        fitting = fitting or [one for one in others if self._may_be_worker(record, one) and is_proved(one)]
        best = best_of(fitting, rank)
        if len(best) > 1 and request:
            # Several users ask the same question, and all but one have been seen to reach the model.
            left = [inbound for inbound in best if not _has_sent(inbound.turn, request)]
            if len(left) == 1 and not left[0].may_have_caused_more:
                return [left[0].turn]
            for inbound in best:
                inbound.may_have_caused_more = True
        return [inbound.turn for inbound in best]

    def _at_other_servers(self, record: Request) -> list[_Inbound]:
        """A server does not call itself, so a request to the same one is from another client."""
        server = server_of(record.url)
        return [inbound for inbound in self._open if server_of(inbound.record.url) != server]

    def _may_be_worker(self, record: Request, inbound: _Inbound) -> bool:
        """Whether the sender may work for the server, although it is not known as the process that listens."""
        if record.process is None:
            return True
        is_the_client = record.process == inbound.record.process
        return not is_the_client and (record.server_process is not None or record.process not in self._clients)


class UnmarkedRequests:
    """The latest requests of a capture that may hold both sides of a gateway or a backend, and names no process."""

    def __init__(self) -> None:
        self._recent: deque[Turn] = deque(maxlen=_MOST_UNMARKED)

    def add(self, turn: Turn) -> None:
        record = turn.request.record
        is_unmarked = record.process is None and record.server_process is None and record.t is not None
        if is_unmarked and turn.request.held_by != "none" and not _is_a_vendors(record):
            self._recent.append(turn)

    def around(self, turn: Turn, request: DigestedRequest, position: int) -> list[Turn]:
        """Return the requests that were open at another server when this one began, and that end as it does."""
        record = turn.request.record
        if record.process is not None:
            return []
        open_ones = [outer for outer in self._recent if _may_have_caused(outer, record, position)]
        if not open_ones:
            return []
        conversation = _contents(request)[0]

        def shared(outer: Turn) -> int:
            return sum(digest.meaning in conversation for digest in outer.request.history.digests())

        def asks_the_same(outer: Turn) -> bool:
            said = (
                digest for digest in reversed(outer.request.digests) if (digest.kind, digest.role) == ("text", "user")
            )
            return any(digest.meaning in conversation for digest in islice(said, 1))

        # In a chain of gateways, the one that began last is the nearest.
        best = best_of(list(filter(asks_the_same, open_ones)), shared)
        return [outer for outer in best if not any(other.inbound is outer for other in best)]


def _is_a_vendors(record: Request) -> bool:
    return not server_of(record.url).startswith("localhost") and vendor_at(host_of(record.url)) is not None


def _may_have_caused(outer: Turn, record: Request, position: int) -> bool:
    """One client that asks two servers at once has the same name in both requests."""
    began, ended = outer.times_at(position)
    if began is None or record.t is None or record.t <= began or (ended is not None and ended <= record.t):
        return False
    client = header_value(record.headers, "user-agent")
    is_same_client = bool(client) and client == header_value(outer.request.headers, "user-agent")
    return not is_same_client and server_of(outer.request.url) != server_of(record.url)


def _is_server(record: Request, inbound: _Inbound) -> bool:
    return record.process == inbound.record.server_process


def _is_a_stub(inbound: _Inbound) -> bool:
    """A model's server in its client's own process is a stand-in for tests, and the process is not working for it."""
    return bool(inbound.conversation) and inbound.record.process == inbound.record.server_process


def _shares_a_trace(record: Request, inbound: _Inbound) -> bool:
    return not set(trace_named(record.headers)).isdisjoint(trace_named(inbound.record.headers))


def _has_sent(inbound: Turn, request: DigestedRequest) -> bool:
    return any(sent.request.history.digests() == request.history for _, sent in inbound.outbound)


def _model_at_gateway(inbound: Turn) -> tuple[str, str | None]:
    return server_of(inbound.request.url), inbound.request.model


def _contents(request: DigestedRequest) -> tuple[frozenset[Hashable], frozenset[Hashable]]:
    """Return what is left of a request's history and of its preamble when it is put into another dialect."""
    history = [*(digest.meaning for digest in request.history), *(digest.id for digest in request.history if digest.id)]
    return frozenset(history), frozenset(digest.name or digest.meaning for digest in request.preamble)
