"""A new connection to the forward proxy, until it is known what it carries: requests, TLS to decrypt, or a tunnel."""

import asyncio
import re
import socket
import ssl
from contextlib import suppress
from functools import partial
from http import HTTPStatus

from ratatoskr.core.errors import RatatoskrError
from ratatoskr.core.wire.http1 import Head, HeadReader, Malformed
from ratatoskr.server.net.dialing import split_url
from ratatoskr.server.net.failures import explain
from ratatoskr.server.net.link import Link, Links
from ratatoskr.server.proxy.forward import ForwardRoutes
from ratatoskr.server.proxy.relay import RefusedRequest, RelayMaker, refusal_reply

_CONNECT = b"CONNECT "
_ESTABLISHED = b"HTTP/1.1 200 Connection established\r\n\r\n"
_TLS_HANDSHAKE = b"\x16"
_PLAIN_HTTP2 = b"PRI * HTTP/2"
_READ_BYTES = 64 * 1024
# In a ClientHello: the ALPN extension, whose list ends with h2.
_ONLY_HTTP2 = re.compile(rb"\x00\x10\x00(?:\x05\x00\x03|\x0e\x00\x0c\x08grpc-exp)\x02h2")


class Gate:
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
            try:
                start = await self._peek()
                if start and _CONNECT.startswith(start[: len(_CONNECT)]):
                    await self._connect(await self._read_head())
                elif start:
                    await self._hand_over(None, None)
            except RefusedRequest as refusal:
                await self._loop.sock_sendall(self._socket, refusal_reply(*refusal.args))

    async def _connect(self, head: Head) -> None:
        routes = self._routes
        routes.admit(head)
        try:
            _, address = split_url(f"https://{head.target}", "CONNECT")
        except RatatoskrError:
            raise RefusedRequest(HTTPStatus.BAD_REQUEST, "CONNECT takes a host and a port") from None
        if not routes.looks_into(address):
            with await routes.tunnel_to(address) as server:
                await self._loop.sock_sendall(self._socket, _ESTABLISHED)
                await self._tunnel(server)
            return
        await self._loop.sock_sendall(self._socket, _ESTABLISHED)
        is_tls = (hello := await self._peek()).startswith(_TLS_HANDSHAKE)
        if _ONLY_HTTP2.search(hello) if is_tls else hello.startswith(_PLAIN_HTTP2):
            routes.wanted_http2(address)
            with await routes.tunnel_to(address) as server:
                await self._tunnel(server)
        elif not is_tls:
            await self._hand_over(f"http://{address}", None)
        else:
            try:
                await self._hand_over(f"https://{address}", routes.context_for(address))
            except OSError as error:
                routes.refused_certificate(address, explain(error))

    async def _hand_over(self, origin: str | None, tls: ssl.SSLContext | None) -> None:
        relay = self._relay(self._links, partial(self._routes.route, origin))
        await self._loop.connect_accepted_socket(lambda: relay.client, self._socket.dup(), ssl=tls)

    async def _tunnel(self, server: socket.socket) -> None:
        with suppress(ExceptionGroup):  # either side broke, which ends both
            async with asyncio.TaskGroup() as both:
                both.create_task(self._pump(self._socket, server))
                both.create_task(self._pump(server, self._socket))

    async def _pump(self, source: socket.socket, sink: socket.socket) -> None:
        while data := await self._loop.sock_recv(source, _READ_BYTES):
            await self._loop.sock_sendall(sink, data)
            await asyncio.sleep(0)  # or a fast download would keep the recorded streams waiting
        sink.shutdown(socket.SHUT_WR)

    async def _read_head(self) -> Head:
        heads = HeadReader(request=True)
        while data := await self._peek():
            try:
                head, rest = heads.feed(data)
            except Malformed as error:
                raise RefusedRequest(HTTPStatus.BAD_REQUEST, f"the request is not valid HTTP/1 ({error})") from None
            self._socket.recv(len(data) - len(rest))
            if head:
                return head
        raise ConnectionError

    async def _peek(self) -> bytes:
        readable = asyncio.Event()
        self._loop.add_reader(self._socket, readable.set)
        try:
            await readable.wait()
        finally:
            self._loop.remove_reader(self._socket)
        return self._socket.recv(_READ_BYTES, socket.MSG_PEEK)
