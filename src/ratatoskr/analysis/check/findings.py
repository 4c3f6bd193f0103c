"""A finding, and the collection that counts their repeats and says which were known at any position."""

import shlex
import sys
from bisect import bisect_right, insort
from collections.abc import Callable, Iterable, MutableSequence
from operator import attrgetter

from msgspec import Struct
from msgspec.structs import replace

from ratatoskr.analysis.check.kinds import FindingKind
from ratatoskr.core.credentials.detector import without_keys
from ratatoskr.core.jsondiff import around_difference, common_prefix_length
from ratatoskr.core.jsontext import dumps
from ratatoskr.core.pointer import JsonEdit
from ratatoskr.core.records import Frame, Gap, Note
from ratatoskr.core.safetext import safe_line
from ratatoskr.dialects.facts import Severity
from ratatoskr.timeline.request import Origin
from ratatoskr.timeline.stream import Stream
from ratatoskr.timeline.timeline import Kind, Observed, Timeline
from ratatoskr.timeline.turn import Turn

BETWEEN_EVENTS = (Kind.STRAY, Kind.UNTERMINATED)
_LONGEST_EVIDENCE = 400
_MASKED_AROUND = 2000  # characters on each side of a difference that are searched for keys
_LONGEST_FLAGS = 240
_LONGEST_VERSIONS = 1_000_000  # characters of one finding's
_MOST_KEPT_WHOLE = 16_000_000  # characters of all findings' versions
TO_TEST_THE_REPAIR = " To test the repair:\n"  # in the advice, before the command


class Versions(Struct, frozen=True):
    """An element as it was and as it is sent. None stands for one that is not there. Keys are not yet masked."""

    before: str | None
    after: str | None

    @property
    def size(self) -> int:
        return len(self.before or "") + len(self.after or "")

    def in_brief(self) -> "Versions":
        """Return the stretch around their first difference, with any key masked."""
        before, after = self.before, self.after
        start = max(common_prefix_length(before, after) - _MASKED_AROUND, 0) if before and after else 0
        before, after = (text and without_keys(text[start : start + 2 * _MASKED_AROUND]) for text in (before, after))
        return Versions(*around_difference(before, after))


class Blame(Struct, frozen=True):
    """What a finding says about a request: where the fault is, where that element came from, and how to mend it."""

    pointer: str  # into the request of the finding's turn: the element at fault, or where a missing one belongs
    origin: Origin | None = None
    versions: Versions | None = None
    repair: tuple[JsonEdit, ...] = ()
    offset: int | None = None  # where in the element's text the fault is, if that text is itself at fault
    quote: str = ""  # what stands at that offset, to be underlined in the line of code


class Finding(Struct, frozen=True):
    """Something that is wrong, with its repeats within one turn. `event` is an `n`, and `position` an entry."""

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
    # These two are what the rule knew. `sources.source_of` gives the line to show for any finding.
    source: Frame | None = None
    tool: str = ""
    case: str = ""  # a key of its kind's `when`
    caused_by: int | None = None  # an index in the list that holds it. `causes.regrouped` keeps that true
    earlier_turns: tuple[int, ...] = ()  # that are part of it too, such as the first rounds of a loop
    turns: tuple[int, ...] = ()  # all that have it, once `answer.as_one_answer` has merged a server's quirk

    @property
    def message(self) -> str:
        return f"{self.title}: {self.evidence}"


def describe_event(timeline: Timeline, finding: Finding) -> str:
    """Return "event 5", or "after event 5" if the finding is about what followed it, such as a close."""
    if finding.event is None:
        return ""
    is_the_event = timeline.events[finding.event] == finding.position
    return f"event {finding.event}" if is_the_event else f"after event {finding.event}"


def versions_of(before: str | None, after: str | None) -> Versions:
    """Keep both texts whole, unless they are too long to line up while someone waits."""
    versions = Versions(before, after)
    return versions if versions.size <= _LONGEST_VERSIONS else versions.in_brief()


