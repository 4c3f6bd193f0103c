import json

import httpx
import pytest

from ratatoskr.core.errors import RatatoskrError
from ratatoskr.core.wire.body import parse_body
from ratatoskr.server.stub.script import load_script, parse_script
from tests.server.stub.clients import CHAT, serving
from tests.support import view_of

TURNS, CANCEL, EVENTS = (f"/v1/sessions/s1/{name}" for name in ("turns", "cancel", "events"))
ROUTES = {
    "worldtree": TURNS,
    "openai-chat": CHAT,
    "openai-responses": "/v1/responses",
    "anthropic": "/v1/messages",
    "ollama": "/api/chat",
    "gemini": "/v1beta/models/elm:streamGenerateContent",
}


def script(*turns, dialect="worldtree", more=""):
    return f'dialect = "{dialect}"\n' + "".join(f"[[turn]]\nsteps = [{steps}]\n" for steps in turns) + more


def events(body):
    return [(item.id, item.name, json.loads(item.data).get("content")) for item in parse_body(body)]


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("dialect", ROUTES)
def test_a_turn_reads_back_as_it_was_written(dialect, stream):
    steps = """{ thinking = "Look it up." }, { text = "Grüße, 世界" },
               { tool = "weather", arguments = { city = "Oslo" } }, { usage = { input = 3, output = 5 } }"""
    with serving(script(steps, dialect=dialect)) as (_, client):
        reply = client.post(ROUTES[dialect], json={"model": "elm", "stream": stream})
    turn = view_of([reply.content], dialect, content_type=reply.headers["content-type"])
    assert (turn.status, turn.thinking, turn.text) == ("done", "Look it up.", "Grüße, 世界")
    assert [(call.name, call.arguments) for call in turn.tool_calls] == [("weather", {"city": "Oslo"})]
    assert (turn.usage.input_tokens, turn.usage.output_tokens) == (3, 5)
    assert bool(turn.events) == stream


@pytest.mark.parametrize(("stream", "status"), [(True, 200), (False, 500)])
@pytest.mark.parametrize("dialect", ROUTES)
def test_an_error_is_an_event_or_a_status(dialect, stream, status):
    with serving(script('{ text = "So" }, { error = "out of acorns" }', dialect=dialect)) as (_, client):
        reply = client.post(ROUTES[dialect], json={"stream": stream})
    turn = view_of([reply.content], content_type=reply.headers["content-type"], status=reply.status_code)
    assert (reply.status_code, turn.status) == (status, "error")
    assert "out of acorns" in turn.error.message


@pytest.mark.parametrize(("dialect", "streams"), [("openai-chat", False), ("anthropic", False), ("ollama", True)])
def test_a_request_that_does_not_say_gets_its_apis_default(dialect, streams):
    with serving(script('{ text = "Hi" }', dialect=dialect)) as (_, client):
        assert ("content-length" not in client.post(ROUTES[dialect], json={}).headers) == streams


def test_turns_play_in_order_and_then_the_script_is_exhausted():
    with serving(script('{ text = "oak and" }', '{ text = ["elm and", ""] }')) as (stub, client):
        assert events(client.post(TURNS).content) == [("1", "text", "oak"), ("2", "text", " and"), ("3", "done", None)]
        assert events(client.post(TURNS).content)[:2] == [("4", "text", "elm and"), ("5", "text", "")]
        reply = client.post(TURNS)
    assert reply.status_code == 410
    assert reply.json()["error"]["message"] == stub.problems[0]
    assert stub.problems[0].startswith("script exhausted")


def test_when_repeat_and_the_prompt():
    more = """[[turn]]\nwhen = "oak|elm"\nrepeat = true\nsteps = [{ text = "<{prompt}>" }]"""
    with serving(script(more=more)) as (stub, client):
        for prompt in ("Oak", "ELM"):
            assert events(client.post(TURNS, json={"content": prompt}).content)[0][2] == f"<{prompt}>"
        assert client.post(TURNS, json={"content": "ash"}).status_code == 404
    assert stub.problems[0].endswith('turn[0] waits for "oak|elm", and the prompt is "ash"')


@pytest.mark.parametrize("pause", ["{ hold = true }", "{ wait = 999 }", "{ wait = inf }"])
def test_a_cancel_ends_any_pause(pause):
    with serving(script(f'{{ text = "oak" }}, {pause}, {{ text = "elm" }}'), speed=1) as (_, client):
        with client.stream("POST", TURNS) as reply:
            chunks = reply.iter_raw()
            next(chunks)
            assert client.post(CANCEL.replace("s1", "s2")).status_code == 409
            assert client.post(CANCEL).status_code == 200
            (last,) = parse_body(b"".join(chunks))
        assert (last.name, json.loads(last.data)["reason"]) == ("cancelled", "user_cancel")
        assert client.post(CANCEL).status_code == 409


def test_a_resume_gets_what_follows_its_id():
    with serving(script('{ text = "oak elm" }, { cut = true }, { text = "ash" }')) as (stub, client):
        with pytest.raises(httpx.RemoteProtocolError):
            client.post(TURNS)
        resumed = client.get(EVENTS, headers={"Last-Event-ID": "1"})
        assert events(resumed.content) == [("2", "text", " elm"), ("3", "text", "ash"), ("4", "done", None)]
        assert len(events(client.get(EVENTS).content)) == 4
        assert client.get(EVENTS, headers={"Last-Event-ID": "4"}).status_code == 204
        assert client.get(EVENTS, headers={"Last-Event-ID": "9"}).status_code == 404
    assert stub.problems == [f"no reply for this GET {EVENTS}: no event with the id 9 was sent"]


