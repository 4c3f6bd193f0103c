"""Answer one request, socket or server on stdio from the recording, and note in the new one what was done."""

import asyncio
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from io import BytesIO

from msgspec.structs import replace

from ratatoskr.core.credentials.stand_ins import with_readable_tokens
from ratatoskr.core.records import Note, Record, Request, Sent
from ratatoskr.core.wire.beats import Beat, ReplyHead, Write, error_event, whole
from ratatoskr.core.wire.received import ReceivedRequest
from ratatoskr.core.wire.websocket import SocketMessage, error_and_close
from ratatoskr.dialects import jsonrpc
from ratatoskr.dialects.hosts import status_that_ends_retries
from ratatoskr.server.net.playback import Holds
from ratatoskr.server.proxy.journal import Journal
from ratatoskr.server.rerun.policy import is_aside
from ratatoskr.server.rerun.replaying import FirstMiss, Replayer, is_telemetry
from ratatoskr.server.stub.recorded import RecordedReply, SocketStep, accepted_socket
from ratatoskr.server.stub.replies import Miss, Reply, RequestContext, WaitingReply
from ratatoskr.server.stub.responder import Responder, message_as_request
from ratatoskr.timeline.comparison.report import describe_differences, first_change
from ratatoskr.timeline.turn import Turn

# Clients search an error's message for words such as "prompt is too long", so it must never quote the request.
NOT_IN_THE_RECORDING = "ratatoskr: the recording cannot answer this request; the summary of the rerun says why"
_LONGEST_LOGIN = 64 * 1024


class TurnNotes:
    """Notes in the new recording which turns were replayed, and which were live.

    The turns on a socket get their streams from the recorder, so `watch` must be shown the recorder's records.
    """

    journal: Journal

    def __init__(self) -> None:
        self.live_sockets: set[int] = set()  # those on which every turn goes to the server
        self._opened: dict[int, deque[list[int]]] = defaultdict(deque)  # by socket: the streams of each message
        self._coming: dict[int, deque[Turn]] = defaultdict(deque)  # by socket: turns that a replay will open by itself

    def watch(self, records: Sequence[Record]) -> None:
        for record in records:
            if isinstance(record, Sent):
                self._opened[record.stream].append([])
            elif isinstance(record, Request) and (socket := record.socket) is not None:
                if any(isinstance(other, Sent) for other in records):  # the client's message opened this turn
                    self._opened[socket][-1].append(record.stream)
                elif self._coming[socket]:
                    asyncio.get_running_loop().call_soon(self._replayed, record.stream, self._coming[socket].popleft())
                elif socket in self.live_sockets:
                    asyncio.get_running_loop().call_soon(self.live, record.stream)

    def streams_of_next_message(self, socket: int) -> list[int]:
        """The streams that the client's next message on this socket opened."""
        return self._opened[socket].popleft() if self._opened[socket] else []

    def replayed(self, socket: int, streams: list[int], turns: list[Turn]) -> None:
        """These streams replay these turns. Any more turns are noted when the reply opens streams for them."""
        for stream, turn in zip(streams, turns, strict=False):
            self._replayed(stream, turn)
        if more := turns[len(streams) :]:
            self._coming[socket] += more

    def live(self, stream: int) -> None:
        self.journal.append(Note(self.journal.writer.now(), "live", "live", stream=stream))

    def missed(self, stream: int, miss: Miss) -> None:
        text, place = miss.message, None
        if miss.nearest and miss.differences:
            first = miss.differences[0]
            text = f"compared with the recording's {miss.nearest.label}, {describe_differences(miss.differences)}"
            place = {"where": first.where, "offset": first_change(first.segments)}
        self.journal.append(Note(self.journal.writer.now(), "miss", text, stream=stream, data=place))

    def _replayed(self, stream: int, turn: Turn) -> None:
        text = f"replayed from turn {turn.number}"
        self.journal.append(Note(self.journal.writer.now(), "replayed", text, stream=stream, data=turn.number))


