"""The rows of `ls`."""

import shutil
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import datetime
from pathlib import Path

from rich.cells import cell_len, set_cell_size

from ratatoskr.core import units
from ratatoskr.core.printing import columns
from ratatoskr.core.safetext import safe_line
from ratatoskr.recording import store
from ratatoskr.share.library.index import Files, Progress, no_progress, refresh, with_index
from ratatoskr.share.library.rows import ListedRecording

_ROOM_FOR_A_REQUEST = 24


def listed(files: Files, progress: Progress = no_progress) -> list[ListedRecording]:
    return with_index(lambda index: refresh(index, files, progress, to_search=False))


def table(rows: Sequence[ListedRecording], *, whole_paths: bool = False) -> Iterator[str]:
    """Yield a heading and a line for each recording, cut to the width of the terminal if there is one."""
    cells = [["FILE", "STARTED", "TURNS", "TOKENS", "COST", "SIZE", "STATUS", "FIRST REQUEST"]]
    cells += (_cells(row, whole_paths) for row in rows)
    width = shutil.get_terminal_size().columns if sys.stdout.isatty() else None
    lines = list(columns(cells, "<<>>>><<"))
    if width is not None and width < lines[0].index("FIRST") + 2 + _ROOM_FOR_A_REQUEST:  # most names hold the time too
        lines = list(columns([[name, *rest] for name, _, *rest in cells], "<>>>><<"))
    for line in lines:
        yield line if width is None or cell_len(line) <= width else set_cell_size(line, width - 1) + "…"


def _cells(row: ListedRecording, whole_path: bool) -> list[str]:
    path, started = Path(row.path), ""
    with suppress(ValueError, OverflowError):
        started = f"{datetime.fromisoformat(row.started or '').astimezone():%b %d %H:%M}"
    at_least = "+" if row.partial else ""
    more_tokens, more_cost = "+" if row.uncounted else at_least, "+" if row.unpriced else at_least
    tokens = (row.tokens.input or 0) + (row.tokens.output or 0)
    return [
        safe_line(path.name if path.parent == store.directory().absolute() and not whole_path else row.path),
        started,
        "" if row.error else f"{row.turns}{at_least}",
        f"{units.amount(tokens)}{more_tokens}" if tokens else "",
        "" if row.cost is None else f"{units.dollars(row.cost)}{more_cost}",
        "" if row.error else units.size(row.size),
        row.status or "",
        safe_line(
            " ".join((row.error or row.prompt or row.url or row.exception or "").replace(row.path, "it").split())
        ),
    ]
