"""A recording's exchanges as replies: the same bytes, boundaries, pacing and ending."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property, lru_cache
from urllib.parse import unquote

from msgspec.structs import replace

from ratatoskr.credentials.detector import MASK
from ratatoskr.errors import RatatoskrError
from ratatoskr.limits import MIB
from ratatoskr.recording.reader import RecordingReader
from ratatoskr.recording.records import (
    TURN,
    Chunk,
    Close,
    Gap,
    Note,
    Piece,
    Record,
    Request,
    RequestChunk,
    Response,
    header_value,
)
from ratatoskr.safetext import safe_line
from ratatoskr.stub.fingerprints import fingerprint, query_values
from ratatoskr.stub.matching import body_difference, value_difference
from ratatoskr.stub.replies import Reply, WaitingReply
from ratatoskr.timeline.reading import url_path
from ratatoskr.timeline.sameness import agrees
from ratatoskr.units import counted
from ratatoskr.wire.beats import Beat, Cut, Linger, Pause, ReplyHead, Write, whole
from ratatoskr.wire.body import SSE_TYPE, BodyParser
from ratatoskr.wire.items import EVENT, FIELDS, Item
from ratatoskr.wire.received import ReceivedRequest

_LINGER_SECONDS = 2.0  # where the recorded client gave up, this one gets time to do so too
_MEDIA_TYPES = {"sse": SSE_TYPE, "ndjson": "application/x-ndjson"}


class RecordedReply(WaitingReply):
    kind = "recording"

    def __init__(self, recording: "RecordedReplies", request: Request) -> None:
        self.recording = recording
        self.request = replace(request, body=b"")  # agents resend their history, so bodies stay in the file
        self.request_blocks: dict[int, None] = {}  # the blocks that hold its body, in order
        self.asked_at = request.t
        self.response: Response | None = None
        self.chunks: list[Chunk] = []
        self.close: Close | None = None
        self.continuation: RecordedReply | None = None
        self.path = url_path(request.url) or "/"
        self.query = request.url.partition("#")[0].partition("?")[2]
        self.route = f"{request.method} {self.path}" if request.method else "any request"
        self.is_side = request.role != TURN
        self.resumes_after = header_value(request.headers, "last-event-id")

    def is_on_route(self, request: ReceivedRequest) -> bool:
        method = self.request.method.upper()
        return not method or (method == request.method and _is_path(self.path, self.recording.prefix, request.path))

    def index(self) -> None:
        """Work out how to find it, once the whole recording has been read."""
        method, path = self.request.method.upper(), unquote(self.path)
        if method and not MASK.search(path):
            self.exact_routes = {(method, path), (method, path.removeprefix(unquote(self.recording.prefix)))}
        if method and self.recording.match_body:
            self.fingerprint = fingerprint(self.query, self._request_body())

    def fits(self, request: ReceivedRequest) -> bool:
        if self.fingerprint and self.fingerprint.is_exact:
            return request.header("last-event-id") == self.resumes_after
        return self.difference(request) is None

    def difference(self, request: ReceivedRequest) -> str | None:
        if (last_id := request.header("last-event-id")) != self.resumes_after:
            if last_id:
                return f"its Last-Event-ID is {safe_line(last_id, 40)}, and no recorded event has that id"
            return f"it has no Last-Event-ID, where the recording has {safe_line(self.resumes_after, 40)}"
        if not self.recording.match_body or not self.request.method:
            return None
        in_query = value_difference("the query", query_values(self.query), query_values(request.query))
        try:
            return in_query or body_difference(self._request_body(), request.body)
        except RatatoskrError as error:
            return str(error)

    def _request_body(self) -> bytes:
        return self.recording.request_body(self.request.stream, self.request_blocks)

    def take(self, request: ReceivedRequest, offset: int = 0) -> Reply:
        self.used = True
        self.recording.played.pop(self, None)
        self.recording.played[self] = None
        source = f"{self.recording.name}, stream {self.request.stream}" + (f" from byte {offset}" if offset else "")
        return Reply(source, self._beats(offset))

    @property
    def body(self) -> bytes:
        return b"".join(chunk.data for chunk in self.chunks)

    @property
    def is_complete(self) -> bool:
        return self.close is not None and self.close.how in ("complete", "unknown")

    @cached_property
    def event_ends(self) -> list[tuple[str | None, int]]:
        """Each event's own id, and where it ends."""
        body = self.body
        items = self._parse(body)[1]
        return [
            (item.id, item.end + (body[item.end - 1 : item.end + 1] == b"\r\n"))
            for item in items
            if item.kind in (EVENT, FIELDS)
        ]

    def _parse(self, body: bytes) -> tuple[str, list[Item]]:
        parser = BodyParser(header_value(self.response.headers if self.response else [], "content-type"))
        items = parser.feed(body) + parser.close()
        return parser.framing or "", items

    def _head(self, offset: int) -> ReplyHead | None:
        if self.response is None:
            if self.request.method and not self.chunks:
                return None
            framing, _ = self._parse(self.body[:MIB])
            return ReplyHead(200, [("Content-Type", _MEDIA_TYPES.get(framing, "application/json"))])
        headers, size = self.response.headers, sum(len(chunk.data) for chunk in self.chunks)
        declared = header_value(headers, "content-length").strip()
        length = int(declared) if declared.isascii() and declared.isdigit() and len(declared) < 19 else None
        decoded = self.chunks and not any(chunk.undecoded for chunk in self.chunks)
        if decoded and header_value(headers, "content-encoding").lower() not in ("", "identity"):
            headers = [header for header in headers if header[0].lower() != "content-encoding"]
            length = length and size
        if offset or header_value(headers, "transfer-encoding"):
            length = None
        elif length is not None and self.is_complete:
            length = size
        elif length is not None and length <= size:  # then only chunking can show that it was cut
            length = None
        return ReplyHead(self.response.status, headers, self.response.reason or None, length)

    def _beats(self, offset: int) -> Iterator[Beat]:
        clock = _Clock(None if offset else self.asked_at)
        if head := self._head(offset):
            yield from clock.until(self.response.t if self.response and not offset else None)
            yield head
        at = 0
        for piece, more in _with_rest_of_chunk(self._pieces(), self.is_complete):
            skipped, at = offset - at, at + len(piece.data)
            if at > offset:
                yield from clock.until(piece.t)
                yield Write(piece.data[max(skipped, 0) :], more)
        yield from clock.until(self.close.t if self.close else None)
        if self.close and self.close.how in ("client-closed", "timeout"):
            yield Linger(_LINGER_SECONDS)
        if head is None or head.status < 200 or not self.is_complete:
            yield Cut()

    def _pieces(self) -> Iterator[Piece]:
        is_timed = any(chunk.delays or chunk.t != self.chunks[0].t for chunk in self.chunks)
        if is_timed or not self.recording.imported or not self.event_ends:
            return (piece for chunk in self.chunks for piece in chunk.pieces() if piece.data)
        # Other tools keep no boundaries. Servers write an event at a time.
        body, ends = self.body, [end for _, end in self.event_ends]
        spans = zip([0, *ends], [*ends, len(body)], strict=True)
        return (Piece(self.chunks[0].t, body[start:end]) for start, end in spans if end > start)


