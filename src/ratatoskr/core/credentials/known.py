"""Find secret values that were seen before, wherever they turn up again. A search is one pass, however many they are.

`KnownValues` finds whole values in bytes, and goes by their ends because the keys of one vendor all begin alike.
`KnownStarts` finds values in text that may have cut them short, so it has to go by their starts.
"""

import json
import re
from collections.abc import Iterator, Mapping
from urllib.parse import quote, quote_plus

from ahocorasick_rs import BytesAhoCorasick, Implementation

LONGEST_SPELLING = 16 * 1024
_PLAIN = re.compile(r"[\w.@-]*", re.ASCII)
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


class KnownValues:
    """Finds whole values in any spelling. It remembers only the `most` values that were added last."""

    def __init__(self, most: int) -> None:
        self.longest = 0  # of any spelling so far, in bytes
        self._most = most
        self._spellings: dict[str, list[bytes]] = {}
        self._search: BytesAhoCorasick | None = None
        self._by_ending: list[list[tuple[bytes, str]]] = []

    def add(self, value: str) -> None:
        spelled = self._spellings.pop(value, None)
        if spelled is None and len(value) <= LONGEST_SPELLING:
            spelled, self._search = [spelling.encode("utf-8", "replace") for spelling in spellings(value)], None
            self.longest = max(self.longest, *map(len, spelled))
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
