"""Find token counts that cannot be true, and those that show that the server cut the prompt or left a part out."""

from collections import Counter

from ratatoskr.analysis.check.findings import Blame, Findings
from ratatoskr.analysis.check.kinds import FindingKind
from ratatoskr.analysis.check.rule import RunRule, TurnRule
from ratatoskr.analysis.check.rules.ignored_parts import (
    FEWEST_TOKENS_A_WORD,
    PART_IGNORED,
    IgnoredPart,
    count_words,
    ignored_kind,
    ignored_role,
)
from ratatoskr.core import units
from ratatoskr.core.records import header_value
from ratatoskr.core.wire.headers import STUB_HEADER
from ratatoskr.dialects.demands import Demand
from ratatoskr.dialects.hosts import vendor_serving
from ratatoskr.dialects.tokens import contradiction_in
from ratatoskr.timeline.request import TurnRequest
from ratatoskr.timeline.turn import Turn, TurnView

USAGE_WRONG = FindingKind(
    code="usage-wrong",
    group="content",
    severity="warning",
    title="the token counts cannot be true",
    explanation="""
        The usage in the reply contradicts itself or the text that came. Costs and budgets that are worked out from it
        are wrong, and an agent that compacts its history by these counts does so at the wrong time.
    """,
    example="""
        data: {"choices": [{"delta": {"role": "assistant", "content": "At noon."}, "finish_reason": "stop"}]}
        data: {"choices": [], "usage": {"prompt_tokens": 0, "completion_tokens": 0}}
        data: [DONE]
    """,
    cause=(
        "A gateway fills in zeros, counts each event separately, or copies fields from an API that counts differently."
    ),
    advice="Make the server report totals for the whole reply, as this API defines them.",
    mark=r'"usage\w*"\s*:\s*(\{[^{}]*)',
)
PROMPT_TRUNCATED = FindingKind(
    code="prompt-truncated",
    group="outcome",
    severity="warning",
    title="the server seems to have read only part of the prompt",
    explanation="""
        The server counts far fewer input tokens than the request's text needs, or its count stops growing while the
        conversation grows. Some servers cut a long prompt without an error, and the model then misses instructions or
        earlier messages.
    """,
    example="""
        request
          user: «The harbour rules are long.  × 400»
        reply
          assistant: They are.
          usage: {"prompt_tokens": 512}    <-- the prompt has 2,000 words in it
    """,
    cause="The server silently cut the prompt to fit its context window, so the model saw only part of it.",
    advice="Raise the context size (`num_ctx`, `--ctx-size`), or send a shorter prompt.",
    when={
        "chain": (
            "The request refers to earlier turns by id, and the server does not add all of them to the prompt.",
            "Send the whole history instead of an id.",
        ),
    },
    persists=True,
)

_MOST_CHARACTERS_A_TOKEN = 50
_BYTES_IN_A_TOKEN = 5.5  # more than nearly any text has
_SMALLEST_PROMPT = 4000  # bytes
_SMALLEST_WINDOW = 2048  # tokens
_SMALLEST_LOSS = 200  # tokens
_FIRST_READS = 4  # in a thread


class UsageCounts(TurnRule):
    def terminal(self, position: int) -> None:
        turn, usage = self.turn, self.turn.usage.at(position)
        if not usage or turn.error.at(position) or self._is_scripted():
            return
        tokens = turn.own_tokens_at(position)
        characters = sum(passage.text.length_at(position) for passage in turn.passages("text", position))
        fault = contradiction_in(usage, tokens)
        if tokens.output is not None and characters > _MOST_CHARACTERS_A_TOKEN * max(tokens.output, 0.1):
            fault = f"the reply has {characters:,} characters, but its count of output tokens is {tokens.output:,}"
        elif tokens.input == 0 and characters:
            fault = "the count of input tokens is 0"
        if fault:
            self.findings.add(USAGE_WRONG, fault, turn.usage.position_at(position), known=position)

    def _is_scripted(self) -> bool:
        """A script's counts are made up."""
        response = self.turn.first_stream.response
        is_from_the_stub = bool(response and header_value(response.headers, STUB_HEADER))
        return is_from_the_stub or self.timeline.reader.header.origin == "synthetic"


