"""A credential's place in a text, and how places carry over between a text and its escaped form."""

import json
import re
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator
from enum import Enum, auto
from urllib.parse import unquote

from ahocorasick_rs import BytesAhoCorasick, Implementation
from msgspec import Struct
from msgspec.structs import replace

JSON_ESCAPE = re.compile(r"\\(?:u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|[\"\\/bfnrt])")
PERCENT_ESCAPE = re.compile(
    r"%[0-7][0-9a-f]|%[cd][0-9a-f]%[89ab][0-9a-f]|%e[0-9a-f](?:%[89ab][0-9a-f]){2}|%f[0-4](?:%[89ab][0-9a-f]){3}",
    re.IGNORECASE | re.ASCII,
)
COLOUR = re.compile(r"\x1b\[[\d;]{0,40}[mK]")


class Form(Enum):
    KEY = auto()  # of a well-known shape, or a bearer token
    NAMED = auto()  # known by the name beside it
    PASSWORD = auto()  # a person may have chosen it, so it may be short
    NUMBER = auto()  # a password as a bare JSON number
    BASIC = auto()  # `user:password` in base64
    COOKIE = auto()
    SIGNATURE = auto()  # good for one request only


class Credential(Struct, frozen=True, gc=False):
    """`value` is the text from `start` to `end`, with its escapes decoded."""

    start: int
    end: int
    value: str
    form: Form = Form.NAMED
    cover: str = ""  # what to write over it in a reply, where the usual cover would not decode


Finder = Callable[[str], Iterable[Credential]]


def search_for(hints: Iterable[str]) -> BytesAhoCorasick:
    """Finds all `hints` in one pass, so that a regular expression need only be tried where one is."""
    return BytesAhoCorasick([hint.encode() for hint in hints], implementation=Implementation.DFA)


def shifted(found: Iterable[Credential], by: int) -> Iterator[Credential]:
    return (replace(credential, start=credential.start + by, end=credential.end + by) for credential in found)


def merged(found: Iterable[Credential]) -> list[Credential]:
    """`found` in order, with those that overlap joined under the value of the first and longest."""
    kept: list[Credential] = []
    for credential in sorted(found, key=lambda credential: (credential.start, -credential.end)):
        if not kept or credential.start >= kept[-1].end:
            kept.append(credential)
        elif credential.end > kept[-1].end:
            kept[-1] = replace(kept[-1], end=credential.end)
    return kept


def in_bytes(text: str, found: Iterable[Credential], errors: str = "surrogateescape") -> Iterator[Credential]:
    """`found`, which must be merged, with spans that count the bytes of `text` in UTF-8."""
    at = offset = 0
    for credential in found:
        start = offset + len(text[at : credential.start].encode("utf-8", errors))
        at, offset = credential.end, start + len(text[credential.start : credential.end].encode("utf-8", errors))
        yield replace(credential, start=start, end=offset)


def replaced(text: str, found: Iterable[Credential], mask: Callable[[Credential], str]) -> str:
    pieces, at = [], 0
    for credential in merged(found):
        pieces += [text[at : credential.start], mask(credential)]
        at = credential.end
    return "".join([*pieces, text[at:]])


def character_of(escape: str) -> str:
    """The one character that a match of JSON_ESCAPE or PERCENT_ESCAPE stands for."""
    decoded: str = unquote(escape) if escape[0] == "%" else json.loads(f'"{escape}"')
    return decoded if len(decoded) == 1 else "\ufffd"


def decoded(text: str, escape: re.Pattern[str]) -> str:
    if escape is JSON_ESCAPE:
        try:
            return str(json.loads(f'"{text}"')) if "\\" in text else text
        except ValueError:  # it is cut short or malformed
            pass
    return escape.sub(lambda match: character_of(match[0]), text)


def under_escapes(text: str, escape: re.Pattern[str], find: Finder) -> list[Credential]:
    """What `find` finds in `text` once it is decoded, with spans in `text` as it is."""
    return _under(text, decoded(text, escape), escape, find, width=1)


def ignoring(text: str, noise: re.Pattern[str], find: Finder) -> list[Credential]:
    """What `find` finds in `text` once each match of `noise` is cut from it, with spans in `text` as it is."""
    return _under(text, noise.sub("", text), noise, find, width=0)


def _under(text: str, plain: str, pattern: re.Pattern[str], find: Finder, *, width: int) -> list[Credential]:
    """`plain` is `text` with `width` characters in place of each match of `pattern`."""
    found = list(find(plain))
    if not found or len(plain) == len(text):
        return found
    places, saved = [], [0]
    for match in pattern.finditer(text):
        places.append(match.start() - saved[-1])
        saved.append(saved[-1] + len(match[0]) - width)

    def source(credential: Credential) -> Credential:
        before = bisect_right(places, credential.start - width)  # what was cut at its very start stays outside it
        start, end = credential.start + saved[before], credential.end + saved[bisect_left(places, credential.end)]
        return replace(credential, start=start, end=end)

    return list(map(source, found))
