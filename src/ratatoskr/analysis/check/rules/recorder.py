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
    explanation="""
        Ratatoskr could not store or read some bytes of this recording. Your program still received them.

        Most later findings in the same turn become notes, because the gap may be all that is wrong.
    """,
    example="""
        data: one
        (the disk is full for a moment)
        data: three
    """,
    cause="The disk failed or filled while recording, or the file was damaged later. The server is not at fault.",
    advice="Record the run again if the missing part matters.",
    survives_gap=True,
)
LONG_DOWNLOAD = FindingKind(
    code="long-download",
    group="recording",
    severity="note",
    title="only the start of a tool's download was stored",
    explanation="""
        A tool downloaded something large, and the recording holds only its start. Your program was not affected, but
        the recording cannot give the whole download to a rerun.
    """,
    example="""
        request GET /charts/north-sea.csv
        reply 200
          header content-type: text/csv
        depth,latitude,longitude
        (the download passes the size limit)
    """,
    cause=(
        "`run` limits how much of a response it stores, unless the host serves a model. The program received all of it."
    ),
    advice="To store this host's responses in full, name the host with `run --host`.",
    survives_gap=True,
)
RECORDER_DIED = FindingKind(
    code="recorder-died",
    group="recording",
    severity="warning",
    title="the recorder stopped without closing the file",
    explanation="""
        The recording stops abruptly. Everything up to that point can be read, but nobody can tell how the streams
        that were still open ended, so `check` does not judge their endings.
    """,
    example="""
        data: one
        (the recorder is killed)
    """,
    cause="The recorder was killed, or the file was copied while it was still being written.",
    advice="You can use the file as it is. To close it properly, run `ratatoskr pack` on it.",
)
NOT_RECORDED = FindingKind(
    code="not-recorded",
    group="recording",
    severity="warning",
    title="some traffic was not recorded",
    explanation="""
        Your program talked to a server, and the recording does not hold what was said. `check` cannot find faults in
        that traffic, and a rerun cannot replay it.
    """,
    example="""
        (a client refuses the proxy's certificate)
        data: one
    """,
    cause="A redirect led around the proxy, or a connection to a model's host could not be read without breaking it.",
    advice=(
        "For a redirect, point the proxy at its target, or use `ratatoskr run`. "
        "Otherwise follow the hint in the evidence."
    ),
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
