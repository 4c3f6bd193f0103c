"""Import a conversation that was written down, such as an agent's session or a trace.

`dialects/logs` knows the formats. This file finds the JSON values in a file, however it was saved, and turns the
replies that were read from them into records.
"""

import re
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from functools import partial
from io import BytesIO
from itertools import islice
from operator import itemgetter
from typing import TypeAlias

from ratatoskr.core import jsontext, units
from ratatoskr.core.jsontext import STRING_CONTENT, Json, JsonObject
from ratatoskr.core.limits import MIB
from ratatoskr.core.records import Chunk, Close, Note, Record, Request
from ratatoskr.core.wire.sse import BOM
from ratatoskr.dialects.fields import objects
from ratatoskr.dialects.logs import part_of
from ratatoskr.dialects.logs.conversation import Log, Reply
from ratatoskr.dialects.logs.formats import format_of, name_of_unsupported
from ratatoskr.recording.importers.conversion import Conversion, Unreadable, read_whole
from ratatoskr.recording.importers.foreign import ForeignFile
from ratatoskr.recording.importers.logged_values import holds_a_message, values_in
from ratatoskr.recording.importers.recognise import is_json, is_logged

_METHOD = "LOG"  # of the requests, which no client ever sent
_FIRST_VALUES = 50
_STRUCTURE = re.compile(rf'"{STRING_CONTENT}"?|[][{{}},]'.encode())
_ANOTHER_INDENTED_OBJECT = re.compile(rb"\n\}\s*\{")
_LATEST = 2**52 - 1  # microseconds into a recording

_Order: TypeAlias = tuple[int, int]  # a time that never goes back within a thread, and a number that breaks ties


def read(file: ForeignFile) -> Iterator[Record] | None:
    is_behind_a_prefix = not is_json(file.start)
    if is_behind_a_prefix and file.kind == "body" and not is_logged(file.start):
        return None
    first = list(islice(_objects_in(file.blocks.peek(MIB), []), _FIRST_VALUES))
    found = format_of(first, is_behind_a_prefix=is_behind_a_prefix)
    if found is None:
        if not is_behind_a_prefix and (name := name_of_unsupported(first)):
            raise Unreadable(f"is {name}, which cannot be read; `ratatoskr run -- COMMAND` records an agent")
        return None
    conversion = file.conversion
    log = Log(partial(_files_beside, conversion))
    file.drop_suffix()
    found.read(_objects_in(read_whole(file.blocks), log.warnings), log)
    log.end()
    if not log.replies:
        raise Unreadable("; ".join([f"is {found.called} that holds no reply of a model's", *log.warnings]))
    conversion.log = found.called
    conversion.remark(f"this is {found.called}: its turns are rebuilt, and are not the bytes that were sent")
    for warning in log.warnings:
        conversion.warn(warning)
    return _records(log, conversion)


def _files_beside(conversion: Conversion, pattern: str, holding: str) -> Iterator[tuple[str, list[JsonObject]]]:
    for name, data in conversion.neighbours(pattern, holding.encode(errors="replace")):
        yield name, list(_objects_in(data, []))


def _objects_in(data: bytes, losses: list[str]) -> Iterator[JsonObject]:
    """Yield the objects of JSON lines, of a document or of a list, or those that stand behind a logger's prefix."""
    data = data.removeprefix(BOM).lstrip()
    first = jsontext.loads_or(data.partition(b"\n")[0])
    is_indented = first is None and _ANOTHER_INDENTED_OBJECT.search(data)
    if not is_json(data) or is_indented or holds_a_message(first):
        found = values_in(data)
        yield from (logged.value for logged in found if isinstance(logged.value, dict))
    elif first is None or not data.partition(b"\n")[2].strip():
        yield from _objects_of(first or _document(data, losses))
    else:
        yield from _lines(data, losses)


def _objects_of(value: Json) -> list[JsonObject]:
    return objects(value if isinstance(value, list) else [value])


def _lines(data: bytes, losses: list[str]) -> Iterator[JsonObject]:
    unread = []
    for number, line in enumerate(BytesIO(data), 1):
        if (value := jsontext.loads_or(line)) is not None:
            yield from _objects_of(value)
        elif line.strip() and line.endswith(b"\n"):
            unread.append(number)
        elif line.strip():
            losses.append("its last line is cut short or still being written, and was left out")
    if unread:
        losses.append(f"left out {units.counted(len(unread), 'line')} of broken JSON, from line {unread[0]:,} on")


