"""The keys of a live session, from the dashboard through to the server and back through the file."""

import json
import threading

from ratatoskr.cli.demos.worldtree import demo_server
from ratatoskr.client.backend import Backend
from ratatoskr.client.recorder import LiveSession
from ratatoskr.dialects.profiles.loading import header_for, load_profile
from ratatoskr.recording.writer import Writer
from tests.client.peer import HANG, Peer, document, read_back, stream
from tests.client.test_with_dashboard import live
from tests.support import chat_reply, sse, until
from tests.ui.dashboard.driver import in_loop, viewing

PROFILE = """
version = 1
key_env = "OAK_KEY"
headers = { Authorization = "Bearer {key}" }
[turn]
route = "POST /%s"
body = { say = "{prompt}" }
[resume]
route = "GET /rest"
[events]
text = { event = "word", text = "/%s" }
done = { event = "end" }
"""


async def say(viewer, session, text):
    session.send(text)
    await until(lambda: not session.busy)
    await viewer.settle()


@in_loop
async def test_the_header_names_the_server_and_each_new_session(tmp_path):
    with demo_server(speed=0) as demo, live(tmp_path / "f", demo.url, "worldtree") as session:
        async with viewing(tmp_path / "f", controls=session, follow=True) as viewer:
            await say(viewer, session, "one")
            assert viewer.screen.split()[1:5] == [demo.url, "ratatoskr", "session", "s1"]
            await viewer.press("escape", "S")
            await viewer.until("a new session begins here")
            assert "s1" not in viewer.screen.splitlines()[0]
            await say(viewer, session, "two")
            assert "session s2" in viewer.screen.splitlines()[0]
            await viewer.press("L")
            await viewer.until("not reloaded")


@in_loop
async def test_a_new_session_leaves_the_history_behind_and_a_model_can_be_typed(tmp_path):
    with (
        Peer({"/v1/chat/completions": [stream(*chat_reply("hi"))] * 2}) as peer,
        live(tmp_path / "f", peer.url, "openai-chat", choice="elm") as session,
    ):
        async with viewing(tmp_path / "f", controls=session, follow=True) as viewer:
            await say(viewer, session, "one")
            await viewer.press("escape", "S", "p", *"ash1", "enter")
            await say(viewer, session, "two")
    sent = json.loads(peer.asked("/v1/chat/completions")[-1].body)
    assert (sent["model"], sent["messages"]) == ("ash1", [{"role": "user", "content": "two"}])


@in_loop
async def test_a_reloaded_profile_sends_and_reads_later_turns_and_a_broken_one_changes_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("OAK_KEY", "acorn-1234567890")
    (profile := tmp_path / "oak.toml").write_text(PROFILE % ("old", "a"))
    reply = stream(sse({"a": "first", "b": "second"}, "word"), sse({}, "end"))
    with Peer({"/old": [reply] * 2, "/new": [reply]}) as peer:
        server = Backend(peer.url, load_profile(str(profile)))
        with (
            Writer(tmp_path / "f", header_for(server.profile, "live", []), secrets=server.secrets) as writer,
            LiveSession(writer, server) as session,
        ):
            async with viewing(tmp_path / "f", controls=session, follow=True) as viewer:
                await say(viewer, session, "one")
                for source in ("version = ", PROFILE % ("new", "b")):
                    profile.write_text(source)
                    await viewer.press("escape", "L")
                    await say(viewer, session, "again")
                assert "the profile was not reloaded" in viewer.pane("Transcript")
    profile.unlink()
    assert [turn.text for turn in read_back(tmp_path / "f").turns] == ["first", "first", "second"]


@in_loop
async def test_a_feed_starts_afresh_when_a_restarted_server_does_not_know_its_last_id(tmp_path):
    feed = [stream(b"retry: 1\n", sse({}, "before", id=7)), document({}, 400), stream(HANG)]
    profile = PROFILE % ("old", "a") + '[channels.admin]\nroute = "GET /feed"\nrefresh = "stream"'
    with Peer({"/feed": feed}) as peer, live(tmp_path / "f", peer.url, profile) as session:
        async with viewing(tmp_path / "f", size=(160, 48), controls=session, follow=True) as viewer:
            await viewer.until("reconnected")
            assert "✖" not in viewer.pane("Admin")
    assert [request.headers.get("last-event-id") for request in peer.requests] == [None, "7", None]


@in_loop
async def test_a_silent_turn_is_dropped_at_once_and_with_none_running_the_next_is(tmp_path):
    words, held = [sse({"a": word}, "word", id=n) for n, word in enumerate("abcd")], threading.Event()
    end = sse({}, "end", id=4)
    routes = {
        "/old": [stream(b"retry: 1\n\n", words[0], held), stream(b"retry: 1\n\n", *words, end)],
        "/rest": [stream(*words[1:], end), stream(words[3], end)],
    }
    with Peer(routes) as peer, live(tmp_path / "f", peer.url, PROFILE % ("old", "a")) as session:
        async with viewing(tmp_path / "f", controls=session, follow=True) as viewer:
            session.send("one")
            await viewer.until("streaming")
            await viewer.press("escape", "x")
            await until(lambda: not session.busy)
            held.set()
            await viewer.press("x")
            await say(viewer, session, "two")
    assert [(turn.text, len(turn.streams)) for turn in read_back(tmp_path / "f").turns] == [("abcd", 2)] * 2
