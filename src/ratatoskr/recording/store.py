"""Where recordings live, and how their files are made."""

import os
import re
import stat
import time
from collections.abc import Collection
from contextlib import suppress
from datetime import datetime
from io import FileIO
from itertools import chain, count
from pathlib import Path

from ratatoskr.core.errors import RatatoskrError, cannot
from ratatoskr.core.records import TURN, Gap, Record, Request
from ratatoskr.recording.locks import alone_in, has_writer, hold_for_writing
from ratatoskr.recording.reader import RecordingReader

SUFFIX = ".sse.zst"
HOW_TO_RECORD = "make one with `ratatoskr run -- COMMAND`, or try `ratatoskr demo`"
_OUTPUT_LIST = "last"  # a file in the directory: the paths given to `-o`, the latest last, with a NUL between them
_CLOCK_SLACK_SECONDS = 5


def directory() -> Path:
    if chosen := os.environ.get("RATATOSKR_DIR"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state") / "ratatoskr"


def known() -> list[Path]:
    """The recordings in the directory, and those that `-o` put elsewhere, from oldest to newest."""
    return [path for path, _ in known_with_status()]


def known_with_status() -> list[tuple[Path, os.stat_result]]:
    elsewhere, now = _listed_outputs(), time.time()
    found: dict[tuple[int, int], tuple[Path, os.stat_result]] = {}
    for path in [*elsewhere, *directory().absolute().glob(f"*{SUFFIX}")]:
        with suppress(OSError, ValueError):
            if stat.S_ISREG((status := path.stat()).st_mode):
                found[status.st_dev, status.st_ino] = path, status

    def recency(entry: tuple[Path, os.stat_result]) -> tuple[bool, int, str]:
        """A time in the future is from before the clock was set back, so that file is not the newest."""
        path, status = entry
        is_stale = status.st_mtime > now + _CLOCK_SLACK_SECONDS and path not in elsewhere[-1:]
        return not is_stale, status.st_mtime_ns, str(path)

    return sorted(found.values(), key=recency)


def last(*, to_follow: bool = False) -> Path:
    """Return the recording that was written to most recently, wherever `-o` put it.

    One with no turn is skipped, unless there is no other, or it is still being recorded and is wanted `to_follow`.
    """
    if not (paths := known()):
        raise RatatoskrError(f"there is no last recording in {directory()}: {HOW_TO_RECORD}")
    return next((path for path in reversed(paths) if not _is_empty(path, to_follow)), paths[-1])


def original_of(file: str, derived: Collection[str] = ("rerun", "resend", "shrink")) -> str:
    """Resolve `last` for a command that runs a recording again. It skips the recordings of the `derived` commands."""
    if file != "last":
        return file
    for path in reversed(known()):
        with suppress(RatatoskrError), RecordingReader.open(path) as reader:
            is_derived = any(name in derived for name in reader.header.command[1:2])
            if not is_derived and not _is_empty(path, to_follow=False):
                return str(path)
    return file


def _is_empty(path: Path, to_follow: bool) -> bool:
    """A file that is unreadable or damaged is not called empty, so that its trouble is seen."""
    with suppress(RatatoskrError, OSError), RecordingReader.open(path) as reader:
        if to_follow and reader.has_writer:
            return False
        return not any(map(_is_turn_or_gap, reader.records()))
    return False


def _is_turn_or_gap(record: Record) -> bool:
    return isinstance(record, Gap) or (isinstance(record, Request) and record.role == TURN)


def remember_as_last(path: Path) -> None:
    """Add a recording to the known ones, and forget those that have gone."""
    path, folder = path.absolute(), directory()
    with suppress(OSError):  # a read-only home must not stop a recording made elsewhere
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with alone_in(folder):
            kept = [old for old in _listed_outputs() if old != path and old.parent != folder and os.path.exists(old)]
            (draft := folder / f".{_OUTPUT_LIST}").write_bytes(b"\0".join(map(os.fsencode, [*kept, path])))
            draft.replace(folder / _OUTPUT_LIST)


def _listed_outputs() -> list[Path]:
    with suppress(OSError):
        return [Path(os.fsdecode(name)) for name in (directory() / _OUTPUT_LIST).read_bytes().split(b"\0")]
    return []


def free_name(path: Path) -> Path:
    """`path` if nothing is there, or else the first of NAME-2, NAME-3 and so on that is free."""
    suffix = SUFFIX if path.name.endswith(SUFFIX) else path.suffix
    numbered = (path.with_name(f"{path.name.removesuffix(suffix)}-{number}{suffix}") for number in count(2))
    return next(name for name in chain([path], numbered) if not os.path.lexists(name))


def check_free(path: Path, *, force: bool) -> bool:
    """Refuse a path that may not be written. Returns whether there is an old file to replace."""
    with cannot(f"write {path}"), suppress(FileNotFoundError):
        if not stat.S_ISREG(path.stat().st_mode):
            raise RatatoskrError(f"{path} is not a regular file")
        with FileIO(path) as old:
            if has_writer(old.fileno()):
                raise RatatoskrError(f"{path} is being recorded by another process")
        if not force:
            raise RatatoskrError(f"{path} exists; pass --force to replace it")
        return True
    return False


def create(path: Path, *, force: bool = False) -> FileIO:
    """A new, private, locked file. `force` replaces an old one, but never one that is being recorded."""
    path = path.resolve()
    with cannot(f"write {path}"), suppress(FileExistsError), alone_in(path.parent):
        if check_free(path, force=force):
            path.unlink()
        return _create_new(path)
    raise RatatoskrError(f"{path} was just created by another process")


def create_named(label: str) -> tuple[Path, FileIO]:
    """A new file in the directory, named for the time and `label`."""
    stem = f"{datetime.now():%Y%m%d-%H%M%S}-{re.sub(r'[^A-Za-z0-9.]+', '-', label)[:40]}".strip("-")
    with cannot(f"write to {directory()}"):
        directory().mkdir(mode=0o700, parents=True, exist_ok=True)
        for attempt in count(1):
            path = directory() / (f"{stem}{SUFFIX}" if attempt == 1 else f"{stem}-{attempt}{SUFFIX}")
            with suppress(FileExistsError):
                return path, _create_new(path)
    raise AssertionError("count() has no end")


def _create_new(path: Path) -> FileIO:
    file = FileIO(path, "x", opener=lambda name, flags: os.open(name, flags, 0o600))
    hold_for_writing(file.fileno())
    return file


def config_file(name: str) -> Path:
    return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config") / "ratatoskr" / name


def was_made_here(reader: RecordingReader) -> bool:
    """Whether this user recorded the file on this machine. A download or a checkout is not private, as ours are."""
    status = reader.stat()
    is_private = os.name != "posix" or (status.st_uid == os.getuid() and not status.st_mode & 0o077)
    is_known = any(os.path.samestat(status, other) for _, other in known_with_status())
    return is_private and is_known and reader.header.origin != "import"
