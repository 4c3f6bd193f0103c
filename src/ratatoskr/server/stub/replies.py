"""What a recording or a script gives the stub to answer with."""

import asyncio
from collections.abc import Collection, Iterable, Sequence
from typing import Literal

from msgspec import Struct

from ratatoskr.core.wire.beats import Beat
from ratatoskr.core.wire.faults import Fault
from ratatoskr.core.wire.received import ReceivedRequest
from ratatoskr.timeline.comparison.comparer import Asked, Comparer, Comparison, Difference


class Reply(Struct):
    """An answer to one request, ready to be played."""

    source: str  # where it came from, for the log
    beats: Iterable[Beat]
    wake: asyncio.Event | None = None  # ends any pause, wait or hold
    entry: "WaitingReply | None" = None
    faults: Sequence[Fault] = ()
    number: int | None = None  # of its request, as `--fault` counts them


class Miss(Struct):
    """A request found no reply. The status is 410 if its replies were all used, and else 404."""

    status: int
    message: str
    nearest: "WaitingReply | None" = None
    number: int | None = None  # of the request, as `--fault` counts them
    differences: Sequence[Difference] = ()  # from the request of `nearest`, with credentials masked


class RequestContext(Struct):
    """What is known of a request beside its bytes."""

    host: str = ""  # the server that it was meant for
    socket: "WaitingReply | None" = None  # for a message, the recorded socket that its connection has followed so far


class WaitingReply:
    """One reply that is waiting for its request."""

    kind: Literal["script", "recording"]
    route: str  # its method and path, as a message shows them
    label = ""  # its name in a message
    used = False
    is_side = False  # it belongs to a side channel, which faults leave alone
    is_reusable = False  # it may be played again once it is used
    socket: "WaitingReply | None" = None  # the recorded socket that it is part of

    # These describe the request that it waits for.
    host = ""
    is_a_tools = False  # its host is not a model's
    has_a_request = False  # the request is recorded, so the reply can be found by content
    resumes_after = ""  # the value of `Last-Event-ID`
    exact_routes: Collection[tuple[str, str]] = ()  # methods and unquoted paths; empty if its route is a pattern
    comparer: Comparer | None = None  # of its recording

    def is_on_route(self, request: ReceivedRequest) -> bool:
        """Whether it answers this method and path."""
        raise NotImplementedError

    def fits(self, request: ReceivedRequest) -> bool:
        """Whether it answers this request, given that the request is on its route."""
        return self.difference(request) is None

    def difference(self, request: ReceivedRequest) -> str | None:
        """How a request on its route differs from the one that it waits for, or None if it fits."""
        return None

    def recorded_request(self) -> Asked:
        """The request that it waits for. Ask only if it `has_a_request`."""
        raise NotImplementedError

    def compare(self, asked: Asked, *, stop_early: bool = False) -> Comparison:
        """Compare a request with that one, by content."""
        raise NotImplementedError

    def take(self, request: ReceivedRequest) -> Reply:
        """Use it to answer this request."""
        raise NotImplementedError
