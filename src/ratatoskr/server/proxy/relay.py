"""Relay one client connection to its upstream, byte for byte, and inject any faults.

Theory of operation
-------------------
Each client connection has one `Relay` and, from its first request, one upstream connection that mirrors it. All of it
runs in callbacks on the listener's loop, so there are no locks.

Bytes from the client wait in `_inbox`. When a request's head is whole, a `Route` says where it goes and rewrites the
head, and an `Exchange` starts to record it. The body follows as it comes, and waits in `_outbox` while the upstream is
still being reached. A pipelined request stays in `_inbox` until the reply before it has ended.

Bytes from the upstream are shown to the `Exchange` first, and then written to the client unchanged. So the recording
holds whatever the client has seen. The `Exchange` parses HTTP only to record it and to tell where a reply ends, and a
reply that it cannot parse is relayed all the same. After an upgrade, bytes simply pass both ways.

The relay reads from one side only while the other keeps up, so memory stays bounded. When one side ends, the relay ends
the other in the same way: a close for a close, and a reset for a reset.

There are two exceptions to "unchanged". If a fault asks for an error status, or a reverse proxy cannot reach its
upstream, the relay answers by itself. With any other fault or a hold, a `FaultyReply` decodes the reply and plays it
again, before the `Exchange` sees it. Either way, that reply is the last on its connection.

Inside a tunnel the upstream connection is open before the first request. If the client then speaks something other than
HTTP, its bytes pass both ways unrecorded.
"""

import asyncio
from collections.abc import Callable, Sequence
from functools import partial
from http import HTTPStatus
from typing import TypeAlias

from ratatoskr.core.records import TURN
from ratatoskr.core.wire.beats import error_body
from ratatoskr.core.wire.faults import Fault, error_reply, for_request
from ratatoskr.core.wire.http1 import (
    Head,
    HeadReader,
    Malformed,
    closing_reply,
    starts_request,
)
from ratatoskr.core.wire.tls import TLS_HANDSHAKE
from ratatoskr.server.net.failures import explain
from ratatoskr.server.net.link import Link, Links
from ratatoskr.server.net.playback import Holds
from ratatoskr.server.net.upstream import Reachable
from ratatoskr.server.proxy.exchange import Destination, Exchange
from ratatoskr.server.proxy.faulty import FaultyReply
from ratatoskr.server.proxy.journal import Journal

_MAX_WAITING_BYTES = 256 * 1024

Route: TypeAlias = Callable[[Head], Destination]
RelayMaker: TypeAlias = Callable[[Links, Route], "Relay"]


class RefusedRequest(Exception):
    """Raised by a route, with the status and the reason to answer with."""


