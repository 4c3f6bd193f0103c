"""What commands say on stderr: progress, warnings, and where a new recording is."""

import shlex
import shutil
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from ratatoskr.core.errors import RatatoskrError
from ratatoskr.core.safetext import safe_line

if TYPE_CHECKING:
    from ratatoskr.client.capture import Capture

_ERASE_LINE = "\r\x1b[K"
_SECONDS_BETWEEN_COUNTS = 0.5


def command_line() -> list[str]:
    return ["ratatoskr", *sys.argv[1:]]


def say(message: str) -> None:
    """One line for a person, in place of any progress line."""
    print(f"{_ERASE_LINE if sys.stderr.isatty() else ''}{safe_line(message)}", file=sys.stderr, flush=True)


def warn(message: str) -> None:
    say(f"ratatoskr: warning: {message}")


def stdout_is_a_file() -> bool:
    return sys.stdout.seekable() and not sys.stdout.isatty()


class ProgressLine(AbstractContextManager["ProgressLine"]):
    """One line that rewrites itself. It shows only on a terminal, and only once the work has taken `after` seconds."""

    say, warn = staticmethod(say), staticmethod(warn)
    last_update = 0.0  # of any of them, since they all use the same line

    def __init__(self, after: float = 0.4) -> None:
        self.is_visible = sys.stderr.isatty()
        self._due = time.monotonic() + after
        self._shown = False

    def __exit__(self, *exception: object) -> None:
        self.clear()

    def clear(self) -> None:
        if self._shown:
            self._shown = False
            with suppress(OSError):  # the terminal has gone
                print(_ERASE_LINE, end="", file=sys.stderr, flush=True)

    def update(self, text: str) -> None:
        if time.monotonic() >= self._due and self.is_visible:
            self._due, self._shown = time.monotonic() + 0.1, True
            ProgressLine.last_update = time.monotonic()
            line = safe_line(text, shutil.get_terminal_size().columns - 1)
            print(f"{_ERASE_LINE}{line}", end="", file=sys.stderr, flush=True)

    def bar(self, label: str, fraction: float) -> None:
        filled = round(fraction * 20)
        self.update(f"{'█' * filled}{'░' * (20 - filled)} {fraction:4.0%} {label}")


@contextmanager
def working(label: str) -> Iterator[None]:
    """Count the seconds of work that cannot tell how far it is. Nothing may be printed to stdout meanwhile.

    A progress bar that the work shows takes the count's place for as long as it moves.
    """
    with ProgressLine() as line:
        if not line.is_visible:
            yield
            return
        began, is_over = time.monotonic(), threading.Event()

        def count_seconds() -> None:
            while not is_over.wait(_SECONDS_BETWEEN_COUNTS):
                if time.monotonic() > ProgressLine.last_update + _SECONDS_BETWEEN_COUNTS / 2:
                    with suppress(OSError):  # the terminal has gone
                        line.update(f"{label} ({time.monotonic() - began:.0f} s)")

        counter = threading.Thread(target=count_seconds, name="ratatoskr-progress", daemon=True)
        counter.start()
        try:
            yield
        finally:
            is_over.set()
            counter.join()


@contextmanager
def capturing(output: Path | None, force: bool) -> Iterator["Capture"]:
    """A recording to be made by this command, with its progress on stderr."""
    from ratatoskr.client.capture import Capture

    with ProgressLine(after=0.2) as progress, Capture(output, force, command_line(), progress) as capture:
        yield capture


def say_where(path: Path, loss: str | None) -> None:
    """Say where the recording is. Raises RatatoskrError if there was a `loss`."""
    if loss:
        raise RatatoskrError(loss)
    say(f"recorded to {path}")
    say(f"replay it with: ratatoskr replay {shlex.quote(str(path))}")
