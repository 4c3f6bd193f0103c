"""Find a reply in the wrong form: a false content type, an unwanted stream, another API's events, or stray lines."""

import re
from bisect import bisect_right
from collections.abc import Sequence
from functools import lru_cache

from ratatoskr.analysis.check.kinds import FindingKind
from ratatoskr.analysis.check.rule import RunRule, TurnRule
from ratatoskr.core import jsontext
from ratatoskr.core.records import Gap, Note, header_value
from ratatoskr.core.safetext import safe_line
from ratatoskr.core.wire.body import SSE_TYPE, is_ndjson_type, media_type
from ratatoskr.core.wire.jsonbodies import CODED_LINE
from ratatoskr.dialects.facts import Severity
from ratatoskr.timeline.stream import Stream
from ratatoskr.timeline.timeline import Kind, Observed

WRONG_CONTENT_TYPE = FindingKind(
    code="wrong-content-type",
    group="transport",
    severity="warning",
    title="the content type does not match the body",
    explanation="""
        The body is a stream, but the `Content-Type` header says that it is something else. Strict clients, such as a
        browser's EventSource and httpx-sse, refuse it, and a proxy may buffer it.
    """,
    example="""
        reply 200
          header content-type: text/plain
        data: {"tide": 1}
    """,
    cause="The server's handler kept its framework's default content type, or a gateway rewrote the header.",
    advice="Send `text/event-stream` for SSE, and `application/x-ndjson` for JSON lines.",
)
STREAM_NOT_ASKED = FindingKind(
    code="stream-not-asked",
    group="transport",
    severity="warning",
    title="the reply is a stream, but the request did not ask for one",
    explanation="""
        The client expects one JSON document and gets a stream of events, which it fails to parse.

        It is a note if the request neither turns streaming off nor asks for JSON in its `Accept` header.
    """,
    example="""
        request
          stream: false
          user: When is high tide?
        data: {"choices": [{"delta": {"role": "assistant", "content": "At noon."}, "finish_reason": "stop"}]}
        data: [DONE]
    """,
    cause="The server or a gateway streams by default.",
    advice='Make the server send one JSON document unless the request says `"stream": true`.',
)
MIXED_DIALECTS = FindingKind(
    code="mixed-dialects",
    group="grammar",
    severity="warning",
    title="an event belongs to another API",
    explanation="""
        The stream is in one API's format, but this event is in another's. Strict clients raise an exception, and
        others skip the event and lose its content.
    """,
    example="""
        data: {"choices": [{"delta": {"role": "assistant", "content": "At noon."}, "finish_reason": "stop"}]}
        data: {"type": "content_block_stop", "index": 0}    <-- this is Anthropic's format
        data: [DONE]
    """,
    cause="A gateway that translates between two APIs passes on the events that it does not know, untranslated.",
    advice="Make the gateway translate the event, or leave it out.",
    mark=r'"(?:type|object)"\s*:\s*("[^"]*")',
)
RAW_NEWLINE = FindingKind(
    code="raw-newline",
    group="framing",
    severity="error",
    title="a raw newline splits an event's data",
    explanation="""
        In SSE, a newline ends the `data:` field. This event's text has a newline in it, so clients drop everything
        after that point. Answers lose their paragraphs, lists and code.
    """,
    example="""
        data: High tide is at noon.
        (no blank line)
        Low tide is at six.    <-- clients drop this line
    """,
    cause="The server writes text into the `data:` line without escaping its newlines.",
    advice="Encode the payload as JSON on one line, or start each of its lines with `data: `.",
    mark=r"[\r\n](?!data:|event:|id:|retry:)([^\r\n]+)",
)
TEXT_OUTSIDE_FIELD = FindingKind(
    code="text-outside-field",
    group="framing",
    severity="warning",
    title="a line of the stream is not an SSE field",
    explanation="""
        Each line of an SSE stream should be a comment or a field, such as `data:` or `event:`. Clients silently
        ignore any other line, so what it says never reaches the application. Often it is an error message.
    """,
    example="""
        data: {"tide": 1}
        Internal Server Error    <-- clients ignore this line
    """,
    cause="An error handler or a debug print wrote straight to the response, or a field's name is misspelt.",
    advice=(
        "Send the text in a `data:` line, or as a comment (`: text`). A field's name is lower case and starts the line."
    ),
    mark=r"[^\r\n]+",
)

