"""What threads and the alignment of requests cost."""

import time
from statistics import median
from unittest.mock import patch

import data

from ratatoskr.recording.reader import RecordingReader
from ratatoskr.timeline.indexer import index
from ratatoskr.timeline.threads import Threader


def threads(folder):
    """Opening 500 turns that resend 500 KB, and the share of that which is spent on threads and alignment."""
    return _opening(data.agent(folder)[0])


def threads_many(folder):
    """1,000 threads of ten turns, interleaved, beside a tenth of that."""
    small, large = (_opening(_interleaved(folder, count))["cpu_s"] for count in (100, 1000))
    return {"cpu_s": large, "a_tenth_cpu_s": small, "ratio": large / small}


def _interleaved(folder, threads, turns=10):
    def turn(thread, number):
        messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": f"Task {thread}."}]
        messages += [{"role": "assistant", "content": "OK."}, {"role": "user", "content": "Go on."}] * number
        return messages, [data.delta("OK.")]

    conversation = (turn(thread, number) for number in range(turns) for thread in range(threads))
    return data.write(folder / f"threads-{threads}.sse.zst", conversation)


def _opening(path, rounds=3):
    spent, asked = [], Threader.asked

    def timed(*arguments):
        start = time.process_time()
        asked(*arguments)
        spent[-1] += time.process_time() - start

    def opening():
        spent.append(0)
        start = time.process_time()
        with RecordingReader.open(path) as reader, patch.object(Threader, "asked", timed):
            timeline = index(reader)
        return time.process_time() - start, len(timeline.threads)

    times, threads = zip(*(opening() for _ in range(rounds)), strict=True)
    return {"cpu_s": median(times), "threads_and_alignment_s": median(spent), "threads": threads[0]}
