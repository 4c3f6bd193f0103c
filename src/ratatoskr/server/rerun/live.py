"""Send a rerun's request on to its real server."""

import asyncio
from collections.abc import Awaitable, Callable

from ratatoskr.core.wire.headers import Headers, with_header
from ratatoskr.core.wire.http1 import Head, ResponseReader, encode_head
from ratatoskr.core.wire.received import ReceivedRequest
from ratatoskr.core.wire.websocket import MessageReader, Opcode, SocketMessage
from ratatoskr.server.net.link import Link, Links
from ratatoskr.server.net.upstream import Upstream
from ratatoskr.server.stub.connection import StubConnection


class LiveConnection:
    """It reads only as fast as it is asked to."""

    def __init__(self, links: Links, upstream: Upstream) -> None:
        self._upstream = upstream
        self._reads: asyncio.Queue[bytes] = asyncio.Queue()
        self._link = Link(links, self._take, lambda error: self._reads.put_nowait(b""))

    def close(self) -> None:
        self._link.abort()

    async def relay(self, request: ReceivedRequest, body: bytes, client: StubConnection) -> bool:
        """Send a request with this body, and pass its reply on. Returns whether the client's connection may be kept."""
        headers = request.headers
        if body != request.body:
            headers = with_header(headers, "Content-Encoding", None)
        if body or request.header("transfer-encoding"):
            headers = with_header(with_header(headers, "Transfer-Encoding", None), "Content-Length", str(len(body)))
        await self._send(request, with_header(headers, "Expect", None), body)
        reply = ResponseReader(request.method)
        while not reply.done and (data := await self._read()):
            reply.feed(data)
            await client.send(data)
        return reply.done and reply.head is not None and reply.head.keep_alive

    async def upgrade(self, request: ReceivedRequest) -> Head:
        """Open a WebSocket with no compression, or raise `ConnectionError`."""
        await self._send(request, with_header(request.headers, "Sec-WebSocket-Extensions", None), b"")
        reply, self._early = ResponseReader(request.method), b""
        while reply.head is None and not reply.problem and (data := await self._read()):
            self._early = b"".join(part for part in reply.feed(data) if isinstance(part, bytes))
        if not (reply.head and reply.upgraded):
            answer = f"{reply.head.status} {reply.head.reason}" if reply.head else "no answer"
            raise ConnectionError(f"{self._upstream.origin} did not accept the WebSocket: {answer}")
        return reply.head

    def say(self, message: SocketMessage) -> None:
        self._link.write(message.encoded(by_client=True))

    async def pass_messages(self, send: Callable[[bytes], Awaitable[None]], skip: int) -> None:
        """Pass on whole messages until the server ends, but for the first `skip`, which the client has had replayed."""
        frames, data = MessageReader([], from_client=False), self._early
        while not frames.problem and (data := data or await self._read()):
            for message in frames.feed(data):
                if message.opcode == Opcode.PING:
                    self.say(SocketMessage(Opcode.PONG, message.data))
                elif message.opcode == Opcode.CLOSE or (skip := skip - 1) < 0:
                    await send(message.encoded())
            data = b""

    async def _send(self, request: ReceivedRequest, headers: Headers, body: bytes) -> None:
        target = f"{request.path}?{request.query}" if request.query else request.path
        raw = encode_head(f"{request.method} {target} HTTP/1.1", headers)
        await self._upstream.connect(self._link)
        self._link.write(self._upstream.as_sent(Head(raw, "HTTP/1.1", headers, request.method, target), 0) + body)

    def _take(self, data: bytes) -> None:
        self._reads.put_nowait(data)
        self._link.set_reading(False)

    async def _read(self) -> bytes:
        self._link.set_reading(self._reads.empty())
        return await self._reads.get()
