"""The events of the Responses API, and what each must hold."""

from ratatoskr.core.jsontext import JsonObject, as_object, as_text
from ratatoskr.dialects.openai_responses.output import Field

# For each `response.NAME.delta` and `.done`: the item it belongs to, what it adds to, and the key of its snapshot.
STREAMED: dict[str, tuple[str, Field, str]] = {
    "output_text": ("message", "text", "text"),
    "refusal": ("message", "refusal", "refusal"),
    "reasoning": ("reasoning", "thinking", "text"),
    "reasoning_text": ("reasoning", "thinking", "text"),
    "reasoning_summary_text": ("reasoning", "thinking", "text"),
    "function_call_arguments": ("function_call", "arguments", "arguments"),
    "custom_tool_call_input": ("custom_tool_call", "arguments", "input"),
    "mcp_call_arguments": ("mcp_call", "arguments", "arguments"),
    "code_interpreter_call_code": ("code_interpreter_call", "arguments", "code"),
}
# What the SDK's accumulator reads without looking: in an event, and in an item as it is added.
REQUIRED = {
    "response.created": "response{} response.id",
    "response.completed": "response{} response.id",
    "response.output_item.added": "output_index#",
    "response.output_item.done": "output_index# item{} item.type",
    "response.content_part.added": "output_index# part{} part.type",
    "response.output_text.delta": "output_index# content_index# delta",
    "response.output_text.done": "output_index# content_index#",
    "response.function_call_arguments.delta": "output_index# delta",
}
REQUIRED_IN_ITEM = {"message": "id content[]", "reasoning": "id", "function_call": "arguments"}
PARTS = ("content_part", "reasoning_part", "reasoning_summary_part")
STREAM_OF_PART = {"summary_text": "reasoning_summary_text", "text": "output_text"}
OPENINGS = ("created", "queued", "in_progress")
ENDINGS = ("completed", "incomplete", "failed", "cancelled", "done")
PROGRESS = ("_call", "_call_command", "_call_output_content", "_diff", "mcp_list_tools", "compaction", "audio")


def detects(name: str, value: JsonObject) -> bool:
    kind = as_text(value.get("type")) or name
    if kind.startswith("response."):
        response = as_object(value.get("response"))
        has_place = not value.keys().isdisjoint(("output_index", "item_id", "sequence_number", "item"))
        return has_place or "output" in response or response.keys() >= {"id", "status"} or "output_text" in kind
    if kind in ("error", "keepalive"):
        return "sequence_number" in value
    return value.get("object") == "response" and isinstance(value.get("output"), list)
