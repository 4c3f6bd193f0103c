"""`--fault`: stand between the upstream and the relay, so that the recording holds what the client gets."""

import asyncio
import math
import threading
from collections.abc import Callable, Sequence
from typing import TypeAlias

from msgspec import Struct

from ratatoskr.net.decoding import BodyDecoder
from ratatoskr.proxy.exchange import Exchange
from ratatoskr.proxy.http1 import (
    LAST_CHUNK,
    BodyPieces,
    Head,
    ResponseReader,
    encode_chunk,
    encode_head,
    may_have_body,
)
from ratatoskr.recording.records import Chunk, Note, header_value
from ratatoskr.wire.faults import Cut, Fault, Injector, Step, Wait, Write

_BODY_HEADERS = ("content-length", "content-encoding", "transfer-encoding")
_CONNECTION_HEADERS = ("connection", "keep-alive")
_HOLD_POLL_SECONDS = 0.005


class Hold:
    """Pauses a reply after `event`, or before its first byte, until another thread sets `released`."""

    def __init__(self, event: int | None) -> None:
        self.fault = Fault("hold", "stall", math.inf, event, 0 if event is None else None)
        self.reached = threading.Event()
        self.released = threading.Event()

    async def wait(self) -> None:
        self.reached.set()
        while not self.released.is_set():
            await asyncio.sleep(_HOLD_POLL_SECONDS)


class _End(Struct):
    error: Exception | None = None


_Action: TypeAlias = bytes | Wait | Cut | Note | _End


class FaultyReply:
    """Reframes one reply, which is the last on its connection. `on_change` is called when `is_busy` turns false."""

    def __init__(
        self, exchange: Exchange, faults: Sequence[Fault], hold: Hold | None, on_change: Callable[[], None]
    ) -> None:
        self.writable = asyncio.Event()
        self._exchange = exchange
        self._faults = [*faults, hold.fault] if hold else faults
        self._hold = hold
        self._on_change = on_change
        self._reader = ResponseReader(exchange.head.method)
        self._is_chunked = exchange.head.version != "HTTP/1.0"
        self._decoder = BodyDecoder([])
        self._injector: Injector | None = None
        self._noted: list[Fault] = []
        self._actions: asyncio.Queue[_Action] = asyncio.Queue()
        self._has_ended = False

    @property
    def is_busy(self) -> bool:
        return not self._actions.empty()

    def feed(self, data: bytes) -> None:
        if self._has_ended:
            return
        for part in self._reader.feed(data):
            if isinstance(part, Head):
                self._take_head(part)
            elif isinstance(part, BodyPieces):
                self._take_body(part)
            elif not self._reader.done:
                self._actions.put_nowait(part.data)
        if self._reader.done:
            self.end(None)

    def end(self, error: Exception | None) -> None:
        """The upstream has no more to say."""
        if self._has_ended:
            return
        self._has_ended = True
        if self._injector:
            self._queue(self._injector.close())
        for fault in self._faults:
            if fault not in self._noted:
                self._note(f"the fault {fault.spec} found nothing to act on in this reply", "warning")
        is_whole = self._reader.done or (self._reader.ends_at_close and error is None)
        if self._injector and is_whole and self._is_chunked:
            self._actions.put_nowait(LAST_CHUNK)
        self._actions.put_nowait(_End(error))

    async def play(self, send: Callable[[bytes], None]) -> Exception | None:
        """Send the reply. Returns the error that ended the upstream's connection, if one did."""
        while True:
            match action := await self._actions.get():
                case bytes():
                    await self.writable.wait()
                    send(action)
                    await asyncio.sleep(0)  # other streams go on between a great many small writes
                case Wait(seconds=math.inf) if self._hold:
                    await self._hold.wait()
                case Wait():
                    await asyncio.sleep(action.seconds)
                case Note():
                    self._exchange.note(action.kind, action.text, action.level, action.data)
                case Cut():
                    self._exchange.close("cut", "an injected fault")
                    return None if self._is_chunked else ConnectionResetError()
                case _End():
                    return action.error
            if not self.is_busy:
                self._on_change()

    def _take_head(self, head: Head) -> None:
        if head.status < 200:
            self._actions.put_nowait(head.raw)
            return
        has_body = may_have_body(self._exchange.head.method, head.status)
        replaced = _CONNECTION_HEADERS + _BODY_HEADERS * has_body
        headers = [header for header in head.headers if header[0].lower() not in replaced]
        headers += [("Transfer-Encoding", "chunked")] * (has_body and self._is_chunked) + [("Connection", "close")]
        self._actions.put_nowait(encode_head(f"HTTP/1.1 {head.status} {head.reason}", headers))
        if not has_body:
            return
        self._decoder = BodyDecoder(head.headers)
        self._injector = Injector(self._faults, header_value(head.headers, "content-type"))
        self._queue(self._injector.feed(b""))

    def _take_body(self, body: BodyPieces) -> None:
        assert self._injector
        for piece in body.pieces:
            for record in self._decoder.decode(Chunk(None, self._exchange.stream, piece)):
                if isinstance(record, Note):
                    self._actions.put_nowait(record)
                else:
                    self._queue(self._injector.feed(record.data))

    def _queue(self, steps: list[Step]) -> None:
        assert self._injector
        for fault in self._injector.applied[len(self._noted) :]:
            self._noted.append(fault)
            self._note(f"injected {fault.spec}", "info", fault.kind)
        for step in steps:
            if isinstance(step, Write):
                self._actions.put_nowait(encode_chunk(step.data) if self._is_chunked else step.data)
            else:
                self._actions.put_nowait(step)

    def _note(self, text: str, level: str, applied: str | None = None) -> None:
        self._actions.put_nowait(Note(None, "fault", text, level, data=applied))
