"""An httpx client that stores every exchange before its caller sees a byte of it.

It stamps each piece of a body with the time of its socket read. It also says in one line why a request failed, because
httpx's own messages are often empty or beside the point.
"""

import asyncio
import html
import re
import ssl
from collections import deque
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterator
from functools import cache
from pathlib import Path

import anyio
import httpx
import sniffio
from msgspec import Struct
from socksio import SOCKSError

from ratatoskr.core import jsontext
from ratatoskr.core.errors import RatatoskrError
from ratatoskr.core.records import TURN, Chunk, Close, Ending, Piece, Request, Response, decode_headers
from ratatoskr.core.safetext import safe_line
from ratatoskr.core.version import __version__
from ratatoskr.dialects.fields import error_message
from ratatoskr.recording.frames import join_pieces
from ratatoskr.recording.writer import Writer
from ratatoskr.server.net.decoding import BodyDecoder
from ratatoskr.server.net.dialing import NOT_SOCKS, PORTS, Address, UsersProxy, chosen_proxy, trusting
from ratatoskr.server.net.failures import CLOSED, known_reason

HANDLE = "ratatoskr.handle"  # the key of a `StreamHandle` in a request's extensions
_CONNECT_SECONDS = 15
_IDLE_SECONDS = 2  # below any common server's limit, so that a turn is never sent on a dying connection

_MOST_PIECES = 256  # a flood may never wait, and other streams must still be stamped
_SHORTEST_BATCH_SECONDS = 0.005

_QUOTED = 300
_MARKUP = re.compile(r"<(head|style|script)\b.*?(?:</\1>|\Z)|<[!/a-z][^<>]*>", re.DOTALL | re.IGNORECASE)

CANNOT_CONNECT = (httpx.ConnectError, httpx.ConnectTimeout, httpx.ProxyError)


class StreamHandle(Struct):
    """What to record a request as, and the caller's handle on its stream."""

    role: str = TURN
    continues: int | None = None
    stream: int | None = None  # set once the request is stored
    closing: str = ""  # why the caller is about to close it
    stepwise: bool = False  # read no further ahead than the caller, who means to stop at some event
    cut: bool = False  # fail the next read, as a broken network would
    stop_waiting: Callable[[], None] = lambda: None  # so that a silent stream is cut too


def open_client(url: httpx.URL, writer: Writer | None, tls: ssl.SSLContext, quiet: float | None) -> httpx.AsyncClient:
    """A client for the server at `url`. `quiet` is how long a stream may be silent; None is for ever."""
    limits = httpx.Limits(max_connections=None, keepalive_expiry=_IDLE_SECONDS)
    network = _Network(verify=tls, limits=limits, proxy=_httpx_proxy(url))
    return httpx.AsyncClient(
        transport=RecordingTransport(network, writer) if writer else network,
        headers={"Accept-Encoding": "identity", "User-Agent": f"ratatoskr/{__version__}"},
        timeout=httpx.Timeout(quiet, connect=min(quiet or _CONNECT_SECONDS, _CONNECT_SECONDS)),
    )


@cache
def tls_context(url: httpx.URL, cacert: Path | None = None) -> ssl.SSLContext:
    if cacert is None and url.scheme == "http":  # loading the usual roots takes longer than a local request
        return ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    return trusting(cacert)


def proxy_for(url: httpx.URL) -> UsersProxy | None:
    return chosen_proxy(url.scheme, Address(url.raw_host.decode(), url.port or PORTS[url.scheme]))


def _httpx_proxy(url: httpx.URL) -> httpx.Proxy | None:
    """httpx does not read the proxy variables when it is given a transport."""
    if (proxy := proxy_for(url)) is None:
        return None
    try:
        return httpx.Proxy(
            f"{proxy.scheme}://{proxy.address}", auth=(proxy.user, proxy.password) if proxy.user else None
        )
    except ValueError:
        raise RatatoskrError(
            "the proxy in the environment is not an http://, https:// or socks5:// URL; "
            "correct or unset HTTPS_PROXY, HTTP_PROXY and ALL_PROXY"
        ) from None


