"""Find the parts of HTTP/1 messages in raw bytes. No I/O.

httptools reads the heads. Bodies are framed here, because it cannot say where in a read a message ends.
"""

import re
from contextlib import suppress
from http import HTTPStatus
from typing import TypeAlias

import httptools
from msgspec import Struct

from ratatoskr import jsontext
from ratatoskr.recording.records import Headers, header_value

MAX_HEAD_BYTES = 256 * 1024
LAST_CHUNK = b"0\r\n\r\n"

_HEAD_END = re.compile(rb"\n\r?\n")
# A size line is matched together with the line end that closes the chunk before it.
_SIZE_LINE = re.compile(rb"\r?\n([0-9a-fA-F]{1,16})[ \t]*(?:;[^\n]*)?\r?\n")
_SIZE_LINE_SO_FAR = re.compile(rb"\r?|\r?\n(?:[0-9a-fA-F]{1,16}[ \t]*(?:;[^\n]*)?\r?)?")
_TRAILERS = re.compile(rb"((?:[^\r\n][^\n]*\n)*)\r?\n")


class Malformed(Exception):
    """`unread` is all that came after the last thing understood."""

    def __init__(self, problem: str, unread: bytes) -> None:
        super().__init__(problem)
        self.unread = unread


class Head(Struct):
    raw: bytes
    version: str
    headers: Headers
    method: str = ""
    target: str = ""
    status: int = 0
    reason: str = ""

    @property
    def is_interim(self) -> bool:
        return 100 <= self.status < 200 and self.status != HTTPStatus.SWITCHING_PROTOCOLS


class BodyPieces(Struct, gc=False):
    """Each piece ends an HTTP chunk, except the last while `mid_chunk`."""

    pieces: list[bytes]
    mid_chunk: bool = False


class Extra(Struct, gc=False):
    """Bytes outside any message that was understood."""

    data: bytes


Part: TypeAlias = Head | BodyPieces | Extra


class HeadReader:
    """Reads one head. The `on_` methods are the parser's."""

    def __init__(self, *, request: bool) -> None:
        self.raw = bytearray()
        self._parser = httptools.HttpRequestParser(self) if request else httptools.HttpResponseParser(self)
        self._headers: Headers = []
        self._target_or_reason = b""
        if not request:  # whether to accept an odd response is for the client to decide
            self._parser.set_dangerous_leniencies(
                lenient_headers=True,
                lenient_chunked_length=True,
                lenient_transfer_encoding=True,
                lenient_optional_cr_before_lf=True,
            )

    def feed(self, data: bytes) -> tuple[Head | None, bytes]:
        """The head once it is whole, and the bytes that follow it."""
        known = len(self.raw)
        self.raw += data if known else data.lstrip(b"\r\n")
        found = _HEAD_END.search(self.raw, max(known - 2, 0))
        end = found.end() if found else len(self.raw)
        try:
            with suppress(httptools.HttpParserUpgrade):
                self._parser.feed_data(self.raw[known:end])
        except httptools.HttpParserError as error:
            raise Malformed(str(error), bytes(self.raw)) from None
        if end > MAX_HEAD_BYTES:
            raise Malformed(f"the head is longer than {MAX_HEAD_BYTES} bytes", bytes(self.raw))
        return (self._head(bytes(self.raw[:end])), bytes(self.raw[end:])) if found else (None, b"")

    def _head(self, raw: bytes) -> Head:
        version, text = f"HTTP/{self._parser.get_http_version()}", self._target_or_reason.decode("latin-1")
        if isinstance(self._parser, httptools.HttpRequestParser):
            return Head(raw, version, self._headers, method=self._parser.get_method().decode(), target=text)
        return Head(raw, version, self._headers, status=self._parser.get_status_code(), reason=text)

    def on_url(self, part: bytes) -> None:
        self._target_or_reason += part

    on_status = on_url

    def on_header(self, name: bytes, value: bytes) -> None:
        self._headers.append((name.decode("latin-1"), value.decode("latin-1")))


class SizedBody:
    """A body of `size` bytes or, with None, one that lasts until the connection closes."""

    trailers = b""

    def __init__(self, size: int | None) -> None:
        self.left = size
        self.done = size == 0

    def feed(self, data: bytes) -> tuple[BodyPieces, bytes]:
        """What `data` holds of the body, and the bytes that follow it."""
        piece = data[: self.left]
        if self.left is not None:
            self.left -= len(piece)
            self.done = self.left == 0
        return BodyPieces([piece] if piece else []), data[len(piece) :]


