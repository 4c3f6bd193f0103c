import json
import socket
import tomllib

import pytest

from ratatoskr.client.conform.events import event_rows
from ratatoskr.client.conform.openapi import as_route, body_for, nearest, operations_in
from ratatoskr.client.conform.results import Judgement, changed
from ratatoskr.core.errors import RatatoskrError
from ratatoskr.core.safetext import safe
from ratatoskr.dialects.profiles.loading import parse_profile
from ratatoskr.dialects.profiles.registry import builtin_profile
from ratatoskr.recording import store
from ratatoskr.server.stub.script import parse_script
from ratatoskr.server.stub.server import StubServer
from tests.client.conform.grove import grove
from tests.share.export.support import command

WORLDTREE = builtin_profile("worldtree")
CHANNELS = "".join(
    f'[[reply]]\nchannel = "{role}"\nrepeat = true\n'
    + ('steps = [{event = "boot", data = {}}, {wait = inf}]\n' if role == "admin" else "json = {}\n")
    for role in WORLDTREE.channels
)
PLAIN = '[[turn]]\nsteps = [{phase = "Streaming"}, {text = "One two three"}]\n'
HELD = '[[turn]]\nsteps = [{text = "One two"}, {hold = true}, {text = "three"}]\n'
PAUSED = '[[turn]]\nsteps = [{raw = "retry: 1\\n\\n"}, {text = "One two"}, {wait = 0.2}, {text = "three"}]\n'


def conform(url, *arguments):
    result = command("conform", url, *arguments)
    rows = [line.split("  ") for line in result.stdout.splitlines() if line[:1].isalpha()]
    result.verdicts = {next(filter(None, rest)).strip(): verdict for verdict, *rest in rows}
    return result


def stub(script, start='profile = "worldtree"\n'):
    return StubServer([parse_script(start + script)])


def test_the_stub_matches_the_worldtree_profile():
    with stub(PLAIN + HELD + PAUSED + CHANNELS) as server:
        result = conform(server.url, "--profile", "worldtree")
    assert result.verdicts == {
        **dict.fromkeys([*WORLDTREE.routes(), "event text", "event phase", "event done", "event cancelled"], "ok"),
        "events": "unproved",
        "history": "unproved",
    }
    assert "confirmed, user_cancel" in result.stdout
    assert result.exit_code == 0


def test_following_its_advice_leads_from_the_guesses_to_a_working_profile(tmp_path):
    mine, profile, outputs = tmp_path / "mine.toml", "worldtree", []
    with grove() as server:
        for _ in range(5):
            result = conform(server.url, "--profile", profile, "--fix", mine, "--force")
            profile = mine
            outputs.append(result.stdout)
        assert result.exit_code == 0, result.stdout
        assert [name for name, verdict in result.verdicts.items() if verdict != "ok"] == ["events", "history"]
        turn, cancelled, resumed = json.loads(command("show", store.known()[-1], "--json").stdout)["turns"]
        server.honours_ids = False
        assert conform(server.url, "--profile", mine).verdicts["resume"] == "mismatch"
    line = WORLDTREE.line_of("turn.route")
    assert f'line {line}: route = "POST /api/conversations/{{session}}/messages"' in outputs[0]
    assert 'saw say: {"kind": "say", "seq": "a", "body": {"piece": "One"}}' in outputs[3]
    assert not any("personal words" in output for output in outputs)
    assert (turn["text"], turn["thinking"], turn["phases"]) == ("One two", "Hm.", ["Plan"])
    assert [(call["name"], call["arguments"], call["result"]) for call in turn["tool_calls"]] == [
        ("count", {"to": 2}, [1, 2])
    ]
    assert (cancelled["status"], resumed["text"], len(resumed["streams"])) == ("cancelled", "One two", 2)


def test_without_openapi_it_names_the_line_and_reads_a_validation_error(tmp_path):
    rows = [Judgement("", "ok", "", changes={"session.route": "POST /api/conversations"})]
    (tmp_path / "mine.toml").write_text(changed(WORLDTREE.source, rows))
    with grove(openapi=None) as server:
        result = conform(server.url, "--profile", tmp_path / "mine.toml", "--model", "oak")
    assert f"correct choices.route (line {WORLDTREE.line_of('choices.route')})" in result.stdout
    assert 'body = { agent_slug = "{choice}" }' in result.stdout
    assert (result.verdicts["turn"], result.exit_code) == ("unproved", 1)


def test_a_wrong_session_route_gets_its_line_though_no_persona_was_found(tmp_path):
    with grove(openapi=None) as server:
        result = conform(server.url, "--profile", "worldtree", "--fix", tmp_path / "mine.toml")
    assert f"correct session.route (line {WORLDTREE.line_of('session.route')})" in result.stdout
    assert "no line was changed" in result.stderr


@pytest.mark.parametrize(
    ("turn", "words"),
    [
        ('status = 401\nbody = "bad key hunter2hunter2 \\u001b[31m"', "the key was refused"),
        ('json = {reply = "hi"}', "did not stream"),
        ('steps = [{text = "a"}, {error = "boom"}]', "then an error: boom"),
        ('steps = [{text = "a"}, {wait = inf}]', "no end in 1 s"),
    ],
)
def test_a_turn_that_goes_wrong_is_named(monkeypatch, turn, words):
    monkeypatch.setenv("WORLDTREE_API_KEY", "hunter2hunter2")
    with stub(f"[[turn]]\n{turn}\n") as server:
        result = conform(server.url, "--profile", "worldtree", "--timeout", 1 if "inf" in turn else 30)
    assert result.verdicts["turn"] == "mismatch"
    assert words in result.stdout
    assert "hunter2" not in result.stdout
    assert safe(result.stdout) == result.stdout


