"""Find calls and results in a request that do not pair up."""

from collections.abc import Iterator
from functools import cached_property
from itertools import islice

from ratatoskr.analysis.check.candidates import Attempt, Candidate, RequestRule
from ratatoskr.analysis.check.findings import Blame, versions_of
from ratatoskr.analysis.check.kinds import FindingKind
from ratatoskr.analysis.check.repairs import Repair, Repairs
from ratatoskr.dialects.elements import Element
from ratatoskr.timeline.context import preview, text_of_element
from ratatoskr.timeline.digests import Digest
from ratatoskr.timeline.request import Change, Origin
from ratatoskr.timeline.turn import ToolCall, Turn

TOOL_WITHOUT_RESULT = FindingKind(
    code="tool-without-result",
    group="history",
    severity="warning",
    title="a tool call gets no result",
    explanation="""
        The history has a tool call with no result after it. Most model APIs refuse such a request, and every later
        one in the conversation. A lenient server accepts it, and the model repeats the call or invents its result.
    """,
    example="""
        request
          user: When is high tide?
          call c1: tide {}    <-- there is no result for c1
          user: Well?
        reply
          assistant: I do not know.
    """,
    cause="The tool raised an exception, timed out or was skipped, and the application sent nothing in its place.",
    advice="Send a result for every call. If the tool did not run, send a result that says so.",
    follows_unread=True,
    persists=True,
)
RESULT_WITHOUT_CALL = FindingKind(
    code="result-without-call",
    group="history",
    severity="warning",
    title="a tool result has no matching call",
    explanation="""
        The request has a tool's result, but not the model's call that it answers. Most model APIs refuse such a
        request. A lenient server accepts it, and the model sees data without knowing what it asked for.
    """,
    example="""
        request
          user: When is high tide?
          result c1: At noon.    <-- there is no call c1 before it
        reply
          assistant: What is at noon?
    """,
    cause="The history was trimmed between a call and its result, or the call was never added to it.",
    advice="Keep each call and its result together in the history, and drop both or neither when you trim it.",
    when={
        "id": ("The result does not have the same id as its call.", "Copy the id from the call to its result."),
        "twice": ("The tool ran twice, or two results were given the same id.", "Send one result for each call."),
    },
    persists=True,
)
RESULT_MISPLACED = FindingKind(
    code="result-misplaced",
    group="history",
    severity="warning",
    title="a tool result does not directly follow its call",
    explanation="""
        Another message comes between a tool call and its result. Most model APIs need the results to come first, and
        refuse the request.

        It is a note if the server accepted the request.
    """,
    example="""
        request
          user: When is high tide?
          call c1: tide {}
          user: Well?    <-- this comes between the call and its result
          result c1: At noon.
        reply 400
          error: An assistant message with 'tool_calls' must be followed by tool messages.
    """,
    cause="A message was added to the history while the tool was running.",
    advice="Put all results straight after their calls, and any other message after the results.",
    persists=True,
)

_MOST_WAITING = 256  # calls that are tried for a result which has no id
_MOST_REPORTED = 4  # of a kind, in one request


class Pairing(RequestRule):
    def candidates(self, attempt: Attempt) -> Iterator[Candidate]:
        if attempt.request.held_by != "none":
            yield from _Pairs(attempt).candidates()


