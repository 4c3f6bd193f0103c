"""The sanitiser that all recorded text passes before a person sees it."""

import re

# C0 but tab and newline, DEL, C1, line separators, bidirectional overrides and lone surrogates.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_CONTROL_PICTURES = 0x2400


def _stand_in(match: re.Match[str]) -> str:
    code = ord(match[0])
    if code < 0x20:
        return chr(_CONTROL_PICTURES + code)
    return "␡" if code == 0x7F else "\ufffd"


def safe(text: str) -> str:
    """Replace what a terminal would act on, one character for one, so offsets still hold."""
    return _UNSAFE.sub(_stand_in, text)


def safe_line(text: str, limit: int | None = None) -> str:
    """Like `safe`, on one line, and cut with an ellipsis to `limit` characters."""
    if limit is not None and len(text) > limit:
        text = text[: max(limit - 1, 0)] + "…"
    return safe(text).replace("\n", "␊").replace("\t", "␉")


def escape_in_json(document: str) -> str:
    """Spell the same characters as \\u escapes, which leaves a JSON document's meaning alone."""
    return _UNSAFE.sub(lambda match: f"\\u{ord(match[0]):04x}", document)
