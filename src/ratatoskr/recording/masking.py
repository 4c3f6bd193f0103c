"""Keep credentials off the disk: found by name, then replaced by value wherever else they appear."""

import base64
import binascii
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any
from urllib.parse import quote, unquote

from msgspec.structs import replace

from ratatoskr.recording.records import Close, End, Gap, Headers, Log, Note, Record, Request, RequestChunk, Response

MASK = re.compile(r"\[masked-\d+\]")
# Each starts with a literal, which lets the regex engine skip through a large body.
_KEY_SHAPES = (
    r"sk-(?<![\w-]sk-)(?=[\w-]{0,200}[\dA-Z])[\w-]{20,}",
    r"AIza[\w-]{35}",
    r"gsk_[A-Za-z0-9]{30,}",
    r"xai-[A-Za-z0-9]{30,}",
    r"hf_[A-Za-z0-9]{30,}",
    r"gh[pousr]_[A-Za-z0-9]{30,}",
    r"AKIA[A-Z0-9]{16}\b",
    r"eyJ(?<![\w-]eyJ)[\w-]{8,}\.eyJ[\w-]{8,}\.[\w-]{8,}",
)
KEY_SHAPE = re.compile("|".join(_KEY_SHAPES), re.ASCII)
_KEY_SHAPES_IN_BYTES = [re.compile(shape.encode()) for shape in _KEY_SHAPES]

_SECRET_NAME = re.compile(
    r"(?:^|[-_.])(?:authorization|authentication|auth|cookie|key|apikey|token|secret|password|passwd|pwd"
    r"|passphrase|credentials?|signature|sig|jwt|bearer)$"
)
_HARMLESS_NAME = re.compile(
    r"idempotency|websocket|public|cache|page|next|progress|continuation|thought|(?:eos|bos|pad|stop|unk)_token"
    r"|partition|sort|primary|surrogate"
)
# In a body these alone usually name a map key, a model's token or a thinking signature.
_HARMLESS_IN_BODY = {"key", "signature", "sig"}
_FIELD_ENDINGS = (b"key", b"token", b"secret", b"password", b"passwd", b"authorization", b"credential", b"cookie")
_JSON_VALUE = re.compile(rb's?"\s*:\s*"((?:[^"\\]|\\.)+)"')
_JSON_NAME = re.compile(rb'"([\w.-]*)$')
_FORM_BODY = re.compile(rb"[\w.%\[\]-]{1,100}=")
_PAIR = re.compile(r"(?<![\w.%-])([\w.%-]{1,100})=([^&;#\s\"']+)")
_HEADER_IN_TEXT = re.compile(r"(?<![\w-])([\w-]{1,100})[\"']?: ?[\"']?(?:(?i:bearer|basic) )?([^\s\"',}]+)")
_TOML_PAIR = re.compile(r"([\w-]{1,100})[\"']?\s*=\s*[\"']([^\"'{}\n/][^\"'{}\n]*)[\"']")
_USERINFO = re.compile(r"(?<=://)([^/?#\s:@]*)(?::([^/?#\s]*))?@")
_SCHEME = re.compile(r"(?i)(bearer|basic|token|digest|key|api-?key|negotiate)\s+")
_COOKIE_VALUE = re.compile(r"(?<==)[^;]+")
_MIN_LENGTH_BY_VALUE = 8  # a shorter value would also match ordinary text
_MAX_REMEMBERED = 64  # a proxy sees a fresh cookie or signature on every request
_LONGEST_SECRET = 16 * 1024


def is_secret_name(name: str) -> bool:
    name = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()
    return bool(_SECRET_NAME.search(name)) and not _HARMLESS_NAME.search(name)


def _is_secret_field(name: str) -> bool:
    return name.lower() not in _HARMLESS_IN_BODY and is_secret_name(name)


