"""The recorder of a live session, in a process of its own, so that painting can never hold up capture.

The dashboard's process sends it a `RecorderJob` and then `Controls` calls on stdin, and it answers with a
`RecorderState` on stdout whenever that changes. All are pickled. What the server sent comes back only through the file.
"""

import asyncio
import os
import pickle
import subprocess
import sys
import threading
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import IO, Any, Self

from msgspec import Struct
from msgspec.structs import replace

from ratatoskr.client.backend import Backend
from ratatoskr.client.background import CaptureThread, TaskSupervisor
from ratatoskr.client.conversation import Conversation, ConversationSettings
from ratatoskr.core.controls import ChatAction
from ratatoskr.core.errors import RatatoskrError, crash_site
from ratatoskr.core.records import Note
from ratatoskr.dialects.profiles.loading import header_for
from ratatoskr.recording import store
from ratatoskr.recording.writer import Writer
from ratatoskr.server.net.foreground import on_stop_signals

_PATIENCE_SECONDS = 1.0  # for a refused connection, which is better said in a line than in a dashboard
_TICK_SECONDS = 0.5  # between looks for trouble or a stop signal
# -P keeps modules in the user's folder from standing in for ours.
_COMMAND = [sys.executable, "-P", "-c", "from ratatoskr.client.recorder import serve; serve()"]


class RecorderJob(Struct):
    server: Backend
    settings: ConversationSettings
    path: Path | None
    force: bool
    command: list[str]  # for the recording's header


class RecorderState(Struct, frozen=True):
    path: Path = Path()
    clock_origin: int = 0  # the monotonic clock, which processes share, when the recording's read 0 microseconds
    answered: int = 0  # prompts
    trouble: str | None = None
    loss: str | None = None  # why the recording is not whole
    is_over: bool = False


class RecorderProcess(ExitStack):
    """The dashboard's `Controls` for the recorder's process. Leaving its `with` closes and packs the file."""

    can_send = True

    def __init__(self, job: RecorderJob) -> None:
        super().__init__()
        self.state = RecorderState()
        self.signals: list[int] = []  # collected, so that this process outlives the recorder
        self._job = job
        self._sent = 0
        self._has_spoken = threading.Event()

    def __enter__(self) -> Self:
        self.enter_context(on_stop_signals(self.signals.append))
        # Descriptors stay open for `--server-log <(...)`. In a session of its own it hears no Ctrl-C or Ctrl-Z.
        pipe, nowhere = subprocess.PIPE, subprocess.DEVNULL
        self._process = self.enter_context(
            subprocess.Popen(_COMMAND, stdin=pipe, stdout=pipe, stderr=nowhere, close_fds=False, start_new_session=True)
        )
        listener = threading.Thread(target=self._listen, daemon=True)
        listener.start()
        self.callback(listener.join)
        self.callback(self._hang_up)
        self._tell(self._job)
        return self

    def wait_until_ready(self) -> Path:
        """The recording's path. Raises RatatoskrError if it cannot be made, or the server refuses to connect."""
        self._has_spoken.wait()
        if self.state.is_over:
            raise RatatoskrError(self.state.loss or self.state.trouble)
        return self.state.path

    @property
    def busy(self) -> bool:
        return self._sent > self.state.answered and not self.state.is_over

    @property
    def trouble(self) -> str | None:
        return self.state.trouble

    def now(self) -> int:
        return time.monotonic_ns() // 1000 - self.state.clock_origin

    def send(self, text: str) -> None:
        self._sent += 1
        self._tell(("send", text))

    def cancel(self) -> None:
        self._tell(("cancel",))

    def choose(self, choice: str) -> None:
        self._tell(("choose", choice))

    def act(self, action: ChatAction) -> None:
        self._tell(("act", action))

    def _tell(self, message: object) -> None:
        assert self._process.stdin
        with suppress(OSError):  # it has gone, and `_listen` says so
            _write(self._process.stdin, message)

    def _hang_up(self) -> None:
        assert self._process.stdin
        with suppress(OSError):
            self._process.stdin.close()

    def _listen(self) -> None:
        assert self._process.stdout
        for state in _messages(self._process.stdout):
            self.state = state
            self._has_spoken.set()
        if not self.state.is_over:
            why = f"the recorder's process ended with status {self._process.wait()}, so the recording is not closed"
            self.state = replace(self.state, trouble=why, loss=why, is_over=True)
        self._has_spoken.set()


