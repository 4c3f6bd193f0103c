"""Find text, calls and answers that go round in circles."""

import re
from collections import deque
from typing import TYPE_CHECKING

from msgspec import Struct

from ratatoskr.analysis.check.blame import Blame
from ratatoskr.analysis.check.rule import FindingKind, ReplyRule
from ratatoskr.analysis.check.rules.tool_failures import has_failed
from ratatoskr.core import jsontext
from ratatoskr.core.jsondiff import common_prefix_length
from ratatoskr.dialects.facts import Severity
from ratatoskr.dialects.finishes import finish_meaning
from ratatoskr.timeline.digests import DISTINCTIVE, hash_of
from ratatoskr.timeline.request import Origin
from ratatoskr.timeline.stamped import GrowingText
from ratatoskr.timeline.turn import ToolCall, Turn, TurnView, text_of
from ratatoskr.timeline.volatile import steadied

if TYPE_CHECKING:
    from ratatoskr.analysis.check.findings import Findings

TEXT_LOOP = FindingKind(
    "text-loop", "outcome", "warning", "the model repeats itself",
    "Greedy sampling, a wrong template, heavy quantisation or an overfull context has trapped it.",
    "Use the sampling settings that its maker gives, or a presence penalty, and check the template.",
    manual="For an end that repeats at least 4 times over 200 characters. A note if the model soon stopped by itself.",
    explains=("cut-by-limit", "no-answer", "broken-tool-arguments"),
)  # fmt: skip
CALL_LOOP = FindingKind(
    "call-loop", "outcome", "warning", "the agent goes round in circles",
    "The model does not see the result or cannot use it, or the tool choice forces a call on every turn.",
    "Check that the result reaches it (`ratatoskr context`), and limit the turns.",
    when={
        "failing": ("The error does not tell the model what to do differently.", "Mend the tool or its message."),
        "forgot": ("Only the latest call and result are sent.", "Send all since the question."),
        "standstill": ("The call and its result are never added to the history.", "Add both before the next request."),
        "twins": ("The model, or the server's tool parser, gave one call twice.", "Run equal calls only once."),
        "answer": ("A cache or a gateway gives back the previous reply.", "Check its cache key."),
    },
    manual="For calls and results that come round 4 times, a tool that fails alike 3 times, or a repeated answer.",
    persists=True,
)  # fmt: skip

_TAIL, _PROBE, _SHORTEST_LOOP, _FEWEST_REPEATS = 20_000, 24, 200, 4
_LAST_PARTS, _MANY_REPEATS = 3, 12
_LONGEST_CYCLE, _FAILURES = 4, 3
_SHORT_RESULT = 2000  # in which a time or an id is not news


class TextLoops(ReplyRule):
    def replied(self, turn: Turn, view: TurnView, position: int) -> None:
        parts = turn.standing(position)[-_LAST_PARTS:]
        was_stopped = finish_meaning(view.finish_reason).is_short or view.status in ("cut", "cancelled")
        for part in parts:
            self._check(text_of(part), was_stopped and part is parts[-1], view, position)

    def _check(self, text: GrowingText, was_stopped: bool, view: TurnView, position: int) -> None:
        if (length := text.length_at(position)) < _SHORTEST_LOOP:
            return
        tail = text.slice(max(length - _TAIL, 0), length)
        found = _repetition(tail) or (_repetition(re.sub(r"\d", "0", tail), letters=20) if was_stopped else None)
        if found:
            period, span = found
            piece = tail[-span:][: min(period, 60)]
            evidence = f"{jsontext.dumps(piece)} comes {span // period:,} times in a row"
            # A test or a person may well ask for a text that repeats, but not for one that breaks into a loop.
            is_trapped = span // period >= _MANY_REPEATS and " " in piece.strip() and length - span >= DISTINCTIVE
            severity: Severity | None = None if is_trapped or (was_stopped and view.finish_reason) else "note"
            at = text.position_of(length - span + period)
            self.findings.add(TEXT_LOOP, evidence, at, known=position, severity=severity)


def _repetition(text: str, letters: int = 0) -> tuple[int, int] | None:
    """The period and the length of a repeating end, in which each repeat has at least this many letters."""
    backwards, period = text[::-1], 0
    for _ in range(32):
        if (period := backwards.find(backwards[:_PROBE], period + 1)) < 0:
            return None
        span = period + common_prefix_length(backwards, backwards[period:])
        if span >= max(_SHORTEST_LOOP, _FEWEST_REPEATS * period):
            return (period, span) if sum(map(str.isalpha, backwards[:period])) >= letters else None
    return None


class _Round(Struct):
    """A turn's calls, with the results that they got."""

    calls: list[ToolCall]
    asking: int  # a hash of the calls alone
    whole: int
    failure: int | None


