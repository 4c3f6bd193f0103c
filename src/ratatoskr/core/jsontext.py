"""JSON as real servers send it, read tolerantly and written validly."""

import gc
import json
import math
import re
from typing import Any, TypeAlias

import msgspec

from ratatoskr.core.limits import MAX_JSON_DEPTH
from ratatoskr.core.safetext import escape_in_json

Json: TypeAlias = Any
JsonObject: TypeAlias = dict[str, Any]

# A regular expression for what lies between the quotes of a JSON string, for code that needs to know where values are.
STRING_CONTENT = r'[^"\\]*+(?:\\.[^"\\]*+)*+'

_START_OF_JSON = re.compile(r'[ \t\r\n]*+(?:[-\d"\[{]|true|false|null|NaN|Infinity)')
_decode = msgspec.json.Decoder().decode


class TooDeep(ValueError):
    def __init__(self) -> None:
        super().__init__(f"JSON nested deeper than {MAX_JSON_DEPTH} levels")


def loads_strict(data: bytes | str) -> Json:
    """Parse standard JSON in valid UTF-8, or raise ValueError."""
    try:
        value = _decode(data)
    except RecursionError:
        raise TooDeep from None
    except msgspec.MsgspecError as error:
        raise ValueError(str(error)) from None
    _check_depth(value, len(data))
    return value


def loads(data: bytes | str) -> Json:
    """Also accept lone surrogates, bad UTF-8, NaN and 1e999. The last two become strings."""
    try:
        return loads_strict(data)
    except TooDeep:
        raise
    except ValueError:
        text = data if isinstance(data, str) else data.decode("utf-8-sig", "replace")
    try:
        value = json.loads(text, parse_constant=str, parse_float=_finite_or_text)
    except RecursionError:
        raise TooDeep from None
    _check_depth(value, len(text))
    return value


def loads_or(data: bytes | str, default: Json = None) -> Json:
    if isinstance(data, str) and not _START_OF_JSON.match(data):  # much of what is tried is prose, and failing is slow
        return default
    try:
        return loads(data)
    except ValueError:
        return default


def value_or_text(body: bytes) -> Json:
    """A body's JSON, or its text if it is not JSON."""
    return loads_or(body, body.decode("utf-8", "replace"))


def dumps(value: Json, *, indent: int | None = None, compact: bool = False) -> str:
    """Valid JSON that is also safe to print to a terminal. Structs become objects."""
    separators = (",", ":") if compact else None
    fields = msgspec.structs.asdict
    return escape_in_json(
        json.dumps(value, ensure_ascii=False, indent=indent, separators=separators, allow_nan=False, default=fields)
    )


def as_object(value: Json) -> JsonObject:
    return value if isinstance(value, dict) else {}


def as_list(value: Json) -> list[Json]:
    return value if isinstance(value, list) else []


def as_text(value: Json) -> str:
    return value if isinstance(value, str) else ""


def as_count(value: Json) -> int | None:
    return value if type(value) is int else None


def display(value: Json, *, indent: int | None = None) -> str:
    """A string as itself, anything else as JSON."""
    return value if isinstance(value, str) else dumps(value, indent=indent)


def _finite_or_text(literal: str) -> float | str:
    number = float(literal)
    return number if math.isfinite(number) else literal


def _check_depth(value: Json, size: int) -> None:
    if size <= 2 * MAX_JSON_DEPTH:
        return
    level = [value]
    for _ in range(MAX_JSON_DEPTH):
        if not (level := gc.get_referents(*level)):  # the members of each container, at the speed of C
            return
    if any(isinstance(member, dict | list) for member in level):
        raise TooDeep
