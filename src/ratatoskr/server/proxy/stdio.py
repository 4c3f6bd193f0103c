"""Relay and record a JSON-RPC server that speaks on stdio, one message to a line.

Under a `run` on Linux, `proxy --stdio` joins that run's recording: it hands its pipes to the run's `StdioHost`, which
relays them. Clients strip a stdio server's environment, so the two meet at a socket named after the run's process.
"""

import os
import selectors
import socket
import struct
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path, PurePath
from subprocess import PIPE
from typing import TypeAlias

from ratatoskr.core import jsontext
from ratatoskr.core.limits import MAX_EVENT_BYTES
from ratatoskr.core.records import SOCKET, STDIO, Close, Ending, Log, Note, Record, Request
from ratatoskr.recording.masking import Masker
from ratatoskr.server.proxy.child import Child
from ratatoskr.server.proxy.journal import Journal

_READ_BYTES = 256 * 1024
_QUOTED_BYTES = 200
_LAST_LOG_SECONDS = 1.0  # a process that the server left behind may hold stderr open

_START, _DO_NOT_START = b"s", b"d"
_KILLED = bytes([128 + 9])  # the exit status of a guest that went without giving one
_LONGEST_GREETING = 64 * 1024
_LAST_WORDS_SECONDS = 1.0

# It answers in a server's place, and returns an exit status. It is given the server's URL, the stream, its own stdin
# and stdout, and those of the real server if that was started.
StdioStandIn: TypeAlias = Callable[[str, int, Sequence[int], Sequence[int]], int]


def url_of(command: Sequence[str]) -> str:
    """A name for a server that is the same on another machine."""
    words = [PurePath(word).name for word in Masker().command(command) if not word.startswith("-")]
    return f"stdio:{'+'.join(word for word in words[:3] if ' ' not in word)}"


class StdioRelay:
    """Copies bytes between a client and a server. Each line is recorded before its end is relayed."""

    def __init__(self, journal: Journal, url: str) -> None:
        # These bring in the dialects, for which the start of a `run` should not wait.
        from ratatoskr.dialects import jsonrpc
        from ratatoskr.recording.importers.sockets import SocketRecords

        self.stream = journal.next_stream()
        self._is_message = jsonrpc.is_message
        self._journal, self._now = journal, journal.writer.now
        self._records = SocketRecords(self.stream, STDIO, url, journal.next_stream, jsonrpc.RpcTurns())
        self._lock = threading.Lock()
        self._client_is_done = False
        journal.append(Request(self._now(), self.stream, STDIO, url, role=SOCKET))

    def run(self, client: Sequence[int], server: Sequence[int], wait: Callable[[], int]) -> int:
        """Takes over each side's stdin, stdout and stderr. `wait` gives the server's exit status, which is returned."""
        ways = (
            (client[0], server[0], self._records.sent),
            (server[1], client[1], self._received),
            (server[2], client[2], _logged),
        )
        _, output, log = pumps = [threading.Thread(target=self._pump, args=way, daemon=True) for way in ways]
        for pump in pumps:
            pump.start()
        status = wait()
        output.join()
        log.join(_LAST_LOG_SECONDS)
        how: Ending = "client-closed" if self._client_is_done else "cut"
        with self._lock:
            t, reason = self._now(), f"the server exited with status {status}"
            ending = Close(t, self.stream, how if status else "complete", reason)
            self._journal.append(*self._records.close(t, how, reason), ending)
        return status

    def _pump(self, source: int, sink: int, record: Callable[[int, bytes], list[Record]]) -> None:
        with suppress(OSError):
            for data, lines in reads_of(source):
                with self._lock:
                    self._journal.append(*(made for line in lines for made in record(self._now(), line)))
                write_whole(sink, data)
            self._client_is_done |= record == self._records.sent
        os.close(source)
        os.close(sink)

    def _received(self, t: int, line: bytes) -> list[Record]:
        records = self._records.received(t, line)
        if not self._is_message(jsontext.loads_or(line)):
            text = line[:_QUOTED_BYTES].decode("utf-8", "replace").strip() or "an empty line"
            records.append(Note(t, "not-json-rpc", text, "warning", self.stream))
        return records


