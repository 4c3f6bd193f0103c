"""A few numbers that stand for a request's query and body, so that `--match body` is a look-up and keeps no body."""

from functools import lru_cache
from typing import NamedTuple, TypeAlias
from urllib.parse import parse_qsl

from ratatoskr.core import jsontext
from ratatoskr.core.credentials.detector import MASK
from ratatoskr.core.jsondiff import ABSENT
from ratatoskr.core.jsontext import Json

_MOST_AT_AN_END = 64  # characters

# For each string that holds a mask: its number, and how many characters at its start and at its end are compared.
MaskedStrings: TypeAlias = tuple[tuple[int, int, int], ...]


class RequestContent(NamedTuple):
    """A request's string values in a fixed order, and a hash of all else: its keys, numbers and nesting."""

    outline: int
    strings: list[str]

    def digest(self, masked: MaskedStrings) -> int:
        strings: list[object] = list(self.strings)
        for number, start, end in masked:
            text = self.strings[number]
            strings[number] = text[:start], text[max(len(text) - end, start) :]
        return hash(tuple(strings))


class Fingerprint(NamedTuple):
    """Every request that fits a recorded one has its fingerprint. With `is_exact`, no other request has."""

    outline: int
    masked: MaskedStrings
    digest: int
    is_exact: bool


def fingerprint(query: str, body: bytes) -> Fingerprint | None:
    """Of a recorded request. None if masking may have broken its JSON, so that only its text can be compared."""
    content, masked, is_exact = content_of(query, body), [], True
    for number, text in enumerate(content.strings):
        if MASK.search(text):
            first, *rest = MASK.split(text)
            masked.append((number, min(len(first), _MOST_AT_AN_END), min(len(rest[-1]), _MOST_AT_AN_END)))
            is_exact &= len(rest) == 1 and max(len(first), len(rest[0])) <= _MOST_AT_AN_END
    if masked and body.lstrip()[:1] in (b"{", b"[") and jsontext.loads_or(body, ABSENT) is ABSENT:
        return None
    return Fingerprint(content.outline, tuple(masked), content.digest(tuple(masked)), is_exact)


@lru_cache(maxsize=1)  # a request is asked about once for the look-up, and again for each reply that it finds
def content_of(query: str, body: bytes) -> RequestContent:
    outline: list[object] = []
    strings: list[str] = []
    _flatten(query_values(query), outline, strings)
    if (value := jsontext.loads_or(body, ABSENT)) is not ABSENT:
        _flatten(value, outline, strings)
    elif body:
        strings.append(body.decode("utf-8", "backslashreplace"))
    return RequestContent(hash((len(strings), *outline)), strings)


def query_values(query: str) -> dict[str, str]:
    return dict(parse_qsl(query, keep_blank_values=True))


def _flatten(value: Json, outline: list[object], strings: list[str]) -> None:
    if isinstance(value, str):
        outline.append(str)
        strings.append(value)
    elif isinstance(value, dict):
        outline.append(keys := tuple(sorted(value)))
        for key in keys:
            _flatten(value[key], outline, strings)
    elif isinstance(value, list):
        outline.append(len(value))
        for item in value:
            _flatten(item, outline, strings)
    else:  # as text, since hash(True) is hash(1), and hash(-1) is hash(-2)
        outline.append(repr(int(value) if isinstance(value, float) and value.is_integer() else value))
