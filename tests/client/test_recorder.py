"""The recorder's own process, as `live` uses it."""

import os
import signal
import subprocess
import sys
import threading

import pytest

from ratatoskr.client.backend import Backend
from ratatoskr.client.conversation import ConversationSettings
from ratatoskr.client.recorder import RecorderJob, RecorderProcess
from ratatoskr.core.errors import RatatoskrError
from ratatoskr.recording import store
from tests.client.peer import HANG, Peer, closed_port, profile_from, read_back, stream
from tests.support import ROOT, chat_reply, wait_for

CHAT = "/v1/chat/completions"
REPLY = chat_reply("Hel", "lo")


def recorder_for(url, path, **settings):
    server = Backend(url, profile_from("openai-chat"))
    return RecorderProcess(RecorderJob(server, ConversationSettings("elm", **settings), path, False, ["live"]))


def test_its_controls_send_choose_and_cancel_and_its_clock_is_the_files(tmp_path):
    log, feed = os.pipe()
    os.set_inheritable(log, True)  # as a shell leaves it for `--server-log <(...)`
    os.write(feed, b"booted\n")
    with (
        Peer({CHAT: [stream(*REPLY), stream(*REPLY[:2], HANG)]}) as peer,
        recorder_for(peer.url, None, server_log=tmp_path / f"/dev/fd/{log}") as recorder,
    ):
        path = recorder.wait_until_ready()
        before = recorder.now()
        recorder.send("Grüße")
        assert recorder.busy
        wait_for(lambda: not recorder.busy)
        after = recorder.now()
        recorder.choose("oak")
        recorder.send("more")
        wait_for(lambda: [turn.text for turn in read_back(path).turns] == ["Hello", "Hel"])
        recorder.cancel()
        wait_for(lambda: not recorder.busy)
        assert recorder.trouble is None
    os.close(log), os.close(feed)
    seen = read_back(path)
    assert [(turn.prompt, turn.status) for turn in seen.turns] == [("Grüße", "done"), ("more", "cancelled")]
    assert b'"oak"' in peer.requests[-1].body
    assert before <= next(each.request.t for each in seen.streams if each.request.role == "turn") <= after
    assert (seen.state, recorder.state.loss, store.last(), len(seen.log)) == ("closed", None, path, 1)


def test_it_records_while_the_dashboard_is_frozen_and_closes_the_file_when_that_is_killed(tmp_path):
    path, frozen = tmp_path / "f.sse.zst", threading.Event()
    dashboard = """import sys, time, pathlib, tests.client.test_recorder as test
with test.recorder_for(sys.argv[1], pathlib.Path(sys.argv[2])) as recorder:
    recorder.wait_until_ready()
    recorder.send("go")
    time.sleep(60)"""
    with (
        Peer({CHAT: [stream(REPLY[0], frozen, *REPLY[1:])]}) as peer,
        subprocess.Popen([sys.executable, "-c", dashboard, peer.url, path], cwd=ROOT) as process,
    ):
        try:
            wait_for(lambda: any(request.method == "POST" for request in peer.requests))
            process.send_signal(signal.SIGSTOP)
            frozen.set()
            wait_for(lambda: [(turn.text, turn.status) for turn in read_back(path).turns] == [("Hello", "done")])
        finally:
            process.kill()
        wait_for(lambda: read_back(path).state == "closed")


def test_a_recorder_that_is_killed_is_reported_and_its_controls_stay_safe(tmp_path):
    with Peer({}) as peer, recorder_for(peer.url, tmp_path / "f.sse.zst") as recorder:
        recorder.wait_until_ready()
        recorder._process.kill()
        wait_for(lambda: recorder.trouble)
        recorder.send("anyone?")
        assert not recorder.busy
    assert "status -9" in recorder.state.loss


@pytest.mark.parametrize(("name", "why"), [("f.sse.zst", "cannot connect"), ("no/f.sse.zst", "cannot write")])
def test_what_stops_it_from_starting_is_an_error(tmp_path, name, why):
    with closed_port() as url, recorder_for(url, tmp_path / name) as recorder, pytest.raises(RatatoskrError, match=why):
        recorder.wait_until_ready()
