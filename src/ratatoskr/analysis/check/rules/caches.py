"""Find a prompt cache that missed, and the change that ended its prefix.

A miss counts when `_SMALLEST_CACHED` tokens or more are processed again, of a prompt that the model could cache. One
that seems deliberate or has no visible reason is a note, until `_LONG_STREAK` turns in a row have cost `_MUCH_WASTE`.
If the server does not report its cache, only a clock or an order of tools that has cost as much is reported.
"""

import re
from typing import NamedTuple

from ratatoskr.analysis.check.candidates import name_of
from ratatoskr.analysis.check.findings import Blame, Findings, versions_of
from ratatoskr.analysis.check.kinds import FindingKind
from ratatoskr.analysis.check.rule import RunRule
from ratatoskr.analysis.check.rules.token_counts import USAGE_WRONG
from ratatoskr.core import jsontext, units
from ratatoskr.core.jsondiff import common_prefix_length
from ratatoskr.dialects.demands import CACHE_PARAMETERS
from ratatoskr.dialects.facts import Severity
from ratatoskr.dialects.normalise import without_volatile_text
from ratatoskr.dialects.tokens import Tokens
from ratatoskr.dialects.vendors import is_proprietary, smallest_cached_prompt
from ratatoskr.timeline.context import text_of_element
from ratatoskr.timeline.digests import Digest
from ratatoskr.timeline.request import Origin, TurnRequest
from ratatoskr.timeline.turn import Turn, TurnView

CACHE_MISS = FindingKind(
    code="cache-miss",
    group="history",
    severity="warning",
    title="the request misses the prompt cache",
    explanation="""
        Servers cache the start of a prompt, and charge much less when the next request starts the same way. Here a
        large part of the prompt could have come from the cache and did not, so the turn was slower and cost more.

        A single miss is only a note if nothing changed, or if the history was compacted or passed to another agent.
    """,
    example="""
        request
          system: It is 12:01. «Follow the harbour rules.  × 400»
          user: When is high tide?
        reply
          assistant: At noon.
          usage: {"prompt_tokens": 3000}
        request
          system: It is 12:02. «Follow the harbour rules.  × 400»    <-- the time changed
          user: When is high tide?
          assistant: At noon.
          user: And the wind?
        reply
          assistant: It is calm.
          usage: {"prompt_tokens": 3010, "prompt_tokens_details": {"cached_tokens": 0}}
    """,
    cause="The cache matches from the start of the prompt, so everything after the first change is paid for in full.",
    advice="Keep the start of the prompt the same, and put whatever changes at the end.",
    when={
        "clock": (
            "A time, a counter or an id near the start of the prompt changes on every turn.",
            "Leave that value out, or move it to the latest message.",
        ),
        "order": (
            "The tools are the start of the cached prompt, and their order varies. "
            "They may come from a set, or from several servers.",
            "Sort the tools by name.",
        ),
        "spelling": (
            "The same JSON is written with its keys in a different order, or with different spacing.",
            "Write the JSON the same way each time, with sorted keys.",
        ),
        "sliding": (
            "An early part of the prompt is dropped or rewritten on every turn, as with a sliding window of messages.",
            "Trim the history rarely and in large steps, and put whatever changes at the end.",
        ),
        "parameter": (
            "The server keeps a separate cache for each value of this parameter.",
            "Keep the parameter the same throughout a conversation.",
        ),
        "meant": (
            "The history was trimmed or passed to another agent, which starts a new cache.",
            "If you meant to do that, do it rarely and in large steps.",
        ),
        "marker": (
            "The code that builds this request sets no cache marker.",
            "Set the cache markers in every request.",
        ),
        "unused": (
            "The cache marker is missing or stays on an old message, or the requests reach different servers.",
            "Put a cache marker on the latest message if the API needs one, "
            "or send one cache key for the conversation.",
        ),
        "expired": (
            "The turns are further apart than the cache lives, which is usually five minutes.",
            "Ask for a longer lifetime, such as Anthropic's `ttl` of `1h`, or send the turns closer together.",
        ),
        "unexplained": (
            "The cache entry expired or was never written, or a different server handled the request.",
            "Check the cache markers or key, and the time between turns.",
        ),
    },
    persists=True,
)