@lru_cache(maxsize=4096)
def _is_path(recorded: str, prefix: str, asked: str) -> bool:
    return any(agrees(unquote(recorded), unquote(path)) for path in (asked, prefix + asked))


class _Clock:
    """Turns recorded times into the pauses between them."""

    def __init__(self, now: int | None) -> None:
        self._now = now

    def until(self, t: int | None) -> Iterator[Pause]:
        if t is not None and self._now is not None and t > self._now:
            yield Pause((t - self._now) / 1e6)
        if t is not None:
            self._now = max(t, self._now or 0)


def _with_rest_of_chunk(pieces: Iterator[Piece], complete: bool) -> Iterator[tuple[Piece, int]]:
    """Each piece, with how many bytes of its HTTP chunk came after it."""

    def counted_down(run: list[Piece], missing: int) -> Iterator[tuple[Piece, int]]:
        left = sum(len(piece.data) for piece in run) + missing
        for piece in run:
            left -= len(piece.data)
            yield piece, left

    run: list[Piece] = []
    for piece in pieces:
        run.append(piece)
        if piece.ends_http_chunk:
            yield from counted_down(run, 0)
            run = []
    yield from counted_down(run, 0 if complete else 1)


class RecordedReplies:
    def __init__(self, reader: RecordingReader, *, match_body: bool) -> None:
        self.name = reader.name
        self.match_body = match_body
        self.imported = reader.header.origin == "import"
        self.prefix = ""  # what a proxy put before its client's paths
        self.warnings: list[str] = []
        self.played: dict[RecordedReply, None] = {}  # the latest is last
        self._reader = reader
        self._streams: dict[int, RecordedReply] = {}
        while block := reader.next_block():
            for record in (*block.lost, *block.records):
                self._add(record, block.number)
        self.entries = list(self._streams.values())
        if not self.entries:
            raise RatatoskrError(f"{self.name} holds no request, so there is nothing to serve")
        self._parts_in = lru_cache(maxsize=2)(self._request_parts)
        for entry in self.entries:
            entry.index()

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
