"""Write records in large blocks: a finished recording, an import or a copy."""

import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from io import FileIO
from pathlib import Path
from zlib import crc32

import msgspec
from msgspec.structs import replace

from ratatoskr.core.errors import RatatoskrError, cannot
from ratatoskr.core.limits import MIB
from ratatoskr.core.records import Chunk, Close, Gap, Header, Record, Request, Trailer
from ratatoskr.recording import frames, store
from ratatoskr.recording.differences import DifferenceWriter
from ratatoskr.recording.frames import StoredRecord
from ratatoskr.recording.hindsight import Hindsight
from ratatoskr.recording.locks import alone_in, has_writer, hold_for_writing
from ratatoskr.recording.reader import RecordingReader
from ratatoskr.recording.signals import unwinding_on_signals

_DATA_PER_BLOCK = MIB
_TABLE_PER_BLOCK = frames.MAX_BLOCK_BYTES - 3 * MIB
_RECORDS_PER_BLOCK = 8192
_RUN_BYTES = 64 * 1024  # a reader indexes a record at a time, and must stay responsive
_LEVEL, _TEMPORARY_LEVEL = 3, 1
_UNFINISHED = (".ratatoskr-", ".tmp")
DIED = "the recorder stopped without closing the file"


def write_all(file: FileIO, data: bytes) -> None:
    written = file.write(data)
    while written < len(data):
        written += file.write(data[written:])


def mark_as_having_differences(file: FileIO, header: Header, file_id: bytes) -> None:
    """Raise the major version in the header of a file that is being written."""
    end = file.tell()
    try:
        file.seek(0)
        write_all(file, frames.encode_header(header, file_id, frames.MAJOR_WITH_DIFFERENCES)[: frames.HEADER_SIZE])
    finally:
        file.seek(end)


def write_packed(file: FileIO, header: Header, records: Iterable[Record], level: int = _LEVEL) -> None:
    """Write a whole recording, adding its end if `records` has none. Nothing is masked here."""
    file_id = os.urandom(8)
    encoder, differences = frames.BlockEncoder(file_id, level), DifferenceWriter()
    write_all(file, frames.encode_header(header, file_id))
    for sequence, block in enumerate(_in_blocks(differences.stored(_with_chunks_joined(_with_offsets(records))))):
        try:
            write_all(file, encoder.encode(sequence, block))
        except OverflowError:
            raise RatatoskrError(
                "the recording cannot be written, because a URL, a set of headers or a note is larger than the 16 MiB "
                "of a block"
            ) from None
    if differences.has_made_any:
        mark_as_having_differences(file, header, file_id)


def save(path: Path, header: Header, records: Iterable[Record], *, force: bool = False) -> None:
    """Write a whole recording to `path`, which is touched only once all of it is written."""
    with _saving(path, force=force) as file:
        write_packed(file, header, records)


def save_as_it_is(path: Path, reader: RecordingReader, *, force: bool = False) -> None:
    """Copy the very bytes of a reader's file to `path`. Nothing is hidden in them."""
    with _saving(path, force=force) as file:
        for data in reader.stored_bytes():
            write_all(file, data)


@contextmanager
def _saving(path: Path, *, force: bool) -> Iterator[FileIO]:
    path = path.resolve()
    store.check_free(path, force=force)
    with sibling(path) as (temporary, file):
        yield file
        os.fsync(file.fileno())
        with alone_in(path.parent):
            store.check_free(path, force=force)
            temporary.replace(path)


def in_temporary_file(
    header: Header, records: Iterable[Record], name: str, *, to_keep: bool = False
) -> RecordingReader:
    """Write a recording to a nameless file, and return its reader. Closing the reader deletes the file.

    With `to_keep`, it is compressed as well as a saved recording is.
    """
    with cannot(f"convert {name} in the temporary folder"), tempfile.TemporaryFile(buffering=0) as file:
        write_packed(file, header, records, _LEVEL if to_keep else _TEMPORARY_LEVEL)
        return RecordingReader(FileIO(os.dup(file.fileno())), name)


