"""Say which line of the project a part of a request came from.

This reads only the places that were stored when the run ended (`analysis/sources` finds them). It never opens a file
that a recording names.

A place quotes the stretch of a request's text that was found at its line. The places of one text are stored once, and
serve every text that holds the same stretches. So a prompt that differs only in its clock is not searched for again.

    timeline.program.sources.of_element(turn.request.element(0), offset=120)
    # Frame(file="agent.py", line=16, text='PROMPT = "You are ..."')
"""

from collections import Counter
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from ratatoskr.core.records import Frame, SourcePlace
from ratatoskr.dialects.elements import Element, tool_of

_FARTHEST = 200  # characters between a value that was filled in and a stretch of its template
_SHARE_TO_FIT = 0.75  # of what the places quote. Masking may have changed the rest


class SourceView(Struct, frozen=True):
    """A line of the project. `file` is relative to the folder in which the command started."""

    file: str
    line: int


class _Quoted(NamedTuple):
    """Where a text holds the quote of a place."""

    start: int
    end: int
    place: SourcePlace


def source_view(source: Frame | None) -> SourceView | None:
    return SourceView(source.file, source.line) if source else None


def describe_source(source: Frame) -> str:
    return f"{source.file}:{source.line}"


class Sources:
    """The stored places of one recording. It is false if there are none."""

    def __init__(self) -> None:
        self._lines: dict[tuple[str, int], str] = {}
        self._tools: dict[str, list[SourcePlace]] = {}
        self._texts: dict[tuple[int | None, str], list[SourcePlace]] = {}  # by the stream and pointer of each text
        self._sizes = Counter[tuple[int | None, str]]()  # of each text's quotes

    def __len__(self) -> int:
        return len(self._lines)

    def add(self, place: SourcePlace) -> None:
        self._lines[place.file, place.line] = place.text
        if place.tool:
            self._tools.setdefault(place.tool, []).append(place)
        elif place.quote:
            self._texts.setdefault((place.stream, place.pointer), []).append(place)
            self._sizes[place.stream, place.pointer] += len(place.quote)

    def of_element(self, element: Element, offset: int | None = None) -> Frame | None:
        """Return the line that defines a tool, or that a prompt starts at.

        With `offset`, return the line that holds that character of the prompt. For a value that was filled in, it is
        the line of the template around it.
        """
        if element.kind == "tool":
            return self.of_tool(element.name, tool_of(element).description)
        if element.kind not in ("system", "text") or element.role == "assistant" or not isinstance(element.value, str):
            return None
        quoted = self._quoted_in(element.value, element.pointer)
        if not quoted:
            return None
        return _frame_of(quoted[0].place) if offset is None else _nearest(quoted, element.value, offset)

    def of_tool(self, name: str, description: str | None = None) -> Frame | None:
        """Return the line that defines a tool. Two agents' tools of one name are told apart by their descriptions."""
        places = self._tools.get(name, [])
        lines = {_frame_of(place) for place in places if description is None or description.startswith(place.quote)}
        return lines.pop() if len(lines) == 1 else None

    def with_text(self, frame: Frame) -> Frame:
        """Add the text of its line to a frame that came without it."""
        return frame if frame.text else replace(frame, text=self._lines.get((frame.file, frame.line), ""))

    def _quoted_in(self, text: str, pointer: str) -> list[_Quoted]:
        """Return the places that fit a text best. Those of another pointer must account for half of it."""
        best: list[_Quoted] = []
        most = 0
        for (stream, own_pointer), places in self._texts.items():
            size = self._sizes[stream, own_pointer]
            if size <= most or (own_pointer != pointer and not size <= len(text) <= 2 * size):
                continue
            quoted = _find_in_order(places, text)
            found = sum(end - start for start, end, _ in quoted)
            if found > most and found >= _SHARE_TO_FIT * size:
                best, most = quoted, found
        return best


def _find_in_order(places: list[SourcePlace], text: str) -> list[_Quoted]:
    quoted, end = [], 0
    for place in places:
        if (start := text.find(place.quote, end)) >= 0:
            end = start + len(place.quote)
            quoted.append(_Quoted(start, end, place))
    return quoted


def _nearest(quoted: list[_Quoted], text: str, offset: int) -> Frame | None:
    """Prefer a stretch on the same line of the text as the offset, and then the one that comes before it."""
    before = next((stretch for stretch in reversed(quoted) if stretch.start <= offset < stretch.end + _FARTHEST), None)
    after = next((stretch for stretch in quoted if offset < stretch.start < offset + _FARTHEST), None)
    if before and "\n" not in text[before.end : offset]:
        return _frame_of(before.place)
    if after and "\n" not in text[offset : after.start]:
        return _frame_of(after.place)
    stretch = before or after
    return _frame_of(stretch.place) if stretch else None


def _frame_of(place: SourcePlace) -> Frame:
    return Frame(place.file, place.line, text=place.text)