def resend_line(file: str, turn: int, repair: tuple[JsonEdit, ...]) -> str:
    """The command that tests a repair. A long one is left for `resend` to work out again."""
    words = []
    for edit in repair:
        argument = edit.pointer if edit.action == "drop" else f"{edit.pointer}={dumps(edit.value, compact=True)}"
        words += [f"--{edit.action}", argument]
    flags = shlex.join(words)
    if len(flags) > _LONGEST_FLAGS or safe_line(without_keys(flags)) != flags:
        flags = "--repair"
    return f"ratatoskr resend {shlex.quote(safe_line(file))} --turn {turn} {flags}"


class _Tally(Struct):
    """A finding, and the positions at which each of its repeats became known."""

    finding: Finding
    stamps: MutableSequence[int]
    withdrawn_at: int = sys.maxsize
    is_about_an_early_end: bool = False  # which is no fault if the turn was cancelled

    def at(self, position: int) -> Finding:
        count = bisect_right(self.stamps, position)
        if count != self.finding.count:
            self.finding = replace(self.finding, count=count)
        return self.finding


class Findings:
    """What the rules have reported."""

    def __init__(self, timeline: Timeline, kind_of: Callable[[str], FindingKind]) -> None:
        self.timeline = timeline
        self.kind_of = kind_of
        self._is_log = bool(timeline.reader.header.log)
        self._first_gaps: dict[int, int] = {}  # by turn, the position after which bytes are missing
        self._first_unread: dict[int, int] = {}  # by turn, the position of an event that could not be read
        self._injected: dict[int, list[tuple[int, Note]]] = {}  # by stream, each fault put in on purpose, and where
        self._tallies: list[_Tally] = []
        self._by_kind: dict[tuple[int | None, str, Severity, str, int | None], _Tally] = {}
        self._early_ends: dict[int, list[_Tally]] = {}  # by stream
        self._is_sorted = True
        self._kept_whole = 0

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
        source: Frame | None = None,
        tool: str = "",
        turn: Turn | None = None,
        earlier_turns: Iterable[int] = (),
    ) -> None:
        """Report a finding about the entry at `position`. `evidence` is one line that says what was seen.

        `known` is the position that showed it, if that is later. `case` is a key of `kind.when`. `ending` is the
        number of a stream whose early end this is about, so that a resume withdraws it. `source` is the line of code
        at fault, and `tool` the name of the tool at fault. `turn` is for an entry that is part of no turn, such as a
        crash.
        """
        if self._is_log and kind.needs_traffic:
            return
        if self._is_log and blame:  # a log's request cannot be sent again
            blame = replace(blame, repair=())
        if blame and blame.versions:
            self._kept_whole += blame.versions.size
            if self._kept_whole > _MOST_KEPT_WHOLE:
                blame = replace(blame, versions=blame.versions.in_brief())
        stamp = position if known is None else known
        finding = self._make(kind, evidence, position, stamp=stamp, severity=severity, case=case, blame=blame)
        if source or tool:
            finding = replace(finding, source=source, tool=tool)
        if turn:
            finding = replace(finding, turn=turn.number)
        if earlier_turns:
            finding = replace(finding, earlier_turns=tuple(earlier_turns))
        key = (finding.turn, kind.code, finding.severity, case, ending)
        tally = self._by_kind.get(key)
        if tally is None:
            tally = self._by_kind[key] = self._keep(finding, [])
            if ending is not None:
                tally.is_about_an_early_end = True
                self._early_ends.setdefault(ending, []).append(tally)
        elif (stamp, position) < (tally.stamps[0], tally.finding.position):
            tally.finding = finding  # the earliest one stands for all
            self._is_sorted = False
        insort(tally.stamps, stamp)

    def take_note(self, note: Note | Gap, position: int) -> None:
        """Remember a gap or an injected fault, which changes what is reported after it."""
        if isinstance(note, Gap):
            if (stream := self.timeline.stream_at(position)) and stream.turn is not None:
                self._first_gaps.setdefault(stream.turn, position)
        elif note.kind == "fault" and note.stream is not None:
            self._injected.setdefault(note.stream, []).append((position, note))

    def adopt(self, observed: Observed) -> None:
        """Report what a dialect found. The list of stamps is shared, so later repeats are counted at no cost."""
        fact, first = observed.finding, observed.stamps[0]
        kind = self.kind_of(fact.code)
        if self._is_log and kind.needs_traffic:
            return
        if kind.leaves_unread:
            self._first_unread.setdefault(observed.turn, first)
        finding = self._make(kind, fact.evidence, observed.position, stamp=first, severity=fact.severity)
        self._keep(finding, observed.stamps)

    def withdraw_ending(self, stream: int, position: int) -> None:
        """From `position` on, hide what was said about the early end of a stream."""
        for tally in self._early_ends.pop(stream, []):
            tally.withdrawn_at = position

    def withdraw(
        self, kind: FindingKind, position: int, *, turn: int, severity: Severity, case: str, unless_seen_after: int
    ) -> None:
        """From `position` on, hide a finding that a later one explains."""
        key = (turn, kind.code, severity, case, None)
        if key in self._by_kind and self._by_kind[key].stamps[-1] <= unless_seen_after:
            self._by_kind.pop(key).withdrawn_at = position

    def of_each_turn(self, position: int) -> list[Finding]:
        """What was known at `position`, in every turn that has it."""
        if not self._is_sorted:
            order = attrgetter("finding.position", "finding.severity", "finding.code", "finding.evidence")
            self._tallies.sort(key=order)
            self._is_sorted = True
        return [tally.at(position) for tally in self._tallies if self._stands(tally, position)]

    def _stands(self, tally: _Tally, position: int) -> bool:
        if not tally.stamps[0] <= position < tally.withdrawn_at:
            return False
        if not tally.is_about_an_early_end or tally.finding.turn is None:
            return True
        turn = self.timeline.turns[tally.finding.turn]
        return turn.status_at(position) != "cancelled" or turn.is_over(position)

    def _keep(self, finding: Finding, stamps: MutableSequence[int]) -> _Tally:
        tally = _Tally(finding, stamps)
        self._tallies.append(tally)
        self._is_sorted = False
        return tally

    def _make(
        self,
        kind: FindingKind,
        evidence: str,
        position: int,
        *,
        stamp: int,
        severity: Severity | None,
        case: str = "",
        blame: Blame | None = None,
    ) -> Finding:
        cause, advice = kind.when[case] if case else (kind.cause, kind.advice)
        stream = self.timeline.stream_at(position)
        turn = stream.turn if stream else None
        if turn is not None:
            if stamp > self._first_gaps.get(turn, stamp) and not kind.survives_gap:
                severity = "note"  # our own loss may be all that is wrong
            elif stamp > self._first_unread.get(turn, stamp) and kind.follows_unread:
                severity = "note"
                cause, advice = "It probably follows from an earlier event that could not be read.", "Fix that first."
        if fault := self._injected_cause(kind, stream, stamp):
            cause, advice = f"It was done on purpose: {safe_line(fault, 80)}.", "See how the client coped with it."
        if blame and blame.repair and turn is not None:
            advice += TO_TEST_THE_REPAIR + resend_line(self.timeline.reader.name, turn, blame.repair)
        return Finding(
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
            blame=blame,
            case=case,
        )

    def _injected_cause(self, kind: FindingKind, stream: Stream | None, stamp: int) -> str | None:
        """The words of an earlier `--fault` in this stream that causes this kind of finding."""
        if stream is None:
            return None
        causes = (*kind.injected_by, "drop") if kind.follows_unread else kind.injected_by
        for at, note in self._injected.get(stream.number, ()):
            if at <= stamp and note.data in causes:
                return note.text
        return None

    def _event(self, position: int, turn: int | None) -> int | None:
        """The `n` of the event at `position`. For a close, a stray line or a torn end, that of the one before."""
        timeline = self.timeline
        if turn is not None and timeline.kinds[position] in (Kind.CLOSE, *BETWEEN_EVENTS):
            count = timeline.turns[turn].event_count(position)
            return timeline.event_number(timeline.turns[turn].events[count - 1]) if count else None
        return timeline.event_number(position)
