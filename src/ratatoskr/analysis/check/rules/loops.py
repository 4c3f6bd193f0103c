"""Find text, calls and answers that go round in circles."""

import re
from collections import deque

from msgspec import Struct

from ratatoskr.analysis.check.findings import Blame, Findings
from ratatoskr.analysis.check.kinds import FindingKind
from ratatoskr.analysis.check.rule import RunRule
from ratatoskr.core import jsontext
from ratatoskr.core.jsondiff import common_prefix_length
from ratatoskr.core.jsontext import Json
from ratatoskr.dialects.facts import Severity
from ratatoskr.dialects.finishes import finish_meaning
from ratatoskr.dialects.normalise import without_volatile_text
from ratatoskr.timeline.digests import DISTINCTIVE, hash_of
from ratatoskr.timeline.request import Change, TurnRequest
from ratatoskr.timeline.stamped import GrowingText
from ratatoskr.timeline.turn import ToolCall, ToolCallView, Turn, TurnView, has_failed, text_of

TEXT_LOOP = FindingKind(
    code="text-loop",
    group="outcome",
    severity="warning",
    title="the model repeats itself",
    explanation="""
        The reply ends with the same words over and over. A model in this state usually goes on until it reaches the
        output limit, so you wait and pay for a useless answer.

        It is a note if the model soon stopped by itself.
    """,
    example="""
        request
          user: When is high tide?
        reply
          assistant: «Check the tide table.  × 30»
          finish_reason: length
    """,
    cause=(
        "The model is stuck. "
        "The usual reasons are greedy sampling, a wrong chat template, heavy quantisation or a full context."
    ),
    advice=(
        "Use the sampling settings that the model's maker recommends, or a presence penalty, "
        "and check the chat template."
    ),
)
CALL_LOOP = FindingKind(
    code="call-loop",
    group="outcome",
    severity="warning",
    title="the agent is stuck in a loop",
    explanation="""
        The agent makes the same tool calls and gets the same results, keeps calling a tool that fails in the same
        way, or gives the same answer to a new question. It spends tokens without making progress, and a tool with
        side effects repeats them.
    """,
    example="""
        request
          tools: tide
          user: When is high tide?
        reply
          call c1: tide {"port": "Oban"}
        request
          tools: tide
          (the conversation so far)
          result c1: No data yet.
        reply
          call c2: tide {"port": "Oban"}
        request
          tools: tide
          (the conversation so far)
          result c2: No data yet.
        reply
          call c3: tide {"port": "Oban"}
        request
          tools: tide
          (the conversation so far)
          result c3: No data yet.
        reply
          call c4: tide {"port": "Oban"}
    """,
    cause="The model does not see the tool's result, or the result does not help it.",
    advice="Check that the result reaches the model (`ratatoskr context`), and set a limit on the number of turns.",
    when={
        "failing": (
            "The tool keeps failing, and its error does not tell the model what to do differently.",
            "Fix the tool, or make its error message say what to try next.",
        ),
        "forgot": (
            "The application sends only the latest call and result, so the model forgets what it has already done.",
            "Send every call and result since the user's question.",
        ),
        "standstill": (
            "The call and its result are never added to the history, so the model is asked the same thing again.",
            "Add both to the history before the next request.",
        ),
        "frozen": (
            "The history has stopped growing, as when a query takes the oldest messages and not the newest.",
            "Check the order and the limit with which the history is loaded.",
        ),
        "hand-off": (
            "Each agent hands the conversation to the other, because neither thinks that the request is its job.",
            "Say in the prompts who handles such a request, and limit the number of hand-offs.",
        ),
        "twins": (
            "The model, or the server's tool parser, put the same call into one reply twice.",
            "Run identical calls only once.",
        ),
        "answer": (
            "A cache or a gateway returned the previous reply to a new question.",
            "Check that its cache key includes the latest message.",
        ),
    },
    persists=True,
)

