import time

import httpx
import pytest
from msgspec.structs import replace

from ratatoskr.core.errors import RatatoskrError
from ratatoskr.core.records import Chunk, Close, Gap, Note, Request, Response
from ratatoskr.core.wire.beats import Pause, ReplyHead, Write
from ratatoskr.core.wire.received import ReceivedRequest
from ratatoskr.recording.exchanges import read_exchanges
from ratatoskr.server.stub import recorded as recorded_module
from ratatoskr.server.stub.recorded import RecordedReplies
from ratatoskr.server.stub.server import StubServer
from tests.server.stub.clients import CHAT, chunked, on_the_wire, recorded, serving
from tests.support import SSE, exchange, sse

OAK, ELM, ASH, YEW = (sse(tree, id=number) for number, tree in enumerate(["oak", "elm", "ash", "yew"], 1))


def with_headers(records, *headers):
    return [replace(record, headers=list(headers)) if isinstance(record, Response) else record for record in records]


def test_the_head_and_the_chunks_are_the_recorded_ones():
    headers = [("date", "then"), ("transfer-encoding", "chunked"), ("X-Tree", "a"), ("X-Tree", "b")]
    with serving(with_headers(exchange([OAK[:4], OAK[4:] + ELM]), *headers)) as (stub, _):
        head, body = on_the_wire(stub)
    assert head == ["HTTP/1.1 200 OK", *(f"{name}: {value}" for name, value in headers)]
    assert body == chunked(OAK[:4], OAK[4:] + ELM, b"")


def test_a_chunk_that_came_in_two_reads_is_still_one_chunk():
    records = exchange([OAK, ELM, ASH])
    records[2].partial = [0]
    with serving(records) as (stub, _):
        assert on_the_wire(stub)[1] == chunked(OAK + ELM, ASH, b"")


@pytest.mark.parametrize("how", ["cut", "error", "client-closed", "timeout", None])
def test_a_reply_that_did_not_end_is_cut(how, monkeypatch):
    monkeypatch.setattr(recorded_module, "_LINGER_SECONDS", 0.01)
    with serving(exchange([OAK, ELM[:5]], how=how)) as (stub, _):
        assert on_the_wire(stub)[1] == chunked(OAK, ELM[:5])


def test_a_request_that_got_no_reply_gets_none():
    request, *_ = exchange([])
    with serving([request, Close(5, 0, "error", "refused")]) as (_, client), pytest.raises(httpx.RemoteProtocolError):
        client.post(CHAT)


def test_a_cut_body_keeps_its_declared_length():
    with serving(with_headers(exchange([b'{"a"'], how="cut"), ("Content-Length", "8"))) as (stub, _):
        assert on_the_wire(stub) == (["HTTP/1.1 200 OK", "Content-Length: 8"], b'{"a"')


def test_a_decoded_body_loses_its_encoding_and_one_stored_as_it_came_keeps_it():
    records = with_headers(exchange([b'{"a": 1}']), ("Content-Encoding", "gzip"), ("content-length", "28"))
    with serving(records) as (stub, _):
        assert on_the_wire(stub) == (["HTTP/1.1 200 OK", "content-length: 8"], b'{"a": 1}')
    records[2].undecoded = True
    with serving(records) as (stub, _):
        assert "Content-Encoding: gzip" in on_the_wire(stub)[0]


def test_a_recorded_header_cannot_add_another():
    with serving(with_headers(exchange([OAK]), (":status", "200"), ("a", "b\r\nc: d"))) as (stub, _):
        assert on_the_wire(stub)[0][1:] == ["a: b  c: d", "Transfer-Encoding: chunked"]


def test_a_bare_body_answers_any_request_an_event_at_a_time(tmp_path):
    (tmp_path / "body").write_bytes(OAK + ELM)
    with serving(tmp_path / "body", loop=True) as (stub, client):
        assert client.get("/anything").headers["content-type"] == SSE
        assert on_the_wire(stub)[1] == chunked(OAK, ELM, b"")


def test_pauses_are_the_recorded_ones():
    records = [
        Request(1_000_000, 0, "GET", "/"),
        Response(1_250_000, 0, 200),
        Chunk(1_500_000, 0, OAK + ELM, sizes=[len(OAK), len(ELM)], delays=[0, 2_000_000]),
        Close(3_500_000, 0, "complete"),
    ]
    with recorded(records) as reader:
        beats = (
            RecordedReplies(read_exchanges(reader, keep_replies=True), "path")
            .entries[0]
            .take(ReceivedRequest("GET", "/"))
            .beats
        )
    assert list(beats) == [Pause(0.25), ReplyHead(200, []), Pause(0.25), Write(OAK), Pause(2), Write(ELM)]


