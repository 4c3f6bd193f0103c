"""Lead from a finding to a line of the user's code. Every kind of finding comes through `source_of`.

A finding depends on nothing that came after it, but the places of prompts and tools are stored when the run ends. So a
rule says only what its finding is about, and the line is looked up when the finding is shown.
"""

from ratatoskr.analysis.check.findings import Blame, Finding
from ratatoskr.core.jsondiff import common_prefix_length
from ratatoskr.core.records import Frame
from ratatoskr.dialects.elements import Element
from ratatoskr.timeline.request import TurnRequest
from ratatoskr.timeline.sources import Sources
from ratatoskr.timeline.timeline import Timeline
from ratatoskr.timeline.turn import Turn


def source_of(timeline: Timeline, finding: Finding) -> Frame | None:
    """Return the first of these that is known.

    1. The line that the rule named, such as the one that raised an exception.
    2. The definition of the tool that the finding is about.
    3. The line in which the blamed part of the request is written.
    4. The line that made the request.
    """
    sources = timeline.program.sources
    turn = None if finding.turn is None else timeline.turns[finding.turn]
    source = finding.source or sources.of_tool(finding.tool)
    if turn and not source:
        blamed = _source_of_blamed(sources, turn.request, finding.blame) if finding.blame else None
        source = blamed or turn.site
    return sources.with_text(source) if source else None


def source_of_text(timeline: Timeline, turn: Turn, pointer: str, offset: int) -> Frame | None:
    """Return the line that a place in a request comes from, or else the line that made the request."""
    blame = Blame(pointer, offset=offset)
    return _source_of_blamed(timeline.program.sources, turn.request, blame) or turn.site


def _source_of_blamed(sources: Sources, request: TurnRequest, blame: Blame) -> Frame | None:
    """A message that is lost, moved or altered is the fault of the code that sends the history, not of its own text."""
    is_missing = blame.versions is not None and blame.versions.after is None
    element = None if is_missing or not sources else _element_at(request, blame.pointer)
    if element is None or (blame.offset is None and element.role != "system"):
        return None
    if element.kind == "result":
        calls = (digest for digest in reversed(request.digests) if digest.kind == "call" and digest.id == element.id)
        return sources.of_tool(element.name or next((call.name for call in calls), ""))
    return sources.of_element(element, _first_difference(element, blame) if blame.offset is None else blame.offset)


def _element_at(request: TurnRequest, pointer: str) -> Element | None:
    return next((element for element in request.elements if f"{pointer}/".startswith(f"{element.pointer}/")), None)


def _first_difference(element: Element, blame: Blame) -> int | None:
    """Return the offset at which the element stops being what it was, if the finding shows both versions."""
    if not (blame.versions and blame.versions.before and blame.versions.after and isinstance(element.value, str)):
        return None
    before, after = blame.versions.before.strip("…"), blame.versions.after.strip("…")
    start = element.value.find(after)
    return start + common_prefix_length(before, after) if start >= 0 else None
