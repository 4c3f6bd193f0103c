"""Scrub response bodies, reading the deltas of each message as the one text that they make."""

import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import accumulate, pairwise

from ratatoskr.redact.fields import Field, fields, has_json
from ratatoskr.redact.scrubbing import Scrubber
from ratatoskr.redact.spelling import Bytes, Joined, Spelled, Twins
from ratatoskr.timeline.entries import Kind
from ratatoskr.timeline.stamped import GrowingText
from ratatoskr.timeline.stream import Stream
from ratatoskr.timeline.timeline import Timeline
from ratatoskr.timeline.turn import Passage, Turn

_SSE_FIELD = re.compile(rb"(?<![^\r\n])(data|event|id|retry): ?([^\r\n]*)")
_SSE_BLOCKS = (Kind.EVENT, Kind.FIELDS, Kind.UNTERMINATED)
_TELLING_LENGTH = 8  # shorter deltas can begin alike by chance
_TELLS_APART = re.compile(r"(?:^|_)(?:index|type)$|^(?:item_id|tool_?[cC]all_?[iI]d|message_?[iI]d)$")


class ScrubbedBody:
    """A stream's bytes, without those that were lost, and the copy that is written over."""

    def __init__(self, stream: Stream) -> None:
        chunks = list(stream.chunks())
        self.original = b"".join(chunk.data for chunk in chunks)
        self.copy = bytearray(self.original)
        self._offsets = [chunk.offset for chunk in chunks]
        self._indexes = list(accumulate((len(chunk.data) for chunk in chunks), initial=0))

    def span(self, start: int, end: int) -> tuple[int, int]:
        chunk = bisect_right(self._offsets, start) - 1
        lost = self._offsets[chunk] - self._indexes[chunk]
        return start - lost, end - lost

    def text(self, start: int, end: int) -> Bytes:
        return Bytes(self.original, self.copy, start, end)


def scrub_bodies(timeline: Timeline, scrubber: Scrubber) -> Iterator[dict[int, bytearray]]:
    """The copies of the bodies by stream, for one turn or side channel at a time."""
    groups: defaultdict[Turn | str, list[int]] = defaultdict(list)
    for position, kind in enumerate(timeline.kinds):
        if kind <= Kind.OVERSIZE and (stream := timeline.stream_at(position)):
            groups[stream.request.role if stream.turn is None else timeline.turns[stream.turn]].append(position)
    for group, positions in groups.items():
        numbers = {timeline.stream_numbers[position] for position in positions}
        bodies = {number: ScrubbedBody(timeline.streams[number]) for number in numbers}
        _scrub_group(_payloads(timeline, positions, bodies, scrubber), group, scrubber)
        yield {number: body.copy for number, body in bodies.items()}


def _payloads(
    timeline: Timeline, positions: list[int], bodies: dict[int, ScrubbedBody], scrubber: Scrubber
) -> dict[int, tuple[str, Spelled]]:
    """The name and data of each item. The lines around an event's data are dealt with here."""
    payloads: dict[int, tuple[str, Spelled]] = {}
    seen: dict[tuple[str, str], Twins] = {}
    for position in positions:
        stream = timeline.streams[timeline.stream_numbers[position]]
        body = bodies[stream.number]
        start, end = body.span(timeline.starts[position], timeline.ends[position])
        if stream.framing != "sse" or timeline.kinds[position] not in _SSE_BLOCKS:
            payloads[position] = ("", body.text(start, end))
            continue
        lines: list[Spelled] = []
        others: dict[bytes, str] = {}
        for match in _SSE_FIELD.finditer(body.original[start:end]):
            value = body.text(start + match.start(2), start + match.end(2))
            if match[1] == b"data":
                lines.append(value)
            else:
                others[match[1]] = value.text
                scrubber.text(value, prose=False)
        data = lines[0] if len(lines) == 1 else Joined(lines, "\n")
        if event_id := others.get(b"id"):
            if twins := seen.get((event_id, data.text)):
                twins.add(data)
                continue
            data = seen[event_id, data.text] = Twins(data)
        payloads[position] = (others.get(b"event", ""), data)
    return payloads


