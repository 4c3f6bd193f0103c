"""What counts as a secret, and what stands in for one."""

import re
from collections.abc import Iterator, Sequence
from itertools import pairwise

from msgspec import Struct

from ratatoskr.core.credentials import names
from ratatoskr.core.credentials.detector import MASK, keys_in_environment
from ratatoskr.core.credentials.encoded import in_encoded
from ratatoskr.core.credentials.found import Credential, Form
from ratatoskr.core.credentials.known import KnownStarts
from ratatoskr.core.credentials.text import Strictness, in_text, in_value
from ratatoskr.core.errors import RatatoskrError
from ratatoskr.core.jsondiff import common_prefix_length
from ratatoskr.dialects.vendors import ACCOUNT_HEADERS
from ratatoskr.share.redact.views import stand_in_for

KEY, CREDENTIAL, EMAIL, ACCOUNT, ENCODED = "key", "credential", "e-mail address", "account id", "encoded value"

# Letters of scripts that are written without spaces would pull a whole sentence into the address.
_LETTER = r"A-Za-z0-9\u00c0-\u052f"
_MAILBOX_BACKWARDS = re.compile(rf"[{_LETTER}_.%+'-]{{0,63}}[{_LETTER}_]")
_DOMAIN = re.compile(rf"@(?:[{_LETTER}-]{{1,63}}\.){{1,8}}[A-Za-z]{{2,24}}")
_CUT_DOMAIN = re.compile(rf"@[{_LETTER}.-]{{0,128}}\Z")
_STAND_IN = re.compile(r"redacted\d+[x\W]*|x+\d*x*")

_SHORTEST_BY_VALUE = 6
_LONGEST_START = 64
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

    @property
    def is_replaced_everywhere(self) -> bool:
        """A short or stock value is replaced only where it is found, since it would also match ordinary text."""
        return len(self.value) >= _SHORTEST_BY_VALUE and not (self.kind == CREDENTIAL and names.is_stock(self.value))

    @property
    def is_key(self) -> bool:
        return self.kind == KEY or self.kind.startswith("$")


class Secrets:
    """Detects secrets in a text, keeps those that were found, and recognises them in any other."""

    def __init__(self, patterns: Sequence[str]) -> None:
        self.patterns = [_compiled(pattern) for pattern in patterns]
        self.known: dict[str, Secret] = {}
        self.matched: set[str] = set()  # the kinds that were seen, even for a value known as another
        self.parts_of_others: set[str] = set()  # the known values that lie within a longer one, as of `prepare`
        self._starts = KnownStarts({})
        self._environment = keys_in_environment()

    def detect(self, text: str, name: str = "") -> Iterator[tuple[int, int, str]]:
        """The span and kind of each secret in `text`, which is the value of the field or header `name`."""
        for number, pattern in enumerate(self.patterns, 1):
            yield from ((*match.span(), f"pattern {number}") for match in pattern.finditer(text) if match[0].strip())
        if name:
            yield from _by_name(name, text)
        if len(text) < _SHORTEST_BY_VALUE:
            return
        for value, variable in self._environment.items():
            if value in text:
                yield text.index(value), text.index(value) + len(value), f"${variable}"
        credentials = [found for found in in_text(text, Strictness.REPLY) if is_a_value(found.value)]
        for credential in credentials:
            yield credential.start, credential.end, KEY if credential.form is Form.KEY else CREDENTIAL
        if "@" in text:
            yield from _addresses(text, password_ends={credential.end for credential in credentials})
        yield from ((found.start, found.end, ENCODED) for found in in_encoded(text, self._in_decoded))

    def _in_decoded(self, text: str) -> Iterator[Credential]:
        for start, end, kind in self.detect(text):
            self.matched.add(kind)
            yield Credential(start, end, text[start:end])

    def learn(self, value: str, kind: str) -> Secret:
        self.matched.add(kind)
        if value not in self.known:
            self.known[value] = Secret(kind, value, _stand_in(value, len(self.known) + 1))
        return self.known[value]

    def prepare(self) -> None:
        """Make `recognise` find all that has been learnt so far."""
        wanted = (secret for secret in self.known.values() if secret.is_replaced_everywhere)
        self._starts = KnownStarts(
            {secret.value: _KEY_PREFIX if secret.is_key else _LONGEST_START for secret in wanted}
        )
        self.parts_of_others = {value for value, after in pairwise(sorted(self.known)) if after.startswith(value)}
        tails = "\0".join(value[1:] for value in self.known)
        self.parts_of_others.update(secret.value for _, _, secret in self.recognise(tails))

    def recognise(self, text: str) -> Iterator[tuple[int, int, Secret]]:
        """The span of each known secret in `text`, or of the start of a key that was cut short."""
        for start, least, values in self._starts.find(text):
            whole = [value for value in values if text.startswith(value, start)]
            for value in whole:
                yield start, start + len(value), self.known[value]
            if whole or not self.known[values[0]].is_key:
                continue
            for value in values:
                shared = common_prefix_length(value, text[start : start + len(value)])
                if shared >= least:
                    yield start, start + shared, self.known[value]


def _by_name(name: str, value: str) -> Iterator[tuple[int, int, str]]:
    if name.lower() in ACCOUNT_HEADERS and is_a_value(value):
        yield 0, len(value), ACCOUNT
    elif names.is_secret_field(name, value):
        yield from ((part.start, part.end, CREDENTIAL) for part in in_value(name, value) if is_a_value(part.value))


def _addresses(text: str, password_ends: set[int]) -> Iterator[tuple[int, int, str]]:
    """The e-mail addresses in a text. The `@` after a URL's password is not part of one."""
    for domain in _DOMAIN.finditer(text):
        sign = domain.start()
        mailbox = _MAILBOX_BACKWARDS.match(text[max(sign - 64, 0) : sign][::-1])
        if mailbox and sign not in password_ends:
            yield sign - mailbox.end(), domain.end(), EMAIL


def cut_address_start(text: str) -> int | None:
    """Where the e-mail address starts in the middle of which `text` ends, if it does."""
    if domain := _CUT_DOMAIN.search(text, max(len(text) - 129, 0)):
        sign = domain.start()
        if not _DOMAIN.match(text, sign) and (
            mailbox := _MAILBOX_BACKWARDS.match(text[max(sign - 64, 0) : sign][::-1])
        ):
            return sign - mailbox.end()
    return None


def is_a_value(text: str) -> bool:
    """Whether `text` is no mask, placeholder or stand-in from an earlier redaction."""
    return not (names.is_placeholder(text) or MASK.search(text) or _STAND_IN.fullmatch(text))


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
    label = label.ljust(len(value), "x")[: len(value)]
    return label if re.fullmatch(r"[\w.@+=-]+", value, re.ASCII) else "".join(map(stand_in_for, value, label))
