"""Which entries the Wire pane lists."""

import re
import time
from array import array
from collections.abc import Iterable
from fnmatch import fnmatchcase

from ratatoskr.core.records import Note
from ratatoskr.timeline.entries import Kind
from ratatoskr.timeline.timeline import Timeline
from ratatoskr.ui.player.search import WINDOW, matches_on_wire

_SOURCE = re.compile(r"(stream|turn):(\d{1,9}|\*)")
_FIELD = re.compile(r"(?:event|stream|turn):")
_UNNAMED = "message"


def is_on_the_side(timeline: Timeline, position: int) -> bool:
    """Whether an entry is a side channel's, or a line of the server's log."""
    if stream := timeline.stream_at(position):
        return stream.is_side_channel
    note = timeline.notes.at(position) if timeline.kinds[position] == Kind.NOTE else None
    return timeline.kinds[position] == Kind.LOG or (isinstance(note, Note) and bool(note.channel))


class Filter:
    """The entries that match every word of a query.

    `-word` excludes, `a|b` takes either, `event:NAME` takes a glob, and `turn:2` or `stream:2` picks a source.
    """

    def __init__(self, timeline: Timeline, query: str, *, with_side_channels: bool = True) -> None:
        self.query = query.strip()
        self.positions = array("I")
        self.hidden = 0  # matches that were left out for being on the side
        self.scanned = 0
        self._timeline = timeline
        self._with_side_channels = with_side_channels or any(word.startswith("stream:") for word in query.split())

    @property
    def behind(self) -> bool:
        return self.scanned < len(self._timeline)

    def advance(self, seconds: float | None) -> None:
        deadline = None if seconds is None else time.perf_counter() + seconds
        while self.behind and (deadline is None or time.perf_counter() < deadline):
            window = range(self.scanned, min(self.scanned + WINDOW, len(self._timeline)))
            kept = set(window)
            for word in re.sub(r"\s*\|\s*", "|", self.query).split():
                if word.startswith("-") and len(word) > 1:
                    kept -= self._matching_any(word[1:], window)
                else:
                    kept &= self._matching_any(word, window)
            shown = [at for at in sorted(kept) if self._with_side_channels or not is_on_the_side(self._timeline, at)]
            self.positions.extend(shown)
            self.hidden, self.scanned = self.hidden + len(kept) - len(shown), window.stop

    def _matching_any(self, word: str, window: range) -> set[int]:
        """In `event:a|b`, both are names of events."""
        field = found[0] if (found := _FIELD.match(word)) else ""
        terms = [term if _FIELD.match(term) else field + term for term in word.split("|") if term] or [word]
        return {position for term in terms for position in self._matching(term, window)}

    def _matching(self, term: str, window: range) -> Iterable[int]:
        timeline = self._timeline
        if term.startswith("event:"):
            return self._named(term.removeprefix("event:").lower(), window)
        if not (source := _SOURCE.fullmatch(term)):
            return matches_on_wire(timeline, term, window.start, window.stop)
        streams = ((at, stream) for at in window if (stream := timeline.stream_at(at)))
        numbers = ((at, stream.turn if source[1] == "turn" else stream.number) for at, stream in streams)
        return (at for at, number in numbers if number is not None and (source[2] == "*" or number == int(source[2])))

    def _named(self, pattern: str, window: range) -> Iterable[int]:
        """Parsing is slow, so only events whose bytes hold the start of the name are parsed."""
        timeline, start = self._timeline, re.split(r"[*?\[]", pattern)[0]
        likely = window if _UNNAMED.startswith(start) else matches_on_wire(timeline, start, window.start, window.stop)
        items = ((at, timeline.entry(at).item) for at in likely if timeline.kinds[at] == Kind.EVENT)
        return (at for at, item in items if item and fnmatchcase((item.name or _UNNAMED).lower(), pattern))
