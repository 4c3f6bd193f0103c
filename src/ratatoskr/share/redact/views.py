"""Views of decoded text that can overwrite a character in the bytes that it was decoded from.

A view's `text` is always the original. A new character is as wide in UTF-8 as the old one, and is escaped in the same
way. `fields` gives a view of each key and value in JSON, even JSON that is malformed or cut short.
"""

import re
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import accumulate
from typing import Literal, NamedTuple, Protocol

from ratatoskr.core.credentials.found import JSON_ESCAPE, decoded
from ratatoskr.core.jsontext import STRING_CONTENT

_HAS_JSON = re.compile(r'\{\s*"|\A\s*"[\w-]+"\s*:|\A\s*\[\s*["\d\[{]')
_TOKEN = re.compile(
    rf'"({STRING_CONTENT})\\?(?:"(\s*:)?|\Z)'  # a string that may be cut short, and the colon if it is a key
    r'|([{\[])|([}\]])|([^\s"{}\[\]:,][^"{}\[\]:,]*)',  # an opening bracket, a closing one, or anything bare
    re.DOTALL,
)
_DEEPEST_PATH = 12
_PAYLOADS = {"arguments", "args", "input", "output", "structuredContent", "snapshot"}


class EditableText(Protocol):
    text: str

    def put(self, at: int, new: str) -> None:
        """Overwrite `len(new)` characters from `at`."""


class Utf8Text:
    """UTF-8 that is read from `original` and written to `copy`. Bytes that are not UTF-8 stay as they are."""

    def __init__(self, original: bytes, copy: bytearray, start: int, end: int) -> None:
        self.text = original[start:end].decode("utf-8", "surrogateescape")
        self._copy = copy
        self._start = start
        self._is_ascii = self.text.isascii()
        self._cursor = (0, start)  # a character and its offset; writes mostly move forward

    def put(self, at: int, new: str) -> None:
        offset = self._start + at
        if not self._is_ascii:
            known, offset = self._cursor if self._cursor[0] <= at else (0, self._start)
            offset += len(self.text[known:at].encode("utf-8", "surrogateescape"))
            self._cursor = (at, offset)
            pairs = zip(self.text[at : at + len(new)], new, strict=True)
            new = "".join(old if _is_surrogate(old) else character for old, character in pairs)
        encoded = new.encode("utf-8", "surrogateescape")
        self._copy[offset : offset + len(encoded)] = encoded


class Subtext:
    """A span of another text."""

    __slots__ = ("_start", "_whole", "text")

    def __init__(self, whole: EditableText, start: int, end: int) -> None:
        self.text = whole.text[start:end]
        self._whole = whole
        self._start = start

    def put(self, at: int, new: str) -> None:
        self._whole.put(self._start + at, new)


class Joined:
    """Texts that are read as one: the deltas of a message, or the lines of an event."""

    def __init__(self, parts: Sequence[EditableText], separator: str = "") -> None:
        self.text = separator.join([part.text for part in parts])
        self._parts = parts
        self._gap = len(separator)

    @cached_property
    def _starts(self) -> list[int]:
        return list(accumulate([len(part.text) + self._gap for part in self._parts[:-1]], initial=0))

    def put(self, at: int, new: str) -> None:
        for index in range(bisect_right(self._starts, at) - 1, bisect_right(self._starts, at + len(new) - 1)):
            part, start = self._parts[index], self._starts[index]
            if piece := new[max(start - at, 0) : start + len(part.text) - at]:
                part.put(max(at - start, 0), piece)


class Repeats:
    """Texts that each begin with the one before, and must still do so: an event's repeats, or cumulative deltas.

    `varied` writes x, y and z in turn for x, since one letter over and over does not show that text was resent.
    """

    def __init__(self, first: EditableText, *, varied: bool = False) -> None:
        self.text = first.text
        self._repeats = [first]
        self._varied = varied

    def add(self, repeat: EditableText) -> None:
        self.text = repeat.text
        self._repeats.append(repeat)

    def put(self, at: int, new: str) -> None:
        if self._varied:
            new = re.sub("x", lambda match: "xyz"[(at + match.start()) % 3], new)
        for repeat in self._repeats:
            if at < len(repeat.text):
                repeat.put(at, new[: len(repeat.text) - at])


