"""Note in the new recording which turns were replayed, and which were live."""

import asyncio
from collections import defaultdict, deque
from collections.abc import Sequence

from ratatoskr.core.records import Note, Record, Request, Sent
from ratatoskr.server.proxy.journal import Journal
from ratatoskr.timeline.turn import Turn


class Marks:
    """A socket's turns get their streams from the recorder, so `watch` must be shown its records."""

    journal: Journal

    def __init__(self) -> None:
        self._opened: dict[int, deque[list[int]]] = defaultdict(deque)  # by socket: for each message, what it opened
        self._coming: dict[int, deque[Turn]] = defaultdict(deque)  # the turns that a replay will open by itself
        self.live_sockets: set[int] = set()

    def watch(self, records: Sequence[Record]) -> None:
        for record in records:
            if isinstance(record, Sent):
                self._opened[record.stream].append([])
            elif isinstance(record, Request) and (socket := record.socket) is not None:
                if any(isinstance(each, Sent) for each in records):
                    self._opened[socket][-1].append(record.stream)
                elif self._coming[socket] or socket in self.live_sockets:
                    source = self._coming[socket].popleft() if self._coming[socket] else None
                    asyncio.get_running_loop().call_soon(self.mark, record.stream, source)

    def next_message(self, socket: int) -> list[int]:
        """The streams that the client's next message on this socket opened."""
        return self._opened[socket].popleft() if self._opened[socket] else []

    def replayed(self, socket: int, streams: list[int], turns: list[Turn]) -> None:
        for stream, turn in zip(streams, turns, strict=False):
            self.mark(stream, turn)
        self._coming[socket] += turns[len(streams) :]

    def mark(self, stream: int, source: Turn | None) -> None:
        t = self.journal.writer.now()
        if source:
            self.journal.append(
                Note(t, "replayed", f"replayed from turn {source.number}", stream=stream, data=source.number)
            )
        else:
            self.journal.append(Note(t, "live", "live", stream=stream))
