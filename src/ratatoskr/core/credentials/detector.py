"""What the rest of the product asks of text that it prints or compares."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence

from ratatoskr.core.credentials import names
from ratatoskr.core.credentials.found import Credential, replaced
from ratatoskr.core.credentials.known import spellings
from ratatoskr.core.credentials.requests import in_arguments
from ratatoskr.core.credentials.shapes import shaped_keys
from ratatoskr.core.credentials.text import Doubt, in_text

MASK = re.compile(r"\[masked-\d+\]")

_SHORTEST_PIECE = 8
_SHORTEST_VARIABLE = 12


def keys_in(text: str) -> Iterator[Credential]:
    """Each key of a well-known shape in `text`, but for samples and chance matches inside base64."""
    return (key for key in shaped_keys(text, leads=False) if text[max(key.start - 1, 0)] != "/")


def without_keys(text: str, known: Iterable[str] = ()) -> str:
    """`text` with `[masked]` in place of each credential, and of each `known` one even where it was cut short."""
    return without_known(text, known, in_text(text, Doubt.REPLY))


def without_known(text: str, known: Iterable[str], also: Iterable[Credential] = ()) -> str:
    """The same with no search for others."""
    found = list(also)
    for spelling in {spelling for value in known for spelling in spellings(value)}:
        for piece in re.finditer(re.escape(spelling[:_SHORTEST_PIECE]), text):
            start, end = piece.span()
            while text[end : end + 1] == spelling[end - start : end - start + 1] != "":
                end += 1
            found.append(Credential(start, end, spelling))
    return replaced(text, found, lambda _: "[masked]")


def keys_in_environment() -> dict[str, str]:
    """The values of this process's variables that are named as credentials, each with its variable. Paths are not."""
    return {
        value: name
        for name, value in os.environ.items()
        if len(value) >= _SHORTEST_VARIABLE and names.is_secret_name(name) and names.is_distinctive(value)
        if not value.startswith(("/", "./", "../", "~/"))
    }


def keys_in_command(arguments: Sequence[str]) -> list[str]:
    """Only those that cannot be a plain word, so that the command still runs with them masked."""
    return [each.value for found in in_arguments(arguments) for each in found if names.is_distinctive(each.value)]


def is_jwt(key: str) -> bool:
    return key.startswith("eyJ")
