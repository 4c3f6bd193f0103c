"""Find traffic that went past the recorder."""

from ratatoskr.analysis.check.rule import FindingKind, RunRule
from ratatoskr.core.records import Gap, Note

NOT_RECORDED = FindingKind(
    "not-recorded", "recording", "warning", "some traffic went past the proxy",
    "A redirect led around it, or a client refused its certificate or spoke only HTTP/2.",
    "For a redirect, make its target the upstream, or use `ratatoskr run`. Otherwise do as the evidence says.",
)  # fmt: skip


class Unrecorded(RunRule):
    def note(self, note: Note | Gap, position: int) -> None:
        if isinstance(note, Note) and note.kind == "not-recorded":
            self.findings.add(NOT_RECORDED, note.text, position)
