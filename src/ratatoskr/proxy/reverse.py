"""The route of a reverse proxy: every request goes to one upstream."""

import re
from collections.abc import Collection
from http import HTTPStatus

from msgspec.structs import replace

from ratatoskr.net import loopback
from ratatoskr.net.upstream import Upstream
from ratatoskr.proxy.relay import RefusedRequest
from ratatoskr.wire.headers import header_value
from ratatoskr.wire.http1 import Head

_HOST_LINE = re.compile(rb"(?im)^(host:[ \t]*)[^\r\n]*")


def reverse_route(upstream: Upstream, allowed_hosts: Collection[str], head: Head) -> tuple[Upstream, Head]:
    """The request with the upstream's host and path prefix. Every other byte stays."""
    if not head.target.startswith("/") and (head.method, head.target) != ("OPTIONS", "*"):
        why = "this is a reverse proxy: make it the client's base URL, not its HTTP proxy"
        raise RefusedRequest(HTTPStatus.BAD_REQUEST, why)
    host, origin = header_value(head.headers, "host"), header_value(head.headers, "origin")
    if refusal := loopback.refusal(host, origin, allowed_hosts):
        raise RefusedRequest(HTTPStatus.FORBIDDEN, refusal)
    target = head.target if head.target == "*" else upstream.prefix + head.target
    lines = head.raw.partition(b"\n")[2]
    headers = [(name, upstream.authority if name.lower() == "host" else value) for name, value in head.headers]
    if header_value(headers, "host"):
        lines = _HOST_LINE.sub(lambda line: line[1] + upstream.authority.encode(), lines)
    else:
        headers.insert(0, ("Host", upstream.authority))
        lines = f"Host: {upstream.authority}\r\n".encode() + lines
    raw = f"{head.method} {target} {head.version}\r\n".encode("latin-1") + lines
    return upstream, replace(head, raw=raw, target=target, headers=headers)
