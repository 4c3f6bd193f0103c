"""Makes the exported page's data for its findings: each one's `FindingPath`, and the rows that its links open."""

from collections.abc import Iterator

from msgspec.structs import replace

from ratatoskr.analysis.check.diagnostics import alike
from ratatoskr.analysis.check.excerpt import ExcerptLine, excerpt, source_excerpt
from ratatoskr.analysis.check.findings import Finding, describe_event
from ratatoskr.analysis.check.path import FindingPath, TextAtFault, advice_of, origin_of, path_of
from ratatoskr.analysis.timing.glance import turns_covered_by
from ratatoskr.core.credentials.detector import without_keys
from ratatoskr.core.jsontext import JsonObject
from ratatoskr.core.safetext import safe_line
from ratatoskr.share.export.html_wire import Rows, label_of_kind, stretches_data
from ratatoskr.share.export.outline import name_of
from ratatoskr.timeline.context import describe_origin, label_of, preview
from ratatoskr.timeline.request import TurnRequest
from ratatoskr.timeline.sources import describe_source
from ratatoskr.timeline.timeline import Kind, Timeline
from ratatoskr.timeline.versions import paired_lines, shortened

_EXCERPT_WIDTH = 240
_MOST_PATHS_OF_A_KIND = 20  # a path may read a whole request, and a fault may come in each of 1,000 turns
_NEIGHBOURS = 2  # parts of the request on each side of the one at fault


def findings_data(timeline: Timeline, findings: list[Finding], rows: Rows) -> Iterator[JsonObject]:
    ranks = {
        id(finding): (kind, rank) for kind, group in enumerate(alike(findings)) for rank, finding in enumerate(group)
    }
    for index, finding in enumerate(findings):
        kind, rank = ranks[id(finding)]
        data = _facts(timeline, finding) | _links(timeline, finding, rows) | {"like": kind}
        if rank < _MOST_PATHS_OF_A_KIND:
            data |= _path(timeline, path_of(timeline, findings, index, file=name_of(timeline)))
        yield data


def _facts(timeline: Timeline, finding: Finding) -> JsonObject:
    plain = ("code", "severity", "title", "evidence", "cause", "count", "turn", "turns")
    has_versions = finding.blame is not None and finding.blame.versions is not None
    is_only_a_url = not has_versions and finding.position >= 0 and timeline.kinds[finding.position] == Kind.REQUEST
    return {name: getattr(finding, name) for name in plain} | {
        "advice": advice_of(finding),
        "causedBy": finding.caused_by,
        "excerpt": [] if is_only_a_url else _lines(excerpt(timeline, finding, _EXCERPT_WIDTH)),
    }


def _links(timeline: Timeline, finding: Finding, rows: Rows) -> JsonObject:
    blame, origin = finding.blame, finding.blame.origin if finding.blame else None
    request = timeline.turns[finding.turn].position if blame and finding.turn is not None else None
    named = () if finding.position == request else _named_entries(timeline, finding)
    return {
        "at": rows.exact(finding.position),
        "request": None if request is None else rows.exact(request),
        "pointer": safe_line(blame.pointer) if blame else "",
        "rows": [(words, row) for words, position in named if (row := rows.exact(position)) is not None],
        "origin": _origin(timeline, finding, rows),
        "covers": [
            turn for turn in turns_covered_by(finding) if turn not in (finding.turn, origin.turn if origin else None)
        ],
    }


def _origin(timeline: Timeline, finding: Finding, rows: Rows) -> JsonObject | None:
    if not (finding.blame and finding.blame.origin) or (position := origin_of(timeline, finding)) is None:
        return None
    origin = replace(finding.blame.origin, position=position)
    return {"words": describe_origin(timeline, origin), "turn": origin.turn, "at": rows.nearest(position)}


def _named_entries(timeline: Timeline, finding: Finding) -> Iterator[tuple[str, int]]:
    """Yield the words of each link to the wire, with the position of the very entry that they name."""
    if finding.position < 0:
        return
    kind = Kind(timeline.kinds[finding.position])
    if kind != Kind.EVENT:
        yield f"{label_of_kind(kind)} {describe_event(timeline, finding)}".strip(), finding.position
    if finding.event is not None:
        yield f"event {finding.event}", timeline.events[finding.event]


def _path(timeline: Timeline, path: FindingPath) -> JsonObject:
    finding, source, proof = path.finding, path.source, path.proof
    data: JsonObject = {}
    if source:
        line = _lines(source_excerpt(source, finding, _EXCERPT_WIDTH))
        data["source"] = {"place": safe_line(describe_source(source)), "line": line}
    if path.text:
        data["text"] = _text(path.text)
    if proof:
        data["proof"] = {"purpose": proof.purpose, "command": proof.command}
    if finding.blame and finding.turn is not None:
        is_missing = finding.blame.versions is not None and finding.blame.versions.after is None
        request = timeline.turns[finding.turn].request
        data["neighbours"] = _neighbours(request, finding.blame.pointer, is_missing=is_missing)
    return data


def _text(text: TextAtFault) -> JsonObject:
    return {
        "before": text.before_title,
        "after": text.after_title,
        "summary": text.summary,
        "short": stretches_data(shortened(text.stretches)),
        "lines": [stretches_data(line) for line in paired_lines(text.stretches)],
    }


def _neighbours(request: TurnRequest, pointer: str, *, is_missing: bool) -> tuple[list[str], list[str]]:
    """Describe the parts before and after the one at fault, or around the place where a missing one belongs."""
    elements = request.elements
    blamed = [index for index, element in enumerate(elements) if _overlap(element.pointer, pointer)]
    if not (pointer and blamed):
        return [], []

    def described(index: int) -> str:
        digest = request.digest(index)
        return safe_line(without_keys(f"{elements[index].pointer} · {label_of(digest)} · {preview(digest)}"))

    start, end = blamed[0], blamed[0] if is_missing else blamed[-1] + 1
    before, after = range(max(start - _NEIGHBOURS, 0), start), range(end, min(end + _NEIGHBOURS, len(elements)))
    return list(map(described, before)), list(map(described, after))


def _overlap(pointer: str, other: str) -> bool:
    """Whether one of two pointers lies inside the other."""
    return f"{pointer}/".startswith(f"{other}/") or f"{other}/".startswith(f"{pointer}/")


def _lines(lines: list[ExcerptLine]) -> list[list[str]]:
    """Split each line into what is before its mark, the mark and what is after it."""
    return [
        [line.text[: line.marked[0]], line.text[slice(*line.marked)], line.text[line.marked[1] :]]
        if line.marked
        else [line.text]
        for line in lines
    ]
