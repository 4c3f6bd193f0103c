"""What `check` concludes, as data: the findings, and how much of the recording was understood."""

from collections import Counter

import msgspec
from msgspec import Struct

from ratatoskr.analysis.check.findings import Finding, Versions
from ratatoskr.analysis.check.sources import source_of
from ratatoskr.core.jsontext import JsonObject
from ratatoskr.dialects.facts import Severity
from ratatoskr.timeline.context import OriginView, origin_view
from ratatoskr.timeline.sources import SourceView, source_view
from ratatoskr.timeline.timeline import Timeline


class FindingView(Struct, frozen=True):
    """A finding, with the keys of `check --json`."""

    code: str
    severity: Severity
    title: str
    evidence: str
    cause: str
    advice: str
    count: int
    turn: int | None
    stream: int | None
    event: int | None
    message: str
    pointer: str | None
    origin: OriginView | None
    versions: Versions | None
    source: SourceView | None
    caused_by: int | None
    turns: list[int]


class Coverage(Struct, frozen=True):
    """How each turn was read. A turn that was refused counts under the dialect of its request."""

    dialects: dict[str, int]
    generic: list[int]  # turns whose reply no dialect knows, so that only their framing was checked
    empty: list[int]  # turns with no event, no document and no error


def finding_view(timeline: Timeline, finding: Finding) -> FindingView:
    blame = finding.blame
    shared = {name: getattr(finding, name) for name in FindingView.__struct_fields__ if hasattr(finding, name)}
    shared["source"] = source_view(source_of(timeline, finding))
    shared["turns"] = list(finding.turns)
    return FindingView(
        **shared,
        pointer=blame.pointer if blame else None,
        origin=origin_view(timeline, blame.origin) if blame and blame.origin else None,
        versions=blame.versions.in_brief() if blame and blame.versions else None,
    )


def coverage(timeline: Timeline) -> Coverage:
    last, turns = timeline.last, timeline.turns_without_plain_http()
    empty = {turn for turn in turns if not turn.events and turn.document is None and not turn.error.at(last)}
    generic = {turn for turn in turns if turn.dialect_at(last).is_generic} - empty
    read = (turn.dialect_name(last) for turn in turns if turn not in empty and turn not in generic)
    return Coverage(dict(Counter(read)), *(sorted(turn.number for turn in group) for group in (generic, empty)))


def verdict_as_json(timeline: Timeline, findings: list[Finding]) -> JsonObject:
    views = [finding_view(timeline, finding) for finding in findings]
    return {"findings": msgspec.to_builtins(views), "read": msgspec.to_builtins(coverage(timeline))}
