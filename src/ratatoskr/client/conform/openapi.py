"""Find a profile's routes in the server's own description of itself."""

import re

from msgspec import Struct

from ratatoskr.analysis.inference.evidence import means, words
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
    """List the operations of an OpenAPI document. Their paths lose the `prefix` that the server's URL has already."""
    found = []
    for path, methods in as_object(as_object(document).get("paths")).items():
        for method, described in as_object(methods).items():
            if method in ("get", "post", "put", "patch", "delete") and re.fullmatch(r"/[!-~]*", path):
                bodies = as_object(_resolved(document, lookup(described, "/requestBody")).get("content"))
                kind = "application/json" if "application/json" in bodies else next(iter(bodies), "")
                schema = _resolved(document, as_object(bodies.get(kind)).get("schema"))
                operation = ApiOperation(
                    method=method.upper(),
                    path=path.removeprefix(prefix) if path.startswith(f"{prefix}/") else path,
                    summary=" ".join(as_text(as_object(described).get(key)) for key in ("summary", "operationId")),
                    streams="text/event-stream" in as_object(lookup(described, "/responses/200/content")),
                    is_form="form" in kind,
                    fields=_fields(document, schema),
                    required=[name for name in as_list(schema.get("required")) if isinstance(name, str)],
                    document=document,
                )
                found.append(operation)
    return found


def nearest(routes: dict[str, Route], operations: list[ApiOperation]) -> dict[str, list[ApiOperation]]:
    """Find the likeliest operations for each role, best first. No operation comes first for two roles."""
    scored = [(_score(role, route, op), role, op) for role, route in routes.items() for op in operations]
    ranked = [(role, op) for score, role, op in sorted(scored, key=lambda entry: -entry[0]) if score > 0]
    found: dict[str, list[ApiOperation]] = {}
    for role, operation in ranked:
        if role not in found and not any(operation is first for first, *_ in found.values()):
            found[role] = [operation]
    for role, operation in ranked:
        if role in found and operation is not found[role][0] and len(found[role]) < _MOST_NEAREST:
            found[role].append(operation)
    return found


def as_route(role: str, operation: ApiOperation, old: Route) -> str:
    """Write the operation as a route, with the profile's own placeholders.

    After a turn any other parameter keeps its name, since the turn's reply may give it. Before, it gets a stand-in.
    """

    def filled(match: re.Match[str]) -> str:
        if name := _placeholder(operation.path, match, old):
            return f"{{{name}}}"
        return "{" + re.sub(r"\W|^\d", "_", match[1]) + "}" if role in FOLLOWS_A_TURN else stand_in(match[1])

    return f"{operation.method} {_PARAMETER.sub(filled, operation.path)}"


def stand_in(name: str) -> str:
    """Make up a value for something that the client chooses, the same for `user_id` and `userId`."""
    return min(words(name) - {"id", "name"}, default="default")


def prompt_holder(document: Json, schema: JsonObject, prompt: str, depth: int = 0) -> Json:
    """Make a value of this schema with the prompt in it, or return None if the schema has no place for one."""
    is_array, fields = schema.get("type") == "array", _fields(document, schema)
    if not is_array and not fields:
        return None if schema.get("type") == "object" else prompt
    if depth >= _DEEPEST_FIELD:
        return None
    if is_array:
        item = prompt_holder(document, _resolved(document, schema.get("items")), prompt, depth + 1)
        return item and [item]
    named = [name for name in fields if means(name, "prompt") or "part" in words(name)]
    for name in sorted(named, key=lambda name: fields[name].get("type") != "string"):
        if inner := prompt_holder(document, fields[name], prompt, depth + 1):
            return {"role": "user", name: inner} if "role" in fields else {name: inner}
    return None


