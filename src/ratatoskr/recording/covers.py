"""Write over a secret in a reply. No byte moves, so lengths, chunks and framing stay true, and JSON stays valid."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import TypeAlias

from msgspec import Struct, ValidationError, convert
from msgspec.structs import replace

from ratatoskr.core.limits import MAX_EVENT_BYTES
from ratatoskr.core.records import Amount, Chunk, Note
from ratatoskr.core.wire.eventstream import PRELUDE_BYTES, frame_size, frames_as_text, text_into_frames
from ratatoskr.recording.deltas import Span

Patch: TypeAlias = tuple[int, bytes]  # where in a body, and what to show there

_COVER = b"[masked]"
_PAGE_BYTES = 4096
_FRAMES_KEPT = 4096


def cover(spans: Sequence[Span], filler: bytes = b"") -> list[Patch]:
    """Spread `[masked]***`, or else `filler` over and over, across the spans of one secret."""
    total = sum(size for _, size in spans)
    text = _COVER.ljust(total, b"*") if total >= len(_COVER) and not filler else (filler or b"*") * total
    patches, at = [], 0
    for offset, size in spans:
        patches.append((offset, text[at : at + size]))
        at += size
    return patches


class Place(Struct, omit_defaults=True):
    """Where one secret is in a body. It is the `data` of a note, and holds nothing of the secret."""

    spans: list[tuple[Amount, Amount]]
    patches: list[tuple[Amount, bytes]] = []  # only where the usual cover would break the framing

    def as_patches(self) -> list[Patch]:
        return self.patches or cover(self.spans)


def place_in(note: Note) -> Place | None:
    """The place of the secret that a note tells of, if it tells of one."""
    if note.kind not in ("key-echoed", "secret") or note.stream is None:
        return None
    try:
        place = convert(note.data, Place)
    except ValidationError:
        return None
    return place if sum(size for _, size in place.spans) <= MAX_EVENT_BYTES else None


class Patches:
    """What to write over one body. Where two patches overlap, the later one wins."""

    def __init__(self) -> None:
        self._by_page: defaultdict[int, list[Patch]] = defaultdict(list)

    def add(self, patches: Iterable[Patch]) -> None:
        for offset, new in patches:
            for page in _pages(offset, len(new)):
                start = max(page * _PAGE_BYTES, offset)
                self._by_page[page].append((start, new[start - offset : (page + 1) * _PAGE_BYTES - offset]))

    def over(self, chunk: Chunk) -> Chunk:
        """The chunk as it is shown. It is the same object if that changes nothing."""
        first, last = chunk.offset, chunk.offset + len(chunk.data)
        patches = [patch for page in _pages(first, len(chunk.data)) for patch in self._by_page.get(page, ())]
        if not patches:
            return chunk
        data = bytearray(chunk.data)
        for offset, new in patches:
            low, high = max(offset, first), min(offset + len(new), last)
            if low < high:
                data[low - first : high - first] = new[low - offset : high - offset]
        return chunk if data == chunk.data else replace(chunk, data=bytes(data))


def _pages(offset: int, size: int) -> range:
    return range(offset // _PAGE_BYTES, (offset + size - 1) // _PAGE_BYTES + 1)


class RecentFrames:
    """The latest frames of an AWS event stream, whose content may be in base64 and is under a checksum."""

    def __init__(self) -> None:
        self._offsets: list[int] = []
        self._frames: list[bytes] = []

    def take(self, held: bytearray, offset: int, *, is_last: bool) -> bytes:
        """Return the whole frames at the start of `held` as text of the same length, with a line for each."""
        del self._offsets[:-_FRAMES_KEPT], self._frames[:-_FRAMES_KEPT]
        text = bytearray()
        while (left := len(held) - len(text)) >= (1 if is_last else PRELUDE_BYTES):
            size = frame_size(held, len(text)) or left
            if size > left and not is_last:
                break
            self._offsets.append(offset + len(text))
            self._frames.append(frame := bytes(held[len(text) : len(text) + size]))
            content = frames_as_text(frame)
            text += content[:-1] + b"\n" if content.endswith(b" ") else content
        return bytes(text)

    def translate(self, patches: Iterable[Patch]) -> Iterator[Patch]:
        """Turn patches of that text into patches of the frames."""
        for offset, new in patches:
            if (number := bisect_right(self._offsets, offset) - 1) < 0:
                continue
            start, before = self._offsets[number], self._frames[number]
            text = bytearray(frames_as_text(before))
            text[offset - start : offset - start + len(new)] = new
            after = self._frames[number] = text_into_frames(before, text)
            yield from ((start + at, changed) for at, changed in _differences(before, after))


def _differences(before: bytes, after: bytes) -> Iterator[Patch]:
    for is_same, run in groupby(range(len(before)), lambda at: before[at] == after[at]):
        if not is_same:
            places = list(run)
            yield places[0], after[places[0] : places[-1] + 1]
