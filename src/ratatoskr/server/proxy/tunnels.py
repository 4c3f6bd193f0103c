"""A new connection to the forward proxy, until it is known to carry requests or something to pass on unread.

Theory of operation
-------------------
The rule is that a program which works without `run` works with it. So nothing is taken from a connection until it is
known to be safe: a `NewConnection` only peeks at the bytes, and leaves them for whoever comes next.

Plain requests go straight to a `Relay`. After a CONNECT, a `Tunnel` takes these steps:

1. It dials the server before it answers, so that a closed port is a connection error for the client too.
2. It waits until one side speaks. Plain HTTP/1 goes to a `Relay`, and any other plain protocol is passed on.
3. For TLS, it asks the routes whether this client will accept the run's certificate, and reads what the client offers.
4. It shakes hands with the server, while the client's ClientHello still waits. If the server cannot be verified or
   asks for a client certificate, it dials again and passes the ClientHello on. The client never knows.
5. Only then does it answer the client with the run's certificate. The `Relay` gets both connections as they are.

In a rerun the probe brings every connection here, whoever opened it. One that may be a database driver's is dialed and
looked at first. If it carries HTTP, it then takes the steps above, with nothing sent to the server.
"""

import asyncio
import socket
import ssl
import struct
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from http import HTTPStatus

from ratatoskr.core.errors import RatatoskrError
from ratatoskr.core.wire.headers import header_value
from ratatoskr.core.wire.http1 import Head, HeadReader, Malformed, closing_reply, starts_request
from ratatoskr.core.wire.tls import TLS_HANDSHAKE, ClientHello, read_client_hello
from ratatoskr.server.net.dialing import Address, split_url
from ratatoskr.server.net.link import Link, Links
from ratatoskr.server.net.upstream import Unreachable
from ratatoskr.server.proxy.forward import ASKED, DIRECT, HTTP2, NOT_HTTP, Client, ForwardRoutes, WhyUnread
from ratatoskr.server.proxy.relay import RefusedRequest, Relay, RelayMaker, Route, refusal_reply

_CONNECT = b"CONNECT "
_ESTABLISHED = b"HTTP/1.1 200 Connection established\r\n\r\n"
_PLAIN_HTTP2 = b"PRI * HTTP/2"
_HTTPS_PORTS = (443, 8443)
_READ_BYTES = 64 * 1024
_FIRST_WORD_SECONDS = 1.0  # a client that has not spoken by then is waiting for the server's greeting
_HELLO_PEEKS, _HELLO_PAUSE_SECONDS = 20, 0.005  # a ClientHello may come in several packets


class NewConnection:
    def __init__(self, links: Links, routes: ForwardRoutes, relay: RelayMaker) -> None:
        self.client = Link(links, lambda data: None, lambda error: None, self._opened)
        self._links, self._routes, self._relay = links, routes, relay
        self._loop = asyncio.get_running_loop()

    def _opened(self) -> None:
        """It goes on with the bare socket, on which bytes can be looked at and left for whoever comes next."""
        self._socket = self.client.detach()
        self._links.spawn(self._serve()).add_done_callback(lambda task: self._socket.close())

    async def _serve(self) -> None:
        with suppress(OSError):
            port = self._socket.getpeername()[1]
            try:
                start = await _peek(self._socket)
                if start and _CONNECT.startswith(start[: len(_CONNECT)]):
                    await self._connect(await self._read_head(), port)
                elif start:
                    relay = self._relay(self._links, self._routes.route_for(Client(port), None))
                    await self._loop.connect_accepted_socket(lambda: relay.client, self._socket.dup())
            except RefusedRequest as refusal:
                await self._loop.sock_sendall(self._socket, refusal_reply(*refusal.args))

    async def _connect(self, head: Head, port: int) -> None:
        self._routes.admit(head)
        try:
            _, address = split_url(f"https://{head.target}", "CONNECT")
        except RatatoskrError:
            raise RefusedRequest(HTTPStatus.BAD_REQUEST, "CONNECT takes a host and a port") from None
        from_probe = header_value(head.headers, "ratatoskr-probe")
        client = Client(port, has_probe=bool(from_probe), is_any_protocol=from_probe == "any")
        await Tunnel(self._socket, client, address, self._routes, partial(self._relay, self._links)).serve()

    async def _read_head(self) -> Head:
        heads = HeadReader(request=True)
        while data := await _peek(self._socket):
            try:
                head, rest = heads.feed(data)
            except Malformed as error:
                raise RefusedRequest(HTTPStatus.BAD_REQUEST, f"the request is not valid HTTP/1 ({error})") from None
            self._socket.recv(len(data) - len(rest))
            if head:
                return head
        raise ConnectionError


