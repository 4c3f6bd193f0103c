"""One socket carries many turns. A dialect says which of them each message belongs to."""

from itertools import count

from msgspec import Struct

from ratatoskr.core.jsontext import Json
from ratatoskr.dialects.facts import SPEAKER, Fact, Into, Text


class TurnAssignment(Struct, gc=False):
    """The turn that a message is part of. A number that is new opens a turn, with this `request`."""

    turn: int
    request: Json = None  # the message itself, or what several add up to
    ends: bool = False
    lingers: bool = False  # the reply is complete, but its turn stays open for late parts, such as a transcript
    closes: int | None = None  # an earlier turn, for which nothing more can come


class TurnFinder:
    """Follows one socket. Both methods get a message's JSON, or None, and return None if it is part of no turn.

    For a protocol that no dialect knows, each text from the client starts a turn, which lasts until the next.
    """

    has_terminal_events = False

    def __init__(self) -> None:
        self.numbers = count()
        self._latest: int | None = None

    def sent(self, value: Json) -> TurnAssignment | None:
        self._latest = next(self.numbers)
        return TurnAssignment(self._latest, value)

    def received(self, value: Json) -> TurnAssignment | None:
        self._latest = next(self.numbers) if self._latest is None else self._latest
        return TurnAssignment(self._latest)


def audio_in_words(seconds: float) -> str:
    return f"audio {seconds:.1f} s"


def size_of_base64(text: str) -> int:
    return len(text.rstrip("=")) * 3 // 4


def spoken_by_user(text: str) -> list[Fact]:
    """Return the facts of a transcript of the user's speech that came after its turn had begun."""
    return [Into(SPEAKER, SPEAKER), Text(text), Into("")] if text else []
