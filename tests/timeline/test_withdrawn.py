"""Text that is withdrawn, interleaved or not the answer, and replies that go on in another stream."""

import json

import pytest
from msgspec.structs import replace

from ratatoskr.core.records import Chunk, Close, Request, Response
from ratatoskr.timeline.sections import TurnSections
from ratatoskr.timeline.turn import text_of
from tests.analysis.check.support import check, codes
from tests.dialects.samples import (
    DONE,
    STREAMS,
    artifact,
    block,
    event,
    framed,
    message,
    output,
    read,
    response,
    rpc,
    status,
)
from tests.support import SSE, exchange, sse, timeline_of


def labelled(dialect, events):
    with timeline_of(exchange(framed(dialect, events))) as timeline:
        found = TurnSections(timeline, timeline.turns[0], timeline.last)
        return [(section.kind, text_of(section.part).at(timeline.last)) for section in found], timeline.view()[0].text


def text_block(index, text):
    return block(index, event("text", text=""), event("text_delta", text=text))


def test_an_incomplete_block_is_withdrawn_and_the_text_before_it_stands():
    *withdrawn, stop = text_block(1, "cones")
    events = message(text_block(0, "Oaks bear "), [*withdrawn, stop | {"incomplete": True}], text_block(1, "acorns"))
    shown = [("withdrawn", "Oaks bear cones"), ("assistant", "Oaks bear acorns")]
    assert labelled("anthropic", events) == (shown, "Oaks bear acorns")
    with timeline_of(exchange(framed("anthropic", events))) as timeline:
        assert timeline.view(timeline.events[5])[0].text == "Oaks bear cones"


def test_a_reset_step_takes_its_text_and_calls_with_it():
    def step(text):
        call = event("tool-input-start", toolCallId="k", toolName="look")
        return [event("text-start", id="a"), event("text-delta", id="a", delta=text), call]

    ending = [event("text-end", id="a"), event("tool-input-available", toolCallId="k", toolName="look", input={"q": 1})]
    events = [event("start-step"), *step("No"), event("reset-step"), *step("Yes"), *ending, DONE]
    view, findings = read("vercel-ai", events)
    assert (view.text, [call.arguments for call in view.tool_calls], findings) == ("Yes", [{"q": 1}], [])


@pytest.mark.parametrize(
    ("pieces", "text", "findings"),
    [
        (["Oak", "Oak tree"], "Oak tree", []),
        (["Draft", "Final"], "Final", ["note:artifact-replaced"]),
        (["It ", "is ", "cold"], "cold", ["note:artifact-replaced", "artifact-replaced"]),
    ],
)
def test_an_artifact_without_append_is_replaced(pieces, text, findings):
    view, found = read("a2a", [*map(artifact, pieces), status("COMPLETED")])
    assert (view.text, found) == (text, findings)


def test_messages_are_assembled_apart_and_the_users_is_no_reply():
    starts = [event("TEXT_MESSAGE_START", messageId=key, role="user" if key == "u" else "assistant") for key in "uab"]
    said = zip("uabab", ["Trees?", "Oaks ", "Elms ", "grow.", "fall."], strict=True)
    events = [*starts, *(event("TEXT_MESSAGE_CONTENT", messageId=key, delta=text) for key, text in said)]
    shown = [("user", "Trees?"), ("assistant", "Oaks grow."), ("assistant", "Elms fall.")]
    assert labelled("ag-ui", events) == (shown, "Oaks grow.Elms fall.")


def test_commentary_is_labelled():
    def said(index, phase, text):
        return output(index, event("message", id=phase, phase=phase, content=[event("output_text", text=text)]))

    events = response(said(0, "commentary", "Looking."), said(1, "final_answer", "Oak"))
    assert labelled("openai-responses", events)[0] == [("commentary", "Looking."), ("assistant", "Oak")]


@pytest.mark.parametrize("after", [4, 6])
def test_starting_after_resumes_a_response_even_if_it_replays_events(after):
    events = framed("openai-responses", STREAMS["openai-responses"])
    url = f"http://host/v1/responses/r1?stream=true&starting_after={after}"
    records = [*exchange(events[:7], how="cut"), *exchange(events[after + 1 :], stream=1, start=10**6, url=url)]
    with timeline_of(records) as timeline:
        assert [(view.text, view.status) for view in timeline.view()] == [("It is cold.", "done")]
    assert codes(records) == []


def posted(stream, method, *, id=None, **params):
    body = {"jsonrpc": "2.0", "method": method, "params": params} | ({} if id is None else {"id": id})
    return [
        Request(None, stream, "POST", "http://host/messages?s=1", [], json.dumps(body).encode()),
        Response(None, stream, 202, "Accepted", []),
        Close(None, stream, "complete"),
    ]


def answer(id, text):
    return Chunk(None, 0, sse(rpc({"content": [event("text", text=text)]}, id), "message"))


FEED = [
    Request(None, 0, "GET", "http://host/sse"),
    Response(None, 0, 200, "OK", [("content-type", SSE)]),
    Chunk(None, 0, sse("/messages?s=1", "endpoint")),
]
CALLS = [*posted(1, "tools/call", id=1, name="oak"), *posted(2, "tools/call", id=2, name="elm")]
ANSWERS = [answer(2, "25 m"), answer(1, "30 m"), Close(None, 0, "complete")]


@pytest.mark.parametrize("records", [FEED + CALLS + ANSWERS, FEED + ANSWERS + CALLS], ids=["live", "saved"])
def test_replies_on_the_listening_stream_go_to_their_calls(records):
    with timeline_of(list(map(replace, records))) as timeline:
        results = [(call.name, call.result, view.status) for view in timeline.view() for call in view.tool_calls]
    assert (results, check(records)) == ([("oak", "30 m", "done"), ("elm", "25 m", "done")], [])


@pytest.mark.parametrize("records", [FEED + CALLS + ANSWERS[1:], FEED + ANSWERS[1:] + CALLS], ids=["live", "saved"])
def test_a_call_that_the_listening_stream_never_answers(records):
    assert codes(records) == ["no-response-to-rpc"]


@pytest.mark.parametrize("at", [2, 3], ids=["open", "closed"])
def test_a_cancelled_call_is_owed_no_response(at):
    call = [posted(0, "tools/call", id=7, name="oak")[0], FEED[1], Close(None, 0, "complete")]
    call.insert(2, Chunk(None, 0, sse({"jsonrpc": "2.0", "method": "notifications/message", "params": {}})))
    records = [*call[: at + 1], *posted(1, "notifications/cancelled", requestId=7), *call[at + 1 :]]
    assert (codes(call), codes(records)) == (["no-response-to-rpc"], [])
    with timeline_of(records) as timeline:
        assert timeline.view()[0].status == "cancelled"
