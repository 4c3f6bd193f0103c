"""Where two texts differ, word by word.

The result is a list of segments, which a terminal, the dashboard or a page can each draw in its own way:

    marked(word_diff("Refunds take 48 hours.", "Refunds take 5 minutes."))
    # "Refunds take [-48 hours-]{+5 minutes+}."
"""

import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from difflib import SequenceMatcher
from itertools import accumulate, compress, count
from operator import ne
from typing import Literal, NamedTuple

from ratatoskr.core.jsondiff import common_prefix_length

# A script that is written without spaces is left out, so that each of its characters stands alone.
WORD_CHARACTER = r"[0-9A-Za-z_\-\u00c0-\u1fff]"
# These are each one word: 0.25, 09:30, report.txt and get-weather.
WORD = re.compile(rf"{WORD_CHARACTER}+(?:(?:\.|(?<=\d):(?=\d)){WORD_CHARACTER}+)*")

_TOKEN = re.compile(rf"{WORD.pattern}|[ \t]+|.", re.DOTALL)
_MOST_ALIGNED = 3000  # items, since lining them up takes quadratic time at worst
_MOST_ALIGNED_CAREFULLY = 400
_MOST_ANCHORED = 400_000
_ANCHOR = 8  # items in a row
_LONGEST_CHANGE_SHOWN = 240


class Segment(NamedTuple):
    """A stretch of text. `offset` is where it starts in the new text, or where it would have been if it is removed."""

    kind: Literal["same", "removed", "added"]
    text: str
    offset: int


class Edit(NamedTuple):
    """`before[start:end]` became `after[new_start:new_end]`."""

    start: int
    end: int
    new_start: int
    new_end: int


def word_diff(before: str, after: str) -> list[Segment]:
    return segments_of(before, after, word_edits(before, after))


def word_edits(before: str, after: str) -> Iterator[Edit]:
    """Find the lines that differ, and then the words within those."""
    for lines in _edits_of_pieces(before.splitlines(keepends=True), after.splitlines(keepends=True), 0, 0):
        old, new = before[lines.start : lines.end], after[lines.new_start : lines.new_end]
        head, tail = _shared_ends(old, new)
        old_words, new_words = (_TOKEN.findall(text, head, len(text) - tail) for text in (old, new))
        yield from _edits_of_pieces(old_words, new_words, lines.start + head, lines.new_start + head)


def _shared_ends(old: str, new: str) -> tuple[int, int]:
    """Measure the whole words that both texts start with and end with. A long line is slow to split into words."""
    head = common_prefix_length(old, new)
    tail = common_prefix_length(old[head:][::-1], new[head:][::-1])
    start, end = old[:head].rpartition(" ")[0], old[len(old) - tail :].partition(" ")[2]
    return len(start.rstrip(" \t")), len(end.lstrip(" \t"))


def _edits_of_pieces(old: list[str], new: list[str], start: int, new_start: int) -> Iterator[Edit]:
    offsets = list(accumulate(map(len, old), initial=start))
    new_offsets = list(accumulate(map(len, new), initial=new_start))
    for edit in item_edits(old, new):
        yield Edit(offsets[edit.start], offsets[edit.end], new_offsets[edit.new_start], new_offsets[edit.new_end])


def item_edits(old: Sequence[Hashable], new: Sequence[Hashable]) -> list[Edit]:
    """The stretches of items that differ. A long sequence that only repeats itself gives a coarser answer."""
    head = _count_equal(old, new)
    tail = _count_equal(old[head:][::-1], new[head:][::-1])
    old, new = old[head : len(old) - tail], new[head : len(new) - tail]
    size = max(len(old), len(new))
    if size <= _MOST_ALIGNED:
        steps = SequenceMatcher(None, old, new, autojunk=size > _MOST_ALIGNED_CAREFULLY).get_opcodes()
        return [Edit(*(head + index for index in step[1:])) for step in steps if step[0] != "equal"]
    if size <= _MOST_ANCHORED and (anchors := _anchors(old, new)):
        return [Edit(*(head + index for index in edit)) for edit in _edits_between(anchors, old, new)]
    if len(old) == len(new):
        return [Edit(index, index + 1, index, index + 1) for index in compress(count(head), map(ne, old, new))]
    return [Edit(head, head + len(old), head, head + len(new))]


