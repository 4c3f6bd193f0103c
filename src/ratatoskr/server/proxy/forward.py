"""The forward proxy's decisions: who may use it, where each request goes, and what is passed on unread.

A `NewConnection` looks at a client's first bytes without taking them. Plain requests go straight to a `Relay`. After a
CONNECT to a host that is recorded, TLS is opened with the run's own certificate and a `Relay` gets what is inside. A
CONNECT to any other host becomes a blind tunnel.
"""

import asyncio
import re
import socket
import ssl
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from hmac import compare_digest
from http import HTTPStatus
from pathlib import Path

from ratatoskr.core.errors import RatatoskrError
from ratatoskr.core.records import HOUSEKEEPING, TURN, NoteKind
from ratatoskr.core.wire.headers import header_value
from ratatoskr.core.wire.http1 import Head, HeadReader, Malformed
from ratatoskr.dialects.hosts import is_housekeeping
from ratatoskr.server.net.authority import Authority
from ratatoskr.server.net.dialing import Address, chosen_proxy, dial, split_url, trusting
from ratatoskr.server.net.failures import explain
from ratatoskr.server.net.link import Link, Links
from ratatoskr.server.net.loopback import is_loopback
from ratatoskr.server.net.upstream import Reachable, Upstream, reaching
from ratatoskr.server.proxy.exchange import Destination
from ratatoskr.server.proxy.journal import Journal
from ratatoskr.server.proxy.relay import RefusedRequest, RelayMaker, refusal_reply
from ratatoskr.server.proxy.scope import Scope
from ratatoskr.server.proxy.server import retargeted

_ABSOLUTE = re.compile(r"(?i)(?:http|ws)(s?)://([^/?#]+)(.*)")
_REDIRECTED = re.compile(r"/(\w+)/(\d{1,4})((?:[/?].*)?)", re.ASCII)
_WHAT_TO_TRUST = "Have it trust the file that $SSL_CERT_FILE names, or give it the URL in a base-URL variable"

_CONNECT = b"CONNECT "
_ESTABLISHED = b"HTTP/1.1 200 Connection established\r\n\r\n"
_TLS_HANDSHAKE = b"\x16"
_PLAIN_HTTP2 = b"PRI * HTTP/2"
_READ_BYTES = 64 * 1024
# In a ClientHello: the ALPN extension, whose list ends with h2.
_ONLY_HTTP2 = re.compile(rb"\x00\x10\x00(?:\x05\x00\x03|\x0e\x00\x0c\x08grpc-exp)\x02h2")


