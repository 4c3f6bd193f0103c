"""Find a request that carries on from a reply without a result for each of its calls."""

from ratatoskr import jsontext
from ratatoskr.check.rule import FindingKind, RunRule
from ratatoskr.dialects import vendors
from ratatoskr.dialects.facts import Ask
from ratatoskr.timeline.timeline import Timeline
from ratatoskr.timeline.turn import ToolCall, Turn

TOOL_WITHOUT_RESULT = FindingKind(
    "tool-without-result", "grammar", "warning", "a tool call gets no result",
    "The tool raised, timed out or was skipped, and nothing was sent in its place.",
    "Answer every call, with an error result if need be. Model APIs reject a history with an unanswered call.",
    follows_unread=True,
)  # fmt: skip

_TURNS_LOOKED_BACK = 4  # other conversations may lie between a call and its result
_SHORTEST_TELLING_ID = 6


class MissingResults(RunRule):
    def request(self, turn: Turn, position: int) -> None:
        timeline = self.timeline
        if not turn.asked[0][1].new:
            return
        for earlier in timeline.turns[max(turn.number - _TURNS_LOOKED_BACK, 0) : turn.number]:
            calls = [part for part in earlier.parts if type(part) is ToolCall and not part.vendor]
            owed = [call for call in calls if call.position < position and call.result.at(position) is None]
            if not owed or earlier.status_at(position) != "done" or (ask := timeline.ask(turn.streams[0])) is None:
                continue
            answers_another = any(call.result and call.result[0][0] == position for call in calls)
            carries_on = answers_another or _carries_on(timeline, earlier, turn, ask)
            body = b"" if carries_on else turn.streams[0].request_body()
            answered = {message.result.key or message.result.name for message in ask.messages if message.result}
            for call in owed:
                call_id, name = call.id.at(position) or "", call.name.at(position) or ""
                is_quoted = len(call_id) >= _SHORTEST_TELLING_ID and jsontext.dumps(call_id).encode() in body
                is_answered = call_id in answered if call_id else not answers_another and bool(answered & {name, ""})
                if (carries_on or is_quoted) and not is_answered:
                    named = f"{name} ({call_id})" if call_id else name
                    evidence = f"this request carries on from turn {earlier.number}, but has no result for {named}"
                    self.findings.add(TOOL_WITHOUT_RESULT, evidence, turn.position, known=position)


def _carries_on(timeline: Timeline, earlier: Turn, turn: Turn, ask: Ask) -> bool:
    """Whether `ask` names the reply of `earlier`, or repeats its request and adds the assistant's answer."""
    previous_id = vendors.continued_reply(ask.parameters)
    if previous_id and earlier.events and (first := timeline.entry(earlier.events[0]).item):
        return jsontext.dumps(previous_id).encode() in first.data
    before = earlier.asked.at(turn.position)
    if earlier.number != turn.number - 1 or before is None or not before.new:
        return False
    count = before.resent + len(before.new)
    following = ask.messages[count - 1 : count + 1]
    return len(following) == 2 and following[0] == before.new[-1] and following[1].role == "assistant"
