"""A recording's exchanges as replies, with the same bytes, boundaries, pacing and ending.

An HTTP exchange is one `RecordedReply`. A WebSocket, or a server on stdio, is a `RecordedSocket` with one `SocketStep`
for each message of the client's, which is answered by what the server sent for that message.
"""

from collections.abc import Callable, Iterator
from functools import cached_property, lru_cache
from urllib.parse import unquote

from msgspec import Struct
from msgspec.structs import replace

from ratatoskr.core.credentials.detector import MASK
from ratatoskr.core.errors import RatatoskrError
from ratatoskr.core.limits import MIB
from ratatoskr.core.records import (
    HOUSEKEEPING,
    SOCKET,
    STDIO,
    TURN,
    WEBSOCKET,
    Chunk,
    Close,
    Gap,
    Note,
    Piece,
    Record,
    Request,
    Sent,
)
from ratatoskr.core.safetext import safe_line
from ratatoskr.core.units import counted
from ratatoskr.core.wire.beats import Beat, Cut, Linger, Pause, ReplyHead, Write, whole
from ratatoskr.core.wire.body import BodyParser, usual_content_type
from ratatoskr.core.wire.headers import Headers, header_value, is_websocket
from ratatoskr.core.wire.items import EVENT, FIELDS, Item
from ratatoskr.core.wire.received import ReceivedRequest
from ratatoskr.core.wire.websocket import close_message, data_message
from ratatoskr.dialects import jsonrpc
from ratatoskr.dialects.hosts import authority_of
from ratatoskr.recording.exchanges import Exchange, ExchangeIndex, decoded_headers
from ratatoskr.server.stub.matching import asked_in, masked
from ratatoskr.server.stub.replies import Reply, WaitingReply
from ratatoskr.timeline.chooser import url_path
from ratatoskr.timeline.comparison.comparer import Asked, Comparer, Comparison, Rules, exact_comparer
from ratatoskr.timeline.comparison.ids import with_new_ids
from ratatoskr.timeline.comparison.report import describe_differences
from ratatoskr.timeline.comparison.runs import Run, current_run, recorded_run

_LINGER_SECONDS = 2.0  # where the recorded client gave up, this one gets time to do so too
_MOST_DIGITS = 18  # in a Content-Length that is believed


class _Recording(Struct, kw_only=True):
    """What the replies of one recording share."""

    name: str
    match: str
    is_imported: bool
    prefix: str  # what a proxy put before its client's paths
    comparer: Comparer
    exact_comparer: Comparer  # for `--match body`
    played: "dict[RecordedReply, None]" = {}  # the latest is last


class RecordedEntry(WaitingReply):
    """Anything in a recording that waits for a request, which it knows by the recorded method and URL."""

    kind = "recording"

    def __init__(self, recording: _Recording, method: str, url: str, stream: int) -> None:
        self.method, self.url, self.stream = method, url, stream
        self.streams: list[int] = []  # of the turns that it holds
        self.label = f"{recording.name}, stream {stream}"
        self.host = authority_of(url)
        self.query = ""
        self.comparer = recording.comparer
        self._recording = recording
        self._set_path(url_path(url) or "/")

    def _set_path(self, path: str) -> None:
        self._path = path
        self.route = f"{self.method} {path}" if self.method else "any request"
        method, plain, prefix = self.method.upper(), unquote(path), unquote(self._recording.prefix)
        is_pattern = not method or MASK.search(plain)
        self.exact_routes = () if is_pattern else {(method, plain), (method, plain.removeprefix(prefix))}

    def is_on_route(self, request: ReceivedRequest) -> bool:
        if not self.method:  # a body that was saved without its request answers any
            return True
        return self.method.upper() == request.method and _is_path(self._path, self._recording.prefix, request.path)

    def compare(self, asked: Asked, *, stop_early: bool = False) -> Comparison:
        recorded, prefix = self.recorded_request(), self._recording.prefix
        if not asked.path.startswith(prefix):
            recorded = recorded._replace(path=recorded.path.removeprefix(prefix))
        if self.is_on_route(ReceivedRequest(self.method.upper(), asked.path)):
            recorded = recorded._replace(path=asked.path)
        return self._recording.comparer.compare_requests(recorded, asked, stop_early=stop_early)


