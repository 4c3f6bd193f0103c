import json

import pytest

from ratatoskr.core.records import Chunk, Close, Request, Response
from tests.analysis.check.support import check, codes, reply, saying, serious
from tests.dialects.samples import DONE, STREAMS, chunk, event, framed, notification, read, replaced, rpc
from tests.support import exchange


@pytest.mark.parametrize(
    ("usage", "evidence"),
    [
        ({"prompt_tokens": 0, "completion_tokens": 0}, "count of output tokens is 0"),
        ({"prompt_tokens": 0, "completion_tokens": 3}, "count of input tokens is 0"),
        ({"prompt_tokens": 7, "completion_tokens": 3, "total_tokens": 3}, "the total, 3, is less"),
        ({"prompt_tokens": 7, "completion_tokens": 3, "cached_tokens": 90}, "90 tokens are cached"),
        ({"prompt_tokens": "7", "completion_tokens": "3"}, 'has "7" for `prompt_tokens`'),
        ({"input_tokens": 7, "output_tokens": 3}, "has no `prompt_tokens`"),
    ],
)
def test_usage_that_cannot_be_true(usage, evidence):
    events = [chunk(role="assistant", content="It is cold."), chunk("stop") | {"usage": usage}, DONE]
    (report,) = serious(exchange(framed("openai-chat", events)), origin="record")
    assert evidence in report.evidence


@pytest.mark.parametrize(
    ("deltas", "found"),
    [
        (["The oak", " is a", "The oak", " is a", " tree."], ["reply-restarted"]),
        (["The oak", " is a", " tree.", "The oak", " is a", " tree."], ["reply-restarted"]),
        (["The oak", " is a", " tree.\n", "The oak", " is a", " tree."], []),
        (["The oak", " is tall.", "The oak", " is old."], []),
    ],
)
def test_a_reply_that_starts_again(deltas, found):
    assert codes(reply("ollama", saying(*deltas))) == found


@pytest.mark.parametrize(
    ("given", "found"),
    [({"city": "Bodø"}, ["snapshot-mismatch"]), ({}, ["snapshot-mismatch"]), ({"city": "Oslo", "days": 1}, [])],
)
def test_a_tools_input_is_compared_with_its_deltas(given, found):
    assert read("vercel-ai", replaced(STREAMS["vercel-ai"], (7, "input"), given))[1] == found


def test_a_bare_error_in_ndjson_is_ollamas():
    assert read("ollama", [{"error": 'model "elm" not found'}])[0].dialect == "ollama"


def test_a_null_that_ag_ui_clients_reject():
    events = STREAMS["ag-ui"]
    assert read("ag-ui", replaced(events, (4,), events[4] | {"parentMessageId": None}))[1] == ["missing-field"]


@pytest.mark.parametrize(
    ("extra", "found"),
    [
        (b"data:\n\n", ["empty-event"]),
        ({"warning": "no usage"}, ["missing-field"]),
        (event("content_block_stop", index=0), ["mixed-dialects"]),
        (event("ping"), []),
    ],
)
def test_an_event_that_is_no_chunk(extra, found):
    events = [chunk(role="assistant", content="Oak"), extra, chunk("stop"), DONE]
    assert codes(exchange(framed("openai-chat", events))) == found


@pytest.mark.parametrize(
    ("asked", "accept", "severities"),
    [
        ({}, "application/json", ["warning"]),
        ({}, "*/*", ["note"]),
        ({"stream": False}, "application/json", ["warning"]),
        ({"stream": False}, "*/*", ["warning"]),
        ({"stream": True}, "application/json", []),
        ({"stream": True}, "*/*", []),
    ],
)
def test_a_stream_that_was_not_asked_for(asked, accept, severities):
    body = {"model": "elm", "messages": [{"role": "user", "content": "Hi"}], **asked}
    found = check(reply("openai-chat", saying("Oak"), body=body, headers=[("accept", accept)]))
    assert [(finding.code, finding.severity) for finding in found] == [
        ("stream-not-asked", severity) for severity in severities
    ]


def call(method, **params):
    return {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}


TOOL_CALL = call("tools/call", name="oak", _meta={"progressToken": 1})
EMPTY = rpc({"content": []})


@pytest.mark.parametrize(
    ("body", "events", "found"),
    [
        (TOOL_CALL, [rpc({"content": [event("json", json={})]})], ["unexpected-shape"]),
        (TOOL_CALL, [rpc({"content": [event("text", text={"a": 1})]})], ["missing-field"]),
        (TOOL_CALL, [rpc({"structuredContent": {}})], ["missing-field"]),
        (TOOL_CALL, [notification("progress", progressToken="1", progress=1), EMPTY], ["bad-progress"]),
        (
            TOOL_CALL,
            [*(notification("progress", progressToken=1, progress=n) for n in (2, 1)), EMPTY],
            ["bad-progress"],
        ),
        (TOOL_CALL, [EMPTY | {"error": None}], ["unexpected-shape"]),
        (notification("initialized"), [rpc(id=None, error={"code": 1, "message": "No"})], ["unexpected-shape"]),
        (call("tools/list"), [rpc({"tools": [{"name": "oak", "inputSchema": {}}]})], ["missing-field"]),
    ],
)
def test_what_an_mcp_client_rejects(body, events, found):
    assert read("mcp", events, body=body)[1] == found


def rpc_turn(stream, body, result, *, sent="", given="", status=200):
    return [
        Request(
            None, stream, "POST", "http://host/mcp", [("mcp-session-id", sent)] * bool(sent), json.dumps(body).encode()
        ),
        Response(
            None, stream, status, "", [("content-type", "application/json"), *[("mcp-session-id", given)] * bool(given)]
        ),
        Chunk(None, stream, json.dumps(rpc(result)).encode()),
        Close(None, stream, "complete"),
    ]


SCHEMA = {"type": "object", "required": ["metres"]}
LISTED = rpc_turn(
    0, call("tools/list"), {"tools": [{"name": "oak", "inputSchema": SCHEMA, "outputSchema": SCHEMA}]}, given="s"
)


@pytest.mark.parametrize(
    ("result", "options", "found"),
    [
        ({"structuredContent": {"metres": 3}}, {"sent": "s"}, []),
        ({}, {"sent": "s"}, ["unstructured-result"]),
        ({"structuredContent": {"feet": 9}}, {"sent": "s"}, ["unstructured-result"]),
        ({}, {"status": 400}, ["http-error", "session-lost"]),
        ({}, {"sent": "s", "status": 404}, ["http-error", "session-lost"]),
        ({}, {"sent": "s", "status": 400}, ["http-error"]),
    ],
)
def test_a_session_and_its_tools(result, options, found):
    assert sorted(codes([*LISTED, *rpc_turn(1, TOOL_CALL, {"content": [], **result}, **options)])) == found
