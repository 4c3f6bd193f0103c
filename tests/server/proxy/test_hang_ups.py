"""Whatever the exchange was doing, the upstream's socket goes when the client does."""

import select
import socket
import sys
from contextlib import suppress

import pytest

from ratatoskr.core.records import RequestChunk
from ratatoskr.server.net import link
from tests.server.proxy.rig import GET, OK, STREAM_HEAD, chunked, ending, relay, secured, stored
from tests.support import PATIENCE

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="elsewhere a close behind unread bytes cannot be seen")

UPLOAD = b"POST /s HTTP/1.1\r\nHost: localhost\r\nContent-Length: 999999999999\r\n\r\n"
UPGRADE = GET[:-2] + b"Connection: Upgrade\r\nUpgrade: websocket\r\n\r\n"
SWITCHED = b"HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n"


def flood(peer):
    """Send until the proxy takes no more, and say how much went."""
    peer.socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 65536)
    peer.socket.settimeout(0.1)
    sent = 0
    with suppress(TimeoutError):
        while True:
            sent += peer.socket.send(bytes(65536))
    return sent


def was_closed(upstream):
    """Without reading from it, which would set the proxy going again."""
    events = select.poll()
    events.register(upstream.socket, select.POLLRDHUP)
    return bool(events.poll(PATIENCE * 1000))


# The request, the reply so far, and who then floods a side that does not read.
STATES = {
    "waiting for the reply": (GET, b"", None),
    "between requests": (GET, OK, None),
    "in the reply": (GET, STREAM_HEAD + chunked(b"oak"), None),
    "in a reply that it does not read": (GET, b"HTTP/1.1 200 OK\r\n\r\n", "upstream"),
    "in an upload": (UPLOAD + b"oak", b"", None),
    "in an upload that is not read": (UPLOAD, b"", "client"),
    "in an upload that was answered early": (UPLOAD, OK, "client"),
    "with more pipelined than is held": (GET, STREAM_HEAD, "client"),
    "in a tunnel": (UPGRADE, SWITCHED, None),
    "in a tunnel that is not read": (UPGRADE, SWITCHED, "client"),
}


@pytest.mark.parametrize(("is_tls", "leave"), [(False, "close"), (False, "reset"), (True, "close")])
@pytest.mark.parametrize("state", STATES)
def test_the_upstream_is_closed(start, sockets, cacert, monkeypatch, state, is_tls, leave):
    monkeypatch.setattr(link, "_LINGER_SECONDS", 0.05)
    request, reply, flooder = STATES[state]
    proxy = start(f"https://localhost:{sockets.port}", cacert) if is_tls else start()
    client = sockets.connect(proxy.url).send(request)
    upstream = secured(sockets, sockets.accept()) if is_tls else sockets.accept()
    upstream.head()
    relay(upstream, client, reply)
    if flooder:
        flood(client if flooder == "client" else upstream)
    getattr(client, leave)()
    assert was_closed(upstream)
    assert ending(proxy.path).how == ("complete" if reply in (OK, SWITCHED) else "client-closed")


@pytest.mark.parametrize("is_flooding", [False, True])
@pytest.mark.parametrize("through_a_proxy", [False, True])
def test_a_connection_that_is_still_being_made_is_dropped(start, sockets, monkeypatch, through_a_proxy, is_flooding):
    if through_a_proxy:
        monkeypatch.setenv("HTTPS_PROXY", sockets.url)
    proxy = start("https://far.test" if through_a_proxy else f"https://localhost:{sockets.port}")
    client = sockets.connect(proxy.url).send(UPLOAD)
    upstream = sockets.accept()  # which answers neither the handshake nor CONNECT
    sent = flood(client) if is_flooding else 0
    client.close()
    assert was_closed(upstream)
    assert ending(proxy.path).how == "client-closed"
    assert sum(len(part.data) for part in stored(proxy.path, RequestChunk)) == sent


def test_a_reply_stalled_by_a_fault_is_dropped(start, sockets):
    client, upstream = sockets.open(start(faults=["stall=999s"]).url)
    flood(upstream.send(b"HTTP/1.1 200 OK\r\n\r\n"))
    flood(client)
    client.close()
    assert was_closed(upstream)


def test_a_client_that_is_only_held_back_is_left_alone(proxy, sockets):
    client, upstream = sockets.open(proxy.url, UPLOAD)
    sent = flood(client)
    assert not select.select([client.socket], [], [], 0.4)[0]
    assert upstream.read(sent) == bytes(sent)
    relay(upstream, client, OK)


def test_a_tunnel_still_delivers_what_a_client_sent_before_it_left(proxy, sockets):
    client, upstream = sockets.open(proxy.url, UPGRADE)
    relay(upstream, client, SWITCHED)
    sent = flood(client)
    client.close()
    assert ending(proxy.path).how == "complete"
    assert upstream.rest() == bytes(sent)
