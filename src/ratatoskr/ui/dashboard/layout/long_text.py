"""Lays out a text of any length, a small piece at a time."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Callable
from functools import lru_cache
from itertools import dropwhile, takewhile
from operator import attrgetter
from typing import Literal, TypeAlias

from msgspec import Struct
from msgspec.structs import replace

from ratatoskr.timeline.stamped import GrowingText
from ratatoskr.ui.dashboard.layout import markdown
from ratatoskr.ui.dashboard.layout.code import highlighted, left_open
from ratatoskr.ui.dashboard.layout.document import LazyBlock
from ratatoskr.ui.dashboard.layout.lines import (
    DECORATION,
    Fragment,
    Line,
    cut,
    fragments_of,
    hanging,
    joined,
    row_starts,
    width_of,
    wrap,
)
from ratatoskr.ui.dashboard.layout.markdown import Margin

TextForm: TypeAlias = Literal["plain", "markdown", "code"]

WINDOW = 2048
_TABLE_WINDOW = 8192
_LINES = 16
_CACHED_PIECES = 24
_FENCE = re.compile(r"( {0,12})(`{3,}|~{3,}) *([^`\s]*)[^`]*")
CHAPTER = 32 * 1024
_CELL = 256  # characters in each piece of the block, so that counting the pieces takes no layout
_KEPT_FLOWS = 3
_FARTHEST_FENCE = 8 * CHAPTER  # how far back an open string or comment is looked for
_MAY_BE_A_FENCE = re.compile(rf"\n([ \t]*(?:```|~~~).{{0,{WINDOW}}})(?=\n)")


class Seam(Struct, frozen=True):
    """Where a piece begins, and the state that it begins in."""

    start: int = 0
    known_at: int = 0  # the length of text that it took to place it, so an earlier view never uses it
    fence: str = ""
    language: str = ""
    opener: str = ""
    margin: Margin | None = None  # set within a line


def first_seam(form: TextForm, language: str) -> Seam:
    return Seam(fence="\n" if form == "code" else "", language=language)  # no line closes that fence


def after_fence(seam: Seam, line: str) -> Seam | None:
    """The state after a line that opens or closes a code fence, and None for any other line."""
    if "```" not in line and "~~~" not in line:
        return None
    if seam.fence:
        closes = line.strip().startswith(seam.fence) and not line.strip().strip(seam.fence[0])
        return Seam() if closes else None
    match = _FENCE.fullmatch(line)
    return Seam(fence=match[2], language=match[3].lower()) if match else None


def slicer(text: str | GrowingText) -> Callable[[int, int], str]:
    return text.slice if isinstance(text, GrowingText) else lambda start, end: text[start:end]


class Flow:
    """The text from the seam `first` on. Each further seam is placed from the one before, when it is needed."""

    def __init__(self, text: str | GrowingText, width: int, form: TextForm, role: str, first: Seam) -> None:
        self._source = text if isinstance(text, GrowingText) else None
        self._slice = slicer(text)
        self.width = max(width, 4)
        self._form = form
        self._role = role
        self._seams = [first]
        self._split_up_to = 0
        self._piece = lru_cache(_CACHED_PIECES)(self._make_piece)

    def lines_between(self, start: int, stop: int, length: int) -> list[Line]:
        """The lines of the pieces that begin from `start` up to `stop`, when the text ends at `length`."""
        while self._seams[-1].start < stop and length > self._split_up_to:
            if seam := self._next_seam(self._seams[-1], length):
                self._seams.append(seam)
            else:
                self._split_up_to = length
        count = bisect_right(self._seams, length, key=attrgetter("known_at"))
        first, last = (bisect_left(self._seams, at, hi=count, key=attrgetter("start")) for at in (start, stop))
        lines = []
        for index in range(first, last):
            seam = self._seams[index]
            end = self._seams[index + 1].start if index + 1 < count else length
            lines += self._piece(seam, end)
        return lines

    def _make_piece(self, seam: Seam, end: int) -> list[Line]:
        text = self._slice(seam.start, end)
        lines = self._lay_out(seam, text.removesuffix("\n")) if text else []
        return [replace(line, source=self._source) for line in lines]

    def _next_seam(self, seam: Seam, length: int) -> Seam | None:
        text = self._slice(seam.start, min(length, seam.start + WINDOW))
        known_at = seam.start + len(text)
        *lines, _ = text.split("\n", _LINES)
        if not lines:
            return self._seam_within_line(seam, text) if len(text) == WINDOW else None
        if self._form == "markdown" and not seam.fence and not seam.margin and markdown.is_table_row(lines[0]):
            return self._seam_after_table(seam, length)
        taken = 0
        for index, line in enumerate(lines):
            if self._form == "markdown" and (index or not seam.margin):
                if changed := after_fence(seam, line):
                    end = seam.start + taken + len(line) + 1
                    return replace(changed, start=end, known_at=max(end, seam.known_at))
                if not seam.fence and markdown.is_table_row(line):
                    known_at = seam.start + taken + len(line) + 1
                    break
            taken += len(line) + 1
        else:
            if len(lines) < _LINES and len(text) < WINDOW:
                return None
            known_at = seam.start + taken if len(lines) == _LINES else known_at
        opener = left_open(text[:taken], seam.language, seam.opener) if seam.fence else ""
        return replace(
            seam, start=seam.start + taken, known_at=max(known_at, seam.known_at), opener=opener, margin=None
        )

    def _seam_after_table(self, seam: Seam, length: int) -> Seam | None:
        text = self._slice(seam.start, min(length, seam.start + _TABLE_WINDOW))
        taken = 0
        for line in text.split("\n")[:-1]:
            if not markdown.is_table_row(line):
                return Seam(seam.start + taken, max(seam.start + taken + len(line) + 1, seam.known_at))
            taken += len(line) + 1
        return Seam(seam.start + taken, seam.start + len(text)) if len(text) == _TABLE_WINDOW else None

    def _seam_within_line(self, seam: Seam, text: str) -> Seam:
        """Cut a long line where a row begins, outside any emphasis, so that wrapping carries straight on."""
        margin, taken = seam.margin or Margin(), 0
        if self._form == "markdown" and not seam.fence:
            margin, taken = (seam.margin, 0) if seam.margin else markdown.margin_of(text, seam.start)
            fragments = markdown.inline(text[taken:], seam.start + taken, margin.role)
        else:
            fragments = fragments_of(text, "", seam.start)
        width = self.width - (self._form == "markdown" if seam.fence else width_of(margin.rest))
        starts = row_starts(joined(fragments), width, at_words=not seam.fence or self._form == "code")
        # An emphasis that opens in the window's last quarter may close beyond it.
        starts = starts[: len(starts) * 3 // 4 + 1]
        if len(fragments) == 1 and len(fragments[0].text) == len(text) - taken:
            start = fragments[0].offset + starts[-1]
        else:
            firsts = [row[0] for row in cut(fragments, starts) if row and row[0].offset != DECORATION][1:]
            plain = [fragment for fragment in firsts if fragment.role == margin.role] or firsts
            start = plain[-1].offset if plain else 0
        if start <= seam.start:
            start = seam.start + len(text)
        opener = left_open(text[: start - seam.start], seam.language, seam.opener) if seam.fence else ""
        return replace(seam, start=start, known_at=seam.start + len(text), opener=opener, margin=margin)

    def _lay_out(self, seam: Seam, text: str) -> list[Line]:
        """A piece is all code, all table or all prose, but for a fence or an unfinished line at its end."""
        if self._form == "code":
            return self._code(seam, text)
        rows, at = [], seam.start
        for line in text.split("\n"):
            rows.append((line, at))
            at += len(line) + 1
        if self._form == "plain":
            return [line for row, at in rows for line in wrap(fragments_of(row, self._role, at), self.width)]
        fence = after_fence(seam, rows[-1][0]) if len(rows) > 1 or not seam.margin else None
        if seam.fence and fence:
            return self._code(seam, text.rpartition("\n")[0]) if len(rows) > 1 else []
        if seam.fence:
            return self._code(seam, text)
        rows = [(row.removesuffix("\r"), at) for row, at in (rows[:-1] if fence else rows)]
        rows = rows if seam.start else list(dropwhile(lambda row: not row[0], rows))  # replies often open with newlines
        table = [] if seam.margin else list(takewhile(lambda row: markdown.is_table_row(row[0]), rows))
        lines = markdown.table(table, self.width) if table else []
        for row, at in rows[len(table) :]:
            lines += markdown.prose_line(row, at, self.width, seam.margin if at == seam.start else None)
        if fence and fence.language:
            lines.append(Line([Fragment(" "), *fragments_of(fence.language[:40], "muted")], "block"))
        return lines

    def _code(self, seam: Seam, code: str) -> list[Line]:
        margin, fill = ([Fragment(" ")], "block") if self._form == "markdown" else ([], "")
        is_hung = self._form == "code" and not seam.margin
        return [
            Line(line.fragments, fill)
            for fragments in highlighted(code, seam.start, seam.language, seam.opener)
            for line in (
                hanging(fragments, self.width) if is_hung else wrap(fragments, self.width, margin, at_words=not margin)
            )
        ]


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
