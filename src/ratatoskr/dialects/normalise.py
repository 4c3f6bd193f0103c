"""What looks as if it differs from one run of an application to the next, and how to take it out.

These patterns guess, so they serve only hints, such as which turns to pair or whether a prompt has a clock in it. They
never decide whether two requests are the same: `timeline/comparison` does that, by evidence.

- `without_volatile_text` is for prose, such as a system prompt. It takes out dates, times, UUIDs and temporary paths.
- `without_generated_keys` and `without_generated_ids` are for what a server made up: events, error text and paths.
"""

import re
from functools import lru_cache

from ratatoskr.core.jsontext import Json

_BLANK = "\0"  # stands in for whatever was taken out
_UUID = r"[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}"

_MONTH = r"(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)[a-z]{0,6}\.?"
_WEEKDAY = r"(?:(?:Mon|Tue|Wed|Thu|Fri|Sat|Sun)[a-z]{0,6},? )?"
_CLOCK = r"\d\d?:\d\d(?::\d\d(?:[.,]\d+)?)?(?: ?[AaPp][Mm]\b)?(?:Z|[+-]\d\d:?\d\d)?"
_DATES = (
    r"\d{4}[-/]\d\d?[-/]\d\d?",
    r"\d\d?[/.]\d\d?[/.]\d{4}",
    rf"{_MONTH} +\d\d?(?:st|nd|rd|th)?(?:,? \d{{4}})?",
    rf"\d\d?(?:st|nd|rd|th)? {_MONTH}(?:,? \d{{4}})?",
)
_UNIX_TIME = r"(?:1[5-9]|2[01])\d{8}(?:\d{3}|\.\d+)?\b"  # in seconds or milliseconds
_TEMPORARY_PATH = r"(?<![\w/])(?:/private)?(?:/tmp(?:/pytest-of-[\w.-]+/pytest-\d+)?|/var/folders/\w+/\w+/T)/[\w.-]+"
_VOLATILE_TEXT = re.compile(
    rf"\b(?:{_WEEKDAY}(?:{'|'.join(_DATES)})(?:[T ]{_CLOCK})?|{_CLOCK}|{_UUID}|{_UNIX_TIME})|{_TEMPORARY_PATH}"
)
# That pattern is slow, and most of a prompt cannot match it. Each match has one of these near its start.
_HINT = re.compile(r"[\d/-](?:(?<=\d)|tmp|var/folders|[a-fA-F]{4}-)")
_LONGEST_BEFORE_A_HINT = 32  # characters, as in "Wednesday, September"


def without_volatile_text(text: str) -> str:
    """The text with a fixed stand-in for each date, time, UUID and temporary path."""
    return "\n".join(map(_line_without_volatile_text, text.split("\n")))


def _line_without_volatile_text(line: str) -> str:
    if not (hint := _HINT.search(line)):
        return line
    start = max(len(line[: hint.start()].rstrip()) - _LONGEST_BEFORE_A_HINT, 0)
    return line[:start] + _VOLATILE_TEXT.sub(_BLANK, line[start:])


# The patterns from here on are left for `re` to compile on first use, as most commands need none of them.
_REMEMBERED_KEYS = 4096


def plain_number(value: Json) -> Json:
    """1 for 1.0, since a client in another language may write either. Any other value is returned as it is."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


@lru_cache(_REMEMBERED_KEYS)
def _key_is(pattern: str, key: str) -> bool:
    return bool(re.search(pattern, key))


# What lies under these keys is the tool's own, where an `order_id` is data like any other.
TOOL_DATA = ("arguments", "args", "input", "parameters", "input_schema", "inputSchema")

_GENERATED_KEY = (
    r"\A(?:(?!model)(?:\w+_)?(?:ids?|uuid|at|ts|timestamp|duration|ms|signature|fingerprint)"
    r"|(?!model)\w*[a-z](?:Ids?|ID|At|Time|Timestamp|Ms|Signature)"
    r"|created|time|timings|obfuscation|encrypted_content|sequence_number|progressToken)\Z"
)
_GENERATED_ID = (
    rf"{_UUID}|\b[0-9a-f]{{24,}}\b"
    r"|\b(?:req|msg|resp|call|toolu|chatcmpl)[_-][A-Za-z0-9]{8,}"
    r"|\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d[\d.:+Z-]*"
)
_ID_IN_PATH = r"(/(?:session|conversation|thread|run|response|task|turn|chat)s/)[^/:]+"


def is_generated_key(key: str) -> bool:
    """Whether a member of this name holds an id, a time or a signature."""
    return _key_is(_GENERATED_KEY, key)


def without_generated_keys(value: Json) -> Json:
    """The value without the members whose keys name an id, a time or a signature."""
    if isinstance(value, list):
        return list(map(without_generated_keys, value))
    if not isinstance(value, dict):
        return value
    return {
        key: inner if key in TOOL_DATA and isinstance(inner, dict) else without_generated_keys(inner)
        for key, inner in value.items()
        if not is_generated_key(key)
    }


def without_generated_ids(text: str) -> str:
    """The text with `{id}` for each id and timestamp. Unlike the stand-in above, that is fit to be shown."""
    return re.sub(_GENERATED_ID, "{id}", text)


def path_without_ids(path: str) -> str:
    """For example, `/threads/{id}/runs` for `/threads/42/runs`."""
    return re.sub(_ID_IN_PATH, r"\1{id}", without_generated_ids(path))
