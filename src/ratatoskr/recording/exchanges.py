"""Group a recording's records into exchanges: one request with its response.

The records of concurrent requests are interleaved in the file. `ExchangeIndex` takes them in order and sorts them by
stream number. It keeps the heads and the sizes. Of a body it keeps only the addresses of its records, because an agent
resends its whole history in every request. The timeline, the stub and `cat` all read a file through this index.
"""

from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Generic, TypeVar

from msgspec import Struct, field
from msgspec.structs import replace

from ratatoskr.core.records import (
    SOCKET,
    Chunk,
    Close,
    Exit,
    Gap,
    Note,
    Record,
    Request,
    RequestChunk,
    Response,
    Sent,
    Start,
)
from ratatoskr.core.wire.headers import Headers, header_value, with_header
from ratatoskr.recording.reader import RecordingReader

_INDEX_BITS = 24  # a block of 16 MiB cannot hold more records than this
_INDEX_MASK = (1 << _INDEX_BITS) - 1


def record_address(block: int, index: int) -> int:
    """One number for the place of a record in its file. A later record has a higher address."""
    return block << _INDEX_BITS | index


class RecordStore:
    """Reads a record again by its address."""

    def __init__(self, reader: RecordingReader) -> None:
        self.kept: dict[int, Record] = {}  # those that need not be read from the file
        self._reader = reader

    def at(self, address: int) -> Record:
        return self.kept.get(address) or self._reader.block(address >> _INDEX_BITS)[address & _INDEX_MASK]


class Exchange(Struct, eq=False):
    """One request and its response. `request` has no body: bodies stay in the file until they are asked for."""

    _store: RecordStore
    request: Request
    number: int
    recorded_role: str  # a timeline may give `request` another role, from its profile
    is_request_lost: bool = False  # it was in a damaged block, and `request` is an empty stand-in
    request_size: int = 0
    request_end_t: int | None = None
    response: Response | None = None
    close: Close | None = None
    first_byte_t: int | None = None
    size: int = 0
    lost_bytes: int = 0
    undecoded: bool = False
    _request_address: int | None = None
    _request_body_addresses: list[int] = []
    _chunk_offsets: "array[int]" = field(default_factory=partial(array, "q"))
    _chunk_addresses: "array[int]" = field(default_factory=partial(array, "q"))
    _other_addresses: list[int] = []  # of its notes, its close, and the client's messages on a socket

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

    def request_body(self) -> bytes:
        parts = []
        for record in map(self._store.at, self._request_body_addresses):
            assert isinstance(record, Request | RequestChunk)
            parts.append(record.body if isinstance(record, Request) else record.data)
        return b"".join(parts)

    def chunks(self, start: int = 0, end: int | None = None) -> Iterator[Chunk]:
        """The chunk records that hold any of the body from `start` to `end`."""
        offsets = self._chunk_offsets
        for number in range(max(bisect_right(offsets, start) - 1, 0), len(offsets)):
            if end is not None and offsets[number] >= end:
                return
            chunk = self._chunk(number)
            yield chunk if chunk.offset == offsets[number] else replace(chunk, offset=offsets[number])

    def body(self, start: int = 0, end: int | None = None) -> bytes:
        stop, offsets = self.size if end is None else end, self._chunk_offsets
        numbers = range(max(bisect_right(offsets, start) - 1, 0), bisect_left(offsets, stop))
        return b"".join([self._chunk(n).data[max(start - offsets[n], 0) : stop - offsets[n]] for n in numbers])

    def _chunk(self, number: int) -> Chunk:
        chunk = self._store.at(self._chunk_addresses[number])
        assert isinstance(chunk, Chunk)
        return chunk

    def splits(self, start: int, end: int) -> list[tuple[int, int | None]]:
        """The offset and time of each piece of the body that begins inside the span."""
        found = []
        for chunk in self.chunks(start, end):
            starts, times = [chunk.offset, *chunk.piece_ends()[:-1]], chunk.piece_times()
            found += [(at, times[i] if times else None) for i, at in enumerate(starts) if start < at < end]
        return found


_E = TypeVar("_E", bound=Exchange, covariant=True)


