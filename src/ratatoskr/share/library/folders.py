"""The recordings in a folder."""

import os
from pathlib import Path

from ratatoskr.core.errors import RatatoskrError
from ratatoskr.recording.importers import IMPORTABLE_SUFFIXES
from ratatoskr.recording.store import SUFFIX


def is_importable(path: Path) -> bool:
    return path.suffix.lower() in IMPORTABLE_SUFFIXES


def recordings_in(folder: Path) -> list[Path]:
    """Find recordings by their names, at any depth. Hidden ones, and links that leave the folder, are skipped."""
    root = folder.resolve()
    named = (path for path in folder.rglob("*") if path.name.endswith(SUFFIX) or is_importable(path))
    seen = (path for path in named if not any(part.startswith(".") for part in path.relative_to(folder).parts))
    return sorted(path for path in seen if path.is_file() and path.resolve().is_relative_to(root))


def with_folders_opened(names: list[str]) -> list[str]:
    """Replace each folder among `names` with the recordings in it. No file comes twice."""
    files: dict[str, str] = {}
    for name in names:
        inside = list(map(str, recordings_in(Path(name)))) if os.path.isdir(name) else [name]
        if not inside:
            raise RatatoskrError(f"{name} holds no file that ends in {', '.join((SUFFIX, *IMPORTABLE_SUFFIXES))}")
        files |= {os.path.realpath(file): file for file in inside}
    return list(files.values())