class ReplayedStream:
    """The `ReplySource` for one stream of the new recording: an HTTP request, a WebSocket or a server on stdio."""

    def __init__(self, replayer: Replayer, notes: TurnNotes, speed: float, number: int) -> None:
        self.replayer, self.notes, self.speed, self.number = replayer, notes, speed, number
        self.head = Request(None, number)  # over HTTP, the request's method, URL and headers
        self.holds = Holds()  # nobody holds a rerun's replies
        # A socket that goes live needs to know what has happened on it so far.
        self.opened: list[int] = []  # the streams that the latest message opened
        self.has_replayed_a_turn = False
        self.opening_messages: list[SocketMessage] = []  # what the client sent before the first replayed turn
        self.replayed_messages = 0  # how many of the server's were played

    def reply_to(self, request: ReceivedRequest, context: RequestContext) -> Reply | Miss:
        self._context = context
        if is_telemetry(self.head):
            return self.replayer.receipt_for(self.head.url, request)
        if self.replayer.live and self.opens_a_session(request):
            return Miss(404, "a request that goes live later needs a real session")
        return self.recorded_reply(request)

    def opens_a_session(self, request: ReceivedRequest) -> bool:
        """Whether it is a login or a handshake, whose recorded reply is of no use with the real server."""
        return self.replayer.traffic.is_login(self.head) or jsonrpc.sets_up_a_session(request.body)

    def recorded_reply(self, request: ReceivedRequest) -> Reply | Miss:
        found = self._find(request, self._context, self.number)
        if isinstance(found, Miss):
            return found
        if _may_hold_a_token(found.entry):
            found.beats = _with_readable_tokens(list(found.beats))
        if socket := accepted_socket(found):
            self._note_step(socket.greeting)
        else:
            self.notes.replayed(self.number, [self.number], self.replayer.turns_of(found.entry))
        return found

    def reply_to_message(
        self, message: SocketMessage, upgrade: ReceivedRequest, context: RequestContext
    ) -> Reply | Miss:
        found = self.find_step(message_as_request(message, upgrade), context)
        if isinstance(found, Reply) and not self.has_replayed_a_turn:
            self.opening_messages.append(message)
        return found

    def find_step(self, message: ReceivedRequest, context: RequestContext) -> Reply | Miss:
        self.opened = self.notes.streams_of_next_message(self.number)
        if self.number in self.notes.live_sockets:
            return Miss(404, "its socket is live")
        found = self._find(message, context, self.opened[0] if self.opened else self.number)
        if isinstance(found, Reply):
            self._note_step(found.entry)
        return found

    def count_miss(self, miss: Miss) -> None:
        """Fail the rerun, and say in the new recording why this stream got an error."""
        self.replayer.count_miss(miss.message)
        self.notes.missed(self.opened[0] if self.opened else self.number, miss)

    def _find(self, request: ReceivedRequest, context: RequestContext, stream: int) -> Reply | Miss:
        found = self.replayer.find(request, context)
        if isinstance(found, Miss) and not self.replayer.divergence:
            self.replayer.first_miss = FirstMiss(found, stream)
        return found

    def _note_step(self, step: WaitingReply | None) -> None:
        turns = self.replayer.turns_of(step)
        self.notes.replayed(self.number, self.opened, turns)
        self.has_replayed_a_turn |= bool(turns)
        if isinstance(step, SocketStep):
            self.replayed_messages += len(step.answers)


def _may_hold_a_token(entry: WaitingReply | None) -> bool:
    if not isinstance(entry, RecordedReply) or entry.exchange.size > _LONGEST_LOGIN:
        return False
    return "json" in entry.exchange.content_type and b"[masked]*" in entry.exchange.body()


def _with_readable_tokens(beats: list[Beat]) -> Iterator[Beat]:
    """A token may lie across several writes. Its stand-in has the same length, so each write keeps its size."""
    body = BytesIO(with_readable_tokens(b"".join(beat.data for beat in beats if isinstance(beat, Write))))
    for beat in beats:
        yield replace(beat, data=body.read(len(beat.data))) if isinstance(beat, Write) else beat


class FailRerun:
    """The miss policy of an offline rerun. It answers with an error that no client retries."""

    def __init__(self, stream: ReplayedStream) -> None:
        self._stream, self._replayer = stream, stream.replayer

    async def on_request(self, miss: Miss, responder: Responder) -> bool:
        head = self._stream.head
        if is_aside(head):
            return await responder.play(Reply("", whole(404, error_event(404, "no_reply", NOT_IN_THE_RECORDING))))
        cut_upload = self._replayer.traffic.cut_upload(head)
        self._stream.count_miss(Miss(404, cut_upload) if cut_upload else miss)
        status = status_that_ends_retries(responder.request.path)
        body = error_event(status, "no_reply", NOT_IN_THE_RECORDING)
        headers = [("Content-Type", "application/json"), ("X-Should-Retry", "false")]
        return await responder.play(Reply("", [ReplyHead(status, headers, length=len(body)), Write(body)]))

    async def on_message(self, miss: Miss, message: SocketMessage, responder: Responder) -> bool:
        self._stream.count_miss(miss)
        event = error_event(status_that_ends_retries(responder.request.path), "no_reply", NOT_IN_THE_RECORDING)
        responder.connection.client.write(error_and_close(event, NOT_IN_THE_RECORDING))
        return False

    def close(self) -> None:
        """It holds nothing open."""
