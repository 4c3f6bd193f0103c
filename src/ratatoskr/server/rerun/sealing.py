"""Decide which servers a rerun may reach.

Theory of operation
-------------------
The proxy asks a `Seal` about every connection and every request. Offline, a server is reached for real only if the
command started it or `--allow` names it. Anything else meets one of two things:

- A stand-in, which reads the request and answers it from the recording or as a miss. This is also what an unknown host
  gets, so that the summary can say what was asked of it.
- A closed port. That is the answer where the recording has a failed connection, and where a server of the command's
  is not listening yet. An unknown port on this machine may be such a server, so an attempt to reach it fails the rerun
  only if it has not become the command's by the end.

Whatever cannot be read cannot be compared, so a connection that `run` would pass on unread fails the rerun.

Under `--live`, hosts that the recording does not know are reached for real. Those that it passed on unread are still
refused, because the rerun cannot tell a new order from one that was placed already.
"""

import asyncio
import socket
from collections import Counter, defaultdict, deque
from collections.abc import Callable
from http import HTTPStatus
from typing import NamedTuple, NoReturn, get_args

from ratatoskr.core.records import Request
from ratatoskr.core.wire.http1 import Head
from ratatoskr.dialects.hosts import authority_of, is_telemetry_host
from ratatoskr.recording.masking import Masker
from ratatoskr.server.net.dialing import Address
from ratatoskr.server.net.link import Link
from ratatoskr.server.net.loopback import is_on_this_machine
from ratatoskr.server.net.upstream import FailureKind, Reachable, Unreachable, Upstream
from ratatoskr.server.proxy.forward import OWN_TRUST, Gate, WhyUnread
from ratatoskr.server.proxy.own_servers import OwnServers
from ratatoskr.server.proxy.relay import RefusedRequest
from ratatoskr.server.proxy.scope import Hosts, Scope
from ratatoskr.server.rerun.answering import FailRerun, ReplayedStream
from ratatoskr.server.rerun.live import GoLive, LiveConnection
from ratatoskr.server.rerun.policy import READS, is_aside
from ratatoskr.server.rerun.replaying import NOTHING_MORE_IS_SENT, Replayer
from ratatoskr.server.stub.replies import RequestContext
from ratatoskr.server.stub.responder import Incoming, MissPolicy, Responder, StubConnection

_TOOLS_ARE_RECORDED = (1, 2)  # from this version of the format
_TOO_OLD = "the recording is too old to hold tools' requests"


class _Failure(NamedTuple):
    """A connection that failed in the recording, after this many requests to its server."""

    after: int
    kind: FailureKind


