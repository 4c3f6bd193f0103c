"""Builders that many test modules share."""

import asyncio
import json
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

from ratatoskr.core.records import Chunk, Close, Header, Request, Response
from ratatoskr.recording.packing import in_temporary_file, save
from ratatoskr.timeline.chooser import chooser_for
from ratatoskr.timeline.indexer import index

ROOT = Path(__file__).parent.parent
COMMAND = [sys.executable, "-m", "ratatoskr"]
SSE = "text/event-stream"
PATIENCE = 60  # seconds to wait for something that must happen, on however busy a machine


def run(*arguments, stdin=b"", **options):
    """Run the real command. Its stdout and stderr are bytes."""
    return subprocess.run([*COMMAND, *map(str, arguments)], input=stdin, capture_output=True, timeout=60, **options)


def _pauses(describe):
    """Yield how long to sleep between two looks, and fail when patience runs out."""
    deadline, pause = time.monotonic() + PATIENCE, 0.002
    while time.monotonic() < deadline:
        yield pause
        pause = min(pause * 1.2, 0.05)
    raise AssertionError(describe() if describe else "it never happened")


def wait_for(condition, describe=None):
    """Wait until `condition()` is true, and return its value. `describe()` gives the message if it never is."""
    pauses = _pauses(describe)
    while not (found := condition()):
        time.sleep(next(pauses))
    return found


async def until(condition, describe=None):
    """Do as `wait_for` does, without blocking the event loop."""
    pauses = _pauses(describe)
    while not (found := condition()):
        await asyncio.sleep(next(pauses))
    return found


def sse(data, event=None, id=None):
    """One event. `data` is JSON, or a string that is sent as it is."""
    text = data if isinstance(data, str) else json.dumps(data, ensure_ascii=False)
    fields = [("id", id), ("event", event), *(("data", line) for line in text.split("\n"))]
    return "".join(f"{name}: {value}\n" for name, value in fields if value is not None).encode() + b"\n"


def chat(finish=None, **delta):
    """One OpenAI chat event."""
    choice = {"index": 0, "delta": delta, "finish_reason": finish}
    return sse({"id": "c1", "object": "chat.completion.chunk", "model": "elm", "choices": [choice]})


def chat_reply(*words):
    return [chat(role="assistant"), *(chat(content=word) for word in words), chat("stop"), sse("[DONE]")]


def exchange(
    chunks,
    *,
    stream=0,
    start=0,
    step=10_000,
    url="http://127.0.0.1:8000/v1/chat/completions",
    body=None,
    headers=(),
    status=200,
    content_type=SSE,
    how="complete",
    **request,
):
    """The records of one request and its reply, `step` microseconds apart. With `how=None` it stays open."""
    encoded = b"" if body is None else json.dumps(body).encode()
    side = request.get("role", "turn") != "turn"
    records = [
        Request(start, stream, "POST", url, list(headers), encoded, **request),
        Response(start + step, stream, status, "OK" if status == 200 else "", [("content-type", content_type)]),
        *(Chunk(start + step * (2 + at), stream, chunk, side=side) for at, chunk in enumerate(chunks)),
    ]
    return records if how is None else [*records, Close(start + step * len(records), stream, how)]


def saved(path, records, **header):
    save(path, Header(**{"origin": "synthetic", **header}), records)
    return path


@contextmanager
def timeline_of(records, dialect=None, profile=None):
    with in_temporary_file(Header(origin="synthetic"), records, "test") as reader:
        yield index(reader, chooser_for(reader.header, dialect, profile))


def view_of(chunks, dialect=None, **options):
    """The last view of the one turn that `exchange(chunks, **options)` makes."""
    with timeline_of(exchange(chunks, **options), dialect) as timeline:
        (turn,) = timeline.view()
        return turn
