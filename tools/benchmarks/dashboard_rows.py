"""The dashboard, in a real terminal."""

import os
import shutil
import time
from statistics import median

import data
from terminal import COLUMNS, LINES, RATATOSKR, Terminal, percentile

from ratatoskr.core.records import Header
from ratatoskr.recording.writer import Writer

LEFT, RIGHT, HOME, ESCAPE = "\x1b[D", "\x1b[C", "\x1b[H", "\x1b[27u"
CONTENT = r"turn \d+ openai-chat|message +\"|\"choices\""
LOADED = r"paused"


def _time_to_screen(command, pattern):
    def once():
        with Terminal(command) as terminal:
            return terminal.wait_for(pattern) - terminal.started

    return median(once() for _ in range(7))


def opening(folder):
    path, plain = data.million(folder), folder / "million.sse"
    with plain.open("wb") as file:
        file.writelines(data.bodies(path))
    result = {"ours_s": _time_to_screen([*RATATOSKR, "replay", path], CONTENT)}
    toolong = os.environ.get("TOOLONG") or shutil.which("tl")
    result["toolong_s"] = _time_to_screen([toolong, plain], "chatcmpl") if toolong else "toolong is not installed"
    answers = []
    while len(answers) < 60:
        with Terminal([*RATATOSKR, "replay", path]) as terminal:
            terminal.wait_for(CONTENT)
            for keys, drawn in [("+", "2×"), ("-", "1×")] * 10:
                terminal.drain(0.03, 0.06)
                answers.append(terminal.answer_time(keys, drawn + r".*(indexing|paused)"))
    return result | {"key_p95_ms": percentile(answers, 0.95) * 1e3}


def memory(folder):
    result = {}
    for name, path in (("100k", data.chat(folder, 10, 10_000)), ("1m", data.million(folder))):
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


def searching(folder):
    with Terminal([*RATATOSKR, "replay", data.million(folder)]) as terminal:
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
        "screen_s": _time_to_screen([*RATATOSKR, "replay", path], r"Question|❯|" + CONTENT),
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
