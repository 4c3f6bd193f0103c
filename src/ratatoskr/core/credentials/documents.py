"""Find credentials in JSON by its structure. It is searched, not parsed: it may be cut short, and keeps its bytes."""

import re
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from enum import Enum, auto
from functools import lru_cache

from msgspec import Struct

from ratatoskr.core.credentials import names
from ratatoskr.core.credentials.formats import FORMAT_HINTS
from ratatoskr.core.credentials.found import (
    JSON_ESCAPE,
    Credential,
    Finder,
    Form,
    decoded,
    search_for,
    shifted,
    under_escapes,
)
from ratatoskr.core.credentials.shapes import SHAPE_HINTS
from ratatoskr.core.credentials.text import in_value, searchable

_TOKEN = re.compile(
    r'"(?P<first>[^"]*+)"?(?:\s*+:\s*+(?:"(?P<string>[^"]*+)"?|(?P<number>\d++)(?![.eE])|(?P<opening>[{\[]))?)?|[{}\[\]]'
)
_HINTS = (
    *names.NAME_HINTS,
    *SHAPE_HINTS,
    *FORMAT_HINTS,
    "@",
    "code=",
    "header",
    'env"',
    "grant_type",
    "redirect_uri",
    "-u",
)
_HINT_SEARCH = search_for({hint.replace("/", slash).lower() for hint in _HINTS for slash in ("/", r"\/")})
_REACH = 1024  # characters on each side of a hint in which a field may belong with it
_LONGEST_NAME = 100

_SETTINGS_NAME = re.compile(r"(?:^|_)(?:headers?|env|environment(?:_variables)?|env_vars|query_params)$")
_LOGIN_NAME = re.compile(r"(?:^|_)(?:o?auth\d?|authentication|authorization|credentials?)(?:_config)?$")
_KEYS_NAME = re.compile(
    r"(?:(?:api|access|secret|private|provider)_?key|(?:access|auth|api|bearer)_token|secret|password|cookie)s?$"
)
# Beside a credential, these describe it; so do the words of a JSON Schema.
_DESCRIBES = re.compile(
    r"(?:^|_)(?:type|kind|name|username|user|email|ids?|label|title|description|format|pattern|provider|model|scheme"
    r"|schemes|scopes?|in|location|header|prefix|method|mode|source|env|var|url|uri|endpoint|host|domain|path|file|region"
    r"|version|at|expires|site|status|required|enum|default|examples?|const|\$ref|\$schema|properties|items|of)$"
)
_ASSIGNMENT = re.compile(r"(?:--header=|-H|-e ?)?([\w.-]{1,100})(?:=|: ?)((?:[A-Za-z-]+ )?\S+|[^\s=]+=.*)")
_NAME_FIELDS = ("name", "key", "header", "header_name", "variable")
_VERB_FIELDS = ("type", "action", "op", "event", "method")
_LOGIN_VERBS = ("auth", "authenticate")
_LOGIN_VERB = re.compile(rf':\s*"(?:{"|".join(_LOGIN_VERBS)})"')
_WITH_NEIGHBOURS = ("value", "code", "assertion")
_OAUTH_FIELDS = ("grant_type", "code_verifier", "redirect_uri")


class Secrecy(Enum):
    """What the name of an object or list says of all that it holds."""

    NONE = auto()
    SETTINGS = auto()  # headers or variables: a name alone makes a credential
    LOGIN = auto()  # the same, and so does a random value
    KEYS = auto()  # every value is one


class _Container(Struct):
    name: str
    secrecy: Secrecy
    strings: dict[str, tuple[int, int]] = {}  # the spans of an object's string fields
    previous: str = ""  # the last string in a list
    count: int = 0


@lru_cache(4096)
def secrecy_of(name: str) -> Secrecy:
    name = names.snake_case(name)
    if _KEYS_NAME.search(name):
        return Secrecy.KEYS
    if _LOGIN_NAME.search(name):
        return Secrecy.LOGIN
    return Secrecy.SETTINGS if _SETTINGS_NAME.search(name) else Secrecy.NONE


def may_show_a_credential(path: Sequence[str], *, in_list: bool) -> bool:
    """Whether the value that these keys lead to can be a credential, though its own name does not say so."""
    is_special = bool(path) and (_role_of(path[-1]) in (*_WITH_NEIGHBOURS, "key") or names.is_password_name(path[-1]))
    return in_list or is_special or any(secrecy_of(name) is not Secrecy.NONE for name in path[:-1])


