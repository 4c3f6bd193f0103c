"""Moves a cursor over a timeline. Live use is this same player following a file that grows."""

import time
from bisect import bisect_left, bisect_right
from collections.abc import Callable
from operator import attrgetter
from typing import Literal

from ratatoskr.analysis.check.answer import as_one_answer
from ratatoskr.analysis.check.checker import Checker
from ratatoskr.analysis.check.findings import Finding
from ratatoskr.analysis.timing.ledger import Ledger
from ratatoskr.core.errors import RatatoskrError
from ratatoskr.timeline.indexer import Indexer
from ratatoskr.timeline.places import NotReached, end_of_turn, parse_place, resolve
from ratatoskr.timeline.turn import Turn, text_of
from ratatoskr.ui.search import Filter, Search, is_side_entry

SPEEDS = (0.1, 0.25, 0.5, 1.0, 2.0, 4.0, 8.0, 16.0, 64.0)
SLICE_SECONDS = 0.005
_SLICES_IN_A_SCAN = 3  # someone is waiting for a search, and each rest between slices delays it
_LONGEST_IDLE = 1_000_000  # between turns; a stall within one plays at its full length
_UNTIMED_STEP = 50_000
_STEPS_WITHOUT_TIMES = 20


def is_same_finding(one: Finding, other: Finding) -> bool:
    """A finding's count and its links change as a recording grows, but it is still the same finding."""
    return (one.position, one.code, one.evidence) == (other.position, other.code, other.evidence)


