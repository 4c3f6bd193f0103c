"""Run a recording proxy on a thread and loop of its own."""

from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from pathlib import Path

from ratatoskr import units
from ratatoskr.errors import RatatoskrError
from ratatoskr.net import loopback
from ratatoskr.net.listener import Listener
from ratatoskr.net.playback import Holds
from ratatoskr.net.upstream import Upstream
from ratatoskr.proxy.exchange import Journal, Report, Tap
from ratatoskr.proxy.relay import Relay
from ratatoskr.proxy.reverse import reverse_route
from ratatoskr.recording.records import Header, Note
from ratatoskr.recording.writer import Writer
from ratatoskr.wire.faults import Fault


class ProxyServer(AbstractContextManager["ProxyServer"]):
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
            listener = self._listener = Listener(bind, port)
            undo.callback(listener.close)
            if upstream.port == listener.port and upstream.host in (listener.host, "localhost"):
                raise RatatoskrError(f"UPSTREAM is the proxy's own address; choose a --port other than {listener.port}")
            self._writer = Writer(
                output,
                Header(origin="proxy", command=list(command)),
                force=force,
                label=f"proxy-{upstream.host}",
                on_trouble=lambda trouble: report(Note(None, "trouble", trouble, "error")),
            )
            undo.pop_all()
        self.path = self._writer.path
        self.url = listener.url
        self.route = f"{self.url} forwards to {upstream.url}"
        self.holds = Holds()
        self._journal = Journal(self._writer, report, tap)
        self._journal.append(Note(0, "upstream", upstream.url), Note(0, "listening", self.url))
        route = partial(reverse_route, upstream, [*allowed_hosts, listener.host])
        note_failure = partial(self._journal.note, "task-failed", level="error")
        listener.start(lambda links: Relay(links, route, self._journal, faults, self.holds).client, note_failure)

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Cut the streams still open, then end and pack the recording."""
        self._listener.close()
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
