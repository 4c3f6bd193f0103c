"""One TCP or TLS connection of a server or proxy, with back-pressure and each way to end it."""

import asyncio
import os
import re
import socket
import ssl
import struct
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import cast

_READ_BYTES = 256 * 1024
_LINGER_SECONDS = 5.0
_DRAIN_POLL_SECONDS = 0.01


class Links:
    """The open sockets of one loop. They share a buffer, as allocating one for each read costs more than the read."""

    def __init__(self) -> None:
        self.open: set[Link] = set()
        self.buffer = memoryview(bytearray(_READ_BYTES))


class Link(asyncio.BufferedProtocol):
    """A connection that reports through callbacks.

    `on_end`: the peer ended it, with the error if not in good order. It is not called once we have ended it.
    `on_change`: it opened, or `writable` changed. `on_stop`: the listener is closing, and is about to abort it.
    """

    transport: asyncio.Transport

    def __init__(
        self,
        links: Links,
        on_data: Callable[[bytes], None],
        on_end: Callable[[Exception | None], None],
        on_change: Callable[[], None] = lambda: None,
        on_stop: Callable[[], None] = lambda: None,
    ) -> None:
        self.is_open = False
        self.writable = asyncio.Event()  # clear while the peer is behind with reading
        self.writable.set()
        self.on_stop = on_stop
        self._links = links
        self._buffer = links.buffer
        self._on_data = on_data
        self._on_end = on_end
        self._on_change = on_change
        self._is_reading = True
        self._timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport, self.is_open = cast(asyncio.Transport, transport), True
        self._links.open.add(self)
        self._set_option(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._on_change()

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._buffer

    def buffer_updated(self, nbytes: int) -> None:
        if self.is_open:
            self._on_data(bytes(self._buffer[:nbytes]))

    def eof_received(self) -> None:
        self._peer_ended(None)

    def connection_lost(self, exc: Exception | None) -> None:
        self._links.open.discard(self)
        if self._timer:
            self._timer.cancel()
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
        if wanted != self._is_reading and not self.transport.is_closing():
            self._is_reading = wanted
            self.transport.resume_reading() if wanted else self.transport.pause_reading()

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
        self._timer = asyncio.get_running_loop().call_later(_LINGER_SECONDS, self.transport.close)

    def reset(self) -> None:
        """End with a TCP reset, but only once the peer has all that was written, which a reset would discard."""
        self.is_open = False
        self.set_reading(True)
        if self.transport.get_write_buffer_size() or self._unacknowledged():
            self._timer = asyncio.get_running_loop().call_later(_DRAIN_POLL_SECONDS, self.reset)
        else:
            self.abort(reset=True)

    def abort(self, *, reset: bool = False) -> None:
        self.is_open = False
        if self in self._links.open:
            if reset:
                self._set_option(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.transport.abort()

    def _peer_ended(self, error: Exception | None) -> None:
        if self.is_open:
            self.is_open = False
            self._on_end(error)

    def _read_what_is_left(self) -> None:
        """A failed write stops asyncio from reading, though the peer's last words (a 413, say) may be waiting."""
        with suppress(OSError):
            descriptor = self.transport.get_extra_info("socket").fileno()
            while self.is_open and (data := os.read(descriptor, _READ_BYTES)):
                self._on_data(data)

    def _set_option(self, level: int, option: int, value: int | bytes) -> None:
        with suppress(OSError):
            self.transport.get_extra_info("socket").setsockopt(level, option, value)

    def _unacknowledged(self) -> int:
        """How many bytes the kernel still holds for the peer, where it will say."""
        connection = self.transport.get_extra_info("socket")
        with suppress(OSError, ValueError):
            if sys.platform == "linux":
                import fcntl
                import termios

                return int.from_bytes(fcntl.ioctl(connection.fileno(), termios.TIOCOUTQ, bytes(4)), sys.byteorder)
            if sys.platform == "darwin":
                return int(connection.getsockopt(socket.SOL_SOCKET, 0x1024))  # SO_NWRITE
        return 0


def explain(error: Exception) -> str:
    """A network error in a few words."""
    if isinstance(error, ssl.SSLCertVerificationError):
        return f"its certificate was refused ({error.verify_message.rstrip('.')}); --cacert names a CA to trust"
    if isinstance(error, ssl.SSLError):
        return f"TLS failed ({str(error.reason or 'no reason given').lower().replace('_', ' ')})"
    if isinstance(error, socket.gaierror):
        return f"its name was not found ({error.strerror})"
    if number := re.search(r"\[Errno (\d+)\]", str(error)):  # asyncio joins the errors of several addresses as text
        return os.strerror(int(number[1])).lower()
    return str(error) or "the connection was closed"
