"""Cover the tokens that spell a secret a second time.

With logprobs, a model's reply gives its text again as tokens, as their bytes or as their ids. Ids cannot be searched
without the model's tokenizer. So every token is covered in each event, or whole reply, that holds part of a secret.
"""

import re
from bisect import bisect_right
from collections.abc import Iterator
from operator import itemgetter

from ratatoskr.core.jsontext import STRING_CONTENT
from ratatoskr.core.limits import MIB
from ratatoskr.recording.covers import Patch

_TOKENS = re.compile(
    rb'"(?:(?:logprobs|logprobsResult|completion_probabilities)"\s*:\s*(?=[{\[]\s*["{])'
    rb'|(?:tokens|token_ids)"\s*:\s*(?=\[\s*\d)|token"\s*:\s*(?=\{\s*"id"))'
)
_PIECE = re.compile(
    rf'"(?P<text>{STRING_CONTENT})"(?P<colon>\s*:\s*)?|(?P<number>-?\d[\d.eE+-]*)|(?P<opening>[{{\[])|[}}\]]'.encode()
)
_FIELD_OF_A_NUMBER = re.compile(rb"(?:log_?)?prob(?:ability|s)?|(?:token_?)?id|rank|logProbabilitySum", re.IGNORECASE)
_MOST_KEPT = MIB


def has_tokens(data: bytes) -> bool:
    return bool(_TOKENS.search(data))


class RecentTokens:
    """The latest events of one reply that list tokens."""

    def __init__(self) -> None:
        self._events: list[tuple[int, bytes]] = []  # each with its offset in the body
        self.secrets: list[int] = []  # the offsets of parts of secrets, whose events are still to be covered

    def add(self, event: bytes, offset: int) -> None:
        self._events.append((offset, event))
        del self._events[: max(bisect_right(self._events, offset - _MOST_KEPT, key=itemgetter(0)) - 1, 0)]

    def covers(self, searched: int) -> list[Patch]:
        """The patches for the secrets before the offset `searched`. A later one's event is not whole yet."""
        patches: list[Patch] = []
        for secret in (offset for offset in self.secrets if offset < searched):
            index = bisect_right(self._events, secret, key=itemgetter(0)) - 1
            if index >= 0 and secret < self._events[index][0] + len(self._events[index][1]):
                patches += _patches(*self._events.pop(index))
        self.secrets = [offset for offset in self.secrets if offset >= searched]
        return patches


def _patches(offset: int, event: bytes) -> Iterator[Patch]:
    at = 0
    while field := _TOKENS.search(event, at):
        covered = _covered_value(event, field.end())
        yield offset + field.end(), covered
        at = field.end() + len(covered)


def _covered_value(event: bytes, start: int) -> bytes:
    """The list or object at `start`, with stars for its tokens and ones for their numbers. Probabilities stay."""
    covered, depth, key = bytearray(event[start:]), 0, b""
    for piece in _PIECE.finditer(event[start:]):
        if piece["text"] is not None:
            key = piece["text"] if piece["colon"] else key
            # In the older Completions API, the tokens that were not chosen are the keys of their probabilities.
            leads_a_number = covered[piece.end() : piece.end() + 1] in b"-0123456789"
            if not piece["colon"] or (leads_a_number and not _FIELD_OF_A_NUMBER.fullmatch(key)):
                covered[piece.start("text") : piece.end("text")] = b"*" * len(piece["text"])
        elif piece["number"]:
            if piece["number"].isdigit() and (key in (b"", b"bytes") or key.lower().endswith((b"id", b"ids"))):
                covered[piece.start() : piece.end()] = b"1" * len(piece["number"])
        else:
            depth += 1 if piece["opening"] else -1
            if depth == 0:
                return bytes(covered[: piece.end()])
    return bytes(covered)
