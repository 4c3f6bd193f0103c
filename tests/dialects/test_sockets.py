from itertools import chain

from ratatoskr import open_recording
from tests.sockets import REALTIME, SECOND, har, response, typed
from tests.support import run


def read(path):
    with open_recording(path) as recording:
        return recording.turns(), [(each.code, each.turn) for each in recording.findings()]


def test_responses_in_two_lanes_are_told_apart_and_chained(tmp_path):
    mixed = chain(
        *zip(
            response("A tree?", "Oak.", stream_id="a"),
            response("A fish?", "Cod.", "resp_2", stream_id="b"),
            strict=True,
        )
    )
    later = response("Another?", "Elm.", "resp_3", previous_response_id="resp_1")
    turns, findings = read(har(tmp_path / "f.har", [*mixed, ("<", {"type": "codex.rate_limits"}), *later]))
    assert [(t.text, t.thread, t.parent, t.status) for t in turns] == [
        ("Oak.", 0, None, "done"),
        ("Cod.", 1, None, "done"),
        ("Elm.", 0, 0, "done"),
    ]
    assert findings == []


def test_realtime_turns_are_typed_or_spoken_and_audio_is_its_length(tmp_path):
    turns, findings = read(har(tmp_path / "f.har", REALTIME, REALTIME))
    assert [(t.dialect, t.prompt, t.text, t.phases, t.status) for t in turns[:2]] == [
        ("openai-realtime", "A tree?", "Oak.", ["audio 1.0 s"], "done"),
        ("openai-realtime", "[audio 2.0 s]", "Elm.", ["audio 1.0 s"], "cancelled"),
    ]
    assert [t.thread for t in turns] == [0, 0, 1, 1] and turns[0].tokens.input == 9 and findings == []


def test_a_realtime_error_is_a_finding_and_ends_only_what_it_refuses(tmp_path):
    def error(**fields):
        return "<", {"type": "error", "event_id": "e", "error": {"message": "No.", **fields}}

    messages = [*REALTIME[:5], error(param="session.voice"), *REALTIME[5:11], *typed("More?"), error()]
    turns, findings = read(har(tmp_path / "f.har", messages))
    assert [(t.text, t.status) for t in turns] == [("Oak.", "done"), ("", "error"), ("", "error")]
    assert findings == [("error-in-stream", 1), ("error-in-stream", 2)]


def test_live_turns_end_at_a_call_and_take_its_result(tmp_path):
    audio = {"inlineData": {"mimeType": "audio/pcm;rate=24000", "data": SECOND}}
    messages = [
        (">", {"setup": {"model": "models/m", "tools": [{"functionDeclarations": [{"name": "tide"}]}]}}),
        ("<", {"setupComplete": {}}),
        (">", {"realtime_input": {"audio": {"mime_type": "audio/pcm;rate=16000", "data": SECOND}}}),
        ("<", {"toolCall": {"functionCalls": [{"id": "c1", "name": "tide", "args": {}}]}}),
        (">", {"toolResponse": {"functionResponses": [{"id": "c1", "name": "tide", "response": {"low": 2}}]}}),
        ("<", {"serverContent": {"modelTurn": {"parts": [audio]}}}),
        (
            "<",
            {
                "serverContent": {"turnComplete": True},
                "usageMetadata": {"promptTokenCount": 7, "responseTokenCount": 3},
            },
        ),
    ]
    (first, second), findings = read(har(tmp_path / "f.har", messages))
    assert (first.dialect, first.prompt, first.tool_calls[0].result) == ("gemini-live", "[audio 1.5 s]", {"low": 2})
    assert (second.text, second.parent, second.tokens.output, findings) == ("[audio 1.0 s]", 0, 3, [])


def test_in_an_unknown_protocol_each_client_message_starts_a_turn(tmp_path):
    turns, findings = read(
        har(tmp_path / "f.har", [(">", {"q": 1}), ("<", {"a": 1}), ("<", {"a": 2}), (">", {"q": 2}), ("<", {"a": 3})])
    )
    assert [(t.events, t.status, t.thread) for t in turns] == [(2, "done", 0), (1, "done", 0)] and findings == []


def test_a_socket_survives_export_and_redaction(tmp_path):
    source = har(tmp_path / "f.har", [*REALTIME, *typed("I am ash@example.org")[:1]])
    assert run("export", source, "--format", "har", "-o", tmp_path / "again.har").returncode == 0
    assert run("redact", tmp_path / "again.har", "-o", tmp_path / "safe.sse.zst").returncode == 0
    assert [t.text for t in read(tmp_path / "safe.sse.zst")[0]] == ["Oak.", "Elm."]
    sent = run("cat", tmp_path / "safe.sse.zst", "--stream", "0", "--request").stdout.decode()
    assert "I am " in sent and "ash@example.org" not in sent


def test_system_text_among_the_items_stays_with_the_server_but_instructions_do_not(tmp_path):
    def findings(prompt, **first):
        later = response("Another?", "Elm.", "resp_2", previous_response_id="resp_1")
        return read(har(tmp_path / "f.har", response(prompt, "Oak.", **first) + later))[1]

    assert findings([{"role": "developer", "content": "Be brief."}, {"role": "user", "content": "A tree?"}]) == []
    assert findings("A tree?", instructions="Be brief.") == [("history-lost", 1)]
