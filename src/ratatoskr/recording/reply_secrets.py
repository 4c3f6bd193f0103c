"""Decide what is a secret in the text of a reply.

It is what would be masked in a request, or a value that the recorder already knows. Replies are judged a little more
strictly than requests. An application sends a reply's text on in its next request, and a rerun matches only if what
was masked in the one is masked in the other. So a secret that is found here is learnt, and samples are left alone.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from string import ascii_letters, digits

from ratatoskr.core.credentials import names
from ratatoskr.core.credentials.detector import is_jwt, keys_in
from ratatoskr.core.credentials.documents import has_a_hint
from ratatoskr.core.credentials.encoded import ALPHABET, has_wrapped_lines, in_encoded, open_run_length
from ratatoskr.core.credentials.found import JSON_ESCAPE, Credential, Finder, in_bytes, merged, shifted, under_escapes
from ratatoskr.core.credentials.known import SHORTEST_KEY, KnownValues
from ratatoskr.core.credentials.requests import in_body, in_header, in_log
from ratatoskr.core.credentials.shapes import SHAPE_HINTS, has_a_shape_hint
from ratatoskr.core.credentials.text import REACH_OF_A_NAME, Strictness, in_text, is_quoted_as_a_password
from ratatoskr.core.records import Level

_HEADER_LINE = re.compile(r"(?m)^([\w-]{1,100})[ \t]*:[ \t]*([^\r\n]+)")
_DATA_FIELD = re.compile(r"\s*(?:data:\s*)?")
_MODELS_TOKEN = re.compile(r'"(?:decoded_)?token"\s*:\s*"\Z')
_ESCAPED_ASCII = re.compile(r"\\u00[2-7]")  # Go and .NET write & and + this way
_NAME_AND_START = re.compile(
    r"(?i:key|token|secret|passw[a-z]+|bearer)[\\\"'`*]{0,3}[ =:]{1,4}[\\\"'`*]{0,3}[\w-]*\d\S*\Z"
    r"|(?i:password)[\\\"'`*]{0,3} ?[=:] ?\S+\Z"
)
_HINT_IN_BROKEN_JSON = re.compile(r"(?i)pat|pw|sig|code|%")  # it is searched by names that have no usual hint
_KEY_CHARACTERS = ascii_letters + digits + "_.-"
_ENOUGH_OF_A_KEY = 12  # characters, which is more than the keys of one vendor have in common
_ENOUGH_OF_A_SHAPE = 16  # characters, by which a key that is cut short is told from its prefix alone
_AS_A_LOGIN = '{"auth":'


def in_prose(text: str) -> Iterator[Credential]:
    return in_text(text, Strictness.PROMPT)


def in_event(line: str) -> Iterator[Credential]:
    start = next(_DATA_FIELD.finditer(line)).end()
    return shifted(in_body(line[start:]), start)


def in_refusal(body: str) -> Iterator[Credential]:
    """A server that turns a key down may quote it in a sentence."""
    yield from in_event(body)
    yield from in_text(body, Strictness.REPLY)


def in_login(body: str) -> Iterator[Credential]:
    """In the answer to a login, any random value is a credential, unless its name says that it is an id or the like."""
    yield from in_event(body)
    if body.startswith(("{", '"')):
        yield from shifted(in_body(f"{_AS_A_LOGIN}{body}}}"), -len(_AS_A_LOGIN))
    if names.is_generated(token := body.strip().strip('"')):
        yield Credential(body.index(token), body.index(token) + len(token), token)


def in_raw_http(text: str) -> Iterator[Credential]:
    """Search bytes that could not be read as HTTP, and so may hold a head."""
    for line in _HEADER_LINE.finditer(text):
        yield from shifted(in_header(line[1], line[2]), line.start(2))
    yield from in_log(text)


class ReplySecrets:
    """Finds the secrets in the texts of one reply. `learn` adds a value to those that are `known`."""

    def __init__(self, known: Sequence[KnownValues], learn: Callable[[Credential], object]) -> None:
        self.has_failed = False  # an error is the one place where a plain word is likely to be the key
        self._known, self._learn = known, learn
        self._own: set[str] = set()  # the values that this reply was the first to show

    def find(
        self, data: bytes, detect: Finder, *, is_whole: bool, is_escaped: bool = False, short_ones: bool = False
    ) -> list[Credential]:
        """The secrets in `data`, with their spans in bytes. Unless it `is_whole`, the last one may yet grow."""

        def search(text: str) -> list[Credential]:
            found = _likely(detect, text, short_ones=short_ones, is_whole=is_whole)
            found += in_encoded(text if is_whole else text.rstrip(ALPHABET), self._in_decoded)
            if is_whole:
                found += _key_cut_short(text)
            for credential in found:
                if not self._is_known(credential.value):
                    self._own.add(credential.value)
                if is_whole or credential.end < len(text):
                    self._learn(credential)
            if _ESCAPED_ASCII.search(text):
                found += under_escapes(text, JSON_ESCAPE, lambda plain: self._known_in(plain, is_whole=False))
            return [*found, *self._known_in(text, is_whole=is_whole)]

        text = data.decode("utf-8", "surrogateescape")
        found = under_escapes(text, JSON_ESCAPE, search) if is_escaped else search(text)
        return list(in_bytes(text, merged(found))) if found else []

    def _in_decoded(self, text: str) -> list[Credential]:
        return [*_likely(in_body, text, short_ones=True), *self._known_in(text, is_whole=False)]

    def may_hold_a_key(self, data: bytes) -> bool:
        """A quick test that is false only if `data` holds no key of a known shape and no known value."""
        return has_a_shape_hint(data) or self._may_hold_a_known_value(
            data.decode("utf-8", "surrogateescape"), is_growing=False
        )

    def is_harmless(self, text: str, *, is_json: bool) -> bool:
        """A quick test that is true only if a text holds no secret, and does not end in the start of one."""
        if has_a_hint(text) or has_wrapped_lines(text) or (is_json and _HINT_IN_BROKEN_JSON.search(text)):
            return False
        return not self._may_hold_a_known_value(text, is_growing=True)

    def _may_hold_a_known_value(self, text: str, *, is_growing: bool) -> bool:
        for known in self._known:
            if known.may_begin_in(text, or_at_its_end=is_growing):
                return True
        return bool(_ESCAPED_ASCII.search(text))

    def open_length(self, text: str) -> int:
        """How many characters at the end of `text` may be the start of a secret."""
        word = text[len(text.rstrip(_KEY_CHARACTERS)) :]
        lengths = [open_run_length(text), *(known.begun_length(text) for known in self._known)]
        if word.startswith(SHAPE_HINTS):
            lengths.append(len(word))
        if named := _NAME_AND_START.search(text[-80:]):
            lengths.append(len(named[0]))
        return max(lengths)

    def lies_across(self, before: str, after: str) -> bool:
        """Whether a secret begins in one text, and goes on in the other."""
        text = before + after
        if self.open_length(text) > len(after):
            return True
        found = [*_likely(in_prose, text, short_ones=False), *self._known_in(text, is_whole=False)]
        return any(credential.start < len(before) < credential.end for credential in found)

    def seriousness(self, value: str) -> Level | None:
        """How much it matters that a reply holds this, or None if hiding it is enough. Signed URLs carry JWTs."""
        if self._is_known(value) and value not in self._own:
            return "warning"
        if any(keys_in(value)):
            return "info" if is_jwt(value) else "warning"
        return None

    def _is_known(self, value: str) -> bool:
        return any(value in known for known in self._known)

    def _known_in(self, text: str, *, is_whole: bool) -> Iterable[Credential]:
        found = [beginning for known in self._known for beginning in known.beginnings(text)]
        for start, end, value, is_all_there in found:
            if not (names.is_distinctive(value) or (self.has_failed and len(value) >= SHORTEST_KEY)):
                before, after = text[max(start - REACH_OF_A_NAME, 0) : start], text[end : end + 1]
                if is_all_there and is_quoted_as_a_password(before, after):
                    yield Credential(start, end, value)
            elif is_all_there:
                yield Credential(start, end, value)
            elif end - start >= min(_ENOUGH_OF_A_KEY, len(value) // 2):
                # It was cut short by the end of the reply, of a string, or by a server that quotes only its start.
                if end == len(text) and is_whole:
                    self._own.add(text[start:end])
                    self._learn(cut := Credential(start, end, text[start:end]))
                    yield cut
                elif text.startswith(('"', "...", "…"), end):
                    yield Credential(start, end, text[start:end])


def _key_cut_short(text: str) -> list[Credential]:
    """The start of a key of a known shape, if the text ends in one."""
    word = text[len(text.rstrip(_KEY_CHARACTERS)) :].rstrip(".")
    is_one = len(word) >= _ENOUGH_OF_A_SHAPE and word.startswith(SHAPE_HINTS) and names.is_generated(word)
    start = text.rfind(word)
    return [Credential(start, start + len(word), word)] if is_one and not names.is_sample(word) else []


def _likely(detect: Finder, text: str, *, short_ones: bool, is_whole: bool = False) -> list[Credential]:
    """Without `short_ones`, a value that could be a word counts only as a password, and only once it has ended."""
    last = len(text) + 1 if is_whole else len(text.rstrip(" \t"))

    def is_a_password(found: Credential) -> bool:
        before = text[max(found.start - REACH_OF_A_NAME, 0) : found.start]
        return found.end < last and names.speaks_of_a_password(before)

    real = (found for found in detect(text) if not _is_a_sample(found, text))
    return [found for found in real if short_ones or names.is_distinctive(found.value) or is_a_password(found)]


def _is_a_sample(credential: Credential, text: str) -> bool:
    value = credential.value
    if _MODELS_TOKEN.search(text, max(credential.start - 24, 0), credential.start):  # as in a list of probabilities
        return not names.is_generated(value) or names.is_sample(value)
    return names.is_placeholder(value) or names.is_stock(value) or names.is_sample(value)