def _scrub_group(payloads: dict[int, tuple[str, Spelled]], group: Turn | str, scrubber: Scrubber) -> None:
    found = {position: list(fields(data)) for position, (_, data) in payloads.items() if has_json(data.text)}
    claimed: set[int] = set()  # the ids of the strings that are deltas of an assembled text
    assembled = [_thread(texts, found, claimed) for texts in _growing_texts(group)] if isinstance(group, Turn) else []
    # Later writes win, so the surest reading of the bytes goes last.
    for parts in _lookalike_threads(payloads, found):
        if len({part.text for part in parts}) > 1 and not all(id(part) in claimed for part in parts):
            scrubber.text(_as_one(parts), prose=False)
    for position, (_, data) in payloads.items():
        if position in found:
            scrubber.json(data, (field for field in found[position] if id(field.spelled) not in claimed))
        else:
            scrubber.text(data)
    for parts in filter(None, assembled):
        scrubber.text(_as_one(parts, varied=scrubber.prose), depth=1)


def _as_one(deltas: list[Spelled], *, varied: bool = False) -> Spelled:
    """Most servers send what is new. A faulty one sends all so far each time, and the copy must do the same."""
    deltas = [delta for delta in deltas if delta.text]
    extending = sum(after.text.startswith(before.text) for before, after in pairwise(deltas))
    if 2 * extending < len(deltas) or all(len(delta.text) < _TELLING_LENGTH for delta in deltas):
        return Joined(deltas)
    chains = [Twins(deltas[0], varied=varied)]
    for delta in deltas[1:]:
        if delta.text.startswith(chains[-1].text):
            chains[-1].add(delta)
        else:
            chains.append(Twins(delta, varied=varied))
    return Joined(chains)


def _growing_texts(turn: Turn) -> Iterable[list[GrowingText]]:
    texts: defaultdict[object, list[GrowingText]] = defaultdict(list)
    for part in turn.parts:
        if isinstance(part, Passage):
            texts[part.kind, part.choice].append(part.text)
        else:
            texts[part].append(part.arguments)
    return texts.values()


def _thread(texts: list[GrowingText], found: dict[int, list[Field]], claimed: set[int]) -> list[Spelled]:
    """The strings that the dialect took a text's deltas from."""
    parts = []
    for text in texts:
        for position, delta in text.deltas():
            strings = [
                field
                for field in found.get(position, ())
                if field.kind == "string" and id(field.spelled) not in claimed and _is_delta(field.spelled.text, delta)
            ]
            # A delta may happen to equal its event's role or id.
            if field := min(strings, key=lambda field: field.name in ("role", "type", "id", "name"), default=None):
                parts.append(field.spelled)
                claimed.add(id(field.spelled))
    return parts


def _is_delta(string: str, delta: str) -> bool:
    """A dialect moves half of a surrogate pair to the delta that has the other half."""
    if string == delta:
        return True
    rejoined = bool(string) and "\udc00" <= string[0] <= "\udfff"
    held = bool(string) and "\ud800" <= string[-1] <= "\udbff"
    return (rejoined or held) and string[rejoined : len(string) - held] == delta[rejoined:]


def _lookalike_threads(
    payloads: dict[int, tuple[str, Spelled]], found: dict[int, list[Field]]
) -> Iterable[list[Spelled]]:
    """Strings at the same place in events of the same kind, for what no dialect assembles."""
    threads: defaultdict[object, list[Spelled]] = defaultdict(list)
    for position, (name, data) in payloads.items():
        if position not in found:
            threads[name].append(data)
            continue
        values = [field for field in found[position] if field.kind != "key"]
        kind = (name, *(field.spelled.text for field in values if _TELLS_APART.search(field.name)))
        for field in values:
            if field.kind == "string":
                threads[kind, field.path].append(field.spelled)
    return threads.values()
