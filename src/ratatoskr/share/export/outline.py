"""Gathers what the Markdown and HTML exports both show of a recording. The text is not yet sanitised."""

from collections.abc import Iterator
from pathlib import PurePath
from typing import TypeAlias

from ratatoskr.analysis.check.answer import as_one_answer
from ratatoskr.analysis.check.checker import Checker
from ratatoskr.analysis.check.findings import Finding
from ratatoskr.core import jsontext, units
from ratatoskr.core.records import Note
from ratatoskr.share.export.selection import is_whole, wall_clock
from ratatoskr.timeline.outcome import status_of
from ratatoskr.timeline.sections import (
    CallSection,
    MessageSection,
    PassageSection,
    ResultSection,
    TextSection,
    TurnSection,
    TurnSections,
    UnassembledSection,
    count_of,
    earlier_messages,
)
from ratatoskr.timeline.system_prompts import SystemPrompts, SystemSection
from ratatoskr.timeline.timeline import Timeline
from ratatoskr.timeline.turn import Turn, text_of

_SHOWN_EVENTS = 200
_LONGEST_UNFOLDED_PROMPT = 400
SHOWN_BYTES = 16_000
_ORIGINS = {"live": "recorded live", "proxy": "recorded by proxy", "import": "imported", "synthetic": "synthetic"}


Deltas: TypeAlias = list[tuple[int, str]]  # each stretch of a text, with the position that added it


def name_of(timeline: Timeline) -> str:
    """Return the file's name without its folder, which may name a person."""
    return PurePath(timeline.reader.name).name


def about(timeline: Timeline, turns: list[Turn]) -> str:
    """Give the counts, the date and the origin in one line."""
    header = timeline.reader.header
    started, status = wall_clock(header, 0), status_of(timeline.program, timeline.last)
    details = [
        count_of(turns, timeline.last),
        units.counted(sum(len(turn.events) for turn in turns), "event"),
        status in ("crashed", "failed") and f"the program {status}",
        started and f"{started:%Y-%m-%d %H:%M:%S} UTC",
        _ORIGINS.get(header.origin),
        f"rebuilt from {header.log}" if header.log else not header.exact and "a changed copy, not the exact bytes",
    ]
    return " · ".join(detail for detail in details if detail)


def findings_of(timeline: Timeline, turns: list[Turn], checker: Checker) -> list[Finding]:
    """List the findings as `check` does, with each cause before its consequences."""
    if is_whole(timeline, turns):
        return as_one_answer(timeline, checker.reports(timeline.last))
    numbers = {turn.number for turn in turns}
    return as_one_answer(timeline, checker.reports_of_each_turn(), keep=lambda finding: finding.turn in numbers)


def sections_by_turn(timeline: Timeline, turns: list[Turn]) -> Iterator[tuple[Turn, list[tuple[TurnSection, Deltas]]]]:
    """Give each turn with its sections. A system prompt is given once, and after that only its changes."""
    prompts = SystemPrompts()
    return ((turn, _sections(timeline, turn, prompts)) for turn in turns)


def is_folded(section: TurnSection) -> bool:
    """A long system prompt is shown only when the reader opens it."""
    return isinstance(section, SystemSection) and len(section.text) > _LONGEST_UNFOLDED_PROMPT


def _sections(timeline: Timeline, turn: Turn, prompts: SystemPrompts) -> list[tuple[TurnSection, Deltas]]:
    """List a turn's sections with their text, in order of arrival."""
    sections = TurnSections(timeline, turn, timeline.last)
    opening: list[TextSection] = []
    if turn.number == 0:
        for position, note in timeline.notes:
            if isinstance(note, Note):
                opening += earlier_messages(note, position)
    opening += prompts.news_in(turn, timeline.last)
    found: list[tuple[TurnSection, Deltas]] = []
    for section in [*opening, *sections]:
        match section:
            case MessageSection(text=""):
                pass
            case TextSection(text=text):
                found.append((section, [(section.position, text)]))
            case PassageSection() | CallSection():
                found.append((section, text_of(section.part).deltas()))
            case ResultSection(result=result):
                found.append((section, [(section.position, jsontext.display(result.result, indent=2))]))
            case UnassembledSection():
                found += _unassembled(timeline, section)
    return sorted(found, key=lambda pair: pair[0].position)


def _shown_text(timeline: Timeline, position: int) -> str:
    """Return the data of the event or body at `position`, cut to a size that a page can hold."""
    item = timeline.entry(position, SHOWN_BYTES).item
    assert item is not None
    return shortened(item.data, item.end - item.start)


def shortened(data: bytes, size: int) -> str:
    """Decode the start of some data that is `size` bytes in all."""
    text = data[:SHOWN_BYTES].decode("utf-8", "replace")
    if "\0" in text:
        return f"{units.size(size)}, not text"
    return f"{text}… ({units.size(size)} in all)" if size > SHOWN_BYTES else text


def _unassembled(timeline: Timeline, section: UnassembledSection) -> Iterator[tuple[TurnSection, Deltas]]:
    if (body := section.body) is not None:
        yield TurnSection(kind="body", position=body), [(body, _shown_text(timeline, body))]
    elif section.only_has_events:
        lines = [(at, _shown_text(timeline, at) + "\n") for at in section.first_events(_SHOWN_EVENTS)]
        if (more := section.event_count - _SHOWN_EVENTS) > 0:
            lines.append((section.events[-1], f"and {units.counted(more, 'more event')}"))
        yield TurnSection(kind="events", position=section.events[0]), lines
