"""Responses over a WebSocket, and a history that the server holds."""

from collections import defaultdict, deque
from collections.abc import Iterable, Sequence

from ratatoskr.core.jsontext import Json, JsonObject, as_list, as_object, as_text
from ratatoskr.dialects.fields import objects, without
from ratatoskr.dialects.replies import user_message
from ratatoskr.dialects.sockets import Belonging, TurnFinder

_LAST_EVENTS = ("error", *(f"response.{end}" for end in ("completed", "incomplete", "failed", "cancelled", "done")))
_NOT_OF_A_RESPONSE = ("response.content_part_buffer", "response.steer", "response.inject")
_PREVIOUS = "previous_response_id"


def is_socket_request(value: JsonObject) -> bool:
    """Realtime has a message of this type too, which holds neither of these."""
    return value.get("type") == "response.create" and ("model" in value or "input" in value)


def socket_turns(value: JsonObject) -> TurnFinder | None:
    return ResponsesTurns() if is_socket_request(value) else None


class ResponsesTurns(TurnFinder):
    """The requests of one lane are answered in order."""

    has_terminal_events = True

    def __init__(self) -> None:
        super().__init__()
        self._lanes: dict[str, deque[int]] = defaultdict(deque)

    def sent(self, value: Json) -> Belonging | None:
        if as_object(value).get("type") != "response.create":
            return None
        self._lanes[as_text(value.get("stream_id"))].append(turn := next(self.numbers))
        return Belonging(turn, value)

    def received(self, value: Json) -> Belonging | None:
        event = as_object(value)
        kind, lane = as_text(event.get("type")), self._lanes[as_text(event.get("stream_id"))]
        if not lane and kind in ("response.created", "error"):
            lane.append(next(self.numbers))
        is_aside = kind.startswith(_NOT_OF_A_RESPONSE) or not kind.startswith(("response.", "error"))
        if not lane or (kind and is_aside):
            return None
        return Belonging(lane.popleft(), ends=True) if kind in _LAST_EVENTS else Belonging(lane[0])


def unchained(request: JsonObject, earlier: Iterable[tuple[JsonObject, Sequence[JsonObject]]]) -> JsonObject:
    for asked, events in earlier:
        responses = [
            as_object(event.get("response", event)) for event in events if "response" in event or "id" in event
        ]
        if responses and request.get(_PREVIOUS) and responses[-1].get("id") == request[_PREVIOUS]:
            streamed = [event.get("item") for event in events if event.get("type") == "response.output_item.done"]
            output = streamed or objects(responses[-1].get("output"))
            before = {_PREVIOUS: asked[_PREVIOUS]} if asked.get(_PREVIOUS) else {}
            request = without(request, _PREVIOUS) | before | {"input": [*_input(asked), *output, *_input(request)]}
    return request


def _input(request: JsonObject) -> list[Json]:
    given = request.get("input")
    return [user_message(given)] if isinstance(given, str) else as_list(given)
