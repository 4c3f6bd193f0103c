"""Read a recording, finished, growing or damaged.

One stored block may hold hundreds of requests as differences, which are far too large to rebuild at once. So the reader
gives out such a block as several: each of those requests is a block by itself, and so are the records between two.
"""

import os
import re
from array import array
from collections import OrderedDict, deque
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from io import FileIO
from itertools import pairwise
from pathlib import Path
from typing import Literal, Self, cast

import msgspec

from ratatoskr.core.errors import RatatoskrError, cannot
from ratatoskr.core.limits import MIB
from ratatoskr.core.records import Chunk, Gap, Header, Record, Trailer
from ratatoskr.core.units import counted
from ratatoskr.recording import frames
from ratatoskr.recording.differences import DifferenceReader, RecordPlace
from ratatoskr.recording.frames import (
    BLOCK_TAG,
    PREAMBLE_SIZE,
    SKIPPABLE,
    TAG_OFFSET,
    Damaged,
    Difference,
    Preamble,
    StoredRecord,
)
from ratatoskr.recording.locks import has_writer

_READ_AHEAD = 64 * 1024
_CACHE_BYTES = 12 * MIB
_CACHE_COST_OF_A_BLOCK = 1024
_HEADER_SEARCH_BYTES = MIB
_STORED_BLOCKS_KEPT = 3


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
        self._slices: dict[int, slice] = {}  # by number, of the blocks that are only a part of a stored one
        self._unread: deque[slice] = deque()  # of the stored block that was read last
        self._latest: list[StoredRecord] = []
        self._latest_start = 0
        self._differences = DifferenceReader(self._difference_at)
        self._stored_at = lru_cache(_STORED_BLOCKS_KEPT)(self._read_again)
        self._table_at = lru_cache(1)(self._read_table_again)
        self._cache: OrderedDict[int, tuple[list[Record], int]] = OrderedDict()
        self._cached_bytes = 0
        self._last_request: tuple[int, list[Record]] | None = None  # such blocks would crowd out all others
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
        self._forget_requests()

    def free_memory(self) -> None:
        """Forget the blocks and bodies that were read. Any that is wanted again is read from the file."""
        self._cache.clear()
        self._cached_bytes = 0
        self._forget_requests()
        if not self._unread:
            self._latest = []

    def _forget_requests(self) -> None:
        self._differences.forget_bodies()
        self._stored_at.cache_clear()
        self._last_request = None

    def stored_bytes(self) -> Iterator[bytes]:
        """The file as it is on the disk, a piece at a time."""
        return (self._bytes(offset, MIB) for offset in range(0, self.stat().st_size, MIB))

    def stat(self) -> os.stat_result:
        return os.fstat(self._file.fileno())

    @property
    def progress(self) -> float:
        unread = 1 - self._unread[0].start / len(self._latest) if self._unread else 0
        return min((self._at - unread * (self._at - self._latest_start)) / max(self.stat().st_size, 1), 1.0)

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
        records: list[StoredRecord] = []
        for start, preamble in deque(self._preambles_ahead(), maxlen=blocks):
            with suppress(Damaged):
                records += self._decoder.decode(preamble, self._bytes(start, preamble.size))
        return [record for record in records if not isinstance(record, Difference)]

    def may_mention(self, pattern: re.Pattern[bytes]) -> bool:
        """Whether any unread record may hold `pattern` outside a reply. It is much faster than reading them."""
        end = self._at
        for start, preamble in self._preambles_ahead():
            end = start + preamble.size
            try:
                if pattern.search(self._decoder.table(preamble, self._bytes(start, preamble.table_end))):
                    return True
            except Damaged:
                return True
        return end != self.stat().st_size

    def _preambles_ahead(self) -> Iterator[tuple[int, Preamble]]:
        at = self._at
        while preamble := self._preamble_at(at):
            yield at, preamble
            at += preamble.size

    def next_block(self) -> Block | None:
        """Return the next block, or None if there is none yet. `state` tells whether one may still come."""
        if self.state != "open":
            return None
        if self._unread:
            return self._next_part()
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
        if self._last_request and self._last_request[0] == number:
            return self._last_request[1]
        start, part = self._starts[number], self._slices.get(number)
        try:
            stored, size = self._stored_at(start) if part else self._read_again(start)
            records = self._as_shown(number, self._rebuilt(stored, start, part))
        except Damaged:
            raise self._was_overwritten() from None
        if part and isinstance(stored[part.start], Difference):
            self._last_request = number, records
            return records
        share = len(records) / len(stored) if part else 1
        cost = round(size * share) + _CACHE_COST_OF_A_BLOCK * (1 + len(records) // 4)
        self._cache[number] = records, cost
        self._cached_bytes += cost
        while self._cached_bytes > _CACHE_BYTES and len(self._cache) > 1:
            self._cached_bytes -= self._cache.popitem(last=False)[1][1]
        return records

    def _read_again(self, start: int) -> tuple[list[StoredRecord], int]:
        """The records of a stored block, and their size."""
        if (preamble := self._preamble_at(start)) is None:
            raise Damaged
        return self._decoder.decode(
            preamble, self._bytes(start, preamble.size)
        ), preamble.table_size + preamble.data_size

    def _read_table_again(self, start: int) -> list[StoredRecord]:
        if (preamble := self._preamble_at(start)) is None:
            raise Damaged
        return self._decoder.records_in(self._decoder.table(preamble, self._bytes(start, preamble.table_end)))

    def _difference_at(self, place: RecordPlace) -> Difference:
        with suppress(Damaged, IndexError):
            if isinstance(found := self._table_at(place[0])[place[1]], Difference):
                return found
        raise self._was_overwritten()

    def _was_overwritten(self) -> RatatoskrError:
        return RatatoskrError(f"{self.name} was overwritten or cut short after it was opened; open it again")

    def _rebuilt(self, stored: list[StoredRecord], start: int, part: slice | None) -> list[Record]:
        if part and isinstance(first := stored[part.start], Difference):
            return self._differences.records(first, (start, part.start))
        return cast(list[Record], stored[part] if part else stored)

    def _next_part(self) -> Block:
        number, part = len(self._starts), self._unread.popleft() if self._unread else None
        self._starts.append(self._latest_start)
        if part:
            self._slices[number] = part
        return Block(number, self._rebuilt(self._latest, self._latest_start, part), self._take_lost())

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

    def _accept(self, start: int, preamble: Preamble, records: list[StoredRecord]) -> Block:
        if preamble.sequence != self._sequence and not self._lost:
            self.damaged = True
            self._lost.append(Gap(None, reason=f"block {preamble.sequence} stands where {self._sequence} belongs"))
        self._at, self._sequence = start + preamble.size, preamble.sequence + 1
        sizes, differences = self._body_sizes, {}
        for index, record in enumerate(records):
            if isinstance(record, Chunk):
                if (missing := record.offset - sizes.get(record.stream, 0)) > 0:
                    self._lost.append(Gap(None, record.stream, missing, "they were in a damaged part of the file"))
                sizes[record.stream] = record.offset + len(record.data)
            elif isinstance(record, Gap) and record.stream is not None:
                sizes[record.stream] = sizes.get(record.stream, 0) + record.size
                self.damaged |= self._decoder.met_damaged_data
            elif isinstance(record, Trailer):
                self._ended = True
            elif isinstance(record, Difference):
                differences[index] = record
        self._latest, self._latest_start = records, start
        if differences:
            self._take_differences(differences)
        return self._next_part()

    def _take_differences(self, by_index: dict[int, Difference]) -> None:
        cuts = sorted({0, len(self._latest), *by_index, *(index + 1 for index in by_index)})
        self._unread += (slice(first, end) for first, end in pairwise(cuts))
        added = [self._differences.add(found, (self._latest_start, index)) for index, found in by_index.items()]
        if lost := added.count(False):
            self.damaged = True
            reason = f"the body of {counted(lost, 'request')} is lost, because it repeats a damaged part of the file"
            self._lost.append(Gap(None, reason=reason))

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
            if has_tag and major > frames.MAJOR_WITH_DIFFERENCES and self._find_block(0, _HEADER_SEARCH_BYTES) is None:
                raise self._too_new(major)
        if first := self._find_block(1, _HEADER_SEARCH_BYTES):
            self._file_id = self._bytes(first + TAG_OFFSET + len(BLOCK_TAG), 8)
            self._skip_to(first)
            return Header(origin="unknown")
        if not has_tag and len(start) == frames.HEADER_SIZE:
            raise NotARecording(f"{self.name} is not a recording")
        raise RatatoskrError(
            f"{self.name} is cut short or damaged inside its header, and holds no whole block, so nothing can be read "
            "from it; copy or record it again"
        )

    def _accept_header(self, frame: bytes, version: tuple[int, int], file_id: bytes) -> Header:
        if version[0] > frames.MAJOR_WITH_DIFFERENCES:
            raise self._too_new(version[0])
        self.version, self._file_id, self._at = version, file_id, len(frame)
        try:
            return msgspec.json.decode(frame[frames.HEADER_SIZE :], type=Header)
        except (msgspec.DecodeError, ValueError, RecursionError) as error:
            raise RatatoskrError(f"{self.name} has a header that cannot be read: {error}") from None

    def _too_new(self, major: int) -> RatatoskrError:
        known = frames.MAJOR_WITH_DIFFERENCES
        return RatatoskrError(
            f"{self.name} is in a newer format (version {major}; "
            f"this Ratatoskr reads {known}): upgrade Ratatoskr to open it"
        )
