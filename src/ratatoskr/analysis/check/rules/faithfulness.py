"""Check that a request sends the conversation back as it was.

An agent sends its whole history in every request. The timeline has already lined this request up with the previous
request and its reply, and lists the differences in `request.changes`. This rule takes each element that was changed,
dropped or moved, and decides two things:

- The *case*: what probably happened to it. That picks the cause and advice from a `when` in `history.py`.
- The *severity*: a warning if it is almost certainly a bug, and a note if an application might do it on purpose.

Applications edit their history on purpose all the time: they trim old turns, and hand a conversation to another agent.
So the rule first works out the `_Situation` of the whole request. Then the default is simple. A difference in the reply
that just came is a warning, unless the situation excuses it, and a difference in anything older is a note. `_altered`,
`_lost` and `_moved` make the exceptions to that default.

For example, turn 1 streams "Bodø" and turn 2 sends it back as "Bod?". The element was changed, `damage_to` calls that
"encoding", and no application does that on purpose, so the result is the warning `history-altered`.

The timeline keeps only digests, so judging a difference means reading the body again. `attempt.may_read` allows that
four times in a thread for each sort of difference, and later ones are not reported unless the request was refused.

The rule only returns candidates. `refusals.py` reports them, and makes one an error if it explains a refusal.
"""

from collections.abc import Callable, Iterator
from itertools import takewhile

from msgspec import Struct

from ratatoskr.analysis.check.candidates import TOPICS_OF_KIND, Attempt, Candidate, RequestRule, describe_element
from ratatoskr.analysis.check.damage import ACCIDENTAL, Damage, damage_to, damage_to_arguments, describe_damage
from ratatoskr.analysis.check.findings import Blame, versions_of
from ratatoskr.analysis.check.repairs import Repair, Repairs
from ratatoskr.analysis.check.rules.history import HISTORY_ALTERED, HISTORY_LOST, HISTORY_REORDERED
from ratatoskr.core import jsontext
from ratatoskr.core.credentials.detector import MASK
from ratatoskr.core.jsontext import Json
from ratatoskr.dialects.elements import Element
from ratatoskr.dialects.facts import Severity
from ratatoskr.dialects.finishes import finish_meaning
from ratatoskr.dialects.vendors import needs_its_reasoning
from ratatoskr.timeline.context import label_of, preview, text_of_element
from ratatoskr.timeline.digests import Digest
from ratatoskr.timeline.request import Change, TurnRequest

_REASONING = ("thinking", "signature")
_LONGEST_FRESH_START = 8  # elements
_MOST_CHANGES = 50  # only the last of them are judged


class Faithfulness(RequestRule):
    def candidates(self, attempt: Attempt) -> Iterator[Candidate]:
        if _follows_a_refusal(attempt):
            return  # what differs from a refused request may be its repair
        changes = [change for change in attempt.request.changes if change.state in ("changed", "dropped", "moved")]
        if changes and _quotes_the_last_reply(attempt):
            changes = [change for change in changes if _is_compacted(attempt, change)]
        if changes:
            situation = _situation_of(attempt)
            for change in changes[-_MOST_CHANGES:]:
                if candidate := _judge(_Difference(attempt, situation, change)):
                    yield candidate
        if candidate := _reply_comes_last(attempt):
            yield candidate


def _follows_a_refusal(attempt: Attempt) -> bool:
    parent, position = attempt.turn.continues, attempt.request.position
    return parent is not None and parent.status_at(position) == "error" and not parent.parts_at(position)


def _quotes_the_last_reply(attempt: Attempt) -> bool:
    """Whether the request starts afresh with a prompt that holds the last reply, as the next step of a chain does."""
    request, parent = attempt.request, attempt.turn.continues
    if parent is None or attempt.is_refused or not 0 < len(request.history) <= _LONGEST_FRESH_START:
        return False
    if any(digest.role != "user" for digest in request.history.digests()):
        return False
    answer = parent.view(request.position).text
    line = max(answer.splitlines() or [""], key=len).strip()
    prompts = (text_of_element(element) for element in request.elements if element.role == "user")
    return bool(line) and any(line in prompt and prompt.strip() != answer.strip() for prompt in prompts)


