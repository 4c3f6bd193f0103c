"""Find retries that cost money or cannot help."""

from ratatoskr.analysis.check.kinds import FindingKind
from ratatoskr.analysis.check.rule import RunRule
from ratatoskr.core import units
from ratatoskr.core.records import header_value
from ratatoskr.core.wire import statuses
from ratatoskr.dialects.vendors import is_a_retry
from ratatoskr.timeline.turn import Turn, TurnView

PAID_TWICE = FindingKind(
    code="paid-twice",
    group="outcome",
    severity="warning",
    title="a request is sent again while the server may still be working on it",
    cause="The client's timeout is shorter than the model needs, and its retry starts the work anew. Both are billed.",
    advice="Raise the timeout or stream the reply, and lower the SDK's retries.",
    when={
        "at once": ("A handler or an effect runs twice, or a gateway hedges. Both are billed.", "Send it once."),
    },
    manual=(
        "When the client gave up on the same request after 2 s or more, retried one that had succeeded, or sent "
        "just two at once."
    ),
    persists=True,
)
FUTILE_RETRY = FindingKind(
    code="futile-retry",
    group="outcome",
    severity="warning",
    title="a retry cannot succeed",
    cause="The client retries every error alike.",
    advice="Retry only 408, 409, 429 and 5xx, and wait as `Retry-After` says.",
    manual="For a third try of a refused request, or one that comes before `Retry-After`.",
    persists=True,
)

# Times are microseconds.
_SHORTEST_TIMEOUT = 2_000_000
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
                evidence = f"turn {earlier.number} was given up after {units.duration(patience)}, then sent again"
                self.findings.add(PAID_TWICE, evidence, turn.position, known=position)
        elif earlier.status_at(position) == "done" and is_a_retry(turn.request.headers):
            evidence = f"this retries turn {earlier.number}, which the server had answered in full"
            self.findings.add(PAID_TWICE, evidence, turn.position, known=position)
        elif view.status == "done" and self._are_just_two_at_once(turn, earlier, position):
            evidence = f"this is the same as turn {earlier.number}, which was still running"
            self.findings.add(PAID_TWICE, evidence, turn.position, known=position, case="at once")
        elif evidence := _why_futile(turn, view, earlier, status, position):
            self.findings.add(FUTILE_RETRY, evidence, turn.position, known=position)

    def _are_just_two_at_once(self, turn: Turn, earlier: Turn, position: int) -> bool:
        """Three or more at once are samples, taken on purpose."""
        was_running = self.timeline.has_times and earlier.times_at(turn.position)[1] is None
        if not was_running or not turn.dialect_at(position).provider or earlier.error.at(position):
            return False
        return turn.thread.turns.at(position) is turn and not _same_request_before(earlier, position)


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
            return f"the same request got {status} in turns {first.number} and {earlier.number}" if was_refused else ""
    response, waited = earlier.streams_at(position)[-1].response, _pause_between(earlier, retry, position)
    if response is None or waited is None:
        return ""
    seconds = header_value(response.headers, "retry-after")
    if seconds.isdecimal() and len(seconds) < 9 and 0 <= waited < (int(seconds) - 1) * 1e6:
        return f"turn {earlier.number} was told to wait {seconds} s, and this came after {units.duration(waited)}"
    return ""