def _document(data: bytes, losses: list[str]) -> Json:
    """Parse a document. If it stops short, close it after its last whole object or list, or else member."""
    if (value := jsontext.loads_or(data)) is not None:
        return value
    closers, end, needed = b"", 0, b""
    has_closed_one = False
    for token in _STRUCTURE.finditer(data):
        if token[0] in (b"{", b"["):
            closers = (b"}" if token[0] == b"{" else b"]") + closers[:256]
        elif token[0] in (b"}", b"]"):
            closers = needed = closers[1:]
            end = token.end()
            has_closed_one = True
        elif token[0] == b"," and not has_closed_one:
            end, needed = token.start(), closers
    losses.append(f"its JSON is cut short or still being written; the first {end:,} bytes were read")
    return jsontext.loads_or(data[:end] + needed)


def _records(log: Log, conversion: Conversion) -> Iterator[Record]:
    times = [time for reply in log.replies for time in (reply.start, reply.end) if time is not None]
    origin = min(times, default=0)
    if times:
        started = datetime.fromtimestamp(0, UTC) + timedelta(microseconds=origin)
        conversion.started = started.isoformat(timespec="milliseconds")
    return _Recorder(origin).records(log)


class _Recorder:
    """Writes the replies in the order in which things happened, so that threads interleave as they did."""

    def __init__(self, origin: int) -> None:
        self._origin = origin
        self._streams: dict[Reply, int] = {}

    def records(self, log: Log) -> Iterator[Record]:
        steps: list[tuple[_Order, str, Reply | Note]] = []
        over: dict[Reply, int] = {}  # when each reply's stream closes
        # A sub-agent may start before the last line of the reply that called it was written.
        called = {
            part.id: reply.end for reply in log.replies for part in reply.parts if part.kind == "call" and part.id
        }
        clock = 0
        for number, reply in enumerate(log.replies):
            earliest = over[reply.previous] if reply.previous else (called.get(reply.conversation.called_by) or -1) + 1
            start = max(reply.start or reply.end or clock, earliest)
            end = clock = max(reply.end or 0, start)
            last = over[reply] = max([end, *(given.time or 0 for given in reply.afterwards)])
            steps += [((start, number), "request", reply), ((end, number), "reply", reply)]
            steps.append(((last, number), "close", reply))
        for text, time, count in log.remarks:
            order = time or (over[log.replies[count - 1]] if count else 0), count - 1
            steps.append((order, "note", Note(self._time(time), "import", text)))
        for _, step, subject in sorted(steps, key=itemgetter(0)):
            if isinstance(subject, Note):
                yield subject
            elif step == "request":
                yield self._request(subject)
            elif step == "reply":
                yield self._chunk(subject, subject.end, self._events(subject))
            else:
                yield from self._close(subject)

    def _time(self, time: int | None) -> int | None:
        return None if time is None else min(max(time - self._origin, 0), _LATEST)

    def _request(self, reply: Reply) -> Request:
        stream = self._streams[reply] = len(self._streams)
        details = {
            "model": reply.model,
            "previous": reply.previous and str(self._streams[reply.previous]),
            "called_by": not reply.previous and reply.conversation.called_by,
            "whole": reply.is_given_whole,
        }
        body: JsonObject = {"logged": "request"} | {key: value for key, value in details.items() if value}
        body["messages"] = [list(map(part_of, given.elements)) for given in reply.given]
        start = reply.start if reply.start is None or reply.end is None else min(reply.start, reply.end)
        return Request(self._time(start), stream, _METHOD, body=jsontext.dumps(body, compact=True).encode())

    def _events(self, reply: Reply) -> Iterator[JsonObject]:
        yield {"logged": "start", "id": str(self._streams[reply]), "model": reply.model}
        yield from ({"logged": "retry", "error": error} for error in reply.failed_tries)
        yield from ({"logged": "part", **part_of(part)} for part in reply.parts)
        usage = reply.usage | {"left_out": reply.left_out} if reply.usage and reply.left_out else reply.usage
        ending = {"usage": usage, "finish": reply.finish, "error": reply.error, "aborted": reply.is_aborted}
        if not reply.is_cut:
            yield {"logged": "end"} | {key: value for key, value in ending.items() if value}

    def _close(self, reply: Reply) -> Iterator[Record]:
        """What no later request holds goes at the end of the reply's own stream, but adds nothing to its duration."""
        for given in reply.afterwards:
            parts = ({"logged": "part", **part_of(part)} for part in given.elements)
            yield self._chunk(reply, given.time, parts)
        yield Close(self._time(reply.end), self._streams[reply], "unknown")

    def _chunk(self, reply: Reply, time: int | None, events: Iterator[JsonObject]) -> Chunk:
        data = "".join(f"data: {jsontext.dumps(event, compact=True)}\n\n" for event in events)
        return Chunk(self._time(time), self._streams[reply], data.encode())
