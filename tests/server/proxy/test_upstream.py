import json
from contextlib import suppress

import pytest

from ratatoskr.core.errors import RatatoskrError
from ratatoskr.server.net.upstream import Upstream
from tests.server.proxy.rig import END, GET, OK, STREAM_HEAD, body, chunked, ending, relay, secured, stored


def why_502(client):
    assert client.head().startswith(b"HTTP/1.1 502 ")
    return json.loads(client.rest())["error"]["message"]


@pytest.fixture
def over_tls(start, sockets, cacert):
    proxy = start(f"https://localhost:{sockets.port}", cacert)
    client = sockets.connect(proxy.url).send(GET)
    upstream = secured(sockets, sockets.accept())
    assert b"Host: localhost:%d\r\n" % sockets.port in upstream.head()
    relay(upstream, client, STREAM_HEAD + chunked(b"oak"))
    return proxy, client, upstream


def test_a_tls_upstream_keeps_alive_and_its_cut_is_a_cut(over_tls):
    proxy, client, upstream = over_tls
    relay(upstream, client, END)
    client.send(GET)
    upstream.head()
    sent = STREAM_HEAD + chunked(bytes(400_000))
    upstream.send(sent).close()
    assert client.rest() == sent
    assert [(ending(proxy.path, n).how, len(body(proxy.path, n))) for n in (0, 1)] == [
        ("complete", 3),
        ("cut", 400_000),
    ]


def test_a_hang_up_reaches_a_tls_upstream(over_tls):
    proxy, client, upstream = over_tls
    client.close()
    assert (upstream.rest(), ending(proxy.path).how) == (b"", "client-closed")


@pytest.mark.parametrize(
    ("trusted", "name", "why"), [(False, "localhost", "issuer"), (True, "ash.invalid", "mismatch")]
)
def test_a_certificate_is_verified(start, sockets, cacert, trusted, name, why):
    proxy = start(f"https://localhost:{sockets.port}", cacert if trusted else None)
    client = sockets.connect(proxy.url).send(GET)
    with suppress(OSError):
        assert secured(sockets, sockets.accept(), name).rest() == b""
    assert why in why_502(client)


def test_an_upstream_that_does_not_speak_tls(start, sockets):
    client = sockets.connect(start(f"https://localhost:{sockets.port}").url).send(GET)
    sockets.accept().send(OK)
    assert "TLS failed" in why_502(client)


def test_https_proxy_is_asked_for_a_tunnel(start, sockets, cacert, monkeypatch):
    monkeypatch.setenv("HTTPS_PROXY", f"http://me:open%20sesame@127.0.0.1:{sockets.port}")
    proxy = start("https://far.test", cacert)
    client = sockets.connect(proxy.url).send(GET)
    tunnel = sockets.accept()
    login = b"Proxy-Authorization: Basic bWU6b3BlbiBzZXNhbWU="
    assert tunnel.head() == b"CONNECT far.test:443 HTTP/1.1\r\nHost: far.test:443\r\n%b\r\n\r\n" % login
    upstream = secured(sockets, tunnel.send(b"HTTP/1.1 200 Connected\r\n\r\n"), "far.test")
    assert upstream.head().startswith(b"GET /s ")
    relay(upstream, client, OK)
    assert "sesame" not in str(stored(proxy.path, object))


@pytest.mark.parametrize(
    ("answer", "why"),
    [(b"HTTP/1.1 407 Who\r\n\r\n", "it answered 407 Who"), (b"", "it closed"), (b"\x05\xff", "its answer is not HTTP")],
)
def test_a_tunnel_that_is_refused(start, sockets, monkeypatch, answer, why):
    monkeypatch.setenv("HTTPS_PROXY", f"me:sesame@127.0.0.1:{sockets.port}")
    client = sockets.connect(start("https://far.test").url).send(GET)
    tunnel = sockets.accept()
    tunnel.head()
    tunnel.send(answer).close()
    assert f"cannot reach https://far.test through the proxy at 127.0.0.1:{sockets.port}: {why}" in why_502(client)


def test_loopback_goes_around_it(start, sockets, cacert, monkeypatch):
    monkeypatch.setenv("HTTPS_PROXY", sockets.url)
    sockets.connect(start(f"https://localhost:{sockets.port}", cacert).url).send(GET)
    assert secured(sockets, sockets.accept()).head().startswith(b"GET /s ")


@pytest.mark.parametrize(
    ("url", "why"),
    [
        ("localhost:8080", "must be a URL"),
        ("ftp://localhost", "must be a URL"),
        ("http://a b", "must be a URL"),
        ("http://localhost:99999", "not valid"),
        ("http://me:sesame@localhost", "credentials"),
        ("http://localhost/v1?key=sesame", "no query"),
    ],
)
def test_a_bad_upstream_is_named(url, why):
    with pytest.raises(RatatoskrError, match=why) as raised:
        Upstream(url)
    assert "sesame" not in str(raised.value)


def test_bad_tls_settings_are_named(tmp_path):
    with pytest.raises(RatatoskrError, match="No such file"):
        Upstream("https://localhost", tmp_path / "ca.pem")
    (tmp_path / "ca.pem").write_text("oak")
    with pytest.raises(RatatoskrError, match="no certificate"):
        Upstream("https://localhost", tmp_path / "ca.pem")


def test_a_socks_proxy_is_used(start, sockets, monkeypatch):
    monkeypatch.setenv("ALL_PROXY", f"socks5://me:yew@127.0.0.1:{sockets.port}")
    client = sockets.connect(start("http://far.test").url).send(GET)
    theirs = sockets.accept()
    theirs.expect(b"\x05\x02\x00\x02")
    theirs.send(b"\x05\x02").expect(b"\x01\x02me\x03yew")
    theirs.send(b"\x01\x00").expect(b"\x05\x01\x00\x03\x08far.test\x00\x50")
    assert theirs.send(b"\x05\x00\x00\x01" + bytes(6)).head().startswith(b"GET /s ")
    relay(theirs, client, OK)


@pytest.mark.parametrize(
    ("answer", "why"),
    [
        (b"\x05\xff", "wants a login"),
        (OK, "not SOCKS5"),
        (b"\x05\x00\x05\x05\x00\x01" + bytes(6), "connection refused"),
    ],
)
def test_a_socks_proxy_that_refuses(start, sockets, monkeypatch, answer, why):
    monkeypatch.setenv("ALL_PROXY", f"socks5://127.0.0.1:{sockets.port}")
    client = sockets.connect(start("http://far.test").url).send(GET)
    sockets.accept().send(answer)
    assert why in why_502(client)


def test_a_proxy_that_cannot_be_used_is_not_gone_around(start, sockets, monkeypatch):
    monkeypatch.setenv("ALL_PROXY", f"socks4://127.0.0.1:{sockets.port}")
    assert "add far.test to NO_PROXY" in why_502(sockets.connect(start("http://far.test").url).send(GET))


def test_an_upgrade_over_tls_ends_when_the_client_does(over_tls):
    _, client, upstream = over_tls
    relay(upstream, client, END)
    client.send(GET)
    upstream.head()
    relay(upstream, client, b"HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n")
    client.send(b"bye").close()
    assert upstream.rest() == b"bye"
