"""Notice a response body that repeats a credential from a request. It is stored unmasked, so a note says where."""

import os
from bisect import bisect_right
from io import FileIO

from msgspec.structs import replace

from ratatoskr.credentials.known import KnownValues
from ratatoskr.credentials.names import is_distinctive
from ratatoskr.recording.reader import Block, RecordingReader
from ratatoskr.recording.records import Chunk, Note, Record

_MOST_NOTES = 16


class EchoWatch:
    """Watches one stream's response body."""

    def __init__(self) -> None:
        self.is_refusal = False  # an error is the one place where a plain word is likely to be the key
        self._size = 0
        self._tail = b""  # a key may span chunks
        self._noted: set[bytes] = set()

    def skip(self, size: int) -> None:
        self._size, self._tail = self._size + size, b""

    def notes(self, chunk: Chunk, keys: KnownValues) -> list[Note]:
        """A `key-echoed` note for each key that `chunk` completes for the first time."""
        seen, base = self._tail + chunk.data, self._size - len(self._tail)
        self._size += len(chunk.data)
        if not keys.longest:
            return []
        self._tail, notes = seen[-keys.longest :], []
        for start, end, key in keys.find(seen):
            is_new = seen[start:end] not in self._noted and len(self._noted) < _MOST_NOTES
            if is_new and (self.is_refusal or is_distinctive(key)):
                self._noted.add(seen[start:end])
                text = "the response body holds a credential from a request, and bodies are stored unmasked"
                place = {"offset": base + start, "size": end - start}
                notes.append(Note(chunk.t, "key-echoed", text, "warning", chunk.stream, data=place))
        return notes


class HidingReader(RecordingReader):
    """Reads a recording again, with `[masked]****` over some spans of its response bodies. No byte moves."""

    def __init__(self, original: RecordingReader, spans: dict[int, list[tuple[int, int]]]) -> None:
        """`spans` are by stream, in order."""
        super().__init__(FileIO(os.dup(original._file.fileno())), original.name)
        self._spans = spans
        self._last: tuple[list[Record], list[Record]] = [], []  # a block as it is, and as it is shown

    def next_block(self) -> Block | None:
        block = super().next_block()
        return block and replace(block, records=list(map(self._hidden, block.records)))

    def block(self, number: int) -> list[Record]:
        records = super().block(number)
        if self._last[0] is not records:
            self._last = records, list(map(self._hidden, records))
        return self._last[1]

    def _hidden(self, record: Record) -> Record:
        if not isinstance(record, Chunk) or not (spans := self._spans.get(record.stream)):
            return record
        data, first, last = bytearray(record.data), record.offset, record.offset + len(record.data)
        for start, end in spans[max(bisect_right(spans, (first, 0)) - 1, 0) : bisect_right(spans, (last, 0))]:
            low, high = max(start, first), min(end, last)
            if low < high:
                data[low - first : high - first] = b"[masked]".ljust(end - start, b"*")[low - start : high - start]
        return replace(record, data=bytes(data))
