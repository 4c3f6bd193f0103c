"""Indexing, beside httpx-sse and `json.loads`."""

import json
import time
from statistics import median

import data
import httpx
from httpx_sse import EventSource

from ratatoskr.check.checker import Checker
from ratatoskr.recording.reader import RecordingReader
from ratatoskr.timeline.indexer import Indexer


def indexing(folder):
    path = data.million(folder)
    chunks = list(data.bodies(path))

    def ours():
        with RecordingReader.open(path) as reader:
            indexer = Indexer(reader)
            checker = Checker(indexer.timeline)
            while not indexer.finished:
                indexer.advance(0.005)
                checker.update()
            assert checker.reports(indexer.timeline.last) == []
            assert indexer.timeline.view()[-1].text.endswith(data.NEEDLE)
            return len(indexer.timeline.events)

    def theirs():
        response = httpx.Response(200, headers={"content-type": "text/event-stream"}, content=iter(chunks))
        return sum(1 for event in EventSource(response).iter_sse() if event.data == "[DONE]" or json.loads(event.data))

    def rate(work):
        start = time.process_time()
        return work() / (time.process_time() - start)

    mine, baseline = map(median, zip(*[(rate(ours), rate(theirs)) for _ in range(5)], strict=True))
    return {"ours_per_s": round(mine), "httpx_sse_per_s": round(baseline), "ratio": mine / baseline}
