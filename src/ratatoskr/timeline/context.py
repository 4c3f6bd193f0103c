"""What a turn's model was given, where each element came from, and what differs from the turn that it continues."""

from itertools import islice
from typing import Literal, Self

from msgspec import Struct

from ratatoskr.dialects.elements import HistoryHolder
from ratatoskr.timeline.alignment import State
from ratatoskr.timeline.digests import Digest


class Origin(Struct, frozen=True, gc=False):
    """The entry that began to stream an element, or else the request that first held it."""

    turn: int
    position: int
    streamed: bool = False


class Held:
    """Digests with their origins. It never changes, and shares its lists with the longer ones made from it."""

    __slots__ = ("_digests", "_length", "_origins")

    def __init__(self, digests: list[Digest], origins: list[Origin]) -> None:
        self._digests, self._origins, self._length = digests, origins, len(digests)

    def __len__(self) -> int:
        return self._length

    def digests(self) -> list[Digest]:
        return self._digests[: self._length]

    def origins(self) -> list[Origin]:
        return self._origins[: self._length]

    def digest(self, index: int) -> Digest:
        return self._digests[index]

    def origin(self, index: int) -> Origin:
        return self._origins[index]

    def spliced(self, keep: int, digests: list[Digest], origins: list[Origin]) -> Self:
        """The first `keep` of these, followed by others."""
        if keep == self._length and not digests:
            return self
        if keep < len(self._digests):
            return type(self)(self._digests[:keep] + digests, self._origins[:keep] + origins)
        self._digests += digests
        self._origins += origins
        return type(self)(self._digests, self._origins)


class Change(Struct, gc=False):
    """How an element of a request differs from before, or an earlier one that the request lacks."""

    state: State | Literal["dropped"]
    index: int  # among the request's elements; for a dropped one, that of the element before which it belongs
    was: Digest | None  # the earlier version, or what a doubled one repeats
    origin: Origin  # of `was`, or of the element itself if it is new


class Context(Struct):
    """The request's elements are its `preamble` (leading tools and system text), then `history` less `inherited`."""

    preamble: Held
    history: Held
    held_by: HistoryHolder
    inherited: int  # how many of `history` the server kept from earlier turns, so that the request lacks them
    changes: list[Change]  # in the order of the request, without what is kept
    # The first element that is not spelled as it was in the turn before, where a prompt cache must stop matching.
    # None if the request only adds to the end.
    diverges_at: int | None
    parameters: dict[str, int]  # a hash of each
    changed_parameters: list[str]  # added, removed or altered since the turn before

    def digests(self) -> list[Digest]:
        """One for each of the request's elements."""
        return [*self.preamble.digests(), *islice(self.history.digests(), self.inherited, None)]

    def origin(self, index: int) -> Origin:
        count = len(self.preamble)
        return self.preamble.origin(index) if index < count else self.history.origin(index - count + self.inherited)

    def states(self) -> dict[int, State]:
        """By index, for the elements that are not kept."""
        return {change.index: change.state for change in self.changes if change.state != "dropped"}

    def dropped(self) -> list[Change]:
        return [change for change in self.changes if change.state == "dropped"]
