"""Find credentials in free text (a prompt, a reply, an error or a log line), by their shape or the name beside them."""

import re
import string
from collections.abc import Iterator
from enum import IntEnum
from functools import lru_cache, partial

from ratatoskr.core.credentials import names
from ratatoskr.core.credentials.assignments import (
    AFTER_A_HINT,
    CODE,
    SCHEME,
    Assignment,
    Link,
    end_of_value,
    is_secret,
    is_secret_in_a_log,
    read_assignment,
)
from ratatoskr.core.credentials.formats import FORMAT_HINTS, in_formats
from ratatoskr.core.credentials.found import (
    COLOUR,
    PERCENT_ESCAPE,
    Credential,
    Form,
    decoded,
    ignoring,
    search_for,
    shifted,
)
from ratatoskr.core.credentials.shapes import shaped_keys
from ratatoskr.core.credentials.tables import in_table

_SCHEME_FIRST = re.compile(rf"\s*(?:{SCHEME})?")
_COOKIE_VALUE = re.compile(r"=([^;]+)")
_SIGNED = re.compile(r"\S+ +Credential=([^/,\s]+)\S*\s*SignedHeaders=[\w;.-]*,\s*Signature=(\w+)\s*")
_SIGNATURE_NAME = re.compile(r"(?i)sig(?:nature)?$")
_NAME_CHARACTERS = f"{string.ascii_letters}{string.digits}_.-"
_QUERY_VALUE = re.compile(r"[^\s\"'`&#<>\\]*[^\s\"'`&#<>\\.,;)]")
_REST_OF_A_LINE = re.compile(r"[^\"'\r\n\\]{1,8192}")
_TOKEN_NEARBY = re.compile(
    r"(?!::)(?:[ :]+[a-z]{1,12}){0,3}?[ :=]+\\?[\"'`(\[]?([\w+/=-]{20,256}+)(?![\w+/=-])", re.ASCII
)
# As in "A temporary password is generated for root@localhost: ...".
_ENDS_THE_SENTENCE = re.compile(r"(?: [\w@.'-]{1,40}){1,6}: ((?=\S*[a-z])(?=\S*[A-Z])\S{12,128})(?![^\r\n])")
_USERINFO = re.compile(r"://([^/?#\s:@\"]*)(?::([^/?#\s\"]*))?@")
# People forget to escape a password's signs, which is often why the connection failed. A port is no password.
_UNESCAPED_USERINFO = re.compile(r"://([\w.-]*):(?!(?:\d{1,5}|(?i:port)|[$%{<][\w{}>()]*)[/?#])([^\s\"]+)@(?=[\w\[])")
# The name ends a file's path in grep's `/etc/passwd:1:root`, or is a step in an ARN.
_PART_OF_A_LOCATION = re.compile(r"(?<=/passwd):\d+:|(?<=\d{12}:secret):")
_USER_FLAG = re.compile(r"[\"']?[\w.@-]{1,100}:([^\s\"']+)")
_WORD_OR_CODE = re.compile(
    r"""(?:[A-Za-z]{0,11}|[a-z]{1,32}(?:[_.][a-z]{1,32}){1,8})[,;:.)"'\]]{0,3}\s|[\w.]{1,32}\([)"']"""
)
_KEY_IN_TWO_WORDS = ("api key", "secret key", "access key")
_END_OF_A_WORD = re.compile(r"(?<!\\)[^\W_]\Z")  # and not of an escape, such as `\n`
_LONGEST_USERINFO = 2048
REACH_OF_A_NAME = 64  # characters after the word "password"

_HINTS = (*FORMAT_HINTS, *names.NAME_HINTS, "code=", "@", " -u ", " --user ")
_HINT_SEARCH = search_for(_HINTS)


class Strictness(IntEnum):
    """How much a named value must look like a credential. The more a wrong guess would spoil, the higher."""

    LOG = 0  # any value
    REPLY = 1  # anything but a plain word or code
    PROMPT = 2  # only what no person would write as an example


def searchable(text: str) -> bytes:
    """`text` in lower case, with one byte for each character."""
    return text.encode("ascii", "replace").lower()


def in_text(text: str, strictness: Strictness) -> Iterator[Credential]:
    """Keys of well-known shapes, credentials in URLs and commands, bearer tokens and named values."""
    if "\x1b" in text:  # `grep --color` and `jq` put colours between a name and its value
        return iter(ignoring(text, COLOUR, partial(_in_plain_text, strictness=strictness)))
    return _in_plain_text(text, strictness)


