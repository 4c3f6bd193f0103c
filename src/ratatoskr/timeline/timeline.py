"""The index of a recording: compact columns of entries, and the turns that they add up to."""

import re
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from enum import IntEnum
from typing import TypeAlias

from msgspec import Struct

from ratatoskr.core import units
from ratatoskr.core.errors import RatatoskrError
from ratatoskr.core.records import CONNECT, Close, Exit, Gap, Log, Note, Output, Raised, Request, Response, Sent
from ratatoskr.core.wire import items
from ratatoskr.core.wire.body import PARSERS
from ratatoskr.core.wire.items import Item
from ratatoskr.dialects.facts import Finding, Tool
from ratatoskr.recording.exchanges import ExchangeIndex
from ratatoskr.recording.reader import RecordingReader
from ratatoskr.timeline.chooser import DialectChooser, server_of
from ratatoskr.timeline.program import Program
from ratatoskr.timeline.request import RequestCache
from ratatoskr.timeline.stamped import Stamped
from ratatoskr.timeline.stream import Stream
from ratatoskr.timeline.turn import Status, Thread, ToolCall, Turn, TurnView

EntryRecord: TypeAlias = Request | Response | Close | Note | Log | Gap | Sent | Output | Raised | Exit

NO_TIME = -1
NO_STREAM = -1
LOG_CHANNEL = "log"
_ONE_DATA_LINE = re.compile(rb"data: ([^\r\n]*+)\n\n")  # as most events are


class Observed(Struct, eq=False):
    """A turn's first finding with some code, and the position of every one.

    `position` is the entry to look at. `stamps` are the positions at which each was known, which may be later.
    """

    finding: Finding
    turn: int
    position: int
    stamps: "array[int]"


class Observations(list[Observed]):
    """In the order in which they were first known."""

    def __init__(self) -> None:
        super().__init__()
        self._by_kind: dict[tuple[int, str, str | None], Observed] = {}
        self._first_faults: dict[int, int] = {}

    def has_fault(self, turn: int, position: int) -> bool:
        """Whether reading the turn had shown more than a note by `position`."""
        return self._first_faults.get(turn, position + 1) <= position

    def add(self, finding: Finding, turn: int, position: int, stamp: int) -> None:
        key = (turn, finding.code, finding.severity)
        observed = self._by_kind.get(key)
        if observed is None:
            observed = self._by_kind[key] = Observed(finding, turn, position, array("I"))
            self.append(observed)
        observed.stamps.append(stamp)
        if finding.severity != "note":
            self._first_faults.setdefault(turn, stamp)


class Kind(IntEnum):
    EVENT = items.EVENT
    COMMENT = items.COMMENT
    STRAY = items.STRAY
    FIELDS = items.FIELDS
    UNTERMINATED = items.UNTERMINATED
    DOCUMENT = items.DOCUMENT
    OVERSIZE = items.OVERSIZE
    REQUEST = 7
    REQUEST_END = 8  # the last part of a request body that was sent in parts
    RESPONSE = 9
    CLOSE = 10
    NOTE = 11
    LOG = 12
    GAP = 13
    SENT = 14  # a client's message on a socket
    OUTPUT = 15  # this and the next two are the program's
    EXCEPTION = 16
    EXIT = 17

    @property
    def is_body(self) -> bool:
        """Whether the entry is a span of a response body, and not a record of its own."""
        return self <= Kind.OVERSIZE


class Entry(Struct):
    position: int
    kind: Kind
    t: int | None  # microseconds
    stream: int | None
    n: int | None  # its number among the events
    item: items.Item | None = None  # a span of a body has this,
    record: EntryRecord | None = None  # and any other entry this


