"""Pick text, errors, usage and calls out of JSON whose shape cannot be trusted."""

import re
from collections.abc import Callable, Iterable, Iterator

from ratatoskr.core import jsontext
from ratatoskr.core.jsontext import Json, JsonObject, as_count, as_list, as_object, as_text
from ratatoskr.dialects.facts import Citation, Delta, Error, Fact, ToolArguments, ToolEnd, ToolStart, Usage

_WHOLE_NUMBER = re.compile(r"(-?[0-9]{1,18})(?:\.0+)?")
_NESTED_BODY = re.compile(r'(?:\[\s*)?\{\s*"(?:error|type|message|detail)"')


def objects(value: Json) -> list[JsonObject]:
    """Return the objects in a list, and none for anything else."""
    return [element for element in value if isinstance(element, dict)] if isinstance(value, list) else []


def each_object(value: Json) -> Iterator[JsonObject]:
    """Yield the same as `objects`, for a caller that needs only the first few of a long history."""
    return (element for element in as_list(value) if isinstance(element, dict))


def numbered(value: Json, pointer: str) -> list[tuple[str, JsonObject]]:
    """Return the objects in the list at `pointer`, each with its own pointer."""
    return [(f"{pointer}/{index}", item) for index, item in enumerate(as_list(value)) if isinstance(item, dict)]


def first_text(value: JsonObject, *keys: str) -> str:
    """Return the first of these fields that holds a string with something in it."""
    for key in keys:
        text = value.get(key)
        if text and isinstance(text, str):
            return text
    return ""


def without(value: JsonObject, *keys: str) -> JsonObject:
    return {key: field for key, field in value.items() if key not in keys}


def stage_of(choices: Json, reason_key: str) -> str:
    """`Dialect.event_stage` for an event that is a list of choices, each of which ends with a reason."""
    if choices == []:
        return "no choices"
    return "finish" if any(choice.get(reason_key) for choice in objects(choices)[:1]) else ""


def error_in(value: Json) -> Error | None:
    """Return the error that an object reports under `error`, as nearly every API does."""
    return Error(error_message(value), value) if isinstance(value, dict) and value.get("error") else None


def failure_in(name: str, value: JsonObject) -> Error | None:
    """Return the error that an event reports, by its name, by its type or under `error`."""
    if name.endswith("Exception"):  # AWS's
        return Error(f"{name}: {error_message(value)}", value)
    if "error" in (name, value.get("type"), value.get("object")):
        return Error(error_message(value), value)
    return error_in(value)


def text_facts(kind: Callable[[str], Fact], text: Json) -> list[Fact]:
    """Return a fact made of this string, unless it is empty or no string."""
    return [kind(text)] if text and isinstance(text, str) else []


def token_count(value: Json) -> int | None:
    """Return a count of tokens, which some servers write as `12.0` or `"12"`."""
    if isinstance(value, str) and (whole_number := _WHOLE_NUMBER.fullmatch(value)):
        return int(whole_number[1])
    return int(value) if isinstance(value, float) and value.is_integer() else as_count(value)


def usage_in(usage: Json, input_key: str = "input_tokens", output_key: str = "output_tokens") -> list[Fact]:
    counts = token_count(as_object(usage).get(input_key)), token_count(as_object(usage).get(output_key))
    return [] if counts == (None, None) else [Usage(*counts, usage)]


def citation_in(source: JsonObject) -> Citation:
    """Return a source under any of the names that vendors give to its address and title."""
    url = first_text(source, "url", "uri", "retrievedUrl", "source")
    return Citation(
        url, first_text(source, "title", "document_title", "filename", "file_id", "fileSearchStore"), source
    )


def whole_call(key: str, call_id: str, name: str, arguments: Json, *, vendor: bool = False) -> list[Fact]:
    """Return a call that arrives in one piece."""
    return [ToolStart(key, call_id, name, vendor), ToolArguments(key, arguments_text(arguments)), ToolEnd(key)]


def arguments_text(arguments: Json) -> str:
    return "" if arguments is None else jsontext.display(arguments)


def error_message(value: Json) -> str:
    """Return the most telling words of an error body of any shape."""
    if isinstance(value, str):
        return _unwrapped(value)
    if isinstance(value, list) and len(value) == 1:
        return error_message(value[0])
    if upstream := as_object(as_object(value).get("metadata")).get("raw"):  # OpenRouter's
        return f"{as_text(value.get('message'))}: {error_message(upstream)}".removeprefix(": ")
    if isinstance(value, list) and value and all("msg" in as_object(item) for item in value):
        return "; ".join(map(error_message, value))
    if isinstance(place := as_object(value).get("loc"), list) and "msg" in value:  # as Pydantic names a bad field
        return f"{'.'.join(map(jsontext.display, place))}: {jsontext.display(value['msg'])}"
    for key in ("error", "message", "detail", "errorText", "Message", "msg", "error_description"):
        inner = as_object(value).get(key)
        if inner is True:
            continue
        if inner:
            beside = as_text(as_object(value).get("message")) if key == "error" and isinstance(inner, str) else ""
            return f"{inner}: {beside}" if beside else error_message(inner)
    return jsontext.display(value)


def _unwrapped(message: str) -> str:
    """A gateway may put its upstream's whole error body into its own message, after a few words of its own."""
    start = _NESTED_BODY.search(message)
    body = jsontext.loads_or(message[start.start() :]) if start else None
    return message[: start.start()] + error_message(body) if start and body else message


def joined(facts: Iterable[Fact], *kinds: type[Delta]) -> str:
    """Return the text of the deltas of these kinds."""
    return whole("".join(fact.text for fact in facts if isinstance(fact, kinds)))


def whole(text: str) -> str:
    """Rejoin surrogate pairs that were split across deltas. A lone half cannot be sent, so it is replaced."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
