"""Point out a tool that failed, which a framework hides from all but the model."""

import re

from ratatoskr.analysis.check.rule import FindingKind, RunRule
from ratatoskr.core import jsontext
from ratatoskr.dialects.facts import ToolResult
from ratatoskr.timeline.turn import ToolCallView, Turn

TOOL_FAILED = FindingKind(
    "tool-failed", "outcome", "note", "a tool's result is an error",
    "The tool raised, and the application gave the error to the model.", "See what the model made of it.",
    persists=True,
)  # fmt: skip

_FAILURE = re.compile(r"(?i)\W{0,3}(error|exception|traceback|failed|an error)\b")


def has_failed(outcome: ToolResult | ToolCallView) -> bool:
    """Most APIs have no flag for it, so the result's first words count too."""
    return outcome.failed or bool(_FAILURE.match(jsontext.display(outcome.result)))


class FailedTools(RunRule):
    def request(self, turn: Turn, position: int) -> None:
        parent = turn.continues
        for call in parent.calls(position) if parent else ():
            if call.answered_in == turn.number and (result := call.result.at(position)) and has_failed(result):
                evidence = f"{call.name.at(position)} gave {jsontext.dumps(jsontext.display(result.result)[:200])}"
                self.findings.add(TOOL_FAILED, evidence, turn.position, known=position)
