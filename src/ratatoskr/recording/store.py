"""Where recordings live, and how their files are made."""

import os
import re
import stat
import time
from contextlib import suppress
from datetime import datetime
from io import FileIO
from itertools import count
from pathlib import Path

from ratatoskr.errors import RatatoskrError, cannot
from ratatoskr.recording.locks import alone_in, has_writer, hold_for_writing

SUFFIX = ".sse.zst"
_LAST = "last"  # a file in the directory, which holds the latest path given to `-o`
_CLOCK_SLACK_SECONDS = 5


def directory() -> Path:
    if chosen := os.environ.get("RATATOSKR_DIR"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state") / "ratatoskr"


def known() -> list[Path]:
    """The recordings in the directory, and the latest that `-o` put elsewhere, from oldest to newest."""
    latest: list[Path] = []
    with suppress(OSError):
        latest.append(Path(os.fsdecode((directory() / _LAST).read_bytes())))
    found: dict[tuple[int, int], tuple[bool, int, Path]] = {}
    for path in [*latest, *directory().glob(f"*{SUFFIX}")]:
        with suppress(OSError, ValueError):
            if stat.S_ISREG((status := path.stat()).st_mode):
                # A time in the future is from before the clock was set back, so that file is not the newest.
                is_stale = status.st_mtime > time.time() + _CLOCK_SLACK_SECONDS and path not in latest
                found[status.st_dev, status.st_ino] = (not is_stale, status.st_mtime_ns, path)
    return [path for *_, path in sorted(found.values())]


def last() -> Path:
    """The recording written to most recently, wherever `-o` put it."""
    if not (paths := known()):
        raise RatatoskrError(f"there is no last recording in {directory()}: make one with `ratatoskr record`")
    return paths[-1]


def remember_as_last(path: Path) -> None:
    with suppress(OSError):  # a read-only home must not stop a recording made elsewhere
        directory().mkdir(mode=0o700, parents=True, exist_ok=True)
        (directory() / _LAST).write_bytes(os.fsencode(path.absolute()))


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
