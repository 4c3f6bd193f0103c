"""Judge each line outside any SSE field: is it the rest of an event's data, broken off by a raw newline?"""

import re
from collections.abc import Sequence

from ratatoskr.analysis.check.rule import FindingKind, TurnRule
from ratatoskr.core import jsontext
from ratatoskr.core.safetext import safe_line
from ratatoskr.dialects.facts import Severity
from ratatoskr.timeline.entries import Kind
from ratatoskr.timeline.observed import Observed
from ratatoskr.timeline.stream import Stream

RAW_NEWLINE = FindingKind(
    "raw-newline", "framing", "error", "a raw newline splits an event's data",
    "Text was pasted into the line unescaped, so what follows its newline is lost to the client.",
    "Encode the payload as JSON on one line, or start each of its lines with `data: `.",
    mark=r'[\r\n](?!data:|event:|id:|retry:)([^\r\n]+)',
)  # fmt: skip
TEXT_OUTSIDE_FIELD = FindingKind(
    "text-outside-field", "framing", "warning", "a line belongs to no SSE field",
    "Something wrote to the body without framing: an error handler, a debug print, or a misspelt field name.",
    "Send it as `data:`, or as a comment (`: text`). Field names are lower case and start the line.",
    mark=r'[^\r\n]+',
)  # fmt: skip

_MOST_EXAMINED = 1000  # in a turn; the count stops there
_READ_BYTES = 64 * 1024
_NOT_A_STRAY = re.compile(b"[^%c%c]" % (Kind.STRAY, Kind.COMMENT))
_OWN_FIELD = re.compile(r"(?!error:)[a-z][a-z0-9_-]*:")  # the standard lets a server add fields
_WRITTEN_APART = re.compile(r"(?i)\s*(?:\{\s*(?:\"|$)|<!doctype|<html|traceback|x-[\w-]+:|(?:data|event|id|retry)\s*:)")


class Strays(TurnRule):
    """A stray line is judged once the entry after it has come, which may be the event that it lies in."""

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
        quoted = safe_line(line, 60)
        if (event := self._verdict[1]) is not None:
            evidence = f"the data goes on in a line with no `data:`, which clients drop: {quoted}"
            self.findings.add(RAW_NEWLINE, evidence, event, known=following)
        else:
            severity: Severity | None = "note" if _OWN_FIELD.match(line) else None
            evidence = f"clients ignore this line: {quoted}"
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
