"""JSON-RPC 2.0 over a stream, as MCP and A2A use it."""

from ratatoskr.dialects.elements import Ask
from ratatoskr.dialects.facts import Finding
from ratatoskr.dialects.fields import without
from ratatoskr.dialects.grammar import quoted
from ratatoskr.jsontext import JsonObject, as_object


def is_rpc(value: JsonObject) -> bool:
    return value.get("jsonrpc") == "2.0"


def is_response(value: JsonObject) -> bool:
    return "method" not in value and ("result" in value or "error" in value)


def parameters_of(request: JsonObject, *read: str) -> JsonObject:
    """An `Ask`'s parameters: the method, the id, and the params but for those `read` elsewhere."""
    params = without(as_object(request.get("params")), *read)
    return without(request, "jsonrpc", "params") | ({"params": params} if params else {})


def check_response(response: JsonObject, ask: Ask | None) -> list[Finding]:
    """A finding if a client would drop this response, such as when its id is not the request's."""
    given = response.get("id")
    if given is None:  # legal for an error about a request that could not be read
        return [] if "error" in response else [Finding("unexpected-shape", "the response has no id")]
    if "result" in response and response.get("error") is not None:
        return [Finding("unexpected-shape", "the response has both a result and an error")]
    asked = ask.parameters.get("id", given) if ask and "method" in ask.parameters else given
    if given != asked:
        return [Finding("id-changed", f"the request's id is {quoted(asked)}, but the response's is {quoted(given)}")]
    return []


def no_response(ask: Ask | None) -> Finding:
    method = ask.parameters.get("method") if ask else None
    return Finding(
        "no-response-to-rpc", f"the stream ended with no response to {quoted(method) if method else 'the request'}"
    )
