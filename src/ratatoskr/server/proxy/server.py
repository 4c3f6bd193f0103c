"""Run a recording proxy on a thread and loop of its own."""

from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Self

from ratatoskr.core import units
from ratatoskr.core.errors import RatatoskrError
from ratatoskr.core.records import Note
from ratatoskr.core.wire.faults import Fault
from ratatoskr.server.net import loopback
from ratatoskr.server.net.link import Link, Links
from ratatoskr.server.net.listener import Listener
from ratatoskr.server.net.playback import Holds
from ratatoskr.server.net.upstream import Upstream
from ratatoskr.server.proxy.journal import Report, Tap, open_journal
from ratatoskr.server.proxy.relay import Relay, Route
from ratatoskr.server.proxy.reverse import reverse_route

if TYPE_CHECKING:
    from ratatoskr.dialects.profiles.schema import Profile

_OPEN_FILES = 8192


class RecordingServer:
    """A port and a recording. A subclass calls `_record` and then `_serve`."""

    def __init__(self, bind: str, port: int, faults: Sequence[Fault]) -> None:
        self._listener = Listener(bind, port)
        self._faults = faults
        self.url = self._listener.url
        self.holds = Holds()

    def _record(
        self,
        output: Path | None,
        force: bool,
        command: Sequence[str],
        label: str,
        report: Report,
        tap: Tap | None,
        profile: "Profile | None" = None,
    ) -> None:
        try:
            self.journal = open_journal(output, force, command, label, report, tap, profile)
        except BaseException:
            self._listener.close()
            raise
        self._writer, self.path = self.journal.writer, self.journal.writer.path

    def _serve(self, accept: Callable[[Links], Link]) -> None:
        self._listener.start(accept, partial(self.journal.note, "task-failed", level="error"))

    def _relay(self, links: Links, route: Route) -> Relay:
        return Relay(links, route, self.journal, self._faults, self.holds)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Cut the streams still open, then end and pack the recording."""
        self._listener.close()
        self._writer.close()

    @property
    def trouble(self) -> str | None:
        return self._writer.trouble or self.journal.trouble

    @property
    def loss(self) -> str | None:
        """Why the recording is not whole, even if the trouble has passed."""
        lost = self._writer.lost_bytes
        return f"{units.size(lost)} could not be written to {self.path}" if lost else self.trouble


class ProxyServer(RecordingServer):
    """A reverse proxy, which listens from the moment it is made until `close`. It is also the dashboard's `Controls`.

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
        others: Collection[Upstream] = (),
        allowed_hosts: Collection[str] = (),
        faults: Sequence[Fault] = (),
        command: Sequence[str] = (),
        report: Report = lambda news: None,
        tap: Tap | None = None,
        profile: "Profile | None" = None,
    ) -> None:
        super().__init__(bind, port, faults)
        listener = self._listener
        if upstream.port == listener.port and upstream.host in (listener.host, "localhost"):
            listener.close()
            raise RatatoskrError(f"UPSTREAM is the proxy's own address; choose a --port other than {listener.port}")
        self._record(output, force, command, f"proxy-{upstream.host}", report, tap, profile)
        self.route = f"{self.url} forwards to {upstream.url}"
        self.journal.append(Note(0, "upstream", upstream.url), Note(0, "listening", self.url))
        route = partial(reverse_route, upstream, others, [*allowed_hosts, listener.host])
        self._serve(lambda links: self._relay(links, route).client)

    def now(self) -> int:
        return self._writer.now()

    def send(self, text: str) -> None:
        """Only the proxy's clients make requests."""

    def cancel(self) -> None:
        """Only the proxy's clients cancel them."""

    def choose(self, choice: str) -> None:
        """Only the proxy's clients choose a model."""

    def act(self, action: str) -> None:
        """The sessions and connections are its clients' too."""


def allow_many_sockets() -> None:
    """A stream takes two, and macOS starts a process with 256."""
    with suppress(ImportError, ValueError, OSError):
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 <= soft < _OPEN_FILES:
            resource.setrlimit(resource.RLIMIT_NOFILE, (_OPEN_FILES if hard < 0 else min(hard, _OPEN_FILES), hard))