_CACHE_LIFETIME = 300_000_000  # microseconds
_SMALLEST_CACHED = 1024  # tokens
_SMALLEST_CACHED_BYTES = 5 * _SMALLEST_CACHED  # most text has fewer than 5 bytes in a token
_TEXTUAL = ("tool", "system", "text", "call", "result")  # kinds of element whose tokens are all in their bytes
_LONG_STREAK = 3  # turns
_MUCH_WASTE = 20_000  # tokens
_MOST_CHANGING_WORDS = 4
_STATES_IN_WORDS = {"new": "was inserted", "changed": "has changed", "doubled": "is sent twice", "moved": "has moved"}
_WORD = re.compile(r"\w+")


class _Reason(NamedTuple):
    """Why a cache missed."""

    evidence: str
    case: str
    blame: Blame | None


class CacheMisses(RunRule):
    def __init__(self, findings: Findings) -> None:
        super().__init__(findings)
        self._cases: dict[tuple[int, int | None], str] = {}  # by thread and the index at which the prefix ended
        self._first_turns: dict[str, Turn] = {}  # by URL, the latest first turn that read nothing from the cache
        self._has_reported_first_turns = False
        self._waste: dict[int, tuple[int, int]] = {}  # by thread, the turns in a row that missed, and their tokens
        self._asks_for_caching: dict[int, bool] = {}  # by thread

    def replied(self, turn: Turn, view: TurnView, position: int) -> None:
        lineage, total, cached = turn.lineage.at(position), view.tokens.input, view.tokens.cached
        if lineage is None or not total:
            return
        parent, smallest = lineage.continues, smallest_cached_prompt(turn.model_at(position) or "")
        if parent is None:
            if cached == 0 and total >= smallest:
                self._check_first_turn(turn, position)
        elif not lineage.repeats and parent.request.is_parsed and turn.request.is_parsed:
            before = parent.own_tokens_at(position).input or 0
            if cached and not view.vendor_tool_calls:
                self._check_double_count(turn, parent, position, growth=total - before, cached=cached)
            if min(before, total) < smallest:  # nothing could have been cached
                return
            if cached is None:
                self._check_unreported(turn, parent, position, shared=min(before, total))
                return
            case = self._check_miss(turn, parent, position, total=total, cached=cached)
            self._check_streak(turn, case, min(before, total) - cached, position)

    def _check_miss(self, turn: Turn, parent: Turn, position: int, *, total: int, cached: int) -> str | None:
        """Report a miss, and return its case."""
        before = parent.own_tokens_at(position)
        lost = min(self._reusable(before, turn), total) - cached
        if lost < _SMALLEST_CACHED:
            return None
        evidence = f"about {lost:,} tokens missed the cache, which supplied {cached:,} of {total:,}"
        key = turn.thread.number, turn.request.diverges_at
        if turn.request.diverges_at is not None and key in self._cases:
            case, blame = self._cases[key], None  # this only adds to the count, so the body is not read
        else:
            # An edit that saves about as much as it costs is made on purpose.
            has_shrunk = (before.input or 0) - total > lost / 2
            why, case, blame = _why_it_missed(turn.request, parent.request, has_shrunk=has_shrunk)
            evidence = f"{why}; {evidence}"
            self._cases[key] = case
        severity: Severity = "note" if case in ("meant", "unexplained") else "warning"
        self.findings.add(
            CACHE_MISS, evidence, turn.position, known=position, case=case, severity=severity, blame=blame
        )
        return case

    def _reusable(self, before: Tokens, turn: Turn) -> int:
        """Where a client must ask for caching, only what the turn before read or wrote could have been read.

        Other servers copy that API, cache by themselves and report no writes. They give themselves away when a
        request asks for caching and nothing is written.
        """
        request, thread = turn.request, turn.thread.number
        if before.cache_write is None or request.dialect.most_cache_markers is None:
            return before.input or 0
        stored = (before.cached or 0) + before.cache_write
        if stored or request.diverges_at is None:
            return stored
        if thread not in self._asks_for_caching:
            self._asks_for_caching[thread] = any(element.ends_cache for element in request.elements)
        caches_by_itself = self._asks_for_caching[thread] or not is_proprietary(request.model or "")
        return (before.input or 0) if caches_by_itself else 0

    def _check_streak(self, turn: Turn, case: str | None, lost: int, position: int) -> None:
        """A miss that is only a note may happen once, by chance or on purpose, but not turn after turn."""
        only_adds = turn.request.diverges_at is None
        streak = self._add_waste(turn, lost if only_adds or case == "meant" else 0)
        if streak is None:
            return
        turns, total = streak
        if only_adds:
            evidence = f"{turns} turns in a row only added to the request, yet {total:,} tokens missed the cache"
            case, pause = "unused", _pause_before(turn, position)
            if pause > _CACHE_LIFETIME:
                case, evidence = "expired", f"{evidence}; this turn came after a pause of {units.duration(pause)}"
            self.findings.add(CACHE_MISS, evidence, turn.position, known=position, case=case)
            return
        evidence = f"{turns} turns in a row changed an early part of the request, so {total:,} tokens missed the cache"
        self.findings.add(CACHE_MISS, evidence, turn.position, known=position, case="sliding")

    def _check_unreported(self, turn: Turn, parent: Turn, position: int, *, shared: int) -> None:
        """Many servers have a cache and do not report it. No cache can reach past a change in the tools or prompt."""
        request, index = turn.request, turn.request.diverges_at
        lost = 0
        if index is not None and index < len(request.preamble):
            kept = sum(digest.size for digest in request.preamble.digests()[: index + 1])
            lost = shared * max(request.size - kept, 0) // request.size
        key = turn.thread.number, index
        if (streak := self._add_waste(turn, lost)) and key not in self._cases:
            why, case, blame = _why_it_missed(request, parent.request, has_shrunk=False)
            self._cases[key] = case
            if case in ("clock", "order"):
                evidence = f"{why}; over {streak[0]} such turns in a row, {streak[1]:,} tokens could not be cached"
                self.findings.add(CACHE_MISS, evidence, turn.position, known=position, case=case, blame=blame)

    def _add_waste(self, turn: Turn, lost: int) -> tuple[int, int] | None:
        """Return how many turns in a row have missed, and their tokens, once that is too much."""
        turns, total = self._waste.pop(turn.thread.number, (0, 0))
        if lost < _SMALLEST_CACHED:
            return None
        turns, total = self._waste[turn.thread.number] = turns + 1, total + lost
        return (turns, total) if turns >= _LONG_STREAK and total >= _MUCH_WASTE else None

    def _check_double_count(self, turn: Turn, parent: Turn, position: int, *, growth: int, cached: int) -> None:
        """A token is at least a byte, so a count that grows by all that was cached has that part twice."""
        request = turn.request
        added = request.size - parent.request.size
        if not _SMALLEST_CACHED <= cached <= growth <= cached + added < 1.25 * cached:
            return
        if request.held_by == "resent" and all(element.kind in _TEXTUAL for element in request.digests):
            evidence = (
                f"the input count grew by {growth:,} tokens for only {units.size(added)} of new text, "
                f"so the {cached:,} cached tokens are counted twice"
            )
            self.findings.add(USAGE_WRONG, evidence, turn.usage.position_at(position), known=position)

    def _check_first_turn(self, turn: Turn, position: int) -> None:
        """Conversations can share their tools and instructions in the cache, unless a clock or their order differs."""
        earlier = self._first_turns.get(turn.request.url)
        self._first_turns[turn.request.url] = turn
        if self._has_reported_first_turns or earlier is None:
            return
        old, new = earlier.request.preamble.digests(), turn.request.preamble.digests()
        if len(old) != len(new):
            return
        index = next((at for at in range(len(new)) if old[at] != new[at]), len(new))
        missed = sum(element.size for element in new[index:])
        if missed < _SMALLEST_CACHED_BYTES:
            return
        element = turn.request.element(index)
        before, after = text_of_element(earlier.request.element(index)), text_of_element(element)
        missed -= common_prefix_length(before, after)
        if why := _moved_tool(turn.request, earlier.request, index):
            case = "order"
        elif before != after and without_volatile_text(before) == without_volatile_text(after):
            case, why = "clock", f"a time or id in {name_of(new[index])} differs from turn {earlier.number}"
        else:
            return
        if missed >= _SMALLEST_CACHED_BYTES:
            evidence = f"{why}, so the {units.size(missed)} after it missed the cache"
            blame = Blame(element.pointer, Origin(earlier.number, earlier.position), versions_of(before, after))
            self.findings.add(CACHE_MISS, evidence, turn.position, known=position, case=case, blame=blame)
            self._has_reported_first_turns = True


