"""One client's HTTP/1.1 connection. Other clients get no header but the reply's own and those that frame its body."""

import asyncio
import re
import socket
from collections.abc import Awaitable, Callable
from contextlib import suppress
from http.client import responses
from typing import cast

import httptools

from ratatoskr.limits import MAX_EVENT_BYTES
from ratatoskr.recording.records import HTTP_TOKEN, Headers, decode_headers, header_value
from ratatoskr.stub.replies import Data, Received, ReplyHead, error_body
from ratatoskr.version import __version__

_NOT_IN_A_HEAD = re.compile(r"[\x00-\x08\x0a-\x1f\x7f]")
_ORIGIN = re.compile(r"^https?://[^/?]*", re.IGNORECASE)


class StubConnection(asyncio.Protocol):
    """Hands each request to `answer`, and cancels that when the client hangs up."""

    def __init__(
        self, answer: Callable[[Received, "StubConnection"], Awaitable[None]], alive: set["StubConnection"]
    ) -> None:
        self.is_aborted = False
        self._answer = answer
        self._alive = alive
        self._parser = httptools.HttpRequestParser(self)
        self._requests: asyncio.Queue[tuple[Received, str, bool]] = asyncio.Queue()
        self._writable = asyncio.Event()
        self._writable.set()
        self._size = 0
        self._method, self._version, self._keep_alive = "", "1.1", False
        self._chunked = self._bodiless = self._in_chunk = False
        self._own_headers: Headers = []
        self.on_message_begin()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        with suppress(OSError):  # on macOS, if the client has already gone
            transport.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._alive.add(self)
        self._task = asyncio.create_task(self._serve())

    def connection_lost(self, error: Exception | None) -> None:
        self._alive.discard(self)
        self._task.cancel()

    def pause_writing(self) -> None:
        self._writable.clear()

    def resume_writing(self) -> None:
        self._writable.set()

    def data_received(self, data: bytes) -> None:
        self._size += len(data)
        if self._size > MAX_EVENT_BYTES:
            self._reject(413, f"the request is larger than {MAX_EVENT_BYTES} bytes")
            return
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            self._decline_upgrade(data[upgrade.args[0] :])
        except httptools.HttpParserError as error:
            self._reject(400, f"the request is not plain HTTP/1.1: {error}")

    def on_message_begin(self) -> None:
        self._target, self._body = b"", bytearray()
        self._headers: list[tuple[bytes, bytes]] = []

    def on_url(self, part: bytes) -> None:
        self._target += part

    def on_header(self, name: bytes, value: bytes) -> None:
        self._headers.append((name, value))

    def on_headers_complete(self) -> None:
        if header_value(decode_headers(self._headers), "expect").lower() == "100-continue":
            self._transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")

    def on_body(self, part: bytes) -> None:
        self._body += part

    def on_message_complete(self) -> None:
        parser, self._size = self._parser, 0
        if not parser.should_upgrade():
            path, _, query = _ORIGIN.sub("", self._target.decode("latin-1")).partition("?")
            method, headers = parser.get_method().decode(), decode_headers(self._headers)
            request = Received(method, path or "/", query, headers, bytes(self._body))
            self._requests.put_nowait((request, parser.get_http_version(), parser.should_keep_alive()))

    def send_head(self, head: ReplyHead) -> None:
        self._bodiless = self._method == "HEAD" or head.status in (204, 304) or head.status < 200
        self._chunked = head.length is None and self._version == "1.1" and not self._bodiless
        self._in_chunk = False
        headers = [(name, value) for name, value in head.headers if HTTP_TOKEN.fullmatch(name)]
        for name, value in self._own_headers:
            headers = _with(headers, name, value)
        if not self._bodiless:
            headers = _with(headers, "Content-Length", None if head.length is None else str(head.length))
            headers = _with(headers, "Transfer-Encoding", "chunked" if self._chunked else None)
            self._keep_alive &= self._chunked or head.length is not None
        self._keep_alive &= "close" not in header_value(headers, "connection").lower()
        reason = responses.get(head.status, "") if head.reason is None else head.reason
        lines = [f"HTTP/1.1 {head.status} {reason}", *(f"{name}: {value}" for name, value in headers), "", ""]
        self._write("\r\n".join(_NOT_IN_A_HEAD.sub(" ", line) for line in lines).encode("latin-1", "replace"))

    async def send(self, piece: Data) -> None:
        data = piece.data
        if self._bodiless or not data:
            return
        if self._chunked:
            size = b"" if self._in_chunk else b"%x\r\n" % (len(data) + piece.more)
            data, self._in_chunk = size + data + (b"" if piece.more else b"\r\n"), bool(piece.more)
        self._write(data)
        await self._writable.wait()

    def end(self) -> None:
        if self._chunked:
            self._write(b"0\r\n\r\n")

    def cut(self) -> None:
        """Close once the client has all that was sent. A reset could lose some of it."""
        self._keep_alive = False

    def abort(self) -> None:
        self.is_aborted = True
        self._transport.abort()

    async def _serve(self) -> None:
        try:
            while True:
                request, self._version, self._keep_alive = await self._requests.get()
                self._method = request.method
                # So that our own reports can say where their figures came from.
                is_ours = request.header("user-agent").startswith("ratatoskr")
                self._own_headers = [("X-Ratatoskr-Stub", __version__)] if is_ours else []
                await self._answer(request, self)
                if not self._keep_alive:
                    break
        finally:
            self._transport.close()

    def _write(self, data: bytes) -> None:
        if not self._transport.is_closing():
            self._transport.write(data)

    def _decline_upgrade(self, rest: bytes) -> None:
        """The parser skips the body of a request that offers HTTP/2, as Java's do. Read it again without the offer."""
        method = self._parser.get_method()
        if method == b"CONNECT":
            self._reject(405, "this is not a forward proxy")
            return
        lines = [b"%s: %s\r\n" % header for header in self._headers if header[0].lower() != b"upgrade"]
        self._parser = httptools.HttpRequestParser(self)
        self.data_received(b"%s %s HTTP/1.1\r\n%s\r\n%s" % (method, self._target, b"".join(lines), rest))

    def _reject(self, status: int, why: str) -> None:
        body = error_body("bad_request", why)
        self._method = ""
        self.send_head(
            ReplyHead(status, [("Content-Type", "application/json"), ("Connection", "close")], length=len(body))
        )
        self._write(body)
        self._transport.close()


def _with(headers: Headers, name: str, value: str | None) -> Headers:
    """With one header set, where and as it was spelled, or left out."""
    names = [key.lower() for key, _ in headers]
    others = [header for header in headers if header[0].lower() != name.lower()]
    if value is not None:
        at = names.index(name.lower()) if name.lower() in names else None
        others.insert(len(others) if at is None else at, (name if at is None else headers[at][0], value))
    return others
