"""Run the request rules, and choose which of their candidates explains a refusal.

Theory of operation

When a turn closes, every `RequestRule` returns the things in its request that may be wrong. If the server accepted the
request, each candidate is reported at its `if_accepted` severity, or not at all if it has none.

If the server refused it, we want one cause. `dialects/complaints.py` reads the error message into a `Complaint`: its
topics, its words, and the place in the request that it names. Then the first of these that gives an answer wins:

1. The request is too large. The cause is a lost header, which may have raised the limit, or else the largest part.
2. A rule's candidate fits the complaint. Each is given the points listed below, and the best needs `_CONVINCING`.
3. The complaint names a parameter, header or type that differs from the thread's last accepted request.
4. The complaint asks for a field that the server's own last reply had.
5. The complaint names a part that this request adds.
6. Exactly one parameter or header differs from the last accepted request.
7. The complaint names a header or a field, of which we know nothing more, or lists the values that it takes.

Nothing in the messages explains a complaint about the account, a model that does not exist, or a missing route.

For example, a request lacks a tool's result, and the server answers 400, "tool_calls must be followed by tool
messages". The candidate `tool-without-result` is fatal (3 points), shares the topic "pairing" (3), and would be a
warning anyway (0.25). An empty message in the same request shares no topic and scores 0.

The cause is reported as an error, and the other candidates are dropped. With no cause, they are reported as if the
request had been accepted.
"""

from collections import Counter
from collections.abc import Hashable
from functools import cached_property

from msgspec.structs import replace

from ratatoskr.analysis.check.candidates import Attempt, Candidate, RequestRule
from ratatoskr.analysis.check.findings import Findings
from ratatoskr.analysis.check.repairs import is_safe
from ratatoskr.analysis.check.rule import RunRule
from ratatoskr.analysis.check.rules.request_changes import (
    changed_headers,
    changed_parameters,
    changed_types,
    field_at,
    is_within,
    lost_headers,
    missing_header,
    new_part_at,
    overflow,
    unsent_field,
    value_not_allowed,
)
from ratatoskr.analysis.check.rules.server_state import STALE_REFERENCE
from ratatoskr.core.records import Gap, Note
from ratatoskr.core.wire import statuses
from ratatoskr.dialects.complaints import Complaint
from ratatoskr.dialects.facts import Error, Severity
from ratatoskr.dialects.vendors import HISTORY_POINTERS
from ratatoskr.timeline.chooser import url_path
from ratatoskr.timeline.stream import Stream
from ratatoskr.timeline.turn import Turn

# The points that a candidate can get.
_CONVINCING = 3
_FATAL = 3  # most servers refuse it
_FATAL_BUT_STATUS_UNCLEAR = 1.5
_SHARED_TOPIC = 3
_SHARED_VAGUE_TOPIC = 2
_NAMED = 1.5  # the complaint holds its id, key or tool
_SAME_MESSAGE = 2  # these four count only if the complaint names a place
_NEXT_MESSAGE = 1.5
_DISTANT_MESSAGE = -0.5
_OTHER_FIELD = -3
_FAULT_ANYWAY = 0.25  # it would be reported without the refusal, which breaks a tie

_VAGUE_TOPICS = {"tools", "field"}  # most complaints have words for these
_TOPICS_OF_MESSAGES = {"pairing", "duplicate", "media", "encoding", "signature"}  # which no setting can explain
_NO_STATUS = 0
_UNCLEAR_STATUSES = (200, 404, 500)  # with these, the request may not be at fault at all
_HEADER_AT_FAULT = {401: "", 403: "", 406: "accept", 415: "content-type"}  # besides any header that is gone
_SHORTEST_ID = 4  # a shorter one may be in a complaint by chance


