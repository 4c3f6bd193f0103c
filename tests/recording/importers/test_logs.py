"""Logs of an SDK, a gateway and an MCP client keep their requests and statuses."""

import json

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
