"""Find calls and results in a request that do not pair up."""

from collections.abc import Iterator
from itertools import islice

from ratatoskr.analysis.check.blame import Blame, both
from ratatoskr.analysis.check.repairs import Repairs
from ratatoskr.analysis.check.rule import FindingKind
from ratatoskr.analysis.check.suspects import Attempt, RequestRule, Suspect
from ratatoskr.timeline.context import preview
from ratatoskr.timeline.digests import Digest
from ratatoskr.timeline.request import Change, Origin
from ratatoskr.timeline.turn import ToolCall

_MOST_WAITING = 256
_SYMPTOMS = ("history-lost", "history-reordered")
TOOL_WITHOUT_RESULT = FindingKind(
    "tool-without-result", "history", "warning", "a tool call gets no result",
    "The tool raised, timed out or was skipped, and nothing was sent in its place.",
    "Answer every call, with an error result if need be. Model APIs reject a history with an unanswered call.",
    follows_unread=True, persists=True, explains=_SYMPTOMS,
)  # fmt: skip
RESULT_WITHOUT_CALL = FindingKind(
    "result-without-call", "history", "warning", "a tool result answers no call",
    "The history was trimmed between a call and its result, or the call was never added to it.",
    "Keep or drop a call and its result together.",
    when={
        "id": ("The result does not carry its call's id.", "Copy the id from the call."),
        "twice": ("The tool ran twice, or two results were given one id.", "Send one result for each call."),
    },
    persists=True, explains=(*_SYMPTOMS, "history-doubled"),
)  # fmt: skip
RESULT_MISPLACED = FindingKind(
    "result-misplaced", "history", "warning", "a tool result does not follow its call",
    "A message was added to the history while the tool was running.",
    "Put all results straight after their calls, and anything else after those.",
    manual="A note if the server took the request.", persists=True, explains=_SYMPTOMS,
)  # fmt: skip


class Pairing(RequestRule):
    def suspects(self, attempt: Attempt) -> Iterator[Suspect]:
        if attempt.request.held_by != "none":
            yield from _Pairs(attempt).suspects()


