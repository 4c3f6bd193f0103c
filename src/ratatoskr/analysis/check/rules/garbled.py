"""Find content that misleads the model: it is garbled, given to the wrong call, or there twice."""

import re
from collections.abc import Iterator
from itertools import combinations

from ratatoskr.analysis.check.candidates import (
    TOPICS_OF_KIND,
    Attempt,
    Candidate,
    RequestRule,
    describe_element,
    name_of,
)
from ratatoskr.analysis.check.damage import damage_to
from ratatoskr.analysis.check.findings import Blame, versions_of
from ratatoskr.analysis.check.kinds import FindingKind
from ratatoskr.analysis.check.repairs import Repairs
from ratatoskr.core import jsontext, units
from ratatoskr.core.jsontext import Json
from ratatoskr.core.pointer import leaves
from ratatoskr.dialects.elements import Element
from ratatoskr.timeline.context import preview, text_of_element
from ratatoskr.timeline.digests import DISTINCTIVE, Digest
from ratatoskr.timeline.request import Change, Origin, TurnRequest
from ratatoskr.timeline.turn import ToolCallView

GARBLED_CONTENT = FindingKind(
    code="garbled-content",
    group="history",
    severity="warning",
    title="the model is given content that it cannot use",
    explanation="""
        A message or a tool's result does not hold the data that it should. It is a printed object, wrongly decoded
        text, a file as base64, or the result of a different call. The server accepts it, and the model guesses or
        makes something up.
    """,
    example="""
        request
          user: When is high tide?
          call c1: tide {}
          result c1: [object Promise]    <-- the tool was not awaited
        reply
          assistant: It is probably at six.
    """,
    cause="The application turned a value into text without awaiting it or serialising it.",
    advice="Await the value, and send it as JSON.",
    when={
        "binary": (
            "A file is sent as base64 text. That costs many tokens, and the model cannot see the file.",
            "Send the file as an image or a document, not as text.",
        ),
        "encoding": ("The application read UTF-8 text as Latin-1 or Windows-1252.", "Read the text as UTF-8."),
        "swapped": (
            "The application matches results to calls in the order in which the tools finish.",
            "Match each result to its call by id.",
        ),
    },
    persists=True,
)
HISTORY_DOUBLED = FindingKind(
    code="history-doubled",
    group="history",
    severity="warning",
    title="part of the conversation is sent twice",
    explanation="""
        The request holds the same message, tool call or tool definition twice. That wastes tokens on every later
        turn, and can make the model repeat itself. Many servers refuse a request that repeats an id.
    """,
    example="""
        request
          user: When is high tide?
        reply
          assistant: At noon.
        request
          user: When is high tide?
          assistant: At noon.
          assistant: At noon.    <-- the model said this only once
          user: And the wind?
        reply
          assistant: It is calm.
    """,
    cause="Two places in the code add it to the history, or a retry added it again.",
    advice="Add each message to the history in one place, outside any retry loop.",
    when={
        "kept": (
            "The request refers to a history that the server already holds, and also sends that history again.",
            "Send only the new messages.",
        ),
    },
    persists=True,
)

_UNSERIALISED = re.compile(
    r'\[?"?(\[object \w+\]|undefined"?\Z|<(coroutine|(async_)?generator) object'
    r"|<[\w.]+ object at 0x|System\.Threading\.Tasks|Promise \{ <pending>|[a-z][\w.$]+\.[A-Z][\w$]+@[0-9a-f]{6,8}\Z)"
)
_PRINTED_PARTS = re.compile(r"\[\{'type': '(text|image|input_)")
_BASE64_FILE = re.compile(r"(;base64,|(?<![\w+/])(iVBORw0KGg|/9j/4|JVBERi0))")
_MOJIBAKE = re.compile("â€[™œ“”¦\x9d]|Ã[©¨¤¶¼¡³±§]|ðŸ")
_LONG_BASE64 = 8000
_MOST_CALLS = 8  # of one reply, whose results are compared in pairs


class GarbledContent(RequestRule):
    def candidates(self, attempt: Attempt) -> Iterator[Candidate]:
        request = attempt.request
        for change in request.changes:
            if change.state not in ("new", "changed"):
                continue
            part = request.digest(change.index)
            if part.kind not in ("result", "text", "system") or part.role == "assistant":
                continue
            case = _how_garbled(part)
            if case is not None and attempt.may_read("garbled", case):
                yield Candidate(
                    kind=GARBLED_CONTENT,
                    evidence=f"{name_of(part)} ({units.size(part.size)}) reads {jsontext.dumps(preview(part))}",
                    blame=Blame(request.pointer(change), change.origin, offset=0),
                    case=case,
                    if_accepted="warning",
                )


def _how_garbled(part: Digest) -> str | None:
    """A case of `GARBLED_CONTENT`, which may be the empty one, or None if the part is sound."""
    if part.size > _LONG_BASE64 and not part.start.startswith("[") and _BASE64_FILE.search(part.start):
        return "binary"
    if _MOJIBAKE.search(part.start + part.end):
        return "encoding"
    return "" if is_unserialised(part) else None


def is_unserialised(part: Digest) -> bool:
    """Whether a whole part is a program's object, printed as text."""
    return bool(_UNSERIALISED.match(part.start) or (part.kind == "text" and _PRINTED_PARTS.match(part.start)))


