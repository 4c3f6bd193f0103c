"""Judge how a stream ended. At most one of these findings explains each end."""

import json
import re
from bisect import bisect_right
from itertools import pairwise

from ratatoskr.analysis.check.kinds import FindingKind
from ratatoskr.analysis.check.rule import TurnRule
from ratatoskr.analysis.check.rules.stalls import is_round
from ratatoskr.core import units
from ratatoskr.core.records import Close, header_value
from ratatoskr.core.safetext import safe_line
from ratatoskr.core.wire.body import SSE_TYPE, media_type
from ratatoskr.timeline.describe import describe_close
from ratatoskr.timeline.stream import Stream
from ratatoskr.timeline.timeline import Kind, Observed
from ratatoskr.timeline.turn import Turn

NO_RESPONSE = FindingKind(
    code="no-response",
    group="transport",
    severity="error",
    title="the request got no response",
    explanation="""
        The request failed before any status or header came back. The trouble is in reaching the server, so changing
        the prompt or the parameters is unlikely to help.
    """,
    example="""
        request
          user: When is high tide?
        (the connection is refused)
    """,
    cause="Nothing is listening at that address, TLS failed, or the server closed the connection before it answered.",
    advice="Check the scheme, host and port, and any `HTTP_PROXY` or `HTTPS_PROXY` variable.",
    injected_by=("cut",),
)
CONNECTION_LOST = FindingKind(
    code="connection-lost",
    group="transport",
    severity="error",
    title="the connection broke before the response ended",
    explanation="""
        The server began to answer, and the connection was then closed or reset. The rest of the reply is lost, and
        most clients raise a network error.

        It is a warning if the whole reply had already arrived.
    """,
    example="""
        data: {"choices": [{"delta": {"role": "assistant", "content": "High tide"}}]}
        (the connection breaks)
    """,
    cause="The server crashed or was restarted, or a proxy or load balancer dropped the connection.",
    advice=(
        "Look for an exception or an out-of-memory kill in the server's log. Then try again with no proxy in between."
    ),
    survives_gap=True,
    injected_by=("cut",),
)
NO_TERMINAL_EVENT = FindingKind(
    code="no-terminal-event",
    group="transport",
    severity="error",
    title="the stream ends without its final event",
    explanation="""
        A streaming API ends each reply with an event that says it is complete, such as `[DONE]` or `message_stop`.
        This stream closed cleanly without one. Many clients raise no error, and treat the partial reply as the whole
        answer.
    """,
    example="""
        data: {"choices": [{"delta": {"role": "assistant", "content": "High tide"}}]}
        (the server ends the stream)
    """,
    cause=(
        "The server's handler returned early or swallowed an exception, "
        "or a proxy lost its connection to the server and ended the response normally."
    ),
    advice="Make the server always send its final event or an error, and make the client fail if neither comes.",
    follows_unread=True,
    injected_by=("cut",),
)
EMPTY_STREAM = FindingKind(
    code="empty-stream",
    group="transport",
    severity="error",
    title="the stream holds no events",
    explanation="""
        The server answered with status 200, and then closed the stream without sending an event. Most clients return
        an empty answer and raise no error.
    """,
    example="""
        reply 200
          header content-type: text/event-stream
        (the server ends the stream)
    """,
    cause=(
        "The server's handler failed after it sent the headers and before its first event, "
        "or middleware consumed the body."
    ),
    advice="Read the server's log, and look for middleware that reads the response before passing it on.",
    injected_by=("cut",),
)
NOT_A_STREAM = FindingKind(
    code="not-a-stream",
    group="transport",
    severity="warning",
    title="the reply is one document, not a stream",
    explanation="""
        The client expected a stream of events, and the server sent a single document. A streaming client finds no
        events in it, so it usually returns an empty answer with no error.

        It is not reported if the request asked for no stream, or for MCP. A saved body has no request to go by, so
        there it is reported.
    """,
    example="""
        request
          stream: true
          user: When is high tide?
        reply
          header content-type: application/json    <-- a stream would be text/event-stream
          assistant: At noon.
    """,
    cause="The server or a gateway ignored the request to stream, so an SSE client sees no events at all.",
    advice='Check that `"stream": true` (for Gemini, `:streamGenerateContent?alt=sse`) reaches the server.',
    when={
        "page": (
            "Something other than the API answered: a login page, a firewall, or a web app's catch-all route.",
            "Check the URL, and read the page with `ratatoskr cat FILE`.",
        ),
    },
)
UNDECODABLE_BODY = FindingKind(
    code="undecodable-body",
    group="transport",
    severity="error",
    title="the body cannot be decompressed",
    explanation="""
        The `Content-Encoding` header says that the body is compressed, but the bytes cannot be decoded that way.
        Clients raise a decoding error, and none of the reply can be read.
    """,
    example="""
        reply 200
          header content-encoding: gzip
        (the body is not compressed)
        data: At noon.
    """,
    cause="A proxy decompressed the body and kept the header, or the compressed bytes are damaged.",
    advice=(
        "Remove the `Content-Encoding` header wherever the body is decompressed, or send `Accept-Encoding: identity`."
    ),
)
RESUMED = FindingKind(
    code="resumed",
    group="resume",
    severity="note",
    title="the stream ended early and was resumed",
    explanation="""
        The stream broke off, and the client reconnected and carried on from the last event that it had. The break
        itself is then not reported as an error.
    """,
    example="""
        request GET /events
        id: 1
        data: one
        (the connection breaks)
        request GET /events
          header last-event-id: 1
        id: 2
        data: two
    """,
    cause="The connection broke, or the server closed it on purpose so that the client would poll.",
    advice=(
        "There is nothing to fix unless it happens often. A client that cannot resume would lose the rest of the reply."
    ),
)

