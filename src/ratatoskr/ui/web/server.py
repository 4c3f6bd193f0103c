"""Serves the dashboard to a browser.

The dashboard runs in a child process, and each page shows its output in a terminal widget. Pages come and go while
it runs. Only the widget and the process protocol come from textual-serve, because its own HTTP server has no token
and checks no origin.
"""

import asyncio
import json
import re
import secrets
import signal
import sys
from asyncio.subprocess import PIPE, Process
from collections.abc import AsyncIterator, Awaitable, Callable, Collection
from contextlib import asynccontextmanager, suppress
from importlib.resources import files
from pathlib import Path

import textual_serve
from aiohttp import WSMsgType, web
from textual_serve.app_service import AppService
from textual_serve.download_manager import DownloadManager

from ratatoskr.core.errors import cannot
from ratatoskr.core.jsontext import JsonObject
from ratatoskr.core.safetext import safe
from ratatoskr.recording import store
from ratatoskr.server.net import loopback

_DRIVER = "ratatoskr.ui.dashboard.web_driver:ServedDriver"
# The page's terminal gives any newer emoji one cell. Rich must count as it does, or such an emoji shifts its row.
_UNICODE_OF_THE_PAGE = "12.1.0"
_PAINT, _META = b"D", b"M"
_PACKET_KINDS = (_PAINT, _META, b"P")
_KEPT_OF_STDERR = 16 * 1024
_SECONDS_TO_CLOSE = 15  # `live` packs its recording on the way out
_SECONDS_TO_PAINT = 5  # a page that takes longer is dropped, and comes back by itself
_LARGEST_SIDE = 1000  # cells
_TERMINAL_MODE = re.compile(rb"\x1b\[\?(\d+)[hl]")  # the mouse, bracketed paste and the like
_SECONDS_TO_RESIZE = 0.3
_CLEAR = b"\x1b[0m\x1b[2J"
_ONE_MOMENT = b"\x1b[HOne moment..."
_REDRAW = b"\x0c"  # Ctrl-L
_OURS = {"": ("page.html", "text/html"), "page.js": ("page.js", "text/javascript")}
_HEADERS = {
    # The terminal writes style elements as it goes.
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self' 'unsafe-inline'; "
    "font-src 'self'; img-src data:; connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}
_MOST_TABS = 16


def size_in_cells(width: object, height: object) -> tuple[int, int]:
    def cells(text: str, default: int) -> int:
        return min(max(int(text), 1), _LARGEST_SIDE) if text.isdecimal() and len(text) < 10 else default

    return cells(str(width), 80), cells(str(height), 24)


class DashboardProcess(AppService):
    def __init__(self, arguments: list[str], say: Callable[[str], None], recording: str | None = None) -> None:
        super().__init__(
            "",
            write_bytes=self._paint,
            write_str=self._ignore,
            close=self._ignore,
            download_manager=DownloadManager(),
        )
        self.has_painted = self.has_ended = False
        self.recording = recording  # from which its chat can be continued
        self._arguments = arguments
        self._say = say
        self._pages: dict[web.WebSocketResponse, tuple[int, int]] = {}  # each with its size
        self._modes: dict[bytes, bytes] = {}
        self._starting = asyncio.Lock()

    async def show_in(self, page: web.WebSocketResponse, size: tuple[int, int]) -> None:
        """Show the dashboard, and start it if need be, until it ends or the page goes."""
        self._pages[page] = size
        try:
            await self._greet(page)
            async for message in page:
                if message.type == WSMsgType.TEXT:
                    with suppress(ValueError, TypeError, LookupError, RecursionError):
                        await self._take(page, json.loads(message.data))
        finally:
            self._pages.pop(page, None)
            await self._fit()

    async def close(self) -> None:
        if self._process is None or self._task is None:
            return
        await self.send_meta({"type": "quit"})
        done, _ = await asyncio.wait([self._task], timeout=_SECONDS_TO_CLOSE)
        if not done:
            with suppress(ProcessLookupError):
                self._process.kill()
        await self._task

    async def run(self) -> None:
        """This replaces textual-serve's, which prints stderr here and cannot read a second app."""
        process = self._process
        assert process and process.stdout and process.stderr
        _, words = await asyncio.gather(self._read_packets(process.stdout), _tail(process.stderr))
        self.stdin.close()
        await self._end(await process.wait(), words)

    async def _read_packets(self, stdout: asyncio.StreamReader) -> None:
        """A packet is a letter, a size and a payload. Each app, such as the picker, prints a line before its first."""
        with suppress(asyncio.IncompleteReadError, ConnectionResetError):
            while True:
                kind = await stdout.readexactly(1)
                if kind not in _PACKET_KINDS:
                    await stdout.readline()
                    if self._pages:  # the new app knows only the size with which the process started
                        await self.set_terminal_size(*self._size_that_fits())
                    continue
                payload = await stdout.readexactly(int.from_bytes(await stdout.readexactly(4)))
                if kind == _PAINT:
                    self.has_painted = True
                    await self._paint(payload)
                elif kind == _META:
                    await self._take_meta(json.loads(payload))

    async def _take_meta(self, meta: JsonObject) -> None:
        if meta["type"] == "chat-ended":
            self.recording = meta["file"] or self.recording
        elif meta["type"] == "exit":  # the process may have more to do, and the last paint would look frozen
            await self._paint(_CLEAR + _ONE_MOMENT)

    async def _greet(self, page: web.WebSocketResponse) -> None:
        async with self._starting:
            if self._process:
                await self._send(page, b"".join(self._modes.values()))
                await self._fit()
                await self.send_bytes(_REDRAW)
            elif page in self._pages:
                try:
                    await self.start(*self._pages[page])
                except OSError as error:
                    await self._end(None, f"cannot start {sys.executable}: {error.strerror or error}")

    async def _fit(self) -> None:
        """All pages get the same paints, so the screen is as large as fits in each."""
        if not (self._pages and self._process):
            return
        await self.set_terminal_size(*self._size_that_fits())
        if len(set(self._pages.values())) > 1:  # what a larger page showed beyond the new size would stay there
            await asyncio.sleep(_SECONDS_TO_RESIZE)
            await self._paint(_CLEAR)
            await self.send_bytes(_REDRAW)

    def _size_that_fits(self) -> tuple[int, int]:
        widths, heights = zip(*self._pages.values(), strict=True)
        return min(widths), min(heights)

    async def _take(self, page: web.WebSocketResponse, message: list[object]) -> None:
        """A blur is not passed on: another page may be in use, and would lose the prompt box."""
        match message:
            case ["stdin", str(keys)]:
                await self.send_bytes(keys.encode("utf-8", "replace"))
            case ["resize", {"width": width, "height": height}]:
                self._pages[page] = size_in_cells(width, height)
                await self._fit()
            case ["focus"]:
                await self.focus()

    async def _open_app_process(self, width: int = 80, height: int = 24) -> Process:
        """Start the child with no shell, unlike textual-serve. -P keeps the current folder off the import path."""
        environment = self._build_environment(width, height) | {"LINES": str(height), "TEXTUAL_DRIVER": _DRIVER}
        environment["UNICODE_VERSION"] = _UNICODE_OF_THE_PAGE
        command = [sys.executable, "-P", "-m", "ratatoskr", *self._arguments]
        self._process = await asyncio.create_subprocess_exec(
            *command, stdin=PIPE, stdout=PIPE, stderr=PIPE, env=environment
        )
        self._stdin = self._process.stdin
        return self._process

    async def _end(self, code: int | None, words: str) -> None:
        self.has_ended = True
        for line in words.splitlines():
            self._say(line)
        pages, self._pages = self._pages, {}
        can_continue = self._arguments[0] == "live" and self.recording is not None
        await asyncio.gather(*(say_goodbye(page, safe(words), code, can_continue=can_continue) for page in pages))

    async def _paint(self, data: bytes) -> None:
        self._modes.update((mode[1], mode[0]) for mode in _TERMINAL_MODE.finditer(data))
        for page in list(self._pages):
            await self._send(page, data)

    async def _send(self, page: web.WebSocketResponse, data: bytes) -> None:
        """It never fails: the child must be read to its end, or it would block."""
        try:
            await asyncio.wait_for(page.send_bytes(data), _SECONDS_TO_PAINT)
        except (ConnectionError, TimeoutError):
            self._pages.pop(page, None)
            await _hang_up(page)

    async def _ignore(self, text: str = "") -> None:
        pass


async def say_goodbye(
    page: web.WebSocketResponse, words: str, code: int | None = None, *, can_continue: bool = False
) -> None:
    ending = {"code": code, "words": words, "canContinue": can_continue}
    with suppress(ConnectionError, TimeoutError):
        await asyncio.wait_for(page.send_json(["ended", ending]), _SECONDS_TO_PAINT)
    await _hang_up(page)


async def _hang_up(page: web.WebSocketResponse) -> None:
    with suppress(TimeoutError):
        await asyncio.wait_for(page.close(drain=False), 1)


async def _tail(stream: asyncio.StreamReader) -> str:
    kept = b""
    while data := await stream.read(_KEPT_OF_STDERR):
        kept = (kept + data)[-_KEPT_OF_STDERR:]
    return kept.decode("utf-8", "replace").strip()


class DashboardServer:
    """Serves a command to browser tabs. Every URL begins with a token, so the page's relative links need no cookie.

    Each tab has a replay of its own. A chat is shared by all tabs and outlives them; `output` is its `-o`.
    """

    def __init__(
        self, arguments: list[str], allowed: Collection[str], say: Callable[[str], None], output: Path | None = None
    ) -> None:
        self.token = secrets.token_urlsafe(24)
        self._arguments = arguments
        self._allowed = allowed
        self._say = say
        self._output = output
        self._chat: DashboardProcess | None = None
        self._has_had_a_chat = False  # one that could not start, as when its server was down, does not count
        self._tabs: dict[web.WebSocketResponse, DashboardProcess] = {}

    @asynccontextmanager
    async def listening(self, bind: str, port: int) -> AsyncIterator[str]:
        """Listen for the length of the block, and yield the URL to open."""
        app = web.Application(middlewares=[self._guard])
        app.router.add_get(f"/{self.token}/socket", self._socket)
        app.router.add_static(f"/{self.token}/static", Path(textual_serve.__path__[0]) / "static")
        app.router.add_get(f"/{self.token}/{{name:.*}}", self._page)
        app.router.add_get(f"/{self.token}", self._add_slash)
        app.on_response_prepare.append(_add_headers)
        runner = web.AppRunner(app, access_log=None)
        await runner.setup()
        try:
            with cannot(f"listen on {bind}:{port}"):
                await web.TCPSite(runner, bind, port).start()
            host = loopback.reachable(bind or loopback.HOST)
            yield f"{loopback.http_url(host, runner.addresses[0][1])}/{self.token}/"
        finally:
            await asyncio.gather(*(child.close() for child in {self._chat, *self._tabs.values()} if child))
            await runner.cleanup()

    @web.middleware
    async def _guard(
        self, request: web.Request, handler: Callable[[web.Request], Awaitable[web.StreamResponse]]
    ) -> web.StreamResponse:
        headers = request.headers
        reason = loopback.refusal(headers.get("Host", ""), headers.get("Origin", ""), self._allowed)
        given = request.path[1:].partition("/")[0].encode("utf-8", "replace")
        if reason is None and not secrets.compare_digest(given, self.token.encode()):
            reason = "The token is missing or wrong. Open the whole URL that `ratatoskr web` printed when it started."
        if reason:
            return web.Response(status=403, text=reason.encode("utf-8", "replace").decode())
        return await handler(request)

    async def _add_slash(self, request: web.Request) -> web.Response:
        raise web.HTTPFound(f"/{self.token}/")

    async def _page(self, request: web.Request) -> web.Response:
        if request.match_info["name"] not in _OURS:
            raise web.HTTPNotFound
        name, content_type = _OURS[request.match_info["name"]]
        return web.Response(text=files("ratatoskr.ui.web").joinpath(name).read_text("utf-8"), content_type=content_type)

    async def _socket(self, request: web.Request) -> web.WebSocketResponse:
        socket = web.WebSocketResponse(heartbeat=15)
        await socket.prepare(request)
        if len(self._tabs) >= _MOST_TABS:
            await say_goodbye(socket, f"{_MOST_TABS} tabs are open already; close one.")
            return socket
        is_replay = self._arguments[0] == "replay"
        continues = self._arguments[0] == "live" and "continue" in request.query
        dashboard = (
            DashboardProcess(self._arguments, self._say) if is_replay else self._running_chat(continues=continues)
        )
        self._tabs[socket] = dashboard
        try:
            await dashboard.show_in(socket, size_in_cells(request.query.get("width"), request.query.get("height")))
        finally:
            if is_replay:
                await dashboard.close()
            del self._tabs[socket]
        return socket

    def _running_chat(self, *, continues: bool) -> DashboardProcess:
        """Join the chat that is running. If it has ended, start another, which may continue it."""
        before = self._chat
        if before and not before.has_ended:
            return before
        self._has_had_a_chat |= bool(before and before.has_painted)
        arguments = list(self._arguments)
        if self._output and self._has_had_a_chat:  # `--force` was meant for what was there before the first chat
            arguments.append(f"--output={store.free_name(self._output)}")
        continued = before.recording if before and continues else None
        if continued:
            arguments.append(f"--continue={continued}")
        self._chat = DashboardProcess(arguments, self._say, continued)
        return self._chat


async def _add_headers(request: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(_HEADERS)


def serve(server: DashboardServer, bind: str, port: int, announce: Callable[[str], None]) -> None:
    """Serve until Ctrl-C or SIGTERM, then let the chat close its recording."""

    async def until_stopped() -> None:
        stopped = asyncio.Event()
        with suppress(NotImplementedError):  # Windows
            for number in (signal.SIGINT, signal.SIGTERM):
                asyncio.get_running_loop().add_signal_handler(number, stopped.set)
        async with server.listening(bind, port) as url:
            announce(url)
            await stopped.wait()

    asyncio.run(until_stopped())
