"""Write an export. A format's module is imported only when that format is asked for."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from pkgutil import resolve_name

from ratatoskr.recording import store
from ratatoskr.recording.packing import save, sibling
from ratatoskr.recording.reader import RecordingReader
from ratatoskr.share.export.selection import Warn, one_turn, readable_records
from ratatoskr.timeline.timeline import Timeline
from ratatoskr.timeline.turn import Turn

_MODULES = {"vcr": "cassette"}


def formatter(name: str) -> Callable[[Timeline, list[Turn], Warn], Iterator[str]]:
    """The function that gives a text format piece by piece. It is named after its module."""
    module = _MODULES.get(name, name)
    return resolve_name(f"ratatoskr.share.export.{module}:{module}")  # type: ignore[no-any-return]


def save_bytes(pieces: Iterable[bytes], path: Path, *, force: bool) -> None:
    """`path` is touched only once all is written."""
    with sibling(path.resolve()) as (temporary, file):
        with open(file.fileno(), "wb", closefd=False) as buffered:
            buffered.writelines(pieces)
        store.check_free(path, force=force)
        temporary.replace(path.resolve())


def save_copy(reader: RecordingReader, turn: int | None, path: Path, warn: Warn, *, force: bool) -> None:
    """Write all that can be read of a recording, or one turn of it, as a new recording."""
    header, records = reader.header, readable_records(reader, warn)
    if turn is not None:
        header, records = one_turn(reader, records, turn)
    save(path, header, records, force=force)
