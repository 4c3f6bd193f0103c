"""Find the lines of source files that a text was written in.

Theory of operation

A prompt is rarely in a file just as it was sent. Its literal has escapes and indentation, is joined from several
pieces, and has holes that were filled in. So we compare only words, in any language, and look for *stretches*: runs of
words that the text and a file have in common.

1. A file that shares no few words in a row with any text is passed over. That is nearly every file, and it costs
   one pass of Aho-Corasick over the file's letters.
2. In the other files, every stretch is found. A true source stops agreeing with the text only where its literal ends or
   has a hole, so a short stretch that stops in the middle of a sentence of the file is dropped as chance.
3. Stretches on nearby lines form a passage. The passage that holds the most of the text takes its words first, and the
   next takes what is left, since a prompt may be put together from several files. Where two are equally good, the
   words go to neither.
4. Labels such as "Plan:" are too short to be searched for. They are looked for only beside the stretches that won.

For example, "You help Ada. Answer in two lines.\\nPlan: None" is sent, and the file has

    7  PROMPT = (f"You help {name}. Answer in two lines.\\n"
    8            f"Plan: {plan}")

"Answer in two lines" is a stretch at line 7. Then the labels "You help" and "Plan" are found at lines 7 and 8.
"""

import re
import string
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from difflib import SequenceMatcher
from functools import cached_property
from itertools import groupby, takewhile
from typing import NamedTuple, TypeAlias

from ahocorasick_rs import BytesAhoCorasick

# These are numbers of words.
_SEED = 3  # the shortest stretch, unless the whole text is shorter
_SEED_IN_A_LONG_TEXT = 5  # which a file must share with it to be searched at all
_LONG_TEXT = 200
_BEYOND_CHANCE = 12
_LABEL_REACH = 40

_MOST_REPEATS = 8  # of a seed in one text or file; a commoner one says nothing
_PASSAGE_GAP = 5  # lines
_LEAST_LETTERS = 24  # in a passage, unless they are a tenth of the text

_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"  # Thai, Japanese and Chinese: each character counts as a word
_WORD = re.compile(rf"[{_UNSPACED}]|(?<![%$])(?<![^\W{_UNSPACED}])[^\W{_UNSPACED}]+")  # %s and $name are holes
_ESCAPE = re.compile(r"\\(?:u([0-9a-fA-F]{4})|x([0-9a-fA-F]{2})|[nrt\\])")
_ESCAPED_BREAK = "\v"  # stands for \n in a literal, where a real line break would move the lines
_EDGE = re.compile(r"""["'`{}$%<>\[\]()=:#|\\\n\v]""")
_HOLE = re.compile(r"""[{$%<]|["'`]\s*\+""")
_COMMENT = re.compile(r"\s*(#|//)")
_PUNCTUATION = (string.punctuation + string.whitespace).encode()


class Words:
    def __init__(self, text: str) -> None:
        self.text = text
        self.spans = [match.span() for match in _WORD.finditer(text)]
        self.words = [text[start:end] for start, end in self.spans]

    def seeds(self, size: int) -> Iterator[tuple[str, ...]]:
        return zip(*(self.words[start:] for start in range(size)), strict=False)

    def gap_before(self, index: int) -> str:
        """What lies between a word and the one before it, or else the start or the end of the text."""
        start = self.spans[index - 1][1] if index else 0
        return self.text[start : self.spans[index][0]] if index < len(self.spans) else self.text[start:]


class SourceFile:
    """`weight` says how likely the program is to take text from this file, where 1 is usual."""

    def __init__(self, name: str, text: str, weight: float) -> None:
        self.name, self.text, self.weight = name, text, weight
        self.unescaped = _ESCAPE.sub(_unescape, text)
        self._seeds: dict[int, dict[tuple[str, ...], list[int]]] = {}

    @cached_property
    def lines(self) -> list[str]:
        return self.text.split("\n")

    @cached_property
    def words(self) -> Words:
        return Words(self.unescaped)

    @cached_property
    def _line_ends(self) -> list[int]:
        return [match.start() for match in re.finditer("\n", self.unescaped)]

    def line_of(self, word: int) -> "Line":
        return Line(self, bisect_right(self._line_ends, self.words.spans[word][0]) + 1)

    def places_of(self, seed: tuple[str, ...]) -> list[int]:
        if len(seed) not in self._seeds:
            places = self._seeds[len(seed)] = defaultdict(list)
            for index, words in enumerate(self.words.seeds(len(seed))):
                places[words].append(index)
        return self._seeds[len(seed)].get(seed, [])

    def has_edge_before(self, word: int) -> bool:
        """Whether a literal, a hole or a line may start or end here. An apostrophe inside a word is no quote."""
        gap = self.words.gap_before(word)
        return word in (0, len(self.words.words)) or (gap != "'" and bool(_EDGE.search(gap)))


