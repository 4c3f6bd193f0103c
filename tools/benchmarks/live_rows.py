"""`live`, from the socket to the screen."""

import multiprocessing
import re
import socket
import time
from statistics import median

import data
from terminal import RATATOSKR, Terminal, percentile

from ratatoskr.recording import store
from ratatoskr.recording.reader import RecordingReader
from ratatoskr.timeline.indexer import index

_HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"


def _chunk(event):
    return b"%x\r\n%s\r\n" % (len(event), event)


def _serve_paced(listener, count, rate, began):
    """Every millisecond, write the events that are due, each as an HTTP chunk."""
    events = [_chunk(data.delta(f" w{number}w")) for number in range(count)]
    while True:
        connection = listener.accept()[0]
        with connection:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if not connection.recv(65536).startswith(b"POST"):
                connection.sendall(b'HTTP/1.1 200 OK\r\nconnection: close\r\n\r\n{"data": [{"id": "bench"}]}')
                continue
            time.sleep(0.1)
            connection.sendall(_HEAD + _chunk(data.OPENING))
            began.value, sent = time.monotonic(), 0
            while sent < count:
                due = int((time.monotonic() - began.value) * rate) + 1
                connection.sendall(b"".join(events[sent:due]))
                sent = due
                time.sleep(0.001)
            time.sleep(2)
            return


def _stamp_errors(rate):
    """How late each event was stamped in the last recording, in ms, against the one that was least late."""
    with RecordingReader.open(store.last()) as reader:
        timeline = index(reader)
        late = [timeline.time(at) / 1e3 - n * 1e3 / rate for n, at in enumerate(timeline.turns[0].events[1:])]
    least = min(late)
    return [each - least for each in late]


def live(folder, rate=5000, seconds=10):
    began, drawn = multiprocessing.Value("d"), []
    with socket.create_server(("127.0.0.1", 0)) as listener:
        multiprocessing.Process(target=_serve_paced, args=(listener, rate * seconds, rate, began), daemon=True).start()
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        with Terminal([*RATATOSKR, "live", url, "--profile", "openai-chat", "--model", "bench"]) as terminal:
            terminal.wait_for("LIVE")
            terminal.send("go\r")
            terminal.wait_for(r"w\d+w")
            started, spent = time.monotonic(), terminal.cpu
            while len(drawn) < rate * seconds and time.monotonic() < started + 6 * seconds:
                latest = max(map(int, re.findall(r"w(\d+)w", terminal.read(0.1))), default=-1)
                drawn += [time.monotonic()] * (latest + 1 - len(drawn))
                terminal.forget()
            cores, peak = (terminal.cpu - spent) / (time.monotonic() - started), terminal.peak_megabytes
    # From when each event was due, so that back-pressure counts against us.
    delays = [(drawn[number] - began.value - number / rate) * 1e3 for number in range(rate * seconds)]
    return {
        "cores": cores,
        "p95_ms": percentile(delays, 0.95),
        "second_second_p50_ms": median(delays[rate : 2 * rate]),
        "last_second_p50_ms": median(delays[-rate:]),
        "stamp_p99_ms": percentile(_stamp_errors(rate), 0.99),
        "peak_mb": round(peak),
    }


def live_long(folder):
    return live(folder, seconds=100)
