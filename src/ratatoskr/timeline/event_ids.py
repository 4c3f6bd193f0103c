"""Follow a turn's event ids, to tell a repeat, a gap or a resume from the wrong place."""

from array import array

from ratatoskr.core.safetext import safe_line
from ratatoskr.core.wire.items import Item
from ratatoskr.dialects.facts import Finding

_STREAK_BEFORE_A_GAP = 3  # ids that must count up by one before a jump means anything
_MAX_DIGITS = 12  # a longer number is a timestamp, which may rise by one by chance


class EventIds:
    __slots__ = ("_highest", "_ids", "_number", "_pairs", "_prefix", "_resumed_after", "_seen", "_streak")

    def __init__(self) -> None:
        # Hashes only, and a set only once ids stop rising: a turn may have a million of them.
        self._ids = array("q")
        self._pairs = array("q")
        self._seen: set[int] | None = None
        self._highest = ""
        self._number: int | None = None
        self._prefix = ""  # what stands before the number, as in `stream_7`
        self._streak = 0  # how many ids in a row have counted up by one
        self._resumed_after: str | None = None

    def knows(self, event_id: str) -> bool:
        return hash(event_id) in self._ids

    def resume_after(self, event_id: str) -> None:
        self._resumed_after = event_id

    def free_memory(self) -> None:
        self._seen = None

    def are_next(self, ids: list[str]) -> bool:
        """Whether these count up by one from the highest id so far, which was the last. Then none is a finding."""
        if self._number is None or not ids:
            return not ids
        counted = [f"{self._prefix}{number}" for number in range(self._number, self._number + len(ids) + 1)]
        return [self._highest, *ids] == counted and self._number + len(ids) < 10**_MAX_DIGITS

    def take_next(self, ids: list[str], items: list[Item]) -> None:
        """Take many events at once. `are_next` must have said yes to their ids."""
        assert self._number is not None
        pairs = list(map(hash, zip(ids, [item.data for item in items], strict=True)))
        self._ids.fromlist(list(map(hash, ids)))
        self._pairs.fromlist(pairs)
        if self._seen is not None:
            self._seen.update(pairs)
        self._highest, self._number, self._streak = ids[-1], self._number + len(ids), self._streak + len(ids)
        self._resumed_after = None

    def take(self, event_id: str, item: Item) -> Finding | None:
        """Take one event, and return what is wrong with its id. For `repeated-event`, leave the event out."""
        pair, highest = hash((event_id, item.data)), self._highest
        if len(event_id) > len(highest) or (len(event_id) == len(highest) and event_id > highest):
            self._highest = event_id
        else:
            if self._seen is None:
                self._seen = set(self._pairs)
            if pair in self._seen:
                return Finding("repeated-event", f"id {safe_line(event_id, 40)} came again with the same data")
        self._ids.append(hash(event_id))
        self._pairs.append(pair)
        if self._seen is not None:
            self._seen.add(pair)
        if not self._prefix and len(event_id) <= _MAX_DIGITS and event_id.isdecimal():  # the usual case, kept quick
            return self._count(int(event_id))
        prefix = event_id.rstrip("0123456789")
        if prefix != self._prefix:
            self._prefix, self._number, self._streak = prefix, None, 0
        return self._count(int(event_id[len(prefix) :])) if 0 < len(event_id) - len(prefix) <= _MAX_DIGITS else None

    def _count(self, number: int) -> Finding | None:
        previous, self._number = self._number, number
        resumed_after, self._resumed_after = self._resumed_after, None
        if previous is None or number == previous + 1:
            self._streak += 1
            return None
        counts_from_the_start = self._streak > 1 and previous <= self._streak
        was_consecutive, self._streak = self._streak >= _STREAK_BEFORE_A_GAP or counts_from_the_start, 1
        before, now = (safe_line(f"{self._prefix}{count}", 40) for count in (previous, number))
        if resumed_after is not None and (number <= previous or was_consecutive):
            asked = safe_line(resumed_after, 40)
            return Finding("resume-misplaced", f"the client asked for what follows id {asked}, and got id {now}")
        if was_consecutive and number > previous:
            return Finding("id-gap", f"id {before} is followed by id {now}")
        if was_consecutive and number < previous:
            return Finding("resume-misplaced", f"id {before} is followed by id {now}, with new data", "warning")
        return None
