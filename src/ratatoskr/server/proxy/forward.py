"""The forward proxy's decisions: who may use it, where each request goes, and what is passed on unread.

`tunnels.py` takes a connection through the steps at which these are asked.
"""

import re
import socket
import ssl
from collections.abc import Callable
from functools import cache, partial
from hmac import compare_digest
from http import HTTPStatus
from typing import NamedTuple

from ratatoskr.core.errors import RatatoskrError
from ratatoskr.core.records import CONNECT, HOUSEKEEPING, TURN, Close, Note, NoteKind, Request
from ratatoskr.core.wire.headers import header_value
from ratatoskr.core.wire.http1 import Head
from ratatoskr.core.wire.tls import ClientHello
from ratatoskr.dialects.hosts import is_housekeeping
from ratatoskr.server.net.authority import Authority
from ratatoskr.server.net.dialing import Address, chosen_proxy, dial
from ratatoskr.server.net.failures import explain
from ratatoskr.server.net.upstream import Dialed, Reachable, ServerCheck, Unreachable, Upstream, reaching
from ratatoskr.server.proxy.exchange import Destination
from ratatoskr.server.proxy.journal import Journal
from ratatoskr.server.proxy.own_servers import OwnServers
from ratatoskr.server.proxy.probing import Sender
from ratatoskr.server.proxy.relay import RefusedRequest, Route
from ratatoskr.server.proxy.scope import Scope
from ratatoskr.server.proxy.server import retargeted

_ABSOLUTE = re.compile(r"(?i)(?:http|ws)(s?)://([^/?#]+)(.*)")
_REDIRECTED = re.compile(r"/(\w+)/(\d{1,4})((?:[/?].*)?)", re.ASCII)
_WHAT_TO_TRUST = "Have it trust the file that $SSL_CERT_FILE names, or pass the host on with --pass"
_CERTIFICATE_ALERT = re.compile(r"ALERT_(?:UNKNOWN_CA|\w*CERTIFICATE)")


class Client(NamedTuple):
    """One connection from the command."""

    port: int  # its own end
    has_probe: bool = False  # the probe opened it, so it carries HTTP, and its client speaks first
    is_any_protocol: bool = False  # but in a rerun the probe also brings the others, such as a database driver's


class WhyUnread(NamedTuple):
    code: str
    words: str


ASKED = WhyUnread("asked", "--pass names it")
NOT_HTTP = WhyUnread("not-http", "it is not HTTP/1")
HTTP2 = WhyUnread("http2", "the client uses HTTP/2")
UNKNOWN_TRUST = WhyUnread("unknown-trust", "the client may not trust our CA; if it does, add --open HOST")
OWN_TRUST = WhyUnread("own-trust", "the client has its own CA, a pinned certificate or a client certificate")
ODD_HELLO = WhyUnread("odd-hello", "the client's TLS greeting cannot be read, or names another host")
DIRECT = WhyUnread("direct", "the program connected to it directly, as a database driver does")
EXPIRED = WhyUnread("expired", "the run has outlived its CA")


class Gate:
    """Says which servers may be reached. This one, for `run`, lets everything through; a rerun has a `Seal`."""

    def is_recorded(self, address: Address) -> bool:
        """Whether the recording that is being replayed has HTTP for this address."""
        return False

    def stands_in_for(self, address: Address) -> bool:
        """Whether the real server is kept out of reach."""
        return False

    def check_connection(self, address: Address) -> None:
        """Raise `Unreachable` if a connection to a server that has a stand-in is to fail."""

    def upstream_for(self, upstream: Upstream, request: Request) -> Reachable:
        """What answers this request. It may raise `RefusedRequest`."""
        return upstream

    def check_unread(self, address: Address, why: WhyUnread) -> None:
        """Raise `RefusedRequest` if this may not be passed on unread."""

    def note_refused_certificate(self, address: Address) -> None:
        """A client gave up, so its request was never seen."""