class SwappedResults(RequestRule):
    """Finds two results of which each speaks of what only the other's call asked for."""

    def candidates(self, attempt: Attempt) -> Iterator[Candidate]:
        request, parent = attempt.request, attempt.turn.continues
        if parent is None:
            return
        calls = [call for call in parent.calls(request.position)[:_MOST_CALLS] if call.answered_in == request.turn]
        if len(calls) < 2:
            return
        views = [(call, call.view(request.position)) for call in calls]
        for (call, a), (_, b) in combinations(views, 2):
            if not _are_crossed(a, b):
                continue
            first, second = (_result_element(request, view, among=len(calls)) for view in (a, b))
            if first and second and attempt.may_read("swapped"):
                repairs = Repairs(attempt)
                swap = repairs.setting(first, first.value, second.value)
                swap += repairs.setting(second, second.value, first.value)
                versions = versions_of(text_of_element(second), text_of_element(first))
                yield Candidate(
                    kind=GARBLED_CONTENT,
                    evidence=f"the results of {a.name} {a.arguments_raw} and {b.name} {b.arguments_raw} are swapped",
                    blame=Blame(first.pointer, Origin(call.turn, call.position, streamed=True), versions, swap),
                    case="swapped",
                    if_accepted="warning",
                )
                return


def _are_crossed(a: ToolCallView, b: ToolCallView) -> bool:
    strings_of_a, strings_of_b = _strings(a.arguments), _strings(b.arguments)
    only_in_a, only_in_b = strings_of_a - strings_of_b, strings_of_b - strings_of_a
    result_of_a, result_of_b = jsontext.display(a.result), jsontext.display(b.result)
    if _mentions(result_of_a, only_in_a) or _mentions(result_of_b, only_in_b):
        return False
    return _mentions(result_of_a, only_in_b) and _mentions(result_of_b, only_in_a)


def _result_element(request: TurnRequest, call: ToolCallView, *, among: int) -> Element | None:
    """The element that holds a call's result, among the last few results of the request."""
    indexes = [index for index, digest in enumerate(request.digests) if digest.kind == "result"][-among:]
    return next((element for element in map(request.element, indexes) if element.value == call.result), None)


def _strings(arguments: Json) -> set[str]:
    return {value for _, value in leaves(arguments) if isinstance(value, str) and len(value) > 3}


def _mentions(result: str, strings: set[str]) -> bool:
    """Only at its start, where a result says what it is about. Further on, two files may well name each other."""
    return len(result) < 1000 and any(string in result[:80] for string in strings)


class Duplicates(RequestRule):
    def candidates(self, attempt: Attempt) -> Iterator[Candidate]:
        for change in attempt.request.changes:
            if change.state == "doubled" and change.was and _is_a_mistake(attempt, change, change.was):
                if attempt.may_read("doubled", change.was.kind, change.was.role):
                    yield _doubled(attempt, change, change.was)
            elif change.state in ("new", "changed"):
                now = attempt.request.digest(change.index)
                if now.kind == "system" and now.size >= DISTINCTIVE:
                    yield from _system_message_again(attempt, change, now)
                    yield from _system_text_added_to_itself(attempt, change, now)


def _is_a_mistake(attempt: Attempt, change: Change, was: Digest) -> bool:
    if not (was.start.strip() or was.id):
        return False
    follows_itself = attempt.request.digests[change.index - 1].spelling == was.spelling
    if was.id or was.role == "system" or follows_itself:
        return True
    if change.origin.turn == attempt.turn.number:
        return False  # the examples in a prompt may repeat an answer
    return change.origin.streamed or was.role != "assistant"


def _doubled(attempt: Attempt, change: Change, was: Digest) -> Candidate:
    is_kept_by_server = attempt.request.held_by == "kept"
    repair = () if is_kept_by_server else Repairs(attempt).dropping(change.index)
    return Candidate(
        kind=HISTORY_DOUBLED,
        evidence=f"{describe_element(was, change.origin)} is in the request twice: {jsontext.dumps(preview(was))}",
        blame=Blame(attempt.request.pointer(change), change.origin, repair=repair),
        case="kept" if is_kept_by_server else "",
        if_accepted="warning",
        is_fatal=bool(was.id) or was.kind == "tool",
        topics=("duplicate", *TOPICS_OF_KIND.get(was.kind, ("order",))),
        names=(was.id, was.name),
    )


def _system_message_again(attempt: Attempt, change: Change, now: Digest) -> Iterator[Candidate]:
    """The system text from the start of the request is added to the history as a new message."""
    preamble = attempt.request.preamble
    if change.was or change.index < len(preamble) or attempt.request.held_by != "resent":
        return
    first = next((index for index, digest in enumerate(preamble.digests()) if digest.meaning == now.meaning), None)
    if first is not None and attempt.may_read("system again"):
        yield _doubled(attempt, Change("doubled", change.index, now, preamble.origin(first)), now)


def _system_text_added_to_itself(attempt: Attempt, change: Change, now: Digest) -> Iterator[Candidate]:
    has_doubled_in_size = change.was and now.size >= 2 * change.was.size >= DISTINCTIVE
    if not (has_doubled_in_size and attempt.may_read("system grew")):
        return
    old, new = attempt.earlier_version(change), attempt.request.element(change.index)
    if old is None:
        return
    before, after = text_of_element(old), text_of_element(new)
    if damage_to(before, after) == "repeated":
        repair = Repairs(attempt).setting(new, after, before)
        yield Candidate(
            kind=HISTORY_DOUBLED,
            evidence=f"{describe_element(now, change.origin)} now holds its own text twice",
            blame=Blame(new.pointer, change.origin, versions_of(before, after), repair),
            if_accepted="warning",
        )
