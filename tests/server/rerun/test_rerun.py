import json
import subprocess
import sys

import pytest
from websockets.sync.server import serve

from ratatoskr.cli.made_tests import make_test
from ratatoskr.core.errors import RatatoskrError
from ratatoskr.core.records import Header, Note
from ratatoskr.recording import store
from ratatoskr.recording.packing import save
from ratatoskr.recording.reader import RecordingReader
from ratatoskr.server.rerun.bisecting import Bisection
from ratatoskr.server.rerun.replaying import LivePolicy
from ratatoskr.server.rerun.running import rerun_summary
from ratatoskr.server.rerun.testfile import Settings
from tests.server.proxy.rig import stored
from tests.server.proxy.test_stdio import CALLS, SERVER, STAND_IN
from tests.server.rerun.rig import CHATS, app, record, rerunner, serving
from tests.sockets import REALTIME, har, response, spoken
from tests.support import run

# Sends each argument on one socket, and after each request prints the event that ends the reply.
SOCKET = """
import json, os, sys
from websockets.sync.client import connect
with connect(os.environ["OPENAI_BASE_URL"].replace("http", "ws", 1) + "/socket", proxy=None) as socket:
    for message in sys.argv[1:]:
        socket.send(message)
        while "response.create" in message:
            if json.loads(event := socket.recv())["type"] in ("response.completed", "response.done", "error"):
                print(event)
                break
"""


def rerun(path, command, live=None, ignore=(), **options):
    with rerunner(path, command, ignore=ignore) as runner:
        outcome = runner.run(None, live, **options)
        return outcome, "\n".join(rerun_summary(outcome))


def marks(path):
    return [(note.kind, note.data) for note in stored(path, Note) if note.kind in ("replayed", "live")]


@pytest.fixture
def recorded(model, capfd):
    path = record(app(CHATS, "a,b", "c,d"))
    model.asked.clear()
    capfd.readouterr()
    return path


def test_requests_are_answered_by_content_in_any_order(model, recorded, capfd):
    outcome, said = rerun(recorded, app(CHATS, "c,d", "a"))
    assert (capfd.readouterr().out.split(), model.asked) == (["C", "D", "A"], [])
    assert marks(outcome.proxy.path) == [("replayed", 2), ("replayed", 3), ("replayed", 0)]
    assert "a fresh random id: " in said and "saved 30 tokens in" in said and "sent turn 1" in said
    assert (outcome.exit_status(strict=False), outcome.exit_status(strict=True)) == (0, 1)


def test_a_changed_request_fails_at_its_element_unless_that_is_ignored(model, recorded):
    outcome, said = rerun(recorded, app(CHATS, "a,x"))
    assert "differs from turn 1" in said and "/messages/3/content" in said and "[-b-]{+x+}" in said
    assert (outcome.exit_status(strict=False), model.asked) == (1, [])
    outcome, said = rerun(recorded, app(CHATS, "a,x"), ignore=["/messages/3", "/seed"])
    assert outcome.exit_status(strict=False) == 0 and "--ignore /seed points at nothing" in said


def test_with_live_only_what_changed_is_paid_for(model, recorded, tmp_path):
    ran = run("rerun", recorded, "--live", "-o", new := tmp_path / "new.sse.zst", "--", *app(CHATS, "a,x", "c,d"))
    assert (ran.returncode, ran.stdout.split(), model.asked) == (0, [b"A", b"X", b"C", b"D"], ["x"])
    assert b"replayed 3 of 4 turns, 1 live, 0 failed" in ran.stderr
    assert [kind for kind, _ in marks(new)] == ["replayed", "live", "replayed", "replayed"]
    assert b"close" not in run("diff", recorded, new).stdout.rpartition(b": same")[2]  # not timed


def test_live_from_sends_a_turn_and_those_that_continue_it(model, recorded):
    ran = run("rerun", recorded, "--live-from", "0", "--strict", "--", *app(CHATS, "a,b", "c,d"))
    assert (ran.returncode, model.asked) == (0, ["a", "b"])
    assert b"2 recorded and any changed requests go to real servers" in ran.stderr


