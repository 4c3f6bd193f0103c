"""Text that differs from one run of an application to the next: times, dates, UUIDs and temporary paths."""

import re

_MONTH = r"(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)[a-z]{0,6}\.?"
_WEEKDAY = r"(?:(?:Mon|Tue|Wed|Thu|Fri|Sat|Sun)[a-z]{0,6},? )?"
_CLOCK = r"\d\d?:\d\d(?::\d\d(?:[.,]\d+)?)?(?: ?[AaPp][Mm]\b)?(?:Z|[+-]\d\d:?\d\d)?"
_DATES = (
    r"\d{4}[-/]\d\d?[-/]\d\d?",
    r"\d\d?[/.]\d\d?[/.]\d{4}",
    rf"{_MONTH} +\d\d?(?:st|nd|rd|th)?(?:,? \d{{4}})?",
    rf"\d\d?(?:st|nd|rd|th)? {_MONTH}(?:,? \d{{4}})?",
)
_OTHERS = (
    _CLOCK,
    r"[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
    r"(?:1[5-9]|2[01])\d{8}(?:\d{3}|\.\d+)?\b",  # Unix time, in seconds or milliseconds
)
_VOLATILE = re.compile(
    rf"\b(?:{_WEEKDAY}(?:{'|'.join(_DATES)})(?:[T ]{_CLOCK})?|{'|'.join(_OTHERS)})"
    r"|(?<![\w/])(?:/private)?(?:/tmp(?:/pytest-of-[\w.-]+/pytest-\d+)?|/var/folders/\w+/\w+/T)/[\w.-]+"
)


def steadied(text: str) -> str:
    """The text with a fixed stand-in for each volatile piece."""
    return _VOLATILE.sub("\0", text)
