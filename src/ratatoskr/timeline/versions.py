"""Two versions of a text, lined up for a person to read. The dashboard and the exported page both draw these.

    compare("Refunds take 48 hours. ", "Refunds take 5 minutes.")
    # [Stretch("same", "Refunds take ", "Refunds take "), Stretch("changed", "48 hours", "5 minutes"),
    #  Stretch("same", ".", "."), Stretch("changed", "·", "")]

To draw them side by side, join each `before` on the left and each `after` on the right. To draw a word diff, give a
changed stretch's `before` and then its `after`. Where one side of a change is empty, mark the place with `NOTHING`.

The text is ready to show: credentials are masked, and what would be invisible is spelled out. The only control
characters that are left are newlines and tabs.
"""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from itertools import groupby, zip_longest
from typing import Literal, NamedTuple

from ratatoskr.core.credentials.detector import without_keys
from ratatoskr.core.worddiff import Segment, word_diff

NOTHING = "‸"

_SIGNS = {" ": "·", "\n": "↵\n", "\t": "→", "\r": "␍"}
_NOT_PLAIN = re.compile(r"[^!-~]")
_NOT_PLAIN_NOR_SPACING = re.compile(r"[^ -~\n\t]")
_INVISIBLE_CATEGORIES = ("Cc", "Cf", "Cs", "Co", "Zs", "Zl", "Zp")
_BLANK_LETTERS = "\u115f\u1160\u2800\u3164\uffa0"
_JOINER = re.compile("[\u200c\u200d\ufe00-\ufe0f]")  # emoji and several scripts are written with these
_AROUND = 100  # characters that are kept on each side of a difference
_SHORTEST_CUT = 200
_LONGEST_PIECE = 2000


class Stretch(NamedTuple):
    """A stretch of both versions. A `cut` one is left out of a short view, and holds the text that it hides."""

    kind: Literal["same", "changed", "cut"]
    before: str
    after: str


def compare(before: str | None, after: str | None) -> list[Stretch]:
    """Line up two whole texts. None stands for a version that is not there."""
    old, new = without_keys(before or ""), without_keys(after or "")
    segments = word_diff(old, new)
    shared = sum(len(segment.text.strip()) for segment in segments if segment.kind == "same")
    if old != new and 4 * shared < min(len(old.strip()), len(new.strip())):  # what they share is only chance
        return [_changed(old, new)]
    stretches = []
    for is_same, group in groupby(segments, lambda segment: segment.kind == "same"):
        run = list(group)
        if is_same:
            stretches.append(_same(_joined(run, "same")))
        else:
            stretches.append(_changed(_joined(run, "removed"), _joined(run, "added")))
    return stretches


def pointing_at(text: str, start: int, end: int) -> list[Stretch]:
    """Make stretches of one text, in which `text[start:end]` is the `after` of a change."""
    masked = without_keys(text)
    if masked != text:  # the place has moved, or is itself masked
        quote = text[start:end]
        start = masked.find(quote, len(without_keys(text[:start])))
        if start < 0:
            return [_same(masked)]
        end = start + len(quote)
    stretches = [_same(masked[:start]), _changed("", masked[start:end]), _same(masked[end:])]
    return [stretch for stretch in stretches if stretch.after]


def unaligned(before: str, after: str) -> list[Stretch]:
    """Pair two texts that have nothing in common, such as an error and an answer, with no signs for their spacing."""
    return [Stretch("changed", *(_same(without_keys(text)).after for text in (before, after)))]


def count_differences(stretches: Sequence[Stretch]) -> int:
    return sum(stretch.kind == "changed" for stretch in stretches)


def shortened(stretches: Sequence[Stretch]) -> list[Stretch]:
    """Cut what is far from any difference, and the middle of a long one. Joined, the result is still the whole."""
    short: list[Stretch] = []
    for index, stretch in enumerate(stretches):
        keeps_start = index > 0 or stretch.kind == "changed" or len(stretches) == 1
        keeps_end = index < len(stretches) - 1 or stretch.kind == "changed" or len(stretches) == 1
        old, new = (_in_three(text, keeps_start, keeps_end) for text in (stretch.before, stretch.after))
        start, middle, end = zip(old, new, strict=True)
        parts = Stretch(stretch.kind, *start), Stretch("cut", *middle), Stretch(stretch.kind, *end)
        short += [part for part in parts if part.before or part.after]
    return short


def describe_cut(stretch: Stretch) -> str:
    size = max(len(stretch.before), len(stretch.after))
    return f"{size:,} {'more' if stretch.before != stretch.after else 'unchanged'} characters"


