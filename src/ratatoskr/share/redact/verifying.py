"""Read a redacted copy back, and check that the secrets are gone and the findings are the same."""

from collections.abc import Iterator

import msgspec
from ahocorasick_rs import BytesAhoCorasick

from ratatoskr.analysis.check.checker import Checker
from ratatoskr.core import jsontext
from ratatoskr.core.credentials.known import spellings
from ratatoskr.core.errors import RatatoskrError
from ratatoskr.core.pointer import leaves
from ratatoskr.core.records import Chunk, Request, RequestChunk, Sent
from ratatoskr.share.redact.secrets import Secret, Secrets
from ratatoskr.timeline.timeline import Timeline

FindingSet = set[tuple[str, int | None]]  # codes and turns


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
    _verify_bytes(copy, [secret for secret in wanted.values() if secret.goes_everywhere])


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
    written = [(each.encode("utf-8", "replace"), secret) for secret in secrets for each in spellings(secret.value)]
    search = BytesAhoCorasick([spelling for spelling, _ in written])
    longest = max((len(spelling) for spelling, _ in written), default=1)
    tails: dict[str, bytes] = {}  # a secret may span the parts of a body
    for where, data in _stored(copy):
        data = tails.get(where, b"") + data
        tails[where] = data[-longest:]
        if found := search.find_matches_as_indexes(data):
            raise _still_there(written[found[0][0]][1], where)


def _assembled(copy: Timeline) -> Iterator[tuple[str, str]]:
    for turn in copy.turns:
        view = turn.view(copy.last)
        calls = [[call.arguments, call.result] for call in view.tool_calls + view.vendor_tool_calls]
        ask = turn.request.parse()
        asked = [ask.system, *(message.text for message in ask.messages)] if ask else []
        said = [view.text, view.thinking, view.refusal, view.other_choices, view.error and view.error.message]
        for _, value in leaves([said, calls, asked]):
            if isinstance(value, str):
                yield f"the assembled text of turn {turn.number}", value


def _stored(copy: Timeline) -> Iterator[tuple[str, bytes]]:
    yield "the file's header", jsontext.dumps(copy.reader.header).encode()
    for record in copy.reader.records_again():
        if isinstance(record, Chunk):
            yield f"the body of stream {record.stream}", record.data
            continue
        if isinstance(record, Request | RequestChunk | Sent):
            yield f"the request of stream {record.stream}", record.body if isinstance(record, Request) else record.data
        yield "a request, header or note", msgspec.msgpack.encode(record)


def _still_there(secret: Secret, where: str) -> RatatoskrError:
    return RatatoskrError(
        f"no copy was written, because {secret.kind} {secret.hint} could not be removed from {where}; "
        "try --prose, or a pattern that matches only values"
    )
