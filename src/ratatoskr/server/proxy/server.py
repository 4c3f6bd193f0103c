"""Run a recording proxy on a thread and loop of its own, and route the reverse proxy's requests."""

import re
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from functools import partial
from http import HTTPStatus
from pathlib import Path
from typing import TYPE_CHECKING, Self

from msgspec.structs import replace

from ratatoskr.core import units
from ratatoskr.core.errors import RatatoskrError
from ratatoskr.core.records import Note
from ratatoskr.core.wire.faults import Fault
from ratatoskr.core.wire.headers import header_value
from ratatoskr.core.wire.http1 import Head
from ratatoskr.dialects.hosts import authority_of
from ratatoskr.server.net import loopback
from ratatoskr.server.net.link import Link, Links
from ratatoskr.server.net.listener import Listener
from ratatoskr.server.net.playback import Holds
from ratatoskr.server.net.upstream import FOR_A_HOST, Upstream
from ratatoskr.server.proxy.exchange import Destination
from ratatoskr.server.proxy.journal import Reporter, Tap, open_journal
from ratatoskr.server.proxy.relay import RefusedRequest, Relay, Route

if TYPE_CHECKING:
    from ratatoskr.dialects.profiles.schema import Profile

_OPEN_FILES = 8192

_HOST_LINE = re.compile(rb"(?im)^(host:[ \t]*)[^\r\n]*")
_FOR_A_PROXY = ("proxy-authorization", "proxy-connection")
_LINE_FOR_A_PROXY = re.compile(rf"(?im)^(?:{'|'.join(_FOR_A_PROXY)}):[^\n]*\n".encode())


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
        *,
        force: bool,
        command: Sequence[str],
        label: str,
        report: Reporter,
        tap: Tap | None,
        profile: "Profile | None" = None,
    ) -> None:
        try:
            self.journal = open_journal(
                output, force=force, command=command, label=label, report=report, tap=tap, profile=profile
            )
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
        report: Reporter = lambda news: None,
        tap: Tap | None = None,
        profile: "Profile | None" = None,
    ) -> None:
        super().__init__(bind, port, faults)
        listener = self._listener
        if upstream.port == listener.port and upstream.host in (listener.host, "localhost"):
            listener.close()
            raise RatatoskrError(f"UPSTREAM is the proxy's own address; choose a --port other than {listener.port}")
        self._record(
            output,
            force=force,
            command=command,
            label=f"proxy-{upstream.host}",
            report=report,
            tap=tap,
            profile=profile,
        )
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


def reverse_route(
    upstream: Upstream, others: Collection[Upstream], allowed_hosts: Collection[str], head: Head
) -> Destination:
    """The request with the upstream's host and path prefix. Every other byte stays.

    A path that names one of the `others` goes to that one.
    """
    if not head.target.startswith("/") and (head.method, head.target) != ("OPTIONS", "*"):
        why = "this is a reverse proxy: make it the client's base URL, not its HTTP proxy"
        raise RefusedRequest(HTTPStatus.BAD_REQUEST, why)
    host, origin = header_value(head.headers, "host"), header_value(head.headers, "origin")
    if refusal := loopback.refusal(host, origin, allowed_hosts):
        raise RefusedRequest(HTTPStatus.FORBIDDEN, refusal)
    target = head.target if head.target == "*" else upstream.prefix + head.target
    meant = FOR_A_HOST.fullmatch(head.target)
    for other in others:
        if meant and meant[1] == authority_of(other.url):
            upstream, target = other, meant[2] or "/"
    return Destination(upstream, retargeted(head, target, upstream.authority), proxy_host=host)


def retargeted(head: Head, target: str, host: str | None, *, for_a_server: bool = False) -> Head:
    """The head with this target and, if one is given, this host. `for_a_server` drops what was meant for a proxy."""
    lines, headers = head.raw.partition(b"\n")[2], head.headers
    if for_a_server:
        lines = _LINE_FOR_A_PROXY.sub(b"", lines)
        headers = [header for header in headers if header[0].lower() not in _FOR_A_PROXY]
    if host and any(name.lower() == "host" for name, _ in headers):
        headers = [(name, host if name.lower() == "host" else value) for name, value in headers]
        lines = _HOST_LINE.sub(lambda line: line[1] + host.encode(), lines)
    elif host:
        headers, lines = [("Host", host), *headers], f"Host: {host}\r\n".encode() + lines
    raw = f"{head.method} {target} {head.version}\r\n".encode("latin-1") + lines
    return replace(head, raw=raw, target=target, headers=headers)
