"""Find the credentials in each part of a request, and nothing else in it."""

import re
from base64 import urlsafe_b64decode
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import lru_cache, partial

import msgspec

from ratatoskr.core.credentials import names
from ratatoskr.core.credentials.documents import JsonSearch, blank_escapes, is_oauth_secret
from ratatoskr.core.credentials.formats import in_kubernetes_secrets, in_words
from ratatoskr.core.credentials.found import (
    COLOUR,
    JSON_ESCAPE,
    PERCENT_ESCAPE,
    Credential,
    decoded,
    ignoring,
    shifted,
    under_escapes,
)
from ratatoskr.core.credentials.text import Strictness, in_text, in_userinfo, in_value, is_secret_parameter

_JSON = re.compile(r'[\s\ufeff]*(?:\[\s*)*(?:\{\s*"|\[\s*")')
_FORM = re.compile(r"[\w.%\[\]-]{1,100}=\S*\s*")
_PAIR = re.compile(r"(?<![\w.%\[\]-])([\w.%\[\]-]{1,100})=([^&#\s]+)")
_PART = re.compile(r'; name="?([\w.\[\]-]{1,100})"?[^\r\n]{0,500}(?:\r?\n[^\r\n]{1,500}){0,8}\r?\n\r?\n')
_QUOTED_FIELD = re.compile(r"""(["'])([\w.-]{1,100})\1\s*:\s*(["'])((?:(?!\3).){1,16384}+)""")
# A browser cannot set a header on a WebSocket, so its key goes in a subprotocol: `x-api-key.KEY`, or `token, KEY`.
_SUBPROTOCOL = re.compile(
    r"(?<![\w.-])(?=([\w.-]{0,100}?(?:key|token|bearer|auth|authorization|jwt))(?:\.|, *)([^\s,]+))", re.IGNORECASE
)
_HEADER_ARGUMENT = re.compile(r"(?:-H|--header=|--)?([\w-]+)[:=] *")
_TAKES_A_PAIR = re.compile(r"-[eH]|--(?:env|headers?)")  # as in `--env NAME VALUE`
_WORD = re.compile(r"[\w.-]+")
_LOGIN_FLAGS, _GLUED_LOGINS = ("-u", "-U", "--user", "--proxy-user"), ("-u", "--user=", "--proxy-user=")
_DEEPEST = 6  # layers of JSON, URLs and forms within one another
_MOST_REMEMBERED = 50_000
_HEADERS_REMEMBERED, _URLS_REMEMBERED = 256, 16  # most requests of a run have the same ones
_is_json = msgspec.json.Decoder(msgspec.Raw).decode

# An agent resends its history on every turn, so each string is searched once. The key is its length and hash.
_remembered: dict[tuple[int, int], list[Credential]] = {}


@lru_cache(_HEADERS_REMEMBERED)
def in_header(name: str, value: str) -> tuple[Credential, ...]:
    return tuple(_in_header(name, value))


def _in_header(name: str, value: str) -> Iterator[Credential]:
    if names.is_secret_header(name, value) and not _JSON.match(value):
        yield from in_value(name, value)
    elif names.is_secret_name(name):
        yield Credential(0, len(value), value)
        yield from in_body(value)
    elif name.lower() == "sec-websocket-protocol":
        yield from (Credential(*match.span(2), match[2]) for match in _SUBPROTOCOL.finditer(value))
        yield from in_text(value, Strictness.PROMPT)
    elif value.startswith(("http://", "https://")):
        yield from in_url(value)
    else:
        yield from under_escapes(value, PERCENT_ESCAPE, _in_content)


@lru_cache(_URLS_REMEMBERED)
def in_url(url: str) -> tuple[Credential, ...]:
    path_end = len(url.partition("?")[0].partition("#")[0])
    return (
        *in_userinfo(url, max(url.find("://"), 0), any_user=True),
        *_in_pairs(url, is_query=True),
        *under_escapes(url[:path_end], PERCENT_ESCAPE, partial(in_text, strictness=Strictness.PROMPT)),
    )


def in_body(body: str) -> Iterator[Credential]:
    """The credentials in JSON, a form, multipart data or plain text, whatever type the body was declared as."""
    if _FORM.fullmatch(body):
        yield from _in_pairs(body, is_query=False)
    elif body.startswith("--"):
        yield from _in_parts(body)
    elif _JSON.match(body) and _is_valid(body):
        yield from JsonSearch(body, _in_string)
        yield from in_kubernetes_secrets(body)
    else:
        yield from _in_content(body)
        yield from _in_quoted_fields(body)