def _in_plain_text(text: str, strictness: Strictness) -> Iterator[Credential]:
    yield from shaped_keys(text)
    done, table_end, format_hints = 0, 0, []
    for number, start, end in _HINT_SEARCH.find_matches_as_indexes(searchable(text), overlapping=True):
        if number < len(FORMAT_HINTS):
            format_hints.append((_HINTS[number], start))
        elif end > done and not (end == start + 1 and text[start - 1] in " \n"):  # an @ that starts a word is in no URL
            for found in _at_hint(text, _HINTS[number], start, strictness):
                done = max(done, found.end)
                yield found
            if start >= table_end:
                in_columns, table_end = in_table(text, start)
                yield from in_columns
    yield from in_formats(text, format_hints)


def in_value(name: str, value: str) -> Iterator[Credential]:
    """The secret parts of a value whose `name` says that it is a credential. A scheme and cookies' names stay."""
    if name.lower().endswith("cookie") and "=" in value:
        cookies = list(_COOKIE_VALUE.finditer(value))[: 1 if name.lower() == "set-cookie" else None]
        parts = [(*cookie.span(1), Form.COOKIE) for cookie in cookies]
    elif signed := _SIGNED.fullmatch(value):
        parts = [(*signed.span(1), Form.KEY), (*signed.span(2), Form.SIGNATURE)]
    else:
        scheme = "" if names.is_password_name(name) else next(_SCHEME_FIRST.finditer(value))[0]
        parts = [(len(scheme), len(value.rstrip()), _form(name, scheme))]
    for start, end, form in parts:
        if not names.is_placeholder(value[start:end]):
            yield Credential(start, end, value[start:end], form)


def in_userinfo(text: str, start: int, *, any_user: bool) -> Iterator[Credential]:
    """The password of the URL whose `://` is at `start`, or its user where that is a token."""
    end = start + _LONGEST_USERINFO
    if match := _USERINFO.match(text, start, end) or _UNESCAPED_USERINFO.match(text, start, end):
        user, password = (decoded(part or "", PERCENT_ESCAPE) for part in match.groups())
        is_random = names.is_generated(user)
        user_is_a_token = (is_random and len(user) >= 20) if password else (is_random or any_user)
        if user_is_a_token:
            yield Credential(*match.span(1), user)
        if not names.is_placeholder(password):
            yield Credential(*match.span(2), password, Form.PASSWORD)


def is_quoted_as_a_password(before: str, after: str) -> bool:
    """Whether a known secret that is only a word is meant as one, between these two texts."""
    is_a_whole_word = not (_END_OF_A_WORD.search(before[-2:]) or after[:1].isalnum())
    return is_a_whole_word and names.speaks_of_a_password(before[-REACH_OF_A_NAME:])


def is_secret_parameter(name: str, value: str) -> bool:
    """Whether a parameter in a request's own URL is a credential. There, `code` may be OAuth's, and `appid` a key."""
    is_long_enough = name.lower() in ("code", "appid") and len(value) >= 20
    return (names.is_secret_name(name) or is_long_enough) and not names.is_placeholder(value)


def _form(name: str, scheme: str) -> Form:
    if scheme.lower().startswith("basic"):
        return Form.BASIC
    if names.may_name_a_password(name):
        return Form.PASSWORD
    return Form.SIGNATURE if _SIGNATURE_NAME.search(name) else Form.NAMED


def _at_hint(text: str, hint: str, start: int, strictness: Strictness) -> Iterator[Credential]:
    end = start + len(hint)
    if hint == "@":
        if (url := text.rfind("://", max(start - _LONGEST_USERINFO, 0), start)) >= 0:
            found = in_userinfo(text, url, any_user=False)
            is_sure = strictness == Strictness.LOG or _is_one_url(text)
            yield from (credential for credential in found if is_sure or not _is_an_example_password(credential.value))
    elif hint.startswith(" -"):
        if (login := _USER_FLAG.match(text, end)) and names.is_distinctive(login[1]) and not CODE.search(login[1]):
            yield Credential(*login.span(1), login[1])
    elif after := AFTER_A_HINT.match(text, end - hint.endswith("=")):
        yield from _named(text, after, strictness)


