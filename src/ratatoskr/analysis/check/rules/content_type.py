"""Compare a reply's Content-Type with how its body is framed."""

from bisect import bisect_right
from functools import lru_cache

from ratatoskr.analysis.check.rule import FindingKind, TurnRule
from ratatoskr.core.wire.body import SSE_TYPE, is_ndjson_type, media_type
from ratatoskr.core.wire.jsonbodies import CODED_LINE
from ratatoskr.timeline.stream import Stream

WRONG_CONTENT_TYPE = FindingKind(
    "wrong-content-type", "transport", "warning", "the content type does not match the body",
    "The handler left the framework's default in place, or a gateway rewrote it.",
    "Send `text/event-stream` for SSE and `application/x-ndjson` for JSON lines. EventSource and httpx-sse insist.",
)  # fmt: skip

_FRAMINGS = {"sse": "SSE", "ndjson": "JSON lines", "json-array": "a JSON array"}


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