_FRAMINGS = {"sse": "SSE", "ndjson": "JSON lines", "json-array": "a JSON array"}
_MOST_EXAMINED = 1000  # in a turn; the count stops there
_READ_BYTES = 64 * 1024
_NOT_A_STRAY = re.compile(b"[^%c%c]" % (Kind.STRAY, Kind.COMMENT))
_OWN_FIELD = re.compile(r"(?!error:)[a-z][a-z0-9_-]*:")  # the standard lets a server add fields
_WRITTEN_APART = re.compile(r"(?i)\s*(?:\{\s*(?:\"|$)|<!doctype|<html|traceback|x-[\w-]+:|(?:data|event|id|retry)\s*:)")


class WrongContentType(TurnRule):
    def advance(self, new: range) -> None:
        events = self.turn.events
        for stream in self.turn.streams:
            first = bisect_right(events, stream.position)
            if first < len(events) and events[first] in new:
                self._compare(stream, events[first])

    def _compare(self, stream: Stream, first_event: int) -> None:
        response, position = stream.response, stream.response_position
        if response is None or position is None or stream.failed or stream.framing not in _FRAMINGS:
            return
        if not response.headers and self.timeline.reader.header.origin == "import":  # the source kept none
            return
        if stream.holds_a_file and stream.request.method == "GET":  # such as a batch's results, in JSON lines
            return
        if _fits(content_type := stream.content_type, stream.framing):
            return
        if stream.framing == "ndjson" and CODED_LINE.match(stream.body(0, 3)):  # its clients take any type
            return
        said = f"Content-Type is {content_type}" if media_type(content_type) else "there is no Content-Type"
        evidence = f"{said}, but the body is {_FRAMINGS[stream.framing]}{' in UTF-8' if 'charset' in said else ''}"
        self.findings.add(WRONG_CONTENT_TYPE, evidence, position, known=first_event)


@lru_cache(64)
def _fits(content_type: str, framing: str) -> bool:
    declared = media_type(content_type)
    if framing != "sse":
        return declared == "application/json" or is_ndjson_type(declared)
    charset = content_type.lower().partition("charset=")[2].partition(";")[0].strip('" ')
    return declared == SSE_TYPE and charset in ("", "utf-8", "utf8")


class UnwantedStream(TurnRule):
    def close(self, stream: Stream, position: int) -> None:
        turn, request, head = self.turn, self.turn.request_at(position), stream.response_position
        if request is None or request.wants_stream:
            return
        if request.wants_stream is None and turn.dialect_at(position).streams_by_default:
            return
        if stream.response is None or head is None or stream.framing != "sse":
            return
        if len(turn.streams_at(position)) != 1 or not turn.event_count(position):
            return
        if request.wants_stream is None:
            evidence = "the request does not mention streaming"
            is_sure = "json" in header_value(stream.request.headers, "accept")
        else:
            evidence, is_sure = "the request turns streaming off", True
        self.findings.add(STREAM_NOT_ASKED, evidence, head, known=position, severity="warning" if is_sure else "note")


class MixedDialects(TurnRule):
    def claim(self, observed: Observed) -> bool:
        if observed.finding.code != "unknown-event" or not (item := self.timeline.entry(observed.position).item):
            return False
        stamp = observed.stamps[0]
        own, other = self.turn.dialect_at(stamp), self.timeline.chooser.detect_event(item, None)
        if other is None or other.name == own.name or not (own.provider and other.provider):
            return False
        evidence = f"the reply is in the {own.name} format, but this event is in the {other.name} format"
        self.findings.add(MIXED_DIALECTS, evidence, observed.position, known=stamp)
        return True