def is_oauth_secret(name: str, fields: Iterable[str]) -> bool:
    """Whether `name` is a grant among these `fields` of a token request. Elsewhere `code` is a program."""
    return name in ("code", "assertion") and any(field in _OAUTH_FIELDS for field in fields)


def has_a_hint(text: str) -> bool:
    """Without one, no search of JSON or of free text finds anything in `text`."""
    return bool(_HINT_SEARCH.find_matches_as_indexes(searchable(text)))


def has_a_login_verb(text: str) -> bool:
    """Whether some object may be a login, in which every random value is a credential."""
    return '"auth' in text and bool(_LOGIN_VERB.search(text))


def blank_escapes(text: str) -> str:
    """`text` with only those quotes left that begin or end a string, and nothing moved."""
    return text.replace("\\\\", "__").replace('\\"', "__") if "\\" in text else text


class JsonSearch:
    """One search of a text. `in_string` is given each string that may hold a credential, still escaped."""

    def __init__(self, text: str, in_string: Callable[[str], list[Credential]] = lambda string: []) -> None:
        self._text = text
        self._in_string = in_string
        self._hints = [start for _, start, _ in _HINT_SEARCH.find_matches_as_indexes(searchable(text))]
        self._open = [_Container("", Secrecy.NONE)]

    def __iter__(self) -> Iterator[Credential]:
        blank = blank_escapes(self._text) if self._hints else ""
        if (texts := self._texts_with_every_hint(blank)) is not None:
            for span in texts:
                yield from self._within(*span)
            return
        for token in self._tokens(blank):
            if token.start("first") >= 0:
                yield from self._field(token)
            elif token[0] in "{[":
                self._open.append(_Container(self._open[-1].name, self._open[-1].secrecy))
            else:
                yield from self._leave()
        while self._open[-1].strings or len(self._open) > 1:
            yield from self._leave()

    def _texts_with_every_hint(self, blank: str) -> list[tuple[int, int]] | None:
        """Usually every hint is in a field's value that is too long to be a name. Then the structure shows nothing."""
        spans, done = [], 0
        for hint in self._hints:
            if hint >= done:
                start, end = blank.rfind('"', done, hint) + 1, blank.find('"', hint)
                is_in_a_string = blank.count('"', done, hint) % 2 == 1
                is_a_value = blank[max(start - 16, 0) : start - 1].rstrip().endswith(":")
                if not (is_in_a_string and is_a_value and end - start > _LONGEST_NAME):
                    return None
                spans.append((start, end))
                done = end + 1
        return spans

    def _tokens(self, blank: str) -> Iterator[re.Match[str]]:
        """The tokens near a hint or inside a secret container. Most of a long history is neither, and is skipped."""
        hints, at = self._hints, 0
        while token := _TOKEN.search(blank, at):
            yield token
            at = token.end()
            index = bisect_left(hints, token.start() - _REACH)
            if self._open[-1].secrecy is not Secrecy.NONE or self._open[-1].strings:
                continue
            if index == len(hints):
                return
            if (ahead := hints[index] - _REACH) > at:
                at = blank.rfind('"', at, ahead) if blank.count('"', at, ahead) % 2 else ahead
                self._open = [_Container("", Secrecy.NONE)]

    def _field(self, token: re.Match[str]) -> Iterator[Credential]:
        yield from self._within(*token.span("first"))
        if token.end() <= token.end("first") + 1:
            yield from self._item(*token.span("first"))
            return
        inside, name = self._open[-1], self._string(*token.span("first"))[-_LONGEST_NAME:]
        if token["opening"]:
            self._open.append(_Container(name, _inner_secrecy(name, inside.secrecy)))
        elif token["number"] and names.is_password_name(name):
            yield Credential(*token.span("number"), token["number"], Form.NUMBER)
        elif token.start("string") >= 0:
            span = token.span("string")
            if (word := _role_of(name)) in (*_NAME_FIELDS, *_OAUTH_FIELDS, *_WITH_NEIGHBOURS):
                inside.strings[word] = span
            elif word in _VERB_FIELDS and self._string(*span) in _LOGIN_VERBS:  # a socket's first message
                inside.secrecy = Secrecy.LOGIN
            if word not in ("key", "value") or inside.secrecy is Secrecy.NONE:  # those wait for their neighbours
                yield from self._named(name, span, inside.secrecy)
            yield from self._within(*span)

    def _item(self, start: int, end: int) -> Iterator[Credential]:
        """A string in a list: a key among keys, a flag's value, a pair's second half, or `NAME=value`."""
        inside, item = self._open[-1], self._string(start, min(end, start + 8 * _REACH))
        previous, inside.previous, inside.count = inside.previous, item, inside.count + 1
        is_pair = inside.count == 2 and (inside.secrecy is not Secrecy.NONE or _may_follow_a_name(item))
        if previous.startswith("-") and "=" not in previous and not item.startswith("-"):
            yield from self._named(previous, (start, end), Secrecy.SETTINGS if previous != "--key" else Secrecy.NONE)
        elif is_pair and names.is_secret_name(previous) and len(previous) <= _LONGEST_NAME:
            yield from self._named(previous, (start, end), inside.secrecy)
        elif inside.secrecy is Secrecy.KEYS or (
            inside.secrecy is not Secrecy.NONE and names.is_secret_name(inside.name)
        ):
            yield from self._named(inside.name, (start, end), inside.secrecy)
        if (assigned := _ASSIGNMENT.fullmatch(item)) and _is_assigned_a_secret(
            assigned[1], assigned[2], inside.secrecy
        ):
            yield from self._decoded(start, end, lambda _: shifted(in_value(*assigned.groups()), assigned.start(2)))

    def _leave(self) -> Iterator[Credential]:
        """What an object's fields say together, as in `{"name": "Authorization", "value": ...}`."""
        left = self._open.pop()
        self._open = self._open or [_Container("", Secrecy.NONE)]
        strings = left.strings
        label = next((field for field in _NAME_FIELDS if field in strings), None) if "value" in strings else None
        if label:
            yield from self._named(self._string(*strings[label])[-_LONGEST_NAME:], strings["value"], left.secrecy)
        for name, span in strings.items():
            if is_oauth_secret(name, strings):
                yield from self._decoded(*span, lambda value: in_value("code", value))
            elif name in ("key", "value") and name != label and left.secrecy is not Secrecy.NONE:
                is_bare = name == "value" and left.secrecy is not Secrecy.SETTINGS
                yield from self._named("token" if is_bare else name, span, left.secrecy)

    def _named(self, name: str, span: tuple[int, int], secrecy: Secrecy) -> Iterable[Credential]:
        if secrecy is Secrecy.NONE and not (names.is_secret_name(name) or names.is_telling_name(name)):
            return ()
        return self._decoded(*span, lambda text: in_value(name, text) if _is_secret(name, text, secrecy) else ())

    def _within(self, start: int, end: int) -> Iterable[Credential]:
        index = bisect_left(self._hints, start)
        if index == len(self._hints) or self._hints[index] >= end:
            return ()
        return shifted(self._in_string(self._text[start:end]), start)

    def _decoded(self, start: int, end: int, find: Finder) -> Iterator[Credential]:
        return shifted(under_escapes(self._text[start:end], JSON_ESCAPE, find), start)

    def _string(self, start: int, end: int) -> str:
        return decoded(self._text[start:end], JSON_ESCAPE)


