"""A server that a proxy forwards to, and how to reach it: directly, over TLS, or through the user's own proxy."""

import asyncio
import base64
import re
import socket
from contextlib import closing
from pathlib import Path
from urllib.parse import SplitResult, quote, unquote, urlsplit

from ratatoskr.errors import RatatoskrError
from ratatoskr.net.link import Link, explain
from ratatoskr.net.tls import trusting
from ratatoskr.wire.http1 import HeadReader, Malformed, encode_head

_CONNECT_SECONDS = 30
_NEXT_ADDRESS_SECONDS = 0.25
_PORTS = {"http": 80, "https": 443}


class Upstream:
    def __init__(self, url: str, cacert: Path | None = None) -> None:
        parts, self.host, self.port = _split(url, "UPSTREAM")
        if "@" in parts.netloc:
            raise RatatoskrError("UPSTREAM may not hold credentials: the proxy sends only what your client sends")
        if parts.query or parts.fragment:
            raise RatatoskrError("UPSTREAM may have a path, but no query or fragment: have your client send those")
        if cacert and parts.scheme != "https":
            raise RatatoskrError("--cacert needs an UPSTREAM that starts with https://")
        self._name = f"[{self.host}]" if ":" in self.host else self.host
        self.authority = self._name if self.port == _PORTS[parts.scheme] else f"{self._name}:{self.port}"
        self.origin = f"{parts.scheme}://{self.authority}"
        self.prefix = quote(parts.path.rstrip("/"), safe="/%:@!$&'()*+,;=", errors="replace")
        self.url = self.origin + self.prefix
        self._tls = trusting(cacert) if parts.scheme == "https" else None
        self._tunnel = _tunnel_for(self.authority) if self._tls else None
        if self._tls:
            self._tls.set_alpn_protocols(["http/1.1"])

    async def connect(self, link: Link) -> None:
        """Open `link`, or raise a `ConnectionError` that says why not."""
        loop = asyncio.get_running_loop()
        try:
            async with asyncio.timeout(_CONNECT_SECONDS):
                if self._tunnel:
                    tunnel = await self._open_tunnel(*self._tunnel)
                    await loop.create_connection(lambda: link, sock=tunnel, ssl=self._tls, server_hostname=self.host)
                else:
                    await loop.create_connection(
                        lambda: link, self.host, self.port, ssl=self._tls, happy_eyeballs_delay=_NEXT_ADDRESS_SECONDS
                    )
        except OSError as error:
            way = f" through the proxy at {self._tunnel[1]}:{self._tunnel[2]}" if self._tunnel else ""
            is_ours = isinstance(error, TimeoutError) and not error.errno
            why = f"no connection after {_CONNECT_SECONDS} s" if is_ours else explain(error)
            raise ConnectionError(f"cannot reach {self.origin}{way}: {why}") from None

    async def _open_tunnel(self, proxy: SplitResult, host: str, port: int) -> socket.socket:
        address = f"{self._name}:{self.port}"
        headers = [("Host", address)]
        if proxy.username:
            login = f"{unquote(proxy.username)}:{unquote(proxy.password or '')}".encode(errors="replace")
            headers.append(("Proxy-Authorization", f"Basic {base64.b64encode(login).decode()}"))
        reader, writer = await asyncio.open_connection(host, port)
        with closing(writer):
            writer.write(encode_head(f"CONNECT {address} HTTP/1.1", headers))
            heads, head = HeadReader(request=False), None
            try:
                while head is None and (data := await reader.read(4096)):
                    head, _ = heads.feed(data)
            except Malformed:
                raise ConnectionError("its answer is not HTTP") from None
            if head is None or head.status // 100 != 2:
                raise ConnectionError(
                    f"it answered {head.status} {head.reason}" if head else "it closed the connection"
                )
            tunnel: socket.socket = writer.get_extra_info("socket").dup()
            return tunnel


def _split(url: str, what: str) -> tuple[SplitResult, str, int]:
    """A URL's parts, its host in ASCII and its port. Errors leave the URL out, as it may hold a password."""
    try:
        parts = urlsplit(url)
        host, port = (parts.hostname or "").encode("idna").decode(), parts.port
    except ValueError:
        raise RatatoskrError(f"{what} has a host or port that is not valid") from None
    if parts.scheme not in _PORTS or not re.fullmatch(r"[\w.:%-]+", host):
        raise RatatoskrError(f"{what} must be a URL such as https://api.example.com or http://127.0.0.1:8080")
    return parts, host, _PORTS[parts.scheme] if port is None else port


def _tunnel_for(authority: str) -> tuple[SplitResult, str, int] | None:
    from urllib.request import getproxies, proxy_bypass  # slow to import, and plain HTTP does without

    proxies = getproxies()
    scheme = "https" if "https" in proxies else "all"
    if scheme not in proxies or proxy_bypass(authority):
        return None
    url, variable = proxies[scheme], f"{scheme.upper()}_PROXY"
    if "://" in url and not url.lower().startswith("http://"):
        raise RatatoskrError(f"{variable} must be an http:// proxy; to go around it, put the upstream in NO_PROXY")
    return _split(url if "://" in url else f"http://{url}", variable)