class Strays(TurnRule):
    """Judges each line outside any SSE field: is it the rest of an event's data, broken off by a raw newline?

    A stray line is judged once the entry after it has come, which may be the event that it lies in.
    """

    _positions: Sequence[int] = ()
    _done = _searched = 0
    _verdict: tuple[int, int | None] = (-1, None)  # an entry, and the event that the strays before it broke off from

    def claim(self, observed: Observed) -> bool:
        is_stray = self.timeline.kinds[observed.stamps[0]] == Kind.STRAY
        if is_mine := is_stray and observed.finding.code == TEXT_OUTSIDE_FIELD.code:
            self._positions = observed.stamps
        return is_mine

    def advance(self, new: range) -> None:
        while self._done < min(len(self._positions), _MOST_EXAMINED):
            position = self._positions[self._done]
            stream = self.timeline.stream_at(position)
            following = self._following(position, new.stop - 1)
            if following is None or stream is None:
                return
            self._judge(stream, position, following)
            self._done += 1

    def _following(self, position: int, upto: int) -> int | None:
        """The stream's next entry that is no stray line or comment, if it has come."""
        timeline = self.timeline
        self._searched = max(self._searched, position)
        while match := _NOT_A_STRAY.search(timeline.kinds, self._searched, upto + 1):
            self._searched = match.start()
            if timeline.stream_numbers[self._searched] == timeline.stream_numbers[position]:
                return self._searched
            self._searched += 1
        self._searched = max(self._searched, upto + 1)
        return None

    def _judge(self, stream: Stream, position: int, following: int) -> None:
        line = self._line(position)
        if self._verdict[0] != following:
            self._verdict = following, self._broken_event(stream, position, following, line)
        shown = safe_line(line, 60)
        if (event := self._verdict[1]) is not None:
            evidence = f"the data continues on a line with no `data:`, which clients drop: {shown}"
            self.findings.add(RAW_NEWLINE, evidence, event, known=following)
        else:
            severity: Severity | None = "note" if _OWN_FIELD.match(line) else None
            evidence = f"clients ignore this line: {shown}"
            self.findings.add(TEXT_OUTSIDE_FIELD, evidence, position, known=following, severity=severity)

    def _broken_event(self, stream: Stream, position: int, following: int, line: str) -> int | None:
        """The event whose data this line is the rest of."""
        timeline, turn = self.timeline, self.turn
        if stream.framing != "sse":
            return None
        if timeline.kinds[following] == Kind.EVENT and timeline.starts[following] < timeline.starts[position]:
            event = following
        elif (count := turn.event_count(position)) and turn.events[count - 1] > stream.position:
            event = turn.events[count - 1]
        else:
            return None
        data = self._line(event).strip()
        if data == "[DONE]" or isinstance(jsontext.loads_or(data), dict):
            return None
        if data.startswith("{"):
            return event if timeline.ends[event] - timeline.starts[event] <= _READ_BYTES else None
        is_plain_text = turn.dialect_at(following).is_generic or event == following
        return event if is_plain_text and not _WRITTEN_APART.match(line) else None

    def _line(self, position: int) -> str:
        item = self.timeline.entry(position, _READ_BYTES).item
        return item.text if item else ""


class RestoredBlankLines(RunRule):
    """Reports the blank lines that an import had to put between events."""

    _restored_stream: int | None = None

    def note(self, note: Note | Gap, position: int) -> None:
        if isinstance(note, Note) and note.kind == "blank-lines":
            self._restored_stream = note.stream

    def close(self, stream: Stream, position: int) -> None:
        if stream.number != self._restored_stream or stream.turn is None:
            return
        if events := self.timeline.turns[stream.turn].events:
            evidence = (
                "the file has no blank lines at all; if they were lost when it was pasted, the server is not at fault"
            )
            self.findings.add(self.findings.kind_of("missing-blank-line"), evidence, events[0], known=position)
