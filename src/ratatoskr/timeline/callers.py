"""Find the tool call that started a sub-agent, or that a call to a tool's server carries out."""

from collections import deque
from collections.abc import Iterator

from ratatoskr.core import jsontext
from ratatoskr.core.pointer import leaves
from ratatoskr.dialects.elements import Element
from ratatoskr.timeline.digests import DISTINCTIVE, DigestedRequest, digest_of
from ratatoskr.timeline.turn import ToolCall

_MAX_RUNNING = 2048  # calls that are never answered would otherwise pile up


class Callers:
    """The calls that have no result yet."""

    def __init__(self) -> None:
        self._running: deque[ToolCall] = deque(maxlen=_MAX_RUNNING)
        self._texts: dict[ToolCall, list[str]] = {}
        self._relayed: set[ToolCall] = set()

    def add(self, call: ToolCall, *, is_relayed: bool) -> None:
        """A call `is_relayed` if it is a client's request to a tool's server, and not a model's."""
        if not call.vendor:
            self._running.append(call)
            if is_relayed:
                self._relayed.add(call)

    def of(self, request: DigestedRequest, position: int) -> ToolCall | None:
        """Of the calls that fit best, the first that has started nothing yet."""
        elements = request.elements if self._prune() else []
        invoked = next((each for each in elements if each.kind == "call" and each.role == "user"), None)
        prompts = [each.value for each in elements if each.kind in ("text", "system") and each.role != "assistant"]
        fits = (
            (_is_same_call(call, invoked, position) if invoked else self._overlap(call, prompts, position), call)
            for call in self._running
            if not (invoked and call in self._relayed)
        )
        size, call = max(fits, key=lambda fit: (fit[0], not fit[1].started), default=(0, None))
        return call if size else None

    def _prune(self) -> bool:
        self._running = deque((call for call in self._running if not call.result), _MAX_RUNNING)
        self._texts = {call: self._texts[call] for call in self._running if call in self._texts}
        self._relayed.intersection_update(self._running)
        return bool(self._running)

    def _overlap(self, call: ToolCall, prompts: list[str], position: int) -> int:
        """How much of the call's arguments the prompts hold, if that is long or is most of one prompt."""
        texts = self._texts.get(call) or list(_texts_in(call.arguments.at(position)))
        if call.ended is not None:
            self._texts[call] = texts
        found = ((sum(len(text) for text in texts if text in prompt), len(prompt)) for prompt in prompts)
        return sum(size for size, whole in found if size >= DISTINCTIVE or 2 * size >= whole)


def _texts_in(arguments: str) -> Iterator[str]:
    """Each string of the arguments, and all of them as JSON, which some frameworks pass on as it is."""
    texts = (value for _, value in leaves(jsontext.loads_or(arguments)) if isinstance(value, str))
    return (text.strip() for text in (*texts, arguments) if len(text.strip()) > 2)


def _is_same_call(call: ToolCall, invoked: Element, position: int) -> int:
    """Clients put the server's name before a tool's, as in `mcp__tides__get`."""
    if not (invoked.name and (call.name.at(position) or "").endswith(invoked.name)):
        return 0
    asked = Element("", "call", invoked.role, call.arguments.at(position), name=invoked.name)
    return 1 + (digest_of(asked).meaning == digest_of(invoked).meaning)
