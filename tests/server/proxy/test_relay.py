import errno
import gzip
import json
import random
import socket
import threading
import zlib

import pytest

import ratatoskr
from ratatoskr.core.errors import RatatoskrError
from ratatoskr.core.limits import MIB
from ratatoskr.core.records import Chunk, Gap, Request, Response
from ratatoskr.recording import writer
from tests.server.proxy.rig import END, GET, OK, STREAM_HEAD, body, chunked, ending, notes, relay, request_body, stored
from tests.share.export.support import command
from tests.support import PATIENCE, chat, sse, wait_for

CLOSE_DELIMITED = b"HTTP/1.0 200 OK\r\nContent-Type: text/event-stream\r\n\r\n"


def post(size, *headers):
    return b"\r\n".join([b"POST /s HTTP/1.1", b"Host: localhost", b"Content-Length: %d" % size, *headers, b"", b""])


def test_only_the_host_of_a_request_changes(proxy, sockets):
    request = b"POST /a%%20b?x=1 HTTP/1.1\r\nx-Odd:  two \r\nhOst: %b\r\nTE: trailers\r\ncontent-length: 2\r\n\r\n{}"
    sockets.connect(proxy.url).send(request % b"localhost:1")
    sockets.accept().expect(request % f"127.0.0.1:{sockets.port}".encode())
    (recorded,) = stored(proxy.path, Request)
    assert (recorded.method, recorded.url, recorded.body) == ("POST", f"{sockets.url}/a%20b?x=1", b"{}")
    assert [name for name, _ in recorded.headers] == ["x-Odd", "hOst", "TE", "content-length"]


def test_each_read_is_stored_and_relayed_at_once_with_its_boundaries(proxy, sockets):
    client, upstream = sockets.open(proxy.url)
    relay(upstream, client, b"HTTP/1.1 299 Fine\r\nA: 1\r\na:2\r\nB: \xe9\r\nTransfer-Encoding: chunked\r\n\r\n")
    relay(upstream, client, chunked(b"oak", b"rowan") + b"6;x=y\r\nspr")
    assert body(proxy.path) == b"oakrowanspr"
    relay(upstream, client, b"uce\r\n0\r\nDigest: 7\r\n\r\n")
    (response,) = stored(proxy.path, Response)
    assert (response.status, response.reason) == (299, "Fine")
    assert response.headers[:3] == [("A", "1"), ("a", "2"), ("B", "é")]
    pieces = [(piece.data, piece.ends_http_chunk) for chunk in stored(proxy.path, Chunk) for piece in chunk.pieces()]
    assert pieces == [(b"oak", True), (b"rowan", True), (b"spr", False), (b"uce", True)]
    assert notes(proxy.path, "trailers") == ["the response's trailers: Digest: 7"]
    assert ending(proxy.path).how == "complete"


def test_keep_alive_carries_replies_with_and_without_bodies(proxy, sockets):
    client, upstream = sockets.open(proxy.url, GET.replace(b"GET", b"HEAD"))
    replies = [OK.removesuffix(b"oak"), b"HTTP/1.1 204 No Content\r\n\r\n", STREAM_HEAD.replace(b"200", b"304"), OK]
    for reply in replies:
        relay(upstream, client, reply)
        client.send(GET)
        upstream.head()
    assert [(ending(proxy.path, n).how, body(proxy.path, n)) for n in range(4)] == [
        *[("complete", b"")] * 3,
        ("complete", b"oak"),
    ]
    assert sockets.nobody_came()


def test_pipelined_requests_are_each_readdressed(start, sockets):
    proxy = start(f"{sockets.url}/v1")
    first = b"POST /a HTTP/1.1\r\nHost: localhost\r\nTransfer-Encoding: chunked\r\n\r\n" + chunked(GET) + END
    client, upstream = sockets.open(proxy.url, first + b"\r\n" + GET)
    upstream.expect(chunked(GET) + END)
    relay(upstream, client, OK)
    assert upstream.head().startswith(b"GET /v1/s ")
    relay(upstream, client, OK)
    assert request_body(proxy.path) == GET


