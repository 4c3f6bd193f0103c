"""Bring HTTP and WebSocket clients to the proxy, and report which code sends each request.

Clients connect through a handful of functions, such as `socket.create_connection`. When the caller of one is an HTTP
library, it gets a tunnel through the proxy. Any other caller, such as a database driver, connects as it always did. The
proxy reaches the server before it accepts a tunnel, so a closed port raises the usual error in the usual place.

In a rerun those other callers get a tunnel too, so that the proxy can stop any that turn out to speak HTTP.
"""

from __future__ import annotations

import errno
import os
import sys
from contextvars import ContextVar

from . import exceptions, reports, stacks, trust
from .patching import never_fails, replacing, when_imported, when_loop_is_imported
from .reports import PROXY

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    Address = tuple[str, int]

# These match http.client, httpx, httpcore, aiohttp, urllib3 and websockets, and the copies of them inside SDKs.
_WORDS_OF_CLIENTS = ("http", "urllib", "websocket")
_OTHER_CLIENTS = ("requests", "botocore")
_ERROR_NUMBERS = {"refused": errno.ECONNREFUSED, "timeout": errno.ETIMEDOUT, "unreachable": errno.EHOSTUNREACH}
_END_OF_HEAD, _READ_BYTES = b"\r\n\r\n", 4096
_MOST_DIRECT = 100

_aiohttp_server: ContextVar[Address | None] = ContextVar("ratatoskr_server", default=None)
_reached_directly: set[Address] = set()


def bring_to_proxy() -> None:
    for name in ("socket", "gevent.socket", "urllib3.util.connection"):
        when_imported(name, _divert_blocking)
    when_loop_is_imported(_divert_loop)
    when_imported("aiohttp.connector", _divert_aiohttp)
    for name in ("httpcore", "httpcore2"):
        when_imported(name, _divert_httpcore)
        when_imported(name, _watch_httpcore)
    when_imported("http.client", _watch_http_client)
    when_imported("aiohttp.connector", _watch_aiohttp)
    when_imported("urllib.request", _hide_proxy_variables)
    when_imported("socket", _divert_the_rest if reports.IS_SEALED else _watch_direct_connections)


def _caller() -> Any:
    """The frame that called the replaced function, directly or through asyncio."""
    frame: Any = sys._getframe(1).f_back or sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("asyncio."):
        frame = frame.f_back
    return frame


@never_fails
def _is_http_client(frame: Any) -> bool:
    module = frame.f_globals["__name__"]
    if stacks.is_own(frame.f_code.co_filename):
        return False
    return module.partition(".")[0] in _OTHER_CLIENTS or any(word in module for word in _WORDS_OF_CLIENTS)


@never_fails
def _server_at(address: Any) -> Address:
    """The host in ASCII, and the port. An address that is not valid gives None, and is left for Python to refuse."""
    host, port = address
    return host.strip("[]").encode("idna").decode(), int(port)


def _tunnel_request(server: Address, is_http: bool) -> bytes:
    host, port = server
    target = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    lines = [f"CONNECT {target} HTTP/1.1", f"Host: {target}", f"Proxy-Authorization: {reports.LOGIN}"]
    return "\r\n".join([*lines, "Ratatoskr-Probe: " + ("http" if is_http else "any")]).encode() + _END_OF_HEAD


def _check_answer(answer: bytes) -> None:
    """Raise the error that connecting to the server would have raised, if the proxy could not reach it."""
    if answer.startswith(b"HTTP/1.1 200"):
        return
    failure = answer.decode("latin-1").lower().partition("\r\nratatoskr-failure: ")[2].partition("\r\n")[0]
    if failure == "unknown-host":
        import socket

        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
    number = _ERROR_NUMBERS.get(failure, errno.EHOSTUNREACH)
    raise OSError(number, os.strerror(number))


def _answer_size(is_http: bool) -> int:
    """How much of the proxy's answer to read at once. In another protocol, the server's greeting may follow it."""
    return _READ_BYTES if is_http else 1


def _enter_tunnel(connection: Any, server: Address, is_http: bool = True) -> None:
    connection.sendall(_tunnel_request(server, is_http))
    answer = b""
    while _END_OF_HEAD not in answer and (more := connection.recv(_answer_size(is_http))):
        answer += more
    _check_answer(answer)


async def _enter_tunnel_async(send: Any, receive: Any, server: Address, is_http: bool = True) -> None:
    await send(_tunnel_request(server, is_http))
    answer = b""
    while _END_OF_HEAD not in answer and (more := await receive(_answer_size(is_http))):
        answer += more
    _check_answer(answer)