def _is_compacted(attempt: Attempt, change: Change) -> bool:
    """A summary replaces a conversation, which is worth a note. A chain's step never had one."""
    parent = attempt.turn.continues
    had_a_conversation = parent is not None and any(one.role == "assistant" for one in parent.request.digests)
    return had_a_conversation and not attempt.is_from_last_reply(change.origin)


# What the application seems to be doing.


class _Situation(Struct, frozen=True, kw_only=True):
    is_reply_complete: bool  # the last reply ended well. If not, nobody can say what should be sent back
    is_hand_off: bool  # the conversation has passed to another model, or to one with wholly new instructions
    is_trimmed: bool  # messages from before the last reply were dropped, so the history is being shortened
    is_retold: bool  # the request has assistant text that no model streamed, as when a call is rewritten as text


def _situation_of(attempt: Attempt) -> _Situation:
    request, parent = attempt.request, attempt.turn.continues
    added = [request.digest(change.index) for change in request.changes if change.state in ("new", "doubled")]
    has_a_summary = any(element.kind == "text" and "summary" in element.start.lower() for element in added)
    return _Situation(
        is_reply_complete=parent is not None and parent.status_at(request.position) == "done",
        is_hand_off=_has_another_model(attempt) or _has_new_instructions(request),
        is_trimmed=has_a_summary or any(_is_an_older_message(attempt, change) for change in request.dropped()),
        is_retold=any(element.role == "assistant" for element in added),
    )


def _has_another_model(attempt: Attempt) -> bool:
    parent = attempt.turn.continues
    return parent is not None and parent.request.is_parsed and parent.request.model != attempt.request.model


def _has_new_instructions(request: TurnRequest) -> bool:
    """Whether some earlier system text was replaced: no system text now starts or ends as it did."""
    earlier = [change.was for change in request.changes if change.was and change.was.kind == "system"]
    if not earlier or not request.has("system"):
        return False
    for digest in request.digests:
        if digest.kind == "system":
            earlier = [old for old in earlier if old.start != digest.start and old.end != digest.end]
            if not earlier:
                return False
    return True


def _is_an_older_message(attempt: Attempt, change: Change) -> bool:
    if change.was is None or change.was.role == "system" or change.was.kind in _REASONING:
        return False
    return not attempt.is_from_last_reply(change.origin)


# One element that differs.


class _Difference:
    """An element that was changed, dropped or moved. `was` is the digest of its earlier version."""

    def __init__(self, attempt: Attempt, situation: _Situation, change: Change) -> None:
        assert change.was
        self.attempt, self.request, self.situation = attempt, attempt.request, situation
        self.change, self.was = change, change.was
        self.is_in_last_reply = attempt.is_from_last_reply(change.origin)

    @property
    def name(self) -> str:
        return describe_element(self.was, self.change.origin)

    @property
    def default_severity(self) -> Severity:
        # A server's own tools (`vendor`) make parts that many clients have no type for.
        is_excused = self.situation.is_hand_off or self.situation.is_trimmed or self.was.vendor
        return "warning" if self.is_in_last_reply and not is_excused else "note"

    @property
    def is_in_a_tool_loop(self) -> bool:
        """Whether the last reply called a tool, so that the model is still at work."""
        parent = self.attempt.turn.continues
        return parent is not None and bool(parent.calls(self.request.position))


def _judge(difference: _Difference) -> Candidate | None:
    """Return None for a difference that is not worth reporting. After a refusal, almost any might be the cause."""
    attempt, state, was = difference.attempt, difference.change.state, difference.was
    if not attempt.may_read(state, was.kind, was.role, difference.is_in_last_reply) or _is_blank(was):
        return None
    if not attempt.is_refused:
        if difference.is_in_last_reply and not difference.situation.is_reply_complete:
            return None  # a client may keep any part of a reply that was cut
        if was.role == "system" and state != "dropped":
            return None  # instructions and tools are the application's to edit and reorder
    if state == "changed":
        return _altered(difference)
    if state == "dropped":
        return _in_another_role(difference) or _lost(difference)
    return _moved(difference)


