"""Options as a user types them. The behaviour behind each is tested more fully beside its code."""

import asyncio
import json
import signal
import socket
import ssl
import subprocess
import sys
from contextlib import contextmanager

import httpx
import pytest
import trustme

from ratatoskr import open_recording
from ratatoskr.cli import dashboard
from ratatoskr.core.errors import RatatoskrError
from ratatoskr.dialects.profiles.schema import Route
from ratatoskr.recording import store
from tests.client.peer import HANG, Peer, document, read_back, stream
from tests.share.export.support import command
from tests.support import COMMAND, PATIENCE, chat_reply, exchange, run, saved, sse

CHAT = "/v1/chat/completions"
ASK = {"model": "elm", "stream": True, "messages": [{"role": "user", "content": "Who runs?"}]}
OPENAI = ["--profile", "openai-chat", "--model", "elm"]
OTHER_LOOPBACK = "127.0.0.2"


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def recording(tmp_path):
    return saved(tmp_path / "chat.sse.zst", exchange(chat_reply("A ", "squirrel."), body=ASK))


@pytest.fixture
def tls(tmp_path):
    """The context for a server that only `--cacert ca.pem` trusts."""
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    return context


@pytest.fixture
def other_loopback():
    try:
        socket.create_server((OTHER_LOOPBACK, 0)).close()
    except OSError:
        pytest.skip(f"this system has no {OTHER_LOOPBACK}")


