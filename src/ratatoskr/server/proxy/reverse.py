"""The route of a reverse proxy: every request goes to one upstream."""

import re
from collections.abc import Collection
from http import HTTPStatus

from msgspec.structs import replace

from ratatoskr.core.wire.headers import header_value
from ratatoskr.core.wire.http1 import Head
from ratatoskr.dialects.hosts import authority_of
from ratatoskr.server.net import loopback
from ratatoskr.server.net.upstream import FOR_A_HOST, Upstream
from ratatoskr.server.proxy.exchange import Destination
from ratatoskr.server.proxy.relay import RefusedRequest

_HOST_LINE = re.compile(rb"(?im)^(host:[ \t]*)[^\r\n]*")
_FOR_A_PROXY = ("proxy-authorization", "proxy-connection")
_LINE_FOR_A_PROXY = re.compile(rf"(?im)^(?:{'|'.join(_FOR_A_PROXY)}):[^\n]*\n".encode())


def reverse_route(
    upstream: Upstream, others: Collection[Upstream], allowed_hosts: Collection[str], head: Head
) -> Destination:
    """The request with the upstream's host and path prefix. Every other byte stays.

    A path that names one of the `others` goes to that one.
    """
    if not head.target.startswith("/") and (head.method, head.target) != ("OPTIONS", "*"):
        why = "this is a reverse proxy: make it the client's base URL, not its HTTP proxy"
        raise RefusedRequest(HTTPStatus.BAD_REQUEST, why)
    host, origin = header_value(head.headers, "host"), header_value(head.headers, "origin")
    if refusal := loopback.refusal(host, origin, allowed_hosts):
        raise RefusedRequest(HTTPStatus.FORBIDDEN, refusal)
    target = head.target if head.target == "*" else upstream.prefix + head.target
    meant = FOR_A_HOST.fullmatch(head.target)
    for other in others:
        if meant and meant[1] == authority_of(other.url):
            upstream, target = other, meant[2] or "/"
    return Destination(upstream, retargeted(head, target, upstream.authority), only_way_in=host)


def retargeted(head: Head, target: str, host: str | None, *, for_a_server: bool = False) -> Head:
    """The head with this target and, if one is given, this host. `for_a_server` drops what was meant for a proxy."""
    lines, headers = head.raw.partition(b"\n")[2], head.headers
    if for_a_server:
        lines = _LINE_FOR_A_PROXY.sub(b"", lines)
        headers = [header for header in headers if header[0].lower() not in _FOR_A_PROXY]
    if host and any(name.lower() == "host" for name, _ in headers):
        headers = [(name, host if name.lower() == "host" else value) for name, value in headers]
        lines = _HOST_LINE.sub(lambda line: line[1] + host.encode(), lines)
    elif host:
        headers, lines = [("Host", host), *headers], f"Host: {host}\r\n".encode() + lines
    raw = f"{head.method} {target} {head.version}\r\n".encode("latin-1") + lines
    return replace(head, raw=raw, target=target, headers=headers)
