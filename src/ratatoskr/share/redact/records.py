"""Scrub all of a recording but its response bodies: the header, requests, heads, notes and log lines."""

import re
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

from msgspec.structs import replace

from ratatoskr.core.credentials.found import Credential
from ratatoskr.core.credentials.requests import in_body, in_header, in_url
from ratatoskr.core.limits import MAX_EVENT_BYTES
from ratatoskr.core.records import Chunk, Header, Log, Note, Record, Request, RequestChunk, Response, Sent
from ratatoskr.core.wire.headers import Headers
from ratatoskr.recording.request_bodies import is_compressed, plain_body
from ratatoskr.share.redact.draft import Draft
from ratatoskr.share.redact.scrubbing import Leftover, Scrubber
from ratatoskr.share.redact.spelling import Bytes
from ratatoskr.timeline.timeline import Timeline

_PARAMETER = re.compile(r"(?<=[?&])([^=&]*)=([^&]*)")
_OPTIONS_IN_A_QUERY = ("alt", "api-version", "beta", "stream")

_Text = TypeVar("_Text", str, bytes)


class RecordScrub:
    """One pass over the records. Response bodies come from `draft`, where they were scrubbed before."""

    def __init__(self, timeline: Timeline, scrubber: Scrubber, draft: Draft) -> None:
        self.zeroed: set[tuple[str, int]] = set()  # the bodies that could not be searched
        self._timeline = timeline
        self._scrubber = scrubber
        self._draft = draft
        self._unsent: dict[int, tuple[memoryview, int]] = {}  # of a request's body: the copy, and the original's size

    def header(self, header: Header) -> Header:
        # The command line may hold prompts, and under --prose only its first two words say nothing of them.
        command = [self._text(word) for word in header.command[: 2 if self._scrubber.prose else None]]
        profile, source = self._text(header.profile), self._text(header.profile_source)
        return replace(header, command=command, profile=profile, profile_source=source, exact=False)

    def records(self, records: Iterable[Record]) -> Iterator[Record]:
        return map(self._record, records)

    def _record(self, record: Record) -> Record:
        if isinstance(record, Chunk):
            data = self._draft.next_bytes(record.stream, len(record.data))
            if record.undecoded:
                self.zeroed.add(("response", record.stream))
            return replace(record, data=bytes(len(data)) if record.undecoded else data)
        self._scrubber.leftover = Leftover()  # these are all read twice, so none is kept
        match record:
            case Request():
                self._unsent[record.stream] = self._request_body(record.stream)
                body = self._next_part(record.stream, len(record.body))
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
            case _:
                return replace(record, reason=self._text(record.reason))

    def _request_body(self, number: int) -> tuple[memoryview, int]:
        stream = self._timeline.streams[number]
        if stream.request_size <= MAX_EVENT_BYTES:
            body, _ = plain_body(stream.request.headers, stream.request_body())
            if not body or not is_compressed(stream.request.headers, body):
                found = in_body(body.decode("utf-8", "surrogateescape"))
                return memoryview(self._text(body, prose=True, found=found)), stream.request_size
        self.zeroed.add(("request", number))
        return memoryview(b""), stream.request_size

    def _next_part(self, stream: int, size: int) -> bytes:
        """The last part takes all that is left, which is more where the original was compressed."""
        copy, unsent = self._unsent.pop(stream, (memoryview(b""), 0))
        if size < unsent:
            self._unsent[stream] = copy[size:], unsent - size
        part = bytes(copy[:size] if size < unsent else copy)
        return part if copy.obj else bytes(size)

    def _url(self, url: str) -> str:
        """A client that streams with GET has its prompt in the query."""

        def parameter(match: re.Match[str]) -> str:
            return f"{match[1]}={self._text(match[2], match[1], prose=match[1] not in _OPTIONS_IN_A_QUERY)}"

        url = self._text(url, found=in_url(url))
        return _PARAMETER.sub(parameter, url) if self._scrubber.prose else url

    def _headers(self, headers: Headers) -> Headers:
        return [(self._text(name), self._header(name, value)) for name, value in headers]

    def _header(self, name: str, value: str) -> str:
        encoding = "latin-1" if max(value, default="") <= "\xff" else "utf-8"
        sent = value.encode(encoding, "replace")
        return self._text(sent, name, found=in_header(name, sent.decode("utf-8", "surrogateescape"))).decode(encoding)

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
        spelled = Bytes(text, copy, 0, len(text))
        self._scrubber.text(spelled, name, prose=prose)
        self._scrubber.credentials(spelled, found)
        return bytes(copy)