class _Pairs:
    """The calls and results of one request.

    Indexes count the whole history, of which the server may hold the start. Add `_offset` to get the index of an
    element of the request.
    """

    def __init__(self, attempt: Attempt) -> None:
        self._attempt, self._request = attempt, attempt.request
        self._offset = len(self._request.preamble) - self._request.inherited
        self._waiting: dict[str | int, int] = {}  # the calls with no result, by id or else by index
        self._orphans: list[int] = []  # the results with no call
        self._misplaced: list[tuple[int, int]] = []  # a result, and what came between it and its call
        self._pair(self._start())

    @cached_property
    def _history(self) -> list[Digest]:
        """This copies the whole history, so a request that is in order does not ask for it."""
        return self._request.history.digests()

    def candidates(self) -> Iterator[Candidate]:
        may_read = self._attempt.may_read
        unanswered = self._unanswered_calls()
        if self._orphans and self._are_all_calls_known():
            for index in self._orphans[:_MOST_REPORTED]:
                if self._was_sent(index) and may_read("orphan"):
                    yield self._orphan(index, unanswered)
        for index in unanswered[:_MOST_REPORTED]:
            if may_read("unanswered"):
                yield self._unanswered(index)
        if self._misplaced:
            index, between = self._misplaced[0]
            if self._was_sent(between) and may_read("misplaced"):
                yield self._misplaced_result(index, between)

    def _start(self) -> int:
        """Where to begin pairing. What an earlier request held was checked then, unless this one was refused."""
        request, history = self._request, self._request.history
        if request.held_by == "kept":
            start = max(request.inherited - 1, 0)
        elif self._attempt.is_refused:
            start = 0
        else:
            start = request.unchanged_history
        # Go back to the start of a reply whose results may follow.
        while 0 < start < len(history) and history.digest(start - 1).role in ("assistant", "tool"):
            start -= 1
            if start and history.digest(start).role == "assistant" and history.digest(start - 1).role != "assistant":
                break
        return start

    def _pair(self, start: int) -> None:
        interruption: int | None = None  # the latest user or system text that came while a call was waiting
        for index, element in enumerate(self._request.history.digests(start), start):
            if element.role == "assistant":
                if element.kind == "call" and not (element.vendor or element.is_pending):
                    self._waiting[element.id or index] = index
            elif element.role == "tool":
                call = self._take_call_for(element)
                if call is None:
                    if index not in self._late_results:
                        self._orphans.append(index)
                elif interruption is not None and interruption > call:
                    self._misplaced.append((index, interruption))
            elif self._waiting:
                interruption = index

    @cached_property
    def _late_results(self) -> set[int]:
        """The results of calls that were left open on purpose. These may come in any later message."""
        late: set[int] = set()
        left_open: set[str] = set()
        for index, element in enumerate(self._history):
            if element.kind == "result" and element.id in left_open:
                late.add(index)
                left_open.remove(element.id)
            if element.is_pending:
                left_open.add(element.id)
        return late

    def _take_call_for(self, result: Digest) -> int | None:
        """The waiting call with this id. If either has no id, the first with a name that fits."""
        if result.id in self._waiting:
            return self._waiting.pop(result.id)
        for key, index in islice(self._waiting.items(), _MOST_WAITING):
            call = self._request.history.digest(index)
            if not (call.id and result.id) and result.name in ("", call.name):
                return self._waiting.pop(key)
        return None

    def _was_sent(self, index: int) -> bool:
        return index >= self._request.inherited

    def _are_all_calls_known(self) -> bool:
        """The server may hold calls that the recording does not show."""
        if any(element.kind == "reference" for element in self._history):
            return False
        if self._request.held_by != "kept":
            return True
        parent = self._attempt.turn.continues
        return bool(parent and parent.request.is_parsed and parent.status_at(self._request.position) == "done")

    def _unanswered_calls(self) -> list[int]:
        if not self._waiting:
            return []
        request, history, parent = self._request, self._history, self._attempt.turn.continues
        calls = list(self._waiting.values())
        if not request.dialect.provider:
            # Only a model's API needs a result for a call that ends the request: an agent may run the tool itself.
            last_said = max((index for index, element in enumerate(history) if element.role == "user"), default=0)
            calls = [index for index in calls if index < last_said]
        if parent and request.held_by == "kept":
            if parent.status_at(request.position) != "done":
                return []
            ran = _calls_run_by_server(parent, request.position)
            calls = [index for index in calls if (history[index].id or history[index].name) not in ran]
        return calls

    def _orphan(self, index: int, unanswered: list[int]) -> Candidate:
        """A result with no call. If a call in `unanswered` was meant for it, that is removed, as it is one fault."""
        result, element = self._history[index], self._request.element(index + self._offset)
        name = f"the result for {result.id or result.name}" if result.id or result.name else "a tool result"
        case = ""
        if (lost := self._dropped("call", result.id)) and lost.was:
            evidence = f"{name} is in the request, but its call from turn {lost.origin.turn} was dropped"
            was = self._attempt.earlier_version(lost)
            versions = versions_of(f"{lost.was.name} {text_of_element(was) if was else preview(lost.was)}", None)
            blame = Blame(element.pointer, lost.origin, versions, Repairs(self._attempt).restoring(lost))
        elif call := self._call_in_another_turn(result):
            evidence = f"{name} answers a call from turn {call.turn}, which is not part of this conversation"
            blame = Blame(element.pointer, Origin(call.turn, call.position, streamed=True))
        elif unanswered and unanswered[0] < index:
            case = "id"
            evidence, blame = self._mismatch(unanswered.pop(0), result, element)
        else:
            case, fault, repair = self._stray_result(index, unanswered)
            evidence = f"{name} {fault}"
            blame = Blame(element.pointer, self._request.history.origin(index), repair=repair)
        return Candidate(
            kind=RESULT_WITHOUT_CALL,
            evidence=evidence,
            blame=blame,
            case=case,
            if_accepted="warning",
            is_fatal=True,
            topics=("pairing",),
            names=(result.id,),
        )

    def _mismatch(self, call_index: int, result: Digest, element: Element) -> tuple[str, Blame]:
        """The evidence and blame for a result that follows a call, but has another id or name."""
        call = self._history[call_index]
        field, old, new = ("id", call.id, result.id) if call.id and result.id else ("name", call.name, result.name)
        repair = Repairs(self._attempt).setting(element, new, old)
        blame = Blame(element.pointer, self._request.history.origin(call_index), versions_of(old, new), repair)
        return f"the call to {call.name} has the {field} {old}, but its result has {new}", blame

    def _stray_result(self, index: int, unanswered: list[int]) -> tuple[str, str, Repair]:
        """The case, the words and the repair for a result that no earlier call is waiting for."""
        result_id = self._history[index].id
        is_second = bool(result_id) and any(element.id == result_id for element in self._history[:index])
        case = "twice" if is_second else ""
        later_calls = [call for call in unanswered if result_id and self._history[call].id == result_id]
        for call in later_calls:
            unanswered.remove(call)
        if later_calls:
            return case, "comes before its call", ()
        fault = "is sent a second time" if is_second else "has no call before it"
        return case, fault, Repairs(self._attempt).dropping(index + self._offset)

    def _call_in_another_turn(self, result: Digest) -> ToolCall | None:
        if not result.id or any(element.kind == "call" and element.id == result.id for element in self._history):
            return None
        position = self._request.position
        calls = (call for turn in self._attempt.recent_turns() for call in turn.calls(position))
        return next((call for call in calls if call.id.at(position) == result.id and not call.vendor), None)

    def _unanswered(self, index: int) -> Candidate:
        request, history, call = self._request, self._history, self._history[index]
        end = index + 1  # of the call's reply and the results that follow it
        while end < len(history) and history[end].role in ("assistant", "tool"):
            end += 1
        last_result = max((at for at in range(index + 1, end) if history[at].role == "tool"), default=end)
        pointer = request.pointer_at(self._index_in_request(last_result))
        origin = request.history.origin(index)
        name = f"{call.name} ({call.id})" if call.id else call.name
        evidence = f"the call to {name} in turn {origin.turn} has no result"
        if lost := self._dropped("result", call.id):
            evidence += " any more"
            repair = Repairs(self._attempt).restoring(lost)
        else:
            waiting_ids = [history[at].id for at in self._waiting.values() if index <= at < end]
            repair = Repairs(self._attempt).answering(waiting_ids, self._index_in_request(end))
        return Candidate(
            kind=TOOL_WITHOUT_RESULT,
            evidence=evidence,
            blame=Blame(pointer, origin, repair=repair),
            if_accepted="warning",
            is_fatal=True,
            topics=("pairing",),
            names=(call.id,),
        )

    def _misplaced_result(self, index: int, between: int) -> Candidate:
        call_id = self._history[index].id
        return Candidate(
            kind=RESULT_MISPLACED,
            evidence=f"a {self._history[between].role} message comes between the call {call_id} and its result",
            blame=Blame(self._request.pointer_at(between + self._offset), self._request.history.origin(between)),
            if_accepted="note",
            is_fatal=True,
            topics=("pairing", "order"),
            names=(call_id,),
        )

    def _index_in_request(self, index: int) -> int:
        """For an element that the server holds, this is the first one of the history that was sent."""
        return max(index + self._offset, len(self._request.preamble))

    def _dropped(self, kind: str, element_id: str) -> Change | None:
        for change in self._request.dropped():
            if change.was and (change.was.kind, change.was.id) == (kind, element_id):
                return change
        return None


def _calls_run_by_server(turn: Turn, position: int) -> set[str]:
    """The ids or names of the calls whose results the turn streamed itself, and which the server therefore keeps."""
    views = [call.view(position) for call in turn.calls() if call.answered_in is None and call.result.at(position)]
    return {view.id or view.name for view in views}
