"""One row for each entry. Rows past the cursor are dimmed, and can be picked."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence

from ratatoskr.core import jsontext, units
from ratatoskr.core.records import Close, Note, Response
from ratatoskr.timeline.describe import describe_record
from ratatoskr.timeline.entries import Entry, Kind
from ratatoskr.timeline.timeline import Timeline
from ratatoskr.timeline.turn import Passage
from ratatoskr.ui.dashboard import keys
from ratatoskr.ui.dashboard.layout.document import Document, LazyBlock
from ratatoskr.ui.dashboard.layout.lines import Fragment, Line, fitted, label
from ratatoskr.ui.dashboard.palette import SEVERITY_SIGNS
from ratatoskr.ui.dashboard.panes.pane import Pane, empty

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
}


def name_of(entry: Entry) -> tuple[str, str]:
    """What an entry is called, and the role that it is drawn in."""
    record = entry.record
    if entry.kind == Kind.EVENT and entry.item:
        return entry.item.name or "message", "error" if entry.item.name == "error" else "name"
    if isinstance(record, Note):
        return record.kind, record.level if record.level in ("warning", "error") else "muted"
    name, role = _KIND_LABELS[entry.kind]
    failed = (isinstance(record, Response) and record.status >= 300) or (isinstance(record, Close) and record.is_broken)
    return name, "error" if failed else role


def entry_text(timeline: Timeline, position: int) -> str:
    if position < 0:
        return ""
    entry = timeline.entry(position)
    return entry.item.text if entry.item else describe_record(entry.record) if entry.record else ""


class WirePane(Pane):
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
        self.scene.show_pane("Event")

    def click(self, line: Line, column: int) -> None:
        if line.target == self.player.position:
            self.activate()
        super().click(line, column)

    def copy(self) -> str:
        return entry_text(self.timeline, self.player.position)

    def heading(self, width: int) -> list[Line]:
        names = [_cell(column, size, column) for column, size in self._columns(width)]
        lines = [Line([Fragment(" "), *names, Fragment("data")], "muted")]
        if (chosen := self.player.filter) and chosen.query:
            count = units.counted(len(chosen.positions), "match", "matches") + "…" * chosen.behind
            more = f", and {chosen.hidden:,} on the side ({self._side_key()})" * bool(chosen.hidden)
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
        return keys.shown(self.scene.keymap["turns-only"])

    def _rows(self) -> Sequence[int]:
        return self.player.filter.positions if self.player.filter else range(len(self.timeline))

    def _columns(self, width: int) -> list[tuple[str, int]]:
        """Each column's name and size. The least telling are left out until the data has room."""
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
        gap, (name, role) = self._gap(entry), name_of(entry)
        cells = {
            "n": ("" if entry.n is None else str(entry.n), "muted"),
            "time": ("" if entry.t is None else f"{entry.t / 1e6:.3f}", "muted"),
            "gap": ("" if gap is None else _short(gap), "warning" if (gap or 0) >= _LONG_GAP else "muted"),
            "str": ("" if entry.stream is None else str(entry.stream), "muted"),
            "id": ((entry.item and entry.item.id) or "", "muted"),
            "event": (name, role),
        }
        severity = next((report.severity for report in self.player.reports_about(position)), None)
        is_cursor = position == self.player.position
        fragments = [
            Fragment(SEVERITY_SIGNS[severity] if severity else "▸" if is_cursor else " ", severity or "accent")
        ]
        for column, size in columns:
            text, role = cells[column]
            text = text if len(text) <= size or column not in ("id", "event") else f"…{text[1 - size :]}"
            fragments.append(_cell(column, size, text, role))
        fragments += self._data(entry, width)
        if position > self.player.position:
            fragments = [fragments[0], *(Fragment(fragment.text, "future") for fragment in fragments[1:])]
        return Line(fragments, "cursor" if is_cursor else "", target=position)

    def _data(self, entry: Entry, width: int) -> list[Fragment]:
        """A row's last column. An event's words come before its JSON, which starts alike in every event."""
        stream = self.timeline.stream_at(entry.position)
        fragments = [label(f"{stream.request.role} ", "name", 20)] if stream and stream.is_side_channel else []
        if entry.item is None:
            return [*fragments, label(describe_record(entry.record) if entry.record else "", "", width)]
        for part, text, start, end in self.scene.added_by(entry.position):
            role = "string" if isinstance(part, Passage) and part.kind != "thinking" else "keyword"
            fragments.append(label(f"{jsontext.dumps(text.slice(start, min(end, start + width)))} ", role))
        item = entry.item
        data = item.text or (f"retry: {item.retry}" if item.retry is not None else "")
        if entry.kind == Kind.OVERSIZE:
            data = units.size(item.end - item.start)
        return [*fragments, label(data, "muted" if fragments else "", width)]

    def _gap(self, entry: Entry) -> int | None:
        """Microseconds since the entry before it in the same stream."""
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


def _short(gap: int) -> str:
    if gap < 999_500:
        return f"{gap / 1e3:.{int(gap < 9950)}f}ms"
    return f"{gap / 1e6:.1f}s" if gap < 999_950_000 else f"{gap / 6e7:.0f}min"
