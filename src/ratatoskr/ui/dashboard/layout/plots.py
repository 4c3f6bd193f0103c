"""Small plots in block characters."""

import math
from collections.abc import Sequence

_EIGHTHS = " ▁▂▃▄▅▆▇█"


def sparkline(values: Sequence[float], low: float, high: float) -> str:
    return "".join(_EIGHTHS[1 + round((value - low) / ((high - low) or 1) * 7)] for value in values)


def columns(counts: Sequence[int], rows: int) -> list[str]:
    """A bar chart, top row first. Any count above zero shows."""
    most = max(counts, default=0) or 1
    heights = [math.ceil(count / most * rows * 8) for count in counts]
    return ["".join(_EIGHTHS[min(max(height - 8 * row, 0), 8)] for height in heights) for row in reversed(range(rows))]


def span_bar(start: float, end: float, width: int) -> str:
    """A bar between two fractions of `width`, at least one cell long."""
    first = min(max(round(start * width), 0), width - 1)
    return (" " * first + "■" * max(min(round(end * width), width) - first, 1)).ljust(width)
