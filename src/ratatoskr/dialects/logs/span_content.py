"""Find what a model was given and what it said, in the attributes of its span.

Each tracing library spells these in its own way. The functions in `_SPELLINGS` each know one, and are tried in order.
"""

import re
from collections.abc import Callable
from typing import TypeAlias

from ratatoskr.core.jsontext import Json, JsonObject, as_list, as_object, as_text
from ratatoskr.core.pointer import lookup, pick
from ratatoskr.dialects.elements import Element
from ratatoskr.dialects.fields import objects, token_count
from ratatoskr.dialects.logs.conversation import usage_of
from ratatoskr.dialects.logs.messages import as_json, elements_in, gemini_contents, tools_in
from ratatoskr.dialects.logs.spans import Span

Messages: TypeAlias = list[list[Element]]

_MESSAGE_EVENT = re.compile(r"gen_ai\.(system|user|assistant|tool)\.message")
_WRAPPERS = ("message", "message_content", "tool_call", "tool")  # steps in OpenInference's names that say nothing
_PART_TYPES = ("text", "input_", "output_", "image", "tool_", "thinking")
_COUNTS = {
    "input": "gen_ai.usage.input_tokens gen_ai.usage.prompt_tokens llm.token_count.prompt ai.usage.inputTokens",
    "output": "gen_ai.usage.output_tokens gen_ai.usage.completion_tokens llm.token_count.completion "
    "ai.usage.outputTokens",
    "cached": "gen_ai.usage.cache_read.input_tokens gen_ai.usage.cache_read_input_tokens ai.usage.cachedInputTokens "
    "gen_ai.usage.input_tokens.cached gen_ai.usage.details.cache_read_tokens llm.token_count.prompt_details.cache_read",
    "cache_write": "gen_ai.usage.cache_write.input_tokens gen_ai.usage.cache_creation.input_tokens "
    "gen_ai.usage.cache_creation_input_tokens llm.token_count.prompt_details.cache_write",
    "reasoning": "gen_ai.usage.reasoning.output_tokens gen_ai.usage.reasoning_tokens llm.usage.reasoning_tokens "
    "llm.token_count.completion_details.reasoning ai.usage.reasoningTokens",
}


def attribute(attributes: JsonObject, *names: str) -> Json:
    """Return the first of these that has a value."""
    return next((attributes[name] for name in names if attributes.get(name) not in (None, "")), None)


def usage_in(attributes: JsonObject) -> JsonObject | None:
    counts = {side: token_count(attribute(attributes, *names.split())) for side, names in _COUNTS.items()}
    in_cache = (counts["cached"] or 0) + (counts["cache_write"] or 0)
    if counts["input"] is not None and counts["input"] < in_cache:  # the library passed on Anthropic's count
        counts["input"] += in_cache
    return usage_of(**counts, cost=attribute(attributes, "gen_ai.usage.cost", "operation.cost", "llm.cost.total"))


def finish_in(attributes: JsonObject) -> str:
    names = ("gen_ai.completion.0.finish_reason", "gen_ai.response.finish_reasons", "ai.response.finishReason")
    reasons = as_json(attribute(attributes, *names, "llm.finish_reason"))
    reasons = reasons or lookup(as_json(attributes.get("gen_ai.output.messages")), "/0/finish_reason")
    reason = as_text(reasons[0] if as_list(reasons) else reasons)
    return "tool_calls" if reason == "tool_call" else reason


def content_of(spans: list[Span]) -> tuple[Messages, list[Element]]:
    """Return the messages that the model was given, and its reply. Each comes from the first span that has it."""
    given: Messages = []
    said: list[Element] = []
    for span in spans:
        details = (values for name, values in span.events if name.startswith(("gen_ai.client.", "gen_ai.content.")))
        attributes = {key: value for values in details for key, value in values.items()} | span.attributes
        for spelling in _SPELLINGS:
            if given and said:
                break
            own_given, own_said = spelling(attributes, span)
            if not given and (messages := list(filter(None, own_given))):
                given = list(filter(None, [_tools(attributes), *messages]))
            said = said or [part for part in own_said if part.value or part.kind == "call"]
    return given, said


def _read(messages: Json) -> Messages:
    return [elements_in(message) for message in objects(as_json(messages))]


def _first_choice(messages: Json) -> list[Element]:
    """Some tracers make a message of each item of a reply. A second message with an answer is another choice."""
    said: list[Element] = []
    for message in objects(as_json(messages)):
        elements = [part for part in elements_in(message | {"role": "assistant"}) if part.value or part.kind == "call"]
        if all(any(part.kind == "text" for part in parts) for parts in (said, elements)):
            break
        said += elements
    return said


def _conventions(attributes: JsonObject, span: Span) -> tuple[Messages, list[Element]]:
    """OpenTelemetry's own names, as they are now and as they first were."""
    system = as_json(attributes.get("gen_ai.system_instructions"))
    given = _read(attribute(attributes, "gen_ai.input.messages", "gen_ai.prompt"))
    if system and not (given and given[0] and given[0][0].kind == "system"):
        given.insert(0, elements_in({"role": "system", "content": system}))
    return given, _first_choice(attribute(attributes, "gen_ai.output.messages", "gen_ai.completion"))


