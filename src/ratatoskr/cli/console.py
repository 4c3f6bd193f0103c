"""The line that was typed, and progress and warnings, which go to stderr."""

import shutil
import sys
import time
from contextlib import AbstractContextManager, suppress

from ratatoskr.core.safetext import safe_line

_ERASE_LINE = "\r\x1b[K"


def command_line() -> list[str]:
    return ["ratatoskr", *sys.argv[1:]]


def say(message: str) -> None:
    """One line for a person, in place of any progress line."""
    print(f"{_ERASE_LINE if sys.stderr.isatty() else ''}{safe_line(message)}", file=sys.stderr, flush=True)


def warn(message: str) -> None:
    say(f"ratatoskr: warning: {message}")


class ProgressLine(AbstractContextManager["ProgressLine"]):
    """One line that rewrites itself. It shows only on a terminal, and only once the work has taken `after` seconds."""

    say, warn = staticmethod(say), staticmethod(warn)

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
            line = safe_line(text, shutil.get_terminal_size().columns - 1)
            print(f"{_ERASE_LINE}{line}", end="", file=sys.stderr, flush=True)

    def bar(self, label: str, fraction: float) -> None:
        filled = round(fraction * 20)
        self.update(f"{'█' * filled}{'░' * (20 - filled)} {fraction:4.0%} {label}")
