"""Name a word that was seen to vary, in a line that a test file can hold and a person can read.

    /input/*/output: Wall time: {number} seconds

A line says where the word is, and quotes the recorded text around it. In that text, `*` stands for a neighbour that
has a digit, and `…` shows that the line goes on. Only the word in braces may differ: `{number}` may be any number,
`{id}` any new id of the same length, and `{word}` any one word.

These lines are not parsed. The line for a place is worked out in the same way when noise is learnt and when it is used.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ratatoskr.core.worddiff import WORD, Edit
from ratatoskr.timeline.comparison.mismatch import Mismatch, edit_of

_NUMBER_AND_UNIT = re.compile(r"(-?\d+(?:\.\d+)?(?:e-\d+)?)([A-Za-zµ]{0,7})")
_INDEX = re.compile(r"(?<=/)\d+(?=/|$)")
_WORDS_BEFORE, _WORDS_AFTER = 3, 2
_FARTHEST = 60  # characters


class Allowed(NamedTuple):
    """A value that differed for a reason. If it was taken for noise, `noise` is the line that names it."""

    where: str
    before: str
    after: str
    reason: str
    noise: str = ""


def noise_between(reruns: Sequence[Iterable[Allowed]]) -> list[str]:
    """The noise of some reruns that were learning. A word that was the same in them all is a change, not noise."""
    values: dict[tuple[str, str], list[set[str]]] = defaultdict(lambda: [set() for _ in reruns])
    for number, rerun in enumerate(reruns):
        for allowed in rerun:
            if allowed.noise:
                values[allowed.noise, allowed.before][number].add(allowed.after)
    return sorted({line for (line, _), seen in values.items() if any(one != seen[0] for one in seen)})


def number_at(mismatch: Mismatch) -> Edit | None:
    words = mismatch.matches(WORD)
    if words is None:
        return None
    old, new = (_NUMBER_AND_UNIT.fullmatch(word.string, *word.span()) for word in words)
    return Edit(*old.span(1), *new.span(1)) if old and new and old[2] == new[2] and old[1] != new[1] else None


def word_at(mismatch: Mismatch) -> Edit | None:
    words = mismatch.matches(WORD)
    return edit_of(*words) if words and words[0][0] != words[1][0] else None


def noise_line(mismatch: Mismatch, edit: Edit, kind: str) -> str:
    """`kind` is `number`, `id` or `word`."""
    text = mismatch.before
    left = _quoted(text[max(edit.start - _FARTHEST - 1, 0) : edit.start][::-1], _WORDS_BEFORE)[::-1]
    right = _quoted(text[edit.end : edit.end + _FARTHEST + 1], _WORDS_AFTER)
    # A word with no neighbours is known only by its place, so that must be exact.
    is_told_by_its_text = kind == "id" or any(map(str.isalpha, left + right))
    where = _INDEX.sub("*", mismatch.where) if is_told_by_its_text else mismatch.where
    return f"{where}: {left}{{{kind}}}{right}"


def _quoted(text: str, most_words: int) -> str:
    """The first words of the first line of a text."""
    line = re.split(r"[\r\n]", text, maxsplit=1)[0]
    words = list(WORD.finditer(line))
    end = words[most_words - 1].end() if len(words) > most_words else _FARTHEST
    kept = WORD.sub(lambda word: "*" if any(map(str.isdigit, word[0])) else word[0], line[:end])
    return f"{kept}…" if len(line) > end else kept