def _logged(t: int, line: bytes) -> list[Record]:
    return [Log(t, line.rstrip(b"\r\n").decode("utf-8", "replace"))]


def reads_of(source: int) -> Iterator[tuple[bytes, list[bytes]]]:
    """Each read, with the lines that it completes. The end of the input completes one too, as does the size limit."""
    held = bytearray()
    while data := _read(source):
        lines = []
        *whole, rest = data.split(b"\n")
        for end in whole:
            lines.append(bytes(held) + end + b"\n")
            held.clear()
        held += rest
        if len(held) > MAX_EVENT_BYTES:
            lines.append(bytes(held))
            held.clear()
        yield data, lines
    yield b"", [bytes(held)] if held else []


def write_whole(sink: int, data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        try:
            rest = rest[os.write(sink, rest) :]
        except BlockingIOError:  # whoever opened the descriptor made it non-blocking
            wait_until_ready(sink, selectors.EVENT_WRITE)


def _read(source: int) -> bytes:
    while True:
        try:
            return os.read(source, _READ_BYTES)
        except BlockingIOError:
            wait_until_ready(source, selectors.EVENT_READ)


def wait_until_ready(descriptor: int, event: int) -> None:
    # On macOS only `select` works with a terminal.
    with selectors.DefaultSelector() if sys.platform == "linux" else selectors.SelectSelector() as selector:
        selector.register(descriptor, event)
        selector.select()


class StdioHost:
    """Takes over the pipes of each `proxy --stdio` that joins a run. It serves only the run's own descendants."""

    def __init__(self, journal: Journal) -> None:
        self.stand_in: StdioStandIn | None = None
        self.starts_servers = True
        self._journal = journal
        self._relays: list[threading.Thread] = []
        self._socket: socket.socket | None = None
        if sys.platform == "linux":
            self._socket = socket.socket(socket.AF_UNIX)
            with suppress(OSError):  # another run in this process has the name
                self._socket.bind(_address_of(os.getpid()))
                self._socket.listen()
                threading.Thread(target=self._accept, args=[self._socket], daemon=True).start()

    def close(self) -> None:
        if self._socket:
            with suppress(OSError), self._socket:
                self._socket.shutdown(socket.SHUT_RDWR)
        for relay in self._relays:
            relay.join(_LAST_WORDS_SECONDS)

    def _accept(self, listening: socket.socket) -> None:
        with suppress(OSError):
            while True:
                self._relays.append(threading.Thread(target=self._serve, args=listening.accept()[:1], daemon=True))
                self._relays[-1].start()

    def _serve(self, guest: socket.socket) -> None:
        with guest, suppress(OSError):
            if os.getpid() not in _ancestors(_peer(guest)):
                return
            name, client, *_ = socket.recv_fds(guest, _LONGEST_GREETING, 3)
            url, *keys = name.decode("utf-8", "replace").split("\0")
            self._journal.writer.expect(keys)
            guest.sendall(_START if self.starts_servers else _DO_NOT_START)
            server = socket.recv_fds(guest, 1, 3)[1] if self.starts_servers else []
            if len(client) == 3 and len(server) == (3 if self.starts_servers else 0):
                guest.sendall(bytes([self._relay(url, client, server, lambda: (guest.recv(1) or _KILLED)[0])]))

    def _relay(self, url: str, client: Sequence[int], server: Sequence[int], wait: Callable[[], int]) -> int:
        relay, stand_in = StdioRelay(self._journal, url), self.stand_in
        if stand_in is None:
            return relay.run(client, server, wait)
        (stdin, to_stdin), (from_stdout, stdout) = os.pipe(), os.pipe()

        def answer() -> int:
            status = stand_in(url, relay.stream, (stdin, stdout), server[:2])
            return wait() if server else status

        stderr = server[2] if server else os.open(os.devnull, os.O_RDONLY)
        return relay.run(client, [to_stdin, from_stdout, stderr], answer)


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
        if run.recv(1) == _DO_NOT_START:
            child.skip()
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
