"""Split `run` into two processes: a front, which the shell waits for, and a worker, which does the work.

Theory of operation

One process cannot do two things that a command may need.

1. A child may outlive the command, and it still needs the proxy and the pipes that carry its output. So the front
   exits as soon as the summary is printed, and the worker stays until that child has gone.
2. An interactive program needs a terminal of its own if its output is to be recorded. The worker starts a new session
   on a pseudo-terminal, and runs the command there as a shell would. The front stays on the user's terminal. It puts
   that in raw mode, and passes on each key and each change of size.

The front passes signals on to the worker, and exits with the worker's status. The worker sends it requests of one or
two bytes over a socket, and waits for each answer. If the front is killed, the worker ends at once too.

Windows has no `fork`, so there `run` is one process and has no worker.
"""

import gc
import math
import os
import select
import signal
import socket
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NoReturn

from msgspec import Struct

from ratatoskr.server.net.foreground import on_stop_signals
from ratatoskr.server.proxy.child import ALSO_PASSED_ON, STOP_SECONDS, came_from_the_keyboard, is_in_foreground

if sys.platform != "win32":
    import termios
    import tty

_PASS_KEYS, _STOP_PASSING_KEYS, _SUSPEND, _EXIT = b"k", b"n", b"z", b"x"
_DONE, _DONE_AFTER_CTRL_C = b".", b"c"
_CTRL_C = b"\x03"
_BACKGROUND_POLL_SECONDS = 0.2  # a shell sends no signal when it brings a running job to the foreground
_INHERITED_DESCRIPTORS = range(3, 1024)


class PseudoTerminal(Struct):
    master: int
    slave: int


def open_terminal_like(terminal: int) -> PseudoTerminal:
    """Open a pseudo-terminal with the size and the modes of a real one."""
    master, slave = os.openpty()
    copy_size(terminal, master)
    if is_in_foreground():  # otherwise the modes are those of the shell's line editor
        termios.tcsetattr(slave, termios.TCSANOW, termios.tcgetattr(terminal))
    return PseudoTerminal(master, slave)


def pass_output_unchanged(terminal: PseudoTerminal) -> None:
    modes = termios.tcgetattr(terminal.slave)
    modes[tty.OFLAG] &= ~termios.OPOST
    termios.tcsetattr(terminal.slave, termios.TCSANOW, modes)


def copy_size(source: int, target: int) -> bool:
    """Give one terminal the size of another. Returns whether that changed it."""
    with suppress(OSError, termios.error):
        if (size := termios.tcgetwinsize(source)) != termios.tcgetwinsize(target):
            termios.tcsetwinsize(target, size)
            return True
    return False


class Worker:
    """The worker's side. `terminal` is for the command, and is None unless stdin and stdout are the user's terminal."""

    def __init__(self, front: socket.socket, terminal: PseudoTerminal | None, inherited: list[int]) -> None:
        self.terminal = terminal
        self.saw_ctrl_c = False
        self._front, self._inherited = front, inherited
        self._has_returned = False

    @contextmanager
    def own_session(self) -> Iterator[None]:
        """Make `terminal` this process's controlling terminal, and have the user's keys go to it during the block."""
        import fcntl

        assert self.terminal
        os.setsid()
        fcntl.ioctl(self.terminal.slave, termios.TIOCSCTTY, 0)
        self._ask(_PASS_KEYS)
        try:
            yield
        finally:
            self.saw_ctrl_c = self._ask(_STOP_PASSING_KEYS) == _DONE_AFTER_CTRL_C
            signal.signal(signal.SIGTTOU, signal.SIG_IGN)
            with suppress(OSError):  # or what the command left running would get a SIGHUP when this process ends
                os.tcsetpgrp(self.terminal.slave, os.getpgrp())

    def bring_to_foreground(self, group: int) -> None:
        assert self.terminal
        with suppress(OSError):  # it has ended already
            os.tcsetpgrp(self.terminal.slave, group)
            os.killpg(group, signal.SIGCONT)  # it was stopped if it touched the terminal before this

    def suspend_with(self, group: int) -> None:
        """The command has stopped, as on Ctrl-Z. Stop the shell's job too, and continue the command when that is."""
        self._ask(_SUSPEND)
        with suppress(OSError):
            os.killpg(group, signal.SIGCONT)

    def close_inherited(self) -> None:
        """Leave inherited descriptors to the command alone, since someone may be waiting for it to close one."""
        while self._inherited:
            os.close(self._inherited.pop())

    def return_to_shell(self, status: int) -> None:
        """Have the front exit with `status`. This process carries on, with no hold on the caller's pipes or job."""
        sys.stdout.flush()
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        with suppress(OSError):  # it may lead a session already
            os.setsid()
        nowhere = os.open(os.devnull, os.O_RDWR)
        for descriptor in (0, 1, 2):
            os.dup2(nowhere, descriptor)
        self._has_returned = True
        self._ask(_EXIT + bytes([status]))

    def end_with_front(self, lifeline: int) -> None:
        os.read(lifeline, 1)
        if not self._has_returned:
            os.kill(os.getpid(), signal.SIGKILL)

    def _ask(self, request: bytes) -> bytes:
        with suppress(OSError):
            self._front.sendall(request)
            return self._front.recv(1)
        return b""


