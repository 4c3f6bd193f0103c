from itertools import chain

import pytest
from openai.types.live import ServerEvent as LiveServerEvent
from openai.types.responses import ResponseSteerEvent

from ratatoskr import open_recording
from tests.dialects.test_newer_features import valid
from tests.sockets import REALTIME, SECOND, har, response, spoken, typed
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


def told(turns):
    return [(turn.prompt, turn.text, turn.status) for turn in turns]


def steered(*acknowledgements):
    """A response that is steered while it runs, with every event numbered."""
    (asked, *events), target = response("Trees?", "Oak.", instructions="Be brief."), {"previous_response_id": "resp_1"}
    events[2:2] = [("<", event | {"steer": target | {"id": "s", "input": "Conifers."}}) for event in acknowledgements]
    numbered = [(way, event | {"sequence_number": number}) for number, (way, event) in enumerate(events)]
    steer = {"type": "response.steer", "input": "Conifers.", **target}
    return [asked, *numbered[:2], (">", valid(ResponseSteerEvent, steer)), *numbered[2:]]


def test_a_steered_response_has_a_successor_in_its_thread(tmp_path):
    messages = [*steered({"type": "response.steer.accepted"}), *response("", "Pine.", "resp_2")[1:]]
    turns, findings = read(har(tmp_path / "f.har", messages))
    assert told(turns) == [("Trees?", "Oak.", "done"), ("Conifers.", "Pine.", "done")]
    assert (turns[1].parent, findings) == (0, [])


def test_steering_that_fails_does_not_fail_the_response(tmp_path):
    turns, findings = read(har(tmp_path / "f.har", steered({"type": "response.steer.failed", "error": {"code": "x"}})))
    assert (told(turns), turns[0].phases, findings) == ([("Trees?", "Oak.", "done")], ["steer failed"], [])


@pytest.mark.parametrize("place", [0, 1, 4, 6])
def test_a_realtime_transcript_is_the_prompt_whenever_it_comes(tmp_path, place):
    kind = "conversation.item.input_audio_transcription.completed"
    reply = spoken("r1", "Oak.")
    reply.insert(place, ("<", {"type": kind, "event_id": "e", "item_id": "i", "transcript": "A tree?"}))
    messages = [
        (">", {"type": "session.update", "session": {"audio": {"input": {"transcription": {"model": "w"}}}}}),
        (">", {"type": "input_audio_buffer.append", "audio": SECOND}),
        ("<", {"type": "input_audio_buffer.committed", "event_id": "e", "item_id": "i"}),
    ]
    turns, findings = read(har(tmp_path / "f.har", [*messages, *reply, *typed("More?"), *spoken("r2", "Elm.")]))
    assert (told(turns), findings) == ([("A tree?", "Oak.", "done"), ("More?", "Elm.", "done")], [])


def test_xai_leaves_out_an_item_s_content_and_puts_usage_beside_the_response(tmp_path):
    reply = spoken("r1", "Oak.")
    reply[4][1]["item"] = {"id": "item_r1", "type": "message", "status": "completed"}
    reply[5][1]["usage"] = reply[5][1]["response"].pop("usage")
    turns, findings = read(har(tmp_path / "f.har", [*typed("A tree?"), *reply]))
    assert (turns[0].text, turns[0].tokens.output, findings) == ("Oak.", 4, [])


SETUP = (">", {"setup": {"model": "models/m", "tools": [{"functionDeclarations": [{"name": "tide"}]}]}})
TALK = (">", {"realtimeInput": {"audio": {"mimeType": "audio/pcm", "data": SECOND}}})
CALL = ("<", {"toolCall": {"functionCalls": [{"id": "c1", "name": "tide", "args": {}}]}})


def transcript(side, words):
    return "<", {"serverContent": {f"{side}Transcription": {"text": words}}}


def complete(tokens=1):
    usage = {"promptTokenCount": tokens, "responseTokenCount": 2}
    return "<", {"serverContent": {"turnComplete": True}, "usageMetadata": usage}


def test_live_transcripts_join_their_turns_early_or_late(tmp_path):
    first = [TALK, transcript("input", "A tr"), transcript("output", "An "), transcript("input", "ee?"), complete()]
    second = [TALK, transcript("output", "oak."), transcript("output", "An elm."), transcript("input", "More?")]
    turns, findings = read(har(tmp_path / "f.har", [SETUP, *first, *second, complete()]))
    assert (told(turns), findings) == ([("A tree?", "An oak.", "done"), ("More?", "An elm.", "done")], [])


def test_on_vertex_a_calling_turn_completes_after_its_result(tmp_path):
    answer = (">", {"toolResponse": {"functionResponses": [{"id": "c1", "name": "tide", "response": {"low": 2}}]}})
    messages = [SETUP, TALK, CALL, answer, complete(20), transcript("output", "At two."), complete(40)]
    turns, findings = read(har(tmp_path / "f.har", messages))
    assert ([(turn.text, turn.tokens.input) for turn in turns], findings) == ([("", 20), ("At two.", 40)], [])


def test_a_cancelled_live_call_is_owed_no_result(tmp_path):
    cancelled = ("<", {"toolCallCancellation": {"ids": ["c1"]}})
    messages = [SETUP, TALK, CALL, TALK, cancelled, complete(), transcript("output", "All right."), complete()]
    turns, findings = read(har(tmp_path / "f.har", messages))
    assert ([(turn.text, turn.tool_calls) for turn in turns], findings) == ([("", []), ("All right.", [])], [])


def test_openai_live_has_a_turn_for_each_answer_and_each_delegated_response(tmp_path):
    def live(kind, **fields):
        return "<", valid(LiveServerEvent, {"type": kind, "event_id": "e", **fields})

    def speech(side, words):
        return live(f"session.{side}_transcript.delta", delta=words, start_ms=0, end_ms=1)

    backend = [event for _, event in response("", "Low tide is at two.")[1:]]
    backend[-1]["response"] |= {"output": [], "usage": {"input_tokens": 7, "output_tokens": 6}}
    messages = [
        (">", {"type": "session.start", "session": {"model": "gpt-live-1", "instructions": "Be brief."}}),
        *[(">", {"type": "session.input_audio.append", "audio": SECOND})] * 3,
        *(speech("input", "Low "), speech("input", "tide?"), speech("output", "One moment.")),
        *(live("response.event", event=event, delegation_id="d") for event in backend),
        *(speech("output", " At two."), speech("input", "Thanks."), speech("output", "Bye.")),
    ]
    turns, findings = read(har(tmp_path / "f.har", messages))
    assert told(turns) == [
        ("Low tide?", "One moment. At two.", "done"),
        (None, "Low tide is at two.", "done"),
        ("Thanks.", "Bye.", "done"),
    ]
    assert ([turn.thread for turn in turns], turns[1].tokens.input, findings) == ([0, 1, 0], 7, [])


def test_a_subscription_on_a_socket_gets_only_its_own_news(tmp_path):
    def news(method):
        return "<", {
            "method": f"notifications/{method}",
            "params": {"_meta": {"io.modelcontextprotocol/subscriptionId": 1}},
        }

    messages = [
        (">", {"id": 1, "method": "subscriptions/listen"}),
        (">", {"id": 2, "method": "ping"}),
        news("subscriptions/acknowledged"),
        news("tools/list_changed"),
        ("<", {"id": 2, "result": {}}),
    ]
    turns, findings = read(har(tmp_path / "f.har", [(way, {"jsonrpc": "2.0", **value}) for way, value in messages]))
    assert ([(turn.events, turn.status) for turn in turns], findings) == ([(2, "done"), (1, "done")], [])
