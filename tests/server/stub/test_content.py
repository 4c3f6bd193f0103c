import json
import re
import uuid

import httpx
import pytest
from websockets.exceptions import ConnectionClosedError
from websockets.sync.client import connect

from ratatoskr import RatatoskrError, start_stub
from ratatoskr.core.records import Chunk, Close, Request, Response
from tests.sockets import REALTIME, har, response
from tests.support import chat_reply, exchange, saved

CHAT = "/v1/chat/completions"


def asking(text, **more):
    return {"model": "m", "messages": [{"role": "user", "content": text}], **more}


@pytest.fixture
def recording(tmp_path):
    def recording(*exchanges):
        records = []
        for stream, (body, reply, *host) in enumerate(exchanges):
            records += [
                Request(0, stream, "POST", f"https://{''.join(host) or 'a.test'}{CHAT}", body=json.dumps(body).encode())
            ]
            records += [Response(0, stream, 200), Chunk(0, stream, reply.encode()), Close(0, stream, "complete")]
        return saved(tmp_path / "f.sse.zst", records)

    return recording


@pytest.fixture
def post():
    with httpx.Client(verify=False) as client:
        yield lambda url, body: client.post(url + CHAT, json=body).text


def test_identical_requests_go_in_order_and_the_closest_wins(recording, post):
    path = recording(
        (asking("Tide?", seed=1, user="ask"), "first"),
        (asking("Tide?", seed=2, user="embla"), "second"),
        *[(asking("Key [masked-1]"), reply) for reply in ("one", "two")],
    )
    with start_stub(path, match="content", ignore=["/seed", "/user"], speed=0, strict=True) as stub:
        assert [post(stub.url, asking("Key hunter2")) for _ in "12"] == ["one", "two"]
        assert post(stub.url, asking("Tide?", seed=9, user="embla")) == "second"
        assert post(stub.url, asking("Tide?", seed=9, user="ask")) == "first"


def test_a_fresh_id_that_a_stream_spells_in_pieces_is_replaced(tmp_path, post):
    old, new = str(uuid.uuid4()), str(uuid.uuid4())
    path = saved(tmp_path / "f.sse.zst", exchange(chat_reply(old[:5], old[5:20], old[20:]), body=asking(old)))
    with start_stub(path, match="content", speed=0) as stub:
        assert "".join(re.findall('"content": ?"(.*?)"', post(stub.url, asking(new)))) == new


def test_a_strict_stub_fails_on_an_unused_reply(recording, post):
    stub = start_stub(
        recording((asking("a", seed=1), "A"), (asking("b"), "B")), match="content", ignore="/seed", strict=True
    )
    assert post(stub.url, asking("a")) == "A"
    with pytest.raises(RatatoskrError, match=r"stream 1 .* was not used"):
        stub.close()


@pytest.mark.parametrize("match", ["path", "content"])
def test_each_upstream_has_a_url_of_its_own(recording, post, match):
    with start_stub(recording((asking("a"), "from a"), (asking("a"), "from b", "b.test:443")), match=match) as stub:
        assert [post(stub.url_for(f"https://{host}.test"), asking("a")) for host in "ba"] == ["from b", "from a"]


def test_the_default_goes_in_order_but_warns_of_a_different_request(recording, post):
    with start_stub(recording((asking("Weather at 10:00?"), "dry"), (asking("Tides?"), "low"))) as stub:
        assert post(stub.url, asking("Weather at 10:05?", seed=2)) == "dry" and stub.warnings == []
        assert post(stub.url, asking("Trees?")) == "low" and stub.problems == []
        assert "/messages/0/content differs: [-Tides-]{+Trees+}?" in stub.warnings[0]


def test_a_json_rpc_reply_takes_its_new_requests_id(recording, post):
    call = {"jsonrpc": "2.0", "method": "tools/list"}
    with start_stub(
        recording((call | {"id": 1}, 'data: {"jsonrpc":"2.0","result":{"id":1},"id":1}\n\n')), match="content"
    ) as stub:
        assert post(stub.url, call | {"id": 7}) == 'data: {"jsonrpc":"2.0","result":{"id":1},"id":7}\n\n'


def test_a_socket_is_played_in_step_with_the_client(tmp_path):
    with (
        start_stub(har(tmp_path / "f.har", REALTIME), speed=0) as stub,
        connect(stub.url_for("wss://api.test/v1/socket")) as socket,
    ):
        for way, value in REALTIME:
            if way == "<":
                assert json.loads(socket.recv(5)) == value
                continue
            assert socket.ping().wait(5)
            with pytest.raises(TimeoutError):
                socket.recv(0.005)
            socket.send(json.dumps(value))


def test_turns_may_change_sockets_and_a_miss_says_why(tmp_path):
    path = har(tmp_path / "f.har", response("A tree?", "Oak."), fish := response("A fish?", "Cod.", "resp_2"))
    with (
        start_stub(path, match="content", speed=0) as stub,
        connect(stub.url_for("wss://api.test/v1/socket")) as socket,
    ):
        socket.send(json.dumps(fish[0][1]))
        assert [json.loads(socket.recv(5)) for _ in fish[1:]] == [value for _, value in fish[1:]]
        socket.send(json.dumps(response("A bird?", "")[0][1]))
        assert "{+bird+}?" in json.loads(socket.recv(5))["error"]["message"]
        with pytest.raises(ConnectionClosedError):
            socket.recv(5)
        assert len(stub.problems) == len(stub.unused) == 1


def test_a_fault_cuts_a_played_socket(tmp_path):
    path = har(tmp_path / "f.har", turn := response("A tree?", "Oak."))
    with start_stub(path, speed=0, faults="cut@0") as stub, connect(stub.url_for("wss://api.test/v1/socket")) as socket:
        socket.send(json.dumps(turn[0][1]))
        assert json.loads(socket.recv(5)) == turn[1][1]
        with pytest.raises(ConnectionClosedError):
            socket.recv(5)
