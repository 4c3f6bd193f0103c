"""Redact a whole recording: learn its secrets, overwrite them, and prove that they are gone."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import Any, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from ratatoskr import units
from ratatoskr.errors import RatatoskrError
from ratatoskr.printing import columns
from ratatoskr.recording.packing import in_temporary_file
from ratatoskr.recording.records import (
    TURN,
    Chunk,
    Header,
    Headers,
    Log,
    Note,
    Record,
    Request,
    RequestChunk,
    Response,
    header_value,
)
from ratatoskr.redact.bodies import scrub_bodies
from ratatoskr.redact.scrubbing import Scrubber
from ratatoskr.redact.secrets import CREDENTIAL, EMAIL, Secret, Secrets
from ratatoskr.redact.spelling import Bytes
from ratatoskr.redact.verifying import changed_findings, verify
from ratatoskr.timeline.indexer import index
from ratatoskr.timeline.reading import Reading
from ratatoskr.timeline.timeline import LOG_CHANNEL, Timeline

_PANES = ("persona", "affect", "admin", "bifrost", "tools", LOG_CHANNEL)
_MOST_LISTED = 30
_PARAMETER = re.compile(r"(?<=[?&])([^=&]*)=([^&]*)")
_OPTIONS_IN_A_QUERY = ("alt", "api-version", "beta", "stream")

_Text = TypeVar("_Text", str, bytes)


class Copy(Struct):
    header: Header
    records: list[Record]
    report: list[str]
    warnings: list[str]


def redacted(
    header: Header,
    records: list[Record],
    reading: Reading,
    secrets: Secrets,
    *,
    panes: Sequence[str] = (),
    prose: bool = False,
    progress: Callable[[str, float], None] = lambda label, fraction: None,
) -> Copy:
    dropped = _panes_to_drop(records, panes)
    with in_temporary_file(header, records, "the recording") as reader:
        original = index(reader, reading)
        scrubber = Scrubber(secrets, prose=prose, structure=_structure(original))
        # What is dropped is still learnt from, since the same secret may be in what is kept.
        _Pass(original, scrubber, lambda done: progress("searching", done * 0.4)).over(header, records)
        scrubber.begin_writing()
        rewrite = _Pass(original, scrubber, lambda done: progress("replacing", 0.4 + done * 0.5))
        header, records = rewrite.over(header, records)
        progress("verifying", 0.9)
        kept, left_out = _without(records, dropped)
        with in_temporary_file(header, kept, "the copy") as copied:
            copy = index(copied, reading)
            verify(header, kept, copy, secrets)
            warnings = changed_findings(original, copy)
        warnings += _doubts(original, scrubber)
    report = [*_listed(scrubber), *left_out]
    if rewrite.blanked:
        report.append(f"zeroed {units.counted(len(rewrite.blanked), 'body', 'bodies')} that could not be decoded")
    return Copy(header, kept, report or ["found nothing to replace"], warnings)


class _Pass:
    """One trip of a scrubber over everything in a recording that holds text."""

    def __init__(self, timeline: Timeline, scrubber: Scrubber, progress: Callable[[float], None]) -> None:
        self.blanked: set[tuple[str, int]] = set()
        self._timeline = timeline
        self._scrubber = scrubber
        self._progress = progress
        self._bodies: dict[tuple[str, int], memoryview] = {}

    def over(self, header: Header, records: list[Record]) -> tuple[Header, list[Record]]:
        streams = self._timeline.streams
        for bodies in scrub_bodies(self._timeline, self._scrubber):
            self._bodies |= {("response", number): memoryview(body) for number, body in bodies.items()}
            self._progress(len(self._bodies) / len(streams))
        for number, stream in streams.items():
            body = stream.request_body()
            if body and header_value(stream.request.headers, "content-encoding").lower() not in ("", "identity"):
                self.blanked.add(("request", number))
                body = bytes(len(body))
            self._bodies["request", number] = memoryview(self._text(body, prose=True))
            if ("response", number) not in self._bodies:  # it holds no item, so only white space and brackets
                self._bodies["response", number] = memoryview(stream.body())
        # The command line may hold prompts, and under --prose only its first two words say nothing of them.
        command = [self._text(word) for word in header.command[: 2 if self._scrubber.prose else None]]
        source = self._text(header.profile_source)
        header = replace(
            header, command=command, profile=self._text(header.profile), profile_source=source, exact=False
        )
        return header, [self._record(record) for record in records]

    def _record(self, record: Record) -> Record:
        match record:
            case Chunk():
                data = self._next("response", record.stream, len(record.data))
                if record.undecoded:
                    self.blanked.add(("response", record.stream))
                return replace(record, data=bytes(len(data)) if record.undecoded else data)
            case Request():
                body = self._next("request", record.stream, len(record.body))
                return replace(record, url=self._url(record.url), headers=self._headers(record.headers), body=body)
            case RequestChunk():
                return replace(record, data=self._next("request", record.stream, len(record.data)))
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

    def _next(self, side: str, stream: int, size: int) -> bytes:
        """The next bytes of a body. Any that came after its close were never searched, so they become zeros."""
        rest = self._bodies.get((side, stream), memoryview(b""))
        self._bodies[side, stream] = rest[size:]
        return bytes(rest[:size]).ljust(size, b"\0")

    def _url(self, url: str) -> str:
        """A client that streams with GET has its prompt in the query."""

        def parameter(match: re.Match[str]) -> str:
            return f"{match[1]}={self._text(match[2], match[1], prose=match[1] not in _OPTIONS_IN_A_QUERY)}"

        return _PARAMETER.sub(parameter, self._text(url)) if self._scrubber.prose else self._text(url)

    def _headers(self, headers: Headers) -> Headers:
        return [(self._text(name), self._text(value, name, encoding="latin-1")) for name, value in headers]

    def _value(self, value: Any, name: str = "") -> Any:
        if isinstance(value, dict):
            return {self._text(str(key)): self._value(item, str(key)) for key, item in value.items()}
        if isinstance(value, list):
            return [self._value(item, name) for item in value]
        return self._text(value, name, prose=True) if type(value) in (str, bytes) else value

    def _text(self, text: _Text, name: str = "", *, prose: bool = False, encoding: str = "utf-8") -> _Text:
        if isinstance(text, str):
            encoding = encoding if max(text, default="") <= "\xff" else "utf-8"
            return self._text(text.encode(encoding, "replace"), name, prose=prose).decode(encoding)
        copy = bytearray(text)
        self._scrubber.text(Bytes(text, copy, 0, len(text)), name, prose=prose)
        return bytes(copy)


def _structure(timeline: Timeline) -> set[str]:
    """The values that the reading depends on, whatever field they are in."""
    words = set(re.findall(r'"([\w.:-]+)"', timeline.reader.header.profile_source))
    words.update(tool.name for _, tools in timeline.inventory for tool in tools)
    for turn in timeline.turns:
        ask = timeline.ask(turn.streams[0])
        words.update(tool.name for tool in (ask.tools if ask else ()))
        for stamped in (turn.phases, turn.finish, turn.model, *(s for c in turn.calls() for s in (c.id, c.name))):
            words.update(word for _, word in stamped)
    return words


def _panes_to_drop(records: list[Record], panes: Sequence[str]) -> set[str]:
    known = {*_PANES, *(record.role for record in records if isinstance(record, Request))} - {TURN}
    if unknown := [pane for pane in panes if pane not in known]:
        raise RatatoskrError(f"there is no pane {unknown[0]} to drop; there are {', '.join(sorted(known))}")
    return {*panes, *(["affect"] if "persona" in panes else [])}  # the affect log is part of the persona's pane


def _without(records: list[Record], panes: set[str]) -> tuple[list[Record], list[str]]:
    """The records outside these panes, with a note in each pane that says why it is empty."""
    roles = {record.stream: record.role for record in records if isinstance(record, Request)}
    kept: list[Record] = []
    counts: Counter[str] = Counter()
    for record in records:
        pane = LOG_CHANNEL if isinstance(record, Log) else roles.get(getattr(record, "stream", -1), "")
        pane = record.channel if isinstance(record, Note) and record.channel in panes else pane
        if pane not in panes:
            kept.append(record)
            continue
        if pane not in counts:
            kept.append(Note(record.t, "channel", "left out of this redacted copy", channel=pane))
        counts[pane] += isinstance(record, Request | Log)
    noun = {LOG_CHANNEL: "line"}
    return kept, [f"left out {pane}: {units.counted(n, noun.get(pane, 'request'))}" for pane, n in counts.items()]


def _listed(scrubber: Scrubber) -> Iterator[str]:
    found = _whole_secrets(scrubber.secrets)
    if found:
        yield f"replaced {units.counted(len(found), 'value')}:"
        rows = [
            (s.kind, s.hint.ljust(24), f"now {s.stand_in[:12]}{'…' * (len(s.value) > 12)}")
            for s in found[:_MOST_LISTED]
        ]
        yield from (f"  {line}" for line in columns(rows[:_MOST_LISTED], "<<<"))
    if len(found) > _MOST_LISTED:
        yield f"  and {len(found) - _MOST_LISTED:,} more"
    if scrubber.prose:
        yield "replaced all prose; names of fields and tools, ids, numbers, URL paths and headers remain"
    if scrubber.blanked_tokens:
        yield "blanked token ids and logprobs' tokens, which spell the text again"


def _whole_secrets(secrets: Secrets) -> list[Secret]:
    """Without those that are only the start of another, as one delta's share of a key is."""
    values = sorted(secrets.known)
    starts = {value for value, after in pairwise(values) if after.startswith(value)}
    return [s for s in secrets.known.values() if s.value not in starts or s.kind == CREDENTIAL or "pattern" in s.kind]


def _doubts(original: Timeline, scrubber: Scrubber) -> Iterator[str]:
    kinds = scrubber.secrets.matched
    for number in range(1, len(scrubber.secrets.patterns) + 1):
        if f"pattern {number}" not in kinds:
            yield f"pattern {number} matched nothing"
    is_echoed = any(isinstance(note, Note) and note.kind == "key-echoed" for _, note in original.notes)
    if is_echoed and not scrubber.prose and not kinds - {EMAIL}:
        yield "a reply repeats a credential that was not recognised and is still there; give it as --pattern"
