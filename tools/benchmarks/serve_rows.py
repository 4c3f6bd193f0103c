"""`serve` on long runs. Linux only."""

import http.client
import json
import random
import re
import subprocess
from contextlib import closing, contextmanager
from pathlib import Path

import data
from terminal import RATATOSKR

_ASKED = 200


@contextmanager
def _serving(path, match):
    """Yields the process's folder in /proc, and a connection to it."""
    command = [*RATATOSKR, "serve", str(path), "--speed", "0", "--match", match]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as stub:
        try:
            address = stub.stdout.readline().strip().removeprefix("http://")
            with closing(http.client.HTTPConnection(address)) as connection:
                yield Path("/proc", str(stub.pid)), connection
        finally:
            stub.terminate()


def _ask(connection, messages):
    body = json.dumps({"model": "bench", "stream": True, "messages": messages}).encode()
    connection.request("POST", "/v1/chat/completions", body)
    reply = connection.getresponse()
    reply.read()
    return reply.status


def _cpu_ms(process):
    return sum(int(path.read_text().split()[0]) for path in process.glob("task/*/schedstat")) / 1e6


def serving(folder):
    """CPU to start and peak memory, for 300 and 3,000 turns that resend 2 MB. The peak includes one request."""
    figures = {}
    for turns in (300, 3000):
        path = data.resent(folder, turns)
        for match in ("path", "body"):
            with _serving(path, match) as (process, connection):
                figures[f"{match}_{turns}_start_cpu_s"] = _cpu_ms(process) / 1000
                assert _ask(connection, []) == (200 if match == "path" else 404)
                peak = re.search(r"VmHWM:\s*(\d+)", (process / "status").read_text())
                figures[f"{match}_{turns}_peak_mb"] = int(peak[1]) // 1024
    return figures


def matching(folder):
    """The stub's CPU for one request under `--match body`, in random order, among 300 and 3,000 of 20 KB."""
    figures, history = {}, "".join(data.prose(3000, random.Random(6)))

    def messages(number, key):
        return [{"role": "system", "content": history}, {"role": "user", "content": f"Question {number} {key}"}]

    for turns in (300, 3000):
        for label, stored, sent in (("plain", "", ""), ("masked", "[masked-1]", "Zq7Lm2Vb9Xc4Nr8Tt1Yw6Kd3")):
            conversation = ((messages(number, stored), [data.delta("oak")]) for number in range(turns))
            path = data.write(folder / f"matching-{label}-{turns}.sse.zst", conversation)
            with _serving(path, "body") as (process, connection):
                first, *others = random.Random(7).sample(range(1, turns), _ASKED + 1)
                start = _cpu_ms(process)
                assert _ask(connection, messages(first, sent)) == 200  # the first that is out of order reads them all
                before = _cpu_ms(process)
                figures[f"{label}_{turns}_first_cpu_ms"] = before - start
                for number in others:
                    assert _ask(connection, messages(number, sent)) == 200
                figures[f"{label}_{turns}_cpu_ms"] = (_cpu_ms(process) - before) / _ASKED
    return figures
