"""Lines of sanitised, styled text, and how they are wrapped, cut and padded."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence

from msgspec import Struct
from rich.cells import cell_len, get_character_cell_size

from ratatoskr.core.safetext import safe, safe_line
from ratatoskr.timeline.stamped import GrowingText

DECORATION = -1  # the offset of text that is not in the source, such as a bullet
_TAB = "    "
_LONGEST_HANGING_LINE = 1000  # a longer line may be laid out in pieces, which know nothing of its indent
# What joins emoji or changes their look: a joiner, the selector of the emoji form, and the skin tones.
_CHANGES_AN_EMOJI = re.compile("[\u200d\ufe0f\U0001f3fb-\U0001f3ff]")
_NO_WIDTH = "\u2060"


class Fragment(Struct, frozen=True, gc=False):
    """A stretch of text in one style."""

    text: str
    role: str = ""  # names in the palette, separated by spaces
    offset: int = DECORATION  # where it lies in its line's source


class Line(Struct):
    fragments: Sequence[Fragment] = ()
    fill: str = ""  # a role for the whole width
    source: GrowingText | None = None  # what the fragments' offsets count in
    target: int | None = None  # the position that a click goes to
    action: Callable[[], None] | None = None  # or what a click does

    @property
    def text(self) -> str:
        return joined(self.fragments)

    def offset_at(self, column: int) -> int | None:
        """Return the source offset of the character at or just before a column."""
        found, x = None, 0
        for fragment in self.fragments:
            for index, character in enumerate(fragment.text):
                if x > column and found is not None:
                    return found
                if fragment.offset != DECORATION:
                    found = fragment.offset + index
                x += get_character_cell_size(character)
        return found


def drawable(text: str) -> str:
    """Sanitise a text, and draw each emoji in its plain form. One character replaces one, so offsets still hold.

    Terminals disagree on the width of a sequence such as ⚠ with its selector, and a wrong guess shifts the whole row.
    They agree on single characters.
    """
    return safe(text) if text.isascii() else _CHANGES_AN_EMOJI.sub(_NO_WIDTH, safe(text))


def label(text: str, role: str = "", limit: int | None = None) -> Fragment:
    """Make any text into one fragment that fits on one line."""
    return Fragment(drawable(safe_line(text, limit)), role)


def fragments_of(text: str, role: str = "", offset: int = DECORATION) -> list[Fragment]:
    """Make one line of source into fragments, with its tabs widened."""
    text = drawable(text)
    if "\t" not in text:
        return [Fragment(text, role, offset)] if text else []
    fragments = []
    for index, part in enumerate(text.split("\t")):
        if index:
            fragments.append(Fragment(_TAB, role))
        if part:
            fragments.append(Fragment(part, role, offset))
        if offset != DECORATION:
            offset += len(part) + 1
    return fragments


def joined(fragments: Iterable[Fragment]) -> str:
    return "".join(fragment.text for fragment in fragments)


def width_of(fragments: Iterable[Fragment]) -> int:
    return sum(cell_len(fragment.text) for fragment in fragments)


def fitted(text: str, width: int, *, right: bool = False) -> str:
    """Sanitise a text, and pad or cut it to exactly `width` cells."""
    text = drawable(safe_line(text[: 2 * width + 1]))
    if cell_len(text) > width:
        text = text[: _fitting(text, 0, width - 1)] + "…" if width > 1 else ""
    padding = " " * (width - cell_len(text))
    return padding + text if right else text + padding


def _fitting(text: str, start: int, width: int) -> int:
    """Return the end of the longest stretch from `start` that fits in `width` cells."""
    end = min(start + width, len(text))
    if text[start:end].isascii():
        return end
    while end > start + 1 and (excess := cell_len(text[start:end]) - width) > 0:
        end = max(end - (excess + 1) // 2, start + 1)
    return end


def row_starts(text: str, width: int, *, at_words: bool = True) -> list[int]:
    """Find where each row begins. A row depends only on the text from its start, so wrapping can resume there."""
    starts, at, width = [0], 0, max(width, 1)
    while (end := _fitting(text, at, width)) < len(text):
        space = text.rfind(" ", at + 1, end + 1) if at_words else -1
        at = space + 1 if space >= 0 else end
        if at < len(text):
            starts.append(at)
    return starts


def cut(fragments: Sequence[Fragment], starts: Sequence[int]) -> Iterator[list[Fragment]]:
    """Split fragments into rows that begin at the character counts in `starts`, the first of which is 0."""
    row: list[Fragment] = []
    at, following = 0, 1
    for fragment in fragments:
        taken = 0
        while following < len(starts) and starts[following] < at + len(fragment.text):
            row += _part(fragment, taken, starts[following] - at)
            yield row
            row, taken, following = [], starts[following] - at, following + 1
        row += _part(fragment, taken, len(fragment.text))
        at += len(fragment.text)
    yield row


def _part(fragment: Fragment, start: int, end: int) -> list[Fragment]:
    if end - start == len(fragment.text):
        return [fragment]
    offset = DECORATION if fragment.offset == DECORATION else fragment.offset + start
    return [Fragment(fragment.text[start:end], fragment.role, offset)] if end > start else []


def wrap(
    fragments: Sequence[Fragment],
    width: int,
    first: Sequence[Fragment] = (),
    rest: Sequence[Fragment] | None = None,
    at_words: bool = True,
) -> list[Line]:
    """Wrap to `width`. The first row begins with `first`, and the others with `rest`, or with spaces as wide."""
    indent = width_of(first)
    rest = [Fragment(" " * indent)] if rest is None else rest
    starts = row_starts(joined(fragments), width - indent, at_words=at_words)
    return [Line([*(rest if index else first), *row]) for index, row in enumerate(cut(fragments, starts))]


def hanging(fragments: Sequence[Fragment], width: int) -> list[Line]:
    """Wrap a line of code so that its further rows stay to the right of its indent."""
    text = joined(fragments)
    indent = len(text) - len(text.lstrip(" "))
    if not 0 < indent < width // 2 or len(text) > _LONGEST_HANGING_LINE or cell_len(text) <= width:
        return wrap(fragments, width)
    first = row_starts(text[indent:], width - indent)[1:2]
    if not first:
        return wrap(fragments, width)
    head, tail = cut(fragments, [0, indent + first[0]])
    return [Line(head), *wrap(tail, width, [Fragment(" " * (indent + 2))])]


def with_details(
    fragments: Sequence[Fragment], details: Iterable[object], width: int, first: Sequence[Fragment] = ()
) -> list[Line]:
    """Lay out `fragments · detail · detail`, breaking between details. False details are left out."""
    lines, indent = wrap(fragments, width, first), [Fragment(" " * width_of(first))]
    for detail in filter(None, details):
        fragment = label(str(detail), "muted", 300)
        longer = [*lines[-1].fragments, Fragment(" · ", "muted"), fragment]
        if width_of(longer) <= width:
            lines[-1].fragments = longer
        else:
            lines += wrap([fragment], width, indent)
    return lines


def paragraph(text: str, width: int, role: str = "", *first: Fragment, target: int | None = None) -> list[Line]:
    """Wrap a short text of any number of lines, indented under `first`. A click on it goes to `target`."""
    indent = [Fragment(" " * width_of(first))]
    return [
        Line(line.fragments, target=target)
        for index, part in enumerate(text.split("\n"))
        for line in wrap(fragments_of(part, role), width, indent if index else first)
    ]


def first_lines(lines: list[Line], most: int) -> list[Line]:
    """Keep at most some lines. An ellipsis after the last says that there were more, so leave it a column."""
    if len(lines) <= most:
        return lines
    return [*lines[: most - 1], Line([*lines[most - 1].fragments, Fragment("…", "muted")])]


def with_role(fragments: Sequence[Fragment], start: int, end: int, role: str) -> list[Fragment]:
    """Add a role to the characters from `start` to `end` of the joined fragments."""
    parts = cut(fragments, [0, start, end])
    before, inside, after = (next(parts, []) for _ in range(3))
    return [
        *before,
        *(Fragment(fragment.text, f"{fragment.role} {role}", fragment.offset) for fragment in inside),
        *after,
    ]
