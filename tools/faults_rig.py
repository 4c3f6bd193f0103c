"""What the fault scenarios run on: an upstream whose bytes are known, and the real commands as processes."""

import argparse
import hashlib
import http.client
import json
import os
import random
import re
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from ratatoskr.core.records import Chunk, Record
from ratatoskr.recording.reader import RecordingReader

PATIENCE_SECONDS = 90
# Runs the command as a child of a small process, since a child's peak memory starts from its parent's.
MEASURING = """
import resource, subprocess, sys
resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
if sys.platform == "linux":
    resource.setrlimit(resource.RLIMIT_AS, (2**30, 2**30))
code = subprocess.call([sys.executable, *sys.argv[1:]])
used = resource.getrusage(resource.RUSAGE_CHILDREN)
print(used.ru_utime + used.ru_stime, used.ru_maxrss * (1 if sys.platform == "darwin" else 1024), file=sys.stderr)
sys.exit(code)
"""


class Broken(Exception):
    """A promise did not hold."""


def require(condition: object, complaint: str) -> None:
    if not condition:
        raise Broken(complaint)


def wait_for(condition: Callable[[], object], what: str) -> None:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        require(time.monotonic() < deadline, f"gave up waiting for {what}")
        time.sleep(0.002)


@cache
def _event_list(count: int) -> list[bytes]:
    deltas = ({"content": hashlib.sha512(b"%d" % number).hexdigest()} for number in range(count - 1))
    documents = [json.dumps({"choices": [{"index": 0, "delta": delta}]}) for delta in deltas]
    return [f"data: {data}\n\n".encode() for data in [*documents, "[DONE]"]]


def events(count: int) -> bytes:
    return b"".join(_event_list(count))


def read(path: Path) -> tuple[list[Record], RecordingReader]:
    with RecordingReader.open(path) as reader:
        return list(reader.records()), reader


def body_of(records: Iterable[Record]) -> bytes:
    return b"".join(record.data for record in records if isinstance(record, Chunk))


class Upstream(ThreadingHTTPServer):
    """`/COUNT/PAUSE?hold=N,M` streams COUNT events, PAUSE seconds apart, and waits before N and M for `release`."""

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.holding, self.released = threading.Event(), threading.Semaphore(0)

    def release(self) -> None:
        self.holding.clear()
        self.released.release()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self) -> None:
        count, pause, hold = re.fullmatch(r"/(\d+)/([\d.]+)(?:\?hold=([\d,]+))?", self.path).groups("")
        self.close_connection = True
        with suppress(OSError):  # its client was killed
            self.wfile.write(
                b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
            )
            for number, event in enumerate([*_event_list(int(count)), b""]):
                if str(number) in hold.split(","):
                    self.server.holding.set()
                    self.server.released.acquire(timeout=PATIENCE_SECONDS)
                self.wfile.write(b"%x\r\n%s\r\n" % (len(event), event))
                if float(pause):
                    time.sleep(float(pause))


class Command:
    """Its output comes through pipes, so that a limit on file sizes does not touch it."""

    def __init__(self, arguments: list[str], environment: dict[str, str]) -> None:
        self.name = " ".join(arguments[-4:])
        self.process = subprocess.Popen(
            arguments, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.PIPE, env=environment
        )
        self.output, self.errors = bytearray(), bytearray()
        self._drains = [
            threading.Thread(target=self._drain, args=pair, daemon=True)
            for pair in ((self.process.stdout, self.output), (self.process.stderr, self.errors))
        ]
        for drain in self._drains:
            drain.start()

    @property
    def cost(self) -> tuple[float, int]:
        """Seconds of CPU and peak bytes, for a command that was started as `measured`."""
        seconds, memory = self.errors.split()[-2:]
        return float(seconds), int(memory)

    def finish(self, *codes: int) -> "Command":
        """Wait for the exit, which must have one of `codes`."""
        wait_for(lambda: self.process.poll() is not None, self.name)
        self.kill()
        is_clean = self.process.returncode in codes and b"Traceback" not in self.errors
        require(
            is_clean, f"`{self.name}` exited {self.process.returncode}: {self.errors[-600:].decode(errors='replace')}"
        )
        return self

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()
        for drain in self._drains:
            drain.join(PATIENCE_SECONDS)

    @staticmethod
    def _drain(pipe, collected: bytearray) -> None:
        with pipe:
            while data := pipe.read1():
                collected += data


class Rig(ExitStack):
    def __init__(self, options: argparse.Namespace, chance: random.Random) -> None:
        super().__init__()
        self.options, self.chance = options, chance
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
        self.upstream = self.enter_context(Upstream())
        threading.Thread(target=self.upstream.serve_forever, args=(0.02,), daemon=True).start()
        self.callback(self.upstream.shutdown)

    def new_path(self) -> Path:
        """In a folder of its own."""
        return Path(tempfile.mkdtemp(dir=self.folder), "f.sse.zst")

    def start(
        self, *arguments: object, program: tuple[str, str] = ("-m", "ratatoskr"), measured: bool = False
    ) -> Command:
        line = [sys.executable, *(("-c", MEASURING) if measured else ()), *program, *map(str, arguments)]
        command = Command(line, {**os.environ, "RATATOSKR_DIR": str(self.folder / "state")})
        self.callback(command.kill)
        return command

    def record(self, target: str, path: Path, *flags: str) -> Command:
        return self.start("record", self.upstream.url + target, "-o", path, *flags)

    def proxy(self, path: Path) -> Command:
        proxy = self.start("proxy", self.upstream.url, "--port", 0, "--headless", "-o", path)
        wait_for(lambda: b"recording to" in proxy.errors or proxy.process.poll() is not None, "the proxy")
        require(proxy.process.poll() is None, f"the proxy did not start: {proxy.errors!r}")
        return proxy

    @contextmanager
    def get(self, proxy: Command, target: str) -> Iterator[http.client.HTTPResponse]:
        port = int(re.search(rb"127\.0\.0\.1:(\d+)", proxy.errors)[1])
        require(port != self.upstream.server_port, "the proxy's own address is not the first that it prints")
        with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=PATIENCE_SECONDS)) as connection:
            connection.request("GET", target)
            yield connection.getresponse()

    def follow(self, path: Path) -> RecordingReader:
        wait_for(lambda: path.exists() and path.stat().st_size, "the recording to appear")
        return RecordingReader.open(path)
