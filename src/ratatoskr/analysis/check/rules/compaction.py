"""Find a compaction that loses the summary or the task, and an agent that compacts again as soon as it has done so.

A compaction is a request that asks for a summary of the conversation, whose answer then stands in later requests. It
often has a thread of its own, so the links are found by content: the rule keeps the last few summaries, sees which
requests quote them, and notices when one is itself summarised after only a turn or two.

A rolling summary is made on every turn by design. What marks a bug is the size of the history that is compacted:

    30 kB, 0.3 kB, 0.3 kB    the first one worked, and whatever decides to compact has not noticed
    90 kB, 88 kB, 91 kB      each one frees nothing, so the limit is reached again at once
    1 kB, 1 kB, 1 kB         a rolling summary, which is only a note
"""

import json
import re
from collections import deque

from msgspec import Struct

from ratatoskr.analysis.check.findings import Findings
from ratatoskr.analysis.check.kinds import FindingKind
from ratatoskr.analysis.check.parcels import Parcel, Piece
from ratatoskr.analysis.check.rule import RunRule
from ratatoskr.analysis.check.rules.answers import NO_ANSWER
from ratatoskr.analysis.check.rules.hand_overs import LOST_IN_HAND_OVER, HandOver, failure_of, report
from ratatoskr.analysis.check.rules.missing_inputs import INPUT_MISSING
from ratatoskr.core import jsontext, units
from ratatoskr.core.credentials.detector import without_keys
from ratatoskr.dialects.facts import Severity
from ratatoskr.timeline.request import TurnRequest
from ratatoskr.timeline.turn import Turn, TurnView

COMPACTION_LOOP = FindingKind(
    code="compaction-loop",
    group="history",
    severity="warning",
    title="the history is compacted again on every turn",
    explanation="""
        The agent asked the model to summarise the conversation, and a turn or two later asked it to summarise that
        summary. Each round costs a request and loses detail, so the agent slows down and forgets its task.

        A small rolling summary is only a note. Requests for a summary are recognised only in English.
    """,
    example="""
        request
          user: Summarise the conversation so far. «The harbour rules are long.  × 400»
        reply
          assistant: The user has read out the rules of the harbour.
        request
          user: The user has read out the rules of the harbour. When is high tide?
        reply
          assistant: At noon.
        request    <-- the history is tiny now, but it is summarised again
          user: Summarise the conversation so far. The user has read out the rules of the harbour.
        reply
          assistant: The user knows the rules and the time of the tide.
    """,
    cause="The token count that triggers compaction is not reset afterwards, so the agent summarises its own summary.",
    advice="Count the tokens again after compacting. Do not reuse the count from an earlier reply.",
    when={
        "no gain": (
            "What is left after compaction (the system prompt, "
            "the tools and the latest messages) is already near the limit.",
            "Raise the limit or the context size that is configured for the model, or keep fewer messages.",
        ),
        "rolling": (
            "The application keeps a rolling summary, which costs a second request for every turn.",
            "If you meant to do that, there is nothing to fix.",
        ),
    },
    persists=True,
)

_SUMMARISE = r"\b(?:summar(?:y|i[sz]\w+)|condens\w+|compact\w*|compress\w*|distil\w*)\b"
_HISTORY = r"\b(?:conversation|history|messages|context|transcript|dialog\w*|chat|session|so far|above)\b"
_ASKS_FOR_A_SUMMARY = re.compile(rf"(?is){_SUMMARISE}.{{0,80}}{_HISTORY}|{_HISTORY}.{{0,80}}{_SUMMARISE}")
_HOLDS_A_SUMMARY = re.compile(r"(?i)summary(?: \w+){0,5} ?[:>\]]")  # as in "Summary so far:"
_PLAIN_STRETCH = re.compile(r"""[^\x00-\x1f"'\\<>&/]{24,200}""")  # no writer of JSON escapes any of its ASCII

