"""What a `RequestRule` is written with. It returns candidate causes, which `refusals.py` scores and reports."""

from collections import Counter
from collections.abc import Hashable, Iterable
from functools import cached_property

from msgspec import Struct

from ratatoskr.analysis.check.findings import Blame
from ratatoskr.analysis.check.kinds import FindingKind
from ratatoskr.core.pointer import JsonEdit
from ratatoskr.dialects.complaints import Complaint, Topic, read_complaint
from ratatoskr.dialects.elements import Element
from ratatoskr.dialects.facts import Error, Severity
from ratatoskr.timeline.context import earlier_version, label_of
from ratatoskr.timeline.digests import Digest
from ratatoskr.timeline.request import Change, Origin
from ratatoskr.timeline.timeline import Timeline
from ratatoskr.timeline.turn import Turn

# What a server's complaint about each kind of element would speak of.
TOPICS_OF_KIND: dict[str, tuple[Topic, ...]] = {
    "thinking": ("thinking",),
    "signature": ("thinking",),
    "call": ("pairing", "arguments"),
    "result": ("pairing",),
    "tool": ("tools",),
    "reference": ("reference",),
    "media": ("media",),
}
_MOST_READS = 4  # of accepted requests, for one purpose in one thread
_RECENT_TURNS = 64


class Candidate(Struct, kw_only=True):
    """Something in a request that may be wrong, and may be why the server refused it."""

    kind: FindingKind
    evidence: str
    blame: Blame
    case: str = ""  # a key of `kind.when`
    if_accepted: Severity | None = None  # its severity if it caused no refusal. With None it is then not reported
    is_fatal: bool = False  # most servers refuse it, so it explains a refusal that names nothing
    topics: tuple[Topic, ...] = ()  # what a complaint about it would speak of
    names: tuple[str, ...] = ()  # the ids, keys and tools that such a complaint would name


class Attempt:
    """A turn's request, and how it fared: whether the server refused it, and what the server said."""

    def __init__(
        self, timeline: Timeline, turn: Turn, *, refusal: Error | None, reads: Counter[Hashable], closed_at: int
    ) -> None:
        self.timeline, self.turn, self.request = timeline, turn, turn.request
        self.is_refused = refusal is not None
        self._refusal = refusal
        self._reads = reads
        self._closed_at = closed_at

    @property
    def has_failed(self) -> bool:
        """Whether it was refused, or the tool that it calls failed."""
        results = (call.result.at(self._closed_at) for call in self.turn.calls(self._closed_at))
        return self.is_refused or any(result and result.failed for result in results)

    @cached_property
    def complaint(self) -> Complaint | None:
        if self._refusal is None:
            return None
        history = self.request.parsed.history_section
        return read_complaint(self._refusal, self.request.json, history.pointer if history else "")

    def is_from_last_reply(self, origin: Origin) -> bool:
        """Whether an element was streamed by the turn that this one continues."""
        parent = self.turn.continues
        return origin.streamed and parent is not None and origin.turn == parent.number

    def earlier_version(self, change: Change) -> Element | None:
        return earlier_version(self.timeline, self.turn, change)

    def blame(self, index: int, repair: tuple[JsonEdit, ...] = ()) -> Blame:
        return Blame(self.request.element(index).pointer, self.request.origin(index), repair=repair)

    def recent_turns(self) -> list[Turn]:
        """The turns of any thread that began just before this one, the latest first."""
        return self.timeline.turns[max(self.turn.number - _RECENT_TURNS, 0) : self.turn.number][::-1]

    def is_same_server(self, other: Turn) -> bool:
        """Whether another turn went to the same host, with the same scheme."""
        return self.request.url.split("/")[:3] == other.request.url.split("/")[:3]

    def may_read(self, *purpose: Hashable) -> bool:
        """Whether to read bodies for this purpose. Each call counts.

        Reading is slow, so what an application does on every turn is looked into only a few times.
        """
        if self.is_refused:
            return True
        key = self.turn.thread.number, *purpose
        self._reads[key] += 1
        return self._reads[key] <= _MOST_READS


class RequestRule:
    """One is made for a recording, and asked about each request that a dialect could read."""

    def candidates(self, attempt: Attempt) -> Iterable[Candidate]:
        raise NotImplementedError


def describe_element(was: Digest, origin: Origin) -> str:
    """Such as "the call to weather from turn 2"."""
    return f"{name_of(was)} from turn {origin.turn}"


def name_of(part: Digest) -> str:
    """Name a part of a request as a sentence would, such as "the system prompt" or "the call to weather"."""
    names = {
        "text": f"the {part.role} message",
        "system": "the system prompt",
        "call": f"the call to {part.name}" if part.name else "the tool call",
        "result": f"the result of {part.name}" if part.name else "the tool result",
        "other": f"the {part.name or 'unknown'} part",
    }
    return names.get(part.kind) or f"the {label_of(part)}"
