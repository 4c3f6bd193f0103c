"""Find what the recording itself lacks."""

from ratatoskr.analysis.check.rule import FindingKind, RunRule
from ratatoskr.core.records import Gap, Note
from ratatoskr.timeline.describe import describe_gap
from ratatoskr.timeline.stream import Stream

LOST_BYTES = FindingKind(
    "lost-bytes", "recording", "warning", "part of the recording is missing",
    "The disk failed or filled while recording, or the file was damaged later. The server is not at fault.",
    "Record again if the missing part matters. What follows in the same turn is reported only as notes.",
    survives_gap=True,
)  # fmt: skip
RECORDER_DIED = FindingKind(
    "recorder-died", "recording", "warning", "the recorder stopped without closing the file",
    "It was killed, or the file was copied while it was still being written.",
    "All that was received is here, but how any open stream ended is unknown. `ratatoskr pack` closes the file.",
)  # fmt: skip


class Losses(RunRule):
    def note(self, note: Note | Gap, position: int) -> None:
        if isinstance(note, Gap):
            self.findings.add(LOST_BYTES, describe_gap(note), position)

    def close(self, stream: Stream, position: int) -> None:
        if stream.turn is not None and was_left_open(stream):
            self.findings.add(RECORDER_DIED, f"stream {stream.number} was still open", position)

    def end(self) -> None:
        last = self.timeline.last
        if self.timeline.reader.state == "died" and not was_left_open(self.timeline.stream_at(last)):
            self.findings.add(RECORDER_DIED, "the file has no end record", last)


def was_left_open(stream: Stream | None) -> bool:
    """Whether the recorder died first, so that how the stream ended is unknown."""
    return bool(stream and stream.close and stream.close.how == "died")
