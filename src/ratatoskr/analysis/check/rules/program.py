"""Find a program that crashed, failed or was stopped."""

import json
import re

from ratatoskr.analysis.check.kinds import FindingKind
from ratatoskr.analysis.check.rule import RunRule
from ratatoskr.core import jsontext
from ratatoskr.core.credentials.detector import without_keys
from ratatoskr.core.records import Raised
from ratatoskr.timeline.outcome import Outcome, headline, outcome_of, stop_signal, turn_in_hand
from ratatoskr.timeline.program import own_frame
from ratatoskr.timeline.turn import Turn

PROGRAM_CRASHED = FindingKind(
    code="program-crashed",
    group="program",
    severity="error",
    title="the program crashed",
    explanation="""
        The command that you recorded ended with an uncaught exception, or a signal killed it. The finding shows the
        traceback, and the reply that the program was handling. If that reply explains the crash, `check` reports it
        first, as the cause.
    """,
    example="""
        request
          user: How high is the tide? Answer with a number.
        reply
          assistant: three
        (the program raises ValueError: could not convert string to float: 'three')
        (the program exits with status 1)
    """,
    cause="The program raised an exception that nothing caught.",
    advice="Start at the innermost line of your own code in the traceback.",
    when={
        "reply": (
            "The program raised an exception that nothing caught. The model's reply may not be what the code expects.",
            "Compare the reply with the line that failed. `ratatoskr rerun` gives the program the same reply again.",
        ),
        "not JSON": (
            "The program parses the model's answer as JSON, and the answer is not valid JSON.",
            "Ask for structured output, such as with `response_format`. Catch this error, and ask the model again.",
        ),
        "reading": (
            "The program raised an exception while it was reading the stream, "
            "probably because of the last event that came.",
            "Make the code that parses or handles events accept that event. A newer SDK may already do so.",
        ),
        "failed request": (
            "A request failed, and the program then raised an exception that nothing caught.",
            "Fix the failed request first. Then decide what the program should do when a request fails.",
        ),
        "signal": (
            "A signal killed the program. SIGKILL often means that memory ran out, and SIGSEGV a bug in native code.",
            "Read its last output with `ratatoskr show FILE --program`, and look in the system's log.",
        ),
    },
)
PROGRAM_FAILED = FindingKind(
    code="program-failed",
    group="program",
    severity="error",
    title="the program failed",
    explanation="""
        The command that you recorded exited with a status other than 0. The run counts as failed even if every
        request succeeded. The program's own output usually says why.
    """,
    example="""
        request
          user: When is high tide?
        reply
          assistant: At noon.
        (the program exits with status 3)
    """,
    cause="The program reported a failure through its exit status, and printed no traceback at the end.",
    advice="Read its output with `ratatoskr show FILE --program`.",
)
PROGRAM_STOPPED = FindingKind(
    code="program-stopped",
    group="program",
    severity="warning",
    title="the program was stopped before it finished",
    explanation="""
        The command that you recorded was interrupted by Ctrl-C or told to stop by a signal, so the recording holds
        only part of a run.

        It is an error if a signal stopped the program in the middle of its work. It is not reported if the program
        handles Ctrl-C and exits with status 0.
    """,
    example="""
        request
          user: When is high tide?
        reply
          assistant: At noon.
        (Ctrl-C stops the program)
    """,
    cause="Someone pressed Ctrl-C, or the output was piped to a command such as `head` that stopped reading.",
    advice="If the program was hanging, its traceback shows where it was waiting.",
    when={
        "told to stop": (
            "`kill`, a supervisor or a time limit told the program to stop. That is how a server normally ends.",
            "If it was meant to stop, there is nothing to fix. If it was hanging, see what it did last.",
        ),
        "at work": (
            "The program was told to stop in the middle of a turn or a tool call, perhaps by a time limit.",
            "See what it was waiting for in that turn.",
        ),
    },
)
UNCAUGHT_EXCEPTION = FindingKind(
    code="uncaught-exception",
    group="program",
    severity="warning",
    title="a thread, a task or a child process crashed",
    explanation="""
        An exception was never caught, but it did not end the whole program. The program may exit with status 0
        although some of its work was not done.

        It is a note in a process that sent no request, such as a script that a coding agent ran.
    """,
    example="""
        request
          user: How high is the tide? Answer with a number.
        reply
          assistant: three
        (a thread raises ValueError: could not convert string to float: 'three')
        (the program exits with status 0)
    """,
    cause="An exception ended one part of the program, and the rest carried on.",
    advice="Start at the innermost line of your own code in the traceback. The work of that part was not done.",
)

_QUOTED_CHARACTERS = 80
_MASKED_BYTES = 4000  # at the end of a body, which are searched for keys before some are quoted
_PLACE_IN_JSON = re.compile(r"(?:char|position) (\d{1,9})")
_NAMES_AN_ANSWER = re.compile(r"(?i)reply|answer|content|output|text|message")
_QUOTED_BY_NODE = 10  # characters
_MOST_UNCAUGHT = 50


