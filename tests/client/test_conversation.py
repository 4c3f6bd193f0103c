import asyncio
import json
import threading

import pytest

from ratatoskr.client import channels, conversation, turn
from ratatoskr.client.backend import Backend
from ratatoskr.client.recorder import LiveSession
from ratatoskr.dialects.profiles.loading import header_for
from ratatoskr.recording.writer import Writer
from ratatoskr.server.stub.script import parse_script
from ratatoskr.server.stub.server import StubServer
from tests.client.peer import CUT, HANG, Peer, closed_port, document, profile_from, read_back, said, stream, talk
from tests.support import chat, chat_reply, sse, until, wait_for

CHAT, MODELS = "/v1/chat/completions", {"/v1/models": [document({"data": [{"id": "elm"}, {"id": "oak"}]})]}
TURNS = "/v1/sessions/s1/turns"
TEXT, DONE = sse({"content": "Hi"}, "text"), sse({}, "done")
WORLDTREE = {
    "/v1/personas": [document({"personas": [{"id": "odin", "name": "Odin"}, "loki"]})],
    "/v1/sessions": [document({"session_id": "s1"}), document({"id": "s2"})],
    TURNS: [stream(TEXT, DONE)],
    "/v1/sessions/s2/turns": [stream(TEXT, DONE)],
}


def sent(peer, path):
    return [json.loads(request.body) for request in peer.asked(path)]


def statuses(seen):
    return [turn.status for turn in seen.turns]


@pytest.mark.parametrize(
    ("profile", "key"),
    [
        ("openai-chat", "messages"),
        ("openai-responses", "input"),
        ("anthropic", "messages"),
        ("gemini", "contents"),
        ("ollama", "messages"),
    ],
)
def test_each_built_in_profile_keeps_history(tmp_path, profile, key):
    script = f'profile = "{profile}"\n[[turn]]\nsteps = [{{text = "An ash."}}]\n[[turn]]\nsteps = [{{text = "Tall."}}]'
    with StubServer([parse_script(script)]) as stub:
        seen = talk(tmp_path, stub.url, profile, ['Which "tree"? {key}', "How tall?"])
    assert [(turn.prompt, turn.text, turn.status) for turn in seen.turns] == [
        ('Which "tree"? {key}', "An ash.", "done"),
        ("How tall?", "Tall.", "done"),
    ]
    history = stub.requests[-1].json[key]
    assert len(history) == 3
    assert "An ash." in json.dumps(history[1])


@pytest.mark.parametrize(
    ("pointer", "reply"),
    [
        ("/words", stream(sse({"words": "An "}, "piece"), sse({"words": "ash."}, "piece"), sse({}, "end"))),
        ("", stream(sse("An ", "piece"), sse("ash.", "piece"), sse({}, "end"))),
        ("/words", document({"words": "An ash."})),
    ],
    ids=["named on the event line", "plain text", "not streamed"],
)
def test_an_events_table_keeps_history(tmp_path, pointer, reply):
    profile = f"""
        version = 1
        turn = {{ route = "POST /ask", body = {{ messages = "{{messages}}" }} }}
        events = {{ text = {{ event = "piece", text = "{pointer}" }}, done = {{ event = "end" }} }}
    """
    with Peer({"/ask": [reply, reply]}) as peer:
        talk(tmp_path, peer.url, profile, ["one", "two"])
    assert [message["content"] for message in sent(peer, "/ask")[1]["messages"]] == ["one", "An ash.", "two"]


def test_a_failed_turn_stays_that_turns_and_out_of_the_history(tmp_path):
    replies = [document({"error": {"message": "busy"}}, 500), stream(chat(content="Ha"), CUT), stream(*chat_reply())]
    with Peer({CHAT: replies, **MODELS}) as peer:
        seen = talk(tmp_path, peer.url, "openai-chat", ["one", "two", "three"])
    assert statuses(seen) == ["error", "cut", "done"]
    assert [message["content"] for message in sent(peer, CHAT)[2]["messages"]] == ["two", "Ha", "three"]


