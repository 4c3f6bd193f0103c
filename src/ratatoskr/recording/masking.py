"""Keep credentials off the disk: found by name, then replaced by value wherever else they appear."""

import base64
import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

from msgspec.structs import replace

from ratatoskr.credentials.detector import KEY_SHAPES, is_placeholder, is_secret_field, is_secret_name, spellings
from ratatoskr.credentials.text import SCHEME, USERINFO, credentials_in
from ratatoskr.recording.records import Close, Gap, Headers, Log, Note, Record, Request, RequestChunk, Response, Trailer

_KEY_SHAPES_IN_BYTES = [re.compile(shape.encode()) for shape in KEY_SHAPES]
# The start of each last word that `is_secret_name` knows.
_FIELD_ENDINGS = b"key token secret passw passphrase pwd auth credential cookie jwt bearer sig".split()
_JSON_VALUE = re.compile(rb'([a-z]{0,16}+)"\s*+:\s*+"((?:[^"\\]++|\\.)++)"', re.IGNORECASE)
_JSON_NAME = re.compile(rb'"([\w.-]*)$')
_FORM_BODY = re.compile(rb"[\w.%\[\]-]{1,100}=")
_MULTIPART_FIELD = re.compile(rb'(; name="([\w.-]{1,100})"\r\n\r\n)([^\r\n]+)')
_PAIR = re.compile(r"(?<![\w.%-])([\w.%-]{1,100})=([^&;#\s\"']+)")
_COOKIES_IN_TEXT = re.compile(r"(?i)\b((?:set-)?cookie)([\"']?: ?[\"']?)([^\"'\n]+)")
_TOML_PAIR = re.compile(r"([\w-]{1,100})[\"']?\s*=\s*[\"']([^\"'{}\n/][^\"'{}\n]*)[\"']")
_COOKIE_VALUE = re.compile(r"(?<==)[^;]+")
_TO_THE_LAST_FIELD = re.compile(rb'.*(?=,\s*")', re.DOTALL)
_TO_THE_LAST_BREAK = re.compile(rb".*[\s&]", re.DOTALL)
_SHORTEST_KEY, _SHORTEST_COOKIE = 8, 16  # to be masked by value; a shorter one would also match ordinary text
_MOST_KEYS, _MOST_COOKIES = 256, 64  # a proxy may see a fresh cookie or signature on every request
_MOST_WATCHED = 16  # for echoes, which are looked for in every chunk
_LONGEST_SECRET = 16 * 1024


