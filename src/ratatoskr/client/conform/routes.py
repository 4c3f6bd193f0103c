"""Judge one route by the reply that it got, and by /openapi.json where it got none."""

import re
from collections.abc import Sequence

from ratatoskr.analysis.inference.evidence import means
from ratatoskr.client.conform.openapi import FOLLOWS_A_TURN, ApiOperation, as_route, body_for, nearest
from ratatoskr.client.conform.results import Judgement
from ratatoskr.client.conform.trial import Trial
from ratatoskr.core import jsontext
from ratatoskr.core.jsontext import Json, JsonObject, as_list, as_object
from ratatoskr.dialects.fields import error_message
from ratatoskr.dialects.profiles.registry import BUILTIN, builtin_profile
from ratatoskr.dialects.profiles.schema import VERSION_SEGMENT, Route
from ratatoskr.dialects.profiles.templates import names_in
from ratatoskr.timeline.chooser import url_path
from ratatoskr.timeline.describe import describe_close
from ratatoskr.timeline.stream import Stream

_NO_SUCH_ROUTE = (404, 405, 501)
_BAD_BODY = (400, 422)


class RouteJudge:
    def __init__(self, trial: Trial) -> None:
        self._trial = trial
        self._key_of = trial.server.profile.key_of
        self._routes = trial.server.profile.routes()
        self._listed = {role: self._operation_of(route) for role, route in self._routes.items()}
        unlisted = {role: route for role, route in self._routes.items() if not self._listed[role]}
        self._nearest = nearest(unlisted, [op for op in trial.operations if op not in self._listed.values()])

    def is_listed(self, role: str) -> bool:
        return self._listed[role] is not None

    def untried(self, role: str, why: str) -> Judgement:
        route = self._routes[role]
        if self._trial.operations and not self.is_listed(role):
            return self._suggest_route(role, f"{route.route} is not in /openapi.json")
        return self._suggest_body(role, Judgement(role, "unproved", f"{route.route} was not tried: {why}"))

    def failure(self, role: str, stream: Stream) -> Judgement | None:
        """Return the row for a route that failed, or None if it answered with 2xx."""
        route = self._routes[role]
        if stream.response is None:
            return Judgement(
                role, "mismatch", f"{route.route}: {describe_close(stream.close) if stream.close else 'no reply'}"
            )
        if not stream.failed:
            return None
        status, reply = stream.response.status, reply_of(stream)
        said = "" if reply in ("", stream.response.reason) else " ".join(error_message(reply).split())
        seen = f"{route.route}: HTTP {status} {said or stream.response.reason}".rstrip()
        if status in _NO_SUCH_ROUTE and not self.is_listed(role):
            return self._suggest_route(role, seen)
        row = Judgement(role, "mismatch", seen)
        if status in _NO_SUCH_ROUTE:
            row.details = [
                f"/openapi.json has this route, so a value in {url_path(stream.request.url)} or its body is unknown"
            ]
        elif status in (401, 403):
            row.details = self._advice_on_keys(role)
        elif status in _BAD_BODY:
            self._suggest_body(role, row, missing=_missing_fields(reply))
            if not row.changes:
                row.details.append(f"see {self._line(f'{self._key_of(role)}.body')}")
        return row

    def _advice_on_keys(self, role: str) -> list[str]:
        server, route = self._trial.server, self._routes[role]
        see = f"see {self._line('headers')}"
        if not server.key_for(route):
            variable = server.key_variable(route)
            why = f"no key was sent, as ${variable} is not set" if variable else "the profile has no key_env"
            return [f"{why}; {see}"]
        advice = [f"the key was refused; {see}"]
        if role in server.profile.channels and not route.key_env:
            advice.append(f"if it takes a key of its own, add key_env under [{self._key_of(role)}]")
        return advice

    def _suggest_route(self, role: str, seen: str) -> Judgement:
        key, row = self._key_of(role), Judgement(role, "mismatch", seen)
        if role not in self._nearest:
            lead = "nothing in /openapi.json is like it: " if self._trial.operations else ""
            otherwise = "" if role == "turn" else f", or delete [{key}] if the server has none"
            row.details = [f"{lead}correct {self._line(f'{key}.route')}{otherwise}"]
            return row
        operations = self._nearest[role]
        route = as_route(role, operations[0], self._routes[role])
        row.details, row.changes = [f"nearest: {', '.join(map(str, operations))}"], {f"{key}.route": route}
        if role == "turn" and (fitting := self._fitting_builtin()):
            row.details.append(f"the built-in {fitting} profile has this server's routes: try --profile {fitting}")
        kept = {name for other in self._routes.values() for name in other.keep} | {"session", "choice"}
        unknown = sorted(names_in(route) - kept)  # such as a turn's id, which its events must give
        if unknown and role in FOLLOWS_A_TURN:
            row.changes["turn.keep"] = self._routes["turn"].keep | {name: f"/{name}" for name in unknown}
        return self._suggest_body(role, row, operations[0])

    def _fitting_builtin(self) -> str | None:
        profiles = (profile for profile in map(builtin_profile, BUILTIN) if profile.turn)
        return next((one.name for one in profiles if all(map(self._operation_of, one.routes().values()))), None)

    def _suggest_body(
        self, role: str, row: Judgement, operation: ApiOperation | None = None, missing: Sequence[str] = ()
    ) -> Judgement:
        """Add a change of the route's body to `row` if the server wants other fields."""
        route, operation = self._routes[role], operation or self._listed[role]
        body = as_object(route.form or route.body)
        if not (operation and operation.fields):
            operation = _operation_with_fields(route, missing)
        fitted = body_for(role, body, operation)
        if lacking := [name for name in operation.required if name not in fitted]:
            row.verdict = "mismatch"
            row.details.append(f"its body also needs {', '.join(lacking)}")
        for name in (name for name, value in fitted.items() if value == "{prompt}"):
            if operation.fields.get(name, {}).get("type") == "object":
                row.details.append(f"{name} must be an object with the prompt in it; /openapi.json does not say where")
        if fitted != body or (fitted and operation.is_form != bool(route.form)):
            row.verdict = "mismatch"
            key, (right, wrong) = self._key_of(role), ("form", "body") if operation.is_form else ("body", "form")
            row.changes[f"{key}.{right}"] = fitted
            if getattr(route, wrong) is not None:
                row.changes[f"{key}.{wrong}"] = None
        return row

    def _operation_of(self, route: Route) -> ApiOperation | None:
        """Find the operation that serves `route`, allowing for a version such as /v1 in the server's URL."""
        paths = [route.path]
        if re.search(VERSION_SEGMENT, self._trial.prefix):
            paths.append(re.sub(f"^{VERSION_SEGMENT}", "", route.path))
        return next((op for op in self._trial.operations for path in paths if op.serves(route.method, path)), None)

    def _line(self, key: str) -> str:
        number = self._trial.server.profile.line_of(key)
        return f"{key} (line {number})" if number else key


