"""Writes one page that loads nothing. It holds the transcript, the run, the findings and every entry."""

import hashlib
from array import array
from base64 import b64encode
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from html import escape
from importlib.resources import files
from string import Template

from ratatoskr.analysis.check.excerpt import excerpt
from ratatoskr.analysis.check.findings import Finding
from ratatoskr.analysis.check.verdict import coverage, finding_view
from ratatoskr.analysis.timing import overview
from ratatoskr.analysis.timing.ledger import Ledger
from ratatoskr.core import jsontext, units
from ratatoskr.core.errors import RatatoskrError
from ratatoskr.core.jsontext import JsonObject
from ratatoskr.core.records import Headers, Log, Note, Output, Request, Response
from ratatoskr.core.safetext import safe_in_page, safe_line
from ratatoskr.dialects.channels import (
    PERSONAL_CHANNELS,
)
from ratatoskr.share.export.outline import SHOWN_BYTES, Deltas, about, findings_of, name_of, page_sections, shortened
from ratatoskr.share.export.selection import ExportJob, Warn, chosen_streams, is_whole
from ratatoskr.timeline.context import (
    describe_origin,
    digest_in_row,
    label_of,
    preview,
    text_of_element,
)
from ratatoskr.timeline.describe import describe_record, describe_request, describe_response, turn_summary
from ratatoskr.timeline.outcome import last_words, outcome_of, outputs
from ratatoskr.timeline.places import end_of_turn
from ratatoskr.timeline.request import Origin
from ratatoskr.timeline.sections import TurnSection, thread_label, title_of
from ratatoskr.timeline.threads import Branch
from ratatoskr.timeline.timeline import Entry, Kind, Timeline
from ratatoskr.timeline.turn import Thread, Turn

_SCRIPTS = ("parts.js", "transcript.js", "panes.js", "cursor.js", "keys.js")
_SPAN_LABELS = {Kind.STRAY: "stray text", Kind.FIELDS: "no data", Kind.DOCUMENT: "body", Kind.OVERSIZE: "too large"}
_EXCERPT_WIDTH = 240
_MOST_CHANGES, _BYTES_OF_A_CHANGE = 20, 2000


def export(job: ExportJob) -> None:
    with job.opened() as (timeline, turns):
        job.write(html(timeline, turns, job.warn))


def html(timeline: Timeline, turns: list[Turn], warn: Warn) -> Iterator[str]:
    data = PageData(timeline, turns)
    if not data.positions:
        raise RatatoskrError(f"{timeline.reader.name} holds nothing to show")
    panes = {stream.request.role for stream in timeline.streams.values()} & PERSONAL_CHANNELS
    panes |= {pane for kind, pane in ((Kind.LOG, "log"), (Kind.OUTPUT, "output")) if kind in timeline.kinds}
    if is_whole(timeline, turns) and (personal := sorted(panes)):
        warn(f"the page also holds {', '.join(personal)}, which `redact --drop` can leave out")
    style, script = _read("page.css"), "\n".join(map(_read, _SCRIPTS))
    sources = f"style-src {_hash(style)}; script-src {_hash(script)}"
    policy, title = f"default-src 'none'; {sources}; base-uri 'none'; form-action 'none'", safe_line(name_of(timeline))
    above, below = _read("page.html").split("$data")
    yield Template(above).substitute(policy=policy, title=escape(title), style=style)
    yield _json(data.heading()).removesuffix("}")
    for name, items in data.lists().items():
        yield f',"{name}":['
        for index, item in enumerate(items):
            yield f",{_json(item)}" if index else _json(item)
        yield "]"
    yield "}" + Template(below).substitute(script=script)


def _read(name: str) -> str:
    return files(__package__).joinpath("page", name).read_text("utf-8")


def _json(value: JsonObject) -> str:
    return jsontext.dumps(value, compact=True).replace("<", "\\u003c")


def _hash(source: str) -> str:
    return f"'sha256-{b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"


