"""One rerun's decisions: which recorded reply a request gets, and whether one that has none may go live."""

from collections.abc import Iterable, Iterator

from msgspec import Struct
from msgspec.structs import replace

from ratatoskr.core import jsontext
from ratatoskr.core.errors import RatatoskrError
from ratatoskr.core.jsontext import JsonObject
from ratatoskr.core.records import Request
from ratatoskr.core.wire.beats import whole
from ratatoskr.core.wire.items import Item
from ratatoskr.core.wire.received import ReceivedRequest
from ratatoskr.dialects import jsonrpc
from ratatoskr.dialects.fields import objects
from ratatoskr.dialects.hosts import host_of, is_telemetry_request
from ratatoskr.server.proxy.scope import Hosts
from ratatoskr.server.rerun.policy import READS, RecordedTraffic, describe_turn, is_aside
from ratatoskr.server.rerun.tool_headers import change_in_headers
from ratatoskr.server.stub.matching import Matcher, body_of, without_credentials
from ratatoskr.server.stub.recorded import RecordedEntry, RecordedReplies, RecordedReply
from ratatoskr.server.stub.replies import Miss, Reply, RequestContext, WaitingReply
from ratatoskr.timeline.chooser import DialectChooser, url_path
from ratatoskr.timeline.comparison.comparer import Rules
from ratatoskr.timeline.comparison.runs import Run
from ratatoskr.timeline.stream import Stream
from ratatoskr.timeline.timeline import Timeline
from ratatoskr.timeline.turn import Turn

NOTHING_MORE_IS_SENT = "the rerun has failed already, so nothing more is sent to a real server"


class FirstMiss(Struct, frozen=True):
    """The first request that the recording could not answer, and its stream in the new recording."""

    miss: Miss
    stream: int


class LivePolicy(Struct, frozen=True):
    """A request with no reply goes to its server, up to `budget` times.

    Those of the `withheld` turns that ask a model are not replayed. A tool's request that matches always is.
    """

    budget: int
    withheld: frozenset[Turn] = frozenset()


def with_dependent_turns(first: Turn, timeline: Timeline) -> frozenset[Turn]:
    """A turn, with those that continue it or that it caused. Whether any other depends on it shows in its content."""
    found = {first}
    for turn in timeline.turns[first.number :]:
        cause = turn.lineage[0][1].above if turn.lineage else None
        if not found.isdisjoint((turn.continues, turn.repeats, turn.inbound, cause)):
            found.add(turn)
    if not any(map(RecordedTraffic(timeline).is_models, found)):
        raise RatatoskrError(
            f"{describe_turn(first)} is a tool's request, which goes live only if it has changed; "
            "give --live-from a model's turn"
        )
    return frozenset(found)


