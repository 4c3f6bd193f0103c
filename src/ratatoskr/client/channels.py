"""What is recorded beside the turns: side channels and the server's log file. A failure in either is only a note.

A side channel is a route that is fetched once, after each turn or on a timer, or that streams.
"""

import asyncio
import os
import stat
from contextlib import aclosing, suppress
from io import FileIO
from pathlib import Path

import httpx

from ratatoskr.client.requester import CallFailed, Requester
from ratatoskr.client.resume import CannotResume, ResumingEvents, is_event_stream
from ratatoskr.client.transport import StreamHandle
from ratatoskr.core import units
from ratatoskr.core.jsontext import Json
from ratatoskr.core.records import Level, Log, Note
from ratatoskr.core.wire import statuses
from ratatoskr.dialects.profiles.schema import Channel
from ratatoskr.dialects.profiles.templates import Unfilled
from ratatoskr.recording.writer import Writer
from ratatoskr.timeline.timeline import LOG_CHANNEL

RETRY_SECONDS = (1.0, 3.0, 10.0)
_STREAM_ATTEMPTS = 8

_POLL_SECONDS = 0.02
_READ_BYTES = 16 * 1024  # a busy log is taken in small steps, between which the turn is read
_LONGEST_LINE = 64 * 1024
_REMEMBERED_BYTES = 64
_STEPS_AT_CLOSE = 64


class _NotEvents(Exception):
    """The route gave NDJSON or a document. It is in the recording all the same, and the next turn asks again."""


class SideChannel:
    def __init__(self, requester: Requester, role: str, route: Channel) -> None:
        self.idle = asyncio.Event()  # set while it has nothing to fetch
        self._requester = requester
        self._role = role
        self._route = route
        self._wanted = asyncio.Event()
        self._addressed = self._address()
        self._is_refused = self._is_fetched = False
        self._said = ""

    def refresh(self, *, after_turn: bool) -> bool:
        """Fetch again if it is due. Returns whether its URL has changed, as it does with another persona or session."""
        address, before = self._address(), self._addressed
        self._addressed = address
        if address != before:
            self._is_refused = self._is_fetched = False
        is_due = after_turn and (self._route.refresh == "turn" or not self._is_fetched) and not self._is_refused
        if address != before or is_due:
            self.idle.clear()
            self._wanted.set()
        return address != before

    async def run(self) -> None:
        failures = 0
        while True:
            self._wanted.clear()
            pause = self._route.refresh if isinstance(self._route.refresh, float) else None
            try:
                await (self._stream() if self._route.refresh == "stream" else self._fetch())
                failures = 0
            except Unfilled as error:
                self._say(f"waiting until there is a {{{error.name}}}")
            except CallFailed as error:
                self._say(str(error), "warning")
                status = error.status
                if status and status not in statuses.TEMPORARY:
                    # Before the first turn, a 404 may only mean that there is nothing there yet.
                    self._is_refused, pause = status != 404, None
                elif pause is None and failures < len(RETRY_SECONDS):
                    pause = RETRY_SECONDS[failures]
                failures += 1
            if not self._wanted.is_set():
                self.idle.set()
            with suppress(TimeoutError):
                async with asyncio.timeout(pause):
                    await self._wanted.wait()

    async def _fetch(self) -> None:
        await self._requester.call(self._role, self._route)
        self._is_fetched, self._said = True, ""

    async def _stream(self) -> None:
        last_status = 0  # none yet

        async def connect(last_event_id: str) -> httpx.Response:
            nonlocal last_status
            request = self._requester.resuming_request(self._route, last_event_id)
            try:
                response = await self._requester.send(request, StreamHandle(self._role))
            finally:
                self.idle.set()
            if (
                last_event_id and response.status_code in statuses.UNKNOWN_EVENT_ID
            ):  # a restarted server has forgotten it
                await response.aclose()
                return await connect("")
            last_status = response.status_code
            self._is_fetched = True
            if response.status_code == 200 and not is_event_stream(response):
                async with aclosing(response):
                    async for _ in response.aiter_raw():
                        pass
                raise _NotEvents
            return response

        def on_break(reason: str, delay: float) -> None:
            self._say(f"{reason}; reconnecting in {units.duration(delay * 1e6)}", "warning")

        feed = ResumingEvents(connect, attempts=_STREAM_ATTEMPTS, needs_id=False, on_break=on_break)
        try:
            async with aclosing(feed.read()) as events:
                async for _ in events:
                    self._said = ""
        except _NotEvents:
            self._is_fetched = False
        except CannotResume as error:
            self._say(f"{self._route.route}: {error}", "info" if last_status == 204 else "warning")
            self._is_fetched = 200 < last_status < 500  # else the next turn tries again
            self._wanted.clear()

    def _address(self) -> list[Json]:
        return [self._requester.values.get(name) for name in sorted(self._route.placeholders)]

    def _say(self, text: str, level: Level = "info") -> None:
        if text != self._said:
            self._requester.note("channel", text, level, channel=self._role)
        self._said = text


class ServerLog:
    """Records each line that is added to a file or a named pipe from now on, across rotation and truncation."""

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
            self._writer.append(Note(self._writer.now(), "channel", text, level, channel=LOG_CHANNEL))
        self._said = text
