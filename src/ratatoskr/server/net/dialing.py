"""Reach a server: choose the user's proxy if there is one, open the TCP connection, and say which CAs to trust."""

import asyncio
import base64
import os
import re
import socket
import ssl
import sys
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import partial
from ipaddress import ip_address, ip_network
from pathlib import Path
from typing import NamedTuple
from urllib.parse import SplitResult, unquote, urlsplit

from ratatoskr.core.errors import RatatoskrError
from ratatoskr.core.wire.headers import Headers
from ratatoskr.core.wire.http1 import HeadReader, Malformed, encode_head
from ratatoskr.server.net.loopback import is_loopback

PORTS = {"http": 80, "https": 443}
_NEXT_ADDRESS_SECONDS = 0.25
_PROXY_PORTS = PORTS | {"socks5": 1080}
_SOCKS_SPELLINGS = ("socks", "socks5h")  # the proxy is always given the server's name, and looks it up itself
NOT_SOCKS = "its answer is not SOCKS5"


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class UsersProxy(NamedTuple):
    """The proxy that the user's environment names."""

    scheme: str
    address: Address
    user: str = ""
    password: str = ""

    @property
    def headers(self) -> Headers:
        """The login for an HTTP proxy, if it has one."""
        return [("Proxy-Authorization", basic_login(self.user, self.password))] if self.user else []


def split_url(url: str, what: str) -> tuple[SplitResult, Address]:
    """A URL's parts, and its address in ASCII. Errors leave the URL out, as it may hold a password."""
    try:
        parts = urlsplit(url)
        host, port = (parts.hostname or "").encode("idna").decode(), parts.port
    except ValueError:
        raise RatatoskrError(
            f"{what} has a host or port that is not valid; write it like http://127.0.0.1:8080"
        ) from None
    if parts.scheme not in PORTS or not re.fullmatch(r"[\w.:%-]+", host):
        raise RatatoskrError(f"{what} must be a URL such as https://api.example.com or http://127.0.0.1:8080")
    return parts, Address(host, PORTS[parts.scheme] if port is None else port)


def basic_login(user: str, password: str) -> str:
    return f"Basic {base64.b64encode(f'{user}:{password}'.encode(errors='replace')).decode()}"


def chosen_proxy(scheme: str, to: Address) -> UsersProxy | None:
    """The user's proxy for a server, or None for a direct connection. Every command asks this.

    It reads `HTTP_PROXY`, `HTTPS_PROXY`, `ALL_PROXY` and `NO_PROXY`. This machine is always reached directly: the proxy
    would reach its own loopback instead, and would be handed the request's key.
    """
    if _is_this_machine(to.host):
        return None
    if sys.platform == "linux" and not any(name.lower().endswith("_proxy") for name in os.environ):
        return None
    from urllib.request import getproxies, proxy_bypass  # slow to import

    proxies = getproxies()
    name = scheme if scheme in proxies else "all"
    exemptions = proxies.get("no", "").lower().replace(",", " ").split()
    if name not in proxies or any(_exempts(entry, to) for entry in exemptions):
        return None
    if proxy_bypass(str(to)):  # macOS and Windows keep exemptions in their settings
        return None
    return _parsed_proxy(proxies[name].strip(), f"{name.upper()}_PROXY")


def _is_this_machine(host: str) -> bool:
    return is_loopback(host) or host in ("0.0.0.0", "::") or host.rstrip(".").endswith(".localhost")


def _exempts(entry: str, to: Address) -> bool:
    """Whether an entry of `NO_PROXY`, such as `10.0.0.0/8`, `*.example.com` or `example.com:8443`, covers `to`."""
    if with_port := re.fullmatch(r"(\[.*\]|[^:]*):(\d+)", entry):
        return with_port[2] == str(to.port) and _exempts(with_port[1], to)
    entry, host = entry.strip("[]."), to.host.rstrip(".")
    with suppress(ValueError):
        return ip_address(host) in ip_network(entry, strict=False)
    return fnmatchcase(host, entry) or host.endswith(f".{entry}")


def _parsed_proxy(url: str, variable: str) -> UsersProxy:
    scheme, _, rest = url.partition("://") if "://" in url else ("http", "", url)
    scheme = "socks5" if scheme.lower() in _SOCKS_SPELLINGS else scheme.lower()
    parts, address = split_url(f"http://{rest}", variable)
    port = parts.port or _PROXY_PORTS.get(scheme, address.port)
    return UsersProxy(scheme, Address(address.host, port), unquote(parts.username or ""), unquote(parts.password or ""))


async def dial(to: Address, via: UsersProxy | None = None) -> socket.socket:
    """A connected socket, from which nothing that `to` sent has been read."""
    if via and via.scheme not in ("http", "socks5"):
        raise ConnectionError(
            f"it is {via.scheme}://, not http:// or socks5://; to go around it, add {to.host} to NO_PROXY"
        )
    connection = await _connected(via.address if via else to)
    try:
        if via:
            open_tunnel = _open_socks_tunnel if via.scheme == "socks5" else _open_http_tunnel
            await open_tunnel(connection, to, via)
    except BaseException:
        connection.close()
        raise
    return connection


