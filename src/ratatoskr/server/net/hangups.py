"""Learn that a peer has gone without reading from it, which back-pressure may forbid."""

import re
import select
import socket
from asyncio.trsock import TransportSocket
from contextlib import suppress
from pathlib import Path

from ratatoskr.server.net.loopback import is_loopback

# After 15 s of silence the kernel probes every 5 s, and gives up after 6 probes. macOS calls the first TCP_KEEPALIVE.
_PROBES = {"TCP_KEEPIDLE": 15, "TCP_KEEPALIVE": 15, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 6}
_FIN_WAIT_1 = b"04"  # a socket that was closed, and has not got that across yet


def probe_when_silent(connection: TransportSocket) -> None:
    """Have the kernel break the connection if the peer's machine or socket is no longer there."""
    with suppress(OSError):
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in _PROBES.items():
            if hasattr(socket, name):
                connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


def has_hung_up(connection: TransportSocket) -> bool:
    """Whether the peer has closed or the connection has broken, though bytes from it may still be unread."""
    if not hasattr(select, "poll") or connection.fileno() < 0:
        return False
    events = select.poll()
    events.register(connection.fileno(), getattr(select, "POLLRDHUP", select.POLLHUP))
    return bool(events.poll(0)) or _is_closing_on_this_machine(connection)


def _is_closing_on_this_machine(connection: TransportSocket) -> bool:
    """A close waits behind the peer's unsent bytes, so it never reaches a full socket. Linux lists it all the same."""
    with suppress(OSError):
        (host, port), own_port = connection.getpeername()[:2], connection.getsockname()[1]
        if is_loopback(host):
            table = Path("/proc/net/tcp6" if ":" in host else "/proc/net/tcp").read_bytes()
            return bool(re.search(rb":%04X \w+:%04X %b " % (port, own_port, _FIN_WAIT_1), table))
    return False
