"""What a parser finds in a body."""

from typing import Final, Protocol

from msgspec import Struct

EVENT: Final = 0  # a dispatched SSE event, an NDJSON line or an element of a JSON array
COMMENT: Final = 1
STRAY: Final = 2  # text outside any field
FIELDS: Final = 3  # an SSE block with no data, which dispatches nothing
UNTERMINATED: Final = 4  # what was left when the body ended
DOCUMENT: Final = 5  # a whole body that did not stream
OVERSIZE: Final = 6  # past the size limit: it has offsets but no data


class Item(Struct, gc=False):
    """`start` and `end` are offsets in the body.

    An item ends at the first byte of its line end, so a CRLF split across chunks moves nothing.
    """

    kind: int
    start: int
    end: int
    data: bytes = b""
    name: str = ""  # its `event:` field; empty when it has none
    id: str | None = None  # its own `id:` field
    retry: int | None = None

    @property
    def text(self) -> str:
        return self.data.decode("utf-8", "replace")


class Parser(Protocol):
    def feed(self, data: bytes) -> list[Item]: ...

    def close(self) -> list[Item]: ...
