"""Find the recorded requests that are most like a new one, without comparing it with them all.

Most requests come in the recorded order, and never get here. For the rest, each recorded request is reduced to *clues*:
the words at both ends of its texts, and of the first and last items of its lists. A clue that few requests have says
more than one that many have. The clues only decide which requests are compared first; the comparison decides the match.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from functools import cached_property

from ratatoskr.core.jsontext import Json
from ratatoskr.core.resent import ResentJson
from ratatoskr.server.stub.replies import WaitingReply
from ratatoskr.timeline.comparison.comparer import Asked

_WORD = re.compile(r"\w+")
_CHARACTERS_AT_AN_END, _ITEMS_AT_AN_END = 200, 2
_MOST_VOTES = 2000  # that are counted for one request


class Shortlist:
    """`entries` are replies whose requests are recorded. They are read when the first request is looked up."""

    def __init__(self, entries: Sequence[WaitingReply]) -> None:
        self._entries = entries
        self._json = ResentJson()

    def likeliest(self, request: Asked, *, used: bool) -> Iterator[WaitingReply]:
        """All the used replies, or all the unused ones. Those with the same clues stay in their recorded order."""
        if not any(entry.used == used for entry in self._entries):
            return
        entries, votes, counted = self._entries, Counter[int](), 0
        found = (self._holders[clue] for clue in self._clues(request) if clue in self._holders)
        for holders in sorted(found, key=len):
            if counted > _MOST_VOTES or len(holders) == len(entries):
                break
            counted += len(holders)
            votes.update(dict.fromkeys(holders, len(entries) // len(holders)))
        yield from (entries[at] for at in sorted(votes, key=lambda at: (-votes[at], at)) if entries[at].used == used)
        yield from (entry for at, entry in enumerate(entries) if entry.used == used and at not in votes)

    @cached_property
    def _holders(self) -> dict[Hashable, list[int]]:
        holders: dict[Hashable, list[int]] = defaultdict(list)
        for at, entry in enumerate(self._entries):
            for clue in self._clues(entry.recorded_request()):
                holders[clue].append(at)
        return holders

    def _clues(self, request: Asked) -> set[Hashable]:
        try:
            body = self._json.loads(request.body)
        except ValueError:
            body = request.body.decode("latin-1")
        clues: set[Hashable] = {hash(request.body)}
        for value in (request.path, request.query, body):
            _add_clues(value, "", clues)
        return clues


def _add_clues(value: Json, key: str, clues: set[Hashable]) -> None:
    if isinstance(value, dict):
        for name, inner in value.items():
            _add_clues(inner, name, clues)
    elif isinstance(value, list):
        clues.add((key, "items", len(value)))
        for item in value[:_ITEMS_AT_AN_END] + value[_ITEMS_AT_AN_END:][-_ITEMS_AT_AN_END:]:
            _add_clues(item, key, clues)
    elif isinstance(value, str):
        clues.add(hash(value))
        clues.update(_WORD.findall(value, 0, _CHARACTERS_AT_AN_END), _WORD.findall(value[-_CHARACTERS_AT_AN_END:]))
    else:
        clues.add((key, value))
