"""Work out which secrets the replies of an older file hold, from the little that its recorder wrote down."""

import re
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import pairwise

from ratatoskr.core.credentials import names
from ratatoskr.core.credentials.found import JSON_ESCAPE, decoded
from ratatoskr.core.credentials.history import NewParts
from ratatoskr.core.jsontext import STRING_CONTENT, as_count, as_object
from ratatoskr.core.limits import MIB
from ratatoskr.core.records import Note
from ratatoskr.recording.deltas import DeltaJoiner
from ratatoskr.recording.exchanges import Exchange

ECHO_SEARCH_BYTES = 64 * 1024
# A note of a key, or a mask in the middle of a text. Nearly every request has a mask that is a header's whole value.
SIGN_OF_A_SECRET = re.compile(rb"key-echoed|\[masked-(?<=[ -~]\[masked-)(?<!Bearer \[masked-)")

_TOKEN = r'(?<![\w+/=-])(?<![iI]d":")(?<![iI]d": ")[\w+/-]{16,200}+=*+(?![\w+/-])'
_MASK = re.compile(r"\[masked-\d+\]")
_STRING = re.compile(f'"({STRING_CONTENT})"')
_AROUND, _LEAST_AROUND = 16, 6  # characters beside a mask, by which its place in a reply is found
_REPLIES_KEPT = 16


def span_of_old_note(note: Note) -> list[tuple[int, int]]:
    """A `key-echoed` note used to give one offset and size, and only for the first place that held its key."""
    offset, size = (as_count(as_object(note.data).get(name)) for name in ("offset", "size"))
    return [(offset, size)] if offset is not None and size is not None and offset >= 0 and size > 0 else []


def guess_echoed_keys(error_body: bytes) -> list[str]:
    """The oldest `key-echoed` notes do not say where the key is. So return every random token in the body but ids."""
    return list(filter(names.is_generated, re.findall(_TOKEN, error_body.decode("latin-1"), re.ASCII)))


def secrets_sent_back(exchanges: Iterable[Exchange]) -> Iterator[str]:
    """The secrets that a model spelled over several events, which the recorder masked only when they were sent back.

    If a request says "It is [masked-2]." and an earlier reply said "It is Xq7-oak-31.", that shows the secret.
    """
    history = NewParts()
    earlier: deque[Exchange] = deque(maxlen=_REPLIES_KEPT)
    for exchange in exchanges:
        new = history.of(exchange.request_body()).decode("utf-8", "replace")
        if patterns := set(_patterns_for_masks(new)):
            replies = "\0".join(text for reply in earlier for text in _texts_of(reply))
            found = (value for pattern in patterns for value in re.findall(pattern, replies))
            yield from (value for value in found if names.is_distinctive(value) and not names.is_placeholder(value))
        earlier.append(exchange)


def _patterns_for_masks(body: str) -> Iterator[str]:
    for string in _STRING.findall(body) if "[masked-" in body else ():
        parts = _MASK.split(decoded(string, JSON_ESCAPE))
        for before, after in pairwise(parts):
            before, after = before[-_AROUND:], after[:_AROUND]
            if len(before + after) >= _LEAST_AROUND:
                yield (re.escape(before) or r"(?<![^\0])") + r"([^\s\0]{8,400})" + re.escape(after)


def _texts_of(reply: Exchange) -> Iterator[str]:
    for text in DeltaJoiner().read(reply.body(0, 16 * MIB), 0).grown:
        yield decoded(text.data.decode("utf-8", "replace"), JSON_ESCAPE)