def test_an_idle_upstream_that_closes_takes_the_client_with_it(proxy, sockets):
    client, upstream = sockets.open(proxy.url)
    relay(upstream, client, OK)
    upstream.send(b"HTTP/1.1 408 Request Timeout\r\n\r\n").close()
    assert client.rest() == b"HTTP/1.1 408 Request Timeout\r\n\r\n"
    assert (ending(proxy.path).how, body(proxy.path)) == ("complete", b"oak")
    assert "408 Request Timeout" in notes(proxy.path, "stray")[0]


@pytest.mark.parametrize(
    ("sent", "how", "reason", "kept"),
    [
        (CLOSE_DELIMITED + b"oak", "complete", "", b"oak"),
        (STREAM_HEAD + chunked(b"oak") + b"9\r\nel", "cut", "before the last chunk", b"oakel"),
        (OK[:-2], "cut", "2 bytes short", b"o"),
        (b"", "cut", "without answering", b""),
        (b"HTTP/1.1 200 O", "cut", "without answering", b"HTTP/1.1 200 O"),
    ],
)
def test_an_upstream_close_reaches_the_client_as_it_was(proxy, sockets, sent, how, reason, kept):
    client, upstream = sockets.open(proxy.url)
    upstream.send(sent).close()
    assert client.rest() == sent
    assert (ending(proxy.path).how, body(proxy.path)) == (how, kept)
    assert reason in ending(proxy.path).reason


def test_a_reset_stays_a_reset_and_a_slow_client_still_gets_all_before_it(proxy, sockets):
    client, upstream = sockets.open(proxy.url)
    sent = bytes(300_000)  # more than the client's side takes unread
    upstream.send(CLOSE_DELIMITED + sent)
    wait_for(lambda: body(proxy.path) == sent)
    upstream.reset()
    assert (ending(proxy.path).how, "reset" in ending(proxy.path).reason) == ("cut", True)
    client.expect(CLOSE_DELIMITED + sent)
    client.expect_reset()


@pytest.mark.parametrize("sent", [b"", STREAM_HEAD + chunked(b"oak")])
@pytest.mark.parametrize("hang_up", ["close", "reset"])
def test_a_hang_up_reaches_a_quiet_upstream(proxy, sockets, sent, hang_up):
    client, upstream = sockets.open(proxy.url)
    relay(upstream, client, sent)
    getattr(client, hang_up)()
    assert upstream.rest() == b""
    assert ending(proxy.path).how == "client-closed"


def fill(peer, limit=64 * MIB):
    """Send until the other side has stopped taking any, and say how much went."""
    peer.socket.settimeout(0.25)
    sent = 0
    with pytest.raises(TimeoutError):
        while sent < limit:
            sent += peer.socket.send(bytes(MIB))
    peer.socket.settimeout(PATIENCE)  # or the peer's later reads would get only a quarter of a second too
    return sent


@pytest.mark.parametrize("faults", [[], ["stall=1ms"]])
def test_a_slow_client_slows_the_upstream(start, sockets, faults):
    proxy = start(faults=faults)
    client, upstream = sockets.open(proxy.url, GET.replace(b"1.1", b"1.0"))
    sent = fill(upstream.send(CLOSE_DELIMITED))
    upstream.close()
    client.head()
    assert len(client.rest()) == sent == len(body(proxy.path))


def test_a_slow_upstream_slows_an_upload(proxy, sockets):
    client, upstream = sockets.open(proxy.url, post(1 << 40))
    sent = fill(client)
    assert upstream.read(sent) == bytes(sent)


@pytest.mark.parametrize("is_chunked", [False, True])
def test_a_large_request(proxy, sockets, is_chunked):
    data = random.Random(0).randbytes(MIB).hex().encode()
    head = post(0).replace(b"Content-Length: 0", b"Transfer-Encoding: chunked") if is_chunked else post(len(data))
    wire = chunked(data[:70_000], data[70_000:]) + END if is_chunked else data
    client, upstream = sockets.open(proxy.url, head)
    sender = threading.Thread(target=client.send, args=[wire])
    sender.start()
    upstream.expect(wire)
    sender.join()
    relay(upstream, client, OK)
    assert request_body(proxy.path) == data


