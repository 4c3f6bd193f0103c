"""Watch one request and its reply go by, and record them. Nothing here touches what is relayed."""

import math
import re
from collections.abc import Iterable

from msgspec import Struct
from msgspec.structs import replace

from ratatoskr.core import units
from ratatoskr.core.limits import MIB
from ratatoskr.core.records import (
    NORMAL_CLOSES,
    SOCKET,
    TURN,
    WEBSOCKET,
    Chunk,
    Close,
    Ending,
    Frame,
    Gap,
    Headers,
    Note,
    NoteKind,
    Record,
    Request,
    RequestChunk,
    Response,
    describe_close,
)
from ratatoskr.core.wire.body import SSE_TYPE
from ratatoskr.core.wire.headers import header_value, is_websocket
from ratatoskr.core.wire.http1 import BodyPieces, Head, Malformed, ResponseReader, SizedBody, framing_of
from ratatoskr.core.wire.websocket import MessageReader, Opcode, SocketMessage
from ratatoskr.server.net.decoding import BodyDecoder
from ratatoskr.server.net.upstream import Reachable
from ratatoskr.server.proxy.journal import ExchangeOutcome, Journal, NullJournal

TOOL_BODY_BYTES = 16 * MIB  # how much is stored of a tool's upload, and of its download

_QUOTED_BYTES = 2000
_HOST_IN_URL = re.compile(r"(?:\w+:)?//([^/?#]*)")


class Destination(Struct):
    """Where a request goes, and its head as the server gets it."""

    upstream: Reachable
    head: Head
    role: str | None = TURN  # None is not recorded
    proxy_host: str = ""  # the host that the client used; a redirect to any other leads around the proxy
    is_transparent: bool = False  # the client takes us for the server, so it must never get a status of ours
    is_tool: bool = False
    frames: list[Frame] = []
    test: str = ""
    process: int | None = None
    server_process: int | None = None


class _BodyLimit:
    """Counts a body against the most that is stored of it. Once one piece has not fitted, no later one is kept."""

    def __init__(self, most: float) -> None:
        self.left_out = 0
        self._room = most

    def keeps(self, data: bytes) -> bool:
        if self.left_out or len(data) > self._room:
            self.left_out += len(data)
            return False
        self._room -= len(data)
        return True


