"""Find a stream that stalled, or that an idle timeout ended.

A gap is a time in which only pings come: comments, empty deltas, and events such as `ping` or `heartbeat`. It is judged
once it ends. In the middle of an answer it is a warning at `_STALL`, if it is also far longer than the usual gap. It is
only a note below `_LONG_PAUSE` in thinking or arguments that a dialect sends in lumps, and below `_PAUSE` in a stream
with no dialect. Where a wait is usual, such as before the first token, it is a note from `_PAUSE` on.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import pairwise
from operator import attrgetter
from statistics import median

from ratatoskr.analysis.check.findings import Findings
from ratatoskr.analysis.check.kinds import FindingKind
from ratatoskr.analysis.check.rule import TurnRule
from ratatoskr.core import units
from ratatoskr.core.records import header_value
from ratatoskr.dialects.facts import Severity
from ratatoskr.dialects.reader import LARGEST_PING, is_ping
from ratatoskr.timeline.stream import Stream
from ratatoskr.timeline.timeline import NO_TIME, Kind
from ratatoskr.timeline.turn import Part, Passage, Turn, text_of

STALL = FindingKind(
    code="stall",
    group="timing",
    severity="warning",
    title="the stream stalled",
    explanation="""
        The stream went silent for seconds, much longer than its usual gap between tokens. The user sees the answer
        freeze, and a proxy or a client may time out.

        It is a note where a pause is normal: before the first token, between the parts of a reply, or while a tool
        runs.
    """,
    example="""
        data: {"choices": [{"delta": {"role": "assistant", "content": "High tide"}}]}
        data: {"choices": [{"delta": {"content": " is at"}}]}
        (3 seconds pass)
        data: {"choices": [{"delta": {"content": " noon."}, "finish_reason": "stop"}]}
        data: [DONE]
    """,
    cause="Nothing at all arrived, so the server was blocked or paused this request, or the network stopped.",
    advice=(
        "Look for blocking calls and queueing on the server. "
        "Have it send a comment every few seconds, to prevent idle timeouts."
    ),
    when={
        "pings": (
            "Pings kept coming, so the connection was fine, and the model or worker behind the server was stuck.",
            "Look in the log of that model or worker. "
            "Pings stop a read timeout from firing, so have the client time the gaps between tokens.",
        ),
        "hung": (
            "The server stopped making progress but kept the connection open, and the client has no timeout for that.",
            "Give the client a limit on the time between tokens, and retry when it is reached. "
            "Look for the cause in the server's log.",
        ),
        "waiting": (
            "A pause is normal here: the model may be queued, reading its prompt, reasoning or using a tool.",
            "Make sure that every idle timeout between the client and the model is longer than this pause.",
        ),
    },
    injected_by=("stall", "merge"),
)
IDLE_TIMEOUT = FindingKind(
    code="idle-timeout",
    group="timing",
    severity="warning",
    title="an idle timeout seems to have ended the stream",
    explanation="""
        The stream was silent for a round number of seconds, such as 30 or 60, and was then closed. That points to a
        timeout in a client, a proxy or a load balancer. It will cut off every reply in which the model pauses for
        that long.
    """,
    example="""
        data: {"choices": [{"delta": {"role": "assistant", "content": "High tide"}}]}
        (60 seconds pass)
        (the connection breaks)
    """,
    cause="An idle timeout fired. nginx and AWS load balancers default to 60 s, and httpx to 5 s.",
    advice=(
        "Find the timeout with this value (nginx: `proxy_read_timeout`) and raise it, "
        "or have the server send comments while idle."
    ),
    injected_by=("cut",),
)

# Times are microseconds.
SECOND = 1_000_000
_STALL = 2 * SECOND  # in the middle of an answer
_PAUSE = 5 * SECOND  # anywhere else
_LONG_PAUSE = 10 * SECOND
_HUNG = 100 * SECOND  # with no progress in a reply that has begun, and that never goes on
_TIMES_THE_USUAL_GAP = 10
_GAPS_FOR_A_PACE = 32
_PARTS_LOOKED_BACK = 8


def is_round(microseconds: int, *, is_nginx: bool = False) -> bool:
    """Whether a duration is near a timeout that a person would set. nginx's timers can be 300 ms early."""
    seconds = microseconds / SECOND
    step = 1 if seconds < 10.5 else 5
    setting = round(seconds / step) * step
    early = 0.35 if is_nginx or setting > 10 else 0.05
    return setting > 0 and -early <= seconds - setting <= min(0.1 + setting / 100, 1.0)