def pack(
    path: Path, progress: Callable[[float], None] = lambda fraction: None, hindsight: Hindsight | None = None
) -> tuple[int, int]:
    """Rewrite a recording in large blocks, and return its old and new size. A failure leaves the original alone."""
    path = path.resolve()
    with RecordingReader.open(path) as original:
        if original.has_writer:
            raise RatatoskrError(f"{path} is still being recorded; it will be packed when the recording ends")
        if frames.is_newer(original.version):
            raise RatatoskrError(
                f"{path} was written by a newer Ratatoskr, and packing could drop what it added; "
                "upgrade Ratatoskr to pack it"
            )
        before, expected, found = original.stat(), _Checksum(), _Checksum()
        with sibling(path) as (temporary, file):
            records = with_ending(original, lambda fraction: progress(fraction * 0.7))
            header = original.header
            if hindsight:
                header, records = hindsight.header(header), hindsight.records(records)
            write_packed(file, header, map(expected.add, records))
            if original.damaged:
                raise RatatoskrError(
                    f"{path} is damaged, so it was left alone; `ratatoskr export --format recording` copies the rest"
                )
            os.fsync(file.fileno())
            with RecordingReader.open(temporary) as copy:
                for record in with_ending(copy, lambda fraction: progress(0.7 + fraction * 0.3)):
                    found.add(record)
            if found.value() != expected.value():
                raise RatatoskrError(
                    "the packed copy did not read back the same, so the original was kept; you can go on using it"
                )
            temporary.chmod(before.st_mode & 0o777)
            os.utime(temporary, ns=(before.st_atime_ns, before.st_mtime_ns))  # `last` goes by this time
            with alone_in(path.parent):
                if not os.path.samestat(before, path.stat()) or original.stat().st_size != before.st_size:
                    raise RatatoskrError(f"{path} changed while it was being packed, so it was left alone; try again")
                temporary.replace(path)
            return before.st_size, file.tell()


def with_ending(reader: RecordingReader, progress: Callable[[float], None] = lambda fraction: None) -> Iterator[Record]:
    """Yield the reader's records and then, if its writer died, a close for each open stream and an end."""
    open_streams: dict[int, None] = {}
    for count, record in enumerate(reader.records()):
        if count % 256 == 0:
            progress(reader.progress)
        if isinstance(record, Request):
            open_streams[record.stream] = None
        elif isinstance(record, Close):
            open_streams.pop(record.stream, None)
        yield record
    if reader.state == "died":
        yield from (Close(None, stream, "died", DIED) for stream in open_streams)
        yield Trailer(None, DIED)


@contextmanager
def sibling(path: Path) -> Iterator[tuple[Path, FileIO]]:
    """Make and lock a temporary file beside `path`. It is deleted on exit unless it was renamed."""
    with unwinding_on_signals(), cannot(f"write {path}"), ExitStack() as stack:
        with alone_in(path.parent):
            _remove_abandoned(path.parent)
            descriptor, name = tempfile.mkstemp(prefix=_UNFINISHED[0], suffix=_UNFINISHED[1], dir=path.parent)
            stack.callback(Path(name).unlink, missing_ok=True)
            hold_for_writing(descriptor)
        yield Path(name), stack.enter_context(FileIO(descriptor, "w"))


def _remove_abandoned(folder: Path) -> None:
    """Delete the temporary files that killed processes left, which are those with no lock."""
    for path in folder.glob("????????".join(_UNFINISHED)):
        with suppress(OSError):
            if path.is_file():
                with FileIO(path) as file:
                    if not has_writer(file.fileno()):
                        path.unlink()


class _Checksum:
    """A checksum of the records added to it. How chunks are grouped into records does not change it."""

    def __init__(self) -> None:
        self._bodies = self._others = self._boundaries = self._times = 0

    def add(self, record: Record) -> Record:
        if isinstance(record, Chunk):
            self._bodies = crc32(record.data, self._bodies)
            self._add_pieces(record)
        else:
            self._others = crc32(msgspec.msgpack.encode(record), self._others)
        return record

    def _add_pieces(self, chunk: Chunk) -> None:
        if not chunk.sizes and not chunk.partial:
            self._boundaries += chunk.offset + len(chunk.data)
            self._times += (chunk.t or 0) * len(chunk.data)
            return
        ends, sizes = chunk.piece_ends(), chunk.sizes or [len(chunk.data)]
        self._boundaries += sum(ends) - sum(ends[index] for index in chunk.partial)
        self._times += sum(map(int.__mul__, chunk.piece_times() or [], sizes))

    def value(self) -> tuple[int, int, int, int]:
        return self._bodies, self._others, self._boundaries, self._times


