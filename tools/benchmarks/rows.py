"""Each benchmark, with its baseline in the same run."""

import json
import multiprocessing
import os
import re
import shutil
import socket
import subprocess
import sys
import time
from statistics import median

import data
import httpx
from httpx_sse import EventSource
from terminal import COLUMNS, LINES, RATATOSKR, Terminal, percentile

from ratatoskr.check.checker import Checker
from ratatoskr.recording.reader import RecordingReader
from ratatoskr.recording.records import Chunk, Header
from ratatoskr.recording.writer import Writer
from ratatoskr.timeline.indexer import Indexer

LEFT, RIGHT, HOME, ESCAPE = "\x1b[D", "\x1b[C", "\x1b[H", "\x1b[27u"
CONTENT = r"turn \d+ openai-chat|message +\"|\"choices\""
LOADED = r"paused"


def million(folder):
    return data.chat(folder, 100, 10_000)


def bodies(path):
    with RecordingReader.open(path) as reader:
        yield from (record.data for record in reader.records() if isinstance(record, Chunk))


def time_to_screen(command, pattern):
    def once():
        with Terminal(command) as terminal:
            return terminal.wait_for(pattern) - terminal.started

    return median(once() for _ in range(7))


def opening(folder):
    path, plain = million(folder), folder / "million.sse"
    with plain.open("wb") as file:
        file.writelines(bodies(path))
    result = {"ours_s": time_to_screen([*RATATOSKR, "replay", path], CONTENT)}
    toolong = os.environ.get("TOOLONG") or shutil.which("tl")
    result["toolong_s"] = time_to_screen([toolong, plain], "chatcmpl") if toolong else "toolong is not installed"
    answers = []
    while len(answers) < 60:
        with Terminal([*RATATOSKR, "replay", path]) as terminal:
            terminal.wait_for(CONTENT)
            for keys, drawn in [("+", "2×"), ("-", "1×")] * 10:
                terminal.drain(0.03, 0.06)
                answers.append(terminal.answer_time(keys, drawn + r".*(indexing|paused)"))
    return result | {"key_p95_ms": percentile(answers, 0.95) * 1e3}


def indexing(folder):
    path = million(folder)
    chunks = list(bodies(path))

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


def memory(folder):
    result = {}
    for name, path in (("100k", data.chat(folder, 10, 10_000)), ("1m", million(folder))):
        with Terminal([*RATATOSKR, "replay", path]) as terminal:
            result[f"{name}_loaded_s"] = terminal.wait_for(LOADED) - terminal.started
            terminal.answer_time(f"/{data.NEEDLE}\r", "streaming")
            result[f"{name}_peak_mb"] = terminal.peak_megabytes
    return result


def _costs(terminal, actions):
    """The CPU of the median action, and the slowest answers, in ms."""
    cpus, answers = [], []
    for keys, n in actions:
        terminal.drain()
        before = terminal.cpu
        answers.append(terminal.answer_time(keys, rf"event {n}/"))
        terminal.drain()
        cpus.append(terminal.cpu - before)
    return median(cpus) * 1e3, percentile(answers, 0.99) * 1e3


def seeking(folder):
    result = {}
    for turns in (10, 10_000):
        last = turns * 100 - 1
        columns = [COLUMNS // 2 + 7 * count % (COLUMNS // 2 - 1) for count in range(300)]
        clicks = [f"\x1b[<0;{x};{LINES - 2}M\x1b[<0;{x};{LINES - 2}m" for x in columns]
        with Terminal([*RATATOSKR, "replay", data.chat(folder, turns, 100)]) as terminal:
            terminal.wait_for(LOADED)
            seeks = _costs(terminal, [(click, r"\d+") for click in clicks])
            terminal.answer_time(f"g{last}\r", f"event {last}/")
            back = [(LEFT, last - count) for count in range(1, 100)]
            forth = [(RIGHT, last - count) for count in range(98, -1, -1)]
            steps = _costs(terminal, back + forth + back)
        for name, (cpu, p99) in (("seek", seeks), ("step", steps)):
            result |= {f"{name}_{turns}_cpu_ms": cpu, f"{name}_{turns}_p99_ms": p99}
    return result


def growing(folder):
    result = {}
    for shape in ("prose", "code", "list", "thinking"):
        path, deltas = data.long_message(folder, shape)
        costs = []
        for start in (len(deltas) // 20, len(deltas) - 60):
            with Terminal([*RATATOSKR, "replay", path, "--at", start]) as terminal:
                terminal.wait_for(LOADED)
                costs.append(_costs(terminal, [(RIGHT, start + step) for step in range(1, 61)])[0])
        result |= {f"{shape}_10kb_cpu_ms": costs[0], f"{shape}_200kb_cpu_ms": costs[1]}
    return result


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


def searching(folder):
    with Terminal([*RATATOSKR, "replay", million(folder)]) as terminal:
        terminal.wait_for(LOADED)
        times = []
        for _ in range(3):
            terminal.answer_time(HOME, "event –/")
            times.append(terminal.answer_time(f"/{data.NEEDLE}\r", r"event 99999\d/"))
        terminal.answer_time("/nowhere at all\r", "searching for")
        cancel = terminal.answer_time(ESCAPE, r"\? help")
    return {"hit_in_last_event_s": median(times), "cancel_ms": cancel * 1e3}


def agent(folder):
    path, wire = data.agent(folder)
    with Terminal([*RATATOSKR, "replay", path]) as terminal:
        loaded = terminal.wait_for(LOADED) - terminal.started
        peak = terminal.peak_megabytes
    return {
        "wire_mb": wire / 1e6,
        "file_percent": 100 * path.stat().st_size / wire,
        "screen_s": time_to_screen([*RATATOSKR, "replay", path], r"Question|❯|" + CONTENT),
        "loaded_s": loaded,
        "peak_mb": peak,
    }


def idle(folder, seconds=10):
    result = {}
    for name, kept in (("between_turns", None), ("silent_stream", -3)):
        with Writer(folder / "idle.sse.zst", Header(origin="synthetic"), force=True) as writer:
            writer.append(*list(data.records([([], [data.delta("hello")])]))[:kept])
            with Terminal([*RATATOSKR, "replay", writer.path, "--follow"]) as terminal:
                terminal.wait_for("LIVE")
                terminal.drain(quiet=11, at_most=11)
                before, start = terminal.cpu, time.monotonic()
                while time.monotonic() < start + seconds:
                    terminal.read(0.5)
                result[f"{name}_percent"] = 100 * (terminal.cpu - before) / (time.monotonic() - start)
    return result


def startup(folder):
    bare = folder / "bare.py"
    bare.write_text("import typer\n\ndef main(name: str) -> None:\n    print(name)\n\ntyper.run(main)\n")

    def once(command):
        start = time.perf_counter()
        subprocess.run(command, check=True, capture_output=True)
        return (time.perf_counter() - start) * 1e3

    commands = [*RATATOSKR, "show", data.chat(folder, 1, 100)], [sys.executable, bare, "x"]
    ours, baseline = map(median, zip(*[[once(command) for command in commands] for _ in range(31)], strict=True))
    return {"show_ms": ours, "bare_typer_ms": baseline, "ratio": ours / baseline}


def proxy(folder):
    import proxy_load

    return proxy_load.measure()


ROWS = {
    row.__name__: row
    for row in (opening, indexing, memory, seeking, growing, live, searching, proxy, agent, idle, startup)
}