@lru_cache(maxsize=4096)
def _is_path(recorded: str, prefix: str, asked: str) -> bool:
    comparer, paths = exact_comparer(), (Asked(asked), Asked(prefix + asked))
    return any(comparer.compare_requests(Asked(recorded), path, stop_early=True).is_same for path in paths)


class RecordedReply(RecordedEntry):
    """The response of one HTTP exchange."""

    def __init__(self, recording: _Recording, exchange: Exchange) -> None:
        request = exchange.request
        super().__init__(recording, request.method, request.url, exchange.number)
        self.exchange = exchange
        self.continuation: RecordedReply | None = None  # the exchange in which the recorded client resumed this one
        self.query = request.url.partition("#")[0].partition("?")[2]
        self.resumes_after = header_value(request.headers, "last-event-id")
        self.is_side = exchange.recorded_role != TURN
        self.is_reusable = exchange.recorded_role in (HOUSEKEEPING, SOCKET)
        self.streams = [] if self.is_side else [exchange.number]
        # An upgrade has no body to compare, and its query may hold a key.
        self._compares_body = recording.match == "body" and bool(self.method) and exchange.recorded_role != SOCKET
        self.has_a_request = bool(self.method) and not self.is_side
        self.is_a_tools = request.tool

    def fits(self, request: ReceivedRequest) -> bool:
        if not self._compares_body:
            return self.difference(request) is None
        is_resumed_alike = request.header("last-event-id") == self.resumes_after
        return is_resumed_alike and self._compare_exactly(asked_in(request), stop_early=True).is_same

    def difference(self, request: ReceivedRequest) -> str | None:
        if (last_id := request.header("last-event-id")) != self.resumes_after:
            if last_id:
                return f"its Last-Event-ID is {safe_line(last_id, 40)}, and no recorded event has that id"
            return f"it has no Last-Event-ID, where the recording has {safe_line(self.resumes_after, 40)}"
        if not self._compares_body or self.fits(request):
            return None
        differences = self._compare_exactly(masked(request)).differences
        return describe_differences(differences) if differences else "it differs in or around a credential"

    def _compare_exactly(self, asked: Asked, *, stop_early: bool = False) -> Comparison:
        recorded = self.recorded_request()._replace(path=asked.path)
        return self._recording.exact_comparer.compare_requests(recorded, asked, stop_early=stop_early)

    def recorded_request(self) -> Asked:
        return Asked(self._path, self.query, self.exchange.request_body())

    def take(self, request: ReceivedRequest, offset: int = 0) -> Reply:
        """With an `offset`, the body is played from that byte on."""
        self.used = True
        self._recording.played.pop(self, None)
        self._recording.played[self] = None
        beats = self._beats(offset)
        # Matching by content lets a JSON-RPC request have another id, which its reply must then take.
        may_have_another_id = self._recording.match == "content" and jsonrpc.may_be_rpc(request.body)
        if may_have_another_id and (renumber := jsonrpc.renumbering(self.exchange.request_body(), request.body)):
            beats = _renumbered(beats, renumber)
        return Reply(self.label + (f" from byte {offset}" if offset else ""), beats, entry=self)

    @cached_property
    def event_ends(self) -> list[tuple[str | None, int]]:
        """Each event's own id, and where it ends."""
        body = self._body()
        return [
            (item.id, item.end + 1 if body[item.end - 1 : item.end + 1] == b"\r\n" else item.end)
            for item in self._parse(body)[1]
            if item.kind in (EVENT, FIELDS)
        ]

    def _chunks(self) -> Iterator[Chunk]:
        return with_new_ids(self.exchange, self._recording.comparer.id_pairs)

    def _body(self) -> bytes:
        return b"".join(chunk.data for chunk in self._chunks())

    @property
    def _is_complete(self) -> bool:
        close = self.exchange.close
        return close is not None and close.how in ("complete", "unknown")

    def _parse(self, body: bytes) -> tuple[str, list[Item]]:
        parser = BodyParser(self.exchange.content_type)
        items = parser.feed(body) + parser.close()
        return parser.framing or "", items

    def _beats(self, offset: int) -> Iterator[Beat]:
        response, close = self.exchange.response, self.exchange.close
        clock = _Clock(None if offset else self.exchange.request_end_t)
        if head := self._head(offset, has_body=next(self._chunks(), None) is not None):
            yield from clock.until(response.t if response and not offset else None)
            yield head
        at = 0
        for piece, more in _with_rest_of_chunk(self._pieces(), self._is_complete):
            skipped, at = offset - at, at + len(piece.data)
            if at > offset:
                yield from clock.until(piece.t)
                yield Write(piece.data[max(skipped, 0) :], more)
        yield from clock.until(close.t if close else None)
        if close and close.how in ("client-closed", "timeout"):
            yield Linger(_LINGER_SECONDS)
        if head is None or head.status < 200 or not self._is_complete:
            yield Cut()

    def _head(self, offset: int, *, has_body: bool) -> ReplyHead | None:
        """The head to send, or None if the recorded server never answered."""
        response = self.exchange.response
        if response is None:
            if self.method and not has_body:
                return None
            framing, _ = self._parse(self._body()[:MIB])
            return ReplyHead(200, [("Content-Type", usual_content_type(framing))])
        headers, size = response.headers, self.exchange.size - self.exchange.lost_bytes
        declared = _declared_length(headers)
        was_compressed = header_value(headers, "content-encoding").lower() not in ("", "identity")
        was_decoded = was_compressed and has_body and not self.exchange.undecoded
        if declared is None or offset:
            length = None
        elif self._is_complete:
            length = size
        elif declared > size and not was_decoded:
            length = declared  # so that the client sees the body end early
        else:
            length = None  # only chunking can show that it was cut
        if was_decoded:
            headers = decoded_headers(headers, length)
        return ReplyHead(response.status, headers, response.reason or None, length)

    def _pieces(self) -> Iterator[Piece]:
        """They are read from the file as they are sent, since a download may be larger than memory."""
        t = self.exchange.first_byte_t
        is_untimed = self._recording.is_imported and not any(chunk.delays or chunk.t != t for chunk in self._chunks())
        if not (is_untimed and self.event_ends):
            return (piece for chunk in self._chunks() for piece in chunk.pieces() if piece.data)
        # Other tools keep no boundaries. Servers write an event at a time.
        body, ends = self._body(), [end for _, end in self.event_ends]
        spans = zip([0, *ends], [*ends, len(body)], strict=True)
        return (Piece(t, body[start:end]) for start, end in spans if end > start)