def test_without_a_cancel_route_the_stream_is_closed_at_once(tmp_path):
    async def script(talking):
        await talking.say("one", cancel_after=2)
        await talking.say("two")

    with Peer({CHAT: [stream(*chat_reply("a", "b", "c")[:-2], HANG), stream(*chat_reply("d"))], **MODELS}) as peer:
        seen = talk(tmp_path, peer.url, "openai-chat", script)
    assert [(turn.status, turn.text) for turn in seen.turns] == [("cancelled", "a"), ("done", "d")]
    assert sent(peer, CHAT)[1]["messages"][1]["content"] == "a"


def test_a_cancel_before_the_response_head_closes_the_request(tmp_path):
    async def script(talking):
        saying = asyncio.create_task(talking.say("one"))
        await until(lambda: peer.asked(CHAT))
        talking.cancel()
        await saying

    with Peer({CHAT: [[HANG]], **MODELS}) as peer:
        assert statuses(talk(tmp_path, peer.url, "openai-chat", script)) == ["cancelled"]


def test_a_cancel_route_is_called_and_the_reply_is_read_to_its_end(tmp_path):
    script = 'profile = "worldtree"\n[[turn]]\nsteps = [{text = "Once upon"}, {hold = true}, {text = "never"}]'
    with StubServer([parse_script(script)]) as stub:
        seen = talk(tmp_path, stub.url, "worldtree", lambda talking: talking.say("go", cancel_after=2), channels=False)
    (only,) = seen.turns
    assert (only.status, only.finish_reason, only.text) == ("cancelled", "user_cancel", "Once upon")
    assert seen.streams[only.streams[0]].close.how == "complete"


@pytest.mark.parametrize(
    ("cancel", "why"),
    [(document({"detail": "no such route"}, 404), "no such route"), (document({}), "did not confirm")],
)
def test_a_cancel_that_does_not_work_falls_back_to_closing(tmp_path, monkeypatch, cancel, why):
    monkeypatch.setattr(turn, "CANCEL_SECONDS", 0.3 if why == "did not confirm" else 30)
    with Peer({**WORLDTREE, TURNS: [stream(TEXT, HANG)], "/v1/sessions/s1/cancel": [cancel]}) as peer:
        seen = talk(tmp_path, peer.url, "worldtree", lambda talking: talking.say("go", cancel_after=1), channels=False)
    assert statuses(seen) == ["cancelled"]
    assert why in said(seen, "cancel")[-1]


def test_a_forced_cut_is_resumed(tmp_path):
    script = 'profile = "worldtree"\n[[turn]]\nsteps = [{raw = "retry: 1\\n\\n"}, {text = "a b c d"}]'
    with StubServer([parse_script(script)]) as stub:
        seen = talk(tmp_path, stub.url, "worldtree", lambda talking: talking.say("go", cut_after=2), channels=False)
    assert (seen.turns[0].text, statuses(seen), len(seen.result.streams)) == ("a b c d", ["done"], 2)


def test_another_persona_starts_another_session(tmp_path):
    async def script(talking):
        await talking.say("one")
        await talking.say("two")
        talking.choose("loki")
        await talking.say("three")
        await talking.settle(30)

    with Peer(WORLDTREE) as peer:
        seen = talk(tmp_path, peer.url, "worldtree", script)
    assert sent(peer, "/v1/sessions") == [{"persona": "odin"}, {"persona": "loki"}]
    assert (said(seen, "choice"), said(seen, "session")) == (["odin", "loki"], ["s1", "", "s2"])
    (listed,) = [note.data for note in seen.notes if note.kind == "choices"]
    assert listed == [{"id": "odin", "label": "Odin"}, {"id": "loki", "label": "loki"}]
    assert peer.asked("/v1/personas/loki/affect")


def test_a_reopened_session_is_not_given_a_guessed_persona(tmp_path):
    with Peer({**WORLDTREE, "/v1/sessions/a%2Fb/turns": [stream(DONE)]}) as peer:
        seen = talk(tmp_path, peer.url, "worldtree", ["hello"], session="a/b")
    assert (statuses(seen), peer.asked("/v1/sessions"), said(seen, "choice")) == (["done"], [], [])


