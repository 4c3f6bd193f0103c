"""Set a turn's token counts against its context: a cache that missed, or a prompt that was cut."""

import re
from collections import Counter
from typing import TYPE_CHECKING

from ratatoskr import units
from ratatoskr.check.blame import Blame, both
from ratatoskr.check.rule import FindingKind, ReplyRule
from ratatoskr.dialects.demands import CACHE_PARAMETERS
from ratatoskr.dialects.facts import Severity
from ratatoskr.dialects.tokens import Tokens
from ratatoskr.jsontext import dumps
from ratatoskr.timeline.digests import Digest
from ratatoskr.timeline.given import Given, label_of, text_of_element
from ratatoskr.timeline.turn import Turn, TurnView
from ratatoskr.timeline.volatile import steadied

if TYPE_CHECKING:
    from ratatoskr.check.findings import Findings

CACHE_MISS = FindingKind(
    "cache-miss", "history", "warning", "the prompt cache misses",
    "A cache holds a prefix, so all that follows the first difference is paid for again.",
    "Keep what comes early the same, and add what changes at the end.",
    when={
        "clock": ("A time or an id early in the prompt differs on every turn.", "Move it to the latest message."),
        "spelling": ("The same tools or JSON are written in another order each time.", "Sort them."),
        "parameter": ("The cache is kept apart for each value of this parameter.", "Keep it the same in a thread."),
        "meant": ("Trimming the history or changing agents starts the cache afresh.", "Do it seldom, in large steps."),
        "unused": ("There is no cache marker, it does not move with the history, or requests reach different servers.",
                   "Mark the latest message where the API needs that, or send one cache key for the thread."),
        "unexplained": ("The entry expired or was never written, or another server took the request.",
                        "Check the cache markers or key, and the time between turns."),
    },
    manual="When 1,024 tokens or more are read again. A note after compaction or a hand-off, or if nothing changed, "
    "until 3 turns in a row have cost 20,000.",
    persists=True,
)  # fmt: skip
PROMPT_TRUNCATED = FindingKind(
    "prompt-truncated", "outcome", "warning", "the server counts far fewer tokens than the prompt holds",
    "It cut the prompt to fit its context window and did not say so, so the model saw only part of it.",
    "Raise the context size (`num_ctx`, `--ctx-size`), or send less.",
    manual="When the count is under 60% of the prompt's words and signs.", persists=True,
)  # fmt: skip

_SMALLEST_CACHED = 1024
_BYTES_IN_A_TOKEN = 5.5  # more than nearly any text has
_SMALLEST_PROMPT = 4000
_WORD = re.compile(r"\w+|[^\w\s]+")
_LOOKS = 4
_LONG_STREAK, _MUCH_WASTE = 3, 20_000


class CacheMisses(ReplyRule):
    def __init__(self, findings: "Findings") -> None:
        super().__init__(findings)
        self._explained: dict[tuple[int, int | None], tuple[str, Severity]] = {}  # by thread and place
        self._waste: dict[int, tuple[int, int]] = {}  # by thread, the turns in a row that missed, and their tokens

    def replied(self, turn: Turn, view: TurnView, position: int) -> None:
        lineage, tokens = turn.lineage.at(position), view.tokens
        parent = lineage.continues if lineage and not lineage.repeats else None
        if not (parent and parent.context and turn.context and tokens.input and tokens.cached is not None):
            return
        before = parent.tokens_at(position)
        self._follow_waste(turn, min(before.input or 0, tokens.input) - tokens.cached, position)
        lost = min(_reusable(before, turn), tokens.input) - tokens.cached
        if lost < _SMALLEST_CACHED:
            return
        cost = f"about {lost:,} tokens were read again, and {tokens.cached:,} of {tokens.input:,} came from the cache"
        key = turn.thread.number, turn.context.diverges_at
        if key[1] is not None and key in self._explained:  # this only adds to the count, so the body is not read
            case, severity = self._explained[key]
            self.findings.add(CACHE_MISS, cost, turn.position, known=position, case=case, severity=severity)
            return
        what, case, blame = _why(Given(self.timeline, turn), parent)
        severity = "note" if case in ("meant", "unexplained") else "warning"
        self._explained[key] = case, severity
        self.findings.add(
            CACHE_MISS, f"{what}; {cost}", turn.position, known=position, case=case, severity=severity, blame=blame
        )

    def _follow_waste(self, turn: Turn, lost: int, position: int) -> None:
        """A request that only grows may miss once by chance, but not turn after turn."""
        assert turn.context
        is_waste = turn.context.diverges_at is None and lost >= _SMALLEST_CACHED
        turns, total = self._waste.get(turn.thread.number, (0, 0))
        turns, total = self._waste[turn.thread.number] = (turns + 1, total + lost) if is_waste else (0, 0)
        if turns >= _LONG_STREAK and total >= _MUCH_WASTE:
            evidence = f"{turns} turns in a row only added to the request, yet {total:,} tokens were read again"
            self.findings.add(CACHE_MISS, evidence, turn.position, known=position, case="unused")


