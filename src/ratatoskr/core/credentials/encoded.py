"""Find credentials inside text that is written in base64 or hex, as a file is that a tool fetched or dumped.

Each run of such text is decoded and searched like any other. What is found there is given back as spans of the encoded
text, with a `cover` that decodes to asterisks. So a program that gets the covered reply can still decode its file:

    REJfUEFTU1dPUkQ9aHVudGVyMng5Cg==      DB_PASSWORD=hunter2x9
    REJfUEFTU1dPUkQ9KioqKioqKioqCg==      DB_PASSWORD=*********
"""

import base64
import re
from bisect import bisect_right
from collections.abc import Iterator
from itertools import accumulate
from string import ascii_letters, digits

from ratatoskr.core.credentials import names
from ratatoskr.core.credentials.found import Credential, Finder, merged

ALPHABET = f"{ascii_letters}{digits}+/_-"

_CHARACTER = r"[A-Za-z0-9+/_-]"
_BREAK = r"(?:\r?\n|(?:\\++r)?\\++n)"  # the text may be a JSON string, or one within another
_SHORTEST_RUN = 24
_AS_X_OR_SPACE = bytes(ord("x" if chr(byte) in ALPHABET else " ") for byte in range(256))
_RUN = re.compile(
    rf"(?:(?<![A-Za-z0-9+/_\\-])|(?<=\\[nrt]))(?={_CHARACTER}{{{_SHORTEST_RUN}}})"
    rf"(?:(?:{_CHARACTER}{{4}}){{15,}}+{_BREAK})*+{_CHARACTER}*+={{0,2}}"
)
_LINE = re.compile(rf"({_CHARACTER}++=*+){_BREAK}?")
_END_OF_A_WRAPPED_LINE = re.compile(rf"\n(?<={_CHARACTER}{{60}}\n)")
_HEX = re.compile(r"(?:[0-9a-f]{2})++|(?:[0-9A-F]{2})++")
_CONTROL_CHARACTER = re.compile(rb"[\0-\x08\x0e-\x1a\x1c-\x1f]")
_GLANCE = 48  # characters that are decoded first, since nearly every run is an id, an image or a signature


def in_encoded(text: str, find: Finder) -> Iterator[Credential]:
    """What `find` finds in each run that decodes to text. A secret that a line break splits is given as two."""
    for match in _runs(text):
        if _is_text(_decoded(text[match.start() : min(match.end(), match.start() + _GLANCE)])):
            run = _Run(list(_LINE.finditer(text, *match.span())))
            for credential in merged(find(run.data.decode("latin-1"))):
                yield from run.covered(credential.start, credential.end)


def has_wrapped_lines(text: str) -> bool:
    return bool(_END_OF_A_WRAPPED_LINE.search(text))


def open_run_length(text: str) -> int:
    """How many characters at the end of `text` are lines of base64 or hex, which may yet go on."""
    runs = list(_runs(text)) if has_wrapped_lines(text) else []
    return len(runs[-1][0]) if runs and runs[-1].end() == len(text) else 0


def _runs(text: str) -> Iterator[re.Match[str]]:
    """What `_RUN.finditer` gives, many times faster: the pattern is tried only where a long enough word starts."""
    words, at = text.encode("ascii", "replace").translate(_AS_X_OR_SPACE) + b" ", 0
    while (start := words.find(b"x" * _SHORTEST_RUN, at)) >= 0:
        if match := _RUN.match(text, start) or _RUN.match(text, start + 1):  # the word may start with the n of `\n`
            yield match
        at = match.end() if match else words.find(b" ", start)


class _Run:
    """Some lines of base64 or hex. `data` is what they decode to."""

    def __init__(self, lines: list[re.Match[str]]) -> None:
        self._lines = lines
        self._starts = list(accumulate((len(line[1]) for line in lines), initial=0))
        self._spelled = "".join(line[1] for line in lines)
        self.data = _decoded(self._spelled)
        self._hidden = bytearray(self.data)

    def covered(self, start: int, end: int) -> Iterator[Credential]:
        """The characters that spell `data[start:end]`. In base64, those at its ends also spell its neighbours."""
        self._hidden[start:end] = b"*" * (end - start)
        if _HEX.fullmatch(self._spelled[:_GLANCE]):
            first, cover = 2 * start, self._hidden[start:end].hex()
        else:
            encode = base64.urlsafe_b64encode if re.search("[_-]", self._spelled[:4096]) else base64.b64encode
            groups = self._hidden[start - start % 3 : end + -end % 3]
            first, cover = start // 3 * 4, encode(groups).decode().rstrip("=")
        last = first + len(cover)
        for number in range(bisect_right(self._starts, first) - 1, bisect_right(self._starts, last - 1)):
            low, high = max(first, self._starts[number]), min(last, self._starts[number + 1])
            at = self._lines[number].start() + low - self._starts[number]
            yield Credential(at, at + high - low, self._spelled[low:high], cover=cover[low - first : high - first])


def _decoded(spelled: str) -> bytes:
    if _HEX.fullmatch(spelled[:_GLANCE]) and (digits := _HEX.match(spelled)):
        return bytes.fromhex(digits[0])
    spelled = spelled.rstrip("=")
    whole = spelled[:-1] if len(spelled) % 4 == 1 else spelled  # a lone last character spells no byte
    return base64.urlsafe_b64decode(whole + "==")


def _is_text(start: bytes) -> bool:
    """Only the last character may be cut short."""
    return not _CONTROL_CHARACTER.search(start) and "\ufffd" not in start.decode("utf-8", "replace")[:-1]


def text_in_base64(secret: str) -> str | None:
    """What a secret spells, if it is one line of text in base64. A random key is not."""
    try:
        text = base64.b64decode(secret, validate=True).decode().removesuffix("\n")
    except ValueError:
        return None
    return text if text.isprintable() and names.is_distinctive(text) and not names.is_something_else(text) else None
