"""Findings with their repeats folded, as they stood at any position."""

import sys
from bisect import bisect_right, insort
from collections.abc import MutableSequence

from msgspec import Struct
from msgspec.structs import replace

from ratatoskr.check.catalogue import Reason, catalogue
from ratatoskr.credentials.detector import KEY_SHAPE
from ratatoskr.dialects.facts import Severity
from ratatoskr.recording.records import Note
from ratatoskr.safetext import safe_line
from ratatoskr.timeline.entries import Kind
from ratatoskr.timeline.observed import Observed
from ratatoskr.timeline.timeline import Timeline

BETWEEN_EVENTS = (Kind.STRAY, Kind.UNTERMINATED)
_LONGEST_EVIDENCE = 400
_SURVIVE_A_GAP = ("lost-bytes", "key-echoed", "http-error", "error-in-stream", "connection-lost")
_LEAVE_AN_EVENT_UNREAD = ("invalid-json", "missing-blank-line", "double-data-prefix", "two-objects-in-event")
_FOLLOW_AN_UNREAD_EVENT = (
    "broken-tool-arguments",
    "delta-before-start",
    "id-gap",
    "missing-finish-reason",
    "missing-role",
    "no-response-to-rpc",
    "no-terminal-event",
    "part-left-open",
    "snapshot-mismatch",
    "tool-without-result",
)
_FOLLOW_AN_EVENT_SENT_TWICE = ("repeated-event", "doubled-start", "content-after-finish", "snapshot-mismatch")
_FOLLOW_A_CUT = ("connection-lost", "unterminated-event", "no-terminal-event", "no-response-to-rpc", "idle-timeout")
# By the kind in a `fault` note, the findings that the fault brings about.
_INJECTED = {
    "cut": (*_FOLLOW_A_CUT, "empty-stream", "no-response"),
    "stall": ("stall", "burst"),
    "merge": ("stall", "burst"),
    "status": ("http-error",),
    "drop": _FOLLOW_AN_UNREAD_EVENT,
    "repeat": (*_FOLLOW_AN_EVENT_SENT_TWICE, "broken-tool-arguments", "tool-name-repeated"),
}


class Report(Struct, frozen=True):
    """A finding and its repeats within one turn. `event` is an `n`, and `position` the entry to look at."""

    code: str
    severity: Severity
    title: str
    evidence: str
    cause: str
    advice: str
    count: int
    turn: int | None
    stream: int | None
    event: int | None
    position: int

    @property
    def message(self) -> str:
        return f"{self.title}: {self.evidence}"


class _Fold:
    """`stamps` are the positions at which each repeat was known. From `until` on it is withdrawn."""

    __slots__ = ("report", "stamps", "until")

    def __init__(self, report: Report, stamps: MutableSequence[int]) -> None:
        self.report = report
        self.stamps = stamps
        self.until = sys.maxsize

    def at(self, position: int) -> Report:
        count = bisect_right(self.stamps, position)
        if count != self.report.count:
            self.report = replace(self.report, count=count)
        return self.report


