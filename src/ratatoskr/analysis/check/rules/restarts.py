"""Find a reply whose text starts again, in a stream that has no id or start event to show it."""

from bisect import bisect_left

from ratatoskr.analysis.check.rule import FindingKind, TextRule
from ratatoskr.core.safetext import safe_line
from ratatoskr.timeline.stream import Stream

REPLY_RESTARTED = FindingKind(
    "reply-restarted", "content", "warning", "the text starts again from its beginning",
    "A gateway retried or reconnected in mid-reply, and joined the second attempt to the first.",
    "Never retry once bytes have been sent, or resume from where the stream broke.",
    injected_by=("repeat",),
)  # fmt: skip

_SHORTEST, _ENOUGH = 8, 24  # characters of the opening that come again
_MOST_TRIED = 100


class Restarts(TextRule):
    """A model that repeats its opening puts a space or a line end before it. A second attempt is glued on."""

    reads = ("text", "thinking")

    def close(self, stream: Stream, position: int) -> None:
        text, ends, at = self.text.at(position), self.text.ends, _SHORTEST - 1
        for _ in range(_MOST_TRIED if text[:1].isalpha() else 0):
            if (at := text.find(text[:_SHORTEST], at + 1)) < 0:
                return
            opening, index = text[: min(at, _ENOUGH)], bisect_left(ends, at)
            is_glued = text[at - 1].isalnum() or text[at - 1] in ".,!?"
            # One delta that holds all before it is a finding of its own.
            is_streamed = ends[index] == at and ends[index + 1] - at < at
            if is_glued and is_streamed and " " in opening and text.startswith(opening, at):
                evidence = f'"{safe_line(text[max(at - 30, 0) : at])}" is followed by "{safe_line(opening)}" again'
                where = self.text.position_of(at)
                self.findings.add(REPLY_RESTARTED, evidence, where, known=position)
                return