class Exchange:
    """Records one request and its reply as a stream, which closes when both are whole or on `close`."""

    def __init__(self, journal: Journal, to: Destination) -> None:
        if to.role is None:
            journal = NullJournal(journal)
        head = to.head
        self.stream = journal.next_stream()
        self.head = head
        self.request = framing_of(head)
        self.reply = ResponseReader(head.method)
        self.failure = ""  # why the proxy answered in the upstream's place
        self.closed = False
        self._journal = journal
        self._now = journal.writer.now
        self._started = self._now()
        self._url, self._proxy_host = to.upstream.origin + head.target.removeprefix("*"), to.proxy_host
        self._role = to.role or TURN
        if to.role == TURN and is_websocket(head.headers):
            self._role = SOCKET
        self._socket: WebSocketRecorder | None = None
        self._head_record = Request(
            self._started,
            self.stream,
            head.method,
            self._url,
            head.headers,
            role=self._role,
            frames=to.frames,
            test=to.test,
            process=to.process,
            server_process=to.server_process,
            tool=to.is_tool,
        )
        self._opening: Request | None = replace(self._head_record)
        self._request_limit = _BodyLimit(TOOL_BODY_BYTES if to.is_tool else math.inf)
        self._reply_limit = _BodyLimit(TOOL_BODY_BYTES if to.is_tool else math.inf)
        self._request_decoder = BodyDecoder(head.headers)
        self._reply_decoder = BodyDecoder([])
        self._size = 0
        self._has_noted_extra = self._client_has_left = False
        self._pending: list[Record] = []

    def watch_request(self, data: bytes) -> int:
        """Record what `data` holds of the request's body, and return how many of its bytes that is."""
        t = self._now()
        body, rest = self.request.feed(data)
        for part in self._request_decoder.decode(Chunk(t, self.stream, b"".join(body.pieces))):
            if isinstance(part, Note) or self._request_limit.keeps(part.data):
                self._add_request_part(part)
        if self.request.done:
            for part in self._request_decoder.finish(t, complete=True):
                self._add_request_part(part)
        self._add_request_part(Chunk(t, self.stream), more=not self.request.done)
        self._add_trailers("request", self.request.trailers)
        self._close_if_whole()
        self._flush()
        if rest and not self.request.done:
            raise Malformed("Invalid chunk", rest)
        return len(data) - len(rest)

    def watch_reply(self, data: bytes) -> None:
        """Record bytes that are about to go to the client."""
        t, reply = self._now(), self.reply
        for part in reply.feed(data):
            if isinstance(part, BodyPieces):
                self._add_body(t, part)
            elif isinstance(part, Head):
                self._add_head(t, part)
            else:
                self._add_extra(t, part)
        self._close_if_whole()
        self._flush()

    def watch_upgraded(self, data: bytes) -> None:
        """Record bytes that are about to go to the server, after it has accepted an upgrade."""
        if self._socket:
            self._pending += self._socket.watch(self._now(), data, from_client=True)
            self._flush()

    def client_left(self) -> None:
        self._client_has_left = True
        self.close("complete" if self.reply.upgraded else "client-closed")

    def upstream_ended(self, error: str) -> None:
        """Close the stream because the upstream's connection ended. `error` is empty if that was in good order."""
        reply = self.reply
        if reply.ends_at_close and not error:
            self.close("complete")
        elif reply.head is None:
            self.close("cut", f"the upstream closed the connection without answering{error and f' ({error})'}")
        elif error:
            self.close("cut", f"the upstream's connection broke: {error}")
        elif isinstance(reply.body, SizedBody):
            self.close("cut", f"the upstream closed the connection {reply.body.left:,} bytes short of Content-Length")
        else:
            self.close("cut", "the upstream closed the connection before the last chunk")

    def close(self, how: Ending, reason: str = "") -> None:
        """Close the stream if it is open. `how` and `reason` are recorded only if the reply was still under way."""
        if not self.closed:
            self._add_close(how, reason)
            self._flush()

    def note(self, kind: NoteKind, text: str, level: str = "warning", data: str | int | None = None) -> None:
        self._flush()
        turns = self._socket.open_streams if self._socket and kind == "fault" else []
        for stream in turns or [self.stream]:
            self._journal.note(kind, text, level, stream, data)

    def _add_request_part(self, part: Chunk | Note, *, more: bool = True) -> None:
        latest = self._pending[-1] if self._pending else None
        if isinstance(part, Note):
            self._add_request_part(Chunk(part.t, self.stream))
            self.note(part.kind, f"in the request, {part.text}")
        elif self._opening:
            self._opening.body, self._opening.more = part.data, more
            self._pending.append(self._opening)
            self._opening = None
        elif not part.data and isinstance(latest, Request | RequestChunk):
            latest.more = more
        elif part.data or not more:
            self._flush()
            self._pending.append(RequestChunk(part.t, self.stream, part.data, more))

    def _add_head(self, t: int, head: Head) -> None:
        if head.is_interim:
            self.note("interim", _quoted(head.raw), "info")
        else:
            self._pending.append(Response(t, self.stream, head.status, head.reason, head.headers, head.version))
            self._reply_decoder = BodyDecoder(head.headers)
            if SSE_TYPE in header_value(
                head.headers, "content-type"
            ):  # it may be a model's, on a host not known as one
                self._reply_limit = _BodyLimit(math.inf)
            if self.reply.upgraded and self._role == SOCKET:
                self._socket = WebSocketRecorder(self._journal, self._head_record, head.headers)
            elsewhere = _HOST_IN_URL.match(location := header_value(head.headers, "location"))
            if head.status // 100 == 3 and elsewhere and self._proxy_host not in ("", elsewhere[1]):
                self.note(
                    "not-recorded", f"the redirect to {location} leads around the proxy: what follows is not recorded"
                )

    def _add_body(self, t: int, body: BodyPieces) -> None:
        pieces = body.pieces
        chunk = Chunk(t, self.stream, b"".join(pieces))
        if len(pieces) > 1:
            chunk.sizes = list(map(len, pieces))
        if body.mid_chunk:
            chunk.partial = [len(pieces) - 1]
        self._size += len(chunk.data)
        if self._reply_decoder.is_encoded and not self._reply_limit.left_out:
            self._add_decoded(self._reply_decoder.decode(chunk))
        elif self._reply_limit.keeps(chunk.data):
            self._pending.append(chunk)

    def _add_decoded(self, records: Iterable[Chunk | Note]) -> None:
        held = 0
        for record in records:
            if isinstance(record, Note):
                self.note(record.kind, record.text)
                continue
            if not self._reply_limit.keeps(record.data):
                continue
            self._pending.append(record)
            held += len(record.data)
            if held >= MIB:  # one read can decode to far more than memory should hold
                self._flush()
                held = 0

    def _add_extra(self, t: int, extra: bytes) -> None:
        if self._socket:
            self._size += len(extra)
            self._pending += self._socket.watch(t, extra, from_client=False)
            return
        if self.reply.done:
            amount = units.counted(len(extra), "byte")
            self.note("stray", f"the upstream sent {amount} after its response had ended: {_quoted(extra)}")
            return
        if self.reply.problem and not self._has_noted_extra:
            self._has_noted_extra = True
            problem = f"the response is not valid HTTP/1 ({self.reply.problem})"
            self.note("undecoded", f"{problem}; the rest is relayed and stored as it came")
        self._size += len(extra)
        if self._reply_limit.keeps(extra):
            self._pending.append(Chunk(t, self.stream, extra, undecoded=True))

    def _add_trailers(self, side: str, trailers: bytes) -> None:
        if trailers:
            self.note("trailers", f"the {side}'s trailers: {_quoted(trailers)}", "info")

    def _mark_what_was_left_out(self, t: int) -> None:
        why = f"a tool's body is stored only up to {TOOL_BODY_BYTES // MIB} MiB"
        if size := self._request_limit.left_out:
            self.note("long-request", f"the request's last {size:,} bytes were left out: {why}", "info", size)
        if size := self._reply_limit.left_out:
            self._pending.append(Gap(t, self.stream, size, why, by_limit=True))

    def _close_if_whole(self) -> None:
        if self.request.done and self.reply.done and not self.closed:
            self._add_close("complete", "")

    def _add_close(self, how: Ending, reason: str) -> None:
        t, reply, masker = self._now(), self.reply, self._journal.writer.masker
        if self.failure:
            how, reason = "error", self.failure
        elif reply.problem:
            how, reason = "error", "the response is not valid HTTP/1"
        elif reply.done:
            how, reason = "complete", "" if self.request.done else "the upstream answered before the request was whole"
        if self._socket:
            self._pending += self._socket.close(t, by_client=self._client_has_left or how == "client-closed")
        if reply.unfinished_head:
            self._add_extra(t, reply.unfinished_head)
        if not self._reply_limit.left_out:
            self._add_decoded(self._reply_decoder.finish(t, complete=how == "complete"))
        self._mark_what_was_left_out(t)
        self._add_trailers("response", reply.body.trailers if reply.body else b"")
        close = Close(t, self.stream, how, reason and masker.text(reason))
        self._pending.append(close)
        self.closed = True
        status = reply.head.status if reply.head else None
        facts = [f"stream {self.stream}", f"{self.head.method} {masker.url(self.head.target)}"]
        facts += [str(status or "no response"), units.size(self._size), units.duration(t - self._started)]
        self._journal.report(ExchangeOutcome(status, close, " · ".join([*facts, describe_close(close)])))

    def _flush(self) -> None:
        if self._pending:
            self._journal.append(*self._pending)
            self._pending.clear()


