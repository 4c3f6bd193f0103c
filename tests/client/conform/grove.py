"""A server that does all that the Worldtree profile expects, under other routes, event names and fields."""

import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support import sse


def _takes(name):
    return {"requestBody": {"content": {"application/json": {"schema": {"$ref": f"#/components/schemas/{name}"}}}}}


OPENAPI = {
    "openapi": "3.1.0",
    "paths": {
        "/health": {"get": {}},
        "/api/agents": {"get": {}, "post": {"summary": "Create Agent"}},
        "/api/agents/{slug}": {"get": {}, "delete": {}},
        "/api/agents/{slug}/vili": {"get": {}},
        "/api/conversations": {"get": {}, "post": _takes("NewConversation")},
        "/api/conversations/{cid}": {"get": {}, "delete": {}},
        "/api/conversations/{cid}/title": {"post": {}},
        "/api/conversations/{cid}/messages": {"get": {}, "post": _takes("NewMessage")},
        "/api/conversations/{cid}/runs/{run_id}/stop": {"post": {}},
        "/api/conversations/{cid}/stream": {"get": {}},
        "/api/ops/feed": {"get": {}},
        "/api/bridge": {"get": {}},
        "/api/skills": {"get": {}},
    },
    "components": {
        "schemas": {
            "NewConversation": {"properties": {"title": {}, "agent_slug": {}}, "required": ["agent_slug"]},
            "NewMessage": {"properties": {"client_id": {}, "utterance": {}}, "required": ["utterance"]},
        }
    },
}
TURN = [
    ("stage", {"current": "Plan", "run_id": "r1"}),
    ("reasoning", {"fragment": "Hm."}),
    ("fn.begin", {"ref": "c1", "function": "count", "params": {"to": 2}}),
    ("fn.output", {"ref": "c1", "value": [1, 2]}),
    ("pulse", {}),
    ("say", {"seq": "a", "body": {"piece": "One"}}),
    ("say", {"seq": "a", "body": {"piece": " two"}}),
    ("over", {"why": "natural", "tokens": {"in": 3, "out": 2}}),
]


class Grove(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        replies = {
            "/openapi.json": self.server.openapi,
            "/api/agents": {"results": [{"slug": "oak", "title": "Oak"}]},
            "/api/agents/oak": {"about": "personal words"},
            "/api/agents/oak/vili": [{"joy": 1}],
            "/api/bridge": {"up": True},
            "/api/skills": ["count"],
        }
        if self.path == "/api/conversations/c7/stream":
            self._stream(TURN, int(self.headers["Last-Event-ID"]) + 1 if self.server.honours_ids else 0)
        elif self.path == "/api/ops/feed":
            self._stream([("boot", {})], 0)
        else:
            self._reply(replies.get(self.path))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        field = {"/api/conversations": "agent_slug", "/api/conversations/c7/messages": "utterance"}.get(self.path)
        if field and field not in body:
            self._reply({"detail": [{"type": "missing", "loc": ["body", field], "msg": "Field required"}]}, 422)
        elif field == "agent_slug":
            self.server.turns = 0
            self._reply({"owner_id": "u1", "conversation": {"uuid": "c7"}})
        elif field:
            self.server.turns += 1
            self.server.stopped.clear()
            self._stream(TURN, 0, waits=self.server.turns == 2)  # the second of a conversation is cancelled
        elif self.path == "/api/conversations/c7/runs/r1/stop":
            self.server.stopped.set()
            self._reply({})
        else:
            self._reply(None)

    def _reply(self, value, status=200):
        body = json.dumps({"detail": "Not Found"} if value is None else value).encode()
        self.send_response(404 if value is None else status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def _stream(self, events, first, waits=False):
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.send_header("Connection", "close")
        self.end_headers()
        self.wfile.write(b"retry: 1\n\n")
        for number, (name, data) in list(enumerate(events))[first:]:
            if waits and number == 3 and self.server.stopped.wait(30):
                self.wfile.write(sse({"kind": "halted"}, id=number))
                return
            self.wfile.write(sse({"kind": name, **data}, id=number))
            if number == 1 and first == 0:
                self.server.stopped.wait(0.1)  # so that a cut here loses something

    def handle(self):
        with suppress(ConnectionError):
            super().handle()

    def log_message(self, *arguments):
        pass


@contextmanager
def grove(openapi=OPENAPI):
    with ThreadingHTTPServer(("127.0.0.1", 0), Grove) as server:
        server.openapi, server.honours_ids, server.stopped = openapi, True, threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}"
        thread = threading.Thread(target=server.serve_forever, args=[0.01])
        thread.start()
        try:
            yield server
        finally:
            server.stopped.set()
            server.shutdown()
            thread.join()
