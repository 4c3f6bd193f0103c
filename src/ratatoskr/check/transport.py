"""Rules about the response's head, and about how its stream ended."""

import json
import re
from bisect import bisect_right

from ratatoskr import units
from ratatoskr.check.findings import Findings
from ratatoskr.check.keys import check_for_keys
from ratatoskr.check.stalls import is_round
from ratatoskr.dialects.facts import Severity
from ratatoskr.recording.records import Close, header_value
from ratatoskr.safetext import safe_line
from ratatoskr.timeline.describe import describe_close
from ratatoskr.timeline.entries import Kind
from ratatoskr.timeline.observed import Observed
from ratatoskr.timeline.stream import Stream
from ratatoskr.timeline.timeline import Timeline
from ratatoskr.timeline.turn import Turn
from ratatoskr.wire.body import SSE_TYPE, is_ndjson_type, media_type
from ratatoskr.wire.jsonbodies import CODED_LINE

_EXPLAIN_AN_EARLY_END = ("unterminated-event", "no-response-to-rpc")
_STATUS_CASES = {401: "auth", 403: "auth", 404: "route", 429: "limit"} | dict.fromkeys((502, 503, 504, 529), "gateway")
_FRAMINGS = {"sse": "SSE", "ndjson": "JSON lines", "json-array": "a JSON array"}
_SHORTEST_TIME_LIMIT = 10_000_000
_FIRST_VALUE_BYTES = 64 * 1024
_NEXT_OBJECT = re.compile(r"[\s,]*(?:\\n)*(?=\{)")


def check_progress(findings: Findings, turn: Turn, new: range) -> None:
    """The rules that need not wait for a close, over the positions in `new`."""
    for earlier, stream in zip([None, *turn.streams], turn.streams, strict=False):
        if earlier and stream.position in new:
            _note_resume(findings, earlier, stream)
        first = bisect_right(turn.events, stream.position)
        if first < len(turn.events) and turn.events[first] in new:
            _check_content_type(findings, stream, turn.events[first])
    for position, error in turn.error:
        source = findings.timeline.stream_at(position)
        if error and source and position in new and not source.failed and (source.response or source.size):
            findings.add("error-in-stream", error.message, position)
            check_for_keys(findings, error.message, position, "the error message")
            break


def check_close(findings: Findings, turn: Turn, stream: Stream, at_close: list[Observed]) -> None:
    close, position = stream.close, stream.close_position
    assert close is not None and position is not None
    if close.how == "died":
        findings.add("recorder-died", f"stream {stream.number} was still open", position)
        return
    if stream.failed:
        check_status(findings, stream)
        return
    if close.how == "client-closed":
        return
    if stream.undecoded and stream.response:
        encoding = header_value(stream.response.headers, "content-encoding")
        findings.add("undecodable-body", f"Content-Encoding is {encoding or 'not given'}", position)
        return
    is_explained = _report_observed(findings, stream, position, at_close)
    status = turn.status_at(position)
    if close.is_broken:
        _check_break(findings, turn, stream, close, position)
    elif status == "error":
        return
    elif turn.body_position(position) is not None:
        _check_document(findings, turn, stream, position)
    elif is_explained:
        return
    elif not turn.event_count(position):
        _check_empty(findings, turn, stream, position)
    elif status == "cut":
        evidence = f"the body ends {_progress(findings.timeline, turn, stream, position)}"
        findings.add("no-terminal-event", evidence, position, ending=stream.number)


def check_status(findings: Findings, stream: Stream) -> None:
    response, position, closed = stream.response, stream.response_position, stream.close_position
    assert response is not None and position is not None and closed is not None
    status, request = response.status, stream.request
    error = None if stream.turn is None else findings.timeline.turns[stream.turn].error.at(closed)
    evidence = error.message if error else f"HTTP {status} {response.reason}".rstrip()
    if stream.is_side_channel:
        evidence += f" from the {request.role} channel"
    for name in ("Location", "Retry-After"):
        if value := header_value(response.headers, name.lower()):
            evidence += f" ({name}: {value})"
    # 405 is how an MCP server says that it offers no listening stream, or no way to end a session.
    is_declined = status == 405 and request.method in ("GET", "DELETE")
    is_redirect = status // 100 == 3
    was_followed = is_redirect and findings.timeline.reader.header.origin in ("proxy", "import")
    severity: Severity = "note" if stream.is_side_channel or is_declined or was_followed else "error"
    case = "redirect" if is_redirect else _STATUS_CASES.get(status, "")
    case = "channel" if stream.is_side_channel and case in ("", "route") else case
    findings.add("http-error", evidence, position, known=closed, severity=severity, case=case, ending=stream.number)
    if error:
        check_for_keys(findings, error.message, closed, "the error message")


def _note_resume(findings: Findings, earlier: Stream, stream: Stream) -> None:
    findings.withdraw_ending(earlier.number, stream.position)
    close = earlier.close_at(stream.position)
    how = f" ({describe_close(close)})" if close else ""
    findings.add("resumed", f"stream {stream.number} carries on from stream {earlier.number}{how}", stream.position)