def _why_it_missed(request: TurnRequest, previous: TurnRequest, *, has_shrunk: bool) -> _Reason:
    index = request.diverges_at
    if index is None or index >= request.element_count:
        return _reason_outside_the_prompt(request, previous)
    if why := _moved_tool(request, previous, index):
        return _Reason(why, "order", Blame(request.pointer_at(index), request.origin(index)))
    change = next((change for change in request.changes if change.index == index), None)
    if change and change.state == "dropped" and change.was:
        is_meant = change.was.role != "system" and (has_shrunk or _is_trimming(request, change.was))
        blame = Blame(request.pointer(change), change.origin)
        return _Reason(f"{name_of(change.was)} was dropped", "meant" if is_meant else "", blame)
    state = change.state if change else "spelled differently"
    return _reason_in_an_element(request, previous, index, state=state, has_shrunk=has_shrunk)


def _moved_tool(request: TurnRequest, previous: TurnRequest, index: int) -> str:
    """Say which tool has moved to this place, if the request has the same tools as before in another order."""
    now, old, new = request.digest(index), list(previous.tools), list(request.tools)
    if now.kind != "tool" or set(old) != set(new) or old.index(now.name) == new.index(now.name):
        return ""
    return (
        f"the tools are in a different order than in turn {previous.turn}: "
        f"{now.name} has moved from position {old.index(now.name) + 1} to {new.index(now.name) + 1}"
    )