def test_a_prompt_that_cannot_be_sent_is_kept_and_the_next_is_tried(tmp_path):
    sessions = [document({"sid": 7}), document({"detail": "full"}, 503), document({"id": "s1"})]
    with Peer({**WORLDTREE, "/v1/sessions": sessions}) as peer:
        seen = talk(tmp_path, peer.url, "worldtree", ["one", "two", "three"], channels=False)
    assert 'session.keep.session (/session_id, /id) finds no id in the reply {"sid": 7}' in seen.result[0].problem
    assert "HTTP 503" in seen.result[1].problem
    assert [note.data for note in seen.notes if note.kind == "not-sent"] == ["one", "two"]
    assert [turn.prompt for turn in seen.turns] == ["three"]


def test_a_cancel_ends_the_wait_for_a_session(tmp_path):
    async def script(talking):
        saying = asyncio.create_task(talking.say("one"))
        await until(lambda: peer.asked("/v1/sessions"))
        talking.cancel()
        return await saying

    with Peer({**WORLDTREE, "/v1/sessions": [[HANG]]}) as peer:
        assert "cancelled" in talk(tmp_path, peer.url, "worldtree", script, channels=False).result.problem


def test_side_channels_fail_alone_and_say_why(tmp_path, monkeypatch):
    monkeypatch.setattr(channels, "RETRY_SECONDS", (0.01,))
    sides = {
        "/v1/personas/odin": [document({"mood": "wry"})],
        "/v1/personas/odin/affect": [document({"detail": "private"}, 403)],
        "/v1/tools": [[CUT], document(["climb"])],
        "/v1/admin/events": [stream(b"retry: 1\n", sse({"n": 1}, id=1), CUT), stream(sse({"n": 2}, id=2), HANG)],
    }

    async def script(talking):
        await until(lambda: len(peer.asked("/v1/tools")) == len(peer.asked("/v1/admin/events")) == 2)
        for prompt in ("one", "two"):
            await talking.settle(30)
            await talking.say(prompt)
        await talking.settle(30)

    with Peer({**WORLDTREE, **sides}) as peer:
        seen = talk(tmp_path, peer.url, "worldtree", script)
    assert statuses(seen) == ["done", "done"]
    assert [len(peer.asked(path)) for path in sides] == [3, 1, 2, 2]
    assert said(seen, "channel", "affect") == ["GET /v1/personas/odin/affect: HTTP 403: private"]
    assert said(seen, "channel", "bifrost") == ["GET /v1/bifrost: HTTP 404: Not Found"]
    assert "reconnecting" in said(seen, "channel", "admin")[0]
    assert peer.asked("/v1/admin/events")[1].headers["last-event-id"] == "1"


def test_a_feed_that_turns_out_to_be_a_document_is_fetched_after_each_turn(tmp_path):
    with Peer({**WORLDTREE, "/v1/admin/events": [document([1])]}) as peer:

        async def script(talking):
            await until(lambda: b"[1]" in read_back(tmp_path / "talk.sse.zst").bodies)
            while len(peer.asked("/v1/admin/events")) < 2:
                await talking.say("again")

        assert said(talk(tmp_path, peer.url, "worldtree", script), "channel", "admin") == []


def test_a_channel_can_be_polled_and_wait_for_a_kept_value(tmp_path):
    profile = """
    version = 1
    dialect = "generic"
    turn = { route = "POST /ask", body = { q = "{prompt}", thread = "{thread}" }, keep.thread = "header:x-thread" }
    channels.queue = { route = "GET /threads/{thread}", refresh = 0.1 }
    """

    async def script(talking):
        await talking.settle(30)
        await talking.say("one")
        await talking.say("two")
        await until(lambda: len(peer.asked("/threads/t9")) >= 2)

    with Peer({"/ask": [stream(DONE, headers=["X-Thread: t9"])], "/threads/t9": [document([])]}) as peer:
        seen = talk(tmp_path, peer.url, profile, script)
    assert sent(peer, "/ask") == [{"q": "one"}, {"q": "two", "thread": "t9"}]
    assert said(seen, "channel", "queue") == ["waiting until there is a {thread}"]


