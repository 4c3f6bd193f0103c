"""Run a recording proxy on a thread and loop of its own."""

import asyncio
import socket
import threading
from collections import deque
from collections.abc import Collection, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

from ratatoskr import units
from ratatoskr.crash import crash_site
from ratatoskr.errors import RatatoskrError
from ratatoskr.net import loopback
from ratatoskr.proxy.connection import Relay, Shared
from ratatoskr.proxy.exchange import Journal, Report, Tap
from ratatoskr.proxy.injection import Hold
from ratatoskr.proxy.link import Links
from ratatoskr.proxy.upstream import Upstream, explain
from ratatoskr.recording.records import Header, Note
from ratatoskr.recording.writer import Writer
from ratatoskr.wire.faults import Fault

_BACKLOG = 1024
_STOPPED = "the proxy was stopped"


class ProxyServer:
    """Listens from the moment it is made until `close`. It is also the dashboard's `Controls`.

    `report` is called on the proxy's thread, and must not block.
    """

    can_send = False
    busy = False

    def __init__(
        self,
        upstream: Upstream,
        output: Path | None,
        *,
        force: bool = False,
        bind: str = loopback.HOST,
        port: int = 0,
        allowed_hosts: Collection[str] = (),
        faults: Sequence[Fault] = (),
        command: Sequence[str] = (),
        report: Report = lambda news: None,
        tap: Tap | None = None,
    ) -> None:
        with ExitStack() as undo:
            listener = undo.enter_context(_listen(bind, port))
            address, port = listener.getsockname()[:2]
            address = loopback.reachable(address)
            if upstream.port == port and upstream.host in (address, "localhost"):
                raise RatatoskrError(f"UPSTREAM is the proxy's own address; choose a --port other than {port}")
            self._writer = Writer(
                output,
                Header(origin="proxy", command=list(command)),
                force=force,
                label=f"proxy-{upstream.host}",
                on_trouble=lambda trouble: report(Note(None, "trouble", trouble, "error")),
            )
            undo.pop_all()
        self.path = self._writer.path
        self.url = loopback.http_url(address, port)
        self.route = f"{self.url} forwards to {upstream.url}"
        self.holds: deque[Hold] = deque()
        self._journal = Journal(self._writer, report, tap)
        self._journal.append(Note(0, "upstream", upstream.url), Note(0, "listening", self.url))
        self._shared = Shared(upstream, self._journal, faults, self.holds, [*allowed_hosts, address], Links(), set())
        self._loop = asyncio.SelectorEventLoop()
        self._loop.set_exception_handler(self._on_loop_error)
        self._stopping = asyncio.Event()
        self._thread = threading.Thread(
            target=self._loop.run_until_complete, args=[self._serve(listener)], name="ratatoskr-proxy", daemon=True
        )
        self._thread.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Cut the streams still open, then end and pack the recording."""
        if not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self._stopping.set)
            self._thread.join()
            self._loop.close()
        self._writer.close()

    @property
    def trouble(self) -> str | None:
        return self._writer.trouble or self._journal.trouble

    @property
    def loss(self) -> str | None:
        """Why the recording is not whole, even if the trouble has passed."""
        lost = self._writer.lost_bytes
        return f"{units.size(lost)} could not be written to {self.path}" if lost else self.trouble

    def now(self) -> int:
        return self._writer.now()

    def send(self, text: str) -> None:
        """Only the proxy's clients make requests."""

    def cancel(self) -> None:
        """Only the proxy's clients cancel them."""

    def choose(self, choice: str) -> None:
        """Only the proxy's clients choose a model."""

    async def _serve(self, listener: socket.socket) -> None:
        shared = self._shared
        server = await self._loop.create_server(lambda: Relay(shared).client, sock=listener, backlog=_BACKLOG)
        await self._stopping.wait()
        self._loop.remove_reader(listener)
        # A connection that was being made or accepted just now turns up a few turns of the loop later.
        while shared.connections or shared.links.open or len(asyncio.all_tasks()) > 1:
            for connection in list(shared.connections):
                connection.stop(_STOPPED)
            for link in list(shared.links.open):
                link.abort()
            await asyncio.sleep(0)
        await asyncio.sleep(0)
        server.close()

    def _on_loop_error(self, loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        """asyncio would print it over the dashboard, with a message that may quote a request."""
        error = context.get("exception")
        if isinstance(error, OSError):
            text = f"a connection failed: {explain(error)}"
        else:
            text = f"a bug in the proxy ({crash_site(error) if error else context['message']}) ended a connection"
        self._journal.append(self._journal.note("task-failed", text, "error"))


def _listen(bind: str, port: int) -> socket.socket:
    try:
        return socket.create_server((bind, port), family=socket.AF_INET6 if ":" in bind else socket.AF_INET)
    except OSError as error:
        raise RatatoskrError(f"cannot listen on {bind}:{port}: {explain(error)}") from None