class Masker:
    """Replaces the credentials in one recording's records. Equal credentials get equal masks."""

    def __init__(self) -> None:
        self._labels: dict[str, str] = {}
        self._keys: dict[bytes, bytes] = {}  # each spelling's mask, the one seen last at the end
        self._cookies: dict[bytes, bytes] = {}
        self._watched: list[bytes] = []
        self._held_bodies: dict[int, bytes] = {}

    def learn(self, secret: str) -> str:
        """Mask `secret` from now on, and return its mask."""
        label = self._remember(secret, self._keys, _SHORTEST_KEY, _MOST_KEYS)
        self._watched = list(self._keys)[-_MOST_WATCHED:]
        return label

    def appears_in(self, data: bytes) -> bool:
        return any(map(data.__contains__, self._watched))

    def record(self, record: Record) -> Record:
        """The record as it may be stored. Response bodies pass unchanged."""
        match record:
            case Request():
                headers, url = self.headers(record.headers), self.url(record.url)
                body = self._body_so_far(record.stream, record.body, record.more)
                headers = [(name, self._by_value(value)) for name, value in headers]  # what the URL and body taught
                return replace(record, headers=headers, url=self._by_value(url), body=body)
            case RequestChunk():
                return replace(record, data=self._body_so_far(record.stream, record.data, record.more))
            case Response():
                return replace(record, headers=self.headers(record.headers), reason=self.text(record.reason))
            case Note():
                return replace(record, text=self.text(record.text), data=self._value(record.data))
            case Log():
                return replace(record, text=self.text(record.text))
            case Close() | Gap() | Trailer():
                return replace(record, reason=self.text(record.reason))
        return record

    def release_body(self, stream: int) -> bytes:
        """What was held back of a request body that will never be finished."""
        return self.body(self._held_bodies.pop(stream, b""))

    def headers(self, headers: Headers) -> Headers:
        by_name = [(name, self._header(name, value)) for name, value in headers]
        return [(name, self.url(value) if "://" in value else self._by_value(value)) for name, value in by_name]

    def url(self, url: str) -> str:
        def userinfo(match: re.Match[str]) -> str:
            if match[2]:
                return f"{match[1]}:{self.learn(unquote(match[2]))}@"
            return f"{self.learn(unquote(match[1]))}@"

        return self._by_value(self._pairs(USERINFO.sub(userinfo, url), _is_secret_parameter))

    def text(self, text: str) -> str:
        """Free text: an error, a log line or an argument."""
        text = _COOKIES_IN_TEXT.sub(lambda match: match[1] + match[2] + self._header(match[1], match[3]), text)
        pieces, at = [], 0
        for start, end, _ in sorted(credentials_in(text)):
            if start >= at:
                pieces += [text[at:start], self.learn(text[start:end])]
                at = end
        return self.url("".join([*pieces, text[at:]]))

    def source(self, profile: str) -> str:
        """A profile's text. Only known values are masked: its `{key}` placeholders must still parse."""
        for match in _TOML_PAIR.finditer(profile):
            if is_secret_field(match[1], match[2]):
                self._header(match[1], match[2])
        return self._by_value(profile)

    def command(self, arguments: Sequence[str]) -> list[str]:
        masked = []
        for flag, argument in zip(["", *arguments], arguments, strict=False):
            glued = "-H" if argument.startswith("-H") else "--header=" if argument.startswith("--header=") else ""
            name, colon, value = argument.removeprefix(glued).partition(":")
            if flag.startswith("-") and "=" not in flag and is_secret_name(flag):
                argument = self.learn(argument)
            elif flag in ("-u", "--user") and colon:
                argument = f"{name}:{self.learn(value)}"
            elif colon and re.fullmatch(r"[\w-]+", name) and is_secret_name(name):
                argument = f"{glued}{name}: {self._header(name, value.strip())}"
            masked.append(self.text(self.body(argument.encode("utf-8", "replace")).decode("utf-8", "replace")))
        return [self._by_value(argument) for argument in masked]

    def body(self, body: bytes) -> bytes:
        if _FORM_BODY.match(body):
            body = self._pairs(body.decode("latin-1"), is_secret_field).encode("latin-1")
        elif body.startswith(b"--"):
            body = _MULTIPART_FIELD.sub(self._multipart_field, body)
        pieces, at = [], 0
        for start, end, name, value in _secret_json_fields(body):
            if start >= at and (masked := self._header(name, value)) != value:
                pieces += [body[at:start], json.dumps(masked)[1:-1].encode()]
                at = end
        return self._bytes_by_value(b"".join([*pieces, body[at:]]))

    def _pairs(self, text: str, is_secret: Callable[[str, str], bool]) -> str:
        def masked(pair: re.Match[str]) -> str:
            name, value = map(unquote, pair.groups())
            return f"{pair[1]}={self.learn(value)}" if is_secret(name, value) and not is_placeholder(value) else pair[0]

        return _PAIR.sub(masked, text)

    def _multipart_field(self, match: re.Match[bytes]) -> bytes:
        value = match[3].decode("utf-8", "replace")
        return match[1] + self.learn(value).encode() if is_secret_field(match[2].decode(), value) else match[0]

    def _body_so_far(self, stream: int, data: bytes, more: bool) -> bytes:
        """A credential may span request chunks, so the last field waits for the next one."""
        data = self._held_bodies.pop(stream, b"") + data
        if more:
            data = self._known_values(data)
            floor = max(len(data) - _LONGEST_SECRET, 0)
            earliest = max(floor - _LONGEST_SECRET, 0)
            before = _TO_THE_LAST_FIELD.match(data, earliest) or _TO_THE_LAST_BREAK.match(data, earliest, floor)
            cut = before.end() if before else floor
            data, self._held_bodies[stream] = data[:cut], data[cut:]
        return self.body(data)

    def _remember(self, secret: str, known: dict[bytes, bytes], shortest: int, most: int) -> str:
        if is_placeholder(secret):
            return secret
        label = self._labels.setdefault(secret, f"[masked-{len(self._labels) + 1}]")
        if shortest <= len(secret) <= _LONGEST_SECRET:
            for spelling in spellings(secret):
                known.pop(spelling, None)
                known[spelling] = label.encode()
            while len(known) > most:
                del known[next(iter(known))]
        return label

    def _header(self, name: str, value: str) -> str:
        if not is_secret_name(name):
            return value
        if name.lower().endswith("cookie") and "=" in value:
            count = 1 if name.lower() == "set-cookie" else 0
            limits = _SHORTEST_COOKIE, _MOST_COOKIES
            return _COOKIE_VALUE.sub(lambda cookie: self._remember(cookie[0], self._cookies, *limits), value, count)
        scheme = SCHEME.match(value)
        prefix = scheme[0] if scheme else ""
        secret = value[len(prefix) :].strip()
        label = self.learn(secret)
        if prefix.lower().startswith("basic"):
            with suppress(ValueError):
                self.learn(base64.b64decode(secret).decode().partition(":")[2])
        return prefix + label

    def _by_value(self, text: str) -> str:
        return self._bytes_by_value(text.encode("utf-8", "replace")).decode("utf-8", "replace")

    def _bytes_by_value(self, data: bytes) -> bytes:
        data = self._known_values(data)
        for shape in _KEY_SHAPES_IN_BYTES:
            data = shape.sub(lambda match: self.learn(match[0].decode()).encode(), data)
        return data

    def _known_values(self, data: bytes) -> bytes:
        masks = self._cookies | self._keys
        for spelling in sorted(masks, key=len, reverse=True):
            data = data.replace(spelling, masks[spelling])
        return data

    def _value(self, value: Any, name: str = "") -> Any:
        if isinstance(value, str):
            return self._header(name, value) if is_secret_field(name, value) else self.text(value)
        if isinstance(value, list | tuple):
            return [self._value(item) for item in value]
        if isinstance(value, dict):
            return {self._by_value(str(key)): self._value(item, str(key)) for key, item in value.items()}
        return value


def _is_secret_parameter(name: str, value: str) -> bool:
    return is_secret_name(name) or (name == "code" and len(value) >= 20)


def _secret_json_fields(body: bytes) -> list[tuple[int, int, str, str]]:
    """Each one's span, name and value. The body is searched, not parsed: it may be partial, and must keep its bytes."""
    lowered, fields = body.lower(), []
    for ending in _FIELD_ENDINGS:
        at = lowered.find(ending)
        while at >= 0:
            at += len(ending)
            found = _JSON_VALUE.match(body, at)
            if found and (name := _JSON_NAME.search(body[max(at - 64, 0) : found.end(1)])):
                value = found[2].decode("utf-8", "replace")
                with suppress(ValueError):
                    value = json.loads(f'"{value}"')
                if is_secret_field(name[1].decode(), value):
                    fields.append((*found.span(2), name[1].decode(), value))
            at = lowered.find(ending, at)
    return sorted(fields)
