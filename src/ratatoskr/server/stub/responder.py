"""Answer a client from recordings and scripts. `serve`, `rerun` and the pytest fixture all answer through this.

Theory of operation

A `StubConnection` reads whole requests from one client, and has them answered in turn. Under `serve` and the fixture it
sits behind a listening port. Under `rerun` it sits behind the recording proxy, in the place of the real server.

Each request gets a `Responder`, which asks its `ReplySource` for a reply. One of three things happens:

- The reply is an HTTP response. It is played at its own pace, through any faults.
- The reply opens a WebSocket. The responder plays what the server said unasked, and then asks the source for a reply
  to each of the client's messages, until one side ends the socket.
- There is no reply, to the request or to a message. That is a *miss*, and the `MissPolicy` decides what the client
  gets. `Refuse` sends an error that says why. `GoLive`, in `rerun/live.py`, asks the real server.

So the source knows what was recorded and keeps count, the policy alone may reach the network, and the responder knows
only how to speak to the client.
"""

import asyncio
import re
from collections.abc import Awaitable, Callable
from contextlib import closing
from typing import Protocol

from msgspec import Struct

from ratatoskr.core.limits import MAX_EVENT_BYTES
from ratatoskr.core.records import WEBSOCKET
from ratatoskr.core.units import size
from ratatoskr.core.version import __version__
from ratatoskr.core.wire.beats import Cut, Hold, Pause, ReplyHead, Write, error_body, error_event, whole
from ratatoskr.core.wire.faults import Fault
from ratatoskr.core.wire.headers import header_list, header_value
from ratatoskr.core.wire.http1 import Head, HeadReader, Malformed, ReplyEncoder, closing_reply, encode_head, framing_of
from ratatoskr.core.wire.received import ReceivedRequest
from ratatoskr.core.wire.websocket import (
    MessageReader,
    Opcode,
    SocketMessage,
    accepting,
    close_message,
    error_and_close,
)
from ratatoskr.server.net.link import Link, Links
from ratatoskr.server.net.playback import Holds, Playback
from ratatoskr.server.stub.recorded import RecordedSocket, accepted_socket
from ratatoskr.server.stub.replies import Miss, Reply, RequestContext

_ORIGIN = re.compile(r"^https?://[^/?]*", re.IGNORECASE)
_PROTOCOL_ERROR = 1002  # a WebSocket's close code


class Incoming(Struct):
    """A whole request, with the means to answer it."""

    request: ReceivedRequest
    encoder: ReplyEncoder
    connection: "StubConnection"


