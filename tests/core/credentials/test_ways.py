"""Both promises over each transport and importer, and out of each command. What was recorded also stays text."""

import ast
import asyncio
import json
import os
import re
import subprocess
import sys
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import duckdb
import httpx
import pytest
from mcp import Client
from websockets.sync.client import connect
from websockets.sync.server import serve

import ratatoskr
from ratatoskr.cli.made_tests import command_for_a_test
from ratatoskr.cli.mcp_server import build_server
from ratatoskr.core.credentials.detector import MASK
from ratatoskr.core.errors import RatatoskrError
from ratatoskr.core.wire.eventstream import EVENT_STREAM_TYPE
from ratatoskr.recording import store
from tests.core.credentials.test_promises import VIEWS, Run, stored
from tests.dialects.test_bedrock import converse, invoke
from tests.server.rerun.rig import app, record, serving
from tests.share.export.support import HOSTILE, command
from tests.sockets import response
from tests.support import chat_reply, exchange, saved

ACTED_ON = re.compile("[\x1b\x85\u202e]")
POSTS = """
import http.client, json, os, sys
_, _, host, path = os.environ["OPENAI_BASE_URL"].split("/", 3)
query, headers, body = json.load(open(sys.argv[1]))
for _ in range(int(sys.argv[2])):
    server = http.client.HTTPConnection(host)
    server.request("POST", f"/{path}/chat/completions{query}", body.encode(), headers)
    server.getresponse().read()
"""
TOOL_SERVER = """
import json, os, sys
request, said = json.loads(input()), json.load(open(sys.argv[1]))
print("started with", *sys.argv[2:], os.environ["GROVE_TOKEN"], said, file=sys.stderr)
print(json.dumps({"jsonrpc": "2.0", "id": 1, "result": {"content": [{"type": "text", "text": said}]}}))
"""


class Answers(BaseHTTPRequestHandler):
    """Gives its server's replies in turn, and then the last one again."""

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        status, kind, body = self.server.replies.pop(0) if self.server.replies[1:] else self.server.replies[0]
        self.wfile.write(f"HTTP/1.1 {status} X\r\nContent-Type: {kind}\r\nContent-Length: {len(body)}\r\n\r\n".encode())
        self.wfile.write(body)


class Trip(Run):
    """Each way in records a reply that repeats a credential amid hostile text, and returns what it printed."""

    def __init__(self, seed, folder):
        super().__init__(seed)
        self.path, self.notes = folder / "in.sse.zst", folder / "notes.json"
        self.said = f"Oak, {self.secrets[0]}, {self.secrets[-1]}. {HOSTILE}"
        self.asked = json.loads(self.body)
        self.asked["messages"].append({"role": "user", "content": HOSTILE})
        self.asked["model"] = HOSTILE
        self.replies[0] = 200, "text/event-stream", b"".join(chat_reply(self.said))

    def server(self):
        server = ThreadingHTTPServer(("127.0.0.1", 0), Answers)
        server.replies, server.url = self.replies, f"http://127.0.0.1:{server.server_port}"
        return serving(server, poll_interval=0.01)

    def client(self, times):
        self.notes.write_text(json.dumps([self.query, self.headers, json.dumps(self.asked)]))
        return ["--", *app(POSTS, self.notes, times)]

    def under_run(self, monkeypatch):
        monkeypatch.setenv("GROVE_TOKEN", self.secret())
        monkeypatch.setattr(sys, "argv", ["ratatoskr", "run", "app", "--token", self.secret(), self.secrets[-2]])
        with self.server() as server:
            monkeypatch.setenv("OPENAI_BASE_URL", f"{server.url}/v1")
            return command("run", "-o", self.path, *self.client(2)).output

    def on_a_socket(self, monkeypatch):
        (_, create), *events = response(self.asked["messages"], self.said, extra=self.asked["extra"])

        def answer(socket):
            socket.recv()
            for _, event in events:
                socket.send(json.dumps(event))

        with serve(answer, "127.0.0.1", 0) as server:
            threading.Thread(target=server.serve_forever, daemon=True).start()
            with ratatoskr.start_proxy(f"http://127.0.0.1:{server.socket.getsockname()[1]}", self.path) as proxy:
                url = f"ws{proxy.url.removeprefix('http')}/v1/responses{self.query}"
                with connect(url, additional_headers=self.headers, proxy=None) as socket:
                    socket.send(json.dumps(create))
                    assert len(list(socket)) == len(events)
        return ""

    def on_stdio(self, monkeypatch):
        arguments = self.asked | {"api_key": self.secrets[0], "headers": self.headers}
        call = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "t", "arguments": arguments}}
        self.notes.write_text(json.dumps(self.said))
        server = app(TOOL_SERVER, self.notes, "--api-key", self.secret(), f"postgres://ann:{self.secret()}@db/main")
        line = [sys.executable, "-m", "ratatoskr", "proxy", "--stdio", "-o", self.path, "--", *server]
        env = os.environ | {"GROVE_TOKEN": self.secret()}
        subprocess.run(line, input=json.dumps(call).encode() + b"\n", env=env, capture_output=True, check=True)
        return ""

    def in_frames(self, monkeypatch, frame=converse):
        events = [
            {"messageStart": {"role": "assistant"}},
            {"contentBlockDelta": {"contentBlockIndex": 0, "delta": {"text": self.said}}},
            {"contentBlockStop": {"contentBlockIndex": 0}},
            {"messageStop": {"stopReason": "end_turn"}},
        ]
        self.replies[0] = 200, EVENT_STREAM_TYPE, b"".join(frame(events))
        signed = f"Credential={self.secret()}/20260101/eu/bedrock/aws4_request, SignedHeaders=host"
        headers = self.headers | {
            "Authorization": f"AWS4-HMAC-SHA256 {signed}, Signature={self.secret()[-32:]}",
            "X-Amz-Security-Token": self.secrets[0],
        }
        with self.server() as server, ratatoskr.start_proxy(server.url, self.path) as proxy:
            url = f"{proxy.url}/model/elm/converse-stream{self.query}"
            httpx.post(url, headers=headers, json=self.asked, trust_env=False, verify=False)
        return ""

    def in_wrapped_frames(self, monkeypatch):
        return self.in_frames(monkeypatch, invoke)

    def from_a_log(self, monkeypatch):
        request = json.dumps(self.asked | {"api_key": self.secrets[0]})
        lines = [f"request: {request}", *self.replies[0][2].decode().split("\n\n")]
        self.notes.write_text("".join(f"12:00:00 DEBUG {line}\n" for line in lines))
        return command("export", self.notes, "-o", self.path).output

    def assert_clean(self, text, where):
        assert self.leaked(text) == [], where
        assert not ACTED_ON.search(text), where


