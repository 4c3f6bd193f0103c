"""Open whatever a command's FILE names."""

import os
import stat
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from importlib import import_module
from io import FileIO
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, TypeAlias

from ratatoskr.core.errors import RatatoskrError, cannot
from ratatoskr.core.limits import MIB
from ratatoskr.recording import frames, store
from ratatoskr.recording.reader import NotARecording, RecordingReader

if TYPE_CHECKING:
    from ratatoskr.recording.importers.conversion import Blocks, Conversion

Progress: TypeAlias = Callable[[float], None]

_MOST_WRAPPINGS = 3
_NAMED_IN_A_FOLDER = 3


def open_source(source: str | os.PathLike[str], progress: Progress = lambda fraction: None) -> RecordingReader:
    """Open a recording, `last`, `-`, or another tool's file, which is converted on the way."""
    if source == "-":
        if sys.stdin is None or sys.stdin.isatty():
            raise RatatoskrError("`-` reads stdin, but nothing is piped to it; pipe a file in, or give its name")
        return open_bytes(sys.stdin.buffer, "stdin", progress)
    path = path_of(source)
    with cannot(f"read {path}"):
        mode = path.stat().st_mode
        if stat.S_ISDIR(mode):
            raise RatatoskrError(_is_a_folder(path))
        if stat.S_ISREG(mode):
            with suppress(NotARecording):
                return RecordingReader.open(path)
        with path.open("rb") as file:
            return open_bytes(file, str(path), progress, path.parent if stat.S_ISREG(mode) else None)


def require_traffic(reader: RecordingReader, action: str) -> None:
    """Refuse an agent's log, for a job that needs the bytes that were sent. `action` is such as "resent"."""
    if reader.header.log:
        raise RatatoskrError(
            f"{reader.name} is {reader.header.log}. It has the conversation but not the HTTP requests and replies, so "
            f"it cannot be {action}; record the agent with `ratatoskr run -- COMMAND`"
        )


def open_bytes(
    file: BinaryIO, name: str, progress: Progress = lambda fraction: None, folder: Path | None = None
) -> RecordingReader:
    """Read `file` once, to its end, so that a pipe will do."""
    # Imported here so that opening a recording does not pay for the importers.
    from ratatoskr.recording.importers.bodies import compression_of, inflated
    from ratatoskr.recording.importers.conversion import Blocks, Conversion, Unreadable

    blocks, conversion = Blocks(_read(file, name, progress)), Conversion(folder)
    try:
        for _ in range(_MOST_WRAPPINGS):
            if not frames.may_be_recording(start := blocks.peek()) and (kind := compression_of(start)):
                blocks = Blocks(inflated(kind, blocks, conversion))
        if not blocks.peek(1):
            raise Unreadable(": ".join(["is empty", *(note.text for note in conversion.take_notes())]))
        if frames.may_be_recording(blocks.peek()):
            with cannot(f"copy {name} to the temporary folder"), tempfile.TemporaryFile() as copy:
                copy.writelines(blocks)
                copy.flush()
                return RecordingReader(FileIO(os.dup(copy.fileno())), name)
        return _imported(blocks, conversion, name)
    except Unreadable as error:
        raise RatatoskrError(f"{name} {error}") from None


def _imported(blocks: "Blocks", conversion: "Conversion", name: str) -> RecordingReader:
    """Offer the file to each importer whose row fits it, until one takes it."""
    from ratatoskr.recording.importers.foreign import ForeignFile, as_recording
    from ratatoskr.recording.importers.recognise import importers_for

    file = ForeignFile(blocks, conversion)
    for importer in importers_for(file.start):
        records = import_module(f"ratatoskr.recording.importers.{importer.module}").read(file)
        if records is not None:
            return as_recording(records, conversion, name)
    raise file.unsupported()


def _read(file: BinaryIO, name: str, progress: Progress) -> Iterator[bytes]:
    size = done = 0
    with suppress(OSError):
        size = os.fstat(file.fileno()).st_size
    with cannot(f"read {name}"):
        while block := file.read(MIB):
            done += len(block)
            if done <= size:
                progress(done / size)
            yield block


def path_of(source: str | os.PathLike[str]) -> Path:
    """Return the file that `source` names, if there is one: a path, `last`, or a name in the recordings directory."""
    if source == "last":
        return store.last()
    return Path(source) if os.path.exists(source) else _in_the_store(os.fspath(source))


def _in_the_store(name: str) -> Path:
    """Return the stored recording with this bare name, as `ls` shows it, or else `name` as a path."""
    if "://" in name:
        raise RatatoskrError("expected a file but found a URL; `ratatoskr record URL` makes a recording of one")
    stored = store.directory() / name
    return stored if name == Path(name).name and name.endswith(store.SUFFIX) and stored.is_file() else Path(name)


def _is_a_folder(path: Path) -> str:
    names = sorted(entry.name for entry in path.iterdir() if not entry.name.startswith("."))
    if not names:
        return f"{path} is an empty directory, not a file"
    more = f" and {len(names) - _NAMED_IN_A_FOLDER:,} more" if len(names) > _NAMED_IN_A_FOLDER else ""
    return f"{path} is a directory, not a file; it holds {', '.join(names[:_NAMED_IN_A_FOLDER])}{more}"