def paired_lines(stretches: Sequence[Stretch]) -> Iterator[list[Stretch]]:
    """Group stretches into lines, so that both versions stay level when they are side by side.

    A line ends where both versions have a newline, and the group leaves that newline out. A cut is a group of its own.
    No group is much longer than `_LONGEST_PIECE`, so a screen can lay out only those that it shows.
    """
    line: list[Stretch] = []
    size = 0
    for stretch in stretches:
        if stretch.kind == "cut":
            if line:
                yield line
            yield [stretch]
            line, size = [], 0
            continue
        for piece, ends_a_line in _pieces(stretch):
            line.append(piece)
            size += max(len(piece.before), len(piece.after))
            if ends_a_line or size >= _LONGEST_PIECE:
                yield line
                line, size = [], 0
    if size:
        yield line


def as_word_diff(stretches: Sequence[Stretch]) -> str:
    """Return plain text in the notation of `git diff --word-diff`."""
    words = []
    for kind, before, after in stretches:
        if kind == "changed":
            words += [before and f"[-{before}-]", after and f"{{+{after}+}}"]
        else:
            words.append(after if kind == "same" else " … ")
    return "".join(words)


def _joined(segments: list[Segment], kind: str) -> str:
    return "".join(segment.text for segment in segments if segment.kind == kind)


def _same(text: str) -> Stretch:
    shown = _NOT_PLAIN_NOR_SPACING.sub(lambda match: _visible(match[0]), text)
    return Stretch("same", shown, shown)


def _changed(before: str, after: str) -> Stretch:
    """Two spellings of one letter, such as é and e with an accent after it, differ only in their code points."""
    if _as_it_looks(before) == _as_it_looks(after):
        return Stretch("changed", *(_NOT_PLAIN.sub(lambda match: _code(match[0]), text) for text in (before, after)))
    return Stretch("changed", _with_spacing_shown(before), _with_spacing_shown(after))


def _as_it_looks(text: str) -> str:
    return _JOINER.sub("", unicodedata.normalize("NFC", text))


def _with_spacing_shown(text: str) -> str:
    def shown(match: re.Match[str]) -> str:
        start, end = match.span()
        is_inside = 0 < start < len(text) - 1
        if match[0] == " " and is_inside and not (text[start - 1].isspace() or text[end].isspace()):
            return " "  # one space between two words needs no sign
        return _visible(match[0])

    return _NOT_PLAIN.sub(shown, text)


def _visible(character: str) -> str:
    is_invisible = unicodedata.category(character) in _INVISIBLE_CATEGORIES or character in _BLANK_LETTERS
    return _code(character) if is_invisible and not _JOINER.match(character) else character


def _code(character: str) -> str:
    return _SIGNS.get(character) or f"⟨U+{ord(character):04X}⟩"


def _in_three(text: str, keeps_start: bool, keeps_end: bool) -> tuple[str, str, str]:
    """Split a text into the start that is kept, the middle that is cut and the end that is kept, between words."""
    start, end = _AROUND if keeps_start else 0, len(text) - (_AROUND if keeps_end else 0)
    if end - start < _SHORTEST_CUT:
        return text, "", ""
    if keeps_start:
        start = text.rfind(" ", start // 2, start) + 1 or start
    if keeps_end:
        end = text.find(" ", end, end + _AROUND // 2) + 1 or end
    return text[:start], text[start:end], text[end:]


def _pieces(stretch: Stretch) -> Iterator[tuple[Stretch, bool]]:
    """Yield a stretch in pieces of limited size, and with each whether it ends a line in both versions."""
    if stretch.kind == "changed":
        for before, after in zip_longest(_chopped(stretch.before), _chopped(stretch.after), fillvalue=""):
            yield Stretch("changed", before, after), False
        return
    lines = stretch.after.split("\n")
    for number, line in enumerate(lines, 1):
        parts = _chopped(line)
        for index, part in enumerate(parts, 1):
            yield Stretch("same", part, part), index == len(parts) and number < len(lines)


def _chopped(text: str) -> list[str]:
    """Split a long text, after a space if there is one."""
    parts, start = [], 0
    while len(text) - start > _LONGEST_PIECE:
        end = text.rfind(" ", start + _LONGEST_PIECE // 2, start + _LONGEST_PIECE) + 1 or start + _LONGEST_PIECE
        parts.append(text[start:end])
        start = end
    return [*parts, text[start:]]