def _reusable(before: Tokens, turn: Turn) -> int:
    """Where a client must ask for caching, only what the turn before read or wrote could have been read."""
    is_on_request = before.cache_write is not None and turn.asked[0][1].dialect.most_cache_markers is not None
    return (before.cached or 0) + (before.cache_write or 0) if is_on_request else before.input or 0


def _why(given: Given, parent: Turn) -> tuple[str, str, Blame | None]:
    context, index = given.context, given.context.diverges_at
    assert parent.context
    if index is None or index >= len(given.digests):
        for name in (name for name in CACHE_PARAMETERS if name in context.changed_parameters):
            values = [each.parameters.get(name) for each in (given.timeline.digested(parent).ask, given.ask)]
            blame = Blame(f"/{name}", None, both(*(None if value is None else dumps(value) for value in values)))
            return f"{name} differs from turn {parent.number}", "meant" if name == "model" else "parameter", blame
        return f"the request only adds to that of turn {parent.number}", "unexplained", None
    earlier, now = parent.context.digests(), given.digests[index]
    change = next((each for each in context.changes if each.index == index), None)
    if change and change.state == "dropped" and change.was:
        what, case = f"the {label_of(change.was)} part was dropped", "" if change.was.role == "system" else "meant"
        return what, case, Blame(given.pointer(change), change.origin)
    element = given.element(index)
    old = given.timeline.digested(parent).element(index) if index < len(earlier) else None
    before, after = text_of_element(old) if old else None, text_of_element(element)
    state = change.state if change else "spelled differently"
    if state == "changed" and before is not None:
        is_edit = _shares_an_end(earlier[index], now)
        case = "clock" if steadied(before) == steadied(after) else "" if is_edit and now.kind != "result" else "meant"
    else:
        case = "" if state in ("new", "doubled") else "spelling"
    blame = Blame(element.pointer, context.origin(index), both(None if state == "new" else before, after))
    return f"the {label_of(now)} part is {state}", case, blame


def _shares_an_end(a: Digest, b: Digest) -> bool:
    return a.start[:24] == b.start[:24] or a.end[-24:] == b.end[-24:]


class Truncation(ReplyRule):
    def __init__(self, findings: "Findings") -> None:
        super().__init__(findings)
        self._looks: Counter[int] = Counter()

    def replied(self, turn: Turn, view: TurnView, position: int) -> None:
        counted, context = view.tokens.input, turn.context
        if not (counted and context) or turn.streams[0].request_size < max(
            _SMALLEST_PROMPT, _BYTES_IN_A_TOKEN * counted
        ):
            return
        self._looks[turn.thread.number] += 1
        if self._looks[turn.thread.number] > _LOOKS and self._looks[turn.thread.number].bit_count() > 1:
            return  # from then on, only at each doubling
        given, demands = Given(self.timeline, turn), self.findings.requests.demands(turn)
        read = [
            at for at, each in enumerate(given.digests) if each.kind in ("text", "system", "result") and not each.vendor
        ]
        texts = {at: value for at in read if isinstance(value := given.element(at).value, str)}
        # Chat templates leave earlier reasoning out.
        words = {at: len(_WORD.findall(text.rpartition("</think>")[2])) for at, text in texts.items()}
        unseen = sum(count for at, count in words.items() if at >= (given.shared_prefix or 0))
        # Some servers count only what their cache lacked.
        may_be_the_rest = (
            given.shared_prefix and view.tokens.cached is None and 0.6 * unseen <= counted <= 3 * unseen + 50
        )
        if counted < 0.6 * sum(words.values()) and not (may_be_the_rest or demands.server_trims):
            size = units.size(sum(map(len, texts.values())))
            evidence = (
                f"it counts {counted:,} tokens in {size} of text, which has {sum(words.values()):,} words and signs"
            )
            evidence += f"; the context size is {demands.context.value:,}" if demands.context else ""
            largest = max(words, key=words.__getitem__)
            blame = Blame(demands.context.pointer if demands.context else given.pointer_at(largest))
            self.findings.add(PROMPT_TRUNCATED, evidence, turn.position, known=position, blame=blame)