def printed(*arguments):
    """A refusal is output too."""
    try:
        return command(*arguments).output
    except RatatoskrError as error:
        return ascii(error)


def told_over_mcp(path):
    one = {"recording": str(path)}
    calls = {"list_recordings": {}, "find": {"text": "Oak"}, "overview": one, "check": one}
    calls |= {"read_turn": one | {"turn": 0}, "read_context": one | {"turn": 0}}

    async def call_all():
        async with Client(build_server([path.parent])) as client:
            return [(await client.call_tool(*call)).content[0].text for call in calls.items()]

    return "\n".join(asyncio.run(call_all()))


def said_and_found(path):
    turn = json.loads(command("show", path, "--json").stdout)["turns"][0]
    found = set(re.findall(r"(?m)^(?:error|warning)\[([a-z-]+)\]", command("check", path).stdout))
    return turn["status"], turn["text"].startswith("Oak, ") and turn["text"].endswith(HOSTILE), found


WAYS = [Trip.under_run, Trip.on_a_socket, Trip.on_stdio, Trip.in_frames, Trip.in_wrapped_frames, Trip.from_a_log]


@pytest.mark.parametrize("way", WAYS)
def test_from_each_way_in_to_each_way_out(tmp_path, monkeypatch, way):
    trip = Trip(way.__name__, tmp_path)
    trip.assert_clean(way(trip, monkeypatch), "while recording")
    monkeypatch.delenv("GROVE_TOKEN", raising=False)
    store.remember_as_last(path := trip.path)
    assert trip.leaked(stored(path, responses=False)) == []
    first = json.loads(command("show", path, "--json").stdout)["turns"][0]["streams"][0]
    expected = re.sub("|".join(trip.secrets), "\0", json.dumps(trip.asked["extra"]))
    assert expected in MASK.sub(
        "\0", json.dumps(json.loads(command("cat", path, "--request", "--stream", first).stdout))
    )

    status, is_whole, found = said_and_found(path)
    assert (status, is_whole) == ("done", True) and "key-echoed" in found
    views = [[name, path, *flags] for name, *flags in VIEWS if name != "cat"]
    views += [["context", path, "--turn", 0, *flags] for flags in ([], ["--all"], ["--json"])]
    views += [["events", path], ["find", "Oak"], ["find", "Oak", "--json"], ["ls"], ["profile", "new", "--from", path]]
    for view in views:
        trip.assert_clean(printed(*view), view)
    trip.assert_clean(told_over_mcp(path), "mcp")
    command("export", path, "--content", "-o", table := tmp_path / "turns.parquet")
    assert trip.leaked(str(duckdb.read_parquet(str(table)).fetchall())) == []
    assert trip.leaked("".join(each.read_text("latin-1") for each in tmp_path.glob("state/**/*.sqlite*"))) == []

    with suppress(RatatoskrError):  # where no request went to a URL
        command("make-test", path, "-o", test := tmp_path / "test_it.py")
        trip.assert_clean(test.read_text(), "make-test")
        texts = [node.value for node in ast.walk(ast.parse(test.read_text())) if isinstance(node, ast.Constant)]
        assert any(str(text).endswith(HOSTILE) for text in texts)

    trip.assert_clean(command("redact", path, "-o", copy := tmp_path / "copy.sse.zst").output, "redact")
    assert trip.leaked(stored(copy, responses=True) + command("events", copy).output) == []
    assert said_and_found(copy) == (status, True, found - {"key-echoed"})
    trip.assert_clean(printed("diff", path, copy), "diff")


