"""Draws data as lines of text: small plots, and a tree of JSON."""

import math
from collections.abc import Iterator, Sequence
from itertools import islice

from ratatoskr.core import jsontext
from ratatoskr.core.jsontext import Json
from ratatoskr.ui.dashboard.layout.lines import Fragment, Line, label, wrap

_EIGHTHS = " ▁▂▃▄▅▆▇█"
_MOST_LINES = 2000
_LONGEST_VALUE = 1000


def sparkline(values: Sequence[float], low: float, high: float) -> str:
    return "".join(_EIGHTHS[1 + round((value - low) / ((high - low) or 1) * 7)] for value in values)


def columns(counts: Sequence[int], rows: int) -> list[str]:
    """Draw a bar chart, top row first. Any count above zero shows."""
    most = max(counts, default=0) or 1
    heights = [math.ceil(count / most * rows * 8) for count in counts]
    return ["".join(_EIGHTHS[min(max(height - 8 * row, 0), 8)] for height in heights) for row in reversed(range(rows))]


def span_bar(start: float, end: float, width: int) -> str:
    """Draw a bar between two fractions of `width`. It is at least one cell long."""
    first = min(max(round(start * width), 0), width - 1)
    return (" " * first + "■" * max(min(round(end * width), width) - first, 1)).ljust(width)


def _scalar(value: Json) -> Fragment:
    is_number = not isinstance(value, str | dict | list)
    return label(jsontext.display(value), "number" if is_number else "", _LONGEST_VALUE)


def one_line(value: Json) -> list[Fragment]:
    if not isinstance(value, dict) or not value:
        return [_scalar(value)]
    return [
        fragment
        for key, inner in value.items()
        for fragment in (label(f"{key}=", "muted", 80), _scalar(inner), Fragment(" "))
    ][:-1]


def tree(value: Json, width: int) -> list[Line]:
    """Lay out any JSON for reading rather than for copying."""
    lines = list(islice(_lines(value, width, ""), _MOST_LINES + 1))
    if len(lines) > _MOST_LINES:
        lines[-1] = Line([Fragment("… the Event pane has the rest", "muted")])
    return lines


def _is_flat(value: Json) -> bool:
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return not any(isinstance(member, dict | list) for member in inner)


def _lines(value: Json, width: int, indent: str) -> Iterator[Line]:
    deeper = indent + "  " if len(indent) < width // 2 else indent
    if isinstance(value, dict) and value:
        for key, inner in value.items():
            if inner and (isinstance(inner, dict) or not _is_flat(inner)):
                yield Line([label(f"{indent}{key}", "name", width)])
                yield from _lines(inner, width, deeper)
            else:
                yield from wrap(
                    [label(f"{key} ", "name", 80), _scalar(inner)], width, [Fragment(indent)], [Fragment(indent)]
                )
    elif isinstance(value, list) and value:
        for inner in value:
            if _is_flat(inner):
                yield from wrap(one_line(inner), width, [Fragment(f"{indent}• ", "muted")])
            else:
                first, *rest = islice(_lines(inner, width, indent + "  "), _MOST_LINES)
                text = first.fragments[0].text[len(indent) + 2 :]
                yield Line(
                    [Fragment(f"{indent}• ", "muted"), Fragment(text, first.fragments[0].role), *first.fragments[1:]]
                )
                yield from rest
    else:
        yield from wrap([_scalar(value)], width, [Fragment(indent)])
