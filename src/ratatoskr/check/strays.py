"""Tell the rest of a line that a raw newline broke off from other text outside any field."""

import re

from ratatoskr import jsontext
from ratatoskr.check.findings import Findings
from ratatoskr.dialects.facts import Severity
from ratatoskr.safetext import safe_line
from ratatoskr.timeline.entries import Kind
from ratatoskr.timeline.observed import Observed
from ratatoskr.timeline.stream import Stream

_MOST_EXAMINED = 1000  # in a turn; the count stops there
_READ_BYTES = 64 * 1024
_NOT_A_STRAY = re.compile(b"[^%c%c]" % (Kind.STRAY, Kind.COMMENT))
_OWN_FIELD = re.compile(r"(?!error:)[a-z][a-z0-9_-]*:")  # the standard lets a server add fields
_WRITTEN_APART = re.compile(r"(?i)\s*(?:\{\s*(?:\"|$)|<!doctype|<html|traceback|x-[\w-]+:|(?:data|event|id|retry)\s*:)")


class Strays:
    """A stray line is judged once the entry after it has come, which may be the event that it lies in."""

    def __init__(self, findings: Findings, observed: Observed) -> None:
        self._findings = findings
        self._positions = observed.stamps
        self._done = 0
        self._searched = 0
        self._verdict: tuple[int, int | None] = (-1, None)  # for the run of strays before an entry

    def advance(self, upto: int) -> None:
        timeline = self._findings.timeline
        while self._done < min(len(self._positions), _MOST_EXAMINED):
            position = self._positions[self._done]
            stream = timeline.stream_at(position)
            following = self._following(position, upto)
            if following is None or stream is None:
                return
            self._judge(stream, position, following)
            self._done += 1

    def _following(self, position: int, upto: int) -> int | None:
        timeline = self._findings.timeline
        self._searched = max(self._searched, position)
        while match := _NOT_A_STRAY.search(timeline.kinds, self._searched, upto + 1):
            self._searched = match.start()
            if timeline.stream_numbers[self._searched] == timeline.stream_numbers[position]:
                return self._searched
            self._searched += 1
        self._searched = max(self._searched, upto + 1)
        return None

    def _judge(self, stream: Stream, position: int, following: int) -> None:
        line = self._text(position)
        if self._verdict[0] != following:
            self._verdict = following, self._broken_event(stream, position, following, line)
        quoted = safe_line(line, 60)
        if (event := self._verdict[1]) is not None:
            evidence = f"the data goes on in a line with no `data:`, which clients drop: {quoted}"
            self._findings.add("raw-newline", evidence, event, known=following)
        else:
            severity: Severity | None = "note" if _OWN_FIELD.match(line) else None
            evidence = f"clients ignore this line: {quoted}"
            self._findings.add("text-outside-field", evidence, position, known=following, severity=severity)

    def _broken_event(self, stream: Stream, position: int, following: int, line: str) -> int | None:
        """The event whose data this line is the rest of."""
        timeline = self._findings.timeline
        if stream.framing != "sse" or stream.turn is None:
            return None
        turn = timeline.turns[stream.turn]
        if timeline.kinds[following] == Kind.EVENT and timeline.starts[following] < timeline.starts[position]:
            event = following
        elif (count := turn.event_count(position)) and turn.events[count - 1] > stream.position:
            event = turn.events[count - 1]
        else:
            return None
        data = self._text(event).strip()
        if data == "[DONE]" or isinstance(jsontext.loads_or(data), dict):
            return None
        if data.startswith("{"):
            return event if timeline.ends[event] - timeline.starts[event] <= _READ_BYTES else None
        is_plain_text = turn.dialect_at(following).is_generic or event == following
        return event if is_plain_text and not _WRITTEN_APART.match(line) else None

    def _text(self, position: int) -> str:
        item = self._findings.timeline.entry(position, _READ_BYTES).item
        return item.text if item else ""
