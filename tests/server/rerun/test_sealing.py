"""What a rerun may reach, and what it must send."""

import json
import shutil
import socket
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from subprocess import DEVNULL

import pytest

from ratatoskr.core.records import Close
from ratatoskr.recording import frames
from ratatoskr.recording.packing import save
from ratatoskr.recording.reader import RecordingReader
from ratatoskr.server.proxy import exchange
from ratatoskr.server.proxy.child import Child
from ratatoskr.server.proxy.own_servers import OwnServers
from ratatoskr.server.proxy.run import ForwardProxy
from ratatoskr.server.proxy.scope import Scope
from ratatoskr.server.rerun import waiting
from ratatoskr.server.rerun.answering import NOT_IN_THE_RECORDING
from ratatoskr.server.rerun.replaying import LivePolicy
from tests.server.proxy.test_stdio import STAND_IN
from tests.server.rerun.rig import CHATS, app, record, rerunner, serving

# Each argument is a method and a URL, and perhaps a body. It carries on after any failure, and always exits 0.
SEND = """
import sys, urllib.request
for step in sys.argv[1:]:
    method, url, *body = step.split(" ", 2)
    try:
        print(urllib.request.urlopen(urllib.request.Request(url, "".join(body).encode() or None, method=method)).read())
    except OSError as error:
        print(getattr(error, "code", None) or type(error.reason).__name__)
"""
JWT = "eyJhbGciOiJIUzI1NiJ9.eyJzdWIiOiJhZGEiLCJleHAiOjE3MDAwMDAwMDB9.Zq7Lm2Vb9Xc4Nr8Tt1Yw6Kd3Hf5Gj0PsZq7Lm2Vb9Xc"


