"""Read a recording with its secrets hidden. Everything but `cat` and a replay to a client reads a file this way.

Theory of operation

The recorder masks all but a model's event stream, and leaves a note wherever that holds a secret. So the usual work is
only to write a cover over those places. No byte moves, and so every offset is also true of the stored file.

A note follows the last delta of its secret, and the first may be in an earlier block. So blocks are read a little
ahead. At the end of a growing file there is nothing to read ahead, and there a block waits while the recorder says
that its last bytes are `unsettled`. It waits for two seconds at most, so that a stalled stream can still be watched.
By then the recorder has noted the start of any secret in which the stream stalled.

An older recorder masked less and noted less. For its files, this reader does the recorder's search itself.
"""

import os
import time
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from io import FileIO

from msgspec import Struct
from msgspec.structs import replace

from ratatoskr.core.credentials.detector import keys_in_environment
from ratatoskr.core.credentials.found import JSON_ESCAPE, PERCENT_ESCAPE, decoded
from ratatoskr.core.credentials.known import LONGEST_SPELLING
from ratatoskr.core.limits import MIB
from ratatoskr.core.records import Chunk, Close, Gap, Note, Record, Request, RequestChunk, Response, Sent
from ratatoskr.core.wire.eventstream import PRELUDE_BYTES, frame_size, frames_as_text
from ratatoskr.recording.covers import Patches, Place, place_in
from ratatoskr.recording.exchanges import Exchange, ExchangeIndex
from ratatoskr.recording.frames import body_of, join_large, split_large
from ratatoskr.recording.masking import Masker
from ratatoskr.recording.older_secrets import (
    ECHO_SEARCH_BYTES,
    SIGN_OF_A_SECRET,
    guess_echoed_keys,
    secrets_sent_back,
    span_of_old_note,
)
from ratatoskr.recording.reader import Block, RecordingReader
from ratatoskr.recording.replies import ReplySearch, Sighting

_READ_AHEAD, _MOST_READ_AHEAD = 64 * 1024, 32 * MIB
_SIZE_OF_A_RECORD = 256  # as counted towards those
_LONGEST_WAIT_SECONDS = 2.0
_FIRST_NEW_LABEL = 1001  # clear of the labels that the file already has


class _Waiting(Struct):
    """A block that was read ahead."""

    block: Block
    size: int
    ends: dict[int, int]  # of each body that it adds to
    t: int


class HidingReader(RecordingReader):
    """Reads the same file as `stored`, which the caller may close. `has_hidden` says whether a reply was changed."""

    def __init__(self, stored: RecordingReader) -> None:
        super().__init__(FileIO(os.dup(stored._file.fileno())), stored.name)
        self.has_hidden = False
        self._patches: defaultdict[int, Patches] = defaultdict(Patches)
        self._waiting: deque[_Waiting] = deque()
        self._waiting_size = 0
        self._settled: dict[int, int] = {}  # of the bodies whose last bytes are not settled
        self._shown_to: dict[int, int] = {}
        self._older: _OlderFile | None = None
        if not self.header.secrets_noted:
            self._older = _OlderFile(self)
            self.header = self._older.masker.header(self.header)

    def reopened(self) -> "HidingReader":
        return HidingReader(self)

    def next_block(self) -> Block | None:
        while not self._has_read_enough():
            if block := super().next_block():
                self._read_ahead(block)
                continue
            if self._older and self.state != "open":
                self._older.finish()
            if not self._waiting or (self.state == "open" and self._should_wait()):
                return None
            break
        first = self._waiting.popleft()
        self._waiting_size -= first.size
        self._shown_to |= first.ends
        return replace(first.block, records=self._hidden(first.block.number, first.block.records))

    def hide(self, stream: int, place: Place) -> None:
        self._patches[stream].add(place.as_patches())
        if any(offset < self._shown_to.get(stream, 0) for offset, _ in place.spans):
            self._cache.clear()
            self._cached_bytes = 0

    def settle(self, stream: int, offset: int | None) -> None:
        """Let a body be shown up to `offset`, or all of it."""
        if offset is None:
            self._settled.pop(stream, None)
        else:
            self._settled[stream] = offset

    def _has_read_enough(self) -> bool:
        ahead = self._waiting_size - self._waiting[0].size if self._waiting else 0
        return ahead > _MOST_READ_AHEAD or (ahead > _READ_AHEAD and self._is_settled(self._waiting[0]))

    def _is_settled(self, waiting: _Waiting) -> bool:
        return all(end <= self._settled.get(stream, end) for stream, end in waiting.ends.items())

    def _should_wait(self) -> bool:
        first, last = self._waiting[0], self._waiting[-1]
        if self._is_settled(first):
            return False
        age = (last.t - first.t) / 1e6 + time.time() - self.stat().st_mtime
        return abs(age) < _LONGEST_WAIT_SECONDS

    def _read_ahead(self, block: Block) -> None:
        ends: dict[int, int] = {}
        size, t = 0, self._waiting[-1].t if self._waiting else 0
        for record in block.records:
            size, t = size + _SIZE_OF_A_RECORD, max(t, record.t or 0)
            if isinstance(record, Chunk):
                size += len(record.data)
                end = ends[record.stream] = record.offset + len(record.data)
                self.settle(record.stream, end - record.unsettled if record.unsettled else None)
            elif isinstance(record, Request | RequestChunk | Sent):
                size += len(body_of(record))
            elif isinstance(record, Close):
                self.settle(record.stream, None)
            elif isinstance(record, Note) and record.stream is not None and (place := place_in(record)):
                self.hide(record.stream, place)
        self._waiting.append(_Waiting(self._older.search(block) if self._older else block, size, ends, t))
        self._waiting_size += size

    def _as_shown(self, number: int, records: list[Record]) -> list[Record]:
        return self._hidden(number, self._older.masked_again(number, records) if self._older else records)

    def _hidden(self, number: int, records: list[Record]) -> list[Record]:
        shown: list[Record] = []
        for record in self._older.with_notes(number, records) if self._older else records:
            if isinstance(record, Chunk):
                if record.stream in self._patches:
                    stored, record = record, self._patches[record.stream].over(record)
                    self.has_hidden |= record is not stored
                shown.append(replace(record, unsettled=0) if record.unsettled else record)
            elif not isinstance(record, Note) or place_in(record) is None:
                shown.append(record)
            elif record.kind == "key-echoed":  # the finding stays, but there is nothing left to cover
                shown.append(replace(record, data={"offset": record.data.get("offset")}))
        return shown


