"""Keep credentials off the disk.

Theory of operation

The writer passes every record through one `Masker`, which finds credentials in two ways.

1. By place. `core.credentials` knows where a credential stands, such as an `Authorization` header or an `api_key`
   field, and what vendors' keys look like.
2. By value. Each credential that was found, or that the user or the environment gave, is remembered. From then on it is
   masked wherever it turns up, such as in a prompt or a log line. A key that is a plain word, like "letmein", is masked
   in a request only if the user gave it and it stands as a whole value, because otherwise it may just be that word.

A credential becomes a label such as `[masked-1]`. Equal credentials get equal labels, so a reader can still see that
two requests used the same key.

Any part of a request may show that something in another part is secret. So the headers and the URL are learnt before
anything is masked, and a body that is sent in parts is held back until it is whole.

Response bodies are not masked, because they are stored byte for byte. `echoes.py` notes where one repeats a key.
"""

import base64
import hashlib
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from ratatoskr.core.credentials import names
from ratatoskr.core.credentials.found import Credential, Form, merged
from ratatoskr.core.credentials.known import LONGEST_SPELLING, KnownValues
from ratatoskr.core.credentials.requests import in_arguments, in_body, in_header, in_log, in_url
from ratatoskr.core.credentials.text import in_value
from ratatoskr.core.limits import MAX_EVENT_BYTES
from ratatoskr.core.records import (
    Chunk,
    Close,
    Gap,
    Log,
    Note,
    Record,
    Request,
    RequestChunk,
    Response,
    Sent,
    Trailer,
    with_texts_changed,
)
from ratatoskr.core.wire.codings import plain_body
from ratatoskr.core.wire.headers import Headers
from ratatoskr.recording.echoes import EchoWatch

_TOML_PAIR = re.compile(r"([\w-]{1,100})[\"']?\s*=\s*[\"']([^\"'{}\n/][^\"'{}\n]*)[\"']")
_TO_THE_LAST_BREAK = re.compile(rb'.*(?=,\s*")|.*[\s&]', re.DOTALL)
_BEFORE_A_VALUE = re.compile(rb'(?:"\s*:\s*"|=|/|^|^\w+ )\Z')
_COLOUR = re.compile(r"\x1b\[[\d;]*m")
_SHORTEST_KEY, _SHORTEST_COOKIE = 8, 16  # to be masked by value
_MOST_KEYS, _MOST_COOKIES = 128, 32  # counted apart, since a proxy may see a fresh cookie on every request

_Span = tuple[int, int, str]  # a start and an end in bytes, and the label to put there


class _Upload(Struct):
    """A request body that has not ended. It is masked whole, as any part may show what is secret in another."""

    headers: Headers
    held: bytearray