def continue_in_worker() -> Worker | None:
    """Fork, and return only in the worker. Returns None, and does not fork, where that is not possible or not safe."""
    if not hasattr(os, "fork") or threading.active_count() > 1:
        return None
    inherited = list(filter(_is_inherited, _INHERITED_DESCRIPTORS))
    terminal = open_terminal_like(0) if _is_interactive() else None
    fronts_end, workers_end = socket.socketpair()
    lifeline, held_by_front = os.pipe()
    gc.freeze()  # a collection in the worker would write to, and so copy, every page that it shares with the front
    if process := os.fork():
        workers_end.close()
        for descriptor in [*inherited, lifeline, *([terminal.slave] if terminal else [])]:
            os.close(descriptor)
        _Front(process, fronts_end, terminal.master if terminal else None).run()
    fronts_end.close()
    os.close(held_by_front)
    worker = Worker(workers_end, terminal, inherited)
    threading.Thread(target=worker.end_with_front, args=[lifeline], daemon=True).start()
    return worker


def _is_inherited(descriptor: int) -> bool:
    try:
        return os.get_inheritable(descriptor)  # nothing that Python opens is inheritable
    except OSError:
        return False


def _is_interactive() -> bool:
    """Whether stdin and stdout are this process's own terminal. In a pipeline, the keys may be for another program."""
    try:
        os.tcgetpgrp(0)
        return os.path.sameopenfile(0, 1)
    except OSError:
        return False


class _Front:
    """The process that the shell started. `master` is the other end of the command's terminal, if it has one."""

    def __init__(self, worker: int, requests: socket.socket, master: int | None) -> None:
        self._worker, self._requests, self._master = worker, requests, master
        self._passes_keys = False
        self._users_modes: list[Any] | None = None  # set while the user's terminal is in raw mode
        self._typed = b""  # what the command's terminal has had no room for yet
        self._ctrl_c_time = -math.inf

    def run(self) -> NoReturn:
        on_stop_signals(self._pass_on, *ALSO_PASSED_ON)
        if self._master is not None:
            os.set_blocking(self._master, False)
            signal.signal(signal.SIGWINCH, lambda number, frame: self._resize())
            signal.signal(signal.SIGCONT, lambda number, frame: self._take_keyboard())
        try:
            status = self._serve()
        finally:
            self._give_keyboard_back()
        if status is None:
            code = os.waitstatus_to_exitcode(os.waitpid(self._worker, 0)[1])
            status = code if code >= 0 else 128 - code
        os._exit(status)

    def _serve(self) -> int | None:
        """Answer the worker until it gives a status to exit with, or ends."""
        while request := self._next_request():
            if request.startswith(_EXIT):
                return request[1]
            self._give_keyboard_back()
            if request == _SUSPEND:
                os.killpg(os.getpgrp(), signal.SIGTSTP)
            self._passes_keys = request != _STOP_PASSING_KEYS
            self._take_keyboard()
            with suppress(OSError):
                self._requests.sendall(
                    _DONE_AFTER_CTRL_C if time.monotonic() - self._ctrl_c_time < STOP_SECONDS else _DONE
                )
        return None

    def _next_request(self) -> bytes:
        while self._passes_keys and self._master is not None:
            if self._users_modes is None:
                self._take_keyboard()
            has_keyboard = self._users_modes is not None
            readable, writable, _ = select.select(
                [self._requests.fileno(), 0] if has_keyboard and not self._typed else [self._requests.fileno()],
                [self._master] if self._typed else [],
                [],
                None if has_keyboard else _BACKGROUND_POLL_SECONDS,
            )
            if self._requests.fileno() in readable:
                break
            try:
                if writable:
                    self._typed = self._typed[os.write(self._master, self._typed) :]
                elif readable:
                    self._read_keys()
            except BlockingIOError:
                pass
            except OSError:  # a terminal has gone
                self._passes_keys = False
        try:
            return self._requests.recv(2)
        except ConnectionError:
            return b""

    def _read_keys(self) -> None:
        self._typed = os.read(0, 4096)
        if not self._typed:
            self._passes_keys = False
        elif _CTRL_C in self._typed:
            self._ctrl_c_time = time.monotonic()

    def _take_keyboard(self) -> None:
        if self._passes_keys and is_in_foreground():
            self._resize()
            with suppress(termios.error):
                self._users_modes = self._users_modes or termios.tcgetattr(0)
                tty.setraw(0, termios.TCSADRAIN)

    def _give_keyboard_back(self) -> None:
        if self._users_modes:
            with suppress(termios.error):
                termios.tcsetattr(0, termios.TCSADRAIN, self._users_modes)
            self._users_modes = None

    def _resize(self) -> None:
        if self._master is not None:
            copy_size(0, self._master)

    def _pass_on(self, number: int) -> None:
        with suppress(OSError):
            if os.getpgid(self._worker) != os.getpgrp() or not came_from_the_keyboard(number):
                os.kill(self._worker, number)
