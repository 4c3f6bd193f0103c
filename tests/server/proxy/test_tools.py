"""Tools' traffic under `run`, and the rule that a program which works without `run` works with it.

Real clients talk to servers on loopback. Where a test sets `client_trusts`, it plays the probe's part.
"""

import gzip
import hashlib
import os
import shutil
import socket
import ssl
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest
import urllib3

from ratatoskr import open_recording
from ratatoskr.core.records import Gap, Note, Request
from ratatoskr.core.wire.tls import ClientHello, read_client_hello
from ratatoskr.server.proxy.child import Child
from tests.server.proxy.rig import (
    CA,
    GET,
    OK,
    PROBE,
    ask_for_tunnel,
    body,
    ending,
    login,
    notes,
    relay,
    request_body,
    stored,
    tunnel,
)
from tests.support import wait_for

LEAF = CA.issue_cert("localhost")
needs_curl = pytest.mark.skipif(not shutil.which("curl"), reason="curl is not installed")


class Shop(BaseHTTPRequestHandler):
    def do_GET(self):
        self.wfile.write(OK)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def shop():
    """Starts an HTTPS server with a certificate from the tests' own CA, and gives its URL."""
    servers = []

    def shop(verify_mode=ssl.CERT_NONE, version=ssl.TLSVersion.TLSv1_3):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        LEAF.configure_cert(context)
        CA.configure_trust(context)
        context.verify_mode, context.maximum_version = verify_mode, version
        servers.append(server := ThreadingHTTPServer(("127.0.0.1", 0), Shop))
        server.socket = context.wrap_socket(server.socket, server_side=True)
        server.handle_error = lambda *arguments: None
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        return f"https://localhost:{server.server_port}/stock"

    yield shop
    for server in servers:
        server.shutdown()
        server.server_close()


@pytest.fixture
def closed_port():
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        yield deaf.getsockname()[1]


def get(proxy, url, context=None):
    context = context or ssl.create_default_context(cafile=proxy.variables["SSL_CERT_FILE"])
    return httpx.get(url, proxy=proxy.variables["HTTPS_PROXY"], verify=context, trust_env=False).text


def curl(proxy, *arguments):
    variables = {name: value for name, value in (os.environ | proxy.variables).items() if value is not None}
    return subprocess.run(["curl", "-qs", *arguments], env=variables, capture_output=True, text=True)


def reasons(proxy):
    return [note.data for note in stored(proxy.path, Note) if note.kind == "tunnelled"]


def vouched_for(proxy, answer=True):
    proxy.routes.client_trusts = lambda port: answer
    return proxy


def hello_offering(*protocols, name="localhost"):
    context, sent = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), ssl.MemoryBIO()
    if protocols:
        context.set_alpn_protocols(protocols)
    with pytest.raises(ssl.SSLWantReadError):
        context.wrap_bio(ssl.MemoryBIO(), sent, server_hostname=name).do_handshake()
    return sent.read()


def test_plain_http_is_recorded_as_a_tools_and_gets_no_fault(sockets, forward):
    proxy = forward([], faults=["status=500"])
    direct = sockets.connect(proxy.url).send(b"HEAD %b/s HTTP/1.1\r\n%b\r\n" % (sockets.url.encode(), login(proxy)))
    sockets.accept().expect(b"HEAD /s HTTP/1.1\r\n\r\n")
    direct.close()
    client, server = tunnel(sockets, proxy), sockets.accept()
    relay(client, server, GET)
    relay(server, client, OK)
    marks = [(request.tool, request.role, request.server_process) for request in stored(proxy.path, Request)]
    assert marks == [(True, "turn", None)] * 2 and body(proxy.path, 1) == b"oak"


@pytest.mark.parametrize(
    ("trusts", "opened", "why"),
    [(True, [], []), (None, ["*"], []), (None, [], ["unknown-trust"]), (False, ["*"], ["own-trust"])],
)
def test_a_tools_tls_is_opened_only_for_a_client_known_to_trust_us(forward, shop, trusts, opened, why):
    assert get(proxy := vouched_for(forward([], opened=opened), trusts), shop()) == "oak"
    assert reasons(proxy) == why
    assert [request.tool for request in stored(proxy.path, Request)] == ([] if why else [True])


@pytest.mark.parametrize("hosts", [[], ["localhost"]])
def test_a_private_ca_works(forward, shop, cacert, hosts):
    proxy, url = vouched_for(forward(hosts, cacert=None)), shop()
    assert [get(proxy, url, ssl.create_default_context(cafile=cacert)) for _ in range(2)] == ["oak", "oak"]
    assert reasons(proxy) == ["server"] and not stored(proxy.path, Request)
    assert ["pass --cacert FILE" in warning for warning in proxy.warnings] == [True for _ in hosts]


