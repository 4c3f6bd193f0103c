"""Run a real program in a pseudo-terminal, and time what it draws. Linux only."""

import fcntl
import math
import os
import pty
import re
import select
import signal
import struct
import subprocess
import sys
import termios
import time
from pathlib import Path

RATATOSKR = [str(Path(sys.executable).with_name("ratatoskr"))]
COLUMNS, LINES = 160, 48
_ESCAPES = re.compile(rb"\x1b\[[0-9;?<>=$ ]*[a-zA-Z]")


class Terminal:
    def __init__(self, command):
        self._master, slave = pty.openpty()
        fcntl.ioctl(slave, termios.TIOCSWINSZ, struct.pack("HHHH", LINES, COLUMNS, 0, 0))
        environment = {**os.environ, "TERM": "xterm-256color", "COLORTERM": "truecolor"}
        self.started = time.monotonic()
        self.process = subprocess.Popen(
            list(map(str, command)), stdin=slave, stdout=slave, stderr=slave, env=environment, start_new_session=True
        )
        os.close(slave)
        self._seen = b""

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.process.send_signal(signal.SIGKILL)
        self.process.wait()
        os.close(self._master)

    def read(self, timeout):
        """What was drawn next, without its escape sequences."""
        if not select.select([self._master], [], [], timeout)[0]:
            return ""
        self._seen += os.read(self._master, 1 << 20)
        return _ESCAPES.sub(b"", self._seen).decode(errors="replace")

    def forget(self):
        self._seen = self._seen[-200:]  # an escape sequence or a word may be half drawn

    def wait_for(self, pattern, timeout=120):
        """The time at which `pattern` was drawn."""
        deadline = time.monotonic() + timeout
        while not re.search(pattern, self.read(0.5)):
            self._seen = self._seen[-20_000:]
            if time.monotonic() > deadline:
                raise TimeoutError(f"{pattern!r} was never drawn")
        return time.monotonic()

    def drain(self, quiet=0.03, at_most=1.0):
        deadline = time.monotonic() + at_most
        while self.read(quiet) and time.monotonic() < deadline:
            self._seen = b""
        self._seen = b""

    def send(self, keys):
        self._seen = b""
        os.write(self._master, keys.encode())

    def answer_time(self, keys, pattern):
        sent = time.monotonic()
        self.send(keys)
        return self.wait_for(pattern) - sent

    @property
    def cpu(self):
        """Seconds of CPU so far, in all threads of the program and of its children."""
        tasks = [task for process in self._processes() for task in (process / "task").iterdir()]
        return sum(int((task / "schedstat").read_text().split()[0]) for task in tasks) / 1e9

    @property
    def peak_megabytes(self):
        statuses = [(process / "status").read_text() for process in self._processes()]
        return sum(int(status.split("VmHWM:")[1].split()[0]) for status in statuses) / 1024

    def _processes(self):
        pid = self.process.pid
        return [Path(f"/proc/{each}") for each in [pid, *Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]]


def percentile(values, fraction):
    return sorted(values)[math.ceil(len(values) * fraction) - 1]