def _named(text: str, after: re.Match[str], strictness: Strictness) -> Iterator[Credential]:
    """The value that follows a name. `after` matched from the name's last letters to the value's start."""
    name_end = after.end("rest")
    backwards = text[max(name_end - 100, 0) : name_end][::-1]
    length = len(backwards) - len(backwards.lstrip(_NAME_CHARACTERS))
    name, before = text[name_end - length : name_end], backwards[length : length + 1]
    if name.lower() == "key" and text[max(name_end - 10, 0) : name_end].lower().endswith(_KEY_IN_TWO_WORDS):
        name = "api_key"
    if after["link"] == "=" and before in ("?", "&", "#"):
        yield from _in_query(text, name, name_end + 1, strictness)
    elif _may_name_one(name) and not _PART_OF_A_LOCATION.match(text, name_end):
        is_a_header = name.lower().endswith("cookie") and not (name.isupper() and after["link"] == "=")
        find = _in_cookies if is_a_header else _after_secret_name
        yield from find(text, name, after, strictness)


@lru_cache(4096)
def _may_name_one(name: str) -> bool:
    return names.is_secret_name(name) or names.is_telling_name(name)


def _in_cookies(text: str, name: str, after: re.Match[str], strictness: Strictness) -> Iterator[Credential]:
    line = _REST_OF_A_LINE.match(text, after.end()) if ":" in after["link"] else None
    if line and "=" in line[0]:
        for cookie in shifted(in_value(name, line[0]), after.end()):
            if strictness < Strictness.PROMPT or names.is_generated(cookie.value):
                yield cookie


def _after_secret_name(text: str, name: str, after: re.Match[str], strictness: Strictness) -> Iterator[Credential]:
    is_harmless = strictness == Strictness.PROMPT and not name.isupper() and _WORD_OR_CODE.match(text, after.end())
    if is_harmless and not names.is_password_name(name):  # most names in source code end here, which saves time
        return
    assignment, scheme = read_assignment(text, name, after), after["scheme"] or ""
    if assignment and _is_secret(assignment, strictness):
        start, end = assignment.start, end_of_value(text, assignment)
        is_token = name.lower() == "bearer" or scheme.lower().startswith("bearer")
        yield Credential(start, end, text[start:end], Form.KEY if is_token else _form(name, scheme))
    elif strictness < Strictness.PROMPT and name != "PASS" and names.is_secret_name(name):
        token = _TOKEN_NEARBY.match(text, after.end("rest"))  # as in "Incorrect API key provided: ..."
        if token and names.is_generated(token[1]):
            yield Credential(*token.span(1), token[1])
    if not assignment or assignment.link in (Link.WORDS, Link.SPACE):
        last = _ENDS_THE_SENTENCE.match(text, after.end("rest")) if name.lower() == "password" else None
        if last and names.looks_random(last[1]) and not names.is_something_else(last[1]):
            yield Credential(*last.span(1), last[1], Form.PASSWORD)


def _is_secret(assignment: Assignment, strictness: Strictness) -> bool:
    if strictness == Strictness.LOG:
        return is_secret_in_a_log(assignment)
    return is_secret(assignment, in_a_reply=strictness == Strictness.REPLY)


def _in_query(text: str, name: str, start: int, strictness: Strictness) -> Iterator[Credential]:
    glance = _QUERY_VALUE.match(text, start, start + 64)
    if not glance or not is_secret_parameter(name, value := decoded(glance[0], PERCENT_ESCAPE)):
        return
    is_likely = names.is_generated(value) or (
        names.is_secret_field(name, value) and (_is_one_url(text) or not _is_example(value))
    )
    if strictness == Strictness.LOG or is_likely:
        whole = _QUERY_VALUE.match(text, start) or glance
        yield Credential(*whole.span(), decoded(whole[0], PERCENT_ESCAPE), _form(name, ""))


def _is_example(value: str) -> bool:
    return names.is_stock(value) or names.is_sample(value) or bool(CODE.search(value))


def _is_an_example_password(value: str) -> bool:
    is_a_template = re.match(r"\$[a-z_{(]|%\(|\{", value) and not names.looks_random(value)
    return bool(is_a_template) or (names.is_stock(value) and not value[-1].isdigit())


def _is_one_url(text: str) -> bool:
    """Whether `text` is a setting, and not prose that mentions a URL."""
    return len(text) <= _LONGEST_USERINFO and bool(re.fullmatch(r"[\w+.:-]+://\S+", text))