def _is_blank(element: Digest) -> bool:
    return not element.start.strip() and not element.id and element.size <= len(element.start)


# An element that was changed.


def _altered(difference: _Difference) -> Candidate | None:
    request, change, was = difference.request, difference.change, difference.was
    old, new = difference.attempt.earlier_version(change), request.element(change.index)
    before, after = text_of_element(old) if old else preview(was), text_of_element(new)
    if MASK.search(after):  # the recorder changed it, and the earlier version may hold what it hid
        return None

    now = request.digest(change.index)
    severity: Severity
    if was.meaning == now.meaning:
        case, severity, how = "id", "note", "with a different id"
        before, after = was.id, now.id
    elif _equals_a_later_result(request, change.index):
        case, severity, how = "overwritten", "warning", "with the result of a later call in its place"
    elif was.kind == "call" and was.name != now.name:
        case, severity, how = "", difference.default_severity, "under a different name"
        before, after = was.name, now.name
    else:
        damage = _damage_between(old, new)
        case = damage if damage in HISTORY_ALTERED.when else ""
        if difference.is_in_last_reply and was.kind == "text" and not after.strip():
            case = "emptied"
        severity = _severity_of_damage(damage, difference)
        how = describe_damage(damage, before, after) if old and was.kind != "signature" else "with different content"

    repair: Repair = ()
    if case != "id":  # an id would have to be changed in the call's result too
        repairs = Repairs(difference.attempt)
        if old and isinstance(old.value, str) and isinstance(new.value, str):
            repair = repairs.setting(new, after, before)
        repair = repair or repairs.restoring(change)
    return Candidate(
        kind=HISTORY_ALTERED,
        evidence=f"{difference.name} was sent back {how}",
        blame=Blame(new.pointer, change.origin, versions_of(before, after), repair),
        case=case,
        if_accepted=severity,
        is_fatal=was.kind in _REASONING,  # a signature covers every character
        topics=TOPICS_OF_KIND.get(was.kind, ()),
        names=(now.id, now.name),
    )


def _equals_a_later_result(request: TurnRequest, index: int) -> bool:
    """Whether an earlier result now says what a new one with the same id does."""
    element = request.digest(index)
    return element.kind == "result" and bool(element.id) and element in request.digests[index + 1 :]


def _damage_between(old: Element | None, new: Element) -> Damage:
    if old is None:
        return "rewritten"
    if old.kind == "call":
        return damage_to_arguments(_arguments_of(old), _arguments_of(new))
    return damage_to(text_of_element(old), text_of_element(new))


def _arguments_of(call: Element) -> Json:
    return jsontext.loads_or(call.value, call.value) if isinstance(call.value, str) else call.value


def _severity_of_damage(damage: Damage, difference: _Difference) -> Severity:
    was = difference.was
    if damage in ("spacing", "mended"):
        return "note"
    # A client may fill in a call's default arguments, or join the pieces of a reply.
    if damage == "added" and (was.kind == "call" or _is_last_reply_a_piece(difference.attempt)):
        return "note"
    if was.kind == "signature":
        return "warning"
    # Only streamed text can lose pieces by accident. In other text, that is how an edit looks.
    may_be_an_edit = damage == "pieces" and was.role != "assistant"
    if damage in ACCIDENTAL and not may_be_an_edit and not was.vendor:
        return "warning"
    return difference.default_severity


def _is_last_reply_a_piece(attempt: Attempt) -> bool:
    """Whether it went on from assistant text that it was given, or stopped short, so that a client joins it to more."""
    parent = attempt.turn.continues
    if parent is None or not parent.request.history:
        return False
    given = parent.request.history
    was_prefilled = given.digest(len(given) - 1).role == "assistant"
    return was_prefilled or finish_meaning(parent.finish.at(attempt.request.position)).is_short