def _declared_length(headers: Headers) -> int | None:
    length = header_value(headers, "content-length").strip()
    is_valid = length.isascii() and length.isdigit() and len(length) <= _MOST_DIGITS
    return int(length) if is_valid and not header_value(headers, "transfer-encoding") else None


def _renumbered(beats: Iterator[Beat], renumber: Callable[[bytes], bytes]) -> Iterator[Beat]:
    held = b""
    for beat in beats:
        if isinstance(beat, Write):  # a line may lie across several
            lines, end, held = (held + beat.data).rpartition(b"\n")
            yield Write(renumber(lines + end))
        elif isinstance(beat, ReplyHead):
            yield replace(beat, length=None)
        else:
            yield beat
    yield Write(renumber(held))


def _with_rest_of_chunk(pieces: Iterator[Piece], complete: bool) -> Iterator[tuple[Piece, int]]:
    """Each piece, with how many bytes of its HTTP chunk came after it. A chunk of over a mebibyte is divided."""

    def counted_down(run: list[Piece], missing: int) -> Iterator[tuple[Piece, int]]:
        left = sum(len(piece.data) for piece in run) + missing
        for piece in run:
            left -= len(piece.data)
            yield piece, left

    run: list[Piece] = []
    held = 0
    for piece in pieces:
        run.append(piece)
        held += len(piece.data)
        if piece.ends_http_chunk or held > MIB:
            yield from counted_down(run, 0)
            run, held = [], 0
    yield from counted_down(run, 0 if complete else 1)