class _Network(httpx.AsyncHTTPTransport):
    """httpx lets the errors of its SOCKS library through as they are."""

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        try:
            return await super().handle_async_request(request)
        except SOCKSError:
            raise httpx.ProxyError(NOT_SOCKS) from None


class RecordingTransport(httpx.AsyncBaseTransport):
    """Stores each request and response. Bodies come out content-decoded, and errors say what happened."""

    def __init__(self, network: httpx.AsyncBaseTransport, writer: Writer) -> None:
        self._network = network
        self._writer = writer

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        writer, handle = self._writer, request.extensions.pop(HANDLE, None) or StreamHandle()
        _load_the_network_backend()
        stream = handle.stream = writer.next_stream()
        method, url, headers = request.method, str(request.url), decode_headers(request.headers.raw)
        writer.append(
            Request(
                writer.now(),
                stream,
                method,
                url,
                headers,
                request.content,
                role=handle.role,
                continues=handle.continues,
            )
        )
        try:
            response = await self._network.handle_async_request(request)
        except (httpx.TransportError, OSError) as error:
            failure = explained(error, request)
            how = "timeout" if isinstance(error, httpx.ReadTimeout) else "error"
            writer.append(Close(writer.now(), stream, how, str(failure)))
            raise failure from error
        except BaseException:
            writer.append(Close(writer.now(), stream, "client-closed", handle.closing))
            raise
        headers = decode_headers(response.headers.raw)
        head = Response(writer.now(), stream, response.status_code, response.reason_phrase, headers)
        head.version = response.http_version
        writer.append(head)
        assert isinstance(response.stream, httpx.AsyncByteStream)
        response.stream = _RecordedBody(response.stream, writer, request, head, handle)
        response.headers.pop("content-encoding", None)
        return response

    async def aclose(self) -> None:
        await self._network.aclose()


def _load_the_network_backend() -> None:
    """Import now what httpcore would import during its first request, where it would count as the server's time."""
    _ = anyio.connect_tcp, anyio.fail_after, anyio.Event(), anyio.Lock(), anyio.EndOfStream
    _ = sniffio.current_async_library(), "".encode("idna")


def explained(error: Exception, request: httpx.Request) -> httpx.TransportError:
    kind = type(error) if isinstance(error, httpx.TransportError) else httpx.ReadError
    return kind(describe_failure(error, request), request=request)


class _RecordedBody(httpx.AsyncByteStream):
    def __init__(
        self, body: httpx.AsyncByteStream, writer: Writer, request: httpx.Request, head: Response, handle: StreamHandle
    ) -> None:
        self._body = body
        self._writer = writer
        self._request = request
        self._stream = head.stream
        self._handle = handle
        self._decoder = BodyDecoder(head.headers)
        self._reads = SocketReads(body, writer.now)
        self._is_closed = False
        handle.stop_waiting = self._reads.interrupt

    async def __aiter__(self) -> AsyncIterator[bytes]:
        try:
            async for pieces in self._reads.stepwise() if self._handle.stepwise else self._reads:
                for data in self._store(pieces):
                    yield data
                if self._handle.cut:
                    break
            if self._handle.cut:
                raise httpx.ReadError("the client broke the connection on purpose")
        except (httpx.TransportError, OSError) as error:
            failure = explained(error, self._request)
            await self._close("timeout" if isinstance(error, httpx.TimeoutException) else "cut", str(failure))
            raise failure from error
        await self._close("complete")

    async def aclose(self) -> None:
        await self._close("client-closed", self._handle.closing)
        await self._body.aclose()

    def _store(self, pieces: list[Piece]) -> Iterator[bytes]:
        chunk = join_pieces(Chunk(None, self._stream, side=self._handle.role != TURN), 0, pieces)
        for record in self._decoder.decode(chunk):
            data = record.data if isinstance(record, Chunk) and not record.undecoded else b""
            self._writer.append(record)
            if data:
                yield data

    async def _close(self, how: Ending, reason: str = "") -> None:
        if self._is_closed:
            return
        self._is_closed = True
        if pieces := self._reads.stop():
            deque(self._store(pieces), maxlen=0)  # it arrived, though nobody will read it
        now = self._writer.now()
        rest = self._decoder.finish(now, complete=how == "complete")
        self._writer.append(*rest, Close(now, self._stream, how, reason))
        await self._reads.stopped()


