"""The sanitiser that all recorded text passes before a person sees it."""

import re
from collections.abc import Callable

# C0 but tab and newline, DEL, C1, line separators, bidirectional overrides and lone surrogates.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_SAFE_ASCII = b"\t\n" + bytes(range(0x20, 0x7F))
_SHORT = 256
_TERMINAL_CODE = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(?:\x07|\x1b\\)|[ -/]*[0-~])")
_CONTROL_PICTURES = 0x2400
_PICTURES = {"\x7f": "␡", "\x85": "␤", "\u2028": "␤", "\u2029": "¶"}


def _stand_in(match: re.Match[str]) -> str:
    code = ord(match[0])
    if code < 0x20:
        return chr(_CONTROL_PICTURES + code)
    return _PICTURES.get(match[0], "\ufffd")


def _replace_unsafe(replacement: Callable[[re.Match[str]], str], text: str) -> str:
    """Most text is safe and nearly all ASCII. Taking that out first is several times as fast as searching it."""
    if len(text) <= _SHORT and text.isprintable():
        return text
    if len(text) > _SHORT:
        rest = text.encode("utf-8", "surrogatepass").translate(None, _SAFE_ASCII).decode("utf-8", "surrogatepass")
        if not _UNSAFE.search(rest):
            return text
    return _UNSAFE.sub(replacement, text)


def safe(text: str) -> str:
    """Replace what a terminal would act on, one character for one, so offsets still hold."""
    return _replace_unsafe(_stand_in, text)


def safe_line(text: str, limit: int | None = None) -> str:
    """Like `safe`, on one line, and cut with an ellipsis to `limit` characters."""
    if limit is not None and len(text) > limit:
        text = text[: max(limit - 1, 0)] + "…"
    return safe(text).replace("\n", "␊").replace("\t", "␉")


def without_terminal_codes(text: str) -> str:
    """Make a program's output plain: no colours, no moves of the cursor, and only the last state of a progress line."""
    lines = _TERMINAL_CODE.sub("", text).split("\n")
    return "\n".join(line.rstrip("\r").rpartition("\r")[2] for line in lines)


def safe_in_page(text: str) -> str:
    """Like `safe`, for HTML. Line separators stay, and a character with no picture is named, so offsets may move."""

    def stand_in(match: re.Match[str]) -> str:
        if match[0] in "\u2028\u2029":
            return match[0]
        return f"⟨U+{ord(match[0]):04X}⟩" if (picture := _stand_in(match)) == "\ufffd" else picture

    return _replace_unsafe(stand_in, text)


def escape_in_json(document: str) -> str:
    """Spell the same characters as \\u escapes, which leaves a JSON document's meaning alone."""
    return _replace_unsafe(lambda match: f"\\u{ord(match[0]):04x}", document)
