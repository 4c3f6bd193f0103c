"""Find credentials in free text: a log line, an error, a prompt or a reply."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from ratatoskr.credentials.detector import KEY_SHAPE, is_placeholder, is_secret_field

SCHEME = re.compile(r"(?i:bearer|basic|token|digest|key|api-?key|negotiate)\s+")
USERINFO = re.compile(r"(?<=://)([^/?#\s:@]{0,200})(?::([^/?#\s]{0,200}))?@")

_RARER_KEY = re.compile(
    r"(?:github_pat_|glpat-|xox[abprs]-|[sr]k_(?:live|test)_|ya29\.|pplx-|nvapi-|tvly-|r8_|npm_|pypi-AgE)"
    r"(?=[\w-]{0,200}\d)[\w-]{20,}|ASIA[A-Z0-9]{16}\b",
    re.ASCII,
)
_PRIVATE_KEY = re.compile(r"-----BEGIN [A-Z ]*PRIVATE KEY-----\s*([\w+/=\s]+[\w+/=])", re.ASCII)
_BEARER = re.compile(r"\b(?:[Bb]earer|Basic) +((?=[\w.~+/-]{0,200}[\d=])[\w.~+/-]{8,}=*)", re.ASCII)
# The value is matched apart, since in "error: api_key: x" one name's value is the next name.
_NAME = re.compile(
    r"(?<![\w-])([\w-]{1,100}+)"
    rf"(?=(?:\\?[\"'*`]{{0,2}}(?: ?[=:] ?|( is:? ))|', )(?:b?\\?[\"'*`]{{1,2}})?(?:{SCHEME.pattern})?+())"
)
_VALUE = re.compile(r"[^\s\"'`,;&}\\]*[^\s\"'`,;&}\\.*]")
_NAME_HINT = re.compile("key|token|secret|pass|pwd|credential|auth|jwt|bearer|sig")


class Credential(NamedTuple):
    start: int
    end: int
    is_key: bool = False  # known by its shape, and not by a name beside it


def credentials_in(text: str) -> Iterator[Credential]:
    """Keys of well-known shapes, bearer tokens, passwords in URLs and named values. The spans may overlap."""
    for shape, group in ((KEY_SHAPE, 0), (_RARER_KEY, 0), (_PRIVATE_KEY, 1), (_BEARER, 1)):
        yield from (Credential(*match.span(group), is_key=True) for match in shape.finditer(text))
    for match in USERINFO.finditer(text) if "@" in text else ():
        if match[2] and not is_placeholder(match[2]):
            yield Credential(*match.span(2))
    end = 0
    for named in _NAME.finditer(text) if _NAME_HINT.search(text.lower()) else ():
        start = named.end(3)
        glance = _VALUE.match(text, start, start + 64)  # or a long run of names would cost its square
        if start >= end and glance and _is_secret(named[1], glance[0], in_sentence=bool(named[2])):
            end = (_VALUE.match(text, start) or glance).end()
            yield Credential(start, end)


def _is_secret(name: str, value: str, *, in_sentence: bool) -> bool:
    # "Invalid token: expired" is prose, so a bare word counts only after a name that prose does not use.
    is_a_word = name.lower() in ("token", "secret", "auth", "authentication", "credentials")
    if (value.isalpha() and (in_sentence or is_a_word)) or is_placeholder(value):
        return False
    return not name.lower().endswith("cookie") and is_secret_field(name, value)
