"""A test plays both the client and the upstream over raw sockets, with a proxy between them."""

import base64
import socket
import ssl
import struct
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import pytest
import trustme

from ratatoskr.core.records import Chunk, Close, Note, Request, RequestChunk
from ratatoskr.recording.reader import RecordingReader
from tests.support import PATIENCE, wait_for

CA = trustme.CA()
GET = b"GET /s HTTP/1.1\r\nHost: localhost\r\n\r\n"
STREAM_HEAD = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
OK = b"HTTP/1.1 200 OK\r\nContent-Length: 3\r\n\r\noak"
END = b"0\r\n\r\n"
PROBE = b"Ratatoskr-Probe: 1\r\n"


def chunked(*pieces):
    return b"".join(b"%x\r\n%b\r\n" % (len(piece), piece) for piece in pieces)


class Peer:
    def __init__(self, connection):
        self.socket = connection
        connection.settimeout(PATIENCE)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def send(self, data):
        self.socket.sendall(data)
        return self

    def read(self, size):
        data = bytearray()
        while len(data) < size and (more := self.socket.recv(min(size - len(data), 1 << 20))):
            data += more
        return bytes(data)

    def expect(self, data):
        assert self.read(len(data)) == data

    def head(self):
        data = b""
        while not data.endswith(b"\r\n\r\n"):
            byte = self.read(1)
            assert byte, f"closed after {data}"
            data += byte
        return data

    def rest(self):
        """All that comes before an orderly close."""
        return self.read(1 << 40)

    def expect_reset(self):
        with pytest.raises(ConnectionResetError):
            self.read(1)

    def close(self):
        self.socket.close()

    def reset(self):
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.close()


class Sockets:
    """A listening socket, and the connections that a test opens."""

    def __init__(self, cleanup):
        self._cleanup = cleanup
        self.listener = cleanup.enter_context(socket.create_server(("127.0.0.1", 0)))
        self.listener.settimeout(PATIENCE)
        self.port = self.listener.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"

    def accept(self):
        return self.keep(self.listener.accept()[0])

    def connect(self, url):
        return self.keep(socket.create_connection(("127.0.0.1", int(url.rpartition(":")[2]))))

    def keep(self, connection):
        return Peer(self._cleanup.enter_context(connection))

    def open(self, url, request=GET):
        """The client and the upstream, once the request's head has passed from one to the other."""
        client = self.connect(url).send(request)
        upstream = self.accept()
        upstream.head()
        return client, upstream

    def nobody_came(self):
        self.listener.settimeout(0.05)
        try:
            self.accept()
        except TimeoutError:
            return True
        finally:
            self.listener.settimeout(PATIENCE)
        return False


def secured(sockets, peer, name="localhost"):
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    CA.issue_cert(name).configure_cert(context)
    return sockets.keep(context.wrap_socket(peer.socket, server_side=True))


def in_background(function, *arguments):
    pool = ThreadPoolExecutor(1)
    future = pool.submit(function, *arguments)
    pool.shutdown(wait=False)
    return future


def login(proxy):
    url = urlsplit(proxy.variables["HTTPS_PROXY"])
    return b"Proxy-Authorization: Basic %b\r\n" % base64.b64encode(f"{url.username}:{url.password}".encode())


def ask_for_tunnel(sockets, proxy, host="localhost", port=None, headers=b""):
    line = f"CONNECT {host}:{port or sockets.port} HTTP/1.1\r\n".encode()
    return sockets.connect(proxy.url).send(line + login(proxy) + headers + b"\r\n")


def tunnel(sockets, proxy, *where):
    client = ask_for_tunnel(sockets, proxy, *where)
    assert client.head().startswith(b"HTTP/1.1 200")
    return client


def decrypted(sockets, client, cafile):
    context = ssl.create_default_context(cafile=cafile)
    context.verify_flags |= ssl.VERIFY_X509_STRICT
    return sockets.keep(context.wrap_socket(client.socket, server_hostname="localhost"))


def relay(sender, receiver, data):
    sender.send(data)
    receiver.expect(data)


def stored(path, kind, stream=None):
    with RecordingReader.open(path) as reader:
        return [r for r in reader.records() if isinstance(r, kind) and stream in (None, getattr(r, "stream", None))]


def body(path, stream=0):
    return b"".join(chunk.data for chunk in stored(path, Chunk, stream))


def request_body(path, stream=0):
    parts = stored(path, Request | RequestChunk, stream)
    assert [part.more for part in parts] == [True] * (len(parts) - 1) + [False]
    return b"".join(part.body if isinstance(part, Request) else part.data for part in parts)


def ending(path, stream=0):
    (close,) = wait_for(lambda: stored(path, Close, stream))
    return close


def notes(path, kind):
    return [note.text for note in stored(path, Note) if note.kind == kind]
