"""The credentials that replies repeated, read from where the recorder's notes point."""

from collections.abc import Iterator

from ratatoskr.core.credentials.found import JSON_ESCAPE, PERCENT_ESCAPE, decoded
from ratatoskr.core.credentials.known import LONGEST_SPELLING, KnownValues
from ratatoskr.core.jsontext import as_count, as_object
from ratatoskr.core.records import Gap, Note
from ratatoskr.core.wire.eventstream import laid_open, resealed
from ratatoskr.recording.echoes import HidingReader, Patch
from ratatoskr.recording.upgrade import ECHO_SEARCH_BYTES, guess_echoed_keys
from ratatoskr.timeline.stream import Stream
from ratatoskr.timeline.timeline import Timeline


def echoed_keys(timeline: Timeline) -> set[str]:
    return {key for _, note in timeline.notes for key in keys_noted(timeline, note)}


def reader_without_echoes(timeline: Timeline) -> HidingReader | None:
    """A reader of the same recording that hides each echoed key, if there is any."""
    if not (keys := echoed_keys(timeline)):
        return None
    known = KnownValues(len(keys))
    for key in keys:
        known.add(key)
    return HidingReader(
        timeline.reader, {number: _patches(stream, known) for number, stream in timeline.streams.items()}
    )


def _patches(stream: Stream, known: KnownValues) -> list[Patch]:
    if stream.framing == "event-stream":  # its content may be in base64, and is under a checksum
        text = bytearray(laid_open(frames := stream.body()))
        for start, end, _ in (echoes := list(known.find(bytes(text)))):
            text[start:end] = _cover(end - start)
        return [(0, resealed(frames, text))] if echoes else []
    found, tail = set(), b""
    for chunk in stream.chunks():
        seen, base = tail + chunk.data, chunk.offset - len(tail)
        found |= {(base + start, _cover(end - start)) for start, end, _ in known.find(seen)}
        tail = seen[-known.longest :]
    return sorted(found)


def _cover(size: int) -> bytes:
    return b"[masked]".ljust(size, b"*")[:size]


def keys_noted(timeline: Timeline, note: Note | Gap) -> Iterator[str]:
    """Yield the key that a `key-echoed` note points at, as it is spelled there and with its escapes undone."""
    if not isinstance(note, Note) or note.kind != "key-echoed" or note.stream not in timeline.streams:
        return
    stream, place = timeline.streams[note.stream], as_object(note.data)
    start, size = as_count(place.get("offset")), as_count(place.get("size"))
    if start is not None and size is not None and start >= 0 and 0 < size <= 8 * LONGEST_SPELLING:
        is_framed = stream.framing == "event-stream"
        data = laid_open(stream.body())[start : start + size] if is_framed else stream.body(start, start + size)
        spelled = data.decode("utf-8", "replace")
        yield from filter(None, {spelled, decoded(spelled, JSON_ESCAPE), decoded(spelled, PERCENT_ESCAPE)})
    elif stream.failed:
        yield from guess_echoed_keys(stream.body(0, ECHO_SEARCH_BYTES))