class Tunnel:
    """What follows one CONNECT. A relay gets copies of the two sockets, so the ones here are always closed."""

    def __init__(
        self,
        connection: socket.socket,
        client: Client,
        address: Address,
        routes: ForwardRoutes,
        new_relay: Callable[[Route], Relay],
    ) -> None:
        self._socket, self._client, self._address = connection, client, address
        self._routes, self._new_relay = routes, new_relay
        self._loop = asyncio.get_running_loop()
        self._server: socket.socket | None = None
        self._is_established = False

    async def serve(self) -> None:
        started = self._routes.now()
        try:
            if self._client.is_any_protocol and await self._pass_other_protocol():
                return
            if self._routes.dials_first(self._client, self._address):
                await self._dialed()
            await self._establish()
            if why := await self._hand_to_a_relay():
                self._routes.gate.check_unread(self._address, why)
                await self._pass_unread(why)
        except Unreachable as failure:
            self._routes.record_unreachable(self._client, self._address, failure, started)
            await self._fail(failure)
        except RefusedRequest:
            if not self._is_established:
                raise
            self._reset_on_close()
        finally:
            self._close_server()

    async def _pass_other_protocol(self) -> bool:
        """Pass the connection on as `run` would, unless it is HTTP for a server that has a stand-in."""
        gate = self._routes.gate
        has_stand_in = gate.stands_in_for(self._address)
        if has_stand_in and gate.is_recorded(self._address):
            return False
        try:
            server = await self._dialed()
        except Unreachable as failure:
            await self._fail(failure)
            return True
        await self._establish()
        if has_stand_in and await _first_readable(self._socket, server) is self._socket and await self._speaks_http():
            self._close_server()
            return False
        await self._pass_unread(DIRECT)
        return True

    async def _speaks_http(self) -> bool:
        start = await _peek(self._socket)
        if not start.startswith(TLS_HANDSHAKE):
            return starts_request(start) or start.startswith(_PLAIN_HTTP2)
        hello = await self._hello()
        return self._address.port in _HTTPS_PORTS or bool(hello and {"h2", "http/1.1"}.intersection(hello.protocols))

    async def _dialed(self) -> socket.socket:
        """The connection to the server, which is opened now if there is none. The client may give up meanwhile."""
        if self._server:
            return self._server

        def on_readable() -> None:
            self._loop.remove_reader(self._socket)
            if _has_closed(self._socket):
                patience.reschedule(0)

        try:
            async with asyncio.timeout(None) as patience:
                self._loop.add_reader(self._socket, on_readable)
                try:
                    self._server = await self._routes.dial(self._client, self._address)
                finally:
                    self._loop.remove_reader(self._socket)
        except TimeoutError:
            raise Unreachable(str(self._address), "the client gave up waiting for a connection", "timeout") from None
        return self._server

    async def _establish(self) -> None:
        if not self._is_established:
            self._is_established = True
            await self._loop.sock_sendall(self._socket, _ESTABLISHED)

    async def _fail(self, failure: Unreachable) -> None:
        """The probe turns our answer into the runtime's own error. Any other client would show its program our status,
        so it gets a reset as soon as it speaks.
        """
        if self._client.has_probe and not self._is_established:
            reply = closing_reply(HTTPStatus.BAD_GATEWAY, b"", "", ("Ratatoskr-Failure", failure.kind))
            await self._loop.sock_sendall(self._socket, reply)
            return
        await self._establish()
        with suppress(TimeoutError):
            await asyncio.wait_for(_peek(self._socket), _FIRST_WORD_SECONDS)
        self._reset_on_close()

    async def _hand_to_a_relay(self) -> WhyUnread | None:
        """Returns why that cannot be done, or None if there is nothing left to do."""
        if self._routes.is_passed(self._address):
            return ASKED
        if self._server and await _first_readable(self._socket, self._server) is self._server:
            return NOT_HTTP
        start = await _peek(self._socket)
        if start.startswith(TLS_HANDSHAKE):
            return await self._open_tls()
        if starts_request(start) or self._routes.is_own(self._address):
            relay = await self._relay_to("http")
            await self._accept(relay, None)
            return None
        if not (start or self._server):
            return None
        return HTTP2 if start.startswith(_PLAIN_HTTP2) else NOT_HTTP

    async def _open_tls(self) -> WhyUnread | None:
        routes, address = self._routes, self._address
        if why := routes.why_not_to_open(self._client, address, await self._hello()):
            return why
        if not routes.is_answered_here(address):
            await self._dialed()
        try:
            relay = await self._relay_to("https")
        except Unreachable as failure:
            self._close_server()
            return routes.note_unfit_server(address, failure)
        try:
            await self._accept(relay, routes.context_for(self._client, address))
        except OSError as error:
            routes.note_failed_handshake(address, error)
        return None

    async def _hello(self) -> ClientHello | None:
        for _ in range(_HELLO_PEEKS):
            if hello := read_client_hello(await _peek(self._socket)):
                return hello
            await asyncio.sleep(_HELLO_PAUSE_SECONDS)
        return None

    async def _relay_to(self, scheme: str) -> Relay:
        """A relay that has the connection to the server, if one is open."""
        origin = f"{scheme}://{self._address}"
        relay = self._new_relay(self._routes.route_for(self._client, origin))
        if self._server:
            on_other_protocol = partial(self._routes.note_unread, self._address, NOT_HTTP)
            await relay.connect_first(self._routes.reached_over(self._server, origin), on_other_protocol)
        return relay

    async def _accept(self, relay: Relay, tls: ssl.SSLContext | None) -> None:
        try:
            await self._loop.connect_accepted_socket(lambda: relay.client, self._socket.dup(), ssl=tls)
        except OSError:
            relay.end()
            raise

    async def _pass_unread(self, why: WhyUnread) -> None:
        server = await self._dialed()
        server.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with suppress(ExceptionGroup):  # either side broke, which ends both
            async with asyncio.TaskGroup() as both:
                both.create_task(self._pump(self._socket, server, why))
                both.create_task(self._pump(server, self._socket, why))

    async def _pump(self, source: socket.socket, sink: socket.socket, why: WhyUnread) -> None:
        data = await self._loop.sock_recv(source, _READ_BYTES)
        if data:  # a tunnel that carries nothing has missed nothing
            self._routes.note_unread(self._address, why)
        while data:
            await self._loop.sock_sendall(sink, data)
            await asyncio.sleep(0)  # or a fast download would keep the recorded streams waiting
            data = await self._loop.sock_recv(source, _READ_BYTES)
        sink.shutdown(socket.SHUT_WR)

    def _reset_on_close(self) -> None:
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))

    def _close_server(self) -> None:
        if self._server:
            self._server.close()
            self._server = None


async def _first_readable(*connections: socket.socket) -> socket.socket:
    loop, readable = asyncio.get_running_loop(), asyncio.Queue[socket.socket]()
    for connection in connections:
        loop.add_reader(connection, readable.put_nowait, connection)
    try:
        return await readable.get()
    finally:
        for connection in connections:
            loop.remove_reader(connection)


async def _peek(connection: socket.socket) -> bytes:
    """Wait for bytes, and return them without taking them. They are empty once the peer has closed."""
    with suppress(BlockingIOError):
        return connection.recv(_READ_BYTES, socket.MSG_PEEK)
    await _first_readable(connection)
    return connection.recv(_READ_BYTES, socket.MSG_PEEK)


def _has_closed(readable: socket.socket) -> bool:
    try:
        return not readable.recv(1, socket.MSG_PEEK)
    except OSError:
        return True
