"""Pick fields out of JSON whose shape cannot be trusted."""

from ratatoskr.core.jsontext import Json, JsonObject, as_list


def objects(value: Json) -> list[JsonObject]:
    """Return the objects in a list, and none for anything else."""
    return [element for element in value if isinstance(element, dict)] if isinstance(value, list) else []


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