class _Pairs:
    """Indexes count the whole history, of which the server may hold the start."""

    def __init__(self, attempt: Attempt) -> None:
        self._attempt, request = attempt, attempt.request
        self._request, context = request, request
        self._history = context.history.digests()
        self._offset = len(context.preamble) - context.inherited
        self._waiting: dict[str | int, int] = {}  # calls, by id or else by index
        self._orphans: list[int] = []
        self._misplaced: list[tuple[int, int]] = []  # a result, and what came between it and its call
        start = 0 if attempt.is_refused else max((request.shared_prefix or 0) - len(context.preamble), 0)
        start = max(context.inherited - 1, 0) if context.held_by == "kept" else start
        while 0 < start < len(self._history) and self._history[start - 1].role in ("assistant", "tool"):
            start -= 1
            if self._history[start].role == "assistant" and self._history[start - 1].role != "assistant":
                break
        self._pair(start)

    def _pair(self, start: int) -> None:
        between: int | None = None
        for index, each in enumerate(self._history[start:], start):
            if each.kind == "call" and each.role == "assistant" and not each.vendor:
                self._waiting[each.id or index] = index
            elif each.role == "tool":
                oldest = islice(self._waiting.items(), _MOST_WAITING)
                nameless = (key for key, at in oldest if self._fits(self._history[at], each))
                call = self._waiting.pop(each.id if each.id in self._waiting else next(nameless, -1), None)
                if call is None:
                    self._orphans.append(index)
                elif between is not None and between > call:
                    self._misplaced.append((index, between))
            elif self._waiting and each.role != "assistant":
                between = index

    @staticmethod
    def _fits(call: Digest, result: Digest) -> bool:
        return not (call.id and result.id) and result.name in ("", call.name)

    def suspects(self) -> Iterator[Suspect]:
        request, history = self._request, self._history
        is_partial = request.held_by == "kept" and not self._knows_the_history()
        is_opaque = is_partial or any(each.kind == "reference" for each in history) if self._orphans else False
        # Only a model's API needs a result for a call that ends the request: an agent may run the tool itself.
        end = (
            len(history)
            if request.dialect.provider
            else max((at for at, e in enumerate(history) if e.role == "user"), default=0)
        )
        unanswered = [at for at in self._waiting.values() if at < end]
        parent = self._attempt.turn.continues
        if parent and request.held_by == "kept" and parent.status_at(request.position) != "done":
            unanswered = []
        if parent and request.held_by == "kept":  # the server keeps the results that it streamed, too
            streamed = [call for call in parent.calls() if call.result and call.answered_in is None]
            views = [call.view(request.position) for call in streamed if call.result.at(request.position)]
            ran = {view.id or view.name for view in views}
            unanswered = [at for at in unanswered if (history[at].id or history[at].name) not in ran]
        for index in () if is_opaque else self._orphans[:4]:
            if index + self._offset >= len(request.preamble) and self._attempt.may_read("orphan"):
                yield self._orphan(index, unanswered)
        for index in unanswered[:4]:
            if self._attempt.may_read("unanswered"):
                yield self._unanswered(index)
        for index, between in self._misplaced[:1]:
            if between + self._offset >= len(request.preamble) and self._attempt.may_read("misplaced"):
                evidence = f"{history[between].role} text comes between the call {history[index].id} and its result"
                blame = Blame(request.pointer_at(between + self._offset), request.history.origin(between))
                yield Suspect(
                    RESULT_MISPLACED, evidence, blame, "", "note", True, ("pairing", "order"), (history[index].id,)
                )

    def _knows_the_history(self) -> bool:
        parent = self._attempt.turn.continues
        return bool(parent and parent.request.is_parsed and parent.status_at(self._request.position) == "done")

    def _orphan(self, index: int, unanswered: list[int]) -> Suspect:
        request, result, repairs = self._request, self._history[index], Repairs(self._attempt)
        element, origin = request.element(index + self._offset), request.history.origin(index)
        named = f"the result for {result.id or result.name or 'a call'}"
        lost = next((each for each in self._dropped("call") if each.was and each.was.id == result.id), None)
        if lost and lost.was:
            evidence, case = f"{named} is there, but the call that turn {lost.origin.turn} made is not", ""
            blame = Blame(
                element.pointer,
                lost.origin,
                both(f"{lost.was.name} {preview(lost.was)}", None),
                repairs.restoring(lost),
            )
        elif maker := self._made_elsewhere(result):
            evidence, case = f"{named} answers turn {maker.turn}, which this request neither holds nor continues", ""
            blame = Blame(element.pointer, Origin(maker.turn, maker.position, True))
        elif unanswered and unanswered[0] < index:
            call = self._history[unanswered[0]]
            field, old, new = ("id", call.id, result.id) if call.id and result.id else ("name", call.name, result.name)
            evidence, case = f"the call to {call.name} has the {field} {old}, but its result has {new}", "id"
            origin = request.history.origin(unanswered.pop(0))
            blame = Blame(element.pointer, origin, both(old, new), repairs.setting(element, new, old))
        else:
            is_again = bool(result.id) and any(each.id == result.id for each in self._history[:index])
            is_early = bool(result.id) and any(self._history[at].id == result.id for at in unanswered)
            unanswered[:] = [at for at in unanswered if not is_early or self._history[at].id != result.id]
            fault = "comes before that call" if is_early else "is the second" if is_again else "follows no such call"
            evidence, case = f"{named} {fault}", "twice" * is_again
            blame = Blame(element.pointer, origin, None, () if is_early else repairs.dropping(index + self._offset))
        return Suspect(RESULT_WITHOUT_CALL, evidence, blame, case, "warning", True, ("pairing",), (result.id,))

    def _made_elsewhere(self, result: Digest) -> ToolCall | None:
        if not result.id or any(each.kind == "call" and each.id == result.id for each in self._history):
            return None
        position = self._request.position
        calls = (call for turn in self._attempt.recent_turns() for call in turn.calls(position))
        return next((call for call in calls if call.id.at(position) == result.id and not call.vendor), None)

    def _unanswered(self, index: int) -> Suspect:
        request, call = self._request, self._history[index]
        after = range(index + 1, len(self._history))
        place = next((at for at in after if self._history[at].role not in ("assistant", "tool")), len(self._history))
        results = [at for at in range(index + 1, place) if self._history[at].role == "tool"]
        pointer = request.pointer_at(max((results[-1] if results else place) + self._offset, len(request.preamble)))
        lost = next((each for each in self._dropped("result") if each.was and each.was.id == call.id), None)
        origin = request.history.origin(index)
        repairs, waiting = (
            Repairs(self._attempt),
            [self._history[at].id for at in self._waiting.values() if index <= at < place],
        )
        at = max(place + self._offset, len(request.preamble))
        blame = Blame(pointer, origin, None, repairs.restoring(lost) if lost else repairs.answering(waiting, at))
        named = f"{call.name} ({call.id})" if call.id else call.name
        evidence = f"the call to {named} in turn {origin.turn} has no result{' any more' if lost else ''}"
        return Suspect(TOOL_WITHOUT_RESULT, evidence, blame, "", "warning", True, ("pairing",), (call.id,))

    def _dropped(self, kind: str) -> list[Change]:
        return [each for each in self._request.dropped() if each.was and each.was.kind == kind]