class Unescaped:
    """A text with its JSON or percent escapes decoded."""

    def __init__(self, escaped: EditableText, escape: re.Pattern[str]) -> None:
        self.text = decoded(escaped.text, escape)
        self._escaped = escaped
        self._escape = escape

    @cached_property
    def _escapes(self) -> list[tuple[int, int, int]]:
        """Each escape's index in `text`, and its span in the escaped text."""
        found, saved = [], 0
        for match in self._escape.finditer(self._escaped.text):
            found.append((match.start() - saved, *match.span()))
            saved += len(match[0]) - 1
        return found

    def put(self, at: int, new: str) -> None:
        escapes, source = self._escapes, self._escaped.text
        index = bisect_right(escapes, (at, -1, -1))
        start = at if index == 0 else escapes[index - 1][2] + at - escapes[index - 1][0] - 1
        pieces, done = [], 0
        while index < len(escapes) and (local := escapes[index][0] - at) < len(new):
            old = source[escapes[index][1] : escapes[index][2]]
            pieces += [new[done:local], old if new[local] == self.text[at + local] else _respelled(new[local], old)]
            done, index = local + 1, index + 1
        self._escaped.put(start, "".join([*pieces, new[done:]]))


def unescaped(view: EditableText, escape: re.Pattern[str] = JSON_ESCAPE) -> EditableText:
    return Unescaped(view, escape) if escape.search(view.text) else view


class Copies:
    """Equal texts in several places, which are searched once."""

    def __init__(self, copies: Sequence[EditableText]) -> None:
        self.text = copies[0].text
        self._copies = copies

    def put(self, at: int, new: str) -> None:
        for copy in self._copies:
            copy.put(at, new)


def stand_in_for(old: str, wanted: str) -> str:
    """`wanted`, an ASCII character, or else one as wide as `old`. What gives JSON and lines their shape stays."""
    if old in '{}[]:,"\\/\ufffd\ufeff' or old.isspace() or old < " ":
        return old
    if old < "\x80":
        return wanted
    if _is_surrogate(old):  # half of the last character below, split across deltas
        return chr(0xD835 if old < "\udc00" else 0xDDD1)
    if old < "\u0800":
        return "×"
    return "ｘ" if old < "\U00010000" else "𝗑"


def _is_surrogate(character: str) -> bool:
    return "\ud800" <= character <= "\udfff"


def _respelled(character: str, like: str) -> str:
    if like[0] == "%":
        return "".join(f"%{byte:02X}" for byte in character.encode())
    units = character.encode("utf-16-be", "surrogatepass").hex()
    return "".join(f"\\u{units[at : at + 4]}" for at in range(0, len(units), 4))


class Field(NamedTuple):
    """A key or a value in a JSON text. A `bare` one is a number, a literal or stray text.

    `path` is the keys that lead to it. `in_payload` marks what is inside a tool's arguments or result, where no name is
    the API's own.
    """

    kind: Literal["key", "string", "bare"]
    path: tuple[str, ...]
    view: EditableText
    start: int
    in_payload: bool
    in_list: bool

    @property
    def name(self) -> str:
        return self.path[-1] if self.path else ""


def has_json(text: str) -> bool:
    return bool(_HAS_JSON.search(text))


def fields(whole: EditableText) -> Iterator[Field]:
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
            part: EditableText = Subtext(whole, *match.span(1))
            if "\\" in string:
                part = unescaped(part)
            if colon:
                path = (*container[-_DEEPEST_PATH:], part.text)
            yield Field("key" if colon else "string", path, part, match.start(), in_payload, path == container)
