"""The Wire pane lists a recording's entries, and the Event pane shows the one at the cursor in full."""

import math
import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence

from ratatoskr.core import jsontext, units
from ratatoskr.core.records import Close, Note, Response
from ratatoskr.core.safetext import safe
from ratatoskr.timeline.describe import describe_record, describe_request, describe_response
from ratatoskr.timeline.stream import Stream
from ratatoskr.timeline.timeline import Entry, Kind, Timeline
from ratatoskr.timeline.turn import Passage
from ratatoskr.ui.dashboard import keys
from ratatoskr.ui.dashboard.layout.document import START, Document, LazyBlock, LineBlock
from ratatoskr.ui.dashboard.layout.lines import Fragment, Line, fitted, label, with_details, wrap
from ratatoskr.ui.dashboard.palette import SEVERITY_SIGNS
from ratatoskr.ui.dashboard.panes.findings import finding_lines
from ratatoskr.ui.dashboard.panes.pane import BLANK, Pane, empty, pairs, titled

_ROW_BYTES = 1024
_LOOK_BACK = 2048
_KIND_COLUMN = 10
_ROOM_FOR_DATA = 40
_LONG_GAP = 1_000_000
_KIND_LABELS = {
    Kind.COMMENT: (": comment", "muted"),
    Kind.STRAY: ("stray line", "warning"),
    Kind.FIELDS: ("no data", "muted"),
    Kind.UNTERMINATED: ("cut event", "error"),
    Kind.DOCUMENT: ("body", "name"),
    Kind.OVERSIZE: ("too large", "error"),
    Kind.REQUEST: ("→ request", "accent"),
    Kind.REQUEST_END: ("→ sent", "accent"),
    Kind.RESPONSE: ("← response", "good"),
    Kind.CLOSE: ("close", "muted"),
    Kind.LOG: ("log", "muted"),
    Kind.SENT: ("→ message", "accent"),
    Kind.GAP: ("gap", "error"),
    Kind.OUTPUT: ("output", "muted"),
    Kind.EXCEPTION: ("exception", "error"),
    Kind.EXIT: ("exit", "accent"),
}
_PIECE_BYTES = 2048
_SHOWN_AT_ONCE = 1024 * 1024
_MOST_SPLITS = 12
# Line ends, and what would otherwise be invisible or is not UTF-8.
_SPECIAL = re.compile("(\r\n|[\x00-\x1f\x7f-\xa0\xad\u200b-\u200f\u2028-\u202e\u2060-\u2069\ufeff\udc80-\udcff])")
_ESCAPES = {"\r": "\\r", "\n": "\\n", "\r\n": "\\r\\n", "\t": "\\t"}


def _name_of(entry: Entry) -> tuple[str, str]:
    """Return what an entry is called, and the role that it is drawn in."""
    record = entry.record
    if entry.kind == Kind.EVENT and entry.item:
        return entry.item.name or "message", "error" if entry.item.name == "error" else "name"
    if isinstance(record, Note):
        return record.kind, record.level if record.level in ("warning", "error") else "muted"
    name, role = _KIND_LABELS[entry.kind]
    failed = (isinstance(record, Response) and record.status >= 300) or (isinstance(record, Close) and record.is_broken)
    return name, "error" if failed else role


def _entry_text(timeline: Timeline, position: int) -> str:
    if position < 0:
        return ""
    entry = timeline.entry(position)
    return entry.item.text if entry.item else describe_record(entry.record) if entry.record else ""


