"""Ways to ask a stub."""

import socket
from contextlib import contextmanager
from urllib.parse import urlsplit

import httpx

from ratatoskr.core.records import Header
from ratatoskr.recording.packing import in_temporary_file
from ratatoskr.server.stub.script import parse_script
from ratatoskr.server.stub.server import StubServer

CHAT = "/v1/chat/completions"


def recorded(records, origin="proxy"):
    return in_temporary_file(Header(origin=origin), records, "chat.sse.zst")


@contextmanager
def serving(*sources, speed=0, **options):
    """A stub and a client of it. A string is a script's text, and a list is a recording's records."""
    sources = [parse_script(s) if isinstance(s, str) else recorded(s) if isinstance(s, list) else s for s in sources]
    with StubServer(sources, speed=speed, **options) as stub, client_of(stub.url) as client:
        yield stub, client


def client_of(url):
    return httpx.Client(base_url=url, timeout=30, verify=False)  # loading certificates is most of a test's time


def connect(stub):
    return socket.create_connection(("127.0.0.1", urlsplit(stub.url).port), timeout=30)


def on_the_wire(stub, request=f"POST {CHAT} HTTP/1.1\r\nConnection: close\r\n\r\n"):
    """Every byte that the stub sends, as its head and the rest."""
    with connect(stub) as connection, connection.makefile("rb") as reply:
        connection.sendall(request.encode())
        head, _, body = reply.read().partition(b"\r\n\r\n")
    return head.decode("latin-1").split("\r\n"), body


def chunked(*chunks):
    return b"".join(b"%x\r\n%s\r\n" % (len(chunk), chunk) for chunk in chunks)
