"""One TCP or TLS connection of a server or proxy, with back-pressure and each way to end it.

Back-pressure stops us reading from a peer, so the functions at the end learn that it has gone without a read.
"""

import asyncio
import math
import os
import re
import select
import socket
import struct
import sys
from asyncio.trsock import TransportSocket
from collections.abc import Callable, Coroutine
from contextlib import suppress
from pathlib import Path
from typing import cast

from ratatoskr.server.net.loopback import is_loopback

_READ_BYTES = 256 * 1024
_IN_FLIGHT_BYTES = 64 * 1024  # a peer that keeps up may have this much unacknowledged
_LINGER_SECONDS = 5.0
_DRAIN_POLL_SECONDS = 0.01
_FIRST_HANG_UP_POLL_SECONDS, _LAST_HANG_UP_POLL_SECONDS = 0.1, 2.0

# After 15 s of silence the kernel probes every 5 s, and gives up after 6 probes. macOS calls the first TCP_KEEPALIVE.
_PROBES = {"TCP_KEEPIDLE": 15, "TCP_KEEPALIVE": 15, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 6}
_FIN_WAIT_1 = b"04"  # a socket that was closed, and has not got that across yet


class Links:
    """The open sockets of one loop. They share a buffer, as allocating one for each read costs more than the read."""

    def __init__(self) -> None:
        self.open: set[Link] = set()
        self.buffer = memoryview(bytearray(_READ_BYTES))
        self.tasks: set[asyncio.Task[None]] = set()

    def spawn(self, work: Coroutine[None, None, None]) -> asyncio.Task[None]:
        """Start a task that is cancelled when the listener closes."""
        self.tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self.tasks.discard)
        return task


