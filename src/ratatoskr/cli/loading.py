"""Open a command's FILE, with progress and warnings on stderr."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from ratatoskr.cli.console import ProgressLine, warn
from ratatoskr.core.records import Gap, Note
from ratatoskr.recording.importers.sources import open_source
from ratatoskr.recording.packing import DIED
from ratatoskr.recording.reader import RecordingReader
from ratatoskr.timeline.describe import describe_gap
from ratatoskr.timeline.echoes import reader_without_echoes
from ratatoskr.timeline.indexer import Indexer, index
from ratatoskr.timeline.reading import reading_for
from ratatoskr.timeline.timeline import Timeline

_MOST_WARNINGS = 5
_UNREAD = ("unterminated-event", "event-too-large", "json-too-deep")


def open_reader(file: str) -> RecordingReader:
    with ProgressLine() as progress:
        return open_source(file, lambda fraction: progress.bar(f"reading {file}", fraction))


def open_indexer(reader: RecordingReader, dialect: str | None, profile: str | None) -> Indexer:
    return Indexer(reader, reading_for(reader.header, dialect, profile))


def index_all(indexer: Indexer) -> None:
    reader = indexer.timeline.reader
    with ProgressLine() as progress:
        while not indexer.caught_up:
            indexer.advance(0.1)
            progress.bar(f"indexing {reader.name}", reader.progress)


def warn_of_losses(timeline: Timeline) -> None:
    """Say what the file lacks, what could not be read, and what an importer had to assume."""
    warnings = [
        describe_gap(note) if isinstance(note, Gap) else note.text
        for _, note in timeline.notes
        if isinstance(note, Gap) or (isinstance(note, Note) and note.kind == "import" and note.level != "info")
    ]
    unread = (observed for observed in timeline.observed if observed.finding.code in _UNREAD)
    warnings += [f"turn {observed.turn}: {observed.finding.evidence}" for observed in unread]
    if len(warnings) > _MOST_WARNINGS:
        warnings[_MOST_WARNINGS:] = [f"and {len(warnings) - _MOST_WARNINGS} more; `replay` shows each in its place"]
    if timeline.reader.state == "died":
        warnings.append(DIED)
    for warning in warnings:
        warn(f"{timeline.reader.name}: {warning}")


@contextmanager
def reader_to_print(file: str) -> Iterator[RecordingReader]:
    """For a command that prints as it reads: FILE, not yet read, with any key that a reply repeats hidden."""
    with open_reader(file) as reader, reader.reopened() as ahead:
        has_echo = any(isinstance(each, Note) and each.kind == "key-echoed" for each in ahead.records())
        with ahead.reopened() as whole, (has_echo and _hiding(index(whole))) or nullcontext(reader) as shown:
            yield shown


def _hiding(timeline: Timeline) -> RecordingReader | None:
    if hiding := reader_without_echoes(timeline):
        warn(f"{hiding.name}: a reply repeats a credential; it is masked here, but not in the file: see `redact`")
    return hiding


@contextmanager
def loaded(file: str, dialect: str | None = None, profile: str | None = None) -> Iterator[Timeline]:
    """The whole of FILE, indexed. A key that a reply repeats is hidden, as what commands print gets shared."""
    with open_reader(file) as reader:
        indexer = open_indexer(reader, dialect, profile)
        index_all(indexer)
        warn_of_losses(indexer.timeline)
        if (hiding := _hiding(indexer.timeline)) is None:
            yield indexer.timeline
            return
        with hiding:
            index_all(indexer := open_indexer(hiding, dialect, profile))
            yield indexer.timeline