@contextmanager
def serving(*arguments):
    """Run a command that prints its URL, and stop it as Ctrl-C does."""
    with subprocess.Popen([*COMMAND, *map(str, arguments)], stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        try:
            yield process, process.stdout.readline().decode().strip()
            process.send_signal(signal.SIGINT)
            process.said = process.communicate(timeout=PATIENCE)[1].decode()
        finally:
            process.kill()


def test_check_fails_on_a_warning_only_with_strict(tmp_path):
    warned = saved(tmp_path / "f.sse.zst", exchange(chat_reply("<think>", "hm", "</think>", "Six.")))
    strict = run("check", warned, "--strict")
    assert (strict.returncode, b"warning[think-tags]" in strict.stdout) == (1, True)
    assert command("check", warned).exit_code == 0
    assert command("check", warned, "--strict", "--ignore", "think-tags").exit_code == 0


@pytest.mark.parametrize("flag", ["--dialect", "--profile"])
@pytest.mark.parametrize("line", ["show", "context", "events", "check", "stats", "replay", "export --format markdown"])
def test_each_reading_command_looks_up_the_dialect_or_profile(recording, line, flag):
    with pytest.raises(RatatoskrError, match="no-such-name"):
        command(*line.split(), recording, flag, "no-such-name")


@pytest.mark.parametrize("flag", ["--dialect", "--profile"])
def test_a_chosen_dialect_replaces_the_detected_one(recording, flag):
    (turn,) = json.loads(command("stats", recording, "--json", flag, "anthropic").stdout)["turns"]
    assert turn["dialect"] == "anthropic"


def test_show_picks_a_turn(tmp_path):
    records = [*exchange(chat_reply("oak")), *exchange(chat_reply("ash"), stream=1, start=1_000_000)]
    shown = command("show", saved(tmp_path / "f.sse.zst", records), "--turn", 1, "-a").stdout
    assert ("oak" in shown, "ash" in shown) == (False, True)


def test_eval_repeats_a_set_and_compares_it_with_a_baseline(tmp_path, tls):
    (tmp_path / "set.toml").write_text('prompt = [{ text = "Sum?", reference = "forty-two" }]')
    with Peer({CHAT: [stream(*chat_reply("41.")), stream(*chat_reply("42."))]}, tls) as peer:
        line = ["eval", "set.toml", peer.url, *OPENAI, "--cacert", "ca.pem", "--output", "run.sse.zst"]
        assert command(*line, "--report", "before.json").exit_code == 0
        options = ["--repeat", 3, "--concurrency", 2, "--timeout", 30, "--header", "X-Tree: ash"]
        done = run(*line, *options, "--baseline", "before.json", "--force", "--json")
    report = json.loads(done.stdout)
    assert (done.returncode, report["samples"], report["settings"]["concurrency"]) == (0, 3, 2)
    assert report["baseline"]["word_error_rate"] == [1.0, 0.0]
    assert json.loads((tmp_path / "run.report.json").read_text()) == report
    assert [request.headers["X-Tree"] for request in peer.asked(CHAT)] == [None, "ash", "ash", "ash"]


def test_conform_sends_its_headers_to_a_server_that_it_is_told_to_trust(tmp_path, tls):
    with Peer({CHAT: [stream(*chat_reply("oak"))]}, tls) as peer:
        command("conform", peer.url, *OPENAI, "--cacert", "ca.pem", "--header", "X-Tree: ash", "--output", "f")
    assert {request.headers["X-Tree"] for request in peer.asked(CHAT)} == {"ash"}
    assert read_back(tmp_path / "f").turns[0].text == "oak"


def test_serve_listens_where_it_is_bound(recording, other_loopback):
    options = ["--bind", OTHER_LOOPBACK, "--port", 0, "--allow-host", "tree.test", "--speed", 0, "--loop"]
    with serving("serve", recording, *options) as (process, url), httpx.Client() as client:
        assert httpx.URL(url).host == OTHER_LOOPBACK
        replies = [client.post(url + CHAT, headers={"Host": host}) for host in ("tree.test", "tree.test", "ash.test")]
    assert [reply.status_code for reply in replies] == [200, 200, 403]
    assert (replies[1].content, process.returncode) == (b"".join(chat_reply("A ", "squirrel.")), 0)


def test_a_strict_serve_fails_if_a_reply_was_not_used(recording):
    with serving("serve", recording, "--strict") as (process, _):
        pass
    assert (process.returncode, CHAT in process.said) == (1, True)


def test_web_listens_where_it_is_bound(recording, other_loopback):
    options = ["--bind", OTHER_LOOPBACK, "--allow-host", "tree.test"]
    with serving("web", *options, "replay", recording) as (process, url), httpx.Client() as client:
        assert httpx.URL(url).host == OTHER_LOOPBACK
        replies = [client.get(url, headers=headers) for headers in ({}, {"Host": "tree.test"}, {"Host": "ash.test"})]
    assert [reply.status_code for reply in replies] == [200, 200, 403]
    assert "unencrypted" not in process.said


def test_record_gives_up_after_silence(tmp_path):
    with Peer({"/s": [stream(HANG)]}) as peer:
        done = command("record", f"{peer.url}/s", "--timeout", 0.2, "-o", "f")
    assert (done.exit_code, read_back(tmp_path / "f").turns[0].status) == (1, "cut")


def test_record_keeps_the_new_lines_of_a_server_log(tmp_path):
    (log := tmp_path / "server.log").write_text("old\n")

    def write_a_line():
        with log.open("a") as file:
            file.write("new\n")

    with Peer({CHAT: [stream(write_a_line, *chat_reply("oak"))]}) as peer:
        command("record", peer.url, *OPENAI, "--say", "Hi", "--server-log", log, "-o", "f")
    assert read_back(tmp_path / "f").log == ["new"]


def test_shrink_trusts_the_given_authority(tmp_path, tls):
    refusal = {"error": {"message": "no squirrels"}}
    records = exchange([json.dumps(refusal).encode()], body=ASK, status=400, content_type="application/json")
    with Peer({CHAT: [document(refusal, 400)]}, tls) as peer:
        options = ["--to", peer.url, "--cacert", "ca.pem", "--timeout", 30, "--budget", 2, "-o", "small.sse.zst"]
        done = command("shrink", saved(tmp_path / "f.sse.zst", records), "--turn", 0, *options)
    (turn,) = read_back(tmp_path / "small.sse.zst").turns
    assert (done.exit_code, turn.error.message) == (0, "HTTP 400: no squirrels")


def test_run_replaces_a_file_and_injects_a_fault_in_traffic_that_it_trusts(tmp_path, tls, monkeypatch):
    (tmp_path / "f").write_text("old")
    program = """import os, urllib.request
with urllib.request.urlopen(os.environ["OPENAI_BASE_URL"] + "/chat/completions", b"{}") as reply:
    print(reply.read().decode())"""
    with Peer({CHAT: [stream(*chat_reply("oak", "ash"))]}, tls) as peer:
        monkeypatch.setenv("OPENAI_BASE_URL", f"{peer.url}/v1")
        options = ["--cacert", "ca.pem", "--fault", "drop@1", "-o", "f", "--force"]
        done = run("run", *options, "--", sys.executable, "-c", program)
    assert (done.returncode, b"oak" in done.stdout, b"ash" in done.stdout) == (0, False, True)
    assert len(read_back(tmp_path / "f").turns) == 1


@pytest.fixture
def opened(monkeypatch):
    """Stand in for the terminal, and collect the options with which a chat or a replay would open."""
    seen = {}

    def collect(job_or_reader, **options):
        seen.update(options, job=job_or_reader)
        return 0

    monkeypatch.setattr(dashboard, "_has_terminal", lambda: True)
    monkeypatch.setattr(dashboard, "_chat", collect)
    monkeypatch.setattr(dashboard, "run_dashboard", collect)
    return seen


def test_live_hands_its_options_to_the_recorder(tls, opened):
    async def ask(server):
        async with server.client(None) as client:
            request = server.request(client, Route(route="GET /tree"), {})
            await client.send(request)
            return client.timeout.read

    options = ["--session", "s1", "--server-log", "server.log", "--header", "X-Tree: ash", "--timeout", 7, "--raw"]
    with Peer({}, tls) as peer:
        command("live", peer.url, "--profile", "worldtree", "--model", "elm", "--cacert", "ca.pem", *options)
        assert asyncio.run(ask(opened["job"].server)) == 7
    assert peer.asked("/tree")[0].headers["X-Tree"] == "ash"
    settings = opened["job"].settings
    assert (settings.choice, settings.session, settings.server_log.name) == ("elm", "s1", "server.log")
    assert opened["raw"]


def test_replay_and_demo_hand_their_options_to_the_dashboard(recording, opened):
    command("demo", "--raw")
    assert opened["raw"]
    command("replay", recording, "-f", "--speed", 2, "--at", "turn:0")
    assert (opened["follow"], opened["speed"], opened["at"], opened["raw"]) == (True, 2, "turn:0", False)


def test_profile_new_says_what_it_read_and_what_to_try_next(tmp_path, recording):
    (tmp_path / "my own.toml").write_text("old")
    said = command("profile", "new", "--from", recording, "-o", "my own.toml", "--force").stderr
    assert f"read 1 turn in {recording}" in said
    assert "try it with: ratatoskr conform URL --profile 'my own.toml'" in said
    only_a_reply = saved(tmp_path / "reply.sse.zst", exchange([sse({"text": "A squirrel runs."}, "token")]))
    assert "conform URL" not in command("profile", "new", "--from", only_a_reply, "-o", "reads.toml").stderr


def test_profile_new_names_its_rules_and_the_events_that_it_ignores(tmp_path):
    reply = saved(tmp_path / "reply.sse.zst", exchange([sse({}, "hello"), sse({"text": "A squirrel runs."}, "token")]))
    said = command("profile", "new", "--from", reply).stderr
    assert "it has rules for: text" in said
    assert "it ignores these events: hello;" in said


def test_make_test_warns_that_a_failed_turn_will_fail_again(tmp_path):
    store.remember_as_last(saved(tmp_path / "cut.sse.zst", exchange(chat_reply("oak")[:2], body=ASK)))
    with open_recording(store.last()) as recording:
        url = recording.turns()[0].url
    app = f"import json, urllib.request as u; u.urlopen({url!r}, json.dumps({ASK}).encode()).read()"
    said = command("make-test", "last", "-o", "test_app.py", "--", sys.executable, "-c", app).stderr
    assert "turn 0 failed in this recording" in said
    assert "failed" not in command("make-test", "last", "-o", "test_requests.py").stderr


@pytest.mark.parametrize("name", ["export", "pack", "stats", "mcp"])
def test_a_usage_line_marks_repeated_arguments_once(name):
    assert command(name, "--help").stdout.splitlines()[0].count("...") == 1
