"""Where recordings live, and how their files are made."""

import os
import re
import stat
import time
from contextlib import suppress
from datetime import datetime
from io import FileIO
from itertools import chain, count, islice
from pathlib import Path

from ratatoskr.core.errors import RatatoskrError, cannot
from ratatoskr.core.records import Exit, Header, Note, Start
from ratatoskr.recording.locks import alone_in, has_writer, hold_for_writing
from ratatoskr.recording.reader import RecordingReader

SUFFIX = ".sse.zst"
HOW_TO_RECORD = "make one with `ratatoskr run -- COMMAND`, or try `ratatoskr demo`"
_LIST = "last"  # a file in the directory: the recordings in the order they were started, with NULs between
# These commands try variations of a run, or probe a server. What they record is not the user's own run.
_NEVER_LAST = ("resend", "shrink", "conform", "bisect", "shake", "make-test")
_FLAGS_THAT_GO_LIVE = ("--live", "--update")
_CLOCK_SLACK_SECONDS = 5
_MOST_EARLIER_RUNS = 200  # that are looked at for one that succeeded
_FIRST_RECORDS, _LAST_BLOCKS = 16, 2  # which hold a program's start and its exit


def directory() -> Path:
    if chosen := os.environ.get("RATATOSKR_DIR"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state") / "ratatoskr"


def known() -> list[Path]:
    """The recordings in the directory, and those that `-o` put elsewhere, from oldest to newest."""
    return [path for path, _ in known_with_status()]


def known_with_status() -> list[tuple[Path, os.stat_result]]:
    elsewhere, now = _listed(), time.time()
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


def last() -> Path:
    """Return the newest run of the user's own application or chat, wherever `-o` put it.

    The order is that in which the runs were started. Neither a file's times nor the clock can change it.
    """
    listed = _listed()
    # A file that is not listed is from an earlier version, or was copied here. Its name starts with its time.
    unlisted = sorted(set(directory().absolute().glob(f"*{SUFFIX}")).difference(listed))
    for path in reversed([*unlisted, *listed]):
        if os.path.isfile(path) and _is_own_run(path):
            return path
    raise RatatoskrError(f"there is no last recording in {directory()}: {HOW_TO_RECORD}")


def _is_own_run(path: Path) -> bool:
    """A file that cannot be read counts, so that its trouble is seen."""
    with suppress(RatatoskrError, OSError), RecordingReader.open(path) as reader:
        command = reader.header.command
        name = command[1] if len(command) > 1 else ""
        if name != "rerun":
            return name not in _NEVER_LAST
        could_go_live = any(word.startswith(_FLAGS_THAT_GO_LIVE) for word in command)  # if not, it need not be read
        return could_go_live and any(isinstance(record, Note) and record.kind == "live" for record in reader.records())
    return True


def earlier_success(path: Path, header: Header, folder: str) -> Path | None:
    """Return the newest other `run` in which the same command, started in the same folder, exited with status 0."""
    program = program_in(header)
    if not program:
        return None
    for other in islice(reversed(known()), _MOST_EARLIER_RUNS):
        with suppress(RatatoskrError, OSError), RecordingReader.open(other) as reader:
            is_same_command = reader.header.command[1:2] == ["run"] and program_in(reader.header) == program
            if is_same_command and not other.samefile(path) and _has_succeeded_in(reader, folder):
                return other
    return None


def _has_succeeded_in(reader: RecordingReader, folder: str) -> bool:
    if not any(isinstance(record, Exit) and record.status == 0 for record in reader.last_records(_LAST_BLOCKS)):
        return False
    first = islice(reader.records(), _FIRST_RECORDS)
    return any(isinstance(record, Start) and record.folder == folder for record in first)


def program_in(header: Header) -> list[str]:
    """Return the command line of the program that was recorded. Without `--`, it may start with our own options."""
    words = header.command
    if "--" in words:
        return words[words.index("--") + 1 :]
    return words[2:] if words[1:2] == ["run"] else []


def remember_as_last(path: Path) -> None:
    """Add a recording to the known ones as the newest, and forget those that have gone."""
    path, folder = path.absolute(), directory()
    with suppress(OSError):  # a read-only home must not stop a recording made elsewhere
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with alone_in(folder):
            kept = [old for old in _listed() if old != path and os.path.exists(old)]
            (draft := folder / f".{_LIST}").write_bytes(b"\0".join(map(os.fsencode, [*kept, path])))
            draft.replace(folder / _LIST)


def _listed() -> list[Path]:
    with suppress(OSError):
        return [Path(os.fsdecode(name)) for name in (directory() / _LIST).read_bytes().split(b"\0")]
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
            raise RatatoskrError(f"{path} is not a regular file, so it cannot be replaced; choose another name")
        with FileIO(path) as old:
            if has_writer(old.fileno()):
                raise RatatoskrError(
                    f"{path} is being recorded by another process; choose another name, or wait for it to end"
                )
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
    raise RatatoskrError(f"{path} was just created by another process; choose another name")


def create_named(label: str) -> tuple[Path, FileIO]:
    """A new file in the directory, named for the time and `label`."""
    stem = f"{datetime.now():%Y%m%d-%H%M%S}-{re.sub(r'[^A-Za-z0-9.]+', '-', label)[:40]}".strip("-")
    with cannot(f"write to {directory()}"):
        directory().mkdir(mode=0o700, parents=True, exist_ok=True)
        for attempt in count(1):
            path = directory() / (f"{stem}{SUFFIX}" if attempt == 1 else f"{stem}-{attempt}{SUFFIX}")
            with suppress(FileExistsError):
                file = _create_new(path)
                remember_as_last(path)
                return path, file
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
