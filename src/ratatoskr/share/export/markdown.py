"""Writes Markdown for an issue tracker. Recorded text is always code, so it cannot become a link, image or mention."""

import re
from collections.abc import Iterator

from ratatoskr.analysis.check.sources import source_of
from ratatoskr.core.safetext import safe, safe_line
from ratatoskr.share.export.outline import about, findings_of, name_of, page_sections
from ratatoskr.share.export.selection import ExportJob, Warn, is_whole
from ratatoskr.timeline.describe import describe_request, describe_response, turn_summary
from ratatoskr.timeline.outcome import last_words, outcome_of
from ratatoskr.timeline.sections import title_of
from ratatoskr.timeline.sources import describe_source
from ratatoskr.timeline.timeline import Timeline
from ratatoskr.timeline.turn import Turn


def export(job: ExportJob) -> None:
    with job.opened() as (timeline, turns):
        job.write(markdown(timeline, turns, job.warn))


def markdown(timeline: Timeline, turns: list[Turn], warn: Warn) -> Iterator[str]:
    paragraphs = [f"# {_inline(name_of(timeline))}", _inline(about(timeline, turns))]
    if findings := findings_of(timeline, turns):
        paragraphs.append("## Findings")
        lines = []
        for report in findings:
            places = [f"{name} {n}" for name, n in (("turn", report.turn), ("event", report.event)) if n is not None]
            if source := source_of(timeline, report):
                places.append(_inline(describe_source(source)))
            where = "".join(f", {place}" for place in places)
            lines.append(f"- **{report.severity}** {_inline(report.code)}{where}: {_inline(report.message)}")
        paragraphs.append("\n".join(lines))
    yield "\n\n".join(paragraphs) + "\n"
    yield from (f"\n{paragraph}\n" for turn in turns for paragraph in _turn(timeline, turn))
    outcome = outcome_of(timeline, timeline.last)
    if outcome and (is_whole(timeline, turns) or outcome.turn in turns):
        yield f"\n## The program\n\n{_inline(outcome.sentence)}\n"
        if detail := last_words(timeline, outcome.position):
            yield f"\n{_fenced(safe(detail))}\n"


def _turn(timeline: Timeline, turn: Turn) -> Iterator[str]:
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
    for section, deltas in page_sections(timeline, turn):
        yield f"**{section.kind.capitalize()}** {_inline(section.name) if section.name else ''}".rstrip()
        if text := safe("".join(text for _, text in deltas)).rstrip("\n"):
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
