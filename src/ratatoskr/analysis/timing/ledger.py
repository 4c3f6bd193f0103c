"""Tokens, cost and time, for a turn, a thread and the whole run.

A turn's cost is what its server states, or else an estimate from `prices.py`. It is right or it is None, and a total
counts the turns that it leaves out.
"""

from collections.abc import Hashable, Iterable
from datetime import datetime

from msgspec import Struct
from msgspec.structs import replace

from ratatoskr.analysis.timing.prices import NoPrice, Prices
from ratatoskr.core.jsontext import as_text
from ratatoskr.core.pointer import lookup
from ratatoskr.dialects.facts import Billing
from ratatoskr.dialects.tokens import Charge, Tokens, is_billed_path, special_term, stated_cost
from ratatoskr.timeline.timeline import Timeline
from ratatoskr.timeline.turn import Thread, Turn, TurnView

_MOST_REASONS = 16
_BLOCK = 64  # turns whose sum is kept


class Spend(Struct, frozen=True, gc=False):
    """What some turns used. `cost` is of those that have a price."""

    turns: int = 0
    failed: int = 0
    tokens: Tokens = Tokens()
    cost: float | None = None
    unpriced: int = 0  # the turns that may have cost something that is not in `cost`
    why_unpriced: tuple[str, ...] = ()  # each reason once
    uncounted: int = 0  # the turns of which some tokens or all are not in `tokens`
    started: float | None = None  # seconds from the start of the recording
    duration: float | None = None  # from the first request to the last close
    other_requests: int = 0  # plain HTTP requests and a gateway's inbound side, which are not among `turns`

    def __add__(self, other: "Spend") -> "Spend":
        costs = [spend.cost for spend in (self, other) if spend.cost is not None]
        starts = [spend.started for spend in (self, other) if spend.started is not None]
        ends = [(spend.started or 0) + spend.duration for spend in (self, other) if spend.duration is not None]
        return Spend(
            turns=self.turns + other.turns,
            failed=self.failed + other.failed,
            tokens=self.tokens + other.tokens,
            cost=round(sum(costs), 9) if costs else None,
            unpriced=self.unpriced + other.unpriced,
            why_unpriced=tuple(dict.fromkeys(self.why_unpriced + other.why_unpriced))[:_MOST_REASONS],
            uncounted=self.uncounted + other.uncounted,
            started=min(starts, default=None),
            duration=round(max(ends) - min(starts), 6) if ends else None,
            other_requests=self.other_requests + other.other_requests,
        )


class ThreadView(Struct, frozen=True):
    """A thread, with the keys of `show --json`. `parent` is the turn that started it, perhaps by a call of `tool`."""

    thread: int
    parent: int | None
    tool: str | None
    turns: list[int]
    prompt: str | None
    models: list[str]
    started: float | None
    duration: float | None
    tokens: Tokens
    cost: float | None
    unpriced: int


