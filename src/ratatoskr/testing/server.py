"""What the fixture gives a test."""

import time
from collections.abc import Sequence
from typing import Any

import msgspec

from ratatoskr.api import ReceivedRequest, Stub, TurnView, open_recording
from ratatoskr.core.records import Record, Request, RequestChunk
from ratatoskr.server.net.upstream import FOR_A_HOST, Upstream, url_behind
from ratatoskr.server.proxy.server import ProxyServer

_SETTLE_SECONDS = 0.5
_SETTLE_POLL_SECONDS = 0.01


class Requests:
    """Collects whole requests, unmasked, from a proxy's records."""

    def __init__(self, upstreams: Sequence[Upstream]) -> None:
        self.whole: list[ReceivedRequest] = []
        self._upstreams = upstreams
        self._parts: dict[int, tuple[Request, bytearray]] = {}

    def take(self, records: Sequence[Record]) -> None:
        for record in records:
            if isinstance(record, Request):
                self._parts[record.stream] = record, bytearray(record.body)
            elif isinstance(record, RequestChunk):
                self._parts[record.stream][1].extend(record.data)
            if isinstance(record, Request | RequestChunk) and not record.more:
                request, body = self._parts.pop(record.stream)
                path, _, query = self._target(request.url).partition("?")
                self.whole.append(ReceivedRequest(request.method, path, query, request.headers, bytes(body)))

    def _target(self, url: str) -> str:
        """The same whether it was recorded or replayed: without the host, or a lone upstream's path."""
        target = url.removeprefix(self._upstreams[0].url) if not self._upstreams[1:] else "/" + url.split("/", 3)[3]
        return meant[2] if (meant := FOR_A_HOST.fullmatch(target)) else target


# Users keep snapshots of these, so a key that is added to a turn must not appear in them.
_SNAPSHOT_KEYS = (
    *("dialect", "status", "prompt", "text", "thinking", "events", "finish_reason", "usage", "error", "tool_calls"),
    *("vendor_tool_calls", "refusal", "other_choices", "citations", "phases", "model", "repeated_events"),
)


class Server:
    """The server that a test's client talks to. It behaves the same whether it replays or records."""

    def __init__(self, _proxy: ProxyServer, _stub: Stub | None, _requests: Requests) -> None:
        self._proxy = _proxy
        self._requests = _requests
        self._holds = _stub or _proxy.holds

    @property
    def url(self) -> str:
        """The base URL for the client, in place of the marker's `upstream`."""
        return self._proxy.url

    def url_for(self, upstream: str) -> str:
        """The base URL in place of one of several upstreams."""
        return url_behind(self.url, upstream)

    @property
    def requests(self) -> list[ReceivedRequest]:
        return list(self._requests.whole)

    def hold(self, event: int | None = None) -> None:
        """Pause the next reply just after this event of it, or before its first byte, until `release`."""
        self._holds.hold(event)

    def wait_for_hold(self, timeout: float = 5.0) -> None:
        """Wait until a reply has paused. Raises `TimeoutError` if none does."""
        self._holds.wait_for_hold(timeout)

    def release(self) -> None:
        self._holds.release()

    def conversation(self) -> list[dict[str, Any]]:
        """The turns so far as plain data with no times in it, for `assert ... == snapshot`."""
        deadline = time.monotonic() + _SETTLE_SECONDS  # a client's hang-up takes a moment to arrive
        while True:
            with open_recording(self._proxy.path) as recording:
                turns = recording.turns()
            if all(turn.status != "streaming" for turn in turns) or time.monotonic() > deadline:
                return [_timeless(turn) for turn in turns]
            time.sleep(_SETTLE_POLL_SECONDS)


def _timeless(turn: TurnView) -> dict[str, Any]:
    """What is empty is left out, and so are the vendor's raw usage and error, which hold durations and request ids."""
    plain = msgspec.to_builtins(turn)
    for key in ("usage", "error"):
        if plain[key]:
            del plain[key]["raw"]
    return {key: value for key, value in plain.items() if value and key in _SNAPSHOT_KEYS}
