"""What the stub is asked, and what a recording or a script gives it to answer with."""

import asyncio
import json
from collections.abc import Iterable
from typing import Literal, TypeAlias

from msgspec import Struct

from ratatoskr import jsontext
from ratatoskr.jsontext import Json
from ratatoskr.recording.records import Headers, header_value
from ratatoskr.wire.faults import Cut, Wait


class Received(Struct, frozen=True):
    """A request that the stub got, with nothing masked."""

    method: str
    path: str
    query: str = ""
    headers: Headers = []
    body: bytes = b""

    @property
    def json(self) -> Json:
        """The body parsed, or None if it is not JSON."""
        return jsontext.loads_or(self.body)

    def header(self, name: str) -> str:
        """The first value of a header, or an empty string."""
        return header_value(self.headers, name.lower())


class ReplyHead(Struct):
    """The body is chunked unless it has a `length`. The headers that frame it are set to agree."""

    status: int
    headers: Headers
    reason: str | None = None
    length: int | None = None


class Data(Struct, gc=False):
    data: bytes
    more: int = 0  # bytes of the same HTTP chunk that are still to come


class Pause(Struct, gc=False):
    """Unlike a `Wait`, it shrinks with the speed."""

    seconds: float


class AwaitRelease(Struct):
    """Wait for a release."""


class Linger(Struct):
    """There is no more to say, but the connection stays open this long, at any speed."""

    seconds: float


Beat: TypeAlias = ReplyHead | Data | Pause | Wait | Linger | AwaitRelease | Cut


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

    def is_on_route(self, request: Received) -> bool:
        raise NotImplementedError

    def difference(self, request: Received) -> str | None:
        """Why a request on its route does not get it."""
        return None

    def take(self, request: Received) -> Reply:
        raise NotImplementedError


def whole(status: int, body: bytes, content_type: str = "application/json") -> list[Beat]:
    return [ReplyHead(status, [("Content-Type", content_type)] if body else [], length=len(body)), Data(body)]


def error_body(kind: str, message: str) -> bytes:
    """In the shape from which the vendors' clients take a message."""
    return json.dumps({"error": {"type": kind, "message": message}}).encode()