class Link(asyncio.BufferedProtocol):
    """A connection that reports through callbacks.

    `on_end`: the peer ended it, with the error if not in good order. It is not called once we have ended it.
    `on_change`: it opened, or `writable` changed. `on_stop`: the listener is closing, and is about to abort it.
    A `watched` link also ends if its peer vanishes without a word, or leaves while we are not reading.
    """

    transport: asyncio.Transport

    def __init__(
        self,
        links: Links,
        on_data: Callable[[bytes], None],
        on_end: Callable[[Exception | None], None],
        on_change: Callable[[], None] = lambda: None,
        on_stop: Callable[[], None] = lambda: None,
        *,
        watched: bool = False,
    ) -> None:
        self.is_open = False
        self.writable = asyncio.Event()  # clear while the peer is behind with reading
        self.writable.set()
        self.on_stop = on_stop
        self.links = links
        self._buffer = links.buffer
        self._on_data = on_data
        self._on_end = on_end
        self._on_change = on_change
        self._is_reading = True
        self._timer: asyncio.TimerHandle | None = None
        self._is_watched = watched
        self._peer_has_left = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport, self.is_open = cast(asyncio.Transport, transport), True
        self._socket = transport.get_extra_info("socket")  # a TLS transport forgets it before it reports its end
        self.links.open.add(self)
        self._set_option(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if self._is_watched:
            _probe_when_silent(self._socket)
        self._on_change()

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._buffer

    def buffer_updated(self, nbytes: int) -> None:
        if self.is_open:
            self._on_data(bytes(self._buffer[:nbytes]))

    def eof_received(self) -> None:
        self._peer_ended(None)

    def connection_lost(self, exc: Exception | None) -> None:
        self.links.open.discard(self)
        self._cancel_timer()
        if isinstance(exc, OSError) and self.is_open and self.transport.get_extra_info("sslcontext") is None:
            self._read_what_is_left()
        self._peer_ended(exc)

    def pause_writing(self) -> None:
        self.writable.clear()
        self._on_change()

    def resume_writing(self) -> None:
        self.writable.set()
        self._on_change()

    def write(self, data: bytes) -> None:
        if not self.transport.is_closing():
            self.transport.write(data)

    def set_reading(self, wanted: bool) -> None:
        wanted |= self._peer_has_left  # all that can still come is what the kernel holds
        if wanted == self._is_reading or self.transport.is_closing():
            return
        self._is_reading = wanted
        if wanted:
            self._cancel_timer()
            self.transport.resume_reading()
        else:
            self.transport.pause_reading()
            if self._is_watched:
                self._after(_FIRST_HANG_UP_POLL_SECONDS, self._poll_for_hang_up)

    def close(self) -> None:
        """Send what is waiting, then close. Closing on unread input would reset, so the peer gets time to stop."""
        self.is_open = False
        self.set_reading(True)
        if self.transport.is_closing():
            return
        if not self.transport.can_write_eof():  # TLS lingers by itself
            self.transport.close()
            return
        with suppress(OSError):
            self.transport.write_eof()
        self._after(_LINGER_SECONDS, self.transport.close)

    def abandon(self) -> None:
        """Close, but give up on a peer that stops taking what is waiting."""
        self.close()
        self._discard_unless_draining(math.inf)

    def discard(self) -> None:
        """End at once. A close would wait behind what the peer has not taken, so then it is a reset."""
        self.abort(reset=not self.writable.is_set() or self._backlog() > _IN_FLIGHT_BYTES)

    def reset(self) -> None:
        """End with a TCP reset, but only once the peer has all that was written, which a reset would discard."""
        self.is_open = False
        self.set_reading(True)
        if self._backlog():
            self._after(_DRAIN_POLL_SECONDS, self.reset)
        else:
            self.abort(reset=True)

    def abort(self, *, reset: bool = False) -> None:
        self.is_open = False
        if self in self.links.open:
            if reset:
                self._set_option(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.transport.abort()

    def detach(self) -> socket.socket:
        """Give up the connection, which stays open, as a bare socket."""
        connection: socket.socket = self._socket.dup()
        self.transport.pause_reading()
        self.abort()
        return connection

    def _backlog(self) -> int:
        """How many of the bytes written the peer has yet to take."""
        return self.transport.get_write_buffer_size() + self._unacknowledged()

    def _discard_unless_draining(self, earlier: float) -> None:
        if (backlog := self._backlog()) < earlier:
            self._after(_LINGER_SECONDS, lambda: self._discard_unless_draining(backlog))
        else:
            self.discard()

    def _poll_for_hang_up(self, interval: float = _FIRST_HANG_UP_POLL_SECONDS) -> None:
        self._peer_has_left = _has_hung_up(self._socket)
        if self._peer_has_left:
            self.set_reading(True)
        else:
            self._after(interval, lambda: self._poll_for_hang_up(min(2 * interval, _LAST_HANG_UP_POLL_SECONDS)))

    def _after(self, seconds: float, action: Callable[[], None]) -> None:
        """A link has one timer, so this replaces whatever was due."""
        self._cancel_timer()
        self._timer = asyncio.get_running_loop().call_later(seconds, action)

    def _cancel_timer(self) -> None:
        if self._timer:
            self._timer.cancel()

    def _peer_ended(self, error: Exception | None) -> None:
        if self.is_open:
            self.is_open = False
            self._on_end(error)

    def _read_what_is_left(self) -> None:
        """A failed write stops asyncio from reading, though the peer's last words (a 413, say) may be waiting."""
        with suppress(OSError):
            descriptor = self._socket.fileno()
            while self.is_open and (data := os.read(descriptor, _READ_BYTES)):
                self._on_data(data)

    def _set_option(self, level: int, option: int, value: int | bytes) -> None:
        with suppress(OSError):
            self._socket.setsockopt(level, option, value)

    def _unacknowledged(self) -> int:
        """How many bytes the kernel still holds for the peer, where it will say."""
        with suppress(OSError, ValueError):
            if sys.platform == "linux":
                import fcntl
                import termios

                return int.from_bytes(fcntl.ioctl(self._socket.fileno(), termios.TIOCOUTQ, bytes(4)), sys.byteorder)
            if sys.platform == "darwin":
                return int(self._socket.getsockopt(socket.SOL_SOCKET, 0x1024))  # SO_NWRITE
        return 0


def _probe_when_silent(connection: TransportSocket) -> None:
    """Have the kernel break the connection if the peer's machine or socket is no longer there."""
    with suppress(OSError):
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in _PROBES.items():
            if hasattr(socket, name):
                connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


def _has_hung_up(connection: TransportSocket) -> bool:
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
