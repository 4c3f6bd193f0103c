"""Find the strings of a JSON text that may be malformed or cut short, which no parser would locate."""

import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

from ratatoskr.export.redact.spelling import Part, Spelled, unescaped

_HAS_JSON = re.compile(r'\{\s*"|\A\s*\[\s*["\d\[{]')
_TOKEN = re.compile(
    r'"([^"\\]*(?:\\.[^"\\]*)*)\\?(?:"(\s*:)?|\Z)|([{\[])|([}\]])|([^\s"{}\[\]:,][^"{}\[\]:,]*)', re.DOTALL
)
_DEEPEST_PATH = 12


class Field(NamedTuple):
    """`path` is the keys that lead to it; a `bare` one is a number, a literal or stray text."""

    kind: Literal["key", "string", "bare"]
    path: tuple[str, ...]
    spelled: Spelled
    start: int

    @property
    def name(self) -> str:
        return self.path[-1] if self.path else ""


def has_json(text: str) -> bool:
    return bool(_HAS_JSON.search(text))


def fields(whole: Spelled) -> Iterator[Field]:
    outer: list[tuple[str, ...]] = []
    container: tuple[str, ...] = ()
    path = container
    for match in _TOKEN.finditer(whole.text):
        string, colon, opening, closing, _ = match.groups()
        if opening:
            outer.append(container)
            container = path
        elif closing:
            path = container
            container = outer.pop() if outer else ()
        elif string is None:
            yield Field("bare", path, Part(whole, *match.span()), match.start())
        else:
            part: Spelled = Part(whole, *match.span(1))
            if "\\" in string:
                part = unescaped(part)
            if colon:
                path = (*container[-_DEEPEST_PATH:], part.text)
            yield Field("key" if colon else "string", path, part, match.start())
