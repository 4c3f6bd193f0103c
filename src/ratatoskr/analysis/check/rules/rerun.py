"""Find the request at which a rerun parted from its recording."""

from ratatoskr.analysis.check.findings import Blame, Findings
from ratatoskr.analysis.check.kinds import FindingKind
from ratatoskr.analysis.check.rule import RunRule
from ratatoskr.core.jsontext import as_count, as_object, as_text
from ratatoskr.core.records import Gap, Note
from ratatoskr.timeline.stream import Stream

NOT_IN_RECORDING = FindingKind(
    code="not-in-recording",
    group="program",
    severity="error",
    title="a rerun sent a request that its recording cannot answer",
    explanation="""
        A rerun answers your program's requests from a recording. This request matches none of the recorded ones, so
        your code, prompt or data has changed. The finding shows how it differs from the nearest one.

        Only the first such request is reported, because the others usually follow from it.
    """,
    example="""
        request
          user: When is low tide?
        (in the recording, the user asked about high tide)
        reply 424
          error: ratatoskr: the recording cannot answer this request
    """,
    cause=(
        "The program behaved differently from when it was recorded. "
        "The error that it got came from the rerun, not a server."
    ),
    advice="Undo the change. If you meant it, accept it with `ratatoskr rerun FILE --update -- COMMAND`.",
    shows_bytes=False,
    survives_gap=True,
)


class RerunMisses(RunRule):
    def __init__(self, findings: Findings) -> None:
        super().__init__(findings)
        self._missed: set[int | None] = set()  # streams

    def close(self, stream: Stream, position: int) -> None:
        if stream.number in self._missed:  # its status is the rerun's own, and says nothing of any server
            self.findings.withdraw_ending(stream.number, position)

    def note(self, note: Note | Gap, position: int) -> None:
        if isinstance(note, Note) and note.kind == "miss":
            if not self._missed:
                self._report(note, position)
            self._missed.add(note.stream)

    def _report(self, note: Note, position: int) -> None:
        place = as_object(note.data)
        where = as_text(place.get("where"))
        blame = Blame(where, offset=as_count(place.get("offset"))) if where.startswith("/") else None
        self.findings.add(NOT_IN_RECORDING, note.text, position, blame=blame)
