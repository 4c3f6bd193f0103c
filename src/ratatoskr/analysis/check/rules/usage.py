"""Find token counts that cannot be true."""

from ratatoskr.analysis.check.rule import FindingKind, TurnRule
from ratatoskr.core.records import header_value
from ratatoskr.core.wire.headers import STUB_HEADER
from ratatoskr.dialects.tokens import contradiction_in

USAGE_WRONG = FindingKind(
    "usage-wrong", "content", "warning", "the token counts cannot be true",
    "A gateway fills in zeros, counts each event apart, or copies fields from an API that counts otherwise.",
    "Report running totals, as this API defines them. Costs, budgets and a client's compaction depend on them.",
    mark=r'"usage\w*"\s*:\s*(\{[^{}]*)',
)  # fmt: skip

_MOST_CHARACTERS_A_TOKEN = 50


class UsageCounts(TurnRule):
    def terminal(self, position: int) -> None:
        turn = self.turn
        if not (usage := turn.usage.at(position)) or turn.error.at(position):
            return
        head = turn.first_stream.response
        if self.timeline.reader.header.origin == "synthetic" or (head and header_value(head.headers, STUB_HEADER)):
            return  # a script's counts are made up
        tokens = turn.tokens_at(position)
        said = sum(passage.text.length_at(position) for passage in turn.passages("text", position))
        fault = contradiction_in(usage, tokens)
        if tokens.output is not None and said > _MOST_CHARACTERS_A_TOKEN * max(tokens.output, 0.1):
            fault = f"{said:,} characters came, but the output is counted as {tokens.output:,}"
        elif tokens.input == 0 and said:
            fault = "the input is counted as 0"
        if fault:
            self.findings.add(USAGE_WRONG, fault, turn.usage.position_at(position), known=position)