def test_what_is_sent_again(tmp_path, monkeypatch):
    trip = Trip("again", tmp_path)
    key, body = trip.secrets[0], {"model": "m", "messages": [{"role": "user", "content": HOSTILE}]}
    trip.replies = [(400, "application/json", json.dumps({"error": {"message": f"\x1b[31m Who is {key}?"}}).encode())]
    with trip.server() as server:
        sent = ["-H", f"Authorization: Bearer {key}", "--force", "-o"]
        trip.assert_clean(
            printed("record", f"{server.url}/v1/chat/completions", "-d", json.dumps(body), *sent, trip.path), "record"
        )
        for name in ("resend", "shrink"):
            said = command(name, trip.path, "--turn", 0, "--to", server.url, *sent, again := tmp_path / "again.sse.zst")
            trip.assert_clean(said.output, name)
            assert trip.leaked(stored(again, responses=False)) == []
        edit = f"/extra={json.dumps([{'name': 'X-Key', 'value': 'elm'}])}", f'/extra/0/value="{trip.secret()}"'
        line = ["resend", trip.path, "--turn", 0, "--to", server.url, "--set", edit[0], "--set", edit[1], *sent, again]
        monkeypatch.setattr(sys, "argv", ["ratatoskr", *map(str, line)])
        assert trip.leaked(command(*line).output + stored(again, responses=False)) == []
    trip.assert_clean(repr(command_for_a_test(["app", "--api-key", key, HOSTILE])), "make-test")


@pytest.mark.parametrize("model", ["arn%3Aprofile%2Felm", "a%0A%3F%23b"])
def test_a_path_is_sent_again_with_its_escapes(tmp_path, model):
    trip, route = Trip("path", tmp_path), f"/model/{model}/converse-stream"
    saved(trip.path, exchange(chat_reply("Oak"), url=f"http://127.0.0.1{route}", body={"messages": []}))
    with trip.server() as server:
        command("resend", trip.path, "--turn", 0, "--to", server.url, "-o", again := tmp_path / "again.sse.zst")
    assert f"{server.url}{route}" in stored(again, responses=False)


def test_a_rerun_does_not_repeat_what_is_new_in_a_request(tmp_path, monkeypatch):
    trip = Trip("rerun", tmp_path)
    trip.under_run(monkeypatch)
    trip.asked["added"] = {"note": "\x1b[31m Oak, elm", "apiKeys": [trip.secret()]}
    ran = command("rerun", trip.path, "-o", again := tmp_path / "again.sse.zst", *trip.client(1))
    assert "/added" in ran.output and trip.secrets[-1][:12] not in ran.output + stored(again, responses=True)
    trip.assert_clean(ran.output, "rerun")


@pytest.mark.skipif(sys.platform != "linux", reason="only there does a server on stdio join a run")
def test_a_server_that_joins_a_run_brings_its_keys(tmp_path):
    trip = Trip("joined", tmp_path)
    trip.notes.write_text('"Oak"')
    server = app(TOOL_SERVER.replace("input()", "'0'"), trip.notes, "--env", "TREE_KEY", trip.secret())
    line = ["env", f"GROVE_TOKEN={trip.secret()}", sys.executable, "-m", "ratatoskr", "proxy", "--stdio", "--", *server]
    kept = stored(record(line, stdin=subprocess.DEVNULL), responses=False)
    assert "started with --env TREE_KEY [masked-" in kept and trip.leaked(kept) == []


@pytest.mark.parametrize("match", ["body", "content"])
def test_a_miss_quotes_no_part_of_a_credential(tmp_path, match):
    trip = Trip("miss", tmp_path)
    trip.through_the_proxy(trip.path, "identity")
    asked = json.loads(trip.body)
    changed = [asked | {"added": each["config"]} for each in asked["extra"]]
    changed += [asked | {"model": f"{'elm ' * 11}{secret}"} for secret in (trip.secrets[0], trip.secrets[-1])]
    with ratatoskr.start_stub(trip.path, match=match) as stub, httpx.Client(trust_env=False, verify=False) as client:
        for body in changed[-12:]:
            miss = client.post(f"{stub.url}/v1/chat/completions{trip.query}", headers=trip.headers, json=body)
            assert miss.status_code == 404
            assert [secret for secret in trip.secrets if secret[-32:-24] in miss.text] == []
