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
    title="a filter stopped the reply",
    cause=(
        "The vendor blocked the prompt or the output. The status is still 200, so clients show an empty or cut answer."
    ),
    advice=(
        "Branch on the finish reason. Remove what set the filter off, or use another model; a plain retry seldom helps."
    ),
    mark=r'"(?:\w*_reason|\w*Reason|reason)"\s*:\s*("[^"]*")',
)
GENERATION_FAILED = FindingKind(
    code="generation-failed",
    group="content",
    severity="warning",
    title="the finish reason says that the reply failed",
    cause="The server gave up on the model's output. The status is still 200, so clients take it for an answer.",
    advice=(
        "Treat it as an error, run none of its calls, and retry. If calls keep failing, simplify the tools' schemas."
    ),
    mark=REPLY_FILTERED.mark,
)
FOREIGN_FINISH_REASON = FindingKind(
    code="foreign-finish-reason",
    group="grammar",
    severity="warning",
    title="the finish reason is not one of this API's",
    cause="A gateway passes on its upstream's word. Typed clients reject it, and others miss the call or the limit.",
    advice="Translate it to one of the API's own reasons.",
    manual="A note for another word for a plain stop.",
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
        evidence = f"it finishes with {quoted(reason)}: {meaning.gloss}"
        severity: Severity | None = None
        if meaning.kind == "filter":
            kind = REPLY_FILTERED
        elif meaning.kind == "failure":
            if meaning == finish_meaning("error") and self.turn.error.at(position):  # the error itself says more
                return
            kind = GENERATION_FAILED
        elif expected and reason not in expected:
            kind = FOREIGN_FINISH_REASON
            evidence = f"it is {quoted(reason)}, where clients expect {', '.join(expected[:4])} and the like"
            severity = "note" if reason in _PLAIN_STOPS else None
        else:
            return
        where = self.turn.finish.position_at(position)
        self.findings.add(kind, evidence, where, known=position, severity=severity, ending=ending)
