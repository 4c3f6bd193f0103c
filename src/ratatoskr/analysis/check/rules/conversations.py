"""Find what shows only in a conversation as a whole: work left undone, and turns that do not know each other."""

import re
from itertools import islice

from ratatoskr.analysis.check.findings import Blame, Findings, versions_of
from ratatoskr.analysis.check.kinds import FindingKind
from ratatoskr.analysis.check.rule import RunRule
from ratatoskr.analysis.check.rules.history import HISTORY_LOST
from ratatoskr.analysis.check.rules.stalls import is_round
from ratatoskr.core import jsontext, units
from ratatoskr.dialects.elements import Element
from ratatoskr.dialects.finishes import finish_meaning
from ratatoskr.timeline.digests import digest_of
from ratatoskr.timeline.request import Origin
from ratatoskr.timeline.stream import Stream
from ratatoskr.timeline.turn import ToolCall, Turn, TurnView

RUN_UNFINISHED = FindingKind(
    code="run-unfinished",
    group="outcome",
    severity="warning",
    title="the run ends before the model has answered",
    explanation="""
        The run ended without an error while the model was still working. Either the result of its last tool call was
        never sent back, or its last reply only announces a next step. The run looks like a success, but the user has
        no answer.

        It is not reported for a forced call, or for a tool that ends a run, such as `final_answer`.
    """,
    example="""
        request
          tools: tide
          user: When is high tide?
        reply
          assistant: Let me look that up:    <-- no call follows
        (the program exits with status 0)
    """,
    cause="The agent's loop stopped at its step limit, or it never sends tool results back to the model.",
    advice=(
        "Send each result back until the model answers. Raise the step limit, and report an error when it is reached."
    ),
    when={
        "dropped": (
            "The model wrote many more tokens than the reply holds, "
            "so the server's tool parser or a gateway dropped its call.",
            "Look in the server's log, and try another provider or a smaller call. Treat such a reply as a failure.",
        ),
        "promise": (
            "The model announced its next step without calling a tool, "
            "and the loop treats any reply with no call as the end.",
            "Tell the model to act without announcing it, or ask it to continue when it stops like this.",
        ),
    },
)

_ENDS_A_RUN = re.compile(
    r"(?i)final|answer|finish|done|complet|submit|respon|output|result|extract|exit|stop|hand_?off|transfer|human"
    r"|approv|confirm|(?<![a-z])(?:ask|end)"
)
_PROMISE = re.compile(
    r"(?i)(?:\A|[.!\n] *)((?:now,? |next,? |first,? )?(?:let me(?! know)|i'll now|i will now|i'm going to|now i'll) "
    r"[^.?!\n]{3,160}(?::|\.\.\.|…|\.)|[a-z]+ing (?:it|the|a|them)\b[^.?!\n]{0,60} now[.:])\Z"
)
_LONG_WAIT = 10_000_000  # microseconds
_RECENT_ELEMENTS = 24  # of a history, in which its last two answers are looked for
_SHORTEST_ANSWER = 12
_MANY_TOKENS = 500


class UnfinishedRuns(RunRule):
    def end(self) -> None:
        """If the program failed, that is how the run ended. A log may have been copied while its agent still ran."""
        last, reader = self.timeline.last, self.timeline.reader
        ending = self.timeline.program.exit.at(last)
        if (ending and (ending.status != 0 or ending.stopped_by)) or reader.state == "died" or reader.header.log:
            return
        asked = (turn for turn in reversed(self.timeline.turns) if turn.request.dialect.provider and not turn.forwards)
        turn = next(asked, None)
        if turn is None or turn.thread.caller or turn.test or turn.status_at(last) != "done":
            return
        view = turn.view(last)
        if turn.request.demands.tool_choice or finish_meaning(view.finish_reason).is_short:
            return
        if waiting := [call for call in turn.calls(last) if not (call.vendor or call.result or call.is_async)]:
            if ending:  # else it may be only the recording that ends here
                self._check_call(turn, waiting[0])
        elif turn.request.tools and not view.tool_calls:
            self._check_promise(turn, view)

    def _check_promise(self, turn: Turn, view: TurnView) -> None:
        last = self.timeline.last
        if promise := _PROMISE.search(view.text.strip()[-400:]):
            evidence = f"the last reply ends with {jsontext.dumps(promise[1])}, and calls no tool"
            case = "promise"
            if (unseen := _tokens_unseen(view)) >= _MANY_TOKENS:
                case, evidence = "dropped", f"{evidence}, though about {unseen:,} more output tokens were billed"
            self.findings.add(RUN_UNFINISHED, evidence, self.end_of(turn, last), known=last, case=case)

    def _check_call(self, turn: Turn, call: ToolCall) -> None:
        last = self.timeline.last
        name, rounds = call.name.at(last) or "", _rounds_before(turn, last)
        work = [done for _, done in (*call.requests, *call.started)]
        if _ENDS_A_RUN.search(name) or any(done.status_at(last) != "done" for done in work):
            return
        was_answered_before = any(other.name.at(last) == name for earlier in rounds for other in earlier.calls(last))
        exceptions = self.timeline.program.exceptions
        has_raised = exceptions.count_at(last) > exceptions.count_at(call.position)
        is_no_answer = not call.view(last).arguments  # a call with arguments may be all that the program wanted
        if was_answered_before or work or has_raised or is_no_answer:
            after = f" after {units.counted(len(rounds), 'round')} of calls" if rounds else ""
            evidence = f"the last reply calls {name}{after}, and its result is never sent to the model"
            self.findings.add(RUN_UNFINISHED, evidence, call.position, known=last)