def _anchors(old: Sequence[Hashable], new: Sequence[Hashable]) -> list[tuple[int, int]]:
    """Find runs of items that each sequence holds just once, as patience diff does, and return where they start."""
    runs = list(zip(*(new[at:] for at in range(_ANCHOR)), strict=False))
    in_new, counts = {run: at for at, run in enumerate(runs)}, Counter(runs)
    in_old = {tuple(old[at : at + _ANCHOR]): at for at in range(0, len(old), _ANCHOR)}
    counts.update(zip(*(old[at:] for at in range(_ANCHOR)), strict=False))
    return _longest_rising(
        sorted((at, in_new[run]) for run, at in in_old.items() if run in in_new and counts[run] == 2)
    )


def _longest_rising(pairs: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """Keep as many pairs as can be kept with their second numbers in rising order."""
    ends: list[int] = []  # the lowest second number that ends a chain of each length
    lengths = []
    for _, second in pairs:
        lengths.append(length := bisect_left(ends, second))
        ends[length : length + 1] = [second]
    chain: list[tuple[int, int]] = []
    for pair, length in zip(reversed(pairs), reversed(lengths), strict=True):
        if length == len(ends) - 1 - len(chain):
            chain.append(pair)
    return chain[::-1]


def _edits_between(anchors: list[tuple[int, int]], old: Sequence[Hashable], new: Sequence[Hashable]) -> Iterator[Edit]:
    """The first item of each anchor is equal on both sides, so what lies between two of them is lined up alone."""
    start = new_start = 0
    for end, new_end in [*anchors, (len(old), len(new))]:
        if old[start:end] != new[new_start:new_end]:
            for edit in item_edits(old[start:end], new[new_start:new_end]):
                yield Edit(start + edit.start, start + edit.end, new_start + edit.new_start, new_start + edit.new_end)
        start, new_start = end + 1, new_end + 1


def _count_equal(old: Sequence[Hashable], new: Sequence[Hashable]) -> int:
    return next(compress(count(), map(ne, old, new)), min(len(old), len(new)))


def segments_of(before: str, after: str, edits: Iterable[Edit]) -> list[Segment]:
    """Cut the texts at these edits. What lies between them is taken from `before`."""
    segments, done, new_done = [], 0, 0
    for edit in _joined(before, edits):
        segments += [
            Segment("same", before[done : edit.start], new_done),
            Segment("removed", before[edit.start : edit.end], edit.new_start),
            Segment("added", after[edit.new_start : edit.new_end], edit.new_start),
        ]
        done, new_done = edit.end, edit.new_end
    segments.append(Segment("same", before[done:], new_done))
    return [segment for segment in segments if segment.text]


def _joined(before: str, edits: Iterable[Edit]) -> list[Edit]:
    """Neighbouring words that have all changed are easier to read as one phrase."""
    joined: list[Edit] = []
    for edit in edits:
        if joined and before[joined[-1].end : edit.start] in ("", " "):
            joined[-1] = joined[-1]._replace(end=edit.end, new_end=edit.new_end)
        else:
            joined.append(edit)
    return joined


def excerpts(segments: Sequence[Segment], around: int = 40) -> list[list[Segment]]:
    """Each change with some characters on both sides of it. Changes that lie close together share an excerpt."""
    found: list[list[Segment]] = [[]]
    for number, segment in enumerate(segments):
        text, is_first, is_last = segment.text, number == 0, number == len(segments) - 1
        room = around if is_first or is_last else 2 * around
        if segment.kind != "same":
            found[-1].append(segment._replace(text=_without_middle(text)))
        elif len(text) <= room:
            found[-1].append(segment)
        else:
            if not is_first:
                found[-1].append(segment._replace(text=f"{text[:around]}…"))
            if not is_last:
                found.append([Segment("same", f"…{text[-around:]}", segment.offset + len(text) - around)])
    return [excerpt for excerpt in found if any(segment.kind != "same" for segment in excerpt)]


def _without_middle(text: str) -> str:
    half = _LONGEST_CHANGE_SHOWN // 2
    return text if len(text) <= _LONGEST_CHANGE_SHOWN else f"{text[:half]} … {text[-half:]}"


def marked(segments: Iterable[Segment]) -> str:
    """Plain text in the notation of `git diff --word-diff`. It is not yet safe for a terminal."""
    forms = {"same": "{}", "removed": "[-{}-]", "added": "{{+{}+}}"}
    return "".join(forms[segment.kind].format(segment.text) for segment in segments)
