"""Token counts that mean the same in every dialect."""

from msgspec import Struct

from ratatoskr.core.jsontext import Json, as_count
from ratatoskr.core.pointer import pick
from ratatoskr.dialects.facts import Usage

# Gateways pass one vendor's fields on in another's API, so every dialect looks for all of them.
_CACHED = [
    "/prompt_tokens_details/cached_tokens", "/input_tokens_details/cached_tokens", "/input_token_details/cached_tokens",
    "/cache_read_input_tokens", "/prompt_cache_hit_tokens", "/cached_tokens", "/num_cached_tokens", "/cache_n",
    "/cachedContentTokenCount", "/total_cached_tokens", "/cacheReadInputTokens", "/cachedInputTokens",
    "/inputTokenDetails/cacheReadTokens", "/input_token_details/cache_read", "/cached_input_tokens",
    "/prompt_eval_cached_count", "/cacheReadInputTokenCount",
]  # fmt: skip
_CACHE_WRITE = [
    "/prompt_tokens_details/cache_write_tokens", "/input_tokens_details/cache_write_tokens",
    "/cache_creation_input_tokens", "/cacheWriteInputTokens", "/inputTokenDetails/cacheWriteTokens",
    "/input_token_details/cache_creation", "/cacheWriteInputTokenCount", "/cache_write_input_tokens",
]  # fmt: skip
_REASONING = [
    "/completion_tokens_details/reasoning_tokens", "/output_tokens_details/reasoning_tokens",
    "/output_tokens_details/thinking_tokens", "/reasoning_tokens", "/thoughtsTokenCount", "/total_thought_tokens",
    "/reasoningTokens", "/output_token_details/reasoning", "/reasoning_output_tokens",
]  # fmt: skip
_TOOL_INPUT = ["/toolUsePromptTokenCount", "/total_tool_use_tokens"]
_TOTAL = ["/total_tokens", "/totalTokens"]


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
    """For an API whose input count includes the cache."""
    read, written, reasoning = usage.input_tokens, usage.output_tokens, _count(usage.raw, _REASONING)
    if reasoning and written is not None:
        is_left_out = reasoning > written or _count(usage.raw, _TOTAL) == (read or 0) + written + reasoning
        written += reasoning * is_left_out
    read = _sum(read, _count(usage.raw, _TOOL_INPUT))
    return Tokens(read, _count(usage.raw, _CACHED), _count(usage.raw, _CACHE_WRITE), written, reasoning)


def tokens_beside_cache(usage: Usage) -> Tokens:
    """For an API whose input count leaves out what was read from and written to the cache."""
    found = tokens_in(usage)
    return found if found.input is None else found + Tokens(input=_sum(found.cached, found.cache_write))


def contradiction_in(usage: Usage, tokens: Tokens) -> str:
    """How the counts disagree with each other, if they do."""
    read, written, total = tokens.input, tokens.output, _count(usage.raw, _TOTAL)
    if min(read or 0, written or 0, tokens.cached or 0) < 0:
        return "a count is negative"
    if read is not None and (tokens.cached or 0) > read:
        return f"{tokens.cached:,} tokens are cached, of an input of only {read:,}"
    if total is not None and total < (usage.input_tokens or 0) + (usage.output_tokens or 0):
        return f"the total, {total:,}, is less than the input and output, {read or 0:,} and {written or 0:,}"
    return ""


def _count(raw: Json, candidates: list[str]) -> int | None:
    present = [pointer for pointer in candidates if pointer.split("/")[1] in raw] if isinstance(raw, dict) else []
    return as_count(pick(raw, present, int))


def _sum(a: int | None, b: int | None) -> int | None:
    return b if a is None else a if b is None else a + b
