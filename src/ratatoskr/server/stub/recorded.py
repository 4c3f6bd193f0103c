"""A recording's exchanges as replies: the same bytes, boundaries, pacing and ending."""

from collections.abc import Callable, Iterator
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING
from urllib.parse import unquote

from msgspec.structs import replace

from ratatoskr.core.credentials.detector import MASK
from ratatoskr.core.errors import RatatoskrError
from ratatoskr.core.limits import MIB
from ratatoskr.core.records import HOUSEKEEPING, TURN, Chunk, Close, Piece, Request, Response, header_value
from ratatoskr.core.safetext import safe_line
from ratatoskr.core.wire.beats import Beat, Cut, Linger, Pause, ReplyHead, Write
from ratatoskr.core.wire.body import SSE_TYPE, BodyParser
from ratatoskr.core.wire.items import EVENT, FIELDS, Item
from ratatoskr.core.wire.received import ReceivedRequest
from ratatoskr.dialects import jsonrpc
from ratatoskr.dialects.hosts import authority_of
from ratatoskr.server.stub.fingerprints import fingerprint, query_values
from ratatoskr.server.stub.matching import body_difference, value_difference
from ratatoskr.server.stub.replies import Reply, WaitingReply
from ratatoskr.timeline.reading import url_path
from ratatoskr.timeline.sameness import agrees

if TYPE_CHECKING:
    from ratatoskr.server.stub.recordings import RecordedReplies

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
        self.is_reusable |= request.role == HOUSEKEEPING
        self.host = authority_of(request.url)
        self.streams = [] if self.is_side else [request.stream]  # of the turns that it holds
        self.resumes_after = header_value(request.headers, "last-event-id")

    def is_on_route(self, request: ReceivedRequest) -> bool:
        method = self.request.method.upper()
        return not method or (method == request.method and _is_path(self.path, self.recording.prefix, request.path))

    def index(self) -> None:
        """Work out how to find it, once the whole recording has been read."""
        method, path = self.request.method.upper(), unquote(self.path)
        if method and not MASK.search(path):
            self.exact_routes = {(method, path), (method, path.removeprefix(unquote(self.recording.prefix)))}
        self.label = f"{self.recording.name}, stream {(self.streams or [self.request.stream])[0]}"
        self.index_body()

    def index_body(self) -> None:
        if self.request.method and self.recording.match_body:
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

    def recorded_body(self) -> bytes | None:
        return self._request_body() if self.request.method and not self.is_side else None

    def _request_body(self) -> bytes:
        return self.recording.request_body(self.request.stream, self.request_blocks)

    def take(self, request: ReceivedRequest, offset: int = 0) -> Reply:
        self.used = True
        self.recording.played.pop(self, None)
        self.recording.played[self] = None
        beats = self._beats(offset)
        if (
            self.recording.renumbers
            and b'"jsonrpc"' in request.body
            and (renumbered := jsonrpc.renumbering(self._request_body(), request.body))
        ):
            beats = _renumbered(beats, renumbered)
        return Reply(self.label + (f" from byte {offset}" if offset else ""), beats, entry=self)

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
        clock = RecordedClock(None if offset else self.asked_at)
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


def _renumbered(beats: Iterator[Beat], renumbered: Callable[[bytes], bytes]) -> Iterator[Beat]:
    held = b""
    for beat in beats:
        if isinstance(beat, Write):  # a line may lie across several
            lines, end, held = (held + beat.data).rpartition(b"\n")
            yield Write(renumbered(lines + end))
        elif isinstance(beat, ReplyHead):
            yield replace(beat, length=None)
        else:
            yield beat
    yield Write(renumbered(held))


@lru_cache(maxsize=4096)
def _is_path(recorded: str, prefix: str, asked: str) -> bool:
    return any(agrees(unquote(recorded), unquote(path)) for path in (asked, prefix + asked))


class RecordedClock:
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
