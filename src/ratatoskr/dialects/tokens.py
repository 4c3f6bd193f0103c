"""Turn a reply's usage into token counts that mean the same in every dialect."""

from msgspec import Struct

from ratatoskr.core.jsontext import Json, as_count
from ratatoskr.core.pointer import pick
from ratatoskr.dialects.facts import Usage
from ratatoskr.dialects.vendors import pooled

# Gateways pass one vendor's fields on in another's API, so every dialect looks for all of them.
_CACHED = pooled(lambda vendor: vendor.tokens.cached)
_CACHE_WRITE = pooled(lambda vendor: vendor.tokens.cache_write)
_REASONING = pooled(lambda vendor: vendor.tokens.reasoning)
_TOOL_INPUT = pooled(lambda vendor: vendor.tokens.tool_input)
_TOTAL = pooled(lambda vendor: vendor.tokens.total)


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


def tokens_in(usage: Usage) -> Tokens:
    """Count the tokens of an API whose input count includes the cache."""
    read, written, reasoning = usage.input_tokens, usage.output_tokens, _count(usage.raw, _REASONING)
    if reasoning and written is not None:
        is_left_out = reasoning > written or _count(usage.raw, _TOTAL) == (read or 0) + written + reasoning
        if is_left_out:
            written += reasoning
    read = _sum(read, _count(usage.raw, _TOOL_INPUT))
    return Tokens(read, _count(usage.raw, _CACHED), _count(usage.raw, _CACHE_WRITE), written, reasoning)


def tokens_beside_cache(usage: Usage) -> Tokens:
    """Count the tokens of an API whose input count leaves out what was read from and written to the cache."""
    found = tokens_in(usage)
    return found if found.input is None else found + Tokens(input=_sum(found.cached, found.cache_write))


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


def _count(raw: Json, candidates: tuple[str, ...]) -> int | None:
    present = [pointer for pointer in candidates if pointer.split("/")[1] in raw] if isinstance(raw, dict) else []
    return as_count(pick(raw, present, int))


def _sum(a: int | None, b: int | None) -> int | None:
    return b if a is None else a if b is None else a + b
