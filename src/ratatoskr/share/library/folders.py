"""The recordings in a folder."""

import os
from pathlib import Path

from ratatoskr.core.errors import RatatoskrError
from ratatoskr.recording.importers import IMPORTABLE_SUFFIXES
from ratatoskr.recording.store import SUFFIX


def is_importable(path: Path) -> bool:
    return path.suffix.lower() in IMPORTABLE_SUFFIXES


def recordings_in(folder: Path) -> list[Path]:
    """By their names, at any depth, but not hidden ones, nor a link that leads out of the folder."""
    root = folder.resolve()
    named = (path for path in folder.rglob("*") if path.name.endswith(SUFFIX) or is_importable(path))
    seen = (path for path in named if not any(part.startswith(".") for part in path.relative_to(folder).parts))
    return sorted(path for path in seen if path.is_file() and path.resolve().is_relative_to(root))


def with_folders_opened(names: list[str]) -> list[str]:
    """Files as they were named, with each folder's recordings in its place. No file comes twice."""
    files: dict[str, str] = {}
    for name in names:
        inside = list(map(str, recordings_in(Path(name)))) if os.path.isdir(name) else [name]
        if not inside:
            raise RatatoskrError(f"{name} holds no file that ends in {', '.join((SUFFIX, *IMPORTABLE_SUFFIXES))}")
        files |= {os.path.realpath(each): each for each in inside}
    return list(files.values())
