"""Weigh the suspects in each request. If the server refused it, name the one that explains why."""

import re
from collections import Counter
from collections.abc import Hashable, Iterator
from typing import TYPE_CHECKING

from ratatoskr import jsontext, units
from ratatoskr.check.blame import Blame, both
from ratatoskr.check.catalogue import rules_of
from ratatoskr.check.rule import FindingKind, RunRule
from ratatoskr.check.suspects import Examined, RequestRule, Suspect
from ratatoskr.dialects.complaints import Complaint, read_complaint
from ratatoskr.dialects.facts import Error
from ratatoskr.dialects.pointers import lookup
from ratatoskr.jsondiff import ABSENT, changes
from ratatoskr.jsonedit import JsonEdit
from ratatoskr.timeline.given import label_of, preview
from ratatoskr.timeline.stream import Stream
from ratatoskr.timeline.turn import Turn

if TYPE_CHECKING:
    from ratatoskr.check.findings import Findings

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

_REFUSALS = (200, 400, 404, 409, 413, 422, 500)  # a chat template that raises gives a 500, or an error event
_HEADERS_THAT_VARY = re.compile(
    r"(?i)content-length|date|cookie|x-stainless|trace|baggage|idempot|request-id|amz|authoriz"
)
_CONVINCING = 3


class Refusals(RunRule):
    def __init__(self, findings: "Findings") -> None:
        super().__init__(findings)
        self._rules = [rule() for rule in rules_of(RequestRule)]
        self._looks: Counter[Hashable] = Counter()
        self._accepted: dict[int, Turn] = {}  # by thread, the latest

    def close(self, stream: Stream, position: int) -> None:
        turn = None if stream.turn is None else self.timeline.turns[stream.turn]
        if turn is None or not turn.asked.at(position) or stream is not turn.streams[0]:
            return
        status = stream.response.status if stream.response else 200 * bool(stream.size)
        error = turn.error.at(position) if status in _REFUSALS and not turn.parts_at(position) else None
        request = Examined(self.timeline, turn, self.findings.requests.demands(turn), bool(error), self._looks)
        suspects = [suspect for rule in self._rules for suspect in rule.suspects(request)]
        cause = self._cause(request, error, suspects, status) if error else None
        for suspect in [cause] if cause else suspects:
            if severity := "error" if cause else suspect.if_accepted:
                options = {"known": position, "severity": severity, "case": suspect.case, "blame": suspect.blame}
                self.findings.add(suspect.kind, suspect.evidence, turn.position, **options)  # type: ignore[arg-type]
        if turn.status_at(position) == "done":
            self._accepted[turn.thread.number] = turn

    def _cause(self, request: Examined, error: Error, suspects: list[Suspect], status: int) -> Suspect | None:
        history = next((each.pointer for each in reversed(request.ask.sections) if each.values), "")
        complaint = read_complaint(error, request.body, history)
        if "account" in complaint.topics or not request.digests:
            return None
        is_clear = status not in (200, 404, 500)  # that the request is at fault
        place = complaint.pointer or _named_element(request, complaint)
        best = max(suspects, key=lambda each: _weight(each, complaint, place, is_clear), default=None)
        if (status == 413 or "size" in complaint.topics) and complaint.pointer in (None, "/input", "/messages"):
            return _overflow(request)
        if best and _weight(best, complaint, place, is_clear) >= _CONVINCING:
            return best
        before = self._accepted.get(request.turn.thread.number)
        differences = list(_differences(request, before)) if before else []
        named = [each for each in differences if each.blame and _is_named(each, complaint, place)]
        alone = differences if len(differences) == 1 and is_clear and not place else []
        return next(iter(named or alone), None) or (_new_part(request, place) if before and place else None)


def _named_element(request: Examined, complaint: Complaint) -> str | None:
    named = (at for at, each in enumerate(request.digests) if len(each.id) > 3 and each.id in complaint.words)
    return next(map(request.pointer_at, named), None)


