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
    title="the application sent something different from the good run",
    explanation="""
        This is the first place where your application gave the model different input than in the run that worked: a
        setting, a tool, the prompt or a tool's result. When a run that used to work fails, the first changed input is
        the best suspect.

        It is reported only with `--against`. It is a note if the user's question differs, or if a result has the same
        form with different values.
    """,
    example="""
        (a run that worked)
        request
          temperature: 0
          user: When is high tide?
        reply
          assistant: At noon.
        (the run that is checked)
        request
          temperature: 2    <-- this was 0
          user: When is high tide?
        reply
          assistant: At moon.
    """,
    cause="The model, the route or a parameter was changed, perhaps by a new version of a library.",
    advice=_UNDO,
    when={
        "tool": (
            "A tool was added, removed or described differently, which changes what the model chooses to do.",
            _UNDO,
        ),
        "prompt": ("The system prompt was edited, or a value that is inserted into it differs.", _UNDO),
        "question": (
            "The run was given a different task, or the same task in different words.",
            "Compare two runs of the same task.",
        ),
        "result": (
            "The tool's code, its data or the service behind it has changed.",
            "Call the tool directly with the same arguments, and compare what it returns.",
        ),
    },
    shows_bytes=False,
)
_LOOK_BEFORE = "Read this turn and the one before it. Then change the prompt or the tool so that this cannot happen."
ACTION_UNEXPECTED = FindingKind(
    code="action-unexpected",
    group="comparison",
    severity="warning",
    title="the run takes an action that no good run took",
    explanation="""
        The model called a tool that changes something, such as one that books, sends or deletes, in a way that none
        of the good runs did. The run may look successful and still have done harm.

        It is reported only with `--against`, and only for the first such action.
    """,
    example="""
        (a run that worked)
        request
          tools: book_berth
          user: Is berth 7 free?
        reply
          assistant: Yes, it is.
        (the run that is checked)
        request
          tools: book_berth
          user: Is berth 7 free?
        reply
          call c1: book_berth {"berth": 7}    <-- nobody asked for a booking
    """,
    cause="The model chose an action that the task did not call for, and nothing stopped it.",
    advice=_LOOK_BEFORE,
    when={
        "arguments": ("The model chose the right tool, but gave it different arguments.", _LOOK_BEFORE),
        "repeated": (
            "The model did not realise that the first call had succeeded, or a retry ran the tool again.",
            "Make the result say plainly that the action was done, or give the action an idempotency key.",
        ),
    },
    shows_bytes=False,
)
ACTION_MISSING = FindingKind(
    code="action-missing",
    group="comparison",
    severity="warning",
    title="the run leaves out an action that every good run took",
    explanation="""
        Every good run called a tool that changes something, such as one that books, sends or deletes, and this run
        did not. The task is probably not done, whatever the model's last message says.

        It is reported only with `--against`, and only for the first such action.
    """,
    example="""
        (a run that worked)
        request
          user: Book berth 7.
        reply
          call c1: book_berth {"berth": 7}
        (the run that is checked)
        request
          user: Book berth 7.
        reply
          assistant: It is booked.    <-- but no tool was called
    """,
    cause="The run ended too early, or the model decided against the action, or it only claimed to have done it.",
    advice="Read the last turns, to see what the model knew when it should have acted.",
    when={
        "failed": (
            "The model made the call, but the tool failed, and no later attempt succeeded.",
            "Start from the tool's error.",
        ),
    },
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
