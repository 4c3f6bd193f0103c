"""Divides a turn into the sections that a person reads: messages, passages, calls, results, sources and an error.

`show`, the Markdown and HTML exports, the search index and the dashboard all get a turn's content from `TurnSections`.
They decide only how a section looks and how much of it to show. The text here is not yet sanitised.
"""

from collections.abc import Iterator, Sequence

from msgspec import Struct

from ratatoskr.core import jsontext, units
from ratatoskr.core.records import Note
from ratatoskr.dialects.facts import Citation, ToolResult
from ratatoskr.timeline.timeline import Timeline
from ratatoskr.timeline.turn import Passage, ToolCall, Turn, is_withdrawn


class TurnSection(Struct, kw_only=True):
    kind: str  # the word that labels it, such as "user", "thinking" or "call"
    position: int  # of the entry at which it began
    name: str = ""  # of the tool


class TextSection(TurnSection):
    """Text that arrived whole, such as an error or the system prompt."""

    text: str


class MessageSection(TextSection):
    """A message that the request adds to the conversation. Its kind is its role."""


class SourceSection(TextSection):
    citation: Citation


class ResultSection(TurnSection):
    result: ToolResult
    role: str = ""  # of the request's message that held it; empty if it came in the reply


class PassageSection(TurnSection):
    part: Passage


class CallSection(TurnSection):
    part: ToolCall


class UnassembledSection(TurnSection):
    """Stands for a reply in which no text or call was found, and says which raw entries can be shown instead."""

    events: Sequence[int]  # their positions; only the first `event_count` are to be shown
    event_count: int
    body: int | None  # the position of a body that did not stream, unless the turn's error says what it holds
    has_error: bool

    def first_events(self, most: int) -> Sequence[int]:
        return self.events[: min(self.event_count, most)]

    @property
    def only_has_events(self) -> bool:
        """Whether the events are all that can be shown of the reply, as it has neither a body nor an error."""
        return self.event_count > 0 and self.body is None and not self.has_error


class TurnSections:
    """A turn's sections as they stood at `position`. Iterating gives them in reading order.

    The system prompt is not among them: `SystemPrompts` says what is new in that.

    Nothing here copies the reply's text, and a message or a source is made only when it is asked for. So the
    dashboard can ask anew for every paint, however large the turn is.
    """

    def __init__(self, timeline: Timeline, turn: Turn, position: int) -> None:
        self._timeline, self._turn, self._position = timeline, turn, position
        self.has_request = turn.request_at(position) is not None
        self.message_count = len(turn.request.new_messages) if self.has_request else 0
        self.source_count = turn.citations.count_at(position)

    def __iter__(self) -> Iterator[TurnSection]:
        yield from map(self.message, range(self.message_count))
        if sent := self.sent():
            yield sent
        for section in self.parts():
            yield section
            if isinstance(section, CallSection) and (result := self.result_of(section)):
                yield result
        if unassembled := self.unassembled():
            yield unassembled
        yield from map(self.source, range(self.source_count))
        if error := self.error():
            yield error

    def sent(self) -> TextSection | None:
        """Return the start of a plain HTTP request's body."""
        turn, request = self._turn, self._turn.request
        if not (request.excerpt and turn.lineage.at(self._position)):
            return None
        if "\0" in request.excerpt:
            text = f"{units.size(request.size)}, not text"
        else:
            text = request.excerpt + ("…" if request.size > len(request.excerpt.encode()) else "")
        return TextSection(text, kind="sent", position=turn.lineage[0][0])

    def message(self, index: int) -> MessageSection | ResultSection:
        request = self._turn.request
        message = request.new_messages[index]
        if result := message.result:
            kind = _result_kind(result)
            return ResultSection(result, message.role, kind=kind, position=request.position, name=result.name)
        return MessageSection(message.text, kind=message.role, position=request.position)

    def parts(self) -> list[PassageSection | CallSection]:
        """List the passages and calls of the reply."""
        parts = self._turn.parts_at(self._position)
        return [self._passage(part) if isinstance(part, Passage) else self._call(part) for part in parts]

    def result_of(self, section: CallSection) -> ResultSection | None:
        """Return a call's result, unless it came in a later turn's request, which shows it among its messages."""
        call = section.part
        if (result := call.result.at(self._position)) is None:
            return None
        first_position, _ = call.result[0]
        stream = self._timeline.stream_at(first_position)
        if stream is None or stream.turn != call.turn:
            return None
        position = call.result.position_at(self._position)
        return ResultSection(result, kind=_result_kind(result), position=position, name=section.name)

    def unassembled(self) -> UnassembledSection | None:
        turn, position = self._turn, self._position
        if turn.parts and turn.parts[0].position <= position:
            return None
        has_error = turn.error.at(position) is not None
        return UnassembledSection(
            events=turn.events,
            event_count=turn.event_count(position) if turn.shows_its_events(position) else 0,
            body=None if has_error else turn.body_position(position),
            has_error=has_error,
            kind="unassembled",
            position=turn.position,
        )

    def source(self, index: int) -> SourceSection:
        position, citation = self._turn.citations[index]
        return SourceSection(f"{citation.title} {citation.url}".strip(), citation, kind="source", position=position)

    def error(self) -> TextSection | None:
        if error := self._turn.error.at(self._position):
            return TextSection(error.message, kind="error", position=self._turn.error.position_at(self._position))
        return None

    def _passage(self, passage: Passage) -> PassageSection:
        if is_withdrawn(passage, self._position):
            kind = "withdrawn"
        elif passage.voice:
            kind = passage.voice
        elif passage.kind == "choice":
            kind = f"choice {passage.choice}"
        else:
            kind = "assistant" if passage.kind == "text" else passage.kind
        return PassageSection(passage, kind=kind, position=passage.position)

    def _call(self, call: ToolCall) -> CallSection:
        kind = "vendor tool" if call.vendor else "call"
        if is_withdrawn(call, self._position):
            kind = "withdrawn call"
        return CallSection(call, kind=kind, position=call.position, name=call.name.at(self._position) or "")


