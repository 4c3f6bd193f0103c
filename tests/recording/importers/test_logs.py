"""Logs of an SDK, a gateway and an MCP client keep their requests and statuses."""

import json
import random

import pytest

from ratatoskr import RatatoskrError
from tests.dialects.logs.support import Opened
from tests.dialects.samples import DONE, chunk, framed
from tests.recording.importers.support import Imported

STAMP = "2026-03-01 09:00:01,100 DEBUG app:"
REQUEST = {"model": "elm", "stream": True, "messages": [{"role": "user", "content": "Cold?"}]}
REFUSAL = {"error": {"message": "Slow down."}}
URL = "http://127.0.0.1:9/v1/chat/completions"
REPLY = b"".join(framed("openai-chat", [chunk(role="assistant", content="It is cold."), chunk("stop"), DONE])).decode()


def logged(*messages):
    return "".join(f"{STAMP} {message}\n" for message in messages)


def test_an_sdks_refusal_and_its_retry():
    sent = f"Request options: {{'json_data': {REQUEST}}}"
    refused = f'HTTP Request: POST {URL} "HTTP/1.1 429 Too Many Requests"', f"Error code: 429 - {REFUSAL}"
    log = Opened(logged(sent, *refused, "GET /favicon.ico status=404", sent, *REPLY.split("\n\n")))
    assert (log.column("status"), log.column("prompt"), log.serious) == (
        ["error", "done"],
        ["Cold?"] * 2,
        ["http-error"],
    )
    assert (log.turns[0].url, log.turns[0].error.message) == (URL, "HTTP 429: Slow down.")


def test_a_gateways_log_has_both_sides_and_counts_them_once():
    def upstream(number, status, body):
        return (
            f"=== API REQUEST {number} ===\nUpstream URL: {URL}\nHTTP Method: POST\n\nHeaders:\nX-Try: {number}\n\n"
            f"Body:\n{json.dumps(REQUEST)}\n\n"
            f"=== API RESPONSE {number} ===\nStatus: {status}\nHeaders:\n\nBody:\n{body}\n\n"
        )

    text = (
        f"=== REQUEST INFO ===\nURL: /v1/chat/completions\nMethod: POST\n\n"
        f"=== REQUEST BODY ===\n{json.dumps(REQUEST)}\n\n"
        f"{upstream(1, 429, json.dumps(REFUSAL))}{upstream(2, 200, REPLY)}"
        f"=== RESPONSE ===\nStatus: 200\nContent-Type: text/event-stream\n\n{REPLY}"
    )
    log = Opened(text.replace("\n", "\r\n"))
    assert (log.column("status"), log.column("forwarded")) == (["done", "error", "done"], [False, True, True])
    assert (log.column("text"), log.serious) == (["It is cold.", "", "It is cold."], ["http-error"])
    assert Imported(text.encode()).requests[2].headers == [("X-Try", "2")]


def test_an_mcp_clients_log():
    messages = [
        {"id": 1, "method": "prompts/list"},
        {"id": 1, "error": {"code": -32601, "message": "Method not found"}},
        {"id": 2, "method": "tools/call", "params": {"name": "tide", "arguments": {}}},
        {"id": 2, "method": "roots/list"},
        {"id": 2, "result": {"roots": []}},
        {"id": 2, "result": {"content": [{"type": "text", "text": "14:10"}]}},
    ]
    text = logged(*(f"Message: {json.dumps({'jsonrpc': '2.0'} | message)}" for message in messages))
    log = Opened(text)
    assert (log.column("status"), log.calls, log.serious) == (["done", "done"], [("tide", {}, "14:10")], [])
    assert Opened(text[:-20]).serious == []  # the logger cut the response short, and the server is not to blame


def logged_reply(reply_id, *words):
    chunks = [chunk(role="assistant"), *(chunk(content=word) for word in words), chunk("stop")]
    return [*(f"data: {json.dumps(event | {'id': reply_id})}" for event in chunks), "data: [DONE]"]


@pytest.mark.parametrize("seed", range(8))
def test_replies_that_were_logged_at_the_same_time_are_told_apart(seed):
    replies = [logged_reply("a", "It ", "is ", "cold."), logged_reply("b", "No", ", ", "warm."), logged_reply("c", "?")]
    order = [reply for reply in replies for _ in reply[2:]]
    random.Random(seed).shuffle(order)
    requests = [json.dumps(REQUEST | {"user": name}) for name in ("ann", "bo", "cy")]
    log = Opened(logged(*requests, *(reply.pop(0) for reply in [*replies, *replies, *order])))
    assert [(turn.text, turn.status, turn.prompt) for turn in log.turns if turn.text] == [
        (text, "done", None) for text in ("It is cold.", "No, warm.", "?")
    ]
    assert log.serious == []


def test_a_server_that_gives_every_reply_one_id_keeps_its_turns():
    log = Opened(logged(*(line for word in "ab" for line in [json.dumps(REQUEST), *logged_reply("x", word)[:-1]])))
    assert (log.column("text"), log.column("prompt")) == (["a", "b"], ["Cold?"] * 2)


def test_overlapping_replies_with_no_ids_are_refused_by_name():
    events = [
        {"type": "message_start", "message": {"id": "m", "model": "elm", "role": "assistant", "content": []}},
        {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
        {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": "Cold"}},
        {"type": "message_stop"},
    ]
    with pytest.raises(RatatoskrError, match="logged at the same time"):
        Opened(logged(*map(json.dumps, [*events[:2], *events, *events[2:]])))
