"""The rows of `ls`. Only the start of a long recording is read, so that listing stays quick."""

import shutil
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import datetime
from pathlib import Path

from msgspec import Struct
from rich.cells import cell_len, set_cell_size

from ratatoskr import units
from ratatoskr.dialects.tokens import Tokens
from ratatoskr.errors import RatatoskrError
from ratatoskr.printing import columns
from ratatoskr.recording import store
from ratatoskr.recording.reader import RecordingReader
from ratatoskr.safetext import safe_line
from ratatoskr.timeline.indexer import Indexer
from ratatoskr.timing.ledger import Ledger

_MOST_ENTRIES, _MOST_TURNS = 10_000, 100
_WORST_FIRST = ("error", "cut", "cancelled", "streaming", "done")
_PROMPT_LENGTH = 200
_ROOM_FOR_A_REQUEST = 24


class ListedRecording(Struct):
    path: str
    size: int = 0
    started: str | None = None
    origin: str | None = None
    status: str | None = None  # what is wrong with the file, or else the worst of its turns
    turns: int = 0
    partial: bool = False  # `status` and the counts are of the part that was read
    url: str | None = None
    prompt: str | None = None
    error: str | None = None
    threads: int = 0
    tokens: Tokens = Tokens()
    cost: float | None = None


def summarise(path: Path) -> ListedRecording:
    try:
        with RecordingReader.open(path) as reader:
            return _summarise(reader)
    except RatatoskrError as error:
        return ListedRecording(str(path), status="unreadable", error=str(error))


def _summarise(reader: RecordingReader) -> ListedRecording:
    indexer = Indexer(reader)
    timeline = indexer.timeline
    while not indexer.caught_up and len(timeline) < _MOST_ENTRIES and len(timeline.turns) < _MOST_TURNS:
        indexer.advance(0.002)
    statuses = {turn.status_at(timeline.last) for turn in timeline.turns}
    if not indexer.caught_up:
        statuses.discard("streaming")
    row = ListedRecording(reader.name, reader.stat().st_size, reader.header.started, reader.header.origin)
    row.turns, row.partial = len(timeline.turns), not indexer.caught_up
    spend = Ledger(timeline).of_run(timeline.last)
    row.threads, row.tokens, row.cost = len(timeline.threads), spend.tokens, spend.cost
    if reader.has_writer:
        row.status = "recording"
    elif reader.damaged or reader.state == "died":
        row.status = "damaged" if reader.damaged else "unclosed"
    else:
        row.status = next((status for status in _WORST_FIRST if status in statuses), None)
    if timeline.turns:
        row.url = timeline.turns[0].streams[0].request.url or None
        prompts = (turn.view(timeline.last).prompt for turn in timeline.turns)
        row.prompt = next((prompt[:_PROMPT_LENGTH] for prompt in prompts if prompt), None)
    return row


def table(rows: Sequence[ListedRecording]) -> Iterator[str]:
    """A heading and a line for each recording, cut to the width of the terminal if there is one."""
    cells = [["FILE", "STARTED", "TURNS", "TOKENS", "COST", "SIZE", "STATUS", "FIRST REQUEST"], *map(_cells, rows)]
    width = shutil.get_terminal_size().columns if sys.stdout.isatty() else None
    lines = list(columns(cells, "<<>>>><<"))
    if width is not None and width < lines[0].index("FIRST") + 2 + _ROOM_FOR_A_REQUEST:  # most names hold the time too
        lines = list(columns([[name, *rest] for name, _, *rest in cells], "<>>>><<"))
    for line in lines:
        yield line if width is None or cell_len(line) <= width else set_cell_size(line, width - 1) + "…"


def _cells(row: ListedRecording) -> list[str]:
    path, started = Path(row.path), ""
    with suppress(ValueError, OverflowError):
        started = f"{datetime.fromisoformat(row.started or '').astimezone():%b %d %H:%M}"
    return [
        safe_line(path.name if path.parent == store.directory() else row.path),
        started,
        "" if row.error else f"{row.turns}{'+' * row.partial}",
        f"{units.amount(used)}{'+' * row.partial}"
        if (used := (row.tokens.input or 0) + (row.tokens.output or 0))
        else "",
        "" if row.cost is None else f"{units.dollars(row.cost)}{'+' * row.partial}",
        "" if row.error else units.size(row.size),
        row.status or "",
        safe_line(" ".join((row.error or row.prompt or row.url or "").replace(row.path, "it").split())),
    ]
