"""Search the body of a reply for secrets as it arrives.

Theory of operation

A reply is one of two things. A model's event stream is stored byte for byte, so the recorder only notes where its
secrets are. Anything else, such as an error, a login or a tool's answer, is masked before it is stored. `is_exact` says
which, from the request, the head and the first bytes. Either way the search gives a `Sighting` for each secret.

How a body is searched depends on its framing. A document is searched once, when it is whole. A stream is searched
three ways as it grows: its raw bytes, any event whose keys may show a credential, and the texts that its deltas spell
(`deltas.py`). Only the last few hundred bytes of each text are kept. Nearly every read is harmless, so each
search has a quick test before it. Where tokens spell a secret again, `tokens.py` covers them. A stream may break in the
middle of a key, so the ends of its texts are kept for the stream that resumes it.

Two offsets tell the callers how far they can go. The recorder stores a masked reply up to `searched`. A reader that
follows the file shows a stream up to `settled`, which stays behind while a text ends in what may be the start of a key.
"""

import re
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Literal, TypeAlias

import msgspec
from msgspec import Struct, field

from ratatoskr.core.credentials.found import JSON_ESCAPE, Credential, Finder, decoded
from ratatoskr.core.credentials.known import LONGEST_SPELLING, KnownValues
from ratatoskr.core.credentials.requests import in_body
from ratatoskr.core.credentials.shapes import shaped_keys
from ratatoskr.core.limits import MAX_EVENT_BYTES, MIB
from ratatoskr.core.records import SOCKET, STDIO, TURN, Chunk, Level, Note, Request, Response
from ratatoskr.core.wire.body import SSE_TYPE, BodyParser, is_ndjson_type, media_type
from ratatoskr.core.wire.eventstream import EVENT_STREAM_TYPE
from ratatoskr.core.wire.headers import header_list, header_value
from ratatoskr.recording import tokens
from ratatoskr.recording.covers import Place, RecentFrames, cover
from ratatoskr.recording.deltas import DeltaJoiner, JoinedText, Layouts, Span
from ratatoskr.recording.reply_secrets import ReplySecrets, in_event, in_login, in_prose, in_raw_http, in_refusal

_Form: TypeAlias = Literal["undecided", "document", "undecoded", "lines", "frames", "messages"]
_STREAMED = ("lines", "frames", "messages")

_LOGIN_PATH = re.compile(
    r"://[^/?]*[^?]*/(?:o?auth\d?|log[-_]?in|sign[-_]?in|(?:\w+[-_])?token|authenticate|credentials?)(?:[/?]|$)", re.I
)
_ASKS_A_MODEL = re.compile(rb'"(?:model|messages|contents|prompt)"\s*:')
_LINE = re.compile(rb"[^\r\n]+")
_BINARY = re.compile(rb"[\0-\x08\x0e-\x1a]")
_MOST_HELD = MIB
_SEARCHED_AT_ONCE = 64 * 1024
_SNIFFED_AT_ONCE = 8192
_RAW_OVERLAP = 4096  # of an unfinished line, which is searched again with the next read
_KEPT_OF_A_TEXT = 256
_PATIENCE = 4096  # bytes of other events, after which a text is taken to have ended
_LONGEST_ESCAPE = 6
_ENDS_KEPT = 64  # of the texts of earlier streams


class Sighting(Struct):
    """One secret in a body. It has a `level` if `check` should report it."""

    place: Place
    level: Level | None = None

    @property
    def offset(self) -> int:
        return self.place.spans[0][0]

    def note(self, t: int | None, stream: int, *, is_masked: bool) -> Note | None:
        """The note to store for it. One that `is_masked` in the file needs no place."""
        data = {"offset": self.offset} | ({} if is_masked else msgspec.to_builtins(self.place))
        if self.level:
            text = (
                f"the response body holds {'a JWT' if self.level == 'info' else 'a credential'} at byte {self.offset:,}"
            )
            return Note(t, "key-echoed", text, self.level, stream, data=data)
        return None if is_masked else Note(t, "secret", stream=stream, data=data)


class Learnt(Struct):
    """What the searches of one recording share. `learn` adds a value to those that are `known`."""

    known: Sequence[KnownValues]
    learn: Callable[[Credential], object]
    contexts: tokens.CoveredContexts = field(default_factory=tokens.CoveredContexts)
    layouts: Layouts = []
    text_ends: deque[bytes] = field(default_factory=lambda: deque(maxlen=_ENDS_KEPT))


