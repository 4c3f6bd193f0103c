"""Find text that was spoiled as it was split into deltas: resent, started again, or cut within a character."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Sequence

from ratatoskr.analysis.check.kinds import FindingKind
from ratatoskr.analysis.check.rule import TextRule, TurnRule
from ratatoskr.core.safetext import safe_line
from ratatoskr.timeline.stream import Stream

CUMULATIVE_DELTAS = FindingKind(
    code="cumulative-deltas",
    group="content",
    severity="error",
    title="a delta repeats the text so far",
    explanation="""
        Each delta of a stream should hold only new text, because clients append it to what they have. Here the deltas
        hold the earlier text too, so the user sees the start of the answer again and again.
    """,
    example="""
        data: {"choices": [{"delta": {"role": "assistant", "content": "The ferry"}}]}
        data: {"choices": [{"delta": {"content": "The ferry leaves at"}}]}
        data: {"choices": [{"delta": {"content": "The ferry leaves at noon."}, "finish_reason": "stop"}]}
        data: [DONE]
    """,
    cause="The server sends all the text so far in each event, when it should send only the new part.",
    advice="Make the server send only what was added since the last event.",
    mark=r'"(?:content|text|delta|response|thinking|reasoning_content)"\s*:\s*"((?:[^"\\]|\\.)+)"',
)
REPLY_RESTARTED = FindingKind(
    code="reply-restarted",
    group="content",
    severity="warning",
    title="the text starts again from its beginning",
    explanation="""
        Partway through the stream, the answer begins again. Clients join both attempts, so the user sees a broken
        sentence followed by the whole answer.
    """,
    example="""
        data: {"choices": [{"delta": {"role": "assistant", "content": "The ferry leaves"}}]}
        data: {"choices": [{"delta": {"content": "The ferry"}}]}    <-- it starts again
        data: {"choices": [{"delta": {"content": " leaves at noon."}, "finish_reason": "stop"}]}
        data: [DONE]
    """,
    cause="A gateway retried or reconnected in the middle of the reply, and appended the second attempt to the first.",
    advice="Do not retry once part of the reply has been sent, or else resume from where the stream broke.",
    injected_by=("repeat",),
)
REPLACEMENT_CHARACTER = FindingKind(
    code="replacement-character",
    group="content",
    severity="warning",
    title="the text holds the replacement character U+FFFD",
    explanation="""
        U+FFFD is what a decoder writes in place of bytes that it cannot read. The server sent it, so the real
        character was lost before the reply reached you. This mostly affects emoji, accented letters and non-Latin
        scripts.
    """,
    example=r"""
        data: {"choices": [{"delta": {"role": "assistant", "content": "We moor in Bod\ufffd."}}]}
        data: {"choices": [{"delta": {}, "finish_reason": "stop"}]}
        data: [DONE]
    """,
    cause=(
        "The server or a proxy decodes each token or network read separately, "
        "which destroys a character that spans two."
    ),
    advice="Use an incremental decoder (`codecs.getincrementaldecoder`, or `TextDecoder` with `stream: true`).",
    mark=r"(?i)(?:\ufffd|\\ufffd)+",
)

_FIRST_DELTAS = 3  # a chain may start after some white space
_SHORTEST_RESENT = 12  # a shorter text can come twice by chance
_LONGEST_UNSURE_CHAIN = 64

_SHORTEST_OPENING = 8  # characters of a text's start that must come again
_LONGEST_OPENING = 24
_MOST_OPENINGS_TRIED = 100

_MOST_REPLACEMENTS = 1000  # deltas in one part; the count stops there
_REPLACEMENT_SENT = re.compile(rb"\xef\xbf\xbd|\\u(?i:fffd)")
_ABOUT_REPLACEMENT = re.compile(r"(?i)fffd|replacement char|mojibake")


class Cumulative(TextRule):
    """Finds deltas that hold the text so far, without looking at every delta.

    It looks at the first deltas, along any chain in which each extends the last, and at each offset that is a power of
    two. A delta that resends all before it is as long as its own offset, so it always covers such an offset.
    """

    reads = ("text", "thinking", "refusal", "choice")
    _next = 0  # the offset whose delta is to be looked at
    _chain: Sequence[int] = ()  # the deltas that extend the one before them
    _is_sure = False

    def grow(self, new: str, start: int, upto: int) -> None:
        ends, length = self.text.ends, start + len(new)
        while self._next < length:
            index = bisect_right(ends, self._next)
            end = ends[index]
            if index and (self._chain or index <= _FIRST_DELTAS or end >= 2 * ends[index - 1]):
                self._look_at(index)
            self._next = end if self._chain or index < _FIRST_DELTAS else 1 << (end - 1).bit_length()

    def close(self, stream: Stream, position: int) -> None:
        """A reply too short to be sure of is reported if every delta in it extends the one before."""
        if self._is_sure or not self._chain or self.text.ends[self._chain[-1]] != self.text.length_at(position):
            return
        first, last = self._delta(0), self._delta(self._chain[-1])
        is_whole_chain = len(self._chain) == self._chain[-1]
        adds_words = len(last.split()) > max(len(first.split()), 1) or not last.isascii()
        if is_whole_chain and adds_words and _is_varied(last) and (len(self._chain) > 1 or len(first) > 3):
            self._report(position)

    def _look_at(self, index: int) -> None:
        ends = self.text.ends
        start, size = ends[index - 1], ends[index] - ends[index - 1]
        previous_size = start - (ends[index - 2] if index > 1 else 0)
        may_extend = size > previous_size or (size == previous_size and self._chain)
        delta = self._delta(index) if may_extend else ""
        resends_all = len(delta) >= start >= _SHORTEST_RESENT and delta.startswith(self.text.slice(0, start))
        if not resends_all and not (delta and delta.startswith(self._delta(index - 1))):
            self._chain, self._is_sure = [], False
            return
        # Once it is sure, each delta is reported as it comes, and the chain need not grow.
        self._chain = [index] if self._is_sure else [*self._chain, index]
        if self._is_sure:
            self._report(self.text.positions[index])
        elif self._is_beyond_chance(delta, start if resends_all else previous_size, resends_all):
            self._is_sure = True
            self._report(self.text.positions[index])
        elif len(self._chain) > _LONGEST_UNSURE_CHAIN:
            self._chain = []

    def _is_beyond_chance(self, delta: str, repeated: int, resends_all: bool) -> bool:
        if repeated < _SHORTEST_RESENT or not (resends_all or len(self._chain) > 1):
            return False
        # A line that is simply said twice is one delta and its equal.
        is_an_echo = len(delta) == repeated and self._chain == [1]
        return not is_an_echo and _is_varied(delta[:repeated]) and (resends_all or len(delta) > repeated)

    def _report(self, known: int) -> None:
        for index in self._chain:
            earlier = self.text.slice(0, min(self.text.ends[index - 1], 41)) if index == 1 else None
            evidence = f'the delta "{safe_line(self._delta(index), 50)}" starts with what was already sent'
            evidence += f' ("{safe_line(earlier, 40)}")' if earlier else ""
            self.findings.add(CUMULATIVE_DELTAS, evidence, self.text.positions[index], known=known)

    def _delta(self, index: int) -> str:
        ends = self.text.ends
        return self.text.slice(ends[index - 1] if index else 0, ends[index])


def _is_varied(text: str) -> bool:
    """False for a rule of dashes, a laugh or any other short unit over and over."""
    text = text[:200].strip().lower()
    return len(set(text)) > 3 and not any(text[unit:] == text[:-unit] for unit in range(1, len(text) // 2 + 2))


class Restarts(TextRule):
    """Finds text that starts again, in a stream that has no id or start event to show it.

    A model that repeats its opening puts a space or a line end before it. A second attempt is glued on.
    """

    reads = ("text", "thinking")

    def close(self, stream: Stream, position: int) -> None:
        text, ends = self.text.at(position), self.text.ends
        if not text[:1].isalpha():
            return
        at = _SHORTEST_OPENING - 1
        for _ in range(_MOST_OPENINGS_TRIED):
            at = text.find(text[:_SHORTEST_OPENING], at + 1)
            if at < 0:
                return
            opening, index = text[: min(at, _LONGEST_OPENING)], bisect_left(ends, at)
            is_glued = text[at - 1].isalnum() or text[at - 1] in ".,!?"
            # One delta that holds all before it is a finding of its own.
            starts_a_short_delta = ends[index] == at and ends[index + 1] - at < at
            if is_glued and starts_a_short_delta and " " in opening and text.startswith(opening, at):
                evidence = f'"{safe_line(text[max(at - 30, 0) : at])}" is followed by "{safe_line(opening)}" again'
                self.findings.add(REPLY_RESTARTED, evidence, self.text.position_of(at), known=position)
                return


class ReplacementsInBody(TurnRule):
    """Finds U+FFFD in a reply that no dialect reads, so that there is no text to search."""

    def close(self, stream: Stream, position: int) -> None:
        is_generic = self.turn.dialect_at(position).is_generic
        if is_generic and (match := _REPLACEMENT_SENT.search(self.start_of_body(stream, position))):
            event = self.event_at(stream, position, match.start())
            self.findings.add(REPLACEMENT_CHARACTER, "the event's data holds U+FFFD", event, known=position)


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
                self.findings.add(REPLACEMENT_CHARACTER, f'the text reads "{safe_line(around)}"', position)
            at = new.find("\ufffd", delta_end - start)

    def _was_sent_so(self, position: int) -> bool:
        """Whether the event's bytes spell U+FFFD. Invalid UTF-8 reads as it too, but has its own finding."""
        item = self.timeline.entry(position).item
        return bool(item and _REPLACEMENT_SENT.search(item.data))

    def _is_on_purpose(self, before: str, position: int) -> bool:
        request = self.turn.request_at(position)
        prompt = (request and request.prompt) or ""
        is_alone_in_code = before.endswith("`") and not before.endswith("``")
        return is_alone_in_code or "\ufffd" in prompt or bool(_ABOUT_REPLACEMENT.search(before + prompt))