class ProgramEnd(RunRule):
    def end(self) -> None:
        """Only the end shows which exception the program did not survive."""
        position = self.timeline.last
        outcome = outcome_of(self.timeline, position)
        if outcome:
            self._report(outcome)
        uncaught = [pair for pair in self.timeline.program.exceptions.upto(position) if not pair[1].caught]
        for at, exception in uncaught[:_MOST_UNCAUGHT]:
            if outcome is None or exception is not outcome.exception:
                self._report_survived(exception, at)

    def _report(self, outcome: Outcome) -> None:
        kinds = {"crashed": PROGRAM_CRASHED, "failed": PROGRAM_FAILED, "stopped": PROGRAM_STOPPED}
        is_plain_crash = outcome.status == "crashed" and not outcome.ending.signal
        what = headline(outcome.exception) if outcome.exception and is_plain_crash else f"it {outcome.words}"
        case = _case_of_stop(outcome) if outcome.status == "stopped" else _case_of_crash(outcome)
        describe = {"reading": _with_last_event, "not JSON": _with_json_fault}.get(case, _with_reply)
        self.findings.add(
            kinds[outcome.status],
            describe(what, outcome.turn, outcome.position),
            outcome.position,
            known=outcome.exit_position,
            severity="error" if case == "at work" else None,
            case=case,
            source=own_frame(outcome.exception.frames) if outcome.exception else None,
            turn=outcome.turn,
        )

    def _report_survived(self, exception: Raised, position: int) -> None:
        turn = turn_in_hand(self.timeline, position, exception)
        is_bystander = turn is None and self.timeline.turn_count(position) > 0
        self.findings.add(
            UNCAUGHT_EXCEPTION,
            _with_reply(headline(exception), turn, position),
            position,
            severity="note" if is_bystander else None,
            source=own_frame(exception.frames),
            turn=turn,
        )


def _case_of_stop(outcome: Outcome) -> str:
    """An idle server is meant to be stopped. An agent that is cut off at work must not pass the check."""
    if stop_signal(outcome.ending) not in ("SIGTERM", "SIGHUP"):
        return ""
    turn, position = outcome.turn, outcome.position
    is_at_work = turn and (turn.status_at(position) in ("streaming", "cancelled") or turn.calls(position))
    return "at work" if is_at_work else "told to stop"


def _case_of_crash(outcome: Outcome) -> str:
    if outcome.ending.signal:
        return "signal"
    if outcome.turn is None or outcome.status == "failed":
        return ""
    if _was_left_unread(outcome.turn, outcome.position):
        return "reading"
    if outcome.exception and _failed_to_parse(outcome.exception, outcome.turn.view(outcome.position).text):
        return "not JSON"
    return "failed request" if outcome.turn.status_at(outcome.position) in ("error", "cut") else "reply"


def _was_left_unread(turn: Turn, position: int) -> bool:
    return turn.status_at(position) == "cancelled" and turn.streams_at(position)[-1].size > 0


def _json_fault(text: str) -> json.JSONDecodeError | None:
    try:
        jsontext.loads(text)
    except ValueError as error:
        return error if isinstance(error, json.JSONDecodeError) else None
    return None


def _failed_to_parse(exception: Raised, answer: str) -> bool:
    """Whether a JSON parser gave up at the very place where ours does on the answer, or quotes the answer's start.

    An empty file also fails at character 0, so there the line or the answer must show that JSON was expected of it.
    """
    fault = _json_fault(answer) if answer and "json" in headline(exception).lower() else None
    if fault is None:
        return False
    if place := _PLACE_IN_JSON.search(exception.message):
        line = frame.text if (frame := own_frame(exception.frames)) else ""
        return int(place[1]) == fault.pos and bool(fault.pos or "{" in answer or _NAMES_AN_ANSWER.search(line))
    return answer[:_QUOTED_BY_NODE] in exception.message


def _with_json_fault(what: str, turn: Turn | None, position: int) -> str:
    assert turn
    answer = turn.view(position).text
    fault = _json_fault(answer)
    at = fault.pos if fault else 0
    before, after = (
        without_keys(answer[:at])[-_QUOTED_CHARACTERS // 2 :],
        without_keys(answer[at:])[:_QUOTED_CHARACTERS],
    )
    place = (
        f"has {jsontext.dumps(after)} after {jsontext.dumps(before)}" if at else f"starts with {jsontext.dumps(after)}"
    )
    return f"{what}; the reply of turn {turn.number} {place}"


def _with_last_event(what: str, turn: Turn | None, position: int) -> str:
    assert turn
    stream = turn.streams_at(position)[-1]
    tail = without_keys(stream.body(max(stream.size - _MASKED_BYTES, 0), stream.size).decode("utf-8", "replace"))
    last = tail.rstrip().rpartition("\n\n")[2][-2 * _QUOTED_CHARACTERS :]
    return f"{what}; the reply of turn {turn.number} was left unfinished, after {jsontext.dumps(last)}"


def _with_reply(what: str, turn: Turn | None, position: int) -> str:
    """Add to what happened how the reply in hand went."""
    if turn is None:
        return what
    view = turn.view(position)
    if view.status in ("error", "cut"):
        return f"{what}; turn {turn.number} had failed"
    if view.tool_calls:
        return f"{what}; the reply of turn {turn.number} calls {', '.join(call.name for call in view.tool_calls)}"
    if text := " ".join(view.text[: 2 * _QUOTED_CHARACTERS].split()):
        ellipsis = "…" if len(text) > _QUOTED_CHARACTERS else ""
        return f'{what}; the reply of turn {turn.number} was "{text[:_QUOTED_CHARACTERS]}{ellipsis}"'
    return what
