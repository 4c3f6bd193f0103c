"""Find a profile's routes in the server's own description of itself."""

import re
from collections.abc import Collection

from msgspec import Struct

from ratatoskr.dialects.pointers import lookup
from ratatoskr.inference.likeness import means, words
from ratatoskr.jsontext import Json, JsonObject, as_list, as_object, as_text
from ratatoskr.profiles.schema import Route
from ratatoskr.profiles.templates import names_in

_PARAMETER = re.compile(r"\{([^{}/]+)\}")
_MOST_NEAREST = 3
_DEEPEST_REFERENCE = 8


class ApiOperation(Struct):
    method: str
    path: str
    summary: str
    fields: list[str]  # of its JSON body
    required: list[str]

    def __str__(self) -> str:
        return f"{self.method} {self.path}"

    def serves(self, method: str, path: str) -> bool:
        pattern = "[^/]+".join(map(re.escape, _PARAMETER.split(self.path.rstrip("/"))[::2]))
        return method == self.method and bool(re.fullmatch(pattern, path.rstrip("/")))


def operations_in(document: Json, prefix: str) -> list[ApiOperation]:
    """The operations of an OpenAPI document, less the `prefix` of their paths that the server's URL has."""
    found = []
    for path, methods in as_object(as_object(document).get("paths")).items():
        for method, described in as_object(methods).items():
            if method in ("get", "post", "put", "patch", "delete") and re.fullmatch(r"/[!-~]*", path):
                body = _resolved(document, lookup(described, "/requestBody"))
                schema = _resolved(document, lookup(body, "/content/application~1json/schema"))
                about = " ".join(as_text(as_object(described).get(key)) for key in ("summary", "operationId"))
                required = [name for name in as_list(schema.get("required")) if isinstance(name, str)]
                own = path.removeprefix(prefix) if path.startswith(f"{prefix}/") else path
                found.append(ApiOperation(method.upper(), own, about, [*as_object(schema.get("properties"))], required))
    return found


def nearest(routes: dict[str, Route], operations: list[ApiOperation]) -> dict[str, list[ApiOperation]]:
    """The likeliest operations for each role, best first. No operation comes first for two roles."""
    scored = [(_score(role, route, op), role, op) for role, route in routes.items() for op in operations]
    ranked = [(role, op) for score, role, op in sorted(scored, key=lambda each: -each[0]) if score > 0]
    found: dict[str, list[ApiOperation]] = {}
    for role, operation in ranked:
        if role not in found and not any(operation is first for first, *_ in found.values()):
            found[role] = [operation]
    for role, operation in ranked:
        if role in found and operation is not found[role][0] and len(found[role]) < _MOST_NEAREST:
            found[role].append(operation)
    return found


def as_route(operation: ApiOperation, old: Route) -> str:
    """The operation with the profile's own placeholders. Any other parameter keeps its name."""

    def placeholder(match: re.Match[str]) -> str:
        before = operation.path[: match.start()].rstrip("/").rpartition("/")[2]
        known = (name for hint in (match[1], before) for name in ("session", "choice") if means(hint, name))
        is_only_one = len(_PARAMETER.findall(operation.path)) == len(names_in(old.route)) == 1
        fallback = names_in(old.route).pop() if is_only_one and words(match[1]) <= {"id", "name"} else match[1]
        return "{" + next(known, re.sub(r"\W|^\d", "_", fallback)) + "}"

    return f"{operation.method} {_PARAMETER.sub(placeholder, operation.path)}"


def body_for(template: Json, fields: Collection[str], required: Collection[str]) -> JsonObject:
    """The profile's body, with each placeholder moved to the field that the server has for it."""
    body = as_object(template)
    fitted = {key: value for key, value in body.items() if key in fields or not names_in(value)}
    free = sorted((field for field in fields if field not in fitted), key=lambda field: field not in required)
    for value in (value for key, value in body.items() if key not in fitted):
        meaning = min(names_in(value))
        spare = (field for field in free if field in required and meaning == "prompt" and "id" not in words(field))
        if field := next((field for field in free if means(field, meaning)), next(spare, None)):
            fitted[field] = value
            free.remove(field)
        elif meaning != "choice":  # without its prompt the body would be no use
            return body
    for field in (field for field in free if field in required):
        if name := next((name for name in ("choice", "session") if means(field, name)), None):
            fitted[field] = f"{{{name}}}"
    return fitted


def _score(role: str, route: Route, operation: ApiOperation) -> int:
    if operation.method != route.method and (role, operation.method) != ("cancel", "DELETE"):
        return 0
    meaning = "choice" if role == "choices" else role
    segments, ours = (_PARAMETER.sub("", path).strip("/").split("/") for path in (operation.path, route.path))
    score = 4 * (means(segments[-1], meaning) or segments[-1] == ours[-1])
    score += 2 * any(means(segment, meaning) for segment in segments) + means(operation.summary, meaning)
    shapes = [("{" in path, path.endswith("}")) for path in (operation.path, route.path)]
    return score and score + (3 if shapes[0] == shapes[1] else -2)


def _resolved(document: Json, value: Json) -> JsonObject:
    for _ in range(_DEEPEST_REFERENCE):
        value = as_object(value)
        if reference := as_text(value.get("$ref")):
            value = lookup(document, reference.removeprefix("#")) if reference.startswith("#/") else None
        elif "properties" not in value and (options := as_list(value.get("allOf") or value.get("anyOf"))):
            value = options[0]
    return as_object(value)
