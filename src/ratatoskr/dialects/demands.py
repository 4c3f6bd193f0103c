"""What a request's parameters ask of the reply, under whichever API's names."""

from typing import Literal

from msgspec import Struct

from ratatoskr.core.jsontext import Json, JsonObject, as_count, as_list, as_object, as_text
from ratatoskr.core.pointer import lookup

_PLACES = {
    "limit": "max_completion_tokens max_tokens max_output_tokens generationConfig/maxOutputTokens options/num_predict "
    "generation_config/max_output_tokens inferenceConfig/maxTokens",
    "stops": "stop stop_sequences generationConfig/stopSequences options/stop inferenceConfig/stopSequences",
    "choices": "n generationConfig/candidateCount",
    "usage": "stream_options/include_usage",
    "schema": "response_format/json_schema/schema text/format/schema output_config/format/schema output_format/schema "
    "generationConfig/responseJsonSchema generationConfig/responseSchema format guided_json",
    "format": "response_format/type text/format/type generationConfig/responseMimeType format",
    "tool_choice": "tool_choice function_call toolConfig/functionCallingConfig toolConfig/toolChoice",
    "parallel": "parallel_tool_calls",
    "media": "modalities output_modalities generationConfig/responseModalities",
    "store": "store",
    "generate": "generate",
    "trimming": "context_management truncation transforms",
    "context": "options/num_ctx",
}
PARAMETERS = frozenset(place.partition("/")[0] for places in _PLACES.values() for place in places.split())
STORED_SETTINGS = frozenset(("prompt", "cachedContent", "cached_content", "mcp_servers", "agent"))  # may hold tools
# A change to one of these makes some vendor read the prompt afresh.
CACHE_PARAMETERS = (
    *("model", "tool_choice", "thinking", "reasoning", "reasoning_effort", "output_config", "response_format", "text"),
    *("prompt_cache_key", "toolConfig", "speed", "parallel_tool_calls"),
)


class Demand(Struct, frozen=True):
    pointer: str
    value: Json


class Demands(Struct, frozen=True):
    limit: Demand | None = None  # on output tokens
    stops: Demand | None = None  # a list of strings
    choices: Demand | None = None
    usage: Demand | None = None
    json: Demand | None = None  # the answer's schema, which is empty if any JSON will do
    tool_choice: Demand | None = None  # "none", "required", or a list of names
    one_call: Demand | None = None
    no_store: Demand | None = None
    context: Demand | None = None  # the size of the context window
    may_have_no_text: bool = False  # it asks for sound or pictures, or only warms the cache
    server_trims: bool = False


def demands_of(parameters: JsonObject) -> Demands:
    def first(name: str, kind: type | tuple[type, ...]) -> Demand | None:
        found = (Demand(f"/{place}", lookup(parameters, f"/{place}")) for place in _PLACES[name].split())
        return next((each for each in found if isinstance(each.value, kind)), None)

    def flag(name: str, wanted: bool) -> Demand | None:
        return found if (found := first(name, bool)) and found.value is wanted else None

    limit, stops, media, form = (
        first("limit", int),
        first("stops", (str, list)),
        first("media", list),
        first("format", str),
    )
    choice, trimming = first("tool_choice", (str, dict)), first("trimming", (str, dict, list))
    is_serial = choice and as_object(choice.value).get("disable_parallel_tool_use") is True
    is_warm_up = flag("generate", False) or (limit and as_count(limit.value) in (0, 1))
    return Demands(
        limit=limit if limit and limit.value > 0 else None,
        stops=stops and Demand(stops.pointer, list(filter(as_text, as_list(stops.value) or [stops.value]))),
        choices=first("choices", int),
        usage=flag("usage", True),
        json=first("schema", dict) or (Demand(form.pointer, {}) if form and "json" in form.value else None),
        tool_choice=Demand(choice.pointer, wanted) if choice and (wanted := _tool_choice(choice.value)) else None,
        one_call=choice if is_serial else flag("parallel", False),
        no_store=flag("store", False),
        context=first("context", int),
        may_have_no_text=bool(is_warm_up or (media and any(as_text(each).lower() != "text" for each in media.value))),
        server_trims=bool(trimming and trimming.value and trimming.value != "disabled"),
    )


def _tool_choice(given: Json) -> Literal["none", "required"] | list[str] | None:
    choice = as_object(given)
    named = as_object(choice.get("function") or choice.get("custom") or choice.get("tool")) or choice
    mode = as_text(given if isinstance(given, str) else choice.get("mode") or choice.get("type")).lower()
    if mode in ("any", "required") or "any" in choice:
        return list(filter(as_text, as_list(choice.get("allowedFunctionNames")))) or "required"
    return [name] if (name := as_text(named.get("name"))) else "none" if mode == "none" else None
