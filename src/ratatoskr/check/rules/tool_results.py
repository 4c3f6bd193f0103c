"""Find a request that carries on from a reply without a result for each of its calls."""

from ratatoskr.check.rule import FindingKind, RunRule
from ratatoskr.timeline.turn import Turn

TOOL_WITHOUT_RESULT = FindingKind(
    "tool-without-result", "grammar", "warning", "a tool call gets no result",
    "The tool raised, timed out or was skipped, and nothing was sent in its place.",
    "Answer every call, with an error result if need be. Model APIs reject a history with an unanswered call.",
    follows_unread=True,
)  # fmt: skip


class MissingResults(RunRule):
    def request(self, turn: Turn, position: int) -> None:
        earlier = turn.lineage[0][1].continues
        if not (earlier and turn.asked[0][1].new and earlier.status_at(position) == "done"):
            return
        for call in earlier.calls():
            if not call.vendor and call.position < position and call.result.at(position) is None:
                call_id, name = call.id.at(position) or "", call.name.at(position) or ""
                named = f"{name} ({call_id})" if call_id else name
                evidence = f"this request carries on from turn {earlier.number}, but has no result for {named}"
                self.findings.add(TOOL_WITHOUT_RESULT, evidence, turn.position, known=position)
