"""Follow JSON-RPC 2.0 over a stream, as MCP and A2A use it."""

import re
from collections.abc import Callable

from ratatoskr.core.jsontext import Json, JsonObject, as_list, as_object, as_text, display, dumps, loads_or
from ratatoskr.core.pointer import pick
from ratatoskr.dialects.elements import ParsedRequest
from ratatoskr.dialects.facts import Finding
from ratatoskr.dialects.fields import without
from ratatoskr.dialects.grammar import quoted
from ratatoskr.dialects.sockets import TurnAssignment, TurnFinder

_PROGRESS_TOKEN = "/params/_meta/progressToken"
_SUBSCRIPTION = "/params/_meta/io.modelcontextprotocol~1subscriptionId"
_SERVERS_METHODS = ("sampling/", "elicitation/", "roots/", "ping")
_CLIENTS_NOTIFICATIONS = ("notifications/initialized", "notifications/cancelled", "notifications/roots/list_changed")
_SETUP = re.compile(r"initialize|notifications/initialized|server/discover|ping|[\w/]+/list")
_MESSAGE_LINE = re.compile(rb"(?m)^(data: ?)?(\{.*\})(?=\r?$)")


def is_rpc(value: JsonObject) -> bool:
    return value.get("jsonrpc") == "2.0"


def may_be_rpc(body: bytes) -> bool:
    """Tell without parsing whether a body could be JSON-RPC. All members but one are short, and so near its ends."""
    return b'"jsonrpc"' in body[:1024] + body[-1024:]


def is_response(value: JsonObject) -> bool:
    return "method" not in value and ("result" in value or "error" in value)


def sets_up_a_session(body: bytes) -> bool:
    """Tell whether a client's message only opens a session or asks what the server offers, and so changes nothing."""
    return may_be_rpc(body) and bool(_SETUP.fullmatch(str(as_object(loads_or(body)).get("method"))))


def parameters_of(request: JsonObject, *read: str) -> JsonObject:
    """Return a `ParsedRequest`'s parameters: the method, the id, and the params but for those `read` elsewhere."""
    params = without(as_object(request.get("params")), *read)
    return without(request, "jsonrpc", "params") | ({"params": params} if params else {})


def check_response(response: JsonObject, request: ParsedRequest | None) -> list[Finding]:
    """Return a finding if a client would drop this response, such as when its id is not the request's."""
    given = response.get("id")
    if request and "method" in request.parameters and "id" not in request.parameters:
        return [Finding("unexpected-shape", "the server answers a notification, which must get no response")]
    if given is None:  # legal for an error about a request that could not be read
        return [] if "error" in response else [Finding("unexpected-shape", "the response has no id")]
    if "result" in response and "error" in response:
        return [
            Finding("unexpected-shape", f"the response has both a result and an error, {quoted(response['error'])}")
        ]
    asked = request.parameters.get("id", given) if request and "method" in request.parameters else given
    if given != asked:
        return [Finding("id-changed", f"the request's id is {quoted(asked)}, but the response's is {quoted(given)}")]
    return []


def no_response(request: ParsedRequest | None) -> Finding:
    method = request.parameters.get("method") if request else None
    return Finding(
        "no-response-to-rpc", f"the stream ended with no response to {quoted(method) if method else 'the request'}"
    )


def is_message(value: Json) -> bool:
    """Tell whether it is a request, a notification, a response or a batch of them."""
    return all(
        is_rpc(message) and ("method" in message or is_response(message))
        for message in map(as_object, as_list(value) or [value])
    )


def unnumbered(request: Json) -> Json:
    """Return a request without its id and progress token, which only count the client's requests."""
    if not (isinstance(request, dict) and is_rpc(request) and "method" in request):
        return request
    if pick(request, _PROGRESS_TOKEN) is not None:
        request = request | {
            "params": request["params"] | {"_meta": without(request["params"]["_meta"], "progressToken")}
        }
    return without(request, "id")


