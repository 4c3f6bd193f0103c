"""Work out what the records of older files do not say. This is the only code that parses a record's English."""

import re

from ratatoskr.core.jsontext import as_count, as_object
from ratatoskr.core.records import Close, Note

# The words that version 0.1.0 wrote, which can never change.
_DIED = "the recorder stopped without closing the file"
_INJECTED = re.compile(r"(?:injected |(?=cutting the connection))(cut|[a-z]+)")

ECHO_SEARCH_BYTES = 64 * 1024
_TOKEN = r'(?<![\w+/=-])(?<![iI]d":")(?<![iI]d": ")[\w+/-]{16,200}+=*+(?![\w+/-])'


def upgrade(record: Close | Note) -> None:
    """Change `record` in place to what would be written today."""
    if isinstance(record, Close):
        if record.reason == _DIED:
            record.how = "died"
    elif record.kind == "fault" and record.data is None and (fault := _INJECTED.match(record.text)):
        record.data = fault[1]


def span_of_old_note(note: Note) -> list[tuple[int, int]]:
    """A `key-echoed` note used to give one offset and size, and only for the first place that held its key."""
    offset, size = (as_count(as_object(note.data).get(name)) for name in ("offset", "size"))
    return [(offset, size)] if offset is not None and size is not None and offset >= 0 and size > 0 else []


def guess_echoed_keys(error_body: bytes) -> list[str]:
    """The oldest `key-echoed` notes do not say where the key is. So return every random token in the body but ids."""
    from ratatoskr.core.credentials.names import is_generated  # its patterns would slow every start

    return list(filter(is_generated, re.findall(_TOKEN, error_body.decode("latin-1"), re.ASCII)))
