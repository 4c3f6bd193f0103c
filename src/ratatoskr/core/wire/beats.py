"""A reply that is to be sent, as a list of steps called beats: its head, its writes, its silences, and how it ends.

The stub and `--fault` make beats, and `server/net/playback.py` plays them to a client.
"""

import json
from typing import TypeAlias

from msgspec import Struct

from ratatoskr.core.wire.headers import Headers


class ReplyHead(Struct):
    """The body is chunked unless it has a `length`. The headers that frame it are set to agree."""

    status: int
    headers: Headers
    reason: str | None = None
    length: int | None = None


class Write(Struct, gc=False):
    """Send these bytes at once. They end an HTTP chunk unless `more` bytes of it are still to come."""

    data: bytes
    more: int = 0


class Pause(Struct, gc=False):
    """A silence that `--speed` shortens."""

    seconds: float


class Wait(Struct, gc=False):
    """A silence that lasts this long at any speed."""

    seconds: float


class Linger(Wait, gc=False):
    """A wait after the last write, so whatever a fault holds back is sent before it."""


class Hold(Struct):
    """A silence that lasts until it is released."""


class Cut(Struct):
    """Close the connection without ending the body."""


Beat: TypeAlias = ReplyHead | Write | Pause | Wait | Hold | Cut


def whole(status: int, body: bytes) -> list[Beat]:
    """A reply whose body is one JSON document, or empty."""
    return [ReplyHead(status, [("Content-Type", "application/json")] if body else [], length=len(body)), Write(body)]


def error_body(kind: str, message: str) -> bytes:
    """A JSON error, in the shape from which client libraries take a message."""
    return json.dumps({"error": {"type": kind, "message": message}}).encode()


def error_event(status: int, kind: str, message: str) -> bytes:
    """The same, for a socket, where the message must say that it is an error."""
    return json.dumps({"type": "error", "status": status, "error": {"type": kind, "message": message}}).encode()
