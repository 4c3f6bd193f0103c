"""Find deltas that hold the text so far, without looking at every delta."""

from bisect import bisect_right
from collections.abc import Sequence

from ratatoskr.analysis.check.rule import FindingKind, TextRule
from ratatoskr.core.safetext import safe_line
from ratatoskr.timeline.stream import Stream

CUMULATIVE_DELTAS = FindingKind(
    "cumulative-deltas", "content", "error", "a delta repeats the text so far",
    "The server sends its whole buffer where only the new part belongs, so clients that append repeat the answer.",
    "Send only what was added since the last event.",
    manual="Deltas that only look so, such as `ha`, `haha`, `hahaha`, are not reported.",
    mark=r'"(?:content|text|delta|response|thinking|reasoning_content)"\s*:\s*"((?:[^"\\]|\\.)+)"',
)  # fmt: skip

_FIRST_DELTAS = 3  # a chain may start after some white space
_TELLING_LENGTH = 12  # a shorter text can come twice by chance
_LONGEST_UNSURE_CHAIN = 64


class Cumulative(TextRule):
    """Looks at the first deltas, along any chain in which each extends the last, and at each power of two.

    A delta that resends all before it is as long as its own offset, so it always covers a power of two.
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
        resends_all = len(delta) >= start >= _TELLING_LENGTH and delta.startswith(self.text.slice(0, start))
        if not resends_all and not (delta and delta.startswith(self._delta(index - 1))):
            self._chain, self._is_sure = [], False
            return
        # Once it is sure, each delta is reported as it comes, and the chain need not grow.
        self._chain = [index] if self._is_sure else [*self._chain, index]
        if self._is_sure:
            self._report(self.text.positions[index])
        elif self._is_telling(delta, start if resends_all else previous_size, resends_all):
            self._is_sure = True
            self._report(self.text.positions[index])
        elif len(self._chain) > _LONGEST_UNSURE_CHAIN:
            self._chain = []

    def _is_telling(self, delta: str, repeated: int, resends_all: bool) -> bool:
        if repeated < _TELLING_LENGTH or not (resends_all or len(self._chain) > 1):
            return False
        # A line that is simply said twice is one delta and its equal.
        is_an_echo = len(delta) == repeated and self._chain == [1]
        return not is_an_echo and _is_varied(delta[:repeated]) and (resends_all or len(delta) > repeated)

    def _report(self, known: int) -> None:
        for index in self._chain:
            earlier = self.text.slice(0, min(self.text.ends[index - 1], 41)) if index == 1 else None
            evidence = f'"{safe_line(self._delta(index), 50)}" starts with what was already sent'
            evidence += f' ("{safe_line(earlier, 40)}")' if earlier else ""
            self.findings.add(CUMULATIVE_DELTAS, evidence, self.text.positions[index], known=known)

    def _delta(self, index: int) -> str:
        ends = self.text.ends
        return self.text.slice(ends[index - 1] if index else 0, ends[index])


def _is_varied(text: str) -> bool:
    """False for a rule of dashes, a laugh or any other short unit over and over."""
    text = text[:200].strip().lower()
    return len(set(text)) > 3 and not any(text[unit:] == text[:-unit] for unit in range(1, len(text) // 2 + 2))
