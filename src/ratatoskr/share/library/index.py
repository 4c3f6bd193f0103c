"""A private SQLite cache of what recordings hold. It can be deleted at any time, and is then built again."""

import json
import os
import sqlite3
import time
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import TypeAlias, TypeVar

import msgspec
from msgspec.structs import astuple

from ratatoskr.core.errors import RatatoskrError
from ratatoskr.core.version import __version__
from ratatoskr.recording import store
from ratatoskr.share.library.rows import ListedRecording, SearchedPart

T = TypeVar("T")
Progress: TypeAlias = Callable[[str, float], None]
Files: TypeAlias = Sequence[tuple[Path, os.stat_result]]

_NAME = "index-2.sqlite"  # another schema takes another name
_UNSAFE_NAMES = "index-1.sqlite*"  # the first index could hold a key that a stream spelled over several deltas
_PATIENCE_SECONDS = 30
_SECONDS_BETWEEN_WRITES = 0.25
_SCHEMA = """
PRAGMA synchronous = OFF;
PRAGMA secure_delete = ON;
PRAGMA foreign_keys = ON;
CREATE TABLE IF NOT EXISTS recordings (path BLOB PRIMARY KEY, stamp TEXT, is_searched INTEGER, listed TEXT);
CREATE TABLE IF NOT EXISTS parts (
    id INTEGER PRIMARY KEY, path BLOB REFERENCES recordings ON DELETE CASCADE,
    turn INTEGER, time REAL, model TEXT, host TEXT, kind TEXT, code TEXT, text TEXT
);
CREATE INDEX IF NOT EXISTS by_turn ON parts (path, turn, code, time, model, host);
CREATE VIRTUAL TABLE IF NOT EXISTS trigrams USING fts5 (text, content = parts, content_rowid = id, tokenize = trigram);
CREATE TRIGGER IF NOT EXISTS added AFTER INSERT ON parts BEGIN
    INSERT INTO trigrams (rowid, text) VALUES (new.id, new.text);
END;
CREATE TRIGGER IF NOT EXISTS removed AFTER DELETE ON parts BEGIN
    INSERT INTO trigrams (trigrams, rowid, text) VALUES ('delete', old.id, old.text);
END;
"""


def no_progress(name: str, fraction: float) -> None:
    """Take progress and show nothing."""


def index_path() -> Path:
    return store.directory() / _NAME


def with_index(work: Callable[[sqlite3.Connection], T]) -> T:
    """Run `work` on the index. A damaged one is replaced, and memory stands in for one that cannot be written."""
    path = index_path()
    for _ in range(2):
        try:
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            for unsafe in path.parent.glob(_UNSAFE_NAMES):
                unsafe.unlink(missing_ok=True)
            os.close(os.open(path, os.O_CREAT | os.O_RDWR, 0o600))
            return _run(path, work)
        except (OSError, sqlite3.OperationalError):
            break
        except (sqlite3.DatabaseError, json.JSONDecodeError, msgspec.ValidationError):
            with suppress(OSError):
                path.unlink()
    try:
        return _run(":memory:", work)
    except sqlite3.OperationalError as error:
        raise RatatoskrError(
            f"the index needs SQLite 3.34 with FTS5, not {sqlite3.sqlite_version}: {error}; "
            "use a Python with a newer SQLite"
        ) from None


def _run(path: Path | str, work: Callable[[sqlite3.Connection], T]) -> T:
    with closing(sqlite3.connect(path, _PATIENCE_SECONDS, isolation_level="IMMEDIATE")) as index:
        index.executescript(_SCHEMA)
        return work(index)


def refresh(index: sqlite3.Connection, files: Files, progress: Progress, *, to_search: bool) -> list[ListedRecording]:
    """Read the files that are new or changed, forget those that have gone, and return a row for each of `files`.

    A long recording is read to its end only if it is `to_search`.
    """
    held = {path: rest for path, *rest in index.execute("SELECT path, stamp, is_searched, listed FROM recordings")}
    basis = __version__
    with suppress(OSError):
        basis += _stamp(store.config_file("prices.toml").stat())
    rows: dict[bytes, ListedRecording] = {}
    stale: list[tuple[Path, str]] = []
    for path, status in files:
        stamp, is_searched, listed = held.get(key := bytes(path), ("", False, ""))
        if stamp == (now := basis + _stamp(status)) and is_searched >= to_search:
            rows[key] = msgspec.convert(json.loads(listed), ListedRecording)
        else:
            stale.append((path, now))
    if gone := [(key,) for key in held.keys() - rows.keys() if not os.path.exists(key)]:
        with index:
            index.executemany("DELETE FROM recordings WHERE path = ?", gone)
            index.execute("INSERT INTO trigrams (trigrams) VALUES ('optimize')")  # or their words would stay on disk
    if stale:
        from ratatoskr.share.library.reading import read_recording  # a warm search needs none of what this imports

        batch: list[tuple[str, ListedRecording, list[SearchedPart]]] = []
        written = time.monotonic()
        for done, (path, stamp) in enumerate(stale):
            of_this_file = _share_of(progress, path.name, done=done, total=len(stale))
            of_this_file(path.name, 0)
            rows[bytes(path)], parts = read_recording(path, to_search=to_search, progress=of_this_file)
            batch.append((stamp, rows[bytes(path)], parts))
            if done + 1 == len(stale) or time.monotonic() > written + _SECONDS_BETWEEN_WRITES:
                _write(index, batch, to_search)
                batch, written = [], time.monotonic()
    return [rows[bytes(path)] for path, _ in files]


def _share_of(progress: Progress, name: str, *, done: int, total: int) -> Progress:
    """Show how far one file has been read as a part of the work on all of them."""
    return lambda label, fraction: progress(name, (done + fraction) / total)


def _write(
    index: sqlite3.Connection, batch: list[tuple[str, ListedRecording, list[SearchedPart]]], is_searched: bool
) -> None:
    with index:
        for stamp, row, parts in batch:
            key = os.fsencode(row.path)
            if row.status in ("recording", "unreadable"):  # either can pass with no change to the file
                stamp = ""
            index.execute("DELETE FROM recordings WHERE path = ? AND (? OR stamp != ?)", (key, is_searched, stamp))
            # What is left is as new, and another process may be about to search its parts.
            listed = json.dumps(msgspec.to_builtins(row))  # unlike msgspec, it takes a lone surrogate
            index.execute("INSERT OR IGNORE INTO recordings VALUES (?, ?, ?, ?)", (key, stamp, is_searched, listed))
            values = ((key, *astuple(part)) for part in parts)
            index.executemany("INSERT INTO parts VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?)", values)


def _stamp(status: os.stat_result) -> str:
    return f" {status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
