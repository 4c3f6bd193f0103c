"""What a file in `rules/` is written with: a `FindingKind` for each code, and a subclass of one of these rules,
or of `suspects.RequestRule`.

Both are found by being there. A rule runs after the rules of the modules that its own module imports.
The timeline may be far ahead of a hook, so read it with `.at(position)`: a finding depends on nothing later.
"""

from typing import TYPE_CHECKING, ClassVar

from msgspec import Struct

from ratatoskr.core.records import Gap, Note
from ratatoskr.dialects.elements import ParsedRequest
from ratatoskr.dialects.facts import Severity
from ratatoskr.timeline.observed import Observed
from ratatoskr.timeline.stream import Stream
from ratatoskr.timeline.turn import Part, Turn, TurnView, text_of

if TYPE_CHECKING:
    from ratatoskr.analysis.check.findings import Findings


class FindingKind(Struct, frozen=True, forbid_unknown_fields=True):
    """The catalogue's entry for one code. `python -m tests.analysis.check.test_catalogue` writes it into the docs."""

    code: str  # permanent, unlike the words
    group: str  # its heading in docs/findings.md
    severity: Severity  # the usual one
    title: str
    cause: str
    advice: str
    when: dict[str, tuple[str, str]] = {}  # a sharper cause and advice, by a case that the evidence tells apart
    manual: str = ""  # more for docs/findings.md: thresholds, and what is not reported
    mark: str = ""  # a pattern for the bytes to underline: its last group, or else all of it
    shows_bytes: bool = True
    survives_gap: bool = False  # else it is only a note once the recording has lost bytes of its turn
    leaves_unread: bool = False  # the event at fault could not be read
    follows_unread: bool = False  # a missing event brings it about: one that was unread, or an injected `drop`
    injected_by: tuple[str, ...] = ()  # the kinds of `--fault` that bring it about
    explains_early_end: bool = False  # at a close, it stands in for `no-terminal-event` and its like
    explains: tuple[str, ...] = ()  # the codes of its symptoms, which are left out of a turn that has this finding
    persists: bool = False  # its cause lasts, so later turns of a thread only add to the count of the first


class RunRule:
    """One is made for a recording. Its hooks come in order of position, so it can keep state across turns."""

    def __init__(self, findings: "Findings") -> None:
        self.findings, self.timeline = findings, findings.timeline

    def note(self, note: Note | Gap, position: int) -> None:
        """The recorder wrote a note, or bytes were lost."""

    def request(self, turn: Turn, position: int) -> None:
        """The turn's request was read. It is `turn.request`."""

    def close(self, stream: Stream, position: int) -> None:
        """A stream or a side channel closed, and no resume had taken its place."""

    def end(self) -> None:
        """The whole file was read, and it will not grow."""


class TurnRule:
    """One is made for each turn. Its hooks come in order within the turn, but turns are taken in any order."""

    def __init__(self, findings: "Findings", turn: Turn) -> None:
        self.findings, self.timeline, self.turn = findings, findings.timeline, turn

    def ask(self) -> ParsedRequest | None:
        """The turn's request, if a dialect could read it."""
        return self.turn.request.parse() if self.turn.request.is_parsed else None

    def claim(self, observed: Observed) -> bool:
        """A dialect found something. Return True to report it here, and not as it stands."""
        return False

    def advance(self, new: range) -> None:
        """The entries at these positions came. They may be one or a million, and of other turns too."""

    def terminal(self, position: int) -> None:
        """The terminal event came."""

    def close(self, stream: Stream, position: int) -> None:
        """The turn's latest stream closed. A resume may yet follow."""


class TextRule(TurnRule):
    """One is made for each passage, and each call's arguments, that it `reads`. Only `grow` and `close` are called."""

    reads: ClassVar[tuple[str, ...]] = ("text", "thinking", "refusal", "choice", "aside", "call")

    def __init__(self, findings: "Findings", turn: Turn, part: Part) -> None:
        self.findings, self.timeline, self.turn = findings, findings.timeline, turn
        self.part, self.text = part, text_of(part)

    def grow(self, new: str, start: int, upto: int) -> None:
        """By the position `upto`, one delta or many had added `new` at the offset `start` of `self.text`."""


class ReplyRule:
    """One is made for a recording, and shown each whole turn, in the order in which they close."""

    def __init__(self, findings: "Findings") -> None:
        self.findings, self.timeline = findings, findings.timeline

    def replied(self, turn: Turn, view: TurnView, position: int) -> None:
        raise NotImplementedError

    @staticmethod
    def end_of(turn: Turn, position: int) -> int:
        """The entry to point at for a fault of the whole reply."""
        finish = turn.finish.position_at(position) if turn.finish.at(position) else None
        return finish or turn.terminal or position