async def _open_tunnel_on(loop: Any, server: Address, is_http: bool = True) -> Any:
    """A socket that leads to the server, or None if the proxy has gone."""
    import socket

    connection = socket.socket()
    try:
        connection.setblocking(False)
        try:
            await loop.sock_connect(connection, PROXY)
        except OSError:
            connection.close()
            return None
        await _enter_tunnel_async(
            lambda data: loop.sock_sendall(connection, data),
            lambda size: loop.sock_recv(connection, size),
            server,
            is_http,
        )
    except BaseException:
        connection.close()
        raise
    if is_http:
        _tunnel_opened(connection, server)
    return connection


@never_fails
def _tunnel_opened(connection: Any, server: Address, caller: Any = None) -> None:
    pins = caller and getattr(caller.f_locals.get("self"), "assert_fingerprint", None)  # urllib3's option
    trust.expect_handshake(server[0], connection.getsockname()[1], is_pinned=bool(pins))
    _report_request(connection)


@never_fails
def _report_request(connection: Any) -> None:
    """Say which code sends the next request on this socket."""
    if connection is not None and connection.getpeername() == PROXY:
        frames = stacks.as_reported(stacks.own_frames())
        reports.report("request", port=connection.getsockname()[1], frames=frames, **reports.circumstances())
        exceptions.request_was_sent()


def _divert_blocking(module: Any) -> None:
    original = module.create_connection

    @replacing(module, "create_connection")
    def create_connection(address: Any, *args: Any, **options: Any) -> Any:
        caller, server = _caller(), _server_at(address)
        if server in (None, PROXY) or not _is_http_client(caller):
            connection = original(address, *args, **options)
            _report_request(connection)
            return connection
        try:
            connection = original(PROXY, *args, **options)
        except OSError:  # this process has outlived the run
            connection = None
        if connection is None:
            return original(address, *args, **options)
        try:
            _enter_tunnel(connection, server)
        except BaseException:
            connection.close()
            raise
        _tunnel_opened(connection, server, caller)
        return connection


def _divert_loop(loop_class: Any) -> None:
    original = loop_class.create_connection

    @replacing(loop_class, "create_connection")
    async def create_connection(
        loop: Any, protocol_factory: Any, host: Any = None, port: Any = None, **options: Any
    ) -> Any:
        server, connection = host and _server_at((host, port)), None
        is_http = bool(_is_http_client(_caller()))
        if server and server != PROXY and (is_http or reports.IS_SEALED):
            connection = await _open_tunnel_on(loop, server, is_http)
        if connection is None:
            transport, protocol = await original(loop, protocol_factory, host, port, **options)
            if server:  # uvloop connects without `socket.connect`, where other direct connections are seen
                _report_direct(transport.get_extra_info("socket"), transport.get_extra_info("peername"))
            return transport, protocol
        if options.get("ssl") and options.get("server_hostname") is None:
            options["server_hostname"] = host
        return await original(loop, protocol_factory, **{**options, "sock": connection})


def _divert_aiohttp(module: Any) -> None:
    """aiohttp looks a name up and then connects to its addresses. The proxy needs the name, and does the looking up."""
    import socket

    dialer, connector_class = module.aiohappyeyeballs, module.TCPConnector
    resolve, start = connector_class._resolve_host, dialer.start_connection

    @replacing(connector_class, "_resolve_host")
    async def resolve_host(connector: Any, host: str, port: int, *args: Any, **options: Any) -> Any:
        # A connector or resolver of the program's own may forbid a name, or give it another address.
        is_usual = type(connector) is connector_class and type(connector._resolver).__module__ == "aiohttp.resolver"
        if not is_usual or (host, port) == PROXY:
            return await resolve(connector, host, port, *args, **options)
        _aiohttp_server.set((host, port))
        return [
            {"hostname": host, "host": PROXY[0], "port": PROXY[1], "family": socket.AF_INET, "proto": 0, "flags": 0}
        ]

    @replacing(dialer, "start_connection")
    async def start_connection(addr_infos: Any, **options: Any) -> Any:
        if (server := _aiohttp_server.get()) and addr_infos[0][4] == PROXY:
            _aiohttp_server.set(None)
            loop = sys.modules["asyncio"].get_running_loop()
            if connection := await _open_tunnel_on(loop, server):
                return connection
            addr_infos = await loop.getaddrinfo(*server, type=socket.SOCK_STREAM)
        return await start(addr_infos, **options)