class Line(NamedTuple):
    file: SourceFile
    number: int  # from 1

    @property
    def text(self) -> str:
        return self.file.lines[self.number - 1]


class Quote(NamedTuple):
    """A part of a text, and the line that it was written in."""

    text: str
    line: Line


class _Stretch(NamedTuple):
    """Words that a text and a file have in common. `start` counts the text's words, and `at` the file's."""

    start: int
    size: int
    file: SourceFile
    at: int

    @property
    def indexes(self) -> range:
        return range(self.start, self.start + self.size)

    def line_of(self, index: int) -> Line:
        return self.file.line_of(self.at + index - self.start)


_Owners: TypeAlias = dict[int, Line | None]  # the line of each word of a text, or None where that is ambiguous


class TextSearch:
    """Looks for many texts at once. `compare` each file with the `texts_in` it, and then ask for `quotes`."""

    def __init__(self, texts: Sequence[str]) -> None:
        self._texts = {text: Words(text) for text in texts}
        self._stretches: defaultdict[str, list[_Stretch]] = defaultdict(list)
        holders: defaultdict[bytes, set[str]] = defaultdict(set)
        for text, words in self._texts.items():
            for pattern in _patterns_of(words):
                holders[pattern].add(text)
        self._holders = list(holders.values())
        self._patterns = BytesAhoCorasick(holders)

    def texts_in(self, file: SourceFile) -> set[str]:
        """Return the texts that are worth comparing with a file."""
        hits = self._patterns.find_matches_as_indexes(_letters_of(file.unescaped), overlapping=True)
        return {text for pattern in {hit[0] for hit in hits} for text in self._holders[pattern]}

    def compare(self, text: str, file: SourceFile) -> None:
        self._stretches[text] += filter(_is_more_than_chance, _stretches_of(self._texts[text], file))

    def quotes(self, text: str) -> list[Quote]:
        """Return the parts of a text whose lines are known, in order."""
        if not self._stretches[text]:
            return []
        words = self._texts[text]
        owners, winners = _share_out(_ranks(words, self._stretches[text]))
        for winner in winners:
            for label in list(_labels_beside(winner, words, owners)):
                owners.update({index: label.line_of(index) for index in label.indexes})
        quotes = []
        for line, run in groupby(range(len(words.words)), owners.get):
            if line:
                indexes = list(run)
                quotes.append(Quote(text[words.spans[indexes[0]][0] : words.spans[indexes[-1]][1]], line))
        return quotes


def _unescape(escape: re.Match[str]) -> str:
    code = escape[1] or escape[2]
    character = chr(int(code, 16)) if code else _ESCAPED_BREAK
    return _ESCAPED_BREAK if character == "\n" else character


def _letters_of(text: str) -> bytes:
    return text.encode("utf-8", "ignore").translate(None, _PUNCTUATION)


def _patterns_of(text: Words) -> Iterator[bytes]:
    """One word is too little to search for."""
    count = len(text.words)
    size = _SEED_IN_A_LONG_TEXT if count > _LONG_TEXT else min(count, _SEED)
    if size > 1:
        for first, last in zip(text.spans, text.spans[size - 1 :], strict=False):
            if letters := _letters_of(text.text[first[0] : last[1]]):
                yield letters


