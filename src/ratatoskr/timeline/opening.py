"""Open any file as a timeline. Commands, the Python API, the search index and the MCP server all come through here.

A reply sometimes repeats a key from its request, and replies are stored byte for byte. Hiding such an echo takes two
passes. The first indexes the file and learns the keys from the recorder's notes. The second, which is made only if
there are any, indexes the file again through a reader that writes over them.
"""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TypeAlias

from ratatoskr.core.records import Gap, Note
from ratatoskr.recording.importers.sources import open_source
from ratatoskr.recording.packing import DIED
from ratatoskr.recording.reader import RecordingReader
from ratatoskr.timeline.describe import describe_gap
from ratatoskr.timeline.echoes import reader_without_echoes
from ratatoskr.timeline.indexer import Indexer, index
from ratatoskr.timeline.reading import reading_for
from ratatoskr.timeline.timeline import Timeline

Progress: TypeAlias = Callable[[str, float], None]  # takes a label, and the fraction that is done
Warn: TypeAlias = Callable[[str], None]

_PROGRESS_SECONDS = 0.1
_FOLLOW_POLL_SECONDS = 0.1
_MOST_WARNINGS = 5
_UNREAD_CODES = ("unterminated-event", "event-too-large", "json-too-deep")


@contextmanager
def open_timeline(
    source: str | os.PathLike[str] | RecordingReader | Indexer,
    *,
    hide_echoes: bool,
    dialect: str | None = None,
    profile: str | None = None,
    follow: bool = False,
    read_requests: bool = True,
    progress: Progress | None = None,
    warn: Warn | None = None,
) -> Iterator[Timeline]:
    """Index the whole of a recording, or of another tool's file.

    `source` is usually a path, or one of the strings `last` and `-`. It may also be an open reader, or an indexer
    that has been following a file; the caller then closes the file.

    With `hide_echoes`, a key that a reply repeats is masked. With `follow`, this waits until the recording has ended.
    Without `read_requests`, indexing is faster but finds no threads. `warn` is told of whatever the file has lost.
    """

    def new_indexer(reader: RecordingReader) -> Indexer:
        reading = reading_for(reader.header, dialect, profile)
        reading.reads_requests = read_requests
        return Indexer(reader, reading)

    with ExitStack() as opened:
        if isinstance(source, Indexer):
            indexer = source
        elif isinstance(source, RecordingReader):
            indexer = new_indexer(source)
        else:
            indexer = new_indexer(opened.enter_context(open_reader(source, progress)))
        index_to_end(indexer, progress)
        while follow and not indexer.finished:
            time.sleep(_FOLLOW_POLL_SECONDS)
            indexer.advance()
        if warn:
            warn_of_losses(indexer.timeline, warn)
        if hide_echoes and (hiding := _hiding_reader(indexer.timeline, warn)):
            indexer = new_indexer(opened.enter_context(hiding))
            index_to_end(indexer, progress)
        yield indexer.timeline


def open_reader(source: str | os.PathLike[str], progress: Progress | None = None) -> RecordingReader:
    """Open the same sources as `open_timeline`, for a caller that wants the records exactly as they are stored."""
    if progress is None:
        return open_source(source)
    return open_source(source, lambda fraction: progress(f"reading {source}", fraction))


@contextmanager
def hiding_echoes(reader: RecordingReader, warn: Warn) -> Iterator[RecordingReader]:
    """Give a reader that has read nothing yet and hides echoed keys, for a caller that prints as it indexes."""
    with ExitStack() as opened:
        records = opened.enter_context(reader.reopened()).records()
        if any(isinstance(record, Note) and record.kind == "key-echoed" for record in records):
            timeline = index(opened.enter_context(reader.reopened()))
            if hiding := _hiding_reader(timeline, warn):
                reader = opened.enter_context(hiding)
        yield reader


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
    """Say what the file lacks, what could not be read, and what an importer had to assume."""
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
    for warning in warnings:
        warn(f"{timeline.reader.name}: {warning}")


def _hiding_reader(timeline: Timeline, warn: Warn | None) -> RecordingReader | None:
    hiding = reader_without_echoes(timeline)
    if hiding and warn:
        warn(f"{hiding.name}: a reply repeats a credential; it is masked here, but not in the file: see `redact`")
    return hiding