class StubConnection:
    """Reads requests and hands them to `answer` in turn, which returns whether the connection may stay open."""

    def __init__(self, links: Links, answer: Callable[[Incoming], Awaitable[bool]]) -> None:
        self.client = Link(links, self._receive, lambda error: self._stop(), on_stop=self.hang_up)
        self.messages: asyncio.Queue[SocketMessage] = asyncio.Queue()
        self._frames: MessageReader | None = None
        self._answer = answer
        self._heads = HeadReader(request=True)
        self._head: Head | None = None
        self._requests: asyncio.Queue[Incoming] = asyncio.Queue()
        self._task: asyncio.Task[None] | None = None

    def receive_head(self, head: Head) -> None:
        """Take the head of the next request from a proxy that has parsed it already. Only its body is then read."""
        if self.client.is_open:
            self._begin(head)
            self._read_body(head, b"")

    def upgrade(self, request: ReceivedRequest, protocol: str) -> None:
        """Accept a WebSocket, with no compression. From now on, what the client sends comes out of `messages`."""
        is_offered = protocol.lower() in header_list(request.headers, "sec-websocket-protocol")
        headers = accepting(request.header("sec-websocket-key"), protocol if is_offered else "")
        self.client.write(encode_head("HTTP/1.1 101 Switching Protocols", headers))
        self._frames = MessageReader([], from_client=True)

    def hang_up(self) -> None:
        self._stop("cut")

    async def send(self, data: bytes) -> None:
        await self.client.writable.wait()
        self.client.write(data)
        await asyncio.sleep(0)

    def _receive(self, data: bytes) -> None:
        if self._frames:
            self._receive_frames(self._frames, data)
            return
        try:
            while data and self.client.is_open:
                data = self._read(data)
        except Malformed as error:
            self._reject(400, f"the request is not plain HTTP/1.1: {error}")

    def _receive_frames(self, frames: MessageReader, data: bytes) -> None:
        for message in frames.feed(data):
            if message.opcode == Opcode.PING:
                self.client.write(SocketMessage(Opcode.PONG, message.data).encoded())
            elif message.opcode == Opcode.CLOSE:
                self.client.write(message.encoded())
                self._stop()
            elif message.opcode != Opcode.PONG:
                self.messages.put_nowait(message)
        if frames.problem:
            self.client.write(close_message(_PROTOCOL_ERROR, frames.problem).encoded())
            self._stop()

    def _read(self, data: bytes) -> bytes:
        """Take what `data` holds of one request, and return the rest."""
        if (head := self._head) is None:
            head, data = self._heads.feed(data)
            if head is None:
                return data
            self._heads = HeadReader(request=True)
            self._begin(head)
        return self._read_body(head, data)

    def _begin(self, head: Head) -> None:
        self._head, self._framing, self._body = head, framing_of(head), bytearray()
        if header_value(head.headers, "expect").lower() == "100-continue":
            self.client.write(b"HTTP/1.1 100 Continue\r\n\r\n")

    def _read_body(self, head: Head, data: bytes) -> bytes:
        body, rest = self._framing.feed(data)
        self._body += b"".join(body.pieces)
        if head.method == "CONNECT":
            self._reject(405, "this is not a forward proxy")
        elif len(self._body) > MAX_EVENT_BYTES:
            self._reject(413, f"the request is larger than {MAX_EVENT_BYTES} bytes")
        elif self._framing.done:
            self._queue(head)
        elif rest:
            raise Malformed("Invalid chunk", rest)
        return rest

    def _queue(self, head: Head) -> None:
        path, _, query = _ORIGIN.sub("", head.target).partition("?")
        request = ReceivedRequest(head.method, path or "/", query, head.headers, bytes(self._body))
        # Our own client is told that this is a stub, so that its reports can say where their figures came from.
        is_ours = request.header("user-agent").startswith("ratatoskr")
        own_headers = [("X-Ratatoskr-Stub", __version__)] if is_ours else []
        self._requests.put_nowait(Incoming(request, ReplyEncoder(head, own_headers), self))
        self._head, self._body = None, bytearray()
        self._task = self._task or asyncio.create_task(self._serve())

    async def _serve(self) -> None:
        try:
            while await self._answer(await self._requests.get()):
                pass
        finally:
            self.client.close()

    def _reject(self, status: int, why: str) -> None:
        self.client.write(closing_reply(status, error_body("bad_request", why)))
        self.client.close()
        self._stop()

    def _stop(self, why: str = "the client hung up") -> None:
        if self._task:
            self._task.cancel(why)


class ReplySource(Protocol):
    """Where a responder gets its replies."""

    speed: float
    holds: Holds

    def reply_to(self, request: ReceivedRequest, context: RequestContext) -> Reply | Miss: ...

    def reply_to_message(
        self, message: SocketMessage, upgrade: ReceivedRequest, context: RequestContext
    ) -> Reply | Miss: ...


class MissPolicy(Protocol):
    """What a responder does when there is no reply. Each `on_` method returns whether the connection stays open."""

    async def on_request(self, miss: Miss, responder: "Responder") -> bool: ...

    async def on_message(self, miss: Miss, message: SocketMessage, responder: "Responder") -> bool: ...

    def close(self) -> None:
        """Called when the responder has finished."""


