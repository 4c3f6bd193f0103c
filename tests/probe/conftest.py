"""Each test runs a small program behind a real proxy, against servers on loopback."""

import os
import socket
import ssl
import subprocess
import sys
import threading
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from textwrap import dedent

import pytest

from ratatoskr.core.records import Raised, Request
from ratatoskr.server.proxy.run import ForwardProxy
from ratatoskr.server.proxy.scope import Scope
from tests.server.proxy.rig import CA, notes, stored
from tests.support import PATIENCE


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    wbufsize = -1

    def do_GET(self):
        self.server.heads.append(dict(self.headers))
        self.send_response(200)
        self.send_header("Content-Length", "3")
        self.end_headers()
        self.wfile.write(b"oak")

    def log_message(self, *args):
        pass


class Program:
    """A program in a folder of its own. $URL and $TLS_URL name servers, and $CLOSED a port that nobody listens on."""

    def __init__(self, folder, cleanup):
        self.folder, self.heads, self._cleanup = folder, [], cleanup
        self.cacert = folder / "ca.pem"
        CA.cert_pem.write_to_path(self.cacert)
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        CA.issue_cert("localhost").configure_cert(context)
        closed = cleanup.enter_context(socket.socket())
        closed.bind(("127.0.0.1", 0))
        self.url, self.tls_url = f"http://127.0.0.1:{self._serve(None)}", f"https://localhost:{self._serve(context)}"
        self.variables = {"URL": self.url, "TLS_URL": self.tls_url, "CLOSED": str(closed.getsockname()[1])}

    def _serve(self, tls):
        server = self._cleanup.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Handler))
        server.heads, server.handle_error = self.heads, lambda *args: None
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True, do_handshake_on_connect=False)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        self._cleanup.callback(server.shutdown)
        return server.server_port

    def run(self, source, name="app.py", command=None, **options):
        """Returns what the program printed."""
        self.source = dedent(source)
        (self.folder / name).write_text(self.source)
        with ForwardProxy(Scope(cacert=self.cacert, **options), None) as self.proxy:
            variables = {**os.environ, **self.variables, **self.proxy.variables}
            done = subprocess.run(
                [*(command or [sys.executable if name.endswith(".py") else "node"]), name],
                env={name: value for name, value in variables.items() if value is not None},
                capture_output=True,
                text=True,
                timeout=3 * PATIENCE,
            )
        assert notes(self.proxy.path, "task-failed") == []
        self.stderr = done.stderr
        self.requests, self.exceptions = stored(self.proxy.path, Request), stored(self.proxy.path, Raised)
        return done.stdout

    def line_of(self, record):
        """The text of the program's innermost line in a request or an exception."""
        frame = next(frame for frame in record.frames if not frame.library)
        assert frame.file.startswith("app.")
        return self.source.splitlines()[frame.line - 1].strip()


@pytest.fixture
def program(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with ExitStack() as cleanup:
        yield Program(tmp_path, cleanup)


@pytest.fixture
def database():
    """A server that speaks first, and not in HTTP. Gives its port."""
    with socket.create_server(("127.0.0.1", 0)) as listener:

        def greet():
            with listener.accept()[0] as client:
                client.sendall(b"ready")

        threading.Thread(target=greet, daemon=True).start()
        yield listener.getsockname()[1]
