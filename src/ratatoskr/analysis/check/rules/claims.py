"""Hold a final answer to what the tools did since the question."""

import re
from collections.abc import Iterator
from itertools import islice

from ratatoskr.analysis.check.kinds import FindingKind
from ratatoskr.analysis.check.parcels import Parcel, Piece
from ratatoskr.analysis.check.rule import RunRule
from ratatoskr.core import jsontext
from ratatoskr.core.credentials.detector import without_keys
from ratatoskr.dialects.facts import Severity
from ratatoskr.timeline.turn import ToolCallView, Turn, TurnView, has_failed

ANSWER_UNFOUNDED = FindingKind(
    code="answer-unfounded",
    group="outcome",
    severity="warning",
    title="the answer is not backed by what the tools did",
    explanation="""
        The model says that it did something for which it has a tool, but it never called that tool. Or it answers as
        if all were well, though every call since the question failed. The user believes an answer that nothing
        supports.

        It is a note if the model answers from a result that is marked as truncated. Claims are recognised only in
        English.
    """,
    example="""
        request
          tools: book_berth
          user: Book berth 7.
        reply
          assistant: I have booked it.    <-- but book_berth was never called
    """,
    cause="The model made up the outcome. It called no tool, so nothing was done.",
    advice="Force the call with `tool_choice`, or check that the tool ran before you show the answer.",
    when={
        "failed": (
            "Every tool call failed, and the model answered from memory without saying so.",
            "Fix the failure that the result names. Make the model retry, or tell the user, when a tool fails.",
        ),
        "cut": (
            "The application truncated the tool's result, and the model may have made up the rest.",
            "Raise the limit on results, or tell the model how to read the rest and that it must not guess.",
        ),
    },
    persists=True,
)

_VERBS = {
    "added": "add", "booked": "book", "canceled": "cancel", "cancelled": "cancel", "created": "create",
    "deleted": "delete", "edited": "edit", "refunded": "refund", "removed": "remove", "saved": "save",
    "scheduled": "schedule", "sent": "send", "submitted": "submit", "transferred": "transfer", "updated": "update",
}  # fmt: skip
_CLAIM = re.compile(
    rf"(?i)\b(?:I(?:.ve| have)(?: now| just| successfully)?|(?:has|have) been successfully) ({'|'.join(_VERBS)})\b"
)
_HEDGES = re.compile(
    r"(?i)n.t\b|\bno\b|\bnot\b|unfortunat|apolog|issue|trouble|however|instead|\?|den(?:y|ied)|reject|declin|block"
)
_TRUNCATED = re.compile(r"(?i)[\[(<][^\n\])>]{0,40}truncated")
_MOST_ROUNDS = 8
_READ = 2000  # characters of an answer
_SHORTEST_ANSWER = 8  # words; a shorter one asserts too little
_SHOWN = 120


class UnfoundedAnswers(RunRule):
    def replied(self, turn: Turn, view: TurnView, position: int) -> None:
        request = turn.request_at(position)
        if request is None or not request.dialect.provider or turn.forwards or request.demands.json:
            return
        if view.status != "done" or view.tool_calls or view.vendor_tool_calls or not view.text.strip():
            return
        answer, calls = view.text[:_READ], list(islice(_calls_since_the_question(turn, position), _MOST_ROUNDS))
        severity: Severity | None = None
        if not calls:
            case, evidence = "", _claim_without_a_call(turn, answer)
        elif all(map(has_failed, calls)):
            case, evidence = "failed", _silence_about(calls[0], answer)
        else:
            case, evidence, severity = "cut", _cut_result(calls[0]), "note"
        if evidence:
            at, tool = self.end_of(turn, position), calls[0].name if calls else ""
            self.findings.add(ANSWER_UNFOUNDED, evidence, at, known=position, case=case, severity=severity, tool=tool)


def _calls_since_the_question(turn: Turn, position: int) -> Iterator[ToolCallView]:
    """Yield the latest first."""
    while parent := turn.continues:
        answered = [call for call in parent.calls(position) if call.answered_in == turn.number]
        if not answered:
            return
        yield from (call.view(position) for call in reversed(answered))
        turn = parent


def _claim_without_a_call(turn: Turn, answer: str) -> str:
    """An earlier call may be what the answer speaks of, so the whole conversation must have none."""
    claim = _CLAIM.search(answer)
    if claim is None or turn.request.held_by != "resent":
        return ""
    verb = _VERBS[claim[1].lower()]
    tool = next((name for name in turn.request.tools if re.search(rf"(?:\A|[\W_]){verb}(?![a-z])", name)), None)
    if tool is None or turn.request.has("call") or "```" in answer:
        return ""
    return f"the answer says {_quoted(answer[claim.start() :])}, but {tool} was never called"


def _silence_about(failed: ToolCallView, answer: str) -> str:
    result = jsontext.display(failed.result)
    admits = _HEDGES.search(answer) or Parcel([Piece("", "text", answer)]).admits(result)
    if admits or len(answer.split()) < _SHORTEST_ANSWER:
        return ""
    return f"{failed.name} returned {_quoted(result)}, but the answer is {_quoted(answer)}"


def _cut_result(call: ToolCallView) -> str:
    result = jsontext.display(call.result)
    mark = _TRUNCATED.search(result[:_SHOWN]) or _TRUNCATED.search(result[-_SHOWN:])
    return f"the last result, from {call.name}, is marked {_quoted(mark[0][1:])}" if mark else ""


def _quoted(text: str) -> str:
    return jsontext.dumps(" ".join(without_keys(text[: 20 * _SHOWN]).split())[:_SHOWN])
