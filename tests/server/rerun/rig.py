"""A model on loopback, and small applications that talk to it."""

import json
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from ratatoskr.recording.importers.sources import open_source
from ratatoskr.server.proxy.child import Child
from ratatoskr.server.proxy.run import ForwardProxy
from ratatoskr.server.proxy.scope import Scope
from ratatoskr.server.rerun.running import Rerunner
from ratatoskr.timeline.indexer import index

# Each argument is a conversation: its prompts, with commas between. It fails if a reply says "wrong".
CHATS = """
import http.client, json, os, sys, uuid
_, _, host, path = os.environ["OPENAI_BASE_URL"].split("/", 3)
for chat in sys.argv[1:]:
    messages = [{"role": "system", "content": f"Run {uuid.uuid4()}"}]
    for prompt in chat.split(","):
        messages.append({"role": "user", "content": prompt})
        server = http.client.HTTPConnection(host)
        server.request("POST", f"/{path}/chat/completions", json.dumps({"model": "m", "messages": messages}))
        messages.append(json.load(server.getresponse())["choices"][0]["message"])
        print(messages[-1]["content"])
    if "wrong" in str(messages):
        sys.exit(5)
"""


def app(source, *arguments):
    return [sys.executable, "-c", source, *arguments]


class Model(BaseHTTPRequestHandler):
    def do_POST(self):
        prompt = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["messages"][-1]["content"]
        self.server.asked.append(prompt)
        message = {"role": "assistant", "content": self.server.answers.get(prompt, prompt.upper())}
        usage = {"prompt_tokens": 10, "completion_tokens": 1}
        choices = [{"index": 0, "message": message, "finish_reason": "stop"}]
        body = json.dumps({"object": "chat.completion", "choices": choices, "usage": usage}).encode()
        self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body))


@contextmanager
def serving(server, **options):
    threading.Thread(target=server.serve_forever, kwargs=options, daemon=True).start()
    with server:
        yield server
        server.shutdown()


def model_server():
    server = ThreadingHTTPServer(("127.0.0.1", 0), Model)
    server.asked, server.answers = [], {}
    return serving(server, poll_interval=0.01)


def record(command, **options):
    with ForwardProxy(Scope(), None) as proxy:
        proxy.run(Child(command), **options)
    return proxy.path


@contextmanager
def rerunner(path, command, **options):
    with open_source(path) as reader:
        yield Rerunner(index(reader), command, Scope(), **options)
