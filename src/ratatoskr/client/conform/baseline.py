"""Compare the shape of a trial's turn with that of a turn recorded earlier."""

from ratatoskr.analysis.diff.shape import shape_differences
from ratatoskr.analysis.diff.turns import ComparedTurn
from ratatoskr.client.conform.results import Judgement
from ratatoskr.core import units
from ratatoskr.core.errors import RatatoskrError
from ratatoskr.timeline.timeline import Timeline

_MOST_DIFFERENCES = 20


def baseline_in(timeline: Timeline, prompt: str | None) -> ComparedTurn:
    """Of the turns that ended well: one with this prompt, else one that called a tool, else the first."""
    whole = [view for view in timeline.view() if view.status == "done" and view.events and len(view.streams) == 1]
    if not whole:
        raise RatatoskrError(f"--against: {timeline.reader.name} has no streamed turn that ended well")
    best = max(whole, key=lambda view: (prompt is not None and view.prompt == prompt, bool(view.tool_calls)))
    return ComparedTurn(timeline, timeline.turns[best.turn])


def prompt_of(baseline: ComparedTurn) -> str | None:
    return baseline.turn.view(baseline.timeline.last).prompt


def shape_row(baseline: ComparedTurn, now: ComparedTurn | None) -> Judgement:
    name = f"turn {baseline.turn.number} of {baseline.timeline.reader.name}"
    if now is None or not now.turn.events:
        return Judgement("shape", "unproved", f"no turn streamed, so none was compared with {name}")
    # A model may think and call tools in any order, so only the events and their fields count.
    found = [each for each in shape_differences(baseline, now) if each.kind != "order"]
    if not found:
        return Judgement("shape", "ok", f"the same events and fields as {name}")
    details = [f"{each.kind} {each.where}: was {each.a or 'absent'}, is {each.b or 'absent'}" for each in found]
    seen = f"{units.counted(len(found), 'difference')} from {name}"
    return Judgement("shape", "mismatch", seen, details[:_MOST_DIFFERENCES])
