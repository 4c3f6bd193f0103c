"""Bedrock's frames, requests and models, and the requests of Gemini's Interactions."""

import base64
import json
import struct
from zlib import crc32

import pytest

from ratatoskr.core.wire.body import BodyParser, parse_body
from ratatoskr.core.wire.eventstream import EVENT_STREAM_TYPE
from tests.analysis.check.support import check, codes
from tests.core.wire.test_body import fed
from tests.dialects.samples import DOCUMENTS, OSLO, STREAMS, calls_of, event, framed
from tests.support import exchange, run, timeline_of, view_of

MODEL = "https://bedrock-runtime.eu-west-1.amazonaws.com/model/eu.elm-v1%3A0"


def frame(payload, **headers):
    named = {f":{name.replace('_', '-')}".encode(): value.encode() for name, value in headers.items()}
    head = b"".join(bytes([len(k)]) + k + struct.pack(">BH", 7, len(v)) + v for k, v in named.items())
    head = b"\x04date\x08" + bytes(8) + head  # a header that is not a string
    lengths = struct.pack(">II", len(head) + len(payload) + 16, len(head))
    message = lengths + crc32(lengths).to_bytes(4) + head + payload
    return message + crc32(message).to_bytes(4)


def converse(events):
    return [frame(json.dumps(value).encode(), event_type=name) for each in events for name, value in each.items()]


def invoke(events):
    wrapped = ({"bytes": base64.b64encode(json.dumps(each).encode()).decode(), "p": "abc"} for each in events)
    return converse({"chunk": each} for each in wrapped)


def streamed(frames, **options):
    return exchange(frames, **{"content_type": EVENT_STREAM_TYPE, "url": f"{MODEL}/converse-stream", **options})


CONVERSE, CLAUDE = converse(STREAMS["bedrock"]), invoke(STREAMS["anthropic"])


@pytest.mark.parametrize(
    ("frames", "dialect"), [(CONVERSE, "bedrock"), (invoke(STREAMS["bedrock"]), "bedrock"), (CLAUDE, "anthropic")]
)
def test_frames_are_read_in_the_dialect_of_their_content(frames, dialect):
    view = view_of(frames, content_type=EVENT_STREAM_TYPE)
    assert (view.dialect, view.status, view.text) == (dialect, "done", "It is cold.")
    assert (calls_of(view.tool_calls), check(streamed(frames))) == ([("weather", OSLO)], [])


@pytest.mark.parametrize("limit", [120, 10**6])
def test_any_chunking_gives_the_same_frames(limit):
    body = b"".join(CONVERSE)[:-3]
    whole = fed(BodyParser(limit=limit), body)
    assert len(whole) == len(CONVERSE)
    for step in (1, 5, 130):
        assert fed(BodyParser(limit=limit), body, range(0, len(body), step)) == whole


@pytest.mark.parametrize(
    "events",
    [
        [
            {"generation": "Oak", "generation_token_count": 1},
            {"generation": "s", "generation_token_count": 2, "stop_reason": "stop"},
        ],
        [{"outputText": "Oaks", "inputTextTokenCount": 3, "completionReason": "FINISH"}],
        [{"outputs": [{"text": "Oaks", "stop_reason": "stop"}]}],
    ],
    ids=["llama", "titan", "mistral"],
)
def test_plain_completions(events):
    *first, last = events
    metrics = {"amazon-bedrock-invocationMetrics": {"inputTokenCount": 3, "outputTokenCount": 2}}
    view = view_of(invoke([*first, last | metrics]))
    assert (view.text, view.status, view.tokens.input, view.tokens.output) == ("Oaks", "done", 3, 2)


@pytest.mark.parametrize("before", [[], CONVERSE[:2], CLAUDE[:2]], ids=["first", "converse", "claude"])
@pytest.mark.parametrize(
    "failure",
    [
        frame(b'{"message":"Slow down"}', message_type="exception", exception_type="throttlingException"),
        frame(b"", message_type="error", error_code="throttlingException", error_message="Slow down"),
    ],
    ids=["exception", "error"],
)
def test_an_exception_in_the_stream_is_the_turns_error(before, failure):
    (report,) = check(streamed([*before, failure]))
    assert (report.code, report.evidence) == ("error-in-stream", "throttlingException: Slow down")


