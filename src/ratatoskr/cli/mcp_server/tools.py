"""The tools. Each yields the lines of its whole answer, and its docstring is what the agent reads."""

from collections.abc import Iterator
from typing import Annotated

from pydantic import Field

from ratatoskr.analysis.check.catalogue import require_known
from ratatoskr.analysis.check.checker import Checker
from ratatoskr.analysis.check.diagnostics import diagnostics
from ratatoskr.analysis.diff.report import compare, comparison_text
from ratatoskr.cli.mcp_server.shelf import Shelf
from ratatoskr.core import units
from ratatoskr.core.errors import RatatoskrError
from ratatoskr.core.printing import Terminal
from ratatoskr.core.safetext import safe_line
from ratatoskr.share.export.context import context_table
from ratatoskr.share.export.showing import Showing
from ratatoskr.share.library import listing, search
from ratatoskr.share.library.reading import whole_timeline
from ratatoskr.timeline.context import label_of, text_of_element

RecordingName = Annotated[str, Field(description="`last`, or a path from list_recordings or find.")]
TurnNumber = Annotated[int, Field(ge=0, description="Counted from 0, as in overview.")]
When = Annotated[str | None, Field(description="A date (2026-01-31), a time, or an age (3h, 2d).")]

_OUT = Terminal(width=200)
_MOST_LISTED, _MOST_MATCHES = 1000, 1000


class RecordingTools:
    def __init__(self, shelf: Shelf) -> None:
        self._shelf = shelf

    def list_recordings(self) -> Iterator[str]:
        """List recordings of LLM and agent traffic, the newest first, with turns, tokens, cost and status."""
        files = self._shelf.files()
        rows = listing.listed(files[-_MOST_LISTED:])[::-1]
        yield units.counted(len(files), "recording") + _only_newest(len(rows), len(files))
        yield from listing.table(rows, whole_paths=True) if rows else ()

    def find(
        self,
        text: Annotated[str, Field(description="Matched as written, in any case.")] = "",
        code: Annotated[str | None, Field(description="A finding's code, as check prints it.")] = None,
        model: str | None = None,
        host: str | None = None,
        since: When = None,
        until: When = None,
    ) -> Iterator[str]:
        """Search prompts, replies, tool calls and findings across all recordings. Gives turns, the newest first."""
        if code:
            require_known(code, "code")
        result = search.find(self._shelf.files(), search.Wanted(text, code, model, host, since, until), _MOST_MATCHES)
        yield units.counted(result.total, "match", "matches") + _only_newest(len(result.matches), result.total)
        for match in reversed(result.matches):
            turn = "" if match.turn is None else f" turn {match.turn}"
            yield safe_line(f"{match.path}{turn} ({match.time}) {match.kind}: {match.excerpt}")
        yield from (safe_line(f"not searched: {row.error}") for row in result.unreadable)

    def overview(self, recording: RecordingName, thread: int | None = None) -> Iterator[str]:
        """A line for each thread and turn of a run, with sub-agents under their caller: status, time, tokens, cost."""
        with whole_timeline(self._shelf.path_of(recording)) as timeline:
            yield from Showing(timeline, timeline.last, thread=thread).overview(_OUT)

    def check(self, recording: RecordingName, turn: TurnNumber | None = None) -> Iterator[str]:
        """What is wrong in a run, or in one turn: each finding with its place, evidence, cause and advice."""
        with whole_timeline(self._shelf.path_of(recording)) as timeline:
            if turn is not None:
                yield f"only the findings of turn {timeline.turn_numbered(turn).number}"
            reports = Checker(timeline).reports(timeline.last)
            kept = [report for report in reports if turn in (None, report.turn)]
            yield from diagnostics(timeline, kept, _OUT, ignored=len(reports) - len(kept))

    def read_turn(self, recording: RecordingName, turn: TurnNumber) -> Iterator[str]:
        """One turn: what its request added to the conversation, and the reply with its thinking and tool calls."""
        with whole_timeline(self._shelf.path_of(recording)) as timeline:
            yield from Showing(timeline, timeline.last, turn).transcript()

    def read_context(
        self,
        recording: RecordingName,
        turn: TurnNumber,
        pointer: Annotated[str | None, Field(description="Read in full the parts at or under this pointer.")] = None,
    ) -> Iterator[str]:
        """All that the model was given in a turn, part by part: where each came from, and what changed or was lost."""
        with whole_timeline(self._shelf.path_of(recording)) as timeline:
            shown = timeline.turn_with_context(turn)
            if pointer is None:
                yield from context_table(timeline, shown, _OUT, in_full=True)
                return
            parts = zip(shown.request.elements, shown.request.digests, strict=True)
            chosen = [(each, digest) for each, digest in parts if _overlap(each.pointer, pointer.rstrip("/"))]
            if not chosen:
                raise RatatoskrError("the request has no part at that pointer; call without one to list its parts")
            for element, digest in chosen:
                yield from (safe_line(f"{element.pointer} ({label_of(digest)}):"), text_of_element(element))

    def diff(
        self,
        a: RecordingName,
        b: RecordingName,
        shape: Annotated[bool, Field(description="Compare only event types, fields and their order.")] = False,
    ) -> Iterator[str]:
        """Compare two runs, such as one that worked and one that did not. Ids and timestamps are ignored."""
        with whole_timeline(self._shelf.path_of(a)) as one, whole_timeline(self._shelf.path_of(b)) as other:
            yield from comparison_text(compare(one, other, shape=shape), _OUT)


def _overlap(one: str, other: str) -> bool:
    return f"{one}/".startswith(f"{other}/") or other.startswith(f"{one}/")


def _only_newest(shown: int, total: int) -> str:
    return f"; these are the newest {shown:,}, and find can narrow them" * (shown < total)
