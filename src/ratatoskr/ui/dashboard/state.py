"""Holds what the panes and bars share: the player, the viewer's choices, and a cache of laid-out text."""

import asyncio
import re
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import TypeVar, cast

from msgspec.structs import replace

from ratatoskr.analysis.check.findings import Finding
from ratatoskr.analysis.check.path import FindingPath, path_of
from ratatoskr.analysis.check.sources import source_of
from ratatoskr.core.controls import Controls
from ratatoskr.core.records import Frame, Note
from ratatoskr.timeline.stamped import GrowingText
from ratatoskr.timeline.turn import Part, Thread, Turn, text_of
from ratatoskr.ui.dashboard.layout.document import LineBlock
from ratatoskr.ui.dashboard.layout.lines import drawable
from ratatoskr.ui.dashboard.layout.long_text import LongText, TextForm
from ratatoskr.ui.player import Player, is_same_finding

T = TypeVar("T")

_CACHE_BYTES = 16 * 1024 * 1024
_COST_OF_LAYOUT = 32 * 1024
_COST_OF_AN_ITEM = 8 * 1024
_PARTS_SEARCHED = 64


class ViewState:
    def __init__(self, player: Player, controls: Controls | None = None, *, raw: bool = False) -> None:
        self.player = player
        self.timeline = player.timeline
        self.controls = controls
        self.markdown = not raw
        self.toggled: set[Hashable] = set()  # what the viewer opened or closed against its default
        self.query = ""
        self._pending = ("", 0)
        self.as_curl: Callable[[Turn, Callable[[str], None]], str] = lambda turn, warn: ""
        self.keymap: dict[str, str] = {}
        self.typing = False  # in the prompt box
        self.zoomed = False
        self.thread: Thread | None = None  # the only one that the transcript shows
        self.woken = asyncio.Event()  # set when there may be work for the player
        self.show_pane: Callable[[str], None] = lambda title: None
        self.show_path: Callable[[Finding], None] = lambda finding: None
        self.show_prompt: Callable[[Turn], None] = lambda turn: None
        self.pane_hints: Callable[[], list[tuple[str, str]]] = list  # the keys that matter in the current pane
        self.press: Callable[[str], object] = lambda name: None  # does what the key with that name does
        self.repaint: Callable[[], None] = lambda: None
        self._cache: OrderedDict[Hashable, tuple[object, int]] = OrderedDict()
        self._cache_cost = 0
        self._latest_notes: dict[str, list[tuple[int, Note]]] = {}
        self._notes_sorted = 0

    @property
    def position(self) -> int:
        return self.player.position

    @property
    def pending(self) -> str:
        """A hint such as "queued" or "cancelling", which is empty again once the running turn is over."""
        words, ended = self._pending
        if not (self.controls and self.controls.busy) or self._ended_turns() != ended:
            self._pending = ("", 0)
            return ""
        return words

    @pending.setter
    def pending(self, words: str) -> None:
        self._pending = words, self._ended_turns()

    def _ended_turns(self) -> int:
        turns = self.timeline.turns
        if turns and turns[-1].streams[-1].close is None:
            return len(turns) - 1
        return len(turns)

    @property
    def pattern(self) -> re.Pattern[str] | None:
        """A pattern that finds the query in sanitised text."""
        return re.compile(re.escape(drawable(self.query)), re.IGNORECASE) if self.query else None

    def narrow_to(self, thread: Thread | None) -> None:
        """Show only this thread in the transcript. If it is the only one shown already, show all again."""
        self.thread = None if thread is self.thread else thread

    def toggle(self, key: Hashable) -> None:
        self.toggled ^= {key}

    def text_block(
        self, text: str | GrowingText, width: int, form: TextForm = "plain", language: str = "", role: str = ""
    ) -> LineBlock:
        """Make a block for a text of any length. A growing text shows as it stood at the cursor."""
        key, size = (text, width, form, language, role), len(text) if isinstance(text, str) else 0
        laid_out = self.cached(key, lambda: LongText(text, width, form, language, role), size + _COST_OF_LAYOUT)
        return laid_out.block(len(text) if isinstance(text, str) else text.length_at(self.position))

    def cached(self, key: Hashable, make: Callable[[], T], size: int = 0) -> T:
        """Return the cached result of `make`, which takes about `size` bytes. The least recently used go first."""
        if key not in self._cache:
            # One huge event must not push out the few other things that its own paint needs.
            cost = min(size + _COST_OF_AN_ITEM, _CACHE_BYTES // 8)
            self._cache[key] = make(), cost
            self._cache_cost += cost
            while self._cache_cost > _CACHE_BYTES:
                self._cache_cost -= self._cache.popitem(last=False)[1][1]
        self._cache.move_to_end(key)
        return cast(T, self._cache[key][0])

    def source_of(self, report: Finding) -> Frame | None:
        key = "source", report.position, report.code, report.evidence, len(self.timeline.program.sources)
        return self.cached(key, lambda: source_of(self.timeline, report))

    def path_of(self, finding: Finding) -> FindingPath:
        findings = self.player.answer()
        index = next((at for at, other in enumerate(findings) if is_same_finding(other, finding)), None)
        if index is None:  # later entries have withdrawn it
            findings, index = [replace(finding, caused_by=None)], 0
        key = "path", finding.position, finding.code, index, len(findings), len(self.timeline.program.sources)
        return self.cached(key, lambda: path_of(self.timeline, findings, index))

    def added_by(self, position: int) -> list[tuple[Part, GrowingText, int, int]]:
        """List each part that an entry added text to, with its text and the start and end of the addition."""
        stream = self.timeline.stream_at(position)
        if stream is None or stream.turn is None:
            return []
        added = []
        for part in self.timeline.turns[stream.turn].parts_at(position)[-_PARTS_SEARCHED:]:
            text = text_of(part)
            start, end = text.span_of(position)
            if end > start:
                added.append((part, text, start, end))
        return added

    def note(self, kind: str, position: int) -> Note | None:
        """Return the latest note of a kind at a position."""
        notes = self.timeline.notes
        for at, note in notes[self._notes_sorted :]:
            if isinstance(note, Note):
                self._latest_notes.setdefault(note.kind, []).append((at, note))
        self._notes_sorted = len(notes)
        return next((note for at, note in reversed(self._latest_notes.get(kind, ())) if at <= position), None)
