"""`live`, from the socket to the screen."""

import multiprocessing
import re
import socket
import time
from statistics import median

import data
from terminal import RATATOSKR, Terminal, percentile


def _serve_paced(listener, count, rate, began):
    """Every millisecond, write the events that are due."""
    events = [data.delta(f" w{number}w") for number in range(count)]
    while True:
        connection = listener.accept()[0]
        with connection:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if not connection.recv(65536).startswith(b"POST"):
                connection.sendall(b'HTTP/1.1 200 OK\r\nconnection: close\r\n\r\n{"data": [{"id": "bench"}]}')
                continue
            time.sleep(0.1)
            connection.sendall(b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\n\r\n" + data.OPENING)
            began.value, sent = time.monotonic(), 0
            while sent < count:
                due = int((time.monotonic() - began.value) * rate) + 1
                connection.sendall(b"".join(events[sent:due]))
                sent = due
                time.sleep(0.001)
            time.sleep(2)
            return


def live(folder, rate=5000, seconds=10):
    began, drawn = multiprocessing.Value("d"), []
    with socket.create_server(("127.0.0.1", 0)) as listener:
        multiprocessing.Process(target=_serve_paced, args=(listener, rate * seconds, rate, began), daemon=True).start()
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        with Terminal([*RATATOSKR, "live", url, "--profile", "openai-chat", "--model", "bench"]) as terminal:
            terminal.wait_for("LIVE")
            terminal.send("go\r")
            deadline = time.monotonic() + 6 * seconds
            while len(drawn) < rate * seconds and time.monotonic() < deadline:
                latest = max(map(int, re.findall(r"w(\d+)w", terminal.read(0.1))), default=-1)
                drawn += [time.monotonic()] * (latest + 1 - len(drawn))
                terminal.forget()
    # From when each event was due, so that back-pressure counts against us.
    delays = [(drawn[number] - began.value - number / rate) * 1e3 for number in range(rate * seconds)]
    return {
        "p95_ms": percentile(delays, 0.95),
        "second_second_p50_ms": median(delays[rate : 2 * rate]),
        "last_second_p50_ms": median(delays[-rate:]),
    }