def serve() -> None:
    """The recorder's process. It ends when stdin does, so also when the dashboard's process is killed."""
    messages, state = _messages(os.fdopen(0, "rb")), RecorderState()
    try:
        for state in _record(next(messages), messages):
            with suppress(OSError):
                _write(sys.stdout.buffer, state)
    except Exception as error:
        why = str(error) if isinstance(error, RatatoskrError) else f"a bug in the recorder: {crash_site(error)}"
        _write(sys.stdout.buffer, replace(state, trouble=why, loss=why, is_over=True))


def _record(job: RecorderJob, calls: Iterator[Any]) -> Iterator[RecorderState]:
    """Run the session, and yield its state each time that it changes."""
    server, woken = job.server, threading.Event()
    stopped: list[int] = []
    on_stop_signals(stopped.append)
    header = header_for(server.profile, server.origin, job.command)
    with (
        Writer(job.path, header, force=job.force, label=server.label, secrets=server.secrets) as writer,
        LiveSession(writer, server, job.settings, on_answered=woken.set) as session,
    ):

        def obey() -> None:
            for method, *arguments in calls:
                getattr(session, method)(*arguments)
            stopped.append(0)
            woken.set()

        store.remember_as_last(writer.path)
        unreachable = session.unreachable(_PATIENCE_SECONDS)
        state = RecorderState(writer.path, time.monotonic_ns() // 1000 - writer.now())
        if not unreachable:
            threading.Thread(target=obey, daemon=True).start()
            yield state
        while not (stopped or unreachable):
            woken.wait(_TICK_SECONDS)
            woken.clear()
            if (latest := replace(state, answered=session.answered, trouble=session.trouble)) != state:
                yield (state := latest)
    if unreachable:
        writer.path.unlink(missing_ok=True)  # no chat began, and the next try will want this name
        raise RatatoskrError(writer.masker.text(unreachable))
    yield replace(state, trouble="the recorder was stopped", loss=writer.loss, is_over=True)


def _write(pipe: IO[bytes], message: object) -> None:
    pickle.dump(message, pipe)
    pipe.flush()


def _messages(pipe: IO[bytes]) -> Iterator[Any]:
    with suppress(EOFError, pickle.UnpicklingError):  # the second, if the writer died in mid-message
        while True:
            yield pickle.load(pipe)


class LiveSession:
    """A conversation on its own thread, which takes its prompts from another. It runs until it is closed.

    `on_answered` is called on that thread as soon as a turn is over. Until the dashboard hears of that, it takes
    Ctrl-C to mean "cancel the turn".
    """

    can_send = True

    def __init__(
        self,
        writer: Writer,
        server: Backend,
        settings: ConversationSettings | None = None,
        *,
        on_answered: Callable[[], None] = lambda: None,
    ) -> None:
        self._writer = writer
        self._on_answered = on_answered
        self._conversation = Conversation(writer, server, settings)
        self._jobs: asyncio.Queue[Callable[[], Awaitable[None]]] = asyncio.Queue()
        self._listed = threading.Event()
        self._sent = self.answered = 0  # each is written by one thread only
        writer.append(Note(writer.now(), "server", str(server.url.copy_with(userinfo=b"", query=None))))
        self._thread = CaptureThread(self._run())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._thread.stop()

    @property
    def busy(self) -> bool:
        return self._sent > self.answered and self._thread.is_alive()

    @property
    def trouble(self) -> str | None:
        if error := self._thread.error:
            return f"capture stopped on a bug in Ratatoskr: {crash_site(error)}"
        return self._writer.trouble

    def now(self) -> int:
        return self._writer.now()

    def send(self, text: str) -> None:
        self._sent += 1
        self._thread.call(self._jobs.put_nowait, partial(self._say, text))

    def cancel(self) -> None:
        self._thread.call(self._conversation.cancel)

    def choose(self, choice: str) -> None:
        self._thread.call(self._conversation.choose, choice)

    def act(self, action: ChatAction) -> None:
        conversation = self._conversation
        if action == "drop-connection":
            self._thread.call(conversation.drop_connection)
        else:
            job = conversation.start_afresh if action == "new-session" else conversation.reload_profile
            self._thread.call(self._jobs.put_nowait, job)

    def unreachable(self, patience: float) -> str:
        """Why the first request could not connect, if that is known within `patience` seconds."""
        self._listed.wait(patience)
        return self._conversation.unreachable

    async def _say(self, text: str) -> None:
        await self._conversation.say(text)
        self.answered += 1
        self._on_answered()

    async def _run(self) -> None:
        try:
            async with self._conversation as conversation:
                listing = asyncio.create_task(conversation.listed())
                listing.add_done_callback(lambda task: self._listed.set())
                while True:
                    job = await self._jobs.get()
                    await job()
        except Exception as error:
            TaskSupervisor(self._writer).report("the session", error)
            raise