class _Clock:
    """Turns recorded times into the pauses between them."""

    def __init__(self, now: int | None) -> None:
        self._now = now

    def until(self, t: int | None) -> Iterator[Pause]:
        if t is None:
            return
        if self._now is not None and t > self._now:
            yield Pause((t - self._now) / 1e6)
        self._now = max(t, self._now or 0)


class SocketStep(RecordedEntry):
    """One message of the client's and what the server sent for it: whole frames on a WebSocket, and lines on stdio."""

    def __init__(self, socket: "RecordedSocket", t: int | None, message: bytes | None) -> None:
        super().__init__(socket._recording, STDIO if socket.method == STDIO else WEBSOCKET, socket.url, socket.stream)
        self.socket, self.message, self._asked_at = socket, message, t
        self.has_a_request = message is not None
        self.answers: list[tuple[int | None, bytearray, bool]] = []  # each with its time, and whether it is binary
        self.ending: tuple[int | None, bytes] | None = None  # with the close frame, if there was one
        if self.method == STDIO:
            self._set_path("")
            self.host, self.route = socket.url, "a message on stdio"

    def add_turn(self, stream: int) -> None:
        self.streams.append(stream)
        self.label = f"{self._recording.name}, stream {self.streams[0]}"

    def recorded_request(self) -> Asked:
        return Asked(self._path, body=self.message or b"")

    def take(self, request: ReceivedRequest) -> Reply:
        self.used = True
        return Reply(self.label, self._beats(jsonrpc.renumbering(self.message or b"", request.body)), entry=self)

    def _beats(self, renumber: Callable[[bytes], bytes] | None) -> Iterator[Beat]:
        clock = _Clock(self._asked_at)
        for t, recorded, binary in self.answers:
            yield from clock.until(t)
            data = self._recording.comparer.id_pairs.replaced_in(bytes(recorded))
            data = renumber(data) if renumber else data
            yield Write(data if self.method == STDIO else data_message(data, binary).encoded())
        if self.ending:
            yield from clock.until(self.ending[0])
            yield from (Write(self.ending[1]), Cut())


class RecordedSocket(RecordedReply):
    """An upgrade, which may be asked for any number of times. If it was refused, it is played like any response."""

    def __init__(self, recording: _Recording, exchange: Exchange) -> None:
        super().__init__(recording, exchange)
        self.socket = self
        self.greeting = SocketStep(self, exchange.request.t, None)  # what the server said unasked
        self.steps: list[SocketStep] = []
        self._step_of: dict[int | None, SocketStep] = {}  # by the stream of a turn
        self._unfinished: dict[int, bytearray] = {}  # by stream, the start of a message of the server's
        self._is_mid_message = False

    @property
    def is_accepted(self) -> bool:
        return self.exchange.response is None or self.exchange.response.status == 101

    @property
    def protocol(self) -> str:
        response = self.exchange.response
        return header_value(response.headers, "sec-websocket-protocol") if response else ""

    def difference(self, request: ReceivedRequest) -> str | None:
        return None if is_websocket(request.headers) else "it does not ask for a WebSocket"

    def add(self, record: Record) -> None:
        """Take the next record of the socket, or of one of its turns."""
        latest = self.steps[-1] if self.steps else self.greeting
        match record:
            case Sent():
                if self._is_mid_message:
                    latest.message = (latest.message or b"") + record.data
                else:
                    self.steps.append(SocketStep(self, record.t, record.data))
                self._is_mid_message = record.more
            case Request() if record.stream != self.stream:
                self._step_of[record.stream] = latest
                latest.add_turn(record.stream)
            case Chunk() if not record.undecoded:
                self._add_answers(self._step_of.get(record.stream, latest), record)
            case Note(kind="socket-closed", data=int()):
                frame = close_message(record.data, record.text).encoded()
                self._step_of.get(record.stream, latest).ending = record.t, frame
            case Close() if record.is_broken and record.stream in self._step_of and not latest.ending:
                self._step_of[record.stream].ending = record.t, b""

    def _add_answers(self, step: SocketStep, chunk: Chunk) -> None:
        for piece in chunk.pieces():
            message = self._unfinished.pop(chunk.stream, bytearray())
            message += piece.data
            if piece.ends_http_chunk:
                step.answers.append((piece.t, message, chunk.binary))
            else:
                self._unfinished[chunk.stream] = message

    def _chunks(self) -> Iterator[Chunk]:
        return iter(()) if self.is_accepted else super()._chunks()


