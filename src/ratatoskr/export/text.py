"""The conversation as plain text for a terminal."""

from collections.abc import Iterator
from textwrap import indent

from ratatoskr import jsontext, units
from ratatoskr.safetext import safe, safe_line
from ratatoskr.timeline.describe import describe_request, turn_summary
from ratatoskr.timeline.timeline import Timeline
from ratatoskr.timeline.turn import Passage, ToolCall, Turn

_SHOWN_EVENTS = 200
_SHOWN_CHARACTERS = 2000


def transcript(timeline: Timeline, position: int) -> Iterator[str]:
    turns = timeline.turns[: timeline.turn_count(position)]
    if not turns:
        yield "no turns"
    for turn in turns:
        if turn.number:
            yield ""
        yield from map(safe, _turn(timeline, turn, position))


def _turn(timeline: Timeline, turn: Turn, position: int) -> Iterator[str]:
    request = turn.streams[0].request
    title = [f"turn {turn.number}", turn.dialect_at(position).name, turn.model.at(position)]
    yield safe_line(" · ".join(filter(None, [*title, request.method and describe_request(request)])))
    if asked := turn.asked.at(position):
        for message in asked.new:
            result = message.result
            yield _labelled(message.role, jsontext.display(result.result) if result else message.text)
    parts = turn.parts_at(position)
    for part in parts:
        yield from _passage(part, position) if isinstance(part, Passage) else _call(timeline, part, position)
    error = turn.error.at(position)
    if not parts:
        yield from _unassembled(timeline, turn, position, with_body=error is None)
    for _, citation in turn.citations.upto(position):
        yield _labelled("source", f"{citation.title} {citation.url}".strip())
    if error:
        yield _labelled("error", error.message)
    yield safe_line(" · ".join([turn.status_at(position), *turn_summary(timeline, turn, position)]))


def _passage(passage: Passage, position: int) -> Iterator[str]:
    labels = {"text": "assistant", "choice": f"choice {passage.choice}"}
    yield _labelled(labels.get(passage.kind, passage.kind), passage.text.at(position))


def _call(timeline: Timeline, call: ToolCall, position: int) -> Iterator[str]:
    view = call.view(position)
    yield _labelled("vendor tool" if call.vendor else "call", f"{view.name} {view.arguments_raw}".strip())
    stream = timeline.stream_at(call.result[0][0]) if call.result.at(position) else None
    if stream and stream.turn == call.turn:  # else the next turn shows it, as part of its request
        yield _labelled("failed" if view.failed else "result", _shortened(jsontext.display(view.result)))


def _unassembled(timeline: Timeline, turn: Turn, position: int, *, with_body: bool) -> Iterator[str]:
    """With nothing assembled, the events or the body are all there is to show."""
    count = turn.event_count(position)
    if turn.shows_its_events(position):
        for at in turn.events[: min(count, _SHOWN_EVENTS)]:
            if item := timeline.entry(at, 4 * _SHOWN_CHARACTERS).item:
                yield _labelled(safe_line(item.name, 40) or "event", _shortened(item.text))
        if count > _SHOWN_EVENTS:
            yield f"  and {units.counted(count - _SHOWN_EVENTS, 'more event')}; `ratatoskr events` prints them all"
    body = turn.body_position(position)
    if with_body and body is not None and (item := timeline.entry(body, 4 * _SHOWN_CHARACTERS).item):
        is_binary = b"\0" in item.data or turn.streams[-1].undecoded
        yield _labelled(
            "body", f"{units.size(item.end - item.start)}, not text" if is_binary else _shortened(item.text)
        )


def _shortened(text: str) -> str:
    return text.rstrip() if len(text) <= _SHOWN_CHARACTERS else f"{text[:_SHOWN_CHARACTERS]}… (cut short here)"


def _labelled(label: str, text: str) -> str:
    if "\n" not in text:
        return f"  {label}: {text}"
    return f"  {label}:\n{indent(safe(text), '    ')}"
