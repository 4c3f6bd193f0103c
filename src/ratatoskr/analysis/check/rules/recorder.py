"""Find what the recording itself lacks."""

from ratatoskr.analysis.check.kinds import FindingKind
from ratatoskr.analysis.check.rule import RunRule
from ratatoskr.core.records import Gap, Note
from ratatoskr.timeline.describe import describe_gap
from ratatoskr.timeline.stream import Stream
from ratatoskr.timeline.turn import Turn

LOST_BYTES = FindingKind(
    code="lost-bytes",
    group="recording",
    severity="warning",
    title="part of the recording is missing",
    cause="The disk failed or filled while recording, or the file was damaged later. The server is not at fault.",
    advice="Record again if the missing part matters. What follows in the same turn is reported only as notes.",
    survives_gap=True,
)
LONG_DOWNLOAD = FindingKind(
    code="long-download",
    group="recording",
    severity="note",
    title="only the start of a tool's download was stored",
    cause="`run` limits how much it stores of a reply from a host that is not a model's. The program got all of it.",
    advice="To store this host's replies whole, name it with `run --host`.",
    survives_gap=True,
)
RECORDER_DIED = FindingKind(
    code="recorder-died",
    group="recording",
    severity="warning",
    title="the recorder stopped without closing the file",
    cause="It was killed, or the file was copied while it was still being written.",
    advice="All that was received is here, but how any open stream ended is unknown. `ratatoskr pack` closes the file.",
)
NOT_RECORDED = FindingKind(
    code="not-recorded",
    group="recording",
    severity="warning",
    title="some traffic went past the proxy",
    cause="A redirect led around it, or a connection to a model's host could not be read without breaking it.",
    advice="For a redirect, make its target the upstream, or use `ratatoskr run`. Otherwise do as the evidence says.",
)


class Losses(RunRule):
    def note(self, note: Note | Gap, position: int) -> None:
        if isinstance(note, Gap):
            self.findings.add(LONG_DOWNLOAD if note.by_limit else LOST_BYTES, describe_gap(note), position)

    def close(self, stream: Stream, position: int) -> None:
        if stream.turn is not None and was_left_open(stream):
            self.findings.add(RECORDER_DIED, f"stream {stream.number} was still open", position)

    def plain_http_closed(self, turn: Turn, position: int) -> None:
        self.close(turn.streams[-1], position)

    def end(self) -> None:
        last = self.timeline.last
        if self.timeline.reader.state == "died" and not was_left_open(self.timeline.stream_at(last)):
            self.findings.add(RECORDER_DIED, "the file has no end record", last)


def was_left_open(stream: Stream | None) -> bool:
    """Whether the recorder died first, so that how the stream ended is unknown."""
    return bool(stream and stream.close and stream.close.how == "died")


class Unrecorded(RunRule):
    def note(self, note: Note | Gap, position: int) -> None:
        if isinstance(note, Note) and note.kind == "not-recorded":
            self.findings.add(NOT_RECORDED, note.text, position)
