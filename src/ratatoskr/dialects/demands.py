"""Read what a request's parameters ask of the reply, under whichever vendor's names."""

from operator import attrgetter
from typing import Literal

from msgspec import Struct

from ratatoskr.core.jsontext import Json, JsonObject, as_count, as_list, as_object, as_text
from ratatoskr.core.pointer import lookup
from ratatoskr.dialects.vendors import pooled
from ratatoskr.dialects.vendors.description import RequestFields

_POINTERS = {setting: pooled(attrgetter(f"request.{setting}")) for setting in RequestFields.__struct_fields__}
PARAMETERS = frozenset(pointer.split("/")[1] for pointers in _POINTERS.values() for pointer in pointers)
STORED_SETTINGS = frozenset(pooled(lambda vendor: vendor.stored_settings))
CONTEXT_SIZE_NAMES = frozenset(pointer.rpartition("/")[2] for pointer in _POINTERS["context_limit"])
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
    limit = _setting(parameters, "output_limit", int)
    choice = _setting(parameters, "tool_choice", (str, dict))
    trimming = _setting(parameters, "server_trimming", (str, dict, list))
    is_serial = choice and as_object(choice.value).get("disable_parallel_tool_use") is True
    return Demands(
        limit=limit if limit and limit.value > 0 else None,
        stops=_stop_sequences(parameters),
        choices=_setting(parameters, "choice_count", int),
        usage=_flag(parameters, "include_usage", wanted=True),
        json=_answer_schema(parameters),
        tool_choice=Demand(choice.pointer, wanted) if choice and (wanted := _tool_choice(choice.value)) else None,
        one_call=choice if is_serial else _flag(parameters, "parallel_calls", wanted=False),
        no_store=_flag(parameters, "store", wanted=False),
        context=_setting(parameters, "context_limit", int),
        may_have_no_text=_may_have_no_text(parameters, limit),
        server_trims=bool(trimming and trimming.value and trimming.value != "disabled"),
    )


def _setting(parameters: JsonObject, name: str, kind: type | tuple[type, ...]) -> Demand | None:
    """Find the setting that `RequestFields` calls `name`, in the first place that holds a value of this kind."""
    for pointer in _POINTERS[name]:
        if isinstance(value := lookup(parameters, pointer), kind):
            return Demand(pointer, value)
    return None


def _flag(parameters: JsonObject, name: str, *, wanted: bool) -> Demand | None:
    found = _setting(parameters, name, bool)
    return found if found and found.value is wanted else None


def _stop_sequences(parameters: JsonObject) -> Demand | None:
    stops = _setting(parameters, "stop_sequences", (str, list))
    return stops and Demand(stops.pointer, list(filter(as_text, as_list(stops.value) or [stops.value])))


def _answer_schema(parameters: JsonObject) -> Demand | None:
    if schema := _setting(parameters, "answer_schema", dict):
        return schema
    answer_format = _setting(parameters, "answer_format", str)
    return Demand(answer_format.pointer, {}) if answer_format and "json" in answer_format.value else None


def _may_have_no_text(parameters: JsonObject, limit: Demand | None) -> bool:
    only_warms_the_cache = _flag(parameters, "generate", wanted=False) or _flag(parameters, "prewarm", wanted=True)
    if only_warms_the_cache or (limit and as_count(limit.value) in (0, 1)):
        return True
    media = _setting(parameters, "output_media", list)
    return media is not None and any(as_text(medium).lower() != "text" for medium in media.value)


def _tool_choice(given: Json) -> Literal["none", "required"] | list[str] | None:
    choice = as_object(given)
    named = as_object(choice.get("function") or choice.get("custom") or choice.get("tool")) or choice
    mode = as_text(given if isinstance(given, str) else choice.get("mode") or choice.get("type")).lower()
    if mode in ("any", "required") or "any" in choice:
        return list(filter(as_text, as_list(choice.get("allowedFunctionNames")))) or "required"
    if name := as_text(named.get("name")):
        return [name]
    return "none" if mode == "none" else None
