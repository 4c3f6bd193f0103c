"""Find U+FFFD that the server sent, which marks a character destroyed on the way."""

import re

from ratatoskr.analysis.check.bodies import event_at, start_of_body
from ratatoskr.analysis.check.rule import FindingKind, TextRule, TurnRule
from ratatoskr.core.safetext import safe_line
from ratatoskr.timeline.stream import Stream

REPLACEMENT_CHARACTER = FindingKind(
    "replacement-character", "content", "warning", "the text holds U+FFFD",
    "The server or a proxy decoded each token or network read alone, and destroyed a character that spanned two.",
    "Use an incremental decoder (`codecs.getincrementaldecoder`, or `TextDecoder` with `stream: true`).",
    mark=r'(?i)(?:\ufffd|\\ufffd)+',
)  # fmt: skip

_MOST_REPLACEMENTS = 1000  # deltas in one part; the count stops there
_REPLACEMENT_SENT = re.compile(rb"\xef\xbf\xbd|\\u(?i:fffd)")
_ABOUT_REPLACEMENT = re.compile(r"(?i)fffd|replacement char|mojibake")


class ReplacementsInBody(TurnRule):
    def close(self, stream: Stream, position: int) -> None:
        is_generic = self.turn.dialect_at(position).is_generic
        if is_generic and (match := _REPLACEMENT_SENT.search(start_of_body(self.turn, stream, position))):
            event = event_at(self.timeline, self.turn, stream, position, match.start())
            self.findings.add(REPLACEMENT_CHARACTER, "it is in the event's data", event, known=position)


class ReplacementsInText(TextRule):
    _examined = 0

    def grow(self, new: str, start: int, upto: int) -> None:
        text, at = self.text, new.find("\ufffd")
        while at >= 0 and self._examined < _MOST_REPLACEMENTS:
            position = text.position_of(start + at)
            self._examined += 1
            delta_end = text.length_at(position)
            before = text.slice(max(start + at - 200, 0), start + at)
            if self._was_sent_so(position) and not self._is_on_purpose(before, position):
                around = before[-24:] + text.slice(start + at, min(delta_end, start + at + 24))
                self.findings.add(REPLACEMENT_CHARACTER, f'"{safe_line(around)}"', position)
            at = new.find("\ufffd", delta_end - start)

    def _was_sent_so(self, position: int) -> bool:
        """Whether the event's bytes spell U+FFFD. Invalid UTF-8 reads as it too, but has its own finding."""
        item = self.timeline.entry(position).item
        return bool(item and _REPLACEMENT_SENT.search(item.data))

    def _is_on_purpose(self, before: str, position: int) -> bool:
        asked = self.turn.request_at(position)
        prompt = (asked and asked.prompt) or ""
        is_alone_in_code = before.endswith("`") and not before.endswith("``")
        return is_alone_in_code or "\ufffd" in prompt or bool(_ABOUT_REPLACEMENT.search(before + prompt))