class ChunkedBody:
    def __init__(self) -> None:
        self.done = False
        self.trailers = b""
        self._left = 0  # of the current chunk
        self._unread = b"\n"
        self._in_trailers = False

    def feed(self, data: bytes) -> tuple[BodyPieces, bytes]:
        """Bytes left over before the body is `done` are not valid chunks."""
        data, self._unread = self._unread + data, b""
        pieces, at, left, size, mid_chunk = [], 0, self._left, len(data), False
        while at < size and not self._in_trailers:
            if left:
                pieces.append(piece := data[at : at + left])
                at += len(piece)
                left -= len(piece)
                mid_chunk = left > 0
            elif line := _SIZE_LINE.match(data, at):
                at, left = line.end(), int(line[1], 16)
                self._in_trailers = not left
            else:
                break
        self._left, rest = left, data[at:]
        if self._in_trailers and (trailers := _TRAILERS.match(rest)):
            self.done, self.trailers, rest = True, trailers[1], rest[trailers.end() :]
        elif len(rest) <= MAX_HEAD_BYTES and (self._in_trailers or _SIZE_LINE_SO_FAR.fullmatch(rest)):
            self._unread, rest = rest, b""
        return BodyPieces(pieces, mid_chunk), rest


def may_have_body(method: str, status: int) -> bool:
    return method != "HEAD" and status not in (HTTPStatus.NO_CONTENT, HTTPStatus.NOT_MODIFIED)


def framing_of(head: Head) -> SizedBody | ChunkedBody:
    """How the body after this head ends, given that there may be one (RFC 9112, section 6.3)."""
    codings = ",".join(value for name, value in head.headers if name.lower() == "transfer-encoding").lower()
    length = header_value(head.headers, "content-length").strip()
    if codings.rpartition(",")[2].strip() == "chunked":
        return ChunkedBody()
    if length.isascii() and length.isdigit() and not codings:
        return SizedBody(int(length.lstrip("0") or 0))
    return SizedBody(0 if head.method else None)


class ResponseReader:
    """Reads the reply to one request. It never raises: after a `problem`, all is `Extra`."""

    def __init__(self, method: str) -> None:
        self.head: Head | None = None  # the final one
        self.body: SizedBody | ChunkedBody | None = None
        self.done = False
        self.upgraded = False
        self.problem = ""
        self._method = method
        self._heads = HeadReader(request=False)

    @property
    def ends_at_close(self) -> bool:
        return self.upgraded or (isinstance(self.body, SizedBody) and self.body.left is None)

    @property
    def unfinished_head(self) -> bytes:
        return b"" if self.head or self.problem else bytes(self._heads.raw)

    def feed(self, data: bytes) -> list[Part]:
        parts: list[Part] = []
        while data and self.head is None and not self.problem:
            try:
                head, data = self._heads.feed(data)
            except Malformed as error:
                self.problem, data = str(error), error.unread
            else:
                if head:
                    parts.append(head)
                    self._begin(head)
        if data and self.body and not self.done and not self.problem:
            body, data = self.body.feed(data)
            self.done = self.body.done
            if body.pieces:
                parts.append(body)
            if data and not self.done:
                self.problem = "Invalid chunk"
        if data:
            parts.append(Extra(data))
        return parts

    def _begin(self, head: Head) -> None:
        if head.is_interim:
            self._heads = HeadReader(request=False)
            return
        self.head = head
        self.upgraded = head.status == HTTPStatus.SWITCHING_PROTOCOLS
        if not self.upgraded:
            self.body = framing_of(head) if may_have_body(self._method, head.status) else SizedBody(0)
            self.done = self.body.done


def encode_head(first_line: str, headers: Headers) -> bytes:
    return "\r\n".join([first_line, *(f"{name}: {value}" for name, value in headers), "", ""]).encode("latin-1")


def encode_chunk(data: bytes) -> bytes:
    return b"%x\r\n%b\r\n" % (len(data), data)


def error_body(message: str) -> bytes:
    """In the shape from which the vendors' clients print the message."""
    return jsontext.dumps({"error": {"type": "proxy_error", "message": f"ratatoskr: {message}"}}).encode()


def own_reply(status: int, body: bytes, method: str = "") -> bytes:
    """A whole JSON response that the proxy gives in the upstream's place."""
    reason = next((known.phrase for known in HTTPStatus if known == status), "")
    headers = [("Content-Type", "application/json"), ("Content-Length", str(len(body))), ("Connection", "close")]
    return encode_head(f"HTTP/1.1 {status} {reason}", headers) + (b"" if method == "HEAD" else body)
