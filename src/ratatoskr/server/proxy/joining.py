"""How `proxy --stdio` joins the `run` above it, on Linux: it hands over its pipes, and the run relays them.

Clients strip a stdio server's environment, so the two meet at a socket that is named after the run's process.
"""

import os
import socket
import struct
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from subprocess import PIPE
from typing import TypeAlias

from ratatoskr.server.proxy.child import Child
from ratatoskr.server.proxy.journal import Journal

_START, _STAND_DOWN = b"s", b"d"
_LONGEST_GREETING = 64 * 1024
_LAST_WORDS_SECONDS = 1.0

# Given a server's URL: what to call in its place, with its stream, stdin and stdout; or None to have it started.
StdioStandIn: TypeAlias = Callable[[str], Callable[[int, int, int], int] | None]


class StdioHost:
    """The run's end. It serves only the run's own descendants."""

    def __init__(self, journal: Journal) -> None:
        self.stand_in: StdioStandIn = lambda url: None
        self._journal = journal
        self._relays: list[threading.Thread] = []
        self._socket = socket.socket(socket.AF_UNIX)
        with suppress(OSError):  # another run in this process has the name
            if sys.platform == "linux":
                self._socket.bind(_address_of(os.getpid()))
                self._socket.listen()
                threading.Thread(target=self._accept, daemon=True).start()

    def close(self) -> None:
        with suppress(OSError), self._socket:
            self._socket.shutdown(socket.SHUT_RDWR)
        for relay in self._relays:
            relay.join(_LAST_WORDS_SECONDS)

    def _accept(self) -> None:
        with suppress(OSError):
            while True:
                self._relays.append(threading.Thread(target=self._serve, args=self._socket.accept()[:1], daemon=True))
                self._relays[-1].start()

    def _serve(self, guest: socket.socket) -> None:
        from ratatoskr.server.proxy.stdio import StdioRelay

        with guest, suppress(OSError):
            if os.getpid() not in _ancestors(_peer(guest)):
                return
            name, client, *_ = socket.recv_fds(guest, _LONGEST_GREETING, 3)
            url, *keys = name.decode("utf-8", "replace").split("\0")
            self._journal.writer.expect(keys)
            stand_in = self.stand_in(url)
            guest.sendall(_STAND_DOWN if stand_in else _START)
            if stand_in:
                (stdin, to_stdin), (from_stdout, stdout) = os.pipe(), os.pipe()
                relay, server = (
                    StdioRelay(self._journal, url),
                    [to_stdin, from_stdout, os.open(os.devnull, os.O_RDONLY)],
                )
                status = relay.run(client, server, lambda: stand_in(relay.stream, stdin, stdout))
            elif len(server := socket.recv_fds(guest, 1, 3)[1]) == len(client) == 3:
                status = StdioRelay(self._journal, url).run(client, server, lambda: (guest.recv(1) or b"\x89")[0])
            else:
                return
            guest.sendall(bytes([status]))


def run_above() -> socket.socket | None:
    """A connection to the nearest run among this process's ancestors."""
    for ancestor in _ancestors(os.getpid()):
        connection = socket.socket(socket.AF_UNIX)
        if connection.connect_ex(_address_of(ancestor)) == 0 and _peer(connection) == ancestor:
            return connection
        connection.close()
    return None


def join(run: socket.socket, child: Child, url: str, keys: Iterable[str]) -> int:
    """Returns the server's exit status, once the run has relayed all that it wrote. The server may log its `keys`."""
    with run:
        socket.send_fds(run, ["\0".join([url, *keys]).encode("utf-8", "replace")[:_LONGEST_GREETING]], [0, 1, 2])
        if run.recv(1) == _STAND_DOWN:
            child.stand_down()
            return (run.recv(1) or b"\0")[0]
        socket.send_fds(run, [_START], server := started(child))
        for descriptor in server:
            os.close(descriptor)
        status = child.wait()
        with suppress(OSError):
            run.sendall(bytes([status]))
            run.recv(1)
        return status


def started(child: Child) -> Sequence[int]:
    """Start a server, and return our ends of its stdin, stdout and stderr."""
    process, ends = child.start_with({}, stdin=PIPE, stdout=PIPE, stderr=PIPE), []
    for pipe in filter(None, (process.stdin, process.stdout, process.stderr)):
        with pipe:
            ends.append(os.dup(pipe.fileno()))
    return ends


def _address_of(run: int) -> str:
    return f"\0ratatoskr-run-{run}"  # an abstract name, which goes with its process


def _peer(connection: socket.socket) -> int:
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("3i"))
    return int(struct.unpack("3i", credentials)[0])


def _ancestors(process: int) -> Iterator[int]:
    with suppress(OSError):
        while process := int(Path(f"/proc/{process}/stat").read_bytes().rpartition(b")")[2].split()[1]):
            yield process