class SocketReads:
    """Iterate over it for a response body as batches of timed pieces, at most one batch every 5 ms.

    httpx does not say where a socket read ends, but it yields buffered pieces without waiting. So a task pulls them,
    and gives one time to all that come before the event loop runs again. Batching saves a write for each piece.
    """

    def __init__(self, body: AsyncIterable[bytes], now: Callable[[], int]) -> None:
        self._body = body
        self._now = now
        self._pieces: list[Piece] = []
        self._read_at: int | None = None  # while the pieces of one read are being pulled
        self._changed = asyncio.Event()
        self._puller: asyncio.Task[None] | None = None

    async def __aiter__(self) -> AsyncIterator[list[Piece]]:
        loop = asyncio.get_running_loop()
        puller = self._puller = asyncio.create_task(self._pull())
        puller.add_done_callback(lambda task: self._changed.set())
        due = 0.0
        while self._pieces or not puller.done():
            if not self._pieces:
                self._changed.clear()
                await self._changed.wait()
                continue
            if loop.time() < due and not puller.done():
                await asyncio.wait([puller], timeout=due - loop.time())
            due = loop.time() + _SHORTEST_BATCH_SECONDS
            yield self._take()
        if not puller.cancelled():
            puller.result()

    async def stepwise(self) -> AsyncIterator[list[Piece]]:
        """Each piece as a batch of its own, pulled only when it is asked for."""
        async for data in self._body:
            yield [Piece(self._now(), data)]
            await asyncio.sleep(0)

    def interrupt(self) -> None:
        """End the batches with what has come."""
        if self._puller:
            self._puller.cancel()

    def stop(self) -> list[Piece]:
        """Read no more, and give up what came but was not yet taken."""
        self.interrupt()
        return self._take()

    async def stopped(self) -> None:
        if self._puller:
            await asyncio.gather(self._puller, return_exceptions=True)

    def _take(self) -> list[Piece]:
        pieces, self._pieces = self._pieces, []
        return pieces

    async def _pull(self) -> None:
        async for data in self._body:
            if self._read_at is None:
                self._read_at = self._now()
                asyncio.get_running_loop().call_soon(self._end_read)
            self._pieces.append(Piece(self._read_at, data))
            if len(self._pieces) % _MOST_PIECES == 0:
                await asyncio.sleep(0)

    def _end_read(self) -> None:
        self._read_at = None
        self._changed.set()


def describe_failure(error: BaseException, request: httpx.Request) -> str:
    server = request.url.netloc.decode()
    is_connecting = isinstance(error, CANNOT_CONNECT)
    if is_connecting and (proxy := proxy_for(request.url)):
        server += f" through the proxy at {proxy.address}"
    if isinstance(error, httpx.TimeoutException):
        limits = request.extensions["timeout"]
        if not is_connecting:
            return f"nothing came for {limits['read']:g} s"
        answer = "no answer over TLS" if request.url.scheme == "https" else "no answer"
        return f"cannot connect to {server}: {answer} for {limits['connect']:g} s"
    if "without sending complete message body" in str(error):
        return "the server closed the connection before the end of the body"
    if isinstance(error, httpx.LocalProtocolError):  # its message would quote the header, which may be a key
        return "the request is not valid HTTP"
    reason = next(filter(None, map(known_reason, _causes(error))), str(error).rstrip(".") or CLOSED)
    return f"cannot connect to {server}: {reason}" if is_connecting else reason


def describe_refusal(response: httpx.Response, body: bytes = b"") -> str:
    """One line for a response that is not 2xx: its status, and the server's own words."""
    status = f"HTTP {response.status_code} {response.reason_phrase}".rstrip()
    if response.has_redirect_location:
        return f"{status}: it points to {response.headers['location']}, and redirects are not followed"
    said = error_message(jsontext.value_or_text(body)).strip()
    if said.startswith("<") and "html" in response.headers.get("content-type", ""):
        said = " ".join(html.unescape(_MARKUP.sub(" ", said)).split())
    return status if said in ("", response.reason_phrase) else f"{status}: {safe_line(said, _QUOTED)}"


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.exceptions[0] if isinstance(error, BaseExceptionGroup) else error.__cause__ or error.__context__
