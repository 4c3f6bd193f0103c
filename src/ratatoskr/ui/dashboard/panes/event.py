"""The entry at the cursor in full: its JSON, its exact bytes, and where chunks split it."""

import re
from collections.abc import Iterator

from ratatoskr.core import units
from ratatoskr.core.safetext import safe
from ratatoskr.timeline.describe import describe_record, describe_request, describe_response
from ratatoskr.timeline.entries import Entry, Kind
from ratatoskr.timeline.stream import Stream
from ratatoskr.ui.dashboard.layout.document import START, Document, LazyBlock, LineBlock
from ratatoskr.ui.dashboard.layout.lines import Fragment, Line, label, with_details, wrap
from ratatoskr.ui.dashboard.panes.findings import report_lines
from ratatoskr.ui.dashboard.panes.pane import BLANK, Pane, empty, pairs, titled
from ratatoskr.ui.dashboard.panes.wire import entry_text, name_of

_PIECE_BYTES = 2048
_SHOWN_AT_ONCE = 1024 * 1024
_MOST_SPLITS = 12
# Line ends, and what would otherwise be invisible or is not UTF-8.
_SPECIAL = re.compile("(\r\n|[\x00-\x1f\x7f-\xa0\xad\u200b-\u200f\u2028-\u202e\u2060-\u2069\ufeff\udc80-\udcff])")
_ESCAPES = {"\r": "\\r", "\n": "\\n", "\r\n": "\\r\\n", "\t": "\\t"}


class EventPane(Pane):
    title = "Event"

    def suits_the_moment(self) -> bool:
        return self.player.mode == "paused" or not self.timeline.calls

    def subject(self) -> object:
        return self.player.position

    def show_subject(self, document: Document, height: int) -> None:
        self.viewport.reset()
        self.show_match(document, document.forward(START), height)

    def copy(self) -> str:
        return entry_text(self.timeline, self.player.position)

    def document(self, width: int) -> Document:
        position = self.player.position
        if position < 0:
            return empty("Nothing has been recorded yet.", width)
        entry = self.timeline.entry(position, _PIECE_BYTES)
        if entry.item and (size := entry.item.end - entry.item.start) > _PIECE_BYTES:
            entry = self.scene.remembered(("entry", position), lambda: self.timeline.entry(position), size)
        return Document.of(*self._blocks(entry, width))

    def _blocks(self, entry: Entry, width: int) -> Iterator[LineBlock]:
        item, stream = entry.item, self.timeline.stream_at(entry.position)
        name, role = name_of(entry)
        details = [
            entry.n is not None and f"event {entry.n}",
            item and item.id is not None and f"id {item.id[:200]}",
            item and item.retry is not None and f"retry {item.retry}",
            entry.stream is not None and f"stream {entry.stream}",
            entry.t is not None and f"{entry.t / 1e6:.6f} s",
            item and units.size(item.end - item.start),
        ]
        yield with_details([label(name, f"bold {role}", 200)], details, width)
        for report in self.player.reports_about(entry.position):
            yield report_lines(report, width, in_full=False)
        if entry.record:
            yield self.scene.text_block(describe_record(entry.record), width)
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
            yield from self._exact(entry, stream, item.start, item.end, width)

    def _exact(self, entry: Entry, stream: Stream, start: int, end: int, width: int) -> Iterator[LineBlock]:
        if entry.kind != Kind.OVERSIZE and stream.body(end - 1, end + 1) == b"\r\n":
            end += 1
        yield titled("Bytes", f"{start:,} to {end:,} of the body")
        count = -(-(end - start) // _PIECE_BYTES)
        yield LazyBlock(count, lambda piece: _visible(stream, start + piece * _PIECE_BYTES, start, end, width))
        splits = stream.splits(start, min(end, start + _SHOWN_AT_ONCE))
        yield BLANK
        if stream.first_byte_t is None and not splits:
            yield titled("Chunks", "not recorded")
            return
        more = " or more" if end - start > _SHOWN_AT_ONCE else ""
        yield titled("Chunks", f"{len(splits) + 1}{more}, split at ┃" if splits else "in one piece")
        rows = [(f"byte {at - start:,}", "" if t is None else f"{t / 1e6:.6f} s") for at, t in splits[:_MOST_SPLITS]]
        yield pairs(rows, width)


def _visible(stream: Stream, at: int, start: int, end: int, width: int) -> list[Line]:
    """The piece at `at` of the bytes `start` to `end`, with what is invisible or split by a chunk spelled out."""
    first, stop = _character_start(stream, at, start, end), _character_start(stream, at + _PIECE_BYTES, start, end)
    data = stream.body(first, stop)
    splits = [split - first for split, _ in stream.splits(max(first - 1, start), stop)]
    rows: list[list[Fragment]] = [[]]
    for index, (left, right) in enumerate(zip([0, *splits], [*splits, len(data)], strict=True)):
        rows[-1] += [Fragment("┃", "bold error")] if index else []
        for position, part in enumerate(_SPECIAL.split(data[left:right].decode("utf-8", "surrogateescape"))):
            if position % 2 == 0:
                rows[-1].append(Fragment(safe(part)))
                continue
            escaped = "".join(f"\\x{byte:02x}" for byte in part.encode("utf-8", "surrogateescape"))
            rows[-1].append(Fragment(_ESCAPES.get(part, escaped), "accent"))
            rows += [[]] if part[-1] in "\r\n" else []
    return [line for row in rows if any(fragment.text for fragment in row) for line in wrap(row, width, at_words=False)]


def _character_start(stream: Stream, at: int, start: int, end: int) -> int:
    if at <= start or at >= end:
        return min(at, end)
    following = stream.body(at, min(at + 3, end))
    return at + next((index for index, byte in enumerate(following) if byte & 0xC0 != 0x80), len(following))
