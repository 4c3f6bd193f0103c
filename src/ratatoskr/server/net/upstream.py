"""A server that a proxy forwards to, and how to reach it: directly, over TLS, or through the user's own proxy."""

import asyncio
import re
import socket
import ssl
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from typing import Literal, Protocol, TypeAlias
from urllib.parse import quote
from weakref import WeakSet

from ratatoskr.core.errors import RatatoskrError
from ratatoskr.core.wire.http1 import Head
from ratatoskr.dialects.hosts import authority_of
from ratatoskr.server.net.dialing import PORTS, Address, UsersProxy, chosen_proxy, dial, split_url, trusting
from ratatoskr.server.net.failures import explain
from ratatoskr.server.net.link import Link

_CONNECT_SECONDS = 30
FOR_A_HOST = re.compile(r"/~([^/?]+)(.*)")  # a path on a server of ours that stands in for several
_HANDSHAKE, _CERTIFICATE_REQUEST = 22, 13  # a type of TLS record, and a type of message in it

FailureKind: TypeAlias = Literal["refused", "unknown-host", "timeout", "unreachable", "certificate"]
_FAILURE_KINDS: dict[type[OSError], FailureKind] = {
    ConnectionRefusedError: "refused",
    socket.gaierror: "unknown-host",
    TimeoutError: "timeout",
    ssl.SSLCertVerificationError: "certificate",
}


class Unreachable(ConnectionError):
    def __init__(self, server: str, reason: str, kind: FailureKind = "unreachable") -> None:
        super().__init__(f"cannot reach {server}: {reason}")
        self.reason, self.kind = reason, kind


class Reachable(Protocol):
    """What a relay needs of the server behind it."""

    origin: str

    async def connect(self, link: Link) -> None:
        """Open `link`, or raise a `ConnectionError` that says why not."""

    def as_sent(self, head: Head, stream: int) -> bytes:
        """The bytes to send for the head of a request, which is recorded as `stream`.

        A stand-in in this process takes the parsed head instead, and returns no bytes.
        """


class Upstream:
    """A real server. `on_attempt` is told of each attempt to connect to it, and whether that succeeded."""

    def __init__(
        self,
        url: str,
        cacert: Path | None = None,
        *,
        trust: Callable[[Path | None], ssl.SSLContext] = trusting,
        on_attempt: Callable[[Address, bool], None] = lambda address, succeeded: None,
    ) -> None:
        parts, self.address = split_url(url, "UPSTREAM")
        self.host, self.port = self.address
        self._on_attempt = partial(on_attempt, self.address)
        if "@" in parts.netloc:
            raise RatatoskrError("UPSTREAM may not hold credentials: the proxy sends only what your client sends")
        if parts.query or parts.fragment:
            raise RatatoskrError("UPSTREAM may have a path, but no query or fragment: have your client send those")
        if cacert and parts.scheme != "https":
            raise RatatoskrError("--cacert needs an UPSTREAM that starts with https://")
        self.authority = str(self.address).removesuffix(f":{PORTS[parts.scheme]}")
        self.origin = f"{parts.scheme}://{self.authority}"
        self.prefix = quote(parts.path.rstrip("/"), safe="/%:@!$&'()*+,;=", errors="replace")
        self.url = self.origin + self.prefix
        self._tls = trust(cacert) if parts.scheme == "https" else None
        self._via = chosen_proxy(parts.scheme, self.address)
        # An HTTP proxy takes a plain request itself, with the whole URL in it. Anything else goes through a tunnel.
        is_forwarded = self._via and self._via.scheme == parts.scheme == "http"
        self._forwarder = self._via if is_forwarded else None
        if self._tls:
            self._tls.set_alpn_protocols(["http/1.1"])

    async def connect(self, link: Link) -> None:
        async with reaching(self.origin, self._via, self._on_attempt):
            connection = await (dial(self._forwarder.address) if self._forwarder else dial(self.address, self._via))
            await asyncio.get_running_loop().create_connection(
                lambda: link, sock=connection, ssl=self._tls, server_hostname=self.host if self._tls else None
            )

    def as_sent(self, head: Head, stream: int) -> bytes:
        if not self._forwarder:
            return head.raw
        lines = [
            f"{head.method} {self.origin}{head.target} {head.version}",
            *map(": ".join, self._forwarder.headers),
            "",
        ]
        return "\r\n".join(lines).encode("latin-1") + head.raw.partition(b"\n")[2]


class ServerCheck:
    """Shakes hands with servers, and refuses one that asks for a client certificate, which only the client may have.

    `ssl` has no public way to learn that a server asked, so this watches the handshake's messages through the hook
    that CPython has had since 3.8. The hook would see every later record too, so it is set only during handshakes.
    """

    def __init__(self, context: ssl.SSLContext) -> None:
        self._context = context
        self._under_way = 0
        self._were_asked: WeakSet[ssl.SSLObject] = WeakSet()

    async def shake_hands(self, connection: socket.socket, host: str, link: Link) -> None:
        self._count_handshakes(+1)
        try:
            async with reaching(host, None):
                transport, _ = await asyncio.get_running_loop().create_connection(
                    lambda: link, sock=connection, ssl=self._context, server_hostname=host
                )
        finally:
            self._count_handshakes(-1)
        if transport.get_extra_info("ssl_object") in self._were_asked:
            link.abort()
            raise Unreachable(host, "the server asks for a client certificate", "certificate")

    def _count_handshakes(self, change: int) -> None:
        self._under_way += change
        self._context._msg_callback = self._watch if self._under_way else None  # type: ignore[attr-defined]

    def _watch(
        self, connection: ssl.SSLObject, direction: str, version: int, record: int, message: int, data: bytes
    ) -> None:
        if (record, message) == (_HANDSHAKE, _CERTIFICATE_REQUEST):
            self._were_asked.add(connection)


class Dialed:
    """A real server to which a TCP connection is open already. With a `check`, it speaks TLS."""

    def __init__(self, upstream: Upstream, connection: socket.socket, check: ServerCheck | None) -> None:
        self.origin = upstream.origin
        self._host, self._connection, self._check = upstream.host, connection, check

    async def connect(self, link: Link) -> None:
        if self._check:
            await self._check.shake_hands(self._connection.dup(), self._host, link)
        else:
            await asyncio.get_running_loop().create_connection(lambda: link, sock=self._connection.dup())

    def as_sent(self, head: Head, stream: int) -> bytes:
        return head.raw


def url_behind(server: str, upstream: str) -> str:
    """The base URL that stands for `upstream` at a server of ours that stands in for several."""
    parts, _ = split_url(re.sub("^ws", "http", upstream), "the upstream")
    url = f"{server}/~{authority_of(upstream)}{parts.path.rstrip('/')}"
    return url.replace("http", "ws", 1) if upstream.startswith("ws") else url


@asynccontextmanager
async def reaching(
    name: str, via: UsersProxy | None, on_attempt: Callable[[bool], None] = lambda succeeded: None
) -> AsyncIterator[None]:
    """Limit the time that connecting takes, and turn any failure into an `Unreachable` that says why."""
    try:
        async with asyncio.timeout(_CONNECT_SECONDS):
            yield
    except OSError as error:
        on_attempt(False)
        way = f" through the proxy at {via.address}" if via else ""
        is_ours = isinstance(error, TimeoutError) and not error.errno
        why = f"no connection after {_CONNECT_SECONDS} s" if is_ours else explain(error)
        kind = next((kind for cause, kind in _FAILURE_KINDS.items() if isinstance(error, cause)), None)
        raise Unreachable(name + way, why, kind or "unreachable") from None
    on_attempt(True)
