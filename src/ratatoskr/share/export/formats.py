"""Lists the formats that `ratatoskr export` writes.

To add one, write a module in this package with a function `export(job: ExportJob)`, and add a row to `FORMATS`.
markdown.py is a short example of a text format, and parquet.py of a binary one. A format's module is imported only
when that format is asked for.
"""

from pathlib import Path
from typing import NamedTuple


class ExportFormat(NamedTuple):
    name: str  # as typed after --format
    module: str
    suffixes: tuple[str, ...] = ()  # with one of these, `-o OUT` picks the format
    takes_content: bool = False  # whether --content applies
    takes_endpoint: bool = False  # whether --endpoint applies
    takes_many_files: bool = False  # whether it takes several files, and folders
    writes_traffic: bool = False  # whether it holds HTTP requests, which an agent's log does not have
    refuses_terminal: bool = False  # whether it writes to stdout only if that is a pipe or a file


FORMATS = (
    ExportFormat("recording", "recording", (".zst",)),
    ExportFormat("markdown", "markdown", (".md",)),
    ExportFormat("html", "html", (".html",)),
    ExportFormat("har", "har", (".har",), writes_traffic=True),
    ExportFormat("vcr", "cassette", (".yaml", ".yml"), writes_traffic=True),
    ExportFormat("curl", "curl", (".sh",), writes_traffic=True),
    ExportFormat("otlp", "otlp", takes_content=True, takes_endpoint=True),
    ExportFormat("parquet", "parquet", (".parquet",), takes_content=True, takes_many_files=True, refuses_terminal=True),
)


def format_of(path: Path) -> ExportFormat | None:
    """Return the format that a file's suffix stands for."""
    return next((row for row in FORMATS if path.suffix.lower() in row.suffixes), None)
