"""What a recording or a script gives the stub to answer with."""

import asyncio
from collections.abc import Collection, Iterable
from typing import Literal

from msgspec import Struct

from ratatoskr.core.wire.beats import Beat
from ratatoskr.core.wire.received import ReceivedRequest
from ratatoskr.server.stub.fingerprints import Fingerprint


class Reply(Struct):
    source: str  # for the log
    beats: Iterable[Beat]
    wake: asyncio.Event | None = None  # ends any pause, wait or hold
    entry: "WaitingReply | None" = None


class Asker(Struct):
    """What is known of a request beside its bytes."""

    host: str = ""  # that it was meant for
    socket: "WaitingReply | None" = None  # the recorded one that its connection has followed so far


class WaitingReply:
    """One reply that is waiting for its request."""

    route: str  # as a miss shows it
    kind: Literal["script", "recording"]
    is_side = False  # a side channel, which faults leave alone
    used = False
    is_reusable = False
    host = query = resumes_after = label = ""
    socket: "WaitingReply | None" = None
    exact_routes: Collection[tuple[str, str]] = ()  # the methods and unquoted paths that it answers, unless a pattern
    fingerprint: Fingerprint | None = None  # of the query and body that it waits for

    def is_on_route(self, request: ReceivedRequest) -> bool:
        """Whether it answers this method and path."""
        raise NotImplementedError

    def fits(self, request: ReceivedRequest) -> bool:
        """Whether it answers this request, given that the request is on its route and has its fingerprint."""
        return self.difference(request) is None

    def difference(self, request: ReceivedRequest) -> str | None:
        """How a request on its route differs from the one that it waits for, or None if it fits."""
        return None

    def recorded_body(self) -> bytes | None:
        """That of the request that it waits for, if it is to be found by that."""
        return None

    def take(self, request: ReceivedRequest) -> Reply:
        raise NotImplementedError
