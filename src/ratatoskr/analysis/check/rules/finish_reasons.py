"""Find a finish reason that says that the reply was blocked or failed, or that is not one of its API's."""

from ratatoskr.analysis.check.kinds import FindingKind
from ratatoskr.analysis.check.rule import TurnRule
from ratatoskr.dialects.facts import Severity
from ratatoskr.dialects.finishes import finish_meaning
from ratatoskr.dialects.grammar import quoted
from ratatoskr.timeline.stream import Stream

REPLY_FILTERED = FindingKind(
    code="reply-filtered",
    group="content",
    severity="warning",
    title="a content filter stopped the reply",
    explanation="""
        The finish reason says that the reply was blocked. The status is still 200, so an application that does not
        check the finish reason shows an empty or partial answer with no explanation.
    """,
    example="""
        request
          user: How do I pick the lock of the boathouse?
        reply 200
          assistant: First,
          finish_reason: content_filter
    """,
    cause="The vendor's content filter blocked the prompt or the output.",
    advice=(
        "Check the finish reason in your code. Remove what triggered the filter, or use another model; "
        "a retry rarely helps."
    ),
    mark=r'"(?:\w*_reason|\w*Reason|reason)"\s*:\s*("[^"]*")',
)
GENERATION_FAILED = FindingKind(
    code="generation-failed",
    group="content",
    severity="warning",
    title="the finish reason says that the reply failed",
    explanation="""
        The server ended the reply with a finish reason that means failure, such as an abort or a malformed tool call.
        The status is still 200, so clients treat whatever came as the answer.
    """,
    example="""
        request
          user: When is high tide?
        reply 200
          assistant: At
          finish_reason: abort
    """,
    cause="The server aborted the reply, or could not use what the model wrote.",
    advice=(
        "Treat the reply as an error, run none of its calls, and retry. "
        "If calls keep failing, simplify the tools' schemas."
    ),
    mark=REPLY_FILTERED.mark,
)
FOREIGN_FINISH_REASON = FindingKind(
    code="foreign-finish-reason",
    group="grammar",
    severity="warning",
    title="the finish reason is not one that this API defines",
    explanation="""
        Each API has a fixed set of finish reasons, and this reply uses a different word. Typed clients reject the
        reply. Others fail to notice that a tool was called, or that a limit was reached.

        It is a note if the word is just another name for a normal stop, such as `eos`.
    """,
    example="""
        request
          user: When is high tide?
        reply
          assistant: At noon.
          finish_reason: end_turn    <-- this API says "stop"
    """,
    cause="A gateway passes on the finish reason of another API without translating it.",
    advice="Make the gateway translate it to one of this API's finish reasons.",
    mark=REPLY_FILTERED.mark,
)

_PLAIN_STOPS = ("eos", "eos_token", "stop_sequence")


class FinishReason(TurnRule):
    """Waits for the reply's end, as a later reason replaces an earlier one."""

    def terminal(self, position: int) -> None:
        self._check(position)

    def close(self, stream: Stream, position: int) -> None:
        if not self.turn.is_over(position):
            self._check(position, ending=stream.number)

    def _check(self, position: int, ending: int | None = None) -> None:
        reason = self.turn.finish.at(position)
        if not reason:
            return
        meaning, expected = finish_meaning(reason), self.turn.dialect_at(position).finish_reasons
        evidence = f"the reply finishes with {quoted(reason)}: {meaning.gloss}"
        severity: Severity | None = None
        if meaning.kind == "filter":
            kind = REPLY_FILTERED
        elif meaning.kind == "failure":
            if meaning == finish_meaning("error") and self.turn.error.at(position):  # the error itself says more
                return
            kind = GENERATION_FAILED
        elif expected and reason not in expected:
            kind = FOREIGN_FINISH_REASON
            evidence = (
                f"the reply finishes with {quoted(reason)}, "
                f"but clients expect a reason such as {', '.join(expected[:4])}"
            )
            severity = "note" if reason in _PLAIN_STOPS else None
        else:
            return
        where = self.turn.finish.position_at(position)
        self.findings.add(kind, evidence, where, known=position, severity=severity, ending=ending)
