"""Find a prompt cache that missed, and the change that ended its prefix."""

from typing import TYPE_CHECKING

from ratatoskr.analysis.check.blame import Blame, both
from ratatoskr.analysis.check.rule import FindingKind, ReplyRule
from ratatoskr.analysis.check.rules.usage import USAGE_WRONG
from ratatoskr.core import units
from ratatoskr.core.jsondiff import common_prefix_length
from ratatoskr.core.jsontext import dumps
from ratatoskr.dialects.demands import CACHE_PARAMETERS
from ratatoskr.dialects.facts import Severity
from ratatoskr.dialects.tokens import Tokens
from ratatoskr.timeline.context import label_of, text_of_element
from ratatoskr.timeline.digests import Digest
from ratatoskr.timeline.request import Origin, TurnRequest
from ratatoskr.timeline.turn import Turn, TurnView
from ratatoskr.timeline.volatile import steadied

if TYPE_CHECKING:
    from ratatoskr.analysis.check.findings import Findings

CACHE_MISS = FindingKind(
    "cache-miss", "history", "warning", "the prompt cache misses",
    "A cache holds a prefix, so all that follows the first difference is paid for again.",
    "Keep what comes early the same, and add what changes at the end.",
    when={
        "clock": ("A time or an id early in the prompt differs on every turn.", "Move it to the latest message."),
        "spelling": ("The same tools or JSON are written in another order each time.", "Sort them."),
        "parameter": ("The cache is kept apart for each value of this parameter.", "Keep it the same in a thread."),
        "meant": ("Trimming the history or changing agents starts the cache afresh.", "Do it seldom, in large steps."),
        "marker": ("The code that builds this request sets no cache marker.", "Mark every request alike."),
        "unused": ("There is no cache marker, it does not move with the history, or requests reach different servers.",
                   "Mark the latest message where the API needs that, or send one cache key for the thread."),
        "unexplained": ("The entry expired or was never written, or another server took the request.",
                        "Check the cache markers or key, and the time between turns."),
    },
    manual="When 1,024 tokens or more are read again. A note after compaction or a hand-off, or if nothing changed, "
    "until 3 turns in a row have cost 20,000.",
    persists=True,
)  # fmt: skip

_SMALLEST_CACHED = 1024
_BYTES_IN_A_TOKEN = 5  # more than most text has
_PLAIN = ("tool", "system", "text", "call", "result")  # whose tokens are in their bytes
_LONG_STREAK, _MUCH_WASTE = 3, 20_000


class CacheMisses(ReplyRule):
    def __init__(self, findings: "Findings") -> None:
        super().__init__(findings)
        self._explained: dict[tuple[int, int | None], tuple[str, Severity]] = {}  # by thread and place
        self._openings: dict[str, Turn] = {}  # by URL, the latest first turn that read nothing from the cache
        self._has_named_a_clock = False
        self._waste: dict[int, tuple[int, int]] = {}  # by thread, the turns in a row that missed, and their tokens

    def replied(self, turn: Turn, view: TurnView, position: int) -> None:
        lineage, tokens = turn.lineage.at(position), view.tokens
        parent = lineage.continues if lineage and not lineage.repeats else None
        if lineage and not lineage.continues and tokens.cached == 0 and (tokens.input or 0) >= _SMALLEST_CACHED:
            self._check_opening(turn, position)
        if not (
            parent
            and parent.request.is_parsed
            and turn.request.is_parsed
            and tokens.input
            and tokens.cached is not None
        ):
            return
        before = parent.tokens_at(position)
        self._check_sum(turn, parent, view, position)
        self._follow_waste(turn, min(before.input or 0, tokens.input) - tokens.cached, position)
        lost = min(_reusable(before, turn), tokens.input) - tokens.cached
        if lost < _SMALLEST_CACHED:
            return
        cost = f"about {lost:,} tokens were read again, and {tokens.cached:,} of {tokens.input:,} came from the cache"
        key = turn.thread.number, turn.request.diverges_at
        if key[1] is not None and key in self._explained:  # this only adds to the count, so the body is not read
            case, severity = self._explained[key]
            self.findings.add(CACHE_MISS, cost, turn.position, known=position, case=case, severity=severity)
            return
        what, case, blame = _why(turn.request, parent, (before.input or 0) - tokens.input > lost / 2)
        severity = "note" if case in ("meant", "unexplained") else "warning"
        self._explained[key] = case, severity
        self.findings.add(
            CACHE_MISS, f"{what}; {cost}", turn.position, known=position, case=case, severity=severity, blame=blame
        )

    def _check_sum(self, turn: Turn, parent: Turn, view: TurnView, position: int) -> None:
        """A token is at least a byte, so a count that grows by all that was cached has that part twice."""
        cached, growth = view.tokens.cached or 0, (view.tokens.input or 0) - (parent.tokens_at(position).input or 0)
        added = turn.request.size - parent.request.size
        if not (_SMALLEST_CACHED <= cached <= growth <= cached + added < 1.25 * cached) or view.vendor_tool_calls:
            return
        if turn.request.held_by == "resent" and all(each.kind in _PLAIN for each in turn.request.digests):
            evidence = (
                f"the input grows by {growth:,} tokens for {units.size(added)}: the {cached:,} cached are in it twice"
            )
            self.findings.add(USAGE_WRONG, evidence, turn.usage.position_at(position), known=position)

    def _check_opening(self, turn: Turn, position: int) -> None:
        """Conversations can share their tools and instructions in the cache, unless a clock is among them."""
        url = turn.request.url
        earlier, self._openings[url] = self._openings.get(url), turn
        if self._has_named_a_clock or not (earlier and earlier.request.is_parsed and turn.request.is_parsed):
            return
        old, new = earlier.request.preamble.digests(), turn.request.preamble.digests()
        index = next((at for at, pair in enumerate(zip(old, new, strict=False)) if pair[0] != pair[1]), len(new))
        if len(old) != len(new) or sum(each.size for each in new[index:]) < _BYTES_IN_A_TOKEN * _SMALLEST_CACHED:
            return
        elements = [each.request.element(index) for each in (earlier, turn)]
        before, after = map(text_of_element, elements)
        rest = sum(each.size for each in new[index:]) - common_prefix_length(before, after)
        if before != after and steadied(before) == steadied(after) and rest >= _BYTES_IN_A_TOKEN * _SMALLEST_CACHED:
            evidence = f"a time or id differs from turn {earlier.number}, so the {units.size(rest)} after it missed"
            blame = Blame(elements[1].pointer, Origin(earlier.number, earlier.position), both(before, after))
            self.findings.add(CACHE_MISS, evidence, turn.position, known=position, case="clock", blame=blame)
            self._has_named_a_clock = True

    def _follow_waste(self, turn: Turn, lost: int, position: int) -> None:
        """A request that only grows may miss once by chance, but not turn after turn."""
        is_waste = turn.request.diverges_at is None and lost >= _SMALLEST_CACHED
        turns, total = self._waste.get(turn.thread.number, (0, 0))
        turns, total = self._waste[turn.thread.number] = (turns + 1, total + lost) if is_waste else (0, 0)
        if turns >= _LONG_STREAK and total >= _MUCH_WASTE:
            evidence = f"{turns} turns in a row only added to the request, yet {total:,} tokens were read again"
            self.findings.add(CACHE_MISS, evidence, turn.position, known=position, case="unused")


