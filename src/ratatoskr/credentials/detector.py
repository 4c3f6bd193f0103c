"""What the rest of the product asks of text that it prints or compares."""

import re
from collections.abc import Iterable, Iterator

from ratatoskr.credentials.found import Credential, replaced
from ratatoskr.credentials.known import spellings
from ratatoskr.credentials.shapes import shaped_keys
from ratatoskr.credentials.text import Doubt, in_text

MASK = re.compile(r"\[masked-\d+\]")

_SHORTEST_PIECE = 8


def keys_in(text: str) -> Iterator[Credential]:
    """Each key of a well-known shape in `text`, but for samples and chance matches inside base64."""
    return (key for key in shaped_keys(text, leads=False) if text[max(key.start - 1, 0)] != "/")


def without_keys(text: str, known: Iterable[str] = ()) -> str:
    """`text` with `[masked]` in place of each credential, and of each `known` one even where it was cut short."""
    found = list(in_text(text, Doubt.REPLY))
    for spelling in {spelling for value in known for spelling in spellings(value)}:
        for piece in re.finditer(re.escape(spelling[:_SHORTEST_PIECE]), text):
            start, end = piece.span()
            while text[end : end + 1] == spelling[end - start : end - start + 1] != "":
                end += 1
            found.append(Credential(start, end, spelling))
    return replaced(text, found, lambda _: "[masked]")


def is_jwt(key: str) -> bool:
    return key.startswith("eyJ")