def _result_kind(result: ToolResult) -> str:
    return "failed" if result.failed else "result"


def earlier_messages(note: Note, position: int) -> list[TextSection]:
    """List the messages that a reopened session already held. Only a note of the kind "earlier" has any."""
    if note.kind != "earlier":
        return []
    messages = []
    for message in map(jsontext.as_object, jsontext.as_list(note.data)):
        role, text = jsontext.as_text(message.get("role")), jsontext.as_text(message.get("text"))
        kind = role if role in ("user", "call", "result") else "assistant"
        messages.append(TextSection(text, kind=kind, position=position, name="(earlier)"))
    return messages


def count_of(turns: list[Turn], position: int) -> str:
    """Count turns as the totals do, as in "3 turns, 2 other requests"."""
    count = sum(turn.counts_as_a_turn(position) for turn in turns)
    others = f", {units.counted(len(turns) - count, 'other request')}" if count < len(turns) else ""
    return units.counted(count, "turn") + others


def title_of(turn: Turn, position: int) -> list[str]:
    """Return the turn's dialect, its model if it has named one, and what caused it."""
    dialect = "" if turn.is_plain_http(position) else turn.dialect_at(position).name
    return list(filter(None, [dialect, turn.model.at(position), cause_label(turn, position)]))


def cause_label(turn: Turn, position: int) -> str:
    """Say for which call or inbound request a turn was sent. A sub-agent's turn has its thread to say that."""
    lineage = turn.lineage.at(position)
    if lineage is None:
        return ""
    above, inbound = lineage.above, lineage.inbound
    if turn.is_plain_http(position):
        if above is None:
            return "outside any call" if turn.request.record.server_process is None else "to the program's own server"
        if above is not inbound:
            return f"for {lineage.caller.name.at(position) if lineage.caller else 'a call'} in turn {above.number}"
    if inbound is None:
        return ""
    return f"{'forwards' if lineage.is_forwarded else 'serves'} turn {inbound.number}"


def thread_label(timeline: Timeline, turn: Turn, position: int) -> str:
    """Name the turn's thread, if the run has several."""
    lineage = turn.lineage.at(position)
    if lineage is None or not lineage.thread.is_conversation:
        return ""
    return f"thread {lineage.thread.number}" if timeline.has_several_threads(position) else ""