class Stalls(TurnRule):
    """Judges the gaps between events that are not pings. It bisects by time, so it reads one event in every 2 s."""

    def __init__(self, findings: Findings, turn: Turn) -> None:
        super().__init__(findings, turn)
        self._active = turn.position  # the last entry that showed progress
        self._next = 0  # the first of the turn's events not yet passed

    def advance(self, new: range) -> None:
        if self.timeline.time(self.turn.position) is None:
            return
        events, times = self.turn.events, self.timeline.times
        count = bisect_right(events, new.stop - 1)
        while self._next < count:
            late = bisect_left(events, times[self._active] + _STALL, self._next, count, key=times.__getitem__)
            if late > self._next:
                passed = (events[index] for index in range(late - 1, self._next - 1, -1))
                self._active = next((at for at in passed if not self._is_ping(at)), self._active)
                self._next = late
                continue
            position = events[late]
            self._next += 1
            if not self._is_ping(position):
                self._judge(self._active, position)
                self._active = position

    def close(self, stream: Stream, position: int) -> None:
        close = stream.close
        if close is None or close.how == "died" or stream.failed or close.t is None:
            return
        if close.how == "client-closed" and self._check_hang(position):
            self._active = position
            return
        has_timed_out = not self.turn.is_over(position) and self._check_idle_timeout(stream, close.how, position)
        if not has_timed_out and stream.framing != "document":
            self._judge(self._active, position)
        self._active = position

    def _check_hang(self, position: int) -> bool:
        """Report a model's reply that had begun, and that the client left only after a very long wait."""
        turn, start = self.turn, self._active
        gap = self.timeline.times[position] - self.timeline.times[start]
        if gap < _HUNG or turn.is_over(position) or not turn.dialect_at(position).provider:
            return False
        pings = self._pings_between(start, position)
        if not (pings or turn.parts_at(position)):
            return False  # the model may have been reading or thinking
        came = f"only {units.counted(pings, 'ping')} or empty deltas" if pings else "nothing"
        evidence = f"{came} came for {units.duration(gap)}, until the client hung up"
        self.findings.add(STALL, evidence, start, known=position, case="hung")
        return True

    def _check_idle_timeout(self, stream: Stream, how: str, position: int) -> bool:
        timeline, turn = self.timeline, self.turn
        status = turn.status_at(position)
        if status == "done" or (status == "error" and stream.size):
            return False
        last = position - 1
        while timeline.stream_numbers[last] != stream.number or timeline.kinds[last] == Kind.NOTE:
            last -= 1
        idle = timeline.times[position] - timeline.times[last]
        # Behind the proxy, the client that hangs up is the user's app; anywhere else it is the user.
        is_the_app = timeline.reader.header.origin == "proxy" and idle >= _PAUSE - SECOND // 10
        if timeline.times[last] == NO_TIME or (how == "client-closed" and not is_the_app):
            return False
        server = header_value(stream.response.headers, "server") if stream.response else ""
        if not is_round(idle, is_nginx=server.startswith("nginx")):
            return False
        who = "the client hung up" if how == "client-closed" else "the stream ended"
        self.findings.add(IDLE_TIMEOUT, f"{who} after {units.duration(idle)} of silence", position)
        return True

    def _judge(self, start: int, end: int) -> None:
        timeline, turn = self.timeline, self.turn
        gap = timeline.times[end] - timeline.times[start]
        if gap < _STALL or timeline.times[start] == NO_TIME or turn.is_over(start) or turn.error.at(start):
            return
        severity = self._severity(start, end, gap)
        if severity is None:
            return
        pings = self._pings_between(start, end)
        came = f"only {units.counted(pings, 'ping')}" if pings else "nothing"
        if (number := timeline.event_number(start)) is not None:
            since = f"after event {number}"
        else:
            since = "before the first event" if start == turn.position else "after the stream broke"
        case = "pings" if pings else ""
        if severity == "note":
            case = "waiting"
        evidence = f"{came} came for {units.duration(gap)} {since}"
        self.findings.add(STALL, evidence, start, known=end, severity=severity, case=case)

    def _severity(self, start: int, end: int, gap: int) -> Severity | None:
        """How bad the gap between two positions is, or None if it is not worth a finding."""
        if part := self._part_added_to(start):
            earlier_gaps = self._gaps_before(text_of(part).positions, start)
            if self._is_merely_slow(gap, earlier_gaps, start):
                return None
            if self._breaks_off_an_answer(part, end):
                return "warning"
        else:
            earlier_gaps = self._gaps_before(self.turn.events, start)
        dialect = self.turn.dialect_at(end)
        if dialect.is_generic and self.turn.request.method != "GET":  # only its pace shows what is usual
            if _is_near_the_pace(gap, earlier_gaps):
                return None
            if len(earlier_gaps) > 1:
                return "warning" if gap >= _PAUSE else "note"
        if part and self._part_added_to(end) is part:  # within thinking, or a call's arguments
            return "note" if gap < _LONG_PAUSE and dialect.sends_in_lumps else "warning"
        return "note" if gap >= _PAUSE else None

    def _gaps_before(self, positions: Sequence[int], start: int) -> list[int]:
        """The times between the last few of these positions, up to `start`."""
        count = bisect_right(positions, start)
        times = [self.timeline.times[at] for at in positions[max(count - _GAPS_FOR_A_PACE, 0) : count]]
        return [later - earlier for earlier, later in pairwise(times)]

    def _is_merely_slow(self, gap: int, earlier_gaps: list[int], start: int) -> bool:
        if earlier_gaps:
            return _is_near_the_pace(gap, earlier_gaps)
        # With no pace yet, the wait for this first piece says how slow the model is.
        waited = self.timeline.times[start] - self.timeline.times[self.turn.position]
        return gap < min(_PAUSE, 3 * waited)

    def _breaks_off_an_answer(self, part: Part, end: int) -> bool:
        """Whether the gap is in the text of an answer, and not between that and another part or phase."""
        if not isinstance(part, Passage) or part.kind == "thinking":
            return False
        if following := self._part_added_to(end):
            return following is part
        return self.turn.phases.count_at(end) == self.turn.phases.count_at(end - 1)

    def _pings_between(self, start: int, end: int) -> int:
        timeline, turn = self.timeline, self.turn
        pings = bisect_left(turn.events, end) - bisect_right(turn.events, start)
        streams = {stream.number for stream in turn.streams}
        for kind in (Kind.COMMENT, Kind.FIELDS):
            at = start
            while (at := timeline.kinds.find(kind, at + 1, end)) >= 0:
                pings += timeline.stream_numbers[at] in streams
        return pings

    def _part_added_to(self, position: int) -> Part | None:
        parts = self.turn.parts
        count = bisect_right(parts, position, key=attrgetter("position"))
        for part in reversed(parts[max(count - _PARTS_LOOKED_BACK, 0) : count]):
            positions = text_of(part).positions
            index = bisect_left(positions, position)
            if part.position == position or (index < len(positions) and positions[index] == position):
                return part
        return None

    def _is_ping(self, position: int) -> bool:
        timeline = self.timeline
        if position == self.turn.terminal or timeline.ends[position] - timeline.starts[position] > LARGEST_PING:
            return False
        item = None if self._part_added_to(position) else timeline.entry(position).item
        return item is not None and is_ping(item)


def _is_near_the_pace(gap: int, earlier_gaps: list[int]) -> bool:
    return bool(earlier_gaps) and gap < _TIMES_THE_USUAL_GAP * median(earlier_gaps)
