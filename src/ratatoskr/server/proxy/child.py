"""A user's command, run with the URL of one of our servers in its arguments and environment."""

import math
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from ratatoskr.core.errors import RatatoskrError, cannot

_PLACEHOLDER = "{url}"
_INNER_PROXY = re.compile(r"\bratatoskr(?:\.exe)?[\s\0]+proxy\b")
URL_VARIABLE = "RATATOSKR_URL"
_SETTING = re.compile(r"([A-Za-z_]\w*)(?:=(.*))?", re.ASCII | re.DOTALL)

ALSO_PASSED_ON = ("SIGQUIT", "SIGUSR1", "SIGUSR2")  # besides the signals that ask a process to stop
STOP_SECONDS = 10  # a command that ends this soon after such a signal is taken to have ended because of it
_SAME_SIGNAL_SECONDS = 0.1


class Child:
    """A command to run. It and `settings`, the values of `--env`, are checked at once, before anything is recorded."""

    def __init__(self, command: Sequence[str], settings: Sequence[str] = ()) -> None:
        self._executable = shutil.which(command[0])  # on Windows, only this finds `npm.cmd` for `npm`
        if self._executable is None:
            raise RatatoskrError(
                f"cannot run {command[0]}: it was not found, or is not executable; check its name and your PATH"
            )
        self._command = command
        self._variables = {URL_VARIABLE: _PLACEHOLDER}
        for setting in settings:
            if not (parts := _SETTING.fullmatch(setting)):
                raise RatatoskrError("--env takes a name, as in OPENAI_BASE_URL, or NAME=VALUE with {url} in the value")
            self._variables[parts[1]] = _PLACEHOLDER if parts[2] is None else parts[2]
        self._process: subprocess.Popen[bytes] | None = None
        self._early_signal: int | None = None
        self._is_wanted = True
        self._last_signal = ("", -math.inf)  # its name and time

    def start(self, url: str, **options: Any) -> subprocess.Popen[bytes]:
        """Start it with `url` in place of each `{url}`. `options` are for `Popen`."""
        variables = {name: value.replace(_PLACEHOLDER, url) for name, value in self._variables.items()}
        return self._start(_with_url(self._command, url), _loopback_exemption() | variables, options)

    def start_with(self, variables: Mapping[str, str | None], **options: Any) -> subprocess.Popen[bytes]:
        """Start it with its arguments as they are. A variable that is None is unset."""
        return self._start(self._command, variables, options)

    def _start(
        self, arguments: Sequence[str], variables: Mapping[str, str | None], options: Mapping[str, Any]
    ) -> subprocess.Popen[bytes]:
        environment = {name: value for name, value in {**os.environ, **variables}.items() if value is not None}
        with cannot(f"run {self._command[0]}"):
            # Python's own descriptors are never inherited. So the command gets just those that we were given.
            self._process = subprocess.Popen(
                arguments, executable=self._executable, env=environment, close_fds=False, **options
            )
        if self._early_signal:
            self._process.send_signal(self._early_signal)
        return self._process

    def wait(self) -> int:
        """Wait for it to end, and return its exit status as a shell would give it."""
        assert self._process
        status = self._process.wait()
        return status if status >= 0 else 128 - status

    def wait_for_stop(self) -> bool:
        """Wait until it is suspended, as by Ctrl-Z, and return True. Return False if it ends."""
        assert self._process
        with suppress(ChildProcessError):  # `send_signal` found that it had ended
            status = os.waitpid(self._process.pid, os.WUNTRACED)[1]
            if os.WIFSTOPPED(status):
                return True
            self._process.returncode = os.waitstatus_to_exitcode(status)
        return False

    @property
    def returncode(self) -> int:
        """Its exit status or, if a signal killed it, the negative of that signal's number."""
        assert self._process
        return self._process.wait()

    @property
    def stopped_by(self) -> str:
        """The signal with which this process has just been asked to stop, if any."""
        name, when = self._last_signal
        return name if time.monotonic() - when < STOP_SECONDS and not name.startswith("SIGUSR") else ""

    def skip(self) -> None:
        """Say that it will not be started. From now on, a signal that is meant for it ends this process."""
        self._is_wanted = False

    def pass_on(self, number: int) -> None:
        """Forward a signal that we got, but not one from the terminal's keys, which the command got too."""
        # A signal that is sent to our whole process group comes twice: directly, and from the front of `run`.
        name, now = signal_name(number), time.monotonic()
        if name == self._last_signal[0] and now - self._last_signal[1] < _SAME_SIGNAL_SECONDS:
            return
        self._last_signal = name, now
        if not self._is_wanted:
            sys.exit(128 + number)
        elif self._process is None:
            self._early_signal = number
        elif not came_from_the_keyboard(number):
            self._process.send_signal(number)


def outer_url(upstream: str) -> str:
    """An UPSTREAM in which `{url}` stands for the proxy that started this one."""
    return upstream.replace(_PLACEHOLDER, os.environ.get(URL_VARIABLE, _PLACEHOLDER))


def _with_url(command: Sequence[str], url: str) -> list[str]:
    """From where the command starts a proxy of its own, the placeholder is that one's."""
    line = "\0".join(command)
    end = inner.start() if (inner := _INNER_PROXY.search(line)) else len(line)
    return (line[:end].replace(_PLACEHOLDER, url) + line[end:]).split("\0")


def _loopback_exemption() -> dict[str, str]:
    """`NO_PROXY` with 127.0.0.1 added, since many clients would send even that to `HTTP_PROXY`."""
    exempt = os.environ.get("no_proxy") or os.environ.get("NO_PROXY", "")
    if exempt == "*" or not any(name.lower() in ("http_proxy", "all_proxy") for name in os.environ):
        return {}
    return dict.fromkeys(("no_proxy", "NO_PROXY"), f"{exempt},127.0.0.1".lstrip(","))


def signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def came_from_the_keyboard(number: int) -> bool:
    """Whether the terminal probably sent this signal, and so sent it to every process of our job."""
    return signal_name(number) in ("SIGINT", "SIGQUIT") and (sys.platform == "win32" or is_in_foreground())


def is_in_foreground() -> bool:
    with suppress(OSError, AttributeError), open("/dev/tty", "rb", buffering=0) as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False