_READ = 600  # characters at each end of a text, where an order would stand
_KEPT_SUMMARIES = 8
_TURNS_TO_BE_QUOTED = 12  # of any thread; a summary that none of them holds was made for something else
_MOST_TURNS_BETWEEN = 2
_SHRUNK = 0.25
_LARGE = 16_000  # bytes
_LONG_CHAIN = 3
_SPEAKS_OF_COMPACTION = re.compile(r"(?i)compact|summar|truncat")
_TELLING_WORD = re.compile(r"[\w-]{5,}")
_FEWEST_TELLING_WORDS = 4
_SHORTEST_HISTORY = 4  # elements that are worth compacting


class _Summary(Struct, eq=False):
    turn: Turn
    spellings: set[bytes]  # of a stretch of it, as a JSON body would hold that
    first: Turn  # the compaction that began this chain of summaries
    count: int  # of the compactions in the chain
    quoted_in: Turn | None = None  # the first ordinary turn that was given it
    uses: int = 0  # the ordinary turns that have gone on from it


class Compactions(RunRule):
    def __init__(self, findings: Findings) -> None:
        super().__init__(findings)
        self._summaries: deque[_Summary] = deque(maxlen=_KEPT_SUMMARIES)  # the latest first
        self._asking: dict[int, bool] = {}  # by the meaning of a system text, whether it asks for a summary
        self._ordinary: Turn | None = None  # the latest turn that did not ask for a summary
        self._compacting: tuple[Turn, Turn] | None = None  # such a turn, and the request for a summary that followed

    def replied(self, turn: Turn, view: TurnView, position: int) -> None:
        request = turn.request
        if not (request.is_parsed and request.dialect.provider) or turn.forwards:
            return
        asks_for_a_summary = self._asks_for_a_summary(request)
        self._follow(turn, position, asks_for_a_summary=asks_for_a_summary)
        if view.status != "done":
            return
        earlier = self._summary_in(turn)
        spellings = _spellings_of(view.text) if asks_for_a_summary and not view.tool_calls else set()
        if not spellings:
            if earlier:
                self._count_use(earlier, turn)
            return
        summary = _Summary(turn, spellings, first=turn, count=1)
        if earlier and earlier.uses:
            self._summaries.remove(earlier)
            summary.first, summary.count = earlier.first, earlier.count + 1
            self._report(summary, earlier, position)
        self._summaries.appendleft(summary)

    def end(self) -> None:
        """A user may ask for a summary that takes a tool. Only a call that is never run shows that none was meant."""
        if self._compacting is None:
            return
        summariser, last = self._compacting[1], self.timeline.last
        calls = summariser.calls(last)
        if calls and not any(call.result for call in calls) and not summariser.passages("text", last):
            evidence = f"the model was asked for a summary of the conversation, but only calls {calls[0].name.at(last)}"
            self.findings.add(NO_ANSWER, evidence, self.end_of(summariser, last), known=last, case="summary")

    def _follow(self, turn: Turn, position: int, *, asks_for_a_summary: bool) -> None:
        """Compare an agent's first request after a compaction with its last one before."""
        is_compacted = self._compacting is not None and _is_compacted(turn.request, self._compacting[0].request)
        # The text that replaces a history may itself read like an order to summarise.
        if asks_for_a_summary and not (is_compacted and turn.request.tools):
            if self._ordinary and len(self._ordinary.request.history) >= _SHORTEST_HISTORY:
                self._compacting = self._ordinary, turn
            return
        if self._compacting and is_compacted:
            _check_what_is_left(self.findings, turn, *self._compacting, position=position)
        self._ordinary, self._compacting = turn, None

    def _summary_in(self, turn: Turn) -> _Summary | None:
        recent = [known for known in self._summaries if turn.number - known.turn.number <= _TURNS_TO_BE_QUOTED]
        body = turn.request.body() if recent else b""
        return next((known for known in recent if any(spelling in body for spelling in known.spellings)), None)

    def _count_use(self, summary: _Summary, turn: Turn) -> None:
        summary.quoted_in = summary.quoted_in or turn
        summary.uses += 1
        if summary.uses > _MOST_TURNS_BETWEEN:  # it has lasted, so all is well
            self._summaries.remove(summary)

    def _asks_for_a_summary(self, request: TurnRequest) -> bool:
        latest = request.new_messages[-1] if request.new_messages else None
        if latest is None or latest.role != "user":
            return False
        if _is_an_order_to_summarise(latest.text):
            return True
        if request.tools or request.unchanged_history:
            return False  # an agent at work, or a chat that goes on
        for index, digest in enumerate(request.preamble.digests()):
            if digest.meaning not in self._asking:
                self._asking[digest.meaning] = _is_an_order_to_summarise(jsontext.as_text(request.element(index).value))
        return any(self._asking[digest.meaning] for digest in request.preamble.digests())

    def _report(self, summary: _Summary, earlier: _Summary, position: int) -> None:
        turn, first = summary.turn, summary.first
        size, first_size = turn.request.size, first.request.size
        severity: Severity | None = None
        if size <= _SHRUNK * first_size:
            case = ""
        elif summary.count < _LONG_CHAIN:
            return
        elif earlier.quoted_in and earlier.quoted_in.request.size >= _LARGE:
            case = "no gain"
        else:
            case, severity = "rolling", "note"
        evidence = (
            f"the summary from turn {earlier.turn.number} is summarised again after only "
            f"{units.counted(earlier.uses, 'turn')}; this request is {units.size(size)}, and the first compaction, "
            f"in turn {first.number}, was {units.size(first_size)}"
        )
        self.findings.add(COMPACTION_LOOP, evidence, turn.position, known=position, case=case, severity=severity)


