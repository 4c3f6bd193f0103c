"""Encode and decode a recording's header and blocks, with no I/O."""

import struct
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import TypeAlias

import msgspec
import zstandard
from msgspec.structs import replace

from ratatoskr.core import jsontext
from ratatoskr.core.limits import MIB
from ratatoskr.core.records import Amount, Chunk, Close, Gap, Header, Note, Piece, Record, Request, RequestChunk, Sent
from ratatoskr.recording.upgrade import upgrade

VERSION = (1, 2)
MAJOR_WITH_DIFFERENCES = 2  # a reader that knows only version 1 would miss requests, so it must refuse the file
MAX_BLOCK_BYTES = 16 * MIB
MAX_RECORD_BYTES = MIB  # of body in one record, so that any record fits in any block
MAX_JOINED_BYTES = 12 * MIB  # of a body that is stored as a `Difference`
SKIPPABLE = struct.pack("<I", 0x184D2A5A)
HEADER_TAG, BLOCK_TAG = b"RTSH", b"RTSB"
TAG_OFFSET = 8

HEADER_FIELDS = struct.Struct("<4sI4sHH8s")
_BLOCK_FIELDS = struct.Struct("<4sI4s8sIIII")
_CRC = struct.Struct("<I")
HEADER_SIZE = HEADER_FIELDS.size + _CRC.size
PREAMBLE_SIZE = _BLOCK_FIELDS.size + _CRC.size


class Difference(msgspec.Struct, tag_field="k", tag="difference", omit_defaults=True, gc=False):
    """`record`, whose body is spelled by `parts`: new bytes, or an offset and a size in the body numbered `base`."""

    record: Request | RequestChunk
    number: Amount
    parts: list[bytes | tuple[Amount, Amount]]
    base: Amount | None = None


StoredRecord: TypeAlias = Record | Difference

_encode_table = msgspec.msgpack.Encoder().encode
_decode_table = msgspec.msgpack.Decoder(list[StoredRecord]).decode
_decode_raw_table = msgspec.msgpack.Decoder(list[msgspec.Raw]).decode
_decode_record = msgspec.msgpack.Decoder(StoredRecord).decode


class Damaged(Exception):
    """A frame does not hold what its preamble says."""


class Preamble(msgspec.Struct, gc=False):
    """The fixed fields at the start of a block."""

    file_id: bytes
    sequence: int
    table_end: int  # from the start of the block
    table_size: int
    data_size: int
    size: int  # of the whole block, as stored


def encode_header(header: Header, file_id: bytes, major: int = VERSION[0]) -> bytes:
    body = msgspec.json.encode(header)
    fields = HEADER_FIELDS.pack(SKIPPABLE, HEADER_SIZE - 8 + len(body), HEADER_TAG, major, VERSION[1], file_id)
    return fields + _CRC.pack(zlib.crc32(fields + body)) + body


def is_newer(version: tuple[int, int]) -> bool:
    """Whether a file that can be opened may hold kinds or fields that this reader skips."""
    return version[1] > VERSION[1]


def may_be_recording(start: bytes) -> bool:
    """Whether a file's first bytes hold the frame's magic or the header's tag. One may be damaged."""
    return start.startswith(SKIPPABLE) or start.startswith(HEADER_TAG, TAG_OFFSET)


def is_whole_header(frame: bytes) -> bool:
    checked = frame[: HEADER_FIELDS.size] + frame[HEADER_SIZE:]
    return frame[HEADER_FIELDS.size : HEADER_SIZE] == _CRC.pack(zlib.crc32(checked))


def read_preamble(data: bytes) -> Preamble | None:
    """Return None unless `data` is a whole, intact preamble."""
    fields = data[: _BLOCK_FIELDS.size]
    if len(data) < PREAMBLE_SIZE or data[_BLOCK_FIELDS.size : PREAMBLE_SIZE] != _CRC.pack(zlib.crc32(fields)):
        return None
    magic, rest, tag, file_id, sequence, table_size, data_stored, data_size = _BLOCK_FIELDS.unpack(fields)
    size = rest + 8 + data_stored
    fits = rest + 8 > PREAMBLE_SIZE and table_size + data_size <= MAX_BLOCK_BYTES and size <= 2 * MAX_BLOCK_BYTES
    if magic != SKIPPABLE or tag != BLOCK_TAG or not fits:
        return None
    return Preamble(file_id, sequence, rest + 8, table_size, data_size, size)


