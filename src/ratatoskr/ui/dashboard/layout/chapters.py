"""Reach any place in a text of any length without laying out what comes before it.

The text is cut into chapters of about 32 KB, each a `Flow` of its own. A quick search finds where one starts.
"""

import re
from functools import lru_cache

from msgspec.structs import replace

from ratatoskr.timeline.stamped import GrowingText
from ratatoskr.ui.dashboard.layout.code import left_open
from ratatoskr.ui.dashboard.layout.document import LazyBlock
from ratatoskr.ui.dashboard.layout.flow import WINDOW, Flow, Seam, TextForm, after_fence, first_seam, slicer
from ratatoskr.ui.dashboard.layout.lines import Line
from ratatoskr.ui.dashboard.layout.markdown import Margin

CHAPTER = 32 * 1024
_CELL = 256  # characters in each piece of the block, so that counting the pieces takes no layout
_KEPT_FLOWS = 3
_FARTHEST_FENCE = 8 * CHAPTER  # how far back an open string or comment is looked for
_MAY_BE_A_FENCE = re.compile(rf"\n([ \t]*(?:```|~~~).{{0,{WINDOW}}})(?=\n)")


class ChapteredText:
    def __init__(
        self, text: str | GrowingText, width: int, form: TextForm = "plain", language: str = "", role: str = ""
    ) -> None:
        self._slice, self._form = slicer(text), form
        first = first_seam(form, language)
        self._starts = [(first, first.start)]  # each chapter's first seam, and where the code that it is in began
        self._flow = lru_cache(_KEPT_FLOWS)(lambda number: Flow(text, width, form, role, self._opening(number)))

    def block(self, length: int) -> LazyBlock:
        """The first `length` characters."""
        return LazyBlock(-(-length // _CELL), lambda cell: self._lines(cell * _CELL, length))

    def _lines(self, start: int, length: int) -> list[Line]:
        """The lines of the flows' pieces that begin in the cell at `start`."""
        last, lines = max((length - WINDOW) // CHAPTER, 0), []
        for number in range(max(start // CHAPTER - 1, 0), min(start // CHAPTER, last) + 1):
            end = length if number == last else self._start(number + 1).start
            if self._start(number).start < start + _CELL and start < end:
                lines += self._flow(number).lines_between(start, start + _CELL, end)
        return lines

    def _start(self, number: int) -> Seam:
        while len(self._starts) <= number:
            self._starts.append(self._next_start(*self._starts[-1]))
        return self._starts[number][0]

    def _next_start(self, seam: Seam, code_start: int) -> tuple[Seam, int]:
        """A chapter begins at the first paragraph in its window, or failing that the first line or word."""
        due = len(self._starts) * CHAPTER
        window = self._slice(due, due + WINDOW)
        gap = next((gap for gap in ("\n\n", "\n", " ") if gap in window), "")
        start = due + window.find(gap) + len(gap)
        passed = self._slice(seam.start, start) if self._form == "markdown" else ""
        if "```" in passed or "~~~" in passed:
            before = seam.start - 1
            for match in _MAY_BE_A_FENCE.finditer((" " if seam.margin else "\n") + passed):
                if changed := after_fence(seam, match[1]):
                    seam, code_start = changed, before + match.end() + 1
        return replace(seam, start=start, margin=None if "\n" in gap else Margin()), code_start

    def _opening(self, number: int) -> Seam:
        seam, code_start = self._starts[number]
        if seam.fence and seam.start - code_start <= _FARTHEST_FENCE:
            return replace(seam, opener=left_open(self._slice(code_start, seam.start), seam.language, ""))
        return seam
