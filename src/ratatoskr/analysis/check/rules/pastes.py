"""Report the blank lines that an import had to put between events."""

from ratatoskr.analysis.check.catalogue import kind_of
from ratatoskr.analysis.check.rule import RunRule
from ratatoskr.core.records import Gap, Note
from ratatoskr.timeline.stream import Stream


class RestoredBlankLines(RunRule):
    _restored: int | None = None  # the stream

    def note(self, note: Note | Gap, position: int) -> None:
        if isinstance(note, Note) and note.kind == "blank-lines":
            self._restored = note.stream

    def close(self, stream: Stream, position: int) -> None:
        if stream.number == self._restored and stream.turn is not None:
            for first in self.timeline.turns[stream.turn].events[:1]:
                evidence = "the file has none at all; if they were only lost in pasting, the server is not at fault"
                self.findings.add(kind_of("missing-blank-line"), evidence, first, known=position)