def split_large(record: Record, limit: int = MAX_RECORD_BYTES) -> Iterator[Record]:
    """Yield `record`, or else its content as several records of at most `limit` body bytes each."""
    if isinstance(record, Request) and len(record.body) > limit:
        yield replace(record, body=record.body[:limit], more=True)
        yield from split_large(RequestChunk(record.t, record.stream, record.body[limit:], record.more), limit)
    elif isinstance(record, RequestChunk | Sent) and len(record.data) > limit:
        for at in range(0, len(record.data), limit):
            more = record.more or at + limit < len(record.data)
            yield replace(record, data=record.data[at : at + limit], more=more)
    elif isinstance(record, Chunk) and len(record.data) > limit:
        yield from _split_chunk(record, limit)
    else:
        yield record


def join_large(records: Iterable[Record]) -> Iterator[Record]:
    """Undo `split_large` for requests, up to `MAX_JOINED_BYTES`. Splitting the result gives `records` again."""
    run: list[Request | RequestChunk] = []
    for record in records:
        if run and not _is_next_piece(record, run):
            yield _joined(run)
            run = []
        if isinstance(record, Request | RequestChunk):
            run.append(record)
        else:
            yield record
    if run:
        yield _joined(run)


def _is_next_piece(record: Record, run: list[Request | RequestChunk]) -> bool:
    last = run[-1]
    if not last.more or len(body_of(last)) != MAX_RECORD_BYTES or len(run) * MAX_RECORD_BYTES >= MAX_JOINED_BYTES:
        return False
    return isinstance(record, RequestChunk) and bool(record.data) and (record.t, record.stream) == (last.t, last.stream)


def _joined(run: list[Request | RequestChunk]) -> Request | RequestChunk:
    if len(run) == 1:
        return run[0]
    return replace(with_body(run[0], b"".join(map(body_of, run))), more=run[-1].more)


def body_of(record: Request | RequestChunk | Sent) -> bytes:
    return record.body if isinstance(record, Request) else record.data


def with_body(record: Request | RequestChunk, body: bytes) -> Request | RequestChunk:
    return replace(record, body=body) if isinstance(record, Request) else replace(record, data=body)


def _split_chunk(chunk: Chunk, limit: int) -> Iterator[Chunk]:
    run: list[Piece] = []
    offset, size = chunk.offset, 0
    for whole in chunk.pieces():
        for at in range(0, len(whole.data), limit):
            is_last = at + limit >= len(whole.data)
            piece = Piece(whole.t, whole.data[at : at + limit], whole.ends_http_chunk and is_last)
            if size + len(piece.data) > limit:
                yield join_pieces(chunk, offset, run)
                run, offset, size = [], offset + size, 0
            run.append(piece)
            size += len(piece.data)
    yield join_pieces(chunk, offset, run)


def join_pieces(like: Chunk, offset: int, pieces: Sequence[Piece]) -> Chunk:
    times = [piece.t or 0 for piece in pieces]
    delays = [later - earlier for earlier, later in zip([times[0], *times], times, strict=False)]
    return replace(
        like,
        t=pieces[0].t,
        offset=offset,
        data=b"".join(piece.data for piece in pieces),
        sizes=[len(piece.data) for piece in pieces] if len(pieces) > 1 else [],
        delays=delays if any(delays) else [],
        partial=[index for index, piece in enumerate(pieces) if not piece.ends_http_chunk],
    )


