"""What the Markdown and HTML exports both show of a recording. The text is not yet sanitised."""

from collections.abc import Iterator
from pathlib import PurePath
from typing import TypeAlias

from msgspec.structs import replace

from ratatoskr.analysis.check.blame import resend_line
from ratatoskr.analysis.check.checker import Checker, Report
from ratatoskr.core import jsontext, units
from ratatoskr.core.records import Note
from ratatoskr.dialects.facts import ToolResult
from ratatoskr.share.export.selection import is_whole, wall_clock
from ratatoskr.timeline.sections import TurnSection, sections
from ratatoskr.timeline.stamped import GrowingText
from ratatoskr.timeline.timeline import Timeline
from ratatoskr.timeline.turn import Turn

_SHOWN_EVENTS = 200
SHOWN_BYTES = 16_000
_ORIGINS = {"live": "recorded live", "proxy": "recorded by proxy", "import": "imported", "synthetic": "synthetic"}


Deltas: TypeAlias = list[tuple[int, str]]  # each stretch of a text, with the position that added it


def name_of(timeline: Timeline) -> str:
    """The file's name without its folder, which may name a person."""
    return PurePath(timeline.reader.name).name


def about(timeline: Timeline, turns: list[Turn]) -> str:
    """One line of counts, date and origin."""
    header = timeline.reader.header
    started = wall_clock(header, 0)
    details = [
        units.counted(len(turns), "turn"),
        units.counted(sum(len(turn.events) for turn in turns), "event"),
        started and f"{started:%Y-%m-%d %H:%M:%S} UTC",
        _ORIGINS.get(header.origin),
        not header.exact and "a changed copy, not the exact bytes",
    ]
    return " · ".join(detail for detail in details if detail)


def findings_of(timeline: Timeline, turns: list[Turn]) -> list[Report]:
    numbers = {turn.number for turn in turns}
    reports = Checker(timeline).reports(timeline.last)
    return [_without_folder(timeline, each) for each in reports if is_whole(timeline, turns) or each.turn in numbers]


def _without_folder(timeline: Timeline, report: Report) -> Report:
    if not (report.blame and report.blame.repair) or report.turn is None:
        return report
    turn, repair = report.turn, report.blame.repair
    here, anywhere = (resend_line(file, turn, repair) for file in (timeline.reader.name, name_of(timeline)))
    return replace(report, advice=report.advice.replace(here, anywhere))


def page_sections(timeline: Timeline, turn: Turn) -> list[tuple[TurnSection, Deltas]]:
    """A turn's sections, each with its text, in order of arrival. An opening turn has its system prompt too."""
    found = list(_earlier(timeline)) if turn.number == 0 else []
    if turn.request.is_parsed:
        position = turn.request.position
        if not turn.continues and (ask := turn.request.parse()) and ask.system:
            found.append((TurnSection("system", position, ask.system), [(position, ask.system)]))
    for section in sections(timeline, turn, timeline.last):
        match section.content:
            case str(text) if text or not section.role:
                found.append((section, [(section.position, text)]))
            case GrowingText() as growing:
                found.append((section, growing.deltas()))
            case ToolResult(result=value):
                found.append((section, [(section.position, jsontext.display(value, indent=2))]))
            case None if not turn.error.at(timeline.last):
                found += _unassembled(timeline, turn)
    return sorted(found, key=lambda pair: pair[0].position)


def _earlier(timeline: Timeline) -> Iterator[tuple[TurnSection, Deltas]]:
    """The messages that a reopened session already held."""
    for position, note in timeline.notes:
        if isinstance(note, Note) and note.kind == "earlier":
            for message in map(jsontext.as_object, jsontext.as_list(note.data)):
                role, text = (jsontext.as_text(message.get(key)) for key in ("role", "text"))
                kind = role if role in ("user", "call", "result") else "assistant"
                yield TurnSection(kind, position, text, "(earlier)"), [(position, text)]


def _shown_text(timeline: Timeline, position: int) -> str:
    """The data of the event or body at `position`, cut to a size that a page can hold."""
    item = timeline.entry(position, SHOWN_BYTES).item
    assert item is not None
    return shortened(item.data, item.end - item.start)


def shortened(data: bytes, size: int) -> str:
    """The start of some data that is `size` bytes in all, as text."""
    text = data[:SHOWN_BYTES].decode("utf-8", "replace")
    if "\0" in text:
        return f"{units.size(size)}, not text"
    return f"{text}… ({units.size(size)} in all)" if size > SHOWN_BYTES else text


def _unassembled(timeline: Timeline, turn: Turn) -> Iterator[tuple[TurnSection, Deltas]]:
    if turn.document is not None:
        yield TurnSection("body", turn.document, None), [(turn.document, _shown_text(timeline, turn.document))]
    elif turn.events and turn.shows_its_events(timeline.last):
        lines = [(at, _shown_text(timeline, at) + "\n") for at in turn.events[:_SHOWN_EVENTS]]
        if (more := len(turn.events) - _SHOWN_EVENTS) > 0:
            lines.append((turn.events[-1], f"and {units.counted(more, 'more event')}"))
        yield TurnSection("events", turn.events[0], None), lines
