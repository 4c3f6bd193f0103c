"""The events of the Messages API, what step must hold, and how its tokens are counted."""

from ratatoskr.core.jsontext import JsonObject, as_object, as_text
from ratatoskr.dialects import facts
from ratatoskr.dialects.base import usage_in
from ratatoskr.dialects.fields import objects
from ratatoskr.dialects.tokens import Tokens, tokens_beside_cache

# What step event must hold to be told from another API's event of the same name.
MARKS = {
    "message_start": "message",
    "message_delta": "usage",
    "content_block_start": "content_block",
    "content_block_delta": "delta",
    "content_block_stop": "index",
}
# What the SDK's accumulator reads without looking.
REQUIRED = {
    "message_start": "message{} message.content[] message.usage{}",
    "content_block_start": "content_block{} content_block.type",
    "message_delta": "delta{} usage{} usage.output_tokens#",
}
REQUIRED_IN_BLOCK = {"text": "text", "thinking": "thinking"}
_ERRORS = ("overloaded_error", "api_error", "rate_limit_error", "invalid_request_error", "authentication_error")
BLOCK_OF_DELTA = {
    "text_delta": "text",
    "citations_delta": "text",
    "thinking_delta": "thinking",
    "signature_delta": "thinking",
    "input_json_delta": "tool_use",
    "compaction_delta": "compaction",
}


def detects(name: str, value: JsonObject) -> bool:
    kind = as_text(value.get("type")) or name
    if kind == "message":
        return "stop_reason" in value and isinstance(value.get("content"), list)
    if kind == "error":
        return as_object(value.get("error")).get("type") in _ERRORS and "sequence_number" not in value
    if kind == "message_start":
        return not as_object(value.get("message")).keys().isdisjoint(("usage", "stop_reason", "model"))
    if kind == "message_delta" and "stop_reason" in as_object(value.get("delta")):
        return True
    return kind in MARKS and MARKS[kind] in value


def tokens(usage: facts.Usage) -> Tokens:
    """The top-level counts leave out a compaction, which is billed too."""
    steps = [step for step in objects(usage.raw.get("iterations")) if step.get("type") == "compaction"]
    counted = (fact for step in steps for fact in usage_in(step) if isinstance(fact, facts.Usage))
    return sum(map(tokens_beside_cache, counted), tokens_beside_cache(usage))