_SHORTEST_TIME_LIMIT = 10_000_000
_FIRST_VALUE_BYTES = 64 * 1024
_NEXT_OBJECT = re.compile(r"[\s,]*(?:\\n)*(?=\{)")


class Endings(TurnRule):
    _at_close: tuple[Observed, ...] = ()  # whether these matter depends on how the stream closed

    def claim(self, observed: Observed) -> bool:
        if is_at_close := self.timeline.kinds[observed.stamps[0]] in (Kind.CLOSE, Kind.UNTERMINATED):
            self._at_close += (observed,)
        return is_at_close

    def advance(self, new: range) -> None:
        for earlier, stream in pairwise(self.turn.streams):
            if stream.position in new:
                self.findings.withdraw_ending(earlier.number, stream.position)
                close = earlier.close_at(stream.position)
                how = f" ({describe_close(close)})" if close else ""
                evidence = f"stream {stream.number} resumes stream {earlier.number}{how}"
                self.findings.add(RESUMED, evidence, stream.position)

    def close(self, stream: Stream, position: int) -> None:
        close = stream.close
        if close is None or close.how in ("died", "client-closed") or stream.failed:
            return
        if stream.undecoded and stream.response:
            if stream.response.status == 101:  # the recorder could not follow the upgrade
                return
            encoding = header_value(stream.response.headers, "content-encoding")
            self.findings.add(UNDECODABLE_BODY, f"the Content-Encoding header is {encoding or 'missing'}", position)
            return
        is_explained = self._report_observed(stream, position)
        status = self.turn.status_at(position)
        if close.is_broken:
            self._check_break(stream, close, position)
        elif status == "error":
            return
        elif self.turn.body_position(position) is not None:
            self._check_document(stream, position)
        elif is_explained:
            return
        elif not self.turn.event_count(position):
            self._check_empty(stream, position)
        elif status == "cut":
            evidence = f"the body ends {self._progress(stream, position)}"
            self.findings.add(NO_TERMINAL_EVENT, evidence, position, ending=stream.number)

    def _report_observed(self, stream: Stream, position: int) -> bool:
        """Report what the dialect found at this close. Returns whether that says why the reply is short."""
        is_explained = False
        for observed in self._at_close:
            finding, stamps = observed.finding, observed.stamps
            count = bisect_right(stamps, position)
            stamp = stamps[count - 1] if count else -1
            if stamp == position or (stamp == position - 1 and self.timeline.kinds[stamp] == Kind.UNTERMINATED):
                evidence = finding.evidence if count == 1 else f"stream {stream.number} ends this way too"
                kind, severity = self.findings.kind_of(finding.code), finding.severity
                self.findings.add(kind, evidence, stamp, known=position, severity=severity, ending=stream.number)
                is_explained |= kind.explains_early_end
        return is_explained

    def _check_break(self, stream: Stream, close: Close, position: int) -> None:
        how = describe_close(close)
        if stream.response is None and not stream.size:
            self.findings.add(NO_RESPONSE, f"no status came back ({how})", position, ending=stream.number)
        elif self.turn.is_over(position):
            self.findings.add(
                CONNECTION_LOST,
                f"the reply was complete, but the stream then broke ({how})",
                position,
                severity="warning",
            )
        else:
            evidence = f"the stream broke {self._progress(stream, position)} ({how})"
            self.findings.add(CONNECTION_LOST, evidence, position, ending=stream.number)

    def _progress(self, stream: Stream, position: int) -> str:
        """How far the stream had got, as in "after 3 events and 1.2 s"."""
        words = f"after {units.counted(self.turn.event_count(position), 'event')}"
        start, end = self.timeline.time(stream.position), self.timeline.time(position)
        if start is None or end is None:
            return words
        is_a_limit = end - start >= _SHORTEST_TIME_LIMIT and is_round(end - start)
        return f"{words} and {units.duration(end - start)}{', which looks like a time limit' if is_a_limit else ''}"

    def _check_document(self, stream: Stream, position: int) -> None:
        why = _why_a_stream_was_due(self.turn, stream, position)
        assert self.turn.document is not None
        if self.turn.detected.at(position) is None and (between := _between_values(stream)) is not None:
            separator = json.dumps(between[:20]) if between else "nothing"
            evidence = f"the body is JSON objects with {separator} between them"
            kind = self.findings.kind_of("invalid-json")
            self.findings.add(kind, evidence, self.turn.document, known=position, case="lines")
            return
        item = self.timeline.entry(self.turn.document, 200).item if why else None
        if item is None or b"\0" in item.data:  # a binary stream of a kind that we do not decode
            return
        start = item.text.lstrip()
        is_json = start.startswith(("{", "["))
        what = "one JSON document" if is_json else f"not a stream ({safe_line(start, 40)})"
        case = "page" if start.startswith("<") else ""
        self.findings.add(NOT_A_STREAM, f"the body is {what}, {why}", self.turn.document, known=position, case=case)

    def _check_empty(self, stream: Stream, position: int) -> None:
        if stream.request.method in ("GET", "HEAD", "OPTIONS", "DELETE"):  # a feed may have nothing to tell
            return
        if not stream.size and stream.request.method and self.timeline.reader.header.origin == "import":
            return  # a HAR often leaves bodies out, which its importer says
        if why := _why_a_stream_was_due(self.turn, stream, position):
            body = f"the body has {units.size(stream.size)} but no event" if stream.size else "the body is empty"
            self.findings.add(EMPTY_STREAM, f"{body}, {why}", position, ending=stream.number)


def _why_a_stream_was_due(turn: Turn, stream: Stream, position: int) -> str | None:
    """A clause for the evidence, or None if a reply that does not stream is in order."""
    request = turn.request_at(position)
    if stream.response and stream.response.status != 200:  # 202 and 204 say that nothing is to come
        return None
    if media_type(stream.content_type) == SSE_TYPE:
        return f"though Content-Type is {SSE_TYPE}"
    if turn.dialect_at(position).may_not_stream:
        return None
    if request and request.wants_stream is not None:
        return "though the request asks for a stream" if request.wants_stream else None
    if header_value(stream.request.headers, "accept").strip().lower() == SSE_TYPE:
        return f"though the request accepts only {SSE_TYPE}"
    return None if stream.request.method else "and the file has no request to show whether a stream was wanted"


def _between_values(stream: Stream) -> str | None:
    """The text between a body's first JSON object and its second, or None if there is no second."""
    text = stream.body(0, min(stream.size, _FIRST_VALUE_BYTES)).decode("utf-8-sig", "replace").lstrip()
    try:
        between = _NEXT_OBJECT.match(text, json.JSONDecoder().raw_decode(text)[1])
    except (ValueError, RecursionError):
        return None
    return between[0] if between and text.startswith("{") else None
