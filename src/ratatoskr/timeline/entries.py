"""An entry is one step of a recording; its position counts all entries from 0."""

from enum import IntEnum

from msgspec import Struct

from ratatoskr.core.records import Close, Gap, Log, Note, Request, Response, Sent
from ratatoskr.core.wire import items


class Kind(IntEnum):
    EVENT = items.EVENT
    COMMENT = items.COMMENT
    STRAY = items.STRAY
    FIELDS = items.FIELDS
    UNTERMINATED = items.UNTERMINATED
    DOCUMENT = items.DOCUMENT
    OVERSIZE = items.OVERSIZE
    REQUEST = 7
    REQUEST_END = 8  # the last part of a request body that was sent in parts
    RESPONSE = 9
    CLOSE = 10
    NOTE = 11
    LOG = 12
    GAP = 13
    SENT = 14  # a client's message on a socket

    @property
    def is_body(self) -> bool:
        """Whether the entry is a span of a response body, and not a record of its own."""
        return self <= Kind.OVERSIZE


class Entry(Struct):
    position: int
    kind: Kind
    t: int | None  # microseconds
    stream: int | None
    n: int | None  # its number among the events
    item: items.Item | None = None  # a span of a body has this,
    record: Request | Response | Close | Note | Log | Gap | Sent | None = None  # and any other entry this
