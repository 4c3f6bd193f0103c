"""Estimate what one run of a model cost.

Prices are the user's own, or else those in the table that comes with genai-prices. Nothing is looked up online. Where
the table cannot give the right figure, `NoPrice` says why, and no figure is given.
"""

from contextlib import suppress
from datetime import UTC, datetime
from fnmatch import fnmatchcase
from functools import cached_property
from typing import TYPE_CHECKING, Annotated, Any

from msgspec import Meta, Struct
from msgspec.structs import astuple

from ratatoskr.core.errors import RatatoskrError
from ratatoskr.core.settings import Mistake, parse_toml, typed
from ratatoskr.core.textfile import read_text
from ratatoskr.dialects.hosts import LOCAL_SERVERS, authority_of
from ratatoskr.dialects.tokens import MODALITIES, Charge, Tokens
from ratatoskr.dialects.vendors import is_proprietary
from ratatoskr.recording.store import config_file

if TYPE_CHECKING:
    from genai_prices.types import ModelPrice

_Dollars = Annotated[float, Meta(ge=0, le=1e9)]
_MOST_TOKENS = 10**12
_PLAIN_RATES = ("input_mtok", "output_mtok", "cache_read_mtok", "cache_write_mtok")
_RATES_FOR_ANY_REQUEST = ("requests_kcount", "output_reasoning_mtok")
_TOKENS_OF_A_MODALITY = {
    name.format(modality)
    for name in ("input_{}_tokens", "output_{}_tokens", "cache_{}_read_tokens")
    for modality in MODALITIES
}


class NoPrice(Exception):
    """The message says why a cost is not known, such as "gpt-4o has no listed price for web searches"."""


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
        return dollars / 1e6


class Prices:
    """The prices that held on one day."""

    def __init__(self, day: datetime | None) -> None:
        self._day = day or datetime.now(UTC)
        self._listed: dict[tuple[str, str, frozenset[tuple[str, str]]], ModelPrice | str] = {}  # or why there is none

    def cost(self, model: str | None, url: str, charge: Charge) -> float:
        """Return the cost in US dollars, or raise `NoPrice`."""
        counts = [*astuple(charge.tokens), *charge.priced_apart.values()]
        if not all(0 <= count < _MOST_TOKENS for count in counts if count):
            raise NoPrice("the token counts cannot be true")
        if not model:
            raise NoPrice("neither the request nor the reply names the model")
        for pattern, rates in self._own.items():
            if fnmatchcase(model, pattern):
                return rates.cost(charge.tokens)
        price = self._price_of(model, url, charge.terms)
        if charge.priced_apart or any(vars(price).get(rate) for rate in _RATES_FOR_ANY_REQUEST):
            return _itemised_cost(model, price, charge)
        # The library takes 0.4 ms for each sum, which is too slow for every turn of a long run.
        return _plain_rates(price, charge.tokens.input or 0).cost(charge.tokens)

    def _price_of(self, model: str, url: str, terms: dict[str, str]) -> "ModelPrice":
        key = model, "/".join(url.split("/")[:4]), frozenset(terms.items())
        if key not in self._listed:
            try:
                self._listed[key] = _look_up(model, url, terms, self._day)
            except NoPrice as why:
                self._listed[key] = str(why)
        if isinstance(found := self._listed[key], str):
            raise NoPrice(found)
        return found

    @cached_property
    def _own(self) -> dict[str, Rates]:
        path = config_file("prices.toml")
        tables = parse_toml(read_text(path), str(path)) if path.exists() else {}
        try:
            return {model: typed(table, Rates, model) for model, table in tables.items()}
        except Mistake as mistake:
            raise RatatoskrError(f'{path}: {mistake} (a name with a dot needs quotes: ["gpt-4.1"])') from None


def _look_up(model: str, url: str, terms: dict[str, str], day: datetime) -> "ModelPrice":
    """Find the host's price for a model, or else its maker's, if that must be the one that is paid."""
    if authority_of(url) in LOCAL_SERVERS:
        raise NoPrice(f"{model} is a local model")
    from genai_prices import Usage, calc_price  # it takes half a second

    def price(name: str, where: str | None, context: dict[str, str]) -> "ModelPrice":
        found = calc_price(Usage(), name, provider_api_url=where, genai_request_timestamp=day, price_context=context)
        return found.model_price

    for name, where in _places_to_look(model, url):
        with suppress(LookupError):
            standard = price(name, where, {})
            for term, word in terms.items():
                if price(name, where, {term: word}) == standard:  # the library passes over a term that it lacks
                    raise NoPrice(f"{model} has no listed price with {term} {word}")
            return price(name, where, terms)
    raise NoPrice(f"{model} has no listed price" + (f" at {host}" if (host := authority_of(url)) else ""))


def _places_to_look(model: str, url: str) -> list[tuple[str, str | None]]:
    """Anyone can serve an open model, at any price or at none, so its maker's price says nothing of another host."""
    names = [model, model.rpartition("/")[2]]
    hosts: list[str | None] = [url.replace("wss://", "https://", 1)]
    has_local_tag = ":" in model  # as in deepseek-r1:8b
    if is_proprietary(model) or not (url or has_local_tag):  # a saved body has no URL
        hosts.append(None)
    return [(name, host) for host in hosts for name in names]


def _plain_rates(price: "ModelPrice", input_tokens: int) -> Rates:
    """Return the rates for a prompt of this size. Past a tier's start, all tokens are at that tier's rates."""

    def rate(listed: Any) -> float | None:
        reached = [tier.price for tier in getattr(listed, "tiers", ()) if input_tokens > tier.start]
        return None if listed is None else float(reached[-1] if reached else getattr(listed, "base", listed))

    input_rate, output_rate, cached, cache_write = (rate(vars(price).get(name)) for name in _PLAIN_RATES)
    return Rates(input=input_rate or 0, output=output_rate or 0, cached=cached, cache_write=cache_write)


def _itemised_cost(model: str, price: "ModelPrice", charge: Charge) -> float:
    from genai_prices import Usage

    for name in charge.priced_apart:
        # A modality with no rate of its own costs what text does, except in a model that is named after audio.
        # Anything else would be left out of the sum.
        rate = name.removesuffix("_tokens") + "_mtok" if name.endswith("_tokens") else f"{name}_kcount"
        may_cost_as_text = name in _TOKENS_OF_A_MODALITY and not ("audio" in name and "audio" in model)
        if not may_cost_as_text and vars(price).get(rate) is None:
            raise NoPrice(f"{model} has no listed price for {name.replace('_', ' ')}")
    tokens = charge.tokens
    counts = {
        "input_tokens": tokens.input or 0,
        "output_tokens": tokens.output or 0,
        "cache_read_tokens": tokens.cached or 0,
        "cache_write_tokens": tokens.cache_write or 0,
        "output_reasoning_tokens": tokens.reasoning or 0,
        **{f"cache_{modality}_read_tokens": 0 for modality in MODALITIES},
    }
    try:
        return float(price.calc_price(Usage(**counts | charge.priced_apart))["total_price"])
    except ValueError:
        raise NoPrice("the token counts contradict each other") from None
