"""Open a command's FILE, with progress and warnings on stderr."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from ratatoskr.cli.console import ProgressLine, warn
from ratatoskr.recording.reader import RecordingReader
from ratatoskr.timeline import opening
from ratatoskr.timeline.timeline import Timeline


def open_reader(file: str) -> RecordingReader:
    with ProgressLine() as progress:
        return opening.open_reader(file, progress.bar)


@contextmanager
def loaded(
    file: str,
    dialect: str | None = None,
    profile: str | None = None,
    *,
    hide_echoes: bool = True,
    follow: bool = False,
    read_requests: bool = True,
) -> Iterator[Timeline]:
    """Call `open_timeline` for a command. Echoed keys are hidden by default, because people share what it prints."""
    with ExitStack() as opened:
        with ProgressLine() as progress:  # its line is erased before the command prints anything
            timeline = opened.enter_context(
                opening.open_timeline(
                    file,
                    hide_echoes=hide_echoes,
                    dialect=dialect,
                    profile=profile,
                    follow=follow,
                    read_requests=read_requests,
                    progress=progress.bar,
                    warn=warn,
                )
            )
        yield timeline