class Replayer:
    """Finds the replies of one rerun, and keeps its counts. Without `live`, a request with no reply fails the rerun."""

    def __init__(
        self,
        timeline: Timeline,
        rules: Rules,
        new_run: Run,
        live: LivePolicy | None = None,
        allowed: Iterable[str] = (),
    ) -> None:
        self.timeline, self.live, self.allowed = timeline, live, Hosts(allowed, "--allow")
        self.traffic = RecordedTraffic(timeline)
        self.replayable = [turn for turn in timeline.turns if self._is_replayable(turn.first_stream)]
        self.replayed: dict[Turn, None] = {}
        self.went_live = 0
        self.misses: list[str] = []
        self.divergence = ""  # why the first request that was not replayed was not
        self.first_miss: FirstMiss | None = None
        self.recording = RecordedReplies(timeline.exchanges, "content", rules, new_run)
        self.comparer = self.recording.comparer
        entries = [entry for entry in self.recording.entries if self._is_replayable(timeline.streams[entry.stream])]
        self.matcher = Matcher(entries, "content")
        self._receipts = {  # for each place to which telemetry went, a reply that accepted it
            entry.url: entry for entry in self.recording.entries if _is_a_receipt(timeline.streams[entry.stream])
        }
        self._withheld: set[WaitingReply] = set()
        self._chain: list[tuple[bytes, Turn]] = []  # each replayed request as it came, if a later one may name it
        for entry in entries:
            if turns := self.turns_of(entry):
                entry.label = f"turn {turns[0].number}"
                if self._is_withheld(turns[0]):
                    entry.used = True
                    self._withheld.add(entry)

    @property
    def unused(self) -> list[Turn]:
        """The turns that should have been asked for, and were not."""
        asked = {turn.request.url for turn in self.replayed if turn.request.method in READS}

        def is_excused(turn: Turn) -> bool:
            if turn.request.method in READS and turn.request.url in asked:  # how often a poll is sent depends on timing
                return True
            if self.live and not self.traffic.is_models(turn):
                return jsonrpc.sets_up_a_session(turn.first_stream.request_body())
            return self._is_withheld(turn)

        left = self.traffic.required(turn for turn in self.replayable if turn not in self.replayed)
        return [turn for turn in left if not is_excused(turn)]

    def turns_of(self, entry: WaitingReply | None) -> list[Turn]:
        if not isinstance(entry, RecordedEntry):
            return []
        numbers = (self.timeline.streams[stream].turn for stream in entry.streams)
        return [self.timeline.turns[number] for number in numbers if number is not None]

    def find(self, request: ReceivedRequest, context: RequestContext) -> Reply | Miss:
        found = self.matcher.choose(request, context)
        if isinstance(found, Miss) and found.status == 410 and found.nearest and self._may_repeat(found.nearest):
            found = replace(found.nearest.take(request), entry=found.nearest)
        if isinstance(found, Miss):
            return replace(found, status=404, message=without_credentials(self._explain(found), request))
        assert found.entry
        if damage := self._damage(found.entry):
            return Miss(404, damage, found.entry)
        if not self.live and (change := self._change_in_headers(found.entry, request)):
            return Miss(404, change, found.entry)
        body = body_of(request)
        for turn in self.turns_of(found.entry):
            self.replayed[turn] = None
            if self.live and turn.dialect_at(self.timeline.last).unchained:
                self._chain.append((body, turn))
        return found

    def note_divergence(self, why: str) -> None:
        self.divergence = self.divergence or why

    def count_miss(self, why: str) -> None:
        self.note_divergence(why)
        self.misses.append(why)

    def spend_budget(self) -> str | None:
        """Count a request that is about to go live, or say why it may not."""
        assert self.live
        if self.misses:
            return NOTHING_MORE_IS_SENT
        if self.went_live >= self.live.budget:
            return f"the --budget of {self.live.budget:,} live requests is spent"
        self.went_live += 1
        return None

    def must_not_send(self, miss: Miss) -> bool:
        """Whether the request may be one that a tool has carried out already, though its reply cannot be played."""
        turns = self.turns_of(miss.nearest)
        if miss.differences or not (miss.nearest and self._damage(miss.nearest)):
            return False
        return any(turn.request.method not in READS and not self.traffic.is_models(turn) for turn in turns)

    def receipt_for(self, url: str, request: ReceivedRequest) -> Reply:
        """The answer to telemetry, which is never compared, since it is all times and ids."""
        receipt = self._receipts.get(url)
        return receipt.take(request) if receipt else Reply("", whole(200, b"{}"))

    def self_contained(self, url: str, body: bytes) -> bytes | None:
        """A request with the replayed turns that it names written out, as its server may never have seen them.

        It is None if the protocol has no way to do that.
        """
        read = DialectChooser().parse_request(url, body)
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

    def _is_replayable(self, stream: Stream) -> bool:
        address = self.traffic.address(stream)
        is_allowed = address is not None and address in self.allowed
        return stream.number in self.traffic.answered and not (is_allowed or is_telemetry(stream.request))

    def _is_withheld(self, turn: Turn) -> bool:
        return self.live is not None and turn in self.live.withheld and self.traffic.is_models(turn)

    def _may_repeat(self, entry: WaitingReply) -> bool:
        """Whether a request that has had all its replies gets the last one again."""
        for turn in self.turns_of(entry):
            if is_aside(turn.request.record) or self.traffic.is_polled(turn.request.record):
                return True
            if self.traffic.is_login(turn.request.record):  # its token runs out at another moment
                return True
            if self.live and turn.request.method not in READS:  # or the same order would be placed again
                return not self.traffic.is_models(turn)
        return False

    def _damage(self, entry: WaitingReply) -> str | None:
        for turn in self.turns_of(entry):
            assert isinstance(entry, RecordedEntry)
            for stream in (stream for stream in turn.streams if stream.number in entry.streams):
                if damage := self.traffic.damage(stream):
                    advice = "To fetch it for real," if self.traffic.is_too_long(stream) else "Record it again, or"
                    return f"{describe_turn(turn)} {damage}. {advice} add --allow {entry.host}"
        return None

    def _change_in_headers(self, entry: WaitingReply, request: ReceivedRequest) -> str | None:
        if not isinstance(entry, RecordedReply):
            return None
        recorded = self.timeline.streams[entry.stream].request
        if not recorded.tool or is_aside(recorded):
            return None
        change = change_in_headers(recorded.headers, request.headers, self.comparer)
        return change and f"{entry.label} {change}"

    def _earlier_turns(self) -> Iterator[tuple[JsonObject, list[JsonObject]]]:
        """The request and the events of each replayed turn, the latest first."""
        for body, turn in reversed(self._chain):
            positions = turn.events if turn.document is None else [turn.document]
            items: list[Item] = list(filter(None, (self.timeline.entry(position).item for position in positions)))
            yield jsontext.loads_or(body), objects([jsontext.loads_or(item.data) for item in items])

    def _explain(self, miss: Miss) -> str:
        if miss.status != 410 or not miss.nearest:
            return miss.message
        why = "was not to be replayed" if miss.nearest in self._withheld else "was asked for again"
        return f"{miss.nearest.label} {why}"


def is_telemetry(request: Request) -> bool:
    return is_telemetry_request(request.method, host_of(request.url), url_path(request.url))


def _is_a_receipt(stream: Stream) -> bool:
    is_whole = stream.close is not None and stream.close.how == "complete"
    return is_whole and not stream.failed and is_telemetry(stream.request)