class Seal(Gate):
    """The gate of one rerun. Call `finish` when the command has ended."""

    def __init__(
        self, replayer: Replayer, scope: Scope, own: OwnServers, new_stream: Callable[[int], ReplayedStream]
    ) -> None:
        self._new_stream = new_stream
        self.remarks: dict[str, None] = {}
        self._replayer, self._traffic, self._scope, self._own = replayer, replayer.traffic, scope, own
        self._is_live = replayer.live is not None
        self._lacks_tools = replayer.timeline.reader.version < _TOOLS_ARE_RECORDED
        self._unread = Hosts.of_those_valid(note.text for note in self._traffic.notes if note.kind == "tunnelled")
        self._failures = {} if self._is_live else self._recorded_failures()
        self._requests = Counter[Address]()
        self._own_ports: set[int] = set()
        self._unexplained: dict[Address, int] = {}  # unknown ports that were tried, and how many misses came before

    # What the proxy asks

    def is_recorded(self, address: Address) -> bool:
        return address in self._traffic.servers or address in self._traffic.own_servers or address in self._failures

    def stands_in_for(self, address: Address) -> bool:
        if address in self._replayer.allowed:
            return False
        # An address that was answered from the recording stays so, which saves a slow look at the command's sockets.
        if address in self._traffic.servers or self._requests[address]:
            return True
        if self._own.listening_at(address):
            self._own_ports.add(address.port)
            return False
        if self.is_recorded(address) or self._scope.is_model(address):
            return True
        if self._is_live:
            return address in self._unread and not self._lacks_tools
        return not (self._lacks_tools and is_on_this_machine(address.host))

    def check_connection(self, address: Address) -> None:
        failures = self._failures.get(address)
        if failures and address not in self._traffic.servers:  # it was never reached, however often it was tried
            raise Unreachable(str(address), "it could not be reached in the recording", failures[0].kind)
        if failures and self._is_failure_due(address):
            raise Unreachable(str(address), "it could not be reached in the recording", failures.popleft().kind)
        if address in self._traffic.own_servers:
            raise Unreachable(str(address), "the command's own server is not listening", "refused")
        if is_on_this_machine(address.host) and not (self._is_known(address) or address in self._unread):
            self._unexplained.setdefault(address, len(self._replayer.misses))
            raise Unreachable(str(address), "it is not in the recording", "refused")

    def upstream_for(self, upstream: Upstream, request: Request) -> Reachable:
        address = upstream.address
        if not self.stands_in_for(address):
            if not self._own.listening_at(address):
                self._check_real_request(address, request)
            return upstream
        try:
            self.check_connection(address)
        except Unreachable as failure:
            return _ClosedPort(upstream.origin, failure)
        if not (self._is_known(address) or is_aside(request)):
            self._refuse(address, f"{self._name_of(request)} {self._why_unknown(address)}")
        self._requests[address] += 1
        return ReplayUpstream(upstream, self)

    def check_unread(self, address: Address, why: WhyUnread) -> None:
        if self.stands_in_for(address):
            self._refuse(address, _unreadable(address, why))
        if not self._own.listening_at(address):
            self._refuse_after_a_miss()

    def note_refused_certificate(self, address: Address) -> None:
        if self.stands_in_for(address):
            self._fail(address, _unreadable(address, OWN_TRUST))

    # The rest

    def _is_failure_due(self, address: Address) -> bool:
        failures = self._failures.get(address)
        return bool(failures and failures[0].after <= self._requests[address])

    async def answer(self, incoming: Incoming, upstream: Upstream, number: int) -> bool:
        """Answer the request that is recorded as stream `number`. Returns whether its connection may stay open."""
        stream, request = self._new_stream(number), incoming.request
        url = upstream.origin + request.path
        stream.head = Request(
            None, number, request.method, url, request.headers, tool=not self._scope.is_model(upstream.address)
        )
        context, on_miss = RequestContext(authority_of(url)), self._miss_policy(incoming, upstream, stream)
        may_stay_open = await Responder(incoming, context, source=stream, on_miss=on_miss).respond()
        return may_stay_open and not self._is_failure_due(upstream.address)

    def _miss_policy(self, incoming: Incoming, upstream: Upstream, stream: ReplayedStream) -> MissPolicy:
        if self._is_live:
            return GoLive(stream, LiveConnection(incoming.connection.client.links, upstream))
        return FailRerun(stream)

    def finish(self) -> None:
        for address, earlier in reversed(self._unexplained.items()):
            if address.port not in self._own_ports:
                why = f"the program tried to reach {address}, which {self._why_unknown(address)}"
                self._replayer.misses.insert(earlier, why)

    def _is_known(self, address: Address) -> bool:
        return self.is_recorded(address) or self._scope.is_model(address)

    def _check_real_request(self, address: Address, request: Request) -> None:
        """Refuse a request that is on its way to a real server, unless it may go."""
        self._refuse_after_a_miss()
        replayer, name = self._replayer, self._name_of(request)
        if address in replayer.allowed or is_aside(request):
            return
        if replayer.live:
            replayer.note_divergence(f"{name} is not in the recording")
            why = replayer.spend_budget()
        elif request.method in READS:
            self.remarks[f"{address} was read for real, because {_TOO_OLD}. Record it again"] = None
            return
        else:
            why = f"{name} was not sent, because {_TOO_OLD}. Record it again, or add --allow {address}"
        if why:
            replayer.count_miss(why)
            raise RefusedRequest(HTTPStatus.BAD_REQUEST, why)

    def _refuse_after_a_miss(self) -> None:
        if self._replayer.misses:
            raise RefusedRequest(HTTPStatus.BAD_REQUEST, NOTHING_MORE_IS_SENT)

    def _refuse(self, address: Address, why: str) -> NoReturn:
        self._fail(address, why)
        raise RefusedRequest(HTTPStatus.BAD_REQUEST, why)

    def _fail(self, address: Address, why: str) -> None:
        if is_telemetry_host(address.host):
            return
        if self._lacks_tools and not self._is_known(address):  # the recorded program may well have asked for it too
            self.remarks[why] = None
        else:
            self._replayer.count_miss(why)

    def _name_of(self, request: Request) -> str:
        return Masker().url(f"{request.method} {request.url.partition('?')[0]}")

    def _why_unknown(self, address: Address) -> str:
        why = (
            "was passed on unread when the recording was made" if address in self._unread else "is not in the recording"
        )
        return f"{why}. To reach that server for real, add --allow {address}"

    def _recorded_failures(self) -> dict[Address, deque[_Failure]]:
        traffic = self._traffic
        kinds = {
            note.stream: note.data
            for note in traffic.notes
            if note.kind == "unreachable" and note.data in get_args(FailureKind)
        }
        failures: dict[Address, deque[_Failure]] = defaultdict(deque)
        requests = Counter[Address | None]()
        streams = [*traffic.failed_connections, *traffic.answered.values()]
        for stream in sorted(streams, key=lambda stream: stream.number):
            address, kind = traffic.address(stream), kinds.get(stream.number, "refused")
            if stream.number in traffic.answered:
                requests[address] += stream.request.socket is None
            elif address:
                failures[address].append(_Failure(requests[address], kind))
        return dict(failures)


