"""Every importer reads bytes a block at a time, within a budget, and leaves notes for the user."""

from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import zstandard

from ratatoskr.core.limits import MAX_CONTAINER_BYTES, MIB
from ratatoskr.core.records import Level, Note, NoteKind

SNIFFED_BYTES = 64 * 1024
TOO_LARGE = f"more than the limit of {MAX_CONTAINER_BYTES // (1024 * MIB)} GiB"


class Unreadable(Exception):
    """Why a file cannot be imported, worded to follow its name."""


class Conversion:
    """The state of one import: when its file began, the notes for its reader, and how much it has decompressed."""

    def __init__(self, folder: Path | None = None) -> None:
        self.folder = folder  # the file's own, if it has one
        self.started: str | None = None
        self.log = ""  # what the file is, if it is a conversation that was written down
        self._notes: list[Note] = []
        self._inflated = 0

    def remark(self, text: str, stream: int | None = None, level: Level = "info", kind: NoteKind = "import") -> None:
        self._notes.append(Note(None, kind, text, level, stream))

    def warn(self, text: str, stream: int | None = None) -> None:
        """Note that saving lost something, or that the file can be read in two ways."""
        self.remark(text, stream, "warning")

    def take_notes(self) -> list[Note]:
        notes, self._notes = self._notes, []
        return notes

    def attachment(self, name: str) -> bytes | None:
        """Return a plain file in the imported file's own folder.

        The file may be a stranger's, so it can name no other.
        """
        if self.folder is None or name != Path(name).name or name.startswith("."):
            return None
        with suppress(OSError, ValueError):
            if (path := self.folder / name).is_file() and not path.is_symlink():
                self.count_inflated(path.stat().st_size)
                return path.read_bytes()
        return None

    def neighbours(self, pattern: str, holding: bytes) -> Iterator[tuple[str, bytes]]:
        """Yield the name and bytes of each plain file that fits the pattern and has `holding` near its start.

        The pattern may come from a stranger's file, so it can reach only unhidden files under that file's folder.
        """
        if self.folder is None or any(not step or step.startswith(".") for step in pattern.split("/")):
            return
        paths: list[Path] = []
        with suppress(OSError, ValueError):
            folder = self.folder.resolve()
            paths = sorted(path for path in folder.glob(pattern) if path.is_file() and path.resolve() == path)
        for path in paths:
            with suppress(OSError), path.open("rb") as file:
                if holding in (start := file.read(SNIFFED_BYTES)):
                    self.count_inflated(path.stat().st_size)
                    yield path.name, start + file.read()

    def count_inflated(self, size: int) -> None:
        self._inflated += size
        if self._inflated > MAX_CONTAINER_BYTES:
            raise Unreadable(f"decompresses to {TOO_LARGE}; if it really is one huge body, decompress it first")


class Blocks(Iterator[bytes]):
    """An iterator of bytes that can be looked into and pushed back."""

    def __init__(self, blocks: Iterable[bytes]) -> None:
        self._source = filter(None, blocks)
        self._ahead: deque[bytes] = deque()

    def __next__(self) -> bytes:
        return self._ahead.popleft() if self._ahead else next(self._source)

    def peek(self, size: int = SNIFFED_BYTES) -> bytes:
        found, seen = [], 0
        while seen < size and (block := next(self, b"")):
            found.append(block)
            seen += len(block)
        self._ahead.extendleft(reversed(found))
        return b"".join([block[:size] for block in found])[:size]

    def read(self, size: int) -> bytes:
        found = bytearray()
        while len(found) < size and (block := next(self, b"")):
            wanted = size - len(found)
            found += block[:wanted]
            # In pieces, or each small read would copy all the rest of a large block.
            for at in reversed(range(wanted, len(block), SNIFFED_BYTES)):
                self.unread(block[at : at + SNIFFED_BYTES])
        return bytes(found)

    def unread(self, data: bytes) -> None:
        if data:
            self._ahead.appendleft(data)


def read_whole(blocks: Iterator[bytes]) -> bytes:
    """Return all of a HAR or cassette. It is held compressed until its size is known, so a bomb costs little memory."""
    compress, held, size = zstandard.ZstdCompressor(-1).compress, [], 0
    for block in blocks:
        size += len(block)
        if size > MAX_CONTAINER_BYTES:
            raise Unreadable(f"holds {TOO_LARGE} for a HAR, cassette or log")
        held.append(bytes(memoryview(compress(block))))  # the library's result keeps its worst-case allocation
    return b"".join(map(zstandard.ZstdDecompressor().decompress, held))