def _is_compacted(now: TurnRequest, before: TurnRequest) -> bool:
    """Whether the same agent goes on with a shorter history, which starts by saying so. Else it may be a new chat."""
    if now.dialect.is_log or now.held_by != "resent" or not 0 < len(now.history) < len(before.history):
        return False
    is_the_same_agent = now.model == before.model and now.tools.keys() == before.tools.keys()
    return is_the_same_agent and bool(_SPEAKS_OF_COMPACTION.search(now.history.digest(0).start))


def _check_what_is_left(findings: Findings, turn: Turn, before: Turn, summariser: Turn, *, position: int) -> None:
    if summariser.status_at(turn.position) == "streaming":
        return
    left = Parcel([Piece("", element.kind, element.value) for element in turn.request.elements])
    summary, failure = summariser.view(position).text, failure_of(summariser, position)
    source = f"the request for a summary in turn {summariser.number}"
    lines = [line for line in summary.splitlines() if _PLAIN_STRETCH.search(line)]
    if failure:
        evidence = f"{source} failed with {failure}, but the history was dropped anyway"
        findings.add(LOST_IN_HAND_OVER, evidence, turn.position, known=position, case="summary")
    elif lines and not any(map(left.holds, lines)):
        hand_over = HandOver(
            case="summary",
            source=f"the reply to {source}",
            carrier="the code that compacts",
            given=Parcel([Piece("the summary", "text", summary)]),
            received=Parcel([]),
            pointer="",
        )
        report(findings, hand_over, turn.position, known=position)
    elif before.calls(position) and (task := _task_of(before)) and _is_gone(task, left):
        evidence = f"nothing is left of the task {jsontext.dumps(without_keys(task)[:120])} after {source}"
        findings.add(INPUT_MISSING, evidence, turn.position, known=position, case="task")


def _task_of(turn: Turn) -> str:
    said = (element for element in reversed(turn.request.elements) if (element.kind, element.role) == ("text", "user"))
    return next((jsontext.as_text(element.value) for element in said), "")


def _is_gone(task: str, left: Parcel) -> bool:
    """A summary puts a task in other words, but keeps some of the telling ones."""
    words = set(_TELLING_WORD.findall(task[:_READ]))
    return len(words) >= _FEWEST_TELLING_WORDS and 4 * sum(map(left.holds, words)) <= len(words)


def _is_an_order_to_summarise(text: str) -> bool:
    ends = (text[:_READ], text[_READ:][-_READ:])
    return any(_ASKS_FOR_A_SUMMARY.search(_HOLDS_A_SUMMARY.sub("", end)) for end in ends)


def _spellings_of(summary: str) -> set[bytes]:
    """Agents keep only a part of the answer, such as what follows its analysis. So the stretch is from near its end."""
    stretches = _PLAIN_STRETCH.findall(summary[-_READ:])
    if not stretches:
        return set()
    quote = max(stretches, key=len).strip()
    return {json.dumps(quote)[1:-1].encode(), quote.encode(errors="replace")}
