"""What tokens cost: by the user's own prices, or else by the table that comes with genai-prices. Never online."""

from contextlib import suppress
from datetime import UTC, datetime
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Annotated, Any

from msgspec import Meta, Struct

from ratatoskr.core.errors import RatatoskrError
from ratatoskr.core.textfile import read_text
from ratatoskr.dialects.profiles.mistakes import Mistake, parse_toml, typed
from ratatoskr.dialects.tokens import Tokens
from ratatoskr.recording.store import config_file

_Dollars = Annotated[float, Meta(ge=0, le=1e9)]
_MOST_TOKENS = 10**12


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