def _report_observed(findings: Findings, stream: Stream, position: int, at_close: list[Observed]) -> bool:
    """Report what the dialect found at this close. Returns whether that says why the reply is short."""
    is_explained = False
    for observed in at_close:
        finding, stamps = observed.finding, observed.stamps
        count = bisect_right(stamps, position)
        stamp = stamps[count - 1] if count else -1
        if stamp == position or (stamp == position - 1 and findings.timeline.kinds[stamp] == Kind.UNTERMINATED):
            evidence = finding.evidence if count == 1 else f"stream {stream.number} ends this way too"
            findings.add(finding.code, evidence, stamp, known=position, severity=finding.severity, ending=stream.number)
            is_explained |= finding.code in _EXPLAIN_AN_EARLY_END
    return is_explained


def _check_break(findings: Findings, turn: Turn, stream: Stream, close: Close, position: int) -> None:
    how = describe_close(close)
    if stream.response is None and not stream.size:
        findings.add("no-response", how, position, ending=stream.number)
    elif turn.is_over(position):
        findings.add("connection-lost", f"{how}, though the reply was complete", position, severity="warning")
    else:
        evidence = f"{how}, {_progress(findings.timeline, turn, stream, position)}"
        findings.add("connection-lost", evidence, position, ending=stream.number)


def _progress(timeline: Timeline, turn: Turn, stream: Stream, position: int) -> str:
    words = f"after {units.counted(turn.event_count(position), 'event')}"
    start, end = timeline.time(stream.position), timeline.time(position)
    if start is None or end is None:
        return words
    is_a_limit = end - start >= _SHORTEST_TIME_LIMIT and is_round(end - start)
    return f"{words} and {units.duration(end - start)}{', which looks like a time limit' if is_a_limit else ''}"


def _check_content_type(findings: Findings, stream: Stream, first_event: int) -> None:
    response, position = stream.response, stream.response_position
    if response is None or position is None or stream.failed or stream.framing not in _FRAMINGS:
        return
    if not response.headers and findings.timeline.reader.header.origin == "import":  # the source kept none
        return
    content_type = stream.content_type
    declared = media_type(content_type)
    if stream.framing == "sse":
        charset = content_type.lower().partition("charset=")[2].partition(";")[0].strip('" ')
        if declared == SSE_TYPE and charset in ("", "utf-8", "utf8"):
            return
    elif declared == "application/json" or is_ndjson_type(declared):
        return
    if stream.framing == "ndjson" and CODED_LINE.match(stream.body(0, 3)):  # its clients take any type
        return
    said = f"Content-Type is {content_type}" if declared else "there is no Content-Type"
    evidence = f"{said}, but the body is {_FRAMINGS[stream.framing]}{' in UTF-8' if 'charset' in said else ''}"
    findings.add("wrong-content-type", evidence, position, known=first_event)


def _why_a_stream_was_due(turn: Turn, stream: Stream, position: int) -> str | None:
    asked = turn.asked.at(position)
    if stream.response and stream.response.status != 200:  # 202 and 204 say that nothing is to come
        return None
    if media_type(stream.content_type) == SSE_TYPE:
        return f"though Content-Type is {SSE_TYPE}"
    if turn.dialect_at(position).may_not_stream:
        return None
    if asked and asked.wants_stream is not None:
        return "though the request asks for a stream" if asked.wants_stream else None
    if header_value(stream.request.headers, "accept").strip().lower() == SSE_TYPE:
        return f"though the request accepts only {SSE_TYPE}"
    return None if stream.request.method else "which is fine only if the request (not recorded) wanted no stream"


def _check_document(findings: Findings, turn: Turn, stream: Stream, position: int) -> None:
    why = _why_a_stream_was_due(turn, stream, position)
    assert turn.document is not None
    if turn.detected.at(position) is None and (between := _between_values(stream)) is not None:
        evidence = f"the body is JSON objects with {json.dumps(between[:20]) if between else 'nothing'} between them"
        findings.add("invalid-json", evidence, turn.document, known=position, case="lines")
        return
    item = findings.timeline.entry(turn.document, 200).item if why else None
    if item is None or b"\0" in item.data:  # a binary stream, such as Bedrock's, is one that we do not decode
        return
    start = item.text.lstrip()
    is_json = start.startswith(("{", "["))
    what = "one JSON document" if is_json else f"not a stream ({safe_line(start, 40)})"
    case = "page" if start.startswith("<") else ""
    findings.add("not-a-stream", f"the body is {what}, {why}", turn.document, known=position, case=case)


def _between_values(stream: Stream) -> str | None:
    """What parts a body's first JSON object from a second, if there is one."""
    text = stream.body(0, min(stream.size, _FIRST_VALUE_BYTES)).decode("utf-8-sig", "replace").lstrip()
    try:
        between = _NEXT_OBJECT.match(text, json.JSONDecoder().raw_decode(text)[1])
    except (ValueError, RecursionError):
        return None
    return between[0] if between and text.startswith("{") else None


def _check_empty(findings: Findings, turn: Turn, stream: Stream, position: int) -> None:
    if stream.request.method in ("GET", "HEAD", "OPTIONS", "DELETE"):  # a feed may have nothing to tell
        return
    if not stream.size and stream.request.method and findings.timeline.reader.header.origin == "import":
        return  # a HAR often leaves bodies out, which its importer says
    if why := _why_a_stream_was_due(turn, stream, position):
        body = f"the body's {units.size(stream.size)} dispatch nothing" if stream.size else "the body is empty"
        findings.add("empty-stream", f"{body}, {why}", position, ending=stream.number)
