"""Which files an agent may read."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from ratatoskr.core.errors import RatatoskrError
from ratatoskr.recording import store
from ratatoskr.share.library.folders import recordings_in
from ratatoskr.share.library.index import Files


class Shelf:
    """The known recordings, and those in the folders that the user named. It is looked at afresh for each call."""

    def __init__(self, folders: Sequence[Path]) -> None:
        self._folders = [folder.resolve() for folder in folders]

    def files(self) -> Files:
        """From oldest to newest."""
        found = {path.resolve(): (path, status) for path, status in store.known_with_status()}
        for path in (path for folder in self._folders for path in recordings_in(folder)):
            with suppress(OSError):
                found.setdefault(path.resolve(), (path, path.stat()))
        return sorted(found.values(), key=lambda each: each[1].st_mtime_ns)

    def path_of(self, name: str) -> Path:
        """`name` only ever picks one of `files`, so the refusal says nothing of what else exists."""
        if name == "last":
            return store.last()
        paths = [path for path, _ in self.files()]
        with suppress(ValueError):  # a NUL
            places = {os.path.realpath(base / name) for base in (Path(), store.directory(), *self._folders)}
            if len(matching := [path for path in paths if os.path.realpath(path) in places]) == 1:
                return matching[0]
        raise RatatoskrError(
            "that is not one recording that this server offers: give `last`, or a whole path from list_recordings. "
            "The user can offer a folder with `ratatoskr mcp FOLDER`"
        )