class Refusals(RunRule):
    def __init__(self, findings: Findings, rules: list[RequestRule]) -> None:
        super().__init__(findings)
        self._rules = rules
        self._reads: Counter[Hashable] = Counter()
        self._last_accepted: dict[int, Turn] = {}  # by thread
        self._missed: set[int | None] = set()  # the streams that a rerun could not answer

    def note(self, note: Note | Gap, position: int) -> None:
        if isinstance(note, Note) and note.kind == "miss":
            self._missed.add(note.stream)

    def close(self, stream: Stream, position: int) -> None:
        if stream.turn is None:
            return
        turn = self.timeline.turns[stream.turn]
        if not turn.request_at(position) or stream is not turn.first_stream:
            return
        # The error that a rerun gives for a miss is its own, so no server has judged this request.
        status = _NO_STATUS if stream.number in self._missed else _status_of(stream)
        refusal = _refusal_in(turn, status, position)
        attempt = Attempt(self.timeline, turn, refusal=refusal, reads=self._reads, closed_at=position)
        candidates = [candidate for rule in self._rules for candidate in rule.candidates(attempt)]
        if cause := self._cause(attempt, candidates, status):
            self._report(cause, "error", turn, position)
        else:
            for candidate in candidates:
                if candidate.if_accepted:
                    self._report(candidate, candidate.if_accepted, turn, position)
        if turn.status_at(position) == "done":
            self._last_accepted[turn.thread.number] = turn

    def _cause(self, attempt: Attempt, candidates: list[Candidate], status: int) -> Candidate | None:
        accepted = self._last_accepted.get(attempt.turn.thread.number)
        if attempt.is_refused and attempt.complaint:
            return _Refusal(attempt, attempt.complaint, status, accepted).cause(candidates)
        if status in _HEADER_AT_FAULT and accepted:
            lost, name = lost_headers(attempt, accepted), _HEADER_AT_FAULT[status]
            changed = changed_headers(attempt, accepted)
            return _only([header for header in changed if header in lost or name in header.names])
        return None

    def _report(self, candidate: Candidate, severity: Severity, turn: Turn, position: int) -> None:
        blame = candidate.blame
        if blame.repair and not is_safe(blame.repair, turn.request):
            blame = replace(blame, repair=())
        self.findings.add(
            candidate.kind,
            candidate.evidence,
            turn.position,
            known=position,
            severity=severity,
            case=candidate.case,
            blame=blame,
        )


def _status_of(stream: Stream) -> int:
    """A body that was saved without its head counts as a 200."""
    if stream.response:
        return stream.response.status
    return 200 if stream.size else _NO_STATUS


def _refusal_in(turn: Turn, status: int, position: int) -> Error | None:
    """The turn's error, if it may be about the request. Once a model has begun its reply, it has taken the request."""
    has_replied = turn.parts_at(position) and turn.request.held_by != "none"
    if has_replied or status not in statuses.MAY_REFUSE_THE_CONTENT:
        return None
    return turn.error.at(position)


