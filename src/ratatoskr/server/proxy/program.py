"""Run a command, and record what it does besides its traffic: how it starts, what it prints and how it ends."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ratatoskr.core import units
from ratatoskr.core.credentials.stand_ins import key_variables
from ratatoskr.core.records import Exit, Start
from ratatoskr.core.zones import local_zone_name
from ratatoskr.dialects.hosts import is_base_url_variable
from ratatoskr.probe.clock import BEHIND_VARIABLE
from ratatoskr.server.net.foreground import on_stop_signals
from ratatoskr.server.proxy.child import ALSO_PASSED_ON, Child, signal_name
from ratatoskr.server.proxy.journal import Journal
from ratatoskr.server.proxy.output import OutputRecorder, OutputRelay
from ratatoskr.server.proxy.scope import Scope
from ratatoskr.server.proxy.server import allow_many_sockets
from ratatoskr.server.proxy.worker import Worker, copy_size, open_terminal_like, pass_output_unchanged

if TYPE_CHECKING:
    import psutil

_GRACE_SECONDS = 0.25  # for a child such as `tee`, which ends just after the command
_SURVIVOR_POLL_SECONDS = 1.0


class RecordedProgram:
    """Call `run` and then `record_exit`.

    Without a `worker`, nothing can outlive this process, so the command's children are not waited for.
    """

    def __init__(self, journal: Journal, scope: Scope, worker: Worker | None) -> None:
        self.has_a_fault = False  # it did not succeed, or a part of it crashed
        self.remarks: list[str] = []  # on what is not recorded
        self.has_survivors = False  # whether the command left something running that this process will stay for
        self._journal, self._environment, self._worker = journal, scope.environment, worker
        self._marker = scope.secret  # only the command's processes have it in their environment
        self._relays: list[OutputRelay] = []
        self._terminals: list[OutputRelay] = []  # those that read a pseudo-terminal which is only for output
        self._session: OutputRelay | None = None  # the one that reads the command's controlling terminal
        self._folder = Path.cwd()

    def run(self, child: Child, variables: Mapping[str, str | None], options: Mapping[str, Any]) -> int:
        """Run the command to its end, and return its exit status. `options` are for `Popen`."""
        self._child = child
        self._journal.append(_start(self._journal.writer.now(), self._folder, self._environment))
        with on_stop_signals(child.pass_on, *ALSO_PASSED_ON), ExitStack() as session:
            with ExitStack() as commands_ends:
                options = self._connect_output(options, commands_ends)
                if self._worker and self._session:
                    session.enter_context(self._worker.own_session())
                    status = self._run_on_its_terminal(self._worker, variables, options)
                else:
                    self._begin(variables, options)
                    commands_ends.close()
                    with self._following_size():
                        status = child.wait()
                for relay in self._relays:
                    relay.catch_up()
                session.close()
            self._take_last_output()
        return status

    def record_exit(self) -> None:
        """Record how the command ended, with the traceback that it printed if no probe has reported one."""
        code = self._child.returncode
        if code and not self._journal.has_uncaught_exception:
            self._record_printed_exception()
        generated_ids = self._journal.generated_ids
        ending = Exit(
            self._journal.writer.now(),
            status=None if code < 0 else code,
            signal=signal_name(-code) if code < 0 else "",
            stopped_by=self._stopped_by(),
            generated_ids=None if generated_ids is None else sorted(generated_ids),
        )
        self._journal.append(ending)
        self.has_a_fault = code != 0 or self._journal.has_uncaught_exception
        if self._worker:
            self._note_survivors()

    def outlast_survivors(self, status: int) -> None:
        """Let the shell go on, with `status`, and wait until nothing that the command started is running."""
        assert self._worker
        self._worker.return_to_shell(status)
        signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))  # so that clean-up code runs
        for relay in self._relays:
            if relay is not self._session:  # macOS keeps a controlling terminal open for as long as its session
                relay.wait()
        while survivors := self._survivors():
            for process in survivors:
                while self._is_the_commands(process):
                    time.sleep(_SURVIVOR_POLL_SECONDS)
        if self._session:
            self._session.catch_up()

    def _begin(self, variables: Mapping[str, str | None], options: Mapping[str, Any]) -> int:
        process = self._child.start_with(variables, **options)
        allow_many_sockets()
        if self._worker:
            self._worker.close_inherited()
        return process.pid

    def _run_on_its_terminal(
        self, worker: Worker, variables: Mapping[str, str | None], options: Mapping[str, Any]
    ) -> int:
        group = self._begin(variables, {**options, "process_group": 0})
        worker.bring_to_foreground(group)
        while self._child.wait_for_stop():
            for relay in self._relays:
                relay.catch_up()
            worker.suspend_with(group)
        return self._child.wait()

    def _connect_output(self, options: Mapping[str, Any], commands_ends: ExitStack) -> dict[str, Any]:
        """Start the relays, and return `options` with their ends as stdout and stderr."""
        connected = dict(options)
        sinks = {"stdout": _sink(options.get("stdout"), 1), "stderr": _sink(options.get("stderr"), 2)}
        if _is_one_place(sinks["stdout"], sinks["stderr"]):  # two relays would change the order of the lines
            os.close(sinks.pop("stderr"))
            sinks = {"both": sinks["stdout"]}
        for to, sink in sinks.items():
            end = self._relay_to(sink, to)
            commands_ends.callback(os.close, end)
            connected |= dict.fromkeys(["stdout", "stderr"] if to == "both" else [to], end)
            if self._session and to != "stderr":
                connected["stdin"] = end
        return connected

    def _relay_to(self, sink: int, to: str) -> int:
        """Return the descriptor that the command writes to in place of `sink`."""
        recorder = OutputRecorder(self._journal, to)
        if self._worker and self._worker.terminal and to != "stderr":
            self._session = OutputRelay(self._worker.terminal.master, sink, recorder)
            self._relays.append(self._session)
            return self._worker.terminal.slave
        if not os.isatty(sink):
            source, end = os.pipe()
            self._relays.append(OutputRelay(source, sink, recorder))
            return end
        if not hasattr(os, "openpty"):
            self._leave_out(f"on Windows, output to the console is not recorded; redirect {to} to record it")
            return sink
        terminal = open_terminal_like(sink)
        pass_output_unchanged(terminal)  # the real terminal turns each \n into \r\n
        self._relays.append(OutputRelay(terminal.master, sink, recorder))
        self._terminals.append(self._relays[-1])
        return terminal.slave

    def _following_size(self) -> ExitStack:
        def resize(number: int, frame: object) -> None:
            changed = [copy_size(relay.sink, relay.source) for relay in self._terminals if relay.is_open]
            if any(changed):  # the command was told when we were, and may have read the old size
                os.killpg(os.getpgrp(), signal.SIGWINCH)

        handlers = ExitStack()
        if self._terminals:
            with suppress(ValueError):  # this is not the main thread
                handlers.callback(signal.signal, signal.SIGWINCH, signal.signal(signal.SIGWINCH, resize))
        return handlers

    def _take_last_output(self) -> None:
        deadline = time.monotonic() + _GRACE_SECONDS
        for relay in self._relays:
            relay.wait(max(deadline - time.monotonic(), 0))
        for relay in self._relays:
            relay.stop_recording()

    def _record_printed_exception(self) -> None:
        from ratatoskr.server.proxy.tracebacks import exception_at_end

        for recorder in (relay.recorder for relay in self._relays if relay.recorder.to != "stdout"):
            printed = self._journal.writer.masker.text(recorder.last_words)  # first, since long lines will be cut
            if raised := exception_at_end(printed, self._journal.writer.now(), self._folder):
                self._journal.append(raised)

    def _stopped_by(self) -> str:
        if self._worker and self._worker.saw_ctrl_c:
            return "SIGINT"
        if any(relay.has_lost_its_reader for relay in self._relays):
            return self._child.stopped_by or "SIGPIPE"
        return self._child.stopped_by

    def _note_survivors(self) -> None:
        count = len(self._survivors())
        self.has_survivors = count > 0 or any(relay.is_open for relay in self._relays if relay is not self._session)
        if self.has_survivors:
            left = units.counted(max(count, 1), "process", "processes")
            self._leave_out(f"the command left {left} running; what follows is passed on, but is not recorded")

    def _leave_out(self, remark: str) -> None:
        self.remarks.append(remark)
        self._journal.note("left-out", remark, "info")

    def _survivors(self) -> "list[psutil.Process]":
        import psutil

        return list(filter(self._is_the_commands, psutil.process_iter()))

    def _is_the_commands(self, process: "psutil.Process") -> bool:
        """A daemon has left the command's tree of processes and its session, but it keeps its environment."""
        import psutil

        with suppress(psutil.Error, OSError):
            if process.pid == os.getpid() or process.status() == psutil.STATUS_ZOMBIE:
                return False
            if self._session and os.getsid(process.pid) == os.getpid():
                return True
            return any(self._marker in value for value in process.environ().values())
        return False


def _start(t: int, folder: Path, environment: Mapping[str, str]) -> Start:
    return Start(
        t,
        folder=str(folder),
        home=os.path.expanduser("~"),
        temporary_folder=tempfile.gettempdir(),
        time_zone=local_zone_name(environment),
        clock_behind=float(environment.get(BEHIND_VARIABLE) or 0),
        variables={name: value for name, value in sorted(environment.items()) if is_base_url_variable(name)},
        keys=key_variables(environment),
    )


def _sink(option: Any, usual: int) -> int:
    """Return a new descriptor for where a `Popen` option would send output."""
    if option == subprocess.DEVNULL:
        return os.open(os.devnull, os.O_WRONLY)
    return os.dup(usual if option is None else option.fileno())


def _is_one_place(one: int, other: int) -> bool:
    """Whether two descriptors lead to the same terminal, pipe or file, where someone can see the order of lines."""
    status = os.fstat(one)
    if status.st_ino == 0:  # Windows gives pipes and consoles no identity
        return False
    return os.path.samestat(status, os.fstat(other)) and not os.path.samestat(status, os.stat(os.devnull))
