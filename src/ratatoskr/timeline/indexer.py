"""Read a recording into a timeline, a slice at a time."""

import re
import time
from array import array
from bisect import bisect_left
from collections.abc import Callable, Iterator
from itertools import accumulate, takewhile
from operator import eq, gt, le

from msgspec import Struct, field
from msgspec.structs import replace

from ratatoskr.core.limits import MAX_EVENT_BYTES
from ratatoskr.core.records import (
    SOCKET,
    TURN,
    Chunk,
    Close,
    Exit,
    Gap,
    Log,
    Note,
    Output,
    Raised,
    Record,
    Request,
    RequestChunk,
    Response,
    Sent,
    SourcePlace,
    Start,
    header_value,
)
from ratatoskr.core.resent import ResentJson
from ratatoskr.core.wire.body import PARSERS, BodyParser
from ratatoskr.core.wire.items import DOCUMENT, EVENT, UNTERMINATED, Item
from ratatoskr.dialects.reader import EventRun
from ratatoskr.dialects.vendors import resumed_reply, session_of
from ratatoskr.recording.exchanges import record_address
from ratatoskr.recording.packing import DIED
from ratatoskr.recording.reader import RecordingReader
from ratatoskr.timeline.assembly import Assembler
from ratatoskr.timeline.bulk import RunFinder
from ratatoskr.timeline.chooser import DialectChooser, chooser_for, may_be_plain_http, only_resembles_a_model_request
from ratatoskr.timeline.remote_calls import RemoteCalls
from ratatoskr.timeline.request import TurnRequest
from ratatoskr.timeline.stream import Stream
from ratatoskr.timeline.threads import ThreadBuilder
from ratatoskr.timeline.timeline import LOG_CHANNEL, NO_STREAM, NO_TIME, Kind, Timeline
from ratatoskr.timeline.turn import Turn

_RESUMABLE_TURNS = 512
_USE_PLAIN_HTTP = 426  # how a server turns down a WebSocket without fault


class _OpenStream(Struct):
    """What only an open stream needs."""

    stream: Stream
    assembler: Assembler | None
    parser: BodyParser = field(default_factory=BodyParser)
    runs: RunFinder = field(default_factory=RunFinder)
    request_body: bytearray | None = bytearray()
    is_undecoded: bool = False
    # The pieces whose bytes the parser may still hold items for.
    piece_ends: list[int] = []
    piece_times: list[int] = []


