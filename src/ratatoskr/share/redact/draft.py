"""The response bodies of the copy, kept in a temporary file while they are written over."""

import os
import re
from bisect import bisect_right
from io import FileIO
from typing import NamedTuple

from ratatoskr.core.limits import MIB
from ratatoskr.core.wire.eventstream import frames_as_text, text_into_frames
from ratatoskr.share.redact.views import Utf8Text
from ratatoskr.timeline.stream import Stream

_NOT_A_DATA_FIELD = re.compile(rb"(?<![^\r\n])data:|[^\r\n]+")


class FileSpan(NamedTuple):
    """Some bytes of the temporary file."""

    start: int
    size: int


class Draft:
    """The copy's response bodies. It starts as the originals, one after another, without any bytes that were lost."""

    def __init__(self, file: FileIO) -> None:
        self._file = file
        self._size = 0
        # For each stream, where each run of bytes between losses begins: in its body, and in the file.
        self._runs: dict[int, tuple[list[int], list[int]]] = {}
        self._unread: dict[int, range] = {}

    def add(self, stream: Stream) -> None:
        if stream.number in self._runs:
            return
        offsets, places = self._runs[stream.number] = [0], [self._size]
        for chunk in stream.chunks():
            if chunk.offset - offsets[-1] != self._size - places[-1]:
                offsets.append(chunk.offset)
                places.append(self._size)
            self.append(chunk.data)
        self._unread[stream.number] = range(places[0], self._size)

    def append(self, data: bytes) -> FileSpan:
        place, self._size = FileSpan(self._size, len(data)), self._size + len(data)
        self.write(place.start, data)
        return place

    def place_of(self, stream: int, offset: int) -> int:
        offsets, places = self._runs[stream]
        run = bisect_right(offsets, offset) - 1
        return places[run] + offset - offsets[run]

    def read(self, place: FileSpan) -> bytes:
        return os.pread(self._file.fileno(), place.size, place.start)

    def write(self, at: int, data: bytes | bytearray) -> None:
        while data:
            written = os.pwrite(self._file.fileno(), data, at)
            at, data = at + written, data[written:]

    def blank(self, stream: Stream, start: int, end: int) -> None:
        """Write x over an event that is too large to search. It stays an event, and as large."""
        self.add(stream)
        first = self.place_of(stream.number, start)
        for at in range(first, first + end - start, MIB):
            data = self.read(FileSpan(at, min(MIB, first + end - start - at)))
            self.write(
                at, _NOT_A_DATA_FIELD.sub(lambda run: run[0] if run[0] == b"data:" else b"x" * len(run[0]), data)
            )

    def next_bytes(self, stream: int, size: int) -> bytes:
        """The next bytes of a body. Any that came after its close were never searched, so they become zeros."""
        unread = self._unread.get(stream, range(0))
        self._unread[stream] = unread[size:]
        return self.read(FileSpan(unread.start, min(size, len(unread)))).ljust(size, b"\0")


class BodySlice:
    """Part of one stream's body: the original to read, and the draft's bytes to write over."""

    def __init__(self, draft: Draft, stream: Stream, start: int, end: int) -> None:
        self.stream = stream
        draft.add(stream)
        self.original = self._frames = stream.body(start, end)
        self._draft = draft
        self._start = start
        self._place = FileSpan(draft.place_of(stream.number, start), len(self.original))
        self._copy = bytearray(draft.read(self._place))
        if stream.framing == "event-stream":  # its content may be in base64, and is under a checksum
            self.original, self._copy = frames_as_text(self._frames), bytearray(frames_as_text(bytes(self._copy)))

    def indexes(self, starts: list[int], ends: list[int]) -> tuple[list[int], list[int]]:
        """Where these spans of the body are in `original`."""
        if not self.stream.lost_bytes:
            return [start - self._start for start in starts], [end - self._start for end in ends]
        moved = [self._draft.place_of(self.stream.number, start) - self._place.start for start in starts]
        return moved, [at + end - start for at, start, end in zip(moved, starts, ends, strict=True)]

    def text(self, start: int, end: int) -> Utf8Text:
        return Utf8Text(self.original, self._copy, start, end)

    def save(self) -> None:
        if self._copy != self.original:
            is_framed = self.stream.framing == "event-stream"
            self._draft.write(
                self._place.start, text_into_frames(self._frames, self._copy) if is_framed else self._copy
            )