def test_nothing_goes_live_past_the_budget(model, recorded):
    outcome, said = rerun(recorded, app(CHATS, "y,z"), LivePolicy(1))
    assert model.asked == ["y"] and "--budget of 1 live requests is spent" in said
    assert outcome.exit_status(strict=False) == 1


def test_requests_of_any_framing_share_one_connection(model, capfd):
    source = """
import http.client, json, os
_, _, host, path = os.environ["OPENAI_BASE_URL"].split("/", 3)
server = http.client.HTTPConnection(host)
def ask(method, body=None):
    server.request(method, f"/{path}/chat/completions", body)
    reply = server.getresponse()
    print(reply.status, "content" in reply.read().decode(), server.sock.getsockname()[1])
a, b = (json.dumps({"model": "m", "messages": [{"role": "user", "content": text}]}).encode() for text in "ab")
"""
    path = record(app(source + "ask('POST', a); server.close(); ask('POST', b)"))
    capfd.readouterr()
    outcome, _ = rerun(path, app(source + "ask('POST', iter([b[:9], b[9:]])); ask('GET'); ask('POST', a)"))
    statuses, has_content, ports = zip(*map(str.split, capfd.readouterr().out.splitlines()), strict=True)
    assert (statuses, has_content, len(set(ports))) == (("200", "424", "200"), ("True", "False", "True"), 1)
    stored_marks = [(note.stream, note.data) for note in stored(outcome.proxy.path, Note) if note.kind == "replayed"]
    assert stored_marks == [(0, 1), (2, 0)]


def test_a_rerun_has_no_network_and_needs_no_key(recorded, capfd):
    source = (
        "import os, urllib.request as u; print(os.environ['OPENAI_API_KEY'], flush=True); u.urlopen('http://a.invalid')"
    )
    _, said = rerun(recorded, app(source))
    assert "GET http://a.invalid/ is not in the recording" in said and "not-a-real-key" in capfd.readouterr().out


def test_a_command_in_a_strangers_recording_is_never_run(recorded, tmp_path):
    with RecordingReader.open(recorded) as reader:
        header = Header(origin="proxy", command=["ratatoskr", "run", "--", "touch", str(tmp_path / "ran")])
        save(theirs := tmp_path / "theirs.sse.zst", header, reader.records())
    assert run("rerun", theirs).returncode == 2
    assert run("rerun", theirs, "--no-strict", "--", *app(CHATS, "a")).returncode == 0
    assert store.last() == recorded
    make_test(str(theirs), tmp_path / "test_theirs.py", (), Settings(), force=False)
    assert not (tmp_path / "ran").exists() and "touch" not in (tmp_path / "test_theirs.py").read_text()


@pytest.fixture
def socket_model(monkeypatch):
    """Answers each request with the `replies` that a test gives it, and keeps what it was `told`."""

    def answer(socket):
        for _, value in server.greeting:
            socket.send(json.dumps(value))
        for message in socket:
            server.told.append(json.loads(message))
            for _, value in server.replies if "response.create" in message else ():
                socket.send(json.dumps(value))

    server = serve(answer, "127.0.0.1", 0)
    server.told, server.greeting = [], []
    monkeypatch.setenv("OPENAI_BASE_URL", f"http://127.0.0.1:{server.socket.getsockname()[1]}/v1")
    with serving(server):
        yield server


def sent(messages):
    return [json.dumps(value) for way, value in messages if way == ">"]


def test_a_live_turn_on_a_socket_is_given_the_replayed_turn_that_it_names(socket_model, tmp_path):
    first, second = response("A tree?", "Oak."), response("More?", "Elm.", "resp_2", previous_response_id="resp_1")
    socket_model.replies = response("", "Yew.", "resp_9")[1:]
    path, new = har(tmp_path / "f.har", first + second), tmp_path / "new.sse.zst"
    ran = run("rerun", path, "--live-from", "1", "-o", new, "--", *app(SOCKET, *sent(first + second)))
    (told,) = socket_model.told
    assert [item["role"] for item in told["input"]] == [
        "user",
        "assistant",
        "user",
    ] and "previous_response_id" not in told
    assert b"Yew." in ran.stdout and marks(new) == [("replayed", 0), ("live", None)]