class Findings:
    """What it holds depends on what was added, and not on the order."""

    def __init__(self, timeline: Timeline) -> None:
        self.timeline = timeline
        self.first_gaps: dict[int, int] = {}  # by turn, the position after which bytes are missing
        self._first_unread: dict[int, int] = {}  # by turn, the position of an event that could not be read
        self.injected: dict[int, list[tuple[int, Note]]] = {}  # by stream, each fault put in on purpose, and where
        self._folds: list[_Fold] = []
        self._by_kind: dict[tuple[int | None, str, Severity, str, int | None], _Fold] = {}
        self._ending: dict[int, list[_Fold]] = {}
        self._is_sorted = True

    def add(
        self,
        code: str,
        evidence: str,
        position: int,
        *,
        known: int | None = None,
        severity: Severity | None = None,
        case: str = "",
        ending: int | None = None,
    ) -> None:
        """`known` is the position that showed it, if that is later. `case` picks a cause from the catalogue.

        `ending` names a stream whose early end this is about, so that a resume can withdraw it.
        """
        stamp = position if known is None else known
        report = self._report(code, evidence, position, stamp, severity, case)
        key = (report.turn, code, report.severity, case, ending)
        fold = self._by_kind.get(key)
        if fold is None:
            fold = self._by_kind[key] = self._keep(report, [])
            if ending is not None:
                self._ending.setdefault(ending, []).append(fold)
        elif (stamp, position) < (fold.stamps[0], fold.report.position):
            fold.report, self._is_sorted = report, False
        insort(fold.stamps, stamp)

    def adopt(self, observed: Observed) -> None:
        """Its stamps are shared, so its repeats cost nothing here."""
        finding, stamps = observed.finding, observed.stamps
        if finding.code in _LEAVE_AN_EVENT_UNREAD:
            self._first_unread.setdefault(observed.turn, stamps[0])
        self._keep(self._report(finding.code, finding.evidence, observed.position, stamps[0], finding.severity), stamps)

    def has(self, turn: int, code: str) -> bool:
        return (turn, code, catalogue()[code].severity, "", None) in self._by_kind

    def withdraw_ending(self, stream: int, position: int) -> None:
        for fold in self._ending.pop(stream, []):
            fold.until = position

    def withdraw_wait(self, turn: int, ended_by: int, position: int) -> None:
        """Drop the note about a pause that was over at `ended_by`, since a later finding explains it."""
        fold = self._by_kind.get((turn, "stall", "note", "waiting", None))
        if fold and fold.stamps[-1] <= ended_by:
            fold.until = position
            del self._by_kind[turn, "stall", "note", "waiting", None]  # a resume may pause again

    def at(self, position: int) -> list[Report]:
        if not self._is_sorted:
            self._folds.sort(key=_order)
            self._is_sorted = True
        return [fold.at(position) for fold in self._folds if fold.stamps[0] <= position < fold.until]

    def _keep(self, report: Report, stamps: MutableSequence[int]) -> _Fold:
        fold = _Fold(report, stamps)
        if self._is_sorted:
            insort(self._folds, fold, key=_order)
        else:
            self._folds.append(fold)
        return fold

    def _report(
        self, code: str, evidence: str, position: int, stamp: int, severity: Severity | None, case: str = ""
    ) -> Report:
        rule = catalogue()[code]
        reason = rule.when[case] if case else Reason(rule.cause, rule.advice)
        stream = self.timeline.stream_at(position)
        turn = stream.turn if stream else None
        if turn is not None and stamp > self.first_gaps.get(turn, stamp) and code not in _SURVIVE_A_GAP:
            severity = "note"  # our own loss may be all that is wrong
        elif turn is not None and stamp > self._first_unread.get(turn, stamp) and code in _FOLLOW_AN_UNREAD_EVENT:
            severity = "note"
            reason = Reason("It probably follows from an earlier event that could not be read.", "Mend that first.")
        if stream and (fault := self._injected_cause(stream.number, code, stamp)):
            reason = Reason(f"It was done on purpose: {safe_line(fault, 80)}.", "See how the client coped with it.")
        return Report(
            code=code,
            severity=severity or rule.severity,
            title=rule.title,
            evidence=safe_line(without_keys(evidence[: 4 * _LONGEST_EVIDENCE]), _LONGEST_EVIDENCE),
            cause=reason.cause,
            advice=reason.advice,
            count=1,
            turn=turn,
            stream=stream.number if stream else None,
            event=self._event(position, turn),
            position=position,
        )

    def _injected_cause(self, stream: int, code: str, stamp: int) -> str | None:
        for position, fault in self.injected.get(stream, ()):
            if position <= stamp and code in _INJECTED.get(str(fault.data), ()):
                return fault.text
        return None

    def _event(self, position: int, turn: int | None) -> int | None:
        """What is said of a close, a stray line or a torn end points at the last event before it."""
        timeline = self.timeline
        if turn is not None and timeline.kinds[position] in (Kind.CLOSE, *BETWEEN_EVENTS):
            count = timeline.turns[turn].event_count(position)
            return timeline.event_number(timeline.turns[turn].events[count - 1]) if count else None
        return timeline.event_number(position)


def _order(fold: _Fold) -> tuple[int, str, str, str]:
    report = fold.report
    return report.position, report.severity, report.code, report.evidence


def without_keys(text: str) -> str:
    """Findings get pasted into bug reports."""
    return KEY_SHAPE.sub("[masked]", text)
