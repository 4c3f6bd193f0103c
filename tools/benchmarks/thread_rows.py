"""What threads and the alignment of requests cost."""

import gc
import time
from statistics import median
from unittest.mock import patch

import data
from cost import command_cost

from ratatoskr.recording.reader import RecordingReader
from ratatoskr.timeline.indexer import Indexer, index
from ratatoskr.timeline.threads import ThreadBuilder
from ratatoskr.ui.dashboard.panes.run import RunPane
from ratatoskr.ui.dashboard.state import ViewState
from ratatoskr.ui.player import Player


def threads(folder):
    """Opening 500 turns that resend 500 KB, and the share of that which is spent on threads and alignment."""
    return _opening(data.agent(folder)[0])


def threads_many(folder):
    """1,000 threads of ten turns, interleaved, beside a tenth of that."""
    small, large = (_opening(_interleaved(folder, count))["cpu_s"] for count in (100, 1000))
    return {"cpu_s": large, "a_tenth_cpu_s": small, "ratio": large / small}


def checking(folder):
    """`check` beside `show`, on 500 turns that resend 500 KB."""
    path = data.agent(folder)[0]
    show, check = (median(command_cost("run", name, path)["run_cpu_s"] for _ in range(3)) for name in ("show", "check"))
    return {"show_cpu_s": show, "check_cpu_s": check, "ratio": check / show}


def overview(folder):
    """The first paint of the Run pane once 10,000 turns in 1,000 threads are indexed, and the same for 100,000."""
    figures, usual = {}, gc.get_threshold()
    gc.set_threshold(20_000, 100)  # as every command does
    for count in (1000, 10_000):
        with RecordingReader.open(_interleaved(folder, count)) as reader:
            player, start = Player(Indexer(reader)), time.process_time()
            pane = RunPane(ViewState(player))
            while player.loading:
                player.advance(0.05)
            gc.freeze()  # as the dashboard does
            loaded = time.process_time()
            assert any("thread" in line.text for line in pane.lines(100, 40))
            figures |= {f"{count}0_load_s": loaded - start, f"{count}0_paint_ms": (time.process_time() - loaded) * 1e3}
    gc.set_threshold(*usual)
    return figures


def _interleaved(folder, threads, turns=10):
    def turn(thread, number):
        messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": f"Task {thread}."}]
        messages += [{"role": "assistant", "content": "OK."}, {"role": "user", "content": "Go on."}] * number
        return messages, [data.delta("OK.")]

    conversation = (turn(thread, number) for number in range(turns) for thread in range(threads))
    return data.write(folder / f"threads-{threads}.sse.zst", conversation)


def _opening(path, rounds=3):
    spent, add_request = [], ThreadBuilder.add_request

    def timed(*arguments):
        start = time.process_time()
        add_request(*arguments)
        spent[-1] += time.process_time() - start

    def opening():
        spent.append(0)
        start = time.process_time()
        with RecordingReader.open(path) as reader, patch.object(ThreadBuilder, "add_request", timed):
            timeline = index(reader)
        return time.process_time() - start, len(timeline.threads)

    times, threads = zip(*(opening() for _ in range(rounds)), strict=True)
    return {"cpu_s": median(times), "threads_and_alignment_s": median(spent), "threads": threads[0]}
