"""Read a recording, finished, growing or damaged."""

import os
from array import array
from collections import OrderedDict, deque
from collections.abc import Iterator
from contextlib import suppress
from io import FileIO
from pathlib import Path
from typing import Literal, Self

import msgspec

from ratatoskr.core.errors import RatatoskrError, cannot
from ratatoskr.core.limits import MIB
from ratatoskr.core.records import Chunk, Gap, Header, Record, Trailer
from ratatoskr.recording import frames
from ratatoskr.recording.frames import BLOCK_TAG, PREAMBLE_SIZE, SKIPPABLE, TAG_OFFSET, Damaged, Preamble
from ratatoskr.recording.locks import has_writer

_READ_AHEAD = 64 * 1024
_CACHE_BYTES = 24 * MIB
_CACHE_COST_OF_A_BLOCK = 1024
_HEADER_SEARCH_BYTES = MIB


class NotARecording(RatatoskrError):
    """The file is some other kind, which an importer may know."""


class Block(msgspec.Struct):
    number: int  # for `RecordingReader.block`
    records: list[Record]
    lost: list[Gap]  # what went missing just before it


class RecordingReader:
    """Reads blocks in order. `state` is `open` until all are read, then `closed`, or `died` if there was no end."""

    def __init__(self, file: FileIO, name: str) -> None:
        self.name = name
        self.state: Literal["open", "closed", "died"] = "open"
        self.version = frames.VERSION
        self.damaged = False
        self._file = file
        self._window, self._window_start = b"", 0
        self._decoder = frames.BlockDecoder()
        self._starts = array("q")
        self._cache: OrderedDict[int, tuple[list[Record], int]] = OrderedDict()
        self._cached_bytes = 0
        self._at = 0
        self._sequence = 0
        self._file_id = b""
        self._ended = False
        self._lost: list[Gap] = []
        self._body_sizes: dict[int, int] = {}
        try:
            self.header = self._read_header()
        except BaseException:
            file.close()
            raise

    @classmethod
    def open(cls, path: Path) -> Self:
        with cannot(f"read {path}"):
            return cls(FileIO(path), str(path))

    def reopened(self) -> Self:
        """A second reader of the same file, from its start."""
        return type(self)(FileIO(os.dup(self._file.fileno())), self.name)

    def exact(self) -> "RecordingReader":
        """A second reader of the same file, which hides nothing even if this one does."""
        return RecordingReader(FileIO(os.dup(self._file.fileno())), self.name)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._file.close()

    def stat(self) -> os.stat_result:
        return os.fstat(self._file.fileno())

    @property
    def progress(self) -> float:
        return min(self._at / max(self.stat().st_size, 1), 1.0)

    @property
    def has_writer(self) -> bool:
        return has_writer(self._file.fileno())

    def records(self) -> Iterator[Record]:
        """Yield every record not yet read, with gaps for what was lost. It never waits for a writer."""
        while block := self.next_block():
            yield from block.lost
            yield from block.records

    def records_again(self) -> Iterator[Record]:
        """The records of every block that was read before."""
        for number in range(len(self._starts)):
            yield from self.block(number)

    def last_records(self, blocks: int) -> list[Record]:
        """The records of the file's last few blocks, if they are still unread. Those between are not decoded."""
        last: deque[tuple[int, Preamble]] = deque(maxlen=blocks)
        at = self._at
        while preamble := self._preamble_at(at):
            last.append((at, preamble))
            at += preamble.size
        records: list[Record] = []
        for start, preamble in last:
            with suppress(Damaged):
                records += self._decoder.decode(preamble, self._bytes(start, preamble.size))
        return records

    def next_block(self) -> Block | None:
        """Return the next block, or None if there is none yet. `state` tells whether one may still come."""
        if self.state != "open":
            return None
        if block := self._next_whole_block():
            return block
        self._window = b""  # a writer that fails cuts its partial block off again
        if not self._ended and self.has_writer:
            return None
        if block := self._next_whole_block():  # it may have finished between the read and the test
            return block
        self.state = "closed" if self._ended else "died"
        if (left := self.stat().st_size - self._at) > 0:
            self.damaged |= self._ended or (left >= PREAMBLE_SIZE and self._preamble_at(self._at) is None)
            what = "follow the end of the recording" if self._ended else "at the end of the file are not a whole block"
            self._lost.append(Gap(None, reason=f"{left} bytes {what}"))
        return Block(-1, [], self._take_lost()) if self._lost else None

    def block(self, number: int) -> list[Record]:
        """The records of a block that was read before."""
        if cached := self._cache.get(number):
            self._cache.move_to_end(number)
            return cached[0]
        start = self._starts[number]
        try:
            if (preamble := self._preamble_at(start)) is None:
                raise Damaged
            records = self._as_shown(number, self._decoder.decode(preamble, self._bytes(start, preamble.size)))
        except Damaged:
            raise RatatoskrError(f"{self.name} was overwritten or cut short after it was opened") from None
        cost = preamble.table_size + preamble.data_size + _CACHE_COST_OF_A_BLOCK * (1 + len(records) // 4)
        self._cache[number] = records, cost
        self._cached_bytes += cost
        while self._cached_bytes > _CACHE_BYTES and len(self._cache) > 1:
            self._cached_bytes -= self._cache.popitem(last=False)[1][1]
        return records

    def _as_shown(self, number: int, records: list[Record]) -> list[Record]:
        """A reader that changes the records of a block makes the same changes here, when the block is read again."""
        return records

    def _next_whole_block(self) -> Block | None:
        """Read on past any damage. A writer may be at work meanwhile, so what looks damaged is read a second time."""
        while True:
            start = self._at
            if preamble := self._preamble_at(start):
                stored = self._bytes(start, preamble.size)
                if len(stored) < preamble.size:
                    return None
                try:
                    return self._accept(start, preamble, self._decoder.decode(preamble, stored))
                except Damaged:
                    if frames.read_preamble(stored[:PREAMBLE_SIZE]) != preamble:
                        continue  # it was read ahead, and the writer has since cut that partial block off
                    self._sequence = preamble.sequence + 1
                    self._skip_to(self._find_block(start + 1) or start + preamble.size)
            elif len(self._bytes(start, PREAMBLE_SIZE)) == PREAMBLE_SIZE and (found := self._find_block(start + 1)):
                if self._preamble_at(start) is None:  # else the writer finished it meanwhile
                    self._skip_to(found)
            else:
                return None

    def _accept(self, start: int, preamble: Preamble, records: list[Record]) -> Block:
        if preamble.sequence != self._sequence and not self._lost:
            self.damaged = True
            self._lost.append(Gap(None, reason=f"block {preamble.sequence} stands where {self._sequence} belongs"))
        self._at, self._sequence = start + preamble.size, preamble.sequence + 1
        sizes = self._body_sizes
        for record in records:
            if isinstance(record, Chunk):
                if (missing := record.offset - sizes.get(record.stream, 0)) > 0:
                    self._lost.append(Gap(None, record.stream, missing, "they were in a damaged part of the file"))
                sizes[record.stream] = record.offset + len(record.data)
            elif isinstance(record, Gap) and record.stream is not None:
                sizes[record.stream] = sizes.get(record.stream, 0) + record.size
                self.damaged |= self._decoder.met_damaged_data
            elif isinstance(record, Trailer):
                self._ended = True
        self._starts.append(start)
        return Block(len(self._starts) - 1, records, self._take_lost())

    def _take_lost(self) -> list[Gap]:
        lost, self._lost = self._lost, []
        return lost

    def _skip_to(self, offset: int) -> None:
        self.damaged = True
        self._lost.append(Gap(None, reason=f"bytes {self._at} to {offset} of the file are damaged and were skipped"))
        self._at = offset

    def _preamble_at(self, offset: int) -> Preamble | None:
        preamble = frames.read_preamble(self._bytes(offset, PREAMBLE_SIZE))
        return preamble if preamble and self._file_id in (b"", preamble.file_id) else None

    def _find_block(self, offset: int, stop: int | None = None) -> int | None:
        marker = BLOCK_TAG + self._file_id
        while stop is None or offset < stop:
            data = self._bytes(offset + TAG_OFFSET, _READ_AHEAD)
            found = data.find(marker)
            while found >= 0:
                if self._preamble_at(offset + found):
                    return offset + found
                found = data.find(marker, found + 1)
            if len(data) < _READ_AHEAD:
                break
            offset += len(data) - len(marker)
        return None

    def _bytes(self, offset: int, size: int) -> bytes:
        at = offset - self._window_start
        if at < 0 or at + size > len(self._window):
            try:
                self._file.seek(offset)
                self._window, self._window_start, at = self._file.read(max(size, _READ_AHEAD)), offset, 0
            except OSError as error:
                raise RatatoskrError(f"cannot read {self.name}: {error.strerror or error}") from None
        return self._window[at : at + size]

    def _read_header(self) -> Header:
        start = self._bytes(0, frames.HEADER_SIZE)
        if not start:
            raise RatatoskrError(f"{self.name} is empty")
        has_magic, has_tag = start.startswith(SKIPPABLE), start[TAG_OFFSET:].startswith(frames.HEADER_TAG)
        is_wiped = start == bytes(frames.HEADER_SIZE)  # as a lost sector reads
        if not (has_magic or has_tag or is_wiped or SKIPPABLE.startswith(start)):
            raise NotARecording(f"{self.name} is not a recording")
        if len(start) == frames.HEADER_SIZE:
            _, rest, _, major, minor, file_id = frames.HEADER_FIELDS.unpack_from(start)
            frame = self._bytes(0, min(rest + 8, frames.MAX_BLOCK_BYTES))
            if has_tag and frames.is_whole_header(frame):
                return self._accept_header(frame, (major, minor), file_id)
            if has_tag and major > frames.VERSION[0] and self._find_block(0, _HEADER_SEARCH_BYTES) is None:
                raise self._too_new(major)
        if first := self._find_block(1, _HEADER_SEARCH_BYTES):
            self._file_id = self._bytes(first + TAG_OFFSET + len(BLOCK_TAG), 8)
            self._skip_to(first)
            return Header(origin="unknown")
        if not has_tag and len(start) == frames.HEADER_SIZE:
            raise NotARecording(f"{self.name} is not a recording")
        raise RatatoskrError(f"{self.name} is cut short or damaged inside its header, and holds no whole block")

    def _accept_header(self, frame: bytes, version: tuple[int, int], file_id: bytes) -> Header:
        if version[0] > frames.VERSION[0]:
            raise self._too_new(version[0])
        self.version, self._file_id, self._at = version, file_id, len(frame)
        try:
            return msgspec.json.decode(frame[frames.HEADER_SIZE :], type=Header)
        except (msgspec.DecodeError, ValueError, RecursionError) as error:
            raise RatatoskrError(f"{self.name} has a header that cannot be read: {error}") from None

    def _too_new(self, major: int) -> RatatoskrError:
        return RatatoskrError(
            f"{self.name} is in a newer format (version {major}; this Ratatoskr reads {frames.VERSION[0]}): upgrade"
        )