class ForwardRoutes:
    """Decides where each request goes, and notes what could not be recorded.

    The probe sets `client_trusts`. Given a client's port, it says whether that client will accept our certificate, or
    gives None if it does not know. It also sets `sender_on`, which says what code sent the request from a port.
    A rerun sets `gate`.
    """

    def __init__(self, scope: Scope, authority: Authority, own: Address, journal: Journal) -> None:
        self.client_trusts: Callable[[int], bool | None] = lambda port: None
        self.sender_on: Callable[[int], Sender] = lambda port: Sender()
        self.gate = Gate()
        self.passed: dict[tuple[Address, WhyUnread], None] = {}  # all that was passed on unread, in order
        self.own_servers = OwnServers(scope.secret)
        self.now = journal.writer.now
        self._scope, self._authority, self._own, self._journal = scope, authority, own, journal
        self._trust = cache(lambda _: scope.trust())
        self._server_check = cache(lambda: ServerCheck(self._trust(None)))
        self._upstreams: dict[str, Upstream] = {}
        self._unfit_servers: dict[Address, WhyUnread] = {}
        # The next three are about hosts whose TLS was opened without the probe's word that the client would accept it.
        self._opened_on_faith: dict[Address, None] = {}
        self._refused_us: set[Address] = set()
        self._got_a_request: set[Address] = set()
        self._noted: set[str] = set()

    def admit(self, head: Head) -> None:
        login = header_value(head.headers, "proxy-authorization")
        if not compare_digest(login.encode(), self._scope.login.encode()):
            why = "this proxy serves only the command that it started, which has its login in $HTTPS_PROXY"
            raise RefusedRequest(HTTPStatus.PROXY_AUTHENTICATION_REQUIRED, why)

    # Requests

    def route_for(self, client: Client, origin: str | None) -> Route:
        """The route for one connection's requests. If they come through a tunnel, `origin` is where that leads."""
        process = None if client.has_probe else self.own_servers.sending_from(client.port)  # the probe knows its own
        return partial(self._route, client, process, origin)

    def _route(self, client: Client, process: int | None, origin: str | None, head: Head) -> Destination:
        upstream, head = self._target_of(origin, head)
        address, sender = upstream.address, self.sender_on(client.port)
        if self.is_passed(address):
            self.gate.check_unread(address, ASKED)
            self.note_unread(address, ASKED)
            return Destination(upstream, head, role=None, is_transparent=True)
        self._got_a_request.add(address)
        is_tool = not self._scope.is_model(address)
        is_aside = not is_tool and is_housekeeping(head.method, address.host, head.target.partition("?")[0])
        request = Request(None, 0, head.method, upstream.origin + head.target, head.headers, tool=is_tool)
        reached = self.gate.upstream_for(upstream, request)
        return Destination(
            reached,
            head,
            role=HOUSEKEEPING if is_aside else TURN,
            is_transparent=True,
            is_tool=is_tool,
            frames=sender.frames,
            test=sender.test,
            process=self.own_servers.server_of(sender.process) if sender.process else process,
            server_process=self.own_servers.listening_at(address) if reached is upstream else None,
        )

    def _target_of(self, origin: str | None, head: Head) -> tuple[Upstream, Head]:
        """The server that a request is for, and its head as that server should get it."""
        target = head.target
        if absolute := _ABSOLUTE.fullmatch(target):
            if origin is None and absolute[2] != str(self._own):
                self.admit(head)
            origin = origin or f"http{absolute[1].lower()}://{absolute[2]}"
            target = absolute[3]
        host = None
        if origin is None or origin.endswith(f"//{self._own}"):
            origin, target = self._redirected(target)
            host = self._upstream(origin).authority
        target = target if target[:1] in ("/", "*") else f"/{target}"
        return self._upstream(origin), retargeted(head, target, host, for_a_server=True)

    def _redirected(self, target: str) -> tuple[str, str]:
        found, origins = _REDIRECTED.fullmatch(target), self._scope.origins
        if not (found and compare_digest(found[1], self._scope.secret) and int(found[2]) < len(origins)):
            why = "the path is not under a base URL that the command was given; --keep-urls leaves those as they are"
            raise RefusedRequest(HTTPStatus.FORBIDDEN, why)
        return origins[int(found[2])], found[3]

    def _upstream(self, origin: str) -> Upstream:
        if origin not in self._upstreams:
            try:
                upstream = Upstream(origin, trust=self._trust, on_attempt=self.own_servers.note_attempt)
            except RatatoskrError as error:
                raise RefusedRequest(HTTPStatus.BAD_REQUEST, str(error).replace("UPSTREAM", "the URL")) from None
            self._upstreams[origin] = upstream
        return self._upstreams[origin]

    # Tunnels

    def is_own(self, address: Address) -> bool:
        """Whether this is the proxy's own address, which a rewritten base URL has."""
        return address == self._own

    def is_answered_here(self, address: Address) -> bool:
        """Whether a tunnel's requests can be read with no connection to its address."""
        return self.is_own(address) or self.gate.stands_in_for(address)

    def is_passed(self, address: Address) -> bool:
        return not self.is_own(address) and self._scope.is_passed(address)

    def dials_first(self, client: Client, address: Address) -> bool:
        """Whether to reach the server before a CONNECT is answered.

        The probe sends plain HTTP through a tunnel too. The user's own proxy may allow no tunnel for that, so behind
        one we wait to see what the client speaks.
        """
        if self.is_own(address):
            return False
        if self.gate.stands_in_for(address):
            self.gate.check_connection(address)
            return False
        try:
            return not (client.has_probe and any(chosen_proxy(scheme, address) for scheme in ("http", "https")))
        except RatatoskrError:  # dialing reports it
            return True

    async def dial(self, client: Client, address: Address) -> socket.socket:
        try:
            via = None if client.is_any_protocol else chosen_proxy("https", address)
        except RatatoskrError as error:
            raise Unreachable(str(address), str(error)) from None
        async with reaching(str(address), via, partial(self.own_servers.note_attempt, address)):
            return await dial(address, via)

    def reached_over(self, connection: socket.socket, origin: str) -> Reachable:
        check = self._server_check() if origin.startswith("https:") else None
        return Dialed(self._upstream(origin), connection, check)

    def why_not_to_open(self, client: Client, address: Address, hello: ClientHello | None) -> WhyUnread | None:
        """What stands against opening a client's TLS, before the server has been asked.

        A model's host, and one that the user or a rerun's recording names, is opened unless the probe objects. Any
        other is opened only if the probe vouches for the client, and nothing about the connection would change.
        """
        if hello is None or hello.server_name.rstrip(".") not in ("", address.host.rstrip(".")):
            return ODD_HELLO
        is_named = self.is_answered_here(address) or self._scope.is_named(address)
        trusts = self.client_trusts(client.port)
        if hello.protocols and "http/1.1" not in hello.protocols:
            return HTTP2 if "h2" in hello.protocols else NOT_HTTP
        if trusts is False or (trusts is None and address in self._refused_us):
            return OWN_TRUST
        if trusts is None and not is_named:
            return UNKNOWN_TRUST
        if "h2" in hello.protocols and not is_named:  # some clients offer HTTP/1.1 as well, and then do not speak it
            return HTTP2
        if self._authority.has_expired:
            return EXPIRED
        return self._unfit_servers.get(address)

    def context_for(self, client: Client, address: Address) -> ssl.SSLContext:
        if not self.client_trusts(client.port):
            self._opened_on_faith[address] = None
        return self._authority.context_for(address.host)

    def note_unfit_server(self, address: Address, failure: Unreachable) -> WhyUnread:
        """Our handshake with a server failed. Where a second one would fail too, none is tried."""
        why = WhyUnread("server", failure.reason)
        if failure.kind == "certificate":
            self._unfit_servers[address] = why
        return why

    def note_failed_handshake(self, address: Address, error: OSError) -> None:
        """Our handshake with a client failed. If it said that our certificate is why, its next try is passed on."""
        if isinstance(error, ssl.SSLError) and _CERTIFICATE_ALERT.search(str(error)):
            self._opened_on_faith.pop(address, None)
            self.gate.note_refused_certificate(address)
            if address not in self._got_a_request:  # or one odd client would end the recording of all the others
                self._refused_us.add(address)
            self._warn(
                "not-recorded", f"a client of {address} refused our certificate: {explain(error)}. {_WHAT_TO_TRUST}"
            )

    # What was not recorded

    def record_unreachable(self, client: Client, address: Address, failure: Unreachable, started: int) -> None:
        """The request that the client meant to send is never seen, so the attempt to connect stands for it."""
        if self.is_passed(address):
            self.note_unread(address, ASKED)
            return
        stream, is_tool = self._journal.next_stream(), not self._scope.is_model(address)
        attempt = Request(started, stream, CONNECT, f"tcp://{address}", tool=is_tool)
        kind = Note(started, "unreachable", stream=stream, data=failure.kind)
        self._journal.append(attempt, kind, Close(self.now(), stream, "error", str(failure)))

    def note_unread(self, address: Address, why: WhyUnread) -> None:
        if (address, why) in self.passed:
            return
        self.passed[address, why] = None
        self._journal.note("tunnelled", str(address), "info", data=why.code)
        if why != ASKED and self._scope.is_named(address):
            self._warn("not-recorded", f"{address} was not recorded: {why.words}")

    def note_unused_tunnels(self) -> None:
        """Some clients judge a certificate only after the handshake, and then just hang up."""
        for address in self._opened_on_faith:
            if address not in self._got_a_request and not self.is_own(address):
                why = "sent no request, so it may have refused our certificate"
                self._warn("not-recorded", f"a client of {address} {why}. {_WHAT_TO_TRUST}")

    def _warn(self, kind: NoteKind, text: str) -> None:
        if text not in self._noted:
            self._noted.add(text)
            self._journal.note(kind, text)
