"""What is wrong with the stream, as far as was known at the cursor."""

from itertools import takewhile

from ratatoskr.analysis.check.findings import Finding
from ratatoskr.core.credentials.detector import without_keys
from ratatoskr.core.records import Frame
from ratatoskr.timeline.sources import describe_source
from ratatoskr.ui.dashboard.layout.document import Document, LazyBlock
from ratatoskr.ui.dashboard.layout.figures import side_by_side
from ratatoskr.ui.dashboard.layout.lines import Fragment, Line, label, paragraph, wrap
from ratatoskr.ui.dashboard.panes.pane import Pane, clipped, empty, pointing_at, severity_sign


def report_lines(report: Finding, source: Frame | None, width: int, *, in_full: bool = True) -> list[Line]:
    """Lay out a finding's title, place and evidence, and if `in_full` also its cause and advice."""
    lines = wrap([label(report.title, f"bold {report.severity}")], width, [severity_sign(report.severity)])
    where = [
        report.code,
        report.turn is not None and f"turn {report.turn}",
        report.event is not None and f"event {report.event}",
        report.blame and report.blame.pointer,
        report.count > 1 and f"{report.count:,} times",
    ]
    lines += paragraph(
        " · ".join(part for part in where if part and isinstance(part, str)), width, "muted", Fragment("  ")
    )
    if source:
        lines += paragraph(clipped(describe_source(source)), width, "name", Fragment("  "))
        if in_full and source.text:
            lines += paragraph(clipped(without_keys(source.text).strip()), width, "muted", Fragment("  │ ", "muted"))
    lines += paragraph(clipped(report.evidence), width, "", Fragment("  "))
    if in_full and report.blame and (versions := report.blame.versions):
        lines += side_by_side(versions.before, versions.after, width)
    if in_full:
        lines += paragraph(report.cause, width, "", Fragment("  why ", "muted"))
        lines += paragraph(report.advice, width, "", Fragment("  try ", "muted"))
    return [*pointing_at(report.position, lines), Line()]


class FindingsPane(Pane):
    title = "Findings"

    def badge(self) -> list[Fragment]:
        severities = [report.severity for report in self.player.reports() if report.severity != "note"]
        return [Fragment(f" {len(severities)}", "error" if "error" in severities else "warning")] if severities else []

    def is_urgent(self) -> bool:
        turn = self.player.turn
        return self.player.mode == "following" and bool(turn and self.player.faults_of(turn))

    def subject(self) -> object:
        return self.player.position if self.player.mode == "paused" else None

    def show_subject(self, document: Document, height: int) -> None:
        positions = [report.position for report in self._reports()]
        if self.player.position in positions:
            self.viewport.top, self.viewport.held = (0, 0, positions.index(self.player.position), 0), False

    def other_end(self) -> int | None:
        """For a finding about a request, find the entry that first held or streamed the element at fault."""
        turn = self.player.turn
        own = [report for report in self._reports() if turn and report.turn == turn.number]
        own.sort(key=lambda report: report.position != self.player.position)
        return next((report.blame.origin.position for report in own if report.blame and report.blame.origin), None)

    def source(self) -> Frame | None:
        """Take the finding at the cursor, or else the first that is listed. Notes come last."""
        position = self.player.position
        reports = sorted(self._reports(), key=lambda report: (report.position != position, report.severity == "note"))
        return next(filter(None, map(self.state.source_of, reports)), None)

    def activate(self) -> None:
        for report in self.player.reports_about(self.player.position):
            if report.blame:
                self.state.show_part(report.blame.pointer)
                return

    def document(self, width: int) -> Document:
        reports = self._reports()
        if not reports:
            later = len(self.player.reports(self.timeline.last))
            return empty(
                f"Nothing wrong so far. {later:,} later: press ! to go there." if later else "Nothing wrong.", width
            )

        def lines_of(index: int) -> list[Line]:
            return report_lines(reports[index], self.state.source_of(reports[index]), width)

        return Document.of(LazyBlock(len(reports), lines_of))

    def _reports(self) -> list[Finding]:
        """List the findings known at the cursor, and those about its entry that only later entries revealed."""
        position, known = self.player.position, self.player.reports()
        codes = {report.code for report in takewhile(lambda report: report.position == position, reversed(known))}
        return known + [report for report in self.player.reports_about(position) if report.code not in codes]