def test_a_conversation_that_the_server_keeps_goes_live_only_from_its_start(socket_model, tmp_path):
    path, messages = har(tmp_path / "f.har", REALTIME[:11]), sent(REALTIME[:11])
    socket_model.greeting, socket_model.replies = [REALTIME[0], REALTIME[2]], spoken("r9", "Yew.")
    ran = run("rerun", path, "--live-from", "0", "-o", new := tmp_path / "new.sse.zst", "--", *app(SOCKET, *messages))
    assert socket_model.told == list(map(json.loads, messages)) and b"Yew." in ran.stdout
    assert marks(new) == [("live", None)]
    outcome, said = rerun(path, app(SOCKET, *messages, messages[-1]), LivePolicy(9))
    assert "go live from the first" in said and len(socket_model.told) == 3 and outcome.replayer.went_live == 0


@pytest.mark.skipif(sys.platform != "linux", reason="only there does a stand-in find the run")
def test_a_server_on_stdio_is_replayed_under_other_ids_and_not_started(tmp_path, capfd):
    command, calls = [*STAND_IN, "--", *app(SERVER.replace("exit(3)", ""))], tmp_path / "calls"
    calls.write_text(CALLS.replace("tide", "wind", 1))
    with calls.open() as stdin:
        path = record(command, stdin=stdin)
    capfd.readouterr()
    calls.write_text(CALLS.splitlines()[0] + "\n")
    with calls.open() as stdin:
        outcome, _ = rerun(path, command, stdin=stdin)
    printed = capfd.readouterr()
    assert json.loads(printed.out.splitlines()[-1])["id"] == 1 and "a log line" not in printed.err
    assert marks(outcome.proxy.path) == [("replayed", 1)]


def test_bisect_finds_the_reply_to_blame_in_few_reruns(model):
    command = app(CHATS, ",".join("abcdefghijkl"))
    model.answers = {"h": "wrong"}
    path = record(command)
    model.answers = {}
    ran = run("bisect", path, "--json", "--", *command)
    assert (ran.returncode, json.loads(ran.stdout)) == (0, {"turn": 7})
    assert 1 <= ran.stderr.count(b" live: exit ") <= 6
    with rerunner(path, command) as runner, pytest.raises(RatatoskrError, match="--budget of 2"):
        Bisection(runner, 1, 2, lambda line: None).run()


@pytest.mark.parametrize(
    ("source", "why"), [(CHATS, "succeeds with every reply"), (f"{CHATS}exit(1)", "fails with no reply")]
)
def test_bisect_blames_no_reply_where_none_decides(recorded, source, why):
    with rerunner(recorded, app(source, "a,b", "c,d")) as runner:
        culprit = Bisection(runner, 1, None, lambda line: None).run()
    assert culprit.turn is None and why in culprit.why


def test_a_recording_becomes_a_test_that_passes_and_can_fail(recorded, tmp_path, monkeypatch):
    key = "sk-proj-Zq7Lm2Vb9Xc4Nr8Tt1Yw6Kd3Hf5Gj0Ps"
    for name, path, command in [
        ("test_command.py", recorded, ["env", f"OPENAI_API_KEY={key}", *app(CHATS, "a,b", "c,d")]),
        ("test_requests.py", recorded, ()),
        ("test_socket.py", har(tmp_path / "f.har", REALTIME), ()),
        ("test_changed.py", recorded, ()),
    ]:
        make_test(str(path), written := tmp_path / name, command, Settings(), force=False)
    written.write_text(written.read_text().replace("'content': 'd'", "'content': 'x'"))
    assert key not in (tmp_path / "test_command.py").read_text()
    monkeypatch.delenv("OPENAI_BASE_URL")  # as in CI
    ran = subprocess.run([sys.executable, "-m", "pytest", "-q"], cwd=tmp_path, capture_output=True, text=True)
    assert "1 failed, 3 passed" in ran.stdout and "FAILED test_changed.py" in ran.stdout