class CallLoops(ReplyRule):
    def __init__(self, findings: "Findings") -> None:
        super().__init__(findings)
        self._steps: dict[int, deque[_Round]] = {}  # by thread, since a person last spoke

    def replied(self, turn: Turn, view: TurnView, position: int) -> None:
        calls = [each for each in turn.calls(position) if not each.vendor]
        self._check_twins(calls, view, position)
        lineage, asked = turn.lineage.at(position), turn.request_at(position)
        if lineage is None or (asked and asked.held_by == "none"):
            return
        if lineage.repeats:
            self._check_standstill(turn, view, position)
            return
        steps = self._steps.setdefault(lineage.thread.number, deque(maxlen=_LONGEST_CYCLE * _FEWEST_REPEATS))
        parent = lineage.continues
        answered = [each for each in (parent.calls(position) if parent else []) if each.answered_in == turn.number]
        if answered:
            self._take(steps, _step(answered, position), turn, position)
            self._check_again(steps, calls, turn, position)
        else:
            steps.clear()
            self._check_answer(turn, view, parent, position)
        for call in calls:  # an agent's own stream holds its results too
            if call.answered_in is None and call.result.at(position):
                self._take(steps, _step([call], position), turn, position)

    def _check_twins(self, calls: list[ToolCall], view: TurnView, position: int) -> None:
        firsts: dict[int, int] = {}
        for at, (call, seen) in enumerate(zip(calls, view.tool_calls, strict=True)):
            if firsts.setdefault(hash_of([seen.name, seen.arguments]), at) != at:
                evidence = f"the reply calls {seen.name} twice with the same arguments"
                severity: Severity | None = None if seen.arguments else "note"
                self.findings.add(CALL_LOOP, evidence, call.position, known=position, case="twins", severity=severity)
                return

    def _check_standstill(self, turn: Turn, view: TurnView, position: int) -> None:
        """The same request again and again, though each reply asks for a tool. An evaluation forces its call."""
        earlier: Turn | None = turn
        for _ in range(_FEWEST_REPEATS):
            if earlier is None or earlier.status_at(position) != "done" or not earlier.calls(position):
                return
            earlier = earlier.repeats
        if view.tool_calls and not turn.request.demands.tool_choice:
            evidence = f"the same request has come {_FEWEST_REPEATS} times, each answered with a call"
            self.findings.add(CALL_LOOP, evidence, turn.position, known=position, case="standstill")

    def _check_again(self, steps: deque[_Round], calls: list[ToolCall], turn: Turn, position: int) -> None:
        """A call whose result the model has had three times in a row, or has just been made to forget."""
        if not (calls and turn.request.is_parsed):
            return
        asked, call = _asking(calls, position), calls[0].view(position)
        last = list(steps)[1 - _FEWEST_REPEATS :]
        if len(last) == _FEWEST_REPEATS - 1 and all(
            (each.asking, each.whole) == (asked, last[0].whole) for each in last
        ):
            evidence = f"{call.name} is called again, after {len(last)} times with the same arguments and result"
            case, blame = "failing" * (last[0].failure is not None), self._forcing(turn, last[0])
            self.findings.add(CALL_LOOP, evidence, calls[0].position, known=position, case=case, blame=blame)
        elif len(steps) > 1 and steps[-2].asking == asked:
            source = steps[-2].calls[0].turn
            for change in turn.request.dropped():
                if change.was and change.was.kind == "call" and change.origin.turn == source:
                    evidence = f"{call.name} is called again as in turn {source}, whose call and result were dropped"
                    blame = Blame(turn.request.pointer(change), change.origin)
                    self.findings.add(
                        CALL_LOOP, evidence, calls[0].position, known=position, case="forgot", blame=blame
                    )
                    return

    def _take(self, steps: deque[_Round], step: _Round, turn: Turn, position: int) -> None:
        steps.append(step)
        call, wholes = step.calls[0].view(position), [each.whole for each in steps]
        at = step.calls[0].position if step.calls[0].turn == turn.number else turn.position
        result = jsontext.dumps(jsontext.display(call.result)[:80])
        if step.failure is not None and [each.failure for each in steps][-_FAILURES:] == [step.failure] * _FAILURES:
            evidence = f"{call.name} has failed {_FAILURES} times in a row with {result}"
            self.findings.add(CALL_LOOP, evidence, at, known=position, case="failing")
            return
        for period in range(1, _LONGEST_CYCLE + 1):
            repeats = _FEWEST_REPEATS - (period > 1)
            if wholes[-period * repeats :] == wholes[-period:] * repeats:
                names = ", then ".join(each.calls[0].name.at(position) or "" for each in list(steps)[-period:])
                evidence = f"{names} has come {repeats} times with the same arguments and result: {result}"
                self.findings.add(
                    CALL_LOOP, evidence, at, known=position, blame=self._forcing(turn, steps[-period * repeats])
                )
                return

    def _forcing(self, turn: Turn, first: _Round) -> Blame | None:
        choice, call = turn.request.demands.tool_choice, first.calls[0]
        return (
            Blame(choice.pointer, Origin(call.turn, call.position, True)) if choice and choice.value != "none" else None
        )

    def _check_answer(self, turn: Turn, view: TurnView, parent: Turn | None, position: int) -> None:
        if parent and len(view.text) >= 2 * DISTINCTIVE and turn.dialect_at(position).provider:
            before = parent.view(position)
            if before.text == view.text and before.prompt != view.prompt:
                evidence = f"the answer is word for word that of turn {parent.number}, to another prompt"
                self.findings.add(CALL_LOOP, evidence, self.end_of(turn, position), known=position, case="answer")


def _step(calls: list[ToolCall], position: int) -> _Round:
    views = [call.view(position) for call in calls]
    have_failed = all(map(has_failed, views))
    failure = hash_of([[each.name, each.result] for each in views]) if have_failed else None
    results = (jsontext.display(each.result) for each in views)
    steady = [steadied(each) if len(each) < _SHORT_RESULT and views[0].arguments else each for each in results]
    asking = _asking(calls, position)
    return _Round(calls, asking, hash((asking, *steady)), failure)


def _asking(calls: list[ToolCall], position: int) -> int:
    return hash_of([[each.name, each.arguments] for each in (call.view(position) for call in calls)])