class Indexer:
    def __init__(self, reader: RecordingReader, chooser: DialectChooser | None = None) -> None:
        self.timeline = Timeline(reader, chooser or chooser_for(reader.header))
        self.finished = False  # nothing more will ever come
        self.caught_up = False  # all that the file holds for now is indexed
        self.on_items: Callable[[Stream, list[Item], int], None] | None = None  # with the first one's position
        self._reader = reader
        self._exchanges = self.timeline.exchanges
        self._pending: Iterator[tuple[int, Record]] = iter(())
        self._open: dict[int, _OpenStream] = {}
        self._resumable: dict[int, Assembler] = {}
        self._threads = ThreadBuilder(self.timeline)
        self._remote_calls = RemoteCalls()

    def advance(self, seconds: float | None = None) -> bool:
        """Index for about `seconds`, or until the file has no more. Returns whether anything was added."""
        deadline = None if seconds is None else time.perf_counter() + seconds
        before = len(self.timeline)
        self.caught_up = self.finished
        while not self.caught_up:
            for address, record in self._pending:
                if type(record) is Chunk:
                    self._chunk(record, address)
                else:
                    self._record(record, address)
                if deadline and time.perf_counter() > deadline:
                    return len(self.timeline) > before
            self._next_block()
        return len(self.timeline) > before

    def _next_block(self) -> None:
        if block := self._reader.next_block():
            for gap in block.lost:
                self._record(gap, 0)
            self._pending = enumerate(block.records, record_address(block.number, 0))
            return
        self.caught_up = True
        if self._reader.state != "open":
            self.finished = self.timeline.is_complete = True
            has_died = self._reader.state == "died"
            how, reason = ("died", DIED) if has_died else ("cut", "its end was in a damaged part of the file")
            for number in list(self._open):
                self._close(Close(None, number, how, reason))
            self._free_memory()

    def _free_memory(self) -> None:
        """Forget what only a further turn would need. It is a third of the memory of a long run."""
        self._threads, self._resumable = ThreadBuilder(self.timeline), {}
        self.timeline.request_cache.bodies = ResentJson()
        self._reader.free_memory()

    def _record(self, record: Record, address: int) -> None:
        stream = self._exchanges.add(record, address, self._begin)
        opened = self._open.get(stream.number) if stream else None
        match record:
            case Request() if opened:
                self._request_part(opened, record.body, record.more)
            case RequestChunk() if opened:
                if not record.more:
                    self._add(Kind.REQUEST_END, record.t, record.stream)
                self._request_part(opened, record.data, record.more)
            case Response() if opened:
                self._response(opened, record)
            case Close() if opened:
                self._close(record)
            case Note():
                self._note(record)
            case Log():
                self._in_channel(LOG_CHANNEL, self._add(Kind.LOG, record.t, None, address))
            case Sent() if opened:
                self._in_channel(SOCKET, self._add(Kind.SENT, record.t, record.stream, address))
            case Gap():
                if opened:
                    self._items(opened, opened.parser.restart(opened.stream.size))
                self.timeline.notes.append((self._add(Kind.GAP, record.t, record.stream), record))
            case Start():
                self.timeline.program.start = record
            case Output():
                self.timeline.program.output.append(self._add(Kind.OUTPUT, record.t, None, address))
            case Raised():
                self.timeline.program.exceptions.append((self._add(Kind.EXCEPTION, record.t, None), record))
            case Exit():
                self.timeline.program.exit.append((self._add(Kind.EXIT, record.t, None), record))
            case SourcePlace():
                self.timeline.program.sources.add(record)

    def _note(self, note: Note) -> None:
        timeline = self.timeline
        position = self._add(Kind.NOTE, note.t, note.stream)
        timeline.notes.append((position, note))
        self._in_channel(note.channel, position)
        timeline.switch_chooser(timeline.chooser.after(note))
        if note.kind in ("replayed", "live") and (marked := timeline.stream_at(position)):
            marked.source, marked.was_replayed = (position, note.text), note.kind == "replayed"
        if note.kind == "cancel" and note.stream is not None:
            opened = self._open.get(note.stream)
            if opened and opened.assembler:
                opened.assembler.was_asked_to_cancel = True

    def _begin(self, stream: Stream) -> None:
        timeline = self.timeline
        request = stream.request = replace(stream.request, role=timeline.chooser.role_of(stream.request))
        position = stream.position = self._add(Kind.REQUEST, request.t, request.stream)
        assembler = None
        if stream.is_side_channel:
            timeline.channels.setdefault(request.role, array("I"))
        else:
            assembler = self._resumed_turn(request) or self._new_turn(stream, position)
            assembler.open(stream, position)
        opened = self._open[request.stream] = _OpenStream(stream, assembler)
        if stream.socket is not None:
            opened.parser.restart(0, "messages")

    def _refused_socket(self, opened: _OpenStream, position: int) -> None:
        """An upgrade that failed has no turns of its own to show it, so it becomes one."""
        opened.stream.request = replace(opened.stream.request, role=TURN)
        opened.assembler = self._new_turn(opened.stream, position)
        opened.assembler.open(opened.stream, position)

    def _new_turn(self, stream: Stream, position: int) -> Assembler:
        number = len(self.timeline.turns)
        turn = Turn(number, position, TurnRequest(self.timeline.request_cache, number, stream))
        turn.may_be_plain_http = may_be_plain_http(stream.request, self._reader.header)
        self.timeline.turns.append(turn)
        assembler = self._resumable[turn.number] = Assembler(self.timeline, turn, self._threads, self._remote_calls)
        if len(self._resumable) > _RESUMABLE_TURNS:
            del self._resumable[next(iter(self._resumable))]
        return assembler

    def _resumed_turn(self, request: Request) -> Assembler | None:
        """The turn that a request resumes, if any: as our client, its URL or `Last-Event-ID` names it."""
        last_id = header_value(request.headers, "last-event-id").encode("latin-1", "replace").decode("utf-8", "replace")
        earlier = None if request.continues is None else self.timeline.streams.get(request.continues)
        assembler = None
        if earlier and earlier.turn is not None:
            assembler = self._resumable.get(earlier.turn)
        elif reply_id := resumed_reply(request.url):
            unfinished = (other for other in reversed(self._resumable.values()) if other.turn.terminal is None)
            assembler = next((other for other in unfinished if other.reply_id == reply_id and other.turn.events), None)
        elif last_id:
            known = [other for other in reversed(self._resumable.values()) if other.ids.knows(last_id)]
            fits = [other for other in known if _is_same_session(other.turn, request)]
            assembler = max(fits, key=lambda other: _resume_fit(other.turn, request), default=None)
        if assembler and last_id:
            assembler.ids.resume_after(last_id)
        return assembler

    def _request_part(self, opened: _OpenStream, data: bytes, more: bool) -> None:
        stream, assembler = opened.stream, opened.assembler
        if opened.request_body is None or assembler is None or len(assembler.turn.streams) > 1:
            return
        if more or opened.request_body:  # a body that comes whole is not copied
            opened.request_body += data
            if more and len(opened.request_body) <= MAX_EVENT_BYTES:
                return
            data = bytes(opened.request_body)
        body, opened.request_body = data, None
        url, turn = stream.request.url, assembler.turn
        read = None if more else self.timeline.chooser.parse_request(url, body, self.timeline.request_cache.bodies)
        if read and not (turn.may_be_plain_http and only_resembles_a_model_request(url, *read)):
            assembler.take_request(*read)
        else:
            self._threads.ensure_placed(turn, self.timeline.last, body)

    def _response(self, opened: _OpenStream, response: Response) -> None:
        stream = opened.stream
        position = self._add(Kind.RESPONSE, response.t, response.stream)
        stream.response_position = position
        if stream.request.role == SOCKET and stream.failed and response.status != _USE_PLAIN_HTTP:
            self._refused_socket(opened, position)
        # A list fetched with GET is a document; only a generated reply streams as an array.
        arrays_stream = not (stream.is_side_channel or stream.failed or stream.request.method == "GET")
        if opened.assembler and opened.assembler.turn.is_plain_http(position):
            arrays_stream = False
        if not stream.size and stream.socket is None:
            opened.parser = BodyParser(stream.content_type, arrays_stream=arrays_stream)
        if opened.assembler:
            opened.assembler.take_response(stream, position)
        elif (
            not stream.failed and "event-stream" in stream.content_type and self.timeline.channels[stream.request.role]
        ):
            self._in_channel(stream.request.role, position)  # a feed is back, though it may have nothing to say yet

    def _chunk(self, chunk: Chunk, address: int) -> None:
        stream = self._exchanges.add_chunk(chunk, address, self._begin)
        if stream is None:
            return
        opened, offset = self._open[chunk.stream], stream.size - len(chunk.data)
        if chunk.offset != offset:
            chunk = replace(chunk, offset=offset)
        if chunk.undecoded and not opened.is_undecoded:
            self._items(opened, opened.parser.restart(offset, "document"))
            opened.is_undecoded = True
        if chunk.sizes:
            ends = chunk.piece_ends()
            times = chunk.piece_times() or [NO_TIME] * len(ends)
        else:
            ends, times = [stream.size], [NO_TIME if chunk.t is None else chunk.t]
        if opened.parser.framing is None:
            opened.piece_ends += ends
            opened.piece_times += times
        else:
            opened.piece_ends, opened.piece_times = ends, times
        if opened.parser.framing == "messages":
            self._items(opened, list(_messages_in(chunk, opened.parser)))
            return
        if opened.assembler is None:
            self._items(opened, opened.parser.feed(chunk.data))
            return
        for found in opened.runs.feed(opened.parser, opened.assembler, chunk.data, chunk.offset):
            if isinstance(found, list):
                self._items(opened, found)
            else:
                self._run(opened, found, chunk)

    def _run(self, opened: _OpenStream, run: EventRun, chunk: Chunk) -> None:
        timeline, stream, first = self.timeline, opened.stream, len(self.timeline)
        self._place(opened, bytes([EVENT]) * len(run.starts), run.starts, run.ends)
        found = []
        if run.ids or self.on_items:
            assert stream.framing
            data = chunk.data[run.starts[0] - chunk.offset : run.ends[-1] - chunk.offset]
            found = PARSERS[stream.framing](run.starts[0], MAX_EVENT_BYTES).feed(data)
            timeline.longest_id = max(timeline.longest_id, len(found[-1].id or ""))
        assert opened.assembler
        opened.assembler.take_run(run, found)
        if self.on_items:
            self.on_items(stream, found, first)

    def _items(self, opened: _OpenStream, found: list[Item]) -> None:
        if not found:
            return
        timeline, stream = self.timeline, opened.stream
        first, kinds = len(timeline.kinds), bytes([item.kind for item in found])
        stream.framing = stream.framing or opened.parser.framing
        timeline.longest_name = max(timeline.longest_name, *map(len, {item.name for item in found}))
        timeline.longest_id = max(timeline.longest_id, *[len(item.id) for item in found if item.id], 0)
        self._place(opened, kinds, [item.start for item in found], [item.end for item in found])
        if opened.assembler:
            opened.assembler.take(found, first)
        else:
            shown = [at for at, kind in enumerate(kinds, first) if kind in (EVENT, DOCUMENT)]
            timeline.channels[stream.request.role].extend(shown)
        if self.on_items:
            self.on_items(stream, found, first)

    def _place(self, opened: _OpenStream, kinds: bytes, starts: list[int], ends: list[int]) -> None:
        """Add an entry for each of these spans of a stream's body."""
        timeline, first, count = self.timeline, len(self.timeline.kinds), len(kinds)
        timeline.kinds += kinds
        timeline.starts.fromlist(starts)
        timeline.ends.fromlist(ends)
        timeline.stream_numbers.extend(array("i", [opened.stream.number]) * count)
        self._add_times(self._arrival_times(opened, ends))
        if kinds.count(EVENT) == count:
            timeline.events.fromlist(list(range(first, first + count)))
        else:
            timeline.events.extend([at for at, kind in enumerate(kinds, first) if kind == EVENT])

    @staticmethod
    def _arrival_times(opened: _OpenStream, ends: list[int]) -> list[int]:
        """The time of each item that ends at one of `ends`: that of the read which held its last byte."""
        piece_ends, piece_times, last = opened.piece_ends, opened.piece_times, len(opened.piece_ends) - 1
        first = bisect_left(piece_ends, ends[0], 0, last)
        if first == last:
            return piece_times[-1:] * len(ends)
        own = piece_ends[first : first + len(ends)]
        if ends == own or (len(ends) == len(own) and all(map(le, ends, own)) and all(map(gt, ends[1:], own))):
            return piece_times[first : first + len(ends)]
        return [piece_times[bisect_left(piece_ends, end, first, last)] for end in ends]

    def _add_times(self, times: list[int]) -> None:
        timeline = self.timeline
        latest = timeline.clock[-1] if timeline.clock else 0
        timeline.times.fromlist(times)
        timeline.has_times |= times[-1] != NO_TIME
        if times[0] >= latest and times == sorted(times):
            timeline.clock.extend(timeline.times[-len(times) :])
        else:
            timeline.clock.extend(list(accumulate(times, max, initial=latest))[1:])

    def _close(self, close: Close) -> None:
        opened = self._open.pop(close.stream)
        stream = opened.stream
        rest = opened.parser.close()
        is_torn = opened.parser.framing == "messages"
        self._items(opened, [replace(item, kind=UNTERMINATED) for item in rest] if is_torn else rest)
        position = self._add(Kind.CLOSE, close.t, close.stream)
        stream.close, stream.close_position = close, position
        if opened.assembler:
            opened.assembler.close(stream, close, position)
        elif stream.failed or close.how not in ("complete", "client-closed", "unknown"):
            self._in_channel(stream.request.role, position)

    def _add(self, kind: Kind, t: int | None, stream: int | None, address: int = 0) -> int:
        timeline = self.timeline
        timeline.kinds.append(kind)
        timeline.stream_numbers.append(NO_STREAM if stream is None else stream)
        timeline.starts.append(address)
        timeline.ends.append(0)
        timeline.times.append(NO_TIME if t is None else t)
        timeline.clock.append(max(t or 0, timeline.clock[-1] if timeline.clock else 0))
        timeline.has_times |= t is not None
        return timeline.last

    def _in_channel(self, channel: str, position: int) -> None:
        if channel:
            self.timeline.channels.setdefault(channel, array("I")).append(position)


def _messages_in(chunk: Chunk, parser: BodyParser) -> Iterator[Item]:
    for piece in chunk.pieces():
        parser.feed(piece.data)
        yield from parser.close() if piece.ends_http_chunk else ()


def _is_same_session(turn: Turn, resume: Request) -> bool:
    return session_of(turn.request.headers) in (session_of(resume.headers), "")


def _resume_fit(turn: Turn, resume: Request) -> tuple[int, bool]:
    """Other conversations may count their events alike. The nearest URL wins, and then a turn that did not end."""
    steps = (re.split("[/?&]", request.url) for request in (turn.request.record, resume))
    return sum(takewhile(bool, map(eq, *steps))), turn.terminal is None


def index(reader: RecordingReader, chooser: DialectChooser | None = None) -> Timeline:
    """Index all that the file holds now."""
    indexer = Indexer(reader, chooser)
    indexer.advance()
    return indexer.timeline
