"""List and read the files of a project in which a prompt may be written, within fixed limits."""

import os
import re
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path, PurePath
from typing import NamedTuple

from pathspec import GitIgnoreSpec

from ratatoskr.core.limits import MIB

_MOST_ENTRIES = 20_000  # files and folders that are looked at
_LARGEST_FILE = MIB
_SNIFFED = 1024  # characters in which a NUL shows that a file is not text

_SKIPPED_FOLDER = re.compile(
    r"node_modules|bower_components|(site|dist)-packages|vendor|third_party|__\w+__|dist|build|target|logs|cassettes"
)
_MARKS_OF_AN_ENVIRONMENT = {"pyvenv.cfg", "conda-meta", "CACHEDIR.TAG"}
# These may quote a prompt, but no program takes it from there.
_SKIPPED_FILE = re.compile(
    r"(?i)(readme|changelog|licen[cs]e)\b.*|.*\.(log|out|har|sse|zst|flows|lock|map|min\.js|snap|ambr|bak|orig)|.*~"
)
_SECRET = re.compile(
    r"(?i)\..*|id_(rsa|dsa|ecdsa|ed25519).*|.*\.(env|pem|key|p12|pfx|jks|tfvars|tfstate)"
    r"|(.*[._-])?(secrets?|credentials?|passwords?|service[_-]account)([._-].*)?"
)


class _IgnoreFile(NamedTuple):
    folder: Path
    patterns: GitIgnoreSpec


def project_file(root: Path, name: str) -> Path | None:
    """Return the path of `name` if it is an ordinary file under `root`, and is neither hidden nor named as a secret.

    Links are followed first, so `name` may come from a stranger.
    """
    with suppress(OSError, ValueError, RuntimeError):  # it is outside, has a NUL, or is a circle of links
        if PurePath(name).anchor:  # on Windows, merely resolving \\host\share would call that host
            return None
        path = (root / name).resolve()
        if path.is_file() and not any(map(_SECRET.fullmatch, path.relative_to(root.resolve()).parts)):
            return path
    return None


def read_source(path: Path) -> str:
    """Return a file's text with plain line ends, or nothing if it is too large, not text or not readable."""
    with suppress(OSError):
        if path.stat().st_size <= _LARGEST_FILE:
            with path.open(encoding="utf-8-sig", errors="replace") as file:
                start = file.read(_SNIFFED)
                return "" if "\0" in start else start + file.read(_LARGEST_FILE)
    return ""


def project_files(root: Path, *, ran: Sequence[str], written_before: float) -> Iterator[str]:
    """Yield the names of files under `root`: first those that `ran`, then those near them, then all by their depth.

    A file that was written during the run is left out, because it is probably the program's own log of its prompts.
    """
    ran = [name for name in ran if project_file(root, name)]
    yield from ran
    near = {root / folder for name in ran for folder in PurePath(name).parents}
    is_a_project = root not in (Path.home(), *Path.home().parents)
    queue, room = deque([(root, _ignore_files_above(root))]), _MOST_ENTRIES
    while queue and room:
        folder, ignore_files = queue.popleft()
        entries = _entries_of(folder, room)
        room -= len(entries)
        names = {entry.name for entry in entries}
        if folder != root and names & _MARKS_OF_AN_ENVIRONMENT:
            continue
        if ".gitignore" in names:
            ignore_files = [*ignore_files, _read_ignore_file(folder, ".gitignore")]
        for entry in entries:
            path = Path(entry.path)
            if _is_file_to_search(entry, written_before):
                name = path.relative_to(root).as_posix()
                if name not in ran and not _is_ignored(path, ignore_files):
                    yield name
            elif _is_folder_to_search(entry) and not _is_ignored(path, ignore_files, ending="/"):
                if path in near:
                    queue.appendleft((path, ignore_files))
                elif is_a_project or folder != root:  # most folders of a home have nothing to do with the program
                    queue.append((path, ignore_files))


def _entries_of(folder: Path, most: int) -> list[os.DirEntry[str]]:
    with suppress(OSError), os.scandir(folder) as entries:
        return sorted(islice(entries, most), key=lambda entry: entry.name)
    return []


def _is_file_to_search(entry: os.DirEntry[str], written_before: float) -> bool:
    if _SECRET.fullmatch(entry.name) or _SKIPPED_FILE.fullmatch(entry.name):
        return False
    with suppress(OSError):
        return entry.is_file(follow_symlinks=False) and entry.stat().st_mtime <= written_before
    return False


def _is_folder_to_search(entry: os.DirEntry[str]) -> bool:
    if _SECRET.fullmatch(entry.name) or _SKIPPED_FOLDER.fullmatch(entry.name):
        return False
    with suppress(OSError):
        return entry.is_dir(follow_symlinks=False)
    return False


def _ignore_files_above(root: Path) -> list[_IgnoreFile]:
    """Those of the repository that holds `root`, but for any that ignores `root` itself, as a scratch folder."""
    top = next((folder for folder in (root, *root.parents) if os.path.exists(folder / ".git")), root)
    found = [_read_ignore_file(top, ".git/info/exclude")]
    found += [_read_ignore_file(above, ".gitignore") for above in reversed(root.parents) if above.is_relative_to(top)]
    return [file for file in found if not _is_ignored(root, [file], ending="/")]


def _read_ignore_file(folder: Path, name: str) -> _IgnoreFile:
    lines = read_source(folder / name).split("\n") if os.path.isfile(folder / name) else []
    return _IgnoreFile(folder, GitIgnoreSpec.from_lines(filter(_is_a_pattern, lines)))


def _is_a_pattern(line: str) -> bool:
    """Git passes over a line that makes no sense, and pathspec refuses the whole file for it."""
    try:
        GitIgnoreSpec.from_lines([line])
    except (ValueError, re.error):
        return False
    return True


def _is_ignored(path: Path, ignore_files: list[_IgnoreFile], *, ending: str = "") -> bool:
    """The nearest file that has a pattern for the path decides. A folder needs the ending "/"."""
    for folder, patterns in reversed(ignore_files):
        verdict = patterns.check_file(path.relative_to(folder).as_posix() + ending).include
        if verdict is not None:
            return verdict
    return False
