"""The conversation as plain text for a terminal."""

from collections.abc import Iterator
from textwrap import indent

from ratatoskr.core import jsontext, units
from ratatoskr.core.safetext import safe, safe_line
from ratatoskr.dialects.facts import ToolResult
from ratatoskr.timeline.describe import describe_request, turn_summary
from ratatoskr.timeline.sections import sections, thread_label, title_of
from ratatoskr.timeline.stamped import GrowingText
from ratatoskr.timeline.timeline import Timeline
from ratatoskr.timeline.turn import Turn

_SHOWN_EVENTS = 200
_SHOWN_CHARACTERS = 2000


def transcript(timeline: Timeline, turns: list[Turn], position: int) -> Iterator[str]:
    """The lines that `show` prints: these turns as they stood at `position`."""
    if not turns:
        yield "no turns"
    for turn in turns:
        if turn is not turns[0]:
            yield ""
        yield from map(safe, _turn(timeline, turn, position))


def _turn(timeline: Timeline, turn: Turn, position: int) -> Iterator[str]:
    request = turn.request.record
    thread = thread_label(timeline, turn, position)
    title = [f"turn {turn.number}", thread, *title_of(turn, position), request.method and describe_request(request)]
    yield safe_line(" · ".join(filter(None, title)))
    for section in sections(timeline, turn, position):
        match section.content:
            case str(text):
                yield _labelled(section.kind, text)
            case GrowingText() as growing if section.kind in ("call", "vendor tool"):
                yield _labelled(section.kind, f"{section.name} {growing.at(position)}".strip())
            case GrowingText() as growing:
                yield _labelled(section.kind, growing.at(position))
            case ToolResult(result=value):
                text = jsontext.display(value)
                yield _labelled(section.role, text) if section.role else _labelled(section.kind, _shortened(text))
            case None:
                yield from _unassembled(timeline, turn, position)
    yield safe_line(" · ".join([turn.status_at(position), *turn_summary(timeline, turn, position)]))


def _unassembled(timeline: Timeline, turn: Turn, position: int) -> Iterator[str]:
    """The raw events or body of a reply in which no text or call was found."""
    count = turn.event_count(position)
    if turn.shows_its_events(position):
        for at in turn.events[: min(count, _SHOWN_EVENTS)]:
            if item := timeline.entry(at, 4 * _SHOWN_CHARACTERS).item:
                yield _labelled(safe_line(item.name, 40) or "event", _shortened(item.text))
        if count > _SHOWN_EVENTS:
            yield f"  and {units.counted(count - _SHOWN_EVENTS, 'more event')}; `ratatoskr events` prints them all"
    body = turn.body_position(position)
    if not turn.error.at(position) and body is not None and (item := timeline.entry(body, 4 * _SHOWN_CHARACTERS).item):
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