@pytest.mark.parametrize("variable", ["SSL_CERT_DIR", "REQUESTS_CA_BUNDLE", "NODE_EXTRA_CA_CERTS"])
@pytest.mark.parametrize("trusts", [True, None])
def test_a_private_ca_in_the_users_variables_is_kept(forward, shop, cacert, monkeypatch, variable, trusts):
    monkeypatch.setenv(variable, str(cacert if variable.startswith("NODE") else cacert.parent))
    assert get(proxy := vouched_for(forward([], cacert=None), trusts), shop()) == "oak"
    assert len(stored(proxy.path, Request)) == (1 if trusts else 0)


def test_a_server_that_nobody_trusts_is_still_refused_by_the_client(forward, shop):
    with pytest.raises(httpx.ConnectError, match="CERTIFICATE_VERIFY_FAILED"):
        get(vouched_for(forward([], cacert=None)), shop())


@pytest.mark.parametrize("version", [ssl.TLSVersion.TLSv1_2, ssl.TLSVersion.TLSv1_3])
@pytest.mark.parametrize("mode", [ssl.CERT_REQUIRED, ssl.CERT_OPTIONAL])
def test_a_client_certificate_reaches_its_server(forward, shop, cacert, mode, version):
    context = ssl.create_default_context(cafile=cacert)
    CA.issue_cert("client.test").configure_cert(context)
    assert get(proxy := forward(["localhost"]), shop(mode, version), context) == "oak"
    assert reasons(proxy) == ["server"]


def test_a_pinned_certificate_works(forward, shop):
    proxy, der = forward([]), ssl.PEM_cert_to_DER_cert(LEAF.cert_chain_pems[0].bytes().decode())
    headers = dict([login(proxy).decode().strip().split(": ")])
    pin, bundle = hashlib.sha256(der).hexdigest(), proxy.variables["SSL_CERT_FILE"]
    with urllib3.ProxyManager(proxy.url, proxy_headers=headers, assert_fingerprint=pin, ca_certs=bundle) as pool:
        assert pool.request("GET", shop(), retries=False).data == b"oak"


PINNED = """
import aiohttp, asyncio, sys
async def main():
    async with aiohttp.ClientSession() as session:
        for check in (aiohttp.Fingerprint(bytes.fromhex(sys.argv[2])), True):
            print(await (await session.get(sys.argv[1], ssl=check)).text())
asyncio.run(main())
"""


def test_the_probe_keeps_aiohttps_pin_working_even_for_a_model(forward, shop, capfd):
    proxy, der = forward(["localhost"]), ssl.PEM_cert_to_DER_cert(LEAF.cert_chain_pems[0].bytes().decode())
    assert proxy.run(Child([sys.executable, "-c", PINNED, shop(), hashlib.sha256(der).hexdigest()])) == 0
    assert capfd.readouterr().out.split() == ["oak", "oak"]
    assert reasons(proxy) == ["own-trust"] and len(stored(proxy.path, Request)) == 1


@needs_curl
def test_a_client_that_refused_our_certificate_is_passed_on_at_its_next_try(forward, shop, cacert):
    proxy, url = forward(["localhost"]), shop()
    assert curl(proxy, "--cacert", cacert, url).returncode == 60
    assert "refused our certificate" in next(iter(wait_for(lambda: proxy.warnings)))
    assert curl(proxy, "--cacert", cacert, url).stdout == "oak" and reasons(proxy) == ["own-trust"]


def test_a_run_that_outlives_its_ca_passes_tls_on(forward, shop, monkeypatch):
    monkeypatch.setattr("ratatoskr.server.net.authority.Authority.has_expired", True)
    assert get(proxy := forward(["localhost"]), shop()) == "oak" and reasons(proxy) == ["expired"]


