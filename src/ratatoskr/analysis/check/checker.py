"""Call the hooks of every rule as a timeline grows.

Each finding is stamped with the position that showed it, and depends on nothing later. So it makes no difference when
a rule runs, and an open turn is left alone until it has a batch of new events or somebody asks.
"""

from collections import deque
from collections.abc import Callable, Hashable, Sequence
from operator import itemgetter

from msgspec.structs import replace

from ratatoskr.analysis.check.candidates import RequestRule
from ratatoskr.analysis.check.catalogue import kind_of, rules_of
from ratatoskr.analysis.check.causes import regrouped, with_causes
from ratatoskr.analysis.check.findings import Finding, Findings
from ratatoskr.analysis.check.refusals import Refusals
from ratatoskr.analysis.check.rule import RunRule, TextRule, TurnRule
from ratatoskr.analysis.check.rules.baseline import report_departures
from ratatoskr.core.records import Gap, Note
from ratatoskr.dialects.facts import SEVERITIES
from ratatoskr.timeline.stream import Stream
from ratatoskr.timeline.timeline import Timeline
from ratatoskr.timeline.turn import Part, Passage, Turn, text_of

_EVENTS_IN_A_BATCH = 512
_OPEN_PASSAGES = 16
_RESTING_TURNS = 1024  # more than the indexer will resume


class Checker:
    def __init__(self, timeline: Timeline, *, against: Sequence[Timeline] = ()) -> None:
        """`against` holds runs that worked. They are compared now, with all that the timeline holds so far."""
        self.timeline = timeline
        self._findings = Findings(timeline, kind_of)
        self._rules = [rule(self._findings) for rule in rules_of(RunRule)]
        self._rules.append(Refusals(self._findings, [rule() for rule in rules_of(RequestRule)]))
        self._request_rules = _those_with(RunRule.request, self._rules)
        self._close_rules = _those_with(RunRule.close, self._rules)
        self._reply_rules = _those_with(RunRule.replied, self._rules)
        self._watches: dict[int, _TurnWatch] = {}  # by turn
        self._behind: set[int] = set()  # the open turns whose rules have not seen all their events
        self._resting: deque[int] = deque()  # the closed turns whose rules are kept, in case they are resumed
        self._entries = self._notes = self._observed = 0  # how many of each were taken
        self._has_ended = False
        if against:
            report_departures(self._findings, against)

    def update(self) -> None:
        """Take what was indexed since the last call."""
        timeline = self.timeline
        start, self._entries = self._entries, len(timeline)
        if start < self._entries:
            self._take(start)
        if timeline.is_complete and not self._has_ended:
            self._has_ended = True
            for rule in self._rules:
                rule.end()

    def reports(self, position: int) -> list[Finding]:
        """What was known at `position`, in the order of the entries that it points at."""
        findings = self._of_each_turn(position)
        groups: dict[Hashable, list[int]] = {}
        for index, finding in enumerate(findings):
            groups.setdefault(self._lasting_cause(finding, position) or index, []).append(index)
        return regrouped(findings, groups.values())

    def reports_of_each_turn(self) -> list[Finding]:
        """All that is known, with a lasting cause in every turn that has it."""
        return self._of_each_turn(self.timeline.last)

    def gravest_first(self, turn: Turn) -> list[Finding]:
        findings = [finding for finding in self.reports_of_each_turn() if finding.turn == turn.number]
        return sorted(findings, key=lambda finding: SEVERITIES.index(finding.severity))

    def _of_each_turn(self, position: int) -> list[Finding]:
        self.update()
        while self._behind:
            self._watches[self._behind.pop()].catch_up()
        return with_causes(self.timeline, self._findings.of_each_turn(position), position)

    def _lasting_cause(self, finding: Finding, position: int) -> Hashable:
        """Return a key for a finding that is given once for its thread, or None for any other."""
        if finding.turn is None or not kind_of(finding.code).persists:
            return None
        lineage = self.timeline.turns[finding.turn].lineage.at(position)
        if lineage is None or not lineage.thread.is_conversation:
            return None
        return (lineage.thread.number, finding.code, finding.severity, finding.cause, finding.source)

    def _take(self, start: int) -> None:
        """Take the entries from position `start` on."""
        timeline = self.timeline
        notes, self._notes = timeline.notes[self._notes :], len(timeline.notes)
        for position, note in notes:  # first, as gaps, injected faults and unread events bear on what rules report
            self._findings.take_note(note, position)
        self._take_observed()
        streams = list(filter(None, map(timeline.streams.get, set(timeline.stream_numbers[start:]))))
        closes = [(at, stream) for stream in streams if (at := stream.close_position) is not None and at >= start]
        numbers = {stream.turn for stream in streams if stream.turn is not None}
        turns = [timeline.turns[number] for number in sorted(numbers)]
        requested = [turn for turn in turns if turn.request.is_parsed and turn.request.position >= start]
        happenings: list[tuple[int, Note | Gap | Turn | Stream]] = [*notes]
        happenings += [(turn.request.position, turn) for turn in requested]
        happenings += closes
        for position, happening in sorted(happenings, key=itemgetter(0)):
            self._call_run_rules(happening, position)
        just_closed = {stream.turn for _, stream in closes}
        for turn in turns:
            if not turn.is_plain_http(timeline.last):
                self._take_turn(turn, turn.number in just_closed)

    def _take_observed(self) -> None:
        """Report what the dialects found, unless a rule claims it."""
        for observed in self.timeline.observed[self._observed :]:
            if not any(rule.claim(observed) for rule in self._watch(observed.turn).rules):
                self._findings.adopt(observed)
        self._observed = len(self.timeline.observed)

    def _call_run_rules(self, happening: Note | Gap | Turn | Stream, position: int) -> None:
        """Tell each `RunRule` of a note, of a turn whose request was read, or of a stream that closed."""
        if isinstance(happening, Turn):
            for rule in self._request_rules:
                rule.request(happening, position)
        elif not isinstance(happening, Stream):
            for rule in self._rules:
                rule.note(happening, position)
        elif _is_latest(self.timeline, happening, position):
            self._take_close(happening, position)

    def _take_close(self, stream: Stream, position: int) -> None:
        turn = None if stream.turn is None else self.timeline.turns[stream.turn]
        if turn and turn.is_plain_http(position):
            for rule in self._rules:
                rule.plain_http_closed(turn, position)
            return
        for rule in self._close_rules:
            rule.close(stream, position)
        if turn and turn.detected.at(position):
            # Rules compare tokens with the request and the reply, so an advisor's must not count.
            view = replace(turn.view(position), tokens=turn.own_tokens_at(position))
            for rule in self._reply_rules:
                rule.replied(turn, view, position)

    def _take_turn(self, turn: Turn, just_closed: bool) -> None:
        if just_closed:
            self._watch(turn.number).catch_up()
            self._behind.discard(turn.number)
            self._rest(turn.number)
        elif not all(stream.close for stream in turn.streams):
            self._behind.add(turn.number)
            if len(turn.events) - self._watch(turn.number).events >= _EVENTS_IN_A_BATCH:
                self._watch(turn.number).catch_up()

    def _watch(self, number: int) -> "_TurnWatch":
        if number not in self._watches:
            self._watches[number] = _TurnWatch(self._findings, self.timeline.turns[number])
        return self._watches[number]

    def _rest(self, number: int) -> None:
        """Keep a closed turn's rules for as long as a resume could need them, and free the oldest."""
        self._resting.append(number)
        if len(self._resting) > _RESTING_TURNS:
            oldest = self._resting.popleft()
            if oldest in self._watches and self._watches[oldest].is_done:
                del self._watches[oldest]


