"""A screen line: runs of sanitised text, each with a role for its style and its offset in the source."""

from collections.abc import Callable, Iterable, Iterator, Sequence

from msgspec import Struct
from rich.cells import cell_len, get_character_cell_size

from ratatoskr.safetext import safe, safe_line
from ratatoskr.timeline.stamped import GrowingText

DECORATION = -1
_TAB = "    "
_LONGEST_HUNG = 1000  # a longer line may be laid out in pieces, which know nothing of its indent


class StyledText(Struct, frozen=True, gc=False):
    text: str
    role: str = ""  # names in the palette, separated by spaces
    offset: int = DECORATION


class Line(Struct):
    runs: Sequence[StyledText] = ()
    fill: str = ""  # a role for the whole width
    source: GrowingText | None = None  # what the runs' offsets count in
    target: int | None = None  # the position that a click goes to
    action: Callable[[], None] | None = None  # or what a click does

    def offset_at(self, column: int) -> int | None:
        """The source offset of the character at or just before a column."""
        found, x = None, 0
        for run in self.runs:
            for index, character in enumerate(run.text):
                if x > column and found is not None:
                    return found
                if run.offset != DECORATION:
                    found = run.offset + index
                x += get_character_cell_size(character)
        return found


def label(text: str, role: str = "", limit: int | None = None) -> StyledText:
    """Any text as one run on one line."""
    return StyledText(safe_line(text, limit), role)


def runs_of(text: str, role: str = "", offset: int = DECORATION) -> list[StyledText]:
    """One line of source as runs, with its tabs widened."""
    text = safe(text)
    if "\t" not in text:
        return [StyledText(text, role, offset)] if text else []
    runs = []
    for index, part in enumerate(text.split("\t")):
        runs += [StyledText(_TAB, role)] if index else []
        runs += [StyledText(part, role, offset)] if part else []
        offset += 0 if offset == DECORATION else len(part) + 1
    return runs


def width_of(runs: Iterable[StyledText]) -> int:
    return sum(cell_len(run.text) for run in runs)


def fitted(text: str, width: int, *, right: bool = False) -> str:
    """Sanitised, and padded or cut to exactly `width` cells."""
    text = safe_line(text[: 2 * width + 1])
    if cell_len(text) > width:
        text = text[: _fitting(text, 0, width - 1)] + "…" if width > 1 else ""
    padding = " " * (width - cell_len(text))
    return padding + text if right else text + padding


def _fitting(text: str, start: int, width: int) -> int:
    """Where the longest stretch from `start` that fits `width` cells ends."""
    end = min(start + width, len(text))
    if text[start:end].isascii():
        return end
    while end > start + 1 and (excess := cell_len(text[start:end]) - width) > 0:
        end = max(end - (excess + 1) // 2, start + 1)
    return end


def row_starts(text: str, width: int, *, at_words: bool = True) -> list[int]:
    """Where each row begins. A row depends only on the text from its start, so wrapping can resume at any row."""
    starts, at, width = [0], 0, max(width, 1)
    while (end := _fitting(text, at, width)) < len(text):
        space = text.rfind(" ", at + 1, end + 1) if at_words else -1
        at = space + 1 if space >= 0 else end
        if at < len(text):
            starts.append(at)
    return starts


def cut(runs: Sequence[StyledText], starts: Sequence[int]) -> Iterator[list[StyledText]]:
    """Split runs at character counts; the first of `starts` is 0."""
    row: list[StyledText] = []
    at, following = 0, 1
    for run in runs:
        taken = 0
        while following < len(starts) and starts[following] < at + len(run.text):
            row += _part(run, taken, starts[following] - at)
            yield row
            row, taken, following = [], starts[following] - at, following + 1
        row += _part(run, taken, len(run.text))
        at += len(run.text)
    yield row


def _part(run: StyledText, start: int, end: int) -> list[StyledText]:
    if end - start == len(run.text):
        return [run]
    offset = DECORATION if run.offset == DECORATION else run.offset + start
    return [StyledText(run.text[start:end], run.role, offset)] if end > start else []


def wrap(
    runs: Sequence[StyledText],
    width: int,
    first: Sequence[StyledText] = (),
    rest: Sequence[StyledText] | None = None,
    at_words: bool = True,
) -> list[Line]:
    """Rows that begin with `first` and then with `rest`, which is as wide and defaults to spaces."""
    indent = width_of(first)
    rest = [StyledText(" " * indent)] if rest is None else rest
    starts = row_starts("".join(run.text for run in runs), width - indent, at_words=at_words)
    return [Line([*(rest if index else first), *row]) for index, row in enumerate(cut(runs, starts))]


def hanging(runs: Sequence[StyledText], width: int) -> list[Line]:
    """A line of indented code, whose further rows stay to the right of its indent."""
    text = "".join(run.text for run in runs)
    indent = len(text) - len(text.lstrip(" "))
    if not 0 < indent < width // 2 or len(text) > _LONGEST_HUNG or cell_len(text) <= width:
        return wrap(runs, width)
    first = row_starts(text[indent:], width - indent)[1:2]
    if not first:
        return wrap(runs, width)
    head, tail = cut(runs, [0, indent + first[0]])
    return [Line(head), *wrap(tail, width, [StyledText(" " * (indent + 2))])]


def with_facts(
    runs: Sequence[StyledText], facts: Iterable[str], width: int, first: Sequence[StyledText] = ()
) -> list[Line]:
    """`runs · fact · fact`, broken between facts rather than inside one."""
    lines, indent = wrap(runs, width, first), [StyledText(" " * width_of(first))]
    for fact in facts:
        run = label(fact, "muted", 300)
        joined = [*lines[-1].runs, StyledText(" · ", "muted"), run]
        if width_of(joined) <= width:
            lines[-1].runs = joined
        else:
            lines += wrap([run], width, indent)
    return lines


def paragraph(text: str, width: int, role: str = "", first: Sequence[StyledText] = ()) -> list[Line]:
    """A short text of any number of lines, hanging from `first`."""
    hanging = [StyledText(" " * width_of(first))]
    return [
        line
        for index, part in enumerate(text.split("\n"))
        for line in wrap(runs_of(part, role), width, hanging if index else first)
    ]


def with_role(runs: Sequence[StyledText], start: int, end: int, role: str) -> list[StyledText]:
    """Add a role to the characters from `start` to `end` of the joined runs."""
    parts = cut(runs, [0, start, end])
    before, inside, after = (next(parts, []) for _ in range(3))
    return [*before, *(StyledText(run.text, f"{run.role} {role}", run.offset) for run in inside), *after]
