"""Writes one page that loads nothing. It holds the transcript, the run, the findings and every entry.

The page is `page/page.html` with the style sheet, the scripts and the recording's data filled in. The data is JSON.
This module makes that of the transcript and the run, `html_findings.py` that of the findings, and `html_wire.py` that
of the entries. In all of it, a key `at` or `end` holds a row of the page's entries.
"""

import hashlib
from base64 import b64encode
from collections.abc import Iterator
from html import escape
from importlib.resources import files
from itertools import islice
from string import Template
from typing import get_args

from ratatoskr.analysis.check.answer import what_happened
from ratatoskr.analysis.check.checker import Checker
from ratatoskr.analysis.check.verdict import coverage
from ratatoskr.analysis.timing import overview
from ratatoskr.analysis.timing.glance import Glance, Node, Order
from ratatoskr.analysis.timing.ledger import Ledger
from ratatoskr.core import jsontext, units
from ratatoskr.core.errors import RatatoskrError
from ratatoskr.core.jsontext import JsonObject
from ratatoskr.core.safetext import safe_line
from ratatoskr.dialects.channels import PERSONAL_CHANNELS
from ratatoskr.share.export.html_findings import findings_data
from ratatoskr.share.export.html_wire import Rows, entry_data, request_data
from ratatoskr.share.export.outline import Deltas, about, findings_of, is_folded, name_of, sections_by_turn
from ratatoskr.share.export.selection import ExportJob, Warn, is_whole
from ratatoskr.timeline.describe import describe_record, describe_request, turn_summary
from ratatoskr.timeline.outcome import last_words, outcome_of, outputs
from ratatoskr.timeline.places import end_of_turn
from ratatoskr.timeline.program import own_frame
from ratatoskr.timeline.sections import CallSection, ResultSection, TurnSection, thread_label, title_of
from ratatoskr.timeline.sources import describe_source
from ratatoskr.timeline.timeline import Kind, Timeline
from ratatoskr.timeline.turn import Thread, ToolCall, Turn

_SCRIPTS = ("parts", "transcript", "findings", "run", "wire", "places", "search", "cursor", "keys")
_ITEMS_AT_ONCE = 50  # encoding them one by one is slower, and all at once takes memory
_START_OF_A_PROMPT = 120


def export(job: ExportJob) -> None:
    with job.opened() as (timeline, turns):
        job.write(html(timeline, turns, job.warn))


def html(timeline: Timeline, turns: list[Turn], warn: Warn) -> Iterator[str]:
    data = PageData(timeline, turns)
    if not data.rows.positions:
        raise RatatoskrError(
            f"{timeline.reader.name} holds nothing to show; `ratatoskr ls` lists your other recordings"
        )
    panes = {stream.request.role for stream in timeline.streams.values()} & PERSONAL_CHANNELS
    panes |= {pane for kind, pane in ((Kind.LOG, "log"), (Kind.OUTPUT, "output")) if kind in timeline.kinds}
    if is_whole(timeline, turns) and (personal := sorted(panes)):
        held, flags = ", ".join(personal), " ".join(f"--drop {pane}" for pane in personal)
        warn(f"the page also holds the recording's {held}; if that is private, export a copy made by `redact {flags}`")
    style, script = _read("page.css"), "\n".join(_read(f"{name}.js") for name in _SCRIPTS)
    sources = f"style-src {_hash(style)}; script-src {_hash(script)}"
    policy, title = f"default-src 'none'; {sources}; base-uri 'none'; form-action 'none'", safe_line(name_of(timeline))
    above, below = _read("page.html").split("$data")
    yield Template(above).substitute(policy=policy, title=escape(title), style=style)
    yield _json(data.heading()).removesuffix("}")
    for name, items in data.lists().items():
        yield f',"{name}":['
        separator = ""
        at_once = 1 if name == "turns" else _ITEMS_AT_ONCE  # one turn may hold megabytes
        while batch := list(islice(items, at_once)):
            yield separator + _json(batch)[1:-1]
            separator = ","
        yield "]"
    yield "}" + Template(below).substitute(script=script)


def _read(name: str) -> str:
    return files(__package__).joinpath("page", name).read_text("utf-8")


def _json(value: JsonObject | list[JsonObject]) -> str:
    return jsontext.dumps(value, compact=True).replace("<", "\\u003c")


