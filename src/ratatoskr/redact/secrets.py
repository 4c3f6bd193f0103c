"""What counts as a secret, and what stands in for one."""

import os
import re
from collections.abc import Iterator, Sequence
from functools import lru_cache

from msgspec import Struct

from ratatoskr.credentials.detector import KEY_SHAPE, is_secret_name
from ratatoskr.dialects.vendors import ACCOUNT_HEADERS
from ratatoskr.errors import RatatoskrError
from ratatoskr.redact.spelling import stand_in_for

KEY, CREDENTIAL, EMAIL, ACCOUNT = "key", "credential", "e-mail address", "account id"

_MORE_KEYS = re.compile(
    r"(?:github_pat_|glpat-|xox[abprs]-|[sr]k_(?:live|test)_|ya29\.|pplx-|nvapi-|tvly-|r8_|npm_|pypi-AgE)"
    r"(?=[\w-]{0,200}\d)[\w-]{20,}"
    r"|ASIA[A-Z0-9]{16}\b",
    re.ASCII,
)
_PRIVATE_KEY = re.compile(r"-----BEGIN [A-Z ]*PRIVATE KEY-----\s*([\w+/=\s]+[\w+/=])", re.ASCII)
# Letters of scripts that are written without spaces would pull a whole sentence into the address.
_LETTER = r"A-Za-z0-9\u00c0-\u052f"
_EMAIL = re.compile(rf"[{_LETTER}_][{_LETTER}_.%+'-]{{0,63}}@(?:[{_LETTER}-]{{1,63}}\.){{1,8}}[A-Za-z]{{2,24}}")
_BEARER = re.compile(r"\b(?:[Bb]earer|Basic) +((?=[\w.~+/-]{0,200}[\d=])[\w.~+/-]{12,}=*)", re.ASCII)
_URL_PASSWORD = re.compile(r"://[^/?#\s:@]{0,200}:([^/?#\s]{1,200})@")
_NAMED = re.compile(
    r"(?<![\w.-])([\w.-]{0,60}?(?:key|token|secret|passw(?:or)?d|pwd|passphrase|credentials?|cookie|sig(?:nature)?))"
    r"[\"'*`]{0,2}(?: ?[=:] ?| is:? )[\"'*`]{0,2}([^\s\"'`&;,{}<>\[\]()\\]*[^\s\"'`&;,{}<>\[\]()\\.*])",
    re.IGNORECASE | re.ASCII,
)
_NAMED_HINT = re.compile("key|token|secret|pass|pwd|credential|cookie|sig")
_PASSWORD_NAME = re.compile(r"pass|pwd|secret", re.IGNORECASE)
_PLACEHOLDER = re.compile(r"\[masked-\d+\]|^\$|\{\w+\}|^<|^(?:redacted\d+)?x*\d*$(?<=x)")

SHORTEST_BY_VALUE = 6  # a shorter one is replaced only where it is found, since it would also match ordinary text
_SHORTEST_KEY = 12
_KEY_PREFIX = 10  # so much of a key is replaced even where the rest is missing