def _numbered_attributes(attributes: JsonObject, span: Span) -> tuple[Messages, list[Element]]:
    """OpenLLMetry's `gen_ai.prompt.0.content`, and OpenInference's `llm.input_messages.0.message.content`."""
    given, said = (
        [_with_content(message) for prefix in prefixes for message in _unflattened(attributes, prefix)]
        for prefixes in (("gen_ai.prompt.", "llm.input_messages."), ("gen_ai.completion.", "llm.output_messages."))
    )
    return _read(given), _first_choice(said)


def _events(attributes: JsonObject, span: Span) -> tuple[Messages, list[Element]]:
    """An event for each message, as the conventions had it for a while. Pydantic AI put them in one attribute."""
    listed = [(as_text(event.get("event.name")), event) for event in objects(as_json(attributes.get("events")))]
    given, choices = [], []
    for name, details in [*span.events, *listed]:
        body = as_object(as_json(details.get("gen_ai.event.content"))) or details
        if match := _MESSAGE_EVENT.fullmatch(name):
            given.append(_with_content({"role": match[1]} | body))
        elif name == "gen_ai.choice":
            message = as_json(body.get("message"))
            choices.append(_with_content(as_object(message) or {"content": body.get("message")}))
    return _read(given), _first_choice(choices)


def _ai_sdk(attributes: JsonObject, span: Span) -> tuple[Messages, list[Element]]:
    calls = [call | {"type": "tool-call"} for call in objects(as_json(attributes.get("ai.response.toolCalls")))]
    texts = [
        {"type": "reasoning", "text": attributes.get("ai.response.reasoning")},
        {"type": "text", "text": attribute(attributes, "ai.response.text", "ai.response.object")},
    ]
    return _read(attributes.get("ai.prompt.messages")), _first_choice([{"content": texts + calls}])


def _adk(attributes: JsonObject, span: Span) -> tuple[Messages, list[Element]]:
    request, response = (as_json(attributes.get(f"gcp.vertex.agent.llm_{side}")) for side in ("request", "response"))
    settings = {key: lookup(request, f"/config/{key}") for key in ("tools", "system_instruction")}
    contents = [gemini_contents([content]) for content in objects(lookup(request, "/contents"))]
    said = as_object(lookup(response, "/content"))
    return [gemini_contents([], settings), *contents], gemini_contents([said | {"role": "model"}]) if said else []


_SPELLINGS: tuple[Callable[[JsonObject, Span], tuple[Messages, list[Element]]], ...] = (
    _conventions,
    _numbered_attributes,
    _events,
    _ai_sdk,
    _adk,
)


def _tools(attributes: JsonObject) -> list[Element]:
    listed = as_list(as_json(attribute(attributes, "gen_ai.tool.definitions", "ai.prompt.tools")))
    listed = listed or [tool.get("json_schema") for tool in _unflattened(attributes, "llm.tools.")]
    listed = listed or [
        function | {"parameters": as_json(pick(function, ["/parameters", "/input_schema"]))}
        for function in _unflattened(attributes, "llm.request.functions.")
    ]
    return tools_in(list(map(as_json, listed)))


def _with_content(message: JsonObject) -> JsonObject:
    """An attribute cannot hold a list of parts or of calls, so these may be there as JSON text."""
    content = message.get("content", message.get("contents"))
    parts = [_typed(part) for part in objects(as_json(content))]
    is_parts = bool(parts) and all(as_text(part.get("type")).startswith(_PART_TYPES) for part in parts)
    role = "user" if is_parts and parts[0]["type"] == "tool_result" else message.get("role", "user")
    calls = as_json(message.get("tool_calls"))
    if calls:  # OpenInference lists Anthropic's calls among the parts as well
        parts = [part for part in parts if part.get("type") != "tool_use"]
    return message | {"role": role, "content": parts if is_parts else content, "tool_calls": calls}


def _typed(part: JsonObject) -> JsonObject:
    """Give a type to a block of Amazon's Converse API, which Strands traces as it is."""
    if call := as_object(part.get("toolUse")):
        return {"type": "tool_use", "id": call.get("toolUseId"), **call}
    if result := as_object(part.get("toolResult")):
        content, failed = list(map(_typed, objects(result.get("content")))), result.get("status") == "error"
        return {"type": "tool_result", "tool_use_id": result.get("toolUseId"), "content": content, "is_error": failed}
    return {"type": "text", **part} if list(part) == ["text"] else part


def _unflattened(attributes: JsonObject, prefix: str) -> list[JsonObject]:
    """Turn `PREFIX.0.role` and its like back into a list of objects."""
    tree: JsonObject = {}
    for key, value in attributes.items():
        if key.startswith(prefix):
            *steps, last = key.removeprefix(prefix).split(".", 8)
            node = tree
            for step in (step for step in steps if step not in _WRAPPERS):
                node[step] = as_object(node.get(step))
                node = node[step]
            node[last] = value
    return objects(_with_lists(tree))


def _with_lists(node: Json) -> Json:
    if not isinstance(node, dict):
        return node
    if numbers := [key for key in node if key.isdecimal()]:
        return [_with_lists(node[key]) for key in sorted(numbers, key=lambda key: (len(key), key))]
    return {key: _with_lists(value) for key, value in node.items()}
