"""Find retries that cost money or cannot help."""

from collections.abc import Iterator
from itertools import pairwise

from msgspec import Struct

from ratatoskr.analysis.check.findings import Findings
from ratatoskr.analysis.check.kinds import FindingKind
from ratatoskr.analysis.check.rule import RunRule
from ratatoskr.analysis.check.rules.errors import report_as_retried
from ratatoskr.core import units
from ratatoskr.core.records import header_value
from ratatoskr.core.wire import statuses
from ratatoskr.dialects.vendors import is_a_retry
from ratatoskr.timeline.turn import Turn, TurnView

PAID_TWICE = FindingKind(
    code="paid-twice",
    group="outcome",
    severity="warning",
    title="the same request was sent twice, and both may be billed",
    explanation="""
        The client gave up on a slow request and sent it again, retried one that had succeeded, or sent two copies at
        once. The server may do the work both times and charge for both.
    """,
    example="""
        request
          user: When is high tide?
        (3 seconds pass)
        (the client hangs up)
        request
          user: When is high tide?
        reply
          assistant: At noon.
    """,
    cause="The client's timeout is shorter than the model needs, so it retries while the server is still working.",
    advice="Raise the timeout or stream the reply, and lower the SDK's number of retries.",
    when={
        "at once": (
            "A handler or a UI effect runs twice, or a gateway sends a second copy to get a faster answer.",
            "Find what sends the second copy, and send the request only once.",
        ),
    },
    persists=True,
)
FUTILE_RETRY = FindingKind(
    code="futile-retry",
    group="outcome",
    severity="warning",
    title="the client retries when a retry cannot help",
    explanation="""
        The client keeps sending a request that the server refused as invalid, or it retries sooner than the server
        asked. That delays the real error and uses up your rate limit.
    """,
    example="""
        request
          user: When is high tide?
        reply 429
          header retry-after: 30
          error: Slow down.
        request    <-- sent at once, not after 30 seconds
          user: When is high tide?
        reply 429
          error: Slow down.
    """,
    cause="The client retries every error in the same way, whatever the server says.",
    advice="Retry only after 408, 409, 429 and 5xx, and wait as long as `Retry-After` says.",
    persists=True,
)
RETRY_STORM = FindingKind(
    code="retry-storm",
    group="outcome",
    severity="warning",
    title="one failing request is retried many times",
    explanation="""
        Your application, its SDK and a gateway may each retry a failed request. Their attempts multiply: three in
        each of two layers make nine. The user waits longer for the error, and the server has more trouble recovering.
    """,
    example="""
        request
          header x-stainless-retry-count: 0
          user: When is high tide?
        reply 503
        request    <-- the SDK retries
          header x-stainless-retry-count: 1
          user: When is high tide?
        reply 503
        request
          header x-stainless-retry-count: 2
          user: When is high tide?
        reply 503
        request    <-- the application's own loop starts again
          header x-stainless-retry-count: 0
          user: When is high tide?
        reply 503
        request
          header x-stainless-retry-count: 1
          user: When is high tide?
        reply 503
        request
          header x-stainless-retry-count: 2
          user: When is high tide?
        reply 503
    """,
    cause="Several layers each retry, so their attempts multiply and add load to a server that is already failing.",
    advice="Retry in one layer only. Set the SDK's retries to 0, or remove the loop around it, and limit the total.",
    when={
        "one layer": (
            "A retry loop has a high limit or none, or it calls an SDK that also retries without saying so.",
            "Retry in one layer only, and give up after a few tries.",
        ),
    },
)

_STORM_OF_LAYERS, _STORM_OF_ONE_LAYER = 6, 12  # tries
# Times are microseconds.
_SHORTEST_TIMEOUT = 2_000_000
_SHORTEST_BACKOFF = 250_000
_LATEST_RETRY = 60_000_000