def test_expect_is_answered_by_the_upstream(proxy, sockets):
    client, upstream = sockets.open(proxy.url, post(3, b"Expect: 100-continue"))
    relay(upstream, client, b"HTTP/1.1 100 Continue\r\n\r\n")
    relay(client, upstream, b"elm")
    relay(upstream, client, OK)
    assert [response.status for response in stored(proxy.path, Response)] == [200]
    assert (request_body(proxy.path), notes(proxy.path, "interim")) == (b"elm", ["HTTP/1.1 100 Continue"])


def test_an_answer_before_the_request_is_whole(proxy, sockets):
    client, upstream = sockets.open(proxy.url, post(1 << 30))
    fill(client)
    refusal = OK.replace(b"200 OK", b"413 Too Large")
    upstream.send(refusal).close()
    assert client.rest() == refusal
    assert (ending(proxy.path).how, body(proxy.path)) == ("complete", b"oak")


def test_gzip_is_relayed_as_it_is_and_stored_decoded(proxy, sockets):
    asked = gzip.compress(b'{"api_key": "open-sesame-1"}')
    client, upstream = sockets.open(proxy.url, post(len(asked), b"Content-Encoding: gzip") + asked[:20])
    client.send(asked[20:])
    upstream.expect(asked)
    packer = zlib.compressobj(wbits=31)
    relay(upstream, client, STREAM_HEAD.replace(b"\r\n\r\n", b"\r\nContent-Encoding: gzip\r\n\r\n"))
    relay(upstream, client, chunked(packer.compress(b"data: oak\n\n") + packer.flush(zlib.Z_SYNC_FLUSH)))
    assert body(proxy.path) == b"data: oak\n\n"
    relay(upstream, client, chunked(packer.flush()) + END)
    assert (request_body(proxy.path), notes(proxy.path, "undecoded")) == (b'{"api_key": "[masked-1]"}', [])


def test_a_request_that_is_not_what_its_encoding_says_is_kept(proxy, sockets):
    _, upstream = sockets.open(proxy.url, post(5, b"Content-Encoding: gzip") + b"plain")
    upstream.expect(b"plain")
    assert request_body(proxy.path) == b"plain"
    assert notes(proxy.path, "undecoded")[0].startswith("in the request")


@pytest.mark.parametrize(("head", "rubbish"), [(b"", b"ICY 200 OK\r\n\r\n"), (STREAM_HEAD + b"3\r\noak", b"!\r\n")])
def test_a_response_that_cannot_be_parsed_is_relayed_all_the_same(proxy, sockets, head, rubbish):
    client, upstream = sockets.open(proxy.url)
    relay(upstream, client, head + rubbish)
    relay(upstream, client, b"more")
    client.send(GET)
    upstream.head()
    relay(upstream, client, OK)
    assert b"".join(chunk.data for chunk in stored(proxy.path, Chunk) if chunk.undecoded) == rubbish + b"more"
    assert [ending(proxy.path, n).how for n in range(2)] == ["error", "complete"]
    assert len(notes(proxy.path, "undecoded")) == 1


@pytest.mark.parametrize("end", [b"not a header\r\n\r\n", b""])
def test_a_cookie_is_masked_in_a_head_that_was_never_parsed(proxy, sockets, tmp_path, end):
    client, upstream = sockets.open(proxy.url)
    relay(upstream, client, head := b"HTTP/1.1 200 OK\r\nSet-Cookie: sid=acorn\r\n" + end)
    proxy.close()
    command("redact", proxy.path, "-o", tmp_path / "copy.sse.zst")
    assert body(proxy.path) == head.replace(b"acorn", b"*****")
    assert body(tmp_path / "copy.sse.zst") == bytes(len(head))


def test_a_full_disk_does_not_touch_the_stream(start, sockets, monkeypatch):
    def full(file, data):
        raise OSError(errno.ENOSPC, "No space left on device")

    news = []
    proxy = start(report=news.append)
    client, upstream = sockets.open(proxy.url)
    relay(upstream, client, STREAM_HEAD + chunked(b"oak"))
    with monkeypatch.context() as patch:
        patch.setattr(writer, "write_all", full)
        relay(upstream, client, chunked(b"rowan"))
        assert "No space left" in proxy.trouble
    relay(upstream, client, chunked(b"elm") + END)
    assert (body(proxy.path), [gap.size for gap in stored(proxy.path, Gap)]) == (b"oakelm", [5])
    assert "No space left" in news[0].text
    assert proxy.loss.startswith("5 B could not be written")


