"""One page that loads nothing, with the transcript, every entry and a scrubber."""

import hashlib
from array import array
from base64 import b64encode
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from html import escape
from importlib.resources import files
from string import Template

from ratatoskr import jsontext
from ratatoskr.errors import RatatoskrError
from ratatoskr.export.outline import about, findings_of, name_of, page_sections, shortened
from ratatoskr.export.selection import Warn, chosen_streams, is_whole
from ratatoskr.jsontext import JsonObject
from ratatoskr.recording.records import Close, Gap, Headers, Log, Note, Request, Response
from ratatoskr.safetext import safe, safe_line
from ratatoskr.timeline.describe import describe_record, describe_request, describe_response, turn_summary
from ratatoskr.timeline.entries import Entry, Kind
from ratatoskr.timeline.sections import title_of
from ratatoskr.timeline.timeline import Timeline
from ratatoskr.timeline.turn import Turn

_PARTS = ("html", "css", "js")
_SPAN_LABELS = {Kind.STRAY: "stray text", Kind.FIELDS: "no data", Kind.DOCUMENT: "body", Kind.OVERSIZE: "too large"}


def html(timeline: Timeline, turns: list[Turn], warn: Warn) -> Iterator[str]:
    streams, whole = {stream.number for stream in chosen_streams(timeline, turns)}, is_whole(timeline, turns)
    positions = array("I", (at for at, number in enumerate(timeline.stream_numbers) if whole or number in streams))
    if not positions:
        raise RatatoskrError(f"{timeline.reader.name} holds nothing to show")
    panes = {stream.request.role for stream in timeline.streams.values()} & {"persona", "affect"}
    if whole and (personal := sorted(panes | ({"log"} if Kind.LOG in timeline.kinds else set()))):
        warn(f"the page also holds {', '.join(personal)}, which `redact --drop` can leave out")
    page, style, script = (files(__package__).joinpath("page", f"page.{kind}").read_text("utf-8") for kind in _PARTS)
    sources = f"style-src {_hash(style)}; script-src {_hash(script)}"
    policy, title = f"default-src 'none'; {sources}; base-uri 'none'; form-action 'none'", safe_line(name_of(timeline))
    above, below = page.split("$data")
    yield Template(above).substitute(policy=policy, title=escape(title), style=style)
    yield from _data(timeline, turns, positions)
    yield Template(below).substitute(script=script)


def _data(timeline: Timeline, turns: list[Turn], positions: Sequence[int]) -> Iterator[str]:
    """The JSON object that the page's script reads, an item at a time."""
    lists = {
        "entries": (_entry(timeline, position) for position in positions),
        "turns": (_turn(timeline, turn, positions) for turn in turns),
        "findings": (
            {"at": _row(positions, r.position), "severity": r.severity, "code": r.code, "message": safe(r.message)}
            for r in findings_of(timeline, turns)
        ),
    }
    yield _json({"about": about(timeline, turns), "timed": timeline.has_times}).removesuffix("}")
    for name, items in lists.items():
        yield f',"{name}":['
        yield from ("," * bool(index) + _json(item) for index, item in enumerate(items))
        yield "]"
    yield "}"


def _json(value: JsonObject) -> str:
    return jsontext.dumps(value, compact=True).replace("<", "\\u003c")


def _hash(source: str) -> str:
    return f"'sha256-{b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"


def _row(positions: Sequence[int], position: int) -> int:
    """The page's row for a position: its own, or the nearest before it that the page holds."""
    return max(bisect_right(positions, position) - 1, 0)


def _turn(timeline: Timeline, turn: Turn, positions: Sequence[int]) -> JsonObject:
    def placed(stamped: Iterable[tuple[int, str]]) -> list[tuple[int, str]]:
        return [(_row(positions, position), safe(text)) for position, text in stamped]

    return {
        "number": turn.number,
        "at": _row(positions, turn.position),
        "end": _row(positions, turn.streams[-1].close_position or timeline.last),
        "title": safe_line(" · ".join(title_of(turn, timeline.last))),
        "request": safe_line(describe_request(turn.streams[0].request)),
        "summary": safe_line(" · ".join(turn_summary(timeline, turn, timeline.last))),
        "statuses": placed(turn.status),
        "phases": placed(turn.phases),
        "blocks": [
            {"kind": s.kind, "name": safe_line(s.name), "at": _row(positions, s.position), "deltas": placed(deltas)}
            for s, deltas in page_sections(timeline, turn)
        ],
    }


def _entry(timeline: Timeline, position: int) -> JsonObject:
    entry, stream = timeline.entry(position), timeline.stream_at(position)
    label, text = _described(timeline, entry)
    return {
        "n": entry.n,
        "t": None if entry.t is None else entry.t / 1e6,
        "clock": timeline.clock_at(position) / 1e6,
        "stream": entry.stream,
        "id": entry.item and entry.item.id and safe_line(entry.item.id),
        "label": safe_line(f"{stream.request.role}: {label}" if stream and stream.is_side_channel else label),
        "text": safe(text),
    }


def _described(timeline: Timeline, entry: Entry) -> tuple[str, str]:
    match entry.record:
        case Request() as request:
            body = timeline.streams[request.stream].request_body()
            return "request", _message(describe_request(request), request.headers, shortened(body, len(body)))
        case Response() as response:
            return "response", _message(describe_response(response), response.headers)
        case Note() as note:
            return f"note: {note.kind}", note.text
        case Close() | Log() | Gap() as record:
            return "server log" if entry.kind == Kind.LOG else entry.kind.name.lower(), describe_record(record)
    assert entry.item is not None
    name = entry.item.name or "message"
    label = name if entry.kind == Kind.EVENT else _SPAN_LABELS.get(entry.kind, entry.kind.name.lower())
    return label, shortened(entry.item.data, entry.item.end - entry.item.start)


def _message(first_line: str, headers: Headers, body: str = "") -> str:
    return "\n".join([first_line, *(f"{name}: {value}" for name, value in headers), "", body]).rstrip()
