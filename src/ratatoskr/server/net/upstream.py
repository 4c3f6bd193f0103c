"""A server that a proxy forwards to, and how to reach it: directly, over TLS, or through the user's own proxy."""

import asyncio
import re
import ssl
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Protocol
from urllib.parse import quote

from ratatoskr.core.errors import RatatoskrError
from ratatoskr.core.wire.http1 import Head
from ratatoskr.dialects.hosts import authority_of
from ratatoskr.server.net.dialing import PORTS, UsersProxy, chosen_proxy, dial, split_url, trusting
from ratatoskr.server.net.failures import explain
from ratatoskr.server.net.link import Link

_CONNECT_SECONDS = 30
FOR_A_HOST = re.compile(r"/~([^/?]+)(.*)")  # a path on a server of ours that stands in for several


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
    """A real server."""

    def __init__(
        self,
        url: str,
        cacert: Path | None = None,
        *,
        trust: Callable[[Path | None], ssl.SSLContext] = trusting,
    ) -> None:
        parts, self._address = split_url(url, "UPSTREAM")
        self.host, self.port = self._address
        if "@" in parts.netloc:
            raise RatatoskrError("UPSTREAM may not hold credentials: the proxy sends only what your client sends")
        if parts.query or parts.fragment:
            raise RatatoskrError("UPSTREAM may have a path, but no query or fragment: have your client send those")
        if cacert and parts.scheme != "https":
            raise RatatoskrError("--cacert needs an UPSTREAM that starts with https://")
        self.authority = str(self._address).removesuffix(f":{PORTS[parts.scheme]}")
        self.origin = f"{parts.scheme}://{self.authority}"
        self.prefix = quote(parts.path.rstrip("/"), safe="/%:@!$&'()*+,;=", errors="replace")
        self.url = self.origin + self.prefix
        self._tls = trust(cacert) if parts.scheme == "https" else None
        self._via = chosen_proxy(parts.scheme, self._address)
        # An HTTP proxy takes a plain request itself, with the whole URL in it. Anything else goes through a tunnel.
        is_forwarded = self._via and self._via.scheme == parts.scheme == "http"
        self._forwarder = self._via if is_forwarded else None
        if self._tls:
            self._tls.set_alpn_protocols(["http/1.1"])

    async def connect(self, link: Link) -> None:
        async with reaching(self.origin, self._via):
            connection = await (dial(self._forwarder.address) if self._forwarder else dial(self._address, self._via))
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


def url_behind(server: str, upstream: str) -> str:
    """The base URL that stands for `upstream` at a server of ours that stands in for several."""
    parts, _ = split_url(re.sub("^ws", "http", upstream), "the upstream")
    url = f"{server}/~{authority_of(upstream)}{parts.path.rstrip('/')}"
    return url.replace("http", "ws", 1) if upstream.startswith("ws") else url


@asynccontextmanager
async def reaching(name: str, via: UsersProxy | None) -> AsyncIterator[None]:
    """Limit the time that connecting takes, and turn any failure into a `ConnectionError` that says why."""
    try:
        async with asyncio.timeout(_CONNECT_SECONDS):
            yield
    except OSError as error:
        way = f" through the proxy at {via.address}" if via else ""
        is_ours = isinstance(error, TimeoutError) and not error.errno
        why = f"no connection after {_CONNECT_SECONDS} s" if is_ours else explain(error)
        raise ConnectionError(f"cannot reach {name}{way}: {why}") from None