def _tokens_unseen(view: TurnView) -> int:
    """Count the output tokens that are not reasoning and did not come, even at one character for each."""
    return (view.tokens.output or 0) - (view.tokens.reasoning or 0) - len(view.text) - len(view.thinking)


def _rounds_before(turn: Turn, position: int) -> list[Turn]:
    """Return the turns just before this one that ended in calls."""
    rounds: list[Turn] = []
    while turn.continues and turn.continues.calls(position):
        turn = turn.continues
        rounds.append(turn)
    return rounds


class UnansweredCalls(RunRule):
    """A dialect reports a reply that ends with no response. This is for a server that just keeps its client waiting."""

    def close(self, stream: Stream, position: int) -> None:
        turn = None if stream.turn is None else self.timeline.turns[stream.turn]
        if turn is None or turn.request.rpc_method != "tools/call" or turn.is_over(position) or stream.failed:
            return
        began, ended = turn.times_at(position)
        if stream.close is None or began is None or ended is None or ended - began < _LONG_WAIT:
            return
        has_given_up = stream.close.how == "client-closed"
        if has_given_up or (stream.close.is_broken and stream.response and not turn.detected.at(position)):
            name = next((digest.name for digest in turn.request.digests), "a tool")
            self.findings.add(
                self.findings.kind_of("no-response-to-rpc"),
                f"the server never answered tools/call for {name}; the client waited {units.duration(ended - began)}",
                position,
                severity="warning" if has_given_up else None,
                case="timed out" if has_given_up and is_round(ended - began) else "hung",
                tool=name,
            )


class SplitConversations(RunRule):
    """Finds a turn that was sent without the exchange before it, so that it seemed to start another conversation.

    That shows only later, in a request whose history has both exchanges, one straight after the other.
    """

    def __init__(self, findings: Findings) -> None:
        super().__init__(findings)
        self._answers: dict[int, Turn | None] = {}  # by the meaning of an answer; None if several turns gave it

    def replied(self, turn: Turn, view: TurnView, position: int) -> None:
        is_an_answer = len(view.text) >= _SHORTEST_ANSWER and not view.tool_calls
        if is_an_answer and turn.request.dialect.provider and turn.request.held_by == "resent" and not turn.forwards:
            meaning = digest_of(Element("", "text", "assistant", view.text)).meaning
            self._answers[meaning] = None if meaning in self._answers else turn

    def request(self, turn: Turn, position: int) -> None:
        history = turn.request.history
        if turn.request.held_by != "resent" or turn.forwards:
            return
        recent = reversed(history.digests(max(len(history) - _RECENT_ELEMENTS, 0)))
        said = (digest.meaning for digest in recent if (digest.kind, digest.role) == ("text", "assistant"))
        meanings = list(islice(said, 2))
        later, earlier = (*map(self._answers.get, meanings), None, None)[:2]
        if not (later and earlier) or later.continues is earlier or not earlier.is_over(later.position):
            return
        if not _are_of_one_agent(earlier, later, turn):
            return
        if all(digest.meaning != meanings[1] for digest in later.request.digests):
            self._report(earlier, later, turn, position)

    def _report(self, earlier: Turn, later: Turn, witness: Turn, position: int) -> None:
        evidence = (
            f"the question and answer of turn {earlier.number} are missing, "
            f"though turn {witness.number} shows that they came just before in the same conversation"
        )
        origin = Origin(earlier.number, earlier.parts[0].position, streamed=True)
        pointer = later.request.pointer_at(len(later.request.digests) - 1)
        blame = Blame(pointer, origin, versions_of(earlier.view(position).text, None))
        self.findings.add(HISTORY_LOST, evidence, later.position, known=position, case="behind", blame=blame)


def _are_of_one_agent(*turns: Turn) -> bool:
    """A system text may hold a clock, so only its start is compared."""
    agents = {(turn.request.model, *(one.start for one in turn.request.preamble.digests())) for turn in turns}
    return len(agents) == 1
