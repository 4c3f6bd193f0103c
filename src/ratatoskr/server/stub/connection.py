"""One client's connection to the stub."""

import asyncio
import re
from collections.abc import Awaitable, Callable
from typing import TypeAlias

from ratatoskr.core.limits import MAX_EVENT_BYTES
from ratatoskr.core.units import size
from ratatoskr.core.version import __version__
from ratatoskr.core.wire.beats import Cut, Hold, ReplyHead, error_body
from ratatoskr.core.wire.faults import Fault
from ratatoskr.core.wire.headers import header_list, header_value
from ratatoskr.core.wire.http1 import Head, HeadReader, Malformed, ReplyEncoder, closing_reply, encode_head, framing_of
from ratatoskr.core.wire.received import ReceivedRequest
from ratatoskr.core.wire.websocket import MessageReader, Opcode, SocketMessage, accepting, close_message
from ratatoskr.server.net.link import Link, Links
from ratatoskr.server.net.playback import Playback
from ratatoskr.server.stub.replies import Reply

_ORIGIN = re.compile(r"^https?://[^/?]*", re.IGNORECASE)

Answer: TypeAlias = Callable[[ReceivedRequest, ReplyEncoder, "StubConnection"], Awaitable[bool]]


class StubConnection:
    """Reads requests and hands them to `answer` in turn, which returns whether the connection may stay open."""

    def __init__(self, links: Links, answer: Answer) -> None:
        self.client = Link(links, self._receive, lambda error: self._stop(), on_stop=lambda: self._stop("cut"))
        self.messages: asyncio.Queue[SocketMessage] = asyncio.Queue()
        self._frames: MessageReader | None = None
        self._answer = answer
        self._heads = HeadReader(request=True)
        self._head: Head | None = None
        self._requests: asyncio.Queue[tuple[ReceivedRequest, ReplyEncoder]] = asyncio.Queue()
        self._task: asyncio.Task[None] | None = None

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
            self.client.write(close_message(1002, frames.problem).encoded())
            self._stop()

    def _receive(self, data: bytes) -> None:
        if self._frames:
            self._receive_frames(self._frames, data)
            return
        try:
            while data and self.client.is_open:
                data = self._read(data)
        except Malformed as error:
            self._reject(400, f"the request is not plain HTTP/1.1: {error}")

    def _read(self, data: bytes) -> bytes:
        """Take what `data` holds of one request, and return the rest."""
        if self._head is None:
            self._head, data = self._heads.feed(data)
            if self._head is None:
                return data
            self._framing, self._body = framing_of(self._head), bytearray()
            if header_value(self._head.headers, "expect").lower() == "100-continue":
                self.client.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        body, data = self._framing.feed(data)
        self._body += b"".join(body.pieces)
        if self._head.method == "CONNECT":
            self._reject(405, "this is not a forward proxy")
        elif len(self._body) > MAX_EVENT_BYTES:
            self._reject(413, f"the request is larger than {MAX_EVENT_BYTES} bytes")
        elif self._framing.done:
            self._queue(self._head)
        elif data:
            raise Malformed("Invalid chunk", data)
        return data

    def _queue(self, head: Head) -> None:
        path, _, query = _ORIGIN.sub("", head.target).partition("?")
        request = ReceivedRequest(head.method, path or "/", query, head.headers, bytes(self._body))
        # So that our own reports can say where their figures came from.
        is_ours = request.header("user-agent").startswith("ratatoskr")
        self._requests.put_nowait((request, ReplyEncoder(head, [("X-Ratatoskr-Stub", __version__)] * is_ours)))
        self._heads, self._head, self._body = HeadReader(request=True), None, bytearray()
        self._task = self._task or asyncio.create_task(self._serve())

    async def _serve(self) -> None:
        try:
            while await self._answer(*await self._requests.get(), self):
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


class LoggedPlayback(Playback):
    """Plays a stub's reply. `log` gets what follows the request's name in a line of the log."""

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
