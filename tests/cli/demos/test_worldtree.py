import pytest

from ratatoskr.cli.demos.worldtree import FIRST_PROMPT, demo_server
from ratatoskr.core.wire.body import parse_body
from tests.server.stub.clients import client_of
from tests.snapshots.recorded import PHASES
from tests.support import view_of

TURNS = "/v1/sessions/s1/turns"


@pytest.fixture
def demo():
    with demo_server(speed=0) as server, client_of(server.url) as client:
        yield server, client


def say(client, prompt):
    return view_of([client.post(TURNS, json={"content": prompt}).content], "worldtree")


def test_the_first_turn_fills_every_pane(demo):
    server, client = demo
    persona = client.get("/v1/personas").json()["personas"][0]["id"]
    with client.stream("GET", "/v1/admin/events") as admin:
        turn = say(client, FIRST_PROMPT)
        names = (parse_body(chunk)[0].name for chunk in admin.iter_raw())
        assert [next(names) for _ in range(4)] == ["server_started", "turn_started", "tool_dispatched", "turn_finished"]
    assert (turn.status, set(turn.phases)) == ("done", PHASES)
    assert turn.thinking and turn.usage and turn.tool_calls[0].result
    assert all(part in turn.text for part in ("scripted", "\n- ", "\n```"))
    assert client.get(f"/v1/personas/{persona}").json()["id"] == persona
    assert len({entry["valence"] for entry in client.get(f"/v1/personas/{persona}/affect").json()["entries"]}) > 3
    assert client.get("/v1/bifrost").json()["crossings"] == 1
    assert turn.tool_calls[0].name in [tool["name"] for tool in client.get("/v1/tools").json()["tools"]]
    assert "turn 0 enters Finishing" in server.server_log.read_text("utf-8")


def test_it_never_runs_out(demo):
    _, client = demo
    turns = [say(client, f"acorn {number}") for number in range(7)]
    assert {turn.status for turn in turns} == {"done"}
    assert "> acorn 6" in turns[6].text


def test_the_words_that_it_offers_do_what_it_says(demo):
    _, client = demo
    assert say(client, "an Error, please").status == "error"
    assert client.get("/v1/personas/ratatoskr").json()["mood"] == "rattled"
    assert "Ctrl-C" in say(client, "slow").text
    assert "six seconds" in say(client, "stall").text
    assert b"Mmf, acor\n" in client.post(TURNS, json={"content": "garble"}).content
    with pytest.raises(Exception, match="incomplete chunked read"):
        say(client, "drop")
    assert "about to snap." in view_of([client.get("/v1/sessions/s1/events").content], "worldtree").text