def accepted_socket(reply: Reply) -> RecordedSocket | None:
    """The socket that this reply opens, if it opens one."""
    return reply.entry if isinstance(reply.entry, RecordedSocket) and reply.entry.is_accepted else None


class RecordedReplies:
    """All the replies of one recording. `match` says how they will be looked up: by `path`, `body` or `content`.

    `rules` and `new_run` are for the comparison by content.
    """

    def __init__(
        self, index: ExchangeIndex[Exchange], match: str, rules: Rules | None = None, new_run: Run | None = None
    ) -> None:
        self.run = recorded_run(index)
        self.comparer = Comparer(self.run, new_run or current_run(), rules or Rules())
        name = index.reader.name
        self._recording = _Recording(
            name=name,
            match=match,
            comparer=self.comparer,
            exact_comparer=exact_comparer(),
            is_imported=index.reader.header.origin == "import",
            prefix=url_path(index.upstream_url).rstrip("/"),
        )
        replies = self._replies_in(index)
        self.sockets = [reply for reply in replies if isinstance(reply, RecordedSocket)]
        self._over_http = [reply for reply in replies if reply.method != STDIO]
        self.entries = [*self._over_http, *(step for socket in self.sockets for step in socket.steps)]
        self.warnings = [f"{name}: {_describe_gap(gap)}" for gap in index.gaps]
        if not self.entries:
            raise RatatoskrError(
                f"{name} holds no request, so there is nothing to serve; record one with `ratatoskr run -- COMMAND`"
            )

    def _replies_in(self, index: ExchangeIndex[Exchange]) -> list[RecordedReply]:
        replies: dict[int | None, RecordedReply] = {}
        turns_on: dict[int | None, list[Exchange]] = {}  # by the stream of their socket
        for exchange in index.by_stream.values():
            request = exchange.request
            if request.socket is not None:
                turns_on.setdefault(request.socket, []).append(exchange)
            elif exchange.recorded_role == SOCKET:
                replies[exchange.number] = RecordedSocket(self._recording, exchange)
            elif not exchange.is_request_lost:
                reply = RecordedReply(self._recording, exchange)
                if resumed := replies.get(request.continues):
                    resumed.continuation = reply
                replies[exchange.number] = reply
        for number, socket in replies.items():
            if isinstance(socket, RecordedSocket) and socket.is_accepted:
                for record in index.records_of([socket.exchange, *turns_on.get(number, ())]):
                    socket.add(record)
        return list(replies.values())

    def follow_up(self, request: ReceivedRequest) -> Reply | None:
        """What follows a `Last-Event-ID`, whether or not the recorded client resumed from there."""
        last_id = request.header("last-event-id")
        if not last_id:
            return None
        on_route = [reply for reply in self._over_http if reply.is_on_route(request)]
        for reply in on_route:
            if not reply.used and reply.resumes_after == last_id:
                return reply.take(request)
        # A resume may have a route of its own, so any reply that was played can be the one meant.
        for reply in [*reversed(self._recording.played), *on_route]:
            if ends := [end for event_id, end in reply.event_ends if event_id == last_id]:
                if ends[-1] < reply.event_ends[-1][1]:
                    return reply.take(request, ends[-1])
                if reply.continuation:
                    return reply.continuation.take(request)
                return Reply(f"{self._recording.name}: nothing follows id {last_id}", whole(204, b""))
        return None


def _describe_gap(gap: Gap) -> str:
    return f"stream {gap.stream} lacks {counted(gap.size, 'byte')}: {gap.reason}" if gap.size else gap.reason
