"""Redact a whole recording: learn its secrets, overwrite them, and read the copy back to prove that they are gone."""

import gc
import re
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import pairwise
from pathlib import Path

import msgspec
from ahocorasick_rs import BytesAhoCorasick
from msgspec import Struct

from ratatoskr.analysis.check.checker import Checker
from ratatoskr.core import jsontext, units
from ratatoskr.core.credentials.history import NewParts
from ratatoskr.core.credentials.known import spellings
from ratatoskr.core.credentials.names import is_generated
from ratatoskr.core.errors import RatatoskrError, cannot
from ratatoskr.core.pointer import leaves
from ratatoskr.core.printing import columns
from ratatoskr.core.records import TURN, Chunk, Header, Log, Note, Output, Record, Request, RequestChunk, Sent
from ratatoskr.dialects.channels import (
    AFFECT,
    NAMED_CHANNELS,
    PERSONA,
)
from ratatoskr.recording import store
from ratatoskr.recording.frames import body_of, join_large, with_body
from ratatoskr.recording.hiding import keys_noted
from ratatoskr.recording.packing import in_temporary_file, save_as_it_is
from ratatoskr.recording.reader import RecordingReader
from ratatoskr.share.redact.draft import Draft
from ratatoskr.share.redact.records import RecordScrubber, ResponseScrubber
from ratatoskr.share.redact.scrubbing import Scrubber
from ratatoskr.share.redact.secrets import CREDENTIAL, KEY, Secret, Secrets, is_a_value
from ratatoskr.timeline.chooser import DialectChooser
from ratatoskr.timeline.indexer import Indexer
from ratatoskr.timeline.opening import index_to_end
from ratatoskr.timeline.timeline import LOG_CHANNEL, Timeline

_OUTPUT = "output"
_PANES = (*NAMED_CHANNELS, LOG_CHANNEL, _OUTPUT)
_ABOUT_SECRETS = ("key-echoed", "secret")  # kinds of note
_MOST_LISTED = 30
_HEX_KEY = re.compile(r"(?<![\w/.=+-])[0-9a-f]{32}(?![\w/+-])")

FindingSet = set[tuple[str, int | None]]  # codes and turns


class Redaction(Struct):
    """What to remove besides credentials and e-mail addresses. Once it has run, `report` and `warnings` say how."""

    patterns: Sequence[str] = ()
    panes: Sequence[str] = ()
    prose: bool = False
    progress: Callable[[str, float], None] = lambda label, fraction: None
    report: list[str] = []
    warnings: list[str] = []

    def run(
        self, header: Header, records: Iterable[Record], chooser: DialectChooser, output: Path, *, force: bool
    ) -> None:
        """Write the copy to `output`, unless a secret is still in it."""
        secrets = Secrets(self.patterns)
        store.check_free(output, force=force)
        with in_temporary_file(header, records, "the recording") as reader:
            copied, findings = self._copy(self._indexed(reader, chooser, "reading"), secrets)
        gc.collect()  # the original's index is full of cycles, and would stay beside the copy's
        with copied:
            copy = self._indexed(copied, chooser, "verifying")
            verify(copy, secrets)
            self.warnings += [*changed_findings(findings, findings_of(copy)), *_possible_keys(copy)]
            save_as_it_is(output, copied, force=force)

    def _indexed(self, reader: RecordingReader, chooser: DialectChooser, label: str) -> Timeline:
        indexer = Indexer(reader, chooser)
        index_to_end(indexer, lambda _, done: self.progress(label, done))
        return indexer.timeline

    def _shown(self, records: Iterable[Record], original: Timeline, label: str) -> Iterator[Record]:
        """Pass the records on, and show how far they have got."""
        for record in records:
            if isinstance(record, Request):
                self.progress(label, min(record.stream / len(original.streams), 1))
            yield record

    def _copy(self, original: Timeline, secrets: Secrets) -> tuple[RecordingReader, FindingSet]:
        """The copy in a temporary file, and the original's findings."""
        reader, panes = original.reader, _panes_to_drop(original, self.panes)
        scrubber = Scrubber(secrets, prose=self.prose, structure=_structure(original) if self.prose else ())
        is_unplaced = _learn_echoes(original, secrets)
        with cannot("use the temporary folder"), tempfile.TemporaryFile(buffering=0) as file:
            draft = Draft(file)
            responses, rest = ResponseScrubber(original, scrubber, draft), RecordScrubber(original, scrubber, draft)
            responses.first_pass(lambda done: self.progress("searching replies", done))
            # What is dropped is still learnt from, since the same secret may be in what is kept.
            rest.header(reader.header)
            others = (record for record in reader.records_again() if not isinstance(record, Chunk))
            for _ in rest.records(self._shown(others, original, "searching requests")):
                pass
            scrubber.start_second_pass()
            responses.second_pass(lambda done: self.progress("replacing in replies", done))
            dropped: Counter[str] = Counter()
            records = (record for record in reader.records_again() if not _is_a_placed_echo(record))
            kept = _without(
                rest.records(self._shown(records, original, "replacing in requests")), original, panes, dropped
            )
            copied = in_temporary_file(rest.header(reader.header), kept, "the copy", to_keep=True)
        self.report = [*_listed(scrubber), *_losses(dropped, len(rest.zeroed), responses.oversize)]
        self.report = self.report or ["found nothing to replace"]
        self.warnings += _warnings(scrubber, is_unplaced)
        return copied, findings_of(original)


