"""Put back the line ends that a saved body has lost."""

import re
from collections.abc import Iterator

from ratatoskr.core import jsontext
from ratatoskr.core.wire.sse import BOM
from ratatoskr.recording.importers.conversion import Blocks, Conversion

_FIELDS_ONLY = re.compile(rb"(?:(?:data|event|id|retry)?:[^\r\n]*+\r?\n)++")
_DATA_LINE = re.compile(rb"^(data: ?)([^\r\n]*+)(?:\r?\n){0,2}", re.MULTILINE)


def with_line_ends(blocks: Blocks, conversion: Conversion) -> Blocks:
    """Only for a body with no head, which has probably been through an editor or a clipboard."""
    start = blocks.peek().removeprefix(BOM).strip()
    if start.startswith(b"{") and b"\n" not in start and b"}\r{" in start:
        conversion.warn("its lines end in CR alone, which no NDJSON client accepts, and were read as if in LF")
        return Blocks(block.replace(b"\r", b"\n") for block in blocks)
    lines = start[: start.rfind(b"\n") + 1]
    first = _DATA_LINE.search(lines)
    is_run_together = first and _FIELDS_ONLY.fullmatch(lines) and _DATA_LINE.search(start, first.end())
    if first and is_run_together and isinstance(jsontext.loads_or(first[2]), dict):
        text = "no blank line parts its events: they were lost in pasting, or never sent. Each data line is read as one"
        conversion.remark(text, 0, "warning", "blank-lines")
        return Blocks(_DATA_LINE.sub(rb"\1\2\n\n", lines) for lines in _whole_lines(blocks))
    return blocks


def _whole_lines(blocks: Blocks) -> Iterator[bytes]:
    blocks.read(len(BOM) * (blocks.peek(len(BOM)) == BOM))
    held: list[bytes] = []
    for block in blocks:
        lines, newline, rest = block.rpartition(b"\n")
        if newline:
            yield b"".join([*held, lines, newline])
            held = []
        held.append(rest)
    yield b"".join(held)
