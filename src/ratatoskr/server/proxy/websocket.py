"""Watch both directions of a WebSocket go by, and make its records."""

from ratatoskr.core.records import NORMAL_CLOSES, WEBSOCKET, Chunk, Headers, Note, Record
from ratatoskr.core.wire.websocket import MessageReader, Opcode, SocketMessage
from ratatoskr.recording.importers.sockets import SocketRecords
from ratatoskr.server.proxy.journal import Journal


class SocketWatch:
    """`accepted` are the headers of the 101."""

    def __init__(self, journal: Journal, stream: int, url: str, accepted: Headers) -> None:
        self._journal, self._stream = journal, stream
        self._records = SocketRecords(stream, WEBSOCKET, url, journal.next_stream)
        self._client = MessageReader(accepted, from_client=True)
        self._server = MessageReader(accepted, from_client=False)
        self._is_closing = False

    @property
    def open_streams(self) -> list[int]:
        return list(self._records.open.values())

    def watch(self, t: int, data: bytes, *, from_client: bool) -> list[Record]:
        reader, records = self._client if from_client else self._server, list[Record]()
        take, was_readable = self._records.sent if from_client else self._records.received, not reader.problem
        for message in reader.feed(data):
            if message.opcode in (Opcode.TEXT, Opcode.BINARY):
                records += take(t, message.data, binary=message.opcode == Opcode.BINARY)
            elif message.opcode == Opcode.CLOSE and not self._is_closing:
                records += self._close_frame(t, message, from_client)
        if reader.problem and was_readable:
            side, fate = (
                ("client", "not stored, as it cannot be masked") if from_client else ("server", "stored as it came")
            )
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
        where = " in the middle of a message" * bool(self._server.unread)
        rest: list[Record] = [Chunk(t, self._stream, bytes(self._server.unread), undecoded=True)]
        if by_client or self._is_closing:
            return rest + self._records.close(t, "client-closed", is_orderly=not where)
        return rest + self._records.close(t, "cut", f"the socket ended{where} with no close frame")

    def _close_frame(self, t: int, frame: SocketMessage, from_client: bool) -> list[Record]:
        self._is_closing, code = True, frame.close_code
        if from_client:  # replies may go on until the server's own close
            return []
        note = Note(t, "socket-closed", frame.close_reason, "info", self._stream, data=code)
        reason = f"the server closed the socket with code {code}: {frame.close_reason}".removesuffix(": ")
        return [note, *self._records.close(t, "cut", reason, is_orderly=code in NORMAL_CLOSES)]
