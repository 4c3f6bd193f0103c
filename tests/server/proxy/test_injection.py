import gzip

import pytest

from ratatoskr.core.records import Chunk, Note, Response
from tests.server.proxy.rig import END, GET, OK, STREAM_HEAD, body, chunked, ending, notes, relay, stored

OAK, ELM, YEW = EVENTS = [b"data: oak\n\n", b"data: elm\n\n", b"data: yew\n\n"]
REPLY = STREAM_HEAD + chunked(*EVENTS) + END


def through(proxy, sockets, reply=REPLY, close=False):
    client, upstream = sockets.open(proxy.url)
    upstream.send(reply)
    if close:
        upstream.close()
    client.head()
    return client.rest()


@pytest.mark.parametrize(
    ("fault", "pieces", "how"),
    [
        ("cut@1", [OAK, ELM], "cut"),
        ("cut@byte:14", [OAK, b"dat"], "cut"),
        ("drop@1", [OAK, YEW], "complete"),
        ("repeat@1", [OAK, ELM + ELM, YEW], "complete"),
        ("merge", [OAK + ELM + YEW], "complete"),
        ("split=9", [part for event in EVENTS for part in (event[:9], b"\n\n")], "complete"),
    ],
)
def test_the_file_holds_what_the_client_got(start, sockets, fault, pieces, how):
    proxy = start(faults=[fault])
    assert through(proxy, sockets) == chunked(*pieces) + (END if how == "complete" else b"")
    assert [piece.data for chunk in stored(proxy.path, Chunk) for piece in chunk.pieces()] == pieces
    assert (ending(proxy.path).how, notes(proxy.path, "fault")) == (how, [f"injected {fault}"])


def test_a_stall_shows_in_the_times(start, sockets):
    proxy = start(faults=["stall=60ms@0"])
    assert through(proxy, sockets) == chunked(*EVENTS) + END
    first, second, _ = stored(proxy.path, Chunk)
    assert second.t - first.t >= 59_000


def test_a_hang_up_during_a_stall_reaches_the_upstream(start, sockets):
    proxy = start(faults=["stall=600s"])
    client, upstream = sockets.open(proxy.url)
    upstream.send(STREAM_HEAD)
    client.head()
    client.close()
    assert (upstream.rest(), ending(proxy.path).how) == (b"", "client-closed")


def test_a_status_stands_in_for_one_request_only(start, sockets):
    proxy = start(faults=["status=429,request=0"])
    assert sockets.connect(proxy.url).send(GET).rest().startswith(b"HTTP/1.1 429 Too Many Requests\r\n")
    assert sockets.nobody_came()
    client, upstream = sockets.open(proxy.url)
    relay(upstream, client, OK)
    assert [response.status for response in stored(proxy.path, Response)] == [429, 200]


def test_an_encoded_body_of_known_length_is_reframed(start, sockets):
    packed = gzip.compress(b"".join(EVENTS))
    head = b"HTTP/1.0 200 OK\r\nContent-Type: text/event-stream\r\nContent-Encoding: gzip\r\nContent-Length: %d\r\n\r\n"
    proxy = start(faults=["drop@0"])
    assert through(proxy, sockets, head % len(packed) + packed) == chunked(ELM + YEW) + END
    assert [name for name, _ in stored(proxy.path, Response)[0].headers] == [
        "Content-Type",
        "Transfer-Encoding",
        "Connection",
    ]


def test_the_upstreams_own_cut_survives_and_an_idle_fault_is_reported(start, sockets):
    proxy = start(faults=["merge", "drop@9"])
    assert through(proxy, sockets, STREAM_HEAD + chunked(OAK, b"dat"), close=True) == chunked(OAK + b"dat")
    assert (ending(proxy.path).how, body(proxy.path)) == ("cut", OAK + b"dat")
    assert notes(proxy.path, "fault")[1] == "the fault drop@9 found nothing to act on in this reply"


def test_a_reply_without_a_body_says_that_the_connection_ends(start, sockets):
    client, upstream = sockets.open(start(faults=["crlf"]).url, GET.replace(b"GET", b"HEAD"))
    upstream.send(OK.removesuffix(b"oak"))
    assert client.rest() == b"HTTP/1.1 200 OK\r\nContent-Length: 3\r\nConnection: close\r\n\r\n"


def test_a_client_that_knows_no_chunks_is_cut_by_a_reset(start, sockets):
    client, upstream = sockets.open(start(faults=["cut@0"]).url, GET.replace(b"1.1", b"1.0"))
    upstream.send(REPLY)
    assert b"chunked" not in client.head()
    client.expect(OAK)
    client.expect_reset()


@pytest.mark.parametrize(("fault", "kinds"), [("cut@1", ["cut"]), ("drop@9", [None])])
def test_a_fault_s_note_is_given_its_kind(start, sockets, monkeypatch, fault, kinds):
    monkeypatch.setattr("ratatoskr.recording.frames.upgrade", lambda record: None)
    proxy = start(faults=[fault])
    through(proxy, sockets)
    assert [note.data for note in stored(proxy.path, Note) if note.kind == "fault"] == kinds
