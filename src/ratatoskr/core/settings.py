"""Read hand-written settings, such as a profile or a script, and name a mistake by its key and reason."""

import json
import re
import tomllib
from collections.abc import Iterable
from difflib import get_close_matches
from typing import Any, Literal, TypeVar, get_args, get_origin

import msgspec

from ratatoskr.core.errors import RatatoskrError

_WORDS = {
    "str": "a string",
    "int": "an integer",
    "float": "a number",
    "bool": "a boolean",
    "object": "a table",
    "array": "a list",
}
_T = TypeVar("_T")


class Mistake(Exception):
    def __init__(self, key: str, reason: str) -> None:
        self.key = key.lstrip(".")
        super().__init__(f"{self.key}: {reason}")


def parse_toml(source: str, location: str, *, expected: str = "") -> dict[str, Any]:
    """Parse TOML. The error names `location`, and says that it is not what was `expected`, such as "a prompt set"."""
    try:
        return tomllib.loads(source)
    except (ValueError, RecursionError) as error:  # an integer of too many digits is a plain ValueError
        problem = f"{location} is not {expected}" if expected else f"{location}: not valid TOML"
        raise RatatoskrError(f"{problem}: {error}") from None


def typed(value: object, kind: type[_T], key: str = "") -> _T:
    """Convert `value`, which was found at `key`, to a `kind`, or raise `Mistake`."""
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        reason, _, where = str(error).partition(" - at `$")
    where = where.removesuffix("`").replace("[...]", "")
    key += where
    if field := re.fullmatch(r"Object (contains unknown|missing required) field `(.*)`", reason, re.DOTALL):
        if field[1] == "missing required":
            raise Mistake(f"{key}.{field[2]}", "is missing")
        known = _type_at(kind, where).__struct_encode_fields__
        raise Mistake(f"{key}.{field[2]}", f"unknown key{hint(field[2], known)}")
    if reason.startswith("Invalid enum value"):
        raise Mistake(key, f"must be {' or '.join(map(json.dumps, get_args(_type_at(kind, where))))}, or left out")
    reason = (reason[0].lower() + reason[1:]).replace(" | null", "").replace(" | ", "` or `")
    raise Mistake(key, re.sub(r"`(\w+)`", lambda word: _WORDS.get(word[1], word[1]), reason))


def hint(word: str, known: Iterable[str]) -> str:
    known = sorted(known)
    close = get_close_matches(word, known, 1)
    return f"; did you mean {close[0]}?" if close else f"; expected one of {', '.join(known)}"


def _type_at(kind: Any, where: str) -> Any:
    for name in re.findall(r"\.(\w+)", where):
        kind = next(field.type for field in msgspec.structs.fields(kind) if field.encode_name == name)
        while get_origin(kind) not in (None, Literal):  # as in `list[Step] | None`
            kind = get_args(kind)[0]
    return kind
