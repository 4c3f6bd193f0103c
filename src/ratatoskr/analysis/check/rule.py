"""The base classes of rules. A file in `rules/` defines a `FindingKind` for each code, and a subclass of one of these.

    RunRule       sees each whole reply, and whatever spans turns. Start here, with its `replied` hook.
    TurnRule      follows one turn's events as they come, for a finding that must show before the turn ends.
    TextRule      follows one passage of text, or one call's arguments, as it grows.
    RequestRule   looks for faults in a request, which may explain a refusal. It is in `candidates.py`.

Kinds and rules need no registering. `rules.ORDER` says in which order the rules run.
The timeline may be far ahead of a hook, so read it with `.at(position)`: a finding must depend on nothing later.
"""

from bisect import bisect_right
from typing import ClassVar

from ratatoskr.analysis.check.findings import Findings
from ratatoskr.core.records import Gap, Note
from ratatoskr.timeline.stream import Stream
from ratatoskr.timeline.timeline import Observed
from ratatoskr.timeline.turn import Part, Turn, TurnView, text_of

_SEARCHED_BYTES = 256 * 1024


class RunRule:
    """One is made for a recording. Its hooks come in order of position, so it can keep state across turns."""

    def __init__(self, findings: Findings) -> None:
        self.findings, self.timeline = findings, findings.timeline

    def note(self, note: Note | Gap, position: int) -> None:
        """The recorder wrote a note, or bytes were lost."""

    def request(self, turn: Turn, position: int) -> None:
        """The turn's request was read. It is `turn.request`."""

    def close(self, stream: Stream, position: int) -> None:
        """A stream or a side channel closed, and no resume had taken its place."""

    def replied(self, turn: Turn, view: TurnView, position: int) -> None:
        """A turn whose dialect is known closed, and `view` is all that it said. This follows every rule's `close`."""

    def plain_http_closed(self, turn: Turn, position: int) -> None:
        """A tool's request, or one to a service, closed. No other hook of any rule is called for such a turn."""

    def end(self) -> None:
        """The whole file was read, and it will not grow."""

    @staticmethod
    def end_of(turn: Turn, position: int) -> int:
        """The entry to point at for a fault of the whole reply."""
        finish = turn.finish.position_at(position) if turn.finish.at(position) else None
        return finish or turn.terminal or position


class TurnRule:
    """One is made for each turn. Its hooks come in order within the turn, but turns are taken in any order."""

    def __init__(self, findings: Findings, turn: Turn) -> None:
        self.findings, self.timeline, self.turn = findings, findings.timeline, turn

    def claim(self, observed: Observed) -> bool:
        """A dialect found something. Return True to report it here, and not as it stands."""
        return False

    def advance(self, new: range) -> None:
        """The entries at these positions came. They may be one or a million, and of other turns too."""

    def terminal(self, position: int) -> None:
        """The terminal event came."""

    def close(self, stream: Stream, position: int) -> None:
        """The turn's latest stream closed. A resume may yet follow."""

    def start_of_body(self, stream: Stream, close: int) -> bytes:
        """As much of a closed stream's body as is worth searching. It is empty if the stream held no event."""
        has_events = self.turn.event_count(stream.position) < self.turn.event_count(close)
        return stream.body(0, min(stream.size, _SEARCHED_BYTES)) if has_events else b""

    def event_at(self, stream: Stream, close: int, offset: int) -> int:
        """The position of the event that holds this offset of the body, or else of the nearest one."""
        events = self.turn.events
        first, last = self.turn.event_count(stream.position), self.turn.event_count(close) - 1
        return events[bisect_right(events, offset, first, last, key=self.timeline.ends.__getitem__)]


class TextRule(TurnRule):
    """One is made for each passage, and each call's arguments, that it `reads`. Only `grow` and `close` are called."""

    reads: ClassVar[tuple[str, ...]] = ("text", "thinking", "refusal", "choice", "aside", "call")

    def __init__(self, findings: Findings, turn: Turn, part: Part) -> None:
        self.findings, self.timeline, self.turn = findings, findings.timeline, turn
        self.part, self.text = part, text_of(part)

    def grow(self, new: str, start: int, upto: int) -> None:
        """By the position `upto`, one delta or many had added `new` at the offset `start` of `self.text`."""
