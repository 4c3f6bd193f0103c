"""Which turns, streams and records an export covers."""

from collections.abc import Callable, Iterator
from datetime import UTC, datetime, timedelta
from typing import TypeAlias

from msgspec.structs import replace

from ratatoskr.core.records import Gap, Header, Log, Note, Record, Request, Trailer
from ratatoskr.recording import frames
from ratatoskr.recording.packing import DIED, with_ending
from ratatoskr.recording.reader import RecordingReader
from ratatoskr.timeline.describe import describe_gap
from ratatoskr.timeline.indexer import index
from ratatoskr.timeline.stream import Stream
from ratatoskr.timeline.timeline import Timeline
from ratatoskr.timeline.turn import Turn

Warn: TypeAlias = Callable[[str], None]

_MOST_WARNINGS = 5
_STANDING_NOTES = ("upstream", "session", "choice", "server", "profile")  # each holds until the next of its kind


def chosen_turns(timeline: Timeline, number: int | None) -> list[Turn]:
    return timeline.turns if number is None else [timeline.turn_numbered(number)]


def is_whole(timeline: Timeline, turns: list[Turn]) -> bool:
    """Whether no turn was singled out, even the only one."""
    return turns is timeline.turns


def chosen_streams(timeline: Timeline, turns: list[Turn]) -> list[Stream]:
    """Side channels go only with the whole recording."""
    if is_whole(timeline, turns):
        return list(timeline.streams.values())
    return [stream for turn in turns for stream in turn.streams]


def wall_clock(header: Header, t: int | None) -> datetime | None:
    """When something happened, if the recording says."""
    if t is None or header.started is None:
        return None
    try:
        return (datetime.fromisoformat(header.started) + timedelta(microseconds=t)).astimezone(UTC)
    except (ValueError, OverflowError):
        return None


def readable_records(reader: RecordingReader, warn: Warn) -> Iterator[Record]:
    """All that can be read, with a gap for each part that cannot."""
    if reader.version > frames.VERSION:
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


def one_turn(reader: RecordingReader, readable: Iterator[Record], number: int) -> tuple[Header, Iterator[Record]]:
    """A turn with its resumes, its cancel, and the notes and log lines that bear on it, counted from 0."""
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
    if isinstance(record, Log | Trailer):
        return isinstance(record, Log)
    return record.stream in streams or (record.stream is None and not getattr(record, "channel", ""))


def _moved(record: Record, numbers: dict[int, int], start: int) -> Record:
    changes = {"t": None if record.t is None else max(record.t - start, 0)}
    for field in ("stream", "continues", "socket"):
        if (old := getattr(record, field, None)) is not None:
            changes[field] = numbers.get(old, len(numbers) if field == "socket" else None)
    return replace(record, **changes)
