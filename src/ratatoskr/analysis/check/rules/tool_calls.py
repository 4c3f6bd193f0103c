"""Find tool calls whose arguments are not a JSON object."""

import json
from typing import NamedTuple

from ratatoskr.analysis.check.kinds import FindingKind
from ratatoskr.analysis.check.rule import TurnRule
from ratatoskr.core import jsontext
from ratatoskr.core.safetext import safe_line
from ratatoskr.dialects.finishes import finish_meaning
from ratatoskr.timeline.stream import Stream
from ratatoskr.timeline.turn import ToolCall, Turn

BROKEN_TOOL_ARGUMENTS = FindingKind(
    code="broken-tool-arguments",
    group="content",
    severity="error",
    title="a tool call's arguments are not a JSON object",
    explanation="""
        The application cannot parse the arguments, so it cannot run the tool. If the call stays in the history, many
        servers refuse every later request.

        It is a note if a limit or a filter stopped the reply. It is not reported if the reply failed or was
        cancelled.
    """,
    example="""
        request
          tools: tide
          user: When is high tide in Oban?
        reply
          call c1: tide {'port': 'Oban'}    <-- JSON needs double quotes
    """,
    cause="The model wrote bad JSON, or the server's tool parser lost, repeated or joined fragments.",
    advice="Turn on strict or grammar-constrained tool calls, and check that the tool parser matches the model.",
    when={
        "limit": (
            "A token limit or a content filter stopped the reply while the model was writing the call.",
            "Raise the output limit, and check the finish reason before you run a tool.",
        ),
    },
    follows_unread=True,
    injected_by=("repeat",),
)

_FRAGMENTS_COMPARED = 3
_SHORTEST_RESENT = 2  # characters


class _Fault(NamedTuple):
    """What is wrong with a call's arguments."""

    words: str  # they follow "the arguments for tide"
    is_unfinished: bool = False  # they only stop short
    second_value_at: int | None = None


class BrokenArguments(TurnRule):
    """Waits for the reply's end, since only the finish reason tells a broken call from one that was stopped."""

    def terminal(self, position: int) -> None:
        self._check(position)

    def close(self, stream: Stream, position: int) -> None:
        if not self.turn.is_over(position):
            self._check(position, ending=stream.number)

    def _check(self, position: int, ending: int | None = None) -> None:
        for call in self.turn.calls():
            raw = call.arguments.at(position)
            fault = _fault_in(raw)
            if fault and not _takes_free_text(self.turn, call, raw, position):
                self._report(call, fault, position, ending)

    def _report(self, call: ToolCall, fault: _Fault, position: int, ending: int | None) -> None:
        finishes = [(at, reason) for at, reason in self.turn.finish.upto(position) if at >= call.position]
        ended = call.ended if call.ended is not None and call.ended <= position else None
        if self._was_interrupted(fault, position, has_ended=ended is not None or bool(finishes)):
            return
        raw = call.arguments.at(position)
        if offset := _resent_from(call, raw) or fault.second_value_at:
            where = call.arguments.position_of(offset)
        elif ended:
            where = ended
        else:
            where = finishes[0][0] if finishes else call.arguments.position_of(len(raw) - 1)
        evidence = f"the arguments for {call.name.at(position) or 'a tool'} {fault.words}"
        reason = finishes[-1][1] if finishes else ""
        if finish_meaning(reason).is_short:
            evidence += f" (finish reason: {reason})"
            self.findings.add(BROKEN_TOOL_ARGUMENTS, evidence, where, known=position, severity="note", case="limit")
        else:
            self.findings.add(BROKEN_TOOL_ARGUMENTS, evidence, where, known=position, ending=ending)

    def _was_interrupted(self, fault: _Fault, position: int, *, has_ended: bool) -> bool:
        """Whether the stream was cut, cancelled or failed during the call. Then that is the thing to report."""
        status = self.turn.status_at(position)
        if not has_ended:
            return status != "done"
        # Agent frameworks end every open call before they report an error.
        return status == "cancelled" or (status == "error" and fault.is_unfinished)


def _fault_in(raw: str) -> _Fault | None:
    try:
        value = jsontext.loads(raw) if raw.strip() else None
    except json.JSONDecodeError as error:
        if error.pos >= len(raw.rstrip()) or error.msg.startswith("Unterminated"):
            ellipsis = "…" if len(raw) > 60 else ""
            return _Fault(f"are incomplete: {ellipsis}{safe_line(raw[-60:])}", is_unfinished=True)
        second = error.pos if error.msg == "Extra data" else None
        what = "more follows the first value" if second else error.msg.removesuffix(" at")
        around = safe_line(raw[max(error.pos - 50, 0) : error.pos + 20])
        return _Fault(f"do not parse ({what} at character {error.pos}): {around}", second_value_at=second)
    except ValueError as error:
        return _Fault(f"do not parse: {error}")
    if isinstance(value, str):
        return _Fault(f"are a JSON string, as if encoded twice: {safe_line(raw, 60)}")
    return None


def _resent_from(call: ToolCall, raw: str) -> int | None:
    """The offset of a fragment that resends all before it."""
    ends = call.arguments.ends[:_FRAGMENTS_COMPARED]
    return next((end for end in ends if end >= _SHORTEST_RESENT and raw.startswith(raw[:end], end)), None)


def _takes_free_text(turn: Turn, call: ToolCall, raw: str, position: int) -> bool:
    """Whether the arguments need not be JSON: a vendor's tool may take code, and a profile does not say."""
    if call.freeform:
        return True
    return (call.vendor or not turn.dialect_at(position).has_json_arguments) and not raw.lstrip().startswith('{"')