def _learn_echoes(original: Timeline, secrets: Secrets) -> bool:
    """Learn the keys that replies repeated. Returns whether a note tells of one that it does not show."""
    is_unplaced = False
    for _, note in original.notes:
        if isinstance(note, Note) and note.kind in _ABOUT_SECRETS:
            keys = keys_noted(original.streams.get(-1 if note.stream is None else note.stream), note)
            is_unplaced |= not keys and note.data is None
            for key in filter(is_a_value, keys):
                secrets.learn(key, KEY)
    return is_unplaced


def _is_a_placed_echo(record: Record) -> bool:
    """Such a note's key is replaced, so in the copy it would warn of nothing."""
    return isinstance(record, Note) and record.kind in _ABOUT_SECRETS and record.data is not None


def _structure(timeline: Timeline) -> set[str]:
    """The values that the reading depends on, whatever field they are in."""
    words = set(re.findall(r'"([\w.:-]+)"', timeline.reader.header.profile_source))
    words.update(tool.name for _, tools in timeline.inventory for tool in tools)
    new_parts = NewParts()
    for turn in timeline.turns:
        found = timeline.chooser.parse_request(turn.request.record.url, new_parts.of(turn.request.body()))
        words.update(tool.name for tool in (found[1].tools if found else ()))
        for stamped in (turn.phases, turn.finish, turn.model, *(s for c in turn.calls() for s in (c.id, c.name))):
            words.update(word for _, word in stamped)
    return words


def _panes_to_drop(timeline: Timeline, panes: Sequence[str]) -> set[str]:
    known = {*_PANES, *(stream.request.role for stream in timeline.streams.values())} - {TURN}
    if unknown := [pane for pane in panes if pane not in known]:
        raise RatatoskrError(f"there is no pane {unknown[0]} to drop; there are {', '.join(sorted(known))}")
    return {*panes, *([AFFECT] if PERSONA in panes else [])}  # the affect log is part of the persona's pane


def _without(records: Iterable[Record], timeline: Timeline, panes: set[str], dropped: Counter[str]) -> Iterator[Record]:
    """The records outside these panes, with a note in each pane that says why it is empty. `dropped` counts."""
    roles = {number: stream.request.role for number, stream in timeline.streams.items()}
    for record in records:
        pane = LOG_CHANNEL if isinstance(record, Log) else roles.get(getattr(record, "stream", -1), "")
        pane = _OUTPUT if isinstance(record, Output) else pane
        pane = record.channel if isinstance(record, Note) and record.channel in panes else pane
        if pane not in panes:
            yield record
            continue
        if pane not in dropped:
            yield Note(record.t, "channel", "left out of this redacted copy", channel=pane)
        if isinstance(record, Output):
            dropped[pane] += len(record.text.splitlines())
        else:
            dropped[pane] += 1 if isinstance(record, Request | Log) else 0


def _losses(dropped: Counter[str], zeroed: int, oversize: int) -> Iterator[str]:
    for pane, count in dropped.items():
        yield f"left out {pane}: {units.counted(count, 'line' if pane in (LOG_CHANNEL, _OUTPUT) else 'request')}"
    if zeroed:
        yield f"zeroed {units.counted(zeroed, 'body', 'bodies')} that could not be decoded or passed 64 MiB"
    if oversize:
        yield f"blanked {units.counted(oversize, 'event')} of over 64 MiB, which is too large to search"


def _listed(scrubber: Scrubber) -> Iterator[str]:
    found = _whole_secrets(scrubber.secrets)
    if found:
        yield f"replaced {units.counted(len(found), 'value')}:"
        rows = [(secret.kind, secret.hint.ljust(24), _now(secret)) for secret in found[:_MOST_LISTED]]
        yield from (f"  {line}" for line in columns(rows, "<<<"))
    if len(found) > _MOST_LISTED:
        yield f"  and {len(found) - _MOST_LISTED:,} more"
    if scrubber.prose:
        yield "replaced all prose; names of fields and tools, ids, numbers, URL paths and headers remain"
    if scrubber.blanked_tokens:
        yield "blanked token ids and logprobs' tokens, which spell the text again"


def _now(secret: Secret) -> str:
    ellipsis = "…" if len(secret.value) > 12 else ""
    return f"now {secret.stand_in[:12]}{ellipsis}"


