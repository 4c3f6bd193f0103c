"""Open a command's FILE, with progress and warnings on stderr."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from ratatoskr.cli.console import ProgressLine, warn
from ratatoskr.recording.reader import RecordingReader
from ratatoskr.timeline import opening
from ratatoskr.timeline.chooser import chooser_for
from ratatoskr.timeline.indexer import Indexer
from ratatoskr.timeline.timeline import Timeline


def open_reader(file: str) -> RecordingReader:
    with ProgressLine() as progress:
        return opening.open_reader(file, progress.bar)


def open_exact_reader(file: str) -> RecordingReader:
    with ProgressLine() as progress:
        return opening.open_exact_reader(file, progress.bar)


@contextmanager
def loaded(
    file: str,
    dialect: str | None = None,
    profile: str | None = None,
    *,
    exact: bool = False,
    follow: bool = False,
    read_requests: bool = True,
) -> Iterator[Timeline]:
    """Call `open_timeline` for a command. `exact` hides nothing, and is for replays and `export --exact` alone."""
    with ExitStack() as opened:
        with ProgressLine() as progress:  # its line is erased before the command prints anything
            reader = opened.enter_context(
                (opening.open_exact_reader if exact else opening.open_reader)(file, progress.bar)
            )
            chooser = chooser_for(reader.header, dialect, profile)
            chooser.reads_requests = read_requests  # without them, indexing is faster but finds no threads
            timeline = opened.enter_context(
                opening.open_timeline(Indexer(reader, chooser), follow=follow, progress=progress.bar, warn=warn)
            )
        yield timeline