async def _connected(to: Address) -> socket.socket:
    """Race a host's addresses, each a moment after the last. asyncio's own race leaks its socket if it is cancelled."""
    loop, attempts = asyncio.get_running_loop(), dict[asyncio.Task[None], socket.socket]()
    waiting = await loop.getaddrinfo(*to, type=socket.SOCK_STREAM)
    failure: BaseException = ConnectionError()
    try:
        while waiting or attempts:
            if waiting:
                family, kind, protocol, _, address = waiting.pop(0)
                try:
                    (connection := socket.socket(family, kind, protocol)).setblocking(False)
                except OSError as error:  # such as a machine with no IPv6
                    failure = error
                    continue
                attempts[asyncio.create_task(loop.sock_connect(connection, address))] = connection
            patience = _NEXT_ADDRESS_SECONDS if waiting else None
            for ended in (await asyncio.wait(attempts, timeout=patience, return_when=asyncio.FIRST_COMPLETED))[0]:
                if (refusal := ended.exception()) is None:
                    return attempts.pop(ended)
                failure = refusal
                attempts.pop(ended).close()
        raise failure
    finally:
        for attempt, connection in attempts.items():
            if not attempt.cancel():
                attempt.exception()  # or it is logged as never retrieved
            attempt.add_done_callback(partial(_close, connection))


def _close(connection: socket.socket, attempt: object) -> None:
    connection.close()


async def _open_http_tunnel(connection: socket.socket, to: Address, via: UsersProxy) -> None:
    loop = asyncio.get_running_loop()
    await loop.sock_sendall(connection, encode_head(f"CONNECT {to} HTTP/1.1", [("Host", str(to)), *via.headers]))
    heads, head = HeadReader(request=False), None
    try:
        while head is None and (byte := await loop.sock_recv(connection, 1)):
            head, _ = heads.feed(byte)
    except Malformed:
        raise ConnectionError("its answer is not HTTP") from None
    if head is None or head.status // 100 != 2:
        raise ConnectionError(f"it answered {head.status} {head.reason}" if head else "it closed the connection")


async def _open_socks_tunnel(connection: socket.socket, to: Address, via: UsersProxy) -> None:
    from socksio import SOCKSError, socks5  # few have such a proxy, so no command's start waits for this

    loop, methods = asyncio.get_running_loop(), socks5.SOCKS5AuthMethod

    async def read(size: int) -> bytes:
        """Read no further, because what follows the proxy's last answer is the server's."""
        data = b""
        while len(data) < size:
            if not (more := await loop.sock_recv(connection, size - len(data))):
                raise ConnectionError("it closed the connection")
            data += more
        return data

    offered = [methods.NO_AUTH_REQUIRED, methods.USERNAME_PASSWORD] if via.user else [methods.NO_AUTH_REQUIRED]
    try:
        await loop.sock_sendall(connection, socks5.SOCKS5AuthMethodsRequest(offered).dumps())
        method = socks5.SOCKS5AuthReply.loads(await read(2)).method
        if method not in offered:
            raise ConnectionError("it wants a login that it was not given")
        if method == methods.USERNAME_PASSWORD:
            login = socks5.SOCKS5UsernamePasswordRequest(os.fsencode(via.user), os.fsencode(via.password))
            await loop.sock_sendall(connection, login.dumps())
            if not socks5.SOCKS5UsernamePasswordReply.loads(await read(2)).success:
                raise ConnectionError("it refused the login")
        request = socks5.SOCKS5CommandRequest.from_address(socks5.SOCKS5Command.CONNECT, (to.host, to.port))
        await loop.sock_sendall(connection, request.dumps())
        # The answer ends with an IPv4 address, an IPv6 address or a name after its length, and then a port.
        start = await read(5)
        address_left = {1: 3, 4: 15}.get(start[3], start[4])
        code = socks5.SOCKS5Reply.loads(start + await read(address_left + 2)).reply_code
    except SOCKSError:
        raise ConnectionError(NOT_SOCKS) from None
    if code != socks5.SOCKS5ReplyCode.SUCCEEDED:
        raise ConnectionError(f"it answered: {code.name.lower().replace('_', ' ')}")


def trusting(cacert: Path | None) -> ssl.SSLContext:
    """A client's context that trusts the usual CAs, and those in this PEM file too."""
    context = ssl.create_default_context()
    if ssl.get_default_verify_paths().cafile is None:  # as with python.org's builds for macOS
        import certifi

        context.load_verify_locations(certifi.where())
    try:
        if cacert:
            context.load_verify_locations(cacert)
    except ssl.SSLError:
        raise RatatoskrError(
            f"--cacert {cacert} holds no certificate in PEM form; give a file with a BEGIN CERTIFICATE line"
        ) from None
    except OSError as error:
        raise RatatoskrError(f"cannot read --cacert {cacert}: {error.strerror}") from None
    return context
