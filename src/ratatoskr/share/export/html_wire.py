"""Makes the exported page's data for its Wire pane, which has a row for each entry."""

from array import array
from bisect import bisect_right
from collections.abc import Iterable, Iterator

from ratatoskr.core import units
from ratatoskr.core.jsontext import Json, JsonObject
from ratatoskr.core.records import Headers, Log, Note, Output, Request, Response
from ratatoskr.core.safetext import safe_in_page, safe_line
from ratatoskr.share.export.outline import SHOWN_BYTES, shortened
from ratatoskr.share.export.selection import chosen_streams, is_whole
from ratatoskr.timeline import versions
from ratatoskr.timeline.context import digest_in_row, earlier_version, label_of, preview, text_of_element
from ratatoskr.timeline.describe import describe_record, describe_request, describe_response
from ratatoskr.timeline.request import Change
from ratatoskr.timeline.stream import Stream
from ratatoskr.timeline.timeline import Entry, Kind, Timeline
from ratatoskr.timeline.turn import Turn

_SPAN_LABELS = {
    Kind.STRAY: "stray text",
    Kind.FIELDS: "no data",
    Kind.UNTERMINATED: "unfinished event",
    Kind.DOCUMENT: "body",
    Kind.OVERSIZE: "too large",
}
_MOST_CHANGES = 20  # of each state
_BYTES_OF_A_NEW_PART = 2000
_BYTES_OF_A_RESENT_BODY = 4000  # of a long one, whose history the page already has


class Rows:
    """The positions that the page has a row for. A page of one turn lacks the others' entries."""

    def __init__(self, timeline: Timeline, turns: list[Turn]) -> None:
        streams, has_all = {stream.number for stream in chosen_streams(timeline, turns)}, is_whole(timeline, turns)
        numbers = enumerate(timeline.stream_numbers)
        self.positions = array("I", (at for at, number in numbers if has_all or number in streams))

    def nearest(self, position: int) -> int:
        """Return the position's own row, or the nearest before it that the page holds."""
        return max(bisect_right(self.positions, position) - 1, 0)

    def exact(self, position: int) -> int | None:
        row = self.nearest(position)
        return row if self.positions[row] == position else None

    def placed(self, stamped: Iterable[tuple[int, str]]) -> list[tuple[int, str]]:
        return [(self.nearest(position), safe_in_page(text)) for position, text in stamped]


def stretches_data(stretches: Iterable[versions.Stretch]) -> list[Json]:
    """Give a string for what both versions have, a pair for a change, and only the label of a cut."""
    return [_stretch_data(stretch) for stretch in stretches]


def _stretch_data(stretch: versions.Stretch) -> Json:
    if stretch.kind == "cut":
        return {"cut": versions.describe_cut(stretch)}
    return stretch.after if stretch.kind == "same" else [stretch.before, stretch.after]


def label_of_kind(kind: Kind) -> str:
    return _SPAN_LABELS.get(kind) or kind.name.lower().replace("_", " ")


def entry_data(timeline: Timeline, position: int) -> JsonObject:
    entry, stream = timeline.entry(position), timeline.stream_at(position)
    label, text = _described(entry)
    shown = {
        "n": entry.n,
        "t": None if entry.t is None else entry.t / 1e6,
        "clock": timeline.clock_at(position) / 1e6,
        "stream": entry.stream,
        "id": entry.item and entry.item.id and safe_line(entry.item.id),
        "label": safe_line(f"{stream.request.role}: {label}" if stream and stream.is_side_channel else label),
        "text": safe_in_page(text),
    }
    if not isinstance(entry.record, Request) or stream is None or stream.position != position:
        return shown
    begins_a_turn = stream.turn is not None and timeline.turns[stream.turn].position == position
    return shown if begins_a_turn else shown | _body_and_headers(stream, SHOWN_BYTES)


def request_data(timeline: Timeline, turn: Turn) -> JsonObject:
    """Return the rest of the entry of a turn's request. It is made with the turn, so that a body is parsed once."""
    is_cut = turn.request.size > SHOWN_BYTES
    changes = list(_changes(timeline, turn, with_new_parts=is_cut))
    most = _BYTES_OF_A_RESENT_BODY if is_cut and turn.continues else SHOWN_BYTES
    return {"changes": changes} | _body_and_headers(turn.first_stream, most)


def _body_and_headers(stream: Stream, most: int) -> JsonObject:
    return {
        "body": safe_in_page(_both_ends(stream.request_body(), most)),
        "headers": safe_in_page(_header_lines(stream.request.headers)),
    }


def _changes(timeline: Timeline, turn: Turn, *, with_new_parts: bool) -> Iterator[tuple[str, list[Json]]]:
    """Yield what differs from the turn before. New parts come last, and only if the body will not show them."""
    request = turn.request
    for state in ("changed", "dropped", "moved", "doubled", *(["new"] if with_new_parts else [])):
        changes = [change for change in request.changes if change.state == state]
        if (surplus := len(changes) - _MOST_CHANGES) > 0:
            yield f"{state} · {units.counted(surplus, 'earlier part')}, not shown here", []
        for change in changes[-_MOST_CHANGES:]:
            title = f"{state} · {request.pointer(change)} · {label_of(digest_in_row(request, change))}"
            yield safe_line(title), _change(timeline, turn, change)


def _change(timeline: Timeline, turn: Turn, change: Change) -> list[Json]:
    if change.state == "dropped":
        return [[safe_in_page(preview(digest_in_row(turn.request, change))), ""]]
    text = text_of_element(turn.request.element(change.index))
    if change.state == "changed" and (earlier := earlier_version(timeline, turn, change)):
        return stretches_data(versions.shortened(versions.compare(text_of_element(earlier), text)))
    return [safe_in_page(_both_ends(text.encode("utf-8", "replace"), _BYTES_OF_A_NEW_PART))]


def _described(entry: Entry) -> tuple[str, str]:
    match entry.record:
        case Request():
            return label_of_kind(entry.kind), describe_request(entry.record)
        case Response() as response:
            return "response", f"{describe_response(response)}\n{_header_lines(response.headers)}"
        case Note() as note:
            return f"note: {note.kind}", note.text
        case Log() as line:
            return "server log", line.text
        case Output() as output:
            return "output" if output.to == "both" else output.to, describe_record(output)
        case record if record is not None:
            return label_of_kind(entry.kind), describe_record(record)
    assert entry.item is not None
    name = entry.item.name or "message"
    label = name if entry.kind == Kind.EVENT else label_of_kind(entry.kind)
    return label, shortened(entry.item.data, entry.item.end - entry.item.start)


def _header_lines(headers: Headers) -> str:
    return "\n".join(f"{name}: {value}" for name, value in headers)


def _both_ends(data: bytes, most: int) -> str:
    """Keep more of the end than of the start, as a conversation grows at its end. A split character is left out."""
    if len(data) <= most or b"\0" in data[:most]:
        return shortened(data, len(data))
    start, end = (part.decode("utf-8", "ignore") for part in (data[: most // 4], data[most // 4 - most :]))
    return f"{start}\n\n… {units.size(len(data) - most)} of {units.size(len(data))} left out …\n\n{end}"
