"""Find a reply, or part of one, in a form other than the request called for."""

from ratatoskr.analysis.check.rule import FindingKind, TurnRule
from ratatoskr.core.records import header_value
from ratatoskr.timeline.observed import Observed
from ratatoskr.timeline.stream import Stream

STREAM_NOT_ASKED = FindingKind(
    "stream-not-asked", "transport", "warning", "the reply streams, though the request did not ask for that",
    "The server or a gateway streams by default, so a client that expects one document fails to parse it.",
    "Send one JSON document unless the request says `\"stream\": true`.",
    manual="A note if the request neither declines a stream nor asks for JSON.",
)  # fmt: skip
MIXED_DIALECTS = FindingKind(
    "mixed-dialects", "grammar", "warning", "an event belongs to another API",
    "A translating gateway passes on what it does not handle. Strict clients raise, and others lose its content.",
    "Translate the event, or leave it out.",
    mark=r'"(?:type|object)"\s*:\s*("[^"]*")',
)  # fmt: skip


class WrongForm(TurnRule):
    def claim(self, observed: Observed) -> bool:
        if observed.finding.code != "unknown-event" or not (item := self.timeline.entry(observed.position).item):
            return False
        stamp = observed.stamps[0]
        own, other = self.turn.dialect_at(stamp), self.timeline.reading.detect_event(item, None)
        if is_mixed := bool(other and other.provider and own.provider and other.name != own.name):
            evidence = f"the reply is {own.name}, but this event is {other and other.name}"
            self.findings.add(MIXED_DIALECTS, evidence, observed.position, known=stamp)
        return is_mixed

    def close(self, stream: Stream, position: int) -> None:
        turn, asked = self.turn, self.turn.request_at(position)
        if asked and stream.response and stream.framing == "sse" and len(turn.streams_at(position)) == 1:
            is_wanted = (
                turn.dialect_at(position).streams_by_default if asked.wants_stream is None else asked.wants_stream
            )
            if not is_wanted and turn.event_count(position) and stream.response_position is not None:
                said = "does not mention streaming" if asked.wants_stream is None else "asks for no stream"
                is_sure = asked.wants_stream is False or "json" in header_value(stream.request.headers, "accept")
                evidence, head = f"the request {said}", stream.response_position
                self.findings.add(
                    STREAM_NOT_ASKED, evidence, head, known=position, severity=None if is_sure else "note"
                )