def _with_offsets(records: Iterable[Record]) -> Iterator[Record]:
    """Give chunks their offsets, split what is too large, and end the recording."""
    sizes: dict[int, int] = {}
    ended = False
    for record in records:
        if isinstance(record, Chunk):
            offset = sizes.get(record.stream, 0)
            sizes[record.stream] = offset + len(record.data)
            record = record if record.offset == offset else replace(record, offset=offset)
            if len(record.data) > _RUN_BYTES:
                yield from frames.split_large(record, _RUN_BYTES)
            elif record.data:
                yield record
            continue
        if isinstance(record, Gap) and record.stream is not None:
            sizes[record.stream] = sizes.get(record.stream, 0) + record.size
        ended |= isinstance(record, Trailer)
        yield from frames.split_large(record)
    if not ended:
        yield Trailer(None)


def _with_chunks_joined(records: Iterable[Record]) -> Iterator[Record]:
    """Join neighbouring chunks of a stream into one record, keeping each one's size and time."""
    run: _JoinedChunks | None = None
    for record in records:
        if run and isinstance(record, Chunk) and run.take(record):
            continue
        if run:
            yield run.chunk()
        run = _JoinedChunks(record) if isinstance(record, Chunk) else None
        if run is None:
            yield record
    if run:
        yield run.chunk()


class _JoinedChunks:
    """Chunks being joined into one. `take` adds the next, or returns False if it cannot join them."""

    def __init__(self, first: Chunk) -> None:
        self._first = first
        self._kind = (first.stream, first.side, first.undecoded, first.binary, first.t is None)
        self._bodies: list[bytes] = []
        self._sizes: list[int] = []
        self._delays: list[int] = []
        self._partial: list[int] = []
        self._size, self._t = 0, first.t or 0
        self.take(first)

    def take(self, chunk: Chunk) -> bool:
        t = chunk.t or 0
        kind = (chunk.stream, chunk.side, chunk.undecoded, chunk.binary, chunk.t is None)
        if kind != self._kind or t < self._t or self._size + len(chunk.data) > _RUN_BYTES:
            return False
        sizes = chunk.sizes or [len(chunk.data)]
        delays = list(chunk.delays) or [0] * len(sizes)
        delays[0] += t - self._t
        if chunk.partial:
            self._partial += [len(self._sizes) + index for index in chunk.partial]
        self._bodies.append(chunk.data)
        self._sizes += sizes
        self._delays += delays
        self._size += len(chunk.data)
        self._t += sum(delays)
        self._unsettled = chunk.unsettled
        return True

    def chunk(self) -> Chunk:
        if len(self._bodies) == 1:
            return self._first
        delays = self._delays if any(self._delays) else []
        joined = replace(self._first, data=b"".join(self._bodies), sizes=self._sizes, delays=delays)
        return replace(joined, partial=self._partial, unsettled=self._unsettled)


def _in_blocks(records: Iterable[StoredRecord]) -> Iterator[list[StoredRecord]]:
    encode: Callable[[object], bytes] = msgspec.msgpack.Encoder().encode
    block: list[StoredRecord] = []
    data = table = 0
    for record in records:
        if isinstance(record, Chunk):
            own_data, own_table = len(record.data), 128 + 20 * len(record.sizes)  # at most: a size, a delay, a mark
        else:
            own_data, own_table = 0, len(encode(record))
        is_full = data >= _DATA_PER_BLOCK or table + own_table > _TABLE_PER_BLOCK or len(block) >= _RECORDS_PER_BLOCK
        if block and is_full:
            yield block
            block, data, table = [], 0, 0
        block.append(record)
        data, table = data + own_data, table + own_table
    if block:
        yield block
