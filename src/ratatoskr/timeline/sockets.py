"""The messages of each socket, from all of its streams and in their order."""

from collections import defaultdict
from typing import NamedTuple

from ratatoskr.core.records import Sent
from ratatoskr.timeline.entries import Kind
from ratatoskr.timeline.timeline import Timeline


class Passed(NamedTuple):
    t: int | None
    by_client: bool
    binary: bool
    data: bytes


def messages_by_socket(timeline: Timeline) -> dict[int, list[Passed]]:
    found: dict[int, list[Passed]] = defaultdict(list)
    sockets = {number: each.socket for number, each in timeline.streams.items() if each.socket is not None}
    is_split = False
    for position, number in enumerate(timeline.stream_numbers if sockets else ()):
        if number not in sockets:
            continue
        messages, stream = found[sockets[number]], timeline.streams[number]
        if timeline.kinds[position] == Kind.EVENT:
            start, end = timeline.starts[position], timeline.ends[position]
            binary = next(stream.chunks(start, end)).binary
            messages.append(Passed(timeline.time(position), False, binary, stream.body(start, end)))
        elif timeline.kinds[position] == Kind.SENT and isinstance(sent := timeline.entry(position).record, Sent):
            before = messages.pop().data if is_split and messages else b""
            messages.append(Passed(sent.t, True, sent.binary, before + sent.data))
            is_split = sent.more
    return found