class BlockEncoder:
    def __init__(self, file_id: bytes, level: int) -> None:
        self._file_id = file_id
        self._compress = zstandard.ZstdCompressor(level, write_checksum=True).compress
        # A table full of resent requests needs a window that reaches the earlier copies.
        wide = zstandard.ZstdCompressionParameters.from_level(level, window_log=24, enable_ldm=True, write_checksum=1)
        self._compress_wide = zstandard.ZstdCompressor(compression_params=wide).compress

    def encode(self, sequence: int, records: Iterable[StoredRecord]) -> bytes:
        stored: list[StoredRecord] = []
        bodies = []
        for record in records:
            if isinstance(record, Chunk) and not record.side:
                bodies.append(record.data)
                record = replace(record, data=b"", size=len(record.data))
            stored.append(record)
        table, data = _encode_table(stored), b"".join(bodies)
        if len(table) + len(data) > MAX_BLOCK_BYTES:
            raise OverflowError(f"{len(table) + len(data)} bytes do not fit in one block")
        table_frame = self._compress_wide(table) if len(table) > MIB else self._compress(table)
        data_frame = self._compress(data) if data else b""
        rest = PREAMBLE_SIZE - 8 + len(table_frame)
        fields = _BLOCK_FIELDS.pack(
            SKIPPABLE, rest, BLOCK_TAG, self._file_id, sequence, len(table), len(data_frame), len(data)
        )
        return b"".join((fields, _CRC.pack(zlib.crc32(fields)), table_frame, data_frame))


class BlockDecoder:
    def __init__(self) -> None:
        self.met_damaged_data = False
        self._decompress = zstandard.ZstdDecompressor().decompress

    def decode(self, preamble: Preamble, block: bytes) -> list[StoredRecord]:
        """Return the block's records. Where only its data frame is damaged, gaps stand in for its chunks."""
        records = self.records_in(self.table(preamble, block))
        try:
            data = self._inflate(block[preamble.table_end :], preamble.data_size) if preamble.data_size else b""
        except Damaged:
            data, self.met_damaged_data = None, True
        at = 0
        for index, record in enumerate(records):
            if not isinstance(record, Chunk):
                _normalise(record)
                continue
            if record.size:
                if data is None:
                    records[index] = Gap(record.t, record.stream, record.size, "their data frame is damaged")
                    continue
                record.data = data[at : at + record.size]
                at, record.size = at + record.size, 0
            if (record.sizes or record.delays or record.partial) and not _pieces_add_up(record):
                raise Damaged
        if data is not None and at != len(data):
            raise Damaged
        return records

    def table(self, preamble: Preamble, block: bytes) -> bytes:
        """The block's table, still in MessagePack. `block` need not hold the data frame."""
        return self._inflate(block[PREAMBLE_SIZE : preamble.table_end], preamble.table_size)

    def _inflate(self, frame: bytes, size: int) -> bytes:
        try:
            # The library trusts a frame's own size over any cap, so it is checked first.
            if zstandard.frame_content_size(frame) != size or not zstandard.get_frame_parameters(frame).has_checksum:
                raise Damaged
            return self._decompress(frame)
        except zstandard.ZstdError:
            raise Damaged from None

    @staticmethod
    def records_in(table: bytes) -> list[StoredRecord]:
        try:
            with suppress(msgspec.ValidationError):
                return _decode_table(table)
            records: list[StoredRecord] = []
            for raw in _decode_raw_table(table):
                with suppress(msgspec.ValidationError):  # a kind from a later version
                    records.append(_decode_record(raw))
            return records
        except (msgspec.DecodeError, ValueError, RecursionError, OverflowError, TypeError):
            raise Damaged from None


def _normalise(record: StoredRecord) -> None:
    """Change a record in place to the form that its readers expect."""
    if isinstance(record, Note) and record.data is not None:
        record.data = _as_json(record.data)
    elif isinstance(record, Note | Close):
        upgrade(record)


def _as_json(value: object) -> jsontext.Json:
    """A note's data as JSON, or None. MessagePack can hold more than the note's readers expect."""
    try:
        return jsontext.loads_strict(msgspec.json.encode(value))
    except (TypeError, ValueError, RecursionError, msgspec.EncodeError):
        return None


def _pieces_add_up(chunk: Chunk) -> bool:
    """Whether a chunk's lists of sizes, delays and partial pieces agree with each other and with its data."""
    if chunk.delays and (len(chunk.delays) != len(chunk.sizes) or sum(chunk.delays) >= 2**52):
        return False
    if chunk.partial and (min(chunk.partial) < 0 or max(chunk.partial) >= max(len(chunk.sizes), 1)):
        return False
    return not chunk.sizes or sum(chunk.sizes) == len(chunk.data)