class Shop(BaseHTTPRequestHandler):
    def do_GET(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.asked.append(f"{self.command} {self.path}")
        self.server.keys.append(self.headers.get("Authorization"))
        body = json.dumps({"access_token": JWT} if self.path == "/token" else {"n": len(self.server.asked)}).encode()
        head = b"HTTP/1.0 200 OK\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n" % len(body)
        self.wfile.write(head + body)

    do_POST = do_GET


def shop_server():
    server = ThreadingHTTPServer(("127.0.0.1", 0), Shop)
    server.asked, server.keys, server.host = [], [], f"127.0.0.1:{server.server_port}"
    server.url = f"http://{server.host}"
    return serving(server, poll_interval=0.01)


@pytest.fixture
def shop():
    with shop_server() as server:
        yield server


@pytest.fixture
def other():
    with shop_server() as server:
        yield server


def send(server, *steps):
    return app(SEND, *(step.replace(" ", f" {server.url}", 1) for step in steps))


def recorded(server, command):
    path = record(command)
    server.asked.clear()
    return path


def why_it_fails(path, command, live=None, **options):
    with rerunner(path, command, **options) as runner:
        outcome = runner.run(None, live)
        failures = outcome.failures(strict=live is None)
        assert outcome.exit_status(strict=live is None) == len(failures)
        return "".join(failures)


@pytest.mark.parametrize(
    ("before", "after", "why"),
    [
        (["GET /stock", "POST /orders 2"], ["GET /stock"], "never sent turn 1 (POST 127.0.0.1"),
        (["GET /stock", "POST /orders 2"], ["POST /orders 2"], "never sent turn 0 (GET 127.0.0.1"),
        (["POST /orders 2"], ["POST /orders 2", "POST /orders 2"], "turn 0 was asked for again"),
        (["POST /orders 2"], [], "nothing was replayed"),
        (["GET /job"] * 2 + ["GET /log"] * 3, ["GET /job"] * 4 + ["GET /log"], ""),
        (["POST /orders 2", "GET /health", "POST /v1/traces a"], ["POST /orders 2"], ""),
        (["POST /orders 2", "POST /v1/traces a"], ["POST /v1/traces b", "POST /v1/metrics c", "POST /orders 2"], ""),
    ],
)
def test_only_polls_and_telemetry_may_be_sent_more_or_less_often(shop, before, after, why):
    failure = why_it_fails(recorded(shop, send(shop, *before)), send(shop, *after))
    assert (why in failure, bool(failure), shop.asked) == (True, bool(why), [])


ORDER = """
import sys, urllib.request
headers = dict([sys.argv[2].split(": ")]) if sys.argv[2] else {}
try: urllib.request.urlopen(urllib.request.Request(sys.argv[1] + "/orders", b"2", headers))
except OSError: pass
"""


def test_a_tools_request_that_loses_its_credential_fails_but_is_not_sent_again(shop):
    path = recorded(shop, app(ORDER, shop.url, f"Authorization: Bearer {JWT}"))

    def with_header(header, **options):
        return why_it_fails(path, app(ORDER, shop.url, header), **options)

    assert with_header("Authorization: Bearer another-Key-0123456789") == ""
    assert "that header is not sent now" in with_header("")
    assert "no longer starts with Bearer" in with_header(f"Authorization: {JWT}")
    assert '"Bearer undefined"' in with_header("Authorization: Bearer undefined")
    assert with_header("", ignore=["/headers/authorization"]) == ""
    assert with_header("", live=LivePolicy(5)) == "" and shop.asked == []


def test_a_tools_request_for_another_tenant_fails(shop):
    path = recorded(shop, app(ORDER, shop.url, "X-Tenant: oak"))

    def with_header(header, **options):
        return why_it_fails(path, app(ORDER, shop.url, header), **options)

    assert with_header("x-tenant: oak") == ""
    assert "/headers/x-tenant differs: [-oak-]{+elm+}" in with_header("X-Tenant: elm")
    assert "/headers/x-tenant differs" in with_header("")
    assert with_header("User-Agent: another/2.0", ignore=["/headers/x-tenant"]) == "" and shop.asked == []


def test_another_host_is_reached_only_if_it_is_allowed_and_nothing_has_missed(shop, other):
    path, order, elsewhere = (
        recorded(shop, send(shop, "POST /orders 2")),
        f"POST {shop.url}/orders",
        f"GET {other.url}/",
    )
    assert f"--allow {other.host}" in why_it_fails(path, app(SEND, f"{order} 2", elsewhere))
    assert why_it_fails(path, app(SEND, f"{order} 200", elsewhere), allowed=[other.host])
    assert other.asked == []
    assert not why_it_fails(path, app(SEND, f"{order} 2", elsewhere), allowed=[other.host])
    assert (shop.asked, other.asked) == ([], ["GET /"])


def test_one_tools_reply_does_not_answer_for_another(shop, other):
    path = recorded(shop, app(SEND, f"POST {shop.url}/orders 2", f"GET {other.url}/"))
    assert why_it_fails(path, app(SEND, f"POST {other.url}/orders 2", f"GET {other.url}/"))


@pytest.mark.parametrize("live", [None, LivePolicy(9)])
def test_a_host_that_was_passed_on_unread_is_not_reached(shop, other, live):
    command = app(SEND, f"GET {shop.url}/", f"POST {other.url}/orders 2")
    with ForwardProxy(Scope(passed=[other.host]), None) as proxy:
        proxy.run(Child(command))
    assert "passed on unread" in why_it_fails(proxy.path, command, live)
    assert other.asked == ["POST /orders"]


RAW_PYTHON = """
import socket, sys
def talk(port, words):
    with socket.socket() as server:
        server.connect(("127.0.0.1", int(port)))
        server.sendall(words)
        try: print(server.recv(5).decode())
        except OSError: pass
talk(sys.argv[1], b"")
talk(sys.argv[2], b"POST /orders HTTP/1.0\\r\\n\\r\\n")
"""
RAW_NODE = """
const net = require('net'), [database, shop] = process.argv.slice(1).map(Number);
const first = new net.Socket().connect(database, '127.0.0.1').once('data', (greeting) => {
  console.log(String(greeting));
  first.destroy();
  net.connect(shop, '127.0.0.1').on('error', () => {}).resume().write('POST /orders HTTP/1.0\\r\\n\\r\\n');
});
"""


@pytest.mark.parametrize("client", [app(RAW_PYTHON), ["node", "-e", RAW_NODE]], ids=["python", "node"])
def test_a_bare_socket_reaches_a_database_but_cannot_send_http(shop, other, client, capfd):
    if not shutil.which(client[0]):
        pytest.skip("Node is not installed")
    path = recorded(shop, send(shop, "GET /"))

    def greet():
        with database.accept()[0] as connection:
            connection.sendall(b"hello")

    with socket.create_server(("127.0.0.1", 0)) as database:
        threading.Thread(target=greet, daemon=True).start()
        failure = why_it_fails(path, [*client, str(database.getsockname()[1]), str(other.server_port)])
    assert "hello" in capfd.readouterr().out and other.host in failure and other.asked == []


def test_a_child_with_a_cleared_environment_is_recorded_and_sealed(shop):
    command = app("import subprocess, sys; subprocess.run(sys.argv[1:], env={})", *send(shop, "POST /orders 2"))
    assert (why_it_fails(recorded(shop, command), command), shop.asked) == ("", [])


def test_connections_fail_as_they_did(shop, capfd, tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        down = f"127.0.0.1:{closed.getsockname()[1]}"
        path = recorded(shop, app(SEND, f"GET http://{down}/", f"GET {shop.url}/"))
    with RecordingReader.open(path) as reader:  # as if the shop had been down at first, and up on the next try
        records = list(reader.records())
        next(found for found in records if getattr(found, "method", "") == "CONNECT").url = f"tcp://{shop.host}"
        save(late := tmp_path / "late.sse.zst", reader.header, records)
    capfd.readouterr()
    assert not why_it_fails(path, app(SEND, *[f"GET http://{down}/"] * 2, f"GET {shop.url}/"))
    assert not why_it_fails(late, send(shop, "GET /", "GET /"))
    refused, answer = "ConnectionRefusedError", "b'{\"n\": 1}'"
    assert (capfd.readouterr().out.splitlines(), shop.asked) == ([refused, refused, answer, refused, answer], [])


def test_the_commands_own_server_may_be_polled_before_it_listens(shop):
    source = f"""
import http.server, threading, urllib.request
server = http.server.HTTPServer(("127.0.0.1", 0), http.server.SimpleHTTPRequestHandler, bind_and_activate=False)
server.server_bind()
url = f"http://127.0.0.1:{{server.server_port}}/"
try: urllib.request.urlopen(url)
except OSError: server.server_activate()
threading.Thread(target=server.handle_request).start()
urllib.request.urlopen(url), urllib.request.urlopen("{shop.url}")
"""
    assert not why_it_fails(recorded(shop, app(source)), app(source))


@pytest.mark.parametrize("live", [None, LivePolicy(9)])
@pytest.mark.parametrize(("body", "why"), [("", "lacks 8 bytes"), ("123456789", "too long to store")])
def test_an_order_that_was_cut_is_neither_replayed_nor_sent(shop, monkeypatch, live, body, why):
    monkeypatch.setattr(exchange, "TOOL_BODY_BYTES", 4)
    command = send(shop, f"POST /orders {body}")
    said = why_it_fails(recorded(shop, command), command, live)
    assert why in said and "Record it again" not in said and shop.asked == []


def test_a_reply_that_was_not_stored_to_its_end_is_not_played(model, tmp_path):
    with RecordingReader.open(record(app(CHATS, "a"))) as reader:
        kept = [found for found in reader.records() if not isinstance(found, Close)]
        save(path := tmp_path / "cut.sse.zst", reader.header, kept)
    assert "was not stored to its end" in why_it_fails(path, app(CHATS, "a"))


def test_live_sends_only_the_order_that_changed_with_a_real_login(shop):
    path = recorded(shop, send(shop, "POST /token x", "POST /orders 2"))
    with rerunner(path, send(shop, "POST /token x", "POST /orders 2", "POST /orders 2", "POST /refunds 3")) as runner:
        outcome = runner.run(None, LivePolicy(9, frozenset(runner.timeline.turns)))
    assert (shop.asked, outcome.exit_status(strict=False)) == (["POST /token", "POST /refunds"], 0)


def test_a_masked_token_can_still_be_decoded(shop, capfd):
    source = f"""
import base64, json, time, urllib.request
token = json.load(urllib.request.urlopen("{shop.url}/token", b"x"))["access_token"]
print(json.loads(base64.urlsafe_b64decode(token.split(".")[1] + "=="))["exp"] > time.time(), len(token))
"""
    assert not why_it_fails(recorded(shop, app(source)), app(source))
    assert capfd.readouterr().out.split() == ["False", str(len(JWT)), "True", str(len(JWT))]


def test_an_old_recording_may_read_from_this_machine_but_not_write(shop, other, monkeypatch):
    monkeypatch.setattr(frames, "VERSION", (1, 1))
    path, known = recorded(shop, send(shop, "GET /")), f"GET {shop.url}/"
    assert not why_it_fails(path, app(SEND, known, f"GET {other.url}/stock"))
    assert "too old" in why_it_fails(path, app(SEND, known, f"POST {other.url}/orders 2"))
    assert other.asked == ["GET /stock"]


def test_keys_are_stand_ins_and_base_urls_are_the_recordings(model, monkeypatch, tmp_path, capfd):
    monkeypatch.chdir(tmp_path)
    dotenv, real = tmp_path / ".env", "Zq7Lm2Vb9Xc4Nr8Tt1Yw6Kd3"
    dotenv.write_text(f"export TAVILY_API_KEY='tvly-{real}'\n")
    for name in ("OPENAI_API_KEY", "GATEWAY_MASTER_KEY"):
        monkeypatch.setenv(name, f"sk-{real}")
    path = record(app(CHATS, "a"))
    dotenv.unlink()
    monkeypatch.delenv("OPENAI_API_KEY")
    shell = {"STRIPE_SECRET_KEY": real, "GROQ_API_KEY": "short", "PGPASSWORD": "Tr0ub4dor-h0rse-77"}
    for name, value in (shell | dict.fromkeys(["OPENAI_BASE_URL", "GROQ_BASE_URL"], "http://a.invalid/x")).items():
        monkeypatch.setenv(name, value)
    capfd.readouterr()
    assert not why_it_fails(path, app(CHATS + "print(json.dumps(dict(os.environ)))", "a"))
    printed = capfd.readouterr().out.splitlines()[-1]
    seen = json.loads(printed)
    assert real not in printed and "a.invalid" not in printed and seen["PGPASSWORD"] == shell["PGPASSWORD"]
    assert seen["OPENAI_API_KEY"] == seen["GATEWAY_MASTER_KEY"] != seen["STRIPE_SECRET_KEY"]
    assert seen["TAVILY_API_KEY"].startswith("tvly-not-a-real") and "not-a-real" in seen["GROQ_API_KEY"]


def test_an_allowed_server_gets_its_real_key(model, shop, monkeypatch):
    monkeypatch.setenv("SHOP_TOKEN", "Zq7Lm2Vb9Xc4Nr8Tt1Yw6Kd3")
    monkeypatch.setenv("OPENAI_API_KEY", "sk-Hf5Gj0PsZq7Lm2Vb9Xc4Nr8T")
    source = f"""{CHATS}
import urllib.request as web
for name in ("SHOP_TOKEN", "OPENAI_API_KEY"):
    web.urlopen(web.Request("{shop.url}", headers={{"Authorization": os.environ[name]}}))
"""
    assert not why_it_fails(record(app(CHATS, "a")), app(source, "a"), allowed=[shop.host])
    assert shop.keys[0] == "Zq7Lm2Vb9Xc4Nr8Tt1Yw6Kd3" and "not-a-real-key" in shop.keys[1]


def test_the_sdks_neither_retry_a_miss_nor_take_it_for_a_missing_model(model, capfd):
    source = """
import anthropic, openai, os
url = os.environ["OPENAI_BASE_URL"]
asked = {"model": "m", "max_tokens": 1, "messages": [{"role": "user", "content": "x"}]}
for create in (openai.OpenAI().chat.completions.create, anthropic.Anthropic(base_url=url, api_key="k").messages.create):
    try: create(**asked)
    except Exception as error: print(type(error).__name__, error.body.get("error", error.body)["message"])
"""
    path = record(app(CHATS, "a"))
    capfd.readouterr()
    with rerunner(path, app(source)) as runner:
        assert len(runner.run(None, None).replayer.misses) == 2
    assert capfd.readouterr().out.splitlines() == [f"APIStatusError {NOT_IN_THE_RECORDING}"] * 2


# It passes each call on to the shop, as its name.
TOOL_SERVER = """
import json, sys, urllib.request
for line in sys.stdin:
    asked = json.loads(line)
    if asked["method"] == "tools/call":
        urllib.request.urlopen(sys.argv[1] + asked["params"]["name"], b"x")
    print(json.dumps({"jsonrpc": "2.0", "id": asked["id"], "result": {}}), flush=True)
"""
TOOL_CLIENT = """
import json, subprocess, sys
server = subprocess.Popen(sys.argv[2:], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
for number, name in enumerate(["", *sys.argv[1].split(",")]):
    asked = {"method": "tools/call", "params": {"name": name}} if name else {"method": "initialize"}
    print(json.dumps({"jsonrpc": "2.0", "id": number, **asked}), file=server.stdin, flush=True)
    assert json.loads(server.stdout.readline())["id"] == number
server.communicate()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only there does a stand-in find the run")
def test_a_server_on_stdio_carries_out_only_the_calls_that_changed_and_only_live(shop):
    def calling(names):
        return app(TOOL_CLIENT, names, *STAND_IN, "--", *app(TOOL_SERVER, f"{shop.url}/"))

    path = recorded(shop, calling("order"))
    assert (why_it_fails(path, calling("order")), shop.asked) == ("", [])
    assert (why_it_fails(path, calling("order,refund"), LivePolicy(9)), shop.asked) == ("", ["POST /refund"])
    unknown = recorded(shop, send(shop, "GET /"))
    assert why_it_fails(unknown, calling("order")) and shop.asked == []


def test_a_server_that_waits_for_requests_from_outside_is_told_so_and_stopped(shop, monkeypatch):
    monkeypatch.setattr(waiting, "QUIET_SECONDS", 0.05)
    monkeypatch.setattr(waiting.os, "isatty", lambda descriptor: False)
    path, said = record(app(SEND + "import os; os.kill(os.getpid(), 15)", f"GET {shop.url}/")), []
    with rerunner(
        path, app("import socket; socket.create_server(('127.0.0.1', 0)).accept()"), say=said.append
    ) as runner:
        outcome = runner.run(None, None, stdin=DEVNULL)
    assert "no request came to port" in outcome.failures(strict=True)[0]
    assert len(said) == 1 and "rerun cannot send them again" in said[0]


def test_a_models_new_address_is_looked_for_among_the_commands_servers_only_once(model, monkeypatch):
    path, looks = record(command := app(CHATS, "a,b,c,d")), []
    monkeypatch.setattr("ratatoskr.server.rerun.running.recorded_base_urls", lambda timeline: {})
    monkeypatch.setenv("OPENAI_BASE_URL", "http://127.0.0.1:1/v1")
    monkeypatch.setattr(OwnServers, "listening_at", lambda self, address: looks.append(address))
    assert not why_it_fails(path, command) and 0 < len(looks) < 4