def _hash(source: str) -> str:
    return f"'sha256-{b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"


class PageData:
    """Builds the JSON that the page's script reads."""

    def __init__(self, timeline: Timeline, turns: list[Turn]) -> None:
        self._timeline, self._turns = timeline, turns
        self._is_whole = is_whole(timeline, turns)
        self.rows = Rows(timeline, turns)
        checker = Checker(timeline)
        self._findings = findings_of(timeline, turns, checker)
        self._run = RunData(timeline, turns, checker)
        self._tool_names = {
            (call.answered_in, call.id.at(timeline.last)): call.name.at(timeline.last) for _, call in timeline.calls
        }

    def heading(self) -> JsonObject:
        timeline, read = self._timeline, coverage(self._timeline)
        has_trouble = any(finding.severity != "note" for finding in self._findings)
        return {
            "about": about(timeline, self._turns),
            "timed": timeline.has_times,
            "glance": self._run.heading(),
            "unchecked": len({*read.generic, *read.empty} & {turn.number for turn in self._turns}),
            "story": list(what_happened(timeline)) if self._is_whole and not has_trouble else [],
        }

    def lists(self) -> dict[str, Iterator[JsonObject]]:
        """Return the long parts, which are made a few items at a time."""
        timeline = self._timeline
        return {
            "entries": (entry_data(timeline, position) for position in self.rows.positions),
            "turns": (self._turn(turn, sections) for turn, sections in sections_by_turn(timeline, self._turns)),
            "findings": findings_data(timeline, self._findings, self.rows),
            "run": self._run.rows(),
            "program": self._program() if self._is_whole else iter(()),
        }

    def _program(self) -> Iterator[JsonObject]:
        """Yield blocks like a turn's: what the program printed, each exception that it survived, and how it ended."""
        timeline, last = self._timeline, self._timeline.last
        outcome = outcome_of(timeline, last)
        if printed := [(at, describe_record(output)) for at, output in outputs(timeline, last)]:
            yield self._block(TurnSection(kind="output", position=printed[0][0]), printed)
        for at, raised in timeline.program.exceptions:
            if not (outcome and outcome.position == at):
                kind = "caught exception" if raised.caught else "uncaught exception"
                block = self._block(TurnSection(kind=kind, position=at), [(at, last_words(timeline, at))])
                frame = own_frame(raised.frames)
                yield block | {"name": safe_line(describe_source(frame)) if frame else ""}
        if outcome:
            at, text = outcome.position, f"{outcome.sentence}\n\n{last_words(timeline, outcome.position)}".strip()
            yield self._block(TurnSection(kind=outcome.status, position=at), [(at, text)])
        elif ending := timeline.program.exit.at(last):
            at = timeline.program.exit.position_at(last)
            yield self._block(TurnSection(kind="done", position=at), [(at, describe_record(ending))])

    def _turn(self, turn: Turn, sections: list[tuple[TurnSection, Deltas]]) -> JsonObject:
        timeline, last, rows = self._timeline, self._timeline.last, self.rows
        return {
            "number": turn.number,
            "thread": turn.thread.number if turn.lineage else None,
            "at": rows.nearest(turn.position),
            "end": rows.nearest(end_of_turn(timeline, turn)),
            "title": safe_line(" · ".join(filter(None, [thread_label(timeline, turn, last), *title_of(turn, last)]))),
            "request": safe_line(describe_request(turn.request.record)),
            "sent": request_data(timeline, turn),
            "site": safe_line(f"sent from {describe_source(turn.site)}") if turn.site else None,
            "isTraffic": turn.is_plain_http(last),
            "summary": safe_line(" · ".join(turn_summary(timeline, turn, last))),
            "statuses": rows.placed(turn.status),
            "phases": rows.placed(turn.phases),
            "blocks": [self._block(part, deltas) | self._extras(turn, part, deltas) for part, deltas in sections],
        }

    def _block(self, section: TurnSection, deltas: Deltas) -> JsonObject:
        return {
            "kind": section.kind,
            "name": safe_line(section.name),
            "at": self.rows.nearest(section.position),
            "deltas": self.rows.placed(deltas),
        }

    def _extras(self, turn: Turn, section: TurnSection, deltas: Deltas) -> JsonObject:
        """Return what only some blocks have: links to other turns, or the line that stands for a folded text."""
        match section:
            case _ if is_folded(section):
                text = "".join(text for _, text in deltas)
                size, start = units.size(len(text.encode("utf-8", "replace"))), text[:_START_OF_A_PROMPT]
                return {"folded": safe_line(f"{size} · {' '.join(start.split())}")}
            case CallSection(part=call):
                return {"links": list(self._links_of(call))}
            case ResultSection(name="", result=result):
                return {"name": safe_line(self._tool_names.get((turn.number, result.key)) or "")}
        return {}

    def _links_of(self, call: ToolCall) -> Iterator[tuple[int, str]]:
        """Lead from a call to its tool's requests, to the sub-agents that it started, and to its result."""
        last = self._timeline.last
        for _, turn in call.requests:
            yield turn.number, f"turn {turn.number}: {overview.gist(turn, last)}"
        for _, turn in call.started:
            yield turn.number, f"it started turn {turn.number}, in thread {turn.thread.number}"
        if call.answered_in is not None:
            yield call.answered_in, f"its result is in turn {call.answered_in}"