def renumbering(recorded: bytes, got: bytes) -> Callable[[bytes], bytes] | None:
    """Return what fits the lines of a reply to a request that has another id than the recorded one, if it has."""
    if not may_be_rpc(got):
        return None
    (old_id, old_token), (new_id, new_token) = (
        (as_object(value).get("id"), pick(value, _PROGRESS_TOKEN)) for value in map(loads_or, (recorded, got))
    )

    def renumbered(line: re.Match[bytes]) -> bytes:
        message = as_object(loads_or(line[2]))
        if is_response(message) and message.get("id") == old_id:
            message["id"] = new_id
        elif old_token is not None and pick(message, "/params/progressToken") == old_token:
            message["params"]["progressToken"] = new_token
        else:
            return line[0]
        return (line[1] or b"") + dumps(message, compact=True).encode()

    return None if (old_id, old_token) == (new_id, new_token) else lambda data: _MESSAGE_LINE.sub(renumbered, data)


def refusal(request: bytes, why: str) -> bytes:
    error = {"code": -32603, "message": why}  # an internal error
    return dumps({"jsonrpc": "2.0", "id": as_object(loads_or(request)).get("id"), "error": error}).encode()


def is_clients_request(message: JsonObject) -> bool:
    """Either side may send a ping, so that does not count."""
    method = as_text(message.get("method"))
    return is_rpc(message) and "id" in message and bool(method) and not method.startswith(_SERVERS_METHODS)


class Sides:
    """Tells who sent each message in a log that has both sides of a session."""

    def __init__(self) -> None:
        self._asked_of_client: set[str] = set()  # the ids of the server's requests that have no response yet

    def is_from_client(self, message: JsonObject) -> bool:
        call_id = display(message.get("id"))
        if is_response(message):
            was_asked = call_id in self._asked_of_client
            self._asked_of_client.discard(call_id)
            return was_asked
        if is_clients_request(message) or message.get("method") in _CLIENTS_NOTIFICATIONS:
            return True
        if "id" in message:
            self._asked_of_client.add(call_id)
        return False


class RpcTurns(TurnFinder):
    """A client's request and its response are a turn. What the server says between goes with the latest request."""

    has_terminal_events = True

    def __init__(self) -> None:
        super().__init__()
        self._waiting: dict[str, tuple[int, Json]] = {}  # by id: the turn, and its progress token
        self._listening: dict[str, int] = {}  # by id, the turns of subscriptions, which get only their own news

    def sent(self, value: Json) -> TurnAssignment | None:
        message = as_object(value)
        if message.get("method") == "subscriptions/listen" and "id" in message:
            self._listening[display(message["id"])] = turn = next(self.numbers)
            return TurnAssignment(turn, value)
        if "method" in message and "id" in message:
            self._waiting[display(message["id"])] = (turn := next(self.numbers)), pick(message, _PROGRESS_TOKEN)
            return TurnAssignment(turn, value)
        is_cancel = message.get("method") == "notifications/cancelled"
        return self._end(display(pick(message, "/params/requestId"))) if is_cancel else None

    def _end(self, call_id: str) -> TurnAssignment | None:
        if call_id in self._listening:
            return TurnAssignment(self._listening.pop(call_id), ends=True)
        waiting = self._waiting.pop(call_id, None)
        return waiting and TurnAssignment(waiting[0], ends=True)

    def received(self, value: Json) -> TurnAssignment | None:
        if not (isinstance(value, dict) and is_message(value)):
            return None
        if is_response(value):
            return self._end(display(value.get("id")))
        if (subscription := display(pick(value, _SUBSCRIPTION))) in self._listening:
            return TurnAssignment(self._listening[subscription], lingers=True)
        token = pick(value, "/params/progressToken")
        return next(
            (TurnAssignment(turn) for turn, own in reversed(self._waiting.values()) if token in (None, own)), None
        )