def test_a_hold_is_still_there_after_a_resume():
    with serving(script('{ text = "oak" }, { hold = true }, { text = "elm" }')) as (_, client):
        with client.stream("POST", TURNS) as reply:
            next(reply.iter_raw())
        with client.stream("GET", EVENTS, headers={"Last-Event-ID": "1"}) as reply:
            client.post(CANCEL)
            assert events(reply.read()) == [("2", "cancelled", None)]


def test_a_script_can_refuse_to_resume_once():
    refusal = '[[reply]]\nchannel = "resume"\nstatus = 503'
    with serving(script('{ text = "oak" }, { close = true }', more=refusal)) as (_, client):
        assert events(client.post(TURNS).content) == [("1", "text", "oak")]
        assert [client.get(EVENTS, headers={"Last-Event-ID": "1"}).status_code for _ in range(2)] == [503, 200]


def test_the_stub_answers_what_the_script_leaves_out():
    with serving(script(more='[[reply]]\nchannel = "bifrost"\njson = { open = true }')) as (stub, client):
        assert client.get("/v1/personas").json() == {"personas": [{"id": "scripted"}]}
        assert [client.post("/v1/sessions").json()["session_id"] for _ in range(2)] == ["s1", "s2"]
        assert client.get("/v1/tools").status_code == 404
        assert client.get("/v1/bifrost").json() == {"open": True}
        assert stub.problems == []
        assert client.get("/v1/bifrost").status_code == 410


def test_a_script_of_raw_events_needs_no_dialect():
    source = """[[reply]]
        route = "GET /feed/{name}"
        headers = { X-Tree = "oak" }
        steps = [{ raw = ": hi\\n" }, { event = "e", id = "a", data = "1\\n2" }, { data = { n = 3 } }]"""
    with serving(source) as (_, client):
        reply = client.get("/feed/trees")
        assert reply.content == b': hi\nid: a\nevent: e\ndata: 1\ndata: 2\n\ndata: {"n":3}\n\n'
        assert reply.headers["x-tree"] == "oak"
        assert client.get("/feed/trees", headers={"Last-Event-ID": "a"}).content == b'data: {"n":3}\n\n'


def test_routes_and_fields_come_from_a_profile_beside_the_script(tmp_path):
    (tmp_path / "mine.toml").write_text("""version = 1
        session = { route = "PUT /rooms", keep = { session = "header:X-Room" } }
        turn = { route = "POST /rooms/{session}/say", body = { q = "{prompt}" } }
        events = { text = { event = "tok", text = "/t" }, done = { event = "bye" } }""")
    (tmp_path / "script.toml").write_text('profile = "mine.toml"\n[[turn]]\nsteps = [{ text = "{prompt}" }]')
    with serving(tmp_path / "script.toml") as (_, client):
        assert client.put("/rooms").headers["x-room"] == "s1"
        text, done = parse_body(client.post("/rooms/s1/say", json={"q": "oak"}).content)
    assert (text.name, json.loads(text.data)["t"], done.name) == ("tok", "oak", "bye")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (script("", '{ text = "a" }, { txet = "b" }'), "turn[1].steps[1].txet: unknown key; did you mean text?"),
        (script("{ text = 3 }"), "turn[0].steps[0].text: expected a string or a list, got an integer"),
        (script('{ text = "a", wait = 1 }'), "turn[0].steps[0].wait: does not go with text"),
        (script("{}"), "turn[0].steps[0]: a step needs one of text, thinking"),
        (script("{ hold = false }"), "turn[0].steps[0].hold: must be true"),
        (script("{ wait = -1 }"), "turn[0].steps[0].wait: expected a number >= 0"),
        (script("{ usage = { inpt = 1 } }"), "turn[0].steps[0].usage.inpt: unknown key; did you mean input?"),
        (script("{ data = 2026-01-01 }"), "turn[0].steps[0].data: JSON cannot hold a date"),
        (script("{ result = 1 }"), "turn[0].steps[0].result: needs an id, or a tool step before it"),
        (script(dialect="openai"), "dialect: a script cannot speak openai; did you mean openai-chat?"),
        (script(more='[[reply]]\nchannel = "admn"'), "reply[0].channel: the profile has no route for admn; did you"),
        (script(more='[[reply]]\nroute = "/x"'), "reply[0].route: expected a method and a path"),
        (script(more="[[reply]]\nstatus = 204"), "reply[0]: needs a route"),
        (script(more='[[turn]]\nwhen = "("'), "turn[0].when: not a regular expression"),
        (script(more='[[turn]]\njson = 1\nbody = ""'), "turn[0]: give only one of json, body and steps"),
        ('[[turn]]\nsteps = [{ text = "a" }]', "turn[0].steps[0].text: needs a dialect"),
        ('profile = "absent.toml"', "profile: there is no profile absent.toml"),
        ("version = 2", "version: must be 1"),
        ("[[turn]", "not valid TOML"),
    ],
)
def test_a_wrong_script_gets_its_file_key_and_reason(source, message):
    with pytest.raises(RatatoskrError) as raised:
        parse_script(source, "s.toml")
    assert str(raised.value).startswith(f"s.toml: {message}")


def test_a_script_that_cannot_be_read(tmp_path):
    with pytest.raises(RatatoskrError, match=r"cannot read .*absent\.toml: No such file"):
        load_script(tmp_path / "absent.toml")