def _reason_outside_the_prompt(request: TurnRequest, previous: TurnRequest) -> _Reason:
    for name in CACHE_PARAMETERS:
        if name in request.changed_parameters:
            values = previous.parsed.parameters.get(name), request.parsed.parameters.get(name)
            before, after = (None if value is None else jsontext.dumps(value) for value in values)
            blame = Blame(f"/{name}", versions=versions_of(before, after))
            case = "meant" if name == "model" else "parameter"
            return _Reason(f"the parameter {name} differs from turn {previous.turn}", case, blame)
    marked = [element for element in previous.elements if element.ends_cache]
    if marked and not any(element.ends_cache for element in request.elements):
        return _Reason(f"the cache marker of turn {previous.turn} is gone", "marker", Blame(marked[-1].pointer))
    return _Reason(f"the request starts exactly as in turn {previous.turn}", "unexplained", None)


def _reason_in_an_element(
    request: TurnRequest, previous: TurnRequest, index: int, *, state: str, has_shrunk: bool
) -> _Reason:
    now, element = request.digest(index), request.element(index)
    before = text_of_element(previous.element(index)) if index < previous.element_count else None
    after = text_of_element(element)
    if state in ("new", "doubled"):
        case = ""
    elif state != "changed" or before is None:
        case = "spelling"
    elif _differ_only_in_a_clock(before, after):
        case = "clock"
    elif has_shrunk or _is_replaced(previous.digests[index], now, before, after):
        case = "meant"
    else:
        case = ""
    blame = Blame(element.pointer, request.origin(index), versions_of(None if state == "new" else before, after))
    return _Reason(f"{name_of(now)} {_STATES_IN_WORDS.get(state, 'is written differently')}", case, blame)


def _differ_only_in_a_clock(before: str, after: str) -> bool:
    """A counter, a hash or an id counts as a clock too: only a few words differ, and each is a number or has digits."""
    old, new = (_WORD.findall(without_volatile_text(text)) for text in (before, after))
    differing = [one + other for one, other in zip(old, new, strict=False) if one != other]
    is_small = len(old) == len(new) and len(differing) <= _MOST_CHANGING_WORDS
    return is_small and not any(pair.isalpha() for pair in differing)


def _is_trimming(request: TurnRequest, was: Digest) -> bool:
    """Whether old reasoning or pictures are let go, or a window has moved on by a whole exchange."""
    roles = {change.was.role for change in request.dropped() if change.was}
    return was.kind in ("thinking", "signature", "media") or len(roles - {"system"}) > 1


def _is_replaced(was: Digest, now: Digest, before: str, after: str) -> bool:
    """Whether an element was cleared or written anew, and not merely edited."""
    if now.kind == "result":
        return now.size < len(before) / 4
    if was.start[:24] == now.start[:24] or was.end[-24:] == now.end[-24:]:
        return False
    shared_lines = set(before.splitlines()) & set(after.splitlines())
    return sum(map(len, shared_lines)) <= len(after) / 2


def _pause_before(turn: Turn, position: int) -> int:
    ended = turn.continues.times_at(position)[1] if turn.continues else None
    began = turn.times_at(position)[0]
    return 0 if ended is None or began is None else began - ended