class ExchangeIndex(Generic[_E]):
    """The exchanges of one recording. They are of type `kind`, so that the timeline can add fields of its own.

    With `keep_replies`, all but the request bodies stays in memory, and can be played whatever happens to the file.
    """

    def __init__(self, reader: RecordingReader, kind: type[_E], *, keep_replies: bool = False) -> None:
        self.reader = reader
        self.store = RecordStore(reader)
        self.by_stream: dict[int, _E] = {}  # in the order in which they began
        self.gaps: list[Gap] = []
        self.upstream_url = ""  # of the proxy that made the recording
        self.start: Start | None = None  # of the command, if one was recorded
        self.exit: Exit | None = None
        self._kind = kind
        self._keeps_replies = keep_replies

    def read(self) -> Iterator[Record]:
        """Index all that the file holds now, and yield each record once it is in the index."""
        while block := self.reader.next_block():
            for gap in block.lost:
                self.add(gap, 0)
                yield gap
            for address, record in enumerate(block.records, record_address(block.number, 0)):
                if type(record) is Chunk:
                    self.add_chunk(record, address)
                else:
                    self.add(record, address)
                yield record

    def add_chunk(self, chunk: Chunk, address: int, on_new: Callable[[_E], None] | None = None) -> _E | None:
        """What `add` does for a chunk. Most records are chunks, so a caller in a hurry comes here directly."""
        exchange = self.by_stream.get(chunk.stream) or self._begin_without_request(chunk.stream, on_new)
        if exchange.close:
            return None
        if not exchange._chunk_offsets:
            exchange.first_byte_t = chunk.t
        exchange._chunk_offsets.append(exchange.size)
        exchange._chunk_addresses.append(address)
        exchange.size += len(chunk.data)
        if chunk.undecoded:
            exchange.undecoded = True
        if self._keeps_replies:
            self.store.kept[address] = chunk
        return exchange

    def add(self, record: Record, address: int, on_new: Callable[[_E], None] | None = None) -> _E | None:
        """Take the file's next record, and return the exchange that it was added to.

        A record that is out of place, such as a second response or a chunk after the close, is added to none.
        If the record begins an exchange, `on_new` is called with that while it is still empty.
        """
        match record:
            case Chunk():
                return self.add_chunk(record, address, on_new)
            case Request() if record.stream not in self.by_stream:
                exchange = self._begin(replace(record, body=b""), on_new)
                _add_request_part(exchange, record.t, len(record.body), address)
                return exchange
            case RequestChunk() if opened := self._open(record.stream, on_new):
                _add_request_part(opened, record.t, len(record.data), address)
                return opened
            case Response() if (opened := self._open(record.stream, on_new)) and opened.response is None:
                opened.response = record
                return opened
            case Sent() | Close() if opened := self._open(record.stream, on_new):
                if isinstance(record, Close):
                    opened.close = record
                return self._add_other(opened, record, address)
            case Note(kind="upstream"):
                self.upstream_url = record.text
            case Note(stream=int(number)) if number in self.by_stream:
                return self._add_other(self.by_stream[number], record, address)
            case Gap():
                return self._add_gap(record, on_new)
            case Start():
                self.start = record
            case Exit():
                self.exit = record
        return None

    def records_of(self, exchanges: Iterable[Exchange]) -> Iterator[Record]:
        """The requests (without bodies), messages, chunks, notes and closes of these exchanges, in the file's order."""
        requests: dict[int, Request] = {}
        addresses: list[int] = []
        for exchange in exchanges:
            if exchange._request_address is not None:
                requests[exchange._request_address] = exchange.request
            addresses += [*exchange._chunk_addresses, *exchange._other_addresses]
        for address in sorted([*requests, *addresses]):
            yield requests.get(address) or self.store.at(address)

    def _begin(self, request: Request, on_new: Callable[[_E], None] | None) -> _E:
        exchange = self.by_stream[request.stream] = self._kind(self.store, request, request.stream, request.role)
        if on_new:
            on_new(exchange)
        return exchange

    def _begin_without_request(self, number: int, on_new: Callable[[_E], None] | None) -> _E:
        exchange = self._begin(Request(None, number), on_new)
        exchange.is_request_lost = True
        return exchange

    def _open(self, number: int, on_new: Callable[[_E], None] | None) -> _E | None:
        """The exchange with this stream number, unless it has closed."""
        exchange = self.by_stream.get(number) or self._begin_without_request(number, on_new)
        return None if exchange.close else exchange

    def _add_other(self, exchange: Exchange, record: Record, address: int) -> _E:
        exchange._other_addresses.append(address)
        if self._keeps_replies:
            self.store.kept[address] = record
        return self.by_stream[exchange.number]

    def _add_gap(self, gap: Gap, on_new: Callable[[_E], None] | None) -> _E | None:
        self.gaps.append(gap)
        exchange = None if gap.stream is None else self._open(gap.stream, on_new)
        if exchange:
            exchange.size += gap.size
            exchange.lost_bytes += gap.size
        return exchange


def _add_request_part(exchange: Exchange, t: int | None, size: int, address: int) -> None:
    exchange.request_size += size
    exchange.request_end_t = t
    if exchange._request_address is None:
        exchange._request_address = address
    if size:  # a proxy records the head by itself, and reading that again would load the replies around it
        exchange._request_body_addresses.append(address)


def read_exchanges(reader: RecordingReader, *, keep_replies: bool = False) -> ExchangeIndex[Exchange]:
    """An index of all that the file holds now."""
    index = ExchangeIndex(reader, Exchange, keep_replies=keep_replies)
    for _ in index.read():
        pass
    return index


def decoded_headers(headers: Headers, length: int | None) -> Headers:
    """Headers that are true of a body once its compression is undone. `length` is its new size, if that is known."""
    return with_true_length(with_header(headers, "content-encoding", None), length)


def with_true_length(headers: Headers, length: int | None) -> Headers:
    """Correct `Content-Length` if it is there, or remove it if the length is not known."""
    if not header_value(headers, "content-length"):
        return headers
    return with_header(headers, "content-length", None if length is None else str(length))
