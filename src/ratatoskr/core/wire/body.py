"""Tell how a body is framed, and parse it that way."""

import re
from collections.abc import Callable
from typing import Literal, TypeAlias

from ratatoskr.core.limits import MAX_EVENT_BYTES
from ratatoskr.core.wire.eventstream import EVENT_STREAM_TYPE, PRELUDE_BYTES, EventStreamParser, frame_size
from ratatoskr.core.wire.items import Item, Parser
from ratatoskr.core.wire.jsonbodies import CODED_LINE, DocumentParser, JsonArrayParser, MessageParser, NdjsonParser
from ratatoskr.core.wire.sse import BOM, SseParser

Framing: TypeAlias = Literal["sse", "ndjson", "json-array", "event-stream", "document", "messages"]

PARSERS: dict[Framing, Callable[[int, int], Parser]] = {
    "sse": SseParser,
    "ndjson": NdjsonParser,
    "json-array": JsonArrayParser,
    "event-stream": EventStreamParser,
    "document": DocumentParser,
    "messages": MessageParser,
}
SSE_TYPE = "text/event-stream"
_STREAM_TYPES = {"sse": SSE_TYPE, "ndjson": "application/x-ndjson", "event-stream": EVENT_STREAM_TYPE}
_NDJSON_TYPE = re.compile(r"ndjson|jsonl|json-?lines|json-seq|stream\+json")
_SSE_FIELD = re.compile(rb"(?:\A|[\r\n])(?:data|event|id|retry):")
_CONTENT = re.compile(rb"[^ \t\r\n\x1e]")
_MAY_BE_CODED = re.compile(rb"[0-9a-k]:?")
_SNIFFED_BYTES = 4096


def media_type(content_type: str) -> str:
    return content_type.partition(";")[0].strip().lower()


def usual_content_type(framing: str | None) -> str:
    """The type to declare for a body that was saved without its head."""
    return _STREAM_TYPES.get(framing or "", "application/json")


def is_ndjson_type(content_type: str) -> bool:
    return bool(_NDJSON_TYPE.search(media_type(content_type)))


class BodyParser:
    """Parses any body. The content outranks the content type, which is often the thing that is wrong.

    The choice depends on the bytes alone, never on how they were chunked.
    """

    def __init__(self, content_type: str = "", *, arrays_stream: bool = True, limit: int = MAX_EVENT_BYTES) -> None:
        self.framing: Framing | None = None
        self._says_sse = media_type(content_type) == SSE_TYPE
        self._says_ndjson = is_ndjson_type(content_type)
        self._arrays_stream = arrays_stream
        self._limit = limit
        self._held = bytearray()
        self._offset = 0
        self._searched = 0  # how much of what is held has no newline
        self._parser: Parser | None = None

    def feed(self, data: bytes) -> list[Item]:
        if self._parser:
            return self._parser.feed(data)
        self._held += data
        framing = self._sniff()
        if framing is None and len(self._held) > self._limit + _SNIFFED_BYTES:
            framing = self._fallback()
        return self._begin(framing) if framing else []

    def sniff(self, data: bytes) -> None:
        """Take the place of `feed` for a caller that wants only `framing`. Call it until that is known."""
        self._held += data
        self.framing = self._sniff()

    def close(self) -> list[Item]:
        items = [] if self._parser or not self._held else self._begin(self._fallback())
        return items + self._parser.close() if self._parser else items

    def restart(self, offset: int, framing: Framing | None = None) -> list[Item]:
        """Go on at `offset` after lost bytes, so that what lay on either side is never joined."""
        items = self.close()
        self._offset, self.framing = offset, framing or self.framing
        self._parser = PARSERS[self.framing](offset, self._limit) if self.framing else None
        return items

    def _begin(self, framing: Framing) -> list[Item]:
        self.framing = framing
        self._parser = PARSERS[framing](self._offset, self._limit)
        held, self._held = bytes(self._held), bytearray()
        return self._parser.feed(held)

    def _content_start(self) -> int | None:
        if BOM.startswith(self._held[: len(BOM) + 1]):
            return None
        first = _CONTENT.search(self._held, len(BOM) if self._held.startswith(BOM) else 0, _SNIFFED_BYTES)
        return first.start() if first else None

    def _fallback(self) -> Framing:
        start = self._content_start()
        return "sse" if self._says_sse and (start is None or self._held[start] != ord("{")) else "document"

    def _sniff(self) -> Framing | None:
        """The framing that the bytes so far show, or None if more are needed."""
        held, start = self._held, self._content_start()
        if held.startswith((b"\0", b"\1")):  # an AWS frame starts with its size, which is under 32 MiB
            if frame_size(held):
                return "event-stream"
            if len(held) < PRELUDE_BYTES:
                return None
        if start is None:
            return self._once_enough_came("ndjson" if self._says_ndjson else "sse")
        if held[start] == ord("{"):
            return "ndjson" if self._says_ndjson else self._sniff_object(start)
        if CODED_LINE.match(held, start):
            return "ndjson"
        if _MAY_BE_CODED.fullmatch(held, start):
            return None
        if self._says_sse or held[start] == ord(":"):
            return "sse"
        if held[start] == ord("["):
            return self._sniff_array(start)
        return self._sniff_text(start)

    def _once_enough_came(self, framing: Framing) -> Framing | None:
        return framing if len(self._held) >= _SNIFFED_BYTES else None

    def _sniff_array(self, start: int) -> Framing | None:
        if self._says_ndjson:
            return "ndjson"
        second = _CONTENT.search(self._held, start + 1, _SNIFFED_BYTES)
        if second is None:
            return self._once_enough_came("document")
        return "json-array" if second[0] == b"{" and self._arrays_stream else "document"

    def _sniff_text(self, start: int) -> Framing | None:
        if _SSE_FIELD.search(self._first_lines(start)):
            return "sse"
        if self._says_ndjson and b"\n" in self._held[start:_SNIFFED_BYTES]:
            return "ndjson"
        return self._once_enough_came("document")

    def _first_lines(self, start: int) -> bytearray:
        """Where an SSE field is looked for. A body declared as NDJSON gets only its first line."""
        lines = self._held[start:_SNIFFED_BYTES]
        return lines.partition(b"\n")[0] if self._says_ndjson else lines

    def _sniff_object(self, start: int) -> Framing | None:
        """The framing of a body that starts with an object, or None until a second line shows it."""
        held = self._held
        line_end = held.find(b"\n", max(start, self._searched), self._limit)
        self._searched = len(held) if line_end < 0 else line_end
        if line_end < 0:
            return None
        second = _CONTENT.search(held, line_end, line_end + _SNIFFED_BYTES)
        if second is None:
            return None if len(held) < line_end + _SNIFFED_BYTES else "ndjson"
        if not held[max(start, line_end - 64) : line_end].rstrip().endswith(b"}"):
            return "document"
        if second[0] in b"deir:":  # the first letters of SSE's fields
            return "sse"
        return "document" if second[0] in b",]}" else "ndjson"


def parse_body(body: bytes, content_type: str = "") -> list[Item]:
    parser = BodyParser(content_type)
    return parser.feed(body) + parser.close()