def reply_of(stream: Stream) -> Json:
    return jsontext.value_or_text(stream.body().strip())


def _missing_fields(reply: Json) -> list[str]:
    """List the fields that FastAPI, and others that use Pydantic, say that a body lacks."""
    errors = [as_object(error) for error in as_list(as_object(reply).get("detail"))]
    places = [as_list(error.get("loc")) for error in errors if "missing" in str(error.get("type"))]
    return [str(place[1]) for place in places if len(place) == 2 and place[0] == "body"]


def _operation_with_fields(route: Route, missing: Sequence[str]) -> ApiOperation:
    """Describe a route that /openapi.json does not, from the fields that the server said were missing."""
    names = [*missing, *_unaffected(as_object(route.form or route.body), missing)]
    return ApiOperation(
        method=route.method,
        path=route.path,
        summary="",
        streams=False,
        is_form=bool(route.form),
        fields={name: JsonObject() for name in names},
        required=[*missing],
        document=None,
    )


def _unaffected(body: JsonObject, missing: Sequence[str]) -> list[str]:
    """List the keys of a body whose values belong in none of the missing fields, and so may well be right."""
    wanted = {next((name for name in ("choice", "session") if means(field, name)), "prompt") for field in missing}
    return [key for key, value in body.items() if not names_in(value) & wanted]
