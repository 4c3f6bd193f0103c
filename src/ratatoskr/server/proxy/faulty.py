"""Inject faults into a real server's reply, as a relay passes it on."""

import asyncio
from collections.abc import Callable, Sequence

from ratatoskr.core.records import Chunk, Note
from ratatoskr.core.wire.beats import Cut, Hold, ReplyHead, Write
from ratatoskr.core.wire.faults import Fault
from ratatoskr.core.wire.headers import BODY_FRAMING_AND_CODING, OF_ONE_CONNECTION, is_websocket
from ratatoskr.core.wire.http1 import (
    BodyPieces,
    Head,
    ReplyEncoder,
    ResponseReader,
    may_have_body,
)
from ratatoskr.core.wire.websocket import MessageReader, Opcode, SocketMessage
from ratatoskr.server.net.decoding import BodyDecoder
from ratatoskr.server.net.link import Link
from ratatoskr.server.net.playback import Holds, Playback
from ratatoskr.server.proxy.exchange import Exchange


class FaultyReply(Playback):
    """Decodes the upstream's reply and plays it again with faults. It is the last reply on its connection."""

    def __init__(
        self, exchange: Exchange, faults: Sequence[Fault], holds: Holds, client: Link, write: Callable[[bytes], None]
    ) -> None:
        super().__init__(client, ReplyEncoder(exchange.head, [("Connection", "close")]), faults, holds)
        self.write = write
        self._exchange = exchange
        self._reader = ResponseReader(exchange.head.method)
        self._decoder = BodyDecoder([])
        self._frames: MessageReader | None = None
        self._waiting: asyncio.Queue[SocketMessage | ReplyHead | Write | bytes | Note | Exception | None] = (
            asyncio.Queue()
        )

    @property
    def is_busy(self) -> bool:
        return not self._waiting.empty()

    def feed(self, data: bytes) -> None:
        """Take bytes from the upstream."""
        for part in self._reader.feed(data):
            if isinstance(part, Head):
                self._waiting.put_nowait(part.raw if part.status < 200 else self._reframed(part))
                if self._reader.upgraded and is_websocket(part.headers):
                    self._frames = MessageReader(part.headers, from_client=False)
            elif self._frames and isinstance(part, bytes):
                self._feed_frames(self._frames, part)
            elif isinstance(part, BodyPieces):
                for piece in part.pieces:
                    for record in self._decoder.decode(Chunk(None, self._exchange.stream, piece)):
                        self._waiting.put_nowait(record if isinstance(record, Note) else Write(record.data))
            elif not self._reader.done:
                self._waiting.put_nowait(part)
        if self._reader.done:
            self.end(None)

    def _feed_frames(self, frames: MessageReader, data: bytes) -> None:
        """The bytes go on as they came, with a mark after each message."""
        at = 0
        for message in frames.feed(data):
            if message.opcode < Opcode.CLOSE:
                self._waiting.put_nowait(data[at : (at := len(data) - len(frames.unread))])
                self._waiting.put_nowait(message)
        self._waiting.put_nowait(data[at:])

    def end(self, error: Exception | None) -> None:
        """The upstream has no more to say. `error` is what broke its connection, if anything did."""
        self._waiting.put_nowait(error)

    async def run(self, on_idle: Callable[[], None]) -> Exception | None:
        """Play all that is fed. Returns the error with which the client's connection should end, if any."""
        while not self.is_cut:
            match item := await self._waiting.get():
                case bytes():
                    await self.send(item)
                case SocketMessage():
                    await self.passed_message()
                case Note():
                    self._exchange.note(item.kind, item.text, item.level, item.data)
                case Exception() | None:
                    await self.flush()
                    if not self.is_cut:
                        return await self._finish(item)
                case _:
                    await self.play(item)
            if not self.is_busy:
                on_idle()
        # Without chunks, only a reset tells the client that the body was cut.
        return None if self.encoder.is_chunked or self._frames else ConnectionResetError()

    def notice(self, what: ReplyHead | Hold | Cut | Fault) -> None:
        if isinstance(what, Fault):
            self._exchange.note("fault", f"injected {what.spec}", "info", what.kind)
        elif isinstance(what, Cut):
            self._exchange.close("cut", "an injected fault")

    async def _finish(self, error: Exception | None) -> Exception | None:
        for fault in self.unused_faults:
            self._exchange.note("fault", f"the fault {fault.spec} found nothing to act on in this reply")
        if self._reader.done or (self._reader.ends_at_close and error is None):
            await self.send(self.encoder.end())
        return error

    def _reframed(self, head: Head) -> ReplyHead | bytes:
        """A head with no body gives faults nothing to act on, so it comes back as the bytes to send."""
        has_body = may_have_body(self._exchange.head.method, head.status)
        headers = [(name, value) for name, value in head.headers if name not in OF_ONE_CONNECTION]
        if has_body:
            headers = [(name, value) for name, value in headers if name not in BODY_FRAMING_AND_CODING]
        self._decoder = BodyDecoder(head.headers)
        reframed = ReplyHead(head.status, headers, head.reason)
        return reframed if has_body else self.encoder.head(reframed)
