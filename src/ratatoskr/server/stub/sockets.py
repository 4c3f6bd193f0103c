"""A recorded socket as replies: each message of the client's is a step, answered by what the server sent for it."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from typing import TYPE_CHECKING

from ratatoskr.core.records import STDIO, WEBSOCKET, Chunk, Close, Note, Request, Sent, header_value
from ratatoskr.core.wire.beats import Beat, Cut, Pause, Write
from ratatoskr.core.wire.headers import is_websocket
from ratatoskr.core.wire.received import ReceivedRequest
from ratatoskr.core.wire.websocket import close_message, data_message
from ratatoskr.dialects import jsonrpc
from ratatoskr.server.net.playback import Playback
from ratatoskr.server.stub.recorded import RecordedClock, RecordedReply
from ratatoskr.server.stub.replies import Reply

if TYPE_CHECKING:
    from ratatoskr.server.stub.recordings import RecordedReplies


class SocketStep(RecordedReply):
    """Its beats are whole frames for a WebSocket, and lines for stdio."""

    socket: "RecordedSocket"

    def __init__(self, socket: "RecordedSocket", t: int | None, message: bytes | None) -> None:
        method = STDIO if socket.request.method == STDIO else WEBSOCKET
        super().__init__(socket.recording, Request(t, socket.request.stream, method, socket.request.url))
        self.socket, self.message = socket, message
        self.streams = []
        self.messages: list[tuple[int | None, bytearray, bool]] = []  # each with its time, and whether it is binary
        self.ending: tuple[int | None, bytes] | None = None  # with the close frame, if there was one
        self.query = ""
        if method == STDIO:
            self.path, self.host, self.route = "", socket.request.url, "a message on stdio"

    def recorded_body(self) -> bytes | None:
        return self.message

    def index_body(self) -> None:
        """A step is always found by its content."""

    def take(self, request: ReceivedRequest, offset: int = 0) -> Reply:
        self.used = True
        return Reply(self.label, self._steps(jsonrpc.renumbering(self.message or b"", request.body)), entry=self)

    def _steps(self, renumbered: Callable[[bytes], bytes] | None) -> Iterator[Beat]:
        clock = RecordedClock(self.asked_at)
        for t, recorded, binary in self.messages:
            yield from clock.until(t)
            data = renumbered(bytes(recorded)) if renumbered else bytes(recorded)
            yield Write(data if self.request.method == STDIO else data_message(data, binary).encoded())
        if self.ending:
            yield from clock.until(self.ending[0])
            yield from (Write(self.ending[1]), Cut())


class RecordedSocket(RecordedReply):
    """The upgrade, which may be asked for any number of times. Its first step is what the server says unasked."""

    is_reusable = True

    def __init__(self, recording: "RecordedReplies", request: Request) -> None:
        super().__init__(recording, request)
        self.socket = self
        self.steps = [SocketStep(self, request.t, None)]
        self._step_of: dict[int, SocketStep] = {}  # by the stream of a turn
        self._unfinished: dict[int, bytearray] = {}
        self._is_mid_message = False

    @property
    def is_accepted(self) -> bool:
        return self.response is None or self.response.status == 101

    @property
    def protocol(self) -> str:
        return header_value(self.response.headers if self.response else [], "sec-websocket-protocol")

    def difference(self, request: ReceivedRequest) -> str | None:
        return None if is_websocket(request.headers) else "it does not ask for a WebSocket"

    def index_body(self) -> None:
        """An upgrade has no body, and its query may hold a key."""

    def add(self, record: Request | Sent | Chunk | Close | Note) -> None:
        """Take a record of the socket, or of one of its turns."""
        step = self._step_of.get(-1 if record.stream is None else record.stream, self.steps[-1])
        match record:
            case Sent():
                if self._is_mid_message:
                    step.message = (step.message or b"") + record.data
                else:
                    self.steps.append(SocketStep(self, record.t, record.data))
                self._is_mid_message = record.more
            case Request():
                self._step_of[record.stream] = step
                step.streams.append(record.stream)
            case Chunk() if not record.undecoded:
                for piece in record.pieces():
                    message = self._unfinished.pop(record.stream, bytearray())
                    message += piece.data
                    if piece.ends_http_chunk:
                        step.messages.append((piece.t, message, record.binary))
                    else:
                        self._unfinished[record.stream] = message
            case Note(kind="socket-closed", data=int()):
                step.ending = record.t, close_message(record.data, record.text).encoded()
            case Close() if record.is_broken and record.stream in self._step_of and not self.steps[-1].ending:
                step.ending = record.t, b""


async def play_step(
    reply: Reply, speed: float, send: Callable[[bytes], Awaitable[None]], faults: Playback | None = None
) -> bool:
    """Returns whether the socket stays open."""
    due = asyncio.get_running_loop().time()
    for beat in reply.beats:
        if isinstance(beat, Cut):
            return False
        if isinstance(beat, Write):
            await send(beat.data)
            if faults:
                before = asyncio.get_running_loop().time()
                await faults.passed_message()
                due += asyncio.get_running_loop().time() - before
                if faults.is_cut:
                    return False
        elif isinstance(beat, Pause) and speed:
            due += beat.seconds / speed
            await asyncio.sleep(due - asyncio.get_running_loop().time())
    return True
