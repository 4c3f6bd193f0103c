"""What rules need to know of requests. A body is read only when it holds something that none before it did."""

from ratatoskr.dialects.demands import PARAMETERS, Demands, demands_of
from ratatoskr.dialects.elements import Element
from ratatoskr.timeline.digests import Digest
from ratatoskr.timeline.timeline import Timeline
from ratatoskr.timeline.turn import Turn


class RequestFacts:
    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        self._demands: dict[frozenset[tuple[str, int]], Demands] = {frozenset(): Demands()}
        self._tools: dict[Digest, Element] = {}

    def demands(self, turn: Turn) -> Demands:
        parameters = turn.context.parameters if turn.context else {}
        key = frozenset(each for each in parameters.items() if each[0] in PARAMETERS)
        if key not in self._demands:
            self._demands[key] = demands_of(self._timeline.digested(turn).ask.parameters)
        return self._demands[key]

    @staticmethod
    def tools(turn: Turn) -> dict[str, Digest]:
        """The tools on offer, by name."""
        return {
            each.name: each for each in (turn.context.preamble.digests() if turn.context else ()) if each.kind == "tool"
        }

    def definition(self, turn: Turn, tool: Digest) -> Element:
        """Its pointer is that of the first request that was asked about."""
        if tool not in self._tools:
            request = self._timeline.digested(turn)
            self._tools |= {
                each: request.element(at) for at, each in enumerate(request.preamble) if each.kind == "tool"
            }
        return self._tools[tool]

    def pointer(self, turn: Turn, tool: Digest) -> str:
        request = self._timeline.digested(turn)
        return request.element(request.preamble.index(tool)).pointer