_FEWEST_REPEATS = 4
_MANY_REPEATS = 12
_LAST_PARTS = 3  # of a reply, in which a loop is looked for
# These are characters.
_SEARCHED_TAIL = 20_000
_PROBE = 24  # the end of a text, which is searched for earlier in it
_SHORTEST_LOOP = 200
_SHORT_RESULT = 2000  # in which a time or an id is not news

_MOST_PROBES = 32
_LONGEST_CYCLE = 4  # rounds of calls
_FAILURES = 3  # in a row
_HANDS_OFF = re.compile(r"(?i)transfer_?(?:back_)?to|hand_?off")
_EXIT_STATUS = re.compile(r"(?i)\bexit\w* (?:with )?(?:code|status):? \d+\W*$")
_LONGEST_BARE_STATUS = 50  # characters


class TextLoops(RunRule):
    def replied(self, turn: Turn, view: TurnView, position: int) -> None:
        parts = turn.standing(position)[-_LAST_PARTS:]
        was_stopped = finish_meaning(view.finish_reason).is_short or view.status in ("cut", "cancelled")
        for part in parts:
            self._check(text_of(part), view, position, was_stopped=was_stopped and part is parts[-1])

    def _check(self, text: GrowingText, view: TurnView, position: int, *, was_stopped: bool) -> None:
        length = text.length_at(position)
        if length < _SHORTEST_LOOP:
            return
        tail = text.slice(max(length - _SEARCHED_TAIL, 0), length)
        found = _repetition(tail)
        if not found and was_stopped:  # a loop may count as it goes
            found = _repetition(re.sub(r"\d", "0", tail), letters=20)
        if not found:
            return
        period, span = found
        piece = tail[-span:][: min(period, 60)]
        # A test or a person may well ask for a text that repeats, but not for one that breaks into a loop.
        is_trapped = span // period >= _MANY_REPEATS and " " in piece.strip() and length - span >= DISTINCTIVE
        ran_to_a_limit = was_stopped and view.finish_reason
        self.findings.add(
            TEXT_LOOP,
            f"{jsontext.dumps(piece)} is repeated {span // period:,} times in a row",
            text.position_of(length - span + period),
            known=position,
            severity="warning" if is_trapped or ran_to_a_limit else "note",
        )


def _repetition(text: str, letters: int = 0) -> tuple[int, int] | None:
    """The period and the length of a repeating end, in which each repeat has at least this many letters."""
    backwards, period = text[::-1], 0
    for _ in range(_MOST_PROBES):
        period = backwards.find(backwards[:_PROBE], period + 1)
        if period < 0:
            return None
        span = period + common_prefix_length(backwards, backwards[period:])
        if span >= max(_SHORTEST_LOOP, _FEWEST_REPEATS * period):
            return (period, span) if sum(map(str.isalpha, backwards[:period])) >= letters else None
    return None


class _Round(Struct, kw_only=True):
    """A turn's calls, with hashes by which to compare them with other turns'."""

    calls: list[ToolCall]
    of_calls: int  # their names and arguments
    of_all: int  # those, and their results
    of_failures: int | None  # their names and results, if all of them failed


