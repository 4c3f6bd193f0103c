"""Hide credentials in text that is about to be printed, and find those in this process's environment and arguments."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence

from ratatoskr.core.credentials import names
from ratatoskr.core.credentials.found import Credential, replaced
from ratatoskr.core.credentials.known import KnownStarts, spellings
from ratatoskr.core.credentials.requests import in_arguments
from ratatoskr.core.credentials.shapes import shaped_keys
from ratatoskr.core.credentials.text import Strictness, in_text
from ratatoskr.core.jsondiff import common_prefix_length

MASK = re.compile(names.MASK_PATTERN)

_SHORTEST_PIECE = 8
_SHORTEST_VARIABLE = 12


def keys_in(text: str) -> Iterator[Credential]:
    """Each key of a well-known shape in `text`, but for samples and chance matches inside base64."""
    return (key for key in shaped_keys(text, leads=False) if text[max(key.start - 1, 0)] != "/")


def without_keys(text: str, known: Iterable[str] = ()) -> str:
    """`text` with `[masked]` in place of each credential, and of each `known` one even where it was cut short."""
    return without_known(text, known, also=in_text(text, Strictness.REPLY))


def without_known(text: str, known: Iterable[str], *, also: Iterable[Credential] = ()) -> str:
    """`text` with `[masked]` in place of each `known` value and of the spans in `also`. It looks for no others."""
    found = list(also)
    if starts := {spelling: _SHORTEST_PIECE for value in known if value for spelling in spellings(value)}:
        searched_to: dict[str, int] = {}  # so that a start such as "xxxxxxxx" is not found again inside itself
        for start, length, candidates in KnownStarts(starts).find(text):
            for spelling in candidates:
                shared = common_prefix_length(spelling, text[start : start + len(spelling)])
                if shared >= length and start >= searched_to.get(spelling, 0):
                    found.append(Credential(start, start + shared, spelling))
                    searched_to[spelling] = start + length
    return replaced(text, found, lambda _: "[masked]")


def keys_in_environment() -> dict[str, str]:
    """The values of this process's variables that are named as credentials, each with its variable. Paths are not."""
    return {
        value: name
        for name, value in os.environ.items()
        if len(value) >= _SHORTEST_VARIABLE and names.is_distinctive(value)
        if names.is_secret_name(name) or names.is_secret_field(name, value)
        if not value.startswith(("/", "./", "../", "~/"))
    }


def keys_in_command(arguments: Sequence[str]) -> list[str]:
    """The credentials in a command line. Plain words are left out, so that the command still runs once it is masked."""
    return [
        credential.value
        for found in in_arguments(arguments)
        for credential in found
        if names.is_distinctive(credential.value)
    ]


def is_jwt(key: str) -> bool:
    return key.startswith("eyJ")
