"""The forward proxy. A test plays the command and the servers over raw sockets, all on loopback."""

import os
import signal
import subprocess
import sys
from datetime import UTC, datetime
from urllib.parse import urlsplit

import pytest
from cryptography import x509

from ratatoskr import open_recording, start_stub
from ratatoskr.core.errors import RatatoskrError
from ratatoskr.core.records import Record, Request
from ratatoskr.dialects.hosts import is_base_url_variable, is_housekeeping
from ratatoskr.server.net.authority import Authority
from ratatoskr.server.proxy.child import Child, outer_url
from ratatoskr.server.proxy.run import summary
from ratatoskr.server.proxy.scope import Scope
from tests.server.proxy.rig import (
    GET,
    OK,
    PROBE,
    STREAM_HEAD,
    Sockets,
    body,
    chunked,
    decrypted,
    ending,
    in_background,
    login,
    notes,
    relay,
    secured,
    stored,
    tunnel,
)

RUN = [sys.executable, "-m", "ratatoskr", "run"]


def opened(sockets, proxy):
    """The client and the server, each inside its own TLS with the proxy."""
    client = tunnel(sockets, proxy)
    server = in_background(secured, sockets, sockets.accept())
    return decrypted(sockets, client, proxy.variables["SSL_CERT_FILE"]), server.result()


def test_tls_is_decrypted_recorded_first_and_relayed_exactly(sockets, forward):
    client, server = opened(sockets, proxy := forward())
    relay(client, server, GET)
    relay(server, client, STREAM_HEAD + chunked(b"data: oak\n\n"))
    assert body(proxy.path) == b"data: oak\n\n"
    server.close()
    assert client.rest() == b"" and ending(proxy.path).how == "cut"
    assert stored(proxy.path, Request)[0].url == f"https://localhost:{sockets.port}/s"


def test_a_slow_client_holds_the_server_back(sockets, forward):
    client, server = opened(sockets, forward())
    relay(client, server, GET)
    server.send(STREAM_HEAD)
    server.socket.settimeout(0.3)
    with pytest.raises(TimeoutError):
        for _ in range(1000):
            server.send(chunked(bytes(100_000)))
    client.expect(STREAM_HEAD)


def test_a_fault_acts_inside_tls(sockets, forward):
    client, server = opened(sockets, proxy := forward(faults=["cut@0"]))
    relay(client, server, GET)
    server.send(STREAM_HEAD + chunked(b"data: oak\n\n", b"data: elm\n\n"))
    assert b"elm" not in client.rest() and body(proxy.path) == b"data: oak\n\n"