class CallLoops(RunRule):
    def __init__(self, findings: Findings) -> None:
        super().__init__(findings)
        self._rounds: dict[int, deque[_Round]] = {}  # by thread, since a person last spoke

    def replied(self, turn: Turn, view: TurnView, position: int) -> None:
        calls = [call for call in turn.calls(position) if not call.vendor]
        self._check_equal_calls(calls, view, position)
        lineage, request = turn.lineage.at(position), turn.request_at(position)
        if lineage is None or (request and request.held_by == "none"):
            return
        if lineage.repeats:
            self._check_standstill(turn, view, position)
            self._check_frozen(turn, position)
            return
        rounds = self._rounds.setdefault(lineage.thread.number, deque(maxlen=_LONGEST_CYCLE * _FEWEST_REPEATS))
        parent = lineage.continues
        if answered := _calls_answered_by(turn, parent, position):
            self._add_round(rounds, answered, turn, position)
            self._check_new_calls(rounds, calls, turn, view, position)
        else:
            rounds.clear()
            self._check_answer(turn, view, parent, position)
        for call in calls:  # an agent's own stream holds its results too
            if call.answered_in is None and call.result.at(position):
                self._add_round(rounds, [call], turn, position)

    def _check_equal_calls(self, calls: list[ToolCall], view: TurnView, position: int) -> None:
        seen: set[int] = set()
        for call, made in zip(calls, view.tool_calls, strict=True):
            key = hash_of([made.name, made.arguments])
            if key in seen:
                evidence = f"the reply calls {made.name} twice with the same arguments"
                severity: Severity = "warning" if made.arguments else "note"
                self.findings.add(CALL_LOOP, evidence, call.position, known=position, case="twins", severity=severity)
                return
            seen.add(key)

    def _check_standstill(self, turn: Turn, view: TurnView, position: int) -> None:
        """The same request again and again, though each reply asks for a tool. An evaluation forces its call."""
        earlier: Turn | None = turn
        for _ in range(_FEWEST_REPEATS):
            if earlier is None or earlier.status_at(position) != "done" or not earlier.calls(position):
                return
            earlier = earlier.repeats
        if view.tool_calls and not turn.request.demands.tool_choice:
            evidence = f"the same request was sent {_FEWEST_REPEATS} times, and each reply called a tool"
            self.findings.add(CALL_LOOP, evidence, turn.position, known=position, case="standstill")

    def _check_frozen(self, turn: Turn, position: int) -> None:
        """A chat that grew turn by turn, and then sends one request again and again, though each is answered."""
        same = [turn]
        while len(same) < _FEWEST_REPEATS and (earlier := same[-1].repeats) and earlier.is_over(same[-1].position):
            same.append(earlier)
        first = same[-1]
        has_grown = first.continues is not None and first.continues.continues is not None and not first.repeats
        are_answered = all(one.status_at(position) == "done" and not one.calls(position) for one in same)
        if len(same) == _FEWEST_REPEATS and has_grown and are_answered:
            evidence = (
                f"the conversation grew until turn {first.number}, and that request has now been sent {len(same)} times"
            )
            self.findings.add(CALL_LOOP, evidence, turn.position, known=position, case="frozen")

    def _check_new_calls(
        self, rounds: deque[_Round], calls: list[ToolCall], turn: Turn, view: TurnView, position: int
    ) -> None:
        """Find a call whose result the model has had three times in a row, or has just been made to forget."""
        if not (calls and turn.request.is_parsed):
            return
        of_calls, name, at = _hash_of_calls(view.tool_calls), calls[0].name.at(position) or "", calls[0].position
        needed = _FEWEST_REPEATS - 1
        last = list(rounds)[-needed:]
        alike = [earlier for earlier in last if (earlier.of_calls, earlier.of_all) == (of_calls, last[0].of_all)]
        if len(alike) == needed:
            evidence = f"{name} is called again, after {needed} calls with the same arguments and result"
            case = "" if last[0].of_failures is None else "failing"
            self.findings.add(CALL_LOOP, evidence, at, known=position, case=case, earlier_turns=_turns_of(last))
        elif len(rounds) > 1 and rounds[-2].of_calls == of_calls:
            source = rounds[-2].calls[0].turn
            if change := _dropped_call(turn.request, source):
                evidence = (
                    f"{name} is called again as in turn {source}, whose call and result were dropped from the history"
                )
                blame = Blame(turn.request.pointer(change), change.origin)
                self.findings.add(CALL_LOOP, evidence, at, known=position, case="forgot", blame=blame)

    def _add_round(self, rounds: deque[_Round], calls: list[ToolCall], turn: Turn, position: int) -> None:
        """Add calls that have their results, and report them if they keep failing or complete a cycle."""
        rounds.append(_round_of(calls, position))
        keeps_failing, cycle = _keeps_failing(rounds), _cycle_in(rounds)
        if not (keeps_failing or cycle):
            return
        first = calls[0].view(position)
        at = calls[0].position if calls[0].turn == turn.number else turn.position
        result = jsontext.dumps(jsontext.display(first.result)[:80])
        if keeps_failing:
            evidence = f"{first.name} has failed {_FAILURES} times in a row with {result}"
            earlier = _turns_of(list(rounds)[-_FAILURES:])
            self.findings.add(CALL_LOOP, evidence, at, known=position, case="failing", earlier_turns=earlier)
        elif cycle:
            period, repeats = cycle
            names = ", then ".join(step.calls[0].name.at(position) or "" for step in list(rounds)[-period:])
            evidence = f"the model called {names} {repeats} times with the same arguments and result: {result}"
            earlier = _turns_of(list(rounds)[-period * repeats :])
            case = "hand-off" if period > 1 and _HANDS_OFF.search(first.name) else ""
            self.findings.add(CALL_LOOP, evidence, at, known=position, case=case, earlier_turns=earlier)

    def _check_answer(self, turn: Turn, view: TurnView, parent: Turn | None, position: int) -> None:
        if parent and len(view.text) >= 2 * DISTINCTIVE and turn.dialect_at(position).provider:
            before = parent.view(position)
            if before.text == view.text and before.prompt != view.prompt:
                evidence = f"the answer is exactly the same as in turn {parent.number}, though the prompt is different"
                self.findings.add(CALL_LOOP, evidence, self.end_of(turn, position), known=position, case="answer")


