"""A bare HTTP server that sends exactly the bytes that a test gives it, and helpers to talk to it."""

import asyncio
import json
import socket
import socketserver
import threading
import time
from contextlib import contextmanager, suppress
from http.client import parse_headers
from types import SimpleNamespace

from ratatoskr.client.backend import Backend
from ratatoskr.client.conversation import Conversation, ConversationSettings
from ratatoskr.core.records import Note
from ratatoskr.dialects.profiles.loading import header_for, parse_profile
from ratatoskr.dialects.profiles.registry import BUILTIN, builtin_profile
from ratatoskr.recording.reader import RecordingReader
from ratatoskr.recording.writer import Writer
from ratatoskr.timeline.chooser import chooser_for
from ratatoskr.timeline.indexer import index
from tests.support import SSE

CUT, HANG = "cut", "hang"


def stream(*pieces, status=200, content_type=SSE, headers=()):
    """A chunked reply. A piece is bytes, seconds to wait, an Event to wait for, CUT or HANG."""
    lines = [f"HTTP/1.1 {status} ", f"Content-Type: {content_type}", "Transfer-Encoding: chunked", "Connection: close"]
    head = "\r\n".join([*lines, *headers, "", ""]).encode()
    framed = [b"%x\r\n%s\r\n" % (len(piece), piece) if isinstance(piece, bytes) else piece for piece in pieces]
    return [head, *framed, b"0\r\n\r\n"]


def document(value, status=200, headers=()):
    return stream(json.dumps(value).encode(), status=status, content_type="application/json", headers=headers)


NO_CONTENT = [b"HTTP/1.1 204 No Content\r\nConnection: close\r\n\r\n"]


class Peer(socketserver.ThreadingTCPServer):
    """`replies` has a queue for each path. The last reply repeats, and any other path gets 404."""

    def __init__(self, replies, tls=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.url = f"http{'s' if tls else ''}://127.0.0.1:{self.server_address[1]}"
        self.replies = {path: list(queue) for path, queue in replies.items()}
        self.requests = []
        self.closing = threading.Event()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.005,)).start()
        return self

    def __exit__(self, *exception):
        self.closing.set()
        self.shutdown()
        self.server_close()

    def asked(self, path):
        return [request for request in self.requests if request.path == path]


class _Handler(socketserver.StreamRequestHandler):
    disable_nagle_algorithm = True

    def handle(self):
        with suppress(OSError):
            if line := self.rfile.readline():
                self.answer(*line.decode().split()[:2])

    def answer(self, method, target):
        headers = parse_headers(self.rfile)
        body = self.rfile.read(int(headers.get("content-length", 0)))
        path = target.partition("?")[0]
        queue = self.server.replies.get(path) or [document({"detail": "Not Found"}, 404)]
        reply = queue.pop(0) if len(queue) > 1 else queue[0]
        self.server.requests.append(
            SimpleNamespace(method=method, target=target, path=path, headers=headers, body=body, at=time.monotonic())
        )
        for piece in reply:
            if isinstance(piece, bytes):
                self.wfile.write(piece)
            elif piece == CUT:
                return
            elif piece == HANG:
                self.server.closing.wait(30)
            elif isinstance(piece, threading.Event):
                piece.wait(30)
            elif callable(piece):
                piece()
            else:
                time.sleep(piece)


@contextmanager
def closed_port():
    """The URL of a port that is ours, and on which nothing listens."""
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{holder.getsockname()[1]}"


def profile_from(source):
    return builtin_profile(source) if source in BUILTIN else parse_profile(source, "mine.toml", "mine.toml")


def read_back(path):
    """What a replay of the file would show."""
    with RecordingReader.open(path) as reader:
        timeline = index(reader, chooser_for(reader.header))
        streams = list(timeline.streams.values())
        return SimpleNamespace(
            header=reader.header,
            state=reader.state,
            turns=timeline.view(),
            streams=streams,
            bodies=[stream.body() for stream in streams],
            notes=[note for _, note in timeline.notes if isinstance(note, Note)],
            findings=[observed.finding.code for observed in timeline.observed],
            log=[entry.record.text for entry in timeline.entries() if entry.kind.name == "LOG"],
        )


def talk(tmp_path, url, profile, script, *, quiet=None, **options):
    """Run `script(conversation)`, or say each prompt of a list, and read the recording back."""
    server = Backend(url, profile_from(profile), quiet=quiet)
    path = tmp_path / "talk.sse.zst"

    async def run(writer):
        async with asyncio.timeout(60), Conversation(writer, server, ConversationSettings(**options)) as conversation:
            if callable(script):
                return await script(conversation)
            outcomes = []
            for prompt in script:
                outcomes.append(await conversation.say(prompt))
                await conversation.settle(30)
            return outcomes

    with Writer(path, header_for(server.profile, "synthetic", []), force=True, secrets=server.secrets) as writer:
        result = asyncio.run(run(writer))
    seen = read_back(path)
    seen.result = result
    return seen


def said(seen, kind, channel=""):
    return [note.text for note in seen.notes if note.kind == kind and note.channel == channel]
