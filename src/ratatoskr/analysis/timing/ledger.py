"""Tokens, cost and time, for a turn, a thread and the whole run.

Prices are the user's own, or else those in the table that comes with genai-prices. Nothing is looked up online.
"""

from collections.abc import Hashable, Iterable
from contextlib import suppress
from datetime import UTC, datetime
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Annotated, Any

from msgspec import Meta, Struct
from msgspec.structs import replace

from ratatoskr.core.errors import RatatoskrError
from ratatoskr.core.settings import Mistake, parse_toml, typed
from ratatoskr.core.textfile import read_text
from ratatoskr.dialects.tokens import Tokens
from ratatoskr.recording.store import config_file
from ratatoskr.timeline.timeline import Timeline
from ratatoskr.timeline.turn import Thread, Turn, TurnView

_Dollars = Annotated[float, Meta(ge=0, le=1e9)]
_MOST_TOKENS = 10**12
_BLOCK = 64  # turns whose sum is kept


class Rates(Struct, frozen=True, forbid_unknown_fields=True):
    """US dollars for a million tokens. The cache costs what other input does, unless it has a rate."""

    input: _Dollars
    output: _Dollars
    cached: _Dollars | None = None
    cache_write: _Dollars | None = None

    def cost(self, tokens: Tokens) -> float:
        cached, written = tokens.cached or 0, tokens.cache_write or 0
        dollars = max((tokens.input or 0) - cached - written, 0) * self.input + (tokens.output or 0) * self.output
        dollars += cached * (self.input if self.cached is None else self.cached)
        dollars += written * (self.input if self.cache_write is None else self.cache_write)
        return round(dollars / 1e6, 9)


class Prices:
    """The prices that held on one day. A model is looked up once, as the library takes 0.4 ms for each sum."""

    def __init__(self, day: datetime | None) -> None:
        self._day = day or datetime.now(UTC)
        self._tiers: dict[tuple[str, str], list[tuple[int, Rates]]] = {}

    def cost(self, model: str | None, url: str, tokens: Tokens) -> float | None:
        counts = [getattr(tokens, name) for name in Tokens.__struct_fields__]
        if not model or tokens == Tokens() or not all(0 <= count < _MOST_TOKENS for count in counts if count):
            return None
        key = model, "/".join(url.split("/")[:4])
        if key not in self._tiers:
            own = next((rates for pattern, rates in self._own.items() if fnmatchcase(model, pattern)), None)
            self._tiers[key] = [(-1, own)] if own else _listed_tiers(model, url, self._day)
        return next((rates.cost(tokens) for start, rates in self._tiers[key] if (tokens.input or 0) > start), None)

    @cached_property
    def _own(self) -> dict[str, Rates]:
        path = config_file("prices.toml")
        tables = parse_toml(read_text(path), str(path)) if path.exists() else {}
        try:
            return {model: typed(table, Rates, model) for model, table in tables.items()}
        except Mistake as mistake:
            raise RatatoskrError(f'{path}: {mistake} (a name with a dot needs quotes: ["gpt-4.1"])') from None


def _listed_tiers(model: str, url: str, day: datetime) -> list[tuple[int, Rates]]:
    """Look up the rates above each size of input, the largest first. A host's prices win over the maker's."""
    from genai_prices import Usage, calc_price  # it takes half a second

    for name, where in ((model, url), (model, None), (model.rpartition("/")[2], None)):
        with suppress(LookupError):
            listed = calc_price(Usage(), name, provider_api_url=where, genai_request_timestamp=day).model_price
            prices = [getattr(listed, f"{kind}_mtok") for kind in ("input", "output", "cache_read", "cache_write")]
            starts = {-1, *(tier.start for price in prices for tier in getattr(price, "tiers", ()))}
            return [(start, _rates_above(start, prices)) for start in sorted(starts, reverse=True)]
    return []


def _rates_above(start: int, prices: list[Any]) -> Rates:
    def rate(price: Any) -> float | None:
        reached = [tier.price for tier in getattr(price, "tiers", ()) if tier.start <= start]
        return None if price is None else float(reached[-1] if reached else getattr(price, "base", price))

    input_rate, output_rate, cached, cache_write = map(rate, prices)
    return Rates(input=input_rate or 0, output=output_rate or 0, cached=cached, cache_write=cache_write)


class Spend(Struct, frozen=True, gc=False):
    """What some turns used. `cost` is of those that have a price, and `unpriced` counts the others that used tokens."""

    turns: int = 0
    failed: int = 0
    tokens: Tokens = Tokens()
    cost: float | None = None
    unpriced: int = 0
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
        return replace(turn.view(position), tokens=spend.tokens, cost=spend.cost)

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
        tokens = turn.tokens_at(position) if turn.is_paid_for(position) else Tokens()
        (start, end), is_counted = turn.times_at(position), turn.counts_as_a_turn(position)
        cost = self._prices.cost(turn.model_at(position), turn.request.url, tokens)
        return Spend(
            turns=int(is_counted),
            other_requests=int(not is_counted),
            failed=int(is_counted and turn.status_at(position) in ("error", "cut")),
            tokens=tokens,
            cost=cost,
            unpriced=int(cost is None and tokens != Tokens()),
            started=None if start is None else start / 1e6,
            duration=None if start is None or end is None else (end - start) / 1e6,
        )


def _day_of(timeline: Timeline) -> datetime | None:
    try:
        return datetime.fromisoformat(timeline.reader.header.started or "").astimezone()
    except (ValueError, OverflowError):
        return None
