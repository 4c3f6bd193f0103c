"""Turn a reply's usage into token counts that mean the same in every dialect, and into what its price depends on."""

import re
from collections import Counter
from collections.abc import Callable

from msgspec import Struct
from msgspec.structs import replace

from ratatoskr.core.jsontext import Json, JsonObject, as_object, as_text, loads_or
from ratatoskr.core.pointer import pick
from ratatoskr.core.records import Headers, header_value
from ratatoskr.dialects.facts import Usage
from ratatoskr.dialects.fields import objects, token_count
from ratatoskr.dialects.vendors import VENDORS, pooled

# Gateways pass one vendor's fields on in another's API, so every dialect looks for all of them.
_CACHED = pooled(lambda vendor: vendor.tokens.cached)
_CACHE_WRITE = pooled(lambda vendor: vendor.tokens.cache_write)
_REASONING = pooled(lambda vendor: vendor.tokens.reasoning)
_TOOL_INPUT = pooled(lambda vendor: vendor.tokens.tool_input)
_TOTAL = pooled(lambda vendor: vendor.tokens.total)
_PRICED_APART = [entry for vendor in VENDORS for entry in vendor.tokens.priced_apart.items()]
_BY_MODALITY = [entry for vendor in VENDORS for entry in vendor.tokens.by_modality.items()]
_TERMS = [entry for vendor in VENDORS for entry in vendor.tokens.terms.items()]
_COSTS = [entry for vendor in VENDORS for entry in vendor.tokens.cost.items()]
_COST_HEADERS = pooled(lambda vendor: vendor.cost_headers)

MODALITIES = ("audio", "image", "video")  # besides text
_STANDARD_TERMS = ("", "standard", "default", "auto", "on_demand", "global", "not_available")
_BILLED_PATH = re.compile(r"(?:/embeddings|/rerank|/images/\w+|/audio/\w+|[eE]mbedContents?)$")
_LARGEST_AMOUNT = 1e15


class Tokens(Struct, frozen=True, gc=False):
    """`input` includes `cached` and `cache_write`, and `output` includes `reasoning`. None was not reported."""

    input: int | None = None
    cached: int | None = None
    cache_write: int | None = None
    output: int | None = None
    reasoning: int | None = None

    def __add__(self, other: "Tokens") -> "Tokens":
        return Tokens(
            _sum(self.input, other.input),
            _sum(self.cached, other.cached),
            _sum(self.cache_write, other.cache_write),
            _sum(self.output, other.output),
            _sum(self.reasoning, other.reasoning),
        )

    @property
    def cache_share(self) -> float | None:
        return min(self.cached / self.input, 1) if self.input and self.cached is not None else None


class Charge(Struct, frozen=True):
    """One run of a model, which is priced by itself. The keys are the names that genai-prices uses."""

    tokens: Tokens
    model: str = ""  # if it is not the turn's own
    priced_apart: dict[str, int] = {}  # such as {"input_audio_tokens": 80, "web_searches": 2}
    terms: dict[str, str] = {}  # such as {"service_tier": "priority"}; the standard ones are left out


def tokens_in(usage: Usage) -> Tokens:
    """Count the tokens of an API whose input count includes the cache."""
    read, written, reasoning = usage.input_tokens, usage.output_tokens, _count(usage.raw, _REASONING)
    if reasoning and written is not None:
        is_left_out = reasoning > written or _count(usage.raw, _TOTAL) == (read or 0) + written + reasoning
        if is_left_out:
            written += reasoning
    read = _sum(read, _count(usage.raw, _TOOL_INPUT))
    cached, cache_write = _count(usage.raw, _CACHED), _count(usage.raw, _CACHE_WRITE)
    if reasoning is None and read and written is not None:
        # Many gateways to Gemini count its thinking only in the total. Other servers' totals add the cache instead.
        surplus = (_count(usage.raw, _TOTAL) or 0) - read - written
        if surplus > 0 and surplus not in (cached, _sum(cached, cache_write)):
            written, reasoning = written + surplus, surplus
    return Tokens(read, cached, cache_write, written, reasoning)


def tokens_beside_cache(usage: Usage) -> Tokens:
    """Count the tokens of an API whose input count leaves out what was read from and written to the cache."""
    found = tokens_in(usage)
    return found if found.input is None else found + Tokens(input=_sum(found.cached, found.cache_write))


def charges_in(usage: Usage, count: Callable[[Usage], Tokens]) -> list[Charge]:
    """Return a charge for each run of a model that a usage covers. `count` is the dialect's way to count tokens."""
    if per_model := _listed_charges(objects(usage.raw), count):  # AG-UI's usage is a list
        return per_model
    whole = _charge(usage.raw, count(usage))
    steps = objects(as_object(usage.raw).get("iterations"))
    return _charges_of_iterations(whole, steps, count) if steps else [whole]


