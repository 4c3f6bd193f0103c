"""Lays out a text of any length, a small piece at a time. The package's docstring explains how."""

import math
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

WINDOW = 2048  # the most characters in a piece
_TABLE_WINDOW = 8192
_LINES = 16  # the most source lines in a piece
_CODE_MARGIN = (Fragment(" "),)
_CACHED_PIECES = 24
_FENCE = re.compile(r"( {0,12})(`{3,}|~{3,}) *([^`\s]*)[^`]*")
CHAPTER_SIZE = 32 * 1024
_CELL = 256  # the block is counted in cells of this many characters, as counting real pieces would take a layout
_CACHED_CHAPTERS = 3
_FARTHEST_FENCE = 8 * CHAPTER_SIZE  # how far back an open string or comment is looked for
_MAY_BE_A_FENCE = re.compile(rf"\n([ \t]*(?:```|~~~).{{0,{WINDOW}}})(?=\n)")


class Checkpoint(Struct, frozen=True):
    """Where a piece begins, and all that its layout must know about the text before it."""

    start: int = 0
    known_at: int = 0  # how much text it took to place it; a view of less text does not use it
    fence: str = ""  # the backticks or tildes that opened the code that it is in
    language: str = ""
    opener: str = ""  # what opened the string or comment that it is in, such as /*
    margin: Margin | None = None  # set only if it is in the middle of a line


def first_checkpoint(form: TextForm, language: str) -> Checkpoint:
    return Checkpoint(fence="\n" if form == "code" else "", language=language)  # no line closes that fence


def after_fence(checkpoint: Checkpoint, line: str) -> Checkpoint | None:
    """Return the state after a line that opens or closes a code fence, and None for any other line."""
    if "```" not in line and "~~~" not in line:
        return None
    if checkpoint.fence:
        closes = line.strip().startswith(checkpoint.fence) and not line.strip().strip(checkpoint.fence[0])
        return Checkpoint() if closes else None
    match = _FENCE.fullmatch(line)
    return Checkpoint(fence=match[2], language=match[3].lower()) if match else None


def _opener_after(checkpoint: Checkpoint, passed: str) -> str:
    return left_open(passed, checkpoint.language, checkpoint.opener) if checkpoint.fence else ""


def _checkpoint_after_lines(checkpoint: Checkpoint, lines: str, *, known_at: int) -> Checkpoint:
    """Advance past some whole lines, none of which opens or closes a fence."""
    start, opener = checkpoint.start + len(lines), _opener_after(checkpoint, lines)
    return replace(checkpoint, start=start, known_at=max(known_at, checkpoint.known_at), opener=opener, margin=None)


def _last_plain_row(fragments: list[Fragment], starts: list[int], plain_role: str) -> int:
    """Return the source offset of the last row that begins outside any emphasis, or else of the last row."""
    firsts = [row[0] for row in cut(fragments, starts) if row and row[0].offset != DECORATION][1:]
    plain = [fragment for fragment in firsts if fragment.role == plain_role] or firsts
    return plain[-1].offset if plain else 0


def slicer(text: str | GrowingText) -> Callable[[int, int], str]:
    return text.slice if isinstance(text, GrowingText) else lambda start, end: text[start:end]