class WirePane(Pane):
    """Has one row for each entry. Rows past the cursor are dimmed, and can be picked."""

    title = "Wire"
    tail = True

    def badge(self) -> list[Fragment]:
        return [label(f" {self._query()}", "warning", 16)] if self._query() else []

    def subject(self) -> object:
        player = self.player
        if player.mode == "following":  # someone who has scrolled up to read is left there
            return player.filter
        return player.position, player.filter, player.filter and player.filter.scanned > player.position

    def show_subject(self, document: Document, height: int) -> None:
        if self.player.mode == "following" or not self._rows():
            self.viewport.reset()
        else:
            self.viewport.top = self.viewport.rows[0][0] if self.viewport.rows else None
            row = max(bisect_right(self._rows(), self.player.position) - 1, 0)
            self.viewport.reveal(document, (0, 0, row, 0), height)

    def move(self, count: int) -> None:
        rows, position = self._rows(), self.player.position
        index = bisect_right(rows, position) - 1 + count if count > 0 else bisect_left(rows, position) + count
        if rows:
            self.player.seek(rows[min(max(index, 0), len(rows) - 1)])

    def activate(self) -> None:
        self.state.show_pane("Event")

    def click(self, line: Line, column: int) -> None:
        if line.target == self.player.position:
            self.activate()
        super().click(line, column)

    def copy(self) -> str:
        return _entry_text(self.timeline, self.player.position)

    def heading(self, width: int) -> list[Line]:
        names = [_cell(column, size, column) for column, size in self._columns(width)]
        lines = [Line([Fragment(" "), *names, Fragment("data")], "muted")]
        if (chosen := self.player.filter) and chosen.query:
            count = units.counted(len(chosen.positions), "match", "matches")
            if chosen.behind:
                count += "…"
            more = f", and {chosen.hidden:,} on the side ({self._side_key()})" if chosen.hidden else ""
            lines.insert(0, Line([Fragment(f" {count}", "warning"), label(more, "muted")]))
        return lines

    def document(self, width: int) -> Document:
        rows, columns = self._rows(), self._columns(width)
        if not rows:
            why = f"No turn yet; {self._side_key()} shows side channels." if self.player.filter else "Nothing yet."
            return empty("No entry matches the filter." if self._query() else why, width)
        return Document.of(LazyBlock(len(rows), lambda row: [self._row(rows[row], columns, width)]))

    def _query(self) -> str:
        return self.player.filter.query if self.player.filter else ""

    def _side_key(self) -> str:
        return keys.shown(self.state.keymap["turns-only"])

    def _rows(self) -> Sequence[int]:
        return self.player.filter.positions if self.player.filter else range(len(self.timeline))

    def _columns(self, width: int) -> list[tuple[str, int]]:
        """Choose the columns and their sizes. The least useful are left out until the data has room."""
        timeline = self.timeline
        sizes = {
            "n": len(str(max(len(timeline.events) - 1, 10))),
            "time": timeline.has_times and len(f"{timeline.clock_at(timeline.last) / 1e6:.3f}"),
            "gap": timeline.has_times and 6,
            "str": len(timeline.streams) > 1 and 3,
            "id": timeline.longest_id and min(max(timeline.longest_id, 2), width // 8),
            "event": max(min(timeline.longest_name, width // 3, 32), _KIND_COLUMN),
        }
        for column in ("str", "time", "id", "gap"):
            if sum(size + 1 for size in sizes.values() if size) > width - min(width // 2, _ROOM_FOR_DATA):
                del sizes[column]
        return [(column, size) for column, size in sizes.items() if size]

    def _row(self, position: int, columns: list[tuple[str, int]], width: int) -> Line:
        entry = self.timeline.entry(position, _ROW_BYTES)
        cells, fragments = self._cells(entry), []
        for column, size in columns:
            text, role = cells[column]
            if column in ("id", "event") and len(text) > size:  # these differ most at their ends
                text = f"…{text[1 - size :]}"
            fragments.append(_cell(column, size, text, role))
        fragments += self._data(entry, width)
        if position > self.player.position:
            fragments = [Fragment(fragment.text, "future") for fragment in fragments]
        fill = "cursor" if position == self.player.position else ""
        return Line([self._sign(position), *fragments], fill, target=position)

    def _sign(self, position: int) -> Fragment:
        if reports := self.player.reports_about(position):
            return Fragment(SEVERITY_SIGNS[reports[0].severity], reports[0].severity)
        return Fragment("▸" if position == self.player.position else " ", "accent")

    def _cells(self, entry: Entry) -> dict[str, tuple[str, str]]:
        """Return the text and the role of each column but the last."""
        gap = self._gap(entry)
        return {
            "n": ("" if entry.n is None else str(entry.n), "muted"),
            "time": ("" if entry.t is None else f"{entry.t / 1e6:.3f}", "muted"),
            "gap": ("" if gap is None else _short_duration(gap), "warning" if (gap or 0) >= _LONG_GAP else "muted"),
            "str": ("" if entry.stream is None else str(entry.stream), "muted"),
            "id": ((entry.item and entry.item.id) or "", "muted"),
            "event": _name_of(entry),
        }

    def _data(self, entry: Entry, width: int) -> list[Fragment]:
        """Draw a row's last column. An event's words come before its JSON, which starts alike in every event."""
        stream = self.timeline.stream_at(entry.position)
        fragments = [label(f"{stream.request.role} ", "name", 20)] if stream and stream.is_side_channel else []
        if entry.item is None:
            return [*fragments, label(describe_record(entry.record) if entry.record else "", "", width)]
        for part, text, start, end in self.state.added_by(entry.position):
            role = "string" if isinstance(part, Passage) and part.kind != "thinking" else "keyword"
            fragments.append(label(f"{jsontext.dumps(text.slice(start, min(end, start + width)))} ", role))
        item = entry.item
        data = item.text or (f"retry: {item.retry}" if item.retry is not None else "")
        if entry.kind == Kind.OVERSIZE:
            data = units.size(item.end - item.start)
        return [*fragments, label(data, "muted" if fragments else "", width)]

    def _gap(self, entry: Entry) -> int | None:
        """Return the microseconds since the entry before it in the same stream."""
        if entry.t is None or entry.stream is None or entry.kind == Kind.REQUEST:
            return None
        numbers = self.timeline.stream_numbers
        for position in range(entry.position - 1, max(entry.position - _LOOK_BACK, -1), -1):
            if numbers[position] == entry.stream and self.timeline.kinds[position] != Kind.NOTE:
                before = self.timeline.time(position)
                return None if before is None else entry.t - before
        return None


def _cell(column: str, size: int, text: str, role: str = "") -> Fragment:
    return Fragment(f"{fitted(text, size, right=column in ('n', 'time', 'gap'))} ", role)


def _short_duration(gap: int) -> str:
    if gap < 999_500:
        return f"{gap / 1e3:.1f}ms" if gap < 9950 else f"{gap / 1e3:.0f}ms"
    return f"{gap / 1e6:.1f}s" if gap < 999_950_000 else f"{gap / 6e7:.0f}min"


class EventPane(Pane):
    """Shows an entry's JSON, its exact bytes, and where chunks split it."""

    title = "Event"

    def is_relevant(self) -> bool:
        return self.player.mode == "paused" or not self.timeline.calls

    def subject(self) -> object:
        return self.player.position

    def show_subject(self, document: Document, height: int) -> None:
        self.viewport.reset()
        self.show_match(document, document.forward(START), height)

    def copy(self) -> str:
        return _entry_text(self.timeline, self.player.position)

    def document(self, width: int) -> Document:
        position = self.player.position
        if position < 0:
            return empty("Nothing has been recorded yet.", width)
        entry = self.timeline.entry(position, _PIECE_BYTES)
        if entry.item and (size := entry.item.end - entry.item.start) > _PIECE_BYTES:
            entry = self.state.cached(("entry", position), lambda: self.timeline.entry(position), size)
        return Document.of(*self._blocks(entry, width))

    def _blocks(self, entry: Entry, width: int) -> Iterator[LineBlock]:
        item, stream = entry.item, self.timeline.stream_at(entry.position)
        name, role = _name_of(entry)
        yield with_details([label(name, f"bold {role}", 200)], _details(entry), width)
        for report in self.player.reports_about(entry.position):
            yield [*finding_lines(self.state, report, width, in_full=True), Line()]
        if entry.record:
            yield self.state.text_block(describe_record(entry.record), width)
            yield pairs(getattr(entry.record, "headers", ()), width)
            if (data := getattr(entry.record, "data", None)) is not None:
                yield self.value_block(data, width)
        if stream and entry.kind == Kind.CLOSE:
            head = describe_response(stream.response) if stream.response else "no response head"
            rows = [("request", describe_request(stream.request).removeprefix("request ")), ("response", head)]
            yield [Line(), *pairs([*rows, ("body", units.size(stream.size))], width)]
        if item and stream:
            if item.data:
                yield self.bytes_block(entry.position, item.data, width)
            yield BLANK
            yield from self._exact_bytes(entry, stream, item.start, item.end, width)

    def _exact_bytes(self, entry: Entry, stream: Stream, start: int, end: int, width: int) -> Iterator[LineBlock]:
        if entry.kind != Kind.OVERSIZE and stream.body(end - 1, end + 1) == b"\r\n":
            end += 1
        yield titled("Bytes", f"{start:,} to {end:,} of the body")
        count = math.ceil((end - start) / _PIECE_BYTES)
        yield LazyBlock(count, lambda piece: _spelled_out(stream, start + piece * _PIECE_BYTES, start, end, width))
        splits = stream.splits(start, min(end, start + _SHOWN_AT_ONCE))
        yield BLANK
        if stream.first_byte_t is None and not splits:
            yield titled("Chunks", "not recorded")
            return
        more = " or more" if end - start > _SHOWN_AT_ONCE else ""
        yield titled("Chunks", f"{len(splits) + 1}{more}, split at ┃" if splits else "in one piece")
        rows = [(f"byte {at - start:,}", "" if t is None else f"{t / 1e6:.6f} s") for at, t in splits[:_MOST_SPLITS]]
        yield pairs(rows, width)


def _details(entry: Entry) -> Iterator[str]:
    item = entry.item
    if entry.n is not None:
        yield f"event {entry.n}"
    if item and item.id is not None:
        yield f"id {item.id[:200]}"
    if item and item.retry is not None:
        yield f"retry {item.retry}"
    if entry.stream is not None:
        yield f"stream {entry.stream}"
    if entry.t is not None:
        yield f"{entry.t / 1e6:.6f} s"
    if item:
        yield units.size(item.end - item.start)


def _spelled_out(stream: Stream, at: int, start: int, end: int, width: int) -> list[Line]:
    """Lay out the piece at `at` of the bytes `start` to `end`. Spell out what is invisible or split by a chunk."""
    first, stop = _character_start(stream, at, start, end), _character_start(stream, at + _PIECE_BYTES, start, end)
    data = stream.body(first, stop)
    splits = [split - first for split, _ in stream.splits(max(first - 1, start), stop)]
    rows: list[list[Fragment]] = [[]]
    for index, (left, right) in enumerate(zip([0, *splits], [*splits, len(data)], strict=True)):
        if index:
            rows[-1].append(Fragment("┃", "bold error"))
        for position, part in enumerate(_SPECIAL.split(data[left:right].decode("utf-8", "surrogateescape"))):
            if position % 2 == 0:
                rows[-1].append(Fragment(safe(part)))
                continue
            escaped = "".join(f"\\x{byte:02x}" for byte in part.encode("utf-8", "surrogateescape"))
            rows[-1].append(Fragment(_ESCAPES.get(part, escaped), "accent"))
            if part[-1] in "\r\n":
                rows.append([])
    return [line for row in rows if any(fragment.text for fragment in row) for line in wrap(row, width, at_words=False)]


def _character_start(stream: Stream, at: int, start: int, end: int) -> int:
    if at <= start or at >= end:
        return min(at, end)
    following = stream.body(at, min(at + 3, end))
    return at + next((index for index, byte in enumerate(following) if byte & 0xC0 != 0x80), len(following))
