"""Weigh the suspects in each request. If the server refused it, name the one that explains why."""

from collections import Counter
from collections.abc import Hashable
from itertools import islice
from typing import TYPE_CHECKING

from msgspec.structs import replace

from ratatoskr.analysis.check.blame import Blame
from ratatoskr.analysis.check.catalogue import rules_of
from ratatoskr.analysis.check.novelties import Novelty, new_headers, new_parameters, new_types, unsent_fields
from ratatoskr.analysis.check.rule import FindingKind, RunRule
from ratatoskr.analysis.check.rules.fields import FIELD_CHANGED
from ratatoskr.analysis.check.suspects import Attempt, RequestRule, Suspect
from ratatoskr.core import jsontext, units
from ratatoskr.core.pointer import JsonEdit, lookup
from ratatoskr.core.records import header_value
from ratatoskr.core.wire import statuses
from ratatoskr.dialects.complaints import Complaint
from ratatoskr.dialects.vendors import session_of
from ratatoskr.timeline.context import label_of, preview
from ratatoskr.timeline.stream import Stream
from ratatoskr.timeline.turn import Turn

if TYPE_CHECKING:
    from ratatoskr.analysis.check.findings import Findings

REFUSED_CHANGE = FindingKind(
    "refused-change", "history", "error", "the server refuses something that is new in this request",
    "It took the request before, which did not have this.", "Undo or mend this change.",
    manual="For the parameter, header or part that the server names, or the only one that differs.", persists=True,
)  # fmt: skip
CONTEXT_OVERFLOW = FindingKind(
    "context-overflow", "history", "error", "the request has outgrown the model's context",
    "Nothing limits the size of results or of the history.", "Cap or summarise the largest part, or compact sooner.",
    persists=True,
)  # fmt: skip
REFUSED_PART = FindingKind(
    "refused-part", "history", "error", "the server refuses one part of the request",
    "This server or model does not take it.", "Mend it, or leave it out.",
    manual="For what the server names, when no other cause fits.", persists=True,
)  # fmt: skip

_HEADER_AT_FAULT = {401: "", 403: "", 406: "accept", 415: "content-type"}  # or else any that is gone
_CONVINCING = 3


class Refusals(RunRule):
    def __init__(self, findings: "Findings") -> None:
        super().__init__(findings)
        self._rules = [rule() for rule in rules_of(RequestRule)]
        self._looks: Counter[Hashable] = Counter()
        self._accepted: dict[int, Turn] = {}  # by thread, the latest

    def close(self, stream: Stream, position: int) -> None:
        turn = None if stream.turn is None else self.timeline.turns[stream.turn]
        if turn is None or not turn.request_at(position) or stream is not turn.first_stream:
            return
        status = stream.response.status if stream.response else 200 * bool(stream.size)
        has_replied = turn.parts_at(position) and turn.request.held_by != "none"
        error = None if has_replied else turn.error.at(position)
        refusal = error if status in statuses.MAY_REFUSE_THE_CONTENT else None
        attempt = Attempt(self.timeline, turn, refusal, self._looks, position)
        suspects = [suspect for rule in self._rules for suspect in rule.suspects(attempt)]
        before, cause = self._accepted.get(turn.thread.number), None
        if refusal and attempt.complaint:
            cause = _cause(attempt, attempt.complaint, suspects, before, status)
        elif status in _HEADER_AT_FAULT and before:
            headers = new_headers(attempt, before)
            cause = _alone([each for each in headers if each.is_lost_header or _HEADER_AT_FAULT[status] in each.names])
        for suspect in [cause] if cause else suspects:
            if severity := "error" if cause else suspect.if_accepted:
                options = {"known": position, "severity": severity, "case": suspect.case, "blame": suspect.blame}
                self.findings.add(suspect.kind, suspect.evidence, turn.position, **options)  # type: ignore[arg-type]
        if turn.status_at(position) == "done":
            self._accepted[turn.thread.number] = turn


def _cause(
    attempt: Attempt, complaint: Complaint, suspects: list[Suspect], before: Turn | None, status: int
) -> Suspect | None:
    """A known fault that fits the complaint; else what is new since `before`; else just what the server names."""
    if "account" in complaint.topics:
        return None
    is_clear = status not in (200, 404, 500)  # that the request is at fault
    is_exact = complaint.pointer and complaint.pointer.count("/") > 1  # a bare word may match a parameter by chance
    place = complaint.pointer if is_exact else _named_element(attempt, complaint) or complaint.pointer
    headers = list(new_headers(attempt, before)) if before else []
    lost = [each for each in headers if each.is_lost_header]
    is_too_big = status == 413 or "size" in complaint.topics
    if is_too_big and attempt.request.digests and complaint.pointer in (None, "/input", "/messages"):
        return _alone(lost) or _overflow(attempt)
    best = max(suspects, key=lambda each: _weight(each, complaint, place, is_clear), default=None)
    if best and _weight(best, complaint, place, is_clear) >= _CONVINCING:
        return best
    settings = [*new_parameters(attempt, before), *headers] if before else []
    types = list(new_types(attempt, before)) if before and is_clear and "type" in complaint.topics else []
    if named := next((each for each in (*settings, *types) if _is_named(each, complaint, place)), None):
        return _alone([named])
    if is_clear and (unsent := _alone(list(islice(unsent_fields(attempt, complaint), 1)))):
        return replace(unsent, kind=FIELD_CHANGED)
    if part := place and _named_part(attempt, place, is_new=before is not None):
        return part
    if is_clear and attempt.request.dialect.provider and (alone := _alone(lost if place else settings)):
        return alone
    return _named_field(attempt, complaint, place) if is_clear else None