def _whole_secrets(secrets: Secrets) -> list[Secret]:
    """The secrets to list. One that is only the start of another, as one delta's share of a key is, is left out."""
    values = sorted(secrets.known)
    starts = {value for value, after in pairwise(values) if after.startswith(value)}
    return [s for s in secrets.known.values() if s.value not in starts or s.kind == CREDENTIAL or "pattern" in s.kind]


def _warnings(scrubber: Scrubber, has_unplaced_echo: bool) -> Iterator[str]:
    kinds = scrubber.secrets.matched
    for number in range(1, len(scrubber.secrets.patterns) + 1):
        if f"pattern {number}" not in kinds:
            yield f"pattern {number} matched nothing"
    if has_unplaced_echo and not scrubber.prose and not any(kind.startswith(("$", "pattern")) for kind in kinds):
        yield "a reply repeats a credential that may still be there; give it as --pattern"


def _possible_keys(copy: Timeline) -> Iterator[str]:
    """A key that was in no request and has no telling shape looks just like a hash."""
    for turn in copy.turns:
        view = turn.view(copy.last)
        said = "\n".join([view.text, view.thinking, view.error.message if view.error else ""])
        if key := next(filter(is_generated, _HEX_KEY.findall(said)), None):
            yield f"turn {turn.number} still holds {key[:4]}… (32 hex digits); if that is a key, give it as --pattern"
            return


def verify(copy: Timeline, secrets: Secrets) -> None:
    """Refuse a copy that still holds anything that was to be replaced."""
    stand_ins = {secret.stand_in for secret in secrets.known.values()}
    wanted = {value: secret for value, secret in secrets.known.items() if value not in stand_ins}
    if not wanted:
        return
    seen: set[int] = set()  # agents resend their history
    for where, text in _assembled(copy):
        if hash(text) not in seen:
            seen.add(hash(text))
            found = [secret.value for start, end, secret in secrets.recognise(text) if end - start == len(secret.value)]
            found += [text[start:end] for start, end, _ in secrets.detect(text)]
            if left := next(filter(wanted.__contains__, found), None):
                raise _still_there(wanted[left], where)
    _verify_bytes(copy, [secret for secret in wanted.values() if secret.is_replaced_everywhere])


def findings_of(timeline: Timeline) -> FindingSet:
    reports = Checker(timeline).reports(timeline.last)
    return {(report.code, report.turn) for report in reports if report.code != "key-echoed"}  # that one should go


def changed_findings(before: FindingSet, after: FindingSet) -> list[str]:
    changes = [("no longer finds", before - after), ("now also finds", after - before)]
    return [
        f"`check` {verb} {code}{'' if turn is None else f' in turn {turn}'} in the copy"
        for verb, findings in changes
        for code, turn in sorted(findings, key=str)
    ]


def _verify_bytes(copy: Timeline, secrets: list[Secret]) -> None:
    written = [
        (spelling.encode("utf-8", "replace"), secret) for secret in secrets for spelling in spellings(secret.value)
    ]
    search = BytesAhoCorasick([spelling for spelling, _ in written])
    longest = max((len(spelling) for spelling, _ in written), default=1)
    tails: dict[str, bytes] = {}  # a secret may span the parts of a body
    for where, data in _stored(copy):
        data = tails.get(where, b"") + data
        tails[where] = data[-longest:]
        if found := search.find_matches_as_indexes(data):
            raise _still_there(written[found[0][0]][1], where)


def _texts_asked(copy: Timeline, url: str, body: bytes) -> jsontext.Json:
    if found := copy.chooser.parse_request(url, body):
        return [found[1].system, *(message.text for message in found[1].messages)]
    return []


def _assembled(copy: Timeline) -> Iterator[tuple[str, str]]:
    new_parts = NewParts()
    for turn in copy.turns:
        view = turn.view(copy.last)
        calls = [[call.arguments, call.result] for call in view.tool_calls + view.vendor_tool_calls]
        asked = _texts_asked(copy, turn.request.record.url, new_parts.of(turn.request.body()))
        said = [view.text, view.thinking, view.refusal, view.other_choices, view.error and view.error.message]
        for _, value in leaves([said, calls, asked]):
            if isinstance(value, str):
                yield f"the assembled text of turn {turn.number}", value


def _stored(copy: Timeline) -> Iterator[tuple[str, bytes]]:
    yield "the file's header", jsontext.dumps(copy.reader.header).encode()
    new_parts = NewParts()
    for record in join_large(copy.reader.records_again()):
        if isinstance(record, Chunk):
            yield f"the body of stream {record.stream}", record.data
            continue
        if isinstance(record, Request | RequestChunk):
            record = with_body(record, new_parts.of(body_of(record)))
        if isinstance(record, Request | RequestChunk | Sent):
            yield f"the request of stream {record.stream}", body_of(record)
        yield "a request, header or note", msgspec.msgpack.encode(record)


def _still_there(secret: Secret, where: str) -> RatatoskrError:
    return RatatoskrError(
        f"no copy was written, because {secret.kind} {secret.hint} could not be removed from {where}; "
        "try --prose, or a pattern that matches only values"
    )