class ReplySearch:
    """Searches the reply to one request."""

    def __init__(self, request: Request, learnt: Learnt) -> None:
        self.size = 0
        self._learnt = learnt
        self._may_resume = (
            request.method == "GET" or request.continues is not None or header_value(request.headers, "last-event-id")
        )
        self._is_all_tokens = request.url.partition("?")[0].endswith("/tokenize")
        self._request_body = b""
        self._method, self._is_turn, self._is_for_a_tool = request.method, request.role == TURN, request.tool
        self._is_login = bool(_LOGIN_PATH.search(request.url[:2048]))
        self._may_be_models = self._is_turn and request.method != STDIO and not self._is_login
        self._is_socket = request.socket is not None or request.role == SOCKET
        self._form: _Form = "messages" if self._is_socket else "undecided"
        self._response = Response(None, request.stream, 200)
        self._sniffer: BodyParser | None = None
        self._secrets = ReplySecrets(learnt.known, learnt.learn)
        self._joiner = DeltaJoiner(learnt.layouts)
        self._frames = RecentFrames()
        self._tokens = tokens.RecentTokens(learnt.contexts)
        self._held = bytearray()  # the end of the body, which has not been searched in full
        self._open_texts: dict[JoinedText, int] = {}  # each with the body's size when it last grew
        self._reported: set[tuple[Span, ...]] = set()
        self._levels: set[Level] = set()

    @property
    def is_exact(self) -> bool:
        """Whether this is a model's event stream, as far as can be told yet."""
        if self._form == "undecoded":
            kind = self._content_type
            return self._may_be_models and (kind in (SSE_TYPE, EVENT_STREAM_TYPE) or is_ndjson_type(kind))
        return self._may_be_models and self._form in _STREAMED

    @property
    def searched(self) -> int:
        return self.size - len(self._held)

    @property
    def settled(self) -> int:
        """No later sighting is expected to start before this offset."""
        if not (self._held or self._open_texts or self._tokens.has_any):
            return self.size
        holds_no_delta = self._form == "lines" and b'"' not in self._held
        recent = [text.offset for text, size in self._open_texts.items() if self.size - size < _PATIENCE]
        if self._tokens.has_any:
            recent.append(self._tokens.settled)
        return min([self.size if holds_no_delta else self.searched, *recent])

    @property
    def _content_type(self) -> str:
        return media_type(header_value(self._response.headers, "content-type"))

    def take_request_body(self, body: bytes) -> None:
        """`body` has been masked."""
        self._request_body = body
        if _is_rpc(body) or (self._is_for_a_tool and not _ASKS_A_MODEL.search(body)):
            self._may_be_models = False

    def take_response(self, response: Response) -> None:
        self._response = response
        self._secrets.has_failed = response.status >= 400
        if response.status >= 300:
            self._may_be_models = False
        if self._is_socket and response.status != 101:
            self._form = "undecided"

    def feed(self, chunk: Chunk) -> list[Sighting]:
        """Search the next chunk of the body."""
        found = []
        if chunk.undecoded and self._form != "undecoded":
            found, self._form = self.finish(), "undecoded"
        if self._method == "GET" and self._may_be_models and _is_rpc(chunk.data[:256]):
            self._may_be_models = False  # it is a tool server's feed
        if self._form != "messages":
            for at in range(0, len(chunk.data), _SEARCHED_AT_ONCE):
                found += self._take(chunk.data[at : at + _SEARCHED_AT_ONCE], ends=False)
            return found
        for piece in chunk.pieces():
            found += self._take(piece.data, ends=piece.ends_http_chunk)
        return found

    def finish(self, skipped: int = 0) -> list[Sighting]:
        """Search what is left, because the body has ended or because its next `skipped` bytes are lost."""
        if self.is_exact:
            self._learnt.text_ends += (bytes(text.data) for text in self._joiner.texts.values())
        found = list(self._take(b"", ends=True)) if self._held or self._tokens.has_any else []
        found += self.broken_off()
        self._joiner, self._open_texts = DeltaJoiner(), {}
        self.size += skipped
        return found

    def broken_off(self) -> list[Sighting]:
        """The secrets in whose middle the texts end, for a stream that has ended or stalled."""
        found = [sighting for text in self._open_texts for sighting in self._in_text(text, is_whole=True)]
        return [*found, *self._token_sightings()]

    def _take(self, data: bytes, *, ends: bool) -> Iterator[Sighting]:
        self._held += data
        self.size += len(data)
        self._sniff(data)
        if self._may_be_models and self._form not in _STREAMED:
            self._tokens.has_any |= tokens.has_tokens(self._held[-len(data) - _KEPT_OF_A_TEXT :])
        # Tokens may stand far from the text that they spell, so a document that has any is searched whole.
        is_full = len(self._held) > (MAX_EVENT_BYTES if self._tokens.has_any else _MOST_HELD)
        if self._form in _STREAMED:
            yield from self._in_stream(len(data), ends=ends or is_full)
        elif ends or is_full:
            yield from self._in_document(is_whole=ends)
            del self._held[: len(self._held) if ends else -LONGEST_SPELLING]
        elif self.is_exact:  # it is stored at once, so its secrets must be noted at once
            yield from self._in_document(is_whole=False)
            del self._held[:-_RAW_OVERLAP]
        yield from self._token_sightings()

    def _token_sightings(self) -> Iterator[Sighting]:
        if not self._tokens.has_any:
            return
        is_secret = self._tokens.spell_the_conversation and (
            bool(self._reported) or tokens.holds_a_mask(self._request_body)
        )
        patches = self._tokens.covers(of_the_conversation=is_secret)
        if self._form == "frames":
            patches = list(self._frames.translate(patches))
        if patches:
            yield Sighting(Place([(patches[0][0], 0)], patches))  # its span is empty, as it is no secret of its own

    def _sniff(self, data: bytes) -> None:
        if self._form not in ("undecided", "lines") or (self._sniffer and self._sniffer.framing):
            return
        if self._sniffer is None:
            arrays_stream = self._may_be_models and self._method != "GET"
            self._sniffer = BodyParser(self._content_type, arrays_stream=arrays_stream)
        for at in range(0, len(data), _SNIFFED_AT_ONCE):
            if self._sniffer.framing or self.size - len(data) + at > _MOST_HELD:
                break
            self._sniffer.sniff(data[at : at + _SNIFFED_AT_ONCE])
        if self._form == "undecided":
            self._form = self._form_shown(self._sniffer)

    def _form_shown(self, sniffer: BodyParser) -> _Form:
        if sniffer.framing == "event-stream":
            return "frames"
        if sniffer.framing not in (None, "document"):
            return "lines"
        # A model may also stream bare text, which has no length and does not start as JSON or a frame does.
        has_length = bool(header_value(self._response.headers, "content-length"))
        is_bare = self._content_type in ("", "text/plain") and self._held[:64].lstrip()[:1] not in b"{[\0\1"
        if self._may_be_models and is_bare and not has_length:
            return "lines"
        return "document" if sniffer.framing else "undecided"

    @property
    def _detector(self) -> Finder:
        if self._response.status in (401, 403):
            return in_refusal
        return in_login if self._is_login and not self._secrets.has_failed else in_event

    def _in_document(self, *, is_whole: bool) -> Iterator[Sighting]:
        data, offset = bytes(self._held), self.searched
        if self._form != "undecoded":
            is_json = data.startswith((b"{", b"["))
            found = self._secrets.find(data, self._detector, is_whole=is_whole, short_ones=is_json)
            if self._tokens.has_any:
                self._tokens.add(data, offset)
                if self._is_all_tokens and tokens.holds_a_mask(self._request_body):
                    self._tokens.secrets.append(offset)
        elif set(header_list(self._response.headers, "content-encoding")) - {"identity"} and _BINARY.search(data):
            yield Sighting(Place([(offset, len(data))]))  # it cannot be searched, but someone could still inflate it
            return
        else:
            found = self._secrets.find(data, in_raw_http, is_whole=is_whole, short_ones=True)
        yield from self._sightings(found, offset)

    def _in_stream(self, new: int, *, ends: bool) -> Iterator[Sighting]:
        held, offset = self._held, self.searched
        if self._form == "frames":
            lines = raw = self._frames.take(held, offset, is_last=ends)
            raw_offset = offset
        else:
            start = max(len(held) - new - _RAW_OVERLAP, 0)
            raw, raw_offset = bytes(held[start:]), offset + start
            last_break = -1 if self._form == "messages" else max(held.rfind(b"\n", start), held.rfind(b"\r", start))
            lines = bytes(held if ends else held[: last_break + 1])
        del held[: len(lines)]
        batch = self._joiner.read(lines, offset)
        is_exact = self.is_exact
        if self._may_be_models and (self._tokens.has_any or tokens.has_tokens(batch.sample)):
            self._tokens.add_lines(lines, offset, self._end_of_an_event, is_last=ends)
        for text in batch.begun if self._may_resume and is_exact else ():
            text.put_before(self._start_of_a_secret_before(text))
        for start, size in batch.structured if is_exact else self._events_in(lines, offset):
            event = lines[start - offset : start - offset + size]
            found = self._secrets.find(event, self._detector, is_whole=True, short_ones=not is_exact)
            yield from self._sightings(found, start)
        is_bare = self._sniffer is not None and self._sniffer.framing in (None, "document")
        if is_bare or self._secrets.may_hold_a_key(batch.sample + (raw[-len(held) :] if held else b"")):
            found = self._secrets.find(raw, in_prose if is_bare else shaped_keys, is_whole=ends)
            yield from self._sightings(found, raw_offset)
        # These come last, so that the cover of a whole secret is written over that of any one delta.
        for text in batch.grown:
            if self._secrets.is_harmless(_spelled(text.data, is_escaped=text.is_escaped), is_json=bool(text.is_json)):
                text.keep_last(_KEPT_OF_A_TEXT)
                self._open_texts.pop(text, None)
            else:
                yield from self._in_text(text, is_whole=False)
                self._trim(text)
        batch.forget_texts()

    @property
    def _end_of_an_event(self) -> re.Pattern[bytes]:
        if self._form != "lines" or self._sniffer is None:
            return tokens.END_OF_A_LINE
        return tokens.END_OF_AN_SSE_EVENT if self._sniffer.framing == "sse" else tokens.END_OF_A_JSON_EVENT

    def _start_of_a_secret_before(self, text: JoinedText) -> bytes:
        """The end of an earlier stream's text, if a secret begins there and goes on in this one."""
        own = bytes(text.data[:LONGEST_SPELLING])
        spelled = _spelled(own, is_escaped=text.is_escaped)
        for end in reversed(self._learnt.text_ends):
            for before in dict.fromkeys([end, _without_repeat(end, own)]):
                if self._secrets.lies_across(_spelled(before, is_escaped=text.is_escaped), spelled):
                    return before
        return b""

    def _events_in(self, lines: bytes, offset: int) -> list[Span]:
        if self._form == "messages":
            return [(offset, len(lines))]
        return [(offset + line.start(), len(line[0])) for line in _LINE.finditer(lines)]

    def _in_text(self, text: JoinedText, *, is_whole: bool) -> Iterator[Sighting]:
        detect: Finder = in_body if text.is_json else in_prose
        if not self.is_exact and self._method != "POST":  # a feed or a socket holds many answers, which are no one text
            detect = _nothing
        for found in self._secrets.find(bytes(text.data), detect, is_whole=is_whole, is_escaped=text.is_escaped):
            yield from self._sighting(found, text.spans(found.start, found.end))

    def _trim(self, text: JoinedText) -> None:
        """Keep enough of a text to find a secret that its next deltas complete."""
        length = self._secrets.open_length(_spelled(text.data[-LONGEST_SPELLING:], is_escaped=text.is_escaped))
        has_open_key = b"PRIVATE KEY" in text.data[-LONGEST_SPELLING:].rpartition(b"-----BEGIN")[2][:40]
        wanted = LONGEST_SPELLING if has_open_key else _KEPT_OF_A_TEXT + _LONGEST_ESCAPE * length
        text.keep_last(min(wanted, LONGEST_SPELLING))
        self._open_texts.pop(text, None)
        if length:
            self._open_texts[text] = self.size

    def _sightings(self, found: list[Credential], offset: int) -> Iterator[Sighting]:
        for credential in found:
            yield from self._sighting(credential, [(offset + credential.start, credential.end - credential.start)])

    def _sighting(self, credential: Credential, spans: list[Span]) -> Iterator[Sighting]:
        if not spans or tuple(spans) in self._reported:
            return
        self._reported.add(tuple(spans))
        self._tokens.secrets += (offset for offset, _ in spans)
        value = credential.value
        filler = credential.cover or ("9" if value.isdecimal() else "")  # a JSON number must remain one
        patches = cover(spans, filler.encode()) if filler else []
        if self._form == "frames":
            patches = list(self._frames.translate(patches or cover(spans)))
            if not patches:
                return
        is_expected = self._is_login or not self._is_turn or self._is_for_a_tool or self._form == "undecoded"
        level = (
            self._secrets.seriousness(value) if self._secrets.has_failed or self.is_exact or not is_expected else None
        )
        yield Sighting(Place(spans, patches), None if level in self._levels else level)
        if level:
            self._levels.add(level)


def _without_repeat(end: bytes, resumed: bytes) -> bytes:
    """A resumed stream may start by repeating the last events of the one that broke."""
    starts = range(max(len(end) - _KEPT_OF_A_TEXT, 0), len(end))
    return end[: next((at for at in starts if end[at : at + len(resumed)] == resumed[: len(end) - at]), len(end))]


def _spelled(data: bytes | bytearray, *, is_escaped: bool) -> str:
    text = data.decode("utf-8", "surrogateescape")
    return decoded(text, JSON_ESCAPE) if is_escaped else text


def _nothing(text: str) -> list[Credential]:
    return []


def _is_rpc(data: bytes) -> bool:
    from ratatoskr.dialects.jsonrpc import may_be_rpc  # the proxy's start should not wait for the dialects

    return may_be_rpc(data)
