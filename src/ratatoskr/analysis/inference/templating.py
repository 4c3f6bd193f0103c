"""Turn a recorded request into a route, with a placeholder for each value that came from somewhere else."""

from collections.abc import Iterator
from itertools import pairwise
from urllib.parse import quote, unquote

from ratatoskr.analysis.inference.traffic import SeenExchange
from ratatoskr.core.credentials.detector import MASK
from ratatoskr.core.jsontext import Json, JsonObject, as_text
from ratatoskr.core.pointer import leaves
from ratatoskr.core.wire.headers import SENT_BY_ANY_CLIENT
from ratatoskr.dialects.profiles.templates import PLACEHOLDER

_USUAL_HEADERS = SENT_BY_ANY_CLIENT.plus("x-stainless-*")


def own_headers(exchange: SeenExchange) -> dict[str, str]:
    return {name: value for name, value in exchange.headers if name not in _USUAL_HEADERS}


def values_sent(exchange: SeenExchange) -> Iterator[tuple[str, str]]:
    """Each string or whole number in a request, after the name that it goes by. In a path that is the step before."""
    steps = [unquote(step) for step in exchange.path.split("/")]
    yield from pairwise(steps)
    yield from (*exchange.query.items(), *own_headers(exchange).items())
    for pointer, value in leaves(exchange.body):
        if value != "" and type(value) in (str, int):
            yield pointer, str(value)


def mask_in(exchange: SeenExchange) -> str | None:
    """What stands in the recording for the request's credential."""
    found = [
        (name.lower() == "cookie", mask[0]) for name, value in values_sent(exchange) if (mask := MASK.search(value))
    ]
    return min(found, key=lambda pair: pair[0])[1] if found else None


def route_of(exchange: SeenExchange, names: dict[str, str]) -> JsonObject:
    """`names` has the placeholder for each value that has one."""
    mask = mask_in(exchange)

    def text(value: str) -> str:
        if value in names:
            return f"{{{names[value]}}}"
        escaped = PLACEHOLDER.sub(r"{\g<0>}", value)
        return escaped.replace(mask, "{key}") if mask else escaped

    def content(value: Json, key: str = "") -> Json:
        if isinstance(value, dict):
            return {key: content(inner, key) for key, inner in value.items() if inner is not None}
        if isinstance(value, list):
            return [content(inner) for inner in value if inner is not None]
        if type(value) is int and str(value) in names and key.lower().endswith("id"):
            return text(str(value))
        return text(value) if as_text(value) else value

    def step(value: str) -> str:
        return text(value) if value in names or value == mask else quote(value, safe=":@,")

    path = "/".join(step(unquote(one)) for one in exchange.path.split("/")) or "/"
    query = "&".join(f"{quote(name)}={step(value)}" for name, value in exchange.query.items())
    route: JsonObject = {"route": f"{exchange.method} {path}{'?' * bool(query)}{query}"}
    if exchange.body is not None:
        route["form" if exchange.is_form else "body"] = content(exchange.body)
    headers = {name: filled for name, value in own_headers(exchange).items() if not MASK.search(filled := text(value))}
    return route | {"headers": headers}
