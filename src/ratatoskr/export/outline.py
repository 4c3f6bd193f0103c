"""A turn as labelled blocks of text, for the formats that a person reads. The text is not yet sanitised."""

from collections.abc import Iterator
from pathlib import PurePath

from msgspec import Struct

from ratatoskr import jsontext, units
from ratatoskr.check.checker import Checker, Report
from ratatoskr.export.selection import is_whole, wall_clock
from ratatoskr.timeline.timeline import Timeline
from ratatoskr.timeline.turn import Passage, ToolCall, Turn

_SHOWN_EVENTS = 200
_SHOWN_BYTES = 16_000
_ORIGINS = {"live": "recorded live", "proxy": "recorded by proxy", "import": "imported", "synthetic": "synthetic"}


class Section(Struct):
    """`kind` is ours, `name` is recorded text, and each delta has the position that added it."""

    kind: str
    name: str
    position: int
    deltas: list[tuple[int, str]]

    @property
    def text(self) -> str:
        return "".join(text for _, text in self.deltas)


def name_of(timeline: Timeline) -> str:
    """Without its folder, which may name a person."""
    return PurePath(timeline.reader.name).name


def about(timeline: Timeline, turns: list[Turn]) -> str:
    header = timeline.reader.header
    started = wall_clock(header, 0)
    facts = [
        units.counted(len(turns), "turn"),
        units.counted(sum(len(turn.events) for turn in turns), "event"),
        started and f"{started:%Y-%m-%d %H:%M:%S} UTC",
        _ORIGINS.get(header.origin),
        not header.exact and "a changed copy, not the exact bytes",
    ]
    return " · ".join(fact for fact in facts if fact)


def findings_of(timeline: Timeline, turns: list[Turn]) -> list[Report]:
    numbers = {turn.number for turn in turns}
    reports = Checker(timeline).reports(timeline.last)
    return [report for report in reports if is_whole(timeline, turns) or report.turn in numbers]


def title_of(timeline: Timeline, turn: Turn) -> list[str]:
    return list(filter(None, [turn.dialect_at(timeline.last).name, turn.model.at(timeline.last)]))


def blocks(timeline: Timeline, turn: Turn) -> list[Section]:
    found = [*_asked(timeline, turn)]
    for part in turn.parts:
        if isinstance(part, Passage):
            kind = {"text": "assistant", "choice": f"choice {part.choice}"}.get(part.kind, part.kind)
            found.append(Section(kind, "", part.position, part.text.deltas()))
        else:
            found += _call(timeline, part)
    found += [_whole("source", "", at, f"{cited.title} {cited.url}".strip()) for at, cited in turn.citations]
    if error := turn.error.at(timeline.last):
        found.append(_whole("error", "", turn.error[-1][0], error.message))
    elif not turn.parts:
        found += _unassembled(timeline, turn)
    return sorted(found, key=lambda block: block.position)


def _shown_text(timeline: Timeline, position: int) -> str:
    """The data of a span of a body, cut to a size that a page can hold."""
    item = timeline.entry(position, _SHOWN_BYTES).item
    assert item is not None
    return shortened(item.data, item.end - item.start)


def shortened(data: bytes, size: int) -> str:
    text = data[:_SHOWN_BYTES].decode("utf-8", "replace")
    if "\0" in text:
        return f"{units.size(size)}, not text"
    return f"{text}… ({units.size(size)} in all)" if size > _SHOWN_BYTES else text


def _asked(timeline: Timeline, turn: Turn) -> Iterator[Section]:
    for position, asked in turn.asked:
        if not asked.resent and (ask := timeline.ask(turn.streams[0])) and ask.system:
            yield _whole("system", "", position, ask.system)
        for message in asked.new:
            if result := message.result:
                yield _whole("failed" if result.failed else "result", result.name, position, _json(result.result))
            elif message.text:
                yield _whole(message.role, "", position, message.text)


def _call(timeline: Timeline, call: ToolCall) -> Iterator[Section]:
    name = call.name.at(timeline.last) or ""
    yield Section("vendor tool" if call.vendor else "call", name, call.position, call.arguments.deltas())
    for position, result in call.result[-1:]:
        stream = timeline.stream_at(position)
        if stream and stream.turn == call.turn:  # else the next turn shows it, as part of its request
            yield _whole("failed" if result.failed else "result", name, position, _json(result.result))


def _unassembled(timeline: Timeline, turn: Turn) -> Iterator[Section]:
    if turn.document is not None:
        yield _whole("body", "", turn.document, _shown_text(timeline, turn.document))
    elif turn.events and turn.shows_its_events(timeline.last):
        lines = [(at, _shown_text(timeline, at) + "\n") for at in turn.events[:_SHOWN_EVENTS]]
        if (more := len(turn.events) - _SHOWN_EVENTS) > 0:
            lines.append((turn.events[-1], f"and {units.counted(more, 'more event')}"))
        yield Section("events", "", turn.events[0], lines)


def _whole(kind: str, name: str, position: int, text: str) -> Section:
    return Section(kind, name, position, [(position, text)])


def _json(value: jsontext.Json) -> str:
    return jsontext.display(value, indent=2)
