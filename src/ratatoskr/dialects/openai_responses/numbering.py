"""Follow the `sequence_number` of a response's events."""

from ratatoskr.core.jsontext import Json
from ratatoskr.dialects.facts import Finding
from ratatoskr.dialects.grammar import finding


class Numbering:
    """This follows the `sequence_number` of a response's events."""

    def __init__(self) -> None:
        self._last: int | None = None
        self._run = 0  # of numbers that counted up by one
        self.is_resuming = False

    def is_replayed(self, number: int | None) -> bool:
        """A resume may send again what had reached the client, but was never read."""
        self.is_resuming &= number is not None and self._last is not None and number <= self._last
        return self.is_resuming

    def take_next(self, numbers: list[Json]) -> bool:
        """Take numbers that count up from the last; or take none and return False."""
        due = (self._last or 0) + 1
        if not numbers or type(numbers[0]) is not int or numbers != list(range(due, due + len(numbers))):
            return False
        self._last, self._run = numbers[-1], self._run + len(numbers)
        return True

    def check(self, number: int | None, stage: str) -> list[Finding]:
        if number is None:
            return []
        previous, self._last = self._last, number
        if previous is None or number == previous + 1:
            self._run += 1
            return []
        was_counting, self._run = self._run > 1, 1
        evidence = f"sequence_number {previous} is followed by {number}"
        if not was_counting:
            return []
        if number <= previous:
            return [finding("repeated-event", evidence, legal=number == 0 and stage != "created")]
        return [finding("id-gap", evidence, legal=stage != "delta")]
