"""What the frameworks' profiles ask of the client: forms, cursors, history, keys by route, and a silent cancel."""

import threading
from urllib.parse import parse_qs

from tests.client.peer import CUT, Peer, document, said, stream, talk
from tests.share.export.support import command
from tests.support import sse


def agno(name, index, **fields):
    return sse({"event": name, "run_id": "r", "session_id": "s", "event_index": index, **fields}, name)


QUICK = b"retry: 1\n\n"
AGNO = {
    "/agents": [document([{"id": "mole"}])],
    "/agents/mole/runs": [stream(QUICK, agno("RunStarted", 0), agno("RunContent", 1, content="Only"), CUT)],
}


def test_a_form_is_sent_and_a_turn_resumes_from_its_cursor(tmp_path):
    rest = stream(agno("RunContent", 2, content=" clay."), agno("RunCompleted", 3, content="Only clay."))
    with Peer(AGNO | {"/agents/mole/runs/r/resume": [rest]}) as peer:
        seen = talk(tmp_path, peer.url, "agno", ["a&b=ö"])
    (asked,), (resumed,) = peer.asked("/agents/mole/runs"), peer.asked("/agents/mole/runs/r/resume")
    assert asked.headers["content-type"] == "application/x-www-form-urlencoded"
    assert parse_qs(asked.body.decode()) == {"message": ["a&b=ö"], "stream": ["true"], "background": ["true"]}
    assert resumed.body == b"last_event_index=1&session_id=s"
    assert [(turn.prompt, turn.text, turn.status) for turn in seen.turns] == [("a&b=ö", "Only clay.", "done")]


def test_resumes_that_never_move_the_cursor_end(tmp_path):
    with Peer(AGNO | {"/agents/mole/runs/r/resume": [stream(sse({}, "replay"))]}) as peer:
        seen = talk(tmp_path, peer.url, "agno", ["dig"])
    assert (len(peer.asked("/agents/mole/runs/r/resume")), seen.turns[0].status) == (5, "cut")


def test_a_reopened_session_loads_its_history_before_its_next_turn(tmp_path):
    stored = {"events": [{"author": who, "content": {"parts": [{"text": who}]}} for who in ("user", "mole")]}
    route = "/apps/mole/users/user/sessions/s1"
    with Peer({"/list-apps": [document(["mole"])], route: [[0.05, *document(stored)]], "/run_sse": [stream()]}) as peer:
        seen = talk(tmp_path, peer.url, "adk", ["more"], session="s1")
        lost = talk(tmp_path, peer.url, "adk", ["more"], session="gone")
    (note,) = [note for note in seen.notes if note.kind == "earlier"]
    assert note.data == [{"role": "user", "text": "user"}, {"role": "assistant", "text": "mole"}]
    assert note.t <= seen.streams[-1].request.t
    assert "HTTP 404" in said(lost, "history")[0]


def test_a_server_with_no_terminal_event_confirms_a_cancel_by_closing(tmp_path):
    cancelled = threading.Event()
    replies = {
        "/threads": [document({"thread_id": "t"})],
        "/threads/t/runs/stream": [stream(sse({"run_id": "r", "attempt": 1}, "metadata"), cancelled)],
        "/threads/t/runs/r/cancel": [[cancelled.set, *document({})]],
    }
    with Peer(replies) as peer:
        seen = talk(tmp_path, peer.url, "langgraph", lambda chat: chat.say("dig", cancel_after=1), choice="mole")
    assert (seen.turns[0].status, seen.findings) == ("cancelled", [])


OWN = """version = 1
key_env = "USER_KEY"
headers = { X-Who = "{key}" }
turn = { route = "POST /ask", body = { q = "{prompt}", chat = "{session}" }, makes_session = true }
channels.admin = { route = "GET /ops", key_env = "OPS_KEY", refresh = "once" }
events.text = { event = "message", text = "" }
"""


def test_each_route_has_its_own_key_and_the_client_may_make_the_session(tmp_path, monkeypatch):
    monkeypatch.setenv("USER_KEY", "burrow-user-1234")
    monkeypatch.setenv("OPS_KEY", "burrow-ops-5678")
    with Peer({"/ask": [stream(sse("a"))], "/ops": [document({})]}) as peer:
        seen = talk(tmp_path, peer.url, OWN, ["one", "two"])
    sent = {(request.path, request.headers["x-who"]) for request in peer.requests}
    assert sent == {("/ask", "burrow-user-1234"), ("/ops", "burrow-ops-5678")}
    assert "burrow" not in repr([stream.request for stream in seen.streams])
    (session,) = said(seen, "session")
    assert all(session.encode() in request.body for request in peer.asked("/ask"))


def test_a_refused_body_names_the_fields(tmp_path):
    detail = [{"loc": ["body", name], "msg": "Field required"} for name in ("words", "mood")]
    with Peer({"/ask": [document({"detail": detail}, 422)]}) as peer:
        seen = talk(tmp_path, peer.url, OWN, ["one"], channels=False)
    assert seen.turns[0].error.message.endswith("body.words: Field required; body.mood: Field required")
    assert "ratatoskr conform" in said(seen, "refused")[0]


def test_a_tool_that_the_server_ran_needs_no_result_from_the_next_request(tmp_path):
    tool = {"tool_call_id": "c", "tool_name": "dig", "tool_args": {}, "result": "clay"}
    names = ["RunStarted", "ToolCallStarted", "ToolCallCompleted", "RunContent", "RunCompleted"]
    reply = stream(*(agno(name, n, tool=tool, content="Clay.") for n, name in enumerate(names)))
    with Peer(AGNO | {"/agents/mole/runs": [reply]}) as peer:
        seen = talk(tmp_path, peer.url, "agno", ["dig", "thanks"])
    assert [turn.parent for turn in seen.turns] == [None, 0]
    assert "tool-without-result" not in command("check", tmp_path / "talk.sse.zst").stdout
