"""One rerun's decisions: which recorded reply a request gets, or whether it goes live."""

from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice

from msgspec import Struct

from ratatoskr.core import jsontext
from ratatoskr.core.jsontext import JsonObject
from ratatoskr.core.records import STDIO
from ratatoskr.core.wire.items import Item
from ratatoskr.core.wire.received import ReceivedRequest
from ratatoskr.dialects.fields import objects
from ratatoskr.server.stub.content import body_of, comparable
from ratatoskr.server.stub.matching import Miss, WaitingReplies, masked
from ratatoskr.server.stub.recorded import RecordedReply
from ratatoskr.server.stub.recordings import RecordedReplies
from ratatoskr.server.stub.replies import Asker, Reply
from ratatoskr.timeline.reading import Reading
from ratatoskr.timeline.timeline import Timeline
from ratatoskr.timeline.turn import Turn

_MOST_EXAMINED = 16  # requests in which what was passed over is located
_MOST_PLACES = 64


class LivePolicy(Struct, frozen=True):
    """A request with no reply goes to its server, up to `budget` times. The `withheld` turns are not replayed."""

    budget: int
    withheld: frozenset[Turn] = frozenset()


class Replayer:
    """Without `live`, a request that matches nothing is a miss."""

    def __init__(self, timeline: Timeline, ignore: Iterable[str] = (), live: LivePolicy | None = None) -> None:
        self.timeline, self.live = timeline, live
        self.replayed: dict[Turn, None] = {}
        self.went_live = 0
        self.misses: list[str] = []
        self.divergence = ""  # why the first request that was not replayed was not
        self.inexact = 0  # requests that matched, but were not the same bytes
        self.passed_over: Counter[str] = Counter()  # where the first of those differed
        self.recording = RecordedReplies(timeline.reader.reopened(), match_body=False, renumbers=True)
        self.replies = WaitingReplies(self.recording.entries, "content", ignore)
        self._withheld = set[RecordedReply]()
        self._chain: list[tuple[bytes, Turn]] = []  # each replayed request as it came, if a later one may name it
        for entry in self.recording.entries:
            for turn in self.turns_of(entry)[:1]:
                entry.label = f"turn {turn.number}"
                if live and turn in live.withheld:
                    entry.used = True
                    self._withheld.add(entry)

    def close(self) -> None:
        self.recording.close()

    @property
    def unused(self) -> list[Turn]:
        """When going live is allowed, servers on stdio really run, so their turns are not wanted."""
        left = (turn for turn in self.timeline.turns if turn not in self.replayed)
        return [t for t in left if not (self.live and (t in self.live.withheld or t.request.method == STDIO))]

    def turns_of(self, entry: object) -> list[Turn]:
        streams = map(self.timeline.streams.get, entry.streams if isinstance(entry, RecordedReply) else ())
        return [self.timeline.turns[stream.turn] for stream in streams if stream and stream.turn is not None]

    def find(self, request: ReceivedRequest, asker: Asker) -> Reply | Miss:
        found = self.replies.choose(request, loop=False, asker=asker)
        if isinstance(found, Miss):
            return self._explained(found, request)
        assert found.entry
        body, content = body_of(request), self.replies.content_on(request)
        for turn in self.turns_of(found.entry):
            self.replayed[turn] = None
            if self.live and turn.dialect_at(self.timeline.last).unchained:
                self._chain.append((body, turn))
        if found.entry in content and request.method != STDIO and not content.is_exact(found.entry, body):
            self.inexact += 1
            changes = content.changes(found.entry, comparable(body)) if self.inexact <= _MOST_EXAMINED else iter(())
            self.passed_over.update(change.pointer or "the body" for change in islice(changes, _MOST_PLACES))
        return found

    def may_go_live(self, miss: Miss, *, is_turn: bool = True) -> bool:
        """Counts the request as live if it may, and else as a miss."""
        self.divergence = self.divergence or miss.message
        if self.live and (self.went_live < self.live.budget or not is_turn):
            self.went_live += is_turn
            return True
        if self.live:
            miss.message = f"the --budget of {self.live.budget:,} live requests is spent"
        self.misses.append(miss.message)
        return False

    def standing_alone(self, url: str, body: bytes) -> bytes | None:
        """A request with the replayed turns that it names written out, as its server may never have seen them.

        None if its protocol has no way to do that.
        """
        read = Reading().ask(url, body)
        if not (read and read[0].unchained):
            return None
        request = jsontext.loads_or(body)
        whole = read[0].unchained(request, self._earlier()) if read[1].previous else request
        return body if whole is request else jsontext.dumps(whole, compact=True).encode()

    def _earlier(self) -> Iterator[tuple[JsonObject, list[JsonObject]]]:
        for body, turn in reversed(self._chain):
            positions = turn.events if turn.document is None else [turn.document]
            items: list[Item] = list(filter(None, (self.timeline.entry(position).item for position in positions)))
            yield jsontext.loads_or(body), objects([jsontext.loads_or(item.data) for item in items])

    def _explained(self, miss: Miss, request: ReceivedRequest) -> Miss:
        if miss.status == 410 and miss.nearest:
            why = "was not to be replayed" if miss.nearest in self._withheld else "was asked for again"
            miss.message = f"{miss.nearest.label} {why}"
        miss.message = masked(miss.message, request)
        return miss


def following(first: Turn, timeline: Timeline) -> frozenset[Turn]:
    """A turn, with those that continue it or that it called. Whether any other depends on it shows in its content."""
    found = {first}
    for turn in timeline.turns[first.number :]:
        sources = turn.continues, turn.repeats, turn.caller and timeline.turns[turn.caller.turn]
        if not found.isdisjoint(sources):
            found.add(turn)
    return frozenset(found)