def test_speed_divides_the_pauses():
    with serving(exchange([OAK], step=100_000_000), speed=3000) as (_, client):
        started = time.monotonic()
        assert client.post(CHAT).content == OAK
        assert time.monotonic() - started >= 0.099


def test_each_route_has_its_own_queue_and_runs_out():
    records = [*exchange([OAK]), *exchange([ELM], stream=1, url="http://h/other?a=1"), *exchange([ASH], stream=2)]
    with serving(records) as (stub, client):
        assert [client.post(path).content for path in ("/other", CHAT, CHAT)] == [ELM, OAK, ASH]
        assert client.post(CHAT).status_code == 410
    assert stub.problems == [f"recording exhausted: POST {CHAT} has had its 2 replies; --loop starts again"]


def test_loop_starts_again_across_files():
    with serving(exchange([OAK]), exchange([ELM]), loop=True) as (_, client):
        assert [client.post(CHAT).content for _ in range(5)] == [OAK, ELM, OAK, ELM, OAK]


def test_a_miss_says_what_was_expected():
    with serving(exchange([OAK])) as (_, client):
        reply = client.post("/chat/completions")
    assert reply.status_code == 404
    assert reply.json()["error"]["message"] == f"no reply for POST /chat/completions; expected POST {CHAT}"


def test_the_prefix_that_a_proxy_added_may_be_left_out():
    with serving([Note(0, "upstream", "https://h/v1/"), *exchange([OAK])]) as (_, client):
        assert client.post("/chat/completions").content == OAK


def test_match_body_takes_requests_in_any_order_and_sees_through_masks():
    first = exchange([OAK], body={"q": "oak", "api_key": "[masked-1]"}, url=f"{CHAT}?key=[masked-1]")
    with serving([*first, *exchange([ELM], stream=1, body={"q": "elm", "n": 1})], match="body") as (_, client):
        assert client.post(CHAT, content=b'{ "n":1, "q":"elm" }').content == ELM
        assert client.post(f"{CHAT}?key=k", json={"q": "oak", "api_key": "k"}).content == OAK


@pytest.mark.parametrize(
    ("target", "body", "said"),
    [
        ("", {"m": [{"text": "elm"}], "s": True}, "/m/0/text differs: [-oak-]{+elm+}"),
        ("", {"m": [{"text": "oak"}]}, "/s differs: [-true-]"),
        ("", {"m": [{"text": "oak"}], "s": 1}, "/s differs: [-true-]{+1+}"),
        ("?page=2", {}, 'query /page differs: {+"2"+} (and 2 more places)'),
    ],
)
def test_match_body_says_how_the_request_differed(target, body, said):
    with serving(exchange([OAK], body={"m": [{"text": "oak"}], "s": True}), match="body") as (stub, client):
        assert client.post(CHAT + target, json=body).status_code == 404
    assert stub.problems == [f"no reply for this POST {CHAT}: {said}"]


def test_a_miss_does_not_print_the_clients_key():
    with serving(exchange([OAK], body={}), match="body") as (stub, client):
        client.post(CHAT, json={"api_key": "hunter2hunter2"})
        client.post(f"{CHAT}?key=hunter3hunter3", json={})
    assert len(stub.problems) == 2
    assert "hunter" not in str(stub.problems)


def test_last_event_id_resumes_from_any_event():
    with serving(exchange([OAK + ELM, ASH])) as (stub, client):
        client.post(CHAT)
        assert client.get("/resume", headers={"Last-Event-ID": "1"}).content == ELM + ASH
        assert client.post(CHAT, headers={"Last-Event-ID": "3"}).status_code == 204
        assert client.post(CHAT, headers={"Last-Event-ID": "9"}).status_code == 404
    assert "Last-Event-ID is 9" in stub.problems[0]


def test_a_recorded_resume_goes_only_to_a_client_that_resumes():
    resume = exchange([ASH, YEW], stream=1, headers=[("Last-Event-ID", "2")], continues=0)
    with serving([*exchange([OAK, ELM], how="cut"), *resume]) as (stub, client):
        assert on_the_wire(stub)[1] == chunked(OAK, ELM)
        assert client.post(CHAT).is_client_error
        assert client.post(CHAT, headers={"Last-Event-ID": "2"}).content == ASH + YEW
        assert client.post(CHAT, headers={"Last-Event-ID": "3"}).content == YEW


def test_lost_bytes_and_an_empty_recording_are_reported():
    stub = StubServer([recorded([*exchange([OAK], how=None), Gap(9, 0, 7, "the disk was full")])])
    stub.stop()
    assert stub.warnings == ["chat.sse.zst: stream 0 lacks 7 bytes: the disk was full"]
    with pytest.raises(RatatoskrError, match="holds no request"):
        StubServer([recorded([])])