class Responder:
    """Answers one request and, if that opens a WebSocket, every message on it."""

    def __init__(
        self,
        incoming: Incoming,
        context: RequestContext,
        source: ReplySource,
        on_miss: MissPolicy,
        log: Callable[[str], None] = lambda line: None,
    ) -> None:
        self.request, self.connection, self.log = incoming.request, incoming.connection, log
        self.name = f"{self.request.method} {self.request.path}"  # of the request, in the log
        self._encoder, self._context, self._source, self._on_miss = incoming.encoder, context, source, on_miss

    async def respond(self) -> bool:
        """Returns whether the connection may carry another request."""
        with closing(self._on_miss):
            found = self._source.reply_to(self.request, self._context)
            if isinstance(found, Miss):
                return await self._on_miss.on_request(found, self)
            if socket := accepted_socket(found):
                await self._open_socket(socket, found)
                return False
            return await self.play(found)

    async def play(self, reply: Reply) -> bool:
        """Send an HTTP response. Returns whether the connection may carry another request."""
        if reply.number is not None:
            self.name = f"#{reply.number} {self.name}"
        playback = _LoggedPlayback(self.connection.client, self._encoder, reply.faults, self._source.holds)
        return await playback.run(reply, self._source.speed, lambda news: self.log(self.name + news))

    async def answer_messages(self, faults: Playback | None = None) -> None:
        """Answer each message on the open WebSocket, until the socket is to end."""
        is_open = True
        while is_open:
            message = await self.connection.messages.get()
            found = self._source.reply_to_message(message, self.request, self._context)
            if isinstance(found, Miss):
                is_open = await self._on_miss.on_message(found, message, self)
            else:
                is_open = await play_step(found, self._source.speed, self.connection.send, faults)

    async def _open_socket(self, socket: RecordedSocket, reply: Reply) -> None:
        self.log(f"{self.name} → 101  {socket.label}")
        self.connection.upgrade(self.request, socket.protocol)
        self._context.socket = socket
        faults = Playback(self.connection.client, self._encoder, reply.faults, self._source.holds)
        try:
            if await play_step(socket.greeting.take(self.request), self._source.speed, self.connection.send, faults):
                await self.answer_messages(faults)
        finally:
            for fault in faults.unused_faults:
                self.log(f"{self.name}: {fault.spec} had no effect on this socket")


class Refuse:
    """The policy that answers a miss with an error. `report` is told why, and so is the client, after `prefix`."""

    def __init__(self, report: Callable[[str], None], prefix: str = "") -> None:
        self._report, self._prefix = report, prefix

    async def on_request(self, miss: Miss, responder: Responder) -> bool:
        self._report(miss.message)
        body = error_body("no_reply", self._prefix + miss.message)
        return await responder.play(Reply(miss.message, whole(miss.status, body), number=miss.number))

    async def on_message(self, miss: Miss, message: SocketMessage, responder: Responder) -> bool:
        self._report(miss.message)
        responder.log(miss.message)
        event = error_event(miss.status, "no_reply", self._prefix + miss.message)
        responder.connection.client.write(error_and_close(event, miss.message))
        return False

    def close(self) -> None:
        """It holds nothing open."""


def message_as_request(message: SocketMessage, upgrade: ReceivedRequest) -> ReceivedRequest:
    """A message on a WebSocket in the form in which it is matched."""
    return ReceivedRequest(WEBSOCKET, upgrade.path, body=message.data)


async def play_step(
    reply: Reply, speed: float, send: Callable[[bytes], Awaitable[None]], faults: Playback | None = None
) -> bool:
    """Send the reply to one message on a WebSocket or on stdio. Returns whether the socket stays open."""
    now = asyncio.get_running_loop().time
    due = now()
    for beat in reply.beats:
        if isinstance(beat, Cut):
            return False
        if isinstance(beat, Write):
            await send(beat.data)
            if faults:
                before = now()
                await faults.passed_message()
                due += now() - before  # a stall delays all that follows it
                if faults.is_cut:
                    return False
        elif isinstance(beat, Pause) and speed:
            due += beat.seconds / speed
            await asyncio.sleep(due - now())
    return True


class _LoggedPlayback(Playback):
    """Plays an HTTP response. `log` gets what follows the request's name in a line of the log."""

    async def run(self, reply: Reply, speed: float, log: Callable[[str], None]) -> bool:
        """Returns whether the connection may carry another request."""
        self.wake, self.speed, self._source, self._log = reply.wake or self.wake, speed, reply.source, log
        try:
            for beat in reply.beats:
                await self.play(beat)
                if self.is_cut:
                    break
            await self.flush()
        except asyncio.CancelledError as why:
            log(f": {why} after {size(self.sent)}")
            raise
        if not self.is_cut:
            self.write(self.encoder.end())
        for fault in self.unused_faults:
            log(f": {fault.spec} had no effect on this reply")
        return self.encoder.keep_alive and not self.is_cut

    def notice(self, what: ReplyHead | Hold | Cut | Fault) -> None:
        match what:
            case ReplyHead():
                self._log(f" → {what.status}  {self._source}")
            case Hold():
                self._log(": held until it is released or cancelled")
            case Cut():
                self._log(f": cut after {size(self.sent)}")