class RunData:
    """Builds the data of the Run pane from a `Glance`. A page of one turn says nothing of the others."""

    def __init__(self, timeline: Timeline, turns: list[Turn], checker: Checker) -> None:
        self._timeline, self._turns, self._ledger = timeline, turns, Ledger(timeline)
        self._is_whole = is_whole(timeline, turns)
        self._glance = Glance(timeline, self._ledger, checker.reports_of_each_turn())
        nodes: list[Node] = [row.node for row in self._glance.rows()] if self._is_whole else list(turns)
        self._spans = {node: self._glance.spans_of(node) for node in nodes}
        spans = [span for own in self._spans.values() for span in own]
        self._start = min((span.start for span in spans), default=0)
        self._length = max(max((span.end for span in spans), default=0) - self._start, 1)

    def heading(self) -> JsonObject:
        glance, spend = self._glance, self._ledger.of_turns(self._turns, self._timeline.last)
        heading = {
            "totals": " · ".join(overview.spend_in_words(spend)),
            "figures": overview.FIGURES,
            "deepestIndent": overview.DEEPEST_INDENT,
        }
        if not self._is_whole:
            return heading | {"whyNoCost": "", "outstanding": [], "split": [], "orders": {"start": [(0, 0)]}}
        indexes = {node: index for index, node in enumerate(self._spans)}
        return heading | {
            "whyNoCost": safe_line(glance.why_no_cost()),
            "outstanding": [
                (words, glance.outstanding[mark].number) for mark, words in glance.describe_marks().items()
            ],
            "split": self._legend(),
            "orders": {
                order: [(indexes[row.node], row.depth) for row in glance.rows(order)] for order in get_args(Order)
            },
        }

    def _legend(self) -> list[tuple[str, str]]:
        """Name each colour of the waterfall, with the time that went to it."""
        split = self._glance.time_split
        parts = [
            ("text", "model", split.model),
            ("waiting", "waiting for its first word", split.waiting),
            ("tool", "tools", split.tools),
            ("idle", "idle", split.idle),
        ]
        legend = [(colour, f"{name} {units.duration(time)}") for colour, name, time in parts if time]
        if legend and any(span.activity == "thinking" for own in self._spans.values() for span in own):
            legend.insert(1, ("thinking", "its thinking"))
        return legend

    def rows(self) -> Iterator[JsonObject]:
        glance, last = self._glance, self._timeline.last
        for node, spans in self._spans.items():
            row: JsonObject = {
                "name": overview.name_of(node),
                "gist": overview.gist(node, last),
                "cells": overview.figures(overview.spend_of(self._ledger, node, last)),
                "marks": glance.marks_of(node) if self._is_whole else [],
                "severity": glance.severity_of(node),
                "codes": list(dict.fromkeys((finding.code, finding.severity) for finding in glance.findings_of(node))),
                "spans": [
                    (activity, self._percent(start - self._start), self._percent(end - start))
                    for activity, start, end in spans
                ],
            }
            if isinstance(node, Thread):
                yield row | {"thread": node.number, "isFolded": glance.starts_folded(node)}
            else:
                yield row | {"turn": node.number, "above": [thread.number for thread in glance.threads_above(node)]}

    def _percent(self, microseconds: int) -> float:
        return round(100 * microseconds / self._length, 2)
