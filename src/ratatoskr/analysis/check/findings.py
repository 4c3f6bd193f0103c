"""Collect findings, fold their repeats, and say which were known at any position."""

import sys
from bisect import bisect_right, insort
from collections.abc import Hashable, MutableSequence
from operator import attrgetter

from msgspec import Struct
from msgspec.structs import replace

from ratatoskr.analysis.check.blame import Blame, resend_line
from ratatoskr.analysis.check.catalogue import kind_of
from ratatoskr.analysis.check.rule import FindingKind
from ratatoskr.core.credentials.detector import without_keys
from ratatoskr.core.records import Gap, Note
from ratatoskr.core.safetext import safe_line
from ratatoskr.dialects.facts import SEVERITIES, Severity
from ratatoskr.timeline.entries import Kind
from ratatoskr.timeline.observed import Observed
from ratatoskr.timeline.timeline import Timeline

BETWEEN_EVENTS = (Kind.STRAY, Kind.UNTERMINATED)
_LONGEST_EVIDENCE = 400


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
    blame: Blame | None = None  # for a fault in the turn's request

    @property
    def message(self) -> str:
        return f"{self.title}: {self.evidence}"


class _Fold(Struct):
    """A report, and the positions at which each of its repeats became known. From `until` on it is withdrawn."""

    report: Report
    stamps: MutableSequence[int]
    until: int = sys.maxsize
    is_ending: bool = False  # it is about an early end, which a cancel makes right

    def at(self, position: int) -> Report:
        count = bisect_right(self.stamps, position)
        if count != self.report.count:
            self.report = replace(self.report, count=count)
        return self.report