class Masker:
    """Replaces the credentials in one recording's records. Equal credentials get equal masks."""

    def __init__(self, expected: Iterable[str] = ()) -> None:
        """The `expected` keys are masked wherever they turn up."""
        self._labels: dict[bytes, int] = {}  # by digest, so that a day of signed requests takes little memory
        self._keys, self._cookies = KnownValues(_MOST_KEYS), KnownValues(_MOST_COOKIES)
        self._user_keys: set[str] = set()
        self._uploads: dict[int, _Upload] = {}
        self._watches: defaultdict[int, EchoWatch] = defaultdict(EchoWatch)
        self.expect(expected)

    def expect(self, keys: Iterable[str]) -> None:
        for key in filter(names.is_generated, keys):
            self._keys.add(key)

    def learn(self, secret: str) -> None:
        """Mask a key that the user gave, whatever header or field it goes in."""
        self._user_keys.add(secret)
        self._mask(Credential(0, 0, secret))

    def records(self, record: Record) -> list[Record]:
        """Return what to store for a record. Response bodies pass unchanged, with a note if they repeat a key."""
        match record:
            case Chunk():
                return [record, *self._watches[record.stream].notes(record, self._keys)]
            case Request():
                return self._request(record)
            case RequestChunk():
                data, notes = self._body_so_far(record, record.data, record.more)
                return [replace(record, data=data), *notes]
            case Sent():
                return [replace(record, data=self.body(record.data))]
            case Response():
                self._watches[record.stream] = EchoWatch(record)
                return [replace(record, headers=self.headers(record.headers), reason=self.text(record.reason))]
            case Note(kind="profile", data={"name": name, "source": source}):
                return [replace(record, data={"name": name, "source": self.source(source)})]
            case Note():
                return [replace(record, text=self.text(record.text), data=self._json(record.data))]
            case Log():
                return [replace(record, text=self.text(record.text))]
            case Close() | Gap() | Trailer():
                return [*self._ending(record), replace(record, reason=self.text(record.reason))]
            case _:
                return [with_texts_changed(record, self._program_text)]

    def _program_text(self, field: str, text: str) -> str:
        return self.url(text) if field == "variables" else self.text(text)

    def headers(self, headers: Headers) -> Headers:
        found = [self._learn_all(in_header(name, value)) for name, value in headers]
        return [(name, self._masked(value, own)) for (name, value), own in zip(headers, found, strict=True)]

    def url(self, url: str) -> str:
        return self._masked(url, in_url(url))

    def body(self, body: bytes) -> bytes:
        """Mask a request body or a socket message. Every other byte stays as it is."""
        text = body.decode("utf-8", "surrogateescape")
        return self._with_masks(body, self._byte_spans(text, in_body(text)), is_request=True)

    def text(self, text: str) -> str:
        """Mask an error or a log line. This guesses more freely, since a wrong guess spoils little there."""
        if "\x1b[" in text:  # a logger may colour a name and its value apart
            self._learn_all(in_log(_COLOUR.sub("", text)))
        return self._masked(text, in_log(text), is_request=False)

    def source(self, profile: str) -> str:
        """Mask a profile's text. Only known values are masked: its `{key}` placeholders must still parse."""
        for name, value in _TOML_PAIR.findall(profile):
            if names.is_secret_field(name, value):
                self._user_keys.update(credential.value for credential in self._learn_all(in_value(name, value)))
        return self._masked(profile, (), is_request=False)

    def command(self, arguments: Sequence[str]) -> list[str]:
        found = [self._learn_all(own) for own in in_arguments(arguments)]
        return [self._masked(argument, own, is_request=False) for argument, own in zip(arguments, found, strict=True)]

    def _request(self, request: Request) -> list[Record]:
        self.headers(request.headers)  # each part may hold what only another shows to be secret
        self.url(request.url)
        self._uploads[request.stream] = _Upload(request.headers, bytearray())
        body, notes = self._body_so_far(request, request.body, request.more)
        if request.frames or request.test:
            frames = with_texts_changed(request.frames, self._program_text)
            request = replace(request, frames=frames, test=self.text(request.test))
        return [replace(request, headers=self.headers(request.headers), url=self.url(request.url), body=body), *notes]

    def _body_so_far(self, part: Request | RequestChunk | Close, data: bytes, more: bool) -> tuple[bytes, list[Note]]:
        upload = self._uploads.pop(part.stream, None) or _Upload([], bytearray())
        upload.held += data
        if more:
            self._uploads[part.stream] = upload
            return self._take_overflow(upload.held), []
        body, is_whole = plain_body(upload.headers, bytes(upload.held))
        problem = "the request body cannot be decompressed to its end; the rest cannot be masked, and is not stored"
        notes = [] if is_whole else [Note(part.t, "undecoded", problem, "warning", part.stream)]
        return self.body(body), notes

    def _take_overflow(self, held: bytearray) -> bytes:
        """Take all but the last field from a body that is too large to hold."""
        if len(held) <= MAX_EVENT_BYTES:
            return b""
        floor = len(held) - LONGEST_SPELLING
        before = _TO_THE_LAST_BREAK.match(held, max(floor - LONGEST_SPELLING, 0), floor)
        taken = bytes(held[: before.end() if before else floor])
        del held[: len(taken)]
        return self.body(taken)

    def _ending(self, record: Close | Gap | Trailer) -> Iterator[Record]:
        """Note a gap or the end of a stream, and yield what was held back of a request body that never ended."""
        if isinstance(record, Gap) and record.stream is not None:
            self._watches[record.stream].skip(record.size)
        elif isinstance(record, Close):
            self._watches.pop(record.stream, None)
            rest, notes = self._body_so_far(record, b"", more=False)
            if rest:
                yield RequestChunk(record.t, record.stream, rest, more=True)
            yield from notes

    def _learn_all(self, found: Iterable[Credential]) -> list[Credential]:
        found = list(found)
        for credential in found:
            self._mask(credential)
        return found

    def _mask(self, credential: Credential) -> str:
        """Return the label for a credential, and remember its value."""
        value, form = credential.value, credential.form
        if names.is_placeholder(value):
            return value
        digest = hashlib.blake2b(value.encode("utf-8", "replace"), digest_size=16).digest()
        label = f"[masked-{self._labels.setdefault(digest, len(self._labels) + 1)}]"
        if form is Form.COOKIE:
            if len(value) >= _SHORTEST_COOKIE and names.is_generated(value):
                self._cookies.add(value)
        elif form is not Form.SIGNATURE and len(value) >= _SHORTEST_KEY:
            if not names.is_stock(value):
                self._keys.add(value)
            if form is Form.BASIC:
                with suppress(ValueError):
                    user, _, password = base64.b64decode(value).decode().partition(":")
                    self._mask(Credential(0, 0, password or user))
        return f'"{label}"' if form is Form.NUMBER else label

    def _masked(self, text: str, found: Iterable[Credential], *, is_request: bool = True) -> str:
        data = self._with_masks(text.encode("utf-8", "replace"), self._byte_spans(text, found, "replace"), is_request)
        return data.decode("utf-8", "replace")

    def _byte_spans(self, text: str, found: Iterable[Credential], errors: str = "surrogateescape") -> list[_Span]:
        spans, at, offset = [], 0, 0
        for credential in merged(self._learn_all(found)):
            start = offset + len(text[at : credential.start].encode("utf-8", errors))
            at, offset = credential.end, start + len(text[credential.start : credential.end].encode("utf-8", errors))
            spans.append((start, offset, self._mask(credential)))
        return spans

    def _with_masks(self, data: bytes, spans: list[_Span], is_request: bool) -> bytes:
        """Return `data` with a label in place of each of `spans`, and of each known value."""
        for known, form in ((self._keys, Form.NAMED), (self._cookies, Form.COOKIE)):
            for start, end, value in list(known.find(data)):
                if names.is_distinctive(value) or self._is_used_as_key(data, start, end, value, is_request):
                    spans.append((start, end, self._mask(Credential(0, 0, value, form))))
        pieces, at = [], 0
        for start, end, mask in sorted(spans, key=lambda span: (span[0], -span[1])):
            if start >= at:
                pieces += [data[at:start], mask.encode()]
            at = max(at, end)
        return b"".join([*pieces, data[at:]]) if pieces else data

    def _is_used_as_key(self, data: bytes, start: int, end: int, value: str, is_request: bool) -> bool:
        """Whether a key that is a plain word stands here as the key. In a prompt, it is only a word."""
        if data[end : end + 1].isalnum() or data[max(start - 1, 0) : start].isalnum():
            return False
        if not is_request:
            return True
        starts_a_value = _BEFORE_A_VALUE.search(data[max(start - 32, 0) : start]) is not None
        ends_a_value = data[end : end + 1] in b'"&/?'
        return value in self._user_keys and starts_a_value and ends_a_value

    def _json(self, value: Any, name: str = "") -> Any:
        if isinstance(value, str):
            return (
                self._masked(value, in_value(name, value)) if names.is_secret_field(name, value) else self.text(value)
            )
        if isinstance(value, list | tuple):
            return [self._json(item, name) for item in value]
        if isinstance(value, dict):
            return {self.text(str(key)): self._json(item, str(key)) for key, item in value.items()}
        return value
