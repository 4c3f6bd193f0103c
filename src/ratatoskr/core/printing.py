"""Lines for a person at a terminal: colour where it is wanted, and aligned columns."""

import os
import re
import shutil
import sys
from collections.abc import Iterable, Iterator, Sequence

import typer
from msgspec import Struct

_WIDTH_IN_A_PIPE = 120
_NARROWEST = 40
_STYLE = re.compile(r"\x1b\[[\d;]*m")


class Terminal(Struct, frozen=True):
    width: int = _WIDTH_IN_A_PIPE
    has_colour: bool = False

    def paint(self, text: str, colour: str | None = None, *, bold: bool = False, dim: bool = False) -> str:
        return typer.style(text, fg=colour, bold=bold or None, dim=dim or None) if self.has_colour else text

    @staticmethod
    def length(text: str) -> int:
        """How many cells some text takes, painted or not."""
        from rich.cells import cell_len  # a plain transcript should not wait for this import

        return cell_len(_STYLE.sub("", text))

    def table(self, rows: Sequence[Sequence[str]], align: str) -> list[str]:
        heading, *lines = columns(rows, align)
        return [self.paint(heading, bold=True), *lines]

    @staticmethod
    def write(lines: Iterable[str]) -> None:
        sys.stdout.writelines(f"{line}\n" for line in lines)
        sys.stdout.flush()  # before anything more is said on stderr


def terminal() -> Terminal:
    if not sys.stdout.isatty():
        return Terminal()
    has_colour = not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    return Terminal(max(shutil.get_terminal_size().columns, _NARROWEST), has_colour)


def columns(rows: Sequence[Sequence[str]], align: str) -> Iterator[str]:
    """Rows of cells, which may be painted, as aligned lines. `align` has `<` (left) or `>` (right) for each column.

    In a row with fewer cells than that, only the first is aligned.
    """
    sizes = [list(map(Terminal.length, row)) for row in rows]
    full = [row for row in sizes if len(row) == len(align)]
    widths = [max(row[at] for row in (full if at else sizes)) for at in range(len(align) if full else 1)]
    for row, row_sizes in zip(rows, sizes, strict=True):
        cells = list(row)
        for at in range(len(row) if len(row) == len(align) else 1):
            padding = " " * (widths[at] - row_sizes[at])
            cells[at] = row[at] + padding if align[at] == "<" else padding + row[at]
        yield "  ".join(cells).rstrip()