def body_for(role: str, template: Json, operation: ApiOperation) -> JsonObject:
    """Fit the profile's body to an operation, by moving each placeholder to the field that the server has for it."""
    body = as_object(template)
    fitted = {key: value for key, value in body.items() if key in operation.fields or not names_in(value)}
    free = [field for field in operation.fields if field not in fitted]
    free.sort(key=lambda field: field not in operation.required)
    for value in (value for key, value in body.items() if key not in fitted):
        meaning = min(names_in(value))
        if field := _field_for(meaning, free, operation.required):
            holder = prompt_holder(operation.document, operation.fields[field], value) if value == "{prompt}" else None
            fitted[field] = holder or value
            free.remove(field)
        elif meaning != "choice":  # without its prompt the body would be no use
            return body
    for field in free:
        _fill_free_field(fitted, field, role, operation)
    return fitted


def _field_for(meaning: str, free: list[str], required: list[str]) -> str | None:
    """Find a free field with this meaning. Failing that, a prompt goes in any required field that is not an id."""
    candidates = [field for field in free if means(field, meaning)]
    if meaning == "prompt":
        candidates += [field for field in free if field in required and "id" not in words(field)]
    return candidates[0] if candidates else None


def _fill_free_field(body: JsonObject, field: str, role: str, operation: ApiOperation) -> None:
    """Give a value to a field that the server has and the profile's body lacks, if it needs one that we know."""
    is_required, is_id = field in operation.required, bool(words(field) & {"id", "name"})
    for name in _KNOWN_BEFORE.get(role, ("session", "choice")):
        if means(field, name):
            is_sent_already = f"{{{name}}}" in body.values() or _in_path(operation, name)
            if is_required or (is_id and role == "turn" and not is_sent_already):
                body[field] = f"{{{name}}}"
                return
            break
    is_stream_flag = words(field) <= {"stream", "streaming"} and operation.fields[field].get("type") == "boolean"
    if is_required and is_id:
        body[field] = stand_in(field)
    elif is_stream_flag and role == "turn":
        body.pop("stream", None)
        body[field] = True


def _in_path(operation: ApiOperation, name: str) -> bool:
    return any(_placeholder(operation.path, match, None) == name for match in _PARAMETER.finditer(operation.path))


def _placeholder(path: str, parameter: re.Match[str], old: Route | None) -> str | None:
    before = path[: parameter.start()].rstrip("/").rpartition("/")[2]
    for hint in (parameter[1], before):
        for name in ("session", "choice"):
            if means(hint, name):
                return name
    is_only_one = old and len(_PARAMETER.findall(path)) == len(names_in(old.route)) == 1
    if old and is_only_one and words(parameter[1]) <= {"id", "name"}:
        return names_in(old.route).pop()
    return None


def _can_play(role: str, route: Route, operation: ApiOperation) -> bool:
    """Whether the operation has the right method, and needs only values that are known by the time of this role."""
    if operation.method != route.method and (role, operation.method) != ("cancel", "DELETE"):
        return False
    taken = {_placeholder(operation.path, match, route) for match in _PARAMETER.finditer(operation.path)} - {None}
    if role in _KNOWN_BEFORE:
        return taken <= {*_KNOWN_BEFORE[role]}
    return role != "history" or "session" in taken


def _score(role: str, route: Route, operation: ApiOperation) -> int:
    """Say how likely it is that `route` has moved to this operation. Its names must suggest so, or it scores 0."""
    if not _can_play(role, route, operation):
        return 0
    meaning = "choice" if role == "choices" else role
    segments, ours = (_PARAMETER.sub("", path).strip("/").split("/") for path in (operation.path, route.path))
    score = _points(
        (4, means(segments[-1], meaning) or segments[-1] == ours[-1]),
        (2, any(means(segment, meaning) for segment in segments)),
        (1, means(operation.summary, meaning)),
    )
    if not score:
        return 0
    shape, our_shape = (("{" in path, path.endswith("}")) for path in (operation.path, route.path))
    score += 3 if shape == our_shape else -2
    streaming = _points((2, operation.streams), (3, not words(segments[-1]).isdisjoint(_STREAM_WORDS)))
    must_stream = role in ("turn", "resume") or (isinstance(route, Channel) and route.refresh == "stream")
    score += streaming if must_stream else -streaming
    if role == "turn" and any(means(field, "prompt") for field in operation.fields):
        score += 1
    return score


def _points(*signs: tuple[int, bool]) -> int:
    return sum(weight for weight, holds in signs if holds)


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
