"""Read long runs of similar events in bulk.

Most events of a long reply differ from the one before only in their text. So now and then an event that was read the
ordinary way is made into a template, and the bytes that follow are matched against it. Whatever does not match goes to
the parser as usual. The timeline is the same either way.
"""

import re
from collections.abc import Iterator

from ratatoskr.core.wire.body import BodyParser
from ratatoskr.core.wire.items import Item
from ratatoskr.dialects.reader import EventRun, LastRead, ReplyReader
from ratatoskr.dialects.runs import Template, template_of
from ratatoskr.timeline.assembly import Assembler

_EVENT_END = re.compile(rb"\n(?:\r?\n|(?=\{)|\Z)")  # most likely, in SSE or NDJSON
# In bytes.
_LARGEST_EVENT = 4096
_FIRST_WAIT, _LONGEST_WAIT = 600, 64 * 1024
_FIRST_REACH, _LONGEST_REACH = 16 * 1024, 256 * 1024
_TOO_LITTLE_FOR_A_RUN = 4096  # so little is read in less time than a template takes to make


class RunFinder:
    """Finds the runs in one stream. The wait between tries for a template doubles, and shrinks as runs are read."""

    def __init__(self) -> None:
        self._template: Template | None = None
        self._source: LastRead | None = None  # the template holds only while its reader has read nothing since
        self._start = 0  # the offset at which a run may start, where the parser holds nothing
        self._reach = _FIRST_REACH  # how far ahead a template looks
        self._wait = self._next_try = _FIRST_WAIT

    def feed(
        self, parser: BodyParser, assembler: Assembler, data: bytes, offset: int
    ) -> Iterator[list[Item] | EventRun]:
        """Yield the items and runs in `data`, which starts at `offset`. Give each to `assembler` before the next."""
        at = 0
        while at < len(data):
            if offset + at == self._start and (run := self._run(assembler, data[at : at + self._reach], offset + at)):
                at = self._start - offset
                parser.restart(self._start)
                yield run
                continue
            end = _EVENT_END.search(data, max(at, self._next_try - offset))
            stop = end.end() if end and len(data) - end.end() > _TOO_LITTLE_FOR_A_RUN else len(data)
            piece = data[at:stop]
            yield (items := parser.feed(piece))
            if end and items and piece.endswith(b"\n") and parser.framing in ("sse", "ndjson"):
                self._make_template(assembler.reader, items, piece, offset + at)
            at = stop

    def _run(self, assembler: Assembler, data: bytes, offset: int) -> EventRun | None:
        run = self._template.fill(data, offset) if self._template and assembler.reader.last is self._source else None
        if run is None or not assembler.accepts(run):
            return None
        size = run.stop - offset
        self._start = self._next_try = run.stop
        self._wait, self._reach = max(self._wait - size, 0), min(_FIRST_REACH + 2 * size, _LONGEST_REACH)
        return run

    def _make_template(self, reader: ReplyReader, items: list[Item], piece: bytes, offset: int) -> None:
        """Make a template of the last of `items`, if it is a small event that lies whole at the end of `piece`."""
        self._template, self._start = None, offset + len(piece)
        self._next_try, self._wait = self._start + self._wait, min(2 * self._wait + _FIRST_WAIT, _LONGEST_WAIT)
        item, last = items[-1], reader.last
        is_alone = item.start >= max(offset, 1, *(other.end for other in items[-2:-1]))  # a BOM may come first
        is_at_the_end = self._start - item.end <= 1  # it ends at the CR of a CRLF
        is_usable = is_alone and is_at_the_end and item.end - item.start <= _LARGEST_EVENT
        if is_usable and last and last.item is item:
            earlier, self._source = self._source.value if self._source else last.before, last
            self._template = template_of(piece[item.start - offset :], last, earlier, reader)
