"""Find tool calls whose arguments are not a JSON object."""

import json

from ratatoskr.analysis.check.rule import FindingKind, TurnRule
from ratatoskr.core import jsontext
from ratatoskr.core.safetext import safe_line
from ratatoskr.dialects.finishes import finish_meaning
from ratatoskr.timeline.stream import Stream
from ratatoskr.timeline.turn import ToolCall, Turn

BROKEN_TOOL_ARGUMENTS = FindingKind(
    "broken-tool-arguments", "content", "error", "a tool call's arguments are not a JSON object",
    "The model wrote bad JSON, or the server's tool parser lost, repeated or joined fragments.",
    "Turn on strict or grammar-constrained tool calls, and check that the tool parser matches the model.",
    when={
        "limit": ("The reply was stopped, by the token limit or a filter, while the model was writing the call.",
                  "Raise the limit, and look at the finish reason before running a tool."),
    },
    manual="It is a note if a limit or a filter stopped the reply, and not reported if an error or a cancel did.",
    follows_unread=True, injected_by=("repeat",),
)  # fmt: skip

_FRAGMENTS_COMPARED, _SHORTEST_RESENT = 3, 2


class BrokenArguments(TurnRule):
    """Waits for the reply's end, since only the finish reason tells a broken call from one that was stopped."""

    def terminal(self, position: int) -> None:
        self._check(position)

    def close(self, stream: Stream, position: int) -> None:
        if not self.turn.is_over(position):
            self._check(position, stream.number)

    def _check(self, position: int, ending: int | None = None) -> None:
        for call in self.turn.calls():
            raw = call.arguments.at(position)
            fault, is_unfinished, second_value = _fault_in(raw)
            if not fault or _takes_free_text(self.turn, call, raw, position):
                continue
            finishes = [(at, reason) for at, reason in self.turn.finish.upto(position) if at >= call.position]
            ended = call.ended if call.ended is not None and call.ended <= position else None
            status = self.turn.status_at(position)
            if ended is None and not finishes and status != "done":
                continue  # the stream was cut, cancelled or failed, which is the thing to report
            if status == "cancelled" or (status == "error" and is_unfinished):
                continue  # agent frameworks end every open call before they report an error
            where = ended or (finishes[0][0] if finishes else call.arguments.position_of(len(raw) - 1))
            if offset := _resent_from(call, raw) or second_value:
                where = call.arguments.position_of(offset)
            evidence = f"{call.name.at(position) or 'a call'}: {fault}"
            reason = finishes[-1][1] if finishes else ""
            if finish_meaning(reason).is_short:
                evidence += f" (finish reason: {reason})"
                self.findings.add(BROKEN_TOOL_ARGUMENTS, evidence, where, known=position, severity="note", case="limit")
            else:
                self.findings.add(BROKEN_TOOL_ARGUMENTS, evidence, where, known=position, ending=ending)


def _fault_in(raw: str) -> tuple[str, bool, int | None]:
    """What is wrong with these arguments, if anything; whether they only stop short; where a second value starts."""
    try:
        value = jsontext.loads(raw) if raw.strip() else None
    except json.JSONDecodeError as error:
        if error.pos >= len(raw.rstrip()) or error.msg.startswith("Unterminated"):
            return f"they stop short: {'…' * (len(raw) > 60)}{safe_line(raw[-60:])}", True, None
        second = error.pos if error.msg == "Extra data" else None
        what = "more follows the first value" if second else error.msg.removesuffix(" at")
        around = safe_line(raw[max(error.pos - 50, 0) : error.pos + 20])
        return f"{what} at character {error.pos}: {around}", False, second
    except ValueError as error:
        return str(error), False, None
    fault = f"they are a JSON string, as if encoded twice: {safe_line(raw, 60)}" if isinstance(value, str) else ""
    return fault, False, None


def _resent_from(call: ToolCall, raw: str) -> int | None:
    """The offset of a fragment that resends all before it."""
    ends = call.arguments.ends[:_FRAGMENTS_COMPARED]
    return next((end for end in ends if end >= _SHORTEST_RESENT and raw.startswith(raw[:end], end)), None)


def _takes_free_text(turn: Turn, call: ToolCall, raw: str, position: int) -> bool:
    """Whether the arguments need not be JSON: a vendor's tool may take code, and a profile does not say."""
    if call.freeform:
        return True
    return (call.vendor or not turn.dialect_at(position).has_json_arguments) and not raw.lstrip().startswith('{"')
