"""Open any file as a timeline. Commands, the Python API, the search index and the MCP server all come through here.

This is also where secrets are hidden, so that no command can forget to. Only `open_exact_reader` gives the
bytes as they are stored, and it is for `cat`, `export --exact`, `redact` and replays to a client.
"""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TypeAlias

from ratatoskr.core.records import Gap
from ratatoskr.recording.hiding import HidingReader
from ratatoskr.recording.importers.sources import open_source
from ratatoskr.recording.packing import DIED
from ratatoskr.recording.reader import RecordingReader
from ratatoskr.timeline.chooser import chooser_for
from ratatoskr.timeline.describe import describe_gap
from ratatoskr.timeline.indexer import Indexer
from ratatoskr.timeline.timeline import Timeline

Progress: TypeAlias = Callable[[str, float], None]  # takes a label, and the fraction that is done
Warn: TypeAlias = Callable[[str], None]

HIDDEN = "a reply holds a credential; it is masked here, but not in the file itself: share only what `export` writes"

_PROGRESS_SECONDS = 0.1
_FOLLOW_POLL_SECONDS = 0.1
_MOST_WARNINGS = 5
_UNREAD_CODES = ("unterminated-event", "event-too-large", "json-too-deep")


@contextmanager
def open_timeline(
    source: str | os.PathLike[str] | RecordingReader | Indexer,
    *,
    dialect: str | None = None,
    profile: str | None = None,
    follow: bool = False,
    progress: Progress | None = None,
    warn: Warn | None = None,
) -> Iterator[Timeline]:
    """Index the whole of a recording, or of another tool's file, with its secrets hidden.

    `source` is usually a path, or one of the strings `last` and `-`. It may also be an open reader, or an indexer
    of a reader from one of the functions below; the caller then closes the file.

    With `follow`, this waits until the recording has ended. `warn` is told of whatever the file has lost.
    """
    with ExitStack() as opened:
        if isinstance(source, Indexer):
            indexer = source
        else:
            reader = HidingReader(source) if isinstance(source, RecordingReader) else open_reader(source, progress)
            indexer = Indexer(opened.enter_context(reader), chooser_for(reader.header, dialect, profile))
        index_to_end(indexer, progress)
        while follow and not indexer.finished:
            time.sleep(_FOLLOW_POLL_SECONDS)
            indexer.advance()
        if warn:
            warn_of_losses(indexer.timeline, warn)
        yield indexer.timeline


def open_reader(source: str | os.PathLike[str], progress: Progress | None = None) -> HidingReader:
    """Open the same sources as `open_timeline`, for a caller that wants records, or indexes them as it goes."""
    with open_exact_reader(source, progress) as stored:
        return HidingReader(stored)


def open_exact_reader(source: str | os.PathLike[str], progress: Progress | None = None) -> RecordingReader:
    if progress is None:
        return open_source(source)
    return open_source(source, lambda fraction: progress(f"reading {source}", fraction))


def index_to_end(indexer: Indexer, progress: Progress | None = None) -> None:
    """Index all that the file holds now."""
    if progress is None:
        indexer.advance()
        return
    reader = indexer.timeline.reader
    indexer.advance(_PROGRESS_SECONDS)
    while not indexer.caught_up:
        progress(f"indexing {reader.name}", reader.progress)
        indexer.advance(_PROGRESS_SECONDS)


def warn_of_losses(timeline: Timeline, warn: Warn) -> None:
    """Say what the file lacks, what could not be read or is hidden, and what an importer had to assume."""
    warnings = []
    for _, note in timeline.notes:
        if isinstance(note, Gap):
            warnings.append(describe_gap(note))
        elif note.kind == "import" and note.level != "info":
            warnings.append(note.text)
    for observed in timeline.observed:
        if observed.finding.code in _UNREAD_CODES:
            warnings.append(f"turn {observed.turn}: {observed.finding.evidence}")
    if len(warnings) > _MOST_WARNINGS:
        warnings[_MOST_WARNINGS:] = [f"and {len(warnings) - _MOST_WARNINGS} more; `replay` shows each in its place"]
    if timeline.reader.state == "died":
        warnings.append(DIED)
    if isinstance(timeline.reader, HidingReader) and timeline.reader.has_hidden:
        warnings.append(HIDDEN)
    for warning in warnings:
        warn(f"{timeline.reader.name}: {warning}")