def test_a_bug_in_the_recorder_does_not_touch_the_stream(proxy, sockets, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(writer.Writer, "append", lambda *records: 1 / 0)
        client, upstream = sockets.open(proxy.url)
        relay(upstream, client, OK)
    assert "ZeroDivisionError" in proxy.trouble


def test_an_upgrade_is_passed_through(proxy, sockets):
    client, upstream = sockets.open(proxy.url, GET[:-2] + b"Connection: Upgrade\r\nUpgrade: websocket\r\n\r\nearly")
    relay(
        upstream, client, b"HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n\x81"
    )
    upstream.expect(b"early")
    relay(client, upstream, b"\x00" + GET)
    relay(upstream, client, b"\xff\x00")
    client.send(b"bye").close()
    assert upstream.rest() == b"bye"
    assert (ending(proxy.path).how, body(proxy.path)) == ("complete", b"\x81\xff\x00")


def test_an_upgrade_that_is_declined_is_an_ordinary_request(proxy, sockets):
    client, upstream = sockets.open(proxy.url, post(3, b"Connection: Upgrade", b"Upgrade: h2c") + b"elm")
    upstream.expect(b"elm")
    relay(upstream, client, OK)
    assert (request_body(proxy.path), ending(proxy.path).how) == (b"elm", "complete")


def test_many_streams_at_once_stay_apart(proxy, sockets):
    pairs = [sockets.open(proxy.url) for _ in range(40)]
    for step in (STREAM_HEAD, chunked(b"a##"), chunked(b"b##") + END):
        for n, (_, upstream) in enumerate(pairs):
            upstream.send(step.replace(b"##", b"%02d" % n))
        for n, (client, _) in enumerate(pairs):
            client.expect(step.replace(b"##", b"%02d" % n))
    proxy.close()
    assert [body(proxy.path, n) for n in range(40)] == [b"a%02db%02d" % (n, n) for n in range(40)]


def test_a_resume_joins_its_turn(proxy, sockets):
    client, upstream = sockets.open(proxy.url)
    upstream.send(STREAM_HEAD + chunked(b"id: 1\n" + chat(content="oak "))).close()
    client.rest()
    client, upstream = sockets.open(proxy.url, GET[:-2] + b"Last-Event-ID: 1\r\n\r\n")
    relay(upstream, client, STREAM_HEAD + chunked(b"id: 2\n" + chat("stop", content="elm"), sse("[DONE]")) + END)
    with ratatoskr.open_recording(proxy.path) as recording:
        assert [(turn.streams, turn.text, turn.status) for turn in recording.turns()] == [([0, 1], "oak elm", "done")]


def test_keys_reach_the_upstream_but_not_the_file_or_the_log(start, sockets):
    news = []
    proxy = start(report=news.append)
    client = sockets.connect(proxy.url)
    client.send(b"GET /s?key=open-sesame-1 HTTP/1.1\r\nHost: localhost\r\nx-api-key: open-sesame-2\r\n\r\n")
    upstream = sockets.accept()
    assert upstream.head().count(b"open-sesame") == 2
    relay(upstream, client, OK)
    assert "sesame" not in f"{stored(proxy.path, object)}{news}"


def test_a_redirect_is_the_clients_to_follow(proxy, sockets):
    client, upstream = sockets.open(proxy.url)
    relay(upstream, client, f"HTTP/1.1 307 Go\r\nLocation: {sockets.url}/t\r\nContent-Length: 0\r\n\r\n".encode())
    client.close()
    assert upstream.rest() == b""
    assert sockets.nobody_came()


@pytest.mark.parametrize(
    ("prefix", "line", "forwarded"),
    [
        ("/v1/", "GET /chat?a=1 HTTP/1.1", "GET /v1/chat?a=1 HTTP/1.1"),
        ("/é x", "GET / HTTP/1.0", "GET /%C3%A9%20x/ HTTP/1.0"),
        ("", "GET //localhost:1/x HTTP/1.1", "GET //localhost:1/x HTTP/1.1"),
        ("", "GET /@localhost:1/x HTTP/1.1", "GET /@localhost:1/x HTTP/1.1"),
        ("/v1", "OPTIONS * HTTP/1.1", "OPTIONS * HTTP/1.1"),
    ],
)
def test_the_path_goes_after_the_prefix_and_never_picks_the_host(start, sockets, prefix, line, forwarded):
    sockets.connect(start(sockets.url + prefix).url).send(f"{line}\r\n\r\n".encode())
    assert sockets.accept().head().decode() == f"{forwarded}\r\nHost: 127.0.0.1:{sockets.port}\r\n\r\n"


@pytest.mark.parametrize(
    ("request_", "status", "why"),
    [
        (GET.replace(b"localhost", b"tree.invalid"), 403, "--allow-host tree.invalid"),
        (GET[:-2] + b"Origin: https://tree.invalid\r\n\r\n", 403, "Origin https://tree.invalid"),
        (GET.replace(b"/s", b"http://localhost:1/s"), 400, "reverse proxy"),
        (b"CONNECT localhost:1 HTTP/1.1\r\n\r\n", 400, "reverse proxy"),
        (b"\x16\x03\x01\x02\x00", 400, "not https://"),
        (b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", 505, "HTTP/1.1"),
        (post(3, b"Transfer-Encoding: chunked"), 400, "not valid"),
        (b"GET /s HTTP/1.1\r\nLong: " + b"a" * 300_000, 400, "longer than"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_refused_is_explained_and_goes_nowhere(proxy, sockets, request_, status, why):
    client = sockets.connect(proxy.url).send(request_)
    assert client.head().startswith(b"HTTP/1.1 %d " % status)
    assert why in json.loads(client.rest())["error"]["message"]
    assert why in notes(proxy.path, "refused")[0]
    assert (stored(proxy.path, Request), sockets.nobody_came()) == ([], True)


def test_the_guard_holds_for_every_request_of_a_connection(start, sockets):
    proxy = start(allowed_hosts=["ash.invalid"])
    client, upstream = sockets.open(proxy.url, GET.replace(b"localhost", b"ash.invalid:80"))
    relay(upstream, client, OK)
    assert client.send(GET.replace(b"localhost", b"elm.invalid")).head().startswith(b"HTTP/1.1 403 ")
    assert upstream.rest() == b""


def test_a_bad_request_chunk_ends_the_exchange(proxy, sockets):
    client, upstream = sockets.open(proxy.url, post(0).replace(b"Content-Length: 0", b"Transfer-Encoding: chunked"))
    assert client.send(b"oak\r\n").head().startswith(b"HTTP/1.1 400 ")
    assert (upstream.rest(), ending(proxy.path).how) == (b"", "error")


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
def test_an_unreachable_upstream_is_a_recorded_502(start, sockets, host):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        proxy = start(url := f"http://{host}:{deaf.getsockname()[1]}")
        client = sockets.connect(proxy.url).send(post(3))
        assert client.head().startswith(b"HTTP/1.1 502 ")
    answer, why = client.send(b"elm").rest(), f"cannot reach {url}: connection refused"
    assert json.loads(answer)["error"]["message"] == f"ratatoskr: {why}"
    assert (request_body(proxy.path), body(proxy.path), ending(proxy.path).reason) == (b"elm", answer, why)


def test_stopping_cuts_open_streams(proxy, sockets):
    (chunks, upstream), (delimited, other) = sockets.open(proxy.url), sockets.open(proxy.url)
    idle = sockets.connect(proxy.url)
    relay(upstream, chunks, STREAM_HEAD)
    relay(other, delimited, CLOSE_DELIMITED)
    proxy.close()
    assert chunks.rest() == upstream.rest() == idle.rest() == b""
    delimited.expect_reset()
    assert ending(proxy.path).reason == "the proxy was stopped"


def test_a_proxy_that_cannot_start_leaves_no_file(start, sockets, tmp_path):
    with pytest.raises(RatatoskrError, match="address already in use"):
        start(port=sockets.port)
    sockets.listener.close()
    with pytest.raises(RatatoskrError, match="own address"):
        start(port=sockets.port)
    assert not list(tmp_path.rglob("*.zst"))