def _reusable(before: Tokens, turn: Turn) -> int:
    """Where a client must ask for caching, only what the turn before read or wrote could have been read."""
    is_on_request = before.cache_write is not None and turn.request.dialect.most_cache_markers is not None
    return (before.cached or 0) + (before.cache_write or 0) if is_on_request else before.input or 0


def _why(request: TurnRequest, parent: Turn, has_shrunk: bool) -> tuple[str, str, Blame | None]:
    """What ended the prefix, its case, and where it is. An edit that saves about as much as it costs is meant."""
    index = request.diverges_at
    if index is None or index >= len(request.digests):
        for name in (name for name in CACHE_PARAMETERS if name in request.changed_parameters):
            values = [each.parameters.get(name) for each in (parent.request.parsed, request.parsed)]
            blame = Blame(f"/{name}", None, both(*(None if value is None else dumps(value) for value in values)))
            return f"{name} differs from turn {parent.number}", "meant" if name == "model" else "parameter", blame
        marked = [each for each in parent.request.parsed.elements if each.ends_cache]
        if marked and not any(each.ends_cache for each in request.elements):
            return f"the cache marker of turn {parent.number} is gone", "marker", Blame(marked[-1].pointer)
        return f"the request only adds to that of turn {parent.number}", "unexplained", None
    earlier, now = parent.request.digests, request.digests[index]
    change = next((each for each in request.changes if each.index == index), None)
    if change and change.state == "dropped" and change.was:
        is_meant = change.was.role != "system" and (has_shrunk or _is_trimming(request, change.was))
        return (
            f"the {label_of(change.was)} part was dropped",
            "meant" * is_meant,
            Blame(request.pointer(change), change.origin),
        )
    element = request.element(index)
    old = parent.request.element(index) if index < len(earlier) else None
    before, after = text_of_element(old) if old else None, text_of_element(element)
    state = change.state if change else "spelled differently"
    if state == "changed" and before is not None:
        is_cleared = now.kind == "result" and now.size < len(before) / 4
        is_edit = not is_cleared and (
            now.kind == "result" or _shares_an_end(earlier[index], now) or _shares_lines(before, after)
        )
        case = "clock" if steadied(before) == steadied(after) else "" if is_edit and not has_shrunk else "meant"
    else:
        case = "" if state in ("new", "doubled") else "spelling"
    blame = Blame(element.pointer, request.origin(index), both(None if state == "new" else before, after))
    return f"the {label_of(now)} part is {state}", case, blame


def _is_trimming(request: TurnRequest, was: Digest) -> bool:
    """Whether old reasoning or pictures are let go, or a window has moved on by a whole exchange."""
    dropped = [each.was for each in request.dropped() if each.was]
    is_exchange = len({each.role for each in dropped} - {"system"}) > 1
    return was.kind in ("thinking", "signature", "media") or is_exchange


def _shares_lines(before: str, after: str) -> bool:
    return sum(map(len, set(before.splitlines()) & set(after.splitlines()))) > len(after) / 2


def _shares_an_end(a: Digest, b: Digest) -> bool:
    return a.start[:24] == b.start[:24] or a.end[-24:] == b.end[-24:]