class Player:
    """A cursor that is paused, playing, or following the end as indexing or a writer extends the timeline."""

    def __init__(
        self,
        indexer: Indexer,
        *,
        live_clock: Callable[[], int] | None = None,
        monotonic: Callable[[], float] = time.monotonic,
    ) -> None:
        self.timeline = indexer.timeline
        self.position = -1
        self.mode: Literal["following", "playing", "paused"] = "following"
        self.speed = 1.0
        self.loading = True  # until the end of the file has been reached once
        self.message = ""  # why the last request did nothing
        self.search: Search | None = None
        self.filter: Filter | None = None
        self.shows_side_channels = True  # if not, the filter leaves their entries out, and a step passes over them
        self.ledger = Ledger(self.timeline)
        self._indexer = indexer
        self.checker = Checker(self.timeline)
        self._reports: dict[tuple[int, int, bool], list[Finding]] = {}
        self.picked: Finding | None = None  # the finding that someone went to last
        self._answers: dict[bool, tuple[list[Finding], list[Finding]]] = {}
        self._faults: dict[bool, tuple[list[Finding], dict[int | None, list[Finding]]]] = {}
        self._live_clock = live_clock
        self._monotonic = monotonic
        self._destination: str | None = None
        self._play_when_there = False
        self._follow_once_loaded = True
        self._playhead = 0.0  # in microseconds; it may lie between entries
        self._ticked = monotonic()
        self._left_at = 0
        self._grew_at = monotonic() - max(time.time() - self.timeline.reader.stat().st_mtime, 0)

    @property
    def live(self) -> bool:
        return not self.loading and not self._indexer.finished

    @property
    def moving(self) -> bool:
        return self.mode == "playing" or (self.mode == "following" and self.live)

    @property
    def busy(self) -> bool:
        """Whether `advance` has work left that should not wait."""
        scanning = (self.search and self.search.running) or (self.filter and self.filter.behind)
        return not self._indexer.caught_up or bool(scanning)

    @property
    def arrived(self) -> int:
        """How many entries have come since the cursor left the live end and are still ahead of it."""
        return 0 if self.mode == "following" else max(self.timeline.last - max(self._left_at, self.position), 0)

    @property
    def search_here(self) -> Search | None:
        """The search whose hit the cursor is on."""
        return self.search if self.search and self.search.hit == self.position else None

    @property
    def now(self) -> int:
        """The recording's time at the cursor. At the live end, and in playback, it runs on between entries."""
        at_cursor = self.timeline.clock_at(self.position)
        if self.mode != "following":
            return max(round(self._playhead), at_cursor) if self.timeline.has_times else at_cursor
        if not self.live:
            return at_cursor
        if self._live_clock:
            return max(self._live_clock(), at_cursor)
        return at_cursor + round((self._monotonic() - self._grew_at) * 1e6)

    @property
    def turn(self) -> Turn | None:
        return self.timeline.turn_at(self.position)

    def reports(self, position: int | None = None) -> list[Finding]:
        """Return the findings known at the cursor, or at `position`."""
        key = (self.position if position is None else position, len(self.timeline), self._indexer.finished)
        if key not in self._reports:  # each paint asks many times, for the cursor and for the end
            at_end = (self.timeline.last, len(self.timeline))
            self._reports = {old: found for old, found in self._reports.items() if old[:2] == at_end}
            self._reports[key] = self.checker.reports(key[0])
        return self._reports[key]

    def reports_about(self, position: int) -> list[Finding]:
        """Return the findings that point at an entry, however much later they were known."""
        reports, place = self.reports(self.timeline.last), attrgetter("position")
        return reports[bisect_left(reports, position, key=place) : bisect_right(reports, position, key=place)]

    def faults_of(self, turn: Turn, position: int | None = None) -> list[Finding]:
        """Return a turn's warnings and errors, as known at the cursor or at `position`."""
        reports, slot = self.reports(position), position is None
        if slot not in self._faults or self._faults[slot][0] is not reports:
            self._faults[slot] = reports, {}
            for report in reports:
                if report.severity != "note":
                    self._faults[slot][1].setdefault(report.turn, []).append(report)
        return self._faults[slot][1].get(turn.number, [])

    def answer(self, position: int | None = None) -> list[Finding]:
        """Return the findings as `check` orders them, each cause before its consequences. By default, return all."""
        reports, slot = self.reports(self.timeline.last if position is None else position), position is None
        if slot not in self._answers or self._answers[slot][0] is not reports:
            self._answers[slot] = reports, as_one_answer(self.timeline, reports)
        return self._answers[slot][1]

    def listed_findings(self) -> list[Finding]:
        """Return those known at the cursor. On a finding return all, since its consequences come later."""
        if self.position == self.timeline.last or self.reports_about(self.position):
            return self.answer()
        return self.answer(self.position)

    def finding_index(self) -> int | None:
        """Say which of `listed_findings` the keys act on: the picked one, one at the cursor, or else the first."""
        findings = self.listed_findings()
        here = [index for index, finding in enumerate(findings) if finding.position == self.position]
        if self.mode != "paused" or not here:
            return 0 if findings else None
        return next((index for index in here if self.picked and is_same_finding(findings[index], self.picked)), here[0])

    def pick(self, finding: Finding) -> None:
        self.seek(finding.position)
        self.picked = finding

    def begin(self, at: str | None = None, speed: float | None = None, *, follow: bool = False) -> None:
        """Open paused at the end, or at `at`. With a `speed`, play from there, or else from the start."""
        self._follow_once_loaded = follow
        if speed is not None:
            self.speed, self._play_when_there = speed, True
        if at or (speed is not None and not follow):
            self._destination = at or "start"

    def advance(self, seconds: float | None = SLICE_SECONDS) -> bool:
        """Do a slice of indexing, searching and playing. Returns whether anything on screen may have changed."""
        before = (self.position, self.mode, self.loading, self.live)
        grew = self._indexer.advance(seconds)
        if grew:
            self._take_new_entries()
        if self.loading:
            self._note_loading_progress()
        if self._destination:
            self._try_to_reach(self._destination)
        scanned = self._scan(seconds if self.loading or not seconds else seconds * _SLICES_IN_A_SCAN)
        elapsed, self._ticked = self._monotonic() - self._ticked, self._monotonic()
        if self.mode == "playing":
            self._play_on(elapsed)
        if self.mode == "following":
            self.position = self._left_at = self.timeline.last
        return grew or scanned or before != (self.position, self.mode, self.loading, self.live)

    def _take_new_entries(self) -> None:
        self.checker.update()
        if not self.loading:
            self._grew_at = self._monotonic()
        else:  # sum as we go, so that the Run pane opens at once
            self.ledger.catch_up()

    def _note_loading_progress(self) -> None:
        """Once a growing file is loaded, pause at its end, unless the user asked to follow it or to go elsewhere."""
        self._left_at = self.timeline.last
        self.loading = not self._indexer.caught_up
        if self._follow_once_loaded or self._destination:
            return
        if self.live and self.mode == "following":
            self.seek(self.timeline.last)

    def seek(self, position: int) -> None:
        """Move the cursor and pause there."""
        self.position = min(max(position, 0), self.timeline.last)
        self.mode, self._destination, self.message = "paused", None, ""
        self._playhead = self.timeline.clock_at(self.position)

    def follow(self) -> None:
        self.seek(self.timeline.last)
        self.mode, self._left_at = "following", self.position

    def toggle(self) -> None:
        """Play or pause. At the end of a finished recording, play starts again."""
        if self.moving:
            self._playhead, self.mode = self.now, "paused"
            return
        if self.position >= self.timeline.last and not self.live:
            self.seek(0)
        self.mode, self._ticked, self.message = "playing", self._monotonic(), ""

    def change_speed(self, direction: int) -> None:
        index = bisect_right(SPEEDS, self.speed) if direction > 0 else bisect_left(SPEEDS, self.speed) - 1
        self.speed = SPEEDS[min(max(index, 0), len(SPEEDS) - 1)]

    def step(self, count: int) -> None:
        self.seek(self.position + count)
        while not self.shows_side_channels and 0 < self.position < self.timeline.last:
            if not is_side_entry(self.timeline, self.position):
                break
            self.seek(self.position + (1 if count > 0 else -1))

    def step_seconds(self, seconds: int) -> None:
        if not self.timeline.has_times:
            self.step(seconds * _STEPS_WITHOUT_TIMES)
            return
        t = min(max(self.now + seconds * 1_000_000, 0), self.timeline.clock_at(self.timeline.last))
        self.seek(self.timeline.position_at_time(t))
        self._playhead = t

    def step_turn(self, direction: int) -> None:
        """Seek to the end of the next or previous turn, where all of it shows."""
        turns, turn = self.timeline.turns, self.turn
        number = turn.number if turn else -1
        if direction > 0 and turn and self.position < end_of_turn(self.timeline, turn):
            number -= 1
        number += direction
        if number < 0:
            self.seek(0)
        else:
            self.seek(end_of_turn(self.timeline, turns[number]) if number < len(turns) else self.timeline.last)

    def step_text(self, direction: int) -> None:
        """Seek to the next or previous event that carried words."""
        turns, turn = self.timeline.turns, self.turn
        for number in range(turn.number if turn else 0, len(turns) if direction > 0 else -1, direction):
            found: list[int] = []
            for part in turns[number].parts if turns else ():
                positions = text_of(part).positions
                if direction > 0:
                    index = bisect_right(positions, self.position)
                else:
                    index = bisect_left(positions, self.position) - 1
                if 0 <= index < len(positions):
                    found.append(positions[index])
            if found:
                self.seek(min(found) if direction > 0 else max(found))
                return
        self.message = "no more text that way"

    def next_finding(self) -> Finding | None:
        """Go to the likeliest cause first, and from a picked finding to the one that `check` lists after it."""
        findings = self.answer()
        if not findings:
            self.message = "no findings"
            return None
        index = self.finding_index()
        is_on_one = self.picked is not None and self.picked.position == self.position and self.mode == "paused"
        self.pick(findings[(index + 1) % len(findings) if is_on_one and index is not None else 0])
        return self.picked

    def go_to(self, place: str) -> None:
        """Seek to `120`, `3.5s` or `turn:2`, as soon as indexing has reached it."""
        parse_place(place)
        self._destination = place
        self._try_to_reach(place)

    def find(self, query: str, direction: int = 1) -> None:
        self.search = Search(self.timeline, query, self.position, direction) if query else None
        self.message = ""
        self._scan(SLICE_SECONDS)  # a near hit lands at once, so that the next key starts from it

    def set_filter(self, query: str) -> None:
        is_needed = query.strip() or (self.timeline.channels and not self.shows_side_channels)
        self.filter = Filter(self.timeline, query, with_side_channels=self.shows_side_channels) if is_needed else None

    def _try_to_reach(self, place: str) -> None:
        try:
            self.seek(resolve(self.timeline, place, complete=not self.loading))
            if self._play_when_there:
                self.mode, self._play_when_there, self._ticked = "playing", False, self._monotonic()
        except RatatoskrError as error:
            if not (self.loading and isinstance(error, NotReached)):
                self._destination, self._play_when_there, self.message = None, False, str(error)

    def _scan(self, seconds: float | None) -> bool:
        search, scanned = self.search, False
        if search and search.running:
            scanned = True
            if (hit := search.advance(seconds, complete=not self.loading)) is not None:
                self.seek(hit)
            elif not search.running:
                self.message = f"no match for {search.query}"
        if self.filter is None:  # a side channel may have begun
            self.set_filter("")
        if self.filter and self.filter.behind:
            scanned = True
            self.filter.advance(seconds)
        return scanned

    def _play_on(self, elapsed: float) -> None:
        timeline = self.timeline
        self._playhead += elapsed * self.speed * 1e6
        if not timeline.has_times:
            steps, self._playhead = divmod(self._playhead, _UNTIMED_STEP)
            self.position = min(self.position + int(steps), timeline.last)
        else:
            self.position = max(timeline.position_at_time(round(self._playhead)), self.position)
            turn = self.turn
            if self.position < timeline.last and not (turn and turn.status_at(self.position) == "streaming"):
                self._playhead = max(self._playhead, timeline.clock[self.position + 1] - _LONGEST_IDLE)
        if self.position >= timeline.last and not self.loading:
            self.mode = "following"