def test_a_base_url_whose_certificate_is_bad_gets_no_request(sockets, forward, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", f"https://localhost:{sockets.port}")
    proxy = forward(cacert=None)
    path = urlsplit(proxy.variables["OPENAI_BASE_URL"]).path.encode()
    client = sockets.connect(proxy.url).send(b"GET %b/s HTTP/1.1\r\n\r\n" % path)
    with pytest.raises(OSError):
        secured(sockets, sockets.accept())
    client.expect_reset()
    assert "its certificate was refused" in ending(proxy.path).reason


def test_the_authority_lives_for_days_and_leaves_no_file(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(folder := tmp_path / "temporary"))
    folder.mkdir()
    (authority := Authority()).context_for("any.test")
    life = x509.load_pem_x509_certificate(authority.pem).not_valid_after_utc - datetime.now(UTC)
    assert 1 < life.days < 7 and not authority.has_expired and not list(folder.iterdir())


@pytest.mark.parametrize("side", ["client", "server"])
def test_another_protocol_passes_whoever_speaks_first(sockets, forward, side):
    client, server = tunnel(sockets, proxy := forward([])), sockets.accept()
    first, second = (client, server) if side == "client" else (server, client)
    relay(first, second, b"GET /private\r\n")
    relay(second, first, b"private answer")
    proxy.close()
    assert "private" not in str(stored(proxy.path, Record)) and not stored(proxy.path, Request)
    assert f"ratatoskr: passed on unread: localhost:{sockets.port} (it is not HTTP/1)" in summary(proxy)


def test_another_protocol_passes_inside_opened_tls(sockets, forward):
    client, server = opened(sockets, proxy := forward())
    relay(server, client, b"220 private greeting")
    relay(client, server, b"EHLO private")
    client.send(b"QUIT").close()
    assert server.rest() == b"QUIT" and "private" not in str(stored(proxy.path, Record))
    assert notes(proxy.path, "tunnelled") == [f"localhost:{sockets.port}"]


def test_a_client_with_a_proxy_of_its_own_passes(sockets, forward):
    client, server = tunnel(sockets, proxy := forward([])), sockets.accept()
    relay(client, server, b"GET http://far.test/ HTTP/1.1\r\nProxy-Authorization: theirs\r\n\r\n")
    assert not stored(proxy.path, Request)


def test_a_passed_host_is_never_stored(sockets, forward, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", sockets.url)
    proxy = forward(passed=["127.0.0.1"])
    relay(tunnel(sockets, proxy, "127.0.0.1"), sockets.accept(), b"GET /private HTTP/1.1\r\n\r\n")
    plain = sockets.connect(proxy.url).send(b"GET %b/private HTTP/1.1\r\n%b\r\n" % (sockets.url.encode(), login(proxy)))
    (server := sockets.accept()).expect(b"GET /private HTTP/1.1\r\n\r\n")
    relay(server, plain, OK)
    proxy.close()
    assert "private" not in str(stored(proxy.path, Record)) and "OPENAI_BASE_URL" not in proxy.variables
    assert next(summary(proxy)) == f"ratatoskr: passed on unread: 127.0.0.1:{sockets.port} (--pass names it)"


@pytest.mark.parametrize(
    ("line", "status"),
    [("CONNECT localhost:{}", b"407"), ("GET http://localhost:{}/", b"407"), ("GET /0123/0/v1?{}", b"403")],
)
def test_another_process_cannot_use_it(sockets, forward, monkeypatch, line, status):
    monkeypatch.setenv("OPENAI_BASE_URL", sockets.url)
    client = sockets.connect(forward().url).send(f"{line.format(sockets.port)} HTTP/1.1\r\n\r\n".encode())
    assert client.rest().split()[1] == status and sockets.nobody_came()


def test_plain_requests_to_two_hosts_share_a_connection(sockets, forward):
    other = Sockets(sockets._cleanup)
    client = sockets.connect((proxy := forward(["127.0.0.1"])).url)
    for side in (sockets, other):
        client.send(b"GET %b/s HTTP/1.1\r\n%bHost: localhost\r\n\r\n" % (side.url.encode(), login(proxy)))
        (server := side.accept()).expect(GET)
        relay(server, client, OK)
    assert [request.url for request in stored(proxy.path, Request)] == [f"{sockets.url}/s", f"{other.url}/s"]


def test_a_client_that_ignores_proxies_is_reached_by_its_base_url(sockets, forward, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_BASE_URL", f"{sockets.url}/v1")
    monkeypatch.setenv("AWS_ENDPOINT_URL_BEDROCK_RUNTIME", sockets.url)
    proxy = forward([])
    sockets.connect(proxy.url).send(
        b"GET %b/s HTTP/1.1\r\n\r\n" % urlsplit(proxy.variables["ANTHROPIC_BASE_URL"]).path.encode()
    )
    sockets.accept().expect(b"GET /v1/s HTTP/1.1\r\nHost: 127.0.0.1:%d\r\n\r\n" % sockets.port)
    assert "AWS_ENDPOINT_URL_BEDROCK_RUNTIME" not in proxy.variables


def test_it_chains_to_the_users_proxy(sockets, forward, monkeypatch):
    for name in ("https_proxy", "http_proxy"):
        monkeypatch.setenv(name, sockets.url.replace("//", "//ash:yew@"))
    proxy = forward(["far.test"])
    sockets.connect(proxy.url).send(b"GET https://far.test/s HTTP/1.1\r\n%b\r\n" % login(proxy))
    theirs = sockets.accept()
    assert b"Basic YXNoOnlldw==" in theirs.head()
    assert secured(sockets, theirs.send(b"HTTP/1.1 200 OK\r\n\r\n"), "far.test").head().startswith(b"GET /s ")
    sockets.connect(proxy.url).send(b"GET http://far.test:1/s HTTP/1.1\r\n%b\r\n" % login(proxy))
    assert (
        sockets.accept().head()
        == b"GET http://far.test:1/s HTTP/1.1\r\nProxy-Authorization: Basic YXNoOnlldw==\r\n\r\n"
    )


def test_it_starts_behind_a_socks_proxy_and_reaches_loopback_directly(sockets, forward, monkeypatch):
    monkeypatch.setenv("ALL_PROXY", sockets.url.replace("http", "socks5"))
    relay(*opened(sockets, forward()), GET)


def test_the_probes_plain_request_reaches_the_users_proxy_without_a_tunnel(sockets, forward, monkeypatch):
    monkeypatch.setenv("http_proxy", sockets.url)
    monkeypatch.setenv("https_proxy", sockets.url)
    tunnel(sockets, forward(), "far.test", 80, PROBE).send(b"GET /s HTTP/1.1\r\n\r\n")
    assert sockets.accept().head() == b"GET http://far.test/s HTTP/1.1\r\n\r\n"


def test_what_is_known_of_clients():
    assert all(map(is_base_url_variable, ["OPENAI_API_BASE", "AZURE_OPENAI_ENDPOINT", "OLLAMA_HOST", "VLLM_URL"]))
    assert not any(
        map(
            is_base_url_variable, ["DATABASE_URL", "APP_BASE_URL", "MODEL_URL", "OPENAI_API_KEY", "AWS_ENDPOINT_URL_S3"]
        )
    )
    assert is_housekeeping("POST", "api.anthropic.com", "/api/event_logging/batch")
    assert not is_housekeeping("POST", "chatgpt.com", "/backend-api/codex/responses")
    with pytest.raises(RatatoskrError, match="--host takes"):
        Scope(["two words"])


def test_a_proxy_inside_another_keeps_its_own_url(capfd, monkeypatch):
    (child := Child(["echo", "{url}", "ratatoskr", "proxy", "{url}", "--", "app", "{url}"])).start("OUTER")
    assert child.wait() == 0 and capfd.readouterr().out == "OUTER ratatoskr proxy {url} -- app {url}\n"
    monkeypatch.setenv("RATATOSKR_URL", "OUTER")
    assert outer_url("{url}/v1") == "OUTER/v1"


def test_a_redirect_around_a_reverse_proxy_is_a_warning(sockets, proxy):
    for location in (b"/next", b"http://localhost/next", b"http://elsewhere.test/next"):
        client, server = sockets.open(proxy.url)
        relay(server, client, b"HTTP/1.1 307 \r\nLocation: %b\r\nContent-Length: 0\r\n\r\n" % location)
    with open_recording(proxy.path) as recording:
        assert [(each.code, each.turn) for each in recording.findings() if each.severity != "note"] == [
            ("not-recorded", 2)
        ]


def test_a_real_sdk_is_recorded_and_the_status_is_the_commands(tmp_path):
    app = (
        "import openai; print(openai.OpenAI(api_key='k').responses.create(model='m', input='Hi').output_text); exit(3)"
    )
    with start_stub(script='dialect = "openai-responses"\n[[turn]]\nsteps = [{ text = "Oak." }]', speed=0) as stub:
        command = [*RUN, "--keep-urls", "-o", tmp_path / "r.sse.zst", sys.executable, "-c", app]
        ran = subprocess.run(
            command, env=os.environ | {"OPENAI_BASE_URL": f"{stub.url}/v1"}, capture_output=True, text=True
        )
    assert (ran.returncode, ran.stdout) == (3, "Oak.\n") and "recorded 1 turn" in ran.stderr


@pytest.mark.parametrize(("number", "status", "left"), [(signal.SIGKILL, -9, 2), (signal.SIGTERM, 143, 0)])
def test_a_kill_leaves_only_public_certificates(tmp_path, number, status, left):
    (temporary := tmp_path / "tmp").mkdir()
    options = {"env": os.environ | {"TMPDIR": str(temporary)}, "stdin": -1, "stdout": -1, "stderr": -1, "bufsize": 0}
    with subprocess.Popen([*RUN, "cat"], **options) as running:
        running.stdin.write(b"up\n")
        assert running.stdout.readline() == b"up\n"
        running.send_signal(number)
        assert running.wait() == status
    files = [path.read_text() for path in temporary.rglob("*") if path.is_file() and path.stat().st_size]
    assert len(files) == left and all("PRIVATE" not in text and "BEGIN CERTIFICATE" in text for text in files)