class Retries(RunRule):
    def replied(self, turn: Turn, view: TurnView, position: int) -> None:
        earlier = _same_request_before(turn, position)
        if earlier is None:
            return
        stream = earlier.streams_at(position)[-1]
        status = stream.response.status if stream.response else 0
        if (patience := _time_until_given_up(earlier, turn, position)) is not None:
            if patience >= _SHORTEST_TIMEOUT:
                evidence = (
                    f"the client gave up on turn {earlier.number} after {units.duration(patience)}, and sent it again"
                )
                self.findings.add(PAID_TWICE, evidence, turn.position, known=position)
        elif earlier.status_at(position) == "done" and is_a_retry(turn.request.headers):
            evidence = f"this request retries turn {earlier.number}, which the server had answered in full"
            self.findings.add(PAID_TWICE, evidence, turn.position, known=position)
        elif view.status == "done" and self._are_just_two_at_once(turn, earlier, position):
            evidence = f"this request is the same as turn {earlier.number}, which was still running"
            self.findings.add(PAID_TWICE, evidence, turn.position, known=position, case="at once")
        elif evidence := _why_futile(turn, view, earlier, status, position):
            self.findings.add(FUTILE_RETRY, evidence, turn.position, known=position)

    def _are_just_two_at_once(self, turn: Turn, earlier: Turn, position: int) -> bool:
        """Three or more at once are samples, taken on purpose."""
        was_running = self.timeline.has_times and earlier.times_at(turn.position)[1] is None
        if not was_running or not turn.dialect_at(position).provider or earlier.error.at(position):
            return False
        return turn.thread.turns.at(position) is turn and not _same_request_before(earlier, position)


class _Hop(Struct):
    """The tries that one sender made. The application is one sender, and each gateway or service is another."""

    sender: str
    turns: set[Turn] = set()
    rounds: int = 0  # the tries that its SDK did not mark as retries of its own


class _Tries:
    """One request to a model, which was sent again and again because it failed."""

    def __init__(self, first: Turn) -> None:
        self.first = first
        self.hops: list[_Hop] = []  # from the model's end to the application's
        self.unreported: list[Turn] = []
        self.case: str | None = None  # of the finding, once there is one
        self._pauses: list[int] = []
        self._restarts = 0  # how often the pauses doubled and then began again

    def add(self, turn: Turn, pause: int | None) -> None:
        for depth, sent in enumerate(_with_inbound_requests(turn)):
            if depth == len(self.hops):
                self.hops.append(_Hop(_sender_of(sent)))
            hop = self.hops[depth]
            if sent not in hop.turns:
                hop.rounds += int(not hop.turns or not is_a_retry(sent.request.headers))
                hop.turns.add(sent)
                self.unreported.append(sent)
        if pause is not None:
            self._pauses = [*self._pauses[-2:], pause]
            self._restarts += int(_backoff_begins_again(self._pauses))

    @property
    def count(self) -> int:
        return len(self.hops[0].turns)

    def layers(self) -> list[str]:
        """Say by how much each layer that retried multiplied the tries, as in "3 by the SDK"."""
        totals = [("", 1)]
        for hop in reversed(self.hops):
            rounds = hop.rounds
            if self._restarts and rounds == self.count and len(self.hops) == 1:  # this SDK does not mark its retries
                rounds = self._restarts + 1
            sdk = "the SDK" if hop is self.hops[-1] else f"{hop.sender}'s SDK"
            totals += [(hop.sender, rounds), (sdk, len(hop.turns))]
        steps = pairwise(totals)
        return [f"{round(after / before, 1):g} by {who}" for (_, before), (who, after) in steps if after > before]


