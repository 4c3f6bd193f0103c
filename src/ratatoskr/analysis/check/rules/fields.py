"""Compare the fields around each part that is sent back with those that the server gave it."""

from collections.abc import Iterator

from ratatoskr.analysis.check.candidates import Attempt, Candidate, RequestRule
from ratatoskr.analysis.check.findings import Blame, versions_of
from ratatoskr.analysis.check.kinds import FindingKind
from ratatoskr.analysis.check.repairs import CorrectMessage, Repairs
from ratatoskr.core import jsontext
from ratatoskr.core.jsondiff import ABSENT
from ratatoskr.core.jsontext import Json
from ratatoskr.core.pointer import JsonEdit, child_pointer, lookup
from ratatoskr.dialects.elements import Element
from ratatoskr.timeline.request import Origin, TurnRequest

FIELD_CHANGED = FindingKind(
    code="field-changed",
    group="history",
    severity="warning",
    title="a field of the reply was added, changed or dropped",
    explanation="""
        The model's message was sent back with the right text, but the fields around the text differ. Servers refuse
        fields that they do not know, and some need their own ids and signatures back.

        If the server accepted the request, this is reported only for a field that the model needs.
    """,
    example="""
        request
          user: When is high tide?
        reply
          assistant: At noon.
        request POST /v1/chat/completions {"messages": [
            {"role": "user", "content": "When is high tide?"},
            {"role": "assistant", "content": "At noon.", "parsed": null},    <-- the SDK added "parsed"
            {"role": "user", "content": "And the wind?"}]}
        reply 422
          error: messages.1.parsed: Extra inputs are not permitted
    """,
    cause="The application converts the reply to its own message type and back, and this field does not survive.",
    advice="Keep the message objects from the reply, and send those back unchanged.",
    when={
        "extra": (
            "The message still has a field that the SDK added, or one that belongs only in a stream.",
            "Remove that field before you send the message back.",
        ),
    },
    persists=True,
)

_DEEPEST = 5  # steps in the pointer of an object whose fields are still compared
_ARGUMENTS = ("input", "args")  # these are a call's content, which `faithfulness.py` compares


class ChangedFields(RequestRule):
    def candidates(self, attempt: Attempt) -> Iterator[Candidate]:
        request, parent = attempt.request, attempt.turn.continues
        if parent is None or request.held_by != "resent":
            return
        if not (attempt.is_refused or request.dialect.wants_back):
            return
        if not attempt.may_read("fields", bool(parent.calls(request.position))):
            return
        indexes = _indexes_by_meaning(attempt)
        for message in Repairs(attempt).reply:
            for element, digest in zip(message.elements, message.digests, strict=True):
                if digest.meaning in indexes:
                    yield from _compare_element(attempt, indexes[digest.meaning], message, element)


def _indexes_by_meaning(attempt: Attempt) -> dict[int, int]:
    """Where the request has each element of the last reply, by the meaning that it had in the reply."""
    request = attempt.request
    indexes = {
        request.digest(index).meaning: index
        for index in range(request.shared_prefix or 0, request.element_count)
        if attempt.is_from_last_reply(request.origin(index))
    }
    for change in request.changes:
        if change.was and change.state == "changed":
            indexes[change.was.meaning] = change.index
    return indexes


def _compare_element(attempt: Attempt, index: int, message: CorrectMessage, element: Element) -> Iterator[Candidate]:
    """Compare the fields of an element's message, and then its own, if it lies as deep as it did in the reply."""
    request = attempt.request
    section, place = request.message_of(index)
    message_pointer = section.pointer_of(place)
    inner_pointer = request.element(index).pointer.removeprefix(message_pointer)
    objects = [(message_pointer, message.value)]
    if inner_pointer and inner_pointer.count("/") == element.pointer.count("/"):
        objects.append((message_pointer + inner_pointer, lookup(message.value, element.pointer)))
    origin = request.origin(index)
    for object_pointer, given in objects:
        for pointer, key, old, new in _field_pairs(given, lookup(request.json, object_pointer), object_pointer):
            if old is ABSENT:
                yield _extra_field(pointer, key, new, origin)
            elif _is_spoiled(key, old, new):
                yield _spoiled_field(request, pointer, key, old=old, new=new, origin=origin)


def _field_pairs(given: Json, sent: Json, pointer: str) -> Iterator[tuple[str, str, Json, Json]]:
    """The pointer, key and two values of each field. Unlike `jsondiff.changes`, this takes a list as one value."""
    if not (isinstance(given, dict) and isinstance(sent, dict)):
        return
    for key in given | sent:
        old, new, inner = given.get(key, ABSENT), sent.get(key, ABSENT), child_pointer(pointer, key)
        if not (isinstance(old, dict) and isinstance(new, dict)):
            yield inner, key, old, new
        elif inner.count("/") <= _DEEPEST and key not in _ARGUMENTS:
            yield from _field_pairs(old, new, inner)


def _is_spoiled(key: str, old: Json, new: Json) -> bool:
    """Whether a field that held something is gone, is another id, or has turned into or from an object."""
    if not old or old == new:
        return False
    return new in (ABSENT, None) or key == "id" or isinstance(old, dict) != isinstance(new, dict)


def _extra_field(pointer: str, key: str, value: Json, origin: Origin) -> Candidate:
    return Candidate(
        kind=FIELD_CHANGED,
        evidence=f"the message is sent back with a field `{key}`, which the reply did not have",
        blame=Blame(pointer, origin, versions_of(None, jsontext.display(value)), (JsonEdit("drop", pointer),)),
        case="extra",
        names=(key,),
    )


def _spoiled_field(request: TurnRequest, pointer: str, key: str, *, old: Json, new: Json, origin: Origin) -> Candidate:
    versions = versions_of(jsontext.dumps(old), None if new is ABSENT else jsontext.dumps(new))
    wants_back = request.dialect.wants_back
    return Candidate(
        kind=FIELD_CHANGED,
        evidence=(
            f"the field `{key}` from the reply in turn {origin.turn} was {'dropped' if new is ABSENT else 'changed'}"
        ),
        blame=Blame(pointer, origin, versions, (JsonEdit("set", pointer, old),)),
        if_accepted="warning" if wants_back and wants_back(key, old) else None,
        topics=("thinking", "reference") if key == "id" else (),
        names=(key,),
    )
