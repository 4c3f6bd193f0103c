"""Writes Markdown for an issue tracker. Recorded text is always code, so it cannot become a link, image or mention."""

import re
from collections.abc import Iterator

from ratatoskr.analysis.check.answer import in_one_sentence
from ratatoskr.analysis.check.checker import Checker
from ratatoskr.analysis.check.findings import Finding, describe_event
from ratatoskr.analysis.check.path import depth_of, path_of
from ratatoskr.analysis.check.sources import source_of
from ratatoskr.core import units
from ratatoskr.core.safetext import safe, safe_line
from ratatoskr.share.export.outline import Deltas, about, findings_of, is_folded, name_of, sections_by_turn
from ratatoskr.share.export.selection import ExportJob, Warn, is_whole
from ratatoskr.timeline.describe import describe_request, describe_response, turn_summary
from ratatoskr.timeline.outcome import last_words, outcome_of
from ratatoskr.timeline.sections import TurnSection, title_of
from ratatoskr.timeline.sources import describe_source
from ratatoskr.timeline.timeline import Timeline
from ratatoskr.timeline.turn import Turn
from ratatoskr.timeline.versions import as_word_diff, shortened


def export(job: ExportJob) -> None:
    with job.opened() as (timeline, turns):
        job.write(markdown(timeline, turns, job.warn))


def markdown(timeline: Timeline, turns: list[Turn], warn: Warn) -> Iterator[str]:
    paragraphs = [f"# {_inline(name_of(timeline))}", _inline(about(timeline, turns))]
    if findings := findings_of(timeline, turns, Checker(timeline)):
        if findings[0].severity != "note":
            paragraphs += _cause(timeline, findings)
        paragraphs += ["## Findings", "\n".join(_listed(timeline, findings, finding) for finding in findings)]
    yield "\n\n".join(paragraphs) + "\n"
    for turn, sections in sections_by_turn(timeline, turns):
        yield from (f"\n{paragraph}\n" for paragraph in (*_heading(timeline, turn), *_sections(sections)))
    outcome = outcome_of(timeline, timeline.last)
    if outcome and (is_whole(timeline, turns) or outcome.turn in turns):
        yield f"\n## The program\n\n{_inline(outcome.sentence)}\n"
        if detail := last_words(timeline, outcome.position):
            yield f"\n{_fenced(safe(detail))}\n"


def _cause(timeline: Timeline, findings: list[Finding]) -> Iterator[str]:
    """Yield the path from the first finding to its fix."""
    path = path_of(timeline, findings, 0, file=name_of(timeline))
    yield "## The cause"
    yield _inline(in_one_sentence(path.finding))
    if path.source:
        yield f"**Source** {_inline(describe_source(path.source))}"
        if path.source.text:
            yield _fenced(safe(path.source.text))
    if path.text and path.text.before_title:
        yield f"**What changed** {_inline(f'[-{path.text.before_title}-] {{+{path.text.after_title}+}}')}"
        yield _fenced(as_word_diff(shortened(path.text.stretches)))
    yield f"**Why** {_inline(path.finding.cause)}"
    yield f"**Try** {_inline(path.advice)}"
    if path.proof:
        yield f"{path.proof.purpose}:"
        yield _fenced(path.proof.command)


def _listed(timeline: Timeline, findings: list[Finding], finding: Finding) -> str:
    """Return a finding's line of the list, indented beneath its cause."""
    source = source_of(timeline, finding)
    places = [
        "" if finding.turn is None else f"turn {finding.turn}",
        describe_event(timeline, finding),
        _inline(describe_source(source)) if source else "",
    ]
    indent, where = "  " * depth_of(findings, finding), "".join(f", {place}" for place in places if place)
    return f"{indent}- **{finding.severity}** {_inline(finding.code)}{where}: {_inline(finding.message)}"


def _heading(timeline: Timeline, turn: Turn) -> Iterator[str]:
    yield f"## Turn {turn.number}: {turn.status_at(timeline.last)}"
    lines = []
    for stream in turn.streams:
        if stream.request.method:
            answer = f" → {_inline(describe_response(stream.response))}" if stream.response else ""
            lines.append(_inline(describe_request(stream.request)) + answer)
    lines.append(_inline(" · ".join([*title_of(turn, timeline.last), *turn_summary(timeline, turn, timeline.last)])))
    if turn.phases:
        lines.append(" → ".join(_inline(phase) for _, phase in turn.phases))
    yield "\n".join(f"- {line}" for line in lines)


def _sections(sections: list[tuple[TurnSection, Deltas]]) -> Iterator[str]:
    for section, deltas in sections:
        label = f"**{section.kind.capitalize()}** {_inline(section.name) if section.name else ''}".rstrip()
        text = safe("".join(text for _, text in deltas)).rstrip("\n")
        if is_folded(section):
            summary = f"<summary>{section.kind.capitalize()}, {units.size(len(text.encode()))}</summary>"
            yield from (f"<details>{summary}", _fenced(text), "</details>")
        else:
            yield label
            if text:
                yield _fenced(text)


def _fenced(text: str) -> str:
    fence = _backticks_beyond(text, 3)
    return f"{fence}text\n{text}\n{fence}"


def _inline(text: str) -> str:
    text = safe_line(text)
    ticks, padding = _backticks_beyond(text, 1), " " if "`" in text or not text else ""
    return f"{ticks}{padding}{text}{padding}{ticks}"


def _backticks_beyond(text: str, fewest: int) -> str:
    return "`" * max([fewest, *(len(ticks) + 1 for ticks in re.findall("`+", text))])
