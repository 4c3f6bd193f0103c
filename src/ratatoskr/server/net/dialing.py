"""Reach a server: choose the user's proxy if there is one, open the TCP connection, and say which CAs to trust."""

import asyncio
import base64
import os
import re
import socket
import ssl
import sys
from contextlib import suppress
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


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class UsersProxy(NamedTuple):
    address: Address
    headers: Headers  # its login, if it has one


def split_url(url: str, what: str) -> tuple[SplitResult, Address]:
    """A URL's parts, and its address in ASCII. Errors leave the URL out, as it may hold a password."""
    try:
        parts = urlsplit(url)
        host, port = (parts.hostname or "").encode("idna").decode(), parts.port
    except ValueError:
        raise RatatoskrError(f"{what} has a host or port that is not valid") from None
    if parts.scheme not in PORTS or not re.fullmatch(r"[\w.:%-]+", host):
        raise RatatoskrError(f"{what} must be a URL such as https://api.example.com or http://127.0.0.1:8080")
    return parts, Address(host, PORTS[parts.scheme] if port is None else port)


def basic_login(user: str, password: str) -> str:
    return f"Basic {base64.b64encode(f'{user}:{password}'.encode(errors='replace')).decode()}"


class ProxyPolicy(NamedTuple):
    """How one of our two transports reads `HTTP_PROXY`, `HTTPS_PROXY`, `ALL_PROXY` and `NO_PROXY`."""

    loopback_is_direct: bool  # even if NO_PROXY does not list it
    reads_ranges: bool  # such as 10.0.0.0/8 in NO_PROXY


RELAY_POLICY = ProxyPolicy(loopback_is_direct=False, reads_ranges=True)
CLIENT_POLICY = ProxyPolicy(loopback_is_direct=True, reads_ranges=False)


def chosen_proxy(policy: ProxyPolicy, scheme: str, host: str = "", authority: str = "") -> tuple[str, str] | None:
    """The URL of the user's proxy for a server, and the variable that names it. None means a direct connection.

    `authority` is the host with its port. With no host, the answer is for any server that `NO_PROXY` does not list.
    """
    if policy.loopback_is_direct and is_loopback(host):
        return None
    if sys.platform == "linux" and not any(name.lower().endswith("_proxy") for name in os.environ):
        return None
    from urllib.request import getproxies, proxy_bypass  # slow to import

    proxies = getproxies()
    name = scheme if scheme in proxies else "all"
    if name not in proxies or (host and proxy_bypass(authority)):
        return None
    if policy.reads_ranges and _is_in_a_range(host, proxies.get("no", "")):
        return None
    url = proxies[name]
    return url if "://" in url else f"http://{url}", f"{name.upper()}_PROXY"


def users_proxy(scheme: str, to: Address | None = None) -> UsersProxy | None:
    """The proxy through which the relay reaches an address, if any. The relay can use only an http:// proxy."""
    chosen = chosen_proxy(RELAY_POLICY, scheme, to.host, str(to)) if to else chosen_proxy(RELAY_POLICY, scheme)
    if chosen is None:
        return None
    url, variable = chosen
    if not url.lower().startswith("http://"):
        raise RatatoskrError(f"{variable} must be an http:// proxy; to go around it, put the upstream in NO_PROXY")
    parts, address = split_url(url, variable)
    if not parts.username:
        return UsersProxy(address, [])
    login = basic_login(unquote(parts.username), unquote(parts.password or ""))
    return UsersProxy(address, [("Proxy-Authorization", login)])


def _is_in_a_range(host: str, exempt: str) -> bool:
    for entry in exempt.replace(",", " ").split():
        with suppress(ValueError):
            if ip_address(host) in ip_network(entry, strict=False):
                return True
    return False


async def dial(to: Address, via: UsersProxy | None = None) -> socket.socket:
    """A connected socket, from which nothing that `to` sent has been read."""
    connection = await _connected(via.address if via else to)
    try:
        if via:
            await _open_tunnel(connection, to, via)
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


async def _open_tunnel(connection: socket.socket, to: Address, via: UsersProxy) -> None:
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


def trusting(cacert: Path | None) -> ssl.SSLContext:
    """A client's context that verifies against the CAs in this PEM file, or else against the system's."""
    try:
        return ssl.create_default_context(cafile=cacert)
    except ssl.SSLError:
        raise RatatoskrError(f"--cacert {cacert} holds no certificate in PEM form") from None
    except OSError as error:
        raise RatatoskrError(f"cannot read --cacert {cacert}: {error.strerror}") from None