def in_log(text: str) -> Iterator[Credential]:
    """The credentials in an error or a log line, which may quote any part of a request."""
    return iter(ignoring(text, COLOUR, _in_plain_log)) if "\x1b" in text else _in_plain_log(text)


def _in_plain_log(text: str) -> Iterator[Credential]:
    yield from in_text(text, Strictness.LOG)
    if (start := text.find("{")) >= 0:
        yield from shifted(JsonSearch(text[start:], _in_string), start)
        yield from _in_quoted_fields(text)


def in_arguments(arguments: Sequence[str]) -> Iterator[list[Credential]]:
    """The credentials in a command line, as one list for each word."""
    words = zip(["", "", *arguments], ["", *arguments], arguments, in_words(arguments), strict=False)
    for before, flag, argument, by_its_program in words:
        found = [*in_body(argument), *in_log(argument), *by_its_program]
        header = _HEADER_ARGUMENT.match(argument)
        is_a_name = (flag.startswith("-") or _TAKES_A_PAIR.fullmatch(before)) and _WORD.fullmatch(flag)
        if is_a_name and names.is_secret_name(flag) and not argument.startswith("--"):
            if flag.startswith("-") or names.is_distinctive(argument):
                found += in_value(flag, argument)
        elif (flag in _LOGIN_FLAGS or argument.startswith(_GLUED_LOGINS)) and (colon := argument.find(":") + 1):
            found += shifted(in_value("password", argument[colon:]), colon)
        elif header and not argument.startswith("//", header.end()):
            found += shifted(in_header(header[1], argument[header.end() :]), header.end())
        yield found


def _in_content(text: str, depth: int = 0) -> Iterator[Credential]:
    """Search a prompt or another value. It may be JSON itself, as a tool call's arguments are."""
    is_json = depth < _DEEPEST and _JSON.match(text)
    if is_json:
        yield from JsonSearch(text, partial(_in_string, depth=depth + 1))
        yield from in_kubernetes_secrets(text)
    if not is_json or not _is_valid(text):
        yield from in_text(text, Strictness.PROMPT)


def _in_string(escaped: str, depth: int = 0) -> list[Credential]:
    key = len(escaped), hash(escaped)
    if (found := _remembered.get(key)) is None:
        if len(_remembered) >= _MOST_REMEMBERED:
            _remembered.clear()
        found = _remembered[key] = under_escapes(escaped, JSON_ESCAPE, partial(_in_content, depth=depth))
    return found


def _in_pairs(text: str, *, is_query: bool) -> Iterator[Credential]:
    pairs = [(decoded(pair[1], PERCENT_ESCAPE), pair) for pair in _PAIR.finditer(text)]
    fields = {name for name, _ in pairs}

    def find(name: str, value: str) -> Iterator[Credential]:
        is_secret = is_secret_parameter(name, value) if is_query else names.is_secret_field(name, value)
        is_secret |= is_oauth_secret(name, fields) or (name == "key" and names.is_generated(value))
        if is_secret or _is_base64_of_a_credential(value):
            return in_value(name, value)
        return _in_content(value.replace("+", " "))

    for name, pair in pairs:
        yield from shifted(under_escapes(pair[2], PERCENT_ESCAPE, partial(find, name)), pair.start(2))
    yield from in_text(text, Strictness.PROMPT)


def _is_base64_of_a_credential(value: str) -> bool:
    """Whether `value` is JSON in base64 that holds a credential, as a tool server's `?config=` may be."""
    with suppress(ValueError):
        return value.startswith("eyJ") and any(JsonSearch(urlsafe_b64decode(f"{value}==").decode()))
    return False


def _in_parts(body: str) -> Iterator[Credential]:
    boundary, at = "\n" + body[:200].partition("\n")[0].rstrip("\r"), 0
    while part := _PART.search(body, at):
        end = body.find(boundary, part.end())
        at = len(body) if end < 0 else end
        value = body[part.end() : at].removesuffix("\r")
        is_secret = names.is_secret_field(part[1], value)
        yield from shifted(in_value(part[1], value) if is_secret else _in_content(value), part.end())
    if not at:
        yield from _in_content(body)


def _in_quoted_fields(body: str) -> Iterator[Credential]:
    """Search malformed JSON, whose quotes may not pair up."""
    for field in _QUOTED_FIELD.finditer(blank_escapes(body)):
        value = body[field.start(4) : field.end(4)]
        if names.is_secret_field(field[2], value):
            yield from shifted(under_escapes(value, JSON_ESCAPE, partial(in_value, field[2])), field.start(4))


def _is_valid(text: str) -> bool:
    try:
        _is_json(text)
    except (ValueError, RecursionError):
        return False
    return True
