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

from ratatoskr.core.credentials.found import JSON_ESCAPE, PERCENT_ESCAPE, decoded
from ratatoskr.core.credentials.known import LONGEST_SPELLING, KnownValues
from ratatoskr.core.jsontext import as_count, as_object
from ratatoskr.core.records import Gap, Note
from ratatoskr.core.wire.eventstream import frames_as_text, text_into_frames
from ratatoskr.recording.echoes import HidingReader, Patch
from ratatoskr.recording.importers.sources import open_source
from ratatoskr.recording.packing import DIED
from ratatoskr.recording.reader import RecordingReader
from ratatoskr.recording.upgrade import ECHO_SEARCH_BYTES, guess_echoed_keys
from ratatoskr.timeline.describe import describe_gap
from ratatoskr.timeline.indexer import Indexer, index
from ratatoskr.timeline.reading import reading_for
from ratatoskr.timeline.stream import Stream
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


def echoed_keys(timeline: Timeline) -> set[str]:
    return {key for _, note in timeline.notes for key in keys_noted(timeline, note)}


def _hiding_reader(timeline: Timeline, warn: Warn | None) -> RecordingReader | None:
    """Return a reader of the same recording that hides each echoed key, or None if no key is echoed."""
    if not (keys := echoed_keys(timeline)):
        return None
    if warn:
        name = timeline.reader.name
        warn(f"{name}: a reply repeats a credential; it is masked here, but not in the file: see `redact`")
    known = KnownValues(len(keys))
    for key in keys:
        known.add(key)
    return HidingReader(
        timeline.reader, {number: _patches(stream, known) for number, stream in timeline.streams.items()}
    )


def _patches(stream: Stream, known: KnownValues) -> list[Patch]:
    """Return what to write over the known values in a stream's body."""
    if stream.framing == "event-stream":  # its content may be in base64, and is under a checksum
        text = bytearray(frames_as_text(frames := stream.body()))
        for start, end, _ in (echoes := list(known.find(bytes(text)))):
            text[start:end] = _cover(end - start)
        return [(0, text_into_frames(frames, text))] if echoes else []
    found, tail = set(), b""
    for chunk in stream.chunks():
        seen, base = tail + chunk.data, chunk.offset - len(tail)
        found |= {(base + start, _cover(end - start)) for start, end, _ in known.find(seen)}
        tail = seen[-known.longest :]
    return sorted(found)


def _cover(size: int) -> bytes:
    return b"[masked]".ljust(size, b"*")[:size]


def keys_noted(timeline: Timeline, note: Note | Gap) -> Iterator[str]:
    """Yield the key that a `key-echoed` note points at, as it is spelled there and with its escapes undone."""
    if not isinstance(note, Note) or note.kind != "key-echoed" or note.stream not in timeline.streams:
        return
    stream, place = timeline.streams[note.stream], as_object(note.data)
    start, size = as_count(place.get("offset")), as_count(place.get("size"))
    if start is not None and size is not None and start >= 0 and 0 < size <= 8 * LONGEST_SPELLING:
        is_framed = stream.framing == "event-stream"
        data = frames_as_text(stream.body())[start : start + size] if is_framed else stream.body(start, start + size)
        spelled = data.decode("utf-8", "replace")
        yield from filter(None, {spelled, decoded(spelled, JSON_ESCAPE), decoded(spelled, PERCENT_ESCAPE)})
    elif stream.failed:
        yield from guess_echoed_keys(stream.body(0, ECHO_SEARCH_BYTES))