class RetryStorms(RunRule):
    """Counts tries where they reach the model, and puts them down to the layers that they came through."""

    def __init__(self, findings: Findings) -> None:
        super().__init__(findings)
        self._tries: dict[Turn, _Tries] = {}  # by the latest try, if that failed
        self._still_open: set[Turn] = set()  # the inbound requests of a storm that have yet to close

    def replied(self, turn: Turn, view: TurnView, position: int) -> None:
        if turn in self._still_open:
            self._still_open.remove(turn)
            report_as_retried(self.findings, turn, position)
        if not turn.request_at(position) or not all(
            sent.is_plain_http(position) for _, sent in turn.outbound.upto(position)
        ):
            return
        earlier = turn.repeats
        pause = _pause_between(earlier, turn, position) if earlier else None
        is_a_next_try = earlier in self._tries and 0 <= (pause or 0) < _LATEST_RETRY
        tries = self._tries.pop(earlier) if earlier and is_a_next_try else _Tries(turn)
        tries.add(turn, pause if is_a_next_try else None)
        if turn.has_failed(position):
            self._tries[turn] = tries
        if tries.count >= _STORM_OF_LAYERS:
            self._report(tries, turn, position)

    def _report(self, tries: _Tries, last: Turn, position: int) -> None:
        layers, first = tries.layers(), tries.first
        if len(layers) < 2 and tries.count < _STORM_OF_ONE_LAYER:
            return
        if tries.case is not None:  # the count has grown
            self.findings.withdraw(
                RETRY_STORM,
                position,
                turn=first.number,
                severity="warning",
                case=tries.case,
                unless_seen_after=position,
            )
        tries.case = "" if len(layers) > 1 else "one layer"
        evidence = f"one request was sent {tries.count:,} times, in turns {first.number} to {last.number}"
        if len(layers) > 1:
            evidence += f": {' × '.join(layers)}"
        self.findings.add(RETRY_STORM, evidence, first.position, known=position, case=tries.case)
        for turn in tries.unreported:
            if turn.streams_at(position)[-1].close_at(position):
                report_as_retried(self.findings, turn, position)
            else:
                self._still_open.add(turn)
        tries.unreported = []


def _with_inbound_requests(turn: Turn | None) -> Iterator[Turn]:
    while turn:
        yield turn
        turn = turn.inbound


def _sender_of(turn: Turn) -> str:
    if turn.inbound is None:
        return "the application"
    return "the gateway" if turn.forwards else "the service"


def _backoff_begins_again(pauses: list[int]) -> bool:
    """Whether the last three pauses are like 2 s, 4 s and then 0.1 s."""
    if len(pauses) < 3:
        return False
    short, long, latest = pauses
    return short >= _SHORTEST_BACKOFF and 1.5 * short <= long <= 2.5 * short and latest < 0.75 * long


def _same_request_before(turn: Turn, position: int) -> Turn | None:
    """The turn that sent the same conversation with the same parameters, to the same place."""
    lineage = turn.lineage.at(position)
    earlier = lineage.repeats if lineage else None
    if not (earlier and earlier.request.is_parsed and turn.request.is_parsed):
        return None
    old, new = earlier.request, turn.request
    return earlier if old.parameter_hashes == new.parameter_hashes and old.url == new.url else None


def _time_until_given_up(earlier: Turn, retry: Turn, position: int) -> int | None:
    """How long a turn ran, if the client or a gateway gave up on it and the retry came soon after."""
    stream = earlier.streams_at(position)[-1]
    close = stream.close_at(position)
    has_client_left = earlier.status_at(position) == "cancelled" and close is not None and close.how == "client-closed"
    has_gateway_left = stream.response is not None and stream.response.status == 504
    began, ended = earlier.times_at(position)
    if not (has_client_left or has_gateway_left) or began is None or ended is None:
        return None
    return ended - began if (_pause_between(earlier, retry, position) or 0) < _LATEST_RETRY else None


def _pause_between(earlier: Turn, retry: Turn, position: int) -> int | None:
    ended, sent = earlier.times_at(position)[1], retry.request.record.t
    return None if ended is None or sent is None else sent - ended


def _why_futile(retry: Turn, view: TurnView, earlier: Turn, status: int, position: int) -> str:
    """The evidence for a third try of a refused request, or for one that came too soon. It is empty for any other."""
    if status in statuses.NOT_WORTH_RETRYING and view.status == "error":
        first = _same_request_before(earlier, position)
        if first:
            was_refused = first.status_at(position) == "error"
            return (
                f"the same request was already refused with {status} in turns {first.number} and {earlier.number}"
                if was_refused
                else ""
            )
    response, waited = earlier.streams_at(position)[-1].response, _pause_between(earlier, retry, position)
    if response is None or waited is None:
        return ""
    seconds = header_value(response.headers, "retry-after")
    if seconds.isdecimal() and len(seconds) < 9 and 0 <= waited < (int(seconds) - 1) * 1e6:
        return (
            f"in turn {earlier.number} the server asked for a wait of {seconds} s, "
            f"but the retry came after {units.duration(waited)}"
        )
    return ""
