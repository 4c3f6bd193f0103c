"""Keep credentials off the disk.

Theory of operation

The writer passes every record through one `Masker`, which finds credentials in two ways.

1. By place. `core.credentials` knows where a credential stands, such as an `Authorization` header or an `api_key`
   field, and what vendors' keys look like.
2. By value. Each credential that was found, or that the user or the environment gave, is remembered. From then on it is
   masked wherever it turns up, such as in a prompt or a log line. A plain word, like "letmein", may just be that word.
   So it is masked in a request only after a word such as "password", or as a whole value if the user gave it as a key.

When the recording ends, `hindsight.py` looks for those values in what was stored before they were known.

A credential becomes a label such as `[masked-1]`. Equal credentials get equal labels, so a reader can still see that
two requests used the same key.

Any part of a request may show that something in another part is secret. So the headers and the URL are learnt before
anything is masked, and a body that is sent in parts is held back until it is whole.

An agent resends its history, so only the new parts of a body are searched (`core.credentials.history`). What was found
in the rest is reused. When a value is learnt, the next request is searched for known values in full.

A model's event stream is stored byte for byte, with a note wherever it holds a secret. Any other reply is held back
until it has been searched, and its secrets are covered in place. `replies.py` tells the two apart and searches both.
"""

import base64
import hashlib
import re
from collections import deque
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, starmap
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from ratatoskr.core.credentials import names
from ratatoskr.core.credentials.encoded import in_encoded, text_in_base64
from ratatoskr.core.credentials.found import Credential, Form, in_bytes, merged
from ratatoskr.core.credentials.history import History, ShortBody
from ratatoskr.core.credentials.known import LONGEST_SPELLING, SHORTEST_KEY, KnownValues
from ratatoskr.core.credentials.requests import in_arguments, in_body, in_header, in_log, in_url
from ratatoskr.core.credentials.text import REACH_OF_A_NAME, in_value, is_quoted_as_a_password
from ratatoskr.core.limits import MAX_EVENT_BYTES
from ratatoskr.core.records import (
    Chunk,
    Close,
    Gap,
    Header,
    Log,
    Note,
    Output,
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
from ratatoskr.recording.covers import Patches
from ratatoskr.recording.replies import Learnt, ReplySearch, Sighting

_TOML_PAIR = re.compile(r"([\w-]{1,100})[\"']?\s*=\s*[\"']([^\"'{}\n/][^\"'{}\n]*)[\"']")
_TO_THE_LAST_BREAK = re.compile(rb'.*(?=,\s*")|.*[\s&]', re.DOTALL)
_BEFORE_A_VALUE = re.compile(rb'(?:"\s*:\s*"|=|/|^|^\w+ )\Z')
_CONTEXT_OF_A_LINE = 256  # characters
_MOST_RECENT, _LONGEST_RECENT = 512, 4096  # texts, and characters of one
_STALL_MICROSECONDS = 500_000
_SHORTEST_PASSWORD, _SHORTEST_COOKIE = 4, 16  # to be masked by value
_MOST_KEYS, _MOST_COOKIES = 128, 32  # counted apart, since a proxy may see a fresh cookie on every request

_Span = tuple[int, int, str]  # a start and an end in bytes, and the label to put there


class _Upload(Struct):
    """A request body that has not ended. It is masked whole, as any part may show what is secret in another."""

    headers: Headers
    held: bytearray


class _Searched(Struct):
    """What was found in one request's body, in order. It is the note on each list of that body."""

    by_place: list[Credential]
    by_value: dict[KnownValues, list[Credential]]
    versions: dict[KnownValues, int]


class _Reply:
    """A response body on its way to the disk."""

    def __init__(self, stream: int, search: ReplySearch) -> None:
        self.search = search
        self._stream = stream
        self._held: deque[Chunk] = deque()
        self._patches = Patches()
        self._last_t: int | None = None  # of the last chunk, until the stream is found to have stalled

    def add(self, chunk: Chunk) -> list[Record]:
        chunk.offset, self._last_t = self.search.size, chunk.t
        self._held.append(chunk)
        return self._release(chunk.t, self.search.feed(chunk))

    def finish(self, t: int | None, skipped: int = 0) -> list[Record]:
        return self._release(t, self.search.finish(skipped))

    def stalled(self, now: int) -> list[Record]:
        if self._last_t is None or now - self._last_t < _STALL_MICROSECONDS:
            return []
        self._last_t = None
        return self._release(now, self.search.broken_off())

    def _release(self, t: int | None, sightings: list[Sighting]) -> list[Record]:
        """Return the chunks that can be stored now, and a note for each secret that they or earlier ones hold."""
        search, held = self.search, self._held
        is_exact, settled = search.is_exact, search.settled
        notes: list[Note | None] = []
        for sighting in sightings:
            if not is_exact:
                self._patches.add(sighting.place.as_patches())
            is_masked = not is_exact and bool(held) and sighting.offset >= held[0].offset
            notes.append(sighting.note(t, self._stream, is_masked=is_masked))
        ready: list[Record] = []
        while held and (is_exact or held[0].offset + len(held[0].data) <= search.searched):
            chunk = held.popleft() if is_exact else self._patches.over(held.popleft())
            unsettled = chunk.offset + len(chunk.data) - settled
            ready.append(replace(chunk, unsettled=unsettled) if unsettled > 0 else chunk)
        return [*ready, *filter(None, notes)]


class Masker:
    """Replaces the credentials in one recording's records. Equal credentials get equal masks."""

    def __init__(self, expected: Iterable[str] = (), first_label: int = 1) -> None:
        """The `expected` keys are masked wherever they turn up."""
        self._first_label = first_label
        self._labels: dict[bytes, int] = {}  # by digest, so that a day of signed requests takes little memory
        self._keys, self._cookies = KnownValues(_MOST_KEYS), KnownValues(_MOST_COOKIES)
        self._forms = {self._keys: Form.NAMED, self._cookies: Form.COOKIE}
        self._learnt = Learnt((self._keys, self._cookies), self._mask)
        self._history: History[_Searched] = History()
        self._user_keys: set[str] = set()
        self._uploads: dict[int, _Upload] = {}
        self._replies: dict[int, _Reply] = {}
        self._last_output: dict[str, str] = {}  # by where it went
        # Most requests of a run have the same headers and stack. Each result holds until something is learnt.
        self._recent: dict[Hashable, str] = {}
        self._requests = 0
        self.expect(expected)
        # `hindsight.py` searches those requests again. The expected keys do not count, as nothing came before them.
        self.requests_before_last_secret: int | None = None

    def expect(self, keys: Iterable[str]) -> None:
        for key in filter(names.is_generated, keys):
            self._add_known(self._keys, key)

    def learn(self, secret: str) -> None:
        """Mask a key that the user gave, whatever header or field it goes in."""
        self._user_keys.add(secret)
        self._recent.clear()
        self._mask(Credential(0, 0, secret))

    def records(self, record: Record) -> list[Record]:
        """Return what to store for a record, which for part of a body may be nothing yet."""
        match record:
            case Chunk():
                return self._reply(record.stream).add(record)
            case Request():
                return self._request(record)
            case RequestChunk():
                data, notes = self._body_so_far(record, record.data, record.more)
                return [replace(record, data=data), *notes] if data or not record.more else [*notes]
            case Output():
                return [replace(record, text=self._output(record))]
            case Response():
                self._reply(record.stream).search.take_response(record)
            case Close() | Gap() | Trailer():
                return [*self._ending(record), self.masked(record)]
        return [self.masked(record)]

    def held_back(self) -> list[Record]:
        """Return what is left of the replies that were never closed."""
        replies, self._replies = self._replies, {}
        return [record for reply in replies.values() for record in reply.finish(None)]

    def stalled(self, now: int) -> list[Record]:
        """Return a note for each stream that has stalled in the middle of a secret, which a follower soon shows."""
        return [record for reply in self._replies.values() for record in reply.stalled(now)]

    def masked(self, record: Record) -> Record:
        """Mask one record by itself. A chunk of a reply cannot be, and is returned as it is."""
        match record:
            case Chunk():
                return record
            case Request():
                return replace(self._head(record), body=self.body(record.body))
            case RequestChunk() | Sent():
                return replace(record, data=self.body(record.data))
            case Response():
                return replace(record, headers=self.headers(record.headers), reason=self.text(record.reason))
            case Note(kind="profile", data={"name": name, "source": source}):
                return replace(record, data={"name": name, "source": self.source(source)})
            case Note():
                return replace(record, text=self.text(record.text), data=self._json(record.data))
            case Log():
                return replace(record, text=self.text(record.text))
            case Close() | Gap() | Trailer():
                return replace(record, reason=self.text(record.reason))
            case _:
                return with_texts_changed(record, self._program_text)

    def search_for(self, request: Request) -> ReplySearch:
        """Start a search of a request's reply, which shares the values that this masker knows."""
        return ReplySearch(request, self._learnt)

    def search_again_for(self, request: Request) -> ReplySearch:
        """Start a search that uses the keys that this masker knows, and adds none."""
        return ReplySearch(request, Learnt([self._keys], lambda credential: None))

    def without_known(self, data: bytes) -> bytes:
        """Mask the keys that are known by now, and look for no others."""
        found = [Credential(*place) for place in self._keys.find(data)]
        return _spliced(data, self._known_spans(data, {self._keys: found}, is_request=True))

    def header(self, header: Header) -> Header:
        return replace(header, command=self.command(header.command), profile_source=self.source(header.profile_source))

    def _program_text(self, field: str, text: str) -> str:
        return self.url(text) if field == "variables" else self.text(text)

    def headers(self, headers: Headers) -> Headers:
        self._learn_from(headers)
        return [(header[0], self._recent.get(header) or self._header(*header)) for header in headers]

    def _learn_from(self, headers: Headers) -> None:
        self._learn_all(chain.from_iterable(starmap(in_header, headers)))

    def _header(self, name: str, value: str) -> str:
        return self._remember((name, value), self._masked(value, in_header(name, value)))

    def url(self, url: str) -> str:
        return self._recent.get((url,)) or self._remember((url,), self._masked(url, in_url(url)))

    def _remember(self, key: Hashable, masked: str) -> str:
        if len(self._recent) >= _MOST_RECENT:
            self._recent.clear()
        if len(masked) <= _LONGEST_RECENT:
            self._recent[key] = masked
        return masked

    def body(self, body: bytes) -> bytes:
        """Mask a request body or a socket message. Every other byte stays as it is."""
        if not body:
            return body
        short = self._history.shortened(body)
        text = short.data.decode("utf-8", "surrogateescape")
        found = self._learn_all(credential for part in short.resent for credential in part.carry(part.note.by_place))
        new = self._learn_all(in_body(text)) + self._learn_all(in_encoded(text, self._in_decoded))
        found = merged([*found, *short.in_body(in_bytes(text, merged(new)))])
        spans = self._labelled(found)
        by_value = {known: _known_in_body(known, body, short) for known in self._forms}
        searched = _Searched(found, by_value, {known: known.version for known in self._forms})
        for items in short.lists:
            items.note = searched
        masked = _spliced(body, spans + self._known_spans(body, by_value, is_request=True))
        return self._learnt.contexts.in_request(masked)

    def _in_decoded(self, text: str) -> list[Credential]:
        """Search what some base64 or hex spells, in which each character is a byte."""
        known = (Credential(*place) for values in self._forms for place in values.find(text.encode("latin-1")))
        return [*in_body(text), *(key for key in known if names.is_distinctive(key.value))]

    def _in_log(self, text: str) -> list[Credential]:
        return [*in_log(text), *in_encoded(text, self._in_decoded)]

    def text(self, text: str) -> str:
        """Mask an error or a log line. This guesses more freely, since a wrong guess spoils little there."""
        if not text or text in self._recent:
            return self._recent.get(text, text)
        return self._remember(text, self._masked(text, self._in_log(text), is_request=False))

    def source(self, profile: str) -> str:
        """Mask a profile's text. Only known values are masked: its `{key}` placeholders must still parse."""
        for name, value in _TOML_PAIR.findall(profile):
            if names.is_secret_field(name, value):
                self._recent.clear()
                self._user_keys.update(credential.value for credential in self._learn_all(in_value(name, value)))
        return self._masked(profile, (), is_request=False)

    def command(self, arguments: Sequence[str]) -> list[str]:
        found = [self._learn_all(own) for own in in_arguments(arguments)]
        return [self._masked(argument, own, is_request=False) for argument, own in zip(arguments, found, strict=True)]

    def _output(self, output: Output) -> str:
        """Mask some lines of a program's output. Those before may show that one is a secret, as in a private key."""
        earlier = self._last_output.get(output.to, "")
        whole = earlier + output.text
        is_in_a_key_file = whole.rfind("-----BEGIN") > whole.rfind("-----END")
        self._last_output[output.to] = whole[-(LONGEST_SPELLING if is_in_a_key_file else _CONTEXT_OF_A_LINE) :]
        spans = self._byte_spans(whole, self._in_log(whole))
        data, start = whole.encode("utf-8", "replace"), len(earlier.encode("utf-8", "replace"))
        return self._with_masks(data, spans, is_request=False, skip=start).decode("utf-8", "replace")

    def _request(self, request: Request) -> list[Record]:
        self._learn_from(request.headers)  # each part may hold what only another shows to be secret
        self._learn_all(in_url(request.url))
        self._replies[request.stream] = _Reply(request.stream, self.search_for(request))
        self._uploads[request.stream] = _Upload(request.headers, bytearray())
        body, notes = self._body_so_far(request, request.body, request.more)
        masked = replace(self._head(request), body=body)
        self._requests += 1
        return [masked, *notes]

    def _head(self, request: Request) -> Request:
        if request.frames or request.test:
            frames = with_texts_changed(request.frames, self._program_text)
            request = replace(request, frames=frames, test=self.text(request.test))
        return replace(request, headers=self.headers(request.headers), url=self.url(request.url))

    def _reply(self, stream: int) -> _Reply:
        if stream not in self._replies:
            self._replies[stream] = _Reply(stream, self.search_for(Request(None, stream)))
        return self._replies[stream]

    def _body_so_far(self, part: Request | RequestChunk | Close, data: bytes, more: bool) -> tuple[bytes, list[Note]]:
        upload = self._uploads.pop(part.stream, None) or _Upload([], bytearray())
        if more:
            upload.held += data
            self._uploads[part.stream] = upload
            return self._take_overflow(upload.held), []
        body, is_whole = plain_body(upload.headers, b"".join([upload.held, data]) if upload.held else data)
        masked = self.body(body)
        if masked and part.stream in self._replies:
            self._replies[part.stream].search.take_request_body(masked)
        problem = "the request body cannot be decompressed to its end; the rest cannot be masked, and is not stored"
        notes = [] if is_whole else [Note(part.t, "undecoded", problem, "warning", part.stream)]
        return masked, notes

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
        """Yield what was held back of the bodies that this record ends or interrupts."""
        if isinstance(record, Gap) and record.stream is not None:
            yield from self._reply(record.stream).finish(record.t, record.size)
        elif isinstance(record, Trailer):
            yield from self.held_back()
        elif isinstance(record, Close):
            if reply := self._replies.pop(record.stream, None):
                yield from reply.finish(record.t)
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
        label = f"[masked-{self._labels.setdefault(digest, len(self._labels) + self._first_label)}]"
        shortest = _SHORTEST_PASSWORD if form is Form.PASSWORD else SHORTEST_KEY
        if form is Form.COOKIE:
            if len(value) >= _SHORTEST_COOKIE and names.is_generated(value):
                self._add_known(self._cookies, value)
        elif form is not Form.SIGNATURE and len(value) >= shortest:
            # A Kubernetes Secret is in base64, and an agent soon decodes it. One with a cover is only a file's part.
            if not (value in self._keys or credential.cover) and (plain := text_in_base64(value)):
                self._add_known(self._keys, plain)
            if not names.is_stock(value):
                self._add_known(self._keys, value)
            if form is Form.BASIC:
                with suppress(ValueError):
                    user, _, password = base64.b64decode(value).decode().partition(":")
                    self._mask(Credential(0, 0, password or user))
        return f'"{label}"' if form is Form.NUMBER else label

    def _add_known(self, known: KnownValues, value: str) -> None:
        if value not in known:
            self._recent.clear()
            if known is self._keys and names.is_distinctive(value):
                self.requests_before_last_secret = self._requests
        known.add(value)

    def _masked(self, text: str, found: Iterable[Credential], *, is_request: bool = True) -> str:
        data, found = text.encode("utf-8", "replace"), list(found)
        if found or any(self._keys.find(data)) or any(self._cookies.find(data)):
            data = self._with_masks(data, self._byte_spans(text, found), is_request)
        return data.decode("utf-8", "replace")

    def _byte_spans(self, text: str, found: Iterable[Credential]) -> list[_Span]:
        return self._labelled(in_bytes(text, merged(self._learn_all(found)), "replace"))

    def _labelled(self, found: Iterable[Credential]) -> list[_Span]:
        return [(credential.start, credential.end, self._mask(credential)) for credential in found]

    def _with_masks(self, data: bytes, spans: list[_Span], is_request: bool, skip: int = 0) -> bytes:
        """Return `data` from `skip` on, with a label in place of each of `spans` and of each known value."""
        by_value = {known: [Credential(*place) for place in known.find(data)] for known in self._forms}
        return _spliced(data, spans + self._known_spans(data, by_value, is_request), skip)

    def _known_spans(self, data: bytes, by_value: dict[KnownValues, list[Credential]], is_request: bool) -> list[_Span]:
        return self._labelled(
            replace(key, form=self._forms[known])
            for known, found in by_value.items()
            for key in found
            if names.is_distinctive(key.value) or self._is_used_as_key(data, key.start, key.end, key.value, is_request)
        )

    def _is_used_as_key(self, data: bytes, start: int, end: int, value: str, is_request: bool) -> bool:
        """Whether a key that is a plain word stands here as the key. In a prompt, it is only a word."""
        before, after = data[max(start - REACH_OF_A_NAME, 0) : start], data[end : end + 1]
        if is_quoted_as_a_password(before.decode("latin-1"), after.decode("latin-1")):
            return True
        if len(value) < SHORTEST_KEY or after.isalnum() or before[-1:].isalnum():
            return False
        if not is_request:
            return True
        starts_a_value, ends_a_value = _BEFORE_A_VALUE.search(before[-32:]) is not None, after in b'"&/?'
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


def _known_in_body(known: KnownValues, body: bytes, short: ShortBody[_Searched]) -> list[Credential]:
    """Each known value in a body, in order. A resent part is searched only if the values have changed since."""
    found: set[Credential] = set()
    start, searches = 0, []
    for part in short.resent:
        if part.note.versions[known] == known.version:
            found.update(part.carry(part.note.by_value[known]))
            if part.end - part.start > 2 * known.longest:  # a value may lie across either of its ends
                searches.append((start, part.start + known.longest))
                start = part.end - known.longest
    for first, last in [*searches, (start, len(body))]:
        found.update(Credential(first + low, first + high, value) for low, high, value in known.find(body[first:last]))
    return sorted(found, key=lambda key: (key.start, key.end, key.value))


def _spliced(data: bytes, spans: list[_Span], skip: int = 0) -> bytes:
    pieces: list[bytes] = []
    at = skip
    for start, end, mask in sorted(spans, key=lambda span: (span[0], -span[1])):
        if start >= at or (end > skip and not pieces):
            pieces += [data[at:start], mask.encode()]
        at = max(at, end)
    return b"".join([*pieces, data[at:]]) if pieces else data[skip:]