class ForwardRoutes:
    """Decides where each request goes, and notes what could not be recorded.

    A rerun sets `stand_in`, to answer in a recorded server's place, and `is_offline`, to keep to loopback.
    """

    def __init__(self, scope: Scope, authority: Authority, bundle: Path, own: Address, journal: Journal) -> None:
        self.stand_in: Callable[[Upstream], Reachable] = lambda upstream: upstream
        self.is_offline = False
        self.passed: dict[Address, None] = {}  # the hosts that were tunnelled
        self._scope, self._authority, self._own, self._journal = scope, authority, own, journal
        self._trust = cache(lambda _: trusting(bundle))
        self._upstreams: dict[str, Upstream] = {}
        self._got_a_request: dict[Address, bool] = {}  # for each host that was decrypted, whether a request came
        self._noted: set[str] = set()

    def admit(self, head: Head) -> None:
        login = header_value(head.headers, "proxy-authorization")
        if not compare_digest(login.encode(), self._scope.login.encode()):
            why = "this proxy serves only the command that it started, which has its login in $HTTPS_PROXY"
            raise RefusedRequest(HTTPStatus.PROXY_AUTHENTICATION_REQUIRED, why)

    def decrypts(self, address: Address) -> bool:
        return address == self._own or self._scope.records(address)

    def context_for(self, address: Address) -> ssl.SSLContext:
        self._got_a_request.setdefault(address, False)
        return self._authority.context_for(address.host)

    def route(self, origin: str | None, head: Head) -> Destination:
        """Where a request goes. If it came through a tunnel, `origin` is where that tunnel leads."""
        target, own = head.target, f"http://{self._own}"
        if absolute := _ABSOLUTE.fullmatch(target):
            if origin is None and absolute[2] != str(self._own):
                self.admit(head)
            origin = origin or f"http{absolute[1].lower()}://{absolute[2]}"
            target = absolute[3]
        is_redirected = origin in (None, own)
        if origin is None or origin == own:
            origin, target = self._redirected(target)
        upstream = self._upstream(origin)
        address, target = Address(upstream.host, upstream.port), target if target[:1] in ("/", "*") else f"/{target}"
        head = retargeted(head, target, upstream.authority if is_redirected else None, for_a_server=True)
        if not self._scope.records(address):
            self._pass(address)
            return Destination(upstream, head, role=None)
        self._got_a_request[address] = True
        is_aside = is_housekeeping(head.method, address.host, target.partition("?")[0])
        return Destination(self.stand_in(upstream), head, HOUSEKEEPING if is_aside else TURN)

    async def tunnel_to(self, address: Address) -> socket.socket:
        self._pass(address)
        try:
            async with reaching(str(address), via := chosen_proxy("https", address)):
                return await dial(address, via)
        except (ConnectionError, RatatoskrError) as error:
            raise RefusedRequest(HTTPStatus.BAD_GATEWAY, str(error)) from None

    def wanted_http2(self, address: Address) -> None:
        advice = "Have it use HTTP/1.1: a REST transport in place of gRPC, or in Node an HTTP/1 request handler"
        self._note("not-recorded", f"{address} was not recorded: the client speaks only HTTP/2. {advice}")

    def refused_certificate(self, address: Address, how: str) -> None:
        self._got_a_request[address] = True
        self._note("not-recorded", f"a client of {address} refused our certificate: {how}. {_WHAT_TO_TRUST}")

    def note_unused_tunnels(self) -> None:
        """Some clients judge a certificate only after the handshake, and then just hang up."""
        for address in (address for address, got_a_request in self._got_a_request.items() if not got_a_request):
            why = "sent no request, so it may have refused our certificate"
            self._note("not-recorded", f"a client of {address} {why}. {_WHAT_TO_TRUST}")

    def _redirected(self, target: str) -> tuple[str, str]:
        found, origins = _REDIRECTED.fullmatch(target), self._scope.origins
        if not (found and compare_digest(found[1], self._scope.secret) and int(found[2]) < len(origins)):
            why = "the path is not under a base URL that the command was given; --keep-urls leaves those as they are"
            raise RefusedRequest(HTTPStatus.FORBIDDEN, why)
        return origins[int(found[2])], found[3]

    def _upstream(self, origin: str) -> Upstream:
        if origin not in self._upstreams:
            try:
                self._upstreams[origin] = Upstream(origin, trust=self._trust)
            except RatatoskrError as error:
                raise RefusedRequest(HTTPStatus.BAD_REQUEST, str(error).replace("UPSTREAM", "the URL")) from None
        return self._upstreams[origin]

    def _pass(self, address: Address) -> None:
        if self.is_offline and not is_loopback(address.host):
            why = f"{address} is not in the recording, and a rerun has no network without --live"
            self._note("refused", why)
            raise RefusedRequest(HTTPStatus.BAD_GATEWAY, why)
        self.passed[address] = None
        self._note("tunnelled", str(address), "info")

    def _note(self, kind: NoteKind, text: str, level: str = "warning") -> None:
        if text not in self._noted:
            self._noted.add(text)
            self._journal.note(kind, text, level)


class NewConnection:
    """A connection to the forward proxy, until it is known to carry requests, TLS to decrypt, or a tunnel."""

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
        if not routes.decrypts(address):
            with await routes.tunnel_to(address) as server:
                await self._loop.sock_sendall(self._socket, _ESTABLISHED)
                await self._tunnel(server)
            return
        await self._loop.sock_sendall(self._socket, _ESTABLISHED)
        is_tls = (hello := await self._peek()).startswith(_TLS_HANDSHAKE)
        wants_http2 = _ONLY_HTTP2.search(hello) if is_tls else hello.startswith(_PLAIN_HTTP2)
        if wants_http2:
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
