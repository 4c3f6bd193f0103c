"""A turn's context as a table for a terminal."""

from collections.abc import Iterator

from ratatoskr.core import units
from ratatoskr.core.printing import Terminal
from ratatoskr.core.safetext import safe_line
from ratatoskr.timeline.context import (
    IN_TABLE,
    context_rows,
    describe_cache,
    describe_context,
    describe_origin,
    digest_in_row,
    label_of,
    preview,
)
from ratatoskr.timeline.request import Change, TurnRequest
from ratatoskr.timeline.timeline import Timeline
from ratatoskr.timeline.turn import Turn

_COLOURS = {"new": "green", "changed": "yellow", "moved": "yellow", "doubled": "yellow", "dropped": "red"}
_KEPT_SHOWN = 6  # at either end of a stretch of kept elements


def context_table(timeline: Timeline, turn: Turn, out: Terminal, *, in_full: bool) -> Iterator[str]:
    """Yield the lines of `context`. Unless `in_full`, it leaves out the middle of long runs of kept elements."""
    request = turn.request
    yield out.paint(safe_line(" · ".join([f"turn {turn.number}", *describe_context(turn)])), bold=True)
    count, cache_end = len(request.digests), request.shared_prefix
    marks = [0, count, cache_end or 0, *(change.index for change in request.changes)]
    near = {index for mark in marks for index in range(mark - _KEPT_SHOWN, mark + _KEPT_SHOWN)}
    cache_line = ["", out.paint(f"── {describe_cache(turn, timeline.last)} ──", "cyan")]
    table = [["state", "pointer", "part", "size", "from", "starts with"]]
    for row in context_rows(request):
        if row.index == cache_end:
            table.append(cache_line)
            cache_end = None
        if in_full or row.index in near:
            table.append(_context_cells(timeline, request, row, out))
        elif row.index - 1 in near:
            table.append(["", out.paint("… more that were kept; --all lists them", dim=True)])
    if cache_end == count:
        table.append(cache_line)
    yield from out.table(table, "<<<><<")


def _context_cells(timeline: Timeline, request: TurnRequest, row: Change, out: Terminal) -> list[str]:
    digest = digest_in_row(request, row)
    return [
        out.paint(row.state, _COLOURS.get(row.state), dim=row.state == "kept"),
        safe_line(request.pointer(row), 40),
        safe_line(label_of(digest), 28),
        units.size(digest.size),
        describe_origin(timeline, row.origin, IN_TABLE),
        safe_line(" ".join(preview(digest).split()), max(out.width - 84, 16)),
    ]
