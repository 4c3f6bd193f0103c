"""One rerun's decisions: which recorded reply a request gets, and whether one that has none may go live."""

import asyncio
import os
import re
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice

from msgspec import Struct

from ratatoskr.core import jsontext
from ratatoskr.core.errors import RatatoskrError
from ratatoskr.core.jsontext import JsonObject
from ratatoskr.core.records import CONNECT, STDIO, Note, Record, Request, Sent
from ratatoskr.core.wire.items import Item
from ratatoskr.core.wire.received import ReceivedRequest
from ratatoskr.core.wire.websocket import SocketMessage
from ratatoskr.dialects import jsonrpc
from ratatoskr.dialects.fields import objects
from ratatoskr.server.net.dialing import Address, split_url
from ratatoskr.server.net.playback import Holds
from ratatoskr.server.proxy.journal import Journal
from ratatoskr.server.proxy.stdio import reads_of, write_whole
from ratatoskr.server.stub.matching import Matcher, body_of, without_credentials
from ratatoskr.server.stub.recorded import RecordedEntry, RecordedReplies, SocketStep, accepted_socket
from ratatoskr.server.stub.replies import Miss, Reply, RequestContext, WaitingReply
from ratatoskr.server.stub.responder import message_as_request, play_step
from ratatoskr.timeline.comparison import comparable
from ratatoskr.timeline.reading import Reading
from ratatoskr.timeline.timeline import Timeline
from ratatoskr.timeline.turn import Turn

_MOST_EXAMINED = 16  # requests in which the allowed changes are located
_MOST_PLACES = 64


class LivePolicy(Struct, frozen=True):
    """A request with no reply goes to its server, up to `budget` times. The `withheld` turns are not replayed."""

    budget: int
    withheld: frozenset[Turn] = frozenset()


def with_dependent_turns(first: Turn, timeline: Timeline) -> frozenset[Turn]:
    """A turn, with those that continue it or that it caused. Whether any other depends on it shows in its content."""
    found = {first}
    for turn in timeline.turns[first.number :]:
        cause = turn.lineage[0][1].above if turn.lineage else None
        if not found.isdisjoint((turn.continues, turn.repeats, cause)):
            found.add(turn)
    return frozenset(found)


def address_of(url: str) -> Address | None:
    """The server of a recorded HTTP or WebSocket request."""
    with suppress(RatatoskrError):
        return split_url(re.sub("^ws", "http", url), "the URL")[1]
    return None


def _real_servers(timeline: Timeline) -> set[Address]:
    """The servers that a rerun cannot stand in for: the command's own, and any whose bodies were cut short."""
    numbers = {note.stream for _, note in timeline.notes if isinstance(note, Note) and note.kind == "long-request"}
    numbers |= {gap.stream for gap in timeline.exchanges.gaps if gap.by_limit}
    streams = [found for found in timeline.streams.values() if found.request.server_process or found.number in numbers]
    return set(filter(None, (address_of(stream.request.url) for stream in streams)))


