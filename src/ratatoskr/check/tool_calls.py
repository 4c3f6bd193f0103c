"""Rules about tool calls: their arguments, and the results that the client owes."""

import json

from ratatoskr import jsontext
from ratatoskr.check.findings import Findings
from ratatoskr.dialects import vendors
from ratatoskr.dialects.facts import Ask
from ratatoskr.safetext import safe_line
from ratatoskr.timeline.timeline import Timeline
from ratatoskr.timeline.turn import ToolCall, Turn

_UNFINISHED = "they stop short"
_TURNS_LOOKED_BACK = 4  # other conversations may lie between a call and its result
_SHORTEST_TELLING_ID = 6
_FRAGMENTS_COMPARED, _SHORTEST_RESENT = 3, 2


def check_arguments(findings: Findings, turn: Turn, position: int, ending: int | None = None) -> None:
    """Run once the reply is over, since only its finish reason tells a broken call from one that was stopped."""
    for call in turn.calls():
        raw = call.arguments.at(position)
        fault = _fault_in(raw)
        if fault is None or _takes_free_text(turn, call, raw, position):
            continue
        finishes = [(at, reason) for at, reason in turn.finish.upto(position) if at >= call.position]
        ended = call.ended if call.ended is not None and call.ended <= position else None
        if ended is None and not finishes and turn.status_at(position) != "done":
            continue  # the stream was cut, cancelled or failed, which is the thing to report
        status = turn.status_at(position)
        if status == "cancelled" or (status == "error" and fault.startswith(_UNFINISHED)):
            continue  # agent frameworks end every open call before they report an error
        where = ended or (finishes[0][0] if finishes else call.arguments.position_of(len(raw) - 1))
        if (offset := _second_start(call, raw)) is not None:
            where = call.arguments.position_of(offset)
        evidence = f"{call.name.at(position) or 'a call'}: {fault}"
        reason = finishes[-1][1] if finishes else ""
        if vendors.stopped_short(reason):
            evidence += f" (finish reason: {reason})"
            findings.add("broken-tool-arguments", evidence, where, known=position, severity="note", case="limit")
        else:
            findings.add("broken-tool-arguments", evidence, where, known=position, ending=ending)


def _fault_in(raw: str) -> str | None:
    if not raw.strip():
        return None
    try:
        value = jsontext.loads(raw)
    except json.JSONDecodeError as error:
        around = safe_line(raw[max(error.pos - 50, 0) : error.pos + 20])
        if error.pos >= len(raw.rstrip()) or error.msg.startswith("Unterminated"):
            return f"{_UNFINISHED}: {'…' * (len(raw) > 60)}{safe_line(raw[-60:])}"
        what = "more follows the first value" if error.msg == "Extra data" else error.msg.removesuffix(" at")
        return f"{what} at character {error.pos}: {around}"
    except ValueError as error:
        return str(error)
    if isinstance(value, str):
        return f"they are a JSON string, as if encoded twice: {safe_line(raw, 60)}"
    return None


def _second_start(call: ToolCall, raw: str) -> int | None:
    """The offset of a fragment that resends all before it, or of a second value."""
    for end in call.arguments.ends[:_FRAGMENTS_COMPARED]:
        if end >= _SHORTEST_RESENT and raw.startswith(raw[:end], end):
            return end
    try:
        jsontext.loads(raw)
    except json.JSONDecodeError as error:
        return error.pos if error.msg == "Extra data" else None
    except ValueError:
        pass
    return None


def _takes_free_text(turn: Turn, call: ToolCall, raw: str, position: int) -> bool:
    """A custom tool takes any text, a vendor's may take code, and a profile does not say."""
    if call.freeform:
        return True
    return (call.vendor or not turn.dialect_at(position).has_json_arguments) and not raw.lstrip().startswith('{"')


def check_results_sent(findings: Findings, turn: Turn) -> None:
    """A request that carries on from a reply must hold a result for each call in it."""
    timeline = findings.timeline
    position, asked = turn.asked[0]
    if not asked.new:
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
                findings.add("tool-without-result", evidence, turn.position, known=position)


def _carries_on(timeline: Timeline, earlier: Turn, turn: Turn, ask: Ask) -> bool:
    previous_id = vendors.continued_reply(ask.parameters)
    if previous_id and earlier.events and (first := timeline.entry(earlier.events[0]).item):
        return jsontext.dumps(previous_id).encode() in first.data
    before = earlier.asked.at(turn.position)
    if earlier.number != turn.number - 1 or before is None or not before.new:
        return False
    count = before.resent + len(before.new)
    following = ask.messages[count - 1 : count + 1]
    return len(following) == 2 and following[0] == before.new[-1] and following[1].role == "assistant"