class _Refusal:
    """One refused request. `accepted` is the last turn of its thread that the server took."""

    def __init__(self, attempt: Attempt, complaint: Complaint, status: int, accepted: Turn | None) -> None:
        self._attempt, self._request = attempt, attempt.request
        self._complaint = complaint
        self._status = status
        self._accepted = accepted
        self._is_clear = status not in _UNCLEAR_STATUSES

    def cause(self, candidates: list[Candidate]) -> Candidate | None:
        """The steps are those at the top of this file."""
        if "account" in self._complaint.topics:
            return None
        if "model" in self._complaint.topics:
            return self._named_change()
        if self._status == 404:
            candidates = list(filter(self._may_be_what_is_not_found, candidates))
        if self._is_about_size():
            return _only(self._lost_headers()) or overflow(self._request)
        return (
            self._best_of(candidates)
            or self._named_change()
            or self._unsent_field()
            or self._named_new_part()
            or self._only_change()
            or self._named_field()
        )

    @cached_property
    def _place(self) -> str | None:
        """The JSON Pointer of what the complaint names."""
        pointer = self._complaint.pointer
        if pointer and pointer.count("/") > 1:
            return pointer
        # A bare word may match a parameter by chance, so an element's id counts for more.
        for index, digest in enumerate(self._request.digests):
            if len(digest.id) >= _SHORTEST_ID and digest.id in self._complaint.words:
                return self._request.pointer_at(index) or pointer
        return pointer

    @cached_property
    def _changed_settings(self) -> list[Candidate]:
        if self._accepted is None:
            return []
        return [*changed_parameters(self._attempt, self._accepted), *changed_headers(self._attempt, self._accepted)]

    def _lost_headers(self) -> list[Candidate]:
        return lost_headers(self._attempt, self._accepted) if self._accepted else []

    def _may_be_what_is_not_found(self, candidate: Candidate) -> bool:
        """A bare 404 is about the route, unless that route has worked and the request names something stored."""
        if self._place or not self._complaint.words.isdisjoint(candidate.names):
            return True
        if self._complaint.topics - {"reference"}:
            return True
        is_a_known_route = self._accepted is None or url_path(self._accepted.request.url) == url_path(self._request.url)
        return is_a_known_route and candidate.kind is STALE_REFERENCE

    def _is_about_size(self) -> bool:
        is_too_large = self._status == 413 or "size" in self._complaint.topics
        names_no_one_part = self._complaint.pointer in (None, *HISTORY_POINTERS)
        return is_too_large and names_no_one_part and bool(self._request.digests)

    def _best_of(self, candidates: list[Candidate]) -> Candidate | None:
        best = max(candidates, key=self._score, default=None)
        return best if best and self._score(best) >= _CONVINCING else None

    def _score(self, candidate: Candidate) -> float:
        """How well a candidate fits what the server said."""
        score = 0.0
        if candidate.is_fatal:
            score += _FATAL if self._is_clear else _FATAL_BUT_STATUS_UNCLEAR
        if shared := self._complaint.topics.intersection(candidate.topics):
            score += _SHARED_VAGUE_TOPIC if shared <= _VAGUE_TOPICS else _SHARED_TOPIC
        if any(len(name) > 1 and name in self._complaint.words for name in candidate.names):
            score += _NAMED
        if self._place is not None:
            score += _points_for_nearness(self._place, candidate.blame.pointer)
        if candidate.if_accepted == "warning" or (candidate.if_accepted == "note" and candidate.case != "trimmed"):
            score += _FAULT_ANYWAY
        return score

    def _named_change(self) -> Candidate | None:
        changes = list(self._changed_settings)
        if self._accepted and self._is_clear and "type" in self._complaint.topics:
            changes += changed_types(self._attempt, self._accepted)
        return next(filter(self._is_named, changes), None)

    def _is_named(self, change: Candidate) -> bool:
        place, pointer = self._place, change.blame.pointer
        if place and pointer and _distance(place, pointer) is not None:
            return is_within(pointer, place)
        return not self._complaint.words.isdisjoint(change.names)

    def _unsent_field(self) -> Candidate | None:
        return unsent_field(self._attempt, self._complaint) if self._is_clear else None

    def _named_new_part(self) -> Candidate | None:
        return new_part_at(self._request, self._place) if self._place and self._accepted else None

    def _only_change(self) -> Candidate | None:
        if not (self._is_clear and self._request.dialect.provider):
            return None
        # If the complaint names some other place, a changed parameter is not the cause, but a lost header may be.
        change = _only(self._lost_headers() if self._place else self._changed_settings)
        is_a_setting = change is not None and change.blame.pointer not in ("", "/model")
        return None if is_a_setting and self._complaint.topics & _TOPICS_OF_MESSAGES else change

    def _named_field(self) -> Candidate | None:
        if not self._is_clear:
            return None
        request, complaint = self._request, self._complaint
        named = missing_header(request, complaint.header) or field_at(request, self._place)
        return named or value_not_allowed(request, complaint)


def _only(candidates: list[Candidate]) -> Candidate | None:
    return candidates[0] if len(candidates) == 1 else None


def _points_for_nearness(place: str, pointer: str) -> float:
    distance = _distance(place, pointer) if place else None
    if distance is None:
        return _OTHER_FIELD
    return {0: _SAME_MESSAGE, 1: _NEXT_MESSAGE}.get(distance, _DISTANT_MESSAGE)


def _distance(place: str, pointer: str) -> int | None:
    """How many messages apart two pointers are. None if they are in different fields of the request."""
    field, index = f"{place}//".split("/")[1:3]
    other_field, other_index = f"{pointer}//".split("/")[1:3]
    if field != other_field:
        return None
    return abs(int(index) - int(other_index)) if index.isdecimal() and other_index.isdecimal() else 0
