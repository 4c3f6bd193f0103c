"""What differs from one run of an application to the next, and how to take it out of a text or a JSON value.

Every such pattern is in this file. There are three sets, for three jobs:

- `without_volatile_text` is for prose, such as a system prompt. It takes out dates, times, UUIDs and temporary paths.
- `without_volatile_values` is for requests. It does that to each string, and also judges a value by its key.
- `without_generated_keys` and `without_generated_ids` are for what a server made up: events, error text and paths.

`timeline/comparison.py` says which of them each comparison of two requests uses.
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
_ID_KEY = r"(?:^|[_-])(?:id|uuid|nonce)$|[a-z]I[dD]$"
_TIME_KEY = r"(?:time|stamp|[_-]at|[a-z]At|_ms|[a-z]Ms|duration|elapsed)$"
_SETTING_KEY = r"(?i)^(?:model|voice)(?:_?id)?$|version$"  # a date or an id here is a choice
_GENERATED_VALUE = r"(?=.*(?:\d|[a-z][A-Z]))[\w.:-]{12,}"
_VOLATILE_IN_A_REQUEST = (
    r"(?<![0-9a-zA-Z])[0-9a-f]{8}(?:-?[0-9a-f]{4}){3}-?[0-9a-f]{12}\b"  # a UUID after a prefix, or without dashes
    r"|\b\d+\.\d+ ?(?:ms|s|secs?|seconds)\b"  # how long a tool took
    r"|(?<=\b[Ii][Dd]: )[0-9a-f]{6,}\b"
    r"|(?<=/)(?:[\w-]+\.[A-Za-z0-9]{6}(?:[A-Za-z0-9]{4})?(?=/)|\.?tmp\.?\w{6,10}\b)"  # as mktemp names a folder
)
_EARLIEST_UNIX_TIME = 1e9
_REMEMBERED_KEYS = 4096


def without_volatile_values(value: Json, key: str, *, keep_previous: bool) -> Json:
    """A part of a request, which was found under `key`, with a fixed stand-in for each time and id.

    With `keep_previous`, the id of the reply that the request continues is left as it is.
    """
    if isinstance(value, dict):
        return {
            name: without_volatile_values(inner, name, keep_previous=keep_previous) for name, inner in value.items()
        }
    if isinstance(value, list):
        return [without_volatile_values(inner, "", keep_previous=keep_previous) for inner in value]
    if isinstance(value, str):
        return value if keep_previous and key.startswith("previous") else _normalised_string(value, key)
    if type(value) in (int, float):
        return _normalised_number(value, key)
    return value


def plain_number(value: Json) -> Json:
    """1 for 1.0, since a client in another language may write either. Any other value is returned as it is."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _normalised_string(text: str, key: str) -> str:
    if _key_is(_SETTING_KEY, key):
        return text
    if _key_is(_ID_KEY, key) and re.fullmatch(_GENERATED_VALUE, text):
        return _BLANK
    return _normalised_request_text(text)


def _normalised_number(number: float, key: str) -> Json:
    could_be_a_time = isinstance(number, float) or number > _EARLIEST_UNIX_TIME
    return _BLANK if could_be_a_time and _key_is(_TIME_KEY, key) else plain_number(number)


@lru_cache(maxsize=64)
def _normalised_request_text(text: str) -> str:
    return re.sub(_VOLATILE_IN_A_REQUEST, _BLANK, without_volatile_text(text))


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
