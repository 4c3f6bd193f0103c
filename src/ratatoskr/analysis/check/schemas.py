"""Check JSON against a schema from a recording: offline, and in bounded time."""

from typing import TYPE_CHECKING

from ratatoskr.core import jsontext
from ratatoskr.core.jsontext import Json, JsonObject, as_list, as_object
from ratatoskr.core.pointer import lookup

if TYPE_CHECKING:
    from jsonschema_rs import Validator

_SHOWN = 160  # characters of a value
_MOST_STEPS = 200_000
_SAME_VALUE = ("allOf", "anyOf", "oneOf", "not", "if", "then", "else")
_EACH_MEMBER = ("items", "prefixItems", "additionalProperties", "contains", "unevaluatedProperties", "unevaluatedItems")


class Schema:
    """One that cannot be compiled, as when it refers to another document, passes everything."""

    def __init__(self, schema: Json) -> None:
        self._schema = _standard(schema)
        self._has_references = '"$ref"' in (text := jsontext.dumps(schema))
        self._validator: Validator | None = None
        self.fault = ""  # why it could not be compiled
        if isinstance(schema, dict) and schema and "$dynamicRef" not in text and "$recursiveRef" not in text:
            import jsonschema_rs

            patterns = jsonschema_rs.FancyRegexOptions(backtrack_limit=10_000)
            try:
                self._validator = jsonschema_rs.validator_for(self._schema, offline=True, pattern_options=patterns)
            except (ValueError, jsonschema_rs.ReferencingError) as error:
                self.fault = str(getattr(error, "message", error))[:200]

    def mismatch(self, value: Json, *, allow_extra: bool = False) -> str:
        """The first way in which `value` breaks the schema, or nothing."""
        if self._validator is None or (self._has_references and not self._is_cheap(value)):
            return ""
        try:
            errors = self._validator.iter_errors(value)
            error = next((e for e in errors if not (allow_extra and e.kind.name == "additionalProperties")), None)
        except ValueError:  # half of a surrogate pair
            return ""
        if error is None:
            return ""
        where = "".join(f"/{step}" for step in error.instance_path)
        message = error.message[:100] + error.message[100:][-100:]  # a long value is left out of its middle
        if error.kind.name == "required" and isinstance(error.instance, dict):
            message += f"; {_in_its_place(error.instance, error.message)}"
        return f"{where}: {message}" if where else message

    def _is_cheap(self, value: Json) -> bool:
        """References can make the work grow exponentially, and a validator cannot be interrupted: count it first."""
        pending = [(self._schema, value)]
        for _ in range(_MOST_STEPS):
            if not pending:
                return True
            given, instance = pending.pop()
            schema = as_object(given)
            if isinstance(target := schema.get("$ref"), str):
                if not target.startswith("#/") and target != "#":
                    return False
                pending.append((lookup(self._schema, target[1:]), instance))
            members = list(instance.values()) if isinstance(instance, dict) else as_list(instance)
            for_itself = [*_under(schema, _SAME_VALUE), *as_object(schema.get("dependentSchemas")).values()]
            for_members = [*_under(schema, _EACH_MEMBER), *as_object(schema.get("patternProperties")).values()]
            named = as_object(schema.get("properties"))
            pending += [(inner, instance) for inner in for_itself]
            pending += [(inner, member) for inner in for_members for member in members]
            pending += [(named[key], member) for key, member in as_object(instance).items() if key in named]
            if len(pending) > _MOST_STEPS:
                break
        return False


def _in_its_place(holder: JsonObject, complaint: str) -> str:
    """Say what an object has in place of the property that a complaint names."""
    shown = jsontext.dumps(holder)
    shown = shown if len(shown) <= _SHOWN else f"{shown[:_SHOWN]}…"
    for key, inner in holder.items():
        names = as_object(jsontext.loads_or(inner) if isinstance(inner, str) else inner)
        if any(complaint.startswith(jsontext.dumps(name)) for name in names):
            return f"it is nested under {jsontext.dumps(key)}, in {shown}"
    return f"the object has only {shown}"


def _under(schema: Json, keys: tuple[str, ...]) -> list[Json]:
    return [
        inner
        for key in keys
        if isinstance(schema.get(key), dict | list)
        for inner in as_list(schema[key]) or [schema[key]]
    ]


def _standard(schema: Json) -> Json:
    """OpenAPI's kind of schema has `nullable`, and some APIs write its types in capitals."""
    if isinstance(schema, list):
        return list(map(_standard, schema))
    if not isinstance(schema, dict):
        return schema
    plain = {key: inner if key in ("enum", "const") else _standard(inner) for key, inner in schema.items()}
    if isinstance(kind := plain.get("type"), str):
        plain["type"] = kind.lower()
    return {"anyOf": [plain, {"type": "null"}]} if plain.get("nullable") is True else plain
