"""Accept connections, on a thread and event loop of their own."""

import asyncio
import os
import socket
import threading
from collections.abc import Callable
from typing import Any

from ratatoskr.core.errors import RatatoskrError, crash_site
from ratatoskr.server.net import loopback
from ratatoskr.server.net.failures import explain
from ratatoskr.server.net.link import Link, Links

_BACKLOG = 1024


class Listener:
    """The port is open from the moment it is made until `close`. Clients are served from `start`."""

    def __init__(self, bind: str, port: int) -> None:
        try:
            family = socket.AF_INET6 if ":" in bind else socket.AF_INET
            self._socket = socket.create_server((bind, port), family=family, backlog=_BACKLOG)
        except OSError as error:
            reason = os.strerror(error.errno).lower() if error.errno and error.errno > 0 else error.strerror
            raise RatatoskrError(
                f"cannot listen on {bind}:{port}: {reason}; choose another port or address (port 0 picks a free one)"
            ) from None
        address, self.port = self._socket.getsockname()[:2]
        self.host = loopback.reachable(address)
        self.url = loopback.http_url(self.host, self.port)
        self._loop = asyncio.SelectorEventLoop()
        self._stopping = asyncio.Event()
        self._thread: threading.Thread | None = None

    def start(self, accept: Callable[[Links], Link], on_failure: Callable[[str], None]) -> None:
        """`accept` makes the link for each new client. `on_failure` is told of any exception that nothing caught."""
        self._loop.set_exception_handler(lambda loop, context: on_failure(_failure(context)))
        self._thread = threading.Thread(target=self._loop.run_until_complete, args=[self._serve(accept)], daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Cut every connection and wait for the thread to end."""
        if self._thread and not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self._stopping.set)
            self._thread.join()
        self._loop.close()
        self._socket.close()

    async def _serve(self, accept: Callable[[Links], Link]) -> None:
        links = Links()
        server = await self._loop.create_server(lambda: accept(links), sock=self._socket, backlog=_BACKLOG)
        await self._stopping.wait()
        self._loop.remove_reader(self._socket)
        # A connection that was being made or accepted just now turns up a few turns of the loop later.
        while links.open or len(asyncio.all_tasks()) > 1:
            for link in list(links.open):
                link.on_stop()
            for link in list(links.open):
                link.abort()
            for task in links.tasks:
                task.cancel()
            await asyncio.sleep(0)
        await asyncio.sleep(0)
        server.close()


def _failure(context: dict[str, Any]) -> str:
    """asyncio's own report would be printed over the dashboard, and may quote a request."""
    error = context.get("exception")
    if isinstance(error, OSError):
        return f"a connection failed: {explain(error)}"
    return f"a bug in ratatoskr ({crash_site(error) if error else context['message']}) ended a connection"
