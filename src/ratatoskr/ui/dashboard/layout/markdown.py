"""Markdown, a line at a time, as chat clients show it: a newline breaks the line, and HTML stays text."""

import re
from collections.abc import Sequence
from functools import cache
from typing import TYPE_CHECKING

from msgspec import Struct

from ratatoskr.ui.dashboard.layout.lines import DECORATION, Fragment, Line, fragments_of, width_of, wrap

if TYPE_CHECKING:
    from markdown_it import MarkdownIt

_HAS_MARKUP = re.compile(r"[*_`\[\\&~<]")
_BLOCK = re.compile(
    r"(?P<quote>(?: {0,3}> ?){0,8})(?:(?P<heading> {0,3}#{1,6} +)|(?P<indent> {0,24})(?P<marker>[-*+] |\d{1,9}[.)] )?)"
)
_RULE = re.compile(r" {0,3}([-*_])(?: *\1){2,} *")
_TABLE_RULE = re.compile(r"[ |:]*-[ |:-]*")
_CELL = re.compile(r"\|((?:[^|\\]|\\.)*)")
_EMPHASIS = {"strong": "bold", "em": "italic", "s": "strike", "link": "link"}
_NARROWEST_COLUMN = 4


class Margin(Struct, frozen=True):
    """What stands before a line's first row and before its later rows."""

    first: tuple[Fragment, ...] = ()
    rest: tuple[Fragment, ...] = ()
    role: str = ""


@cache
def _parser() -> "MarkdownIt":
    from markdown_it import MarkdownIt

    return MarkdownIt("commonmark", {"html": False}).enable("strikethrough")


def inline(text: str, offset: int, role: str = "") -> list[Fragment]:
    """Style the emphasis, code and links of a line that starts at `offset` in its source."""
    if not _HAS_MARKUP.search(text):
        return fragments_of(text, role, offset)
    fragments: list[Fragment] = []
    roles, links, at = [role], [], 0
    for token in _parser().parseInline(text)[0].children or ():
        if token.nesting > 0:
            roles.append(f"{roles[-1]} {_EMPHASIS.get(token.type.removesuffix('_open'), '')}")
            if token.type == "link_open":
                links.append(str(token.attrs["href"]))
        elif token.nesting < 0:
            roles.pop()
            if token.type == "link_close":
                fragments += _address(links.pop(), fragments)
        elif token.type == "image":
            fragments += fragments_of(f"[image: {token.content}] ({token.attrs['src']})", "muted")
        elif content := token.content or ("\r" if token.type.endswith("break") else ""):
            start = max(text.find(content, at), at)  # it is not found if it held an escape or an entity
            shown_role = f"{roles[-1]} code" if token.type == "code_inline" else roles[-1]
            fragments += fragments_of(content, shown_role, offset + start)
            at = min(start + len(content), len(text))
    return fragments


def _address(address: str, before: list[Fragment]) -> list[Fragment]:
    """A link's address follows its text, unless the text is the address."""
    text = before[-1].text if before else ""
    return [] if address == text else fragments_of(f" ({address})", "muted")


def margin_of(line: str, offset: int) -> tuple[Margin, int]:
    """Return the margin for a line's quote, heading or list marker, and how many characters those take up."""
    match = _BLOCK.match(line)
    assert match  # every part is optional
    quote = (Fragment("▎ " * match["quote"].count(">"), "muted"),) if match["quote"] else ()
    if match["heading"]:
        return Margin(quote, quote, "heading"), match.end()
    marker = match["marker"] or ""
    shown = Fragment(match["indent"] + ("• " if len(marker) == 2 else marker), "accent", offset + match.start("indent"))
    return Margin((*quote, shown), (*quote, Fragment(" " * len(shown.text))), "italic" if quote else ""), match.end()


def prose_line(line: str, offset: int, width: int, margin: Margin | None = None) -> list[Line]:
    """Lay out a line that starts at `offset` in its source. Pass `margin` for the rest of a line begun earlier."""
    if margin:
        return wrap(inline(line, offset, margin.role), width, margin.rest, margin.rest)
    if _RULE.fullmatch(line):
        return [Line([Fragment("─" * width, "faint")])]
    margin, taken = margin_of(line, offset)
    return wrap(inline(line[taken:], offset + taken, margin.role), width, margin.first, margin.rest)


def is_table_row(line: str) -> bool:
    return line.lstrip(" ").startswith("|") and line.count("|") > 1


def table(rows: Sequence[tuple[str, int]], width: int) -> list[Line]:
    """Lay out a table, from its source lines and their offsets."""
    is_rule = [bool(_TABLE_RULE.fullmatch(text)) for text, _ in rows]
    grid = [
        [] if is_rule[index] else _cells(text, offset, "bold" if is_rule[index + 1 : index + 2] == [True] else "")
        for index, (text, offset) in enumerate(rows)
    ]
    widths = _column_widths(grid, width)
    if not widths:
        return [line for text, offset in rows for line in wrap(fragments_of(text, "", offset), width)]
    rule = Line([Fragment("─┼─".join("─" * size for size in widths), "faint")])
    lines = []
    for index, row in enumerate(grid):
        lines += [rule] if is_rule[index] else _row(row, widths)
    return lines


def _column_widths(grid: list[list[list[Fragment]]], width: int) -> list[int]:
    """Narrow the widest columns until the table fits. Return no widths if it cannot fit."""
    count = max(map(len, grid))
    room = width - 3 * (count - 1)
    if room < count * _NARROWEST_COLUMN:
        return []
    widths = [max(width_of(row[column]) for row in grid if column < len(row)) or 1 for column in range(count)]
    while (excess := sum(widths) - room) > 0:
        widest = widths.index(max(widths))
        widths[widest] -= max(min(excess, widths[widest] // 8), 1)
    return widths


def _cells(text: str, offset: int, role: str) -> list[list[Fragment]]:
    cells = [
        inline(match[1].strip(), offset + match.end() - len(match[1].lstrip()), role)
        for match in _CELL.finditer(text.rstrip())
    ]
    return cells if cells[-1] else cells[:-1]


def _row(cells: list[list[Fragment]], widths: list[int]) -> list[Line]:
    columns = [wrap(cells[index] if index < len(cells) else [], size) for index, size in enumerate(widths)]
    lines = []
    for depth in range(max(map(len, columns))):
        fragments: list[Fragment] = []
        for column, size in zip(columns, widths, strict=True):
            shown = column[depth].fragments if depth < len(column) else ()
            # A row may end in the space that it broke at, one past its width.
            fragments += [*shown, Fragment(" " * (size + 1 - width_of(shown)), "", DECORATION), Fragment("│ ", "faint")]
        lines.append(Line(fragments[:-2]))
    return lines
