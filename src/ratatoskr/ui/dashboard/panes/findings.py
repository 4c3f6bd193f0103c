"""The Findings pane lists what is wrong, each cause with its consequences beneath it."""

from collections.abc import Iterator
from functools import partial

from ratatoskr.analysis.check.findings import Finding, describe_event
from ratatoskr.analysis.check.path import depth_of, origin_of, path_in_words
from ratatoskr.core.records import Frame
from ratatoskr.timeline.sources import describe_source
from ratatoskr.timeline.turn import Turn
from ratatoskr.ui.dashboard.layout.document import Document, LazyBlock
from ratatoskr.ui.dashboard.layout.lines import Fragment, Line, first_lines, label, paragraph, with_details, wrap
from ratatoskr.ui.dashboard.panes.pane import Hint, Pane, empty, severity_sign
from ratatoskr.ui.dashboard.state import ViewState

_DEEPEST_INDENT = 3
_LINES_OF_EVIDENCE = 2  # of a finding that is not picked


def title_lines(finding: Finding, width: int, lead: str = "") -> list[Line]:
    first = [Fragment(lead, "muted"), severity_sign(finding.severity)]
    return wrap([label(finding.title, f"bold {finding.severity}")], width, first)


def place_lines(state: ViewState, finding: Finding, width: int, indent: str = "  ", *more: str) -> list[Line]:
    """Lay out a finding's code and where it is."""
    details = [
        finding.turn is not None and f"turn {finding.turn}",
        describe_event(state.timeline, finding),
        finding.count > 1 and f"{finding.count:,} times",
        *more,
    ]
    return with_details([label(finding.code, "muted")], details, width, [Fragment(indent)])


def finding_lines(state: ViewState, finding: Finding, width: int, depth: int = 0, *, in_full: bool) -> list[Line]:
    """Lay out a finding's title, place, line of code and evidence. `depth` is the number of causes above it."""
    lead = f"{' ' * (min(depth, _DEEPEST_INDENT) - 1)}└ " if depth else ""
    indent, source = " " * (len(lead) + 2), state.source_of(finding)
    evidence = paragraph(finding.evidence, width - 1, "", Fragment(indent))
    if not in_full:
        evidence = first_lines(evidence, _LINES_OF_EVIDENCE)
    place = place_lines(state, finding, width, indent, describe_source(source) if source else "")
    return [*title_lines(finding, width, lead), *place, *evidence]


class AboutAFinding(Pane):
    """A pane in which the keys for the line of code, the origin, resend and copy all act on one finding."""

    def finding(self) -> Finding | None:
        raise NotImplementedError

    def source(self) -> Frame | None:
        finding = self.finding()
        return self.state.source_of(finding) if finding else None

    def other_end(self) -> int | None:
        finding = self.finding()
        return origin_of(self.timeline, finding) if finding else None

    def turn_to_resend(self) -> Turn | None:
        if (finding := self.finding()) is None:
            return self.player.turn
        proof = self.state.path_of(finding).proof
        number = proof.resend_turn if proof and proof.resend_turn is not None else finding.turn
        return None if number is None else self.timeline.turns[number]

    def copy(self) -> str:
        finding = self.finding()
        return "\n".join(path_in_words(self.state.path_of(finding))) if finding else ""

    def hints(self) -> Iterator[Hint]:
        if (finding := self.finding()) is None:
            return
        if self.source():
            yield "edit", "edit the line"
        if finding.turn is not None and not self.timeline.reader.header.log:
            yield "resend", "resend"
        if finding.blame and finding.blame.origin:
            yield "other-end", "origin"


class FindingsPane(AboutAFinding):
    title = "Findings"

    def badge(self) -> list[Fragment]:
        severities = [report.severity for report in self.player.listed_findings() if report.severity != "note"]
        return [Fragment(f" {len(severities)}", "error" if "error" in severities else "warning")] if severities else []

    def is_urgent(self) -> bool:
        turn = self.player.turn
        return self.player.mode == "following" and bool(turn and self.player.faults_of(turn))

    def finding(self) -> Finding | None:
        index = self.player.finding_index()
        return None if index is None else self.player.listed_findings()[index]

    def subject(self) -> object:
        return self.player.finding_index(), self.player.position if self.player.mode == "paused" else None

    def show_subject(self, document: Document, height: int) -> None:
        if (index := self.player.finding_index()) is not None:
            last_line = len(document.blocks(0)[0].lines(index)) - 1
            for line in (last_line, 0):  # show all of it, or else its start
                self.viewport.reveal(document, (0, 0, index, line), height, context=0)

    def move(self, count: int) -> None:
        """A page is a few findings, as each takes several lines."""
        if (index := self.player.finding_index()) is not None:
            findings = self.player.listed_findings()
            step = count if abs(count) == 1 else round(count / 5)
            self.player.pick(findings[min(max(index + step, 0), len(findings) - 1)])

    def activate(self) -> None:
        if finding := self.finding():
            self.state.show_path(finding)

    def hints(self) -> Iterator[Hint]:
        if self.finding():
            yield "open", "open"
        yield from super().hints()

    def document(self, width: int) -> Document:
        findings, picked = self.player.listed_findings(), self.player.finding_index()
        if not findings:
            later = len(self.player.answer())
            return empty(
                f"Nothing wrong so far. {later:,} later: press ! to go there." if later else "Nothing wrong.", width
            )

        def lines_of(index: int) -> list[Line]:
            finding = findings[index]
            lines = finding_lines(self.state, finding, width, depth_of(findings, finding), in_full=index == picked)
            for line in lines:
                line.action = partial(self.state.show_path if index == picked else self.player.pick, finding)
            if index == picked:
                lines[0].fill = "cursor"
            is_chain_over = index + 1 < len(findings) and findings[index + 1].caused_by is None
            return [*lines, Line()] if is_chain_over else lines

        return Document.of(LazyBlock(len(findings), lines_of))