class Replayer:
    """Finds the replies of one rerun, and keeps its counts. Without `live`, a request with no reply fails the rerun."""

    def __init__(self, timeline: Timeline, ignore: Iterable[str] = (), live: LivePolicy | None = None) -> None:
        self.timeline, self.live = timeline, live
        self.servers = set(map(address_of, {stream.request.url for stream in timeline.streams.values()}))
        self.real_servers = _real_servers(timeline)
        self.replayable = [
            turn
            for turn in timeline.turns
            if turn.request.method != CONNECT and address_of(turn.request.url) not in self.real_servers
        ]
        self.replayed: dict[Turn, None] = {}
        self.went_live = 0
        self.misses: list[str] = []
        self.divergence = ""  # why the first request that was not replayed was not
        self.inexact = 0  # requests that matched, but were not the same bytes
        self.allowed_changes: Counter[str] = Counter()  # where the first of those differed
        self.recording = RecordedReplies(timeline.exchanges, "content")
        self.matcher = Matcher(self.recording.entries, "content", ignore)
        self._withheld: set[WaitingReply] = set()
        self._chain: list[tuple[bytes, Turn]] = []  # each replayed request as it came, if a later one may name it
        for entry in self.recording.entries:
            if turns := self.turns_of(entry):
                entry.label = f"turn {turns[0].number}"
                if live and turns[0] in live.withheld:
                    entry.used = True
                    self._withheld.add(entry)

    @property
    def unused(self) -> list[Turn]:
        """The turns that should have been asked for, and were not."""
        left = [turn for turn in self.replayable if turn not in self.replayed]
        if not self.live:
            return left
        # When going live is allowed, servers on stdio really run.
        return [turn for turn in left if turn not in self.live.withheld and turn.request.method != STDIO]

    def turns_of(self, entry: WaitingReply | None) -> list[Turn]:
        if not isinstance(entry, RecordedEntry):
            return []
        numbers = (self.timeline.streams[stream].turn for stream in entry.streams)
        return [self.timeline.turns[number] for number in numbers if number is not None]

    def find(self, request: ReceivedRequest, context: RequestContext) -> Reply | Miss:
        found = self.matcher.choose(request, context)
        if isinstance(found, Miss):
            return Miss(404, without_credentials(self._explain(found), request))
        assert found.entry
        body = body_of(request)
        for turn in self.turns_of(found.entry):
            self.replayed[turn] = None
            if self.live and turn.dialect_at(self.timeline.last).unchained:
                self._chain.append((body, turn))
        if request.method != STDIO:
            self._count_allowed_changes(found.entry, request, body)
        return found

    def note_divergence(self, why: str) -> None:
        self.divergence = self.divergence or why

    def count_miss(self, why: str) -> None:
        self.note_divergence(why)
        self.misses.append(why)

    def self_contained(self, url: str, body: bytes) -> bytes | None:
        """A request with the replayed turns that it names written out, as its server may never have seen them.

        It is None if the protocol has no way to do that.
        """
        read = Reading().ask(url, body)
        if read is None:
            return None
        dialect, parsed = read
        if not dialect.unchained:
            return None
        if not parsed.previous:
            return body
        request = jsontext.loads_or(body)
        whole = dialect.unchained(request, self._earlier_turns())
        return body if whole is request else jsontext.dumps(whole, compact=True).encode()

    def _earlier_turns(self) -> Iterator[tuple[JsonObject, list[JsonObject]]]:
        """The request and the events of each replayed turn, the latest first."""
        for body, turn in reversed(self._chain):
            positions = turn.events if turn.document is None else [turn.document]
            items: list[Item] = list(filter(None, (self.timeline.entry(position).item for position in positions)))
            yield jsontext.loads_or(body), objects([jsontext.loads_or(item.data) for item in items])

    def _count_allowed_changes(self, entry: WaitingReply, request: ReceivedRequest, body: bytes) -> None:
        index = self.matcher.on_route(request.method, request.path).by_content
        if not index.was_recorded_otherwise(entry, body):
            return
        self.inexact += 1
        if self.inexact <= _MOST_EXAMINED:
            changes = islice(index.changes(entry, comparable(body)), _MOST_PLACES)
            self.allowed_changes.update(change.pointer or "the body" for change in changes)

    def _explain(self, miss: Miss) -> str:
        if miss.status != 410 or not miss.nearest:
            return miss.message
        why = "was not to be replayed" if miss.nearest in self._withheld else "was asked for again"
        return f"{miss.nearest.label} {why}"


