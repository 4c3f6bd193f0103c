"""WebSocket frames to whole messages and back (RFC 6455 and 7692). No I/O."""

from collections.abc import Generator, Iterator
from typing import NamedTuple

from websockets.exceptions import WebSocketException
from websockets.extensions.permessage_deflate import PerMessageDeflate
from websockets.frames import Frame
from websockets.frames import Opcode as Opcode
from websockets.streams import StreamReader
from websockets.utils import accept_key

from ratatoskr.core.limits import MAX_EVENT_BYTES
from ratatoskr.core.wire.headers import Headers, header_list

_LONGEST_REASON = 123


class SocketMessage(NamedTuple):
    opcode: Opcode
    data: bytes

    @property
    def close_code(self) -> int:
        return int.from_bytes(self.data[:2]) if self.data else 1005

    @property
    def close_reason(self) -> str:
        return self.data[2:].decode("utf-8", "replace")

    def encoded(self, *, by_client: bool = False) -> bytes:
        return Frame(self.opcode, self.data).serialize(mask=by_client)


class MessageReader:
    """Reads one direction, given the headers that accepted the upgrade. A bad frame sets `problem`, for good."""

    def __init__(self, accepted: Headers, *, from_client: bool) -> None:
        self.problem = ""
        self.unread = bytearray()  # the frames since the last whole message, as they came
        self._fragments = bytearray()
        self._opcode: Opcode | None = None
        self._is_masked = from_client
        self._bytes = StreamReader()
        agreed = ",".join(header_list(accepted, "sec-websocket-extensions"))
        self._extensions = [_any_deflate()] if "permessage-deflate" in agreed else []
        self._frames = self._parse()

    def feed(self, data: bytes) -> Iterator[SocketMessage]:
        if self.problem:
            return
        self.unread += data
        self._bytes.feed_data(data)
        try:
            while frame := next(self._frames):
                message = self._take(frame)
                if self._opcode is None:
                    del self.unread[: len(self.unread) - len(self._bytes.buffer)]
                if message:
                    yield message
        except (WebSocketException, ValueError) as error:
            self.problem = str(error)

    def _parse(self) -> Generator[Frame | None, None, None]:
        while True:
            room = MAX_EVENT_BYTES - len(self._fragments)
            read = self._bytes.read_exact
            yield (yield from Frame.parse(read, mask=self._is_masked, max_size=room, extensions=self._extensions))

    def _take(self, frame: Frame) -> SocketMessage | None:
        if frame.opcode >= Opcode.CLOSE:
            return SocketMessage(frame.opcode, bytes(frame.data))
        if (frame.opcode == Opcode.CONT) == (self._opcode is None):
            raise ValueError("a fragment is out of place")
        self._opcode = self._opcode or frame.opcode
        self._fragments += frame.data
        if not frame.fin:
            return None
        message = SocketMessage(self._opcode, bytes(self._fragments))
        self._opcode, self._fragments = None, bytearray()
        return message


def _any_deflate() -> PerMessageDeflate:
    """The largest window, kept from one message to the next, can read whatever the two sides agreed."""
    return PerMessageDeflate(
        remote_no_context_takeover=False,
        local_no_context_takeover=False,
        remote_max_window_bits=15,
        local_max_window_bits=15,
    )


def data_message(data: bytes, binary: bool) -> SocketMessage:
    return SocketMessage(Opcode.BINARY if binary else Opcode.TEXT, data)


def close_message(code: int, reason: str = "") -> SocketMessage:
    fitting = reason.encode("utf-8", "replace")[:_LONGEST_REASON].decode("utf-8", "ignore").encode()
    return SocketMessage(Opcode.CLOSE, b"" if code == 1005 else (code % 2**16).to_bytes(2) + fitting)


def error_and_close(error: bytes, reason: str) -> bytes:
    """The frames with which a server reports an error, as a message and as the reason for its close."""
    return data_message(error, binary=False).encoded() + close_message(1011, reason).encoded()


def accepting(key: str, protocol: str = "") -> Headers:
    """The headers with which a server accepts the upgrade that has this `Sec-WebSocket-Key`."""
    headers = [("Upgrade", "websocket"), ("Connection", "Upgrade"), ("Sec-WebSocket-Accept", accept_key(key.strip()))]
    if protocol:
        headers.append(("Sec-WebSocket-Protocol", protocol))
    return headers