def _divert_httpcore(httpcore: Any) -> None:
    """Its asynchronous half connects through anyio or trio, in tasks whose stacks do not show who asked."""
    backend_class = httpcore._backends.auto.AutoBackend
    original = backend_class.connect_tcp

    @replacing(backend_class, "connect_tcp")
    async def connect_tcp(backend: Any, host: str, port: int, timeout: Any = None, *args: Any, **options: Any) -> Any:
        server, stream = _server_at((host, port)), None
        if server not in (None, PROXY):
            try:  # noqa: SIM105
                stream = await original(backend, *PROXY, timeout, *args, **options)
            except httpcore.ConnectError:  # this process has outlived the run
                pass
        if stream is None:
            return await original(backend, host, port, timeout, *args, **options)
        try:
            await _enter_tunnel_async(stream.write, lambda size: stream.read(size, timeout), server)
        except BaseException as error:
            await stream.aclose()
            if isinstance(error, (httpcore.ReadTimeout, TimeoutError)):
                raise httpcore.ConnectTimeout(str(error)) from error
            if isinstance(error, (httpcore.NetworkError, OSError)):
                raise httpcore.ConnectError(str(error)) from error
            raise
        _tunnel_opened(stream.get_extra_info("socket"), server)
        return stream


# A tunnel's first request is reported when it opens. These three report the requests on connections that are reused.


def _watch_http_client(module: Any) -> None:
    original = module.HTTPConnection.putrequest

    @replacing(module.HTTPConnection, "putrequest")
    def putrequest(connection: Any, *args: Any, **options: Any) -> Any:
        _report_request(getattr(connection, "sock", None))
        return original(connection, *args, **options)


def _watch_httpcore(httpcore: Any) -> None:
    socket_of = never_fails(lambda connection: connection._network_stream.get_extra_info("socket"))
    blocking, awaitable = httpcore.HTTP11Connection.handle_request, httpcore.AsyncHTTP11Connection.handle_async_request

    @replacing(httpcore.HTTP11Connection, "handle_request")
    def handle_request(connection: Any, request: Any) -> Any:
        _report_request(socket_of(connection))
        return blocking(connection, request)

    @replacing(httpcore.AsyncHTTP11Connection, "handle_async_request")
    async def handle_async_request(connection: Any, request: Any) -> Any:
        _report_request(socket_of(connection))
        return await awaitable(connection, request)


def _watch_aiohttp(module: Any) -> None:
    socket_of = never_fails(lambda connection: connection.transport.get_extra_info("socket"))
    original = module.BaseConnector.connect

    @replacing(module.BaseConnector, "connect")
    async def connect(*args: Any, **options: Any) -> Any:
        connection = await original(*args, **options)
        _report_request(socket_of(connection))
        return connection


def _hide_proxy_variables(module: Any) -> None:
    """A client that knows of a proxy takes a closed port for the proxy's failure. Child processes still need them."""
    original, ours = module.getproxies, "@{}:{}".format(*PROXY)

    @replacing(module, "getproxies")
    def getproxies() -> Any:
        if not _is_http_client(_caller()):
            return original()
        return {scheme: url for scheme, url in original().items() if not url.endswith(ours)}


def _divert_the_rest(module: Any) -> None:
    original = module.socket.connect
    proxy_in = {module.AF_INET: PROXY, module.AF_INET6: ("::ffff:" + PROXY[0], PROXY[1])}

    @replacing(module.socket, "connect")
    def connect(connection: Any, address: Any) -> None:
        is_tcp = connection.family in proxy_in and connection.type == module.SOCK_STREAM
        server = _server_at(address[:2]) if is_tcp and isinstance(address, tuple) else None
        if server is None or server[1] == PROXY[1] or "socketpair" in sys._getframe(1).f_code.co_name:
            original(connection, address)
            return
        timeout = connection.gettimeout()
        connection.settimeout(timeout or None)  # a socket that does not block has to for this exchange
        try:
            original(connection, proxy_in[connection.family])
            beneath_tls = super(module.socket, connection)
            _enter_tunnel(beneath_tls, (server[0] or PROXY[0], server[1]), is_http=False)
        finally:
            connection.settimeout(timeout)


def _watch_direct_connections(module: Any) -> None:
    original = module.socket.connect

    @replacing(module.socket, "connect")
    def connect(connection: Any, address: Any) -> None:
        try:
            original(connection, address)
        except BlockingIOError:  # it is under way
            if "socketpair" not in sys._getframe(1).f_code.co_name:  # which on Windows connects to itself
                _report_direct(connection, address)
            raise
        _report_direct(connection, address)


@never_fails
def _report_direct(connection: Any, address: Any) -> None:
    """Say that something went around the proxy, so that it is listed."""
    if not isinstance(address, tuple) or connection.type != sys.modules["socket"].SOCK_STREAM:
        return
    if address[:2] not in (PROXY, *_reached_directly) and len(_reached_directly) < _MOST_DIRECT:
        _reached_directly.add(address[:2])
        reports.report("direct", host=address[0], port=address[1])
