"""Findings made while reading, with repeats folded."""

from array import array

from msgspec import Struct

from ratatoskr.dialects.facts import Finding


class Observed(Struct, eq=False):
    """A turn's first finding with some code, and the position of every one.

    `position` is the entry to look at. `stamps` are the positions at which each was known, which may be later.
    """

    finding: Finding
    turn: int
    position: int
    stamps: "array[int]"


class Observations(list[Observed]):
    """In the order in which they were first known."""

    def __init__(self) -> None:
        super().__init__()
        self._by_kind: dict[tuple[int, str, str | None], Observed] = {}
        self._first_faults: dict[int, int] = {}

    def has_fault(self, turn: int, position: int) -> bool:
        """Whether reading the turn had shown more than a note by `position`."""
        return self._first_faults.get(turn, position + 1) <= position

    def add(self, finding: Finding, turn: int, position: int, stamp: int) -> None:
        key = (turn, finding.code, finding.severity)
        observed = self._by_kind.get(key)
        if observed is None:
            observed = self._by_kind[key] = Observed(finding, turn, position, array("I"))
            self.append(observed)
        observed.stamps.append(stamp)
        if finding.severity != "note":
            self._first_faults.setdefault(turn, stamp)
