"""Open whatever a command's FILE names."""

import os
import sys
from collections.abc import Callable
from pathlib import Path

from ratatoskr.importers.heads import HeadSplitter
from ratatoskr.recording import store
from ratatoskr.recording.packing import in_temporary_file
from ratatoskr.recording.reader import NotARecording, Reader
from ratatoskr.recording.records import Close, Header, Record, Request


def open_source(source: str | os.PathLike[str], progress: Callable[[float], None] = lambda fraction: None) -> Reader:
    """A recording, `last`, `-`, or another tool's file, converted on the way."""
    if source == "-":
        return _bare(sys.stdin.buffer.read(), "stdin")
    path = store.last() if source == "last" else Path(source)
    try:
        return Reader.open(path)
    except NotARecording:
        return _bare(path.read_bytes(), str(path))


def _bare(body: bytes, name: str) -> Reader:
    splitter = HeadSplitter()
    records: list[Record] = [Request(None, 0), *splitter.feed(None, body), *splitter.close(None)]
    records.append(Close(None, 0, "unknown"))
    return in_temporary_file(Header(origin="import"), records, name)