class Relay:
    """One client connection, and the upstream connection that mirrors it."""

    def __init__(self, links: Links, route: Route, journal: Journal, faults: Sequence[Fault], holds: Holds) -> None:
        self.client = Link(links, self._from_client, self._client_ended, self._client_changed, self._stop, watched=True)
        self._new_upstream = partial(Link, links, self._from_upstream, self._upstream_ended, self._upstream_changed)
        self._upstream = self._new_upstream()
        self._server: Reachable | None = None  # the one that `_upstream` leads to
        self._route, self._journal, self._faults, self._holds = route, journal, faults, holds
        self._heads: HeadReader | None = None
        self._exchange: Exchange | None = None  # the latest
        self._faulty: FaultyReply | None = None
        self._inbox = b""  # from the client, and not yet looked at
        self._outbox = bytearray()  # for the upstream, while it is being reached
        self._connecting: asyncio.Task[None] | None = None
        self._playing: asyncio.Task[None] | None = None
        self._answered_itself = False
        self._has_ended = False
        self._on_other_protocol: Callable[[], None] | None = None  # set until a tunnel's client has spoken
        self._is_unread = False

    async def connect_first(self, server: Reachable, on_other_protocol: Callable[[], None]) -> None:
        """Open the upstream connection before the client's, or raise a `ConnectionError`."""
        await server.connect(self._upstream)
        self._server, self._on_other_protocol = server, on_other_protocol

    def _client_changed(self) -> None:
        if self._has_ended:  # the upstream left while the client was still shaking hands
            self.end()
        self._apply_back_pressure()

    def _stop(self) -> None:
        if self._exchange and not self._exchange.closed:
            self._exchange.close("client-closed", "the proxy was stopped")
            # Where closing is how a body ends, only a reset tells the client that it was cut.
            self.client.abort(reset=self._exchange.reply.ends_at_close)
        self.end()

    def _from_client(self, data: bytes) -> None:
        if on_other_protocol := self._on_other_protocol:
            self._on_other_protocol, self._is_unread = None, not starts_request(data)
            if self._is_unread:
                on_other_protocol()
        if self._is_unread:
            self._to_upstream(data)
            return
        self._inbox += data
        self._advance()

    def _advance(self) -> None:
        try:
            while self._inbox and not self._has_ended and self._take_from_inbox():
                pass
        except Malformed as error:
            is_tls = error.unread.startswith(TLS_HANDSHAKE)
            problem = "the proxy's URL starts with http://, not https://" if is_tls else str(error)
            self._refuse(HTTPStatus.BAD_REQUEST, f"the request is not valid HTTP/1 ({problem})")
        except RefusedRequest as refusal:
            self._refuse(*refusal.args)
        if self._answered_itself and (exchange := self._exchange):
            if exchange.request.done and not exchange.closed:  # there is no answer but a broken connection
                exchange.close("error")
                self.client.reset()
            if exchange.closed:
                self.end()
        self._apply_back_pressure()

    def _take_from_inbox(self) -> bool:
        """Relay the next part of what the client sent. Returns false if it has to wait for the reply before it."""
        exchange = self._exchange
        if exchange is None or exchange.closed:
            if self._answered_itself or self._faulty:
                return False
            self._heads = self._heads or HeadReader(request=True)
            head, self._inbox = self._heads.feed(self._inbox)
            if head:
                self._heads = None
                self._begin(head)
        elif not exchange.request.done:
            self._to_upstream(self._take_request_body(exchange))
        elif exchange.reply.upgraded:
            data, self._inbox = self._inbox, b""
            exchange.watch_upgraded(data)
            self._to_upstream(data)
        elif exchange.reply.problem:  # a new request is the only sign that a reply we cannot read has ended
            exchange.close("error")
        else:
            return False
        return True

    def _begin(self, head: Head) -> None:
        if not head.version.startswith("HTTP/1."):
            why = f"the proxy speaks HTTP/1.1, not {head.version}; have the client use that"
            raise RefusedRequest(HTTPStatus.HTTP_VERSION_NOT_SUPPORTED, why)
        to = self._route(head)
        # Plain requests to any host may share a connection.
        if self._server and to.upstream.origin != self._server.origin:
            self._upstream.abort()
            self._upstream, self._server = self._new_upstream(), None
        exchange = self._exchange = Exchange(self._journal, to)
        body = self._take_request_body(exchange)
        faults = for_request(self._faults, exchange.stream) if to.role == TURN and not to.is_tool else []
        if reply := error_reply(faults):
            exchange.note("fault", f"injected status={reply[0]}", "info", "status")
            self._answer(exchange, *reply)
            return
        if faults := faults + self._holds.take():
            self._faulty = FaultyReply(exchange, faults, self._holds, self.client, self._to_client)
            self._playing = asyncio.create_task(self._play(self._faulty))
        if self._server is None:
            self._server = to.upstream
            self._connecting = asyncio.create_task(self._connect(to))
        self._to_upstream(self._server.as_sent(to.head, exchange.stream) + body)

    def _take_request_body(self, exchange: Exchange) -> bytes:
        size = exchange.watch_request(self._inbox)
        body, self._inbox = self._inbox[:size], self._inbox[size:]
        return body

    def _to_upstream(self, data: bytes) -> None:
        if self._answered_itself:
            return
        if self._upstream.is_open:
            self._upstream.write(data)
        else:
            self._outbox += data

    async def _connect(self, to: Destination) -> None:
        try:
            await to.upstream.connect(self._upstream)
        except ConnectionError as error:
            assert self._exchange
            self._outbox.clear()
            self._exchange.failure = str(error)
            if to.is_transparent:
                self._answered_itself = True
            else:
                self._answer(self._exchange, HTTPStatus.BAD_GATEWAY, _own_error(str(error)))
            self._advance()

    def _upstream_changed(self) -> None:
        if self._has_ended and self._outbox:
            self._upstream.abort()
        elif self._outbox:
            data, self._outbox = bytes(self._outbox), bytearray()
            self._upstream.write(data)
        self._apply_back_pressure()

    def _from_upstream(self, data: bytes) -> None:
        if self._faulty:
            self._faulty.feed(data)
            self._apply_back_pressure()
            return
        self._to_client(data)
        if self._inbox:
            self._advance()

    def _to_client(self, data: bytes) -> None:
        if self._exchange:
            self._exchange.watch_reply(data)
        self.client.write(data)

    async def _play(self, faulty: FaultyReply) -> None:
        self._end_as_upstream_did(await faulty.run(self._apply_back_pressure))

    def _answer(self, exchange: Exchange, status: int, body: bytes) -> None:
        """Reply in the upstream's place. The rest of the request is still recorded, and then the connection ends."""
        self._answered_itself = True
        self._upstream.abort()
        self._to_client(closing_reply(status, body, exchange.head.method))

    def _refuse(self, status: int, why: str) -> None:
        exchange = self._exchange
        self._journal.note("refused", f"a request was refused: {why}")
        if exchange is None or exchange.closed or exchange.reply.head is None:
            self.client.write(refusal_reply(status, why))
        if exchange:
            exchange.close("error", why)
        self.end()

    def _apply_back_pressure(self) -> None:
        """Read from each side only while the other keeps up."""
        client, upstream, faulty = self.client, self._upstream, self._faulty
        if client.is_open:
            is_blocked = upstream.is_open and not upstream.writable.is_set()
            client.set_reading(not is_blocked and len(self._inbox) + len(self._outbox) < _MAX_WAITING_BYTES)
        if upstream.is_open:
            can_take_more = client.is_open and client.writable.is_set()
            upstream.set_reading(can_take_more and not (faulty and faulty.is_busy))

    def _client_ended(self, error: Exception | None) -> None:
        if exchange := self._exchange:
            if exchange.reply.upgraded and self._upstream.is_open:
                self._upstream.abandon()  # its last frame may still be on its way
            exchange.client_left()
        elif self._is_unread and self._upstream.is_open:
            self._upstream.abandon()
        self.end()

    def _upstream_ended(self, error: Exception | None) -> None:
        self._upstream.abort()
        if self._faulty:
            self._faulty.end(error)
        else:
            self._end_as_upstream_did(error)

    def _end_as_upstream_did(self, error: Exception | None) -> None:
        if exchange := self._exchange:
            exchange.upstream_ended(explain(error) if error else "")
        was_answered = exchange and exchange.reply.done
        if error and self.client.is_open and not was_answered:
            self.client.reset()
        self.end()

    def end(self) -> None:
        """End both connections."""
        self._has_ended = True
        for task in (self._connecting, self._playing):
            if task:
                task.cancel()
        if self._upstream.is_open:
            self._upstream.discard()
        if self.client.is_open:
            self.client.close()


def refusal_reply(status: int, why: str) -> bytes:
    if status == HTTPStatus.PROXY_AUTHENTICATION_REQUIRED:
        return closing_reply(status, _own_error(why), "", ("Proxy-Authenticate", 'Basic realm="ratatoskr"'))
    return closing_reply(status, _own_error(why))


def _own_error(message: str) -> bytes:
    return error_body("proxy_error", f"ratatoskr: {message}")
