"""The Prompt pane shows the whole system prompt of one turn."""

from collections.abc import Iterator

from ratatoskr.core import units
from ratatoskr.core.records import Frame
from ratatoskr.timeline.request import TurnRequest
from ratatoskr.timeline.sources import describe_source
from ratatoskr.timeline.turn import Turn
from ratatoskr.ui.dashboard.layout.document import Document
from ratatoskr.ui.dashboard.layout.lines import Fragment, Line, with_details
from ratatoskr.ui.dashboard.panes.pane import Hint, OpenedPane
from ratatoskr.ui.dashboard.state import ViewState


def request_with_the_prompt(turn: Turn) -> TurnRequest | None:
    """Find the request that has a turn's system prompt. In a log, only an earlier one may have it."""
    request: TurnRequest | None = turn.request
    while request and not request.has("system"):
        request = request.previous if request.held_by == "kept" and request.dialect.is_log else None
    return request


class PromptPane(OpenedPane):
    title = "Prompt"

    def __init__(self, state: ViewState, turn: Turn, request: TurnRequest) -> None:
        super().__init__(state)
        self._turn, self._text = turn, request.parsed.system
        first = next(index for index, digest in enumerate(request.digests) if digest.kind == "system")
        self._source = self.timeline.program.sources.of_element(request.element(first))

    def heading(self, width: int) -> list[Line]:
        details = [units.counted(len(self._text), "character"), self._source and describe_source(self._source)]
        return with_details([Fragment(f"The system prompt of turn {self._turn.number}", "heading")], details, width)

    def document(self, width: int) -> Document:
        return Document.of(self.state.text_block(self._text, width))

    def copy(self) -> str:
        return self._text

    def source(self) -> Frame | None:
        return self._source

    def hints(self) -> Iterator[Hint]:
        yield from [("page-down", "read on"), ("copy", "copy")]
        if self._source:
            yield "edit", "edit"