def _quoted(data: bytes) -> str:
    return data[:_QUOTED_BYTES].decode("latin-1").replace("\r\n", "\n").strip() or repr(data[:_QUOTED_BYTES])


class WebSocketRecorder:
    """Makes the records for both directions of a WebSocket. `accepted` holds the headers of the 101 response."""

    def __init__(self, journal: Journal, upgrade: Request, accepted: Headers) -> None:
        # This brings in the dialects, for which the proxy's start should not wait.
        from ratatoskr.recording.importers.sockets import SocketRecords

        self._journal, self._upgrade, self._stream = journal, upgrade, upgrade.stream
        self._records = SocketRecords(
            upgrade.stream, WEBSOCKET, upgrade.url, journal.next_stream, frames=upgrade.frames
        )
        self._client = MessageReader(accepted, from_client=True)
        self._server = MessageReader(accepted, from_client=False)
        self._is_closing = False

    @property
    def open_streams(self) -> list[int]:
        return list(self._records.open.values())

    def watch(self, t: int, data: bytes, *, from_client: bool) -> list[Record]:
        reader = self._client if from_client else self._server
        take = self._records.sent if from_client else self._records.received
        was_readable = not reader.problem
        records: list[Record] = []
        for message in reader.feed(data):
            if message.opcode in (Opcode.TEXT, Opcode.BINARY):
                records += map(self._marked, take(t, message.data, binary=message.opcode == Opcode.BINARY))
            elif message.opcode == Opcode.CLOSE and not self._is_closing:
                records += self._close_frame(t, message, from_client)
        if reader.problem and was_readable:
            side = "client" if from_client else "server"
            fate = "not stored, as it cannot be masked" if from_client else "stored as it came"
            text = f"the {side}'s WebSocket frames cannot be read ({reader.problem}); the rest is relayed, and {fate}"
            self._journal.report(note := Note(t, "undecoded", text, "warning", self._stream))
            records.append(note)
            data = bytes(reader.unread)
            reader.unread.clear()
        if reader.problem and not from_client:
            records.append(Chunk(t, self._stream, data, undecoded=True))
        return records

    def close(self, t: int, *, by_client: bool) -> list[Record]:
        """The connection has ended."""
        where = " in the middle of a message" if self._server.unread else ""
        rest: list[Record] = [Chunk(t, self._stream, bytes(self._server.unread), undecoded=True)]
        if by_client or self._is_closing:
            return rest + self._records.close(t, "client-closed", is_orderly=not where)
        return rest + self._records.close(t, "cut", f"the socket ended{where} with no close frame")

    def _marked(self, record: Record) -> Record:
        """A turn on a socket is between the same two parties as the socket."""
        if isinstance(record, Request):
            upgrade = self._upgrade
            record.tool, record.process, record.server_process = upgrade.tool, upgrade.process, upgrade.server_process
        return record

    def _close_frame(self, t: int, frame: SocketMessage, from_client: bool) -> list[Record]:
        self._is_closing, code = True, frame.close_code
        if from_client:  # replies may go on until the server's own close
            return []
        note = Note(t, "socket-closed", frame.close_reason, "info", self._stream, data=code)
        reason = f"the server closed the socket with code {code}: {frame.close_reason}".removesuffix(": ")
        return [note, *self._records.close(t, "cut", reason, is_orderly=code in NORMAL_CLOSES)]
