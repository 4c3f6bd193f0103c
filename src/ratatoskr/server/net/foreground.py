"""What the main thread does while a server runs on another: print its log, and hear signals and keys."""

import atexit
import os
import signal
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from queue import SimpleQueue


class LogLines:
    """Any thread may `put` a line without blocking, so that a stuck stderr cannot hold up a stream."""

    def __init__(self, say: Callable[[str], None]) -> None:
        self._say = say
        self._lines: SimpleQueue[str | None] = SimpleQueue()
        self.put = self._lines.put

    def stop(self) -> None:
        self.put(None)

    def print_until_stopped(self) -> None:
        for line in iter(self._lines.get, None):
            with suppress(OSError):  # a closed log is no reason to stop serving
                self._say(line)

    def print_the_rest(self) -> None:
        self.stop()
        while not self._lines.empty():
            self.print_until_stopped()


def on_stop_signals(action: Callable[[int], None], *others: str) -> ExitStack:
    """Call `action` with the signal's number on SIGINT, SIGTERM, SIGHUP and `others`, until the stack is closed."""
    handlers = ExitStack()
    if threading.current_thread() is not threading.main_thread():  # only that thread may set a handler
        return handlers
    for name in ("SIGINT", "SIGTERM", "SIGHUP", *others):
        number = getattr(signal, name, None)
        if number and (name != "SIGHUP" or signal.getsignal(number) != signal.SIG_IGN):  # as under nohup
            handlers.callback(signal.signal, number, signal.signal(number, lambda got, frame: action(got)))
    return handlers


def ignore_stop_signals() -> None:
    """Ignore them for the rest of this process, which is already stopping. `timeout` delivers one signal twice."""
    on_stop_signals(lambda number: None)
    for number in (signal.SIGINT, signal.SIGTERM):
        atexit.register(signal.signal, number, signal.SIG_IGN)  # as Python ends, it removes every other handler


def on_each_typed_line(action: Callable[[], None]) -> None:
    def read() -> None:
        if hasattr(signal, "SIGTTIN"):  # or reading would suspend a job in the background
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTTIN])
        with suppress(OSError):
            while typed := os.read(0, 4096):
                for _ in range(typed.count(b"\n")):
                    action()

    threading.Thread(target=read, daemon=True).start()
