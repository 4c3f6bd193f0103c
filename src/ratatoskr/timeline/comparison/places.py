"""Two paths may differ in each run's own working folder or home, or in the name of a new temporary folder."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from urllib.parse import quote

from ratatoskr.core.worddiff import Edit
from ratatoskr.timeline.comparison.mismatch import Mismatch, edit_of
from ratatoskr.timeline.comparison.runs import Run

_NAME_IN_A_PATH = re.compile(r"(?<=[/\\])[\w-]*(?:\.?[\w-])+")
_PYTEST_FOLDER = re.compile(r"pytest-of-[\w.-]+[/\\]+pytest-\d+")
_USUAL_TEMPORARY_FOLDERS = ("/tmp", "/T", "\\Temp")
_NAMED_AS_TEMPORARY = re.compile(r"\.?tmp\.?\w{6,10}(?:\.\w+)?")  # by mktemp, and by Python's and Rust's tempfile
_RANDOM_PART = re.compile(r"\w{4,10}")
_CHOSEN_BY_A_PERSON = re.compile(r"[A-Z]?[a-z_]*\d*|\d+[a-z_]*")
_PATH_SO_FAR = re.compile(r"""(?:\b[A-Z]:)?[/\\][^\s"'<>:]*\Z""")
_LONGEST_PATH = 1024
_SLACK_SECONDS = 2  # of a file system's times


class Places:
    def __init__(self, recorded: Run, new: Run) -> None:
        self._recorded, self._new = recorded, new
        folders = [
            (recorded.folder, new.folder),
            (recorded.home, new.home),
            (recorded.temporary_folder, new.temporary_folder),
        ]
        known = [(old, other) for old, other in folders if min(len(old), len(other)) > len("/")]
        spelled = {pair for old, other in known for pair in zip(_spellings(old), _spellings(other), strict=True)}
        self._folders = sorted(spelled, key=lambda pair: -len(pair[0]))
        self._temporary_names: set[tuple[str, str]] = set()  # remembered, because such a folder is soon removed

    def at(self, mismatch: Mismatch) -> Edit | None:
        for old, new in self._folders:
            if edit := mismatch.holds(old, new):
                return edit
        if (matches := mismatch.matches(_PYTEST_FOLDER)) and matches[0][0] != matches[1][0]:
            return edit_of(*matches)
        matches = mismatch.matches(_NAME_IN_A_PATH)
        if matches is None:
            return None
        names = matches[0][0], matches[1][0]
        if names not in self._temporary_names and not self._are_temporary(*matches):
            return None
        self._temporary_names.add(names)
        return edit_of(*matches)

    def _are_temporary(self, old: re.Match[str], new: re.Match[str]) -> bool:
        """The names must differ only in a short random part, and be in the temporary folder or have just been made."""
        if len(old[0]) != len(new[0]) or old[0] == new[0]:
            return False
        differing = [at for at, (one, other) in enumerate(zip(old[0], new[0], strict=True)) if one != other]
        parts = [match[0][differing[0] : differing[-1] + 1] for match in (old, new)]
        if not all(map(_RANDOM_PART.fullmatch, parts)):
            return False
        if all(_NAMED_AS_TEMPORARY.fullmatch(match[0]) for match in (old, new)):
            return True
        if all(map(_CHOSEN_BY_A_PERSON.fullmatch, parts)):
            return False
        are_in_it = _is_in_temporary_folder(old, self._recorded) and _is_in_temporary_folder(new, self._new)
        return are_in_it or self._was_just_made(new)

    def _was_just_made(self, name: re.Match[str]) -> bool:
        path = _PATH_SO_FAR.search(name.string, max(name.start() - _LONGEST_PATH, 0), name.end())
        # A path that starts with two slashes is a URL, or on Windows another machine's.
        if path and self._new.is_here and not path[0].startswith(("//", "\\\\")):
            with suppress(OSError, ValueError):
                began = self._new.clocks[-1].start - _SLACK_SECONDS
                return os.path.isdir(path[0]) and os.stat(path[0]).st_ctime >= began
        return False


def _spellings(folder: str) -> Iterator[str]:
    yield folder
    yield folder.replace("\\", "\\\\")  # in JSON that is inside a string
    yield quote(folder, errors="replace")  # in a file: URL
    yield re.sub("[^A-Za-z0-9]", "-", folder)  # as the name of a project's own folder of notes or caches


def _is_in_temporary_folder(name: re.Match[str], run: Run) -> bool:
    folders = (*_USUAL_TEMPORARY_FOLDERS, run.temporary_folder or "/tmp")
    return name.string.endswith(folders, 0, name.start() - 1)