def _weight(suspect: Suspect, complaint: Complaint, place: str | None, is_clear: bool) -> float:
    """How well a suspect fits what the server said."""
    fits = bool(complaint.topics.intersection(suspect.topics))
    is_named = any(len(name) > 1 and name in complaint.words for name in suspect.names)
    distance = _distance(place, suspect.blame.pointer) if place and suspect.blame else None
    nearness = 0 if place is None else -3 if distance is None else {0: 2, 1: 1.5}.get(distance, -0.5)
    is_damage = suspect.if_accepted == "warning" or (suspect.if_accepted == "note" and suspect.case != "trimmed")
    by_itself = 3 * (suspect.is_fatal and is_clear) or 1.5 * suspect.is_fatal
    return (
        by_itself
        + 3 * fits
        - fits * (suspect.topics[:1] in (("tools",), ("field",)))
        + 1.5 * is_named
        + nearness
        + is_damage / 4
    )


def _distance(place: str, pointer: str) -> int | None:
    """How many messages lie between two pointers. None if they are in different fields of the request."""
    (_, field, index, *_), (_, other, other_index, *_) = (f"{each}//".split("/") for each in (place, pointer))
    if field != other:
        return None
    return abs(int(index) - int(other_index)) if index.isdecimal() and other_index.isdecimal() else 0


def _is_named(suspect: Suspect, complaint: Complaint, place: str | None) -> bool:
    assert suspect.blame
    is_there = bool(place) and f"{suspect.blame.pointer}/".startswith(f"{place}/")
    return is_there or any(name in complaint.words for name in suspect.names)


def _differences(request: Examined, before: Turn) -> Iterator[Suspect]:
    """The parameters and headers that differ from those of an accepted request."""
    earlier = request.timeline.digested(before).ask
    for pointer, old, new in changes(earlier.parameters, request.ask.parameters):
        if new not in (request.ask.previous, None):
            versions = both(*(None if each is ABSENT else jsontext.dumps(each) for each in (old, new)))
            edit = JsonEdit("drop", pointer) if old is ABSENT else JsonEdit("set", pointer, old)
            is_in_body = new is ABSENT or lookup(request.body, pointer) is not None
            blame = Blame(pointer, None, versions, (edit,) * is_in_body)
            names = (pointer.rpartition("/")[2], *([new] if isinstance(new, str) else []))
            yield Suspect(REFUSED_CHANGE, f"{pointer} differs from turn {before.number}", blame, names=names)
    old_headers, new_headers = (
        {k.lower(): v for k, v in each.streams[0].request.headers} for each in (before, request.turn)
    )
    for name in old_headers | new_headers:
        if old_headers.get(name) != new_headers.get(name) and not _HEADERS_THAT_VARY.search(name):
            blame = Blame("", None, both(old_headers.get(name), new_headers.get(name)))
            evidence = f"the header {name} differs from turn {before.number}"
            yield Suspect(REFUSED_CHANGE, evidence, blame, names=(name, name.title()))


def _new_part(request: Examined, place: str) -> Suspect | None:
    for index in range(len(request.digests)):
        origin, each = request.context.origin(index), request.digests[index]
        if index >= (request.shared_prefix or 0) and _overlap(place, request.pointer_at(index)):
            source = f"that turn {origin.turn} streamed" if origin.streamed else "that this request adds"
            evidence = f"the server names the {label_of(each)} part {source}: {jsontext.dumps(preview(each))}"
            return Suspect(REFUSED_CHANGE, evidence, Blame(place, origin))
    return None


def _overlap(a: str, b: str) -> bool:
    return f"{a}/".startswith(f"{b}/") or f"{b}/".startswith(f"{a}/")


def _overflow(request: Examined) -> Suspect:
    sizes = [each.size for each in request.digests]
    index = sizes.index(max(sizes))
    size, share = units.size(sizes[index]), sizes[index] / max(sum(sizes), 1)
    evidence = (
        f"{units.counted(len(sizes), 'part')} hold {units.size(sum(sizes))}; the largest is the "
        f"{label_of(request.digests[index])} part, with {size} ({share:.0%})"
    )
    if limit := request.demands.limit:
        evidence += f", and {limit.value:,} tokens are set aside for the reply"
    return Suspect(CONTEXT_OVERFLOW, evidence, Blame(request.pointer_at(index), request.context.origin(index)))
