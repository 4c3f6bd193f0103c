"""A turn as labelled sections, for whatever shows it to a person. The text is not yet sanitised."""

from collections.abc import Iterator

from msgspec import Struct

from ratatoskr.dialects.facts import Citation, ToolResult
from ratatoskr.timeline.stamped import GrowingText
from ratatoskr.timeline.timeline import Timeline
from ratatoskr.timeline.turn import Passage, ToolCall, Turn, is_withdrawn


class TurnSection(Struct):
    """A message, passage, call, result, source or error. With no `content`, it stands for a reply that has no parts."""

    kind: str
    position: int
    content: str | GrowingText | ToolResult | None
    name: str = ""  # of the tool
    role: str = ""  # of the message, if the request held it


def sections(timeline: Timeline, turn: Turn, position: int) -> Iterator[TurnSection]:
    """What was known at `position`: the request's new messages, the reply's parts, its sources, and its error."""
    if request := turn.request_at(position):
        at = request.position
        for message in request.new_messages:
            if result := message.result:
                yield TurnSection("failed" if result.failed else "result", at, result, result.name, message.role)
            else:
                yield TurnSection(message.role, at, message.text, role=message.role)
    for part in (parts := turn.parts_at(position)):
        if isinstance(part, Passage):
            yield TurnSection(passage_label(part, position), part.position, part.text)
            continue
        name = part.name.at(position) or ""
        kind = "withdrawn call" if is_withdrawn(part, position) else "vendor tool" if part.vendor else "call"
        yield TurnSection(kind, part.position, part.arguments, name)
        if result := result_in_reply(timeline, part, position):
            yield TurnSection("failed" if result.failed else "result", part.result.position_at(position), result, name)
    if not parts:
        yield TurnSection("unassembled", turn.position, None)
    yield from (TurnSection("source", at, citation_text(citation)) for at, citation in turn.citations.upto(position))
    if error := turn.error.at(position):
        yield TurnSection("error", turn.error.position_at(position), error.message)


def title_of(turn: Turn, position: int) -> list[str]:
    """The turn's dialect, and its model if it has named one."""
    return list(filter(None, [turn.dialect_at(position).name, turn.model.at(position)]))


def thread_label(timeline: Timeline, turn: Turn, position: int) -> str:
    """Empty unless the run has several threads."""
    lineage = turn.lineage.at(position)
    return f"thread {lineage.thread.number}" if lineage and timeline.has_several_threads(position) else ""


def passage_label(passage: Passage, position: int) -> str:
    if is_withdrawn(passage, position):
        return "withdrawn"
    return passage.voice or {"text": "assistant", "choice": f"choice {passage.choice}"}.get(passage.kind, passage.kind)


def result_in_reply(timeline: Timeline, call: ToolCall, position: int) -> ToolResult | None:
    """The call's result, unless it came in a later turn's request, which shows it among its messages."""
    stream = timeline.stream_at(call.result[0][0]) if call.result else None
    return call.result.at(position) if stream and stream.turn == call.turn else None


def citation_text(citation: Citation) -> str:
    return f"{citation.title} {citation.url}".strip()