class Ledger:
    """Keeps the sums of turns that have closed, so that a total at any position is quick however long the run."""

    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        self._prices = Prices(_day_of(timeline))
        self._turns: dict[Turn, tuple[int, Spend]] = {}  # each with the position from which it holds
        self._blocks: dict[tuple[Hashable, int], tuple[int, Spend]] = {}
        self._resumes = self._summed = 0

    def of_turn(self, turn: Turn, position: int) -> Spend:
        closed = turn.streams[-1].close_position
        if closed is None or position < closed:
            return self._spend(turn, position)
        if self._turns.get(turn, (None,))[0] != closed:
            self._turns[turn] = closed, self._spend(turn, closed)
        return self._turns[turn][1]

    def of_thread(self, thread: Thread, position: int) -> Spend:
        return self._of_first(thread, thread.turns.count_at(position), position)

    def of_run(self, position: int) -> Spend:
        return self._of_first(None, self._timeline.turn_count(position), position)

    def catch_up(self) -> None:
        """Do now the sums that `of_run` would need, for all but the latest turns."""
        timeline = self._timeline
        while self._summed + 2 * _BLOCK <= len(timeline.turns):
            self._of_block(None, self._summed, self._summed + _BLOCK, timeline.last)
            self._summed += _BLOCK

    def of_turns(self, turns: Iterable[Turn], position: int) -> Spend:
        return sum((self.of_turn(turn, position) for turn in turns), Spend())

    def turn_view(self, turn: Turn, position: int) -> TurnView:
        spend = self.of_turn(turn, position)
        why = next(iter(spend.why_unpriced), None)
        return replace(turn.view(position), tokens=spend.tokens, cost=spend.cost, why_unpriced=why)

    def thread_view(self, thread: Thread, position: int) -> ThreadView:
        turns, spend = [turn for _, turn in thread.turns.upto(position)], self.of_thread(thread, position)
        caller, asked = thread.caller, turns[0].request_at(position)
        return ThreadView(
            thread=thread.number,
            parent=thread.above.number if thread.above else None,
            tool=caller.name.at(position) if caller else None,
            turns=[turn.number for turn in turns],
            prompt=asked.prompt if asked else None,
            models=list(dict.fromkeys(filter(None, (turn.model_at(position) for turn in turns)))),
            started=spend.started,
            duration=spend.duration,
            tokens=spend.tokens,
            cost=spend.cost,
            unpriced=spend.unpriced,
        )

    def _of_first(self, thread: Thread | None, count: int, position: int) -> Spend:
        if self._resumes != self._timeline.resumes:  # a turn that had closed is open again
            self._resumes, self._blocks = self._timeline.resumes, {}
        starts = range(0, count, _BLOCK)
        return sum((self._of_block(thread, start, min(start + _BLOCK, count), position) for start in starts), Spend())

    def _of_block(self, thread: Thread | None, start: int, stop: int, position: int) -> Spend:
        if (kept := self._blocks.get((thread, start))) and kept[0] <= position:
            return kept[1]
        turns = [turn for _, turn in thread.turns[start:stop]] if thread else self._timeline.turns[start:stop]
        spend = self.of_turns(turns, position)
        closes = [at for turn in turns if (at := turn.streams[-1].close_position) is not None and at <= position]
        if len(closes) == _BLOCK:
            self._blocks[thread, start] = max(closes), spend
        return spend

    def _spend(self, turn: Turn, position: int) -> Spend:
        is_paid_for = turn.is_paid_for(position)
        tokens = turn.tokens_at(position) if is_paid_for else Tokens()
        (start, end), is_counted = turn.times_at(position), turn.counts_as_a_turn(position)
        gap = _gap_in_counts(turn, position) if is_paid_for else ""
        try:
            cost, why_unpriced = self._cost(turn, position, gap) if is_paid_for else None, []
        except NoPrice as why:
            cost, why_unpriced = None, [str(why)]
        if left_out := _left_out_of_a_log(turn, position):
            gap, why_unpriced = left_out, why_unpriced or [left_out]  # what is known still counts, as a lower bound
        return Spend(
            turns=int(is_counted),
            other_requests=int(not is_counted),
            failed=int(is_counted and turn.status_at(position) in ("error", "cut")),
            tokens=tokens,
            cost=cost,
            unpriced=len(why_unpriced),
            why_unpriced=tuple(why_unpriced),
            uncounted=1 if gap else 0,
            started=None if start is None else start / 1e6,
            duration=None if start is None or end is None else (end - start) / 1e6,
        )

    def _cost(self, turn: Turn, position: int, gap_in_counts: str) -> float | None:
        """Return None for a turn that has cost nothing so far, such as a refused one. Raise `NoPrice` if in doubt."""
        response = turn.first_stream.response_at(position)
        stated = stated_cost(turn.usage.at(position), response.headers if response else [])
        if stated is not None:
            return round(stated, 9)
        if gap_in_counts:
            raise NoPrice(gap_in_counts)
        charges = _with_billing(turn.charges_at(position), turn.billing.at(position))
        model, url = turn.model_at(position), turn.request.url
        costs = [self._prices.cost(charge.model or model, url, charge) for charge in charges]
        return round(sum(costs), 9) if costs else None


def _with_billing(charges: list[Charge], billing: Billing | None) -> list[Charge]:
    """Add what the reply says outside its usage. Only dialects with one charge for a turn say anything there."""
    if not (charges and billing):
        return charges
    first, tier = charges[0], special_term(billing.tier)
    terms = first.terms | ({"service_tier": tier} if tier else {})
    return [replace(first, priced_apart=billing.tool_uses | first.priced_apart, terms=terms), *charges[1:]]


def _gap_in_counts(turn: Turn, position: int) -> str:
    """Say why a turn's tokens are not all known. It is empty if they are, or if they may yet come."""
    status, tokens = turn.status_at(position), turn.tokens_at(position)
    has_output = bool(turn.parts_at(position))
    if status == "streaming":
        return ""
    is_all_zeros = status == "done" and has_output and tokens.input == tokens.output == 0  # as some gateways send
    if tokens == Tokens() or is_all_zeros:
        was_refused = status == "error" and not has_output
        return "the reply has no token counts" if _runs_a_model(turn, position) and not was_refused else ""
    if tokens.input is None or (tokens.output is None and has_output):
        return "the reply has only some of its token counts"
    has_ended = status == "done" or turn.is_over(position) or turn.finish.at(position)
    return "" if has_ended else "the reply broke off before its final token counts"


def _left_out_of_a_log(turn: Turn, position: int) -> str:
    """Say what was also billed for a turn, but is not in the counts that an agent logged."""
    usage = turn.usage.at(position) if turn.request.dialect.is_log else None
    return as_text(lookup(usage.raw, "/left_out")) if usage else ""


def _runs_a_model(turn: Turn, position: int) -> bool:
    """A call to a tool's server does not, and nor does a plain request that only lists models or counts tokens."""
    request, dialect = turn.request_at(position), turn.dialect_at(position)
    if request:
        return request.held_by != "none"
    if dialect.is_generic:
        return is_billed_path(turn.request.url.partition("?")[0])
    return not dialect.shows_events


def _day_of(timeline: Timeline) -> datetime | None:
    try:
        return datetime.fromisoformat(timeline.reader.header.started or "").astimezone()
    except (ValueError, OverflowError):
        return None