def test_a_profile_with_the_wrong_dialect_is_told_the_right_one(tmp_path):
    source = builtin_profile("openai-chat").source
    (tmp_path / "mine.toml").write_text(source.replace('dialect = "openai-chat"', 'dialect = "anthropic"'))
    script = '[[turn]]\nsteps = [{text = "One two"}]\n' + HELD
    with stub(script * 2, 'dialect = "openai-chat"\n') as server:
        right = conform(server.url, "--profile", "openai-chat", "--model", "elm")
        wrong = conform(server.url, "--profile", tmp_path / "mine.toml", "--model", "elm")
    assert (right.verdicts["turn"], right.verdicts["cancel"]) == ("ok", "ok")
    assert 'dialect = "openai-chat"' in wrong.stdout


def test_a_server_that_is_not_there_is_an_error():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(RatatoskrError, match="cannot connect"):
            conform(f"http://127.0.0.1:{unused.getsockname()[1]}", "--profile", "worldtree")


def test_a_known_event_with_another_field_changes_only_that_line():
    events = [("text", {"type": "text", "turn_id": "t1", "piece": word}) for word in ("a", "b")]
    (row,) = [row for row in event_rows(WORLDTREE.events, [events]) if row.verdict == "mismatch"]
    assert row.changes == {"events.text.text": "/piece"}


def test_a_drifted_server_fails_though_its_event_names_are_known(tmp_path):
    def turn(result):
        call = '{event = "tool_start", data = {id = "1", name = "dig", arguments = {feet = 3}}}'
        steps = f'{call}, {{event = "tool_result", data = {result}}}, {{text = "One two"}}'
        return f"[[turn]]\nrepeat = true\nsteps = [{steps}]\n"

    (mine := tmp_path / "mine.toml").write_text(
        changed(WORLDTREE.source, [Judgement("", "", "", changes=dict.fromkeys(["channels", "resume", "cancel"]))])
    )
    good = tmp_path / "good.sse.zst"
    with stub(turn('{id = "1", result = "clay", ms = 3}')) as server:
        assert conform(server.url, "--profile", mine, "--say", "Dig.", "-o", good).exit_code == 0
        assert conform(server.url, "--profile", mine, "--against", good).verdicts["shape"] == "ok"
    with stub(turn('{id = "1", gave = "clay", ms = 3}')) as server:
        result = conform(server.url, "--profile", mine)
        assert (result.verdicts["event tool_result"], result.exit_code) == ("mismatch", 1)
        assert 'result = "/gave"' in result.stdout
    with stub(turn('{id = "1", result = "clay", ms = "3"}')) as server:
        result = conform(server.url, "--profile", mine, "--against", good)
        assert "field tool_result /ms: was number, is string" in result.stdout
        assert "user: Dig." in command("show", store.known()[-1]).stdout
        assert result.exit_code == 1


def test_a_suggested_route_streams_and_needs_no_value_that_comes_later():
    def takes(**fields):
        schema = {"properties": fields, "required": list(fields)}
        return {"post": {"requestBody": {"content": {"application/json": {"schema": schema}}}}}

    ask = takes(user_id={}, message={"properties": {"role": {}, "text": {"type": "string"}}})
    paths = {"/users/{user_id}/sessions/{session_id}": {"post": {}}, "/users/{user_id}/sessions": {"post": {}}}
    operations = operations_in({"paths": paths | {"/run": ask, "/run_sse": ask}}, "")
    found = nearest({"session": WORLDTREE.session, "turn": WORLDTREE.turn}, operations)
    assert as_route("session", found["session"][0], WORLDTREE.session) == "POST /users/user/sessions"
    assert str(found["turn"][0]) == "POST /run_sse"
    body = {"stream": True, "message": {"role": "user", "text": "{prompt}"}, "user_id": "user"}
    assert body_for("turn", WORLDTREE.turn.body, found["turn"][0]) == body


def test_a_rule_is_added_to_a_list_of_rules():
    rows = [Judgement("", "", "", changes={"events.text": {"event": "new", "text": "/t"}})]
    for name in ("agno", "adk"):
        before = builtin_profile(name)
        after = parse_profile(changed(before.source, rows), "p.toml", "p")
        assert [rule.event for rule in after.events.text] == [*(rule.event for rule in before.events.text), "new"]


def test_changes_keep_comments_and_reach_any_layout():
    source = '# mine\nversion = 1\n[turn]\nroute = "x"  # old\n[turn.body]\na = 1\n[events]\nignore = [\n  "a",\n]\n'
    changes = {"turn.body": {"a b": '"'}, "events.ignore": ["b"], "events.text.event": "t", "dialect": "x"}
    edited = changed(source, [Judgement("", "mismatch", "", changes=changes | {"turn.route": "y"})])
    assert tomllib.loads(edited) == {
        "version": 1,
        "dialect": "x",
        "turn": {"route": "y", "body": {"a b": '"'}},
        "events": {"ignore": ["b"], "text": {"event": "t"}},
    }
    assert "# mine" in edited and "# old" not in edited
    inline = changed('events = { name_at = "/a" }  # why\n', [Judgement("", "", "", changes={"events.name_at": "/b"})])
    assert inline == 'events = { name_at = "/b" }  # why\n'
