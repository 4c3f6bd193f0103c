"""What passages and tool calls have in common."""

from ratatoskr.timeline.stamped import GrowingText
from ratatoskr.timeline.turn import Part, Passage


def text_of(part: Part) -> GrowingText:
    return part.text if isinstance(part, Passage) else part.arguments
