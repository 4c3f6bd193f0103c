"""The place at which two texts part, as each reason sees it."""

import re
from typing import NamedTuple

from ratatoskr.core.worddiff import Edit

_REACH = 200  # characters on each side in which a value is looked for


class Mismatch(NamedTuple):
    """`before[at]` is not `after[new_at]`, or one of the texts has ended there."""

    where: str
    before: str
    after: str
    at: int
    new_at: int

    def matches(self, pattern: re.Pattern[str], reach: int = _REACH) -> tuple[re.Match[str], re.Match[str]] | None:
        """What a pattern matches at this place in each text, if it matches in both."""
        old = match_around(pattern, self.before, self.at, reach)
        new = old and match_around(pattern, self.after, self.new_at, reach)
        return (old, new) if old and new else None

    def holds(self, old: str, new: str) -> Edit | None:
        """Where the texts have these two values, if they have them here and not as the start of a longer name."""
        if old == new:
            return None
        start = self.before.find(old, max(self.at - len(old), 0), self.at + len(old))
        new_start = self.new_at - (self.at - start)
        if start < 0 or new_start < 0 or not self.after.startswith(new, new_start):
            return None
        edit = Edit(start, start + len(old), new_start, new_start + len(new))
        goes_on = (
            self.before[edit.end : edit.end + 1].isalnum() or self.after[edit.new_end : edit.new_end + 1].isalnum()
        )
        return None if goes_on or edit.new_end < self.new_at else edit

    def values(self, edit: Edit) -> tuple[str, str]:
        return self.before[edit.start : edit.end], self.after[edit.new_start : edit.new_end]


def match_around(pattern: re.Pattern[str], text: str, at: int, reach: int = _REACH) -> re.Match[str] | None:
    """The match that holds an offset, or else the one that ends there."""
    found = None
    for match in pattern.finditer(text, max(at - reach, 0), at + reach):
        if match.start() > at:
            break
        if match.end() >= at:
            found = match
    return found


def edit_of(old: re.Match[str], new: re.Match[str]) -> Edit:
    return Edit(*old.span(), *new.span())