def _stretches_of(text: Words, file: SourceFile) -> Iterator[_Stretch]:
    ours, theirs = text.words, file.words.words
    seeds = list(text.seeds(min(len(ours), _SEED)))
    repeats = Counter(seeds)
    reached: dict[int, int] = {}  # by the shift from the text to the file, where the last stretch ended
    for index, seed in enumerate(seeds):
        places = file.places_of(seed)
        if max(len(places), repeats[seed]) > _MOST_REPEATS:
            continue
        for shift in (at - index for at in places):
            if index < reached.get(shift, 0):
                continue
            start = end = index
            while min(start, start + shift) > 0 and ours[start - 1] == theirs[start + shift - 1]:
                start -= 1
            while end < min(len(ours), len(theirs) - shift) and ours[end] == theirs[end + shift]:
                end += 1
            reached[shift] = end
            yield _Stretch(start, end - start, file, start + shift)


def _is_more_than_chance(stretch: _Stretch) -> bool:
    _, size, file, at = stretch
    return size >= _BEYOND_CHANCE or (file.has_edge_before(at) and file.has_edge_before(at + size))


class _Rank(NamedTuple):
    """How good a source a stretch is. The first field that differs decides."""

    passage: float  # how many letters of the text its passage holds, times the file's weight
    size: int
    is_live: bool  # it is not in a comment, where people keep old versions


def _ranks(text: Words, stretches: list[_Stretch]) -> dict[_Stretch, _Rank]:
    least = min(_LEAST_LETTERS, len(text.text) // 10)
    ranks = {}
    for passage in _passages(stretches):
        held = {index for stretch in passage for index in stretch.indexes}
        letters = sum(len(text.words[index]) for index in held)
        if letters < least:
            continue
        for stretch in passage:
            is_live = not _COMMENT.match(stretch.line_of(stretch.start).text)
            ranks[stretch] = _Rank(letters * stretch.file.weight, stretch.size, is_live)
    return ranks


def _passages(stretches: list[_Stretch]) -> list[list[_Stretch]]:
    passages: list[list[_Stretch]] = []
    last: Line | None = None
    for stretch in sorted(stretches, key=lambda stretch: (stretch.file.name, stretch.at)):
        first = stretch.line_of(stretch.start)
        if last is None or last.file is not first.file or first.number > last.number + _PASSAGE_GAP:
            passages.append([])
        passages[-1].append(stretch)
        last = stretch.line_of(stretch.indexes[-1])
    return passages


def _share_out(ranks: dict[_Stretch, _Rank]) -> tuple[_Owners, list[_Stretch]]:
    """Give each word to the best stretch that holds it. Also return the stretches that won without a rival."""
    owners: _Owners = {}
    winners = []
    for _, equals in groupby(sorted(ranks, key=ranks.__getitem__, reverse=True), ranks.__getitem__):
        claims: _Owners = {}
        claimants = []
        for stretch in equals:
            free = [index for index in stretch.indexes if index not in owners]
            if 2 * len(free) <= stretch.size:
                continue  # it is a worse copy, such as a test's, and what is left of it was filled in
            claimants.append(stretch)
            for index in free:
                line = stretch.line_of(index)
                claims[index] = line if claims.get(index, line) == line else None
        owners |= claims
        winners += [stretch for stretch in claimants if all(map(owners.get, stretch.indexes))]
    return owners, winners


def _labels_beside(stretch: _Stretch, text: Words, owners: _Owners) -> Iterator[_Stretch]:
    """Yield the short pieces of the same template that stand before a hole, on either side of a stretch."""

    def unowned(indexes: range) -> list[int]:
        return sorted(takewhile(lambda index: index not in owners, indexes[:_LABEL_REACH]))

    start, size, file, at = stretch
    before = unowned(range(start - 1, -1, -1)), range(max(at - _LABEL_REACH, 0), at)
    after = unowned(range(start + size, len(text.words))), range(at + size, at + size + _LABEL_REACH)
    for ours, theirs in (before, after):
        if not ours:
            continue
        matcher = SequenceMatcher(
            None, text.words[ours[0] : ours[-1] + 1], file.words.words[theirs.start : theirs.stop]
        )
        for block in matcher.get_matching_blocks()[:-1]:
            label = _Stretch(ours[block.a], block.size, file, theirs[block.b])
            if file.has_edge_before(label.at) and _HOLE.search(file.words.gap_before(label.at + label.size)):
                yield label