def _role_of(name: str) -> str:
    """CloudFormation's `ParameterKey` and `ParameterValue` are a `key` and a `value`."""
    return names.snake_case(name).removeprefix("parameter_")


def _inner_secrecy(name: str, outer: Secrecy) -> Secrecy:
    if (own := secrecy_of(name)) is not Secrecy.NONE:
        return own
    if _DESCRIBES.search(names.snake_case(name)):
        return Secrecy.NONE
    return Secrecy.KEYS if outer is Secrecy.SETTINGS and names.is_secret_name(name) else outer


def _may_follow_a_name(value: str) -> bool:
    """Tells `["x-api-key", "..."]` from a list of names."""
    return names.is_generated(value) or value.startswith(("Bearer ", "Basic "))


def _is_assigned_a_secret(name: str, value: str, secrecy: Secrecy) -> bool:
    """A list's items may as well be the lines of a test report."""
    return name != "PASS" and not names.is_something_else(value) and _is_secret(name, value, secrecy)


def _is_secret(name: str, value: str, secrecy: Secrecy) -> bool:
    if names.is_secret_field(name, value):
        return True
    if secrecy is Secrecy.NONE or names.is_setting(value):
        return False
    if names.is_secret_name(name):
        return True
    if secrecy is Secrecy.SETTINGS:
        return value.startswith("Bearer ") or names.is_secret_header(name, value)
    if _DESCRIBES.search(names.snake_case(name)) or "://" in value:
        return names.snake_case(name) == "default" and names.is_generated(value)
    return " " not in value if secrecy is Secrecy.KEYS else names.is_generated(value)