class Masker:
    """One for each recording, so that equal credentials get equal masks."""

    def __init__(self) -> None:
        self._labels: dict[str, str] = {}
        self._spellings: dict[bytes, bytes] = {}
        self._held_bodies: dict[int, bytes] = {}

    def learn(self, secret: str) -> str:
        """Mask `secret` from now on, and return its mask."""
        if not secret.strip() or MASK.fullmatch(secret):
            return secret
        label = self._labels.setdefault(secret, f"[masked-{len(self._labels) + 1}]")
        if len(secret) >= _MIN_LENGTH_BY_VALUE:
            encoded = secret.encode("utf-8", "replace")
            for spelling in {encoded, quote(encoded, safe="").encode(), json.dumps(secret)[1:-1].encode()}:
                self._spellings.pop(spelling, None)
                self._spellings[spelling] = label.encode()
            while len(self._spellings) > _MAX_REMEMBERED:
                del self._spellings[next(iter(self._spellings))]
        return label

    def appears_in(self, data: bytes) -> bool:
        return any(spelling in data for spelling in self._spellings)

    def record(self, record: Record) -> Record:
        """The record as it may be stored. Response bodies pass unchanged."""
        match record:
            case Request():
                headers, url = self.headers(record.headers), self.url(record.url)
                body = self._body_so_far(record.stream, record.body, record.more)
                headers = [(name, self._by_value(value)) for name, value in headers]
                return replace(record, headers=headers, url=self._by_value(url), body=body)
            case RequestChunk():
                return replace(record, data=self._body_so_far(record.stream, record.data, record.more))
            case Response():
                return replace(record, headers=self.headers(record.headers), reason=self.text(record.reason))
            case Note():
                return replace(record, text=self.text(record.text), data=self._value(record.data))
            case Log():
                return replace(record, text=self.text(record.text))
            case Close() | Gap() | End():
                return replace(record, reason=self.text(record.reason))
        return record

    def release_body(self, stream: int) -> bytes:
        """What was held back of a request body that will never be finished."""
        return self.body(self._held_bodies.pop(stream, b""))

    def headers(self, headers: Headers) -> Headers:
        by_name = [(name, self._header(name, value)) for name, value in headers]
        return [(name, self.url(value) if "://" in value else self._by_value(value)) for name, value in by_name]

    def url(self, url: str) -> str:
        def pair(match: re.Match[str]) -> str:
            return f"{match[1]}={self.learn(unquote(match[2]))}" if is_secret_name(unquote(match[1])) else match[0]

        def userinfo(match: re.Match[str]) -> str:
            if match[2]:
                return f"{match[1]}:{self.learn(unquote(match[2]))}@"
            return f"{self.learn(unquote(match[1]))}@"

        return self._by_value(_PAIR.sub(pair, _USERINFO.sub(userinfo, url)))

    def text(self, text: str) -> str:
        """Free text: an error, a log line or an argument."""

        def named(match: re.Match[str]) -> str:
            # "Invalid token: expired" is prose, so a bare word counts only after a header's name.
            looks_secret = not match[2].isalpha() or "-" in match[1] or match[1].lower() == "authorization"
            if not looks_secret or not _is_secret_field(match[1]):
                return match[0]
            return match[0].removesuffix(match[2]) + self.learn(match[2])

        return self.url(_HEADER_IN_TEXT.sub(named, text))

    def source(self, profile: str) -> str:
        """A profile's text. Only known values are masked: its `{key}` placeholders must still parse."""
        for match in _TOML_PAIR.finditer(profile):
            if is_secret_name(match[1]) and match[1].lower() not in _HARMLESS_IN_BODY:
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
            body = _PAIR.sub(self._form_field, body.decode("latin-1")).encode("latin-1")
        pieces, at = [], 0
        for start, end in self._secret_json_values(body):
            if start >= at:
                pieces += [body[at:start], self.learn(body[start:end].decode("utf-8", "replace")).encode()]
                at = end
        return self._bytes_by_value(b"".join([*pieces, body[at:]]))

    def _form_field(self, match: re.Match[str]) -> str:
        return f"{match[1]}={self.learn(unquote(match[2]))}" if _is_secret_field(match[1]) else match[0]

    @staticmethod
    def _secret_json_values(body: bytes) -> list[tuple[int, int]]:
        lowered, spans = body.lower(), []
        for ending in _FIELD_ENDINGS:
            at = lowered.find(ending)
            while at >= 0:
                at += len(ending)
                value = _JSON_VALUE.match(body, at)
                name = value and _JSON_NAME.search(body[max(at - 64, 0) : at])
                if value and name and _is_secret_field(name[1].decode()):
                    spans.append(value.span(1))
                at = lowered.find(ending, at)
        return sorted(spans)

    def _body_so_far(self, stream: int, data: bytes, more: bool) -> bytes:
        """A credential may span request chunks, so the part after the last comma waits for the next one."""
        data = self._held_bodies.pop(stream, b"") + data
        if more:
            floor = max(len(data) - _LONGEST_SECRET, 0)
            cut = max(data.rfind(b",", floor), floor)
            data, self._held_bodies[stream] = data[:cut], data[cut:]
        return self.body(data)

    def _header(self, name: str, value: str) -> str:
        if not is_secret_name(name):
            return value
        if name.lower().endswith("cookie"):
            count = 1 if name.lower() == "set-cookie" else 0
            return _COOKIE_VALUE.sub(lambda match: self.learn(match[0]), value, count=count)
        scheme = _SCHEME.match(value)
        prefix = scheme[0] if scheme else ""
        secret = value[len(prefix) :].strip()
        label = self.learn(secret)
        if prefix.lower().startswith("basic"):
            with suppress(binascii.Error, ValueError):
                self.learn(base64.b64decode(secret).decode().partition(":")[2])
        return prefix + label

    def _by_value(self, text: str) -> str:
        return self._bytes_by_value(text.encode("utf-8", "replace")).decode("utf-8", "replace")

    def _bytes_by_value(self, data: bytes) -> bytes:
        for spelling in sorted(self._spellings, key=len, reverse=True):
            data = data.replace(spelling, self._spellings[spelling])
        for shape in _KEY_SHAPES_IN_BYTES:
            data = shape.sub(lambda match: self.learn(match[0].decode()).encode(), data)
        return data

    def _value(self, value: Any) -> Any:
        if isinstance(value, str):
            return self.text(value)
        if isinstance(value, list | tuple):
            return [self._value(item) for item in value]
        if isinstance(value, dict):
            return {
                key: self.learn(item) if isinstance(item, str) and _is_secret_field(str(key)) else self._value(item)
                for key, item in value.items()
            }
        return value