class Secret(Struct):
    kind: str
    value: str
    stand_in: str

    @property
    def hint(self) -> str:
        """Enough to recognise it by, and never enough to use."""
        shown = 0 if self.kind == CREDENTIAL else min(len(self.value) // 5, 4)
        return f"{self.value[:shown]}… ({len(self.value)} characters)"


class Secrets:
    """Learns secrets from texts, then finds them again in any text."""

    def __init__(self, patterns: Sequence[str]) -> None:
        self.patterns = [_compiled(pattern) for pattern in patterns]
        self.known: dict[str, Secret] = {}
        self.matched: set[str] = set()  # the kinds that were seen, even for a value known as another
        self._by_value: re.Pattern[str] | None = None
        self._by_prefix: dict[str, list[Secret]] = {}
        # The recorder keeps no copy of a key that it masked, so only these can reveal an echo of one in a reply.
        self._environment = {
            value: f"${name}"
            for name, value in os.environ.items()
            if len(value) >= _SHORTEST_KEY and is_secret_name(name) and not value.startswith("/")
        }

    def detect(self, text: str, name: str = "") -> Iterator[tuple[int, int, str]]:
        """The span and kind of each secret in `text`, which is the value of the field or header `name`."""
        for number, pattern in enumerate(self.patterns, 1):
            yield from ((*match.span(), f"pattern {number}") for match in pattern.finditer(text) if match[0].strip())
        if name and (kind := _kind_by_name(name, text)):
            yield 0, len(text), kind
        if len(text) < SHORTEST_BY_VALUE:
            return
        for value, variable in self._environment.items():
            if value in text:
                yield text.index(value), text.index(value) + len(value), variable
        for shape in (KEY_SHAPE, _MORE_KEYS):
            yield from ((*match.span(), KEY) for match in shape.finditer(text))
        for hint, shape, kind in (("PRIVATE KEY", _PRIVATE_KEY, KEY), ("er ", _BEARER, KEY), ("Basic ", _BEARER, KEY)):
            if hint in text:
                yield from ((*match.span(1), kind) for match in shape.finditer(text))
        if "@" in text:
            passwords = list(_URL_PASSWORD.finditer(text))
            yield from ((*match.span(1), CREDENTIAL) for match in passwords if not _PLACEHOLDER.search(match[1]))
            signs = {match.end() - 1 for match in passwords}
            for match in _EMAIL.finditer(text):
                if text.index("@", match.start()) not in signs:
                    yield *match.span(), EMAIL
        if _NAMED_HINT.search(text.lower()):
            for match in _NAMED.finditer(text):
                if _is_credential_in_prose(match[1], match[2]):
                    yield *match.span(2), CREDENTIAL

    def learn(self, value: str, kind: str) -> Secret:
        self.matched.add(kind)
        if value not in self.known:
            self.known[value] = Secret(kind, value, _stand_in(value, len(self.known) + 1))
            self._by_value = None
        return self.known[value]

    def recognise(self, text: str) -> Iterator[tuple[int, int, Secret]]:
        """The span of each known secret in `text`, or of the start of a key that was cut short."""
        search = (self._by_value or self._compile()).search
        at = 0
        while match := search(text, at):
            start = match.start()
            for secret in self._by_prefix[match[0]]:
                length = _shared(secret.value, text, start)
                is_key = secret.kind == KEY or secret.kind.startswith("$")
                if length == len(secret.value) or (is_key and length >= _KEY_PREFIX):
                    yield start, start + length, secret
            at = start + 1

    def _compile(self) -> re.Pattern[str]:
        self._by_prefix = {}
        for secret in self.known.values():
            if len(secret.value) >= SHORTEST_BY_VALUE:
                self._by_prefix.setdefault(secret.value[:SHORTEST_BY_VALUE], []).append(secret)
        self._by_value = re.compile("|".join(map(re.escape, self._by_prefix)) or "(?!)")
        return self._by_value


def _shared(value: str, text: str, start: int) -> int:
    return next((at for at, character in enumerate(value) if not text.startswith(character, start + at)), len(value))


def _compiled(pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except (re.error, OverflowError, RecursionError) as error:  # the pattern is not echoed: it may be the secret itself
        raise RatatoskrError(f"a --pattern is not a regular expression: {error}") from None


@lru_cache(4096)
def _names_a_secret(name: str) -> bool:
    return is_secret_name(name)


def _kind_by_name(name: str, value: str) -> str | None:
    if name.lower() in ACCOUNT_HEADERS:
        return ACCOUNT if value.strip() else None
    if not _names_a_secret(name) or not value.strip() or _PLACEHOLDER.search(value):
        return None
    if name.lower() in ("key", "signature", "sig"):  # a map's key, or the signature of a model's thinking
        return None
    return CREDENTIAL if _PASSWORD_NAME.search(name) or _looks_random(value) else None


def _is_credential_in_prose(name: str, value: str) -> bool:
    if not _names_a_secret(name) or _PLACEHOLDER.search(value):
        return False
    if _PASSWORD_NAME.search(name):  # but "the password is wrong" gives none away
        return len(value) >= 4 and not value.isalpha()
    return _looks_random(value)


def _looks_random(value: str) -> bool:
    """Tells an access token from a model's token, which is often in a field of the same name."""
    return len(value) >= _SHORTEST_KEY and not value[0].isspace() and bool(re.search(r"\d|[a-z][A-Z]", value))


def _stand_in(value: str, number: int) -> str:
    """As long as `value`, and numbered so that different secrets stay different."""
    if re.fullmatch(r"[\d\s.+-]+", value, re.ASCII):  # a JSON number must remain one
        digits = iter(str(number).rjust(sum(map(str.isdigit, value)), "9"))
        stand_in = re.sub(r"\d", lambda _: next(digits), value)
        return stand_in if stand_in != value else re.sub(r"\d", "8", value)
    label = f"redacted{number}" if len(value) >= len(f"redacted{number}") else f"x{number}"
    return "".join(map(stand_in_for, value, label.ljust(len(value), "x")))
