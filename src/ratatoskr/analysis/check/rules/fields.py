"""Compare the fields around each part that is sent back with those that the server gave it."""

from collections.abc import Iterator

from ratatoskr.analysis.check.blame import Blame, both
from ratatoskr.analysis.check.repairs import Repairs
from ratatoskr.analysis.check.rule import FindingKind
from ratatoskr.analysis.check.suspects import Attempt, RequestRule, Suspect
from ratatoskr.core import jsontext
from ratatoskr.core.jsondiff import ABSENT
from ratatoskr.core.jsontext import Json
from ratatoskr.core.pointer import JsonEdit, child_pointer, lookup

FIELD_CHANGED = FindingKind(
    "field-changed", "history", "warning", "a field of the reply is not sent back as it came",
    "The application converts the reply to its own type and back, and this does not survive.",
    "Keep the reply's own objects, and send those back.",
    when={"extra": ("An SDK's own field, or one that only a stream has, was left in.", "Leave it out.")},
    manual="If the server took the request, only for a field that the model needs.", persists=True,
)  # fmt: skip


class Fields(RequestRule):
    def suspects(self, attempt: Attempt) -> Iterator[Suspect]:
        request = attempt.request
        parent, context = attempt.turn.continues, request
        if not (parent and context.held_by == "resent" and (attempt.is_refused or request.dialect.wants_back)):
            return
        if not attempt.may_read("fields", bool(parent.calls(request.position))):
            return
        origins = ((index, context.origin(index)) for index in range(request.shared_prefix or 0, len(request.digests)))
        sent = {
            request.digests[at].meaning: at
            for at, origin in origins
            if origin.streamed and origin.turn == parent.number
        }
        sent |= {each.was.meaning: each.index for each in context.changes if each.was and each.state == "changed"}
        for source in Repairs(attempt).reply:
            for element, digest in zip(source.elements, source.digests, strict=True):
                if (index := sent.get(digest.meaning)) is not None:
                    section, place = request.message_of(index)
                    own = request.element(index).pointer.removeprefix(section.pointer_of(place))
                    for pointer in dict.fromkeys(("", own if own.count("/") == element.pointer.count("/") else "")):
                        given = lookup(source.value, element.pointer if pointer else "")
                        yield from _compare(attempt, index, section.pointer_of(place) + pointer, given)


def _compare(attempt: Attempt, index: int, pointer: str, given: Json) -> Iterator[Suspect]:
    request = attempt.request
    sent, origin = lookup(request.json, pointer), request.origin(index)
    if not (isinstance(given, dict) and isinstance(sent, dict)):
        return
    for key in given | sent:
        old, new, at = given.get(key, ABSENT), sent.get(key, ABSENT), child_pointer(pointer, key)
        if isinstance(old, dict) and isinstance(new, dict):
            yield from _compare(attempt, index, at, old) if at.count("/") < 6 and key not in ("input", "args") else ()
        elif old is ABSENT:
            blame = Blame(at, origin, both(None, jsontext.display(new)), (JsonEdit("drop", at),))
            yield Suspect(FIELD_CHANGED, f"`{key}` was not in the reply", blame, "extra", names=(key,))
        elif (
            old
            and (new in (ABSENT, None) or key == "id" or isinstance(old, dict) != isinstance(new, dict))
            and old != new
        ):
            versions = both(jsontext.dumps(old), None if new is ABSENT else jsontext.dumps(new))
            evidence = f"`{key}` of what turn {origin.turn} streamed is {'missing' if new is ABSENT else 'changed'}"
            suspect = Suspect(FIELD_CHANGED, evidence, Blame(at, origin, versions, (JsonEdit("set", at, old),)))
            suspect.if_accepted = "warning" if (wanted := request.dialect.wants_back) and wanted(key, old) else None
            suspect.topics, suspect.names = ("thinking", "reference") if key == "id" else (), (key,)
            yield suspect
