"""Report how a run departs from runs that worked. `analysis/baseline` does the comparing."""

from collections.abc import Sequence

from ratatoskr.analysis.baseline import departures
from ratatoskr.analysis.check.findings import Blame, Findings, versions_of
from ratatoskr.analysis.check.kinds import FindingKind
from ratatoskr.timeline.timeline import Timeline

_UNDO = "Undo this change and run again. `ratatoskr diff GOOD FILE` lists any others."
INPUT_CHANGED = FindingKind(
    code="input-changed",
    group="comparison",
    severity="warning",
    title="the application sends something other than in a good run",
    cause="The model, the route or a parameter was changed, perhaps by a new version of a library.",
    advice=_UNDO,
    when={
        "tool": ("A tool was added, removed or described anew, and the model chooses by what it is offered.", _UNDO),
        "prompt": ("The instructions were edited, or something that is put into them differs.", _UNDO),
        "question": ("The run was given another task, or the same one in other words.", "Compare runs of one task."),
        "result": (
            "The tool's code, its data or the service behind it has changed.",
            "Call the tool by itself with the same arguments.",
        ),
    },
    manual=(
        "Only with `--against`, for the first such change. A note for another question, and for a result that has "
        "other values in the same form."
    ),
    shows_bytes=False,
)
_LOOK_BEFORE = "Read this turn and the one before it, and make the prompt or the tool rule it out."
ACTION_UNEXPECTED = FindingKind(
    code="action-unexpected",
    group="comparison",
    severity="warning",
    title="the run changes something that no good run did",
    cause="The model chose an action that the task did not call for, and nothing stopped it.",
    advice=_LOOK_BEFORE,
    when={
        "arguments": ("The model chose the right tool, and gave it other values.", _LOOK_BEFORE),
        "repeated": (
            "The model did not take the first result for success, or a retry ran the tool again.",
            "Make the result say plainly that it was done, or give the action an idempotency key.",
        ),
    },
    manual="Only with `--against`, for the first such action.",
    shows_bytes=False,
)
ACTION_MISSING = FindingKind(
    code="action-missing",
    group="comparison",
    severity="warning",
    title="the run leaves out a change that every good run made",
    cause="The run ended first, or the model decided against it or only said that it was done.",
    advice="Read the last turns, and see what the model knew when it should have acted.",
    when={"failed": ("The model tried, the tool failed, and no later try succeeded.", "Start from the tool's error.")},
    manual="Only with `--against`, for the first such action.",
    shows_bytes=False,
)

_KINDS = {"input": INPUT_CHANGED, "action": ACTION_UNEXPECTED, "omission": ACTION_MISSING}


def report_departures(findings: Findings, good: Sequence[Timeline]) -> None:
    timeline = findings.timeline
    for departure in departures(timeline, good):
        versions = versions_of(departure.before, departure.after)
        findings.add(
            _KINDS[departure.kind],
            departure.evidence,
            departure.position,
            known=timeline.last,
            severity=None if departure.is_sure else "note",
            case="" if departure.case == "setting" else departure.case,
            blame=None if departure.pointer is None else Blame(departure.pointer, versions=versions),
            tool=departure.tool,
        )
