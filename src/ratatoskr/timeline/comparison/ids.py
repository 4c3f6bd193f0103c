"""Two ids may differ if each run made its own at random, and the one takes the other's place throughout the run.

The best evidence is that the probe saw the id being generated. Without a probe, the id must be long and look random,
and the program must not have had it from somewhere: a reply, a tool's result, its arguments or its environment.
"""

import re
from collections.abc import Iterator, Mapping
from itertools import islice
from operator import ne

from ratatoskr.core.records import Chunk
from ratatoskr.core.worddiff import Edit
from ratatoskr.probe.ids import DIGESTED, digest
from ratatoskr.recording.covers import Patches
from ratatoskr.recording.exchanges import Exchange
from ratatoskr.timeline.comparison.mismatch import Mismatch, edit_of
from ratatoskr.timeline.comparison.runs import LONGEST_REPLY_READ, Run, joined_deltas

_UUID = re.compile(r"[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}")
_SHAPES = (_UUID, re.compile(r"[0-9A-Za-z]+"), re.compile(r"[0-9A-Za-z_-]+"))
_LONG_HEX = re.compile(r"(?=.*[a-f])[0-9a-f]{16,}", re.IGNORECASE)  # by chance it may have long runs of digits
_SYLLABLE = re.compile(r"[A-Z]?[a-z]+|[A-Z]+|\d+")
_LONGEST_RANDOM_SYLLABLE = 3.4  # on average. Random text has about 2, and a name such as getUserAccount has 4 or more
_SHORTEST_UNSEEN, _LONGEST = 12, 128
_LEAST_CHANGED = 0.25  # of its characters. The rest may be a prefix, or the time in a UUID of version 7
_MOST_REPLACED = 256  # of the latest ids, in one reply


class IdPairs:
    """Which id of the new run stands for which of the recorded run."""

    def __init__(self) -> None:
        self.new_by_old: dict[str, str] = {}
        self._new: set[str] = set()

    def add(self, pairs: Mapping[str, str]) -> None:
        self.new_by_old |= pairs
        self._new.update(pairs.values())

    def has(self, old: str, new: str, pending: Mapping[str, str]) -> bool:
        """`pending` holds the pairs of the request that is being compared."""
        return new in (self.new_by_old.get(old), pending.get(old))

    def are_free(self, old: str, new: str, pending: Mapping[str, str]) -> bool:
        is_taken = new in self._new or new in pending.values()
        return not is_taken and old not in self.new_by_old and old not in pending

    def replaced_in(self, message: bytes) -> bytes:
        for old, new in self.latest():
            message = message.replace(old, new)
        return message

    def latest(self) -> list[tuple[bytes, bytes]]:
        return [(old.encode(), new.encode()) for old, new in islice(reversed(self.new_by_old.items()), _MOST_REPLACED)]


def possible_ids(mismatch: Mismatch) -> Iterator[Edit]:
    """The stretches here that have an id's shape and the same length in both texts, the narrowest first."""
    for shape in _SHAPES:
        if matches := mismatch.matches(shape):
            old, new = matches[0][0], matches[1][0]
            if old != new and len(old) == len(new) and DIGESTED <= len(old) <= _LONGEST:
                yield edit_of(*matches)


def are_fresh(old: str, new: str, recorded: Run, new_run: Run) -> bool:
    seen, new_seen = _was_generated(old, new, recorded), _was_generated(new, old, new_run)
    if False in (seen, new_seen):
        return False
    if not (seen or new_seen or (len(old) >= _SHORTEST_UNSEEN and look_random(old, new))):
        return False
    if not new_seen and (_was_given(new, new_run) or is_recorded(new, recorded)):
        return False
    return bool(seen) or not _was_given(old, recorded)


def look_random(old: str, new: str) -> bool:
    """Two random ids differ nearly everywhere. A counter, a number or a name does not."""
    if sum(map(ne, old, new)) < _LEAST_CHANGED * len(old):
        return False
    if any(shape.fullmatch(old) and shape.fullmatch(new) for shape in (_UUID, _LONG_HEX)):
        return True
    syllables = _SYLLABLE.findall(f"{old} {new}")
    has_letters = any(syllable.isalpha() for syllable in syllables)
    return has_letters and sum(map(len, syllables)) < _LONGEST_RANDOM_SYLLABLE * len(syllables)


def is_recorded(word: str, recorded: Run) -> bool:
    """An id that the recording holds somewhere else is not a new one."""
    return recorded.traffic is not None and recorded.traffic.holds(word)


def _was_generated(word: str, other: str, run: Run) -> bool | None:
    """It is None if no probe was watching. The id may start anywhere in the prefix that the two words share."""
    if (digests := run.generated_ids()) is None:
        return None
    shared = list(map(ne, word, other)).index(True)
    return any(digest(word[start:]) in digests for start in range(min(shared, len(word) - DIGESTED) + 1))


def _was_given(word: str, run: Run) -> bool:
    return word in run.given or (run.traffic is not None and run.traffic.handed_over(word))


def with_new_ids(exchange: Exchange, pairs: IdPairs) -> Iterator[Chunk]:
    """The chunks of a reply that quotes the recorded run's ids, with the new run's instead. No byte moves."""
    is_under_a_checksum = "amazon.eventstream" in exchange.content_type
    if not pairs.new_by_old or is_under_a_checksum or exchange.size > LONGEST_REPLY_READ:
        return exchange.chunks()
    body, patches = exchange.body(), Patches()
    texts = joined_deltas(exchange, body)
    for old, new in pairs.latest():
        patches.add((start, new) for start in _offsets_of(old, body))
        for text in texts:
            for start in _offsets_of(old, text.data):
                rest = new
                for offset, size in text.spans(start, start + len(old)):
                    patches.add([(offset, rest[:size])])
                    rest = rest[size:]
    return map(patches.over, exchange.chunks())


def _offsets_of(word: bytes, data: bytes | bytearray) -> Iterator[int]:
    at = data.find(word)
    while at >= 0:
        yield at
        at = data.find(word, at + len(word))
