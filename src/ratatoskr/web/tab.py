"""One browser tab's dashboard: a child process that textual-serve talks to."""

import asyncio
import json
import sys
from asyncio.subprocess import PIPE, Process
from collections.abc import Callable
from contextlib import suppress

from aiohttp import WSMsgType, web
from textual_serve.app_service import AppService
from textual_serve.download_manager import DownloadManager

from ratatoskr.safetext import safe

_KEPT_OF_STDERR = 16 * 1024
_SECONDS_TO_CLOSE = 15  # `live` packs its recording on the way out
_LARGEST_SIDE = 1000  # cells


class BrowserTab(AppService):
    def __init__(self, arguments: list[str], socket: web.WebSocketResponse, say: Callable[[str], None]) -> None:
        super().__init__(
            "",
            write_bytes=self._paint,
            write_str=self._ignore,  # requests to open a link or a download
            close=self._ignore,  # the socket stays open until the child's last words are in the page
            download_manager=DownloadManager(),
        )
        self._arguments = arguments
        self._socket = socket
        self._say = say

    async def serve(self, width: str, height: str) -> None:
        """Run the dashboard until it ends or the tab closes."""
        try:
            await self.start(_cells(width, 80), _cells(height, 24))
        except OSError as error:
            return await self._end(None, f"cannot start {sys.executable}: {error.strerror or error}")
        try:
            async for message in self._socket:
                if message.type == WSMsgType.TEXT:
                    with suppress(ValueError, TypeError, LookupError):
                        await self._take(json.loads(message.data))
        finally:
            await self.close()

    async def close(self) -> None:
        if self._process is None or self._task is None:
            return
        await self.send_meta({"type": "quit"})
        done, _ = await asyncio.wait([self._task], timeout=_SECONDS_TO_CLOSE)
        if not done:
            with suppress(ProcessLookupError):
                self._process.kill()
        await self._task

    async def _take(self, message: list[object]) -> None:
        match message:
            case ["stdin", str(keys)]:
                await self.send_bytes(keys.encode("utf-8", "replace"))
            case ["resize", {"width": width, "height": height}]:
                await self.set_terminal_size(_cells(width, 80), _cells(height, 24))
            case ["focus"]:
                await self.focus()
            case ["blur"]:
                await self.blur()

    async def _open_app_process(self, width: int = 80, height: int = 24) -> Process:
        """Start the child with no shell, unlike textual-serve. -P keeps the current folder off the import path."""
        environment = self._build_environment(width, height) | {"LINES": str(height)}
        command = [sys.executable, "-P", "-m", "ratatoskr", *self._arguments]
        self._process = await asyncio.create_subprocess_exec(
            *command, stdin=PIPE, stdout=PIPE, stderr=PIPE, env=environment
        )
        self._stdin = self._process.stdin
        return self._process

    async def run(self) -> None:
        process = self._process
        assert process and process.stderr
        # textual-serve would print stderr on our own terminal and leave the page blank, so it gets an empty one.
        stderr, process.stderr = process.stderr, asyncio.StreamReader()
        process.stderr.feed_eof()
        _, words = await asyncio.gather(super().run(), _tail(stderr))
        self.stdin.close()
        await self._end(await process.wait(), words)

    async def _end(self, code: int | None, words: str) -> None:
        for line in words.splitlines():
            self._say(line)
        with suppress(ConnectionError):
            await self._socket.send_json(["ended", {"code": code, "words": safe(words)}])
        await self._socket.close()

    async def _paint(self, data: bytes) -> None:
        with suppress(ConnectionError):  # the child must still be read to its end, or it would block
            await self._socket.send_bytes(data)

    async def _ignore(self, text: str = "") -> None:
        pass


async def _tail(stream: asyncio.StreamReader) -> str:
    kept = b""
    while data := await stream.read(_KEPT_OF_STDERR):
        kept = (kept + data)[-_KEPT_OF_STDERR:]
    return kept.decode("utf-8", "replace").strip()


def _cells(value: object, default: int) -> int:
    text = str(value)
    return min(max(int(text), 1), _LARGEST_SIDE) if text.isdecimal() and len(text) < 10 else default
