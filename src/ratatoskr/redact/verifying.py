"""Read a redacted copy back, and check that the secrets are gone and the findings are the same."""

from collections.abc import Iterator

import msgspec

from ratatoskr import jsontext
from ratatoskr.check.checker import Checker
from ratatoskr.credentials.detector import spellings
from ratatoskr.dialects.pointers import leaves
from ratatoskr.errors import RatatoskrError
from ratatoskr.recording.records import Chunk, Header, Record
from ratatoskr.redact.secrets import SHORTEST_BY_VALUE, Secret, Secrets
from ratatoskr.timeline.timeline import Timeline


def verify(header: Header, records: list[Record], copy: Timeline, secrets: Secrets) -> None:
    """Refuse a copy that still holds anything that was to be replaced."""
    stand_ins = {secret.stand_in for secret in secrets.known.values()}
    wanted = {value: secret for value, secret in secrets.known.items() if value not in stand_ins}
    if not wanted:
        return
    for where, text in _assembled(copy):
        found = [secret.value for start, end, secret in secrets.recognise(text) if end - start == len(secret.value)]
        found += [text[start:end] for start, end, _ in secrets.detect(text)]
        if left := next(filter(wanted.__contains__, found), None):
            raise _still_there(wanted[left], where)
    written = {each: wanted[value] for value in wanted if len(value) >= SHORTEST_BY_VALUE for each in spellings(value)}
    for where, data in _stored(header, records, copy):
        if spelled := next(filter(data.__contains__, written), None):
            raise _still_there(written[spelled], where)


def changed_findings(original: Timeline, copy: Timeline) -> list[str]:
    before, after = _findings(original), _findings(copy)
    changes = [("no longer finds", before - after), ("now also finds", after - before)]
    return [
        f"`check` {verb} {code}{'' if turn is None else f' in turn {turn}'} in the copy"
        for verb, findings in changes
        for code, turn in sorted(findings, key=str)
    ]


def _findings(timeline: Timeline) -> set[tuple[str, int | None]]:
    reports = Checker(timeline).reports(timeline.last)
    return {(report.code, report.turn) for report in reports if report.code != "key-echoed"}  # that one should go


def _assembled(copy: Timeline) -> Iterator[tuple[str, str]]:
    for turn in copy.turns:
        view = turn.view(copy.last)
        calls = [[call.arguments, call.result] for call in view.tool_calls + view.vendor_tool_calls]
        ask = copy.ask(turn.streams[0])
        asked = [ask.system, *(message.text for message in ask.messages)] if ask else []
        said = [view.text, view.thinking, view.refusal, view.other_choices, view.error and view.error.message]
        for _, value in leaves([said, calls, asked]):
            if isinstance(value, str):
                yield f"the assembled text of turn {turn.number}", value


def _stored(header: Header, records: list[Record], copy: Timeline) -> Iterator[tuple[str, bytes]]:
    yield "the file's header", jsontext.dumps(header).encode()
    yield "a request, header or note", msgspec.msgpack.encode([r for r in records if not isinstance(r, Chunk)])
    for number, stream in copy.streams.items():
        yield f"the request of stream {number}", stream.request_body()
        yield f"the body of stream {number}", stream.body()


def _still_there(secret: Secret, where: str) -> RatatoskrError:
    return RatatoskrError(
        f"no copy was written, because {secret.kind} {secret.hint} could not be removed from {where}; "
        "try --prose, or a pattern that matches only values"
    )
