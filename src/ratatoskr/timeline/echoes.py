"""The credentials that replies repeated, read from where the recorder's notes point."""

import re
from collections.abc import Iterator

from ratatoskr.credentials.found import JSON_ESCAPE, PERCENT_ESCAPE, decoded
from ratatoskr.credentials.known import LONGEST_SPELLING, KnownValues
from ratatoskr.credentials.names import is_generated
from ratatoskr.jsontext import as_count, as_object
from ratatoskr.recording.echoes import HidingReader
from ratatoskr.recording.records import Gap, Note
from ratatoskr.timeline.timeline import Timeline

_SEARCHED_BYTES = 64 * 1024
_TOKEN = re.compile(r'(?<![\w+/=-])(?<![iI]d":")(?<![iI]d": ")[\w+/-]{16,200}+=*+(?![\w+/-])', re.ASCII)


def echoed_keys(timeline: Timeline) -> set[str]:
    return {key for _, note in timeline.notes for key in keys_noted(timeline, note)}


def reader_without_echoes(timeline: Timeline) -> HidingReader | None:
    """A reader of the same recording that hides each echoed key, if there is any."""
    if not (keys := echoed_keys(timeline)):
        return None
    known = KnownValues(len(keys))
    for key in keys:
        known.add(key)
    spans = {}
    for number, stream in timeline.streams.items():
        found, tail = set(), b""
        for chunk in stream.chunks():
            seen, base = tail + chunk.data, chunk.offset - len(tail)
            found |= {(base + start, base + end) for start, end, _ in known.find(seen)}
            tail = seen[-known.longest :]
        spans[number] = sorted(found)
    return HidingReader(timeline.reader, spans)


def keys_noted(timeline: Timeline, note: Note | Gap) -> Iterator[str]:
    """The key that a `key-echoed` note points at. A note with no place gives each random token in an error's body."""
    if not isinstance(note, Note) or note.kind != "key-echoed" or note.stream not in timeline.streams:
        return
    stream, place = timeline.streams[note.stream], as_object(note.data)
    start, size = as_count(place.get("offset")), as_count(place.get("size"))
    if start is not None and size is not None and start >= 0 and 0 < size <= 8 * LONGEST_SPELLING:
        spelled = stream.body(start, start + size).decode("utf-8", "replace")
        yield from filter(None, {spelled, decoded(spelled, JSON_ESCAPE), decoded(spelled, PERCENT_ESCAPE)})
    elif stream.failed:
        yield from filter(is_generated, _TOKEN.findall(stream.body(0, _SEARCHED_BYTES).decode("latin-1")))
