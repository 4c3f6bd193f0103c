"""Work out what the records of older files do not say. This is the only code that parses a record's English."""

import re

from ratatoskr.core.records import Close, Note

# The words that version 0.1.0 wrote, which can never change.
_DIED = "the recorder stopped without closing the file"
_INJECTED = re.compile(r"(?:injected |(?=cutting the connection))(cut|[a-z]+)")


def upgrade(record: Close | Note) -> None:
    """Change `record` in place to what would be written today."""
    if isinstance(record, Close):
        if record.reason == _DIED:
            record.how = "died"
    elif record.kind == "fault" and record.data is None and (fault := _INJECTED.match(record.text)):
        record.data = fault[1]