# An element that was dropped.


def _in_another_role(difference: _Difference) -> Candidate | None:
    """Text that seems to be dropped, but comes back as a new element of another role or kind."""
    request, was, origin = difference.request, difference.was, difference.change.origin
    index = _index_of_same_text(request, was)
    if index is None:
        return None
    now, change = request.digest(index), Change("changed", index, was, origin)
    label = f"with the role {now.role}" if now.role != was.role else f"as {now.kind}"
    repair = Repairs(difference.attempt).restoring(change) if now.role != was.role else ()
    return Candidate(
        kind=HISTORY_ALTERED,
        evidence=f"{difference.name} was sent back {label}",
        blame=Blame(request.pointer(change), origin, versions_of(label_of(was), label_of(now)), repair),
        case="role",
        if_accepted="note" if difference.situation.is_hand_off or was.kind == "system" else "warning",
        topics=("order", *TOPICS_OF_KIND.get(was.kind, ())),
    )


def _index_of_same_text(request: TurnRequest, was: Digest) -> int | None:
    if was.kind not in ("text", "thinking", "system"):
        return None
    for change in request.changes:
        if change.state == "new":
            now = request.digest(change.index)
            is_same_text = (now.size, now.start, now.end) == (was.size, was.start, was.end)
            if is_same_text and (now.role, now.kind) != (was.role, was.kind):
                return change.index
    return None


def _lost(difference: _Difference) -> Candidate:
    attempt, request, change, was = difference.attempt, difference.request, difference.change, difference.was
    loss = next(loss for loss in _LOSSES if loss.applies(difference))
    old = attempt.earlier_version(change)
    before = text_of_element(old) if old else preview(was)
    repair = Repairs(attempt).restoring(change) if loss.case != "trimmed" or attempt.is_refused else ()
    topics = TOPICS_OF_KIND.get(was.kind, ("order",))
    if was.kind == "tool" and request.has("call") and not request.has("tool"):
        topics = ("pairing", *topics)  # some servers refuse calls in a request that defines no tools
    return Candidate(
        kind=HISTORY_LOST,
        evidence=f"{difference.name} was not sent back",
        blame=Blame(request.pointer(change), change.origin, versions_of(before or was.id, None), repair),
        case=loss.case,
        if_accepted="note" if loss.is_excused(difference) else "warning",
        is_fatal=loss.case == "reasoning",
        topics=topics,
        names=(was.id, was.name),
    )


def _is_all_system_text_gone(difference: _Difference) -> bool:
    return difference.was.kind == "system" and not difference.request.has("system")


def _is_for_another_agent(difference: _Difference) -> bool:
    """Other tools suggest another agent too, and that one may need no instructions."""
    have_tools_changed = any(change.was and change.was.kind == "tool" for change in difference.request.changes)
    return have_tools_changed or difference.situation.is_hand_off


def _is_reasoning_still_in_use(difference: _Difference) -> bool:
    return difference.was.kind in _REASONING and difference.is_in_last_reply and difference.is_in_a_tool_loop


def _is_reasoning_left_out_by_choice(difference: _Difference) -> bool:
    """To leave all reasoning out is a choice, unless the model needs it. To drop only its signature is not."""
    request, was = difference.request, difference.was
    if difference.default_severity == "note":
        return True
    if was.kind == "thinking" and needs_its_reasoning(request.model or ""):
        return False
    is_a_whole_item = bool(was.id)
    return is_a_whole_item or "thinking" in _dropped_kinds(request)


def _is_only_prose_kept(difference: _Difference) -> bool:
    """Whether a call of the exchange just before is gone, though its question and its answer are both there."""
    request, was, parent = difference.request, difference.was, difference.attempt.turn.continues
    if was.kind != "call" or was.vendor or parent is None:
        return False
    if difference.situation.is_hand_off or difference.is_in_a_tool_loop:
        return False
    if "text" in _dropped_kinds(request) or request.has("result"):
        return False
    since_the_question = takewhile(lambda element: element.role != "user", reversed(parent.request.history.digests()))
    return was in since_the_question