class Findings:
    """What the rules have reported. The order in which they did so makes no difference."""

    def __init__(self, timeline: Timeline) -> None:
        self.timeline = timeline
        self._first_gaps: dict[int, int] = {}  # by turn, the position after which bytes are missing
        self._first_unread: dict[int, int] = {}  # by turn, the position of an event that could not be read
        self._injected: dict[int, list[tuple[int, Note]]] = {}  # by stream, each fault put in on purpose, and where
        self._folds: list[_Fold] = []
        self._by_kind: dict[tuple[int | None, str, Severity, str, int | None], _Fold] = {}
        self._ending: dict[int, list[_Fold]] = {}
        self._is_sorted = True

    def add(
        self,
        kind: FindingKind,
        evidence: str,
        position: int,
        *,
        known: int | None = None,
        severity: Severity | None = None,
        case: str = "",
        ending: int | None = None,
        blame: Blame | None = None,
    ) -> None:
        """Report a finding about the entry at `position`. `evidence` is one line that says what was seen.

        `known` is the position that showed it, if that is later. `case` is a key of `kind.when`. `ending` is the
        number of a stream whose early end this is about, so that a resume withdraws it.
        """
        stamp = position if known is None else known
        report = replace(self._report(kind, evidence, position, stamp, severity, case), blame=blame)
        if blame and blame.repair and report.turn is not None:
            line = resend_line(self.timeline.reader.name, report.turn, blame.repair)
            report = replace(report, advice=f"{report.advice} To test the repair:\n{line}")
        key = (report.turn, kind.code, report.severity, case, ending)
        fold = self._by_kind.get(key)
        if fold is None:
            fold = self._by_kind[key] = self._keep(report, [])
            if ending is not None:
                fold.is_ending = True
                self._ending.setdefault(ending, []).append(fold)
        elif (stamp, position) < (fold.stamps[0], fold.report.position):
            fold.report, self._is_sorted = report, False
        insort(fold.stamps, stamp)

    def take_note(self, note: Note | Gap, position: int) -> None:
        """Remember a gap or an injected fault, which changes what is reported after it."""
        if isinstance(note, Gap):
            if (stream := self.timeline.stream_at(position)) and stream.turn is not None:
                self._first_gaps.setdefault(stream.turn, position)
        elif note.kind == "fault" and note.stream is not None:
            self._injected.setdefault(note.stream, []).append((position, note))

    def adopt(self, observed: Observed) -> None:
        """Report what a dialect found. The list of stamps is shared, so later repeats are counted at no cost."""
        finding, stamps, kind = observed.finding, observed.stamps, kind_of(observed.finding.code)
        if kind.leaves_unread:
            self._first_unread.setdefault(observed.turn, stamps[0])
        self._keep(self._report(kind, finding.evidence, observed.position, stamps[0], finding.severity), stamps)

    def has(self, turn: int, kind: FindingKind, position: int) -> bool:
        """Whether the turn had this finding by `position`, at its usual severity and with no case."""
        fold = self._by_kind.get((turn, kind.code, kind.severity, "", None))
        return fold is not None and fold.stamps[0] <= position

    def withdraw_ending(self, stream: int, position: int) -> None:
        for fold in self._ending.pop(stream, []):
            fold.until = position

    def withdraw(self, turn: int, kind: FindingKind, severity: Severity, case: str, upto: int, position: int) -> None:
        """From `position` on, hide a finding that a later one explains, unless it was seen again after `upto`."""
        key = (turn, kind.code, severity, case, None)
        if key in self._by_kind and self._by_kind[key].stamps[-1] <= upto:
            self._by_kind.pop(key).until = position

    def at(self, position: int) -> list[Report]:
        return self._once_a_thread(self.of_each_turn(position), position)

    def of_each_turn(self, position: int) -> list[Report]:
        if not self._is_sorted:
            self._folds.sort(key=attrgetter("report.position", "report.severity", "report.code", "report.evidence"))
            self._is_sorted = True
        known = [fold.at(position) for fold in self._folds if self._stands(fold, position)]
        return _without_symptoms(known)

    def _stands(self, fold: _Fold, position: int) -> bool:
        turn = self.timeline.turns[fold.report.turn] if fold.is_ending and fold.report.turn is not None else None
        is_called_off = turn and turn.status_at(position) == "cancelled" and not turn.is_over(position)
        return fold.stamps[0] <= position < fold.until and not is_called_off

    def _once_a_thread(self, reports: list[Report], position: int) -> list[Report]:
        kept: dict[Hashable, Report] = {}
        for index, report in enumerate(reports):
            key: Hashable = index
            lasts = report.turn is not None and kind_of(report.code).persists
            if lasts and (lineage := self.timeline.turns[report.turn or 0].lineage.at(position)):
                key = lineage.thread.number, report.code, report.severity, report.cause
            kept[key] = replace(first, count=first.count + report.count) if (first := kept.get(key)) else report
        return list(kept.values())

    def _keep(self, report: Report, stamps: MutableSequence[int]) -> _Fold:
        fold = _Fold(report, stamps)
        self._folds.append(fold)
        self._is_sorted = False
        return fold

    def _report(
        self, kind: FindingKind, evidence: str, position: int, stamp: int, severity: Severity | None, case: str = ""
    ) -> Report:
        cause, advice = kind.when[case] if case else (kind.cause, kind.advice)
        stream = self.timeline.stream_at(position)
        turn = stream.turn if stream else None
        if turn is not None and stamp > self._first_gaps.get(turn, stamp) and not kind.survives_gap:
            severity = "note"  # our own loss may be all that is wrong
        elif turn is not None and stamp > self._first_unread.get(turn, stamp) and kind.follows_unread:
            severity = "note"
            cause, advice = "It probably follows from an earlier event that could not be read.", "Mend that first."
        causes = (*kind.injected_by, "drop") if kind.follows_unread else kind.injected_by
        faults = self._injected.get(stream.number, ()) if stream else ()
        if fault := next((note.text for at, note in faults if at <= stamp and note.data in causes), None):
            cause, advice = f"It was done on purpose: {safe_line(fault, 80)}.", "See how the client coped with it."
        return Report(
            code=kind.code,
            severity=severity or kind.severity,
            title=kind.title,
            evidence=safe_line(without_keys(evidence[: 4 * _LONGEST_EVIDENCE]), _LONGEST_EVIDENCE),
            cause=cause,
            advice=advice,
            count=1,
            turn=turn,
            stream=stream.number if stream else None,
            event=self._event(position, turn),
            position=position,
        )

    def _event(self, position: int, turn: int | None) -> int | None:
        """The `n` of the event at `position`. For a close, a stray line or a torn end, that of the one before."""
        timeline = self.timeline
        if turn is not None and timeline.kinds[position] in (Kind.CLOSE, *BETWEEN_EVENTS):
            count = timeline.turns[turn].event_count(position)
            return timeline.event_number(timeline.turns[turn].events[count - 1]) if count else None
        return timeline.event_number(position)


def _without_symptoms(reports: list[Report]) -> list[Report]:
    """A note explains only other notes, and adds nothing to a graver finding about the same part of a request."""
    explained = {
        (report.turn, code, severity)
        for report in reports
        for code in kind_of(report.code).explains
        for severity in (("note",) if report.severity == "note" else SEVERITIES)
    }
    blamed = {(each.turn, each.blame.pointer) for each in reports if each.blame and each.severity != "note"}
    return [
        each
        for each in reports
        if (each.turn, each.code, each.severity) not in explained
        and not (each.severity == "note" and each.blame and (each.turn, each.blame.pointer) in blamed)
    ]
