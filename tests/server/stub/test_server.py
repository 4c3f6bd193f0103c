import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue
from urllib.parse import urlsplit

import httpx
import pytest

from ratatoskr.core.errors import RatatoskrError
from ratatoskr.server.stub.server import StubServer
from tests.server.stub.clients import CHAT, chunked, client_of, connect, on_the_wire, serving
from tests.support import COMMAND, exchange, saved, sse

OAK, ELM, ASH = (sse(tree, id=number) for number, tree in enumerate(["oak", "elm", "ash"], 1))
TREES = exchange([OAK, ELM, ASH])


def test_it_keeps_the_requests_it_got():
    with serving(TREES) as (stub, client):
        client.post(f"{CHAT}?a=1", content=iter([b'{"q":', b' "oak"}']), headers={"X-Key": "k"})
    (request,) = stub.requests
    assert (request.method, request.path, request.query) == ("POST", CHAT, "a=1")
    assert (request.json, request.header("X-KEY")) == ({"q": "oak"}, "k")


@pytest.mark.parametrize("header", [{"Host": "tree.example"}, {"Origin": "https://tree.example"}])
def test_only_loopback_names_are_answered_unless_allowed(header):
    with serving(TREES) as (stub, client):
        assert client.post(CHAT, headers=header).status_code == 403
        assert stub.requests == []
    with serving(TREES, allow_hosts=["tree.example"]) as (_, client):
        assert client.post(CHAT, headers=header).status_code == 200


def test_only_our_own_client_is_told_that_this_is_the_stub():
    with serving(TREES, loop=True) as (_, client):
        replies = [client.post(CHAT, headers={"User-Agent": agent}) for agent in ("ratatoskr/1", "curl/8")]
    assert ["x-ratatoskr-stub" in reply.headers for reply in replies] == [True, False]


def test_http_1_0_gets_a_body_that_ends_at_the_close():
    with serving(TREES) as (stub, _):
        assert on_the_wire(stub, f"POST {CHAT} HTTP/1.0\r\n\r\n")[1] == OAK + ELM + ASH


def test_an_offer_of_http_2_is_declined_and_the_body_is_still_read():
    offer = "Connection: Upgrade, close\r\nUpgrade: h2c\r\nContent-Length: 2"
    with serving(TREES) as (stub, _):
        assert on_the_wire(stub, f"POST {CHAT} HTTP/1.1\r\n{offer}\r\n\r\n{{}}")[0][0] == "HTTP/1.1 200 OK"
    assert [request.body for request in stub.requests] == [b"{}"]


def test_expect_head_and_nonsense():
    with serving(TREES) as (stub, _):
        with connect(stub) as connection:
            connection.sendall(b"POST / HTTP/1.1\r\nExpect: 100-continue\r\nContent-Length: 2\r\n\r\n")
            assert connection.recv(99) == b"HTTP/1.1 100 Continue\r\n\r\n"
        assert on_the_wire(stub, "HEAD / HTTP/1.1\r\nConnection: close\r\n\r\n")[1] == b""
        assert on_the_wire(stub, "oak and elm\r\n\r\n")[0][0] == "HTTP/1.1 400 Bad Request"


def test_a_status_fault_leaves_the_reply_for_the_retry():
    with serving(TREES, faults=["status=503,request=0"]) as (_, client):
        assert [client.post(CHAT).status_code for _ in range(2)] == [503, 200]


def test_faults_reach_the_wire_and_the_log():
    log = []
    with serving(TREES, faults=["repeat@0", "cut@1", "drop@7"], log=log.append) as (stub, _):
        assert on_the_wire(stub)[1] == chunked(OAK + OAK, ELM)
    assert log == [
        f"#0 POST {CHAT} → 200  chat.sse.zst, stream 0",
        f"#0 POST {CHAT}: cut after 51 B",
        f"#0 POST {CHAT}: drop@7 had no effect on this reply",
    ]


def test_merged_events_are_sent_before_a_recorded_cut():
    with serving(exchange([OAK, ELM], how="cut"), faults=["merge"]) as (stub, _):
        assert on_the_wire(stub)[1] == chunked(OAK + ELM)


def test_faults_leave_side_channels_alone():
    records = [*exchange([OAK], url="/side", role="admin"), *exchange([ELM], stream=1)]
    with serving(records, faults=["status=500,request=0"]) as (_, client):
        assert [client.post(path).status_code for path in ("/side", CHAT)] == [200, 500]


def test_hold_and_release():
    with serving(TREES, loop=True) as (stub, client):
        stub.holds.hold(0)
        with client.stream("POST", CHAT) as reply:
            chunks = reply.iter_raw()
            stub.holds.wait_for_hold()
            assert next(chunks) == OAK
            assert client.post(CHAT).content == OAK + ELM + ASH
            stub.holds.release()
            assert b"".join(chunks) == ELM + ASH
        with pytest.raises(TimeoutError):
            stub.holds.wait_for_hold(0)
        stub.holds.hold()
        stub.holds.release()
        assert client.post(CHAT).content == OAK + ELM + ASH


def test_a_hang_up_is_noticed_in_a_stall():
    log = SimpleQueue()
    with serving(TREES, faults=["stall=999s@0"], log=log.put) as (_, client):
        with client.stream("POST", CHAT) as reply:
            next(reply.iter_raw())
        assert [log.get(timeout=30) for _ in range(2)][1].endswith("the client hung up after 17 B")


def test_stopping_cuts_open_replies():
    with serving(TREES, faults=["stall=999s"]) as (stub, client), client.stream("POST", CHAT) as reply:
        stub.stop()
        with pytest.raises(httpx.TransportError):
            reply.read()


def test_many_clients_at_once():
    with serving(TREES, loop=True, speed=1) as (stub, _), ThreadPoolExecutor(20) as pool:
        assert set(pool.map(lambda _: on_the_wire(stub)[1], range(40))) == {chunked(OAK, ELM, ASH, b"")}


def test_wrong_options_are_named():
    with serving(TREES) as (stub, _), pytest.raises(RatatoskrError, match=r"cannot listen on .*already in use"):
        StubServer([], port=urlsplit(stub.url).port).start()
    for options in ({"match": "query"}, {"speed": -1}, {"speed": float("nan")}):
        with pytest.raises(RatatoskrError, match=f"--{next(iter(options))} takes"):
            StubServer([], **options)


def test_enter_releases_a_hold(tmp_path):
    (tmp_path / "s.toml").write_text('[[reply]]\nroute = "GET /"\nsteps = [{ hold = true }, { data = "oak" }]')
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([*COMMAND, "serve", tmp_path / "s.toml"], encoding="utf-8", **pipes) as process:
        try:
            with client_of(process.stdout.readline().strip()) as client, client.stream("GET", "/") as reply:
                assert "held" in [process.stderr.readline() for _ in range(3)][-1]
                print(file=process.stdin, flush=True)
                assert reply.read() == sse("oak")
        finally:
            process.send_signal(signal.SIGINT)
        assert process.wait() == 0


def test_the_command_prints_its_url_logs_and_stops_cleanly(tmp_path):
    arguments = [*COMMAND, "serve", saved(tmp_path / "trees.sse.zst", TREES), "--fault", "drop@1"]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE, encoding="utf-8") as process:
        try:
            with client_of(process.stdout.readline().strip()) as client:
                assert client.post(CHAT).content == OAK + ASH
        finally:
            process.send_signal(signal.SIGTERM)
        assert f"#0 POST {CHAT} → 200" in process.communicate()[1]
    assert process.returncode == 0
