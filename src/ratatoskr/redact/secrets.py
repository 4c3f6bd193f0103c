"""What counts as a secret, and what stands in for one."""

import os
import re
from collections.abc import Iterator, Sequence
from itertools import takewhile
from operator import eq

from msgspec import Struct

from ratatoskr.credentials.detector import MASK, is_placeholder, is_secret_field, is_secret_name
from ratatoskr.credentials.text import credentials_in
from ratatoskr.dialects.vendors import ACCOUNT_HEADERS
from ratatoskr.errors import RatatoskrError
from ratatoskr.redact.spelling import stand_in_for

KEY, CREDENTIAL, EMAIL, ACCOUNT = "key", "credential", "e-mail address", "account id"

# Letters of scripts that are written without spaces would pull a whole sentence into the address.
_LETTER = r"A-Za-z0-9\u00c0-\u052f"
_EMAIL = re.compile(rf"[{_LETTER}_][{_LETTER}_.%+'-]{{0,63}}@(?:[{_LETTER}-]{{1,63}}\.){{1,8}}[A-Za-z]{{2,24}}")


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
        is_account = name.lower() in ACCOUNT_HEADERS
        if (is_account or is_secret_field(name, text)) and not (is_placeholder(text) or MASK.search(text)):
            yield 0, len(text), ACCOUNT if is_account else CREDENTIAL
        if len(text) < SHORTEST_BY_VALUE:
            return
        for value, variable in self._environment.items():
            if value in text:
                yield text.index(value), text.index(value) + len(value), variable
        found = list(credentials_in(text))
        yield from ((start, end, KEY if is_key else CREDENTIAL) for start, end, is_key in found)
        password_ends = {credential.end for credential in found}
        for match in _EMAIL.finditer(text) if "@" in text else ():
            if text.index("@", match.start()) not in password_ends:
                yield *match.span(), EMAIL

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
                length = sum(takewhile(bool, map(eq, secret.value, text[start : start + len(secret.value)])))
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


def _compiled(pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except (re.error, OverflowError, RecursionError) as error:  # the pattern is not echoed: it may be the secret itself
        raise RatatoskrError(f"a --pattern is not a regular expression: {error}") from None


def _stand_in(value: str, number: int) -> str:
    """As long as `value`, and numbered so that different secrets stay different."""
    if re.fullmatch(r"[\d\s.+-]+", value, re.ASCII):  # a JSON number must remain one
        digits = iter(str(number).rjust(sum(map(str.isdigit, value)), "9"))
        stand_in = re.sub(r"\d", lambda _: next(digits), value)
        return stand_in if stand_in != value else re.sub(r"\d", "8", value)
    label = f"redacted{number}" if len(value) >= len(f"redacted{number}") else f"x{number}"
    return "".join(map(stand_in_for, value, label.ljust(len(value), "x")))
