"""The Path pane leads from one finding to its fix: the line of code, the proof, both versions, and the chain."""

from collections.abc import Iterator
from functools import partial

from ratatoskr.analysis.check.excerpt import excerpt, source_excerpt
from ratatoskr.analysis.check.findings import Finding
from ratatoskr.analysis.check.path import FindingPath, TextAtFault
from ratatoskr.timeline.sources import describe_source
from ratatoskr.timeline.versions import Stretch, paired_lines, shortened
from ratatoskr.ui.dashboard.layout.document import Document, LazyBlock, LineBlock
from ratatoskr.ui.dashboard.layout.lines import Fragment, Line, label, paragraph, with_role, wrap
from ratatoskr.ui.dashboard.layout.versions import form_for, versions_block, versions_heading
from ratatoskr.ui.dashboard.panes.findings import AboutAFinding, place_lines, title_lines
from ratatoskr.ui.dashboard.panes.pane import BLANK, Hint, OpenedPane, clipped, empty
from ratatoskr.ui.dashboard.state import ViewState

_MARGIN = Fragment(" " * 8)


class PathPane(AboutAFinding, OpenedPane):
    title = "Path"

    def __init__(self, state: ViewState) -> None:
        super().__init__(state)
        self._is_whole = False

    def finding(self) -> Finding | None:
        return self.player.picked

    def subject(self) -> object:
        return self.player.picked

    def activate(self) -> None:
        self._is_whole = not self._is_whole
        self.viewport.reset()

    def hints(self) -> Iterator[Hint]:
        finding = self.finding()
        text = self.state.path_of(finding).text if finding else None
        if text and any(group[0].kind == "cut" for group in self._lines_of(text, is_whole=False)):
            yield "open", "shorten" if self._is_whole else "whole text"
        yield from super().hints()

    def document(self, width: int) -> Document:
        if (finding := self.finding()) is None:
            return empty("No finding is picked.", width)
        return Document.of(*self._blocks(self.state.path_of(finding), width))

    def _blocks(self, path: FindingPath, width: int) -> Iterator[LineBlock]:
        """The text can be of any length, so the line of code and the proof come before it."""
        finding = path.finding
        yield title_lines(finding, width)
        yield place_lines(self.state, finding, width, "  ", finding.blame.pointer if finding.blame else "")
        yield paragraph(finding.evidence, width, "", _label("seen"))
        yield self._chain("from", path.causes, width)
        yield paragraph(finding.cause, width, "", _label("why"))
        yield paragraph(path.advice, width, "", _label("try"))
        yield _source_lines(path, width)
        if path.proof:
            yield paragraph(f"{path.proof.purpose}:", width, "", _label("proof"))
            yield paragraph(clipped(path.proof.command), width, "code", _MARGIN)
        if path.text:
            yield BLANK
            yield from self._text(path.text, width)
        elif quoted := self._quoted_bytes(finding, width):
            yield [*BLANK, *quoted]
        if path.consequences:
            yield BLANK
            yield self._chain("then", path.consequences, width)

    def _chain(self, word: str, indexes: list[int], width: int) -> LazyBlock:
        findings = self.player.answer()

        def lines_of(at: int) -> list[Line]:
            other = findings[indexes[at]]
            place = other.code if other.turn is None else f"{other.code}, turn {other.turn}"
            words = [label(other.title, other.severity), label(f" ({place})", "muted")]
            lines = wrap(words, width, [_MARGIN if at else _label(word)])
            return [Line(line.fragments, action=partial(self.state.show_path, other)) for line in lines]

        return LazyBlock(len(indexes), lines_of)

    def _text(self, text: TextAtFault, width: int) -> Iterator[LineBlock]:
        form = form_for(width) if text.before_title else "one version"
        after_title = f"{text.after_title}: {text.summary}" if text.summary else text.after_title
        if form == "word diff":
            yield paragraph(text.summary.capitalize(), width, "heading")
        yield versions_heading(text.before_title, text.after_title if form == "word diff" else after_title, form, width)
        yield versions_block(self._lines_of(text, self._is_whole), form, width, open_cut=self.activate)

    def _lines_of(self, text: TextAtFault, is_whole: bool) -> list[list[Stretch]]:
        def make() -> tuple[list[list[Stretch]], TextAtFault]:  # the text is kept, so that no other can take its id
            return list(paired_lines(text.stretches if is_whole else shortened(text.stretches))), text

        return self.state.cached(("versions", id(text), is_whole), make)[0]

    def _quoted_bytes(self, finding: Finding, width: int) -> list[Line]:
        """Show the event, the response or the traceback that a finding with no text of its own points at."""
        key = "excerpt", finding.position, finding.code, width
        quoted = self.state.cached(key, lambda: excerpt(self.timeline, finding, width - 4))
        return [Line([Fragment("  │ ", "faint"), *_marked(line.text, line.marked, "")]) for line in quoted]


def _label(word: str) -> Fragment:
    return Fragment(f"  {word}".ljust(len(_MARGIN.text)), "muted")


def _marked(text: str, span: tuple[int, int] | None, role: str) -> list[Fragment]:
    fragments = [label(text, role)]
    return with_role(fragments, *span, "found") if span else fragments


def _source_lines(path: FindingPath, width: int) -> list[Line]:
    if path.source is None:
        return []
    fragments = [label(clipped(describe_source(path.source)), "bold name"), Fragment("  ")]
    for line in source_excerpt(path.source, path.finding, 2 * width):
        fragments += _marked(line.text, line.marked, "")
    return wrap(fragments, width, [_label("line")])
