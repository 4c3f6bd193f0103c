"""Read a recording into the replies that it holds."""

from collections import defaultdict
from collections.abc import Iterable
from functools import lru_cache

from ratatoskr.core.errors import RatatoskrError
from ratatoskr.core.records import SOCKET, STDIO, Chunk, Close, Gap, Note, Record, Request, RequestChunk, Response, Sent
from ratatoskr.core.units import counted
from ratatoskr.core.wire.beats import whole
from ratatoskr.core.wire.received import ReceivedRequest
from ratatoskr.recording.reader import RecordingReader
from ratatoskr.server.stub.recorded import RecordedReply
from ratatoskr.server.stub.replies import Reply
from ratatoskr.server.stub.sockets import RecordedSocket
from ratatoskr.timeline.reading import url_path


class RecordedReplies:
    def __init__(self, reader: RecordingReader, *, match_body: bool, renumbers: bool = False) -> None:
        """With `renumbers`, a JSON-RPC reply over HTTP takes the id of the request that it is given to."""
        self.renumbers = renumbers
        self.name = reader.name
        self.match_body = match_body
        self.imported = reader.header.origin == "import"
        self.prefix = ""  # what a proxy put before its client's paths
        self.warnings: list[str] = []
        self.played: dict[RecordedReply, None] = {}  # the latest is last
        self._reader = reader
        self._streams: dict[int, RecordedReply] = {}
        self._socket_of: dict[int | None, RecordedSocket] = {}  # by its own stream, and those of its turns
        while block := reader.next_block():
            for record in (*block.lost, *block.records):
                self._add(record, block.number)
        self.sockets = [each for each in self._streams.values() if isinstance(each, RecordedSocket)]
        self.entries = [each for each in self._streams.values() if each.request.method != STDIO]
        self.entries += [step for socket in self.sockets for step in socket.steps[1:]]
        if not self.entries:
            raise RatatoskrError(f"{self.name} holds no request, so there is nothing to serve")
        self._parts_in = lru_cache(maxsize=2)(self._request_parts)
        for entry in (*self.entries, *(socket.steps[0] for socket in self.sockets)):
            entry.index()

    def close(self) -> None:
        self._reader.close()

    def request_body(self, stream: int, blocks: Iterable[int]) -> bytes:
        return b"".join(part for block in blocks for part in self._parts_in(block)[stream])

    def _request_parts(self, block: int) -> dict[int, list[bytes]]:
        """The pieces of request bodies in one block of the file, by stream."""
        parts: dict[int, list[bytes]] = defaultdict(list)
        for record in self._reader.block(block):
            if isinstance(record, Request):
                parts[record.stream] = [record.body]
            elif isinstance(record, RequestChunk):
                parts[record.stream].append(record.data)
        return parts

    def _add(self, record: Record, block: int) -> None:
        streams = self._streams
        match record:
            case Request() if record.socket is not None:
                if socket := self._socket_of.get(record.socket):
                    self._socket_of[record.stream] = socket
                    socket.add(record)
            case Request() if record.role == SOCKET:
                streams[record.stream] = self._socket_of[record.stream] = RecordedSocket(self, record)
            case Sent() | Chunk() | Close() | Note() if (
                socket := self._socket_of.get(record.stream)
            ) and socket.is_accepted:
                socket.add(record)
            case Request():
                streams[record.stream] = RecordedReply(self, record)
                streams[record.stream].request_blocks[block] = None
                if record.continues in streams and record.continues != record.stream:
                    streams[record.continues].continuation = streams[record.stream]
            case RequestChunk() if record.stream in streams:
                streams[record.stream].request_blocks[block] = None
                streams[record.stream].asked_at = record.t
            case Response() if record.stream in streams:
                streams[record.stream].response = record
            case Chunk() if record.stream in streams:
                streams[record.stream].chunks.append(record)
            case Close() if record.stream in streams:
                streams[record.stream].close = record
            case Note(kind="upstream"):
                self.prefix = url_path(record.text).rstrip("/")
            case Gap():
                lost = f"stream {record.stream} lacks {counted(record.size, 'byte')}: " if record.size else ""
                self.warnings.append(f"{self.name}: {lost}{record.reason}")

    def follow_up(self, request: ReceivedRequest) -> Reply | None:
        """What follows a `Last-Event-ID`, whether or not the recorded client resumed from there."""
        last_id = request.header("last-event-id")
        if not last_id:
            return None
        on_route = [exchange for exchange in self.entries if exchange.is_on_route(request)]
        for exchange in on_route:
            if not exchange.used and exchange.resumes_after == last_id:
                return exchange.take(request)
        # A resume may have a route of its own, so any reply that was played can be the one meant.
        for exchange in [*reversed(self.played), *on_route]:
            if ends := [end for event_id, end in exchange.event_ends if event_id == last_id]:
                if ends[-1] < exchange.event_ends[-1][1]:
                    return exchange.take(request, ends[-1])
                if exchange.continuation:
                    return exchange.continuation.take(request)
                return Reply(f"{self.name}: nothing follows id {last_id}", whole(204, b""))
        return None
