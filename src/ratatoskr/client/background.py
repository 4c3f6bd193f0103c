"""The thread and event loop that capture runs on, apart from whatever watches it, and the tasks on that loop."""

import asyncio
import threading
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any

from ratatoskr.core.errors import RatatoskrError, crash_site
from ratatoskr.core.records import Note
from ratatoskr.recording.writer import Writer

_STOP_SECONDS = 3.0


class CaptureThread(threading.Thread):
    """Runs one coroutine, from now until it returns or is stopped."""

    def __init__(self, work: Coroutine[Any, Any, object]) -> None:
        super().__init__(name="ratatoskr-capture", daemon=True)
        self.error: Exception | None = None
        self._runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
        self._task = self._runner.get_loop().create_task(work)
        self.start()

    def call(self, callback: Callable[..., object], *arguments: object) -> None:
        """Run `callback` on the loop, unless the work is over."""
        with suppress(RuntimeError):
            self._task.get_loop().call_soon_threadsafe(callback, *arguments)

    def stop(self) -> None:
        self.call(self._task.cancel)
        self.join(_STOP_SECONDS)  # a hung name lookup cannot be cancelled

    def run(self) -> None:
        try:
            with self._runner, suppress(asyncio.CancelledError):
                self._task.get_loop().run_until_complete(self._task)
        except Exception as error:
            self.error = error


class TaskSupervisor:
    """Runs tasks that fail alone. A task's death becomes a note, so it shows on screen and in the file."""

    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self._tasks: set[asyncio.Task[None]] = set()

    def start(self, name: str, work: Coroutine[Any, Any, None], channel: str = "") -> asyncio.Task[None]:
        def finished(task: asyncio.Task[None]) -> None:
            self._tasks.discard(task)
            if not task.cancelled() and (error := task.exception()):
                self.report(name, error, channel)

        task = asyncio.create_task(work, name=name)
        self._tasks.add(task)
        task.add_done_callback(finished)
        return task

    def report(self, name: str, error: BaseException, channel: str = "") -> str:
        why = str(error) if isinstance(error, RatatoskrError) else f"a bug in Ratatoskr: {crash_site(error)}"
        self._writer.append(Note(self._writer.now(), "task-failed", f"{name} stopped: {why}", "error", channel=channel))
        return why

    async def stop(self) -> None:
        while self._tasks:  # anyio can swallow a cancel that lands while it connects
            for task in self._tasks:
                task.cancel()
            await asyncio.wait(self._tasks, timeout=0.2)
