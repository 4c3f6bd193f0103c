"""What a recording or a script gives the stub to answer with."""

import asyncio
from collections.abc import Iterable
from typing import Literal

from msgspec import Struct

from ratatoskr.wire.beats import Beat
from ratatoskr.wire.received import ReceivedRequest


class Reply(Struct):
    source: str  # for the log
    beats: Iterable[Beat]
    wake: asyncio.Event | None = None  # ends any pause, wait or hold


class WaitingReply:
    """One reply that is waiting for its request."""

    route: str  # as a miss shows it
    kind: Literal["script", "recording"]
    is_side = False  # a side channel, which faults leave alone
    used = False

    def is_on_route(self, request: ReceivedRequest) -> bool:
        raise NotImplementedError

    def difference(self, request: ReceivedRequest) -> str | None:
        """How a request on its route differs from the one that it waits for, or None if it fits."""
        return None

    def take(self, request: ReceivedRequest) -> Reply:
        raise NotImplementedError