class PageData:
    """Builds the JSON that the page's script reads. A key `at` or `end` holds a row of the page's entries."""

    def __init__(self, timeline: Timeline, turns: list[Turn]) -> None:
        self._timeline, self._turns, self._ledger = timeline, turns, Ledger(timeline)
        self._is_whole = is_whole(timeline, turns)
        streams = {stream.number for stream in chosen_streams(timeline, turns)}
        numbers = enumerate(timeline.stream_numbers)
        self.positions = array("I", (at for at, number in numbers if self._is_whole or number in streams))

    def heading(self) -> JsonObject:
        timeline, read = self._timeline, coverage(self._timeline)
        return {
            "about": about(timeline, self._turns),
            "timed": timeline.has_times,
            "totals": " · ".join(overview.spend_in_words(self._ledger.of_turns(self._turns, timeline.last))),
            "figures": overview.FIGURES,
            "unchecked": len({*read.generic, *read.empty} & {turn.number for turn in self._turns}),
        }

    def lists(self) -> dict[str, Iterator[JsonObject]]:
        """Return the long parts, which are made an item at a time."""
        timeline, turns = self._timeline, self._turns
        rows = overview.rows_of(timeline, timeline.last) if self._is_whole else (Branch(0, turn) for turn in turns)
        return {
            "entries": map(self._entry, self.positions),
            "turns": map(self._turn, turns),
            "findings": map(self._finding, findings_of(timeline, turns)),
            "run": map(self._branch, rows),
            "program": self._program() if self._is_whole else iter(()),
        }

    def _program(self) -> Iterator[JsonObject]:
        """Yield blocks like a turn's: one for what the program printed, and one for how it failed."""
        timeline = self._timeline
        if pieces := self._placed((at, describe_record(output)) for at, output in outputs(timeline, timeline.last)):
            yield {"kind": "output", "name": "", "at": pieces[0][0], "deltas": pieces}
        if outcome := outcome_of(timeline, timeline.last):
            text = f"{outcome.sentence}\n\n{last_words(timeline, outcome.position)}".strip()
            at = outcome.position
            yield {"kind": outcome.status, "name": "", "at": self._row(at), "deltas": self._placed([(at, text)])}

    def _row(self, position: int) -> int:
        """Return the position's own row, or the nearest before it that the page holds."""
        return max(bisect_right(self.positions, position) - 1, 0)

    def _placed(self, stamped: Iterable[tuple[int, str]]) -> list[tuple[int, str]]:
        return [(self._row(position), safe_in_page(text)) for position, text in stamped]

    def _turn(self, turn: Turn) -> JsonObject:
        timeline, last = self._timeline, self._timeline.last
        return {
            "number": turn.number,
            "thread": turn.thread.number if turn.lineage else None,
            "at": self._row(turn.position),
            "end": self._row(end_of_turn(timeline, turn)),
            "title": safe_line(" · ".join(filter(None, [thread_label(timeline, turn, last), *title_of(turn, last)]))),
            "request": safe_line(describe_request(turn.request.record)),
            "summary": safe_line(" · ".join(turn_summary(timeline, turn, last))),
            "statuses": self._placed(turn.status),
            "phases": self._placed(turn.phases),
            "blocks": [self._block(section, deltas) for section, deltas in page_sections(timeline, turn)],
        }

    def _block(self, section: TurnSection, deltas: Deltas) -> JsonObject:
        return {
            "kind": section.kind,
            "name": safe_line(section.name),
            "at": self._row(section.position),
            "deltas": self._placed(deltas),
        }

    def _branch(self, branch: Branch) -> JsonObject:
        node, last = branch.node, self._timeline.last
        spend = overview.spend_of(self._ledger, node, last)
        return {
            "thread" if isinstance(node, Thread) else "turn": node.number,
            "name": overview.name_of(node),
            "depth": min(branch.depth, overview.DEEPEST_INDENT),
            "gist": overview.gist(node, last),
            "cells": overview.figures(spend),
            "started": spend.started,
            "duration": spend.duration,
        }

    def _finding(self, report: Finding) -> JsonObject:
        view, blame = finding_view(self._timeline, report), report.blame
        plain = ("code", "severity", "title", "message", "evidence", "cause", "advice", "count", "turn", "event")
        return {name: getattr(view, name) for name in plain} | {
            "at": self._row(report.position),
            "pointer": view.pointer and safe_line(view.pointer),
            "source": view.source and safe_line(f"{view.source.file}:{view.source.line}"),
            "origin": self._origin(blame.origin) if blame and blame.origin else None,
            "excerpt": [
                [line.text[: line.marked[0]], line.text[slice(*line.marked)], line.text[line.marked[1] :]]
                if line.marked
                else [line.text]
                for line in excerpt(self._timeline, report, _EXCERPT_WIDTH)
            ],
        }

    def _origin(self, origin: Origin) -> JsonObject:
        row = self._row(origin.position)
        is_in_page = self.positions[row] == origin.position
        return {"words": describe_origin(self._timeline, origin), "at": row if is_in_page else None}

    def _entry(self, position: int) -> JsonObject:
        timeline = self._timeline
        entry, stream = timeline.entry(position), timeline.stream_at(position)
        label, text = self._described(entry)
        shown = {
            "n": entry.n,
            "t": None if entry.t is None else entry.t / 1e6,
            "clock": timeline.clock_at(position) / 1e6,
            "stream": entry.stream,
            "id": entry.item and entry.item.id and safe_line(entry.item.id),
            "label": safe_line(f"{stream.request.role}: {label}" if stream and stream.is_side_channel else label),
            "text": safe_in_page(text),
        }
        if not isinstance(request := entry.record, Request) or stream is None or stream.position != position:
            return shown
        body = stream.request_body()
        turn = None if stream.turn is None else timeline.turns[stream.turn]
        is_cut = turn and turn.request.is_parsed and turn.position == position and len(body) > SHOWN_BYTES
        return shown | {
            "text": safe_in_page(_head(describe_request(request), request.headers)),
            "body": safe_in_page(_both_ends(body, SHOWN_BYTES)),
            "changes": list(self._changes(turn)) if turn and is_cut else [],
        }

    def _changes(self, turn: Turn) -> Iterator[tuple[str, str]]:
        """Yield a request's last changes, since they may lie in the part of its body that the page leaves out."""
        for change in turn.request.changes[-_MOST_CHANGES:]:
            digest = digest_in_row(turn.request, change)
            text = preview(digest) if change.state == "dropped" else text_of_element(turn.request.element(change.index))
            title = f"{change.state} · {turn.request.pointer(change)} · {label_of(digest)}"
            yield safe_line(title), safe_in_page(_both_ends(text.encode("utf-8", "replace"), _BYTES_OF_A_CHANGE))

    def _described(self, entry: Entry) -> tuple[str, str]:
        match entry.record:
            case Request():
                return entry.kind.name.lower().replace("_", " "), describe_request(entry.record)
            case Response() as response:
                return "response", _head(describe_response(response), response.headers)
            case Note() as note:
                return f"note: {note.kind}", note.text
            case Log() as line:
                return "server log", line.text
            case Output() as output:
                return "output" if output.to == "both" else output.to, describe_record(output)
            case record if record is not None:
                return entry.kind.name.lower(), describe_record(record)
        assert entry.item is not None
        name = entry.item.name or "message"
        label = name if entry.kind == Kind.EVENT else _SPAN_LABELS.get(entry.kind, entry.kind.name.lower())
        return label, shortened(entry.item.data, entry.item.end - entry.item.start)


def _head(first_line: str, headers: Headers) -> str:
    return "\n".join([first_line, *(f"{name}: {value}" for name, value in headers)])


def _both_ends(data: bytes, most: int) -> str:
    """Keep more of the end than of the start, as a conversation grows at its end. A split character is left out."""
    if len(data) <= most or b"\0" in data[:most]:
        return shortened(data, len(data))
    start, end = (part.decode("utf-8", "ignore") for part in (data[: most // 4], data[most // 4 - most :]))
    return f"{start}\n\n… {units.size(len(data) - most)} of {units.size(len(data))} left out …\n\n{end}"