def _those_with(hook: Callable[..., None], rules: list[RunRule]) -> list[RunRule]:
    """The rules that override a hook. Most override only one, and a long run would call the others for every turn."""
    return [rule for rule in rules if getattr(type(rule), hook.__name__) is not hook]


def _is_latest(timeline: Timeline, stream: Stream, position: int) -> bool:
    """False once a resume has taken the stream's place."""
    return stream.turn is None or stream is timeline.turns[stream.turn].streams_at(position)[-1]


class _TurnWatch:
    """The rules of one turn, and how far they have got."""

    def __init__(self, findings: Findings, turn: Turn) -> None:
        self.rules = [rule(findings, turn) for rule in rules_of(TurnRule)]
        self._findings, self._turn = findings, turn
        self._growing: list[_PartWatch] = []
        self._ended: list[_PartWatch] = []  # since the last close
        self._done = -1  # the last position taken
        if turn.may_be_plain_http and not turn.request.is_parsed:  # rules start at the event that showed its dialect
            self._done = turn.detected[0][0] - 1
        self.events = self._parts = 0  # how many of each were taken

    @property
    def is_done(self) -> bool:
        closes = (stream.close_position for stream in self._turn.streams)
        return all(position is not None and position <= self._done for position in closes)

    def catch_up(self) -> None:
        closes = [(stream.close_position, stream) for stream in self._turn.streams if stream.close_position is not None]
        for position, stream in sorted(closes):
            if position > self._done:
                self._advance(position)
                if _is_latest(self._findings.timeline, stream, position):
                    self._close(stream, position)
        if len(closes) < len(self._turn.streams):
            self._advance(self._findings.timeline.last)
        self.events = len(self._turn.events)

    def _advance(self, upto: int) -> None:
        new, self._done = range(self._done + 1, upto + 1), upto
        for rule in self.rules:
            rule.advance(new)
        if (terminal := self._turn.terminal) is not None and terminal in new:
            for rule in self.rules:
                rule.terminal(terminal)
        parts = self._turn.parts
        while self._parts < len(parts) and parts[self._parts].position <= upto:
            self._growing.append(_PartWatch(self._findings, self._turn, parts[self._parts]))
            self._parts += 1
        for part in self._growing:
            part.advance(upto)
        # A passage is over once a few others follow it, but calls and other choices interleave without end.
        if len(self._growing) > _OPEN_PASSAGES:
            passages = [part for part in self._growing if part.kind not in ("call", "choice")]
            over = dict.fromkeys(passages[:-_OPEN_PASSAGES])
            self._ended += over
            self._growing = [part for part in self._growing if part not in over]

    def _close(self, stream: Stream, position: int) -> None:
        for part in (*self._ended, *self._growing):
            for text_rule in part.rules:
                text_rule.close(stream, position)
        for rule in self.rules:
            rule.close(stream, position)
        self._ended = []


class _PartWatch:
    """The rules of one passage or call, and how much of its text they have read."""

    def __init__(self, findings: Findings, turn: Turn, part: Part) -> None:
        self.kind = part.kind if isinstance(part, Passage) else "call"
        self.rules = [rule(findings, turn, part) for rule in rules_of(TextRule) if self.kind in rule.reads]
        self._text, self._read = text_of(part), 0

    def advance(self, upto: int) -> None:
        start, self._read = self._read, self._text.length_at(upto)
        if start < self._read:
            new = self._text.slice(start, self._read)
            for rule in self.rules:
                rule.grow(new, start, upto)
