"""The commands on an agent's long run, as multiples of one `json.loads` pass over its requests.

Each turn is short, calls one tool, and resends the whole history. The system prompt tells the time.
"""

import json
import os
import random
import sys
import threading
import time
from contextlib import chdir, contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from unittest.mock import patch

import data
from cost import command_cost

from ratatoskr.core.records import Chunk, Close, Header, Request, Response
from ratatoskr.recording.packing import save

_TOOLS = [{"type": "function", "function": {"name": "open_ticket", "parameters": {"type": "object"}}}]
_QUESTION = json.dumps({"role": "user", "content": "Sort the open tickets by urgency."})
_SYSTEM = json.dumps({"role": "system", "content": f"{'You work at a help desk. ' * 40}The time is CLOCK."})
_START_OF_A_BODY = f'{{"model":"gpt-4o","stream":true,"tools":{json.dumps(_TOOLS)},"messages":[{_SYSTEM},{_QUESTION}'
# It sends a request for each line of its file, and then adds that line to its history.
_AGENT = f"""
import http.client, os, sys, time
_, _, host, path = os.environ["OPENAI_BASE_URL"].split("/", 3)
server, history = http.client.HTTPConnection(host), ""
for line in open(sys.argv[1]):
    start = {_START_OF_A_BODY!r}.replace("CLOCK", time.strftime("%Y-%m-%d %H:%M:%S"))
    server.request("POST", f"/{{path}}/chat/completions", start + history + "]}}")
    assert (reply := server.getresponse()).read() and reply.status == 200
    history += line.strip()
"""


def long_run(folder):
    """1,000 turns, which are about 200 MB of requests."""
    return _costs(folder, 1000)


def long_run_3000(folder):
    """Nine times the bytes of `long_run`."""
    return _costs(folder, 3000)


def _costs(folder, turns):
    folder = folder.resolve()
    path, added, recorded = _recording(folder, turns), folder / "long-run.txt", folder / "long-run-recorded.sse.zst"
    added.write_text("".join(f"{messages}\n" for _, messages in _turns(turns)))
    agent = ["--", sys.executable, "-c", _AGENT, added]
    commands = {
        "show": ["show", path],
        "check": ["check", path],
        "context": ["context", path],
        "stats": ["stats", path],
        "find": ["find", "ticket 7 "],
        "export": ["export", path, "--force", "-o", folder / "long-run.html"],
        "diff": ["diff", path, path],
        "redact": ["redact", path, "--force", "-o", folder / "long-run-redacted.sse.zst"],
        # These two include the agent's own time.
        "run": ["run", "--force", "-o", recorded, *agent],
        "rerun": ["rerun", recorded, "--force", "-o", folder / "long-run-rerun.sse.zst", *agent],
    }
    plain, start_up = _plain_pass(turns), command_cost("run", "--version")["run_cpu_s"]
    figures = {"json_loads_s": plain, "peak_mb": 0}
    for index in path.parent.glob("index-*"):
        index.unlink()
    with (
        _model(turns) as url,
        patch.dict(os.environ, RATATOSKR_DIR=str(path.parent), OPENAI_BASE_URL=url),
        chdir(path.parent),  # `run` searches its folder for the prompts
    ):
        for name, arguments in commands.items():
            cost = command_cost("run", *arguments)
            figures[f"{name}_times"] = (cost["run_cpu_s"] - start_up) / plain
            figures["peak_mb"] = max(figures["peak_mb"], cost["run_peak_mb"])
    return figures


@contextmanager
def _model(turns):
    """Serve the replies in order, and yield the server's URL."""
    replies = (b"".join(events) for events, _ in _turns(turns))

    class Model(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            reply = next(replies)
            head = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nContent-Length: %d\r\n\r\n" % len(reply)
            self.wfile.write(head + reply)

    with HTTPServer(("127.0.0.1", 0), Model) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/v1"
        server.shutdown()


def _plain_pass(turns):
    spent = 0
    for body, _ in _exchanges(turns):
        start = time.process_time()
        json.loads(body)
        spent += time.process_time() - start
    return spent


def _recording(folder, turns):
    """It has a folder to itself, so that `find` reads nothing else."""
    path = folder / f"long-run-{turns}" / "run.sse.zst"
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        save(path, Header(origin="synthetic", started="2026-01-01T00:00:00+00:00", secrets_noted=True), _records(turns))
    return path


def _records(turns):
    for stream, (body, events) in enumerate(_exchanges(turns)):
        t = stream * 1_000_000
        yield Request(t, stream, "POST", "http://127.0.0.1:8000/v1/chat/completions", [], body)
        yield Response(t, stream, 200, "OK", [("content-type", "text/event-stream")])
        for number, event in enumerate(events, 1):
            yield Chunk(t + number * 10_000, stream, event)
        yield Close(t + 500_000, stream, "complete")


def _exchanges(turns):
    """Yield each request's body with its reply's events. The history is kept as text, so that this stays quick."""
    history = ""
    for number, (events, added) in enumerate(_turns(turns)):
        start = _START_OF_A_BODY.replace("CLOCK", time.strftime("%H:%M:%S", time.gmtime(number)))
        yield f"{start}{history}]}}".encode(), events
        history += added


def _turns(turns):
    """Yield each reply's events, with the text that the turn adds to the history."""
    rng = random.Random(6)
    for number in range(turns):
        text, arguments = f"Let me look at ticket {number} now.", json.dumps({"ticket": f"support-{number}"})
        call = {"id": f"call_{number:012}", "type": "function", "function": {"name": "open_ticket", "arguments": ""}}
        events = _reply(text, call, arguments)
        call["function"]["arguments"] = arguments
        said = {"role": "assistant", "content": text, "tool_calls": [call]}
        result = {"role": "tool", "tool_call_id": call["id"], "content": "".join(rng.choices(data.WORDS, k=22))}
        yield events, f",{json.dumps(said)},{json.dumps(result)}"


def _reply(text, call, arguments):
    events = [data.OPENING, *map(data.delta, _pieces(text)), data.delta([{"index": 0, **call}], "tool_calls")]
    events += [data.delta([{"index": 0, "function": {"arguments": part}}], "tool_calls") for part in _pieces(arguments)]
    return [*events, *(event.replace(b'"stop"', b'"tool_calls"') for event in data.ENDING)]


def _pieces(text):
    return [text[at : at + 5] for at in range(0, len(text), 5)]
