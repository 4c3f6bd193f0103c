"""What every export format is given: which turns it covers, and where it writes them."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import TypeAlias

from msgspec import Struct

from ratatoskr.core import units
from ratatoskr.core.errors import RatatoskrError
from ratatoskr.core.records import Header
from ratatoskr.recording import store
from ratatoskr.recording.importers.sources import require_traffic
from ratatoskr.recording.packing import sibling
from ratatoskr.recording.reader import RecordingReader
from ratatoskr.timeline.stream import Stream
from ratatoskr.timeline.timeline import Timeline
from ratatoskr.timeline.turn import Turn

Warn: TypeAlias = Callable[[str], None]


class ExportJob(Struct, kw_only=True):
    """One use of `ratatoskr export`. A format's `export` function reads and writes through it."""

    files: list[str]  # just one, unless the format takes many
    turn: int | None
    output: Path | None  # None means stdout
    force: bool
    content: bool
    endpoint: str | None
    writes_traffic: bool = False

    # The command supplies these, so that progress and warnings reach its terminal.
    open_timeline: Callable[[str], AbstractContextManager[Timeline]]
    open_reader: Callable[[str], RecordingReader]
    say: Callable[[str], None]
    warn: Warn

    files_left_out: int = 0

    @contextmanager
    def opened(self) -> Iterator[tuple[Timeline, list[Turn]]]:
        """Open the only file, and give its timeline and the chosen turns."""
        with self.open_timeline(self.files[0]) as timeline:
            if self.writes_traffic:
                require_traffic(timeline.reader, "exported in this format")
            yield timeline, chosen_turns(timeline, self.turn)

    def for_each_file(self, take: Callable[[Timeline, list[Turn]], None]) -> None:
        """A file that cannot be read is left out with a warning, unless none can be read."""
        for file in self.files:
            try:
                with self.open_timeline(file) as timeline:
                    take(timeline, chosen_turns(timeline, self.turn))
            except RatatoskrError as error:
                self.files_left_out += 1
                if self.files_left_out == len(self.files):
                    raise
                self.warn(f"left out: {error}")

    def write(self, pieces: Iterable[str] | Iterable[bytes]) -> None:
        write_output(pieces, self.output, self.say, force=self.force)


def write_output(
    pieces: Iterable[str] | Iterable[bytes], output: Path | None, say: Callable[[str], None], *, force: bool
) -> None:
    """Write text or bytes to a file, or else to stdout. The file is touched only once all is written."""
    data = (piece.encode() if isinstance(piece, str) else piece for piece in pieces)
    if output is None:
        sys.stdout.buffer.writelines(data)
        return
    with sibling(output.resolve()) as (temporary, file):
        with open(file.fileno(), "wb", closefd=False) as buffered:
            buffered.writelines(data)
        store.check_free(output, force=force)
        temporary.replace(output.resolve())
    say(describe_written(output))


def describe_written(path: Path) -> str:
    return f"wrote {path} ({units.size(path.stat().st_size)})"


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
    """Return the date and time of a moment in a recording, if the recording has a date."""
    if t is None or header.started is None:
        return None
    try:
        return (datetime.fromisoformat(header.started) + timedelta(microseconds=t)).astimezone(UTC)
    except (ValueError, OverflowError):
        return None