def _alone(novelties: list[Novelty]) -> Suspect | None:
    return Suspect(REFUSED_CHANGE, novelties[0].evidence, novelties[0].blame) if len(novelties) == 1 else None


def _named_element(attempt: Attempt, complaint: Complaint) -> str | None:
    named = (at for at, each in enumerate(attempt.request.digests) if len(each.id) > 3 and each.id in complaint.words)
    return next(map(attempt.request.pointer_at, named), None)


def _weight(suspect: Suspect, complaint: Complaint, place: str | None, is_clear: bool) -> float:
    """How well a suspect fits what the server said."""
    shared = complaint.topics.intersection(suspect.topics)
    is_named = any(len(name) > 1 and name in complaint.words for name in suspect.names)
    distance = _distance(place, suspect.blame.pointer) if place and suspect.blame else None
    nearness = 0 if place is None else -3 if distance is None else {0: 2, 1: 1.5}.get(distance, -0.5)
    is_damage = suspect.if_accepted == "warning" or (suspect.if_accepted == "note" and suspect.case != "trimmed")
    by_itself = suspect.is_fatal * (3 if is_clear else 1.5)
    fit = 0 if not shared else 2 if shared <= {"tools", "field"} else 3  # most complaints have such words
    return by_itself + fit + 1.5 * is_named + nearness + is_damage / 4


def _distance(place: str, pointer: str) -> int | None:
    """How many messages lie between two pointers. None if they are in different fields of the request."""
    (_, field, index, *_), (_, other, other_index, *_) = (f"{each}//".split("/") for each in (place, pointer))
    if field != other:
        return None
    return abs(int(index) - int(other_index)) if index.isdecimal() and other_index.isdecimal() else 0


def _is_named(novelty: Novelty, complaint: Complaint, place: str | None) -> bool:
    pointer = novelty.blame.pointer
    if place and pointer and _distance(place, pointer) is not None:
        return f"{pointer}/".startswith(f"{place}/")
    return not complaint.words.isdisjoint(novelty.names)


def _named_part(attempt: Attempt, place: str, is_new: bool) -> Suspect | None:
    """The part at `place`, if it is one that the request before did not have."""
    request = attempt.request
    for index in range(request.shared_prefix or 0, len(request.digests)) if is_new else ():
        if _overlap(place, request.elements[index].pointer):
            origin, each = request.origin(index), request.digests[index]
            source = f"that turn {origin.turn} streamed" if origin.streamed else "that this request adds"
            evidence = f"the server names the {label_of(each)} part {source}: {jsontext.dumps(preview(each))}"
            return Suspect(REFUSED_CHANGE, evidence, Blame(place, origin))
    return None


def _named_field(attempt: Attempt, complaint: Complaint, place: str | None) -> Suspect | None:
    request = attempt.request
    header, sent = complaint.header, request.headers
    if header and not (header_value(sent, header) or session_of([(header, "any")])):
        return Suspect(REFUSED_PART, f"the request has no header {header}", Blame(""))
    if place is None or place == "/model" or not request.dialect.provider:
        return None
    value, is_parameter = (
        jsontext.dumps(lookup(request.json, place)),
        lookup(request.parsed.parameters, place) is not None,
    )
    blame = Blame(place, None, None, (JsonEdit("drop", place),) * is_parameter)
    return Suspect(REFUSED_PART, f"{place} is {value[:120]}", blame)


def _overlap(a: str, b: str) -> bool:
    return f"{a}/".startswith(f"{b}/") or f"{b}/".startswith(f"{a}/")


def _overflow(attempt: Attempt) -> Suspect:
    request = attempt.request
    sizes = [each.size for each in request.digests]
    index = sizes.index(max(sizes))
    size, share = units.size(sizes[index]), sizes[index] / max(sum(sizes), 1)
    evidence = (
        f"{units.counted(len(sizes), 'part')} hold {units.size(sum(sizes))}; the largest is the "
        f"{label_of(request.digests[index])} part, with {size} ({share:.0%})"
    )
    if limit := request.demands.limit:
        evidence += f", and {limit.value:,} tokens are set aside for the reply"
    return Suspect(CONTEXT_OVERFLOW, evidence, Blame(request.pointer_at(index), request.origin(index)))
