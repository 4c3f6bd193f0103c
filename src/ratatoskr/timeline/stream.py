"""One request and its response, with an index of where their bytes are in the file."""

from array import array
from bisect import bisect_right
from collections.abc import Iterator
from functools import partial

from msgspec import Struct, field
from msgspec.structs import replace

from ratatoskr.core.records import SOCKET, TURN, Chunk, Close, Request, RequestChunk, Response, header_value
from ratatoskr.core.wire.body import Framing
from ratatoskr.recording.reader import RecordingReader

_INDEX_BITS = 24  # a block of 16 MiB cannot hold more records than this


def record_address(block: int, index: int) -> int:
    return block << _INDEX_BITS | index


def split_address(address: int) -> tuple[int, int]:
    return address >> _INDEX_BITS, address & (1 << _INDEX_BITS) - 1


class Stream(Struct, eq=False):
    """`request` has no body: bodies stay in the file until they are asked for."""

    _reader: RecordingReader
    request: Request
    position: int
    number: int
    request_size: int = 0
    response: Response | None = None
    response_position: int | None = None
    close: Close | None = None
    close_position: int | None = None
    turn: int | None = None  # None for a side channel
    framing: Framing | None = None
    first_byte_t: int | None = None
    size: int = 0
    lost_bytes: int = 0
    undecoded: bool = False
    source: tuple[int, str] | None = None  # in a rerun, where it came from, with the position that said so
    was_replayed: bool = False  # so its times are not a server's
    _request_addresses: list[int] = []
    _chunk_offsets: "array[int]" = field(default_factory=partial(array, "q"))
    _chunk_addresses: "array[int]" = field(default_factory=partial(array, "q"))

    @property
    def is_side_channel(self) -> bool:
        return self.request.role != TURN

    @property
    def socket(self) -> int | None:
        """The stream of the socket whose messages it holds, which may be itself."""
        return self.number if self.request.role == SOCKET and not self.failed else self.request.socket

    @property
    def content_type(self) -> str:
        return header_value(self.response.headers, "content-type") if self.response else ""

    @property
    def failed(self) -> bool:
        """Whether the status is neither 2xx nor an upgrade."""
        return self.response is not None and self.response.status // 100 != 2 and self.response.status != 101

    def response_at(self, position: int) -> Response | None:
        return self.response if self.response_position is not None and self.response_position <= position else None

    def close_at(self, position: int) -> Close | None:
        return self.close if self.close_position is not None and self.close_position <= position else None

    def add_request_part(self, size: int, address: int) -> None:
        self.request_size += size
        self._request_addresses.append(address)

    def add_chunk(self, chunk: Chunk, address: int) -> None:
        if not self._chunk_offsets:
            self.first_byte_t = chunk.t
        self._chunk_offsets.append(self.size)
        self._chunk_addresses.append(address)
        self.size += len(chunk.data)

    def request_body(self) -> bytes:
        parts = []
        for block, index in map(split_address, self._request_addresses):
            record = self._reader.block(block)[index]
            assert isinstance(record, Request | RequestChunk)
            parts.append(record.body if isinstance(record, Request) else record.data)
        return b"".join(parts)

    def chunks(self, start: int = 0, end: int | None = None) -> Iterator[Chunk]:
        """The chunk records that hold any of the body from `start` to `end`."""
        offsets = self._chunk_offsets
        for number in range(max(bisect_right(offsets, start) - 1, 0), len(offsets)):
            if end is not None and offsets[number] >= end:
                return
            block, index = split_address(self._chunk_addresses[number])
            chunk = self._reader.block(block)[index]
            assert isinstance(chunk, Chunk)
            yield chunk if chunk.offset == offsets[number] else replace(chunk, offset=offsets[number])

    def body(self, start: int = 0, end: int | None = None) -> bytes:
        stop = self.size if end is None else end
        return b"".join(
            chunk.data[max(start - chunk.offset, 0) : stop - chunk.offset] for chunk in self.chunks(start, stop)
        )

    def splits(self, start: int, end: int) -> list[tuple[int, int | None]]:
        """The offset and time of each piece of the body that begins inside the span."""
        found = []
        for chunk in self.chunks(start, end):
            starts, times = [chunk.offset, *chunk.piece_ends()[:-1]], chunk.piece_times()
            found += [(at, times[i] if times else None) for i, at in enumerate(starts) if start < at < end]
        return found
