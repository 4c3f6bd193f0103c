"""What every command that sends requests does around them: make the file, run the work, and stop it on a signal."""

import signal
from collections.abc import Callable, Coroutine, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Protocol

from ratatoskr.client.backend import Backend
from ratatoskr.client.background import CaptureThread
from ratatoskr.core.errors import RatatoskrError
from ratatoskr.core.records import Header
from ratatoskr.dialects.profiles.loading import header_for
from ratatoskr.dialects.profiles.schema import Profile
from ratatoskr.recording import store
from ratatoskr.recording.writer import Writer
from ratatoskr.server.net.foreground import on_stop_signals
from ratatoskr.timeline.indexer import Indexer
from ratatoskr.timeline.opening import open_reader, open_timeline
from ratatoskr.timeline.timeline import Timeline

_TICK_SECONDS = 0.05


class Feedback(Protocol):
    """Where a job tells the user how it is going. `update` and `bar` replace one line, if it `is_visible`."""

    is_visible: bool

    def say(self, message: str) -> None: ...
    def warn(self, message: str) -> None: ...
    def update(self, text: str) -> None: ...
    def bar(self, label: str, fraction: float) -> None: ...
    def clear(self) -> None: ...


class Capture(ExitStack):
    """One new recording, at `path` or else in the recordings directory. Use it with `with`.

    No file is made until `open`, so bad input leaves none behind. From then on Ctrl-C, SIGTERM and SIGHUP are
    collected in `signals` instead of ending the process, so that the file is always closed and packed.
    """

    writer: Writer
    indexer: Indexer  # follows the file, as far as it is advanced

    def __init__(self, path: Path | None, force: bool, command: list[str], feedback: Feedback) -> None:
        super().__init__()
        self.path = path
        self.force = force
        self.feedback = feedback
        self.signals: list[int] = []
        self._command = command

    @property
    def signal_code(self) -> int:
        """The exit code for the first signal that came, or 0."""
        return 128 + self.signals[0] if self.signals else 0

    def open(self, label: str, profile: Profile | None, secrets: Sequence[str] = (), origin: str = "live") -> Writer:
        """Make the file. `label` names it if there is no `path`, and `profile` says how to read it."""
        self.enter_context(on_stop_signals(self.signals.append))
        header = header_for(profile, origin, self._command) if profile else Header(origin=origin, command=self._command)
        self.writer = self.enter_context(Writer(self.path, header, force=self.force, label=label, secrets=secrets))
        store.remember_as_last(self.writer.path)
        self.indexer = Indexer(self.enter_context(open_reader(self.writer.path)))
        return self.writer

    def open_for(self, server: Backend) -> Writer:
        return self.open(server.label, server.profile, server.secrets, server.origin)

    def run(
        self, work: Coroutine[Any, Any, object], show: Callable[[], None], cancel: Callable[[], None] | None = None
    ) -> Timeline:
        """Run `work` on the capture thread until it ends or a signal comes. Then close the file, and return it indexed.

        `show` is called now and then to update the progress line. With `cancel`, the first Ctrl-C only calls that.
        """
        thread = CaptureThread(work)
        tolerated = [[], [signal.SIGINT]] if cancel else [[]]
        try:
            while thread.is_alive():
                thread.join(_TICK_SECONDS)
                signals = [*self.signals]
                if signals and cancel:
                    thread.call(cancel)
                    cancel = None
                if signals not in tolerated:
                    break
                with suppress(OSError):  # a closed terminal must not cost the recording
                    for trouble in self.writer.take_troubles():
                        self.feedback.warn(trouble)
                    if self.feedback.is_visible:
                        show()
        finally:
            thread.stop()
            self.writer.close()
        if error := thread.error:
            raise RatatoskrError(self.writer.masker.text(str(error))) if isinstance(error, RatatoskrError) else error
        timeline = self.enter_context(open_timeline(self.indexer, progress=self._show_progress))
        self.feedback.clear()  # what the caller prints next may go to the same terminal
        return timeline

    def _show_progress(self, label: str, fraction: float) -> None:
        with suppress(OSError):  # the terminal may have closed
            self.feedback.bar(label, fraction)
