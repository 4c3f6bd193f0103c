"""Find a profile's routes in the server's own description of itself."""

import re

from msgspec import Struct

from ratatoskr.analysis.inference.likeness import means, words
from ratatoskr.core.jsontext import Json, JsonObject, as_list, as_object, as_text
from ratatoskr.core.pointer import lookup
from ratatoskr.dialects.profiles.schema import Channel, Route
from ratatoskr.dialects.profiles.templates import names_in

_PARAMETER = re.compile(r"\{([^{}/]+)\}")
_MOST_NEAREST = 3
_DEEPEST_REFERENCE = 8
_DEEPEST_FIELD = 4
_STREAM_WORDS = {"stream", "streaming", "sse", "feed"}
# A route cannot take a value that only it, or a later route, would give.
_KNOWN_BEFORE = {"choices": (), "session": ("choice",)}
FOLLOWS_A_TURN = ("cancel", "resume")


class ApiOperation(Struct, eq=False):
    method: str
    path: str
    summary: str
    streams: bool  # it is declared to answer with events
    is_form: bool
    fields: dict[str, JsonObject]  # the schema of each field of its body
    required: list[str]
    document: Json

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
                bodies = as_object(_resolved(document, lookup(described, "/requestBody")).get("content"))
                kind = "application/json" if "application/json" in bodies else next(iter(bodies), "")
                schema = _resolved(document, as_object(bodies.get(kind)).get("schema"))
                operation = ApiOperation(
                    method.upper(),
                    path.removeprefix(prefix) if path.startswith(f"{prefix}/") else path,
                    " ".join(as_text(as_object(described).get(key)) for key in ("summary", "operationId")),
                    "text/event-stream" in as_object(lookup(described, "/responses/200/content")),
                    "form" in kind,
                    _fields(document, schema),
                    [name for name in as_list(schema.get("required")) if isinstance(name, str)],
                    document,
                )
                found.append(operation)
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


def as_route(role: str, operation: ApiOperation, old: Route) -> str:
    """The operation with the profile's own placeholders.

    After a turn any other parameter keeps its name, since the turn's reply may give it. Before, it gets a stand-in.
    """

    def filled(match: re.Match[str]) -> str:
        if name := _placeholder(operation.path, match, old):
            return f"{{{name}}}"
        return "{" + re.sub(r"\W|^\d", "_", match[1]) + "}" if role in FOLLOWS_A_TURN else stand_in(match[1])

    return f"{operation.method} {_PARAMETER.sub(filled, operation.path)}"


def stand_in(name: str) -> str:
    """A value for something that the client chooses, the same for `user_id` and `userId`."""
    return min(words(name) - {"id", "name"}, default="default")


def prompt_holder(document: Json, schema: JsonObject, prompt: str, depth: int = 0) -> Json:
    """A value of this schema with the prompt in it, or None if the schema has no place for one."""
    if schema.get("type") == "array":
        item = (
            prompt_holder(document, _resolved(document, schema.get("items")), prompt, depth + 1)
            if depth < _DEEPEST_FIELD
            else None
        )
        return item and [item]
    if not (fields := _fields(document, schema)):
        return None if schema.get("type") == "object" else prompt
    named = (
        [name for name in fields if means(name, "prompt") or "part" in words(name)] if depth < _DEEPEST_FIELD else []
    )
    for name in sorted(named, key=lambda name: fields[name].get("type") != "string"):
        if inner := prompt_holder(document, fields[name], prompt, depth + 1):
            return ({"role": "user"} if "role" in fields else {}) | {name: inner}
    return None


def body_for(role: str, template: Json, operation: ApiOperation) -> JsonObject:
    """The profile's body, with each placeholder moved to the field that the server has for it."""
    body, fields, required = as_object(template), operation.fields, operation.required
    fitted = {key: value for key, value in body.items() if key in fields or not names_in(value)}
    free = sorted((field for field in fields if field not in fitted), key=lambda field: field not in required)
    for value in (value for key, value in body.items() if key not in fitted):
        meaning = min(names_in(value))
        spare = (field for field in free if field in required and meaning == "prompt" and "id" not in words(field))
        if field := next((field for field in free if means(field, meaning)), next(spare, None)):
            fitted[field] = (value == "{prompt}" and prompt_holder(operation.document, fields[field], value)) or value
            free.remove(field)
        elif meaning != "choice":  # without its prompt the body would be no use
            return body
    for field in free:
        known = [name for name in _KNOWN_BEFORE.get(role, ("session", "choice")) if means(field, name)]
        is_id = bool(words(field) & {"id", "name"})
        if known and (
            field in required
            or (
                is_id
                and role == "turn"
                and f"{{{known[0]}}}" not in fitted.values()
                and not _in_path(operation, known[0])
            )
        ):
            fitted[field] = f"{{{known[0]}}}"
        elif field in required and is_id:
            fitted[field] = stand_in(field)
        elif role == "turn" and words(field) <= {"stream", "streaming"} and fields[field].get("type") == "boolean":
            fitted = {key: value for key, value in fitted.items() if key != "stream"} | {field: True}
    return fitted


def _in_path(operation: ApiOperation, name: str) -> bool:
    return any(_placeholder(operation.path, match, None) == name for match in _PARAMETER.finditer(operation.path))


def _placeholder(path: str, parameter: re.Match[str], old: Route | None) -> str | None:
    before = path[: parameter.start()].rstrip("/").rpartition("/")[2]
    known = (name for hint in (parameter[1], before) for name in ("session", "choice") if means(hint, name))
    is_only_one = old and len(_PARAMETER.findall(path)) == len(names_in(old.route)) == 1
    return next(
        known, names_in(old.route).pop() if old and is_only_one and words(parameter[1]) <= {"id", "name"} else None
    )


def _score(role: str, route: Route, operation: ApiOperation) -> int:
    if operation.method != route.method and (role, operation.method) != ("cancel", "DELETE"):
        return 0
    taken = {_placeholder(operation.path, match, route) for match in _PARAMETER.finditer(operation.path)} - {None}
    if not taken <= {*_KNOWN_BEFORE.get(role, taken)} or (role == "history" and "session" not in taken):
        return 0
    meaning = "choice" if role == "choices" else role
    segments, ours = (_PARAMETER.sub("", path).strip("/").split("/") for path in (operation.path, route.path))
    score = 4 * (means(segments[-1], meaning) or segments[-1] == ours[-1])
    score += 2 * any(means(segment, meaning) for segment in segments) + means(operation.summary, meaning)
    shapes = [("{" in path, path.endswith("}")) for path in (operation.path, route.path)]
    streams = 2 * operation.streams + 3 * (not words(segments[-1]).isdisjoint(_STREAM_WORDS))
    must_stream = role in ("turn", "resume") or (isinstance(route, Channel) and route.refresh == "stream")
    takes_prompt = role == "turn" and any(means(field, "prompt") for field in operation.fields)
    return (
        score and score + (3 if shapes[0] == shapes[1] else -2) + (streams if must_stream else -streams) + takes_prompt
    )


def _fields(document: Json, schema: JsonObject) -> dict[str, JsonObject]:
    return {name: _resolved(document, inner) for name, inner in as_object(schema.get("properties")).items()}


def _resolved(document: Json, value: Json) -> JsonObject:
    for _ in range(_DEEPEST_REFERENCE):
        value = as_object(value)
        if reference := as_text(value.get("$ref")):
            value = lookup(document, reference.removeprefix("#")) if reference.startswith("#/") else None
        elif "properties" not in value and (options := as_list(value.get("allOf") or value.get("anyOf"))):
            value = options[0]
    return as_object(value)