class Truncation(RunRule):
    def __init__(self, findings: Findings) -> None:
        super().__init__(findings)
        self._short_counts: Counter[int] = Counter()  # by thread
        self._lacking: set[int] = set()  # the threads in which a part is left out, so that every count is short

    def replied(self, turn: Turn, view: TurnView, position: int) -> None:
        counted, request = view.tokens.input, turn.request
        if not request.is_parsed or request.dialect.is_log or turn.thread.number in self._lacking:
            return
        if view.status == "done" and _may_lose_a_role(turn, counted) and (ignored := ignored_role(request, counted)):
            self._report_ignored(ignored, turn, position)
            return
        if not counted:
            return
        if (view.tokens.cached or 0) > counted:  # the count itself is wrong, which is another finding
            return
        if self._check_growth(turn, counted, position):
            return
        if request.size >= max(_SMALLEST_PROMPT, _BYTES_IN_A_TOKEN * counted) and self._may_read(turn):
            self._check_words(turn, counted, position, reports_its_cache=view.tokens.cached is not None)

    def _report_ignored(self, part: IgnoredPart, turn: Turn, position: int) -> None:
        self._lacking.add(turn.thread.number)
        self.findings.add(PART_IGNORED, part.evidence, turn.position, known=position, case=part.case, blame=part.blame)

    def _may_read(self, turn: Turn) -> bool:
        """Counting words is slow, so it is done the first few times in a thread, and then only at each doubling."""
        self._short_counts[turn.thread.number] += 1
        times = self._short_counts[turn.thread.number]
        return times <= _FIRST_READS or times.bit_count() == 1

    def _check_words(self, turn: Turn, counted: int, position: int, *, reports_its_cache: bool) -> None:
        request, window = turn.request, turn.request.demands.context
        texts = _texts_of(request)
        words = {index: count_words(text) for index, text in texts.items()}
        total = sum(words.values())
        if request.demands.server_trims:
            return
        if not reports_its_cache and _may_count_only_what_is_new(request, words, counted):
            return
        if ignored := ignored_kind(request, counted):
            self._report_ignored(ignored, turn, position)
            return
        if counted >= FEWEST_TOKENS_A_WORD * total:
            return
        size = units.size(sum(map(len, texts.values())))
        evidence = f"the server counts only {counted:,} tokens for {total:,} words and symbols ({size} of text)"
        if window:
            evidence += f"; the context size is {window.value:,}"
        pointer = window.pointer if window else request.pointer_at(max(words, key=words.__getitem__))
        self.findings.add(PROMPT_TRUNCATED, evidence, turn.position, known=position, blame=Blame(pointer))

    def _check_growth(self, turn: Turn, counted: int, position: int) -> bool:
        """Report a request that only adds to the one before, and is not counted as longer. Return whether it did."""
        request, parent = turn.request, turn.continues
        if parent is None or not parent.request.is_parsed:
            return False
        if request.diverges_at is not None or request.demands.server_trims:
            return False
        before, window = parent.own_tokens_at(position).input or 0, request.demands.context
        added = request.size - parent.request.size
        if _is_stuck_at_the_window(window, before=before, counted=counted, added=added):
            evidence = (
                f"the server counted {before:,} tokens in turn {parent.number}, "
                f"and counts {counted:,} now that the request is {units.size(added)} longer"
            )
            blame = Blame(window.pointer) if window else None
            self.findings.add(PROMPT_TRUNCATED, evidence, turn.position, known=position, blame=blame)
            return True
        if counted < 0.8 * before - _SMALLEST_LOSS and _should_count_all_earlier_turns(turn, position):
            evidence = (
                f"the server counts {counted:,} tokens, though turn {parent.number}, which this request continues, "
                f"had {before:,}"
            )
            self.findings.add(PROMPT_TRUNCATED, evidence, turn.position, known=position, case="chain")
            return True
        return False


def _may_lose_a_role(turn: Turn, counted: int | None) -> bool:
    """Whether it is worth reading the roles, which is done only for a conversation's first request."""
    request = turn.request
    if turn.continues or not request.dialect.provider:
        return False
    vendor = vendor_serving(request.url, request.dialect.name)
    return bool(vendor and vendor.drops_other_roles) or bool(counted and request.size >= _BYTES_IN_A_TOKEN * counted)


def _texts_of(request: TurnRequest) -> dict[int, str]:
    """The plain text that the model was given, by the index of its element."""
    texts = {}
    for index, digest in enumerate(request.digests):
        if digest.kind in ("text", "system", "result") and not digest.vendor:
            value = request.element(index).value
            if isinstance(value, str):
                texts[index] = value
    return texts


def _may_count_only_what_is_new(request: TurnRequest, words: dict[int, int], counted: int) -> bool:
    """Some servers count only what their cache lacked."""
    shared = request.shared_prefix
    if not shared:
        return False
    new_words = sum(count for index, count in words.items() if index >= shared)
    return FEWEST_TOKENS_A_WORD * new_words <= counted <= 3 * new_words + 50


def _is_stuck_at_the_window(window: Demand | None, *, before: int, counted: int, added: int) -> bool:
    """Whether two counts both fill the context, though many bytes were added. An unknown size is a power of two."""
    size: int = window.value if window else 1 << (counted - 1).bit_length()
    is_full = size >= _SMALLEST_WINDOW and all(0.99 * size <= count <= size for count in (before, counted))
    return is_full and added > _BYTES_IN_A_TOKEN * (0.02 * size + _SMALLEST_LOSS)


def _should_count_all_earlier_turns(turn: Turn, position: int) -> bool:
    """Whether a model's server holds the history. It rightly leaves out reasoning, and what its own tools read."""
    if turn.request.held_by != "kept" or turn.first_stream.socket is not None or turn.request.dialect.is_log:
        return False
    history = turn.request.history.digests()
    may_leave_out = any(element.vendor or element.kind in ("thinking", "signature") for element in history)
    return bool(turn.dialect_at(position).provider) and not may_leave_out
