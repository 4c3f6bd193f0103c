"""What a `RequestRule` is written with. It names suspects, which `rules/refusals.py` weighs."""

from collections import Counter
from collections.abc import Hashable, Iterable
from functools import cached_property

from msgspec import Struct

from ratatoskr.analysis.check.blame import Blame
from ratatoskr.analysis.check.rule import FindingKind
from ratatoskr.core.pointer import JsonEdit
from ratatoskr.dialects.complaints import Complaint, Topic, read_complaint
from ratatoskr.dialects.elements import Element
from ratatoskr.dialects.facts import Error, Severity
from ratatoskr.timeline.context import earlier_version, label_of
from ratatoskr.timeline.digests import Digest
from ratatoskr.timeline.request import Change
from ratatoskr.timeline.timeline import Timeline
from ratatoskr.timeline.turn import Turn

TOPICS_OF_KIND: dict[str, tuple[Topic, ...]] = {
    "thinking": ("thinking",), "signature": ("thinking",), "call": ("pairing", "arguments"), "result": ("pairing",),
    "tool": ("tools",), "reference": ("reference",), "media": ("media",),
}  # fmt: skip
_LOOKS = 4
_RECENT = 64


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


class Attempt:
    """How a turn's request fared: whether the server refused it, and what it said. `closed` is where the turn ended."""

    def __init__(
        self, timeline: Timeline, turn: Turn, refusal: Error | None, looks: Counter[Hashable], closed: int
    ) -> None:
        self.timeline, self.turn, self.request = timeline, turn, turn.request
        self.is_refused, self._refusal = refusal is not None, refusal
        self._looks, self._closed = looks, closed

    @property
    def has_failed(self) -> bool:
        """Whether it was refused, or the tool that it calls failed."""
        results = (call.result.at(self._closed) for call in self.turn.calls(self._closed))
        return self.is_refused or any(result and result.failed for result in results)

    @cached_property
    def complaint(self) -> Complaint | None:
        if self._refusal is None:
            return None
        history = self.request.parsed.history_section
        return read_complaint(self._refusal, self.request.json, history.pointer if history else "")

    def earlier_version(self, change: Change) -> Element | None:
        return earlier_version(self.timeline, self.turn, change)

    def blame(self, index: int, repair: tuple[JsonEdit, ...] = ()) -> Blame:
        return Blame(self.request.element(index).pointer, self.request.origin(index), None, repair)

    def recent_turns(self) -> list[Turn]:
        """The turns of any thread that began just before this one, the latest first."""
        return self.timeline.turns[max(self.turn.number - _RECENT, 0) : self.turn.number][::-1]

    def is_same_server(self, other: Turn) -> bool:
        """Whether another turn went to the same host, with the same scheme."""
        ours, theirs = (each.request.url.split("/")[:3] for each in (self.turn, other))
        return ours == theirs

    def may_read(self, *purpose: Hashable) -> bool:
        """Whether to read bodies for this. What an application does on every turn is looked into only a few times."""
        key = self.turn.thread.number, *purpose
        self._looks[key] += not self.is_refused
        return self.is_refused or self._looks[key] <= _LOOKS


def named(change: Change, was: Digest) -> str:
    what = {"text": f"{was.role} text", "system": "system text", "call": f"call to {was.name}"}.get(was.kind)
    source = f"that turn {change.origin.turn} streamed" if change.origin.streamed else f"of turn {change.origin.turn}"
    return f"the {what or label_of(was)} {source}"


class RequestRule:
    """One is made for a recording, and asked about each request that a dialect could read."""

    def suspects(self, attempt: Attempt) -> Iterable[Suspect]:
        raise NotImplementedError
