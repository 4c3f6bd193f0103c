"""What a `RequestRule` is written with. It names suspects, which `rules/refusals.py` weighs."""

from collections import Counter
from collections.abc import Hashable, Iterable

from msgspec import Struct

from ratatoskr.check.blame import Blame
from ratatoskr.check.rule import FindingKind
from ratatoskr.dialects.base import Dialect
from ratatoskr.dialects.complaints import Topic
from ratatoskr.dialects.demands import Demands
from ratatoskr.dialects.facts import Severity
from ratatoskr.timeline.given import Given
from ratatoskr.timeline.timeline import Timeline
from ratatoskr.timeline.turn import Turn

_LOOKS = 4


class Suspect(Struct):
    """Something in a request that may be wrong."""

    kind: FindingKind
    evidence: str
    blame: Blame | None
    case: str = ""
    if_accepted: Severity | None = None  # None if it matters only to a server that refuses it
    is_fatal: bool = False  # most servers refuse it, so it explains a refusal that names nothing
    topics: tuple[Topic, ...] = ()  # what a complaint about it would speak of
    names: tuple[str, ...] = ()  # the ids, keys and tools that such a complaint would name


class Examined(Given):
    """A request, once it is known whether the server refused it."""

    def __init__(
        self, timeline: Timeline, turn: Turn, demands: Demands, is_refused: bool, looks: Counter[Hashable]
    ) -> None:
        super().__init__(timeline, turn)
        self.demands, self.is_refused = demands, is_refused
        self.dialect: Dialect = turn.asked[0][1].dialect
        self._looks = looks

    def may_read(self, *purpose: Hashable) -> bool:
        """Whether to read bodies for this. What an application does on every turn is looked into only a few times."""
        key = self.turn.thread.number, *purpose
        self._looks[key] += not self.is_refused
        return self.is_refused or self._looks[key] <= _LOOKS


class RequestRule:
    """One is made for a recording, and asked about each request that a dialect could read."""

    def suspects(self, request: Examined) -> Iterable[Suspect]:
        raise NotImplementedError
