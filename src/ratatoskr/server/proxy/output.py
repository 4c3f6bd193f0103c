"""Relay a command's stdout and stderr, and record them on the way.

The command writes to a pipe, or to a pseudo-terminal where it would have had a terminal. A thread copies each read to
where the output would have gone, unchanged and at once. What is recorded is masked, and has a limit.
"""

import codecs
import os
import re
import selectors
import sys
import threading
from collections import deque

from ratatoskr.core.limits import MIB
from ratatoskr.core.records import Output
from ratatoskr.core.safetext import without_terminal_codes
from ratatoskr.server.proxy.journal import Journal
from ratatoskr.server.proxy.stdio import wait_until_ready, write_whole

KEPT_AT_EACH_END = MIB

_READ_BYTES = 64 * 1024
_LAST_WORDS_CHARACTERS = 64 * 1024
_LARGEST_PIPE_BYTES = MIB
_SMALL_READ_BYTES = 4096
_LONGEST_LINE = 64 * 1024
_LINE_END, _WORD_END = re.compile(rb"\n"), re.compile(rb'[\s",]')


class OutputRecorder:
    """Records one stream. Its start is stored as it comes. Past the limit, only its end is kept, until `finish`."""

    def __init__(self, journal: Journal, to: str) -> None:
        self.to = to
        self.last_words = ""  # the end of what was stored, not masked
        self._journal = journal
        self._room = KEPT_AT_EACH_END
        self._end: deque[tuple[int, bytes]] = deque()  # the latest reads, with their times
        self._end_size = 0
        self._skipped = 0
        self._is_finished = False
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._held = ""

    def add(self, data: bytes) -> None:
        if self._is_finished:
            return
        t = self._journal.writer.now()
        if self._room > 0:
            size = len(data) if len(data) < self._room else _next_break(data, self._room)
            self._room -= size
            self._store(t, data[:size])
            data = data[size:]
        if data:
            self._keep_as_the_end(t, data)

    def finish(self) -> None:
        self._is_finished = True
        if self._skipped:
            t, first = self._end[0]
            cut = _next_break(first, 0)
            self._end[0] = t, first[cut:]
            self._store(t, b"", is_last=True)
            self._journal.append(Output(t, to=self.to, skipped=self._skipped + cut))
        for t, data in self._end:
            self._store(t, data)
        self._store(self._journal.writer.now(), b"", is_last=True)

    def _keep_as_the_end(self, t: int, data: bytes) -> None:
        self._end_size += len(data)
        if self._end and len(self._end[-1][1]) < _SMALL_READ_BYTES:
            data = self._end.pop()[1] + data
        self._end.append((t, data))
        while self._end_size - len(self._end[0][1]) >= KEPT_AT_EACH_END:
            size = len(self._end.popleft()[1])
            self._end_size -= size
            self._skipped += size

    def _store(self, t: int, data: bytes, *, is_last: bool = False) -> None:
        """Store whole lines as plain text. A key could hide from masking across two records, or behind a colour."""
        text = self._held + self._decoder.decode(data, is_last)
        size = len(text) if is_last else _length_to_store(text)
        text, self._held = without_terminal_codes(text[:size]), text[size:]
        if text:
            self.last_words = (self.last_words + text)[-_LAST_WORDS_CHARACTERS:]
            self._journal.append(Output(t, text, self.to))


def _length_to_store(text: str) -> int:
    """Return the length of the whole lines. A line that is too long to hold is cut before its last word."""
    size = text.rfind("\n") + 1
    if len(text) - size > _LONGEST_LINE:
        return max(map(text.rfind, ' ,"\r')) + 1 or len(text)
    return size


def _next_break(data: bytes, start: int) -> int:
    """Return where to cut: after the next line, or else the next word. Half of a key would not be masked."""
    found = _LINE_END.search(data, start) or _WORD_END.search(data, start)
    return found.end() if found else len(data)


class OutputRelay:
    """Copies from `source` to `sink` on a thread of its own, until either is closed. It takes over both."""

    def __init__(self, source: int, sink: int, recorder: OutputRecorder) -> None:
        self.source, self.sink, self.recorder = source, sink, recorder
        self.has_lost_its_reader = False
        self._lock = threading.Lock()  # held from each read until its bytes are written
        self.is_open = True
        if sys.platform != "win32":
            os.set_blocking(source, False)
        self._thread = threading.Thread(target=self._copy_until_closed, daemon=True)
        self._thread.start()

    def wait(self, seconds: float | None = None) -> None:
        """Wait until no process can write to it any more."""
        self._thread.join(seconds)

    def catch_up(self) -> None:
        """Relay all that has been written so far, even if some process goes on writing."""
        with self._lock:
            copied = 0
            while sys.platform != "win32" and copied < _LARGEST_PIPE_BYTES and (size := self._copy_one_read()):
                copied += size

    def stop_recording(self) -> None:
        self.catch_up()
        with self._lock:
            self.recorder.finish()

    def _copy_until_closed(self) -> None:
        while self.is_open:
            if sys.platform == "win32":  # it cannot wait for a pipe except by reading it
                data = self._read()
                with self._lock:
                    self._pass_on(data)
            else:
                wait_until_ready(self.source, selectors.EVENT_READ)
                with self._lock:
                    self._copy_one_read()
        # If the reader has gone, this gives the command the SIGPIPE that it would have had.
        os.close(self.source)
        os.close(self.sink)

    def _copy_one_read(self) -> int:
        data = self._read() if self.is_open else b""
        self._pass_on(data)
        return len(data)

    def _read(self) -> bytes:
        try:
            if data := os.read(self.source, _READ_BYTES):
                return data
        except BlockingIOError:
            return b""
        except OSError:
            pass  # this is how a pseudo-terminal ends on Linux
        self.is_open = False
        return b""

    def _pass_on(self, data: bytes) -> None:
        if not data:
            return
        self.recorder.add(data)
        try:
            write_whole(self.sink, data)
        except OSError:
            self.has_lost_its_reader, self.is_open = True, False
