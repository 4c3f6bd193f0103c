"""Judge the reason that a reply gives for finishing."""

from ratatoskr.analysis.check.rule import FindingKind, TurnRule
from ratatoskr.dialects.facts import Severity
from ratatoskr.dialects.finishes import finish_meaning
from ratatoskr.dialects.grammar import quoted
from ratatoskr.timeline.stream import Stream

REPLY_FILTERED = FindingKind(
    "reply-filtered", "content", "warning", "a filter stopped the reply",
    "The vendor blocked the prompt or the output. The status is still 200, so clients show an empty or cut answer.",
    "Branch on the finish reason. Remove what set the filter off, or use another model; a plain retry seldom helps.",
    mark=r'"(?:\w*_reason|\w*Reason|reason)"\s*:\s*("[^"]*")',
)  # fmt: skip
GENERATION_FAILED = FindingKind(
    "generation-failed", "content", "warning", "the finish reason says that the reply failed",
    "The server gave up on the model's output. The status is still 200, so clients take it for an answer.",
    "Treat it as an error, run none of its calls, and retry. If calls keep failing, simplify the tools' schemas.",
    mark=REPLY_FILTERED.mark,
)  # fmt: skip
FOREIGN_FINISH_REASON = FindingKind(
    "foreign-finish-reason", "grammar", "warning", "the finish reason is not one of this API's",
    "A gateway passes on its upstream's word. Typed clients reject it, and others miss the call or the limit.",
    "Translate it to one of the API's own reasons.",
    manual="A note for another word for a plain stop.", mark=REPLY_FILTERED.mark,
)  # fmt: skip


class FinishReason(TurnRule):
    """Waits for the reply's end, as a later reason replaces an earlier one."""

    def terminal(self, position: int) -> None:
        self._check(position)

    def close(self, stream: Stream, position: int) -> None:
        if not self.turn.is_over(position):
            self._check(position, stream.number)

    def _check(self, position: int, ending: int | None = None) -> None:
        if not (reason := self.turn.finish.at(position)):
            return
        meaning, own = finish_meaning(reason), self.turn.dialect_at(position).finish_reasons
        kind, evidence = FOREIGN_FINISH_REASON, f"it finishes with {quoted(reason)}: {meaning.gloss}"
        severity: Severity | None = None
        if meaning.kind == "filter":
            kind = REPLY_FILTERED
        elif meaning.kind == "failure":
            kind = GENERATION_FAILED
            if meaning == finish_meaning("error") and self.turn.error.at(position):  # which says more
                return
        elif own and reason not in own:
            evidence = f"it is {quoted(reason)}, where clients expect {', '.join(own[:4])} and the like"
            severity = "note" if reason in ("eos", "eos_token", "stop_sequence") else None
        else:
            return
        where = self.turn.finish.position_at(position)
        self.findings.add(kind, evidence, where, known=position, severity=severity, ending=ending)
