"""What `profile new` makes of requests."""

import json
import tomllib

import httpx

from ratatoskr.analysis.inference.drafting import draft_profile
from ratatoskr.dialects.profiles.loading import parse_profile
from ratatoskr.recording.reader import RecordingReader
from ratatoskr.server.net.upstream import Upstream
from ratatoskr.server.proxy.server import ProxyServer
from ratatoskr.timeline.chooser import chooser_for
from ratatoskr.timeline.indexer import index
from tests.analysis.inference.test_events import WORDS, inferred
from tests.client.peer import Peer, document, stream
from tests.support import exchange, sse

KEY, OPS_KEY = "burrow-key-7f3a91", "burrow-ops-22c8e4"
EVENTS = [
    sse({"job": "j_4417ab90"}, "begun", 1),
    *(sse({"v": w}, "bit", n) for n, w in enumerate(WORDS, 2)),
    sse({}, "end", 9),
]
SERVER = {
    "/moles": [document({"all": [{"slug": "ada", "title": "Ada"}]})],
    "/holes": [document({"hole": {"no": "h_90210aa1"}, "mole": "ada"})],
    "/holes/h_90210aa1/ask": [stream(*EVENTS)],
    "/holes/h_90210aa1/log": [document([{"mine": True, "s": "How {deep}?"}, {"mine": False, "s": "".join(WORDS)}])],
    "/jobs/j_4417ab90/abort": [document({})],
    "/jobs/j_4417ab90": [stream(*EVENTS[2:])],
    "/ops/feed": [stream(sse({"up": True}, "boot"))],
}


def proxied(path, profile=None):
    with (
        Peer(SERVER) as peer,
        ProxyServer(Upstream(peer.url, None), path, profile=profile) as proxy,
        httpx.Client(base_url=proxy.url, headers={"X-Burrow-Key": KEY}) as client,
    ):
        client.get("/moles")
        client.get("/ops/feed", headers={"X-Burrow-Key": OPS_KEY})
        client.post("/holes", json={"mole": "ada", "note": None})
        client.post("/holes/h_90210aa1/ask", data={"q": "How {deep}?", "style": "{terse}"})
        client.post("/jobs/j_4417ab90/abort")
        client.get("/jobs/j_4417ab90", headers={"Last-Event-ID": "2"})
        client.get("/holes/h_90210aa1/log")
    return RecordingReader.open(path)


def test_a_proxied_conversation_gives_every_route_and_no_key(tmp_path):
    with proxied(tmp_path / "a.sse.zst") as reader:
        source = draft_profile(index(reader), "my-burrow")
    found = tomllib.loads(source)
    del found["events"]
    assert found == {
        "version": 1,
        "key_env": "MY_BURROW_API_KEY",
        "headers": {"X-Burrow-Key": "{key}"},
        "choices": {"route": "GET /moles", "items": "/all", "id": "/slug", "label": "/title"},
        "session": {"route": "POST /holes", "body": {"mole": "{choice}"}, "keep": {"session": "/hole/no"}},
        "turn": {
            "route": "POST /holes/{session}/ask",
            "form": {"q": "{prompt}", "style": "{{terse}}"},
            "keep": {"run": "/job"},
        },
        "cancel": {"route": "POST /jobs/{run}/abort"},
        "resume": {"route": "GET /jobs/{run}"},
        "history": {
            "route": "GET /holes/{session}/log",
            "user": {"text": "/*/s", "when": {"/*/mine": True}},
            "assistant": {"text": "/*/s", "when": {"/*/mine": False}},
        },
        "channels": {"admin": {"route": "GET /ops/feed", "refresh": "stream", "key_env": "MY_BURROW_ADMIN_KEY"}},
    }

    with proxied(tmp_path / "b.sse.zst", parse_profile(source, "burrow.toml", "burrow.toml")) as reader:
        timeline = index(reader, chooser_for(reader.header))
        assert [(turn.dialect, turn.prompt) for turn in timeline.view()] == [("burrow", "How {deep}?")]
        assert set(timeline.channels) == {"choices", "admin", "session", "cancel", "history"}


def turn_of(*bodies, events=EVENTS):
    records = [
        one
        for n, body in enumerate(bodies)
        for one in exchange(events, stream=n, start=n * 10**6, url="http://a/chat", body=body)
    ]
    return tomllib.loads(inferred(records))["turn"]


def test_a_session_that_the_first_reply_names():
    events = [sse({"chat": "c_77aa01bc"}, "begun"), *EVENTS[1:]]
    turn = turn_of({"ask": "Who digs?"}, {"ask": "And why?", "chat": "c_77aa01bc"}, events=events)
    assert (turn["body"], turn["keep"]) == ({"ask": "{prompt}", "chat": "{session}"}, {"session": "/chat"})


def test_ids_that_the_client_makes_up():
    ids = [f"{n}2345678-1234-4123-8123-123456789abc" for n in range(3)]
    turn = turn_of(*({"thread_id": ids[0], "nonce": one, "text": "Who digs?"} for one in ids[1:]))
    assert (turn["body"], turn["makes_session"]) == (
        {"thread_id": "{session}", "nonce": "{uuid}", "text": "{prompt}"},
        True,
    )


def test_a_history_that_is_sent_again():
    first = [{"role": "user", "content": "Who digs?"}]
    second = [*first, {"role": "assistant", "content": "".join(WORDS)}, {"role": "user", "content": "Why?"}]
    turn = turn_of(*({"model": "elm", "messages": messages} for messages in (first, second)))
    assert json.dumps(turn["body"]) == '{"model": "elm", "messages": "{messages}"}'