class Timeline:
    """It only grows. `Indexer` fills it; everything else reads it.

    For a span of a body, `starts` and `ends` are offsets in that body. For a log line, the program's output or a
    client's message, `starts` is its record's address.
    """

    def __init__(self, reader: RecordingReader, chooser: DialectChooser) -> None:
        self.reader = reader
        self.chooser = chooser  # of what comes next
        self._choosers: Stamped[DialectChooser] = Stamped([(-1, chooser)])
        self.kinds = bytearray()
        self.times = array("q")
        self.clock = array("q")  # the latest time so far, which unlike `times` is sorted
        self.stream_numbers = array("i")
        self.starts = array("q")
        self.ends = array("q")
        self.events = array("I")  # the position of each event, by its `n`
        self.is_complete = False  # the recording has ended, and all of it is indexed
        self.has_times = False
        self.longest_name = self.longest_id = 0  # of any event, for the width of a column
        self.offers_tools = False
        self.resumes = 0  # how many streams carried an earlier one on
        self.exchanges = ExchangeIndex(reader, Stream)
        self.streams = self.exchanges.by_stream
        self.turns: list[Turn] = []
        self.threads: list[Thread] = []
        self.calls: Stamped[ToolCall] = Stamped()
        self.program = Program()
        self.observed = Observations()
        self.notes: Stamped[Note | Gap] = Stamped()
        self.inventory: Stamped[list[Tool]] = Stamped()
        # The positions of each side channel's bodies, events, failures and notes, and of the server log's lines.
        self.channels: dict[str, array[int]] = {}
        self.request_cache = RequestCache(self._choosers)

    def __len__(self) -> int:
        return len(self.kinds)

    @property
    def last(self) -> int:
        """The last position, or -1 while there is none."""
        return len(self.kinds) - 1

    def time(self, position: int) -> int | None:
        t = self.times[position] if position >= 0 else NO_TIME
        return None if t == NO_TIME else t

    def clock_at(self, position: int) -> int:
        return self.clock[position] if position >= 0 else 0

    def position_at_time(self, t: int) -> int:
        """The last position at or before `t`, or -1."""
        return bisect_right(self.clock, t) - 1

    def event_number(self, position: int) -> int | None:
        n = bisect_left(self.events, position)
        return n if n < len(self.events) and self.events[n] == position else None

    def stream_at(self, position: int) -> Stream | None:
        return self.streams.get(self.stream_numbers[position]) if position >= 0 else None

    def turn_count(self, position: int) -> int:
        """How many turns had begun."""
        return bisect_right(self.turns, position, key=lambda turn: turn.position)

    def turn_at(self, position: int) -> Turn | None:
        """The turn that the entry belongs to, or else the one begun last."""
        stream = self.stream_at(position)
        if stream and stream.turn is not None:
            return self.turns[stream.turn]
        count = self.turn_count(position)
        return self.turns[count - 1] if count else None

    def threads_at(self, position: int) -> list[Thread]:
        return self.threads[: bisect_right(self.threads, position, key=lambda thread: thread.turns[0][0])]

    def has_several_threads(self, position: int) -> bool:
        """Whether there is more than one conversation. At most one thread is not a conversation."""
        return sum(thread.is_conversation and thread.turns[0][0] <= position for thread in self.threads[:3]) > 1

    def statuses(self) -> set[Status]:
        """Return how the turns have ended. Of the plain requests, only a failure to reach a model counts."""
        records = [turn.request.record for turn in self.turns]
        own_servers = {server_of(record.url) for record in records if record.server_process is not None}
        unreached = {server_of(record.url) for record in records if record.method == CONNECT and not record.tool}
        found = {turn.status_at(self.last) for turn in self.turns_without_plain_http()}
        return found | {"error"} if unreached - own_servers else found

    def turns_without_plain_http(self) -> list[Turn]:
        return [turn for turn in self.turns if not turn.is_plain_http(self.last)]

    def turn_numbered(self, number: int) -> Turn:
        if not 0 <= number < len(self.turns):
            count = units.counted(len(self.turns), "turn")
            raise RatatoskrError(f"there is no turn {number}: {self.reader.name} has {count}, counted from 0")
        return self.turns[number]

    def turn_with_context(self, number: int) -> Turn:
        """Return a turn, or raise an error that says why its request cannot be shown part by part."""
        turn = self.turn_numbered(number)
        if not turn.request.is_parsed:
            why = "no dialect can read its request" if turn.request.size else "its request has no body"
            raise RatatoskrError(
                f"turn {number} has no context: {why}; "
                "`ratatoskr cat FILE --request` prints requests as they were recorded"
            )
        return turn

    def thread_numbered(self, number: int) -> Thread:
        if not 0 <= number < len(self.threads):
            count = units.counted(len(self.threads), "thread")
            raise RatatoskrError(f"there is no thread {number}: {self.reader.name} has {count}, counted from 0")
        return self.threads[number]

    def view(self, position: int | None = None) -> list[TurnView]:
        position = self.last if position is None else position
        return [turn.view(position) for turn in self.turns[: self.turn_count(position)]]

    def switch_chooser(self, chooser: DialectChooser) -> None:
        if chooser is not self.chooser:
            self.chooser = chooser
            self._choosers.append((self.last, chooser))

    def duration(self, call: ToolCall, position: int) -> int | None:
        """Microseconds from the last of a call's arguments to its result."""
        if not call.result or call.result[0][0] > position:
            return None
        start, end = self.time(call.run_start(position)), self.time(call.result[0][0])
        return None if start is None or end is None else end - start

    def entries(self, start: int = 0) -> Iterator[Entry]:
        return map(self.entry, range(start, len(self)))

    def entry(self, position: int, limit: int | None = None) -> Entry:
        """An entry with its content, read from the file. `limit` caps how many bytes of a body are read."""
        kind, stream = Kind(self.kinds[position]), self.stream_at(position)
        number = self.stream_numbers[position]
        entry = Entry(position, kind, self.time(position), None if number == NO_STREAM else number, None)
        if stream and kind.is_body:
            entry.n = self.event_number(position)
            entry.item = self._item(stream, kind, self.starts[position], self.ends[position], limit)
        else:
            entry.record = self._record(stream, kind, position)
        return entry

    def _record(self, stream: Stream | None, kind: Kind, position: int) -> EntryRecord | None:
        if kind in (Kind.LOG, Kind.SENT, Kind.OUTPUT):
            line = self.exchanges.store.at(self.starts[position])
            assert isinstance(line, Log | Sent | Output)
            return line
        if kind == Kind.EXCEPTION:
            return self.program.exceptions.at(position)
        if kind == Kind.EXIT:
            return self.program.exit.at(position)
        if stream is None or kind in (Kind.NOTE, Kind.GAP):
            return self.notes.at(position)
        return stream.response if kind == Kind.RESPONSE else stream.close if kind == Kind.CLOSE else stream.request

    @staticmethod
    def _item(stream: Stream, kind: Kind, start: int, end: int, limit: int | None) -> Item:
        if kind == Kind.OVERSIZE:
            return Item(kind, start, end)
        raw = stream.body(start, end if limit is None else min(end, start + limit))
        if kind == Kind.DOCUMENT or stream.framing is None or (stream.framing != "sse" and kind == Kind.STRAY):
            return Item(kind, start, end, raw)
        if stream.framing == "sse" and kind == Kind.EVENT and (line := _ONE_DATA_LINE.fullmatch(raw)):
            return Item(kind, start, end, line[1])
        parser = PARSERS[stream.framing](start, len(raw) + 1)
        found = parser.feed(raw) + parser.close()
        item = found[-1] if found else Item(kind, start, end, raw)
        item.kind, item.start, item.end = kind, start, end
        return item
