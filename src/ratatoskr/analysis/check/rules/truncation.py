"""Find a prompt that the server counts as shorter than it is."""

import re
from collections import Counter
from typing import TYPE_CHECKING

from ratatoskr.analysis.check.blame import Blame
from ratatoskr.analysis.check.rule import FindingKind, ReplyRule
from ratatoskr.core import units
from ratatoskr.timeline.request import TurnRequest
from ratatoskr.timeline.turn import Turn, TurnView

if TYPE_CHECKING:
    from ratatoskr.analysis.check.findings import Findings

PROMPT_TRUNCATED = FindingKind(
    "prompt-truncated", "outcome", "warning", "the server counts far fewer tokens than the prompt holds",
    "It cut the prompt to fit its context window and did not say so, so the model saw only part of it.",
    "Raise the context size (`num_ctx`, `--ctx-size`), or send less.",
    when={"chain": ("It does not add all the earlier turns to a request that names them.", "Send the history.")},
    manual="When the count is under 60% of the prompt's words and signs, or fails to grow with it.", persists=True,
)  # fmt: skip

_BYTES_IN_A_TOKEN = 5.5  # more than nearly any text has
_SMALLEST_PROMPT = 4000
_WORD = re.compile(r"\w+|[^\w\s]+")
_LOOKS = 4
_SMALLEST_WINDOW, _SMALLEST_LOSS = 2048, 200


class Truncation(ReplyRule):
    def __init__(self, findings: "Findings") -> None:
        super().__init__(findings)
        self._looks: Counter[int] = Counter()

    def replied(self, turn: Turn, view: TurnView, position: int) -> None:
        counted, request = view.tokens.input, turn.request
        if not (counted and request.is_parsed) or (view.tokens.cached or 0) > counted:  # which is a fault of the count
            return
        if self._has_failed_to_grow(turn, counted, position):
            return
        if turn.request.size < max(_SMALLEST_PROMPT, _BYTES_IN_A_TOKEN * counted):
            return
        self._looks[turn.thread.number] += 1
        if self._looks[turn.thread.number] > _LOOKS and self._looks[turn.thread.number].bit_count() > 1:
            return  # from then on, only at each doubling
        demands = request.demands
        read = [
            at
            for at, each in enumerate(request.digests)
            if each.kind in ("text", "system", "result") and not each.vendor
        ]
        texts = {at: value for at in read if isinstance(value := request.element(at).value, str)}
        # Chat templates leave earlier reasoning out.
        words = {at: len(_WORD.findall(text.rpartition("</think>")[2])) for at, text in texts.items()}
        unseen = sum(count for at, count in words.items() if at >= (request.shared_prefix or 0))
        # Some servers count only what their cache lacked.
        may_be_the_rest = (
            request.shared_prefix and view.tokens.cached is None and 0.6 * unseen <= counted <= 3 * unseen + 50
        )
        if counted < 0.6 * sum(words.values()) and not (may_be_the_rest or demands.server_trims):
            size = units.size(sum(map(len, texts.values())))
            evidence = (
                f"it counts {counted:,} tokens in {size} of text, which has {sum(words.values()):,} words and signs"
            )
            evidence += f"; the context size is {demands.context.value:,}" if demands.context else ""
            largest = max(words, key=words.__getitem__)
            blame = Blame(demands.context.pointer if demands.context else request.pointer_at(largest))
            self.findings.add(PROMPT_TRUNCATED, evidence, turn.position, known=position, blame=blame)

    def _has_failed_to_grow(self, turn: Turn, counted: int, position: int) -> bool:
        """Report a request that only adds to the one before, and is not counted as longer."""
        request, parent, demands = turn.request, turn.continues, turn.request.demands
        if (
            not (request.is_parsed and parent and parent.request.is_parsed)
            or request.diverges_at is not None
            or demands.server_trims
        ):
            return False
        before, window = parent.tokens_at(position).input or 0, demands.context
        size = window.value if window else 1 << (counted - 1).bit_length()
        is_full = size >= _SMALLEST_WINDOW and all(0.99 * size <= each <= size for each in (before, counted))
        added = turn.request.size - parent.request.size
        if is_full and added > _BYTES_IN_A_TOKEN * (0.02 * size + _SMALLEST_LOSS):
            evidence = (
                f"it counts {before:,} tokens in turn {parent.number}, and {counted:,} with {units.size(added)} more"
            )
            blame = Blame(window.pointer) if window else None
            self.findings.add(PROMPT_TRUNCATED, evidence, turn.position, known=position, blame=blame)
            return True
        is_chained = (
            request.held_by == "kept" and turn.first_stream.socket is None and turn.dialect_at(position).provider
        )
        if is_chained and counted < 0.8 * before - _SMALLEST_LOSS and _is_plain(request):
            evidence = f"it counts {counted:,} tokens, though turn {parent.number}, which it continues, had {before:,}"
            self.findings.add(PROMPT_TRUNCATED, evidence, turn.position, known=position, case="chain")
            return True
        return False


def _is_plain(request: TurnRequest) -> bool:
    """Servers rightly leave out earlier reasoning, and what their own tools read."""
    return not any(each.vendor or each.kind in ("thinking", "signature") for each in request.history.digests())
