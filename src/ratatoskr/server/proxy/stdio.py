"""Relay and record a JSON-RPC server that speaks on stdio, a message to a line."""

import os
import select
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import PurePath

from ratatoskr.core import jsontext
from ratatoskr.core.limits import MAX_EVENT_BYTES
from ratatoskr.core.records import SOCKET, STDIO, Close, Ending, Log, Note, Record, Request
from ratatoskr.dialects import jsonrpc
from ratatoskr.recording.importers.sockets import SocketRecords
from ratatoskr.recording.masking import Masker
from ratatoskr.server.proxy.journal import Journal

_READ_BYTES = 256 * 1024
_QUOTED_BYTES = 200
_LAST_LOG_SECONDS = 1.0  # a process that the server left behind may hold stderr open


def url_of(command: Sequence[str]) -> str:
    """A name for a server that is the same on another machine."""
    words = [PurePath(word).name for word in Masker().command(command) if not word.startswith("-")]
    return f"stdio:{'+'.join(word for word in words[:3] if ' ' not in word)}"


class StdioRelay:
    """Each line is recorded before its end is relayed."""

    def __init__(self, journal: Journal, url: str) -> None:
        self.stream = journal.next_stream()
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
                    self._journal.append(*(each for line in lines for each in record(self._now(), line)))
                write_whole(sink, data)
            self._client_is_done |= record == self._records.sent
        os.close(source)
        os.close(sink)

    def _received(self, t: int, line: bytes) -> list[Record]:
        records = self._records.received(t, line)
        if not jsonrpc.is_message(jsontext.loads_or(line)):
            text = line[:_QUOTED_BYTES].decode("utf-8", "replace").strip() or "an empty line"
            records.append(Note(t, "not-json-rpc", text, "warning", self.stream))
        return records


def _logged(t: int, line: bytes) -> list[Record]:
    return [Log(t, line.rstrip(b"\r\n").decode("utf-8", "replace"))]


def reads_of(source: int) -> Iterator[tuple[bytes, list[bytes]]]:
    """Each read, with the lines that it completes. The end of the input completes one too, as does the size limit."""
    held = bytearray()
    while _is_ready(source, select.POLLIN) and (data := os.read(source, _READ_BYTES)):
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
    yield b"", [bytes(held)] * bool(held)


def write_whole(sink: int, data: bytes) -> None:
    rest = memoryview(data)
    while rest and _is_ready(sink, select.POLLOUT):
        rest = rest[os.write(sink, rest) :]


def _is_ready(descriptor: int, event: int) -> bool:
    """Waits, as whoever opened the descriptor may have made it non-blocking."""
    events = select.poll()
    events.register(descriptor, event)
    return bool(events.poll())