def _is_the_question_gone(difference: _Difference) -> bool:
    """Whether the model is still at work, and nothing that the user said is left."""
    if (difference.was.kind, difference.was.role) != ("text", "user") or not difference.is_in_a_tool_loop:
        return False
    return all(element.role != "user" for element in difference.request.digests)


def _is_only_the_answer_kept(difference: _Difference) -> bool:
    """Whether a question is gone from between two answers that are both still there."""
    request, change, was = difference.request, difference.change, difference.was
    if (was.kind, was.role) != ("text", "user") or not 0 < change.index < request.element_count:
        return False
    around = request.digests[change.index - 1 : change.index + 1]
    if any((part.kind, part.role) != ("text", "assistant") for part in around):
        return False
    return request.origin(change.index - 1).turn < change.origin.turn == request.origin(change.index).turn


def _may_know_the_question(difference: _Difference) -> bool:
    """Another agent is told its task in other words, and a server may hold the history."""
    return difference.situation.is_hand_off or difference.request.held_by != "resent"


def _looks_like_trimming(difference: _Difference) -> bool:
    if difference.was.kind == "call" and difference.situation.is_retold:
        return True
    return difference.was.kind in _REASONING or difference.default_severity == "note"


def _dropped_kinds(request: TurnRequest) -> set[str]:
    return {change.was.kind for change in request.dropped() if change.was}


class _Loss(Struct, frozen=True):
    """One way to lose an element. It is a warning, or a note if it is excused."""

    case: str  # of `HISTORY_LOST`
    applies: Callable[[_Difference], bool]
    is_excused: Callable[[_Difference], bool]


# The first that applies is the one that is reported.
_LOSSES = (
    _Loss("system", applies=_is_all_system_text_gone, is_excused=_is_for_another_agent),
    _Loss("reasoning", applies=_is_reasoning_still_in_use, is_excused=_is_reasoning_left_out_by_choice),
    _Loss("prose", applies=_is_only_prose_kept, is_excused=lambda _: False),
    _Loss("question", applies=_is_the_question_gone, is_excused=_may_know_the_question),
    _Loss("one side", applies=_is_only_the_answer_kept, is_excused=_may_know_the_question),
    _Loss("trimmed", applies=_looks_like_trimming, is_excused=lambda _: True),
    _Loss("", applies=lambda _: True, is_excused=lambda _: False),
)


# An element that is out of order.


def _moved(difference: _Difference) -> Candidate:
    change, was = difference.change, difference.was
    # Clients often regroup the parts of one reply, and results come in the order in which tools finish.
    is_usual = difference.is_in_last_reply or was.kind in ("call", "result")
    return Candidate(
        kind=HISTORY_REORDERED,
        evidence=f"{difference.name} has moved",
        blame=Blame(difference.request.pointer(change), change.origin),
        if_accepted="note" if is_usual else "warning",
        topics=("order", *TOPICS_OF_KIND.get(was.kind, ())),
    )


def _reply_comes_last(attempt: Attempt) -> Candidate | None:
    """The last reply was put after the new question or results. No old element moved, so `changes` does not say so."""
    request = attempt.request
    last = request.element_count - 1
    if request.held_by != "resent" or last < 0:
        return None
    origin = request.origin(last)
    if not attempt.is_from_last_reply(origin):
        return None
    added = [change.index for change in request.changes if change.state == "new" and change.index < last]
    if not any(request.digest(index).role in ("user", "tool") for index in added):
        return None
    return Candidate(
        kind=HISTORY_REORDERED,
        evidence=f"the reply of turn {origin.turn} is at the end of the request, after messages that are newer than it",
        blame=Blame(request.pointer_at(last), origin),
        if_accepted="warning",
        is_fatal=True,
        topics=("order", "pairing"),
    )