def _charges_of_iterations(whole: Charge, steps: list[JsonObject], count: Callable[[Usage], Tokens]) -> list[Charge]:
    """Each of Anthropic's iterations is a request of its own, and may be to another model.

    The top-level counts leave out compactions, advisors and the attempts that a fallback replaced. They alone give the
    speed, the tier and the uses of the server's tools.
    """
    compactions = [step for step in steps if step.get("type") == "compaction"]
    advisors = [step for step in steps if step.get("type") == "advisor_message"]
    own = _listed_charges([step for step in steps if step.get("type") in ("message", "fallback_message")], count)
    if not own or sum(charge.tokens.input or 0 for charge in own) < (whole.tokens.input or 0):  # the list lacks some
        own = [whole]
    elif searches := whole.priced_apart.get("web_searches"):
        own[-1] = replace(own[-1], priced_apart=own[-1].priced_apart | {"web_searches": searches})
    on_the_same_terms = [replace(charge, terms=whole.terms) for charge in own + _listed_charges(compactions, count)]
    return on_the_same_terms + _listed_charges(advisors, count)


def _listed_charges(entries: list[JsonObject], count: Callable[[Usage], Tokens]) -> list[Charge]:
    charges = []
    for entry in entries:
        read, written = (_count(entry, (f"/{side}_tokens", f"/{side}Tokens")) for side in ("input", "output"))
        if (read, written) != (None, None):
            charges.append(_charge(entry, count(Usage(read, written, entry)), as_text(entry.get("model"))))
    return charges


def _charge(raw: Json, tokens: Tokens, model: str = "") -> Charge:
    apart = Counter({name: _count(raw, pointers) or 0 for name, pointers in _PRICED_APART})
    for name, pointers in _BY_MODALITY:
        for entry in objects(_first(raw, pointers)):
            if (modality := as_text(entry.get("modality")).lower()) in MODALITIES:
                apart[name.format(modality)] += _count(entry, ("/tokenCount", "/tokens")) or 0
    terms = {name: word for name, pointers in _TERMS if (word := special_term(as_text(_first(raw, pointers))))}
    return Charge(tokens, model, priced_apart=dict(+apart), terms=terms)


def special_term(word: str) -> str:
    """Return the usual spelling of a tier or a speed, such as "flex" for ON_DEMAND_FLEX. A standard one is empty."""
    word = word.lower().removeprefix("on_demand_")
    return "" if word in _STANDARD_TERMS or word.endswith("unspecified") else word


def stated_cost(usage: Usage | None, headers: Headers) -> float | None:
    """Return what the server says that it billed, in US dollars."""
    raw = usage.raw if usage else None
    for pointer, unit in _COSTS:
        if (cost := _amount(_first(raw, (pointer,)))) is not None:
            # With the user's own key, OpenRouter's cost is only its fee, and the model's vendor bills the rest.
            upstream = _amount(pick(raw, "/cost_details/upstream_inference_cost")) if pick(raw, "/is_byok") else 0
            return None if upstream is None else cost * unit + upstream
    # The head of a stream is sent before the cost is known, and says 0.
    costs = (_amount(header_value(headers, name)) for name in _COST_HEADERS)
    return next(filter(None, costs), None)


def is_billed_path(path: str) -> bool:
    """Tell whether a request that no dialect reads still costs money, as one for embeddings does."""
    return bool(_BILLED_PATH.search(path))


def contradiction_in(usage: Usage, tokens: Tokens) -> str:
    """Say how the counts disagree with each other, if they do."""
    read, written, total = tokens.input, tokens.output, _count(usage.raw, _TOTAL)
    if min(read or 0, written or 0, tokens.cached or 0) < 0:
        return "a count is negative"
    if read is not None and (tokens.cached or 0) > read:
        return f"{tokens.cached:,} tokens are cached, of an input of only {read:,}"
    if total is not None and total < (usage.input_tokens or 0) + (usage.output_tokens or 0):
        return f"the total, {total:,}, is less than the input and output, {read or 0:,} and {written or 0:,}"
    return ""


def _first(raw: Json, candidates: tuple[str, ...]) -> Json:
    present = [pointer for pointer in candidates if pointer.split("/")[1] in raw] if isinstance(raw, dict) else []
    return pick(raw, present) if present else None


def _count(raw: Json, candidates: tuple[str, ...]) -> int | None:
    return token_count(_first(raw, candidates))


def _amount(value: Json) -> float | None:
    number = loads_or(value) if value and isinstance(value, str) else value
    return float(number) if type(number) in (int, float) and 0 <= number < _LARGEST_AMOUNT else None


def _sum(a: int | None, b: int | None) -> int | None:
    return b if a is None else a if b is None else a + b
