"""What a comparison with good runs finds, and the turns that it looks at."""

from typing import Literal

from msgspec import Struct

from ratatoskr.timeline.timeline import Timeline
from ratatoskr.timeline.turn import ToolCall, Turn


class Departure(Struct, frozen=True, kw_only=True):
    """One way in which a run departs from the good ones. The text is not yet sanitised."""

    kind: Literal["input", "action", "omission"]
    case: str = ""
    evidence: str
    turn: Turn
    position: int
    is_sure: bool = True  # otherwise healthy runs often differ in this way too
    tool: str = ""
    pointer: str | None = None  # into the turn's request
    before: str | None = None  # what the good runs have there
    after: str | None = None


def model_turns(timeline: Timeline) -> list[Turn]:
    """Return the application's own turns with a model or an agent, without a gateway's copies of them."""
    last = timeline.last
    conversing = (turn for turn in timeline.turns if turn.lineage and turn.request.held_by != "none")
    return [turn for turn in conversing if not (turn.is_plain_http(last) or turn.forwards)]


def tool_calls(timeline: Timeline) -> list[ToolCall]:
    """Return each call once, in order. A call to an MCP server that a model's call caused is the same call."""
    turns = (turn for turn in timeline.turns if not turn.forwards)
    own = (turn for turn in turns if turn.request.held_by != "none" or turn.caller is None)
    return sorted((call for turn in own for call in turn.calls()), key=lambda call: call.position)
