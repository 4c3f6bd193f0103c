"""Writes a new recording from all that can be read of a file, or from one turn of it."""

from collections.abc import Iterator
from pathlib import Path

from msgspec.structs import replace

from ratatoskr.core.errors import RatatoskrError
from ratatoskr.core.records import Exit, Gap, Header, Log, Note, Output, Raised, Record, Request, Start, Trailer
from ratatoskr.recording import frames
from ratatoskr.recording.packing import DIED, save, with_ending
from ratatoskr.recording.reader import RecordingReader
from ratatoskr.share.export.selection import ExportJob, Warn, chosen_turns, describe_written, wall_clock
from ratatoskr.timeline.describe import describe_gap
from ratatoskr.timeline.indexer import index

_MOST_WARNINGS = 5
_STANDING_NOTES = ("upstream", "session", "choice", "server", "profile")  # each holds until the next of its kind


def export(job: ExportJob) -> None:
    if job.output is None:
        raise RatatoskrError("a recording needs a file: pass -o OUT.sse.zst")
    with job.open_reader(job.files[0]) as reader:
        save_copy(reader, job.turn, job.output, job.warn, force=job.force)
    job.say(describe_written(job.output))


def save_copy(reader: RecordingReader, turn: int | None, path: Path, warn: Warn, *, force: bool) -> None:
    header, records = reader.header, readable_records(reader, warn)
    if turn is not None:
        header, records = _one_turn(reader, records, turn)
    save(path, header, records, force=force)


def readable_records(reader: RecordingReader, warn: Warn) -> Iterator[Record]:
    """Yield all that can be read, with a gap for each part that cannot."""
    if frames.is_newer(reader.version):
        warn(f"{reader.name} was written by a newer Ratatoskr; what this one does not know is left out")
    gaps = 0
    for record in with_ending(reader):
        if isinstance(record, Gap) and (gaps := gaps + 1) <= _MOST_WARNINGS:
            warn(f"{reader.name}: {describe_gap(record)}")
        yield record
    if gaps > _MOST_WARNINGS:
        warn(f"{reader.name}: and {gaps - _MOST_WARNINGS} more; `replay` shows each in its place")
    if reader.state == "died":
        warn(f"{reader.name}: {DIED}")
    elif reader.state == "open":
        warn(f"{reader.name} is still being recorded; the copy holds what was there")


def _one_turn(reader: RecordingReader, readable: Iterator[Record], number: int) -> tuple[Header, Iterator[Record]]:
    """Cut out a turn with its resumes, its cancel, and the notes and log lines about it. It starts at time 0."""
    with reader.reopened() as again:
        timeline, header = index(again), again.header
    (turn,) = chosen_turns(timeline, number)
    streams = {stream.number for stream in turn.streams}
    wanted = {None, *streams, *(n for n, stream in timeline.streams.items() if stream.request.role == "cancel")}
    records = [record for record in readable if getattr(record, "stream", None) in wanted]
    own = [at for at, record in enumerate(records) if getattr(record, "stream", None) in streams]
    during = records[own[0] : own[-1] + 1]
    cancels = {record.stream for record in during if isinstance(record, Request) and record.role == "cancel"}
    numbers = {old: new for new, old in enumerate(sorted(streams | cancels))}
    start = records[own[0]].t or 0
    standing = {note.kind: note for note in records[: own[0]] if isinstance(note, Note)}
    kept: list[Record] = [note for kind, note in standing.items() if kind in _STANDING_NOTES]
    kept += [record for record in during if _belongs(record, numbers)]
    kept += [record for record in records[own[-1] + 1 :] if getattr(record, "stream", None) in cancels]
    if began := wall_clock(header, start):
        header = replace(header, started=began.isoformat())
    return header, (_moved(record, numbers, start) for record in kept)


def _belongs(record: Record, streams: dict[int, int]) -> bool:
    if isinstance(record, Log | Output | Raised):
        return True
    if isinstance(record, Start | Exit | Trailer):
        return False
    return record.stream in streams or (record.stream is None and not getattr(record, "channel", ""))


def _moved(record: Record, numbers: dict[int, int], start: int) -> Record:
    changes = {"t": None if record.t is None else max(record.t - start, 0)}
    for field in ("stream", "continues", "socket"):
        if (old := getattr(record, field, None)) is not None:
            changes[field] = numbers.get(old, len(numbers) if field == "socket" else None)
    return replace(record, **changes)