@pytest.mark.parametrize(
    ("hosts", "start", "why"),
    [
        (["localhost"], hello_offering("grpc-exp", "h2"), "http2"),
        (["localhost"], b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", "http2"),
        ([], hello_offering("http/1.1", "h2"), "http2"),
        ([], hello_offering("postgresql"), "not-http"),
        ([], hello_offering(name="another.test"), "odd-hello"),
    ],
    ids=["grpc", "plain-grpc", "either-version", "postgres", "another-name"],
)
def test_what_the_relay_cannot_speak_reaches_the_server_untouched(sockets, forward, hosts, start, why):
    relay(tunnel(sockets, proxy := vouched_for(forward(hosts))), sockets.accept(), start)
    assert reasons(proxy) == [why] and len(notes(proxy.path, "not-recorded")) == len(hosts)


def test_a_client_hello_is_read_only_once_it_is_whole():
    hello = hello_offering("h2", "http/1.1", name="Shop.test")
    assert read_client_hello(hello) == ClientHello("shop.test", ("h2", "http/1.1"))
    assert not any(read_client_hello(hello[:size]) for size in range(len(hello)))


@pytest.mark.parametrize(("scheme", "error"), [("http", httpx.ReadError), ("https", httpx.ConnectError)])
@pytest.mark.parametrize("hosts", [[], ["127.0.0.1"]])
def test_a_closed_port_is_a_connection_error(forward, closed_port, hosts, scheme, error):
    with pytest.raises(error):
        get(proxy := forward(hosts), f"{scheme}://127.0.0.1:{closed_port}/")
    assert ending(proxy.path).reason.endswith(f"{closed_port}: connection refused")
    assert stored(proxy.path, Request)[0].tool == (not hosts)


def test_the_probe_is_told_why_a_connection_failed(sockets, forward, closed_port, monkeypatch):
    proxy = forward([])
    assert b"Ratatoskr-Failure: refused\r\n" in ask_for_tunnel(sockets, proxy, "127.0.0.1", closed_port, PROBE).head()
    look_up = socket.getaddrinfo
    monkeypatch.setattr(socket, "getaddrinfo", lambda *given: look_up(*given[:4], 0, socket.AI_NUMERICHOST))
    assert b"Ratatoskr-Failure: unknown-host\r\n" in ask_for_tunnel(sockets, proxy, "no.invalid", 80, PROBE).head()
    with pytest.raises(httpx.ConnectError):
        get(proxy, "https://no.invalid/")


def test_a_client_that_gives_up_on_connecting_is_recorded(sockets, forward, monkeypatch):
    monkeypatch.setenv("https_proxy", sockets.url)  # which never answers
    client = ask_for_tunnel(sockets, proxy := forward([]), "far.test", 443)
    sockets.accept().head()
    client.close()
    assert ending(proxy.path).reason == "cannot reach far.test:443: the client gave up waiting for a connection"


@pytest.mark.parametrize("coding", ["identity", "gzip"])
@pytest.mark.parametrize(("hosts", "is_cut"), [([], True), (["localhost"], False)])
def test_a_tools_large_bodies_pass_whole_and_are_stored_in_part(sockets, forward, monkeypatch, coding, hosts, is_cut):
    monkeypatch.setattr("ratatoskr.server.proxy.exchange.TOOL_BODY_BYTES", 1000)
    client, server = tunnel(sockets, proxy := forward(hosts)), sockets.accept()
    start, rest = b'{"items": [' + b"1, " * 200, b"2, " * 1000 + b"3]}"
    pieces = [gzip.compress(piece) if coding == "gzip" else piece for piece in (start, rest)]
    head = f"Content-Type: application/json\r\nContent-Encoding: {coding}\r\nContent-Length: {sum(map(len, pieces))}"
    for sender, receiver, line in ((client, server, "POST /s HTTP/1.1"), (server, client, "HTTP/1.1 200 OK")):
        relay(sender, receiver, f"{line}\r\n{head}\r\n\r\n".encode() + pieces[0])
        relay(sender, receiver, pieces[1])
    proxy.close()
    assert request_body(proxy.path) == body(proxy.path) == (start if is_cut else start + rest)
    assert [(gap.size, gap.by_limit) for gap in stored(proxy.path, Gap)] == ([(len(rest), True)] if is_cut else [])
    assert bool(notes(proxy.path, "long-request")) == is_cut
    with open_recording(proxy.path) as recording:
        assert [finding.code for finding in recording.findings() if finding.severity != "note"] == []


GATEWAY = """
import http.server, os, sys, urllib.request
class Gateway(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        answer = urllib.request.urlopen(sys.argv[1]).read()
        self.wfile.write(b"HTTP/1.0 200 OK\\r\\n\\r\\n" + answer)
server = http.server.HTTPServer(("127.0.0.1", 0), Gateway)
if sys.argv[2] == "orphan" and os.fork():
    os._exit(0)
first = os.getpid()
if sys.argv[2] == "worker" and os.fork():
    os.wait()
else:
    print(first, server.server_port, flush=True)
    server.handle_request()
"""


@pytest.mark.parametrize("how", ["child", "orphan", "worker"])
def test_the_commands_own_server_is_marked_on_both_sides(sockets, forward, how):
    proxy = forward([])
    child = Child([sys.executable, "-S", "-c", GATEWAY, sockets.url, how])
    with child.start_with(proxy.variables, stdout=subprocess.PIPE) as gateway:
        pid, port = map(int, gateway.stdout.readline().split())
        if how == "orphan":
            gateway.wait()
        client = tunnel(sockets, proxy, "127.0.0.1", port).send(GET)
        (server := sockets.accept()).head()
        server.send(OK)
        assert client.rest().endswith(b"oak")
    marks = [(request.process, request.server_process) for request in stored(proxy.path, Request)]
    assert marks == [(None, pid), (pid, None)]
