"""Notice a response body that repeats a credential from a request. It is stored unmasked, so a note says where."""

import os
from bisect import bisect_right
from io import FileIO
from typing import TypeAlias

from msgspec.structs import replace

from ratatoskr.core.credentials.known import KnownValues
from ratatoskr.core.credentials.names import is_distinctive
from ratatoskr.core.limits import MAX_EVENT_BYTES
from ratatoskr.core.records import Chunk, Note, Record, Response, header_value
from ratatoskr.core.wire.eventstream import EVENT_STREAM_TYPE, PRELUDE_BYTES, frame_size, frames_as_text
from ratatoskr.recording.reader import Block, RecordingReader

_MOST_NOTES = 16

Patch: TypeAlias = tuple[int, bytes]  # where in a body, and what to show there


class EchoWatch:
    """Watches one stream's response body."""

    def __init__(self, response: Response | None = None) -> None:
        # An error is the one place where a plain word is likely to be the key.
        self._is_refusal = response is not None and response.status >= 400
        self._is_framed = response is not None and EVENT_STREAM_TYPE in header_value(response.headers, "content-type")
        self._size = 0
        self._tail = bytearray()  # a key may span chunks
        self._noted: set[bytes] = set()

    def skip(self, size: int) -> None:
        self._size, self._tail = self._size + size, bytearray()

    def notes(self, chunk: Chunk, keys: KnownValues) -> list[Note]:
        """Return a `key-echoed` note for each key that `chunk` completes for the first time."""
        base, self._size = self._size - len(self._tail), self._size + len(chunk.data)
        if not (keys.longest or self._is_framed):
            return []
        self._tail += chunk.data
        seen, notes = self._take(keys.longest), []
        for start, end, key in keys.find(seen):
            is_new = seen[start:end] not in self._noted and len(self._noted) < _MOST_NOTES
            if is_new and (self._is_refusal or is_distinctive(key)):
                self._noted.add(seen[start:end])
                text = "the response body holds a credential from a request, and bodies are stored unmasked"
                place = {"offset": base + start, "size": end - start}
                notes.append(Note(chunk.t, "key-echoed", text, "warning", chunk.stream, data=place))
        return notes

    def _take(self, overlap: int) -> bytes:
        """Take the bytes that can be searched now. A binary frame may hold base64, so it waits until it is whole."""
        held, end = self._tail, 0
        while self._is_framed and end + PRELUDE_BYTES <= len(held):
            size = frame_size(held, end) or 0
            self._is_framed = 0 < size <= MAX_EVENT_BYTES
            if end + size > len(held):
                break
            end += size
        seen = frames_as_text(bytes(held[:end])) + (b"" if self._is_framed else held[end:])
        del held[: end if self._is_framed else max(len(held) - overlap, 0)]
        return seen


class HidingReader(RecordingReader):
    """Reads a recording again, with some bytes of its response bodies written over. No byte moves."""

    def __init__(self, original: RecordingReader, patches: dict[int, list[Patch]]) -> None:
        """`patches` are by stream, in order."""
        super().__init__(FileIO(os.dup(original._file.fileno())), original.name)
        self._patches = patches
        self._last: tuple[list[Record], list[Record]] = [], []  # a block as it is, and as it is shown

    def reopened(self) -> "HidingReader":
        return HidingReader(self, self._patches)

    def next_block(self) -> Block | None:
        block = super().next_block()
        return block and replace(block, records=list(map(self._hidden, block.records)))

    def block(self, number: int) -> list[Record]:
        records = super().block(number)
        if self._last[0] is not records:
            self._last = records, list(map(self._hidden, records))
        return self._last[1]

    def _hidden(self, record: Record) -> Record:
        if not isinstance(record, Chunk) or not (patches := self._patches.get(record.stream)):
            return record
        data, first, last = bytearray(record.data), record.offset, record.offset + len(record.data)
        for start, new in patches[max(bisect_right(patches, (first, b"")) - 1, 0) : bisect_right(patches, (last, b""))]:
            low, high = max(start, first), min(start + len(new), last)
            if low < high:
                data[low - first : high - first] = new[low - start : high - start]
        return replace(record, data=bytes(data))
