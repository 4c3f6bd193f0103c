"""Read HTTP/1 messages from raw bytes, and write them. No I/O.

httptools reads the heads. Bodies are framed here, because it cannot say where in a read a message ends.
"""

import re
from contextlib import suppress
from http import HTTPStatus
from typing import TypeAlias

import httptools
from msgspec import Struct

from ratatoskr.core.wire.beats import ReplyHead, Write
from ratatoskr.core.wire.headers import HTTP_TOKEN, Headers, header_list, header_value, with_header

MAX_HEAD_BYTES = 256 * 1024

_REASONS = {status.value: status.phrase for status in HTTPStatus}
_NOT_IN_A_HEAD = re.compile(r"[\x00-\x08\x0a-\x1f\x7f]")
_HEAD_END = re.compile(rb"\n\r?\n")
# A size line is matched together with the line end that closes the chunk before it.
_SIZE_LINE = re.compile(rb"\r?\n([0-9a-fA-F]{1,16})[ \t]*(?:;[^\n]*)?\r?\n")
_SIZE_LINE_SO_FAR = re.compile(rb"\r?|\r?\n(?:[0-9a-fA-F]{1,16}[ \t]*(?:;[^\n]*)?\r?)?")
_TRAILERS = re.compile(rb"((?:[^\r\n][^\n]*\n)*)\r?\n")
# A request line for a path, or as much of one as has come.
_REQUEST_LINE = re.compile(rb"[A-Z-]+ [/*]\S*(?: HTTP/1\.[01]\r?\n|\Z)")


class Malformed(Exception):
    """The bytes are not HTTP/1. `unread` holds them, from the end of the last part that was valid."""

    def __init__(self, problem: str, unread: bytes) -> None:
        super().__init__(problem)
        self.unread = unread


class Head(Struct):
    """A request's head, with a `method` and `target`, or a response's, with a `status` and `reason`."""

    raw: bytes
    version: str
    headers: Headers
    method: str = ""
    target: str = ""
    status: int = 0
    reason: str = ""
    keep_alive: bool = False  # whether the sender allows another message on the connection

    @property
    def is_interim(self) -> bool:
        return 100 <= self.status < 200 and self.status != HTTPStatus.SWITCHING_PROTOCOLS


class BodyPieces(Struct, gc=False):
    """A body's bytes from one read, one piece for each HTTP chunk. With `mid_chunk`, the last chunk goes on."""

    pieces: list[bytes]
    mid_chunk: bool = False


Part: TypeAlias = Head | BodyPieces | bytes  # the last are outside any message that was understood


class HeadReader:
    """Reads one head. The `on_` methods are callbacks for httptools."""

    def __init__(self, *, request: bool) -> None:
        self.raw = bytearray()
        self._parser = httptools.HttpRequestParser(self) if request else httptools.HttpResponseParser(self)
        self._head = Head(b"", "", [])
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
        if not found:
            return None, b""
        self._head.raw, rest = bytes(self.raw[:end]), bytes(self.raw[end:])
        self.raw = self.raw[:end]  # the parser refers back to this reader, which would keep the body until a collection
        return self._head, rest

    def on_headers_complete(self) -> None:
        head, parser, text = self._head, self._parser, self._target_or_reason.decode("latin-1")
        head.version, head.keep_alive = f"HTTP/{parser.get_http_version()}", parser.should_keep_alive()
        if isinstance(parser, httptools.HttpRequestParser):
            head.method, head.target = parser.get_method().decode(), text
        else:
            head.status, head.reason = parser.get_status_code(), text

    def on_url(self, part: bytes) -> None:
        self._target_or_reason += part

    on_status = on_url

    def on_header(self, name: bytes, value: bytes) -> None:
        self._head.headers.append((name.decode("latin-1"), value.decode("latin-1")))


def starts_request(data: bytes) -> bool:
    """Whether a connection's first bytes are a request to a server, and not another protocol or one to a proxy."""
    try:
        HeadReader(request=True).feed(data)
    except Malformed:
        return False
    return bool(_REQUEST_LINE.match(data))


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
        """The body's bytes in `data`, and the rest: the next message once it is `done`, else a broken chunk."""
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
    codings = header_list(head.headers, "transfer-encoding")
    length = header_value(head.headers, "content-length").strip()
    if codings[-1:] == ["chunked"]:
        return ChunkedBody()
    if length.isascii() and length.isdigit() and not codings:
        return SizedBody(int(length.lstrip("0") or 0))
    return SizedBody(0 if head.method else None)


class ResponseReader:
    """Reads the reply to one request. It never raises: invalid bytes set `problem`, and come out as they are."""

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
            parts.append(data)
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


class ReplyEncoder:
    """Frames the reply to `request`. It adds no header but those that frame the body, and `own_headers`."""

    def __init__(self, request: Head, own_headers: Headers) -> None:
        self.keep_alive = request.keep_alive
        self.is_chunked = self._has_body = self._in_chunk = False
        self._request = request
        self._own_headers = own_headers

    def head(self, head: ReplyHead) -> bytes:
        self._has_body = head.status >= 200 and may_have_body(self._request.method, head.status)
        self.is_chunked = self._has_body and head.length is None and self._request.version == "HTTP/1.1"
        headers = [header for header in head.headers if HTTP_TOKEN.fullmatch(header[0])]
        if self._has_body:
            headers = with_header(headers, "Content-Length", None if head.length is None else str(head.length))
            headers = with_header(headers, "Transfer-Encoding", "chunked" if self.is_chunked else None)
            self.keep_alive &= self.is_chunked or head.length is not None
        for name, value in self._own_headers:
            headers = with_header(headers, name, value)
        self.keep_alive &= "close" not in header_list(headers, "connection")
        reason = _REASONS.get(head.status, "") if head.reason is None else head.reason
        return encode_head(f"HTTP/1.1 {head.status} {reason}", headers)

    def body(self, write: Write) -> bytes:
        if not (self.is_chunked and write.data):
            return write.data if self._has_body else b""
        size = b"" if self._in_chunk else b"%x\r\n" % (len(write.data) + write.more)
        self._in_chunk = write.more > 0
        return size + write.data + (b"" if write.more else b"\r\n")

    def end(self) -> bytes:
        return b"0\r\n\r\n" if self.is_chunked else b""


def encode_head(first_line: str, headers: Headers) -> bytes:
    """Control characters become spaces, so that no value can add a line."""
    lines = [first_line, *(f"{name}: {value}" for name, value in headers), "", ""]
    return "\r\n".join(_NOT_IN_A_HEAD.sub(" ", line) for line in lines).encode("latin-1", "replace")


def closing_reply(status: int, body: bytes, method: str = "", *extra: tuple[str, str]) -> bytes:
    """A whole response with a JSON body, after which the connection closes."""
    headers = [("Content-Type", "application/json"), ("Content-Length", str(len(body))), ("Connection", "close")]
    head = encode_head(f"HTTP/1.1 {status} {_REASONS.get(status, '')}", [*headers, *extra])
    return head + (b"" if method == "HEAD" else body)
