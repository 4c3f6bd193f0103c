"""Find secret values that were seen before, wherever they turn up again. A search is one pass, however many they are.

`KnownValues.find` finds whole values in bytes, and goes by their ends because the keys of one vendor all begin alike.
`KnownStarts` finds values in text that may have cut them short, so it has to go by their starts.
"""

import base64
import json
import re
from collections.abc import Iterator, Mapping
from urllib.parse import quote, quote_plus

from ahocorasick_rs import BytesAhoCorasick, Implementation

from ratatoskr.core.jsondiff import common_prefix_length

LONGEST_SPELLING = 16 * 1024
SHORTEST_KEY = 8  # a shorter value turns up by chance, even in an error or a log
_START = 8  # so much of a value must be there for it to have begun, unless the text ends there
_SHORT_ENDS = [slice(-size, None) for size in range(2, _START)]
_PLAIN = re.compile(r"[\w.@-]*", re.ASCII)
_SHORTEST_ENCODED = 12
_ENDING = 16  # only so much of each value goes in the automaton, which is built anew for each new value


def spellings(value: str) -> set[str]:
    """`value` as it may be written in text, in a URL, in JSON, and in JSON within JSON."""
    if _PLAIN.fullmatch(value):
        return {value, value.replace("@", "%40")}
    encoded = value.encode("utf-8", "replace")
    once = {json.dumps(value, ensure_ascii=ascii_only)[1:-1] for ascii_only in (True, False)}
    once |= {escaped.replace("/", "\\/") for escaped in once}
    twice = {json.dumps(escaped, ensure_ascii=False)[1:-1] for escaped in once}
    return {value, quote(encoded, safe=""), quote(encoded), quote_plus(encoded), *once, *twice}


def _encodings(value: str) -> set[str]:
    """What `value` becomes in hex and inside base64. Base64 has three ways, by how many bytes come before it."""
    if len(value) < _SHORTEST_ENCODED:
        return set()
    data = value.encode("utf-8", "replace")
    found = {data.hex(), data.hex().upper()}
    for before in range(3):
        # A character stands for six bits. One at either end that shares its bits with a neighbour is left out.
        own = base64.b64encode(bytes(before) + data).decode()[(before * 8 + 5) // 6 : (before + len(data)) * 8 // 6]
        found |= {own, own.replace("/", "\\/"), own.replace("/", "_").replace("+", "-")}
    return found


class KnownValues:
    """Finds whole values in any spelling. It remembers only the `most` values that were added last."""

    def __init__(self, most: int) -> None:
        self.longest = 0  # of any spelling so far, in bytes
        self.version = 0  # it changes whenever a value is added or forgotten
        self._most = most
        self._spellings: dict[str, list[bytes]] = {}
        self._search: BytesAhoCorasick | None = None
        self._by_ending: list[list[tuple[bytes, str]]] = []
        self._starts: KnownStarts | None = None
        self._value_of: dict[str, str] = {}  # by spelling
        self._short_starts: set[str] = set()

    def __contains__(self, value: str) -> bool:
        return value in self._spellings

    def add(self, value: str) -> None:
        spelled = self._spellings.pop(value, None)
        if spelled is None and len(value) <= LONGEST_SPELLING:
            spelled = [text.encode("utf-8", "replace") for text in spellings(value) | _encodings(value)]
            self._search = None
            self.longest, self._starts = max(self.longest, *map(len, spelled)), None
            self.version += 1
        if spelled:
            self._spellings[value] = spelled
        if len(self._spellings) > self._most:
            del self._spellings[next(iter(self._spellings))]

    def find(self, data: bytes) -> Iterator[tuple[int, int, str]]:
        """The span and value of each one in `data`."""
        if self._spellings:
            for number, _, end in (self._search or self._build()).find_matches_as_indexes(data, overlapping=True):
                for spelling, value in self._by_ending[number]:
                    if data.endswith(spelling, 0, end):
                        yield end - len(spelling), end, value

    def beginnings(self, text: str) -> Iterator[tuple[int, int, str, bool]]:
        """Each place where a value begins: the span of what is there, the value, and whether that is all of it."""
        if self._spellings:
            for start, least, candidates in (self._starts or self._build_starts()).find(text):
                for spelling in candidates:
                    shared = common_prefix_length(spelling, text[start : start + len(spelling)])
                    if shared >= least:
                        yield start, start + shared, self._value_of[spelling], shared == len(spelling)

    def may_begin_in(self, text: str, *, or_at_its_end: bool = False) -> bool:
        """A quick test of whether `beginnings` can find anything. `or_at_its_end` asks it of `begun_length` too."""
        if not self._spellings:
            return False
        if any((self._starts or self._build_starts()).find(text)):
            return True
        return or_at_its_end and not self._short_starts.isdisjoint(map(text.__getitem__, _SHORT_ENDS))

    def begun_length(self, text: str) -> int:
        """How many characters at the end of `text` are the start of a value, but not all of it."""
        if not self._spellings:
            return 0
        begun = [end - start for start, end, _, is_all in self.beginnings(text) if end == len(text) and not is_all]
        short = [size for size in range(1, _START) if text[-size:] in self._short_starts]
        return max(begun + [size for size in short if not text[-size - 1 : -size].isalnum()], default=0)

    def _build_starts(self) -> "KnownStarts":
        self._value_of = {text.decode(): value for value, spelled in self._spellings.items() for text in spelled}
        self._short_starts = {spelling[:size] for spelling in self._value_of for size in range(2, _START)}
        self._starts = KnownStarts(dict.fromkeys(self._value_of, _START))
        return self._starts

    def _build(self) -> BytesAhoCorasick:
        by_ending: dict[bytes, list[tuple[bytes, str]]] = {}
        for value, spelled in self._spellings.items():
            for spelling in spelled:
                by_ending.setdefault(spelling[-_ENDING:], []).append((spelling, value))
        self._by_ending = list(by_ending.values())
        self._search = BytesAhoCorasick(by_ending, implementation=Implementation.ContiguousNFA)
        return self._search


class KnownStarts:
    """Finds where a value may begin. `lengths` says, for each value, how much of its start must be there."""

    def __init__(self, lengths: Mapping[str, int]) -> None:
        by_start: dict[str, list[str]] = {}
        for value, length in lengths.items():
            by_start.setdefault(value[:length], []).append(value)
        self._groups = [(len(start), values) for start, values in by_start.items()]
        self._search = BytesAhoCorasick([start.encode("ascii", "replace") for start in by_start])

    def find(self, text: str) -> Iterator[tuple[int, int, list[str]]]:
        """Each place where a start seems to be, with its length and the values that begin with it.

        All characters outside ASCII look alike here, so the caller must compare the values with the text.
        """
        data = text.encode("ascii", "replace")  # a byte for each character
        for number, start, _ in self._search.find_matches_as_indexes(data, overlapping=True):
            yield start, *self._groups[number]
