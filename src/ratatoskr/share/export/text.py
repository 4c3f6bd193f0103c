"""The conversation as plain text for a terminal."""

from collections.abc import Iterator
from textwrap import indent

from ratatoskr.core import jsontext, units
from ratatoskr.core.safetext import safe, safe_line
from ratatoskr.timeline.describe import describe_request, turn_summary
from ratatoskr.timeline.sections import (
    CallSection,
    PassageSection,
    ResultSection,
    TextSection,
    TurnSections,
    UnassembledSection,
    thread_label,
    title_of,
)
from ratatoskr.timeline.timeline import Timeline
from ratatoskr.timeline.turn import Turn

_SHOWN_EVENTS = 200
_SHOWN_CHARACTERS = 2000


def transcript(timeline: Timeline, turns: list[Turn], position: int) -> Iterator[str]:
    """Yield the lines that `show` prints: these turns as they stood at `position`."""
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
    for section in TurnSections(timeline, turn, position):
        match section:
            case TextSection(text=text):
                yield _labelled(section.kind, text)
            case PassageSection(part=passage):
                yield _labelled(section.kind, passage.text.at(position))
            case CallSection(kind="withdrawn call", part=call):
                yield _labelled(section.kind, call.arguments.at(position))
            case CallSection(part=call):
                yield _labelled(section.kind, f"{section.name} {call.arguments.at(position)}".strip())
            case ResultSection(result=result, role=role):
                text = jsontext.display(result.result)
                yield _labelled(role, text) if role else _labelled(section.kind, _shortened(text))
            case UnassembledSection():
                yield from _unassembled(timeline, turn, section)
    yield safe_line(" · ".join([turn.status_at(position), *turn_summary(timeline, turn, position)]))


def _unassembled(timeline: Timeline, turn: Turn, section: UnassembledSection) -> Iterator[str]:
    for position in section.first_events(_SHOWN_EVENTS):
        if item := timeline.entry(position, 4 * _SHOWN_CHARACTERS).item:
            yield _labelled(safe_line(item.name, 40) or "event", _shortened(item.text))
    if (more := section.event_count - _SHOWN_EVENTS) > 0:
        yield f"  and {units.counted(more, 'more event')}; `ratatoskr events` prints them all"
    if section.body is not None and (item := timeline.entry(section.body, 4 * _SHOWN_CHARACTERS).item):
        is_binary = b"\0" in item.data or turn.streams[-1].undecoded
        text = f"{units.size(item.end - item.start)}, not text" if is_binary else _shortened(item.text)
        yield _labelled("body", text)


def _shortened(text: str) -> str:
    return text.rstrip() if len(text) <= _SHOWN_CHARACTERS else f"{text[:_SHOWN_CHARACTERS]}… (cut short here)"


def _labelled(label: str, text: str) -> str:
    if "\n" not in text:
        return f"  {label}: {text}"
    return f"  {label}:\n{indent(safe(text), '    ')}"
