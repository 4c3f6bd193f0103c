"""The HTTP side. textual-serve's own server has no token and checks no origin, so only its terminal is used."""

import asyncio
import logging
import secrets
import signal
from collections.abc import AsyncIterator, Awaitable, Callable, Collection
from contextlib import asynccontextmanager, suppress
from importlib.resources import files
from pathlib import Path

import textual_serve
from aiohttp import web

from ratatoskr.core.errors import cannot
from ratatoskr.recording import store
from ratatoskr.server.net import loopback
from ratatoskr.ui.web.process import DashboardProcess, say_goodbye, size_in_cells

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


class Dashboards:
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
            await asyncio.gather(*(each.close() for each in {self._chat, *self._tabs.values()} if each))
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
        dashboard = DashboardProcess(self._arguments, self._say) if is_replay else self._running_chat()
        self._tabs[socket] = dashboard
        try:
            await dashboard.show_in(socket, size_in_cells(request.query.get("width"), request.query.get("height")))
        finally:
            if is_replay:
                await dashboard.close()
            del self._tabs[socket]
        return socket

    def _running_chat(self) -> DashboardProcess:
        if self._chat is None:
            self._chat = DashboardProcess(self._arguments, self._say)
        elif self._chat.has_ended:  # `--force` was meant for what was there before the first chat
            beside = [f"--output={store.free_name(self._output)}"] if self._output else []
            self._chat = DashboardProcess([*self._arguments, *beside], self._say)
        return self._chat


async def _add_headers(request: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(_HEADERS)


def serve(dashboards: Dashboards, bind: str, port: int, announce: Callable[[str], None]) -> None:
    """Serve until Ctrl-C or SIGTERM, then let the chat close its recording."""

    async def until_stopped() -> None:
        stopped = asyncio.Event()
        with suppress(NotImplementedError):  # Windows
            for number in (signal.SIGINT, signal.SIGTERM):
                asyncio.get_running_loop().add_signal_handler(number, stopped.set)
        async with dashboards.listening(bind, port) as url:
            announce(url)
            await stopped.wait()

    logging.getLogger("textual-serve").addHandler(logging.NullHandler())  # the page reports its own failure
    asyncio.run(until_stopped())
