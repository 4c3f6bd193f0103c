"""The Resend pane sends a turn again, and shows the new reply beside the recorded one."""

import asyncio
from collections.abc import Iterator
from pathlib import Path

from ratatoskr.analysis.diff.tries import codes_in_turn, describe_try, reply_in_words
from ratatoskr.core.errors import RatatoskrError, crash_site
from ratatoskr.timeline.turn import Turn
from ratatoskr.timeline.versions import Stretch, compare, paired_lines, unaligned
from ratatoskr.ui.dashboard.layout.document import Document, LazyBlock, LineBlock
from ratatoskr.ui.dashboard.layout.lines import Fragment, Line, paragraph
from ratatoskr.ui.dashboard.layout.versions import versions_block, versions_heading
from ratatoskr.ui.dashboard.palette import STATUS_ROLES
from ratatoskr.ui.dashboard.panes.pane import BLANK, Hint, OpenedPane, clipped
from ratatoskr.ui.dashboard.resending import Outcome, Try, send_again
from ratatoskr.ui.dashboard.state import ViewState


class ResendPane(OpenedPane):
    title = "Resend"

    def __init__(self, state: ViewState, file: Path, turn: Turn, flags: list[str], body: str | None = None) -> None:
        """Start sending. `body` is the request as someone edited it."""
        super().__init__(state)
        self._turn = turn
        self._how = _describe_changes(flags, is_edited=body is not None)
        self._recorded = Try(turn.status_at(self.timeline.last), describe_try(self.timeline, turn))
        self._outcome: Outcome | None = None
        self._replies: list[list[Stretch]] = []
        self._are_alike = False
        self._sending = asyncio.create_task(self._send(file, flags, body))

    async def _send(self, file: Path, flags: list[str], body: str | None) -> None:
        try:
            outcome = await send_again(file, self._turn, flags, body, codes_in_turn(self.player.checker, self._turn))
            stretches = await asyncio.to_thread(_lined_up, reply_in_words(self.timeline, self._turn), outcome.reply)
        except Exception as error:  # a failed resend must not take the dashboard, or a capture, with it
            why = str(error) if isinstance(error, RatatoskrError | OSError) else f"it failed: {crash_site(error)}"
            outcome, stretches = Outcome(remarks=[why]), []
        self._are_alike = any(stretch.kind == "same" for stretch in stretches)
        self._replies, self._outcome = list(paired_lines(stretches)), outcome
        self.state.repaint()

    def close(self) -> None:
        self._sending.cancel()

    def turn_to_resend(self) -> Turn:
        return self._turn

    def copy(self) -> str:
        return self._outcome.reply if self._outcome else ""

    def hints(self) -> Iterator[Hint]:
        if self._outcome:
            yield from [("resend", "send again"), ("copy", "copy the reply")]

    def document(self, width: int) -> Document:
        return Document.of(*self._blocks(width))

    def _blocks(self, width: int) -> Iterator[LineBlock]:
        yield paragraph(f"Turn {self._turn.number}, {self._how}", width, "heading")
        yield _try_lines("recorded", self._recorded, width)
        if (outcome := self._outcome) is None:
            yield paragraph("sending… Going back stops it.", width, "accent", _label("try 1"))
            return
        yield LazyBlock(len(outcome.tries), lambda at: _try_lines(f"try {at + 1}", outcome.tries[at], width))
        for remark in outcome.remarks:
            yield paragraph(clipped(remark), width, "warning" if outcome.tries else "error")
        for sentence in outcome.recurrence:
            yield paragraph(sentence, width)
        if outcome.tries:
            yield BLANK
            yield versions_heading("the recorded reply", self._title_of_the_new_reply(), "side by side", width)
            yield versions_block(self._replies, "side by side", width, has_marks=self._are_alike)
        if outcome.file:
            yield [*BLANK, *paragraph(f"recorded to {outcome.file}", width, "muted")]

    def _title_of_the_new_reply(self) -> str:
        is_same = all(stretch.kind == "same" for line in self._replies for stretch in line)
        return "the new reply is the same" if is_same else "the new reply"


def _lined_up(recorded: str, new: str) -> list[Stretch]:
    stretches = compare(recorded, new)
    return stretches if any(stretch.kind == "same" for stretch in stretches) else unaligned(recorded, new)


def _describe_changes(flags: list[str], *, is_edited: bool) -> str:
    """Only the flags' names are shown, since a value may be a key."""
    names = list(dict.fromkeys(flag.partition("=")[0] for flag in flags))
    if is_edited:
        names.insert(0, "your edit")
    return f"sent again with {', '.join(names)}" if names else "sent again as it was"


def _label(word: str) -> Fragment:
    return Fragment(word.ljust(10), "muted")


def _try_lines(name: str, attempt: Try, width: int) -> list[Line]:
    return paragraph(attempt.summary, width, STATUS_ROLES[attempt.status], _label(name))