class _OlderFile:
    """Does for the file of an older recorder what today's would have done as it wrote."""

    def __init__(self, reader: HidingReader) -> None:
        self.masker = Masker(keys_in_environment(), first_label=_FIRST_NEW_LABEL)
        self._reader = reader
        self._searches: dict[int, ReplySearch] = {}
        self._noted: set[int] | None = None  # the streams that the recorder wrote a note for
        self._changed: set[int] = set()  # the blocks in which something was masked
        self._notes: defaultdict[int, defaultdict[int, list[Note]]] = defaultdict(lambda: defaultdict(list))

    def search(self, block: Block) -> Block:
        """Find the secrets in a block's replies, and return it with all else masked."""
        records: list[Record] = []
        for record in join_large(block.records):
            masked = self.masker.masked(record)
            if not isinstance(record, Chunk) and masked != record:
                self._changed.add(block.number)
            index = len(records)
            records += _as_stored(masked)
            if isinstance(record, Request | Response | Chunk | Close):
                for sighting in self._sightings(record, masked):
                    self._reader.hide(record.stream, sighting.place)
                    note = sighting.note(record.t, record.stream, is_masked=True)
                    if note and record.stream not in self._streams_with_notes():
                        self._notes[block.number][index if isinstance(record, Close) else len(records)].append(note)
        return replace(block, records=records)

    def finish(self) -> None:
        """Search the ends of the streams that were never closed."""
        while self._searches:
            stream, search = self._searches.popitem()
            for sighting in search.finish():
                self._reader.hide(stream, sighting.place)

    def masked_again(self, number: int, records: list[Record]) -> list[Record]:
        if number not in self._changed:
            return records
        return [part for record in join_large(records) for part in _as_stored(self.masker.masked(record))]

    def with_notes(self, number: int, records: list[Record]) -> Iterator[Record]:
        notes: dict[int, list[Note]] = self._notes.get(number, {})
        for index, record in enumerate(records):
            yield from notes.get(index, ())
            yield record
        yield from notes.get(len(records), ())

    def _sightings(self, record: Request | Response | Chunk | Close, masked: Record) -> list[Sighting]:
        self._streams_with_notes()
        if record.stream not in self._searches:
            request = record if isinstance(record, Request) else Request(None, record.stream)
            self._searches[record.stream] = self.masker.search_for(request)
        search, found = self._searches[record.stream], []
        match record:
            case Request() if isinstance(masked, Request):
                search.take_request_body(masked.body)
            case Response():
                search.take_response(record)
            case Chunk():
                if record.offset != search.size:
                    found = search.finish(record.offset - search.size)
                found += search.feed(record)
                self._reader.settle(record.stream, search.settled)
            case Close():
                found = self._searches.pop(record.stream).finish()
                self._reader.settle(record.stream, None)
        return found

    def _streams_with_notes(self) -> set[int]:
        """The first call looks through the whole file, and learns the keys that its notes and masks point at."""
        if self._noted is None:
            with self._reader.exact() as reader:
                index = ExchangeIndex(reader, Exchange)
                records = index.read() if reader.may_mention(SIGN_OF_A_SECRET) else ()
                notes = [record for record in records if isinstance(record, Note) and record.kind == "key-echoed"]
                for note in notes:
                    for key in keys_noted(index.by_stream.get(-1 if note.stream is None else note.stream), note):
                        self.masker.learn(key)
                for key in secrets_sent_back(index.by_stream.values()):
                    self.masker.learn(key)
            self._noted = {note.stream for note in notes if note.stream is not None}
        return self._noted


def _as_stored(record: Record) -> Iterable[Record]:
    return split_large(record) if isinstance(record, Request | RequestChunk) else [record]


def keys_noted(exchange: Exchange | None, note: Note | Gap) -> list[str]:
    """The secret that a note points at in a stored body, as it is spelled there and with its escapes undone."""
    if exchange is None or not isinstance(note, Note) or note.kind not in ("key-echoed", "secret"):
        return []
    place = place_in(note)
    spans = place.spans if place else span_of_old_note(note)
    if not spans:
        return guess_echoed_keys(exchange.body(0, ECHO_SEARCH_BYTES)) if exchange.failed and note.data is None else []
    if exchange.undecoded or sum(size for _, size in spans) > 8 * LONGEST_SPELLING:
        return []
    if frame_size(exchange.body(0, PRELUDE_BYTES)):
        text = frames_as_text(exchange.body())
        data = b"".join(text[offset : offset + size] for offset, size in spans)
    else:
        data = b"".join(exchange.body(offset, offset + size) for offset, size in spans)
    spelled = data.decode("utf-8", "replace")
    return sorted({spelled, decoded(spelled, JSON_ESCAPE), decoded(spelled, PERCENT_ESCAPE)} - {""})
