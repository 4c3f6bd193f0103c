"""Scrub each kind of record.

`ResponseScrubber` takes the response bodies, a window of events at a time. `RecordScrubber` takes all the rest: the
header, requests, response heads, notes and log lines.
"""

import hashlib
import re
from array import array
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import chain, groupby
from typing import Any, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from ratatoskr.core.credentials.documents import JsonSearch
from ratatoskr.core.credentials.found import JSON_ESCAPE, Credential, decoded
from ratatoskr.core.credentials.history import History, ResentPart, ShortBody
from ratatoskr.core.credentials.requests import in_body, in_header, in_url
from ratatoskr.core.limits import MAX_EVENT_BYTES, MIB
from ratatoskr.core.records import (
    Chunk,
    Close,
    Gap,
    Header,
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
from ratatoskr.core.resent import part_to_keep
from ratatoskr.core.wire.codings import is_compressed, plain_body
from ratatoskr.core.wire.headers import Headers
from ratatoskr.recording import deltas
from ratatoskr.recording.tokens import has_tokens
from ratatoskr.share.redact.draft import BodySlice, Draft, FileSpan
from ratatoskr.share.redact.events import Deltas, EventWindow, Layouts
from ratatoskr.share.redact.scrubbing import Scrubber, SearchTrace
from ratatoskr.share.redact.secrets import Secrets
from ratatoskr.share.redact.views import Utf8Text, has_json
from ratatoskr.timeline.stamped import GrowingText
from ratatoskr.timeline.timeline import Kind, Timeline
from ratatoskr.timeline.turn import Passage, Turn

_WINDOW_ITEMS, _WINDOW_BYTES = 16_384, 4 * MIB
_HEADS_REMEMBERED = 64  # of headers and of URLs, since most requests of a run have the same ones
_OVERLAP = 8  # each window starts with this fraction of the one before, as a secret may lie across their border

# An address, or escapes that may hide a secret.
_NEEDS_A_CLOSER_LOOK = re.compile(rb"@|%[0-9A-Fa-f\"]|\\(?:u00[2-7]|\\|/)")
_PARAMETER = re.compile(r"(?<=[?&])([^=&]*)=([^&]*)")
_OPTIONS_IN_A_QUERY = ("alt", "api-version", "beta", "stream")
_PROSE_OF_A_PROGRAM = ("text", "message", "traceback", "quote", "folder", "home")  # a prompt, or the user's name

_Text = TypeVar("_Text", str, bytes)


class _FirstPass:
    """What the first pass saw in a window or a request. Its texts wait in the draft."""

    def __init__(self, trace: SearchTrace, draft: Draft) -> None:
        self._texts = draft.append("\0".join(trace.texts).encode("utf-8", "surrogatepass"))
        self._replaced = tuple(trace.replaced)
        self._needs_second_pass = trace.needs_second_pass

    def missed_something(self, secrets: Secrets, draft: Draft) -> bool:
        """Whether a secret that was learnt elsewhere may be here."""
        if not secrets.known:
            return False
        if self._needs_second_pass or not secrets.parts_of_others.isdisjoint(self._replaced):
            return True
        return any(secrets.recognise(draft.read(self._texts).decode("utf-8", "surrogatepass")))


class _Visit(Struct):
    """A window that has been scrubbed once."""

    group: Turn | str
    positions: Sequence[int]
    seen: _FirstPass


class ResponseScrubber:
    """Scrubs every window once, and then goes back to those that may hold a secret that was learnt elsewhere."""

    def __init__(self, timeline: Timeline, scrubber: Scrubber, draft: Draft) -> None:
        self.oversize = 0  # events that were blanked whole
        self._timeline = timeline
        self._scrubber = scrubber
        self._draft = draft
        self._layouts = Layouts()
        self._line_layouts: deltas.Layouts = []
        self._visits: list[_Visit] = []

    def first_pass(self, progress: Callable[[float], None]) -> None:
        for group, all_positions in self._groups().items():
            for positions in self._windows(all_positions):
                self._visits.append(_Visit(group, positions, _FirstPass(self._scrub(group, positions), self._draft)))
                progress(positions[-1] / len(self._timeline))
        for stream in self._timeline.streams.values():  # those with no item hold only white space and brackets
            self._draft.add(stream)

    def second_pass(self, progress: Callable[[float], None]) -> None:
        for done, visit in enumerate(self._visits):
            if visit.seen.missed_something(self._scrubber.secrets, self._draft):
                self._scrub(visit.group, visit.positions)
            progress(done / len(self._visits))

    def _groups(self) -> dict[Turn | str, "array[int]"]:
        """The positions of the items of each turn and side channel."""
        timeline = self._timeline
        groups: defaultdict[Turn | str, array[int]] = defaultdict(lambda: array("I"))
        of_stream = {
            number: groups[stream.request.role if stream.turn is None else timeline.turns[stream.turn]]
            for number, stream in timeline.streams.items()
        }
        oversize = int(Kind.OVERSIZE)
        for position, (kind, number) in enumerate(zip(timeline.kinds, timeline.stream_numbers, strict=True)):
            if kind < oversize:
                of_stream[number].append(position)
            elif kind == oversize:
                self._draft.blank(timeline.streams[number], timeline.starts[position], timeline.ends[position])
                self.oversize += 1
        return groups

    def _windows(self, positions: "array[int]") -> Iterator[Sequence[int]]:
        starts, ends = self._timeline.starts, self._timeline.ends
        first = size = 0
        for at, position in enumerate(positions):
            # A window is read in one piece, so it may not reach across an event that is too large.
            is_apart = at and starts[position] - ends[positions[at - 1]] > _WINDOW_BYTES
            if at - first >= _WINDOW_ITEMS or size > _WINDOW_BYTES or is_apart:
                yield positions[first:at]
                first = at if is_apart else at - (at - first + _OVERLAP - 2) // _OVERLAP
                size = 0
            size += ends[position] - starts[position]
        if positions:
            yield positions[first:]

    def _scrub(self, group: Turn | str, positions: Sequence[int]) -> SearchTrace:
        timeline, by_stream = self._timeline, defaultdict[int, list[int]](list)
        for number, run in groupby(positions, timeline.stream_numbers.__getitem__):
            by_stream[number] += run
        slices = {
            BodySlice(self._draft, timeline.streams[number], timeline.starts[own[0]], timeline.ends[own[-1]]): own
            for number, own in by_stream.items()
        }
        left = self._scrubber.trace = SearchTrace()
        texts = _assembled(group, positions[0], positions[-1]) if isinstance(group, Turn) else []
        if self._is_plainly_harmless(list(slices), texts):
            return left
        EventWindow(self._scrubber, self._layouts, texts).scrub(timeline, slices)
        for body_slice in slices:
            body_slice.save()
        return left

    def _is_plainly_harmless(self, slices: list[BodySlice], assembled: list[Deltas]) -> bool:
        """Most replies hold no secret, and the recorder's way to join deltas shows that quickly."""
        scrubber, data = self._scrubber, slices[0].original
        if scrubber.prose or scrubber.secrets.patterns or scrubber.is_second_pass or len(slices) > 1:
            return False
        if slices[0].stream.framing not in ("sse", "ndjson") or _NEEDS_A_CLOSER_LOOK.search(data) or has_tokens(data):
            return False
        batch = deltas.DeltaJoiner(self._line_layouts).read(data + b"\n", 0)
        spelled = [decoded(text.data.decode("utf-8", "surrogateescape"), JSON_ESCAPE) for text in batch.grown]
        batch.forget_texts()
        texts = {*spelled, *("".join(delta for _, delta in text) for text in assembled)}
        texts.add(batch.sample.decode("utf-8", "surrogateescape"))
        named = chain(JsonSearch(data.decode("latin-1")), *map(in_body, filter(has_json, spelled)))
        return not (batch.structured or any(named) or scrubber.holds_a_secret("\n".join(texts)))


def _assembled(turn: Turn, first: int, last: int) -> list[Deltas]:
    """The deltas between two positions, of each choice's text and thinking and each call's arguments."""
    texts: defaultdict[object, Deltas] = defaultdict(list)
    for part in turn.parts:
        if isinstance(part, Passage):
            texts[part.kind, part.choice] += _deltas(part.text, first, last)
        else:
            texts[part] += _deltas(part.arguments, first, last)
    return list(texts.values())


def _deltas(text: GrowingText, first: int, last: int) -> Deltas:
    low, high = bisect_left(text.positions, first), bisect_right(text.positions, last)
    if low == high:
        return []
    base = text.ends[low - 1] if low else 0
    whole, ends = text.slice(base, text.ends[high - 1]), [end - base for end in text.ends[low:high]]
    return list(zip(text.positions[low:high], map(whole.__getitem__, map(slice, [0, *ends], ends)), strict=True))


class _ScrubbedOnce(Struct):
    """The new parts of a request, as the first pass left them in the draft. `digest` is of what it was given."""

    digest: bytes
    copy: FileSpan
    seen: _FirstPass


class _ScrubbedList(Struct):
    """The copy of one of a request's lists, and where it starts in the body."""

    start: int
    data: memoryview


def _scrubbed_before(part: ResentPart[_ScrubbedList]) -> memoryview:
    return part.note.data[part.earlier_start - part.note.start :][: part.end - part.start]


class RecordScrubber:
    """Goes over the records once for each pass. Response bodies come from `draft`, where they were scrubbed before."""

    def __init__(self, timeline: Timeline, scrubber: Scrubber, draft: Draft) -> None:
        self.zeroed: set[tuple[str, int]] = set()  # the bodies that could not be searched
        self._timeline = timeline
        self._scrubber = scrubber
        self._draft = draft
        self._unsent: dict[int, tuple[memoryview, int]] = {}  # of a request's body: the copy, and the original's size
        self._history: History[_ScrubbedList] = History()
        self._scrubbed_once: dict[int, _ScrubbedOnce] = {}  # by stream
        self._header = lru_cache(_HEADS_REMEMBERED)(self._scrub_header)
        self._url = lru_cache(_HEADS_REMEMBERED)(self._scrub_url)

    def header(self, header: Header) -> Header:
        # The command line may hold prompts, and under --prose only its first two words say nothing of them.
        command = [self._text(word) for word in header.command[: 2 if self._scrubber.prose else None]]
        profile, source = self._text(header.profile), self._text(header.profile_source)
        return replace(header, command=command, profile=profile, profile_source=source, exact=False)

    def records(self, records: Iterable[Record]) -> Iterator[Record]:
        yield from map(self._record, records)
        self._history = History()  # the next pass knows more secrets
        self._header.cache_clear()
        self._url.cache_clear()

    def _record(self, record: Record) -> Record:
        if isinstance(record, Chunk):
            data = self._draft.next_bytes(record.stream, len(record.data))
            if record.undecoded:
                self.zeroed.add(("response", record.stream))
            return replace(record, data=bytes(len(data)) if record.undecoded else data)
        self._scrubber.trace = SearchTrace()
        match record:
            case Request():
                self._unsent[record.stream] = self._request_body(record.stream)
                body = self._next_part(record.stream, len(record.body))
                frames = with_texts_changed(record.frames, self._program_text)
                record = replace(record, frames=frames, test=self._text(record.test))
                return replace(record, url=self._url(record.url), headers=self._headers(record.headers), body=body)
            case RequestChunk():
                return replace(record, data=self._next_part(record.stream, len(record.data)))
            case Sent():
                if record.binary and not record.data.startswith(b"{"):
                    self.zeroed.add(("request", record.stream))
                    return replace(record, data=bytes(len(record.data)))
                found = in_body(record.data.decode("utf-8", "surrogateescape"))
                return replace(record, data=self._text(record.data, prose=True, found=found))
            case Response():
                return replace(record, reason=self._text(record.reason), headers=self._headers(record.headers))
            case Note():
                text = self._text(record.text, prose=record.level != "info")  # a failure may quote a prompt
                is_a_kind = record.kind == "fault" and isinstance(record.data, str)  # `check` goes by it
                return replace(record, text=text, data=(self._text if is_a_kind else self._value)(record.data))
            case Log():
                return replace(record, text=self._text(record.text, prose=True))
            case Close() | Gap() | Trailer():
                return replace(record, reason=self._text(record.reason))
            case _:
                return with_texts_changed(record, self._program_text)

    def _program_text(self, field: str, text: str) -> str:
        return self._url(text) if field == "variables" else self._text(text, prose=field in _PROSE_OF_A_PROGRAM)

    def _request_body(self, number: int) -> tuple[memoryview, int]:
        stream = self._timeline.streams[number]
        if stream.request_size <= MAX_EVENT_BYTES:
            body, _ = plain_body(stream.request.headers, stream.request_body())
            if not body or not is_compressed(stream.request.headers, body):
                return memoryview(self._body(number, body)), stream.request_size
        self.zeroed.add(("request", number))
        return memoryview(b""), stream.request_size

    def _body(self, stream: int, body: bytes) -> bytes:
        """Scrub what is new in a request. A --pattern that reaches across strings must see all of it."""
        scrubber = self._scrubber
        is_needed_whole = scrubber.secrets.patterns and scrubber.wide_matches(body.decode("utf-8", "surrogateescape"))
        short = ShortBody(body, [], []) if is_needed_whole else self._history.shortened(body)
        copy = short.rebuilt(self._new_parts(stream, short.data), _scrubbed_before)
        for items in short.lists:
            items.note = _ScrubbedList(items.start, part_to_keep(copy, items.start, items.end))
        return copy

    def _new_parts(self, stream: int, data: bytes) -> bytes:
        """The second pass keeps what the first made of them, unless a secret from elsewhere may be in them."""
        first, digest = self._scrubbed_once.pop(stream, None), hashlib.sha256(data).digest()
        if first and first.digest == digest and not first.seen.missed_something(self._scrubber.secrets, self._draft):
            return self._draft.read(first.copy)
        copy = self._text(data, prose=True, found=in_body(data.decode("utf-8", "surrogateescape")))
        if not self._scrubber.is_second_pass:
            seen = _FirstPass(self._scrubber.trace, self._draft)
            self._scrubbed_once[stream] = _ScrubbedOnce(digest, self._draft.append(copy), seen)
        return copy

    def _next_part(self, stream: int, size: int) -> bytes:
        """The last part takes all that is left, which is more where the original was compressed."""
        copy, unsent = self._unsent.pop(stream, (memoryview(b""), 0))
        if size < unsent:
            self._unsent[stream] = copy[size:], unsent - size
        part = bytes(copy[:size] if size < unsent else copy)
        return part if copy.obj else bytes(size)

    def _scrub_url(self, url: str) -> str:
        """A client that streams with GET has its prompt in the query."""

        def parameter(match: re.Match[str]) -> str:
            return f"{match[1]}={self._text(match[2], match[1], prose=match[1] not in _OPTIONS_IN_A_QUERY)}"

        url = self._text(url, found=in_url(url))
        return _PARAMETER.sub(parameter, url) if self._scrubber.prose else url

    def _headers(self, headers: Headers) -> Headers:
        return [self._header(name, value) for name, value in headers]

    def _scrub_header(self, name: str, value: str) -> tuple[str, str]:
        encoding = "latin-1" if max(value, default="") <= "\xff" else "utf-8"
        sent = value.encode(encoding, "replace")
        found = in_header(name, sent.decode("utf-8", "surrogateescape"))
        return self._text(name), self._text(sent, name, found=found).decode(encoding)

    def _value(self, value: Any, name: str = "") -> Any:
        if isinstance(value, dict):
            return {self._text(str(key)): self._value(item, str(key)) for key, item in value.items()}
        if isinstance(value, list):
            return [self._value(item, name) for item in value]
        return self._text(value, name, prose=True) if type(value) in (str, bytes) else value

    def _text(self, text: _Text, name: str = "", *, prose: bool = False, found: Iterable[Credential] = ()) -> _Text:
        """`found` is what masking would find in it, for a file that was recorded before masking knew of that."""
        if isinstance(text, str):
            return self._text(text.encode("utf-8", "replace"), name, prose=prose, found=found).decode()
        copy = bytearray(text)
        view = Utf8Text(text, copy, 0, len(text))
        self._scrubber.text(view, name, prose=prose)
        self._scrubber.credentials(view, found)
        return bytes(copy)