class Chapter:
    """Lays out the text from the checkpoint `first` on. It places further ones only as they are needed."""

    def __init__(self, text: str | GrowingText, width: int, form: TextForm, role: str, first: Checkpoint) -> None:
        self._source = text if isinstance(text, GrowingText) else None
        self._slice = slicer(text)
        self.width = max(width, 4)
        self._form = form
        self._role = role
        self._checkpoints = [first]
        self._split_up_to = 0
        self._piece = lru_cache(_CACHED_PIECES)(self._make_piece)

    def lines_between(self, start: int, stop: int, length: int) -> list[Line]:
        """Lay out the pieces that begin from `start` up to `stop`, for a text that ends at `length`."""
        while self._checkpoints[-1].start < stop and length > self._split_up_to:
            if checkpoint := self._next_checkpoint(self._checkpoints[-1], length):
                self._checkpoints.append(checkpoint)
            else:
                self._split_up_to = length
        count = bisect_right(self._checkpoints, length, key=attrgetter("known_at"))
        first, last = (bisect_left(self._checkpoints, at, hi=count, key=attrgetter("start")) for at in (start, stop))
        lines = []
        for index in range(first, last):
            checkpoint = self._checkpoints[index]
            end = self._checkpoints[index + 1].start if index + 1 < count else length
            lines += self._piece(checkpoint, end)
        return lines

    def _make_piece(self, checkpoint: Checkpoint, end: int) -> list[Line]:
        text = self._slice(checkpoint.start, end)
        lines = self._lay_out(checkpoint, text.removesuffix("\n")) if text else []
        return [replace(line, source=self._source) for line in lines]

    def _next_checkpoint(self, checkpoint: Checkpoint, length: int) -> Checkpoint | None:
        """Find where the piece at `checkpoint` ends. Return None if that depends on text still to come."""
        text = self._slice(checkpoint.start, min(length, checkpoint.start + WINDOW))
        is_window_full = len(text) == WINDOW
        *lines, _ = text.split("\n", _LINES)
        if not lines:
            return self._checkpoint_within_line(checkpoint, text) if is_window_full else None
        taken = 0
        for index, line in enumerate(lines):
            line_end = checkpoint.start + taken + len(line) + 1
            is_whole_line = index > 0 or checkpoint.margin is None
            if self._form == "markdown" and is_whole_line:
                if changed := after_fence(checkpoint, line):
                    return replace(changed, start=line_end, known_at=max(line_end, checkpoint.known_at))
                if not checkpoint.fence and markdown.is_table_row(line):  # a table is a piece of its own
                    if index == 0:
                        return self._checkpoint_after_table(checkpoint, length)
                    return _checkpoint_after_lines(checkpoint, text[:taken], known_at=line_end)
            taken += len(line) + 1
        if len(lines) == _LINES:
            return _checkpoint_after_lines(checkpoint, text[:taken], known_at=checkpoint.start + taken)
        return (
            _checkpoint_after_lines(checkpoint, text[:taken], known_at=checkpoint.start + WINDOW)
            if is_window_full
            else None
        )

    def _checkpoint_after_table(self, checkpoint: Checkpoint, length: int) -> Checkpoint | None:
        text = self._slice(checkpoint.start, min(length, checkpoint.start + _TABLE_WINDOW))
        taken = 0
        for line in text.split("\n")[:-1]:
            if not markdown.is_table_row(line):
                return Checkpoint(
                    checkpoint.start + taken, max(checkpoint.start + taken + len(line) + 1, checkpoint.known_at)
                )
            taken += len(line) + 1
        return (
            Checkpoint(checkpoint.start + taken, checkpoint.start + len(text)) if len(text) == _TABLE_WINDOW else None
        )

    def _checkpoint_within_line(self, checkpoint: Checkpoint, text: str) -> Checkpoint:
        """Cut a long line where a row begins, outside any emphasis, so that wrapping carries straight on."""
        margin, taken = checkpoint.margin or Margin(), 0
        if self._form == "markdown" and not checkpoint.fence:
            if checkpoint.margin is None:
                margin, taken = markdown.margin_of(text, checkpoint.start)
            fragments = markdown.inline(text[taken:], checkpoint.start + taken, margin.role)
        else:
            fragments = fragments_of(text, "", checkpoint.start)
        is_fenced_code = self._form == "markdown" and bool(checkpoint.fence)
        indent = width_of(_CODE_MARGIN if is_fenced_code else margin.rest)
        starts = row_starts(joined(fragments), self.width - indent, at_words=not is_fenced_code)
        # An emphasis that opens in the window's last quarter may close beyond it.
        starts = starts[: len(starts) * 3 // 4 + 1]
        if len(fragments) == 1 and len(fragments[0].text) == len(text) - taken:
            start = fragments[0].offset + starts[-1]
        else:
            start = _last_plain_row(fragments, starts, margin.role)
        if start <= checkpoint.start:
            start = checkpoint.start + len(text)
        opener = _opener_after(checkpoint, text[: start - checkpoint.start])
        return replace(checkpoint, start=start, known_at=checkpoint.start + len(text), opener=opener, margin=margin)

    def _lay_out(self, checkpoint: Checkpoint, text: str) -> list[Line]:
        """A piece is all code, all table or all prose, but for a fence or an unfinished line at its end."""
        if self._form == "code":
            return self._code(checkpoint, text)
        rows, at = [], checkpoint.start
        for line in text.split("\n"):
            rows.append((line, at))
            at += len(line) + 1
        if self._form == "plain":
            return [line for row, at in rows for line in wrap(fragments_of(row, self._role, at), self.width)]
        ends_in_whole_line = len(rows) > 1 or checkpoint.margin is None
        fence = after_fence(checkpoint, rows[-1][0]) if ends_in_whole_line else None
        if fence is None:
            return self._code(checkpoint, text) if checkpoint.fence else self._prose(checkpoint, rows)
        if checkpoint.fence:  # the last line closes the code, and is not shown
            return self._code(checkpoint, text.rpartition("\n")[0]) if len(rows) > 1 else []
        lines = self._prose(checkpoint, rows[:-1])
        if fence.language:
            lines.append(Line([*_CODE_MARGIN, *fragments_of(fence.language[:40], "muted")], "block"))
        return lines

    def _prose(self, checkpoint: Checkpoint, rows: list[tuple[str, int]]) -> list[Line]:
        """Lay out lines of Markdown that are not code. Each comes with its offset in the text."""
        rows = [(row.removesuffix("\r"), at) for row, at in rows]
        if checkpoint.start == 0:  # replies often open with newlines
            rows = list(dropwhile(lambda row: not row[0], rows))
        table = [] if checkpoint.margin else list(takewhile(lambda row: markdown.is_table_row(row[0]), rows))
        lines = markdown.table(table, self.width) if table else []
        for row, at in rows[len(table) :]:
            lines += markdown.prose_line(row, at, self.width, checkpoint.margin if at == checkpoint.start else None)
        return lines

    def _code(self, checkpoint: Checkpoint, code: str) -> list[Line]:
        lines: list[Line] = []
        for fragments in highlighted(code, checkpoint.start, checkpoint.language, checkpoint.opener):
            if self._form == "markdown":
                rows = wrap(fragments, self.width, _CODE_MARGIN, at_words=False)
                lines += [Line(row.fragments, "block") for row in rows]
            elif checkpoint.margin:
                lines += wrap(fragments, self.width)
            else:
                lines += hanging(fragments, self.width)
        return lines


class LongText:
    """Reaches any place in a text without laying out what comes before it."""

    def __init__(
        self, text: str | GrowingText, width: int, form: TextForm = "plain", language: str = "", role: str = ""
    ) -> None:
        self._slice, self._form = slicer(text), form
        first = first_checkpoint(form, language)
        # Each chapter's first checkpoint, and where the code that it is in began.
        self._starts = [(first, first.start)]
        self._chapter = lru_cache(_CACHED_CHAPTERS)(
            lambda number: Chapter(text, width, form, role, self._opening(number))
        )

    def block(self, length: int) -> LazyBlock:
        """Return a block that shows the first `length` characters."""
        return LazyBlock(math.ceil(length / _CELL), lambda cell: self._lines(cell * _CELL, length))

    def _lines(self, start: int, length: int) -> list[Line]:
        """Lay out the pieces that begin in the cell at `start`. They may belong to two chapters."""
        last, lines = max((length - WINDOW) // CHAPTER_SIZE, 0), []
        for number in range(max(start // CHAPTER_SIZE - 1, 0), min(start // CHAPTER_SIZE, last) + 1):
            end = length if number == last else self._start(number + 1).start
            if self._start(number).start < start + _CELL and start < end:
                lines += self._chapter(number).lines_between(start, start + _CELL, end)
        return lines

    def _start(self, number: int) -> Checkpoint:
        while len(self._starts) <= number:
            self._starts.append(self._next_start(*self._starts[-1]))
        return self._starts[number][0]

    def _next_start(self, checkpoint: Checkpoint, code_start: int) -> tuple[Checkpoint, int]:
        """A chapter begins at the first paragraph in its window, or failing that the first line or word."""
        due = len(self._starts) * CHAPTER_SIZE
        window = self._slice(due, due + WINDOW)
        gap = next((gap for gap in ("\n\n", "\n", " ") if gap in window), "")
        start = due + window.find(gap) + len(gap)
        passed = self._slice(checkpoint.start, start) if self._form == "markdown" else ""
        if "```" in passed or "~~~" in passed:
            before = checkpoint.start - 1
            for match in _MAY_BE_A_FENCE.finditer((" " if checkpoint.margin else "\n") + passed):
                if changed := after_fence(checkpoint, match[1]):
                    checkpoint, code_start = changed, before + match.end() + 1
        return replace(checkpoint, start=start, margin=None if "\n" in gap else Margin()), code_start

    def _opening(self, number: int) -> Checkpoint:
        checkpoint, code_start = self._starts[number]
        if checkpoint.fence and checkpoint.start - code_start <= _FARTHEST_FENCE:
            return replace(
                checkpoint, opener=left_open(self._slice(code_start, checkpoint.start), checkpoint.language, "")
            )
        return checkpoint