def _calls_answered_by(turn: Turn, parent: Turn | None, position: int) -> list[ToolCall]:
    return [call for call in parent.calls(position) if call.answered_in == turn.number] if parent else []


def _turns_of(rounds: list[_Round]) -> list[int]:
    return [step.calls[0].turn for step in rounds]


def _round_of(calls: list[ToolCall], position: int) -> _Round:
    views = [call.view(position) for call in calls]
    results = [jsontext.display(view.result) for view in views]
    if views[0].arguments:  # a tool with no arguments may be a clock
        results = [without_volatile_text(result) if len(result) < _SHORT_RESULT else result for result in results]
    of_calls = _hash_of_calls(views)
    of_failures = hash_of(list(map(_failure_of, views))) if all(map(has_failed, views)) else None
    return _Round(calls=calls, of_calls=of_calls, of_all=hash((of_calls, *results)), of_failures=of_failures)


def _failure_of(call: ToolCallView) -> list[Json]:
    """A bare exit status does not show that two commands failed alike: a search that finds nothing has one too."""
    result = jsontext.display(call.result)
    is_only_a_status = len(result) <= _LONGEST_BARE_STATUS and _EXIT_STATUS.search(result)
    return [call.name, call.result, call.arguments if is_only_a_status else None]


def _hash_of_calls(views: list[ToolCallView]) -> int:
    return hash_of([[view.name, view.arguments] for view in views])


def _keeps_failing(rounds: deque[_Round]) -> bool:
    latest = rounds[-1].of_failures
    return latest is not None and [step.of_failures for step in rounds][-_FAILURES:].count(latest) == _FAILURES


def _cycle_in(rounds: deque[_Round]) -> tuple[int, int] | None:
    """The period and the repeats of a cycle with which the rounds end. A longer cycle needs one repeat fewer."""
    hashes = [step.of_all for step in rounds]
    for period in range(1, _LONGEST_CYCLE + 1):
        repeats = _FEWEST_REPEATS if period == 1 else _FEWEST_REPEATS - 1
        if hashes[-period * repeats :] == hashes[-period:] * repeats:
            return period, repeats
    return None


def _dropped_call(request: TurnRequest, source: int) -> Change | None:
    """A call that the turn `source` made, and that this request no longer holds."""
    for change in request.dropped():
        if change.was and change.was.kind == "call" and change.origin.turn == source:
            return change
    return None