def _unreadable(address: Address, why: WhyUnread) -> str:
    return (
        f"a connection to {address} cannot be read ({why.words}). To reach that server for real, add --allow {address}"
    )


class _ClosedPort:
    """Takes the place of a server that cannot be reached."""

    def __init__(self, origin: str, failure: Unreachable) -> None:
        self.origin, self._failure = origin, failure

    async def connect(self, link: Link) -> None:
        raise self._failure

    def as_sent(self, head: Head, stream: int) -> bytes:
        return b""


class ReplayUpstream:
    """Takes a server's place on one connection of the proxy. It answers from the recording, or forwards under --live.

    The proxy has parsed each request's head, and hands it over as it is. Bodies and replies go through a pair of
    sockets, so that the proxy meets back-pressure and hang-ups just as it does with a real server.
    """

    def __init__(self, upstream: Upstream, seal: Seal) -> None:
        self.origin = upstream.origin
        self._upstream, self._seal = upstream, seal
        self._connection: StubConnection | None = None

    def as_sent(self, head: Head, stream: int) -> bytes:
        # The proxy sends one request at a time, so the latest is always the one to be answered.
        self._head, self._stream_number = head, stream
        if self._connection:
            self._connection.receive_head(head)
        return b""

    async def connect(self, link: Link) -> None:
        loop, connection = asyncio.get_running_loop(), StubConnection(link.links, self._answer)
        our_end, proxys_end = socket.socketpair()
        with our_end, proxys_end:  # the transports get copies, so nothing leaks if this is cancelled
            await loop.connect_accepted_socket(lambda: connection.client, our_end.dup())
            self._connection = connection
            connection.receive_head(self._head)
            await loop.connect_accepted_socket(lambda: link, proxys_end.dup())

    async def _answer(self, incoming: Incoming) -> bool:
        return await self._seal.answer(incoming, self._upstream, self._stream_number)