def flipped(data, at):
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


@pytest.mark.parametrize(
    ("frames", "found"),
    [
        ([*CONVERSE[:4], CONVERSE[4].replace(b"It", b"it"), *CONVERSE[5:]], ["corrupt-frame"]),
        ([*CONVERSE[:4], flipped(CONVERSE[4], 3), *CONVERSE[5:]], ["corrupt-frame"]),
        ([*CONVERSE[:4], CONVERSE[4][:-9]], ["unterminated-event"]),
        (CONVERSE[:5], ["no-terminal-event"]),
        (CONVERSE[:7] + CONVERSE[8:], ["delta-before-start", "tool-call-missing"]),
    ],
)
def test_damage_is_named(frames, found):
    assert codes(streamed(frames)) == found


@pytest.mark.parametrize("frames", [CONVERSE, CLAUDE], ids=["converse", "claude"])
def test_a_saved_body_opens_and_is_redacted_under_fresh_checksums(tmp_path, frames):
    (saved := tmp_path / "reply.bin").write_bytes(b"".join(frames))
    copy = tmp_path / "copy.sse.zst"
    assert run("redact", saved, "--pattern", "is cold", "-o", copy).returncode == 0
    items = parse_body(run("cat", copy).stdout)
    assert [item.kind for item in items] == [0] * len(frames)
    assert not any(b"cold" in item.data for item in items)
    assert any(b"Oslo" in item.data for item in items)


def test_a_converse_request_continues_its_reply():
    spec = {"toolSpec": {"name": "weather", "inputSchema": {"json": {"type": "object"}}}}
    point, prompt = {"cachePoint": {"type": "default"}}, {"role": "user", "content": [{"text": "Cold?"}]}
    first = {"system": [{"text": "Be brief."}, point], "toolConfig": {"tools": [spec]}, "messages": [prompt]}
    result = {"role": "user", "content": [{"toolResult": {"toolUseId": "k1", "content": [{"json": {"c": 4}}]}}]}
    second = first | {"messages": [prompt, DOCUMENTS["bedrock"]["output"]["message"], result]}
    records = [*streamed(CONVERSE, body=first), *streamed([], body=second, stream=1, start=10**6, how=None)]
    with timeline_of(records) as timeline:
        asked, (one, two) = timeline.turns[0].request.parsed, timeline.view()
        assert [(each.kind, each.ends_cache) for each in asked.elements] == [
            ("tool", False),
            ("system", True),
            ("text", False),
        ]
        assert (asked.tools[0].schema, asked.stream) == ({"type": "object"}, True)
        assert (timeline.turns[0].model_at(timeline.last), one.tool_calls[0].result, two.parent) == (
            "eu.elm-v1:0",
            {"c": 4},
            0,
        )
        assert [change.state for change in timeline.turns[1].request.changes if change.state != "kept"] == ["new"]


@pytest.mark.parametrize("is_stored", [True, False])
def test_an_interaction_continues_by_id_or_by_its_steps(is_stored):
    url, result = "https://host/v1beta/interactions", event("function_result", call_id="k1", result="4 °C")
    history = [event("user_input", content=[event("text", text="Cold?")]), *DOCUMENTS["gemini-interactions"]["steps"]]
    second = {"previous_interaction_id": "i1", "input": [result]} if is_stored else {"input": [*history, result]}
    events = framed("gemini-interactions", STREAMS["gemini-interactions"])
    records = exchange(events, url=url, body={"model": "elm", "input": "Cold?"})
    records += exchange([], url=url, body={"model": "elm", **second}, stream=1, start=10**6, how=None)
    with timeline_of(records) as timeline:
        one, two = timeline.view()
        assert (one.prompt, one.tool_calls[0].result, two.parent) == ("Cold?", "4 °C", 0)
        assert [change.state for change in timeline.turns[1].request.changes if change.state != "kept"] == ["new"]
