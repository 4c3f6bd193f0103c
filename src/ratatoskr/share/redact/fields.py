"""Find the strings of a JSON text that may be malformed or cut short, which no parser would locate."""

import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

from ratatoskr.core.jsontext import STRING_CONTENT
from ratatoskr.share.redact.spelling import Spelled, Subtext, unescaped

_HAS_JSON = re.compile(r'\{\s*"|\A\s*"[\w-]+"\s*:|\A\s*\[\s*["\d\[{]')
_TOKEN = re.compile(
    rf'"({STRING_CONTENT})\\?(?:"(\s*:)?|\Z)'  # a string that may be cut short, and the colon if it is a key
    r'|([{\[])|([}\]])|([^\s"{}\[\]:,][^"{}\[\]:,]*)',  # an opening bracket, a closing one, or anything bare
    re.DOTALL,
)
_DEEPEST_PATH = 12
_PAYLOADS = {"arguments", "args", "input", "output", "structuredContent", "snapshot"}


class Field(NamedTuple):
    """`path` is the keys that lead to it; a `bare` one is a number, a literal or stray text.

    `in_payload` marks what is inside a tool's arguments or result, where no name is the API's own.
    """

    kind: Literal["key", "string", "bare"]
    path: tuple[str, ...]
    spelled: Spelled
    start: int
    in_payload: bool
    in_list: bool

    @property
    def name(self) -> str:
        return self.path[-1] if self.path else ""


def has_json(text: str) -> bool:
    return bool(_HAS_JSON.search(text))


def fields(whole: Spelled) -> Iterator[Field]:
    outer: list[tuple[tuple[str, ...], bool]] = []
    container: tuple[str, ...] = ()
    path, in_payload = container, False
    for match in _TOKEN.finditer(whole.text):
        string, colon, opening, closing, _ = match.groups()
        if opening:
            outer.append((container, in_payload))
            in_payload |= opening == "{" and path != container and path[-1] in _PAYLOADS
            container = path
        elif closing:
            path = container
            container, in_payload = outer.pop() if outer else ((), False)
        elif string is None:
            yield Field("bare", path, Subtext(whole, *match.span()), match.start(), in_payload, path == container)
        else:
            part: Spelled = Subtext(whole, *match.span(1))
            if "\\" in string:
                part = unescaped(part)
            if colon:
                path = (*container[-_DEEPEST_PATH:], part.text)
            yield Field("key" if colon else "string", path, part, match.start(), in_payload, path == container)
