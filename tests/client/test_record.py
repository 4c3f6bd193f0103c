import errno
import gzip
import io
import os
import signal
import ssl
import subprocess
import sys
import threading
from unittest import mock

import pytest
import trustme
import zstandard

from ratatoskr import cli
from ratatoskr.cli.demos import worldtree as demo
from ratatoskr.core.records import Chunk
from ratatoskr.recording import store
from ratatoskr.recording.writer import Writer
from tests.client.peer import CUT, HANG, Peer, closed_port, document, read_back, stream
from tests.support import COMMAND, chat, chat_reply, sse, wait_for

REPLY = chat_reply("Hel", "lo")
CHAT = "/v1/chat/completions"


@pytest.fixture
def command(monkeypatch, capsys):
    """Run the command in this process. Returns its exit code, stderr and stdout."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["ratatoskr", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit:
            cli.main()
        printed = capsys.readouterr()
        return exit.value.code, printed.err, printed.out

    return run


def unzipped(path):
    return zstandard.ZstdDecompressor().stream_reader(io.BytesIO(path.read_bytes()), read_across_frames=True).read()


def test_one_request_is_recorded_byte_for_byte(command, tmp_path):
    path = tmp_path / "my chat.sse.zst"
    with Peer({"/s": [stream(*REPLY)]}) as peer:
        code, err, out = command(
            "record", f"{peer.url}/s", "-H", "X-Api-Key: k3y-k3y-k3y", "-d", '{"a": 1}', "-o", path
        )
    (request,) = peer.requests
    assert (request.method, request.body, request.headers["content-type"]) == ("POST", b'{"a": 1}', "application/json")
    assert (request.headers["accept-encoding"], request.headers["x-api-key"]) == ("identity", "k3y-k3y-k3y")
    assert (code, out, unzipped(path), store.last()) == (0, "", b"".join(REPLY), path)
    assert "turn 0: done" in err and f"ratatoskr replay '{path}'" in err
    seen = read_back(path)
    assert "k3y" not in repr((seen.header, seen.streams[0].request))


def test_the_body_may_come_from_a_file_and_keeps_its_newlines(command, tmp_path):
    (tmp_path / "body").write_bytes(b"a=1\nb=\xff\n")
    with Peer({"/s": [stream(sse("x"))]}) as peer:
        assert command("record", f"{peer.url}/s", "-X", "PUT", "-d", f"@{tmp_path}/body")[0] == 0
    assert (peer.requests[0].method, peer.requests[0].body) == ("PUT", b"a=1\nb=\xff\n")


@pytest.mark.parametrize(
    ("reply", "why"),
    [
        (document({"error": {"message": "bad key"}}, 401), "bad key"),
        (stream(chat(content="a"), sse({"error": {"message": "overloaded"}})), "overloaded"),
        (stream(chat(content="a"), CUT), "closed the connection before the end"),
        (stream(chat(content="a")), "no terminal event"),
        (stream(status=307, headers=["Location: /elsewhere"]), "points to /elsewhere"),
        ([CUT], "disconnected"),
        ([b"SSH-2.0-tree\r\n\r\n"], "illegal status line"),
    ],
)
def test_a_bad_reply_is_recorded_and_exits_1(command, reply, why):
    with Peer({"/s": [reply]}) as peer:
        code, err, _ = command("record", f"{peer.url}/s")
    assert (code, len(peer.requests), read_back(store.last()).state) == (1, 1, "closed")
    assert why in err


def test_a_body_that_is_compressed_anyway_is_stored_decoded(command):
    packed = gzip.compress(b"".join(REPLY))
    with Peer({"/s": [stream(packed[:40], packed[40:], headers=["Content-Encoding: gzip"])]}) as peer:
        assert command("record", f"{peer.url}/s")[0] == 0
    assert unzipped(store.last()) == b"".join(REPLY)


@pytest.mark.parametrize("more", [[], ["--profile", "worldtree", "--say", "hi"], ["--say", "hi"]])
def test_a_refused_connection_is_one_line(command, more):
    with closed_port() as url:
        code, err, _ = command("record", url, *more)
    assert (code, err) == (2, f"ratatoskr: cannot connect to {url[7:]}: connection refused\n")


def test_a_socks_proxy_that_is_down_is_named_and_not_gone_around(command, monkeypatch):
    with closed_port() as url:
        monkeypatch.setenv("ALL_PROXY", url.replace("http", "socks5"))
        code, err, _ = command("record", "http://far.test/s")
    assert code == 2 and f"far.test through the proxy at {url[7:]}: connection refused" in err


def test_an_unknown_ca_is_one_line_and_cacert_mends_it(command, tmp_path):
    authority, tls = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    with Peer({"/s": [stream(*REPLY)]}, tls) as peer:
        code, err, _ = command("record", f"{peer.url}/s")
        assert (code, err.count("\n")) == (2, 1)
        assert "its certificate was refused" in err and "--cacert" in err
        assert command("record", f"{peer.url}/s", "--cacert", tmp_path / "ca.pem")[0] == 0


@pytest.mark.parametrize(
    ("arguments", "why"),
    [
        (["-H", "Bearer s3cret"], "-H number 1 is not of the form"),
        (["-H", "A: s3cret\nB: c"], "line break"),
        (["-H", "Authorization:", "s3cret"], "is a quote missing"),
        (["-X", "PO ST"], "not an HTTP method"),
        (["-d", "@missing.json"], "missing.json"),
        (["--cacert", "missing.pem"], "missing.pem"),
        (["--cancel-after", "1"], "needs --say"),
        (["--say", "hi", "-d", "{}"], "-d does not go with --say"),
        (["--say", "hi", "--profile", "ollama", "--session", "s"], "no server sessions"),
    ],
)
def test_bad_usage_is_one_line_and_makes_no_file(command, arguments, why):
    with closed_port() as url:
        code, err, _ = command("record", url, *arguments)
    assert (code, err.count("\n"), list(store.directory().glob("*.zst"))) == (2, 1, [])
    assert why in err and "s3cret" not in err


@pytest.mark.parametrize(
    ("head", "code"),
    [(b"", 0), (b"HTTP/2 200\r\ncontent-type: text/event-stream\r\n\r\n", 0), (b"HTTP/2 500\r\n\r\n", 1)],
)
def test_a_pipe_is_recorded_with_or_without_a_head(command, monkeypatch, head, code):
    reading, writing = os.pipe()
    os.write(writing, head + b"".join(REPLY))
    os.close(writing)
    with open(reading) as stdin:
        monkeypatch.setattr(sys, "stdin", stdin)
        assert command("record", "-")[0] == code
    assert unzipped(store.last()) == b"".join(REPLY)


def test_an_empty_pipe_is_not_called_done(command, monkeypatch):
    with open(os.devnull) as stdin:
        monkeypatch.setattr(sys, "stdin", stdin)
        code, err, _ = command("record", "-")
    assert code == 2 and "nothing came on stdin" in err
    assert read_back(store.last()).turns[0].status == "cut"


def test_cancel_after_counts_events_across_turns_and_cancels_once(command):
    with Peer({CHAT: [stream(*REPLY)]}) as peer:
        says = ["--say", "one", "two", "three"]
        code, _, _ = command("record", peer.url + CHAT, "--model", "elm", *says, "--cancel-after", len(REPLY) + 2)
    turns = read_back(store.last()).turns
    assert [(turn.status, turn.text) for turn in turns] == [("done", "Hello"), ("cancelled", "Hel"), ("done", "Hello")]
    assert code == 0


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_loses_nothing(tmp_path, number):
    path = tmp_path / "stopped.sse.zst"
    with (
        Peer({"/s": [stream(*REPLY[:2], HANG)]}) as peer,
        subprocess.Popen([*COMMAND, "record", f"{peer.url}/s", "-o", path], stderr=subprocess.PIPE) as process,
    ):
        wait_for(lambda: peer.requests and [turn.text for turn in read_back(path).turns] == ["Hel"])
        process.send_signal(number)
        assert b"Traceback" not in process.communicate(timeout=60)[1]
    seen = read_back(path)
    expected = ("died", "cut", -number) if number == signal.SIGKILL else ("closed", "cancelled", 0)
    assert (seen.state, seen.turns[0].status, process.returncode) == expected
    assert unzipped(path) == b"".join(REPLY[:2])


def test_live_without_a_terminal_points_to_record(command):
    with closed_port() as url:
        code, err, _ = command("live", url, "--profile", "ollama")
    assert (code, list(store.directory().glob("*.zst"))) == (2, [])
    assert "--say" in err


def test_demo_without_a_terminal_records_and_prints_its_first_turn(command, monkeypatch):
    demo_server = demo.demo_server
    monkeypatch.setattr(demo, "demo_server", lambda: demo_server(speed=0))
    code, _, out = command("demo")
    seen = read_back(store.last())
    assert (code, seen.header.origin, seen.turns[0].status) == (0, "synthetic", "done")
    assert demo.FIRST_PROMPT in out and "scripted" in out
    answered = {stream.request.role for stream in seen.streams if stream.response and not stream.failed}
    assert answered >= {"persona", "affect", "admin", "bifrost", "tools"} and seen.log


def test_a_disk_that_fails_only_for_a_moment_is_warned_of_at_once(command, monkeypatch, tmp_path):
    append, warned, warnings = Writer.append, threading.Event(), []

    def append_after_one_failure(writer, *records):
        if writer.lost_bytes or not isinstance(records[0], Chunk):
            return append(writer, *records)
        with mock.patch.object(writer, "_write", side_effect=OSError(errno.ENOSPC, "No space left on device")):
            append(writer, *records)
        append(writer)  # the gap fits, and the trouble is over
        return warned.wait(5)

    monkeypatch.setattr(Writer, "append", append_after_one_failure)
    monkeypatch.setattr(
        "ratatoskr.cli.console.ProgressLine.warn", lambda _, text: (warnings.append(text), warned.set())
    )
    with Peer({"/s": [stream(*REPLY)]}) as peer:
        code, err, _ = command("record", f"{peer.url}/s", "-o", tmp_path / "f.sse.zst")
    assert (code, "the disk failed for a while" in err) == (2, True)
    assert ["No space left on device" in each for each in warnings] == [True]
