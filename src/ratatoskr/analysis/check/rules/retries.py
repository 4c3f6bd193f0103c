"""Find retries that cost money or cannot help."""

from ratatoskr.analysis.check.rule import FindingKind, ReplyRule
from ratatoskr.core import units
from ratatoskr.core.records import header_value
from ratatoskr.core.wire import statuses
from ratatoskr.dialects.vendors import is_a_retry
from ratatoskr.timeline.turn import Turn, TurnView

PAID_TWICE = FindingKind(
    "paid-twice", "outcome", "warning", "a request is sent again while the server may still be working on it",
    "The client's timeout is shorter than the model needs, and its retry starts the work anew. Both are billed.",
    "Raise the timeout or stream the reply, and lower the SDK's retries.",
    when={"at once": ("A handler or an effect runs twice, or a gateway hedges. Both are billed.", "Send it once.")},
    manual="When the client gave up on the same request after 2 s or more, retried one that had succeeded, or sent "
    "just two at once.",
    persists=True,
)  # fmt: skip
FUTILE_RETRY = FindingKind(
    "futile-retry", "outcome", "warning", "a retry cannot succeed",
    "The client retries every error alike.", "Retry only 408, 409, 429 and 5xx, and wait as `Retry-After` says.",
    manual="For a third try of a refused request, or one that comes before `Retry-After`.", persists=True,
)  # fmt: skip

_LONG_ENOUGH = 2_000_000
_SOON = 60_000_000


class Retries(ReplyRule):
    def replied(self, turn: Turn, view: TurnView, position: int) -> None:
        if (earlier := _repeated(turn, position)) is None:
            return
        (began, ended), now = earlier.times_at(position), turn.request.record.t
        stream, status = earlier.streams_at(position)[-1], earlier.status_at(position)
        close, code = stream.close_at(position), stream.response.status if stream.response else 0
        waited = None if now is None or ended is None else now - ended
        gave_up = status == "cancelled" and close is not None and close.how == "client-closed"
        if (gave_up or code == 504) and began is not None and ended is not None and (waited or 0) < _SOON:
            if ended - began >= _LONG_ENOUGH:
                evidence = f"turn {earlier.number} was given up after {units.duration(ended - began)}, then sent again"
                self.findings.add(PAID_TWICE, evidence, turn.position, known=position)
        elif status == "done" and is_a_retry(turn.request.headers):
            evidence = f"this retries turn {earlier.number}, which the server had answered in full"
            self.findings.add(PAID_TWICE, evidence, turn.position, known=position)
        elif view.status == "done" and self._is_a_double(turn, earlier, position):
            evidence = f"this is the same as turn {earlier.number}, which was still running"
            self.findings.add(PAID_TWICE, evidence, turn.position, known=position, case="at once")
        elif code in statuses.NOT_WORTH_RETRYING and view.status == "error" and (first := _repeated(earlier, position)):
            if first.status_at(position) == "error":
                evidence = f"the same request got {code} in turns {first.number} and {earlier.number}"
                self.findings.add(FUTILE_RETRY, evidence, turn.position, known=position)
        elif stream.response and waited is not None:
            asked = header_value(stream.response.headers, "retry-after")
            if asked.isdecimal() and len(asked) < 9 and 0 <= waited < (int(asked) - 1) * 1e6:
                evidence = (
                    f"turn {earlier.number} was told to wait {asked} s, and this came after {units.duration(waited)}"
                )
                self.findings.add(FUTILE_RETRY, evidence, turn.position, known=position)

    def _is_a_double(self, turn: Turn, earlier: Turn, position: int) -> bool:
        """Three or more at once are samples, taken on purpose."""
        is_open = earlier.times_at(turn.position)[1] is None and self.timeline.has_times
        is_latest = turn.thread.turns.at(position) is turn
        is_a_model = bool(turn.dialect_at(position).provider)
        return (
            is_open and is_latest and is_a_model and not earlier.error.at(position) and not _repeated(earlier, position)
        )


def _repeated(turn: Turn, position: int) -> Turn | None:
    """The turn that sent the same conversation with the same parameters, to the same place."""
    earlier = lineage.repeats if (lineage := turn.lineage.at(position)) else None
    if (
        not (earlier and earlier.request.is_parsed and turn.request.is_parsed)
        or earlier.request.parameter_hashes != turn.request.parameter_hashes
    ):
        return None
    return earlier if earlier.request.url == turn.request.url else None
