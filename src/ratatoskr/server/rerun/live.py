"""The miss policy of `rerun --live`: send what the recording cannot answer on to its real server."""

import asyncio
from collections.abc import Awaitable, Callable

from ratatoskr.core.wire.headers import Headers, header_value, is_websocket, with_header
from ratatoskr.core.wire.http1 import Head, ResponseReader, encode_head
from ratatoskr.core.wire.received import ReceivedRequest
from ratatoskr.core.wire.websocket import MessageReader, Opcode, SocketMessage, close_message
from ratatoskr.recording.exchanges import decoded_headers
from ratatoskr.server.net.link import Link, Links
from ratatoskr.server.net.upstream import Upstream
from ratatoskr.server.rerun.answering import FailRerun, ReplayedStream
from ratatoskr.server.rerun.policy import is_aside
from ratatoskr.server.rerun.replaying import NOTHING_MORE_IS_SENT
from ratatoskr.server.stub.matching import body_of
from ratatoskr.server.stub.replies import Miss, Reply
from ratatoskr.server.stub.responder import Responder, StubConnection

_HELD_BY_THE_SERVER = "its socket's earlier turns were replayed, so no server knows them; go live from the first"


class LiveConnection:
    """A connection to a real server, which is opened by the first request. It reads only as fast as it is asked to."""

    def __init__(self, links: Links, upstream: Upstream) -> None:
        self._upstream = upstream
        self._reads: asyncio.Queue[bytes] = asyncio.Queue()
        self._link = Link(links, self._take, lambda error: self._reads.put_nowait(b""))
        self._early_frames = b""  # those that came in the same read as the upgrade

    def close(self) -> None:
        self._link.abort()

    async def relay(self, request: ReceivedRequest, body: bytes, client: StubConnection) -> bool:
        """Send a request with this body, and pass its reply on. Returns whether the client's connection may be kept."""
        headers = request.headers if body == request.body else decoded_headers(request.headers, len(body))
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
        reply = ResponseReader(request.method)
        while reply.head is None and not reply.problem and (data := await self._read()):
            self._early_frames = b"".join(part for part in reply.feed(data) if isinstance(part, bytes))
        if not (reply.head and reply.upgraded):
            answer = f"{reply.head.status} {reply.head.reason}" if reply.head else "no answer"
            raise ConnectionError(f"{self._upstream.origin} did not accept the WebSocket: {answer}")
        return reply.head

    def send_message(self, message: SocketMessage) -> None:
        self._link.write(message.encoded(by_client=True))

    async def pass_messages(self, send: Callable[[bytes], Awaitable[None]], skip: int) -> None:
        """Pass on whole messages until the server ends, but for the first `skip`, which the client has had replayed."""
        frames, data = MessageReader([], from_client=False), self._early_frames
        while not frames.problem and (data := data or await self._read()):
            for message in frames.feed(data):
                if message.opcode == Opcode.PING:
                    self.send_message(SocketMessage(Opcode.PONG, message.data))
                elif skip and message.opcode != Opcode.CLOSE:
                    skip -= 1
                else:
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


class GoLive:
    """Sends the misses of one stream to its server, until the rerun has failed or its budget is spent.

    On a WebSocket, a message that can be made to hold its whole history goes live alone, and later ones may be replayed
    again. Where the server keeps the conversation, the socket goes live for good, and only before its first turn.
    """

    def __init__(self, stream: ReplayedStream, server: LiveConnection) -> None:
        self._stream, self._replayer, self._server = stream, stream.replayer, server
        self._refuse = FailRerun(stream)
        self._passing: asyncio.Task[None] | None = None  # passes the server's messages on, once a socket is open

    def close(self) -> None:
        if self._passing:
            self._passing.cancel()
            self._server.send_message(close_message(1000))
        self._server.close()

    async def on_request(self, miss: Miss, responder: Responder) -> bool:
        request, stream = responder.request, self._stream
        if why := self._why_not_to_send(miss, request):
            return await self._refuse.on_request(Miss(404, why), responder)
        try:
            if not is_websocket(request.headers):
                return await self._server.relay(request, self._body_for(request), responder.connection)
            head = await self._server.upgrade(request)
        except ConnectionError as error:
            # The session may never be needed, so a server that is down does not yet fail the rerun.
            if stream.opens_a_session(request) and isinstance(recorded := stream.recorded_reply(request), Reply):
                return await responder.play(recorded)
            return await self._refuse.on_request(Miss(404, str(error)), responder)
        responder.connection.upgrade(request, header_value(head.headers, "sec-websocket-protocol"))
        self._start_passing(responder.connection, for_good=True)
        await responder.answer_messages()
        return False

    def _why_not_to_send(self, miss: Miss, request: ReceivedRequest) -> str | None:
        """Without a reason, the request is counted as having gone live, unless it is no turn of its own."""
        stream, replayer = self._stream, self._replayer
        if replayer.misses:
            return NOTHING_MORE_IS_SENT
        if is_aside(stream.head) or stream.opens_a_session(request):
            return None
        if replayer.must_not_send(miss) or replayer.traffic.cut_upload(stream.head):
            return miss.message
        replayer.note_divergence(miss.message)
        if is_websocket(request.headers):
            return None
        if (why := replayer.spend_budget()) is None:
            stream.notes.live(stream.number)
        return why

    async def on_message(self, miss: Miss, message: SocketMessage, responder: Responder) -> bool:
        stream = self._stream
        self._replayer.note_divergence(miss.message)
        if self._replayer.misses or self._replayer.must_not_send(miss):
            return await self._refuse.on_message(miss, message, responder)
        self_contained = self._replayer.self_contained(responder.request.path, message.data)
        server_keeps_history = self_contained is None
        if server_keeps_history and stream.has_replayed_a_turn and not self._passing:
            return await self._refuse.on_message(
                Miss(404, f"{miss.message}; {_HELD_BY_THE_SERVER}"), message, responder
            )
        if stream.opened and (why := self._replayer.spend_budget()):  # a message that opens no turn is not counted
            return await self._refuse.on_message(Miss(404, why), message, responder)
        if not self._passing:
            try:
                await self._server.upgrade(responder.request)
            except ConnectionError as error:
                return await self._refuse.on_message(Miss(404, str(error)), message, responder)
            self._start_passing(responder.connection, for_good=server_keeps_history)
        for number in stream.opened:
            stream.notes.live(number)
        self._server.send_message(message._replace(data=self_contained or message.data))
        return True

    def _body_for(self, request: ReceivedRequest) -> bytes:
        """The body as the client sent it, unless it names replayed turns that have to be written out."""
        plain = body_of(request)
        self_contained = self._replayer.self_contained(request.path, plain)
        return request.body if self_contained is None or self_contained == plain else self_contained

    def _start_passing(self, client: StubConnection, *, for_good: bool) -> None:
        """With `for_good`, the server is first told what the client has sent, and its answers to that are skipped."""
        stream, skipped = self._stream, 0
        if for_good:
            stream.notes.live_sockets.add(stream.number)
            skipped = stream.replayed_messages
            for message in stream.opening_messages:
                self._server.send_message(message)
        self._passing = asyncio.create_task(self._server.pass_messages(client.send, skipped))
        self._passing.add_done_callback(lambda task: client.hang_up())
