"""What the index keeps of a recording."""

import unicodedata

from msgspec import Struct

from ratatoskr.core.safetext import safe
from ratatoskr.dialects.tokens import Tokens


class ListedRecording(Struct):
    """A recording, with the keys of `ls --json`."""

    path: str
    size: int = 0
    started: str | None = None
    origin: str | None = None
    status: str | None = None  # what is wrong with the file or the program, or else the worst of its turns
    turns: int = 0
    partial: bool = False  # `status` and the counts are of the part that was read
    url: str | None = None
    prompt: str | None = None
    error: str | None = None
    threads: int = 0
    tokens: Tokens = Tokens()
    cost: float | None = None
    exception: str | None = None  # the one that the program ended with
    unpriced: int = 0  # the turns that `cost` leaves out
    uncounted: int = 0  # and those that `tokens` does


class SearchedPart(Struct):
    """A message, passage, call, result, error or finding."""

    turn: int | None  # None for a finding about the whole file
    time: float  # when its turn began, in seconds since 1970
    model: str
    host: str
    kind: str
    code: str | None  # of a finding
    text: str


def searchable(text: str) -> str:
    """Give one spelling to texts that read the same, by composing accents and collapsing white space."""
    return safe(unicodedata.normalize("NFC", " ".join(text.split())))