class TurnNotes:
    """Notes in the new recording which turns were replayed, and which were live.

    The turns on a socket get their streams from the recorder, so `watch` must be shown the recorder's records.
    """

    journal: Journal

    def __init__(self) -> None:
        self.live_sockets: set[int] = set()  # those on which every turn goes to the server
        self._opened: dict[int, deque[list[int]]] = defaultdict(deque)  # by socket: the streams of each message
        self._coming: dict[int, deque[Turn]] = defaultdict(deque)  # by socket: turns that a replay will open by itself

    def watch(self, records: Sequence[Record]) -> None:
        for record in records:
            if isinstance(record, Sent):
                self._opened[record.stream].append([])
            elif isinstance(record, Request) and (socket := record.socket) is not None:
                if any(isinstance(other, Sent) for other in records):  # the client's message opened this turn
                    self._opened[socket][-1].append(record.stream)
                elif self._coming[socket]:
                    asyncio.get_running_loop().call_soon(self._replayed, record.stream, self._coming[socket].popleft())
                elif socket in self.live_sockets:
                    asyncio.get_running_loop().call_soon(self.live, record.stream)

    def streams_of_next_message(self, socket: int) -> list[int]:
        """The streams that the client's next message on this socket opened."""
        return self._opened[socket].popleft() if self._opened[socket] else []

    def replayed(self, socket: int, streams: list[int], turns: list[Turn]) -> None:
        """These streams replay these turns. Any more turns are noted when the reply opens streams for them."""
        for stream, turn in zip(streams, turns, strict=False):
            self._replayed(stream, turn)
        self._coming[socket] += turns[len(streams) :]

    def live(self, stream: int) -> None:
        self.journal.append(Note(self.journal.writer.now(), "live", "live", stream=stream))

    def _replayed(self, stream: int, turn: Turn) -> None:
        text = f"replayed from turn {turn.number}"
        self.journal.append(Note(self.journal.writer.now(), "replayed", text, stream=stream, data=turn.number))


class ReplayedStream:
    """The `ReplySource` for one stream of the new recording: an HTTP request, a WebSocket or a server on stdio."""

    def __init__(self, replayer: Replayer, notes: TurnNotes, speed: float, number: int) -> None:
        self.replayer, self.notes, self.speed, self.number = replayer, notes, speed, number
        self.holds = Holds()  # nobody holds a rerun's replies
        # A socket that goes live needs to know what has happened on it so far.
        self.opened: list[int] = []  # the streams that the latest message opened
        self.has_replayed_a_turn = False
        self.opening_messages: list[SocketMessage] = []  # what the client sent before the first replayed turn
        self.replayed_messages = 0  # how many of the server's were played

    def reply_to(self, request: ReceivedRequest, context: RequestContext) -> Reply | Miss:
        found = self.replayer.find(request, context)
        if isinstance(found, Miss):
            return found
        if socket := accepted_socket(found):
            self._note_step(socket.greeting)
        else:
            self.notes.replayed(self.number, [self.number], self.replayer.turns_of(found.entry))
        return found

    def reply_to_message(
        self, message: SocketMessage, upgrade: ReceivedRequest, context: RequestContext
    ) -> Reply | Miss:
        found = self.find_step(message_as_request(message, upgrade), context)
        if isinstance(found, Reply) and not self.has_replayed_a_turn:
            self.opening_messages.append(message)
        return found

    def find_step(self, message: ReceivedRequest, context: RequestContext) -> Reply | Miss:
        self.opened = self.notes.streams_of_next_message(self.number)
        if self.number in self.notes.live_sockets:
            return Miss(404, "its socket is live")
        found = self.replayer.find(message, context)
        if isinstance(found, Reply):
            self._note_step(found.entry)
        return found

    def _note_step(self, step: WaitingReply | None) -> None:
        turns = self.replayer.turns_of(step)
        self.notes.replayed(self.number, self.opened, turns)
        self.has_replayed_a_turn |= bool(turns)
        if isinstance(step, SocketStep):
            self.replayed_messages += len(step.answers)


def replay_stdio(stream: ReplayedStream, context: RequestContext, stdin: int, stdout: int) -> int:
    """Answer in the place of a server on stdio, and return its exit status. Only an offline rerun does this."""

    async def send(data: bytes) -> None:
        write_whole(stdout, data)

    async def serve() -> int:
        for line in (line for _, lines in reads_of(stdin) for line in lines):
            found = stream.find_step(ReceivedRequest(STDIO, "", body=line), context)
            if isinstance(found, Reply):
                if not await play_step(found, stream.speed, send):
                    return 1
            elif stream.opened:  # a notification opens no turn, and needs no reply
                stream.replayer.count_miss(found.message)
                await send(jsonrpc.refusal(line, f"ratatoskr: {found.message}") + b"\n")
        return 0

    try:
        return asyncio.run(serve())
    finally:
        os.close(stdin)
        os.close(stdout)
