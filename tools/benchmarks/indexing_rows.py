"""Indexing in every dialect, beside httpx-sse and `json.loads`."""

import json
import random
import time
from statistics import median

import data
import httpx
from httpx_sse import EventSource
from replies import REPLIES

from ratatoskr.analysis.check.checker import Checker
from ratatoskr.core.records import Chunk, Close, Header, Request, Response
from ratatoskr.recording.packing import save
from ratatoskr.recording.reader import RecordingReader
from ratatoskr.timeline.indexer import Indexer


def indexing(folder):
    return _race(data.million(folder), "openai-chat")


def indexing_dialects(folder):
    """The ratio for 10 turns of 10,000 deltas."""
    return {name: _race(_recording(folder, name, 10, 10_000), name)["ratio"] for name in REPLIES}


def indexing_dialects_x10(folder):
    """The same with each turn ten times as long."""
    return {name: _race(_recording(folder, name, 10, 100_000), name, 3)["ratio"] for name in REPLIES}


def indexing_short_turns(folder):
    """1,000 turns of 30 deltas, where a turn's own cost outweighs its events'."""
    return {name: _race(_recording(folder, name, 1000, 30), name)["ratio"] for name in REPLIES}


def _recording(folder, dialect, turns, deltas):
    def records():
        t, rng = 0, random.Random(6)
        content_type = "application/x-ndjson" if dialect == "ollama" else "text/event-stream"
        for stream in range(turns):
            yield Request(t, stream, "POST", "http://127.0.0.1:8000/", [], b"")
            yield Response(t, stream, 200, "OK", [("content-type", content_type)])
            for event in REPLIES[dialect](data.prose(deltas, rng), rng):
                t += 10_000 + rng.randrange(5000)
                yield Chunk(t, stream, event.encode())
            yield Close(t, stream, "complete")

    if not (path := folder / f"{dialect}-{turns}x{deltas}.sse.zst").exists():
        save(path, Header(origin="synthetic"), records())
    return path


def _race(path, dialect, rounds=5):
    chunks = list(data.bodies(path))

    def ours():
        with RecordingReader.open(path) as reader:
            indexer = Indexer(reader)
            timeline, checker = indexer.timeline, Checker(indexer.timeline)
            while not indexer.finished:
                indexer.advance(0.005)
                checker.update()
            assert checker.reports(timeline.last) == []
            last = timeline.turns[-1].view(timeline.last)
            assert (last.dialect, last.status) == (dialect, "done")
            return len(timeline.events)

    def theirs():
        response = httpx.Response(200, headers={"content-type": "text/event-stream"}, content=iter(chunks))
        if dialect == "ollama":  # NDJSON, which its own client reads like this
            return sum(1 for line in response.iter_lines() if json.loads(line))
        return sum(1 for event in EventSource(response).iter_sse() if event.data == "[DONE]" or json.loads(event.data))

    def rate(work):
        start = time.process_time()
        return work() / (time.process_time() - start)

    mine, baseline = map(median, zip(*[(rate(ours), rate(theirs)) for _ in range(rounds)], strict=True))
    return {"ours_per_s": round(mine), "httpx_sse_per_s": round(baseline), "ratio": mine / baseline}
