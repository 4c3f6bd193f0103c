"""Follow a server's log file across rotation and truncation, on the recording's clock."""

import asyncio
import os
import stat
from io import FileIO
from pathlib import Path

from ratatoskr.core.records import Level, Log, Note
from ratatoskr.recording.writer import Writer

CHANNEL = "log"
_POLL_SECONDS = 0.02
_READ_BYTES = 16 * 1024  # a busy log is taken in small steps, between which the turn is read
_LONGEST_LINE = 64 * 1024
_REMEMBERED_BYTES = 64
_STEPS_AT_CLOSE = 64


class ServerLog:
    """Records each line that is added to a file or a named pipe from now on."""

    def __init__(self, writer: Writer, path: Path) -> None:
        self._writer = writer
        self._path = path
        self._file: FileIO | None = None
        self._is_regular = True
        self._partial = b""
        self._last_read = b""
        self._said = ""
        self._open(at_end=True)

    async def run(self) -> None:
        while True:
            await asyncio.sleep(0 if self.poll() else _POLL_SECONDS)

    def close(self) -> None:
        for _ in range(_STEPS_AT_CLOSE):
            if not self.poll():
                break
        self._let_go()

    def poll(self) -> bool:
        """Store what is new. Returns whether there may be more at once."""
        if self._file is None:
            return self._open(at_end=False)
        try:
            if self._is_regular and self._was_truncated(self._file):
                self._flush()
                self._file.seek(0)
                self._last_read = b""
                self._say(f"{self._path} was truncated")
            if data := self._file.read(_READ_BYTES):
                self._take(data)
                return True
            if not self._is_regular or not self._was_replaced(self._file):
                return False
        except OSError as error:
            self._say(f"cannot read {self._path}: {error.strerror}", "warning")
            return False
        self._let_go()
        self._say(f"{self._path} was rotated")
        return True

    def _open(self, *, at_end: bool) -> bool:
        try:
            file = FileIO(self._path, opener=lambda name, flags: os.open(name, flags | getattr(os, "O_NONBLOCK", 0)))
        except OSError as error:
            self._say(f"cannot read {self._path}: {error.strerror}; waiting for it", "warning")
            return False
        self._file, self._is_regular = file, stat.S_ISREG(os.fstat(file.fileno()).st_mode)
        self._last_read = b""
        if at_end and self._is_regular:
            file.seek(max(file.seek(0, os.SEEK_END) - _REMEMBERED_BYTES, 0))
            self._last_read = file.read(_REMEMBERED_BYTES)
        self._say(f"following {self._path}")
        return True

    def _was_truncated(self, file: FileIO) -> bool:
        """Whether the bytes last read have gone. The size cannot tell, as the file may have grown back."""
        at = file.tell()
        file.seek(at - len(self._last_read))
        is_same = file.read(len(self._last_read)) == self._last_read
        file.seek(at)
        return not is_same

    def _was_replaced(self, file: FileIO) -> bool:
        """Whether the path names another file that is not empty. Until then the server may write to the old one."""
        try:
            named = self._path.stat()
        except FileNotFoundError:
            return False
        return named.st_size > 0 and not os.path.samestat(named, os.fstat(file.fileno()))

    def _take(self, data: bytes) -> None:
        self._last_read = (self._last_read + data)[-_REMEMBERED_BYTES:]
        # A writer that does not append leaves a hole of NULs where a truncated file's old lines were.
        *lines, self._partial = (self._partial + data).lstrip(b"\0").split(b"\n")
        self._store(lines)
        if len(self._partial) > _LONGEST_LINE:
            self._flush()

    def _flush(self) -> None:
        self._store([self._partial] if self._partial else [])
        self._partial = b""

    def _let_go(self) -> None:
        self._flush()
        if self._file:
            self._file.close()
        self._file = None

    def _store(self, lines: list[bytes]) -> None:
        now = self._writer.now()
        self._writer.append(*(Log(now, line.removesuffix(b"\r").decode("utf-8", "replace")) for line in lines))
        if lines:
            self._said = ""

    def _say(self, text: str, level: Level = "info") -> None:
        if text != self._said:
            self._writer.append(Note(self._writer.now(), "channel", text, level, channel=CHANNEL))
        self._said = text