def test_the_death_of_a_task_is_recorded_without_its_message(tmp_path, monkeypatch):
    async def broken(self):
        raise ValueError("hunter2")

    monkeypatch.setattr(channels.SideChannel, "_fetch", broken)
    with Peer(WORLDTREE) as peer:
        seen = talk(tmp_path, peer.url, "worldtree", lambda talking: talking.say("one"))
    assert statuses(seen) == ["done"]
    (text,) = said(seen, "task-failed", "tools")
    assert "the tools channel stopped" in text and "ValueError" in text and "hunter2" not in text


def test_a_bug_in_one_turn_leaves_the_next_alone(tmp_path, monkeypatch):
    run = conversation.Conversation._run

    async def sometimes(self, running, text):
        return 1 / 0 if text == "one" else await run(self, running, text)

    monkeypatch.setattr(conversation.Conversation, "_run", sometimes)
    with Peer(WORLDTREE) as peer:
        seen = talk(tmp_path, peer.url, "worldtree", ["one", "two"], channels=False)
    assert "ZeroDivisionError" in said(seen, "task-failed")[0]
    assert statuses(seen) == ["done"]


def test_the_key_is_sent_and_never_stored(tmp_path, monkeypatch):
    monkeypatch.setenv("TREE_PASS", "acorn-in-the-hollow")
    profile = """
    version = 1
    events.done = { event = "done" }
    key_env = "TREE_PASS"
    headers = { X-Knock = "{key}" }
    turn = { route = "GET /ask?q={prompt}&knock={key}" }
    """
    with Peer({"/ask": [stream(DONE)]}) as peer:
        seen = talk(tmp_path, peer.url, profile, ["a&b"])
    assert peer.requests[0].target == "/ask?q=a%26b&knock=acorn-in-the-hollow"
    assert "acorn" not in repr(seen.streams[0].request)
    assert seen.turns[0].prompt == "a&b"


def test_a_401_names_the_variable(tmp_path):
    with Peer({CHAT: [document({}, 401)], **MODELS}) as peer:
        assert "$OPENAI_API_KEY" in said(talk(tmp_path, peer.url, "openai-chat", ["one"]), "key-missing")[0]


def live_session(tmp_path, url, **options):
    server = Backend(url, profile_from("openai-chat"))
    writer = Writer(tmp_path / "live.sse.zst", header_for(server.profile, "live", []))
    return writer, LiveSession(writer, server, **options)


def test_the_controls_queue_cancel_and_choose_from_another_thread(tmp_path):
    started = threading.Event()
    with Peer({CHAT: [stream(chat(content="a"), started.set, HANG), stream(*chat_reply("b"))], **MODELS}) as peer:
        writer, session = live_session(tmp_path, peer.url)
        with writer, session:
            assert (session.unreachable(30), session.busy, session.trouble) == ("", False, None)
            session.send("one")
            session.send("two")
            assert session.busy and started.wait(30)
            session.choose("oak")
            session.cancel()
            wait_for(lambda: not session.busy)
    assert statuses(read_back(writer.path)) == ["cancelled", "done"]
    assert [body["model"] for body in sent(peer, CHAT)] == ["elm", "oak"]


def test_the_end_of_each_turn_is_announced_once_it_is_counted(tmp_path):
    announced = []
    with Peer({CHAT: [stream(*chat_reply("a")), document({}, 400)], **MODELS}) as peer:
        writer, session = live_session(tmp_path, peer.url, on_answered=lambda: announced.append(session.answered))
        with writer, session:
            session.send("one")
            session.send("two")
            wait_for(lambda: len(announced) == 2)
    assert announced == [1, 2]


def test_closing_a_session_in_mid_turn_leaves_a_closed_file(tmp_path):
    with Peer({CHAT: [stream(chat(content="a"), HANG)], **MODELS}) as peer:
        writer, session = live_session(tmp_path, peer.url)
        with writer, session:
            session.send("one")
            wait_for(lambda: [turn.text for turn in read_back(writer.path).turns] == ["a"])
        session.send("too late")
    seen = read_back(writer.path)
    assert (seen.state, statuses(seen), session.busy) == ("closed", ["cancelled"], False)


def test_a_session_knows_when_nothing_listens(tmp_path):
    with closed_port() as url:
        writer, session = live_session(tmp_path, url)
        with writer, session:
            assert "cannot connect to 127.0.0.1" in session.unreachable(30)
