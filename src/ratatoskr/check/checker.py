"""Run every rule over a timeline as it grows.

Each finding is stamped with the position that showed it, and depends on nothing later. So it makes no difference when
a rule runs, and an open turn is left alone until it has a batch of new events or somebody asks.
"""

from collections import deque

from ratatoskr.check import content, tool_calls, transport
from ratatoskr.check.bursts import check_burst
from ratatoskr.check.findings import Findings, Report
from ratatoskr.check.stalls import Stalls
from ratatoskr.check.strays import Strays
from ratatoskr.recording.records import Gap
from ratatoskr.timeline.describe import describe_gap
from ratatoskr.timeline.entries import Kind
from ratatoskr.timeline.observed import Observed
from ratatoskr.timeline.stream import Stream
from ratatoskr.timeline.timeline import Timeline
from ratatoskr.timeline.turn import Turn

__all__ = ["Checker", "Report"]

_EVENTS_IN_A_BATCH = 512
_RESTING_TURNS = 1024  # more than the indexer will resume


class Checker:
    def __init__(self, timeline: Timeline) -> None:
        self.timeline = timeline
        self._findings = Findings(timeline)
        self._watches: dict[int, _Watch] = {}
        self._behind: set[int] = set()
        self._resting: deque[int] = deque()
        self._entries = self._notes = self._observed = 0  # how many of each were taken
        self._has_died = False

    def update(self) -> None:
        """Take what was indexed since the last call."""
        timeline = self.timeline
        start, self._entries = self._entries, len(timeline)
        if start < self._entries:
            self._take_notes()
            self._take_observed()
            for number in set(timeline.stream_numbers[start:]):
                if stream := timeline.streams.get(number):
                    self._take_stream(stream, start)
            self._let_go()
        if timeline.reader.state == "died" and not self._has_died:
            self._has_died = True
            last = timeline.stream_at(timeline.last)
            if not (last and last.close and last.close.how == "died"):  # else each open stream says so
                self._findings.add("recorder-died", "the file has no end record", timeline.last)

    def reports(self, position: int) -> list[Report]:
        """What was known at `position`, in the order of the entries that it points at."""
        self.update()
        while self._behind:
            self._watches[self._behind.pop()].catch_up()
        return self._findings.at(position)

    def _take_notes(self) -> None:
        notes, findings = self.timeline.notes, self._findings
        for position, note in notes[self._notes :]:
            if isinstance(note, Gap):
                findings.add("lost-bytes", describe_gap(note), position)
                if (stream := self.timeline.stream_at(position)) and stream.turn is not None:
                    findings.first_gaps.setdefault(stream.turn, position)
            elif note.kind == "key-echoed":
                findings.add("key-echoed", note.text, position)
            elif note.kind == "fault" and note.stream is not None:
                findings.injected.setdefault(note.stream, []).append((position, note))
        self._notes = len(notes)

    def _take_observed(self) -> None:
        for observed in self.timeline.observed[self._observed :]:
            kind = self.timeline.kinds[observed.stamps[0]]
            if kind == Kind.STRAY and observed.finding.code == "text-outside-field":
                self._watch(observed.turn).strays = Strays(self._findings, observed)
            elif kind in (Kind.CLOSE, Kind.UNTERMINATED):
                self._watch(observed.turn).at_close.append(observed)
            else:
                self._findings.adopt(observed)
        self._observed = len(self.timeline.observed)

    def _take_stream(self, stream: Stream, start: int) -> None:
        just_closed = stream.close_position is not None and stream.close_position >= start
        if stream.turn is None:
            if just_closed and stream.failed:
                transport.check_status(self._findings, stream)
        elif stream.close is None or just_closed:
            watch = self._watch(stream.turn)
            if just_closed or watch.backlog >= _EVENTS_IN_A_BATCH:
                watch.catch_up()
                self._behind.discard(stream.turn)
            else:
                self._behind.add(stream.turn)
            if just_closed:
                self._resting.append(stream.turn)

    def _watch(self, number: int) -> "_Watch":
        if number not in self._watches:
            self._watches[number] = _Watch(self._findings, self.timeline.turns[number])
        return self._watches[number]

    def _let_go(self) -> None:
        while len(self._resting) > _RESTING_TURNS:
            number = self._resting.popleft()
            if all(stream.close for stream in self.timeline.turns[number].streams):
                self._watches.pop(number, None)


class _Watch:
    """The rules of one turn, and how far they have got."""

    def __init__(self, findings: Findings, turn: Turn) -> None:
        self.at_close: list[Observed] = []  # whether these matter depends on how the stream closed
        self.strays: Strays | None = None
        self._findings = findings
        self._turn = turn
        self._content = content.Content(findings, turn)
        self._stalls = Stalls(findings, turn)
        self._done = -1
        self._events = 0

    @property
    def backlog(self) -> int:
        return len(self._turn.events) - self._events

    def catch_up(self) -> None:
        closes = [(stream.close_position, stream) for stream in self._turn.streams if stream.close_position is not None]
        for position, stream in sorted(closes):
            if position > self._done:
                self._advance(position)
                self._close(stream, position)
        if len(closes) < len(self._turn.streams):
            self._advance(self._findings.timeline.last)
        self._events = len(self._turn.events)

    def _advance(self, upto: int) -> None:
        findings, turn = self._findings, self._turn
        new = range(self._done + 1, upto + 1)
        self._done = upto
        transport.check_progress(findings, turn, new)
        if turn.asked and turn.asked[0][0] in new:
            tool_calls.check_results_sent(findings, turn)
        if turn.terminal is not None and turn.terminal in new:
            tool_calls.check_arguments(findings, turn, turn.terminal)
        if self.strays:
            self.strays.advance(upto)
        self._content.advance(upto)
        self._stalls.advance(upto)

    def _close(self, stream: Stream, position: int) -> None:
        findings, turn = self._findings, self._turn
        if stream is not turn.streams_at(position)[-1]:  # a resume overtook it
            return
        transport.check_close(findings, turn, stream, self.at_close)
        if not turn.is_over(position):
            tool_calls.check_arguments(findings, turn, position, ending=stream.number)
        self._content.close(stream, position)
        self._stalls.close(stream, position)
        check_burst(findings, turn, stream, position)
