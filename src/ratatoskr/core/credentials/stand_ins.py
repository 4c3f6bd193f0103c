"""Find the variables that hold keys, and make up harmless values that a client will take in their place."""

import base64
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from ratatoskr.core.credentials import names
from ratatoskr.core.credentials.shapes import SHAPE_HINTS
from ratatoskr.core.records import KeyVariables

_JWT_START = "eyJ"
_PREFIXES = (_JWT_START, *(hint for hint in SHAPE_HINTS if hint.endswith(("-", "_"))))
_ONE_WORD = re.compile(r"[\w+/=.~:|-]+", re.ASCII)
_SURELY_A_KEY = re.compile(r"(?i)api_?key|token$|secret")
# A rerun cannot stand in for a database or decrypt a file, so the program needs these as they are.
_NOT_FOR_HTTP = re.compile(
    r"(?i)crypt|cipher|fernet|(?:^|_)(?:salt|db|database|postgres|mysql|mongo\w*|redis|kafka)(?:_|$)"
)
_DOTENV_FILES = (".env", ".env.local")
_DOTENV_LINE = re.compile(r"""(?m)^[ \t]*(?:export[ \t]+)?(\w+)[ \t]*=[ \t]*["']?([^\s"']+)""")
_COVERED_TOKEN = re.compile(rb'(?i)("\w{0,40}(?:token|jwt)"\s*:\s*")(\[masked\]\*{80,})')
_JWT_SECONDS, _JWT_LENGTH = 3600, 160


def may_hold_a_key(name: str) -> bool:
    """Whether a variable of this name may be given a stand-in."""
    if not name.isidentifier() or name.startswith("RATATOSKR_"):
        return False
    if names.may_name_a_password(name) or _NOT_FOR_HTTP.search(name):
        return False
    return names.is_secret_name(name) or names.is_telling_name(name)


def key_variables(environment: Mapping[str, str]) -> list[KeyVariables]:
    """The variables that hold a key, grouped by key. Those of a `.env` file count, since the program may load it."""
    by_value: dict[str, list[str]] = {}
    for name, value in sorted(with_dotenv(environment).items()):
        if may_hold_a_key(name) and _is_a_key(name, value):
            by_value.setdefault(value, []).append(name)
    return [
        KeyVariables(group, next((prefix for prefix in _PREFIXES if value.startswith(prefix)), ""))
        for value, group in by_value.items()
    ]


def _is_a_key(name: str, value: str) -> bool:
    if not _ONE_WORD.fullmatch(value) or names.is_something_else(value) or value.startswith(("/", "./", "../", "~/")):
        return False
    return names.is_generated(value) or bool(_SURELY_A_KEY.search(name) and names.is_distinctive(value))


def with_dotenv(environment: Mapping[str, str]) -> dict[str, str]:
    """The variables that a program has once it has loaded the `.env` files of the working folder."""
    found: dict[str, str] = {}
    for path in filter(Path.is_file, map(Path, _DOTENV_FILES)):
        with suppress(OSError):
            found |= _DOTENV_LINE.findall(path.read_text("utf-8-sig", "replace"))
    return {**found, **environment}


def stand_in_key(number: int, prefix: str = "") -> str:
    """A value that looks like a key, so that it is masked wherever the real one was."""
    if prefix == _JWT_START:
        return _stand_in_jwt(_JWT_LENGTH + 4 * number)
    return f"{prefix if prefix in _PREFIXES else ''}not-a-real-key-{number:04}-a1b2c3"


def with_readable_tokens(body: bytes) -> bytes:
    """A JSON reply in which each long masked token is a JWT of the same length, since a client may decode it."""
    return _COVERED_TOKEN.sub(lambda found: found[1] + _stand_in_jwt(len(found[2])).encode(), body)


def _stand_in_jwt(length: int) -> str:
    header, claims = _base64('{"alg":"HS256"}'), f'{{"sub":"masked","exp":{int(time.time()) + _JWT_SECONDS}}}'
    # Spaces pad the claims until the signature has a length that base64 can have.
    starts = (f"{header}.{_base64(claims + ' ' * spaces)}." for spaces in range(3))
    return next(start for start in starts if (length - len(start)) % 4 != 1).ljust(length, "A")


def _base64(text: str) -> str:
    return base64.urlsafe_b64encode(text.encode()).decode().rstrip("=")
