"""`find`: search across recordings."""

import os
import re
import shlex
import sqlite3
import time
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime

from msgspec import Struct

from ratatoskr.core.errors import RatatoskrError
from ratatoskr.core.printing import Terminal
from ratatoskr.core.safetext import safe_line
from ratatoskr.share.library.index import Files, Progress, no_progress, refresh, with_index
from ratatoskr.share.library.rows import ListedRecording, searchable

_AGE = re.compile(r"(\d{1,6}) ?([mhdw])")
_SECONDS = {"m": 60, "h": 3600, "d": 86_400, "w": 604_800}
_SHORTEST_INDEXED = 3  # characters
_BEFORE, _AFTER = 30, 70  # characters of an excerpt, around what was searched for


class Filters(Struct, frozen=True):
    """A turn must meet every filter that is set. `text`, `model` and `host` match substrings, in any case."""

    text: str = ""
    code: str | None = None
    model: str | None = None
    host: str | None = None
    since: str | None = None
    until: str | None = None


class FoundTurn(Struct, frozen=True):
    """A match, with the keys of `find --json`. `kind` says where the excerpt is from."""

    path: str
    turn: int | None
    excerpt: str
    kind: str
    time: str
    replay: str


class SearchResult(Struct, frozen=True):
    matches: list[FoundTurn]  # the newest last
    total: int
    unreadable: list[ListedRecording]


def find(files: Files, filters: Filters, most: int | None, progress: Progress = no_progress) -> SearchResult:
    """Find the newest `most` turns that match, among `files`, which run from oldest to newest."""
    text = searchable(filters.text)
    pattern = re.compile(re.escape(text), re.IGNORECASE)
    query, values = _query(filters, text)
    order = {bytes(path): rank for rank, (path, _) in enumerate(files)}

    def search(index: sqlite3.Connection) -> SearchResult:
        unreadable = [row for row in refresh(index, files, progress, to_search=True) if row.error]
        index.create_function("holds_text", 1, lambda part: bool(pattern.search(part)))
        index.execute("BEGIN")  # another process may replace the parts between the two queries
        hits = sorted((order[path], turn or 0, id) for path, turn, id in index.execute(query, values) if path in order)
        one = "SELECT path, turn, time, kind, text FROM parts WHERE id = ?"
        shown = hits[-most:] if most else hits
        return SearchResult(
            [_found(pattern, *index.execute(one, (id,)).fetchone()) for *_, id in shown], len(hits), unreadable
        )

    return with_index(search)


def _query(filters: Filters, text: str) -> tuple[str, list[object]]:
    """Build the SQL that finds the first matching part of each turn, and its values."""
    is_indexed = len(text) >= _SHORTEST_INDEXED
    phrase = '"' + text.replace('"', '""') + '"'
    has_code = "EXISTS (SELECT 1 FROM parts AS p WHERE p.path = parts.path AND p.turn IS parts.turn AND p.code = ?)"
    given = {
        "id IN (SELECT rowid FROM trigrams(?))": phrase if is_indexed else None,
        "? AND holds_text(text)": True if text and not is_indexed else None,
        has_code if text else "code = ?": filters.code and searchable(filters.code),
        "instr(lower(model), lower(?))": filters.model and searchable(filters.model),
        "instr(lower(host), lower(?))": filters.host and searchable(filters.host).split("://")[-1].partition("/")[0],
        "time >= ?": filters.since and _timestamp(filters.since, "since"),
        "time < ?": filters.until and _timestamp(filters.until, "until"),
    }
    conditions = {condition: value for condition, value in given.items() if value not in (None, "")}
    if not conditions:
        raise RatatoskrError("say what to find: give some text, or a code, model, host or date")
    query = f"SELECT path, turn, min(id) FROM parts WHERE {' AND '.join(conditions)} GROUP BY path, turn"
    return query, list(conditions.values())


def _timestamp(written: str, name: str) -> float:
    """Read a date, a time or an age. A day is in local time, and `until` includes all of it."""
    if age := _AGE.fullmatch(written := written.strip()):
        return time.time() - int(age[1]) * _SECONDS[age[2]]
    with suppress(ValueError, OverflowError, OSError):
        is_end_of_day = name == "until" and len(written) <= len("2026-01-31")
        return datetime.fromisoformat(f"{written}T23:59:59.999999" if is_end_of_day else written).timestamp()
    raise RatatoskrError(
        f"{name} takes a date (2026-01-31), a time (2026-01-31T14:00) or an age (3h, 2d), not {written!r}"
    )


def _found(pattern: re.Pattern[str], key: bytes, turn: int | None, began: float, kind: str, text: str) -> FoundTurn:
    start, end = hit.span() if (hit := pattern.search(text)) else (0, 0)
    first = max(start - _BEFORE, 0)
    stop = first + _BEFORE + end - start + _AFTER
    excerpt = text[first:stop]
    if first > 0:
        excerpt = f"…{excerpt}"
    if stop < len(text):
        excerpt += "…"
    path = os.fsdecode(key)
    replay = shlex.join(["ratatoskr", "replay", path, *([] if turn is None else ["--at", f"turn:{turn}"])])
    when = ""
    with suppress(ValueError, OverflowError, OSError):
        when = datetime.fromtimestamp(began).astimezone().isoformat(timespec="seconds")
    return FoundTurn(path=path, turn=turn, excerpt=excerpt, kind=kind, time=when, replay=replay)


def match_lines(matches: list[FoundTurn], text: str, out: Terminal) -> Iterator[str]:
    hit = re.compile(re.escape(searchable(text)) or "(?!)", re.IGNORECASE)
    for match in matches:
        excerpt = hit.sub(lambda found: out.paint(found[0], "yellow", bold=True), match.excerpt)
        when = out.paint(match.time[:16].replace("T", " "), dim=True)
        yield f"{when} {out.paint(f'{match.kind}:', 'cyan')} {excerpt}"
        yield f"  {safe_line(match.replay)}"
